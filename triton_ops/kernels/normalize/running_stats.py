"""Moves running statistics towards those of a batch."""

from collections.abc import Sequence

import torch
import triton.language as tl

from triton_ops._compat import language
from triton_ops._compat.language import jit
from triton_ops.iterator import Dim
from triton_ops.kernels.common.axis import index_bits
from triton_ops.kernels.common.conversion import convert, from_bits
from triton_ops.runtime.grid import program_id
from triton_ops.runtime.launch import KernelArg, Launch, OperandSpec, Path, integer, pointer
from triton_ops.sizes import cdiv

_CHANNELS, _SAMPLES = 32, 16


@jit
def _move(at: tl.tensor, exists: tl.tensor, momentum: tl.tensor, change: tl.tensor) -> None:
    moved = convert(tl.load(at, exists, 0), tl.float64) * (1 - momentum) + change
    tl.store(at, convert(moved, at.dtype.element_ty), exists)


@jit
def running_stats_kernel(
    operands: tl.tuple, sizes: tl.tuple, strides: tl.tuple, width: tl.constexpr, rows: tl.constexpr
) -> None:
    """The operands are the running mean and variance, the momentum, and the means, spreads and units."""
    language.wait_for_previous_launch()
    samples, channels, count = sizes
    channel = program_id().to(channels.dtype) * width + tl.arange(0, width)
    momentum = from_bits(operands[2], tl.float64)
    share = momentum / samples.to(tl.float64)
    unbiased = share / (count - 1).to(tl.float64)
    means, variances = tl.zeros((rows, width), tl.float64), tl.zeros((rows, width), tl.float64)
    first = tl.zeros((), samples.dtype)
    while first < samples:
        sample = (first + tl.arange(0, rows))[:, None]
        exists = (sample < samples) & (channel < channels)[None, :]
        at = sample * channels + channel[None, :]
        mean, spread, unit = [convert(tl.load(operands[k] + at, exists, 0), tl.float64) for k in (3, 4, 5)]
        means += mean * share
        variances += spread * unbiased * unit * unit
        first += rows
    _move(operands[0] + channel * strides[0], channel < channels, momentum, tl.sum(means, 0))
    _move(operands[1] + channel * strides[1], channel < channels, momentum, tl.sum(variances, 0))


def launch(
    running: Sequence[OperandSpec], types: Sequence[torch.dtype], samples: int, count: int, path: Path
) -> Launch:
    """`types` are those of the batch's statistics, which are contiguous, and each of `count` elements."""
    (channels,), strides = running[0].layout.shape, [x.layout.strides[0] for x in running]
    bits = index_bits((Dim(channels, (*strides, 1)), Dim(samples, (0, 0, channels))), _CHANNELS)
    args = (
        (*(pointer(x.dtype) for x in running), KernelArg("i64"), *map(pointer, types)),
        (integer(samples, bits), integer(channels, bits), integer(count, 64)),
        tuple(integer(stride, bits) for stride in strides),
        _CHANNELS,
        _SAMPLES if samples > 1 else 1,
    )
    return Launch(
        running_stats_kernel, cdiv(channels, _CHANNELS), 4 if samples > 1 else 1, args, path, pdl=True
    )
