"""Functions in fp32 for which Triton's copy of libdevice is less accurate or slower than eager's.

A polynomial is a short series, or a minimax fit with its coefficients rounded one after another.
A pair is a value and its rounding error. fp64 goes to libdevice.
"""

import triton.language as tl

from triton_ops._compat.language import jit
from triton_ops.kernels.math import intrinsics
from triton_ops.kernels.math.intrinsics import fma, polynomial, product


@jit
def _root_pair(x: tl.tensor, error: tl.tensor) -> tl.tuple:
    """Of x + error, where x is 0 or above 2**-70."""
    inverse = intrinsics.quick_rsqrt(x + 1e-30)
    root = product(x, inverse)
    return root, (fma(-root, root, x) + error) * (0.5 * inverse)


@jit
def _arcsine_parts(a: tl.tensor) -> tl.tuple:
    """Whether a is near 1, and as a pair asin(a), or near 1 half of acos(a)."""
    near = a > 0.5625
    z = tl.where(near, fma(a, -0.5, 0.5), a * a)
    root, error = _root_pair(z, 0.0)
    sine = tl.where(near, root, a)
    series = polynomial(z, (0.1666663, 0.07502159, 0.044223722, 0.034063056, 0.006594473, 0.047640964))
    return near, sine, fma(sine * z, series, tl.where(near, error, 0))


@jit
def _turned(quarters: tl.tensor, factor: tl.tensor, angle: tl.tensor, rest: tl.tensor) -> tl.tensor:
    """quarters * pi / 2 + factor * (angle + rest), for quarters of 0, 1 or 2 and a power of two."""
    base = quarters * 1.5707964
    lead = fma(factor, angle, base)
    return lead + fma(factor, rest, fma(factor, angle, base - lead) + quarters * -4.371139e-08)


@jit
def asin(x: tl.tensor, half_result: tl.constexpr) -> tl.tensor:
    if half_result or x.dtype == tl.float64:
        return intrinsics.unary(x, "asin")
    else:
        near, sine, rest = _arcsine_parts(tl.abs(x))
        return intrinsics.copysign(tl.where(near, _turned(1.0, -2.0, sine, rest), sine + rest), x)


@jit
def acos(x: tl.tensor, half_result: tl.constexpr) -> tl.tensor:
    if half_result or x.dtype == tl.float64:
        return intrinsics.unary(x, "acos")
    else:
        near, sine, rest = _arcsine_parts(tl.abs(x))
        quarters = tl.where(near, tl.where(x < 0, 2.0, 0.0), 1.0)
        factor = tl.where(near, 2.0, -1.0) * intrinsics.copysign(tl.full(x.shape, 1, x.dtype), x)
        return _turned(quarters, factor, sine, rest)


@jit
def _arctangent_pair(low: tl.tensor, high: tl.tensor) -> tl.tuple:
    """Of low / high <= 1, where high and its inverse are normal."""
    inverse = intrinsics.quick_reciprocal(high)
    t = product(low, inverse)
    z = t * t
    series = polynomial(
        z,
        (
            -0.333333,
            0.19998534,
            -0.14264102,
            0.10951506,
            -0.08401582,
            0.05792723,
            -0.031148937,
            0.0108996965,
            -0.0017904058,
        ),
    )
    return t, fma(fma(-t, high, low) * inverse, fma(z, -0.5, 1.0), t * z * series)


@jit
def _coarse_arctangent(t: tl.tensor, inverted: tl.tensor) -> tl.tensor:
    """Of 0 <= t <= 1, or of its inverse."""
    series = polynomial(
        t * t, (0.99999934, -0.33326504, 0.19881387, -0.13486855, 0.08386548, -0.037008375, 0.00786194)
    )
    return tl.where(inverted, fma(-t, series, 1.5707964), t * series)


@jit
def atan(x: tl.tensor, half_result: tl.constexpr) -> tl.tensor:
    a = tl.abs(x)
    if x.dtype == tl.float64:
        return intrinsics.unary(x, "atan")
    elif half_result:
        return intrinsics.copysign(
            _coarse_arctangent(tl.where(a > 1, intrinsics.quick_reciprocal(a), a), a > 1), x
        )
    else:
        t, rest = _arctangent_pair(
            intrinsics.smaller(a, 1.0), intrinsics.larger(intrinsics.smaller(a, 1e30), 1.0)
        )
        return intrinsics.copysign(tl.where(a > 1, _turned(1.0, -1.0, t, rest), t + rest), x)


@jit
def _sides(a: tl.tensor, b: tl.tensor) -> tl.tuple:
    """Both magnitudes in order, over a power of two that brings the larger near 2**31, and that power."""
    low, high = intrinsics.smaller(tl.abs(a), tl.abs(b)), intrinsics.larger(tl.abs(a), tl.abs(b))
    scale = tl.maximum(high.to(tl.int32, bitcast=True) & 0x7F800000, 0x10000000) - 0x0F800000
    inverse = (0x7F000000 - scale).to(tl.float32, bitcast=True)
    return low * inverse, high * inverse, scale.to(tl.float32, bitcast=True)


@jit
def atan2(y: tl.tensor, x: tl.tensor, half_result: tl.constexpr) -> tl.tensor:
    if x.dtype == tl.float64:
        return intrinsics.binary(y, x, "atan2")
    elif half_result:
        column_major, up = (
            product(tl.abs(x), 1.0),
            product(tl.abs(y), 1.0),
        )  # or LLVM would repack them as halves
        low, high = intrinsics.smaller(column_major, up), tl.maximum(column_major, up)
        angle = _coarse_arctangent(
            tl.where(low == high, (low > 0).to(x.dtype), low / high), up > column_major
        )
        return intrinsics.copysign(tl.where(x.to(tl.int32, bitcast=True) < 0, 3.1415927 - angle, angle), y)
    else:
        low, high, _ = _sides(x, y)
        low = tl.where(high == float("inf"), (low == high).to(x.dtype), low)
        t, rest = _arctangent_pair(low, tl.where((high == float("inf")) | (high == 0), 1, high))
        steep, leftward = tl.abs(y) > tl.abs(x), x.to(tl.int32, bitcast=True) < 0
        quarters = tl.where(steep, 1.0, tl.where(leftward, 2.0, 0.0))
        return intrinsics.copysign(_turned(quarters, tl.where(steep == leftward, 1.0, -1.0), t, rest), y)


@jit
def hypot(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    if a.dtype == tl.float64:
        return intrinsics.binary(a, b, "hypot")
    else:
        low, high, scale = _sides(a, b)
        square = product(high, high)
        total = fma(low, low, square)
        root, error = _root_pair(total, fma(low, low, square - total) + fma(high, high, -square))
        infinite = (tl.abs(a) == float("inf")) | (tl.abs(b) == float("inf"))  # even beside a NaN
        return tl.where(infinite, float("inf"), (root + error) * scale)


@jit
def _log_of_sum(a: tl.tensor, square: tl.tensor, error: tl.tensor, half_result: tl.constexpr) -> tl.tensor:
    """log(a + sqrt(square + error)), where the square is a * a + 1 or a * a - 1."""
    huge = a > 1e9
    root, error = _root_pair(square, error)
    total = tl.where(huge, a, a + root)
    if half_result:
        return (intrinsics.quick_log2(total) + huge.to(a.dtype)) * 0.6931472
    else:
        error += (intrinsics.larger(a, root) - total) + intrinsics.smaller(a, root)
        return intrinsics.unary(total, "log") + tl.where(
            huge, 0.6931472, error * intrinsics.quick_reciprocal(total)
        )


@jit
def asinh(x: tl.tensor, half_result: tl.constexpr) -> tl.tensor:
    if x.dtype == tl.float64:
        return intrinsics.unary(x, "asinh")
    else:
        a, square = tl.abs(x), fma(x, x, 1.0)
        series = fma(a * (a * a), polynomial(a * a, (-0.16666667, 0.075, -0.04464286)), a)
        return intrinsics.copysign(
            tl.where(a < 0.125, series, _log_of_sum(a, square, fma(a, a, 1 - square), half_result)), x
        )


@jit
def acosh(x: tl.tensor, half_result: tl.constexpr) -> tl.tensor:
    if x.dtype == tl.float64:
        return intrinsics.unary(x, "acosh")
    else:
        square = fma(x - 1, x - 1, 2 * (x - 1))
        result = _log_of_sum(x, square, fma(x - 1, x - 1, 2 * (x - 1) - square), half_result)
        return tl.where(x < 1, float("nan"), result)


@jit
def plus_log1p(base: tl.tensor, x: tl.tensor, half_result: tl.constexpr) -> tl.tensor:
    """base + log1p(x), for 0 <= x <= 1."""
    if half_result:
        series = polynomial(
            x,
            (
                -0.4999993,
                0.33330476,
                -0.24958247,
                0.19693746,
                -0.1535085,
                0.10673169,
                -0.057594087,
                0.020168265,
                -0.003310628,
            ),
        )
        return fma(x, x * series, base + x)
    else:
        return base + intrinsics.unary(x, "log1p")


@jit
def expm1(x: tl.tensor, half_result: tl.constexpr) -> tl.tensor:
    if half_result:
        series = x * polynomial(x, (1.0, 0.5, 0.16666667, 0.041666668, 0.008333334))
        return tl.where(tl.abs(x) < 0.2, series, intrinsics.quick_exp2(x * 1.442695) - 1)
    else:
        return intrinsics.unary(x, "expm1")


@jit
def sinh(x: tl.tensor, half_result: tl.constexpr) -> tl.tensor:
    if half_result:
        series = x * polynomial(x * x, (1.0, 0.16666667, 0.008333334))
        halves = intrinsics.quick_exp2(fma(x, 1.442695, -1.0)) - intrinsics.quick_exp2(
            fma(x, -1.442695, -1.0)
        )
        return tl.where(tl.abs(x) < 0.25, series, halves)
    else:
        return intrinsics.unary(x, "sinh")
