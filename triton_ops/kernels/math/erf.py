"""erf and the normal distribution function. What `elementary.py` says of its polynomials holds here too."""

import triton.language as tl

from triton_ops._compat.language import jit
from triton_ops.kernels.math import intrinsics
from triton_ops.kernels.math.intrinsics import fma, polynomial, product


@jit
def erf(x: tl.tensor) -> tl.tensor:
    if x.dtype == tl.float64:
        return intrinsics.unary(x, "erf")
    else:
        series = polynomial(
            x * x,
            (0.12837917, -0.3761263, 0.11283618, -0.026855126, 0.005190734, -0.00080307614, 7.920368e-05),
        )
        log2_of_eighths = polynomial(
            tl.minimum(tl.abs(x) - 1, 3),
            (0.3315833, -3.807224, -1.216367, -0.059852287, 0.014229354, -0.0026009046, 0.0002577891),
        )
        return tl.where(
            tl.abs(x) >= 1,
            intrinsics.copysign(fma(intrinsics.quick_exp2(log2_of_eighths), -0.125, 1.0), x),
            fma(x, series, x),
        )


@jit
def _coarse_tail(a: tl.tensor) -> tl.tensor:
    """As `_tail`, from a fit of its log2. Off by 2e-5 of itself up to 6, and by 7e-4 beyond."""
    return intrinsics.quick_exp2(
        polynomial(
            a,
            (
                15.0,
                -1.1512718,
                -0.45826614,
                -0.054323312,
                0.008790235,
                -0.001042537,
                8.55925e-05,
                -4.539827e-06,
                1.3863585e-07,
                -1.8400774e-09,
            ),
        )
    )


@jit
def _scaled_tail(a: tl.tensor, half_result: tl.constexpr) -> tl.tensor:
    """p(a / (a + 3)) / (a + 3), with the rounding error of the quotient."""
    inverse = intrinsics.quick_reciprocal(a + 3)
    p = polynomial(
        a * inverse,
        (
            1.5,
            -2.0904765,
            1.0688661,
            0.20969585,
            -0.27903968,
            -0.04082695,
            -0.14460385,
            0.31558073,
            -0.16526034,
            0.024967305,
        ),
    )
    ratio = product(p, inverse)
    return ratio if half_result else fma(fma(-ratio, a, fma(ratio, -3.0, p)), inverse, ratio)


@jit
def scaled_tail(a: tl.tensor, half_result: tl.constexpr) -> tl.tensor:
    """The tail beyond a >= 0 over exp(-a * a / 2). In fp32 it holds up to 24, where no product has room."""
    if a.dtype == tl.float64:
        return 0.5 * intrinsics.unary(a * 0.7071067811865476, "erfcx")
    else:
        return _scaled_tail(intrinsics.smaller(a, 24.0), half_result)


@jit
def _tail(a: tl.tensor) -> tl.tensor:
    """2**16 times the tail beyond a, which keeps it normal wherever a times the tail is not 0."""
    ratio = _scaled_tail(a, False)
    square = product(a, a)
    exponent = product(square, -0.7213475)
    error = fma(
        fma(a, a, -square), -0.7213475, fma(square, -9.629815e-09, fma(square, -0.7213475, -exponent))
    )
    lift = tl.where(exponent < -64, 16.0, 0.0)  # exact only far from 0
    return fma(ratio, error * 0.6931472, ratio) * tl.exp2(exponent + lift) * tl.where(lift > 0, 1, 65536.0)


@jit
def _cdf_near_zero(x: tl.tensor) -> tl.tensor:
    series = polynomial(x * x, (0.3989423, -0.06649096, 0.009978149, -0.0011975361, 0.000117234435))
    return fma(x, series, 0.5)


@jit
def normal_cdf(x: tl.tensor) -> tl.tensor:
    """Unlike (1 + erf(x / sqrt(2))) / 2, it does not cancel for negative x."""
    if x.dtype == tl.float64:
        return 0.5 * intrinsics.unary(x * -0.7071067811865476, "erfc")
    else:
        tail = _tail(intrinsics.smaller(tl.abs(x), 15.0)) * 2.0**-16
        return tl.where(tl.abs(x) < 0.75, _cdf_near_zero(x), tl.where(x < 0, tail, 1 - tail))


@jit
def times_normal_cdf(x: tl.tensor, half_result: tl.constexpr) -> tl.tensor:
    """x times `normal_cdf`, also where that alone is subnormal."""
    if x.dtype == tl.float64:
        root = intrinsics.exp(x * x * -0.25)
        far = x * scaled_tail(tl.abs(x), half_result) * root * root
        return tl.where(x < -37, far, x * normal_cdf(x))
    else:
        a = intrinsics.smaller(tl.abs(x), 15.0)
        tail = _coarse_tail(a) if half_result else _tail(a)
        result = fma(a * tail, -(2.0**-16), x * (x > 0).to(x.dtype))
        return result if half_result else tl.where(a < 0.75, x * _cdf_near_zero(x), result)
