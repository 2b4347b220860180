"""logsumexp."""

from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from triton_ops import dtypes
from triton_ops._compat.language import jit
from triton_ops.kernels.math import in_range
from triton_ops.kernels.reduce import reducers
from triton_ops.library import Gate
from triton_ops.library.derivatives import is_last_derivative
from triton_ops.library.gate import EXPONENTS, REDUCTION
from triton_ops.library.writes import written
from triton_ops.ops.pointwise.arithmetic import mul, neg, sub
from triton_ops.ops.pointwise.base import formulas
from triton_ops.ops.pointwise.base.declare import FED_BY_AN_OP, STEP, diagonal, entry
from triton_ops.ops.pointwise.base.promotion import Types, floats_only
from triton_ops.ops.pointwise.clamp import nan_to_num
from triton_ops.ops.pointwise.copy import to
from triton_ops.ops.reduce.base import (
    DIMS_AND_DTYPE,
    STATS,
    WITH_STATS,
    Dims,
    empty_dims,
    reduced_dims,
    reduction,
    with_dims_kept,
)
from triton_ops.ops.reduce.minmax import amax
from triton_ops.ops.reduce.sum import IN_FLOAT32, mean_type, sum_shares

__all__ = ["logsumexp"]


def _weighted_in_aten(self: Tensor, total: Tensor, weight: Tensor) -> Tensor:
    e, rest = formulas.split_exp(self - total)
    return weight * rest * e


@entry(
    "_softmax_weighted(Tensor self, Tensor total, Tensor weight) -> Tensor",
    reference=lambda self, total, weight: weight * (self - total).exp(),
    formula=_weighted_in_aten,
    types=floats_only,
    derivatives=diagonal(
        lambda g, out: mul(g, out),
        lambda g, out: neg(mul(g, out)),
        lambda g, self, total: _weighted(self, total, g),
    ),
    gate=STEP,
)
@jit
def _softmax_weighted(x: tl.tensor, total: tl.tensor, weight: tl.tensor) -> tl.tensor:
    e, rest = in_range.split_exp(x - total, False)
    return weight * rest * e


def _weighted(x: Tensor, total: Tensor, weight: Tensor) -> Tensor:
    return _softmax_weighted(x, total, weight)


@entry(
    "_logsumexp_gradient(Tensor self, Tensor peak, Tensor factor, Tensor weight) -> Tensor",
    reference=lambda self, peak, factor, weight: (weight * factor * (self - peak).exp()).to(self.dtype),
    formula=lambda self, peak, factor, weight: _weighted_in_aten(self, peak, weight * factor),
    types=lambda *operands: Types(operands[0].dtype, floats_only(*operands).inputs),
    gate=FED_BY_AN_OP,
)
@jit
def _logsumexp_gradient(
    x: tl.tensor, peak: tl.tensor, factor: tl.tensor, weight: tl.tensor, half_result: tl.constexpr
) -> tl.tensor:
    e, rest = in_range.split_exp(x - peak, half_result)
    return weight * factor * rest * e


def _aten_logsumexp(
    self: Tensor,
    dim: Dims = None,
    keepdim: bool = False,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    dtype = dtype or (self.dtype if out is None else out.dtype)
    dims = reduced_dims(dim, self.ndim) or (0,)
    result = torch.logsumexp(self.to(torch.promote_types(self.dtype, dtype)), dims, keepdim)
    return written(result.to(dtypes.floating(dtype)), out)


def _widened(self: Tensor, dtype: torch.dtype | None) -> Tensor:
    return self.to(dtypes.compute_type(torch.promote_types(self.dtype, dtype or self.dtype)))


def _rounding_once(
    self: Tensor, dim: Dims = None, keepdim: bool = False, dtype: torch.dtype | None = None
) -> Tensor:
    return _aten_logsumexp(_widened(self, dtype), dim, keepdim).to(dtype or self.dtype)


def _aten_with_stats(
    self: Tensor, dim: Dims = None, keepdim: bool = False, dtype: torch.dtype | None = None
) -> tuple[Tensor, ...]:
    x, dims = _widened(self, dtype), reduced_dims(dim, self.ndim)
    peak = x.detach().amax(dims, True)
    total = torch.where((x == peak) & peak.isinf(), 0, x - peak).exp().sum(dims, True)
    results = (peak + total.log()).to(dtype or self.dtype), peak.to(self.dtype), total.reciprocal()
    return results if keepdim else tuple(each.squeeze(dims) for each in results)


def _result_type(self: Tensor, dtype: torch.dtype | None, **_: Any) -> torch.dtype:
    return mean_type(self, dtype or dtypes.floating(self.dtype))


def _weigh(weight: Tensor, self: Tensor, dim: Dims) -> Tensor:
    """`weight` times the softmax, by ops with derivatives. Less the peak, the total keeps its digits."""
    x = to(self, dtypes.compute_type(torch.promote_types(self.dtype, weight.dtype)))
    if not empty_dims(x, dim):
        x = sub(x, nan_to_num(amax(x.detach(), dim, True), 0, 0, 0))
    return _weighted(x, logsumexp(x, dim, True), weight)


def _grad(g: Tensor, self: Tensor, dim: Dims, keepdim: bool) -> Tensor:
    return _weigh(with_dims_kept(g, self.ndim, dim, keepdim), self, dim)


def _grad_from_stats(
    g: Tensor, self: Tensor, scale: Tensor, factor: Tensor, dim: Dims, keepdim: bool
) -> Tensor:
    if not is_last_derivative(g, self):
        return _grad(g, self, dim, keepdim)
    return _logsumexp_gradient(
        self, *(with_dims_kept(x, self.ndim, dim, keepdim) for x in (scale, factor, g))
    )


def logsumexp_tangent(t: Tensor, self: Tensor, dim: Dims, keepdim: bool) -> Tensor:
    return sum_shares(_weigh(t, self, dim), dim, keepdim)


_with_stats = reduction(
    f"_logsumexp(Tensor self, {DIMS_AND_DTYPE}) -> {STATS}",
    lambda self, result, **_: reducers.log_sum_exp(self.dtype, result, with_stats=True),
    public_name="logsumexp",
    formula=_aten_with_stats,
    result_type=_result_type,
    grad=_grad_from_stats,
    tangent=logsumexp_tangent,
    **WITH_STATS,
)


def _recorded(self: Tensor, dim: Dims, keepdim: bool, dtype: torch.dtype | None) -> Tensor | None:
    return None if empty_dims(self, dim) else _with_stats(self, dim=dim, keepdim=keepdim, dtype=dtype)[0]


_logsumexp = reduction(
    f"logsumexp(Tensor self, {DIMS_AND_DTYPE}) -> Tensor",
    lambda self, result, **_: reducers.log_sum_exp(self.dtype, result),
    aten=["logsumexp"],
    gate=Gate(REDUCTION, EXPONENTS),
    differences="Has `dtype` and `dim=None`.",
    reference=_aten_logsumexp,
    formula=_rounding_once,
    result_type=_result_type,
    grad=_grad,
    tangent=logsumexp_tangent,
    recorded_as=_recorded,
    autocast=IN_FLOAT32,
    dtypes_from_out=dtypes.FLOATS,
)


def logsumexp(
    input: Tensor,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """``log(sum(exp(input)))`` in one pass and without overflow, as `torch.logsumexp`."""
    return _logsumexp(input, dim=dim, keepdim=keepdim, dtype=dtype, out=out)
