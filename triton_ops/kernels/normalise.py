"""The kernel that reduces each lane to a state, and then rewrites the lane from it. See `normalisers`.

Lanes and the line are those of `reduce.py`. A program takes `width` lanes and one *piece* of the line.
A piece of one tile stays in registers, so it is read once. A longer one is *walked* twice.

The programs of a split line publish their states on a board, and each merges all of them. One that has waited
too long works out a missing state itself, so no scheduling of blocks can deadlock.

`operands` holds the pointers in the order of `Roles`, and then any board.
"""

from typing import Any, NamedTuple

import triton.language as tl

from triton_ops._compat import jit
from triton_ops.kernels import lookback
from triton_ops.kernels.axis import Axis, in_vectors, offsets
from triton_ops.kernels.numerics import convert, from_word


class Roles(NamedTuple):
    """How many operands there are of each kind, in their order. All of it is known at compile time."""

    result: Any  # 0 or 1, with an element for each of the tile's
    stats: Any  # outputs with an element for each lane
    weight_sum: Any  # 0 or 1: a sum over the lanes, with a row for each chain
    bias_sum: Any
    streamed: Any  # inputs with an element for each of the tile's
    given: Any  # inputs with an element for each lane
    weight: Any  # 0 or 1, the same for all lanes
    bias: Any


class Form(NamedTuple):
    """All of it is known at compile time."""

    wide: Any  # the type of the arithmetic
    reads_as: Any  # for each streamed input, a type that applies to it first
    coarse: Any  # the result is a half
    variant: Any  # the normaliser's own switch


class Tile(NamedTuple):
    """All of it is known at compile time."""

    width: Any
    length: Any
    span: Any  # a lane's threads together take this many neighbours at once
    run: Any  # the line's size is a multiple of it
    across: Any  # for each operand: neighbouring threads take neighbouring lanes
    vectors: Any  # for each operand: this many neighbours in an access are an aligned vector
    walked: Any
    seats: Any  # for pieces on the board, so that each thread has one. 0 for a line that is not split
    patience: Any  # how often to look at the board before helping out


@jit
def _access(
    base: tl.tensor,
    i: tl.constexpr,
    lanes: Axis,
    line: Axis,
    first_lane: tl.tensor,
    start: tl.tensor,
    tile: Tile,
) -> tl.tuple:
    """Pointers and a mask in operand i's own order. As in `reduce._place`, masks keep vectors whole."""
    index = tl.arange(0, tile.width * tile.length)
    if tile.across[i]:
        vector: tl.constexpr = tile.vectors[i]
        lane, position = index % tile.width, index // tile.width
        mask = index // vector % (tile.width // vector) < (lanes.size - first_lane) // vector
        mask &= position < line.size - start
    else:
        runs: tl.constexpr = tile.span // tile.run
        lane = index // tile.span % tile.width
        nth = index // (tile.span * tile.width) * runs + index // tile.run % runs
        position = nth * tile.run + index % tile.run
        mask = (lane < lanes.size - first_lane) & (nth < (line.size - start) // tile.run)
    base += offsets(first_lane + lane, lanes)[i]
    if len(line.strides[i]) == 1:  # added apart, the constants go into the instructions
        base += offsets(start, line)[i]
        at = offsets(position.to(start.dtype), line)[i]
    else:
        at = offsets(start + position, line)[i]
    return in_vectors(base, at, tile.vectors[i]), mask


@jit
def _load(
    operands: tl.tuple,
    i: tl.constexpr,
    lanes: Axis,
    line: Axis,
    first_lane: tl.tensor,
    start: tl.tensor,
    tile: Tile,
) -> tl.tensor:
    """A row for each lane, with 0 outside the tensor."""
    pointers, mask = _access(operands[i], i, lanes, line, first_lane, start, tile)
    flat = tl.load(pointers, mask, other=0)
    if tile.across[i]:
        return tl.trans(tl.reshape(flat, (tile.length, tile.width)))
    else:
        steps = tl.reshape(flat, (tile.length // tile.span, tile.width, tile.span))
        return tl.reshape(tl.permute(steps, (1, 0, 2)), (tile.width, tile.length))


@jit
def _store_result(
    operands: tl.tuple,
    rows: tl.tensor,
    lanes: Axis,
    line: Axis,
    first_lane: tl.tensor,
    start: tl.tensor,
    tile: Tile,
) -> None:
    rows = convert(rows, operands[0].dtype.element_ty)
    if tile.across[0]:
        ordered = tl.trans(rows)
    else:
        ordered = tl.permute(tl.reshape(rows, (tile.width, tile.length // tile.span, tile.span)), (1, 0, 2))
    pointers, mask = _access(operands[0], 0, lanes, line, first_lane, start, tile)
    tl.store(pointers, tl.reshape(ordered, (tile.width * tile.length,)), mask)


@jit
def _streamed(
    operands: tl.tuple,
    lanes: Axis,
    line: Axis,
    first_lane: tl.tensor,
    start: tl.tensor,
    tile: Tile,
    roles: Roles,
) -> tl.tuple:
    """As they are stored, which takes fewer registers. The given inputs follow."""
    first: tl.constexpr = roles.result + roles.stats + roles.weight_sum + roles.bias_sum
    block: tl.tuple = ()
    for i in tl.static_range(first, first + roles.streamed):
        block += (_load(operands, i, lanes, line, first_lane, start, tile),)
    lane = first_lane + tl.arange(0, tile.width)
    for i in tl.static_range(first + roles.streamed, first + roles.streamed + roles.given):
        block += (tl.load(operands[i] + offsets(lane, lanes)[i], lane < lanes.size, other=0),)
    return block


@jit
def _inputs(
    operands: tl.tuple,
    block: tl.tuple,
    lanes: Axis,
    line: Axis,
    first_lane: tl.tensor,
    start: tl.tensor,
    tile: Tile,
    roles: Roles,
    form: Form,
) -> tl.tuple:
    """All of them, widened. The compiler drops the loads of those that go unused."""
    inputs: tl.tuple = ()
    for k in tl.static_range(len(block)):
        wide = convert(convert(block[k], form.reads_as[k]), form.wide)
        inputs += (wide if k < roles.streamed else wide[:, None],)
    first: tl.constexpr = roles.result + roles.stats + roles.weight_sum + roles.bias_sum + len(block)
    for i in tl.static_range(first, first + roles.weight + roles.bias):
        inputs += (convert(_load(operands, i, lanes, line, first_lane, start, tile), form.wide),)
    return inputs


@jit
def _tile_state(
    operands: tl.tuple,
    block: tl.tuple,
    summarise: tl.constexpr,
    lanes: Axis,
    line: Axis,
    first_lane: tl.tensor,
    start: tl.tensor,
    tile: Tile,
    roles: Roles,
    form: Form,
) -> tl.tuple:
    inputs = _inputs(operands, block, lanes, line, first_lane, start, tile, roles, form)
    extent = tl.minimum(line.size - start, tile.length).to(tl.int32)
    exists = (tl.arange(0, tile.length) // tile.run < extent // tile.run)[None, :]
    return summarise(inputs, exists, extent.to(form.wide), roles, form)


@jit
def _piece_state(
    operands: tl.tuple,
    summarise: tl.constexpr,
    merge: tl.constexpr,
    lanes: Axis,
    line: Axis,
    first_lane: tl.tensor,
    start: tl.tensor,
    stretch: tl.tensor,
    tile: Tile,
    roles: Roles,
    form: Form,
) -> tl.tuple:
    block = _streamed(operands, lanes, line, first_lane, start, tile, roles)
    state = _tile_state(operands, block, summarise, lanes, line, first_lane, start, tile, roles, form)
    if tile.walked:
        done, extent = start * 0 + tile.length, tl.minimum(line.size - start, stretch)
        while done < extent:
            at = start + done
            block = _streamed(operands, lanes, line, first_lane, at, tile, roles)
            more = _tile_state(operands, block, summarise, lanes, line, first_lane, at, tile, roles, form)
            counts = tl.where(tl.arange(0, 2) == 0, done, tl.minimum(extent - done, tile.length))
            both: tl.tuple = ()
            for p in tl.static_range(len(state)):
                both += (tl.join(state[p], more[p]),)
            state = merge(
                both, counts.to(form.wide)[None, :], (tl.minimum(done + tile.length, extent)).to(form.wide)
            )
            done += tile.length
    return state


@jit
def _publish(board: tl.tensor, piece: tl.tensor, pieces: tl.tensor, state: tl.tuple, tile: Tile) -> None:
    words = lookback.to_words(state)
    for w in tl.static_range(len(words)):
        tl.store(
            board + (w * tile.width + tl.arange(0, tile.width)) * pieces + piece,
            words[w],
            cache_modifier=".cg",
        )


@jit
def _look(board: tl.tensor, pieces: tl.tensor, count: tl.constexpr, tile: Tile) -> tl.tuple:
    """The words, and the first piece that is missing. One thread reads each, so all agree on that."""
    index = tl.arange(0, tile.width * tile.seats)
    lane, seat = index // tile.seats, index % tile.seats
    words: tl.tuple = ()
    missing = tl.full(index.shape, tile.seats, tl.int32)
    for w in tl.static_range(count):
        at = board + (w * tile.width + lane) * pieces + seat
        words += (tl.load(at, seat < pieces, other=1 << 32, volatile=True),)
        missing = tl.where(words[w] >> 32 == 0, seat, missing)
    return words, tl.min(missing)


@jit
def _line_state(
    operands: tl.tuple,
    block: tl.tuple,
    summarise: tl.constexpr,
    merge: tl.constexpr,
    lanes: Axis,
    line: Axis,
    first_lane: tl.tensor,
    piece: tl.tensor,
    pieces: tl.tensor,
    stretch: tl.tensor,
    tile: Tile,
    roles: Roles,
    form: Form,
) -> tl.tuple:
    """The state, and the block again."""
    start = piece * stretch
    if tile.walked:
        state = _piece_state(
            operands, summarise, merge, lanes, line, first_lane, start, stretch, tile, roles, form
        )
    else:
        state = _tile_state(operands, block, summarise, lanes, line, first_lane, start, tile, roles, form)
    if tile.seats:
        count: tl.constexpr = len(state) * form.wide.primitive_bitwidth // 32
        board = operands[len(operands) - 1] + first_lane * pieces * count
        _publish(board, piece, pieces, state, tile)
        tl.debug_barrier()
        words, missing = _look(board, pieces, count, tile)
        looks = 0
        while (missing < tile.seats) & (looks < tile.patience):
            words, missing = _look(board, pieces, count, tile)
            looks += 1
        while missing < tile.seats:
            at = missing * stretch
            theirs = _piece_state(
                operands, summarise, merge, lanes, line, first_lane, at, stretch, tile, roles, form
            )
            _publish(board, missing, pieces, theirs, tile)
            tl.debug_barrier()
            words, missing = _look(board, pieces, count, tile)
            if not tile.walked:  # read again, so that it takes no registers meanwhile
                block = _streamed(operands, lanes, line, first_lane, start, tile, roles)
        parts = [tl.reshape(part, (tile.width, tile.seats)) for part in lookback.from_words(words, state)]
        seat = tl.arange(0, tile.seats)
        counts = tl.where(seat < pieces, tl.minimum(line.size - seat * stretch, stretch), 0)
        state = merge(parts, counts.to(form.wide)[None, :], line.size.to(form.wide))
    return state, block


@jit
def _emit_tile(
    operands: tl.tuple,
    block: tl.tuple,
    state: tl.tuple,
    emit: tl.constexpr,
    number: tl.tensor,
    lanes: Axis,
    line: Axis,
    first_lane: tl.tensor,
    start: tl.tensor,
    tile: Tile,
    roles: Roles,
    form: Form,
) -> tl.tuple:
    """Stores the result and the stats, and gives the terms of the sums."""
    inputs = _inputs(operands, block, lanes, line, first_lane, start, tile, roles, form)
    result, stats, terms = emit(inputs, state, line.size.to(form.wide), number, roles, form)
    if roles.result:
        _store_result(operands, result, lanes, line, first_lane, start, tile)
    lane = first_lane + tl.arange(0, tile.width)
    for k in tl.static_range(roles.stats):
        target = operands[roles.result + k] + offsets(lane, lanes)[roles.result + k]
        tl.store(target, convert(stats[k], target.dtype.element_ty), (lane < lanes.size) & (start == 0))
    return terms


@jit
def _store_sums(
    operands: tl.tuple,
    sums: tl.tuple,
    adds: tl.tensor,
    chain: tl.tensor,
    line: Axis,
    start: tl.tensor,
    tile: Tile,
    roles: Roles,
) -> None:
    position = start + tl.arange(0, tile.length)
    for k in tl.static_range(len(sums)):
        row, total = (
            operands[roles.result + roles.stats + k] + chain * line.size + position,
            tl.sum(sums[k], 0),
        )
        if tile.walked:
            total += tl.load(row, (position < line.size) & (adds + position * 0 > 0), other=0)
            tl.debug_barrier()  # several threads may hold one element
        tl.store(row, total, position < line.size)


@jit
def normalise_kernel(
    operands: tl.tuple,
    summarise: tl.constexpr,
    merge: tl.constexpr,
    emit: tl.constexpr,
    word: tl.tensor,
    index_type: tl.constexpr,
    lanes: Axis,
    line: Axis,
    tile: Tile,
    roles: Roles,
    form: Form,
    chains: tl.tensor,
    pieces: tl.tensor,
    stretch: tl.tensor,
) -> None:
    """Pieces are `stretch` long. With sums or a walk, a chain takes every so-many-th group of lanes."""
    number = from_word(word, tl.float64).to(form.wide)
    chain, piece = tl.program_id(0).to(index_type), tl.zeros((), index_type)
    if tile.seats:
        chain, piece = chain // pieces, chain % pieces
    first_lane, start = chain * tile.width, piece * stretch
    summed: tl.constexpr = roles.weight_sum + roles.bias_sum
    if tile.walked:
        while first_lane < lanes.size:
            state, _ = _line_state(
                operands,
                (),
                summarise,
                merge,
                lanes,
                line,
                first_lane,
                piece,
                pieces,
                stretch,
                tile,
                roles,
                form,
            )
            at = start
            while at < tl.minimum(start + stretch, line.size):
                block = _streamed(operands, lanes, line, first_lane, at, tile, roles)
                terms = _emit_tile(
                    operands, block, state, emit, number, lanes, line, first_lane, at, tile, roles, form
                )
                _store_sums(operands, terms, first_lane // tile.width - chain, chain, line, at, tile, roles)
                at += tile.length
            tl.debug_barrier()
            first_lane += chains * tile.width
    elif summed:
        sums: tl.tuple = ()
        for _k in tl.static_range(summed):
            sums += (tl.zeros((tile.width, tile.length), form.wide),)
        block = _streamed(operands, lanes, line, first_lane, start, tile, roles)
        while first_lane < lanes.size:
            following = _streamed(operands, lanes, line, first_lane + chains * tile.width, start, tile, roles)
            state, block = _line_state(
                operands,
                block,
                summarise,
                merge,
                lanes,
                line,
                first_lane,
                piece,
                pieces,
                stretch,
                tile,
                roles,
                form,
            )
            terms = _emit_tile(
                operands, block, state, emit, number, lanes, line, first_lane, start, tile, roles, form
            )
            added: tl.tuple = ()
            for k in tl.static_range(summed):
                added += (sums[k] + terms[k],)
            sums, block = added, following
            first_lane += chains * tile.width
        _store_sums(operands, sums, chain, chain, line, start, tile, roles)
    else:
        block = _streamed(operands, lanes, line, first_lane, start, tile, roles)
        state, block = _line_state(
            operands,
            block,
            summarise,
            merge,
            lanes,
            line,
            first_lane,
            piece,
            pieces,
            stretch,
            tile,
            roles,
            form,
        )
        _emit_tile(operands, block, state, emit, number, lanes, line, first_lane, start, tile, roles, form)
