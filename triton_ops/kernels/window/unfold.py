"""unfold and fold. Both walk their output, so fold needs no atomics.

An *image* is (batch, channel, height, width). Its *columns* are (batch, channel, tap, window), where a tap
is one place in a window.
"""

from typing import Any, NamedTuple

import triton.language as tl

from triton_ops import iterator
from triton_ops._compat.language import jit
from triton_ops.iterator import Dim
from triton_ops.kernels.common.axis import Axis, index_bits, index_type, make_axis, offsets
from triton_ops.kernels.common.conversion import convert
from triton_ops.kernels.common.states import accumulator
from triton_ops.kernels.common.tiling import in_blocks
from triton_ops.kernels.window.pooling import Side
from triton_ops.runtime.grid import program_id
from triton_ops.runtime.launch import TRITON_TYPES, WARP, Launch, OperandSpec, Path, integer, pointer

WARPS = 4
THREAD_ELEMENTS = 4
ENOUGH_PROGRAMS = 4096


class Strides(NamedTuple):
    """Along one side."""

    pixel: Any
    tap: Any
    window: Any


@jit
def unfold_kernel(
    operands: tl.tuple,
    index_type: tl.constexpr,
    axis: Axis,
    sides: tl.tuple,
    strides: tl.tuple,
    block: tl.constexpr,
    shares: tl.tensor,
) -> None:
    """`axis` walks the windows. It gives places in the columns and the image, then a row and a column.

    A block has `shares` programs, which take turns at its taps.
    """
    index = (program_id() // shares).to(index_type) * block + tl.arange(0, block)
    to, source, top, left = offsets(index, axis)
    exists = index < axis.size
    tap = (program_id() % shares).to(index_type)
    while tap < sides[0].taps * sides[1].taps:
        down, along = tap // sides[1].taps, tap % sides[1].taps
        row = top + (down.to(index_type) * sides[0].dilation - sides[0].padding)
        column = left + (along.to(index_type) * sides[1].dilation - sides[1].padding)
        inside = exists & (row >= 0) & (row < sides[0].size) & (column >= 0) & (column < sides[1].size)
        values = tl.load(
            operands[1] + (source + row * strides[0].pixel + column * strides[1].pixel), inside, 0
        )
        tl.store(operands[0] + (to + tap.to(index_type) * strides[1].tap), values, exists)
        tap += shares


@jit
def _cover(
    pixel: tl.tensor, turn: tl.tensor, side: Side, strides: Strides, dilated: tl.constexpr
) -> tl.tuple:
    """Where the columns have the `turn`-th tap that may lie on a pixel, and whether it does."""
    padded = pixel + side.padding
    if dilated:
        tap = turn + padded * 0
        window = (padded - tap * side.dilation) // side.step
        covers = window * side.step + tap * side.dilation == padded
    else:
        window = tl.minimum(padded // side.step, side.windows - 1) - turn
        tap = padded - window * side.step
        covers = tap < side.taps
    return tap * strides.tap + window * strides.window, covers & (window >= 0) & (window < side.windows)


@jit
def fold_kernel(
    operands: tl.tuple,
    index_type: tl.constexpr,
    axis: Axis,
    sides: tl.tuple,
    strides: tl.tuple,
    block: tl.constexpr,
    turns: tl.tuple,
    dilated: tl.constexpr,
    sum_type: tl.constexpr,
) -> None:
    """`axis` walks the pixels. It gives places in the image and the columns, then a row and a column."""
    index = program_id().to(index_type) * block + tl.arange(0, block)
    to, source, row, column = offsets(index, axis)
    exists = index < axis.size
    total = tl.zeros((block,), sum_type)
    scaled = tl.zeros((block,), sum_type)  # for where a partial sum overflows
    may_overflow: tl.constexpr = sum_type.is_floating() and operands[0].dtype.element_ty != tl.float16
    down = turns[0] * 0
    while down < turns[0]:
        at_row, in_row = _cover(row, down, sides[0], strides[0], dilated)
        along = turns[1] * 0
        while along < turns[1]:
            at, covers = _cover(column, along, sides[1], strides[1], dilated)
            term = convert(
                tl.load(operands[1] + (source + at_row + at), exists & in_row & covers, 0), sum_type
            )
            total += term
            if may_overflow:
                scaled += term * 2.0**-64
            along += 1
        down += 1
    if may_overflow:
        total = tl.where(tl.abs(total) < float("inf"), total, scaled * 2.0**64)
    tl.store(operands[0] + to, convert(total, operands[0].dtype.element_ty), exists)


def plan(image: OperandSpec, columns: OperandSpec, sides: tuple[Side, Side], *, folds: bool) -> Launch:
    """`columns` is (batch, channel and tap, window). The output is not empty."""
    (batch, channels, _, _), (height, width) = image.layout.shape, sides
    between_images, between_channels, *pixels = image.layout.strides
    between_samples, tap, window = columns.layout.strides
    strides = (Strides(pixels[0], tap * width.taps, window * width.windows), Strides(pixels[1], tap, window))
    outer = [
        (channels, between_channels, tap * height.taps * width.taps),
        (batch, between_images, between_samples),
    ]
    if folds:
        dims = [Dim(width.size, (pixels[1], 0, 0, 1)), Dim(height.size, (pixels[0], 0, 1, 0))]
        dims += [Dim(size, (in_image, in_columns, 0, 0)) for size, in_image, in_columns in outer]
        # In the order of the columns: a pixel is written once, but read from several taps.
        apart = (window, strides[0].window, *(each[2] for each in outer))
        order = sorted(range(len(dims)), key=lambda k: (apart[k] == 0, apart[k]))
        walk = in_blocks(iterator.coalesce([dims[k] for k in order]), 0)
    else:
        dims = [
            Dim(width.windows, (window, 0, 0, width.step)),
            Dim(height.windows, (strides[0].window, 0, height.step, 0)),
        ]
        dims += [Dim(size, (in_columns, in_image, 0, 0)) for size, in_image, in_columns in outer]
        walk = iterator.coalesce(dims)
    block = WARPS * WARP * THREAD_ELEMENTS
    reaches = [image.layout.span, columns.layout.span, height.taps * width.taps + ENOUGH_PROGRAMS]
    reaches += [2 * (side.size + 2 * side.padding + side.step + side.dilation) for side in sides]
    bits = max(index_bits(walk, block), 64 if any(n > iterator.INT32_MAX for n in reaches) else 32)

    def at_run_time(numbers: Any) -> Any:
        return type(numbers)(*(integer(number, bits) for number in numbers))

    args: tuple[Any, ...] = (
        (pointer(image.dtype),) * 2,
        index_type(bits),
        make_axis(walk, bits, [1] * 4),
        tuple(map(at_run_time, sides)),
        tuple(map(at_run_time, strides)),
        block,
    )
    blocks, path = -(-iterator.count(walk) // block), Path("windows", bits)
    if folds:
        dilated = any(side.dilation > 1 for side in sides)
        turns = (side.taps if dilated else min(side.windows, -(-side.taps // side.step)) for side in sides)
        args += (tuple(integer(n, bits) for n in turns), dilated, TRITON_TYPES[accumulator(image.dtype)])
        return Launch(fold_kernel, blocks, WARPS, args, path)
    shares = min(height.taps * width.taps, -(-ENOUGH_PROGRAMS // blocks))
    return Launch(unfold_kernel, blocks * shares, WARPS, (*args, integer(shares, 32)), path)
