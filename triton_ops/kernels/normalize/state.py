"""The state of each lane over a tile, a chunk and the whole line.

The programs of a split line publish their states on a workspace, and each merges all of them. One that has
waited too long works out a missing state itself, so no scheduling of blocks can deadlock.
"""

import triton.language as tl

from triton_ops._compat.language import jit
from triton_ops.kernels.common import lookback
from triton_ops.kernels.normalize.args import Args, Rules
from triton_ops.kernels.normalize.tiles import load_block, load_inputs, number_of


@jit
def tile_state(
    operands: tl.tuple, block: tl.tuple, rules: Rules, first_lane: tl.tensor, start: tl.tensor, args: Args
) -> tl.tuple:
    inputs = load_inputs(operands, block, first_lane, start, args)
    extent = tl.minimum(args.line.size - start, args.tile.length).to(tl.int32)
    exists = (tl.arange(0, args.tile.length) // args.tile.run < extent // args.tile.run)[None, :]
    return rules.summarize(
        inputs, exists, extent.to(args.config.wide), number_of(args), args.roles, args.config
    )


@jit
def merged(state: tl.tuple, done: tl.tensor, more: tl.tuple, added: tl.tensor, rules: Rules) -> tl.tuple:
    """Of two states, for so many elements each."""
    both: tl.tuple = ()
    for p in tl.static_range(len(state)):
        # With tl.join, Triton may give each thread a copy of the whole tile.
        both += (tl.where(tl.arange(0, 2)[None, :] == 0, state[p][:, None], more[p][:, None]),)
    counts = tl.where(tl.arange(0, 2) == 0, done, added).to(state[0].dtype)
    return rules.merge(both, counts[None, :], (done + added).to(state[0].dtype))


@jit
def chunk_state(
    operands: tl.tuple, rules: Rules, first_lane: tl.tensor, start: tl.tensor, args: Args
) -> tl.tuple:
    state = tile_state(
        operands, load_block(operands, first_lane, start, args), rules, first_lane, start, args
    )
    if args.tile.walked:
        done, extent = start * 0 + args.tile.length, tl.minimum(args.line.size - start, args.chunk_length)
        while done < extent:
            block = load_block(operands, first_lane, start + done, args)
            more = tile_state(operands, block, rules, first_lane, start + done, args)
            added = tl.minimum(extent - done, args.tile.length)
            state = merged(state, done, more, added, rules)
            done += added
    return state


@jit
def publish(operands: tl.tuple, state: tl.tuple, first_lane: tl.tensor, chunk: tl.tensor, args: Args) -> None:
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
def line_state(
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
            theirs = chunk_state(operands, rules, first_lane, missing * args.chunk_length, args)
            publish(operands, theirs, first_lane, missing, args)
            tl.debug_barrier()
            words, missing = _look(operands, count, first_lane, args)
            if not args.tile.walked:  # read again, so that it takes no registers meanwhile
                block = load_block(operands, first_lane, start, args)
        parts = [tl.reshape(part, (args.tile.width, slots)) for part in lookback.from_words(words, state)]
        slot = tl.arange(0, slots)
        counts = tl.where(
            slot < args.chunks, tl.minimum(args.line.size - slot * args.chunk_length, args.chunk_length), 0
        )
        state = rules.merge(parts, counts.to(args.config.wide)[None, :], args.line.size.to(args.config.wide))
    return state, block
