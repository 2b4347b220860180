"""Bitwise ops and shifts."""

from collections.abc import Callable
from typing import Any

import triton.language as tl
from torch import Tensor

from triton_ops import dtypes
from triton_ops._compat.language import jit
from triton_ops.library import Gate
from triton_ops.library.gate import COUNTS, ROUNDED_ONCE
from triton_ops.ops.pointwise.base.declare import EITHER_NUMBER, Binary, BinaryInPlace, binary, unary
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


bitwise_and, bitwise_and_ = binary("bitwise_and", _combine, _BITS, numbers=EITHER_NUMBER, same_bits=True)
bitwise_or, bitwise_or_ = binary("bitwise_or", _combine, _BITS, numbers=EITHER_NUMBER, same_bits=True)
bitwise_xor, bitwise_xor_ = binary("bitwise_xor", _combine, _BITS, numbers=EITHER_NUMBER, same_bits=True)


@jit
def _bitwise_not(x: tl.tensor) -> tl.tensor:
    return x == 0 if x.dtype == tl.int1 else x ^ (tl.zeros_like(x) - 1)


bitwise_not, bitwise_not_ = unary("bitwise_not", _bitwise_not, _BITS, same_bits=True)


@jit
def _shift(x: tl.tensor, count: tl.tensor, name: tl.constexpr) -> tl.tensor:
    """A negative count shifts all bits out, as one that is too large does."""
    fits = (count >= 0) & (count < x.dtype.primitive_bitwidth)
    count = tl.where(fits, count, 0)
    if name == "bitwise_left_shift":
        return tl.where(fits, x << count, 0)
    else:
        return tl.where(fits, x >> count, -(x < 0).to(x.dtype))


def _cast_to_out(
    shift: Callable[..., Tensor], /, *args: Any, out: Tensor | None = None, **kwargs: Any
) -> Tensor:
    """On CUDA, eager would shift in the type of `out`."""
    if out is None:
        return shift(*args, **kwargs)
    promoted = dtypes.result_type((*args, *kwargs.values()))
    result = shift(*args, **kwargs, out=out.new_empty(0, dtype=promoted)).to(out.dtype)
    if not out.numel():
        out.resize_(result.numel()).as_strided_(result.shape, result.stride())
    return out.copy_(result)


def _shifting(name: str, operator: str) -> tuple[Binary, BinaryInPlace]:
    return binary(
        name,
        _shift,
        _INTEGERS,
        numbers=EITHER_NUMBER,
        aten=[name, operator],
        gate=Gate(ROUNDED_ONCE, {"other": COUNTS}, around_eager=_cast_to_out),
        differences="Shifts in the promoted type, as on the CPU. On CUDA, eager takes the type of `out`.",
    )


bitwise_left_shift, bitwise_left_shift_ = _shifting("bitwise_left_shift", "__lshift__")
bitwise_right_shift, bitwise_right_shift_ = _shifting("bitwise_right_shift", "__rshift__")
