"""Fills a tensor from several regions in one walk over it, for regions that interleave in short runs."""

from typing import Any, NamedTuple

import triton.language as tl

from triton_ops._compat.language import jit
from triton_ops.kernels.common.axis import Axis, offsets
from triton_ops.kernels.common.blocks import Blocks, masked_indices
from triton_ops.kernels.common.conversion import convert, from_bits
from triton_ops.runtime.grid import program_id


class Box(NamedTuple):
    """Where a region is."""

    start: Any  # the source's offset for the target's first element, which may lie outside the region
    corner: Any  # in each dim that is cut
    shape: Any


@jit
def _block(
    operands: tl.tuple, background: tl.tensor, boxes: tl.tuple, index: tl.tensor, mask: tl.tensor, axis: Axis
) -> None:
    at = offsets(index, axis)
    unsigned: tl.constexpr = tl.uint32 if index.dtype == tl.int32 else tl.uint64
    result = tl.broadcast_to(background, index.shape)
    for k in tl.static_range(len(boxes)):
        inside = tl.full(index.shape, True, tl.int1) if mask is None else mask
        for cut in tl.static_range(len(boxes[k].corner)):
            along = at[1 + len(boxes) + cut] - boxes[k].corner[cut]
            inside &= along.to(unsigned) < boxes[k].shape[cut].to(unsigned)
        value = tl.load(operands[1 + k] + (at[1 + k] + boxes[k].start), inside)
        result = tl.where(inside, convert(value, result.dtype), result)
    tl.store(operands[0] + at[0], result, mask)


@jit
def interleaved_kernel(
    operands: tl.tuple,
    word: tl.constexpr,
    index_type: tl.constexpr,
    boxes: tl.tuple,
    axis: Axis,
    blocks: Blocks,
) -> None:
    """The operands are the target, each region's source, and with a `word` the number for all other places.

    The axis has strides for target, for each region, and for each cut dim, where they give the coordinate.
    """
    dtype: tl.constexpr = operands[0].dtype.element_ty
    if word is None:
        background = convert(tl.full((), 0, tl.int32), dtype)
    else:
        background = convert(from_bits(operands[len(boxes) + 1], word), dtype)
    if program_id() < axis.size // blocks.whole:
        start = program_id().to(index_type) * blocks.whole
        _block(operands, background, boxes, start + tl.arange(0, blocks.whole), None, axis)
    else:
        index = masked_indices(axis.size, blocks, index_type)
        _block(operands, background, boxes, index, index < axis.size, axis)
