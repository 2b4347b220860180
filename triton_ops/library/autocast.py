"""The policies of torch's autocast. Its own lists say on which devices an op has one."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from triton_ops.library import Values
from triton_ops.library.register import REGISTERED


def is_eligible(x: Any, device: str) -> bool:
    return isinstance(x, Tensor) and x.device.type == device and x.is_floating_point() and x.itemsize < 8


def is_autocast(x: Tensor) -> bool:
    device = x.device.type
    return device in ("cuda", "cpu") and torch.is_autocast_enabled(device) and is_eligible(x, device)


def converted(values: Values, device: str, dtype: torch.dtype) -> Values:
    return tuple(
        REGISTERED["_to_copy"](x, dtype=dtype) if is_eligible(x, device) and x.dtype != dtype else x
        for x in values
    )


def to_float32(values: Values, device: str) -> Values:
    """For the ops whose results may leave the range of fp16."""
    return converted(values, device, torch.float32)


def to_lower_precision(values: Values, device: str) -> Values:
    return converted(values, device, torch.get_autocast_dtype(device))


def in_float32(dtype_position: int) -> Callable[[Values, str], Values]:
    """Fills in the `dtype` argument, so that no copy of the input is made."""

    def rule(values: Values, device: str) -> Values:
        dtype = values[dtype_position] or (torch.float32 if is_eligible(values[0], device) else None)
        return (*values[:dtype_position], dtype, *values[dtype_position + 1 :])

    return rule


def promote(values: Values, device: str) -> Values:
    """Floats of several types meet in fp32, whatever their ranks."""
    mixed = len({x.dtype for x in values if is_eligible(x, device)}) > 1
    return converted(values, device, torch.float32) if mixed else values


def smallest_in_float32(values: Values, device: str) -> Values:
    """For an op whose result has the type that its tensors promote to, so that one small copy is enough."""
    eligible = [position for position, x in enumerate(values) if is_eligible(x, device)]
    if not eligible:
        return values
    at = min(eligible, key=lambda position: values[position].numel())
    return (*values[:at], *converted(values[at : at + 1], device, torch.float32), *values[at + 1 :])
