"""Floats as a mantissa and a separate exponent, for results whose intermediate values leave the range."""

import triton.language as tl

from triton_ops._compat.language import jit


@jit
def clamp(x: tl.tensor, low: tl.constexpr, high: tl.constexpr) -> tl.tensor:
    return tl.minimum(tl.maximum(x, low), high)


@jit
def power_of_two(exponent: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    bits: tl.constexpr = tl.int32 if dtype == tl.float32 else tl.int64
    return ((exponent + dtype.exponent_bias).to(bits) << dtype.fp_mantissa_width).to(dtype, bitcast=True)


@jit
def exponent_of(x: tl.tensor) -> tl.tensor:
    """That of the nearest normal number."""
    bits: tl.constexpr = tl.int32 if x.dtype == tl.float32 else tl.int64
    bias: tl.constexpr = x.dtype.exponent_bias
    field = (x.to(bits, bitcast=True) >> x.dtype.fp_mantissa_width).to(tl.int32) & (2 * bias + 1)
    return clamp(field, 1, 2 * bias) - bias


@jit
def split_quickly(x: tl.tensor) -> tl.tuple:
    """As `split`, but the mantissa of a subnormal stays below 1."""
    exponent = exponent_of(x)
    return x * power_of_two(1 - exponent, x.dtype) * 0.5, exponent


@jit
def split(x: tl.tensor) -> tl.tuple:
    """x as m * 2**e, with |m| in [1, 2) unless x is 0, infinite or NaN."""
    tiny = tl.abs(x) < 2.0**-64
    mantissa, exponent = split_quickly(x * tl.where(tiny, 2.0**64, 1.0))
    return mantissa, exponent - tl.where(tiny, 64, 0)


@jit
def join(x: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    bias: tl.constexpr = x.dtype.exponent_bias
    exponent = clamp(exponent, 2 - 2 * bias, 2 * bias).to(tl.int32)
    half = exponent >> 1
    return x * power_of_two(half, x.dtype) * power_of_two(exponent - half, x.dtype)
