"""The kernels of topk. `topk_plan` says how they work together.

They compare *keys*: signed integers that order as the values do, best first from the top. A *row* is what
one result is chosen from. `rows` has strides for the source, and then for whatever the kernel writes.
"""

from typing import Any, NamedTuple

import triton.language as tl

from triton_ops._compat import jit
from triton_ops.kernels import states
from triton_ops.kernels.axis import Axis, in_vectors, offsets


class Line(NamedTuple):
    """A row of the source."""

    size: Any
    stride: Any
    vector: Any  # known at compile time, as are the rest: this many neighbours are an aligned vector
    largest: Any
    key_type: Any


@jit
def _key(x: tl.tensor, line: Line) -> tl.tensor:
    """In at least 32 bits. NaN is largest, and the zeros are equal."""
    wide: tl.constexpr = tl.int64 if line.key_type == tl.int64 else tl.int32
    if x.dtype.is_floating():
        bits = x.to(line.key_type, bitcast=True).to(wide)
        most: tl.constexpr = line.key_type.get_int_max_value()
        magnitude = bits & most
        is_nan = magnitude > most >> x.dtype.fp_mantissa_width << x.dtype.fp_mantissa_width
        key = tl.where(is_nan, most, tl.where(bits < 0, -magnitude, magnitude)).to(wide)
    else:
        key = x.to(wide)
    if not line.largest:
        key = -1 - key
    return key


@jit
def _read_keys(
    source: tl.tensor, at: tl.tensor, position: tl.tensor, exists: tl.tensor, line: Line
) -> tl.tensor:
    """What does not exist gets the least key."""
    exists &= position < line.size
    if line.vector > 1:
        exists = tl.max_constancy(exists, line.vector)
    x = tl.load(in_vectors(source, at + position * line.stride, line.vector), exists)
    return tl.where(exists, _key(x, line), line.key_type.get_int_min_value())


@jit
def _write(
    operands: tl.tuple,
    at: tl.tuple,
    rank: tl.tensor,
    position: tl.tensor,
    exists: tl.tensor,
    line: Line,
    strides: tl.tuple,
) -> None:
    """`operands` start with the values, the indices and the source."""
    values = tl.load(operands[2] + (at[0] + position.to(at[0].dtype) * line.stride), exists)
    tl.store(operands[0] + (at[1] + rank * strides[0]), values, exists)
    tl.store(operands[1] + (at[2] + rank * strides[1]), position.to(tl.int64), exists)


@jit
def rounds_kernel(
    operands: tl.tuple,
    index_type: tl.constexpr,
    rows: Axis,
    line: Line,
    k: tl.tensor,
    strides: tl.tuple,
    height: tl.constexpr,
    width: tl.constexpr,
    most: tl.constexpr,
) -> None:
    """For short rows: a round takes the best of the rest. A key and a position share one integer."""
    first = tl.program_id(0).to(index_type) * height
    index = tl.arange(0, height * width)
    row, position = first + index // width, index % width
    keys = _read_keys(operands[2], offsets(row, rows)[0], position.to(index_type), row < rows.size, line)
    signed: tl.constexpr = tl.int32 if line.key_type == tl.int16 else tl.int64
    unsigned: tl.constexpr = tl.uint32 if line.key_type == tl.int16 else tl.uint64
    packed = tl.reshape(keys.to(signed) << 16 | (0xFFFF - position), (height, width))

    # Subtracting the last winner wraps it and its betters around, to below all the others.
    best = tl.full((height,), signed.get_int_min_value(), signed)
    winners = tl.zeros((height, most), tl.int32)
    turn = k * 0
    while turn < k:
        best += tl.max((packed - best[:, None]).to(unsigned, bitcast=True), 1).to(signed, bitcast=True)
        winners = tl.where(tl.arange(0, most)[None, :] == turn, best.to(tl.int32)[:, None], winners)
        turn += 1
    slot = tl.arange(0, height * most)
    row, rank = first + slot // most, (slot % most).to(index_type)
    winner = 0xFFFF - (tl.reshape(winners, slot.shape) & 0xFFFF)
    _write(operands, offsets(row, rows), rank, winner, (row < rows.size) & (rank < k), line, strides)


@jit
def chunk_kernel(
    operands: tl.tuple,
    index_type: tl.constexpr,
    chunks: Axis,
    line: Line,
    height: tl.constexpr,
    chunk: tl.constexpr,
    across: tl.constexpr,
) -> None:
    """The best key of each chunk. `chunks` gives its row in the source, its place and its number."""
    first = tl.program_id(0).to(index_type) * height
    index = tl.arange(0, height * chunk)
    if across:
        which, within = first + index % height, index // height
    else:
        which, within = first + index // chunk, index % chunk
    at = offsets(which, chunks)
    position = at[2] * chunk + within
    keys = _read_keys(operands[1], at[0], position, which < chunks.size, line)
    if across:
        best = tl.max(tl.reshape(keys, (chunk, height)), 0)
    else:
        best = tl.max(tl.reshape(keys, (height, chunk)), 1)
    which = first + tl.arange(0, height)
    tl.store(operands[0] + offsets(which, chunks)[1], best.to(line.key_type), which < chunks.size)


@jit
def select_kernel(
    operands: tl.tuple,
    index_type: tl.constexpr,
    rows: Axis,
    line: Line,
    k: tl.tensor,
    height: tl.constexpr,
    width: tl.constexpr,
    chunk: tl.constexpr,
) -> None:
    """Writes the positions and keys of each row's k best, in the order of their positions.

    `operands` are those two, the source and, with `chunk`, the k chunks of each row that alone compete.
    """
    index = tl.arange(0, height * width)
    row, column = tl.program_id(0).to(index_type) * height + index // width, index % width
    exists, position = row < rows.size, column.to(index_type)
    if chunk:
        nth = index // chunk % (width // chunk)
        exists &= nth < k
        position = tl.load(operands[3] + (row * k + nth), exists, 0) * chunk + index % chunk
    flat_keys = _read_keys(operands[2], offsets(row, rows)[0], position, exists, line)
    exists &= position < line.size
    keys = tl.reshape(flat_keys, (height, width))

    # The k-th best key, bit by bit. This takes the same time for any data.
    bound = tl.full((height,), line.key_type.get_int_min_value(), keys.dtype)
    bit = k * 0 + line.key_type.primitive_bitwidth
    while bit > 0:
        bit -= 1
        trial = bound + (tl.full((), 1, keys.dtype) << bit.to(keys.dtype))
        bound = tl.where(tl.sum((keys >= trial[:, None]).to(tl.int32), 1) >= k, trial, bound)

    better = keys > bound[:, None]
    tied = (keys == bound[:, None]) & tl.reshape(exists, keys.shape)
    room = (k - tl.sum(better.to(tl.int32), 1))[:, None]
    seen = tl.cumsum(tl.where(better, 1 << 16, tied.to(tl.int32)), 1)  # two counts in one scan
    ties = seen & 0xFFFF
    slot = tl.where(better | (tied & (ties <= room)), (seen >> 16) + tl.minimum(ties, room) - 1, -1)
    slot = tl.reshape(slot, index.shape)
    kept = (slot >= 0) & exists
    tl.store(operands[0] + (row * k + slot), position, kept)
    tl.store(operands[1] + (row * k + slot), flat_keys, kept)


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
    slot = tl.arange(0, block)
    row, rank = tl.program_id(0).to(index_type) * (block // width) + slot // width, slot & (width - 1)
    exists = (row < rows.size) & (rank < k)
    position = tl.load(operands[3] + (row * k + rank), exists, index_type.get_int_max_value())
    if sorts:  # a bitonic network: `tl.sort` cannot carry the positions along
        key = tl.load(operands[4] + (row * k + rank), exists, line.key_type.get_int_min_value())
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
    _write(operands, offsets(row, rows), rank.to(index_type), position, exists, line, strides)
