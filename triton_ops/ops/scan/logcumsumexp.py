"""logcumsumexp."""

import math

import torch
from torch import Tensor

from triton_ops import dtypes
from triton_ops.kernels.scan import logcumsumexp as logcumsumexp_monoids, monoids
from triton_ops.library import Aten, Gate
from triton_ops.library.gate import EXPONENTS, NOISY_SCAN, SCAN, WITHIN_ONE
from triton_ops.ops.pointwise.arithmetic import add, mul, neg
from triton_ops.ops.pointwise.comparison import eq
from triton_ops.ops.pointwise.copy import to
from triton_ops.ops.pointwise.division import div
from triton_ops.ops.scan import formulas, reference as references
from triton_ops.ops.scan.base import OPTIONS, SCAN_STEP, flattened, float_result, scan
from triton_ops.ops.scan.cumsum import HAS_OPTIONS
from triton_ops.ops.scan.derivatives import DERIVATIVE_PARAMS, differentiable, two_passes

__all__ = ["logcumsumexp"]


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
    f"_weighted_sum(Tensor x, Tensor outer, Tensor inner, int? dim=None, *, {OPTIONS}) -> Tensor",
    logcumsumexp_monoids.weighted_sum,
    # Its callers keep the weights at most 1.
    **SCAN_STEP | {"gate": Gate(NOISY_SCAN, {"outer": WITHIN_ONE, "inner": WITHIN_ONE})},
    formula=formulas.weighted_sum,
    result_type=lambda x, outer, inner: float_result(x),
    grads=(_weigh_back, lambda g, out: mul(g, out), _weigh_grad_inner),
    tangents=(_weigh, lambda t, out: mul(t, out), _weigh_tangent_inner),
)


_statistics = {"first_monoid": monoids.softmax_statistics, "extended": False}

_logcumsumexp_gradient = two_passes(
    f"_logcumsumexp_gradient(Tensor self, Tensor g, {DERIVATIVE_PARAMS}) -> Tensor",
    formulas.logcumsumexp_gradient,
    gate=Gate(NOISY_SCAN, non_finite=()),
    monoid=logcumsumexp_monoids.log_sum_exp_gradient,
    transposed=True,
    **_statistics,
)

_logcumsumexp_tangent = two_passes(
    f"_logcumsumexp_tangent(Tensor self, Tensor t, {DERIVATIVE_PARAMS}) -> Tensor",
    formulas.logcumsumexp_tangent,
    gate=Gate(NOISY_SCAN, non_finite=()),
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
    f"logcumsumexp(Tensor self, int? dim=None, *, {OPTIONS}) -> Tensor",
    monoids.log_sum_exp,
    aten=[Aten("logcumsumexp", wrappers=("default",)), "_logcumsumexp"],
    autocast=None,
    gate=Gate(SCAN, EXPONENTS),
    differences=HAS_OPTIONS,
    reference=references.cumulative(torch.logcumsumexp, -math.inf),
    formula=formulas.logcumsumexp,
    has_out=True,
    result_type=float_result,
    grads=(_logcumsumexp_backward,),
    tangents=(_logcumsumexp_jvp,),
)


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
