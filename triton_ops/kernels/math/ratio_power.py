"""Powers of quotients, accurate also where the quotient itself would leave the range."""

import triton.language as tl

from triton_ops._compat.language import jit
from triton_ops.kernels.math import exponents, intrinsics


@jit
def _leading_word(x: tl.tensor) -> tl.tensor:
    if x.dtype == tl.float32:
        return x.to(tl.int32, bitcast=True)
    else:
        return (x.to(tl.int64, bitcast=True) >> 32).to(tl.int32)


@jit
def _near(x: tl.tensor, target: tl.tensor) -> tl.tuple:
    """x >= 0 as m * 2**e, with m within a factor of 1.5 of `target`, and whether there is such an m."""
    bits: tl.constexpr = tl.int32 if x.dtype == tl.float32 else tl.int64
    shift: tl.constexpr = x.dtype.fp_mantissa_width % 32
    subnormal = _leading_word(x) < (1 << shift)
    x *= tl.where(subnormal, tl.full((), 2.0**64, x.dtype), tl.full((), 1, x.dtype))
    word = _leading_word(x)
    exponent = (word - _leading_word(target) + (1 << shift - 1)) >> shift
    mantissa = x.to(bits, bitcast=True) - (exponent.to(bits) << x.dtype.fp_mantissa_width)
    regular = (word > 0) & (word < (2 * x.dtype.exponent_bias + 1) << shift)
    return mantissa.to(x.dtype, bitcast=True), exponent - tl.where(subnormal, 64, 0), regular


@jit
def log2_ratio(x: tl.tensor, y: tl.tensor) -> tl.tuple:
    """log2(|x / y|) as an integer and a fraction. Zeros, infinities and NaN show in the latter.

    A series without branches: in fp64, libdevice's log2 costs more than the rest of a p-norm.
    """
    x, y = tl.abs(x), tl.abs(y)
    b, b_exponent, b_regular = _near(y, tl.full((), 1, y.dtype))
    a, a_exponent, a_regular = _near(x, b)
    s = (a - b) * intrinsics.quick_reciprocal(a + b)  # log(a / b) = 2 * (s + s**3 / 3 + s**5 / 5 + ...)
    terms: tl.constexpr = 5 if s.dtype == tl.float32 else 11
    series = tl.full(s.shape, 2.8853900817779268 / (2 * terms - 1), s.dtype)
    for k in tl.static_range(1, terms):
        series = series * (s * s) + tl.full((), 2.8853900817779268 / (2 * (terms - k) - 1), s.dtype)
    fraction = tl.where(a_regular & b_regular, s, (x - y) * float("inf")) * series
    return (a_exponent - b_exponent).to(s.dtype), fraction


@jit
def times_ratio_power(factor: tl.tensor, x: tl.tensor, y: tl.tensor, power: tl.tensor) -> tl.tensor:
    """``factor * |x / y| ** power``, where `power` is in fp64 and not 0."""
    dtype: tl.constexpr = x.dtype
    bits: tl.constexpr = tl.int32 if dtype == tl.float32 else tl.int64
    whole, fraction = log2_ratio(x, y)
    rounded = power.to(dtype)
    short = (rounded.to(bits, bitcast=True) & -4096).to(
        dtype, bitcast=True
    )  # its product with `whole` is exact
    estimate = rounded * (whole + fraction)
    limit: tl.constexpr = 3 * dtype.exponent_bias
    exponent = tl.ceil(exponents.clamp(tl.where(estimate == estimate, estimate, 0), -limit, limit))
    rest = (short * whole - exponent) + (
        (power - short.to(tl.float64)).to(dtype) * whole + rounded * fraction
    )
    mantissa, shift = exponents.split_quickly(factor)
    return exponents.join(mantissa * tl.exp2(rest), exponent.to(tl.int32) + shift)
