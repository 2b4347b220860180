"""Decides whether a walk in output order would waste memory traffic, and which dims to tile if so."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from triton_ops.iterator import Dim, Dims, coalesce, count

BURST_BYTES = 64  # what DRAM delivers at once
CACHED_BYTES = 16 << 20  # traffic that a line outlasts in the L2 cache of a data-centre GPU
SHORT_SIDE = 32  # a side of at most this length does not fill a square tile
SHORT_LINE = 32  # beside such a line, an operand with one element for each lane is much of the traffic
BLOCK_SIDES = (8, 4, 2)  # about a sector. Each more would multiply the plans that changing sizes need


class Tiling(NamedTuple):
    columns: Dims  # the output's fastest dims
    rows: Dims
    batch: Dims
    transposed: frozenset[int]  # the operands that are fastest along the rows
    downwards: bool = False  # visit the tiles of one column before the next


def choose_tiling(dims: Dims, itemsizes: Sequence[int]) -> Tiling | None:
    """None where the walk in output order is as good."""
    crossing = {i: order for i, size in enumerate(itemsizes) if (order := _crossing_dims(dims, i, size))}
    if not crossing:
        return _tile_for_reuse(dims, itemsizes)

    def bytes_read(i: int) -> int:
        return count([dim for dim in dims if dim.strides[i]]) * itemsizes[i]

    order = crossing[max(crossing, key=bytes_read)]
    columns, rows = list(range(min(order) + 1)), order[:1]
    # Short dims make short runs, so each side takes in its next dims, the shorter side first.
    while True:
        offers = [(columns, len(columns))] + [(rows, dim) for dim in order[len(rows) : len(rows) + 1]]
        offers = [(side, dim) for side, dim in offers if dim not in (*columns, *rows, len(dims))]
        if not offers:
            break
        side, dim = min(offers, key=lambda offer: count([dims[d] for d in offer[0]]))
        side.append(dim)
    transposed = frozenset(i for i, own in crossing.items() if own[0] in rows)
    return Tiling(*_group(dims, columns, rows), transposed)


def _fastest(dims: Dims, operand: int) -> int:
    moved = (d for d, dim in enumerate(dims) if dim.strides[operand])
    return min(moved, key=lambda d: dims[d].strides[operand], default=0)


def _reaching(dims: Dims, size: int) -> int:
    """How many of the first dims it takes to have so many elements, or else all."""
    return next((d for d in range(len(dims)) if count(dims[:d]) >= size), len(dims))


def move_inward(dims: Dims, operand: int) -> Dims:
    """For a walk that scatters this operand: its fastest dim comes early, so a cache joins its accesses."""
    fastest = _fastest(dims, operand)
    place = _reaching(dims[:fastest], SHORT_SIDE)
    return (*dims[:place], *dims[fastest : fastest + 1], *dims[place:fastest], *dims[fastest + 1 :])


def _side_and_rest(dim: Dim) -> tuple[Dim, Dim]:
    sides = BLOCK_SIDES if dim.size > 2 * BLOCK_SIDES[0] else ()
    return dim.split(next((side for side in sides if dim.size % side == 0), dim.size))


def in_blocks(dims: Dims, operand: int) -> Dims:
    """As `move_inward`, for an operand with much of the traffic. Operand 0 is the one that is written.

    The walk goes by small blocks of its own first dims and the operand's, so a warp fills sectors of both.
    """
    if not (fastest := _fastest(dims, operand)) or not count(dims):
        return dims
    *first, last = dims[: _reaching(dims[:fastest], BLOCK_SIDES[0])]
    (own, own_rest), (other, other_rest) = _side_and_rest(last), _side_and_rest(dims[fastest])
    # No cache keeps half-written sectors for so long, and scattered loads cost less.
    is_swapped = operand == 0 and own.size * BURST_BYTES > CACHED_BYTES // 4
    block = (other, *first, own) if is_swapped else (*first, own, other)
    return coalesce((*block, own_rest, other_rest, *dims[len(first) + 1 : fastest], *dims[fastest + 1 :]))


def neighbours(lanes: Dims, operand: int, step: int) -> int:
    """How many lanes lie within one `step` along the line, or at least those of the first dim."""
    return lanes[0].size * count(
        list(itertools.takewhile(lambda x: 0 < x.strides[operand] < step, lanes[1:]))
    )


def rows_to_fill(unit_bytes: int, row_bytes: int, rows: int, most: int) -> int:
    """The power of two of rows that make whole units. It stops short where it must, to divide `rows`."""
    fold = 1
    while row_bytes * fold % unit_bytes and rows % (2 * fold) == 0 and 2 * fold <= most:
        fold *= 2
    return fold


def _group(dims: Dims, columns: Sequence[int], rows: Sequence[int]) -> tuple[Dims, Dims, Dims]:
    batch = [d for d in range(len(dims)) if d not in (*columns, *rows)]
    first, second, third = (coalesce([dims[d] for d in group]) for group in (columns, rows, batch))
    return first, second, third


def _crossing_dims(dims: Dims, operand: int, itemsize: int) -> list[int]:
    """The operand's dims, fastest first, from where it parts with the output's order.

    Empty if it never does, or only after a whole burst, or if no order would use its bursts better.
    """
    walked = [d for d, dim in enumerate(dims) if dim.strides[operand]]
    own = sorted(walked, key=lambda d: abs(dims[d].strides[operand]))
    for position, (wanted, met) in enumerate(zip(own, walked)):
        if wanted != met:
            in_step = count(dims[:met]) * itemsize
            wastes = in_step < BURST_BYTES and abs(dims[wanted].strides[operand]) * itemsize < BURST_BYTES
            return own[position:] if wastes else []
    return []


def _tile_for_reuse(dims: Dims, itemsizes: Sequence[int]) -> Tiling | None:
    """Tile along a dim that an operand is broadcast over, if reading that operand again is costly."""
    for operand, itemsize in enumerate(itemsizes):
        strides = [abs(dim.strides[operand]) for dim in dims]
        if 0 in strides[1:] and strides[0]:
            repeat = strides.index(0)
            between_reads = count(dims[:repeat]) * sum(itemsizes)
            evicted = between_reads > CACHED_BYTES
            scattered = strides[0] * itemsize >= BURST_BYTES // 2
            if evicted or scattered:
                return Tiling(*_group(dims, range(repeat), [repeat]), frozenset(), downwards=evicted)
    return None


def first_stride(dims: Dims, operand: int) -> int:
    return dims[0].strides[operand] if dims else 0


def is_column_major(between: int, along: int, *, also_if_broadcast: bool) -> bool:
    """Whether neighboring lanes are closer in memory than neighboring elements of one lane.

    An operand that is broadcast along the line is read once for each lane. That decides the layout of a scan
    or a reduction, but not that of a kernel that must hold the whole line.
    """
    return between > 0 and (between < along or (along == 0 and also_if_broadcast))
