"""What the planner tells the loss kernels, and how they read a tile.

A *lane* is one sample, and the *line* its classes. Tiles and slots are those of `reduce/kernel.py`.
"""

from typing import Any, NamedTuple

import triton.language as tl

from triton_ops._compat.language import jit
from triton_ops.kernels.common.axis import Axis, in_vectors, offsets
from triton_ops.kernels.common.conversion import convert, from_bits
from triton_ops.kernels.math import intrinsics
from triton_ops.kernels.reduce.kernel import Tile, by_slot, place


class Places(NamedTuple):
    """Of the operands, known at compile time. None for those that a call lacks."""

    result: Any = None
    total: Any = None  # the sum of the samples' weights
    stats: Any = None  # see `state.py`
    logits: Any = None
    target: Any = None
    weight: Any = None
    incoming: Any = None  # the gradient of the loss
    first: Any = None  # a number: the class at the start of the line


class Config(NamedTuple):
    """All of it is known at compile time."""

    wide: Any  # the type of the arithmetic
    normalizes: Any  # off where the input holds log-probabilities already
    soft: Any  # the targets are probabilities
    dense: Any  # every class has a term in the loss
    capped: Any
    is_part: Any  # the line is only some of the classes
    reduces: Any
    averages: Any
    parts: Any  # of the stats
    half_result: Any
    lead: Any  # the operand whose addresses decide where a peeled row's vectors start


class Args(NamedTuple):
    lanes: Axis
    line: Axis
    places: Places
    tile: Tile
    config: Config
    ignore_index: Any
    classes: Any
    smoothing_bits: Any
    cap_bits: Any
    part_stride: Any  # of the stats
    index_type: Any  # last: without a constant here, Triton 3.6 loses the nested ones in a loop


@jit
def number_of(bits: tl.tensor, args: Args) -> tl.tensor:
    return from_bits(bits, tl.float64).to(args.config.wide)


@jit
def for_slots(values: tl.tensor, tile: Tile) -> tl.tensor:
    """From one for each lane to a column with one for each slot."""
    if tile.column_major:
        spread = tl.broadcast_to(values[None, :], (tile.segments, tile.width))
    else:
        spread = tl.broadcast_to(values[:, None], (tile.width, tile.segments))
    return tl.reshape(spread, (tile.width * tile.segments,))[:, None]


@jit
def load_lanes(operands: tl.tuple, i: tl.constexpr, lane: tl.tensor, args: Args) -> tl.tensor:
    return tl.load(operands[i] + offsets(lane, args.lanes, in_runs=False)[i], lane < args.lanes.size, 0)


@jit
def targets_of(operands: tl.tuple, lane: tl.tensor, args: Args) -> tl.tuple:
    """Whether each lane counts, its class, and that class's position in the line, or else -1."""
    counts = lane < args.lanes.size
    if args.config.soft:
        return counts, lane * 0, lane * 0 - 1
    else:
        target = load_lanes(operands, args.places.target, lane, args).to(tl.int64)
        counts &= target != from_bits(args.ignore_index, tl.int64)
        position = target
        if args.config.is_part:
            position -= from_bits(operands[args.places.first], tl.int64)
        is_here = counts & (position >= 0) & (position < args.line.size)
        return counts, target, tl.where(is_here, position, -1).to(args.index_type)


@jit
def vector_range(operands: tl.tuple, first_lane: tl.tensor, args: Args) -> tl.tuple:
    """The start and the end of the positions that tiles read. Those outside are the *edges*."""
    start = first_lane * 0
    if args.tile.peels:
        row = operands[args.config.lead] + offsets(first_lane, args.lanes)[args.config.lead]
        itemsize: tl.constexpr = row.dtype.element_ty.primitive_bitwidth // 8
        start += (0 - (row.to(tl.int64) >> itemsize.bit_length() - 1).to(tl.int32)) & (args.tile.run - 1)
    return start, start + (args.line.size - start) // args.tile.run * args.tile.run


@jit
def _edge_positions(start: tl.tensor, end: tl.tensor, tile: Tile) -> tl.tensor:
    slot = tl.arange(0, tile.segments)
    return tl.where(slot < start, slot, slot - start + end)


@jit
def access(
    operands: tl.tuple,
    i: tl.constexpr,
    first_lane: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    edges: tl.constexpr,
    args: Args,
) -> tl.tuple:
    """Pointers and a mask, in the order of reading: of the tile at `start`, or of the edges of that range."""
    if edges:
        position = _edge_positions(start, end, args.tile)
        at = offsets(first_lane, args.lanes)[i] + offsets(position, args.line)[i]
        return operands[i] + at, position < args.line.size
    else:
        lane, nth, within = place(args.tile.steps, args.tile.run, args.tile)
        lane += first_lane
        base = operands[i] + offsets(lane, args.lanes)[i] + offsets(start, args.line)[i]
        pointers = in_vectors(base, offsets(within.to(start.dtype), args.line)[i], args.tile.vectors[i])
        return pointers, (lane < args.lanes.size) & (nth < _extent(start, end, args.tile) // args.tile.run)


@jit
def _extent(start: tl.tensor, end: tl.tensor, tile: Tile) -> tl.tensor:
    return tl.minimum(tl.maximum(end - start, 0), tile.steps * tile.segments * tile.run).to(tl.int32)


@jit
def load_tile(
    operands: tl.tuple,
    i: tl.constexpr,
    first_lane: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    edges: tl.constexpr,
    args: Args,
) -> tl.tensor:
    """A row for each slot. Logits that do not exist are -inf."""
    pointers, mask = access(operands, i, first_lane, start, end, edges, args)
    flat = convert(tl.load(pointers, mask, float("-inf") if i == args.places.logits else 0), args.config.wide)
    return by_slot(flat, args.tile.width * args.tile.segments, 1 if edges else args.tile.run)


@jit
def marks(position: tl.tensor, start: tl.tensor, end: tl.tensor, edges: tl.constexpr, args: Args) -> tl.tuple:
    """For each slot's elements: which exist, and which is at the slot's `position`, which is a column."""
    tile: tl.constexpr = args.tile
    if edges:
        own = _edge_positions(start, end, args.tile)
        return (own < args.line.size)[:, None], own[:, None] == position
    else:
        slot, nth = tl.arange(0, tile.width * tile.segments), tl.arange(0, tile.steps * tile.run)
        first = (slot // tile.width if tile.column_major else slot % tile.segments) * tile.run
        within = (nth // tile.run * (tile.segments * tile.run) + nth % tile.run)[None, :]
        extent = _extent(start, end, args.tile)
        ahead = tl.where((position >= start) & (position < start + extent), position - start, -1).to(tl.int32)
        return within < (extent - first)[:, None], within == ahead - first[:, None]


@jit
def capped(x: tl.tensor, args: Args) -> tl.tensor:
    if args.config.capped:
        cap = number_of(args.cap_bits, args)
        x = cap * intrinsics.unary(x * intrinsics.reciprocal(cap), "tanh")
    return x


@jit
def uniform_share(args: Args) -> tl.tensor:
    """Of each class, from label smoothing."""
    return intrinsics.divide(number_of(args.smoothing_bits, args), args.classes.to(args.config.wide))


@jit
def kept_share(args: Args) -> tl.tensor:
    return (1 - from_bits(args.smoothing_bits, tl.float64)).to(args.config.wide)


@jit
def coefficients(
    operands: tl.tuple,
    first_lane: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    edges: tl.constexpr,
    args: Args,
) -> tl.tensor:
    """Of the classes' log-probabilities in a dense loss, but for a class that is the target."""
    found = uniform_share(args)
    if args.config.soft:
        target = load_tile(operands, args.places.target, first_lane, start, end, edges, args)
        found += target * kept_share(args)
    if args.places.weight is not None:
        found *= load_tile(operands, args.places.weight, first_lane, start, end, edges, args)
    return found
