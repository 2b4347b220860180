"""scatter_reduce."""

import functools
import math
from collections.abc import Sequence
from typing import Any, get_args

import torch
from torch import Tensor

from triton_ops._compat.compiler import known_true
from triton_ops.kernels.indexing.scatter_plan import WIDE_ROW
from triton_ops.kernels.indexing.scatter_problem import Reduce
from triton_ops.library import Gate, Output, Outs, Values
from triton_ops.library.checks import wrap_dim
from triton_ops.library.derivatives import Derivatives, Saved, Tensors
from triton_ops.library.gate import EXACT, INDICES, NOISY, Domain, Named, Sampler, Tolerance
from triton_ops.library.writes import written
from triton_ops.ops.indexing import formulas
from triton_ops.ops.indexing.along_a_dim import AlongADim, declare, padded_to
from triton_ops.ops.indexing.base import zeros_of
from triton_ops.ops.indexing.gather_scatter import scatter_add
from triton_ops.ops.indexing.shares import Shares

__all__ = ["scatter_reduce", "scatter_reduce_"]

_REDUCTIONS = get_args(Reduce)[1:]
_ALSO = {"max": "amax", "min": "amin"}


class _ScatterReduce(AlongADim):
    def meta(self, values: Values, outs: Outs) -> tuple[Output, ...]:
        if (reduce := self.reduction(values)) not in _REDUCTIONS:
            raise RuntimeError(f"reduce argument must be either sum, prod, mean, amax or amin, got {reduce}")
        if values[0].dtype == torch.bool and reduce != "sum":
            raise NotImplementedError(f"{reduce} is not implemented for bool")
        return super().meta(values, outs)

    def loses_to_eager(self, values: Values) -> bool:
        """Short rows do not repay the sort for a mean or a product."""
        table, index, _, dim, reduce, _ = values
        row = math.prod(
            n for d, n in enumerate(index.shape) if d != wrap_dim(dim, table.ndim) and not index.stride(d)
        )
        is_short = reduce in ("mean", "prod") and row < WIDE_ROW
        return (is_short and self.eager_is_as_good(table)) or super().loses_to_eager(values)

    def reduction(self, values: Values) -> Any:
        return _ALSO.get(values[4], values[4])


def _in_aten(function: Any) -> Any:
    """With only the used part of the source, to all of which aten's gradient of a product may go."""

    def call(
        self: Tensor, index: Tensor, src: Tensor, *, reduce: str, out: Any = None, **rest: Any
    ) -> Tensor:
        terms = _used_part(src, index) if index.numel() and src.ndim == index.ndim else src
        return written(function(self, index.long(), terms, reduce=_ALSO.get(reduce, reduce), **rest), out)

    return call


@functools.wraps(Tensor.scatter_reduce_)
def _in_place(self: Tensor, index: Tensor, src: Tensor, **params: Any) -> Tensor:
    return self.copy_(_in_aten(formulas.plain_scatter_reduce)(self.clone(), index, src, **params))


def _used_part(src: Tensor, index: Tensor) -> Tensor:
    if not (src.ndim and index.ndim):
        return src.reshape(-1)[:1].reshape(index.shape)
    return src[tuple(map(slice, index.shape))]


class _Derivatives(Derivatives):
    def needs(self, operand: int, forward: bool) -> Sequence[str]:
        return "self", "index", "src", "out", "dim", "reduce", "include_self"

    def _shares(self, saved: Saved) -> Shares:
        table, index, src, out, dim, reduce, include_self = (saved[name] for name in self.needs(0, False))
        return Shares(table, index, _used_part(src, index), out, dim, _ALSO.get(reduce, reduce), include_self)

    def backward(self, gradients: Tensors, saved: Saved, wanted: Sequence[bool]) -> Tensors:
        (g,) = gradients
        assert g is not None
        if known_true(saved["index"].numel() == 0):
            return g, None, g.new_zeros(saved["src"].shape)
        shares = self._shares(saved)
        by_source = padded_to(shares.of_terms(g), saved["src"].shape) if wanted[2] else None
        return shares.of_table(g) if wanted[0] else None, None, by_source

    def jvp(self, tangents: Tensors, saved: Saved) -> Tensors:
        table, _, source = tangents
        if known_true(saved["index"].numel() == 0):
            return [table]
        shares, out = self._shares(saved), saved["out"]
        total = zeros_of(out, out.shape) if table is None else shares.of_table(table)
        if source is None:
            return [total]
        terms = shares.of_terms(tangent=_used_part(source, shares.index))
        return [scatter_add(total, shares.dim, shares.index, terms)]


def _term(x: Tensor, sampler: Sampler) -> Tensor:
    """However many meet in a slot, their product stays in range."""
    if sampler.params["reduce"] != "prod" or not x.is_floating_point():
        return x
    return x.where(sampler.uniform(x) < 8 / max(x.numel(), 1) ** 0.5, x.sign())


TERMS = Domain(_term, near_zero=False)


def tolerance_of(named: Named) -> Tolerance:
    return EXACT if named.get("reduce") in ("amax", "amin", *_ALSO) else NOISY


def _eager(
    self: Tensor, index: Tensor, src: Tensor, dim: int, reduce: str, include_self: bool, out: Any
) -> Tensor:
    return torch.scatter_reduce(self, dim, index, src, reduce, include_self=include_self, out=out and out[0])


_scatter_reduce = declare(
    "scatter_reduce(Tensor self, int dim, Tensor index, Tensor src, str reduce, *, "
    "bool include_self=True) -> Tensor",
    "sum",
    _Derivatives(),
    _ScatterReduce,
    aten=["scatter_reduce"],
    gate=Gate(tolerance_of, {"index": INDICES, "self": TERMS, "src": TERMS}, accumulates=True, eager=_eager),
    reference=_in_aten(formulas.plain_scatter_reduce),
    in_place=_in_place,
    formula=_in_aten(formulas.scatter_reduce),
    differences="A value that `include_self=False` leaves out shares no tie. "
    "The sum for an integer mean has 64 bits.",
)


def scatter_reduce(
    input: Tensor,
    dim: int,
    index: Tensor,
    src: Tensor,
    reduce: str,
    *,
    include_self: bool = True,
    out: Tensor | None = None,
) -> Tensor:
    """Reduces `src` into the elements that `index` names along `dim`, as `torch.scatter_reduce`."""
    return _scatter_reduce(input, index, src, dim=dim, reduce=reduce, include_self=include_self, out=out)


def scatter_reduce_(
    input: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    """`scatter_reduce`, written into `input`."""
    return _scatter_reduce.in_place(input, index, src, dim=dim, reduce=reduce, include_self=include_self)
