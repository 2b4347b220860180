"""The reduction kernel. `plan.py` chooses its tile and makes its arguments.

A *lane* is what reduces to one output element, and the *line* is the axis along it. A program takes `width`
lanes and one *chunk* of the line, which is every so-many-th tile. Each lane has `segments` *slots*, and a
slot is a running state in one thread's registers, so states cross threads only once, at the end.

`operands` holds the outputs' pointers, then the inputs'. The line has strides for the inputs only, and
then for the position if the reducer wants it.
"""

from typing import Any, NamedTuple

import triton.language as tl

from triton_ops._compat import language
from triton_ops._compat.language import jit
from triton_ops.kernels.common import states
from triton_ops.kernels.common.axis import Axis, in_vectors, offsets
from triton_ops.kernels.common.conversion import convert, from_bits
from triton_ops.runtime.grid import program_id


class Tile(NamedTuple):
    """All of it is known at compile time. From a tile, a slot takes `steps` runs of `run` neighbours."""

    width: Any
    segments: Any
    steps: Any
    run: Any
    column_major: Any  # neighbouring threads take neighbouring lanes, not neighbouring segments
    peels: Any  # rows start or end inside a vector, so their edges are read apart
    eviction: Any  # the loads' policy
    vectors: Any  # for each operand: this many neighbours in an access are an aligned vector


class Config(NamedTuple):
    """All of it is known at compile time."""

    outputs: Any  # their number
    reads_as: Any
    state: Any  # the types of the state's parts
    identity: Any


@jit
def by_slot(values: tl.tensor, slots: tl.constexpr, run: tl.constexpr) -> tl.tensor:
    by_step = tl.reshape(values, (values.shape[0] // (slots * run), slots, run))
    return tl.reshape(tl.permute(by_step, (1, 0, 2)), (slots, values.shape[0] // slots))


@jit
def by_lane(values: tl.tensor, tile: Tile) -> tl.tensor:
    if tile.column_major:
        return tl.trans(tl.reshape(values, (tile.segments, tile.width)))
    else:
        return tl.reshape(values, (tile.width, tile.segments))


@jit
def place(steps: tl.constexpr, run: tl.constexpr, tile: Tile) -> tl.tuple:
    """For each element of a tile: its lane, which of that lane's runs it is in, and its position.

    Each comes straight from `index`. Triton then knows that masks on the first two keep vectors whole.
    """
    index = tl.arange(0, steps * tile.width * tile.segments * run)
    if tile.column_major:
        lane, nth = index // run % tile.width, index // (run * tile.width)
    else:
        lane = index // (run * tile.segments) % tile.width
        nth = index // (run * tile.segments * tile.width) * tile.segments + index // run % tile.segments
    return lane, nth, nth * run + index % run


@jit
def _read(
    operands: tl.tuple,
    lanes: Axis,
    line: Axis,
    first_lane: tl.tensor,
    start: tl.tensor,
    extent: tl.tensor,
    what: tl.constexpr,
    lift: tl.constexpr,
    number: tl.tensor,
    tile: Tile,
    config: Config,
) -> tl.tuple:
    """A row of states for each slot, from the `extent` positions after `start`.

    `what` is a "whole" tile, the "last" one, or the "edges" that lie outside aligned vectors.
    """
    run: tl.constexpr = 1 if what == "edges" else tile.run
    steps: tl.constexpr = (2 * tile.run - 1) // tile.segments + 1 if what == "edges" else tile.steps
    lane, nth, within = place(steps, run, tile)
    lane += first_lane
    at_lane = offsets(lane, lanes)
    exists = nth < extent // run
    if tile.peels:
        source = operands[config.outputs]
        itemsize: tl.constexpr = (source.dtype.element_ty.primitive_bitwidth + 7) // 8
        row = source.to(tl.int64).to(tl.int32) // itemsize + at_lane[config.outputs].to(tl.int32)
        head = (0 - row) & (tile.run - 1)  # `start` is a multiple of the run
        runs = tl.maximum(extent - head, 0) // tile.run
        if what == "edges":
            within = tl.where(nth < head, nth, nth + runs * tile.run)  # the head, and then the tail
            exists = within < extent
        else:
            exists = tl.max_constancy(nth < runs, tile.run)
    mask = lane < lanes.size
    if what != "whole":
        mask &= exists

    at_line = offsets(start + within, line)
    block: tl.tuple = ()
    for i in tl.static_range(config.outputs, len(operands)):
        base, at = operands[i] + at_lane[i], at_line[i - config.outputs]
        if len(line.strides[i - config.outputs]) == 1:  # added apart, the offsets are the same for each tile
            base += offsets(start, line)[i - config.outputs]
            at = offsets(within.to(start.dtype), line)[i - config.outputs]
        if tile.peels and what != "edges":
            base += head
        pointers = in_vectors(base, at, 1 if what == "edges" else tile.vectors[i])
        block += (tl.load(pointers, mask, eviction_policy=tile.eviction),)
    if lift is not None:
        position = at_line[len(at_line) - 1]
        if tile.peels and what != "edges":
            position += head
        block = lift(convert(block[0], config.reads_as), position, config.state, number)
    rows: tl.tuple = ()
    for p in tl.static_range(len(block)):
        part = block[p]
        if what != "whole":
            part = tl.where(exists, part, tl.full(part.shape, config.identity[p], part.dtype))
        rows += (by_slot(part, tile.width * tile.segments, run),)
    return rows


@jit
def reduce_chunk(
    operands: tl.tuple,
    lift: tl.constexpr,
    absorb: tl.constexpr,
    rule: tl.constexpr,
    finish: tl.constexpr,
    config: Config,
    word: tl.tensor,
    lanes: Axis,
    line: Axis,
    tile: Tile,
    first_lane: tl.tensor,
    chunk: tl.tensor,
    chunks: tl.tensor,
    shift: tl.tensor,
) -> None:
    """Stores its results `shift` elements past the lanes' places.

    Without `lift` the inputs are states, and without `finish` the outputs are.
    """
    if finish is None:
        language.let_next_launch_start()
    if lift is None:
        language.wait_for_previous_launch()
    length: tl.constexpr = tile.steps * tile.segments * tile.run
    number = from_bits(word, tl.float64)
    state = states.filled(tile.width * tile.segments, config.identity, config.state)
    start = chunk * length
    left = line.size - start
    if tile.peels and finish is not None:  # absorbed last, so that the other loads need not wait for these
        edges = _read(operands, lanes, line, first_lane, start, left, "edges", lift, number, tile, config)
    elif tile.peels and chunk == 0:
        edges = _read(operands, lanes, line, first_lane, start, left, "edges", lift, number, tile, config)
        state = absorb(state, edges, rule, True, number)
    while left >= length + (tile.run - 1) * tile.peels:
        block = _read(operands, lanes, line, first_lane, start, left, "whole", lift, number, tile, config)
        state = absorb(state, block, rule, True, number)
        left -= chunks.to(left.dtype) * length
        start += chunks.to(left.dtype) * length  # may wrap around, but only once nothing is left
    if left > 0:
        extent = left.to(tl.int32)
        last = _read(operands, lanes, line, first_lane, start, extent, "last", lift, number, tile, config)
        state = absorb(state, last, rule, True, number)
    if tile.peels and finish is not None:
        state = absorb(state, edges, rule, True, number)
    if tile.segments > 1:
        nothing = states.filled(tile.width, config.identity, config.state)
        # Across warps, Triton would keep all of a wide tile's lanes in one bank of shared memory.
        in_threads: tl.constexpr = tile.column_major and tile.width >= 32
        state = absorb(nothing, [by_lane(part, tile) for part in state], rule, in_threads, number)
    if finish is not None:
        state = finish(*state, number)

    lane = first_lane + tl.arange(0, tile.width)
    at = offsets(lane, lanes)
    for i in tl.static_range(config.outputs):
        pointers = in_vectors(operands[i], shift + at[i], tile.vectors[i])
        tl.store(pointers, convert(state[i], operands[i].dtype.element_ty), lane < lanes.size)


@jit
def reduce_kernel(
    operands: tl.tuple,
    lift: tl.constexpr,
    absorb: tl.constexpr,
    rule: tl.constexpr,
    finish: tl.constexpr,
    config: Config,
    word: tl.tensor,
    index_type: tl.constexpr,
    lanes: Axis,
    line: Axis,
    tile: Tile,
    chains: tl.tensor,
    chunks: tl.tensor,
) -> None:
    """Each of the `chains` groups of lanes has a program for each chunk. Their results lie chunk by chunk."""
    first_lane = (program_id() % chains).to(index_type) * tile.width
    chunk = (program_id() // chains).to(index_type)
    shift = chunk * lanes.size
    reduce_chunk(
        operands,
        lift,
        absorb,
        rule,
        finish,
        config,
        word,
        lanes,
        line,
        tile,
        first_lane,
        chunk,
        chunks,
        shift,
    )
