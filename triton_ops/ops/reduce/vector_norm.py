"""vector_norm."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from triton_ops import dtypes
from triton_ops._compat.dispatcher import REDUCTION_DTYPE_ERROR
from triton_ops.kernels.reduce import vector_norm as norm_reducers
from triton_ops.library import Gate
from triton_ops.library.autocast import in_float32
from triton_ops.library.derivatives import is_last_derivative
from triton_ops.library.dtensor.rule import ShardGroup
from triton_ops.library.function import as_number
from triton_ops.library.gate import AWAY_FROM_ZERO, NOISY_REDUCTION
from triton_ops.ops import exponents
from triton_ops.ops.pointwise.arithmetic import mul
from triton_ops.ops.pointwise.base import formulas
from triton_ops.ops.pointwise.copy import to
from triton_ops.ops.pointwise.gradient.fused import Fused
from triton_ops.ops.pointwise.gradient.trace import where
from triton_ops.ops.reduce import sum as sums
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
from triton_ops.ops.reduce.minmax import matches, split_among
from triton_ops.ops.reduce.vector_norm_gradient import (
    gradient_from_stats,
    ratio_power_in_aten,
    times_sign,
    weighted_power,
)

__all__ = ["vector_norm"]


def as_order(op: str, name: str, value: Any) -> Any:
    if isinstance(number := as_number(op, name, value), complex):
        raise RuntimeError(f"triton_ops.{op}: Expected a non-complex scalar as the order of norm.")
    return number


def has_identity(p: float) -> bool:
    """Whether no elements have a norm."""
    return not (p < 0 or p == math.inf)


def _norm_type(self: Tensor, ord: float, dim: Dims, dtype: torch.dtype | None, **_: Any) -> torch.dtype:
    result = dtype or self.dtype
    if dtypes.is_integral(self.dtype) or dtypes.is_integral(result):
        raise REDUCTION_DTYPE_ERROR(f"Expected floating point types, but got {self.dtype} and dtype={dtype}")
    if torch.promote_types(self.dtype, result) != result:
        raise RuntimeError(f"the input's {self.dtype} should be convertible without narrowing to {result}")
    if not has_identity(ord) and (empty := empty_dims(self, dim)):
        raise RuntimeError(
            f"cannot compute the {ord} norm on the dimension {empty[0]} because this dimension is empty "
            "and the operation does not have an identity"
        )
    return result


def has_stats(p: float) -> bool:
    """The other norms' derivatives need no more than signs and ties."""
    return p not in (0, 1) and not math.isinf(p)


def unrounded(
    tensors: Sequence[Tensor], out: Tensor, norm: Callable[..., Tensor]
) -> tuple[Sequence[Tensor], Tensor]:
    """Tensors with the same derivatives, and their `norm` in fp64 and in its range."""
    if any(x.dtype == torch.float64 for x in tensors):
        scale = _inwards(out.detach())
        tensors = [mul(to(x, torch.float64), scale) for x in tensors]
    return tensors, norm(tensors)


_inwards = Fused(lambda norm: where(norm.isinf(), 2.0**-64, where(norm < 2.0**-1000, 2.0**64, 1)))


def ties_with(x: Tensor, norm: Tensor) -> Tensor:
    norm = norm if norm.ndim else norm.view([1] * x.ndim)  # promotion would round a 0-dim one to x's dtype
    return matches(x, norm, nan_matches=True, by_magnitude=True)


_signed_at_ties = Fused(lambda x, ties, share: x.sign() * (ties * share))


def weigh(weight: Tensor, x: Tensor, norm: Tensor, p: float, count: Callable[[Tensor], Tensor]) -> Tensor:
    """`weight` times the norm's derivative by each element. `count` says how many share a mask's ties."""
    if p == 0:
        return torch.zeros_like(x)
    if p == 1:
        return times_sign(x, weight)
    if math.isinf(p):
        ties = ties_with(x, norm)
        return _signed_at_ties(x, ties, split_among(weight, count(ties)))
    return weighted_power(x, norm, weight, p - 1)


def _weigh_over(weight: Tensor, self: Tensor, out: Tensor, ord: float, dim: Dims, keepdim: bool) -> Tensor:
    norm = with_dims_kept(out, self.ndim, dim, keepdim)
    if has_stats(ord):
        (self,), norm = unrounded(
            [self], norm, lambda xs: vector_norm(xs[0], ord, dim, True, dtype=torch.float64)
        )
    return weigh(weight, self, norm, ord, lambda ties: sums.sum(ties, dim, True))


def _grad(g: Tensor, self: Tensor, out: Tensor, ord: float, dim: Dims, keepdim: bool) -> Tensor:
    return _weigh_over(with_dims_kept(g, self.ndim, dim, keepdim), self, out, ord, dim, keepdim)


def _grad_from_stats(
    g: Tensor, self: Tensor, out: Tensor, scale: Tensor, factor: Tensor, ord: float, dim: Dims, keepdim: bool
) -> Tensor:
    if not is_last_derivative(g, self):
        return _grad(g, self, out, ord, dim, keepdim)
    scale, factor, g = (with_dims_kept(x, self.ndim, dim, keepdim) for x in (scale, factor, g))
    return gradient_from_stats(self, scale, factor, g, ord)


def _tangent(t: Tensor, self: Tensor, out: Tensor, ord: float, dim: Dims, keepdim: bool) -> Tensor:
    shares = _weigh_over(to(t, dtypes.compute_type(t.dtype)), self, out, ord, dim, keepdim)
    return sums.sum_shares(shares, dim, keepdim)


def neutral_for(p: float) -> float:
    """An element that leaves a norm as it is."""
    return math.inf if p < 0 else 0


def join_norms(parts: Tensor, p: float, norm: Callable[..., Tensor] | None = None) -> Tensor:
    """From the norms of the parts, along dim 0. Unlike sums of powers, they keep to the result's range."""
    return (norm or vector_norm)(parts, 1 if p == 0 else p, 0)


def _never_empty(shard: Tensor, ord: float, dim: Dims) -> Tensor:
    if not empty_dims(shard, dim):
        return shard
    dims = reduced_dims(dim, shard.ndim)
    return shard.new_full([1 if k in dims else size for k, size in enumerate(shard.shape)], neutral_for(ord))


def _over_shards(
    group: ShardGroup,
    self: Tensor,
    *,
    ord: float,
    dim: Dims,
    keepdim: bool,
    dtype: torch.dtype | None,
    count: int,
) -> Tensor:
    result = dtype or self.dtype
    part = vector_norm(_never_empty(self, ord, dim), ord, dim, keepdim, dtype=dtypes.compute_type(result))
    return to(join_norms(group.stacked(part), ord), result)


def _stats_over_shards(
    group: ShardGroup,
    self: Tensor,
    *,
    ord: float,
    dim: Dims,
    keepdim: bool,
    dtype: torch.dtype | None,
    count: int,
) -> tuple[Tensor, ...]:
    """The norms travel in fp64. One near an end of its range is brought inwards, and marked by its sign."""
    shard = _never_empty(self, ord, dim)
    part, scale, factor = _with_stats(shard, ord=ord, dim=dim, keepdim=keepdim, dtype=torch.float64)
    inwards = _inwards(part)
    is_plain = (inwards == 1) | (scale == 0) | scale.isinf() | (factor == 0)
    parts = group.stacked(torch.where(is_plain, part, -scale * inwards * factor ** (1 / (1 - ord))))
    units = torch.where(parts < 0, torch.where(parts < -1, 2.0**64, 2.0**-64), 1)
    norm = join_norms(parts * units, ord)
    inwards = _inwards(norm)
    near = join_norms(parts * (units * inwards), ord)

    info, result, settled = torch.finfo(self.dtype), dtype or self.dtype, (near == 0) | near.isinf()
    scale = norm.clamp(info.tiny * info.eps, info.max).to(self.dtype).to(dtypes.compute_type(self.dtype))
    if ord == 2:  # the kernel of the gradient expects a power of two
        scale = exponents.power_of_two(exponents.exponent_of(scale), scale.dtype)
        factor = torch.where(settled, 0, scale * inwards / near)
    else:
        factor = torch.where(settled, 1, (scale * inwards / near) ** (ord - 1))
        scale = torch.where(settled, near, scale)
    return to(norm, result), scale.to(self.dtype), factor.to(dtypes.compute_type(result))


def _aten_with_stats(
    self: Tensor, ord: float, dim: Dims = None, keepdim: bool = False, dtype: torch.dtype | None = None
) -> tuple[Tensor, ...]:
    dims, sizes = reduced_dims(dim, self.ndim), self.detach().abs().double()
    scale = sizes.amin(dims, True) if ord < 0 else sizes.amax(dims, True)
    settled = (scale == 0) | scale.isinf()
    total = torch.where(settled, 1, ratio_power_in_aten(self, scale, ord)[0].sum(dims, True))
    norm = formulas.product(scale, torch.ones_like(scale), total ** (1 / ord), total.log() / ord)
    factor, result = total ** (1 / ord - 1), dtype or self.dtype
    if ord == 2:  # the kernel of the gradient expects a power of two
        power = exponents.power_of_two(
            exponents.exponent_of(scale.to(dtypes.compute_type(result))), scale.dtype
        )
        scale, factor = power, torch.where(settled, 0, factor * (power / scale))
    results = norm.to(result), scale.to(self.dtype), factor.to(dtypes.compute_type(result))
    return results if keepdim else tuple(each.squeeze(dims) for each in results)


def norm_in_aten(
    self: Tensor, ord: float, dim: Dims = None, keepdim: bool = False, dtype: torch.dtype | None = None
) -> Tensor:
    """aten's own takes powers that may leave the range."""
    if has_stats(ord) and not empty_dims(self, dim):
        return _aten_with_stats(self, ord, dim, keepdim, dtype)[0]
    return torch.linalg.vector_norm(self, ord, dim, keepdim, dtype=dtype)


_with_stats = reduction(
    f"_vector_norm(Tensor self, float ord=2., {DIMS_AND_DTYPE}) -> {STATS}",
    lambda self, result, ord, **_: norm_reducers.norm_and_stats(result, ord),
    public_name="vector_norm",
    formula=_aten_with_stats,
    result_type=_norm_type,
    grad=_grad_from_stats,
    tangent=_tangent,
    decompose_when_compiled=False,
    exchange=_stats_over_shards,
    **WITH_STATS,
)


def _recorded(self: Tensor, ord: float, dim: Dims, keepdim: bool, dtype: torch.dtype | None) -> Tensor | None:
    if not has_stats(ord) or empty_dims(self, dim):
        return None
    return _with_stats(self, ord=ord, dim=dim, keepdim=keepdim, dtype=dtype)[0]


_vector_norm = reduction(
    f"vector_norm(Tensor self, float ord=2., {DIMS_AND_DTYPE}) -> Tensor",
    lambda self, result, ord, **_: norm_reducers.norm(result, ord),
    aten=["linalg_vector_norm"],
    gate=Gate(NOISY_REDUCTION, AWAY_FROM_ZERO),
    reference=torch.linalg.vector_norm,
    formula=norm_in_aten,
    recorded_as=_recorded,
    result_type=_norm_type,
    grad=_grad,
    tangent=_tangent,
    autocast=in_float32(dtype_position=4),
    autocast_as="linalg_vector_norm",
    decompose_when_compiled=False,
    exchange=_over_shards,
)


def vector_norm(
    x: Tensor,
    ord: float = 2,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """The p-norm over `dim`, as `torch.linalg.vector_norm`, and right whenever it fits the result's type."""
    return _vector_norm(
        x, ord=as_order("vector_norm", "ord", ord), dim=dim, keepdim=keepdim, dtype=dtype, out=out
    )
