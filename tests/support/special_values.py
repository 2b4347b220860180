"""Operands that hold every combination of some values."""

import math

import torch
from helpers import tensor


def special_values(dtype):
    if dtype == torch.bool:
        return tensor([False, True])
    if not dtype.is_floating_point:
        info = torch.iinfo(dtype)
        negatives = [-1, -2, -7, info.min + 1, info.min] if dtype.is_signed else [200]
        return tensor([0, 1, 2, 3, 7, info.bits - 1, info.bits, info.max, *negatives], dtype)
    info = torch.finfo(dtype)
    small = [0.0, info.tiny * info.eps, info.tiny / 2, info.tiny, 1e-4]
    magnitudes = [*small, 0.1, 0.5, 1.0, 2.0, 2.5, 3.0, 20.0, 100.0, 6e4, info.max, math.inf]
    return tensor([*magnitudes, *(-m for m in magnitudes), math.nan], dtype)


def combinations(entry, values_of, dtype):
    """Each operand runs along a dim of its own. A third one takes every third value."""

    def make(position, dtype):
        values = values_of(dtype)
        values = values[::3] if position == 2 and len(values) > 2 else values
        if values.is_cpu:  # eager's vector code gives other special values than its scalar code and CUDA
            values = values.repeat_interleave(2)[::2]
        return values.view(-1, *[1] * position)

    return entry.make_operands(make, dtype)
