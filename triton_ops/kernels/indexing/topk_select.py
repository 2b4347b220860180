"""topk in several launches: chunks, selection and a sort. Each may start before the last has ended."""

import triton.language as tl

from triton_ops._compat import language
from triton_ops._compat.language import jit
from triton_ops.kernels.common import states
from triton_ops.kernels.common.axis import Axis, offsets
from triton_ops.kernels.common.conversion import count_bits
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
def chunk_kernel(operands: tl.tuple, index_type: tl.constexpr, chunks: Axis, line: Line, tile: Tile) -> None:
    """The best key of each chunk. `chunks` gives its row in the source, its place and its number."""
    language.wait_for_previous_launch()
    language.let_next_launch_start()
    first = program_id().to(index_type) * tile.height
    which, within = places(tile)
    which = first + which
    at = offsets(which, chunks)
    start = at[2] * tile.width
    end = tl.where(which < chunks.size, line.size - start, 0)
    starts = operands[1] + (at[0] + start * line.stride)
    best = tl.max(in_rows(read_keys(starts, within.to(index_type), end, line, tile.vector), tile), 1)
    which = first + tl.arange(0, tile.height)
    tl.store(operands[0] + offsets(which, chunks)[1], in_order(best).to(line.key_type), which < chunks.size)


@jit
def _position(
    chosen: tl.tensor, row: tl.tensor, column: tl.tensor, exists: tl.tensor, k: tl.tensor, chunk: tl.constexpr
) -> tl.tensor:
    """Of a row's candidate in `column`."""
    if chunk:
        return tl.load(chosen + (row * k + column // chunk), exists, 0) * chunk + column % chunk
    else:
        return column.to(row.dtype)


@jit
def _bound(keys: tl.tensor, candidates: tl.tensor, k: tl.tensor, line: Line) -> tl.tensor:
    """For each row, a key that at least k reach and at most k beat."""
    peaks = tl.max(keys, 2)
    high = tl.max(peaks, 1)
    # With k words or more, k keys reach the least of their peaks.
    filled = tl.arange(0, keys.shape[1])[None, :] * keys.shape[2] < candidates
    low = tl.min(tl.where(filled, peaks, high[:, None]), 1)
    least = tl.full((), line.key_type.get_int_min_value(), low.dtype)
    low = tl.where((k - 1) * keys.shape[2] < candidates, low, least)
    while tl.max((low < high).to(tl.int32), 0) > 0:
        middle = (low | high) - ((low ^ high) >> 1)  # rounded up, without overflow
        reached = tl.sum(tl.sum((keys >= middle[:, None, None]).to(tl.int32), 2), 1)
        low = tl.where(reached >= k, middle, low)
        high = tl.where(reached > k, high, tl.where(reached == k, middle, middle - 1))
    return low


@jit
def select_kernel(
    operands: tl.tuple,
    index_type: tl.constexpr,
    rows: Axis,
    line: Line,
    k: tl.tensor,
    tile: Tile,
    words: tl.constexpr,
    chunk: tl.constexpr,
    column_major: tl.constexpr,
) -> None:
    """Writes the positions of each row's k best, in rising order.

    `operands` are those, the source and, with `chunk`, the k chunks of each row that alone compete.
    A row's candidates are cut into `words`, which are the rows of `tile`: a thread holds each.
    """
    language.wait_for_previous_launch()
    language.let_next_launch_start()
    height: tl.constexpr = tile.height // words
    first = program_id().to(index_type) * height
    candidates = k * chunk if chunk else line.size
    word, within = places(tile)
    row = first + (word % height if column_major else word // words)
    column = (word // height if column_major else word % words) * tile.width
    # What a word shares is worked out once: for all of it, or for each of its chunks.
    shared: tl.constexpr = chunk if 0 < chunk and chunk < tile.width else tile.width
    column += within // shared * shared
    within %= shared
    exists = (row < rows.size) & (column < candidates)
    start = _position(operands[2], row, column, exists, k, chunk)
    end = tl.where(exists, line.size - start, 0)
    starts = operands[1] + (offsets(row, rows)[0] + start * line.stride)
    keys = in_rows(read_keys(starts, within.to(index_type), end, line, tile.vector), tile)
    if column_major:
        keys = tl.permute(tl.reshape(keys, (words, height, tile.width)), (1, 0, 2))
    else:
        keys = tl.reshape(keys, (height, words, tile.width))

    # From here on, a candidate is a bit. What does not exist comes last, so it wins no tie.
    bound = _bound(keys, candidates, k, line)[:, None, None]
    bit = (1 << tl.arange(0, tile.width))[None, None, :]
    better = tl.sum(tl.where(keys > bound, bit, 0), 2)
    tied = tl.sum(tl.where(keys == bound, bit, 0), 2)
    counts = count_bits(better.to(tl.uint32)) << 16 | count_bits(tied.to(tl.uint32))  # two in one scan
    before = tl.cumsum(counts, 1) - counts
    room = k - (tl.sum(counts, 1) >> 16)[:, None]
    slot = (before >> 16) + tl.minimum(before & 0xFFFF, room)
    room -= before & 0xFFFF
    left = better | tl.where(room > 0, tied, 0)

    # In each turn, every word writes out its lowest bit.
    left, tied, slot, room = in_order(left), in_order(tied), in_order(slot), in_order(room)
    word = tl.arange(0, tile.height)
    row, column = first + word // words, word % words * tile.width
    left = tl.where(row < rows.size, left, 0)
    turns = tl.max(count_bits(left.to(tl.uint32)), 0)
    while turns > 0:
        lowest = left & -left
        room -= ((lowest & tied) != 0).to(tl.int32)
        kept = (lowest != 0) & (((lowest & tied) == 0) | (room >= 0))
        place = count_bits((lowest - 1).to(tl.uint32))
        position = _position(operands[2], row, column + place, kept, k, chunk)
        tl.store(operands[0] + (row * k + slot), position, kept)
        slot += kept.to(tl.int32)
        left ^= lowest
        turns -= 1


@jit
def sort_kernel(
    operands: tl.tuple,
    index_type: tl.constexpr,
    rows: Axis,
    line: Line,
    k: tl.tensor,
    strides: tl.tuple,
    width: tl.tensor,
    block: tl.constexpr,
    sorts: tl.constexpr,
) -> None:
    """Writes the results. `operands` end with what `select_kernel` wrote. `width` is a power of two."""
    language.wait_for_previous_launch()
    slot = tl.arange(0, block)
    row, rank = program_id().to(index_type) * (block // width) + slot // width, slot & (width - 1)
    exists = (row < rows.size) & (rank < k)
    at = offsets(row, rows)
    position = tl.load(operands[3] + (row * k + rank), exists, index_type.get_int_max_value())
    if sorts:  # a bitonic network: `tl.sort` cannot carry the positions along
        key = read_keys(operands[2] + at[0], position, tl.where(exists, line.size, 0), line, 1)
        merged = width * 0 + 1
        while merged < width:
            reach = merged
            merged *= 2
            while reach > 0:
                rival, rival_position = states.take((key, position), slot ^ reach)
                wins = (key > rival) | ((key == rival) & (position < rival_position))
                keeps = wins == (((rank & reach) == 0) == ((rank & merged) == 0))
                key, position = tl.where(keeps, key, rival), tl.where(keeps, position, rival_position)
                reach //= 2
    write_results(operands, at, rank.to(index_type), position, exists, line, strides)
