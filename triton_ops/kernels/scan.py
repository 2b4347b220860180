"""The scan kernel. `scan_plan` chooses its tile and makes its arguments.

A *lane* is one independent sequence, and the *line* is the axis along it. A tile has `width` lanes, each
cut into `segments` of `steps` elements. A segment is scanned in one thread's registers, so that
only the segments' totals cross threads.

`operands` holds the outputs' pointers, then the inputs', and last the board if the line is split.
"""

from typing import Any, NamedTuple

import triton.language as tl

from triton_ops._compat import jit
from triton_ops.kernels import states
from triton_ops.kernels.axis import Axis, in_vectors, offsets
from triton_ops.kernels.interleave import deal, merge
from triton_ops.kernels.lookback import look_back
from triton_ops.kernels.numerics import convert


class Tile(NamedTuple):
    """All of it is known at compile time."""

    width: Any
    segments: Any
    steps: Any
    across: Any  # neighbouring threads take neighbouring lanes, not neighbouring segments
    fan: Any  # of the look-back tree; 0 if one program walks the whole line
    ragged: Any  # the line ends inside a vector
    runs: Any  # for each operand: how many steps of a segment one load or store covers
    packed: Any  # for each operand: a store covers whole segments of a few lanes, in memory order
    vectors: Any  # for each operand: this many neighbours in such an access are an aligned vector


class Recipe(NamedTuple):
    """All of it is known at compile time."""

    reverse: Any
    exclusive: Any
    outputs: Any  # their number
    casts: Any  # for each operand; an input is converted to this type first
    state: Any  # the types of the state's parts
    identity: Any  # the state of an empty run


class Window(NamedTuple):
    """Where a tile lies."""

    lanes: Any
    line: Any
    corner: Any  # the first lane and position. Not fields: Triton 3.6 would then lose the axes' constants


@jit
def _place(slot: tl.tensor, tile: Tile, recipe: Recipe) -> tl.tuple:
    """The lane of a slot within the tile, and the position at which its segment starts."""
    if tile.across:
        lane, segment = slot % tile.width, slot // tile.width
    else:
        lane, segment = slot // tile.segments, slot % tile.segments
    if recipe.reverse:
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
    operands: tl.tuple,
    i: tl.constexpr,
    step: tl.constexpr,
    window: Window,
    whole: tl.constexpr,
    tile: Tile,
    recipe: Recipe,
) -> tl.tuple:
    """Pointers and mask for the run of operand `i` that starts at `step` in every segment."""
    index = tl.arange(0, tile.width * tile.segments * tile.runs[i])
    if tile.packed[i]:
        slot = index // (tile.width * tile.steps) * tile.width + index % tile.width
        within = index // tile.width % tile.steps
    else:
        slot, within = index // tile.runs[i], index % tile.runs[i]
    lane, position = _place(slot, tile, recipe)
    lane += window.corner[0]
    position += step + within
    at = offsets(lane, window.lanes)[i] + offsets(window.corner[1] + position, window.line)[i]
    pointers = in_vectors(operands[i], at, tile.vectors[i])
    mask = lane < window.lanes.size
    if not whole:
        mask &= position < _extent(window, tile)
    return pointers, mask


@jit
def _load(operands: tl.tuple, window: Window, whole: tl.constexpr, tile: Tile, recipe: Recipe) -> tl.tuple:
    """For each input, one tensor for each step."""
    loaded: tl.tuple = ()
    for i in tl.static_range(recipe.outputs, len(recipe.casts)):
        values = ()  # type: tl.tuple
        for step in tl.static_range(0, tile.steps, tile.runs[i]):
            pointers, mask = _locate(operands, i, step, window, whole, tile, recipe)
            values += deal(convert(tl.load(pointers, mask), recipe.casts[i]), tile.runs[i])
        loaded += (values,)
    return loaded


@jit
def _store(
    operands: tl.tuple, results: tl.tuple, window: Window, whole: tl.constexpr, tile: Tile, recipe: Recipe
) -> None:
    for i in tl.static_range(recipe.outputs):
        for step in tl.static_range(0, tile.steps, tile.runs[i]):
            run = ()  # type: tl.tuple
            for k in tl.static_range(step, step + tile.runs[i]):
                run += (results[k][i],)
            values = convert(merge(run), operands[i].dtype.element_ty)
            if tile.packed[i]:
                by_lane = tl.reshape(values, (tile.segments, tile.width, tile.steps))
                values = tl.reshape(tl.permute(by_lane, (0, 2, 1)), values.shape)
            pointers, mask = _locate(operands, i, step, window, whole, tile, recipe)
            tl.store(pointers, values, mask)


@jit
def _step_inputs(loaded: tl.tuple, k: tl.constexpr) -> tl.tuple:
    return [values[k] for values in loaded]


@jit
def _scan_tile(
    operands: tl.tuple,
    window: Window,
    carry: tl.tuple,
    link: tl.tuple,
    lift: tl.constexpr,
    combine: tl.constexpr,
    advance: tl.constexpr,
    finish: tl.constexpr,
    tile: Tile,
    recipe: Recipe,
) -> tl.tuple:
    """Returns the state after this tile. The one before it is `carry`, or comes through `link`."""
    slots: tl.constexpr = tile.width * tile.segments
    last: tl.constexpr = tile.steps - 1
    # The mask of a ragged line would split vectors, so its whole tiles go without.
    extent = _extent(window, tile)
    whole = extent == tile.segments * tile.steps
    if tile.ragged and whole:
        loaded = _load(operands, window, True, tile, recipe)
    else:
        loaded = _load(operands, window, False, tile, recipe)
    slot = tl.arange(0, slots)
    lane, first = _place(slot, tile, recipe)
    nothing = states.filled(slots, recipe.identity, recipe.state)

    # Going forwards, what lies past the end reaches no result. Going backwards it must count as nothing.
    running: tl.tuple = ()  # within the segment, in the order of the scan
    for turn in tl.static_range(tile.steps):
        position = first + (last - turn if recipe.reverse else turn)
        inputs = _step_inputs(loaded, last - turn if recipe.reverse else turn)
        if turn == 0:
            state = lift(*inputs, window.corner[1] + position, recipe.state)
        elif advance is None:
            state = combine(*running[turn - 1], *lift(*inputs, window.corner[1] + position, recipe.state))
        else:
            state = advance(*running[turn - 1], *inputs)
        if recipe.reverse:
            state = states.choose(position < extent, state, nothing)
        running += (state,)

    stride: tl.constexpr = tile.width if tile.across else 1
    lane_stride: tl.constexpr = 1 if tile.across else tile.segments
    totals = states.scan(running[last], combine, tile.segments, stride)
    total = states.take(totals, tl.arange(0, tile.width) * lane_stride + (tile.segments - 1) * stride)
    has_earlier = slot // stride % tile.segments > 0
    earlier = states.choose(has_earlier, states.take(totals, tl.maximum(slot - stride, 0)), nothing)
    if tile.fan:
        carry = look_back(*link, total, carry, combine, tile.fan)
    prefix = combine(*states.take(carry, lane), *earlier)

    reached: tl.tuple = (prefix,)  # before the segment, and after each of its steps
    for turn in tl.static_range(tile.steps):
        if advance is None:
            state = combine(*prefix, *running[turn])
        else:
            state = advance(*reached[turn], *_step_inputs(loaded, last - turn if recipe.reverse else turn))
            if recipe.reverse:
                state = states.choose(first + last - turn < extent, state, nothing)
        reached += (state,)
    results: tl.tuple = ()
    for k in tl.static_range(tile.steps):
        state = reached[(last - k if recipe.reverse else k) + 1 - recipe.exclusive]
        results += (finish(*state, _step_inputs(loaded, k), window.corner[1] + first + k),)
    if tile.ragged and whole:
        _store(operands, results, window, True, tile, recipe)
    else:
        _store(operands, results, window, False, tile, recipe)
    return combine(*carry, *total)


@jit
def _start(
    turn: tl.tensor, tiles: tl.tensor, index_type: tl.constexpr, tile: Tile, recipe: Recipe
) -> tl.tensor:
    return (tiles - 1 - turn if recipe.reverse else turn).to(index_type) * (tile.segments * tile.steps)


@jit
def scan_kernel(
    operands: tl.tuple,
    lift: tl.constexpr,
    combine: tl.constexpr,
    advance: tl.constexpr,
    finish: tl.constexpr,
    recipe: Recipe,
    index_type: tl.constexpr,
    lanes: Axis,
    line: Axis,
    tile: Tile,
    chains: tl.tensor,
    tiles: tl.tensor,
    board_words: tl.tensor,
) -> None:
    """Each of the `chains` groups of lanes is a chain of `tiles` along the line."""
    carry = states.filled(tile.width, recipe.identity, recipe.state)
    # The windows stay unnamed: an assignment would turn their constants into tensors.
    if tile.fan:
        # Chains take turns, which gives a tile's predecessors the longest head start.
        ticket = tl.atomic_add(operands[len(operands) - 1], 1, sem="relaxed").to(tl.int32)
        chain, turn = ticket % chains, ticket // chains
        link = (operands[len(operands) - 1] + 1 + chain.to(tl.int64) * board_words, turn, tiles)
        first, start = chain.to(index_type) * tile.width, _start(turn, tiles, index_type, tile, recipe)
        _scan_tile(
            operands,
            Window(lanes, line, (first, start)),
            carry,
            link,
            lift,
            combine,
            advance,
            finish,
            tile,
            recipe,
        )
    else:
        first, turn = tl.program_id(0).to(index_type) * tile.width, tiles * 0
        while turn < tiles:
            start = _start(turn, tiles, index_type, tile, recipe)
            carry = _scan_tile(
                operands,
                Window(lanes, line, (first, start)),
                carry,
                None,
                lift,
                combine,
                advance,
                finish,
                tile,
                recipe,
            )
            turn += 1
