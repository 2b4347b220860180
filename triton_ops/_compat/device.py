"""Shortcuts to CUDA. Where one is missing, as in builds for the CPU, a slower public call stands in."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from triton_ops._compat.private import _C, _torch


def _empty(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device="cuda")


current_device: Callable[[], int] = getattr(_C, "_cuda_getDevice", torch.cuda.current_device)
current_stream: Callable[[int], int] = getattr(
    _C, "_cuda_getCurrentRawStream", lambda device: torch.cuda.current_stream(device).cuda_stream
)
empty_on_current_device: Callable[..., Tensor] = getattr(_C._dynamo.guards, "_empty_strided_cuda", _empty)
"""(shape, strides, dtype) -> tensor, at a third of the host time of `torch.empty_strided`."""


def stall_device(cycles: int) -> None:
    _torch.cuda._sleep(cycles)


def assert_on_device(holds: Tensor, message: str) -> None:
    """Without waiting for it."""
    _torch._assert_async(holds, message)
