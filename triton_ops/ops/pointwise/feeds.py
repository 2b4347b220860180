"""How tensors and numbers reach the pointwise kernels."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from triton_ops import dtypes, iterator
from triton_ops.dtypes import Number
from triton_ops.kernels.launch import Stream, pass_tensor, wrap
from triton_ops.kernels.numerics import double_bits
from triton_ops.library.op import stream_of
from triton_ops.ops.pointwise.promotion import Range

Encoder = Callable[[Any], Any]


def feed(
    value: Any,
    dtype: torch.dtype,
    device: torch.device,
    label: str = "",
    bounds: Range | None = None,
    default: Number | None = None,
) -> tuple[Stream, Encoder]:
    """For values like this one, which a kernel on `device` uses as `dtype`. `default` stands in for None."""
    if isinstance(value, Tensor) and value.device == device:
        return stream_of(value), pass_tensor
    example: Any = default if value is None else value
    as_double = dtype.is_floating_point or dtypes.dtype_of(example).is_floating_point
    stream = Stream(iterator.SCALAR, torch.float64 if as_double else torch.int64, dtype, is_number=True)
    encode: Encoder = double_bits if as_double else functools.partial(wrap, bits=64)
    if value is None:
        word = encode(default)
        return stream, lambda _: word
    if bounds:
        encode = _checked(encode, dtype, label, bounds)
    if isinstance(value, Tensor):  # 0-dim, on the CPU
        return stream, lambda tensor: encode(tensor.item())
    # Not floats: a cache would take -0.0 for 0.0.
    return stream, functools.lru_cache(1)(encode) if bounds and not isinstance(value, float) else encode


def _checked(encode: Encoder, dtype: torch.dtype, label: str, bounds: Range) -> Encoder:
    low, high, complaint = bounds
    complaint = complaint or f"cannot be converted to type {dtypes.short_name(dtype)} without overflow"
    is_integer = dtype in dtypes.INTEGERS

    def encode_in_range(number: Any) -> Any:
        if not low <= number <= high and (is_integer or math.isfinite(number)):
            raise RuntimeError(f"triton_ops.{label}={number} {complaint}")
        return encode(number)

    return encode_in_range
