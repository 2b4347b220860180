"""The checks of devices, dims and dtypes that the families share."""

import torch
from torch import Tensor

from triton_ops._compat import language
from triton_ops.library.op import Outs, Values


def common_device(operands: Values, outs: Outs) -> torch.device:
    """A 0-dim input on the CPU goes with any device, as a number does."""
    tensors = [operand for operand in operands if isinstance(operand, Tensor)]
    devices = {tensor.device for tensor in tensors if tensor.ndim or not tensor.is_cpu}
    return one_device(devices | {out.device for out in outs} or {torch.device("cpu")})


def one_device(devices: set[torch.device]) -> torch.device:
    if len(devices) > 1:
        found = " and ".join(sorted(map(str, devices)))
        raise RuntimeError(f"Expected all tensors to be on the same device, but found {found}")
    return devices.pop()


def wrap_dim(dim: int, rank: int) -> int:
    """As in eager, a 0-dim tensor accepts 0 and -1."""
    bound = max(rank, 1)
    if not -bound <= dim < bound:
        raise IndexError(
            f"Dimension out of range (expected to be in range of [{-bound}, {bound - 1}], but got {dim})"
        )
    return dim % bound


def check_dtype(name: str, out: Tensor, dtype: torch.dtype) -> None:
    if out.dtype != dtype:
        raise RuntimeError(f"expected {name} to be {dtype}, but it is {out.dtype}")


def check_cast(dtype: torch.dtype, out: Tensor) -> None:
    if not torch.can_cast(dtype, out.dtype):
        raise RuntimeError(f"result type {dtype} can't be cast to the desired output type {out.dtype}")


def is_on_host(x: Tensor) -> bool:
    """Whether its elements can be looked at without making a GPU's queue run dry."""
    return x.is_cpu or language.INTERPRETING
