"""The kernel that reduces each lane to a state, and then rewrites the lane from it. See `normalizer.py`.

Lanes and the line are those of `reduce/kernel.py`. A program takes `width` lanes and one *chunk* of the line.
A chunk of one tile stays in registers, so it is read once. A longer one is *walked* twice.

The programs of a split line publish their states on a workspace, and each merges all of them. One that has
waited too long works out a missing state itself, so no scheduling of blocks can deadlock.

A program whose lanes did not all stay in range makes a *second try*: it walks them again, alone, by other
rules and in small tiles, which leaves the registers to the first.

`operands` holds the pointers in the order of `Roles`, and then any workspace.
"""

from typing import Any, NamedTuple

import triton.language as tl

from triton_ops._compat import language
from triton_ops._compat.language import jit
from triton_ops.kernels.common import lookback
from triton_ops.kernels.common.axis import Axis, in_vectors, offsets
from triton_ops.kernels.common.conversion import convert, from_bits
from triton_ops.kernels.math import in_range
from triton_ops.runtime.grid import program_id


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


class Config(NamedTuple):
    """All of it is known at compile time."""

    wide: Any  # the type of the arithmetic
    reads_as: Any  # for each streamed input, a type that applies to it first
    half_result: Any  # the result is a half
    options: Any  # the normalizer's own
    padding: Any  # what the first streamed input reads as outside the tensor. The others read as 0
    may_overflow: Any  # an input may reach so far that its sums or squares leave the range of `wide`


class Rules(NamedTuple):
    """A normalizer's functions. Those that it lacks are None."""

    summarize: Any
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
    column_major: Any  # for each operand: neighbouring threads take neighbouring lanes
    vectors: Any  # for each operand: this many neighbours in an access are an aligned vector
    walked: Any
    slots: Any  # for chunks on the workspace, so that each thread has one. 0 for a line that is not split
    spin_limit: Any  # how often to look at the workspace before helping out


class Args(NamedTuple):
    lanes: Axis
    line: Axis
    tile: Tile
    roles: Roles
    config: Config
    chains: Any  # with sums or a walk, each takes every so-many-th group of lanes
    chunks: Any
    chunk_length: Any  # the length of a chunk
    ahead: Any  # a program of a split line prefetches its chunk of the lanes so much further on
    number_bits: Any  # of the normalizer's number
    index_type: Any  # last: without a constant here, Triton 3.6 loses the nested ones in a loop


@jit
def _access(
    base: tl.tensor, i: tl.constexpr, first_lane: tl.tensor, start: tl.tensor, args: Args
) -> tl.tuple:
    """Pointers and a mask in operand i's own order. As in `reduce._place`, masks keep vectors whole."""
    width: tl.constexpr = args.tile.width
    index = tl.arange(0, width * args.tile.length)
    if args.tile.column_major[i]:
        vector: tl.constexpr = args.tile.vectors[i]
        lane, position = index % width, index // width
        mask = index // vector % (width // vector) < (args.lanes.size - first_lane) // vector
        mask &= position < args.line.size - start
    else:
        run: tl.constexpr = args.tile.run
        span: tl.constexpr = args.tile.span
        lane = index // span % width
        nth = index // (span * width) * (span // run) + index // run % (span // run)
        position = nth * run + index % run
        mask = (lane < args.lanes.size - first_lane) & (nth < (args.line.size - start) // run)
    base += offsets(first_lane + lane, args.lanes)[i]
    # Added apart, constant offsets go into the instructions. Others would take two registers each in a loop.
    if len(args.line.strides[i]) == 1 and not isinstance(args.line.strides[i][0], tl.tensor):
        base += offsets(start, args.line)[i]
        at = offsets(position.to(start.dtype), args.line)[i]
    else:
        at = offsets(start + position, args.line)[i]
    return in_vectors(base, at, args.tile.vectors[i]), mask


@jit
def _to_rows(flat: tl.tensor, column_major: tl.constexpr, tile: Tile) -> tl.tensor:
    if column_major:
        return tl.trans(tl.reshape(flat, (tile.length, tile.width)))
    else:
        steps = tl.reshape(flat, (tile.length // tile.span, tile.width, tile.span))
        return tl.reshape(tl.permute(steps, (1, 0, 2)), (tile.width, tile.length))


@jit
def _from_rows(rows: tl.tensor, column_major: tl.constexpr, tile: Tile) -> tl.tensor:
    if column_major:
        ordered = tl.trans(rows)
    else:
        ordered = tl.permute(tl.reshape(rows, (tile.width, tile.length // tile.span, tile.span)), (1, 0, 2))
    return tl.reshape(ordered, (tile.width * tile.length,))


@jit
def _load(
    operands: tl.tuple, i: tl.constexpr, first_lane: tl.tensor, start: tl.tensor, args: Args
) -> tl.tensor:
    """A row for each lane."""
    pointers, mask = _access(operands[i], i, first_lane, start, args)
    padding: tl.constexpr = args.config.padding if i == args.roles.result + args.roles.stats else 0
    if operands[i].dtype.element_ty.is_floating():
        flat = tl.load(pointers, mask, other=padding)
    else:
        flat = tl.where(mask, convert(tl.load(pointers, mask), args.config.reads_as[0]), padding)
    return _to_rows(flat, args.tile.column_major[i], args.tile)


@jit
def _load_shared(
    operands: tl.tuple, i: tl.constexpr, first_lane: tl.tensor, start: tl.tensor, args: Args
) -> tl.tensor:
    """A weight or a bias. Only in vectors is it cheaper to read again for each lane than to hand round."""
    if args.tile.vectors[i] > 1 or args.tile.width == 1:
        return _load(operands, i, first_lane, start, args)
    else:
        position = start + tl.arange(0, args.tile.length)
        return tl.load(operands[i] + offsets(position, args.line)[i], position < args.line.size, 0)[None, :]


@jit
def _block(operands: tl.tuple, first_lane: tl.tensor, start: tl.tensor, args: Args) -> tl.tuple:
    """The streamed and the given inputs. Several stay as they are stored, which takes fewer registers."""
    first: tl.constexpr = args.roles.result + args.roles.stats + args.roles.weight_sum + args.roles.bias_sum
    block: tl.tuple = ()
    for i in tl.static_range(first, first + args.roles.streamed):
        block += (_load(operands, i, first_lane, start, args),)
    lane = first_lane + tl.arange(0, args.tile.width)
    for i in tl.static_range(first + args.roles.streamed, first + args.roles.streamed + args.roles.given):
        block += (tl.load(operands[i] + offsets(lane, args.lanes)[i], lane < args.lanes.size, other=0),)
    return _widened(block, args.config) if args.roles.streamed == 1 else block


@jit
def _widened(block: tl.tuple, config: Config) -> tl.tuple:
    wide: tl.tuple = ()
    for k in tl.static_range(len(block)):
        wide += (convert(convert(block[k], config.reads_as[k]), config.wide),)
    return wide


@jit
def _prefetch(base: tl.tensor, i: tl.constexpr, first_lane: tl.tensor, start: tl.tensor, args: Args) -> None:
    """Into the L2 cache. It keeps the memory busy while programs wait, and shortens what they wait for."""
    burst: tl.constexpr = 512 // max(8, base.dtype.element_ty.primitive_bitwidth)
    position = tl.minimum(start + tl.arange(0, args.tile.length // burst) * burst, args.line.size - 1)
    lane = tl.minimum(args.ahead, args.lanes.size - 1 - first_lane) + first_lane
    address = (base + offsets(lane, args.lanes)[i] + offsets(position, args.line)[i]).to(tl.int64)
    tl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [address], tl.int32, False, 1)


@jit
def _inputs(
    operands: tl.tuple, block: tl.tuple, first_lane: tl.tensor, start: tl.tensor, args: Args
) -> tl.tuple:
    """All of them, widened. The compiler drops the loads of those that go unused."""
    inputs: tl.tuple = ()
    wide = block if args.roles.streamed == 1 else _widened(block, args.config)
    for k in tl.static_range(len(wide)):
        inputs += (wide[k] if k < args.roles.streamed else wide[k][:, None],)
    stop: tl.constexpr = len(args.tile.vectors)
    for i in tl.static_range(stop - args.roles.weight - args.roles.bias, stop):
        inputs += (convert(_load_shared(operands, i, first_lane, start, args), args.config.wide),)
    return inputs


@jit
def _number(args: Args) -> tl.tensor:
    return from_bits(args.number_bits, tl.float64).to(args.config.wide)


@jit
def _tile_state(
    operands: tl.tuple, block: tl.tuple, rules: Rules, first_lane: tl.tensor, start: tl.tensor, args: Args
) -> tl.tuple:
    inputs = _inputs(operands, block, first_lane, start, args)
    extent = tl.minimum(args.line.size - start, args.tile.length).to(tl.int32)
    exists = (tl.arange(0, args.tile.length) // args.tile.run < extent // args.tile.run)[None, :]
    return rules.summarize(
        inputs, exists, extent.to(args.config.wide), _number(args), args.roles, args.config
    )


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
def _chunk_state(
    operands: tl.tuple, rules: Rules, first_lane: tl.tensor, start: tl.tensor, args: Args
) -> tl.tuple:
    state = _tile_state(operands, _block(operands, first_lane, start, args), rules, first_lane, start, args)
    if args.tile.walked:
        done, extent = start * 0 + args.tile.length, tl.minimum(args.line.size - start, args.chunk_length)
        while done < extent:
            block = _block(operands, first_lane, start + done, args)
            more = _tile_state(operands, block, rules, first_lane, start + done, args)
            added = tl.minimum(extent - done, args.tile.length)
            state = _merged(state, done, more, added, rules)
            done += added
    return state


@jit
def _publish(
    operands: tl.tuple, state: tl.tuple, first_lane: tl.tensor, chunk: tl.tensor, args: Args
) -> None:
    if args.tile.slots:
        words = lookback.to_words(state)
        rows = first_lane * len(words) + tl.arange(0, args.tile.width)
        for w in tl.static_range(len(words)):
            at = operands[len(operands) - 1] + (rows + w * args.tile.width) * args.chunks + chunk
            lookback.store_word(at, words[w], first_lane < args.lanes.size)


@jit
def _look(operands: tl.tuple, count: tl.constexpr, first_lane: tl.tensor, args: Args) -> tl.tuple:
    """The words, and the first chunk that is missing. One thread reads each, so all agree on that."""
    index = tl.arange(0, args.tile.width * args.tile.slots)
    rows, slot = first_lane * count + index // args.tile.slots, index % args.tile.slots
    words: tl.tuple = ()
    missing = tl.full(index.shape, args.tile.slots, tl.int32)
    for w in tl.static_range(count):
        at = operands[len(operands) - 1] + (rows + w * args.tile.width) * args.chunks + slot
        words += (lookback.load_word(at, slot < args.chunks),)
        missing = tl.where(words[w] >> 32 == 0, slot, missing)
    return words, tl.min(missing)


@jit
def _line_state(
    operands: tl.tuple,
    state: tl.tuple,
    block: tl.tuple,
    rules: Rules,
    first_lane: tl.tensor,
    start: tl.tensor,
    args: Args,
) -> tl.tuple:
    """The state of the whole line, and the block again. If the line is split, `state` gives only types."""
    slots: tl.constexpr = args.tile.slots
    if slots:
        count: tl.constexpr = len(state) * args.config.wide.primitive_bitwidth // 32
        words, missing = _look(operands, count, first_lane, args)
        looks = 0
        while (missing < slots) & (looks < args.tile.spin_limit):
            words, missing = _look(operands, count, first_lane, args)
            looks += 1
        while missing < slots:
            theirs = _chunk_state(operands, rules, first_lane, missing * args.chunk_length, args)
            _publish(operands, theirs, first_lane, missing, args)
            tl.debug_barrier()
            words, missing = _look(operands, count, first_lane, args)
            if not args.tile.walked:  # read again, so that it takes no registers meanwhile
                block = _block(operands, first_lane, start, args)
        parts = [tl.reshape(part, (args.tile.width, slots)) for part in lookback.from_words(words, state)]
        slot = tl.arange(0, slots)
        counts = tl.where(
            slot < args.chunks, tl.minimum(args.line.size - slot * args.chunk_length, args.chunk_length), 0
        )
        state = rules.merge(parts, counts.to(args.config.wide)[None, :], args.line.size.to(args.config.wide))
    return state, block


@jit
def _emit_tile(
    operands: tl.tuple,
    block: tl.tuple,
    state: tl.tuple,
    rules: Rules,
    first_lane: tl.tensor,
    start: tl.tensor,
    args: Args,
) -> tl.tuple:
    """Stores the result and the stats. Gives the inputs, and which lanes stayed in range."""
    inputs, count = _inputs(operands, block, first_lane, start, args), args.line.size.to(args.config.wide)
    result, stats = rules.emit(inputs, state, count, _number(args), args.roles, args.config)
    lane = first_lane + tl.arange(0, args.tile.width)
    fits, wanted = tl.full((args.tile.width, 1), True, tl.int1), lane < args.lanes.size
    if rules.fits is not None:
        fits = rules.fits(inputs, state, _number(args), args.roles) | (lane[:, None] >= args.lanes.size)
    if rules.second_tile is not None:  # an ordinary lane keeps its bits, whatever its neighbours are
        wanted = tl.reshape(~fits, lane.shape)
    if args.roles.result:
        pointers, mask = _access(operands[0], 0, first_lane, start, args)
        if rules.second_tile is not None:
            mask &= _from_rows(tl.broadcast_to(~fits, result.shape), args.tile.column_major[0], args.tile)
        rows = convert(result, operands[0].dtype.element_ty)
        tl.store(pointers, _from_rows(rows, args.tile.column_major[0], args.tile), mask)
    for k in tl.static_range(args.roles.stats):
        target = operands[args.roles.result + k] + offsets(lane, args.lanes)[args.roles.result + k]
        tl.store(target, convert(stats[k], target.dtype.element_ty), wanted & (start == 0))
    return inputs, fits


@jit
def _sum_places(
    operands: tl.tuple, k: tl.constexpr, chain: tl.tensor, start: tl.tensor, args: Args
) -> tl.tuple:
    position = start + tl.arange(0, args.tile.length)
    row = operands[args.roles.result + args.roles.stats + k] + chain * args.line.size
    return row + position, position < args.line.size


@jit
def _add_to_sums(
    operands: tl.tuple,
    inputs: tl.tuple,
    rules: Rules,
    chain: tl.tensor,
    first_lane: tl.tensor,
    start: tl.tensor,
    args: Args,
) -> None:
    """To what the chain stored before."""
    terms = rules.weigh(inputs[0], inputs, args.roles, args.config)
    small_terms = rules.weigh(in_range.shrunk(inputs[0]), inputs, args.roles, args.config)
    for k in tl.static_range(len(terms)):
        places, exists = _sum_places(operands, k, chain, start, args)
        total = tl.load(places, exists & (first_lane > chain * args.tile.width), other=0)
        if args.config.may_overflow:
            total, small = in_range.unpack_sums(total)
            total = in_range.pack_sums(total + tl.sum(terms[k], 0), small + tl.sum(small_terms[k], 0))
        else:
            total += tl.sum(terms[k], 0)
        tl.debug_barrier()  # several threads may hold one element
        tl.store(places, total, exists)


@jit
def _walk(operands: tl.tuple, rules: Rules, chain: tl.tensor, chunk: tl.tensor, args: Args) -> tl.tensor:
    """Reads the chunk twice. A second try also reads the other chunks, and leaves the workspace be."""
    alone: tl.constexpr = rules.second_tile is not None
    first_lane, start = chain * args.tile.width, chunk * args.chunk_length
    fits = tl.full((args.tile.width, 1), True, tl.int1)
    while first_lane < args.lanes.size:
        state = _chunk_state(operands, rules, first_lane, start * 0 if alone else start, args)
        if not alone:
            _publish(operands, state, first_lane, chunk, args)
            state = _line_state(operands, state, (), rules, first_lane, start, args)[0]
        elif args.tile.slots:
            done = start * 0 + args.chunk_length
            while done < args.line.size:
                added = tl.minimum(args.line.size - done, args.chunk_length)
                state = _merged(
                    state, done, _chunk_state(operands, rules, first_lane, done, args), added, rules
                )
                done += added
        at = start
        while at < tl.minimum(start + args.chunk_length, args.line.size):
            block = _block(operands, first_lane, at, args)
            inputs, tile_fits = _emit_tile(operands, block, state, rules, first_lane, at, args)
            if args.roles.weight_sum + args.roles.bias_sum:
                _add_to_sums(operands, inputs, rules, chain, first_lane, at, args)
            fits &= tile_fits
            at += args.tile.length
        tl.debug_barrier()
        first_lane += args.chains * args.tile.width
    return _all(fits)


@jit
def _all(flags: tl.tensor) -> tl.tensor:
    return tl.min(flags.to(tl.int32)) != 0


@jit
def _hold(operands: tl.tuple, rules: Rules, chain: tl.tensor, chunk: tl.tensor, args: Args) -> tl.tensor:
    """One tile, which stays in registers."""
    first_lane, start = chain * args.tile.width, chunk * args.chunk_length
    block = _block(operands, first_lane, start, args)
    if not language.INTERPRETING and args.tile.slots and args.tile.width == 1 and language.compiling_ptx():
        first: tl.constexpr = args.roles.result + args.roles.stats
        for i in tl.static_range(first, first + args.roles.streamed):
            _prefetch(operands[i], i, first_lane, start, args)
    state = _tile_state(operands, block, rules, first_lane, start, args)
    _publish(operands, state, first_lane, chunk, args)
    state, block = _line_state(operands, state, block, rules, first_lane, start, args)
    return _all(_emit_tile(operands, block, state, rules, first_lane, start, args)[1])


@jit
def _hold_and_sum(
    operands: tl.tuple, rules: Rules, chain: tl.tensor, chunk: tl.tensor, args: Args
) -> tl.tensor:
    """A tile for each of the chain's groups of lanes. The sums stay in registers too."""
    first_lane, start, step = (
        chain * args.tile.width,
        chunk * args.chunk_length,
        args.chains * args.tile.width,
    )
    block = _block(operands, first_lane, start, args)
    if args.tile.slots:
        _publish(
            operands, _tile_state(operands, block, rules, first_lane, start, args), first_lane, chunk, args
        )
    fits = tl.full((args.tile.width, 1), True, tl.int1)
    sums: tl.tuple = ()
    for _k in tl.static_range(args.roles.weight_sum + args.roles.bias_sum):
        sums += (tl.zeros((args.tile.width, args.tile.length), args.config.wide),)
    while first_lane < args.lanes.size:
        following = _block(operands, first_lane + step, start, args)
        if args.tile.slots:  # a round ahead, so that nobody has to wait for it
            ahead = _tile_state(operands, following, rules, first_lane + step, start, args)
            _publish(operands, ahead, first_lane + step, chunk, args)
            state, block = _line_state(operands, ahead, block, rules, first_lane, start, args)
        else:
            state = _tile_state(operands, block, rules, first_lane, start, args)
        inputs, tile_fits = _emit_tile(operands, block, state, rules, first_lane, start, args)
        terms = rules.weigh(inputs[0], inputs, args.roles, args.config)
        added: tl.tuple = ()
        for k in tl.static_range(len(sums)):
            added += (sums[k] + terms[k],)
        sums, block, fits = added, following, fits & tile_fits
        first_lane += step
    all_fit = _all(fits)
    for k in tl.static_range(len(sums)):
        places, exists = _sum_places(operands, k, chain, start, args)
        total = tl.sum(sums[k], 0)
        tl.store(places, total, exists)
        all_fit &= _all(in_range.packs_as_itself(total) | ~exists)
    return all_fit


@jit
def normalize_kernel(operands: tl.tuple, rules: Rules, second_try: Rules, args: Args) -> None:
    chain, chunk = program_id().to(args.index_type), tl.zeros((), args.index_type)
    if args.tile.slots:
        chain, chunk = chain // args.chunks, chain % args.chunks
    if args.tile.walked:
        fits = _walk(operands, rules, chain, chunk, args)
    elif args.roles.weight_sum + args.roles.bias_sum:
        fits = _hold_and_sum(operands, rules, chain, chunk, args)
    else:
        fits = _hold(operands, rules, chain, chunk, args)
    if rules.fits is not None:
        if not fits:
            tl.debug_barrier()  # other threads may have stored these elements
            _walk(
                operands,
                second_try,
                chain,
                chunk,
                Args(
                    args.lanes,
                    args.line,
                    second_try.second_tile,
                    args.roles,
                    args.config,
                    args.chains,
                    args.chunks,
                    args.chunk_length,
                    args.ahead,
                    args.number_bits,
                    tl.constexpr(args.index_type),
                ),
            )
