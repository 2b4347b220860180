"""gather and index_select, and scatter_add and index_add, which are their gradients."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from triton_ops import dtypes, reporting
from triton_ops._compat.compiler import known_true
from triton_ops._compat.device import assert_on_device
from triton_ops.iterator import Layout
from triton_ops.kernels.indexing import gather_scatter, scatter_plan
from triton_ops.library import Aten, Gate, Op, Output, Outs, Values, register
from triton_ops.library.autocast import promote
from triton_ops.library.checks import check_dtype, is_on_host, one_device, wrap_dim
from triton_ops.library.derivatives import Derivatives, PerOperand, Saved, Tensors
from triton_ops.library.dtensor.rule import ShardingRule
from triton_ops.library.function import OpFunction, as_number
from triton_ops.library.gate import EXACT, INDICES, NOISY
from triton_ops.library.op import Checks, Schedule, contiguous_layout, inputs, spec_of
from triton_ops.library.register import REGISTERED
from triton_ops.library.schema import parse
from triton_ops.library.vmap import batch_first_in_all
from triton_ops.ops.indexing import formulas
from triton_ops.ops.layout.pad import pad
from triton_ops.ops.pointwise.arithmetic import mul
from triton_ops.ops.pointwise.base.checks import number_check
from triton_ops.ops.pointwise.base.declare import FED_BY_AN_OP
from triton_ops.ops.pointwise.base.promotion import range_of
from triton_ops.runtime.launch import sm_count
from triton_ops.runtime.plan import Number, Word

__all__ = ["gather", "index_add", "index_add_", "index_select", "scatter_add", "scatter_add_"]


def _sizes(x: Tensor) -> tuple[int, ...]:
    """As in eager, a 0-dim tensor counts as one of size 1."""
    return tuple(x.shape) or (1,)


def _with(sizes: Sequence[int], dim: int, size: int) -> tuple[int, ...]:
    return tuple(size if each == dim else own for each, own in enumerate(sizes))


def _check_within(index: Tensor, name: str, other: Tensor, but: int | None) -> None:
    if len(_sizes(index)) != len(_sizes(other)):
        raise RuntimeError(f"Index tensor must have the same number of dimensions as {name} tensor")
    for each, (size, limit) in enumerate(zip(_sizes(index), _sizes(other))):
        if each != but and known_true(size > limit):
            raise RuntimeError(
                f"Size does not match at dimension {each}: expected index {list(index.shape)} "
                f"to be no larger than {name} {list(other.shape)}"
            )


def _alpha_word(dtype: torch.dtype) -> Word:
    """As eager converts it."""
    return "float" if dtype.is_floating_point else "bool" if dtype == torch.bool else "int"


class _OutOfBounds(IndexError, RuntimeError):
    """For the slices of a matrix, eager raises either, by the path that it takes."""


@dataclass(eq=False, kw_only=True)
class _Indexing(Op):
    """The operands are the table, the index and, for a scatter, the source."""

    by_slices: bool
    """Whether the index is a vector that names whole slices."""
    action: gather_scatter.Action
    has_out: bool = True

    def prefers_aten(self, values: Values) -> str | None:
        if dtypes.kind_of_number(values[-1]) == torch.float64 and values[0].dtype != torch.float64:
            return "an alpha outside the normal range of fp32"
        varies = self.action == "add" and values[0].is_floating_point()
        return "deterministic algorithms" if varies and torch.are_deterministic_algorithms_enabled() else None

    def meta(self, values: Values, outs: Outs) -> tuple[Output, ...]:
        (table, index, *source), params = self.split(values)
        device = one_device({x.device for x in (table, index, *source, *outs)})
        dim, used = wrap_dim(params["dim"], table.ndim), not known_true(index.numel() == 0)
        if index.dtype not in (torch.int32, torch.int64) and (used or self.by_slices):
            raise RuntimeError(f"Expected dtype int32 or int64 for index, but got {index.dtype}")
        for name, x in (*zip(["the source"], source), *zip(["out"], outs)):
            check_dtype(name, x, table.dtype)

        shape = tuple(index.shape)
        if self.by_slices:
            if index.ndim > 1:
                raise IndexError(f"Index is supposed to be a vector, but has shape {list(index.shape)}")
            shape = _with(table.shape, dim, index.numel())
            if not table.ndim and index.numel() != 1:
                raise RuntimeError(f"Index to scalar can have only 1 value, got {index.numel()} value(s)")
            if source and (source[0].ndim != table.ndim or known_true(source[0].shape != shape)):
                raise RuntimeError(
                    f"expected the source to have shape {list(shape)}, not {list(source[0].shape)}"
                )
        elif used:
            _check_within(index, "input", table, but=dim)
            for x in source:
                _check_within(index, "source", x, but=None)
        if used and known_true(_sizes(table)[dim] == 0):
            raise self._error_for(table)(f"every index is out of bounds for dimension {dim} with size 0")
        return (Output(contiguous_layout(table.shape if source else shape), table.dtype, device),)

    def _error_for(self, table: Tensor) -> type[Exception]:
        if not self.by_slices or (table.ndim > 1 and known_true(table.numel() == 0)):
            return RuntimeError
        return _OutOfBounds if table.ndim > 1 else IndexError

    def checks_elements(self, values: Values) -> bool:
        """No kernel runs on slices that are empty."""
        return self.strict and self.by_slices and known_true(values[0].numel() == 0)

    def checks(self, values: Values) -> Checks:
        (table, index, *_), params = self.split(values)
        dim, error = wrap_dim(params["dim"], table.ndim), self._error_for(table)
        size = _sizes(table)[dim]

        def check_index(index: Tensor) -> None:
            outside = (index < 0) | (index > min(size - 1, torch.iinfo(index.dtype).max))
            if not is_on_host(index):
                assert_on_device(~outside.any(), "triton_ops: index out of bounds")
            elif outside.any():
                raise error(
                    f"triton_ops.{self.name}: index {index[outside][0].item()} is out of bounds "
                    f"for dimension {dim} with size {size}"
                )

        checks: list[tuple[int, Callable[[Any], None]]] = []
        if not known_true(index.numel() == 0) and (is_on_host(index) or self.checks_elements(values)):
            checks.append((1, check_index))
        if "alpha" in params:
            checks.append((4, number_check("index_add: alpha", table.dtype, range_of(table.dtype))))
        return checks

    def plan(self, values: Values, targets: Sequence[Output]) -> Schedule:
        (first, index, *source), params = self.split(values)
        dim, target = wrap_dim(params["dim"], first.ndim), spec_of(targets[0], least_rank=1)
        table, places = spec_of(first, least_rank=1), spec_of(index, least_rank=1)
        if self.by_slices:
            rank = len(table.layout.shape)
            strides = _with([0] * rank, dim, places.layout.strides[0])
            places = places._replace(layout=Layout(_with([1] * rank, dim, index.numel()), strides))
        slots = inputs(2 + len(source))
        if not source:
            return Schedule(gather_scatter.plan("gather", target, table, places, dim), slots)

        plain = spec_of(source[0], least_rank=1)
        if not self.by_slices:
            plain = plain._replace(layout=Layout(places.layout.shape, plain.layout.strides))
        if scaled := "alpha" in params:
            slots.append(Number(4, _alpha_word(target.dtype)))
        specs = (target, table, places, plain)
        in_place, num_sms = targets[0].holds_first, sm_count(targets[0].device)
        return Schedule(scatter_plan.plan(self.action, specs, dim, in_place, scaled, num_sms), slots)

    def sharding_rule(self, values: Values) -> ShardingRule:
        (table, *others), params = self.split(values)
        aligned = others[1:] if self.by_slices else others
        if any(x.ndim != table.ndim for x in aligned):
            return ShardingRule()
        unequal = [k for k, size in enumerate(table.shape) if any(x.shape[k] != size for x in aligned)]
        return ShardingRule(
            table.shape, [wrap_dim(params["dim"], table.ndim), *unequal], apart=[1] if self.by_slices else []
        )

    def vmap_rule(self, values: Values, samples: Values, batch_dims: Sequence[int | None]) -> Values:
        """In the form of `gather` or `scatter_add`."""
        operands, params = self.split(values)
        table, index, *source = (
            x if x.ndim > 1 else x[:, None] for x in batch_first_in_all(operands, batch_dims)
        )
        dim = wrap_dim(params["dim"], samples[0].ndim) + 1
        if self.by_slices:
            along = _with([len(index), *[1] * (table.ndim - 1)], dim, index.shape[1])
            index = index.reshape(along).expand(_with(table.shape, dim, index.shape[1]))
        return (table, index, *source, dim, *values[len(operands) + 1 :])


def _in_atens_order(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @functools.wraps(function)
    def call(self: Tensor, *operands: Tensor, dim: int, **rest: Any) -> Tensor:
        return function(self, dim, *operands, **rest)

    return call


def _register(
    schema: str, action: gather_scatter.Action, derivatives: Derivatives, **fields: Any
) -> OpFunction:
    """Without a `reference`, it is torch's op of that name."""
    name, defaults = parse(schema).name, dict[str, Any](by_slices=False, autocast=None)
    if "reference" not in fields:
        defaults["reference"] = _in_atens_order(getattr(torch, name.strip("_")))
        defaults["in_place"] = _in_atens_order(getattr(Tensor, f"{name}_")) if action == "add" else None
    if in_place := fields.get("formula_in_place"):
        defaults["formula"] = formulas.on_a_copy(in_place)
    writable = 0 if action == "gather" else 1
    return register(
        _Indexing(
            schema=schema,
            action=action,
            derivatives=derivatives,
            writable_operands=writable,
            **defaults | fields,
        )
    )


def zeros_of(like: Tensor, shape: Sequence[int]) -> Tensor:
    """They take no memory: a scatter starts by copying them."""
    return torch.zeros((), dtype=like.dtype, device=like.device).expand(shape)


def _gather_grad(g: Tensor, index: Tensor, shape: torch.Size, dim: int) -> Tensor:
    return scatter_add(zeros_of(g, shape), dim, index, g)


def _gathered(x: Tensor, index: Tensor, dim: int) -> Tensor:
    return gather(x, dim, index)


def _index_select_grad(g: Tensor, index: Tensor, shape: torch.Size, dim: int) -> Tensor:
    return index_add(zeros_of(g, shape), dim, index, g)


def _selected(x: Tensor, index: Tensor, dim: int) -> Tensor:
    return index_select(x, dim, index)


def _padded_to(part: Tensor, shape: torch.Size) -> Tensor:
    """A source may be larger than the index, and the rest of it has no effect."""
    if part.ndim == len(shape) and all(known_true(a == b) for a, b in zip(part.shape, shape)):
        return part
    if known_true(part.numel() == 0):
        return part.new_zeros(shape)
    if not (part.ndim and shape):
        part = part.reshape([1] * len(shape))
    return pad(part, [width for a, b in zip(part.shape[::-1], shape[::-1]) for width in (0, b - a)])


@dataclass
class _OfScatter(Derivatives):
    """It is linear in the table and the source together."""

    name: str

    @property
    def op(self) -> Any:
        return REGISTERED[self.name].op

    def needs(self, operand: int, forward: bool) -> Sequence[str]:
        if operand == 0 and self.op.action == "add" and not forward:
            return ()
        return "index", "shapes", *(param.name for param in self.op.params)

    def backward(self, gradients: Tensors, saved: Saved, wanted: Sequence[bool]) -> Tensors:
        (g,) = gradients
        assert g is not None
        by_table, by_source = g, None
        if wanted[0] and self.op.action == "store":
            by_table = scatter_distinct(g, saved["dim"], saved["index"], zeros_of(g, saved["index"].shape))
        if wanted[2]:
            by_source = (index_select if self.op.by_slices else gather)(g, saved["dim"], saved["index"])
            if not isinstance(alpha := saved.get("alpha", 1), int) or alpha != 1:
                by_source = mul(by_source, alpha)
            by_source = _padded_to(by_source, saved["shapes"][2])
        return by_table, None, by_source

    def jvp(self, tangents: Tensors, saved: Saved) -> Tensors:
        table, _, source = tangents
        if source is None and self.op.action == "add":
            return [table]
        like = next(t for t in tangents if t is not None)
        table, source = (
            zeros_of(like, saved["shapes"][k]) if t is None else t for k, t in ((0, table), (2, source))
        )
        params = {param.name: saved[param.name] for param in self.op.params}
        return [REGISTERED[self.name](table, saved["index"], source, **params)]


_READS = Gate(EXACT, {"index": INDICES})
_ADDS = Gate(NOISY, {"index": INDICES}, accumulates=True)
_UNREPEATABLE = "Floats fall back under `torch.use_deterministic_algorithms`."

_gather = _register(
    "gather(Tensor self, int dim, Tensor index) -> Tensor",
    "gather",
    PerOperand((_gather_grad, None), (_gathered, None)),
    aten=[Aten("gather", lambda named: "a sparse gradient" if named["sparse_grad"] else named)],
    gate=_READS,
    same_bits=True,
    differences="`sparse_grad` falls back.",
)
_index_select = _register(
    "index_select(Tensor self, int dim, Tensor index) -> Tensor",
    "gather",
    PerOperand((_index_select_grad, None), (_selected, None)),
    aten=["index_select"],
    routed_by_default=False,
    gate=_READS,
    same_bits=True,
    by_slices=True,
    batched_as=_gathered,
)
_scatter_add = _register(
    "scatter_add(Tensor self, int dim, Tensor index, Tensor src) -> Tensor",
    "add",
    _OfScatter("scatter_add"),
    aten=["scatter_add"],
    routed_by_default=False,
    autocast=promote,
    gate=_ADDS,
    differences=_UNREPEATABLE,
    formula_in_place=formulas.scatter_add_,
)
_scaled_scatter_add = _register(
    "_scaled_scatter_add(Tensor self, int dim, Tensor index, Tensor src, *, Scalar alpha=1) -> Tensor",
    "add",
    _OfScatter("_scaled_scatter_add"),
    aten=(),
    gate=_ADDS,
    has_out=False,
    reference=lambda self, index, src, dim, alpha: self.scatter_add(dim, index, (src * alpha).to(src.dtype)),
    formula_in_place=formulas.scatter_add_,
)
_index_add = _register(
    "index_add(Tensor self, int dim, Tensor index, Tensor source, *, Scalar alpha=1) -> Tensor",
    "add",
    _OfScatter("index_add"),
    aten=["index_add"],
    routed_by_default=False,
    gate=_ADDS,
    differences=_UNREPEATABLE,
    by_slices=True,
    formula_in_place=formulas.index_add_,
    batched_as=lambda self, index, src, dim, alpha: _scaled_scatter_add(
        self, index, src, dim=dim, alpha=alpha
    ),
)
_scatter = _register(
    "_scatter(Tensor self, int dim, Tensor index, Tensor src) -> Tensor",
    "store",
    _OfScatter("_scatter"),
    aten=(),
    gate=FED_BY_AN_OP,
    has_out=False,
)


def scatter_distinct(input: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    """`torch.scatter` for indices that do not repeat, which needs no atomics."""
    return _scatter(input, index, src, dim=dim)


def _coalesced(gradients: Tensors, _: Tensors) -> Tensors:
    """Whoever adds up the repeats of a sparse gradient would do so in its own type."""
    g, *others = gradients
    return (g if g is None else g.double().coalesce().to(g.dtype), *others)


def gather(
    input: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False, out: Tensor | None = None
) -> Tensor:
    """The elements that `index` names along `dim`, as `torch.gather`."""
    if sparse_grad:
        reporting.count_fallback("gather", "a sparse gradient")
        result = torch.gather(input, dim, index, sparse_grad=True, out=out)
        if result.dtype in dtypes.HALVES and not torch.compiler.is_compiling() and result.grad_fn:
            result.grad_fn.register_hook(_coalesced)
        return result
    return _gather(input, index, dim=dim, out=out)


def index_select(input: Tensor, dim: int, index: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The slices that `index` names along `dim`, as `torch.index_select`."""
    return _index_select(input, index, dim=dim, out=out)


def scatter_add(input: Tensor, dim: int, index: Tensor, src: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`input` plus `src` at the elements that `index` names along `dim`, as `torch.scatter_add`."""
    return _scatter_add(input, index, src, dim=dim, out=out)


def scatter_add_(input: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    """`scatter_add`, written into `input`."""
    return _scatter_add.in_place(input, index, src, dim=dim)


def index_add(
    input: Tensor,
    dim: int,
    index: Tensor,
    source: Tensor,
    *,
    alpha: dtypes.Number = 1,
    out: Tensor | None = None,
) -> Tensor:
    """`input` plus ``alpha * source`` at the slices that `index` names along `dim`, as `torch.index_add`."""
    return _index_add(input, index, source, dim=dim, alpha=as_number("index_add", "alpha", alpha), out=out)


def index_add_(input: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: dtypes.Number = 1) -> Tensor:
    """`index_add`, written into `input`."""
    return _index_add.in_place(input, index, source, dim=dim, alpha=as_number("index_add_", "alpha", alpha))
