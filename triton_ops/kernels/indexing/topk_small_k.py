"""topk in one launch, for a small k: a round takes the best of the rest.

An *entry* is a key, above low bits that fall as the position rises. No two of a row are equal.
"""

import triton
import triton.language as tl

from triton_ops._compat.language import jit
from triton_ops.kernels.common.axis import Axis, offsets
from triton_ops.kernels.indexing.topk_keys import (
    Line,
    Tile,
    in_order,
    in_rows,
    places,
    read_keys,
    write_results,
)
from triton_ops.runtime.grid import program_id


@jit
def _entries(
    source: tl.tensor,
    first: tl.tensor,
    start: tl.tensor,
    top: tl.constexpr,
    rows: Axis,
    line: Line,
    tile: Tile,
) -> tl.tensor:
    """Of the tile at row `first` and position `start`, which gets `top` for its low bits."""
    row, column = places(tile)
    row = first + row
    starts = source + (offsets(row, rows)[0] + start * line.stride)
    end = tl.where(row < rows.size, line.size - start, 0)
    keys = read_keys(starts, column.to(first.dtype), end, line, tile.vector)
    low = -column + top
    if line.key_type == tl.int16:
        entries = keys << 16 | low
    else:
        entries = keys.to(tl.int64) << 32 | low.to(tl.uint32).to(tl.int64)
    return in_rows(entries, tile)


@jit
def _rounds(parts: tl.tuple, rivals: tl.tuple, last: tl.tensor, count: tl.constexpr) -> tl.tuple:
    """Each row's best entries after `last`, among its `parts` and single `rivals`."""
    unsigned: tl.constexpr = tl.uint32 if last.dtype == tl.int32 else tl.uint64
    winners: tl.tuple = ()
    for _ in tl.static_range(count):
        # Subtracting the last winner wraps it and its betters around, to below all the others.
        gaps = (parts[0] - last[:, None]).to(unsigned, bitcast=True)
        for p in tl.static_range(1, len(parts)):
            gaps = tl.maximum(gaps, (parts[p] - last[:, None]).to(unsigned, bitcast=True))
        gap = tl.max(gaps, 1)
        for r in tl.static_range(len(rivals)):
            gap = tl.maximum(gap, (rivals[r] - last).to(unsigned, bitcast=True))
        last += gap.to(last.dtype, bitcast=True)
        winners += (last,)
    return winners


@jit
def _positions(winners: tl.tuple, top: tl.tensor, column_major: tl.constexpr) -> tl.tuple:
    """Flat, with the row and the turn of each. With `column_major`, neighbours are of neighbouring rows."""
    height: tl.constexpr = winners[0].shape[0]
    count: tl.constexpr = triton.next_power_of_2(len(winners))
    table = tl.zeros((height, count), tl.int32)
    for turn in tl.static_range(len(winners)):
        table = tl.where(tl.arange(0, count)[None, :] == turn, winners[turn].to(tl.int32)[:, None], table)
    table = -(table & 0xFFFF) + top
    slot = tl.arange(0, height * count)
    if column_major:
        return in_order(tl.trans(table)), slot % height, slot // height
    else:
        return in_order(table), slot // count, slot % count


@jit
def rounds_kernel(
    operands: tl.tuple,
    index_type: tl.constexpr,
    rows: Axis,
    line: Line,
    k: tl.tensor,
    strides: tl.tuple,
    tile: Tile,
    held: tl.constexpr,
    batch: tl.constexpr,
    writes_across: tl.constexpr,
) -> None:
    """A row is `held` as so many tiles, and results are written a `batch` at a time.

    If none are held, k fits one batch, whose winners meet one tile after another.
    """
    first = program_id().to(index_type) * tile.height
    entry_type: tl.constexpr = tl.int32 if line.key_type == tl.int16 else tl.int64
    last = tl.full((tile.height,), entry_type.get_int_min_value(), entry_type)
    start = first * 0
    if held:
        top: tl.constexpr = held * tile.width - 1
        parts: tl.tuple = ()
        for p in tl.static_range(held):
            parts += (
                _entries(operands[2], first, start + p * tile.width, top - p * tile.width, rows, line, tile),
            )
        while start < k:
            winners = _rounds(parts, (), last, batch)
            position, row, turn = _positions(winners, top, writes_across)
            row, rank = first + row, start + turn
            write_results(
                operands, offsets(row, rows), rank, position, (row < rows.size) & (rank < k), line, strides
            )
            last = winners[batch - 1]
            start += batch
    else:
        winners = ()
        for _ in tl.static_range(batch):
            winners += (last,)
        while start < line.size:
            entries = _entries(operands[2], first, start, tile.width - 1, rows, line, tile)
            winners = [each + tile.width for each in _rounds((entries,), winners, last, batch)]
            start += tile.width
        position, row, turn = _positions(winners, start.to(tl.int32) + (tile.width - 1), writes_across)
        row, rank = first + row, turn.to(index_type)
        write_results(
            operands, offsets(row, rows), rank, position, (row < rows.size) & (rank < k), line, strides
        )
