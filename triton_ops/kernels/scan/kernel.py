"""The scan kernel. `plan.py` chooses its tile and makes its arguments.

A *lane* is one independent sequence, and the *line* is the axis along it. A tile has `width` lanes, each
cut into `segments` of `steps` elements. A segment is scanned in one thread's registers, so that
only the segments' totals cross threads.

`operands` holds the outputs' pointers, the inputs', any initial value's, and the workspace of a split line.
"""

from typing import Any, NamedTuple

import triton.language as tl

from triton_ops._compat.language import jit
from triton_ops.kernels.common import states
from triton_ops.kernels.common.axis import Axis, in_vectors, offsets
from triton_ops.kernels.common.conversion import convert
from triton_ops.kernels.common.interleave import deal, merge
from triton_ops.kernels.common.lookback import look_back
from triton_ops.runtime.grid import program_id


class Tile(NamedTuple):
    """All of it is known at compile time."""

    width: Any
    segments: Any
    steps: Any
    column_major: Any  # neighbouring threads take neighbouring lanes, not neighbouring segments
    one_pass: Any  # a thread has its lanes to itself, and goes straight on from the tile before
    fan: Any  # of the look-back tree; 0 if one program walks the whole line
    whole_apart: Any  # whole tiles have a branch of their own, without masks along the line
    runs: Any  # for each operand: how many steps of a segment one load or store covers
    packed: Any  # for each operand: a store covers whole segments of a few lanes, in memory order
    vectors: Any  # for each operand: this many neighbours in such an access are an aligned vector


class Config(NamedTuple):
    """All of it is known at compile time."""

    reverse: Any
    exclusive: Any
    outputs: Any  # their number
    casts: Any  # for each operand; an input is converted to this type first
    state: Any  # the types of the state's parts
    identity: Any  # the state of an empty run
    padding: Any  # for each operand: what an input reads as past the end, where a reversed scan starts


class Rules(NamedTuple):
    """A monoid's functions, as `monoids.py` describes them. Those that it lacks are None."""

    lift: Any
    combine: Any
    advance: Any
    finish: Any
    to_words: Any
    from_words: Any
    total: Any
    results: Any
    options: Any
    quick_total: Any
    quick_results: Any
    start: Any


class Window(NamedTuple):
    """Where a tile lies."""

    lanes: Any
    line: Any
    corner: Any  # the first lane and position. Not fields: Triton 3.6 would then lose the axes' constants


@jit
def _place(slot: tl.tensor, tile: Tile, config: Config) -> tl.tuple:
    """The lane of a slot within the tile, and the position at which its segment starts."""
    if tile.column_major:
        lane, segment = slot % tile.width, slot // tile.width
    else:
        lane, segment = slot // tile.segments, slot % tile.segments
    if config.reverse:
        segment ^= tile.segments - 1
    return lane, segment * tile.steps


@jit
def _extent(window: Window, tile: Tile) -> tl.tensor:
    """How many of the tile's positions exist. Comparing with it takes 32 bits at any index width."""
    remaining = window.line.size - window.corner[1]
    return tl.where(remaining < tile.segments * tile.steps, remaining, tile.segments * tile.steps).to(
        tl.int32
    )


@jit
def _locate(
    operands: tl.tuple, i: tl.constexpr, window: Window, whole: tl.constexpr, tile: Tile, config: Config
) -> tl.tuple:
    """Pointers and a mask for each of operand `i`'s runs, which cover the same steps in every segment."""
    index = tl.arange(0, tile.width * tile.segments * tile.runs[i])
    if tile.packed[i]:
        slot = index // (tile.width * tile.steps) * tile.width + index % tile.width
        within = index // tile.width % tile.steps
    else:
        slot, within = index // tile.runs[i], index % tile.runs[i]
    lane, first = _place(slot, tile, config)
    if (
        tile.runs[i] == tile.steps and tile.vectors[i] == 1 and not tile.column_major
    ):  # so its offsets are constants
        length: tl.constexpr = tile.segments * tile.steps
        lane, first, within = index // length, index * 0, index % length
        if config.reverse:
            within ^= length - tile.steps
    lane += window.corner[0]
    start, at_lane = window.corner[1], offsets(lane, window.lanes)[i]
    pointers = operands[i]
    places: tl.tuple = ()
    for step in tl.static_range(0, tile.steps, tile.runs[i]):
        if len(window.line.strides[i]) > 1:
            base, at = operands[i], at_lane + offsets(start + (first + step + within), window.line)[i]
        elif step > 0:  # from the run before: offsets that a loop could reuse would all stay in registers
            base, at = pointers, offsets(tl.full((), tile.runs[i], start.dtype), window.line)[i]
        elif tile.runs[i] > 1:  # added apart, the constants go into the instructions
            base = operands[i] + at_lane + offsets(start + first, window.line)[i]
            at = offsets(within.to(start.dtype), window.line)[i]
        else:  # the hint on vectors would vanish with an offset of 0
            base, at = operands[i] + offsets(start + first, window.line)[i], at_lane
        pointers = in_vectors(base, at, tile.vectors[i])
        mask = lane < window.lanes.size
        if not whole:
            mask &= first + step + within < _extent(window, tile)
        places += ((pointers, mask),)
    return places


@jit
def _load(operands: tl.tuple, window: Window, whole: tl.constexpr, tile: Tile, config: Config) -> tl.tuple:
    """For each input, one tensor for each step."""
    loaded: tl.tuple = ()
    for i in tl.static_range(config.outputs, len(config.casts)):
        places = _locate(operands, i, window, whole, tile, config)
        values = ()  # type: tl.tuple
        for r in tl.static_range(len(places)):
            run = tl.load(places[r][0], places[r][1], config.padding[i])
            values += deal(convert(run, config.casts[i]), tile.runs[i])
        loaded += (values,)
    return loaded


@jit
def _store(
    operands: tl.tuple, results: tl.tuple, window: Window, whole: tl.constexpr, tile: Tile, config: Config
) -> None:
    for i in tl.static_range(len(results[0])):
        places = _locate(operands, i, window, whole, tile, config)
        for r in tl.static_range(len(places)):
            run = ()  # type: tl.tuple
            for k in tl.static_range(r * tile.runs[i], (r + 1) * tile.runs[i]):
                run += (results[k][i],)
            values = convert(merge(run), operands[i].dtype.element_ty)
            if tile.packed[i]:
                by_lane = tl.reshape(values, (tile.segments, tile.width, tile.steps))
                values = tl.reshape(tl.permute(by_lane, (0, 2, 1)), values.shape)
            tl.store(places[r][0], values, places[r][1])


@jit
def _step_inputs(loaded: tl.tuple, k: tl.constexpr) -> tl.tuple:
    return [values[k] for values in loaded]


@jit
def _walk(
    loaded: tl.tuple,
    before: tl.tuple,
    first: tl.tensor,
    window: Window,
    rules: Rules,
    tile: Tile,
    config: Config,
) -> tl.tuple:
    """The states after each step of the segments, in the order of the scan, on from any state `before`."""
    walked = before
    for turn in tl.static_range(tile.steps):
        position = first + (tile.steps - 1 - turn if config.reverse else turn)
        inputs = _step_inputs(loaded, tile.steps - 1 - turn if config.reverse else turn)
        if len(walked) > 0 and rules.advance is not None:
            state = rules.advance(*walked[len(walked) - 1], *inputs)
        else:
            state = rules.lift(*inputs, window.corner[1] + position, config.state)
            if len(walked) > 0:
                state = rules.combine(*walked[len(walked) - 1], *state)
        walked += (state,)
    return walked


@jit
def _across_segments(
    own: tl.tuple, carry: tl.tuple, link: tl.tuple, rules: Rules, tile: Tile, config: Config
) -> tl.tuple:
    """From the segments' `own` totals, the state before each of them, and the one after the tile."""
    if tile.segments == 1 and tile.fan == 0:
        return carry, rules.combine(*carry, *own)
    else:
        slot = tl.arange(0, tile.width * tile.segments)
        stride: tl.constexpr = tile.width if tile.column_major else 1
        lane_stride: tl.constexpr = 1 if tile.column_major else tile.segments
        totals = states.scan(own, rules.combine, tile.segments, stride)
        total = states.take(totals, tl.arange(0, tile.width) * lane_stride + (tile.segments - 1) * stride)
        earlier = states.choose(
            slot // stride % tile.segments > 0,
            states.take(totals, tl.maximum(slot - stride, 0)),
            states.filled(slot.shape[0], config.identity, config.state),
        )
        if tile.fan:
            nothing = states.filled(tile.width, config.identity, config.state)
            prefix = look_back(
                *link, total, nothing, rules.combine, rules.to_words, rules.from_words, tile.fan
            )
            carry = prefix if rules.start is None else rules.combine(*carry, *prefix)
        before = rules.combine(*states.take(carry, _place(slot, tile, config)[0]), *earlier)
        return before, rules.combine(*carry, *total)


@jit
def _by_elements(
    loaded: tl.tuple,
    window: Window,
    carry: tl.tuple,
    link: tl.tuple,
    rules: Rules,
    tile: Tile,
    config: Config,
) -> tl.tuple:
    """The outputs of each step, and the state after the tile."""
    last: tl.constexpr = tile.steps - 1
    first = _place(tl.arange(0, tile.width * tile.segments), tile, config)[1]
    # `reached` holds the state before the segment, and after each of its steps.
    if tile.one_pass:
        reached = _walk(loaded, (carry,), first, window, rules, tile, config)
        after = reached[tile.steps]
        if rules.advance is not None:  # only `combine` need bring a state back into its range
            after = rules.combine(*after, *states.filled(tile.width, config.identity, config.state))
    else:
        running = _walk(loaded, (), first, window, rules, tile, config)
        prefix, after = _across_segments(running[last], carry, link, rules, tile, config)
        reached = (prefix,)
        if rules.advance is None:
            for turn in tl.static_range(tile.steps):
                reached += (rules.combine(*prefix, *running[turn]),)
        else:
            reached = _walk(loaded, reached, first, window, rules, tile, config)
    results: tl.tuple = ()
    for k in tl.static_range(tile.steps):
        state = reached[(last - k if config.reverse else k) + 1 - config.exclusive]
        results += (rules.finish(*state, _step_inputs(loaded, k), window.corner[1] + first + k),)
    return results, after


@jit
def _turned(steps: tl.tuple, config: Config) -> tl.tuple:
    """From the order of the line to that of the scan, or back."""
    turned: tl.tuple = ()
    for k in tl.static_range(len(steps)):
        turned += (steps[len(steps) - 1 - k if config.reverse else k],)
    return turned


@jit
def _redo(
    operands: tl.tuple,
    window: Window,
    state: tl.tuple,
    wanted: tl.tensor,
    stores: tl.constexpr,
    rules: Rules,
    tile: Tile,
    config: Config,
) -> tl.tuple:
    """Takes `state` through the `wanted` segments. A loop that reads them anew needs few registers."""
    lane, first = _place(tl.arange(0, tile.width * tile.segments), tile, config)
    lane += window.corner[0]
    at_lane, wanted = offsets(lane, window.lanes), wanted & (lane < window.lanes.size)
    turn = tl.zeros((), tl.int32)
    while turn < tile.steps:
        position = first + (tile.steps - 1 - turn if config.reverse else turn)
        at, mask = (
            offsets(window.corner[1] + position, window.line),
            wanted & (position < _extent(window, tile)),
        )
        inputs = ()  # type: tl.tuple
        for i in tl.static_range(config.outputs, len(config.casts)):
            x = tl.load(operands[i] + at_lane[i] + at[i], mask, config.padding[i])
            inputs += (convert(x, config.casts[i]),)
        if stores:
            results, state = rules.results(state, (inputs,), rules.options, config.exclusive)
            for i in tl.static_range(config.outputs):
                result = convert(results[0][i], operands[i].dtype.element_ty)
                tl.store(operands[i] + at_lane[i] + at[i], result, mask)
        else:
            state = rules.combine(*state, *rules.total((inputs,), rules.options, config.state))
        turn += 1
    return state


@jit
def _scan_tile(
    operands: tl.tuple,
    window: Window,
    carry: tl.tuple,
    link: tl.tuple,
    rules: Rules,
    tile: Tile,
    config: Config,
) -> tl.tuple:
    """Returns the state after this tile. The one before it is `carry`, and what comes through any `link`."""
    whole = _extent(window, tile) == tile.segments * tile.steps
    if tile.whole_apart and whole:
        loaded = _load(operands, window, True, tile, config)
    else:
        loaded = _load(operands, window, False, tile, config)
    steps: tl.tuple = ()
    for k in tl.static_range(tile.steps):
        steps += (_step_inputs(loaded, tile.steps - 1 - k if config.reverse else k),)

    if rules.total is None:
        results, after = _by_elements(loaded, window, carry, link, rules, tile, config)
    elif rules.quick_total is not None:
        own, sure = rules.quick_total(steps, rules.options, config.state)
        if tl.min(sure.to(tl.int32)) == 0:
            nothing = states.filled(tile.width * tile.segments, config.identity, config.state)
            own = states.choose(
                sure, own, _redo(operands, window, nothing, ~sure, False, rules, tile, config)
            )
        before, after = _across_segments(own, carry, link, rules, tile, config)
        results, sure = rules.quick_results(before, steps, rules.options, config.exclusive)
    elif tile.one_pass:
        results, after = rules.results(carry, steps, rules.options, config.exclusive)
    else:
        own = rules.total(steps, rules.options, config.state)
        before, after = _across_segments(own, carry, link, rules, tile, config)
        results = rules.results(before, steps, rules.options, config.exclusive)[0]
    if rules.total is not None:
        results = _turned(results, config)

    if tile.whole_apart and whole:
        _store(operands, results, window, True, tile, config)
    else:
        _store(operands, results, window, False, tile, config)
    if rules.quick_total is not None:
        if tl.min(sure.to(tl.int32)) == 0:
            tl.debug_barrier()  # other threads may have stored these elements
            _redo(operands, window, before, ~sure, True, rules, tile, config)
    return after


@jit
def _start(
    turn: tl.tensor, tiles: tl.tensor, index_type: tl.constexpr, tile: Tile, config: Config
) -> tl.tensor:
    return (tiles - 1 - turn if config.reverse else turn).to(index_type) * (tile.segments * tile.steps)


@jit
def _initial_state(
    operands: tl.tuple, first: tl.tensor, lanes: Axis, rules: Rules, tile: Tile, config: Config
) -> tl.tuple:
    if rules.start is None:
        return states.filled(tile.width, config.identity, config.state)
    else:
        lane = first + tl.arange(0, tile.width)
        at = operands[len(config.casts)] + offsets(lane, lanes)[len(config.casts)]
        return rules.start(convert(tl.load(at, lane < lanes.size, 0), config.state[0]))


@jit
def scan_kernel(
    operands: tl.tuple,
    rules: Rules,
    config: Config,
    index_type: tl.constexpr,
    lanes: Axis,
    line: Axis,
    tile: Tile,
    chains: tl.tensor,
    tiles: tl.tensor,
    workspace_words: tl.tensor,
) -> None:
    """Each of the `chains` groups of lanes is a chain of `tiles` along the line."""
    # The windows stay unnamed: an assignment would turn their constants into tensors.
    if tile.fan:
        # Chains take turns, which gives a tile's predecessors the longest head start.
        ticket = tl.atomic_add(operands[len(operands) - 1], 1, sem="relaxed").to(tl.int32)
        chain, turn = ticket % chains, ticket // chains
        link = (operands[len(operands) - 1] + 1 + chain.to(tl.int64) * workspace_words, turn, tiles)
        first, start = chain.to(index_type) * tile.width, _start(turn, tiles, index_type, tile, config)
        carry = _initial_state(operands, first, lanes, rules, tile, config)
        _scan_tile(operands, Window(lanes, line, (first, start)), carry, link, rules, tile, config)
    else:
        first, turn = program_id().to(index_type) * tile.width, tiles * 0
        carry = _initial_state(operands, first, lanes, rules, tile, config)
        while turn < tiles:
            start = _start(turn, tiles, index_type, tile, config)
            carry = _scan_tile(
                operands, Window(lanes, line, (first, start)), carry, None, rules, tile, config
            )
            turn += 1
