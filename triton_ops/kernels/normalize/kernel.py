"""The kernel that reduces each lane to a state, and then rewrites the lane from it. See `normalizer.py`.

Lanes and the line are those of `reduce/kernel.py`. A program takes `width` lanes and one *chunk* of the line.
A chunk of one tile stays in registers, so it is read once. A longer one is *walked* twice.

A program whose lanes did not all stay in range makes a *second try*: it walks them again, alone, by other
rules and in small tiles, which leaves the registers to the first.
"""

import triton.language as tl

from triton_ops._compat.language import jit
from triton_ops.kernels.common.axis import offsets
from triton_ops.kernels.common.conversion import convert
from triton_ops.kernels.math import in_range
from triton_ops.kernels.normalize.args import Args, Rules
from triton_ops.kernels.normalize.state import chunk_state, line_state, merged, publish, tile_state
from triton_ops.kernels.normalize.tiles import access, from_rows, load_block, load_inputs, number_of, prefetch
from triton_ops.runtime.grid import program_id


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
    """Stores the results and stats. Gives the inputs, which lanes stayed in range, and any sums' terms."""
    inputs, count = load_inputs(operands, block, first_lane, start, args), args.line.size.to(args.config.wide)
    result, stats = rules.emit(inputs, state, count, number_of(args), args.roles, args.config)
    lane = first_lane + tl.arange(0, args.tile.width)
    fits, wanted = tl.full((args.tile.width, 1), True, tl.int1), lane < args.lanes.size
    if rules.fits is not None:
        fits = rules.fits(inputs, state, number_of(args), args.roles) | (lane[:, None] >= args.lanes.size)
    if rules.second_tile is not None:  # an ordinary lane keeps its bits, whatever its neighbours are
        wanted = tl.reshape(~fits, lane.shape)
    if hasattr(result, "__len__"):  # a tuple, compiled or interpreted
        results = result
    else:
        results = (result,)
    for k in tl.static_range(args.roles.result):
        pointers, mask = access(operands[k], k, first_lane, start, args)
        if rules.second_tile is not None:
            mask &= from_rows(tl.broadcast_to(~fits, results[k].shape), args.tile.column_major[k], args.tile)
        rows = convert(results[k], operands[k].dtype.element_ty)
        tl.store(pointers, from_rows(rows, args.tile.column_major[k], args.tile), mask)
    for k in tl.static_range(args.roles.stats):
        target = operands[args.roles.result + k] + offsets(lane, args.lanes)[args.roles.result + k]
        tl.store(target, convert(stats[k], target.dtype.element_ty), wanted & (start == 0))
    terms: tl.tuple = ()
    if rules.weigh is not None:
        terms = rules.weigh(inputs[0], inputs, args.roles, args.config)
    else:
        for k in tl.static_range(args.roles.stats, args.roles.stats + args.roles.weight_sum):
            terms += (
                stats[k] if args.tile.width == 1 else tl.where(lane[:, None] < args.lanes.size, stats[k], 0),
            )
    return inputs, fits, terms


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
    terms: tl.tuple,
    rules: Rules,
    chain: tl.tensor,
    first_lane: tl.tensor,
    start: tl.tensor,
    args: Args,
) -> None:
    """To what the chain stored before."""
    if args.config.may_overflow:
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
def _store_plane_sums(
    operands: tl.tuple,
    inputs: tl.tuple,
    terms: tl.tuple,
    rules: Rules,
    first_lane: tl.tensor,
    start: tl.tensor,
    args: Args,
) -> tl.tensor:
    """A row for each lane, with a sum for each plane. Gives whether they stayed in range."""
    plane: tl.constexpr = min(args.tile.plane, args.tile.length)
    shape: tl.constexpr = (args.tile.width, args.tile.length // plane, plane)
    lane, position = first_lane + tl.arange(0, shape[0]), start + tl.arange(0, shape[1]) * plane
    exists = (lane < args.lanes.size)[:, None] & (position < args.line.size)[None, :]
    if rules.second_tile is not None:  # the padding is normalized too, and may have overflowed
        inside = (start + tl.arange(0, args.tile.length) < args.line.size)[None, :]
        small_terms = rules.weigh(in_range.shrunk(inputs[0]), inputs, args.roles, args.config)
        small_terms = [tl.where(inside, each, 0) for each in small_terms]
        terms = [tl.where(inside, each, 0) for each in terms]
    fits = tl.full((shape[0], 1), True, tl.int1)
    at = lane[:, None] * tl.cdiv(args.line.size, args.tile.plane) + position // args.tile.plane
    for k in tl.static_range(len(terms)):
        places, total = operands[args.roles.result + k] + at, tl.sum(tl.reshape(terms[k], shape), 2)
        if rules.second_tile is None:
            fits &= tl.min(in_range.packs_as_itself(total).to(tl.int32), 1, keep_dims=True) != 0
        else:  # whose tile may be a part of a plane
            before, small = in_range.unpack_sums(tl.load(places, exists & (start % args.tile.plane != 0), 0))
            total = in_range.pack_sums(before + total, small + tl.sum(tl.reshape(small_terms[k], shape), 2))
            tl.debug_barrier()  # several threads may hold one element
        tl.store(places, total, exists)
    if rules.second_tile is not None:
        tl.debug_barrier()
    return fits


@jit
def _walk(operands: tl.tuple, rules: Rules, chain: tl.tensor, chunk: tl.tensor, args: Args) -> tl.tensor:
    """Reads the chunk twice. A second try also reads the other chunks, and leaves the workspace be."""
    alone: tl.constexpr = rules.second_tile is not None
    first_lane, start = chain * args.tile.width, chunk * args.chunk_length
    fits = tl.full((args.tile.width, 1), True, tl.int1)
    while first_lane < args.lanes.size:
        state = chunk_state(operands, rules, first_lane, start * 0 if alone else start, args)
        if not alone:
            publish(operands, state, first_lane, chunk, args)
            state = line_state(operands, state, (), rules, first_lane, start, args)[0]
        elif args.tile.slots:
            done = start * 0 + args.chunk_length
            while done < args.line.size:
                added = tl.minimum(args.line.size - done, args.chunk_length)
                state = merged(
                    state, done, chunk_state(operands, rules, first_lane, done, args), added, rules
                )
                done += added
        at = start
        while at < tl.minimum(start + args.chunk_length, args.line.size):
            block = load_block(operands, first_lane, at, args)
            inputs, tile_fits, terms = _emit_tile(operands, block, state, rules, first_lane, at, args)
            if args.roles.weight_sum + args.roles.bias_sum and args.tile.plane:
                fits &= _store_plane_sums(operands, inputs, terms, rules, first_lane, at, args)
            elif args.roles.weight_sum + args.roles.bias_sum:
                _add_to_sums(operands, inputs, terms, rules, chain, first_lane, at, args)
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
    sums: tl.constexpr = args.roles.weight_sum + args.roles.bias_sum
    first_lane, start = chain * args.tile.width, chunk * args.chunk_length
    block = load_block(operands, first_lane, start, args)
    if args.tile.slots and args.tile.width == 1:
        prefetch(operands, 0, first_lane, args.ahead, start, args)
    state = tile_state(operands, block, rules, first_lane, start, args)
    publish(operands, state, first_lane, chunk, args)
    state, block = line_state(operands, state, block, rules, first_lane, start, args)
    inputs, fits, terms = _emit_tile(operands, block, state, rules, first_lane, start, args)
    if sums:
        fits &= _store_plane_sums(operands, inputs, terms, rules, first_lane, start, args)
    return _all(fits)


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
    block = load_block(operands, first_lane, start, args)
    if args.tile.slots:
        publish(
            operands, tile_state(operands, block, rules, first_lane, start, args), first_lane, chunk, args
        )
    fits = tl.full((args.tile.width, 1), True, tl.int1)
    sums: tl.tuple = ()
    for _k in tl.static_range(args.roles.weight_sum + args.roles.bias_sum):
        sums += (tl.zeros((args.tile.width, args.tile.length), args.config.wide),)
    while first_lane < args.lanes.size:
        following = load_block(operands, first_lane + step, start, args)
        prefetch(operands, args.roles.streamed - args.tile.late, first_lane, step, start, args)
        if args.tile.slots:  # a round ahead, so that nobody has to wait for it
            ahead = tile_state(operands, following, rules, first_lane + step, start, args)
            publish(operands, ahead, first_lane + step, chunk, args)
            state, block = line_state(operands, ahead, block, rules, first_lane, start, args)
        else:
            state = tile_state(operands, block, rules, first_lane, start, args)
        _, tile_fits, terms = _emit_tile(operands, block, state, rules, first_lane, start, args)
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
    elif args.roles.weight_sum + args.roles.bias_sum and not args.tile.plane:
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
