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
