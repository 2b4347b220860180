"""torch's calls to CUDA. Builds for the CPU lack these, and never call them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_C: Any = torch._C

current_device: Callable[[], int] = getattr(_C, "_cuda_getDevice", torch.cuda.current_device)
current_stream: Any = getattr(_C, "_cuda_getCurrentRawStream", None)
empty_on_current_device: Callable[..., Tensor] = _C._dynamo.guards._empty_strided_cuda
"""(shape, strides, dtype) -> tensor, at a third of the host time of `torch.empty_strided`."""

stall_device: Callable[[int], None] = torch.cuda._sleep
