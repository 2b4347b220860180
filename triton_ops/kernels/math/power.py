"""base ** exponent. In fp32 Triton's copy of libdevice is off by up to 11 units in the last place."""

import triton.language as tl

from triton_ops._compat.language import jit
from triton_ops.kernels.math import intrinsics
from triton_ops.kernels.math.intrinsics import fma, polynomial, product


@jit
def _near_one(a: tl.tensor) -> tl.tuple:
    """A finite a > 0 as m * 2**e, with m between the roots of 1/2 and 2."""
    subnormal = a < 1.1754944e-38
    bits = tl.where(subnormal, a * 16777216.0, a).to(tl.int32, bitcast=True)
    shift = (bits - 0x3F3504F3) & -0x00800000
    exponent = fma(shift.to(tl.float32), 1.1920929e-07, tl.where(subnormal, -24.0, 0.0))
    return (bits - shift).to(tl.float32, bitcast=True), exponent


@jit
def _log2_pair(a: tl.tensor) -> tl.tuple:
    """To about 30 bits, from 2 / ln(2) * atanh(u), where u is (m - 1) / (m + 1)."""
    m, exponent = _near_one(a)
    inverse = intrinsics.quick_reciprocal(m + 1)
    u = product(m - 1, inverse)
    u_error = fma(-u, m - 1, fma(u, -2.0, m - 1)) * inverse
    z = u * u
    series = z * polynomial(z, (0.9617967, 0.5770788, 0.41192722, 0.336492))
    lead = fma(u, 2.88539, exponent)
    rest = fma(u, 3.851926e-08, fma(u, 2.88539, exponent - lead))
    rest = fma(u, series, fma(u_error, fma(series, 3.0, 2.88539), rest))
    total = lead + rest
    return total, (lead - total) + rest


@jit
def _exp2_of_product(estimate: tl.tensor, factor: tl.tensor, log2: tl.tensor, error: tl.tensor) -> tl.tensor:
    """Of factor * (log2 + error). The estimate of that may be infinite or NaN, and then decides."""
    whole = intrinsics.unary(estimate, "nearbyint")
    fraction = fma(factor, error, fma(factor, log2, -whole))
    fraction = tl.where(tl.abs(fraction) < 1, fraction, 0)
    near_one = polynomial(
        fraction, (1.0, 0.6931472, 0.24022648, 0.055503596, 0.009618506, 0.0013391025, 0.00015326793)
    )
    # Two exact powers, each of them normal.
    half = intrinsics.copysign(tl.full(whole.shape, 64, whole.dtype), whole)
    return near_one * intrinsics.quick_exp2(half) * intrinsics.quick_exp2(whole - half)


@jit
def _of_magnitude(a: tl.tensor, exponent: tl.tensor, half_result: tl.constexpr) -> tl.tensor:
    if half_result:
        m, whole = _near_one(a)
        series = polynomial(
            m - 1,
            (1.442695, -0.72135234, 0.48091948, -0.36025363, 0.2871725, -0.24880064, 0.23357888, -0.14551178),
        )
        log2 = fma(m - 1, series, whole)
    else:
        log2, error = _log2_pair(a)
    estimate = exponent * tl.where((a > 0) & (a < float("inf")), log2, (a - 1) * float("inf"))
    if half_result:
        return tl.exp2(estimate)
    else:
        return _exp2_of_product(estimate, exponent, log2, error)


@jit
def of_floats(base: tl.tensor, exponent: tl.tensor, half_result: tl.constexpr) -> tl.tensor:
    """With C's special cases."""
    if base.dtype == tl.float64:
        return intrinsics.binary(base, exponent, "pow")
    else:
        a = tl.abs(base)
        power = tl.where((a == 1) | (exponent == 0), 1, _of_magnitude(a, exponent, half_result))
        parity = tl.abs(fma(intrinsics.unary(exponent * 0.5, "nearbyint"), -2.0, exponent))  # NaN if infinite
        is_whole = (parity == 0) | (parity == 1) | (tl.abs(exponent) == float("inf"))
        power = tl.where(parity == 1, intrinsics.copysign(power, base), power)
        return tl.where((base < 0) & (a < float("inf")) & ~is_whole, float("nan"), power)


@jit
def of_a_number(x: tl.tensor, exponent: tl.tensor, half_result: tl.constexpr) -> tl.tensor:
    """The exponents that eager takes apart have their own special values: (-inf) ** 0.5 is NaN."""
    if exponent == 2:
        power = x * x
    elif exponent == 3:
        power = x * x * x
    elif exponent == 1:
        power = x
    elif exponent == 0.5:
        power = intrinsics.sqrt(x)
    elif exponent == -0.5:
        power = intrinsics.unary(x, "rsqrt")
    elif exponent == -1:
        power = intrinsics.reciprocal(x)
    elif exponent == -2:
        scale = tl.where(tl.abs(x) > 1, 2.0**-32, 2.0**32).to(x.dtype)  # the square may leave the range
        power = intrinsics.reciprocal((x * scale) * (x * scale)) * (scale * scale)
    else:
        power = of_floats(x, tl.broadcast_to(exponent, x.shape), half_result)
    return power


@jit
def of_integers(base: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    """A negative exponent leaves only the bases 1 and -1 with more than 0."""
    base, exponent = tl.broadcast(base, exponent)
    wide: tl.constexpr = tl.int64 if base.dtype == tl.int64 else tl.int32
    factor, rest = base.to(wide), exponent.to(wide)
    power = tl.full(factor.shape, 1, wide)
    for _ in range(base.dtype.primitive_bitwidth):
        power = tl.where(rest & 1 != 0, power * factor, power)
        factor, rest = factor * factor, rest >> 1
    return tl.where((exponent < 0) & (tl.abs(base.to(wide)) != 1), 0, power)
