"""The derivative of a p-norm by its elements, as pointwise ops."""

from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from triton_ops import dtypes
from triton_ops._compat.language import jit
from triton_ops.kernels.common import conversion
from triton_ops.kernels.math import exponents, in_range, intrinsics, ratio_power
from triton_ops.ops.pointwise.arithmetic import mul
from triton_ops.ops.pointwise.base import formulas
from triton_ops.ops.pointwise.base.declare import FED_BY_AN_OP, STEP, diagonal, entry
from triton_ops.ops.pointwise.base.promotion import Types, floats_only
from triton_ops.ops.pointwise.division import div
from triton_ops.ops.pointwise.rounding import sign_of
from triton_ops.ops.pointwise.where import where
from triton_ops.ops.reduce.minmax import matches

_LARGEST_POWER = 1e30  # fits fp32, and leaves nothing but 0 and 1 already


def _signed(g: Tensor, self: Tensor) -> Tensor:
    return times_sign(self, g)


@entry(
    "_times_sign(Tensor self, Tensor weight) -> Tensor",
    reference=lambda self, weight: self.sign() * weight,
    types=floats_only,
    derivatives=diagonal(lambda g: torch.zeros_like(g), _signed),
    gate=STEP,
)
@jit
def times_sign(x: tl.tensor, weight: tl.tensor) -> tl.tensor:
    return sign_of(x) * weight


def _types(self: Tensor, norm: Tensor, weight: Tensor, **_: Any) -> Types:
    wide = dtypes.compute_type(torch.promote_types(self.dtype, norm.dtype))
    result = floats_only(self, weight).result
    in_halves = result in dtypes.HALVES and norm.dtype in dtypes.HALVES and wide == torch.float32
    return Types(result, (wide, norm.dtype if in_halves else wide, wide, torch.float64))


def ratio_power_in_aten(x: Tensor, y: Tensor, power: float) -> tuple[Tensor, Tensor]:
    """|x / y| ** power in fp64, and its logarithm. The quotient itself may leave the range."""
    x, y = x.abs().double(), y.double()
    ratio = x / y
    is_lost = ((ratio < torch.finfo(ratio.dtype).tiny) | ratio.isinf()) & (x.log() - y.log()).isfinite()
    logarithm = torch.where(is_lost, x.log() - y.log(), ratio.log()) * power
    return torch.where(is_lost, logarithm.exp(), ratio**power), logarithm


def _in_range(
    x: Tensor,
    norm: Tensor,
    weight: Tensor,
    power: float,
    odd: bool,
    linear: bool,
    factor: Tensor | None = None,
) -> Tensor:
    one = torch.ones_like(x, dtype=torch.float64)
    weights = weight.double(), one if factor is None else factor.double()
    if linear:
        derivative = formulas.quotient(*weights, x.double(), norm.double(), one)
    else:
        derivative = formulas.product(*weights, *ratio_power_in_aten(x, norm, power)) * (
            x.sign() if odd else 1
        )
    return torch.where(_is_flat(x, norm, power), weight * 0, derivative)


def _is_flat(x: Tensor, norm: Tensor, power: float) -> Tensor:
    return (norm == 0) | ((x == 0) & norm.isfinite() & (power != 0))


def _in_aten(self: Tensor, norm: Tensor, weight: Tensor, power: float, odd: bool, linear: bool) -> Tensor:
    share = (self.abs().double() / norm) ** power * (self.sign() if odd else 1)
    return (torch.where(_is_flat(self, norm, power), 0, share) * weight).to(_types(self, norm, weight).result)


def _over_norm(x: Tensor, norm: Tensor) -> Tensor:
    """For an x that is 0 where the norm is."""
    return div(x, where(matches(norm, torch.zeros_like(norm)), 1, norm))


def _by_self(g: Tensor, self: Tensor, norm: Tensor, weight: Tensor, power: float, odd: bool) -> Tensor:
    return _over_norm(weighted_power(self, norm, mul(mul(g, weight), power), power - 1, not odd), norm)


@jit
def _coarse_log2(x: tl.tensor) -> tl.tensor:
    tiny = tl.abs(x) < 2.0**-64  # the quick form takes a subnormal for 0
    return intrinsics.quick_log2(tl.abs(x) * tl.where(tiny, 2.0**64, 1.0)) - tl.where(tiny, 64.0, 0.0)


@jit
def _coarse_power(weight: tl.tensor, x: tl.tensor, norm: tl.tensor, power: tl.tensor) -> tl.tensor:
    """In three factors, each of which is in range wherever the result is."""
    root = intrinsics.quick_exp2((_coarse_log2(x) - _coarse_log2(norm)) * (power * (1 / 3)).to(x.dtype))
    return weight * root * root * root


@jit
def _derivative(
    x: tl.tensor,
    norm: tl.tensor,
    weight: tl.tensor,
    power: tl.tensor,
    odd: tl.constexpr,
    linear: tl.constexpr,
) -> tl.tensor:
    # A norm that was rounded to a half is off by far more than the quick logarithms are.
    half_result: tl.constexpr = norm.dtype != x.dtype
    norm = conversion.convert(norm, x.dtype)
    flat = (norm == 0) | ((x == 0) & (norm < float("inf")) & (power != 0))
    if linear:  # the GPU divides 0 on a slow path
        one = tl.full(x.shape, 1, x.dtype)
        derivative = in_range.quotient(weight, tl.where(flat, 1, x), one, norm, one, False)
    else:
        if half_result:
            derivative = _coarse_power(weight, x, norm, power)
        else:
            derivative = ratio_power.times_ratio_power(weight, x, norm, power)
        derivative = tl.where(power == 0, weight, derivative)
        if odd:
            derivative *= sign_of(x)
    return tl.where(flat, weight * 0, derivative)


_norm_slope = entry(
    "_norm_slope(Tensor self, Tensor norm, Tensor weight, *, Scalar power, bool odd, bool linear) -> Tensor",
    reference=_in_aten,
    formula=_in_range,
    types=_types,
    decompose_when_compiled=False,  # its formula is slow
    derivatives=diagonal(
        _by_self,
        lambda g, out, norm, power: _over_norm(mul(mul(g, out), -power), norm),
        lambda g, self, norm, power, odd: weighted_power(self, norm, g, power, odd),
    ),
    gate=FED_BY_AN_OP,
)(_derivative)


def _limited(power: float) -> float:
    return max(min(power, _LARGEST_POWER), -_LARGEST_POWER)


def weighted_power(x: Tensor, norm: Tensor, weight: Tensor, power: float, odd: bool = True) -> Tensor:
    """``weight * |x / norm| ** power``, with the sign of x if `odd`. As in eager, 0 where x or norm is."""
    return _norm_slope(x, norm, weight, power=_limited(power), odd=odd, linear=odd and power == 1)


def _gradient_types(self: Tensor, scale: Tensor, factor: Tensor, weight: Tensor, **_: Any) -> Types:
    wide = dtypes.compute_type(torch.promote_types(floats_only(self).result, factor.dtype))
    half_result = self.dtype in dtypes.HALVES and wide == torch.float32
    return Types(self.dtype, (wide, self.dtype if half_result else wide, wide, wide, torch.float64))


def _gradient_in_aten(
    x: Tensor, scale: Tensor, factor: Tensor, weight: Tensor, power: float, linear: bool
) -> Tensor:
    return _in_range(x, scale, weight, power, True, linear, factor).to(x.dtype)


@entry(
    "_norm_gradient(Tensor self, Tensor scale, Tensor factor, Tensor weight, *, Scalar power, "
    "bool linear) -> Tensor",
    reference=_gradient_in_aten,
    types=_gradient_types,
    decompose_when_compiled=False,
    gate=FED_BY_AN_OP,
)
@jit
def _norm_gradient(
    x: tl.tensor,
    scale: tl.tensor,
    factor: tl.tensor,
    weight: tl.tensor,
    power: tl.tensor,
    linear: tl.constexpr,
) -> tl.tensor:
    if linear:  # the scale is a power of two
        x, x_exponent = exponents.split_quickly(x)
        weight, weight_exponent = exponents.split_quickly(weight)
        shift = exponents.exponent_of(conversion.convert(scale, x.dtype))
        return exponents.join(x * (weight * factor), x_exponent + (weight_exponent - shift))
    else:
        return _derivative(x, scale, weight * tl.where(x == 0, 1, factor), power, True, False)


def gradient_from_stats(x: Tensor, scale: Tensor, factor: Tensor, weight: Tensor, p: float) -> Tensor:
    return _norm_gradient(x, scale, factor, weight, power=_limited(p - 1), linear=p == 2)
