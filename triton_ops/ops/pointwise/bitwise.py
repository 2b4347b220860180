"""Bitwise ops and shifts."""

import triton.language as tl

from triton_ops import dtypes
from triton_ops._compat.language import jit
from triton_ops.ops.pointwise.base.declare import EITHER_NUMBER, binary, unary
from triton_ops.ops.pointwise.base.promotion import exactly, only

__all__ = [
    "bitwise_and", "bitwise_and_", "bitwise_left_shift", "bitwise_left_shift_", "bitwise_not", "bitwise_not_",
    "bitwise_or", "bitwise_or_", "bitwise_right_shift", "bitwise_right_shift_", "bitwise_xor", "bitwise_xor_",
]  # fmt: skip

_BITS = only(dtypes.is_integral, lambda *operands: exactly(dtypes.result_type(operands), len(operands)))
_INTEGERS = only(lambda dtype: dtype in dtypes.INTEGERS)


@jit
def _combine(a: tl.tensor, b: tl.tensor, name: tl.constexpr) -> tl.tensor:
    if name == "bitwise_and":
        return a & b
    elif name == "bitwise_or":
        return a | b
    else:
        return a ^ b


bitwise_and, bitwise_and_ = binary("bitwise_and", _combine, _BITS, overloads=EITHER_NUMBER)
bitwise_or, bitwise_or_ = binary("bitwise_or", _combine, _BITS, overloads=EITHER_NUMBER)
bitwise_xor, bitwise_xor_ = binary("bitwise_xor", _combine, _BITS, overloads=EITHER_NUMBER)


@jit
def _bitwise_not(x: tl.tensor) -> tl.tensor:
    return x == 0 if x.dtype == tl.int1 else x ^ (tl.zeros_like(x) - 1)


bitwise_not, bitwise_not_ = unary("bitwise_not", _bitwise_not, _BITS)


@jit
def _shift(x: tl.tensor, count: tl.tensor, name: tl.constexpr) -> tl.tensor:
    """A negative count shifts all bits out, as one that is too large does."""
    fits = (count >= 0) & (count < x.dtype.primitive_bitwidth)
    count = tl.where(fits, count, 0)
    if name == "bitwise_left_shift":
        return tl.where(fits, x << count, 0)
    else:
        return tl.where(fits, x >> count, -(x < 0).to(x.dtype))


bitwise_left_shift, bitwise_left_shift_ = binary(
    "bitwise_left_shift", _shift, _INTEGERS, overloads=EITHER_NUMBER
)
bitwise_right_shift, bitwise_right_shift_ = binary(
    "bitwise_right_shift", _shift, _INTEGERS, overloads=EITHER_NUMBER
)
