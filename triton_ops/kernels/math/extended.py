"""Floats without a limit on their range: a number is a pair (m, e), and stands for m * 4**e.

`split` and `normalized` leave |m| between 1/2 and 2, unless it is 0, infinite or NaN. `times` and `plus`
do not, which is safe for the 32 steps that a segment has at most. A zero has the least exponent, -2**29.
"""

import triton.language as tl

from triton_ops._compat.language import jit
from triton_ops.kernels.math import exponents


@jit
def _inverted_exponent(x: tl.tensor, mask: tl.constexpr, ones: tl.constexpr) -> tl.tensor:
    """The bits of a power of two, in one instruction: those of x's exponent in `mask` flipped, and `ones`."""
    bits: tl.constexpr = tl.uint32 if x.dtype == tl.float32 else tl.uint64
    width: tl.constexpr = x.dtype.fp_mantissa_width
    return (x.to(bits, bitcast=True) & (mask << width)) ^ ((mask | ones) << width)


@jit
def _near_one(x: tl.tensor) -> tl.tuple:
    """The m of an x that is far from the ends of the range, or special, and the bits of twice m / x."""
    bits = _inverted_exponent(x, 2 * x.dtype.exponent_bias, 0)
    least = tl.full((), 2.0 ** (1 - x.dtype.exponent_bias), x.dtype)  # an infinity would meet a 0
    return x * (bits.to(x.dtype, bitcast=True) * 0.5 + least), bits


@jit
def split_factor(x: tl.tensor) -> tl.tuple:
    """As `split`, but a zero may have any exponent, so it must not go into a sum."""
    bias: tl.constexpr = x.dtype.exponent_bias
    inwards = _inverted_exponent(x, bias + 1, bias // 2)  # by a quarter of the range
    mantissa, bits = _near_one(x * inwards.to(x.dtype, bitcast=True))
    return mantissa, bias - ((inwards + bits) >> x.dtype.fp_mantissa_width + 1).to(tl.int32)


@jit
def normalized(m: tl.tensor, e: tl.tensor) -> tl.tuple:
    """A zero keeps about the exponent that it has."""
    mantissa, bits = _near_one(m)
    carried = (m.dtype.exponent_bias + 1) // 2 - (bits >> m.dtype.fp_mantissa_width + 1).to(tl.int32)
    return mantissa, exponents.clamp(e + carried, -(1 << 29), 1 << 29)


@jit
def as_term(m: tl.tensor, e: tl.tensor) -> tl.tuple:
    return m, tl.where(m == 0, -(1 << 29), e)


@jit
def split(x: tl.tensor) -> tl.tuple:
    return as_term(*split_factor(x))


@jit
def join(m: tl.tensor, e: tl.tensor) -> tl.tensor:
    bias: tl.constexpr = m.dtype.exponent_bias
    root = exponents.power_of_two(exponents.clamp(e, 1 - bias, bias), m.dtype)
    return m * root * root


@jit
def times(a: tl.tuple, b: tl.tuple, absorbs: tl.constexpr) -> tl.tuple:
    """With `absorbs`, 0 times anything is 0."""
    mantissa = a[0] * b[0]
    if absorbs:
        mantissa = tl.where((a[0] == 0) | (b[0] == 0), 0, mantissa)
    return mantissa, tl.maximum(a[1] + b[1], -(1 << 29))


@jit
def plus(a: tl.tuple, b: tl.tuple) -> tl.tuple:
    # The scale stops short of 0, which would turn an infinity into NaN.
    apart = tl.minimum(tl.abs(a[1] - b[1]), a[0].dtype.exponent_bias // 2)
    scale = exponents.power_of_two(-2 * apart, a[0].dtype)
    mantissa = tl.where(a[1] > b[1], a[0], b[0]) + scale * tl.where(a[1] > b[1], b[0], a[0])
    return as_term(mantissa, tl.maximum(a[1], b[1]))


# In memory a number is a float and an exponent. Only a huge float has need of its exponent, so ordinary
# numbers can be written and read as they are.


@jit
def is_ordinary(x: tl.tensor) -> tl.tensor:
    return tl.abs(x) < tl.full((), 2.0 ** (x.dtype.exponent_bias - 7), x.dtype)


@jit
def to_stored(m: tl.tensor, e: tl.tensor) -> tl.tuple:
    shift: tl.constexpr = m.dtype.exponent_bias // 2 - 1
    m, e = normalized(m, e)
    return m * tl.full((), 4.0**shift, m.dtype), e - shift


@jit
def from_dense(x: tl.tensor, e: tl.tensor) -> tl.tuple:
    """Of what `to_stored` gave. A zero may have any exponent."""
    shift: tl.constexpr = x.dtype.exponent_bias // 2 - 1
    return x * tl.full((), 4.0**-shift, x.dtype), e + shift


@jit
def from_stored(x: tl.tensor, e: tl.tensor) -> tl.tuple:
    mantissa, own = split_factor(x)
    return as_term(mantissa, own + tl.where(is_ordinary(x), 0, e))
