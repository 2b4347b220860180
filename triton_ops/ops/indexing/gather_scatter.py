"""gather and index_select; scatter_add and index_add, which are their gradients; and scatter."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from triton_ops import dtypes, reporting
from triton_ops.library import Aten, Gate
from triton_ops.library.aten import Named
from triton_ops.library.autocast import promote
from triton_ops.library.derivatives import Derivatives, PerOperand, Saved, Tensors
from triton_ops.library.function import as_number
from triton_ops.library.gate import EXACT, INDICES, NOISY, Sampler
from triton_ops.library.register import REGISTERED
from triton_ops.ops.indexing import formulas
from triton_ops.ops.indexing.along_a_dim import declare, padded_to
from triton_ops.ops.indexing.base import distinct_below, indices_from, last_store_wins, zeros_of
from triton_ops.ops.pointwise.arithmetic import mul
from triton_ops.ops.pointwise.base.declare import FED_BY_AN_OP

__all__ = [
    "gather",
    "index_add",
    "index_add_",
    "index_select",
    "scatter",
    "scatter_",
    "scatter_add",
    "scatter_add_",
]


def _gather_grad(g: Tensor, index: Tensor, shape: torch.Size, dim: int) -> Tensor:
    return scatter_add(zeros_of(g, shape), dim, index, g)


def _gathered(x: Tensor, index: Tensor, dim: int) -> Tensor:
    return gather(x, dim, index)


def _index_select_grad(g: Tensor, index: Tensor, shape: torch.Size, dim: int) -> Tensor:
    return index_add(zeros_of(g, shape), dim, index, g)


def _selected(x: Tensor, index: Tensor, dim: int) -> Tensor:
    return index_select(x, dim, index)


@dataclass
class _OfScatter(Derivatives):
    """It is linear in the table and the source together."""

    name: str

    @property
    def op(self) -> Any:
        return REGISTERED[self.name].op

    def needs(self, operand: int, forward: bool) -> Sequence[str]:
        if operand == 0 and self.op.reduce == "sum" and not forward:
            return ()
        return "index", "shapes", *(param.name for param in self.op.params)

    def backward(self, gradients: Tensors, saved: Saved, wanted: Sequence[bool]) -> Tensors:
        (g,) = gradients
        assert g is not None
        by_table, by_source = g, None
        if wanted[0] and self.op.reduce == "store":
            by_table = _scatter(g, saved["index"], 0, dim=saved["dim"])
        if wanted[2]:
            by_source = (index_select if self.op.by_slices else gather)(g, saved["dim"], saved["index"])
            if not isinstance(alpha := saved.get("alpha", 1), int) or alpha != 1:
                by_source = mul(by_source, alpha)
            by_source = padded_to(by_source, saved["shapes"][2])
        return by_table, None, by_source

    def jvp(self, tangents: Tensors, saved: Saved) -> Tensors:
        table, _, source = tangents
        if source is None and self.op.reduce == "sum":
            return [table]
        like = next(t for t in tangents if t is not None)
        table = zeros_of(like, saved["shape"]) if table is None else table
        shape = saved["shapes"][2]  # a number has none
        terms = source if source is not None else 0 if shape is None else zeros_of(like, shape)
        params = {param.name: saved[param.name] for param in self.op.params}
        return [REGISTERED[self.name](table, saved["index"], terms, **params)]


def _from_atens_scatter(named: Named) -> Named:
    return named | {"src": named["value"]} if "value" in named else named


def _distinct(x: Tensor, sampler: Sampler) -> Tensor:
    return distinct_below(sampler.line_length, x, sampler.params["dim"], sampler)


def _repeats(input: Tensor, dim: int, index: Tensor, *_: Any, **__: Any) -> bool:
    return index.numel() > 1 and bool((index.sort(dim).values.diff(dim=dim) == 0).any())


_READS = Gate(EXACT, {"index": INDICES})
_ADDS = Gate(NOISY, {"index": INDICES}, accumulates=True)

_gather = declare(
    "gather(Tensor self, int dim, Tensor index) -> Tensor",
    None,
    PerOperand((_gather_grad, None), (_gathered, None)),
    aten=[Aten("gather", lambda named: "a sparse gradient" if named["sparse_grad"] else named)],
    gate=_READS,
    same_bits=True,
    differences="`sparse_grad` falls back.",
)
_index_select = declare(
    "index_select(Tensor self, int dim, Tensor index) -> Tensor",
    None,
    PerOperand((_index_select_grad, None), (_selected, None)),
    aten=["index_select"],
    gate=_READS,
    same_bits=True,
    by_slices=True,
    batched_as=_gathered,
)
_scatter_add = declare(
    "scatter_add(Tensor self, int dim, Tensor index, Tensor src) -> Tensor",
    "sum",
    _OfScatter("scatter_add"),
    aten=["scatter_add"],
    autocast=promote,
    gate=_ADDS,
    formula_in_place=formulas.scatter_add_,
)
_scaled_scatter_add = declare(
    "_scaled_scatter_add(Tensor self, int dim, Tensor index, Tensor src, *, Scalar alpha=1) -> Tensor",
    "sum",
    _OfScatter("_scaled_scatter_add"),
    aten=(),
    gate=_ADDS,
    has_out=False,
    reference=lambda self, index, src, dim, alpha: self.scatter_add(dim, index, (src * alpha).to(src.dtype)),
    formula_in_place=formulas.scatter_add_,
)
_index_add = declare(
    "index_add(Tensor self, int dim, Tensor index, Tensor source, *, Scalar alpha=1) -> Tensor",
    "sum",
    _OfScatter("index_add"),
    aten=["index_add"],
    gate=_ADDS,
    by_slices=True,
    formula_in_place=formulas.index_add_,
    batched_as=lambda self, index, src, dim, alpha: _scaled_scatter_add(
        self, index, src, dim=dim, alpha=alpha
    ),
)
_scatter = declare(
    "scatter.src(Tensor self, int dim, Tensor index, Tensor src) -> Tensor",
    "store",
    _OfScatter("scatter"),
    numbers={"value": ("src",)},
    aten=[Aten("scatter", _from_atens_scatter, passes={"src": "value"}, without="reduce")],
    gate=Gate(EXACT, {"index": indices_from(_distinct)}, around_both=last_store_wins(_repeats)),
    same_bits=True,
    differences="With `reduce`, it runs `scatter_reduce`.",
)
_scatter_distinct = declare(
    "_scatter(Tensor self, int dim, Tensor index, Tensor src) -> Tensor",
    "store",
    _OfScatter("_scatter"),
    aten=(),
    gate=FED_BY_AN_OP,
    is_distinct=True,
    has_out=False,
)


def scatter_distinct(input: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    """`torch.scatter` for indices that do not repeat, which never needs a sort."""
    return _scatter_distinct(input, index, src, dim=dim)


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


def _stored(
    in_place: bool,
    input: Tensor,
    dim: int,
    index: Tensor,
    src: Any,
    value: Any,
    reduce: str | None,
    **out: Any,
) -> Tensor:
    if (src is None) == (value is None):
        raise TypeError("triton_ops.scatter: expected either src or value")
    src = src if value is None else as_number("scatter", "value", value)
    if reduce is None:
        return (_scatter.in_place if in_place else _scatter)(input, index, src, dim=dim, **out)
    if reduce not in ("add", "multiply"):
        raise RuntimeError("triton_ops.scatter: reduce argument must be either add or multiply.")
    if not isinstance(src, Tensor):
        src = input.new_full((), src).expand(index.shape)
    op = REGISTERED["scatter_reduce"]
    how = "sum" if reduce == "add" else "prod"
    return (op.in_place if in_place else op)(input, index, src, dim=dim, reduce=how, **out)


def scatter(
    input: Tensor,
    dim: int,
    index: Tensor,
    src: dtypes.Operand | None = None,
    *,
    value: dtypes.Number | None = None,
    reduce: str | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`input` with `src` or `value` at the elements that `index` names along `dim`, as `torch.scatter`."""
    return _stored(False, input, dim, index, src, value, reduce, out=out)


def scatter_(
    input: Tensor,
    dim: int,
    index: Tensor,
    src: dtypes.Operand | None = None,
    *,
    value: dtypes.Number | None = None,
    reduce: str | None = None,
) -> Tensor:
    """`scatter`, written into `input`."""
    return _stored(True, input, dim, index, src, value, reduce)
