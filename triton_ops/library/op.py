"""What a family of ops tells the library."""

import copy
import functools
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from triton_ops import dtypes
from triton_ops._compat.device import address_of
from triton_ops._compat.dispatcher import autocast_devices
from triton_ops.iterator import SCALAR, Layout, broadcast_shapes, contiguous_strides
from triton_ops.library import schema as schemas
from triton_ops.library.aten import Aten
from triton_ops.library.decomposition import on_our_ops
from triton_ops.library.derivatives import Derivatives
from triton_ops.library.dtensor.rule import ShardingRule
from triton_ops.library.gate import Gate
from triton_ops.runtime.launch import VECTOR_BYTES, Launch, OperandSpec, Stages
from triton_ops.runtime.plan import Builder, Input, Plan, Slot

Values = tuple[Any, ...]
"""A call's *operands*, which are its tensors, and then its *params*, with defaults and without `out`.

The elements of a list of tensors count as so many operands.
"""

Outs = tuple[Tensor, ...]
"""The tensors that a call writes: none, or one for each output."""

NOT_STRIDED = "not a strided tensor"
TRANSFER = "a transfer between devices"
ON_THE_CPU = "CPU tensors without TRITON_INTERPRET=1"
NOTHING = Layout((0,), (1,))
"""Of an output that is not wanted."""
_SUPPORTED = frozenset(dtypes.SUPPORTED)


class Output(NamedTuple):
    layout: Layout
    dtype: torch.dtype
    device: torch.device
    aligned: bool = True
    holds_first: bool = False  # the first operand itself, in an in-place call

    def allocate(self) -> Tensor:
        return torch.empty_strided(*self.layout, dtype=self.dtype, device=self.device)


Checks = Sequence[tuple[int, Callable[[Any], None]]]
"""Positions among the values, each with a function that raises if that one is bad."""


@dataclass(frozen=True)
class NumberCheck:
    """A check that the launcher can make by itself."""

    check: Callable[[Any], None]
    passes: Callable[[Any], tuple[float, float]]
    """From a finite number: the ends of a range in which all others of its type pass."""

    def __call__(self, number: Any) -> None:
        self.check(number)

    def alike(self, number: float) -> tuple[float, float]:
        """A range around `number` whose numbers all fare as it does. Those that are not finite fare alike."""
        if not math.isfinite(number):
            return -math.inf, math.inf
        low, high = self.passes(number)
        if not low <= number <= high:
            return number, number
        if isinstance(number, int):
            return math.ceil(max(low, -(2**63))), math.floor(min(high, 2**63))
        least, most = float(low), float(high)  # which may round outwards
        least = math.nextafter(least, 0) if least < low else least
        most = math.nextafter(most, 0) if most > high else most
        return least, most


class Schedule(NamedTuple):
    """An op's part of a plan."""

    work: Launch | Stages
    slots: Sequence[Slot]
    """Its operands after the outputs."""


def inputs(count: int) -> list[Slot]:
    return list(map(Input, range(count)))


def layout_of(operand: Any) -> Layout:
    return Layout(tuple(operand.shape), operand.stride()) if isinstance(operand, Tensor) else SCALAR


def contiguous_layout(shape: Sequence[int]) -> Layout:
    """A meta tensor knows the strides of sizes that depend on data, too."""
    check_size(shape)
    if any(isinstance(size, torch.SymInt) or size < 0 for size in shape):
        return layout_of(torch.empty(shape, device="meta"))
    return Layout(tuple(shape), contiguous_strides(tuple(shape)))


def check_size(shape: Sequence[int], strides: Sequence[int] = ()) -> None:
    """Past 64 bits, torch would raise a TypeError about one of its own arguments."""
    sizes, steps = ([n for n in each if not isinstance(n, torch.SymInt)] for each in (shape, strides))
    count = math.prod(sizes)
    if count >= 2**63 or (not count and any(n >= 2**63 for n in (*sizes, *steps))):
        raise RuntimeError(f"a result of size {list(shape)} overflows 64 bits")


def spec_of(x: Tensor | Output, least_rank: int = 0) -> OperandSpec:
    """With leading dims of size 1, up to `least_rank`."""
    (shape, strides), aligned = (
        (layout_of(x), is_aligned(x)) if isinstance(x, Tensor) else (x.layout, x.aligned)
    )
    added = max(0, least_rank - len(shape))
    return OperandSpec(Layout((1,) * added + shape, (0,) * added + strides), x.dtype, x.dtype, aligned)


def broadcast(operands: Values) -> tuple[int, ...]:
    try:
        return broadcast_shapes([layout_of(operand).shape for operand in operands])
    except ValueError as error:
        raise RuntimeError(str(error)) from None


def common_shape(operands: Values) -> tuple[int, ...]:
    """torch can also broadcast sizes that depend on data."""
    if operands[1:] and any(isinstance(size, torch.SymInt) for x in operands for size in x.shape):
        return tuple(torch.broadcast_tensors(*operands)[0].shape)
    return broadcast(operands) if operands[1:] else tuple(operands[0].shape)


def is_strided(value: Any) -> bool:
    """True also of what is no tensor."""
    return not isinstance(value, Tensor) or (value.layout is torch.strided and not value.is_nested)


def is_aligned(tensor: Tensor) -> bool:
    return address_of(tensor) % VECTOR_BYTES == 0


@dataclass(eq=False, kw_only=True)
class Op(ABC):
    """Every fact about an op. Those without a default must be stated, as must the abstract methods."""

    schema: str
    """Of the overload that takes tensors and returns new ones."""
    aten: Sequence[Aten | str]
    """What it stands in for, under routing and in the gate."""
    autocast: Callable[[Values, str], Values] | None
    """What autocast does to the arguments, on each type of device whose list in torch has the op."""
    gate: Gate

    # The same op in torch's ops. Both get the operands by position, and the params by keyword.
    formula: Callable[..., Any] | None = None
    """With the range and accuracy of our kernel. Fallbacks of floats and torch.compile run it."""
    reference: Callable[..., Any] | None = None
    """aten's own op, where that is not `formula`: for the types that we lack, and as the gate's judge."""
    formula_in_place: Callable[..., Tensor] | None = None
    """For an op that changes only a part of its first operand."""
    composite: bool = False
    """Whether the formula, run on our ops, serves vmap and stands in for missing derivatives."""
    differences: str = ""
    """From eager, for the manual."""

    same_bits: bool = False
    """Whether aten's kernel gives the very bits that ours does, unless a call `needs_formula`."""
    size_params: Sequence[str] = ()
    """Lists of sizes that change with the input's, here and in aten's op. One plan serves a range of them."""
    routed_by_default: bool = True
    """Off where our kernel is no faster than aten's. `include` still routes it."""

    # Further overloads.
    numbers: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """Overload name -> the operands that it takes as Python numbers."""
    in_place: Callable[..., Tensor] | None = None
    """aten's in-place form, if it has one. Ours takes its name."""
    has_out: bool = False
    out_overload: str = "out"
    """The name of the overload that takes tensors and `out`."""
    writable_operands: int | None = None
    """How many leading operands an output may be, element for element. None: all."""
    public_name: str = ""
    """Of a private op: the public function that it does the work of. Others are steps of derivatives."""

    derivatives: Derivatives | None = None
    derivatives_in_place: Derivatives | None = None
    """If the result tells enough, so that the in-place form need not copy its input for them."""
    recorded_as: Callable[..., Tensor | None] | None = None
    """The result from an op that also saves statistics, for reverse mode. None leaves it to `derivatives`.

    Without those it serves every mode.
    """
    batched_as: Callable[..., Any] | None = None
    """For an op that cannot be told to leave a dim alone: what vmap calls with the result of `vmap_rule`."""

    traces_steps: bool = False
    """Whether `run_steps` also serves fake tensors, because `meta` cannot know the shape."""
    decompose_when_compiled: bool = False
    """Whether torch.compile should get torch's ops instead, to fuse them."""
    takes_symbolic_floats: bool = False
    """Whether Inductor can keep a float argument of aten's op variable. Otherwise each value is traced."""
    fingerprint: Callable[[], str] | None = None
    """Of code outside this package that a cached graph holds."""
    follows_strides: bool = False
    """Whether new outputs follow the operands' strides, so that they depend on the flag."""
    strict: bool = True
    """Whether to refuse elements that aten takes on CUDA, such as divisors of 0. Routed calls do not."""
    autocast_as: str = ""
    """The name to look for in torch's lists, if it is not ours."""

    def __post_init__(self) -> None:
        self.name, overload_name, self.arguments, self.outputs = schemas.parse(self.schema)
        self.tensors = tuple(each for each in self.arguments if each.is_operand)
        self.params = tuple(each for each in self.arguments if not each.is_operand)
        self.overloads: Mapping[str, tuple[str, ...]] = {overload_name: (), **self.numbers}
        self.takes_list = any(each.type.endswith("[]") for each in self.tensors)
        self._set_operands((None,) * len(self.tensors))
        if not self.name.startswith("_"):
            self.public_name = self.name
        if not (self.formula or self.reference):
            raise TypeError(f"{self.name} needs a `formula` or a `reference`")
        kind: Any = type(self)
        if kind.plan is Op.plan and kind.run_steps is Op.run_steps and not isinstance(self, DynamicShapeOp):
            raise TypeError(f"{self.name} needs a `plan`")
        if not self.composite and type(self).vmap_rule is Op.vmap_rule:
            raise TypeError(f"{self.name} needs a `vmap_rule`, unless it is `composite`")

    def _set_operands(self, lengths: tuple[int | None, ...]) -> None:
        named = [
            (each.name if length is None else f"{each.name}_{k}", each.is_written)
            for each, length in zip(self.tensors, lengths)
            for k in range(1 if length is None else length)
        ]
        self.lengths, self.operands = lengths, tuple(name for name, _ in named)
        self.written = tuple(position for position, (_, is_written) in enumerate(named) if is_written)

    def with_lengths(self, lengths: tuple[int | None, ...]) -> "Op":
        """The ordinary op for lists of these lengths. None stands for a single tensor."""
        op = copy.copy(self)
        op._set_operands(lengths)
        return op

    def grouped(self, operands: Values) -> Values:
        """With the lists as lists again."""
        if not self.takes_list:
            return operands
        rest = iter(operands)
        return tuple(next(rest) if n is None else list(itertools.islice(rest, n)) for n in self.lengths)

    @functools.cached_property
    def autocast_devices(self) -> tuple[str, ...]:
        return autocast_devices(self.autocast_as or self.name) if self.autocast else ()

    @property
    def argument_names(self) -> tuple[str, ...]:
        return (*self.operands, *(param.name for param in self.params))

    def split(self, values: Values) -> tuple[Values, dict[str, Any]]:
        """The operands, and the params by name."""
        count = len(self.operands)
        return values[:count], {param.name: value for param, value in zip(self.params, values[count:])}

    def decompose(self, values: Values) -> Any:
        """The result of a `composite` op, from our other ops."""
        operands, params = self.split(values)
        assert self.formula
        return on_our_ops(self.formula)(*self.grouped(operands), **params)

    def output_mask(self, values: Values) -> Sequence[bool] | None:
        """The param of that name, if the op has one: a flag for each output. The others are left empty."""
        return self.split(values)[1].get("wanted")

    def unsupported(self, values: Values, outs: Outs) -> str | None:
        """Why no kernel could run this call on any device."""
        for value in (*values, *outs):
            if isinstance(value, Tensor):
                if not is_strided(value):
                    return NOT_STRIDED
                value = value.dtype
            elif type(value) is complex:
                value = torch.complex128
            if type(value) is torch.dtype and value not in _SUPPORTED:
                return f"dtype {dtypes.short_name(value)}"
        return None

    def prefers_aten(self, values: Values) -> str | None:
        """Why aten should run this call after all, once it has passed our checks."""
        return None

    def needs_formula(self, values: Values) -> bool:
        """For a call that our kernels could run."""
        return bool(self.formula) and any(isinstance(x, Tensor) and x.is_floating_point() for x in values)

    def gives_eagers_bits(self, values: Values) -> bool:
        """If so, aten may run a routed call until our kernel is compiled."""
        return self.same_bits and not self.needs_formula(values)

    def loses_to_eager(self, values: Values) -> bool:
        """By dtypes, layout and the length of a row. Never by the batch, on which no bit may depend."""
        return False

    def decomposes(self, values: Values) -> bool:
        """Whether torch.compile gets aten's ops for this call."""
        return self.decompose_when_compiled

    def values_for(self, values: Values, outs: Outs) -> Values:
        """Arguments with which the form without `outs` computes what belongs in them."""
        return values

    @abstractmethod
    def meta(self, values: Values, outs: Outs) -> tuple[Output, ...]:
        """Check the call and say what new outputs would be. Sizes may be symbolic.

        The shapes of `outs` are the library's concern.
        """

    def checks(self, values: Values) -> Checks:
        """For what `meta` cannot see: numbers and elements. Each call runs them before it writes."""
        return ()

    def check_numbers(self, values: Values) -> None:
        """For tensors without data."""
        for position, check in self.checks(values):
            if not isinstance(values[position], Tensor):
                check(values[position])

    def checks_elements(self, values: Values) -> bool:
        """Whether this call has elements to be `strict` about, which Inductor would leave unchecked."""
        return False

    def meta_unbacked(self, values: Values) -> tuple[Output, ...]:
        """Where sizes depend on data, so that we cannot order strides. Nothing leaves it to `reference`."""
        return ()

    def plan(self, values: Values, targets: Sequence[Output]) -> Schedule:
        """How to fill `targets`, which are not empty. This is cached, so numbers must not decide it."""
        raise NotImplementedError

    def in_steps(self, values: Values) -> bool:
        """Whether the call has no plan, because the host must look at elements on the way."""
        return False

    def run_steps(self, values: Values, outs: Outs) -> Tensor:
        """Such a call, by our other ops. Only the last step may write."""
        raise NotImplementedError

    def vmap_rule(self, values: Values, samples: Values, batch_dims: Sequence[int | None]) -> Values:
        """vmap: arguments for one call that does the whole batch, along the outputs' first dim.

        `samples` are the arguments as the mapped function sees them. An op that is `composite` needs none.
        """
        raise NotImplementedError

    @abstractmethod
    def sharding_rule(self, values: Values) -> ShardingRule:
        """DTensor: the dims by which a call may be split among ranks."""


class DynamicShapeOp(Op):
    """An op whose one output has a size that depends on the data. It has no forms that write."""

    @abstractmethod
    def max_size(self, values: Values) -> Any:
        """Check the call, and bound that size."""

    @abstractmethod
    def output(self, values: Values, count: Any) -> Output: ...

    def plan_counting(self, values: Values, builder: Builder) -> Plan:
        """In the place of `plan`: all of it, which reads that size back."""
        raise NotImplementedError

    def meta(self, values: Values, outs: Outs) -> tuple[Output, ...]:
        return (self.output(values, self.max_size(values)),)
