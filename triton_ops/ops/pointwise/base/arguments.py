"""How tensors and numbers reach the pointwise kernels."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from triton_ops import dtypes, iterator
from triton_ops.dtypes import Number
from triton_ops.kernels.common.conversion import double_bits
from triton_ops.library.op import spec_of
from triton_ops.runtime.launch import OperandSpec, pass_tensor, wrap

Encoder = Callable[[Any], Any]


def slot_for(
    value: Any, dtype: torch.dtype, device: torch.device, default: Number | None = None
) -> tuple[OperandSpec, Encoder]:
    """For values like this one, which a kernel on `device` uses as `dtype`. `default` stands in for None."""
    if isinstance(value, Tensor) and value.device == device:
        return spec_of(value), pass_tensor
    example: Any = default if value is None else value
    as_double = dtype.is_floating_point or dtypes.dtype_of(example).is_floating_point
    spec = OperandSpec(iterator.SCALAR, torch.float64 if as_double else torch.int64, dtype, is_number=True)
    encode: Encoder = double_bits if as_double else functools.partial(wrap, bits=64)
    if value is None:
        word = encode(default)
        return spec, lambda _: word
    if isinstance(value, Tensor):  # 0-dim, on the CPU
        return spec, lambda tensor: encode(tensor.item())
    return spec, encode
