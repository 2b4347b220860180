"""Packs the elements that a mask selects, in logical order, or unpacks them.

One launch reads the mask. For each 32 elements it writes a *mark*: their bits, and how many elements the
tile selects before them. A scan of the tiles' counts follows. From a mark and a running count, a last launch
knows each element's place without talking to another thread.
"""

import math
from typing import Literal, NamedTuple

import torch
import triton.language as tl

from triton_ops import iterator
from triton_ops._compat.language import jit
from triton_ops.iterator import Dims, Ints, Layout
from triton_ops.kernels.common.axis import Axis, index_bits, index_type, make_axis, moves_in_vectors, offsets
from triton_ops.kernels.common.conversion import convert, count_bits
from triton_ops.kernels.scan import monoids, plan as scan_plan
from triton_ops.runtime.grid import program_id
from triton_ops.runtime.launch import (
    VECTOR_BYTES,
    WARP,
    KernelArg,
    Launch,
    OperandSpec,
    Path,
    Stages,
    pointer,
)

Action = Literal["pack", "unpack", "coordinates"]

TILE = 8192
WARPS = 8
THREAD_ELEMENTS = 8


@jit
def _bits(values: tl.tensor) -> tl.tensor:
    return tl.sum(convert(values, tl.int1).to(tl.uint32) << tl.arange(0, 32).to(tl.uint32)[None, :], 1)


@jit
def _bits_from_vectors(mask: tl.tensor, at: tl.tensor) -> tl.tensor:
    if mask.dtype.element_ty.primitive_bitwidth > 8:
        return _bits(tl.load(mask + ((at // 16 * 16)[:, None] + tl.arange(0, 32)[None, :])))
    else:  # four bytes at a time
        nth = tl.arange(0, 8)[None, :]
        words = tl.load(mask.to(tl.pointer_type(tl.uint32)) + ((at // 16 * 4)[:, None] + nth))
        nonzero = (((words & 0x7F7F7F7F) + 0x7F7F7F7F | words) >> 7) & 0x01010101
        return tl.sum((nonzero * 0x10204080 >> 28) << (4 * nth).to(tl.uint32), 1)


@jit
def mark_kernel(
    operands: tl.tuple, index_type: tl.constexpr, axis: Axis, tile: tl.constexpr, gapless: tl.constexpr
) -> None:
    """`operands` are the counts, the marks and the mask. With `gapless`, a mark's elements are vectors."""
    start = program_id().to(index_type) * tile
    if gapless and start + tile <= axis.size:
        bits = _bits_from_vectors(operands[2], offsets(start + tl.arange(0, tile // 32) * 32, axis)[0])
    else:
        index = start + tl.arange(0, tile)
        values = tl.load(operands[2] + offsets(index, axis)[0], index < axis.size, 0)
        bits = _bits(tl.reshape(values, (tile // 32, 32)))
    counts = count_bits(bits)
    marks = (tl.cumsum(counts, 0) - counts).to(tl.int64) << 32 | bits.to(tl.int64)
    tl.store(operands[1] + start // 32 + tl.arange(0, tile // 32), marks)
    tl.store(operands[0] + program_id(), tl.sum(counts))


@jit
def move_kernel(
    operands: tl.tuple,
    index_type: tl.constexpr,
    axis: Axis,
    tile: tl.constexpr,
    block: tl.constexpr,
    action: tl.constexpr,
) -> None:
    """`operands` are the packed tensor, the marks, the running counts, a stride and the unpacked tensor.

    The stride is the packed tensor's, or that between the coordinates of an element. `axis` has strides
    for the unpacked tensor, or for each coordinate.
    """
    start = program_id().to(index_type) * block
    within = tl.arange(0, block)
    marks = tl.load(operands[1] + start // 32 + within // 32)
    before = tl.load(operands[2] + (start // tile - 1), start >= tile, 0)
    stride = operands[3] + tl.zeros((), tl.int64)
    up_to = marks.to(tl.uint32) << (31 - within % 32).to(tl.uint32)  # its own bit on top
    selected = up_to.to(tl.int32, bitcast=True) < 0
    rank = (marks >> 32).to(tl.int32) + count_bits(up_to) - 1
    at = offsets(start + within, axis)
    if action == "coordinates":
        for dim in tl.static_range(len(at)):
            coordinate = (
                at[dim].to(tl.uint32) if index_type == tl.int32 else at[dim]
            )  # widens without a shift
            tl.store(operands[0] + (before + dim * stride) + rank, coordinate.to(tl.int64), selected)
    elif action == "pack":
        tl.store(operands[0] + before + rank, tl.load(operands[4] + at[0], selected), selected)
    else:
        values = tl.load(operands[0] + (before + rank) * stride, selected, 0)
        tl.store(operands[4] + at[0], values, start + within < axis.size)


class Compaction(NamedTuple):
    mark: Stages
    """On the running counts, the marks and the mask."""
    move: Launch
    tiles: int
    marks: int
    """The numbers of running counts and of marks, which are both int64."""


def _in_logical_order(shape: Ints, layouts: list[Layout]) -> tuple[Dims, int]:
    dims = iterator.split(shape, tuple(layouts), tuple(range(len(shape))), lead=0)[0]
    return dims, index_bits(dims, TILE)


def _marking(mask: OperandSpec, shape: Ints, tiles: int, num_sms: int) -> Stages:
    dims, bits = _in_logical_order(shape, [mask.layout])
    gapless = mask.aligned and moves_in_vectors(dims, 0, 32)
    source = pointer(mask.dtype, VECTOR_BYTES // mask.dtype.itemsize if gapless else 1)
    operands = (pointer(torch.int32), pointer(torch.int64), source)
    args = (operands, index_type(bits), make_axis(dims, bits, [1]), TILE, gapless)
    line = Layout((tiles,), (1,))
    specs = [OperandSpec(line, dtype, torch.int64, aligned=True) for dtype in (torch.int64, torch.int32)]
    scan = scan_plan.plan(scan_plan.Scan(monoids.total(torch.int64), (0,), False, False, 1), specs, num_sms)
    steps = ((Launch(mark_kernel, tiles, WARPS, args, Path("marks", bits)), (3, 1, 2)), (scan, (0, 3)))
    return Stages(steps, ((tiles, torch.int32),), Path("compaction", bits))


def plan(
    action: Action, mask: OperandSpec, unpacked: OperandSpec | None, shape: Ints, num_sms: int
) -> Compaction:
    """Both tensors broadcast to `shape`, which is not empty."""
    size, block = math.prod(shape), WARPS * WARP * THREAD_ELEMENTS
    tiles = -(-size // TILE)
    mark = _marking(mask, shape, tiles, num_sms)
    coordinates = [
        Layout(shape, tuple(int(d == dim) for d in range(len(shape)))) for dim in range(len(shape))
    ]
    layouts = [unpacked.layout] if unpacked else coordinates or [iterator.SCALAR]
    dims, bits = _in_logical_order(shape, layouts)
    packed = pointer(unpacked.dtype if unpacked else torch.int64)
    operands: tuple[KernelArg, ...] = (packed, pointer(torch.int64), pointer(torch.int64), KernelArg("i64"))
    if unpacked:
        operands += (packed,)
    axis = make_axis(dims, bits, [1] * len(layouts))
    args = (operands, index_type(bits), axis, TILE, block, action)
    path = Path("compaction", max(bits, mark.path.index_bits))
    return Compaction(
        mark, Launch(move_kernel, -(-size // block), WARPS, args, path), tiles, tiles * TILE // 32
    )
