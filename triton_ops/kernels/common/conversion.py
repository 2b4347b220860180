"""Conversions and bit operations that give eager's results, on the GPU and in the interpreter alike.

The interpreter converts to and from bf16 wrongly.
"""

import triton.language as tl

from triton_ops._compat import language
from triton_ops._compat.language import jit


@jit
def from_bits(word: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """A number, from its word: `dtype` is float64 or int64."""
    return word.to(tl.int64).to(dtype, bitcast=True)


@jit
def convert(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """`Tensor.to(dtype)`."""
    if x.dtype != dtype:
        if language.INTERPRETING and x.dtype == tl.bfloat16:
            x = (x.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
        elif x.dtype.is_floating() and x.dtype.primitive_bitwidth == 16:
            x = x.to(tl.float32)

        if dtype == tl.int1:
            x = x != 0
        elif language.INTERPRETING and dtype == tl.bfloat16:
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


@jit
def count_bits(x: tl.tensor) -> tl.tensor:
    """Of a uint32, as an int32."""
    if not language.INTERPRETING and language.compiling_ptx():
        return tl.inline_asm_elementwise("popc.b32 $0, $1;", "=r,r", [x], tl.int32, True, 1)
    else:
        x -= x >> 1 & 0x55555555
        x = (x & 0x33333333) + (x >> 2 & 0x33333333)
        return (((x + (x >> 4)) & 0x0F0F0F0F) * 0x01010101 >> 24).to(tl.int32)
