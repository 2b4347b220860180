"""What a family of ops tells the library."""

import functools
import inspect
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from triton_ops import dtypes
from triton_ops._compat.dispatcher import autocast_devices
from triton_ops.iterator import SCALAR, Layout
from triton_ops.library.derivatives import Derivatives
from triton_ops.library.dtensor.rule import ShardingRule
from triton_ops.runtime.launch import VECTOR_BYTES, Launch, OperandSpec, Stages

Values = tuple[Any, ...]
"""The arguments of a call in schema order, defaults filled in, without those to be written."""

Outs = tuple[Tensor, ...]
"""The tensors that a call writes: none, or one for each output."""

REQUIRED: Any = inspect.Parameter.empty
NOT_STRIDED = "not a strided tensor"
TRANSFER = "a transfer between devices"
ON_THE_CPU = "CPU tensors without TRITON_INTERPRET=1"
NOTHING = Layout((0,), (1,))
"""Of an output that is not wanted."""
_SUPPORTED = frozenset(dtypes.SUPPORTED)


class Param(NamedTuple):
    """An argument that follows the operands. A "Scalar" may change from call to call under one plan."""

    name: str
    type: str
    default: Any = REQUIRED
    keyword_only: bool = True


class Output(NamedTuple):
    layout: Layout
    dtype: torch.dtype
    device: torch.device
    aligned: bool = True
    holds_first: bool = False  # the first operand itself, in an in-place call

    def allocate(self) -> Tensor:
        return torch.empty_strided(*self.layout, dtype=self.dtype, device=self.device)


Slots = Sequence[tuple[int, Callable[[Any], Any]]]
"""For each kernel operand after the outputs: which value it comes from, and how to encode that."""


Checks = Sequence[tuple[int, Callable[[Any], None]]]
"""Positions among the values, each with a function that raises if that one is bad."""


class Plan(NamedTuple):
    launch: Launch | Stages
    slots: Slots


def layout_of(operand: Any) -> Layout:
    return Layout(tuple(operand.shape), operand.stride()) if isinstance(operand, Tensor) else SCALAR


def contiguous_layout(shape: Sequence[int]) -> Layout:
    """A meta tensor knows the strides of sizes that depend on data, too."""
    check_size(shape)
    return layout_of(torch.empty(shape, device="meta"))


def check_size(shape: Sequence[int], strides: Sequence[int] = ()) -> None:
    """Past 64 bits, torch would raise a TypeError about one of its own arguments."""
    sizes = [size for size in shape if type(size) is int]
    if max([math.prod(sizes), *sizes, *(each for each in strides if type(each) is int)]) >= 2**63:
        raise RuntimeError(f"a result of size {list(shape)} overflows 64 bits")


def spec_of(x: Tensor | Output, least_rank: int = 0) -> OperandSpec:
    """With leading dims of size 1, up to `least_rank`."""
    (shape, strides), aligned = (
        (layout_of(x), is_aligned(x)) if isinstance(x, Tensor) else (x.layout, x.aligned)
    )
    added = max(0, least_rank - len(shape))
    return OperandSpec(Layout((1,) * added + shape, (0,) * added + strides), x.dtype, x.dtype, aligned)


def common_shape(operands: Values) -> tuple[int, ...]:
    return tuple(torch.broadcast_tensors(*operands)[0].shape if operands[1:] else operands[0].shape)


def is_strided(value: Any) -> bool:
    """True also of what is no tensor."""
    return not isinstance(value, Tensor) or (value.layout is torch.strided and not value.is_nested)


def is_aligned(tensor: Tensor) -> bool:
    return tensor.data_ptr() % VECTOR_BYTES == 0


@dataclass(eq=False, kw_only=True)
class Op(ABC):
    name: str
    operands: tuple[str, ...]
    """The leading arguments, which are tensors."""
    overloads: Mapping[str, tuple[str, ...]] = field(default_factory=lambda: {"default": ()})
    """Overload name -> the operands that it takes as Python numbers."""
    optional: tuple[str, ...] = ()
    """The operands that may be None."""
    takes_list: bool = False
    """Whether the one operand is a list. Methods and `reference` get its elements as so many operands."""
    params: tuple[Param, ...] = ()
    dim_second: bool = False
    """Whether the schema has the first param right after the first operand, as aten's indexing ops do."""
    outputs: tuple[str, ...] = ("out",)
    reference: Callable[..., Any]
    """The same op in aten. It gets operands by position, and params and `out` by keyword."""
    formula: Callable[..., Any] | None = None
    """For floats, where `reference` has less range or accuracy than our kernel: aten's ops that have it.

    Fallbacks and torch.compile run it. It gets the arguments of `reference`, but never `out`.
    """
    formula_in_place: Callable[..., Tensor] | None = None
    """For an op that changes only a part of its first operand."""
    in_place: Callable[..., Tensor] | None = None
    """aten's in-place form, if it has one. Ours takes its name."""
    has_out: bool = False
    out_variant: str = "out"
    """The name of the overload that takes tensors and `out`."""
    writable_operands: int | None = None
    """How many leading operands an output may be, element for element. None: all."""
    derivatives: Derivatives | None = None
    derivatives_in_place: Derivatives | None = None
    """If the result tells enough, so that the in-place form need not copy its input for them."""
    recorded_as: Callable[..., Tensor | None] | None = None
    """For reverse mode: the result from an op that also saves statistics. None leaves it to `derivatives`."""
    composed: Callable[..., Tensor] | None = None
    """The result from our other ops: for forward mode and torch.func, and in place of missing derivatives."""
    decompose_when_compiled: bool = False
    """Whether torch.compile should get aten's ops instead, to fuse them."""
    takes_symbolic_floats: bool = False
    """Whether Inductor can keep a float argument of aten's op variable. Otherwise each value is traced."""
    fingerprint: Callable[[], str] | None = None
    """Of code outside this package that a cached graph holds."""
    follows_strides: bool = False
    """Whether new outputs follow the operands' strides, so that they depend on the flag."""
    batched_as: Callable[..., Any] | None = None
    """For an op that cannot be told to leave a dim alone: what vmap calls with the result of `batch`."""
    strict: bool = True
    """Whether to refuse elements that aten takes on CUDA, such as divisors of 0. Routed calls do not."""
    autocast: Callable[[Values, str], Values] | None = None
    """What autocast does to the arguments, on each type of device whose list in torch has the op."""
    autocast_as: str = ""
    """The name to look for in those lists, if it is not ours."""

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

    def arrange(self, operands: Values, params: dict[str, Any]) -> tuple[Values, dict[str, Any]]:
        """As the schema takes them."""
        if not self.dim_second:
            return operands, params
        return operands[:1], dict(zip(self.operands[1:], operands[1:])) | params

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

    @abstractmethod
    def plan(self, values: Values, targets: Sequence[Output]) -> Plan:
        """How to fill `targets`, which are not empty. This is cached, so numbers must not decide it."""

    def vmap_rule(self, values: Values, samples: Values, batch_dims: Sequence[int | None]) -> Values:
        """vmap: arguments for one call that does the whole batch, along the outputs' first dim.

        `samples` are the arguments as the mapped function sees them. An op that is `composed` needs none.
        """
        raise NotImplementedError(f"vmap: triton_ops.{self.name} has no batching rule")

    def sharding_rule(self, values: Values) -> ShardingRule:
        """DTensor: the dims by which a call may be split among ranks."""
        return ShardingRule()


class DynamicShapeOp(Op):
    """An op whose one output has a size that depends on the data. It has no forms that write."""

    @abstractmethod
    def max_size(self, values: Values) -> Any:
        """Check the call, and bound that size."""

    @abstractmethod
    def output(self, values: Values, count: Any) -> Output: ...

    @abstractmethod
    def prepare(self, values: Values) -> tuple[Callable[..., Tensor], str]:
        """A function of the operands, for when their device is current, and the name of its path."""

    def meta(self, values: Values, outs: Outs) -> tuple[Output, ...]:
        return (self.output(values, self.max_size(values)),)

    def plan(self, values: Values, targets: Sequence[Output]) -> Plan:
        raise AssertionError("it has `prepare` instead")
