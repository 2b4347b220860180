"""cumsum, cumprod and logcumsumexp."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from triton_ops import dtypes
from triton_ops.kernels.scan import cumsum as cumsum_monoids, logcumsumexp as logcumsumexp_monoids, monoids
from triton_ops.kernels.scan.linear_recurrence import Recurrence, recurrence
from triton_ops.library import Param
from triton_ops.library.autocast import in_float32
from triton_ops.library.dtensor.rule import ShardGroup
from triton_ops.ops.pointwise.arithmetic import add, add_, mul, neg
from triton_ops.ops.pointwise.comparison import eq
from triton_ops.ops.pointwise.copy import to
from triton_ops.ops.pointwise.division import div
from triton_ops.ops.reduce import sum as sums
from triton_ops.ops.scan import formulas, reference as references
from triton_ops.ops.scan.base import DIM, OPTIONS, float_result, scan
from triton_ops.ops.scan.derivatives import differentiable, two_passes
from triton_ops.ops.scan.linear_recurrence import adjoint, mul_absorbing, recur

__all__ = ["cumprod", "cumprod_", "cumsum", "cumsum_", "logcumsumexp"]


def flattened(x: Tensor, dim: int | None) -> Tensor:
    """An operand in the shape of the result."""
    return x.flatten() if dim is None else x


def _sum_type(self: Tensor, dtype: torch.dtype | None) -> torch.dtype:
    if dtype == torch.bool:
        raise NotImplementedError("not implemented for a bool result")
    return dtype or dtypes.of_sum(self.dtype)


def _accumulating(name: str, identity: int, formula: Callable[..., Tensor]) -> dict[str, Any]:
    reference = references.cumulative(getattr(torch, name), identity)
    return {
        "name": name,
        "reference": reference,
        "formula": formulas.accumulating(formula, reference),
        "in_place": references.in_place(reference, f"{name}_"),
        "has_out": True,
        "params": (DIM, Param("dtype", "ScalarType?", None), *OPTIONS),
        "result_type": _sum_type,
        "autocast": in_float32(dtype_position=2),
    }


def _cumsum_grad(
    g: Tensor, shape: torch.Size, input_dtype: torch.dtype, dim: int | None, reverse: bool, exclusive: bool
) -> Tensor:
    dtype = g.dtype if g.dtype == input_dtype else torch.promote_types(input_dtype, g.dtype)
    return cumsum(g, dim, dtype=dtype, reverse=not reverse, exclusive=exclusive).view(shape)


def _cumsum_tangent(t: Tensor, dim: int | None, reverse: bool, exclusive: bool) -> Tensor:
    return cumsum(t, dim, reverse=reverse, exclusive=exclusive)


def _cumsum_over_shards(
    group: ShardGroup, self: Tensor, *, dim: int | None, dtype: torch.dtype | None, **options: bool
) -> Tensor:
    """Each shard's scan, and the totals of those before it."""
    result = _sum_type(self, dtype)
    wide = dtypes.of_partial_sum(result)
    self = to(self, result) if wide != result else self
    total = sums.sum(self, dim or 0, True, dtype=wide)
    before = group.own(cumsum(group.stacked(total), 0, reverse=options["reverse"], exclusive=True))
    return to(add_(_cumsum(self, dim=dim, dtype=wide, **options), before), result)


_cumsum = scan(
    monoid=cumsum_monoids.total,
    exchange=_cumsum_over_shards,
    grads=(_cumsum_grad,),
    tangents=(_cumsum_tangent,),
    **_accumulating("cumsum", 0, formulas.cumsum),
)


# The factors before an element times those after it. Nothing is divided, so zeros are no special case.
_cumprod_gradient = two_passes(
    "_cumprod_gradient",
    formulas.cumprod_gradient,
    OPTIONS,
    ("out",),
    operands=("self", "g"),
    first_monoid=monoids.stored_product,
    monoid=partial(recurrence, options=Recurrence(adjoint=True, dense=True)),
    exclusive_monoid=partial(recurrence, options=Recurrence(), quick=False),
    transposed=True,
    exclusive=True,
)

_cumprod_tangent = two_passes(
    "_cumprod_tangent",
    formulas.cumprod_tangent,
    OPTIONS,
    ("out",),
    operands=("self", "t"),
    first_monoid=monoids.stored_product,
    monoid=partial(recurrence, options=Recurrence(tangent=True), quick=False),
)


def _products_before(self: Tensor, dim: int | None, reverse: bool) -> tuple[Tensor, Tensor]:
    """In fp64: the products before and after an element may leave fp32's range while theirs does not."""
    factors = to(flattened(self, dim), torch.float64)
    return factors, cumprod(factors, dim, reverse=reverse, exclusive=True)


def _cumprod_backward(g: Tensor, self: Tensor, dim: int | None, reverse: bool, exclusive: bool) -> Tensor:
    def composed() -> Tensor:
        factors, before = _products_before(self, dim, reverse)
        return mul_absorbing(before, adjoint(g, factors, dim, reverse, exclusive))

    options = {"dim": dim, "reverse": reverse, "exclusive": exclusive, "out_dtype": self.dtype}
    return differentiable(_cumprod_gradient, composed, flattened(self, dim), g, **options).view(self.shape)


def cumprod_jvp(t: Tensor, self: Tensor, dim: int | None, reverse: bool, exclusive: bool) -> Tensor:
    def composed() -> Tensor:
        factors, before = _products_before(self, dim, reverse)
        return recur(factors, mul(before, flattened(t, dim)), dim, reverse, exclusive)

    return differentiable(_cumprod_tangent, composed, self, t, dim=dim, reverse=reverse, exclusive=exclusive)


_cumprod = scan(
    monoid=monoids.product,
    grads=(_cumprod_backward,),
    tangents=(cumprod_jvp,),
    **_accumulating("cumprod", 1, formulas.cumprod),
)


def _weigh(
    x: Tensor, outer: Tensor, inner: Tensor, dim: int | None, reverse: bool, exclusive: bool
) -> Tensor:
    return _weighted_sum(x, outer, inner, dim=dim, reverse=reverse, exclusive=exclusive)


def _weigh_back(
    g: Tensor, outer: Tensor, inner: Tensor, dim: int | None, reverse: bool, exclusive: bool
) -> Tensor:
    return _weigh(g, inner, outer, dim, not reverse, exclusive)


def _weigh_grad_inner(
    g: Tensor, x: Tensor, outer: Tensor, inner: Tensor, dim: int | None, reverse: bool, exclusive: bool
) -> Tensor:
    return mul(x, _weigh_back(g, outer, inner, dim, reverse, exclusive))


def _weigh_tangent_inner(
    t: Tensor, x: Tensor, outer: Tensor, inner: Tensor, dim: int | None, reverse: bool, exclusive: bool
) -> Tensor:
    return _weigh(mul(t, x), outer, inner, dim, reverse, exclusive)


_weighted_sum = scan(
    "_weighted_sum",
    logcumsumexp_monoids.weighted_sum,
    formulas.weighted_sum,
    operands=("x", "outer", "inner"),
    params=(DIM, *OPTIONS),
    result_type=lambda x, outer, inner: float_result(x),
    grads=(_weigh_back, lambda g, out: mul(g, out), _weigh_grad_inner),
    tangents=(_weigh, lambda t, out: mul(t, out), _weigh_tangent_inner),
)


_statistics = {"first_monoid": monoids.softmax_statistics, "extended": False}

_logcumsumexp_gradient = two_passes(
    "_logcumsumexp_gradient",
    formulas.logcumsumexp_gradient,
    OPTIONS,
    ("out",),
    operands=("self", "g"),
    monoid=logcumsumexp_monoids.log_sum_exp_gradient,
    transposed=True,
    **_statistics,
)

_logcumsumexp_tangent = two_passes(
    "_logcumsumexp_tangent",
    formulas.logcumsumexp_tangent,
    OPTIONS,
    ("out",),
    operands=("self", "t"),
    monoid=logcumsumexp_monoids.log_sum_exp_tangent,
    **_statistics,
)


def _weights(x: Tensor, dim: int | None, reverse: bool, exclusive: bool) -> tuple[Tensor, Tensor]:
    """The weights are ``exp(x[s] + outer[t]) / total[t]``. The totals make up for the rounding of `outer`."""
    x = to(x, dtypes.compute_type(x.dtype))
    outer = neg(logcumsumexp(x.detach(), dim, reverse=reverse, exclusive=exclusive))
    total = _weigh(torch.ones_like(x), outer, x, dim, reverse, exclusive)
    return outer, add(total, eq(total, 0))


def _logcumsumexp_backward(
    g: Tensor, self: Tensor, dim: int | None, reverse: bool, exclusive: bool
) -> Tensor:
    x = flattened(self, dim)

    def composed() -> Tensor:
        outer, total = _weights(x, dim, reverse, exclusive)
        return _weigh_back(div(g, total), outer, x, dim, reverse, exclusive)

    options = {"dim": dim, "reverse": reverse, "exclusive": exclusive}
    return differentiable(_logcumsumexp_gradient, composed, x, g, **options).view(self.shape)


def _logcumsumexp_jvp(t: Tensor, self: Tensor, dim: int | None, reverse: bool, exclusive: bool) -> Tensor:
    def composed() -> Tensor:
        outer, total = _weights(x := flattened(self, dim), dim, reverse, exclusive)
        return div(_weigh(to(flattened(t, dim), total.dtype), outer, x, dim, reverse, exclusive), total)

    return differentiable(
        _logcumsumexp_tangent, composed, self, t, dim=dim, reverse=reverse, exclusive=exclusive
    )


_logcumsumexp = scan(
    "logcumsumexp",
    monoids.log_sum_exp,
    references.cumulative(torch.logcumsumexp, -math.inf),
    params=(DIM, *OPTIONS),
    formula=formulas.logcumsumexp,
    has_out=True,
    result_type=float_result,
    grads=(_logcumsumexp_backward,),
    tangents=(_logcumsumexp_jvp,),
)


def cumsum(
    input: Tensor,
    dim: int | None = None,
    *,
    dtype: torch.dtype | None = None,
    reverse: bool = False,
    exclusive: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """Running sums, as `torch.cumsum`.

    `dim=None` scans the flattened tensor, `reverse` starts from the end, and `exclusive` leaves each
    element out of its own sum.
    """
    return _cumsum(input, dim=dim, dtype=dtype, reverse=reverse, exclusive=exclusive, out=out)


def cumsum_(
    input: Tensor,
    dim: int,
    *,
    dtype: torch.dtype | None = None,
    reverse: bool = False,
    exclusive: bool = False,
) -> Tensor:
    """`cumsum`, written into `input`."""
    return _cumsum.in_place(input, dim=dim, dtype=dtype, reverse=reverse, exclusive=exclusive)


def cumprod(
    input: Tensor,
    dim: int | None = None,
    *,
    dtype: torch.dtype | None = None,
    reverse: bool = False,
    exclusive: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """Running products, as `torch.cumprod`, with the options of `cumsum`."""
    return _cumprod(input, dim=dim, dtype=dtype, reverse=reverse, exclusive=exclusive, out=out)


def cumprod_(
    input: Tensor,
    dim: int,
    *,
    dtype: torch.dtype | None = None,
    reverse: bool = False,
    exclusive: bool = False,
) -> Tensor:
    """`cumprod`, written into `input`."""
    return _cumprod.in_place(input, dim=dim, dtype=dtype, reverse=reverse, exclusive=exclusive)


def logcumsumexp(
    input: Tensor,
    dim: int | None = None,
    *,
    reverse: bool = False,
    exclusive: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """``log(cumsum(exp(input)))`` without overflow, as `torch.logcumsumexp`, with the options of `cumsum`."""
    return _logcumsumexp(input, dim=dim, reverse=reverse, exclusive=exclusive, out=out)
