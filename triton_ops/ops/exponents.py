"""`kernels/math/exponents.py` in torch ops, for formulas: Inductor's `frexp` and `ldexp` flush subnormals."""

import torch
from torch import Tensor

_FORMATS = {torch.float32: (torch.int32, 23, 127), torch.float64: (torch.int64, 52, 1023)}
"""The integer type of the same width, the bits of the mantissa, and the exponent's bias."""


def bias_of(dtype: torch.dtype) -> int:
    return _FORMATS[dtype][2]


def power_of_two(exponent: Tensor, dtype: torch.dtype) -> Tensor:
    bits, width, bias = _FORMATS[dtype]
    return ((exponent.to(bits) + bias) * (1 << width)).view(dtype)


def exponent_of(x: Tensor) -> Tensor:
    """That of the nearest normal number whose inverse is normal too."""
    bits, width, bias = _FORMATS[x.dtype]
    return ((x.detach().view(bits) >> width & 2 * bias + 1) - bias).clamp(1 - bias, bias - 1)


def split(x: Tensor) -> tuple[Tensor, Tensor]:
    """x as m * 2**e, with |m| below 4, and at least 1 unless x is subnormal."""
    exponent = exponent_of(x)
    return x * power_of_two(-exponent, x.dtype), exponent


def join(x: Tensor, exponent: Tensor) -> Tensor:
    bias = bias_of(x.dtype)
    exponent = exponent.clamp(2 - 2 * bias, 2 * bias)
    half = exponent >> 1
    return x * power_of_two(half, x.dtype) * power_of_two(exponent - half, x.dtype)
