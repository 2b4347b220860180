"""How tensors and numbers reach the pointwise kernels."""

from typing import Any

import torch
from torch import Tensor

from triton_ops import dtypes, iterator
from triton_ops.library.op import spec_of
from triton_ops.runtime.executor import bits_of
from triton_ops.runtime.launch import OperandSpec
from triton_ops.runtime.plan import Input, Number, Slot, Word


def slot_for(
    value: Any, at: int, dtype: torch.dtype, device: torch.device, default: dtypes.Number | None = None
) -> tuple[OperandSpec, Slot]:
    """For the value at that position, which a kernel on `device` uses as `dtype`. None is `default`."""
    if isinstance(value, Tensor) and value.device == device:
        return spec_of(value), Input(at)
    example: Any = default if value is None else value
    word: Word = "float" if dtype.is_floating_point or dtypes.dtype_of(example).is_floating_point else "int"
    spec = OperandSpec(
        iterator.SCALAR, torch.float64 if word == "float" else torch.int64, dtype, is_number=True
    )
    return spec, bits_of(default, word) if value is None else Number(at, word)
