"""erf and the normal distribution function. What `elementary.py` says of its polynomials holds here too."""

import triton.language as tl

from triton_ops._compat import jit
from triton_ops.kernels import maths
from triton_ops.kernels.maths import fma, polynomial, product


@jit
def erf(x: tl.tensor) -> tl.tensor:
    if x.dtype == tl.float64:
        return maths.unary(x, "erf")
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
            maths.copysign(fma(maths.quick_exp2(log2_of_eighths), -0.125, 1.0), x),
            fma(x, series, x),
        )


@jit
def _coarse_tail(a: tl.tensor) -> tl.tensor:
    """From a fit of its log2. Off by 2e-5 of itself up to 6, and by 7e-4 beyond."""
    return maths.quick_exp2(
        polynomial(
            a,
            (
                -1.0,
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
def _tail(a: tl.tensor) -> tl.tensor:
    """exp(-a * a / 2) * p(a / (a + 3)) / (a + 3), with the rounding errors of the square and the quotient."""
    inverse = maths.quick_reciprocal(a + 3)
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
    ratio = fma(fma(-ratio, a, fma(ratio, -3.0, p)), inverse, ratio)
    square = product(a, a)
    exponent = product(square, -0.7213475)
    error = fma(
        fma(a, a, -square), -0.7213475, fma(square, -9.629815e-09, fma(square, -0.7213475, -exponent))
    )
    return fma(ratio, error * 0.6931472, ratio) * tl.exp2(exponent)


@jit
def normal_cdf(x: tl.tensor, coarse: tl.constexpr) -> tl.tensor:
    """Unlike (1 + erf(x / sqrt(2))) / 2, it does not cancel for negative x."""
    if x.dtype == tl.float64:
        return 0.5 * maths.unary(x * -0.7071067811865476, "erfc")
    else:
        a = maths.smaller(tl.abs(x), 15.0)
        tail = _coarse_tail(a) if coarse else _tail(a)
        cdf = tl.where(x < 0, tail, 1 - tail)
        if not coarse:
            series = polynomial(x * x, (0.3989423, -0.06649096, 0.009978149, -0.0011975361, 0.000117234435))
            cdf = tl.where(a < 0.75, fma(x, series, 0.5), cdf)
        return cdf
