"""The kernels that normalize in stages, where the programs of a line cannot hold it between them.

The first sums up chunks into partial states, the second merges those, and the third reads the input again
and writes the result. Their rules are a `Staging`.

A lane here has one weight. So the channels of a group are lanes of their own, and only the merge joins them.
A program reads its chunk in *slabs*, which have one vector for each thread. Each element of a slab has
running values of its own, so threads exchange nothing until the end.
"""

from typing import Any, NamedTuple

import triton.language as tl

from triton_ops._compat import language
from triton_ops._compat.language import jit
from triton_ops.kernels.common.axis import Axis, offsets
from triton_ops.kernels.common.conversion import convert
from triton_ops.kernels.normalize.args import Config, Roles, Tile
from triton_ops.kernels.normalize.layer_norm import inverse_of
from triton_ops.kernels.normalize.normalizer import Staging
from triton_ops.kernels.normalize.tiles import (
    access,
    from_rows,
    load_lanes,
    load_tile,
    number_of,
    prepared,
    widened,
)
from triton_ops.runtime.grid import program_id


class Sweep(NamedTuple):
    """As `Args`."""

    lanes: Axis
    line: Axis
    tile: Tile
    roles: Roles
    config: Config
    abreast: Any  # so many groups of lanes lie side by side in memory, and their programs run together
    chunks: Any
    number_bits: Any
    index_type: Any


class Merging(NamedTuple):
    lanes: Axis
    entries: Axis
    """The partial states that go into each lane's."""
    width: Any
    length: Any
    roles: Roles
    """`result` is for the merged state."""
    weighs_entries: Any  # or else the weight is one for each lane
    index_type: Any


@jit
def _place(program: tl.tensor, args: Sweep) -> tl.tuple:
    """The first lane and the chunk."""
    chunk, outer = program // args.abreast % args.chunks, program // args.abreast // args.chunks
    return (outer * args.abreast + program % args.abreast) * args.tile.width, chunk


@jit
def _constants(operands: tl.tuple, first_lane: tl.tensor, args: Sweep) -> tl.tuple:
    """The given inputs and the weights, each a column."""
    first: tl.constexpr = args.roles.result + args.roles.stats + args.roles.streamed
    columns: tl.tuple = ()
    for i in tl.static_range(first, first + args.roles.given + args.roles.weight + args.roles.bias):
        columns += (convert(load_lanes(operands, i, first_lane, args), args.config.wide)[:, None],)
    return columns


@jit
def _streamed(operands: tl.tuple, first_lane: tl.tensor, start: tl.tensor, args: Sweep) -> tl.tuple:
    first: tl.constexpr = args.roles.result + args.roles.stats
    tiles: tl.tuple = ()
    for i in tl.static_range(first, first + args.roles.streamed):
        tiles += (load_tile(operands, i, first_lane, start, args),)
    return tiles


@jit
def _inputs(tiles: tl.tuple, constants: tl.tuple, args: Sweep) -> tl.tuple:
    inputs = widened(tiles, args.config)
    for k in tl.static_range(len(constants)):
        inputs += (constants[k],)
    return prepared(inputs, args)


@jit
def _joined(a: tl.tuple, b: tl.tuple, rules: Staging) -> tl.tuple:
    both: tl.tuple = ()
    for p in tl.static_range(rules.parts):
        both += (tl.where(tl.arange(0, 2)[None, :] == 0, a[p][:, None], b[p][:, None]),)
    return rules.merge(both)


@jit
def _nothing(width: tl.constexpr, dtype: tl.constexpr) -> tl.tuple:
    zeros = tl.zeros((width,), dtype)
    return zeros, zeros, zeros, zeros


@jit
def summarize_kernel(operands: tl.tuple, rules: Staging, slabs: tl.constexpr, args: Sweep) -> None:
    """The chunks take turns, by so many slabs, so that together they sweep the line from start to end."""
    language.let_next_launch_start()
    length: tl.constexpr = args.tile.length
    first_lane, chunk = _place(program_id().to(args.index_type), args)
    first, step, position = chunk * (slabs * length), args.chunks * (slabs * length), tl.arange(0, length)
    constants = _constants(operands, first_lane, args)
    inputs = _inputs(_streamed(operands, first_lane, first, args), constants, args)
    running, at, done = rules.start(inputs), first, tl.zeros((), tl.int32)
    while at < args.line.size:
        loaded: tl.tuple = ()
        for k in tl.static_range(slabs):
            loaded += (_streamed(operands, first_lane, at + k * length, args),)
        left = tl.minimum(args.line.size - at, slabs * length).to(tl.int32)
        for k in tl.static_range(slabs):
            exists = (position // args.tile.run < (left - k * length) // args.tile.run)[None, :]
            share = inverse_of((done + (k + 1)).to(args.config.wide))
            running = rules.absorb(running, _inputs(loaded[k], constants, args), exists, share)
        at, done = at + step, done + slabs
    left = tl.minimum(args.line.size - (at - step), slabs * length).to(tl.int32)
    counts = done - slabs + (left - position + (length - 1)) // length
    # As in the reduction kernel, the lanes of a wide tile would meet in one bank of shared memory.
    local: tl.constexpr = args.tile.column_major[args.roles.result + args.roles.stats] and length <= 32
    state, fits = rules.close(running, counts.to(args.config.wide)[None, :], inputs, number_of(args), local)

    lane = first_lane + tl.arange(0, args.tile.width)
    places, wanted = operands[0] + offsets(lane, args.lanes)[0] + chunk * rules.parts, lane < args.lanes.size
    for p in tl.static_range(rules.parts):
        tl.store(places + p, state[p], wanted & fits)
    if tl.max((wanted & ~fits).to(tl.int32)) != 0:
        again, at = _nothing(args.tile.width, args.config.wide), first
        while at < args.line.size:
            slab = _inputs(_streamed(operands, first_lane, at, args), constants, args)
            extent = tl.minimum(args.line.size - at, length).to(args.config.wide)
            found = rules.summarize(
                slab, (position < extent)[None, :], extent, number_of(args), args.roles, args.config
            )
            again, at = _joined(again, found, rules), at + length
            if at % (slabs * length) == 0:
                at += step - slabs * length
        for p in tl.static_range(rules.parts):
            tl.store(places + p, again[p], wanted & ~fits)


@jit
def _merge_tile(
    operands: tl.tuple, rules: Staging, lane: tl.tensor, start: tl.tensor, args: Merging
) -> tl.tuple:
    source: tl.constexpr = args.roles.result + args.roles.weight_sum + args.roles.bias_sum
    entry = start + tl.arange(0, args.length)
    rows, columns = offsets(lane, args.lanes), offsets(entry, args.entries)
    exists = (lane < args.lanes.size)[:, None] & (entry < args.entries.size)[None, :]
    places = operands[source] + rows[source][:, None] + columns[source][None, :]
    states: tl.tuple = ()
    for p in tl.static_range(rules.parts):
        states += (tl.load(places + p, exists, 0),)
    if args.weighs_entries:
        weight = tl.load(
            operands[source + 1] + rows[source + 1][:, None] + columns[source + 1][None, :], exists, 0
        )
        states = rules.weighted(states, convert(weight, states[0].dtype))
    return rules.merge(states)


@jit
def merge_kernel(operands: tl.tuple, rules: Staging, args: Merging) -> None:
    """The operands are the outputs, the partial states, and any weight."""
    language.let_next_launch_start()
    language.wait_for_previous_launch()
    lane = program_id().to(args.index_type) * args.width + tl.arange(0, args.width)
    start = tl.zeros((), args.index_type)
    state = _merge_tile(operands, rules, lane, start, args)
    while start + args.length < args.entries.size:
        start += args.length
        state = _joined(state, _merge_tile(operands, rules, lane, start, args), rules)
    rows, exists = offsets(lane, args.lanes), lane < args.lanes.size
    for k in tl.static_range(args.roles.weight_sum + args.roles.bias_sum):
        target = operands[args.roles.result + k] + rows[args.roles.result + k]
        total = rules.sums(state)[k if args.roles.weight_sum else 1]
        tl.store(target, convert(total, target.dtype.element_ty), exists)
    if args.roles.weight and not args.weighs_entries:
        weight = tl.load(operands[len(operands) - 1] + rows[len(operands) - 1], exists, 0)
        state = rules.weighted(state, convert(weight, state[0].dtype))
    for p in tl.static_range(rules.parts if args.roles.result else 0):
        tl.store(operands[0] + rows[0] + p, state[p], exists)


@jit
def emit_kernel(
    operands: tl.tuple, rules: Staging, sizes: tl.tuple, has_state: tl.constexpr, args: Sweep
) -> None:
    """It goes backwards, to begin with what is still in the L2 cache. Any states are the last operand."""
    programs, chunk_length, count = sizes
    first_lane, chunk = _place(programs - 1 - program_id().to(args.index_type), args)
    at = chunk * chunk_length
    stop = tl.minimum(at + chunk_length, args.line.size)
    constants, tiles = _constants(operands, first_lane, args), _streamed(operands, first_lane, at, args)
    lane = first_lane + tl.arange(0, args.tile.width)
    rows = offsets(lane, args.lanes)
    state: tl.tuple = ()
    language.wait_for_previous_launch()
    for p in tl.static_range(rules.parts if has_state else 0):
        state += (
            tl.load(operands[len(operands) - 1] + rows[len(operands) - 1] + p, lane < args.lanes.size, 1),
        )
    count, number = count.to(args.config.wide), number_of(args)
    if args.roles.stats:
        stats = rules.emit(_inputs(tiles, constants, args), state, count, number, args.roles, args.config)[1]
        for k in tl.static_range(args.roles.stats):
            target = operands[1 + k] + rows[1 + k]
            tl.store(
                target, convert(stats[k], target.dtype.element_ty), (lane < args.lanes.size) & (chunk == 0)
            )
    while at < stop:
        result = rules.emit(_inputs(tiles, constants, args), state, count, number, args.roles, args.config)[0]
        pointers, mask = access(operands[0], 0, first_lane, at, args)
        result = convert(result, operands[0].dtype.element_ty)
        tl.store(pointers, from_rows(result, args.tile.column_major[0], args.tile), mask)
        at += args.tile.length
        if at < stop:
            tiles = _streamed(operands, first_lane, at, args)
