"""Products, quotients and exponentials whose steps stay in range wherever their result does."""

import triton.language as tl

from triton_ops._compat.language import jit
from triton_ops.kernels.math import exponents, intrinsics
from triton_ops.kernels.math.exponents import split_quickly


@jit
def product(a: tl.tensor, b: tl.tensor, c: tl.tensor, log_c: tl.tensor) -> tl.tensor:
    """a * b * c. Where c has left the range already, a finite `log_c` tells its magnitude."""
    bias: tl.constexpr = c.dtype.exponent_bias
    a, a_exponent = split_quickly(a)
    b, b_exponent = split_quickly(b)
    c, c_exponent = split_quickly(c)
    lost = ((tl.abs(c) < 1) | (tl.abs(c) == float("inf"))) & (tl.abs(log_c) < float("inf"))
    log2 = exponents.clamp(log_c * 1.4426950408889634, -4 * bias, 4 * bias)
    whole = tl.floor(log2)
    c = tl.where(lost, intrinsics.copysign(intrinsics.quick_exp2(log2 - whole), c), c)
    return exponents.join(a * b * c, a_exponent + b_exponent + tl.where(lost, whole.to(tl.int32), c_exponent))


@jit
def quotient(
    a: tl.tensor, b: tl.tensor, c: tl.tensor, d: tl.tensor, e: tl.tensor, half_result: tl.constexpr
) -> tl.tensor:
    """a * b * c / (d * e)."""
    a, a_exponent = split_quickly(a)
    b, b_exponent = split_quickly(b)
    c, c_exponent = split_quickly(c)
    d, d_exponent = split_quickly(d)
    e, e_exponent = split_quickly(e)
    exponent = a_exponent + b_exponent + c_exponent - d_exponent - e_exponent
    return exponents.join(intrinsics.divide(a * b * c, d * e, half_result), exponent)


@jit
def balanced(a: tl.tensor, mantissa: tl.tensor, exponent: tl.tensor) -> tl.tuple:
    """Two normal factors of a * mantissa * 2**exponent, for a fused multiply-add."""
    a, a_exponent = split_quickly(a)
    limit: tl.constexpr = 2 * (a.dtype.exponent_bias - a.dtype.fp_mantissa_width - 2)
    exponent = exponents.clamp(exponent + a_exponent, -limit, limit)
    half = exponent >> 1
    return a * exponents.power_of_two(half, a.dtype), mantissa * exponents.power_of_two(
        exponent - half, a.dtype
    )


@jit
def lifted(x: tl.tensor) -> tl.tuple:
    """(y, factor) with exp(x) = exp(y) * factor. y is x unless exp(x) nears the end of the range."""
    far = x < 8 - x.dtype.exponent_bias * 0.6931471805599453
    return tl.where(far, x + 48, x), tl.where(far, tl.full((), 1.4251640827409352e-21, x.dtype), 1)


@jit
def times_sigmoid(factor: tl.tensor, x: tl.tensor, half_result: tl.constexpr) -> tl.tensor:
    x, back = lifted(x)
    return intrinsics.divide(factor, 1 + intrinsics.exp(-x, half_result), half_result) * back


@jit
def times_gated_slope(
    g: tl.tensor, gate: tl.tensor, change: tl.tensor, half_result: tl.constexpr
) -> tl.tensor:
    """g * (s + change * s * (1 - s)), with s = sigmoid(gate). Its two mirror images add up to g."""
    if half_result:  # bf16 has digits to spare where the root is subnormal
        fourth_root = intrinsics.quick_exp2(tl.abs(gate) * -0.36067376022224085)
        e = fourth_root * fourth_root
        inverse, rest, lifted_g = intrinsics.quick_reciprocal(1 + e * e), e, g * e
    else:
        far = tl.abs(gate) > 86
        e = intrinsics.exp(tl.where(far, 6 - tl.abs(gate) * 0.5, -tl.abs(gate)))  # the 6 keeps it normal
        back = tl.full((), 6.14421235332821e-06, e.dtype)
        guess = intrinsics.quick_reciprocal(1 + e)
        inverse = intrinsics.fma(intrinsics.fma(-guess, 1 + e, 1.0), guess, guess)
        rest, lifted_g = tl.where(far, e * back, 1), tl.where(far, g * e * back, g)
    tail = e * inverse * (1 + tl.where(gate < 0, change, -change) * inverse)
    return tl.where(gate < 0, lifted_g * tail, g * (1 - rest * tail))


@jit
def split_exp(x: tl.tensor, half_result: tl.constexpr) -> tl.tuple:
    """exp(x) as e * rest, for x <= 0. A large factor goes with the rest first, as exp(x) may underflow."""
    if half_result:
        root = tl.exp2(x * 0.7213475204444817)
        return root, root
    else:
        far = x < -80
        e = intrinsics.exp(tl.where(far, x * 0.5, x))
        return e, tl.where(far, e, 1)


@jit
def shift_of(peak: tl.tensor) -> tl.tensor:
    """What to subtract before `exp`. A part of a row may be all -inf although the row is not."""
    return tl.where(peak == float("-inf"), 0, peak)


# A sum whose partial sums may overflow is kept twice: as it is, and `shrunk`, which always fits.


@jit
def shrunk(x: tl.tensor) -> tl.tensor:
    return x * 2.0**-64


@jit
def is_finite(x: tl.tensor) -> tl.tensor:
    return tl.abs(x) < float("inf")


@jit
def either_sum(plain: tl.tensor, small: tl.tensor) -> tl.tensor:
    return tl.where(is_finite(plain), plain, small * 2.0**64)


@jit
def packs_as_itself(x: tl.tensor) -> tl.tensor:
    return tl.abs(x) < 2.0 ** (x.dtype.exponent_bias - 31)


@jit
def pack_sums(plain: tl.tensor, small: tl.tensor) -> tl.tensor:
    """Both in one float, whose last 32 binades hold 64: beyond a limit it is the geometric mean with that."""
    root = intrinsics.copysign(tl.sqrt(tl.abs(small)), small) * 2.0 ** ((plain.dtype.exponent_bias + 33) // 2)
    total = either_sum(plain, small)
    return tl.where(packs_as_itself(total), total, root)


@jit
def pack_terms(plain: tl.tensor, small: tl.tensor) -> tl.tensor:
    """For a `small` that may have underflowed where it is not needed."""
    return pack_sums(plain, tl.where(is_finite(plain), shrunk(plain), small))


@jit
def unpack_sums(packed: tl.tensor) -> tl.tuple:
    root, is_plain = packed * 2.0 ** -((packed.dtype.exponent_bias + 33) // 2), packs_as_itself(packed)
    small = tl.where(is_plain, shrunk(packed), root * tl.abs(root))
    return tl.where(is_plain, packed, small * 2.0**64), small
