"""Shortcuts to CUDA. A build for the CPU lacks the first two, and never calls them."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.nn import Parameter

from triton_ops._compat import _C, _torch

current_device: Any = getattr(_C, "_cuda_getDevice", None)
current_stream: Any = getattr(_C, "_cuda_getCurrentRawStream", None)
empty_on_current_device: Callable[..., Tensor] = _C._dynamo.guards._empty_strided_cuda
"""(shape, strides, dtype) -> tensor, at a third of the host time of `torch.empty_strided`."""


def address_of(x: Tensor) -> int:
    """`data_ptr` would copy a tensor that shares its memory until its first write."""
    if type(x) not in (Tensor, Parameter) or not (x.numel() and _C._is_cow_tensor(x)):
        return x.data_ptr()
    return _C._data_address(x) + x.storage_offset() * x.itemsize


def stall_device(cycles: int) -> None:
    _torch.cuda._sleep(cycles)


def assert_on_device(holds: Tensor, message: str) -> None:
    """Without waiting for it."""
    _torch._assert_async(holds, message)
