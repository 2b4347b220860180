"""The kernel that reduces each lane to a state, and then rewrites the lane from it. See `normalisers`.

Lanes and the line are those of `reduce.py`. A program takes `width` lanes and one *piece* of the line.
A piece of one tile stays in registers, so it is read once. A longer one is *walked* twice.

The programs of a split line publish their states on a board, and each merges all of them. One that has waited
too long works out a missing state itself, so no scheduling of blocks can deadlock.

A program whose lanes did not all stay in range makes a *second try*: it walks them again, alone, by other
rules and in small tiles, which leaves the registers to the first.

`operands` holds the pointers in the order of `Roles`, and then any board.
"""

from typing import Any, NamedTuple

import triton.language as tl

from triton_ops import _compat
from triton_ops._compat import jit
from triton_ops.kernels import in_range, lookback
from triton_ops.kernels.axis import Axis, in_vectors, offsets
from triton_ops.kernels.grid import program_id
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
    padding: Any  # what the first streamed input reads as outside the tensor. The others read as 0
    may_overflow: Any  # an input may reach so far that its sums or squares leave the range of `wide`


class Rules(NamedTuple):
    """A normaliser's functions. Those that it lacks are None."""

    summarise: Any
    merge: Any
    emit: Any
    weigh: Any
    fits: Any
    second_tile: Any  # None in the first try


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


class Task(NamedTuple):
    lanes: Axis
    line: Axis
    tile: Tile
    roles: Roles
    form: Form
    chains: Any  # with sums or a walk, each takes every so-many-th group of lanes
    pieces: Any
    stretch: Any  # the length of a piece
    ahead: Any  # a program of a split line prefetches its piece of the lanes so much further on
    word: Any  # of the normaliser's number
    index_type: Any  # last: without a constant here, Triton 3.6 loses the nested ones in a loop


@jit
def _access(
    base: tl.tensor, i: tl.constexpr, first_lane: tl.tensor, start: tl.tensor, task: Task
) -> tl.tuple:
    """Pointers and a mask in operand i's own order. As in `reduce._place`, masks keep vectors whole."""
    width: tl.constexpr = task.tile.width
    index = tl.arange(0, width * task.tile.length)
    if task.tile.across[i]:
        vector: tl.constexpr = task.tile.vectors[i]
        lane, position = index % width, index // width
        mask = index // vector % (width // vector) < (task.lanes.size - first_lane) // vector
        mask &= position < task.line.size - start
    else:
        run: tl.constexpr = task.tile.run
        span: tl.constexpr = task.tile.span
        lane = index // span % width
        nth = index // (span * width) * (span // run) + index // run % (span // run)
        position = nth * run + index % run
        mask = (lane < task.lanes.size - first_lane) & (nth < (task.line.size - start) // run)
    base += offsets(first_lane + lane, task.lanes)[i]
    # Added apart, constant offsets go into the instructions. Others would take two registers each in a loop.
    if len(task.line.strides[i]) == 1 and not isinstance(task.line.strides[i][0], tl.tensor):
        base += offsets(start, task.line)[i]
        at = offsets(position.to(start.dtype), task.line)[i]
    else:
        at = offsets(start + position, task.line)[i]
    return in_vectors(base, at, task.tile.vectors[i]), mask


@jit
def _to_rows(flat: tl.tensor, across: tl.constexpr, tile: Tile) -> tl.tensor:
    if across:
        return tl.trans(tl.reshape(flat, (tile.length, tile.width)))
    else:
        steps = tl.reshape(flat, (tile.length // tile.span, tile.width, tile.span))
        return tl.reshape(tl.permute(steps, (1, 0, 2)), (tile.width, tile.length))


@jit
def _from_rows(rows: tl.tensor, across: tl.constexpr, tile: Tile) -> tl.tensor:
    if across:
        ordered = tl.trans(rows)
    else:
        ordered = tl.permute(tl.reshape(rows, (tile.width, tile.length // tile.span, tile.span)), (1, 0, 2))
    return tl.reshape(ordered, (tile.width * tile.length,))


@jit
def _load(
    operands: tl.tuple, i: tl.constexpr, first_lane: tl.tensor, start: tl.tensor, task: Task
) -> tl.tensor:
    """A row for each lane."""
    pointers, mask = _access(operands[i], i, first_lane, start, task)
    padding: tl.constexpr = task.form.padding if i == task.roles.result + task.roles.stats else 0
    if operands[i].dtype.element_ty.is_floating():
        flat = tl.load(pointers, mask, other=padding)
    else:
        flat = tl.where(mask, convert(tl.load(pointers, mask), task.form.reads_as[0]), padding)
    return _to_rows(flat, task.tile.across[i], task.tile)


@jit
def _load_shared(
    operands: tl.tuple, i: tl.constexpr, first_lane: tl.tensor, start: tl.tensor, task: Task
) -> tl.tensor:
    """A weight or a bias. Only in vectors is it cheaper to read again for each lane than to hand round."""
    if task.tile.vectors[i] > 1 or task.tile.width == 1:
        return _load(operands, i, first_lane, start, task)
    else:
        position = start + tl.arange(0, task.tile.length)
        return tl.load(operands[i] + offsets(position, task.line)[i], position < task.line.size, 0)[None, :]


@jit
def _block(operands: tl.tuple, first_lane: tl.tensor, start: tl.tensor, task: Task) -> tl.tuple:
    """The streamed and the given inputs. Several stay as they are stored, which takes fewer registers."""
    first: tl.constexpr = task.roles.result + task.roles.stats + task.roles.weight_sum + task.roles.bias_sum
    block: tl.tuple = ()
    for i in tl.static_range(first, first + task.roles.streamed):
        block += (_load(operands, i, first_lane, start, task),)
    lane = first_lane + tl.arange(0, task.tile.width)
    for i in tl.static_range(first + task.roles.streamed, first + task.roles.streamed + task.roles.given):
        block += (tl.load(operands[i] + offsets(lane, task.lanes)[i], lane < task.lanes.size, other=0),)
    return _widened(block, task.form) if task.roles.streamed == 1 else block


@jit
def _widened(block: tl.tuple, form: Form) -> tl.tuple:
    wide: tl.tuple = ()
    for k in tl.static_range(len(block)):
        wide += (convert(convert(block[k], form.reads_as[k]), form.wide),)
    return wide


@jit
def _prefetch(base: tl.tensor, i: tl.constexpr, first_lane: tl.tensor, start: tl.tensor, task: Task) -> None:
    """Into the L2 cache. It keeps the memory busy while programs wait, and shortens what they wait for."""
    burst: tl.constexpr = 512 // max(8, base.dtype.element_ty.primitive_bitwidth)
    position = tl.minimum(start + tl.arange(0, task.tile.length // burst) * burst, task.line.size - 1)
    lane = tl.minimum(task.ahead, task.lanes.size - 1 - first_lane) + first_lane
    address = (base + offsets(lane, task.lanes)[i] + offsets(position, task.line)[i]).to(tl.int64)
    tl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [address], tl.int32, False, 1)


@jit
def _inputs(
    operands: tl.tuple, block: tl.tuple, first_lane: tl.tensor, start: tl.tensor, task: Task
) -> tl.tuple:
    """All of them, widened. The compiler drops the loads of those that go unused."""
    inputs: tl.tuple = ()
    wide = block if task.roles.streamed == 1 else _widened(block, task.form)
    for k in tl.static_range(len(wide)):
        inputs += (wide[k] if k < task.roles.streamed else wide[k][:, None],)
    stop: tl.constexpr = len(task.tile.vectors)
    for i in tl.static_range(stop - task.roles.weight - task.roles.bias, stop):
        inputs += (convert(_load_shared(operands, i, first_lane, start, task), task.form.wide),)
    return inputs


@jit
def _number(task: Task) -> tl.tensor:
    return from_word(task.word, tl.float64).to(task.form.wide)


@jit
def _tile_state(
    operands: tl.tuple, block: tl.tuple, rules: Rules, first_lane: tl.tensor, start: tl.tensor, task: Task
) -> tl.tuple:
    inputs = _inputs(operands, block, first_lane, start, task)
    extent = tl.minimum(task.line.size - start, task.tile.length).to(tl.int32)
    exists = (tl.arange(0, task.tile.length) // task.tile.run < extent // task.tile.run)[None, :]
    return rules.summarise(inputs, exists, extent.to(task.form.wide), _number(task), task.roles, task.form)


@jit
def _merged(state: tl.tuple, done: tl.tensor, more: tl.tuple, added: tl.tensor, rules: Rules) -> tl.tuple:
    """Of two states, for so many elements each."""
    both: tl.tuple = ()
    for p in tl.static_range(len(state)):
        # With tl.join, Triton may give each thread a copy of the whole tile.
        both += (tl.where(tl.arange(0, 2)[None, :] == 0, state[p][:, None], more[p][:, None]),)
    counts = tl.where(tl.arange(0, 2) == 0, done, added).to(state[0].dtype)
    return rules.merge(both, counts[None, :], (done + added).to(state[0].dtype))


@jit
def _piece_state(
    operands: tl.tuple, rules: Rules, first_lane: tl.tensor, start: tl.tensor, task: Task
) -> tl.tuple:
    state = _tile_state(operands, _block(operands, first_lane, start, task), rules, first_lane, start, task)
    if task.tile.walked:
        done, extent = start * 0 + task.tile.length, tl.minimum(task.line.size - start, task.stretch)
        while done < extent:
            block = _block(operands, first_lane, start + done, task)
            more = _tile_state(operands, block, rules, first_lane, start + done, task)
            added = tl.minimum(extent - done, task.tile.length)
            state = _merged(state, done, more, added, rules)
            done += added
    return state


@jit
def _publish(
    operands: tl.tuple, state: tl.tuple, first_lane: tl.tensor, piece: tl.tensor, task: Task
) -> None:
    if task.tile.seats:
        words = lookback.to_words(state)
        rows = first_lane * len(words) + tl.arange(0, task.tile.width)
        for w in tl.static_range(len(words)):
            at = operands[len(operands) - 1] + (rows + w * task.tile.width) * task.pieces + piece
            lookback.store_word(at, words[w], first_lane < task.lanes.size)


@jit
def _look(operands: tl.tuple, count: tl.constexpr, first_lane: tl.tensor, task: Task) -> tl.tuple:
    """The words, and the first piece that is missing. One thread reads each, so all agree on that."""
    index = tl.arange(0, task.tile.width * task.tile.seats)
    rows, seat = first_lane * count + index // task.tile.seats, index % task.tile.seats
    words: tl.tuple = ()
    missing = tl.full(index.shape, task.tile.seats, tl.int32)
    for w in tl.static_range(count):
        at = operands[len(operands) - 1] + (rows + w * task.tile.width) * task.pieces + seat
        words += (lookback.load_word(at, seat < task.pieces),)
        missing = tl.where(words[w] >> 32 == 0, seat, missing)
    return words, tl.min(missing)


@jit
def _line_state(
    operands: tl.tuple,
    state: tl.tuple,
    block: tl.tuple,
    rules: Rules,
    first_lane: tl.tensor,
    start: tl.tensor,
    task: Task,
) -> tl.tuple:
    """The state of the whole line, and the block again. If the line is split, `state` gives only types."""
    seats: tl.constexpr = task.tile.seats
    if seats:
        count: tl.constexpr = len(state) * task.form.wide.primitive_bitwidth // 32
        words, missing = _look(operands, count, first_lane, task)
        looks = 0
        while (missing < seats) & (looks < task.tile.patience):
            words, missing = _look(operands, count, first_lane, task)
            looks += 1
        while missing < seats:
            theirs = _piece_state(operands, rules, first_lane, missing * task.stretch, task)
            _publish(operands, theirs, first_lane, missing, task)
            tl.debug_barrier()
            words, missing = _look(operands, count, first_lane, task)
            if not task.tile.walked:  # read again, so that it takes no registers meanwhile
                block = _block(operands, first_lane, start, task)
        parts = [tl.reshape(part, (task.tile.width, seats)) for part in lookback.from_words(words, state)]
        seat = tl.arange(0, seats)
        counts = tl.where(
            seat < task.pieces, tl.minimum(task.line.size - seat * task.stretch, task.stretch), 0
        )
        state = rules.merge(parts, counts.to(task.form.wide)[None, :], task.line.size.to(task.form.wide))
    return state, block


@jit
def _emit_tile(
    operands: tl.tuple,
    block: tl.tuple,
    state: tl.tuple,
    rules: Rules,
    first_lane: tl.tensor,
    start: tl.tensor,
    task: Task,
) -> tl.tuple:
    """Stores the result and the stats. Gives the inputs, and which lanes stayed in range."""
    inputs, count = _inputs(operands, block, first_lane, start, task), task.line.size.to(task.form.wide)
    result, stats = rules.emit(inputs, state, count, _number(task), task.roles, task.form)
    lane = first_lane + tl.arange(0, task.tile.width)
    fits, wanted = tl.full((task.tile.width, 1), True, tl.int1), lane < task.lanes.size
    if rules.fits is not None:
        fits = rules.fits(inputs, state, _number(task), task.roles) | (lane[:, None] >= task.lanes.size)
    if rules.second_tile is not None:  # an ordinary lane keeps its bits, whatever its neighbours are
        wanted = tl.reshape(~fits, lane.shape)
    if task.roles.result:
        pointers, mask = _access(operands[0], 0, first_lane, start, task)
        if rules.second_tile is not None:
            mask &= _from_rows(tl.broadcast_to(~fits, result.shape), task.tile.across[0], task.tile)
        rows = convert(result, operands[0].dtype.element_ty)
        tl.store(pointers, _from_rows(rows, task.tile.across[0], task.tile), mask)
    for k in tl.static_range(task.roles.stats):
        target = operands[task.roles.result + k] + offsets(lane, task.lanes)[task.roles.result + k]
        tl.store(target, convert(stats[k], target.dtype.element_ty), wanted & (start == 0))
    return inputs, fits


@jit
def _sum_places(
    operands: tl.tuple, k: tl.constexpr, chain: tl.tensor, start: tl.tensor, task: Task
) -> tl.tuple:
    position = start + tl.arange(0, task.tile.length)
    row = operands[task.roles.result + task.roles.stats + k] + chain * task.line.size
    return row + position, position < task.line.size


@jit
def _add_to_sums(
    operands: tl.tuple,
    inputs: tl.tuple,
    rules: Rules,
    chain: tl.tensor,
    first_lane: tl.tensor,
    start: tl.tensor,
    task: Task,
) -> None:
    """To what the chain stored before."""
    terms = rules.weigh(inputs[0], inputs, task.roles, task.form)
    small_terms = rules.weigh(in_range.shrunk(inputs[0]), inputs, task.roles, task.form)
    for k in tl.static_range(len(terms)):
        places, exists = _sum_places(operands, k, chain, start, task)
        total = tl.load(places, exists & (first_lane > chain * task.tile.width), other=0)
        if task.form.may_overflow:
            total, small = in_range.unpack_sums(total)
            total = in_range.pack_sums(total + tl.sum(terms[k], 0), small + tl.sum(small_terms[k], 0))
        else:
            total += tl.sum(terms[k], 0)
        tl.debug_barrier()  # several threads may hold one element
        tl.store(places, total, exists)


@jit
def _walk(operands: tl.tuple, rules: Rules, chain: tl.tensor, piece: tl.tensor, task: Task) -> tl.tensor:
    """Reads the piece twice. A second try also reads the other pieces, and leaves the board be."""
    alone: tl.constexpr = rules.second_tile is not None
    first_lane, start = chain * task.tile.width, piece * task.stretch
    fits = tl.full((task.tile.width, 1), True, tl.int1)
    while first_lane < task.lanes.size:
        state = _piece_state(operands, rules, first_lane, start * 0 if alone else start, task)
        if not alone:
            _publish(operands, state, first_lane, piece, task)
            state = _line_state(operands, state, (), rules, first_lane, start, task)[0]
        elif task.tile.seats:
            done = start * 0 + task.stretch
            while done < task.line.size:
                added = tl.minimum(task.line.size - done, task.stretch)
                state = _merged(
                    state, done, _piece_state(operands, rules, first_lane, done, task), added, rules
                )
                done += added
        at = start
        while at < tl.minimum(start + task.stretch, task.line.size):
            block = _block(operands, first_lane, at, task)
            inputs, tile_fits = _emit_tile(operands, block, state, rules, first_lane, at, task)
            if task.roles.weight_sum + task.roles.bias_sum:
                _add_to_sums(operands, inputs, rules, chain, first_lane, at, task)
            fits &= tile_fits
            at += task.tile.length
        tl.debug_barrier()
        first_lane += task.chains * task.tile.width
    return _all(fits)


@jit
def _all(flags: tl.tensor) -> tl.tensor:
    return tl.min(flags.to(tl.int32)) != 0


@jit
def _hold(operands: tl.tuple, rules: Rules, chain: tl.tensor, piece: tl.tensor, task: Task) -> tl.tensor:
    """One tile, which stays in registers."""
    first_lane, start = chain * task.tile.width, piece * task.stretch
    block = _block(operands, first_lane, start, task)
    if not _compat.INTERPRETING and task.tile.seats and task.tile.width == 1 and _compat.compiling_ptx():
        first: tl.constexpr = task.roles.result + task.roles.stats
        for i in tl.static_range(first, first + task.roles.streamed):
            _prefetch(operands[i], i, first_lane, start, task)
    state = _tile_state(operands, block, rules, first_lane, start, task)
    _publish(operands, state, first_lane, piece, task)
    state, block = _line_state(operands, state, block, rules, first_lane, start, task)
    return _all(_emit_tile(operands, block, state, rules, first_lane, start, task)[1])


@jit
def _hold_and_sum(
    operands: tl.tuple, rules: Rules, chain: tl.tensor, piece: tl.tensor, task: Task
) -> tl.tensor:
    """A tile for each of the chain's groups of lanes. The sums stay in registers too."""
    first_lane, start, step = chain * task.tile.width, piece * task.stretch, task.chains * task.tile.width
    block = _block(operands, first_lane, start, task)
    if task.tile.seats:
        _publish(
            operands, _tile_state(operands, block, rules, first_lane, start, task), first_lane, piece, task
        )
    fits = tl.full((task.tile.width, 1), True, tl.int1)
    sums: tl.tuple = ()
    for _k in tl.static_range(task.roles.weight_sum + task.roles.bias_sum):
        sums += (tl.zeros((task.tile.width, task.tile.length), task.form.wide),)
    while first_lane < task.lanes.size:
        following = _block(operands, first_lane + step, start, task)
        if task.tile.seats:  # a round ahead, so that nobody has to wait for it
            ahead = _tile_state(operands, following, rules, first_lane + step, start, task)
            _publish(operands, ahead, first_lane + step, piece, task)
            state, block = _line_state(operands, ahead, block, rules, first_lane, start, task)
        else:
            state = _tile_state(operands, block, rules, first_lane, start, task)
        inputs, tile_fits = _emit_tile(operands, block, state, rules, first_lane, start, task)
        terms = rules.weigh(inputs[0], inputs, task.roles, task.form)
        added: tl.tuple = ()
        for k in tl.static_range(len(sums)):
            added += (sums[k] + terms[k],)
        sums, block, fits = added, following, fits & tile_fits
        first_lane += step
    all_fit = _all(fits)
    for k in tl.static_range(len(sums)):
        places, exists = _sum_places(operands, k, chain, start, task)
        total = tl.sum(sums[k], 0)
        tl.store(places, total, exists)
        all_fit &= _all(in_range.packs_as_itself(total) | ~exists)
    return all_fit


@jit
def normalise_kernel(operands: tl.tuple, rules: Rules, second_try: Rules, task: Task) -> None:
    chain, piece = program_id().to(task.index_type), tl.zeros((), task.index_type)
    if task.tile.seats:
        chain, piece = chain // task.pieces, chain % task.pieces
    if task.tile.walked:
        fits = _walk(operands, rules, chain, piece, task)
    elif task.roles.weight_sum + task.roles.bias_sum:
        fits = _hold_and_sum(operands, rules, chain, piece, task)
    else:
        fits = _hold(operands, rules, chain, piece, task)
    if rules.fits is not None:
        if not fits:
            tl.debug_barrier()  # other threads may have stored these elements
            _walk(
                operands,
                second_try,
                chain,
                piece,
                Task(
                    task.lanes,
                    task.line,
                    second_try.second_tile,
                    task.roles,
                    task.form,
                    task.chains,
                    task.pieces,
                    task.stretch,
                    task.ahead,
                    task.word,
                    tl.constexpr(task.index_type),
                ),
            )
