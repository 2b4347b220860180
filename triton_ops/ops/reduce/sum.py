"""sum and mean."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from triton_ops import dtypes
from triton_ops._compat.dispatcher import REDUCTION_DTYPE_ERROR
from triton_ops.kernels.reduce import reducers
from triton_ops.library import Aten, Gate
from triton_ops.library.autocast import in_float32
from triton_ops.library.dtensor.rule import ShardGroup
from triton_ops.library.gate import REDUCTION
from triton_ops.ops.pointwise.base.formulas import unpack
from triton_ops.ops.pointwise.copy import to
from triton_ops.ops.pointwise.division import div
from triton_ops.ops.reduce.base import (
    DIMS_AND_DTYPE,
    Dims,
    reduced_count,
    reduced_dims,
    reduction,
    with_dims_kept,
)

__all__ = ["mean", "sum"]

IN_FLOAT32 = in_float32(dtype_position=3)


def widened(self: Tensor, dtype: torch.dtype | None, **_: Any) -> torch.dtype:
    return dtype or dtypes.of_sum(self.dtype)


def _over_dims(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def reference(self: Tensor, dim: Dims = None, keepdim: bool = False, **rest: Any) -> Tensor:
        if dim is None and not keepdim and "out" not in rest:  # all that sparse tensors have
            return function(self, **rest)
        return function(self, dim, keepdim, **rest)

    return reference


def _without_overflow(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def formula(
        self: Tensor, dim: Dims = None, keepdim: bool = False, dtype: torch.dtype | None = None
    ) -> Tensor:
        result = dtype or self.dtype
        if not result.is_floating_point:
            return function(self, dim, keepdim, dtype=dtype)
        x = self.to(result).to(dtypes.compute_type(result))
        plain = function(x, dim, keepdim)
        if not reducers.may_overflow(self.dtype, result):
            return plain.to(result)
        small, most = function(x * 2.0**-64, dim, keepdim), torch.finfo(x.dtype).max * 2.0**-64
        if function is torch.mean:  # of finite terms it is finite, however their sum was rounded
            small = torch.where(small.isfinite(), small.clamp(-most, most), small)
        return torch.where(plain.isfinite(), plain, small * 2.0**64).to(result)

    return formula


def _spread(g: Tensor, shape: torch.Size, input_dtype: torch.dtype, dim: Dims, keepdim: bool) -> Tensor:
    return with_dims_kept(to(g, input_dtype), len(shape), dim, keepdim).expand(shape)


def sum_shares(t: Tensor, dim: Dims, keepdim: bool) -> Tensor:
    """A tangent of the result, from the shares of the input's elements."""
    return _sum(t, dim=dim, keepdim=keepdim, dtype=t.dtype)


def _over_shards(
    averages: bool,
    group: ShardGroup,
    self: Tensor,
    *,
    dim: Dims,
    keepdim: bool,
    dtype: torch.dtype | None,
    count: int,
) -> Tensor:
    result = widened(self, dtype)
    wide = dtypes.of_partial_sum(result)
    total = group.total(sum(to(self, result) if wide != result else self, dim, keepdim, dtype=wide))
    return to(div(total, count) if averages else total, result)


_sum = reduction(
    f"sum(Tensor self, {DIMS_AND_DTYPE}) -> Tensor",
    lambda self, result, **_: reducers.total(self.dtype, result),
    aten=[Aten("sum", wrappers=("default",))],
    gate=Gate(REDUCTION, exact_on_whole_numbers=True),
    reference=_over_dims(torch.sum),
    formula=_without_overflow(torch.sum),
    result_type=widened,
    grad=_spread,
    tangent=sum_shares,
    exchange=functools.partial(_over_shards, False),
    autocast=IN_FLOAT32,
    dtypes_from_out=dtypes.SUPPORTED,
)


def _sum_of_packed(
    self: Tensor, dim: Dims = None, keepdim: bool = False, dtype: torch.dtype | None = None
) -> Tensor:
    plain, small = (
        x.sum(reduced_dims(dim, x.ndim), keepdim) for x in unpack(self.to(dtypes.compute_type(self.dtype)))
    )
    return torch.where(plain.isfinite(), plain, small * 2.0**64).to(dtype or self.dtype)


def _packed_over_shards(
    group: ShardGroup, self: Tensor, *, dim: Dims, keepdim: bool, dtype: torch.dtype | None, count: int
) -> Tensor:
    result = dtype or self.dtype
    return to(group.total(_packed_sum(self, dim, keepdim=keepdim, dtype=dtypes.compute_type(result))), result)


_packed_sum = reduction(
    f"_packed_sum(Tensor self, {DIMS_AND_DTYPE}) -> Tensor",
    lambda self, *_, **__: reducers.packed_total(dtypes.compute_type(self.dtype)),
    aten=(),
    gate=Gate(REDUCTION, replayable=False),
    formula=_sum_of_packed,
    result_type=widened,
    grad=_spread,
    tangent=sum_shares,
    exchange=_packed_over_shards,
    autocast=None,
    has_out=False,
)
"""Of the terms of a `Packed` gradient."""


def mean_type(self: Tensor, dtype: torch.dtype | None, **_: Any) -> torch.dtype:
    if dtypes.is_integral(result := dtype or self.dtype):
        raise REDUCTION_DTYPE_ERROR(f"the result must be a floating point type, but it is {result}")
    return result


def _mean_grad(g: Tensor, shape: torch.Size, input_dtype: torch.dtype, dim: Dims, keepdim: bool) -> Tensor:
    wide = to(g, torch.promote_types(g.dtype, input_dtype))
    return _spread(div(wide, reduced_count(shape, dim)), shape, input_dtype, dim, keepdim)


_mean = reduction(
    f"mean(Tensor self, {DIMS_AND_DTYPE}) -> Tensor",
    lambda self, result, dim, **_: reducers.mean(self.dtype, result, reduced_count(self.shape, dim)),
    aten=[Aten("mean", wrappers=("default",))],
    gate=Gate(REDUCTION, exact_on_whole_numbers=True),
    autocast=None,
    differences="Refuses an integer `out`.",
    reference=_over_dims(torch.mean),
    formula=_without_overflow(torch.mean),
    result_type=mean_type,
    grad=_mean_grad,
    exchange=functools.partial(_over_shards, True),
    tangent=lambda t, dim, keepdim: mean(t, dim, keepdim),
    dtypes_from_out=dtypes.FLOATS,
)


def sum(
    input: Tensor,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """The sum over `dim`, or over all dims, as `torch.sum`."""
    return _sum(input, dim=dim, keepdim=keepdim, dtype=dtype, out=out)


def mean(
    input: Tensor,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """The mean over `dim`, or over all dims, as `torch.mean`."""
    return _mean(input, dim=dim, keepdim=keepdim, dtype=dtype, out=out)
