"""Conversions and maths that give eager's results, on the GPU and in the interpreter alike.

The interpreter has no libdevice, and converts to and from bf16 wrongly.
"""

import struct

import triton
import triton.language as tl
from triton.language.extra import libdevice

from triton_ops import _compat

_pack_double = struct.Struct("d").pack
_unpack_word = struct.Struct("q").unpack


def double_bits(number: float) -> int:
    """Numbers travel as 64-bit words: Triton would cut a float argument to fp32."""
    word: int = _unpack_word(_pack_double(number))[0]
    return word


@triton.jit
def from_word(word: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """A number, from its word: `dtype` is float64 or int64."""
    return word.to(tl.int64).to(dtype, bitcast=True)


@triton.jit
def convert(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """`Tensor.to(dtype)`."""
    if x.dtype != dtype:
        if _compat.INTERPRETING and x.dtype == tl.bfloat16:
            x = (x.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
        elif x.dtype.is_floating() and x.dtype.primitive_bitwidth == 16:
            x = x.to(tl.float32)

        if dtype == tl.int1:
            x = x != 0
        elif _compat.INTERPRETING and dtype == tl.bfloat16:
            x = x.to(tl.float32)
            bits = x.to(tl.uint32, bitcast=True)
            nearest_even = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
            x = tl.where(x != x, 0x7FC0, nearest_even).to(tl.uint16).to(dtype, bitcast=True)
        elif dtype.is_floating() and dtype.primitive_bitwidth == 16:
            x = x.to(tl.float32).to(dtype)
        elif x.dtype.is_floating() and dtype == tl.uint8:
            x = x.to(tl.int64).to(dtype)  # negative values wrap around
        elif x.dtype.is_floating() and dtype.primitive_bitwidth < 32:
            x = x.to(tl.int32).to(dtype)
        else:
            x = x.to(dtype)
    return x


@triton.jit
def divide(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Correctly rounded, which `/` is not for fp32."""
    if a.dtype == tl.float32:
        return tl.div_rn(a, b)
    else:
        return a / b


@triton.jit
def exp(x: tl.tensor) -> tl.tensor:
    if _compat.INTERPRETING:
        return tl.exp(x)
    else:
        return libdevice.exp(x)


@triton.jit
def fmod(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Exact, which a compiled `%` is not."""
    if _compat.INTERPRETING:
        return a % b
    else:
        return libdevice.fmod(a, b)


@triton.jit
def log1p(x: tl.tensor) -> tl.tensor:
    if _compat.INTERPRETING:
        rounded = 1 + x
        return tl.where(rounded == 1, x, tl.log(rounded) * (x / (rounded - 1)))  # cancels the rounding
    else:
        return libdevice.log1p(x)


@triton.jit
def sqrt(x: tl.tensor) -> tl.tensor:
    """Correctly rounded, which `tl.sqrt` is not for fp32."""
    if x.dtype == tl.float32:
        return tl.sqrt_rn(x)
    else:
        return tl.sqrt(x)


@triton.jit
def power(base: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    """For a base of at least 0."""
    if _compat.INTERPRETING:
        return tl.exp2(tl.log2(base) * exponent)
    else:
        return libdevice.pow(base, exponent)


@triton.jit
def quick_log2(x: tl.tensor) -> tl.tensor:
    """In fp32 on NVIDIA, off by up to 2**-22 between 0.5 and 2, and with subnormals taken for 0."""
    if not _compat.INTERPRETING and x.dtype == tl.float32 and _compat.compiling_ptx():
        return tl.inline_asm_elementwise("lg2.approx.ftz.f32 $0, $1;", "=r,r", [x], tl.float32, True, 1)
    else:
        return tl.log2(x)


@triton.jit
def quick_exp2(x: tl.tensor) -> tl.tensor:
    """In fp32 on NVIDIA, off by up to 2 units in the last place, and 0 in place of a subnormal."""
    if not _compat.INTERPRETING and x.dtype == tl.float32 and _compat.compiling_ptx():
        return tl.inline_asm_elementwise("ex2.approx.ftz.f32 $0, $1;", "=r,r", [x], tl.float32, True, 1)
    else:
        return tl.exp2(x)


@triton.jit
def quick_reciprocal(x: tl.tensor) -> tl.tensor:
    """To about a unit in the last place, for a normal number with a normal inverse."""
    if not _compat.INTERPRETING and x.dtype == tl.float64 and _compat.compiling_ptx():
        guess = tl.inline_asm_elementwise("rcp.approx.ftz.f64 $0, $1;", "=d,d", [x], tl.float64, True, 1)
        error = 1 - x * guess
        return guess + guess * (error + error * error)
    else:
        return 1 / x


@triton.jit
def unchanged(x: tl.tensor) -> tl.tensor:
    return x


@triton.jit
def count_bits(x: tl.tensor) -> tl.tensor:
    """Of a uint32, as an int32."""
    if not _compat.INTERPRETING and _compat.compiling_ptx():
        return tl.inline_asm_elementwise("popc.b32 $0, $1;", "=r,r", [x], tl.int32, True, 1)
    else:
        x -= x >> 1 & 0x55555555
        x = (x & 0x33333333) + (x >> 2 & 0x33333333)
        return (((x + (x >> 4)) & 0x0F0F0F0F) * 0x01010101 >> 24).to(tl.int32)
