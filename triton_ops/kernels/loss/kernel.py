"""The loss of each lane in one pass over its logits, and the sum or the mean of those.

    loss = -sum(a * log_softmax(x))    a = weight * ((1 - smoothing) * target + smoothing / classes)

Lanes are finished and summed in fp64, where nothing from fp32 can overflow. A *sum* has three parts: the
losses, the same `shrunk`, for logits of fp64, and the lanes' weights.
"""

import triton.language as tl

from triton_ops._compat import language
from triton_ops._compat.language import jit
from triton_ops.kernels.common import states
from triton_ops.kernels.common.axis import offsets
from triton_ops.kernels.common.conversion import convert
from triton_ops.kernels.loss import tiles
from triton_ops.kernels.loss.state import absorb, shares
from triton_ops.kernels.loss.tiles import Args
from triton_ops.kernels.math import in_range, intrinsics
from triton_ops.kernels.reduce.kernel import by_lane
from triton_ops.runtime.grid import program_id

SUM_PARTS = 3


@jit
def _read(
    operands: tl.tuple,
    first_lane: tl.tensor,
    position: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    edges: tl.constexpr,
    args: Args,
) -> tl.tuple:
    """The elements, as `absorb` takes them."""
    x = tiles.capped(tiles.load_tile(operands, args.places.logits, first_lane, start, end, edges, args), args)
    exists, is_target = tiles.marks(position, start, end, edges, args)
    is_other = exists & ~is_target if args.config.dense or args.config.capped else ~is_target
    block = tl.where(is_other, x, float("-inf")), tl.full(x.shape, 1, x.dtype)
    if args.config.dense:
        if args.tile.column_major:  # changes nothing, but keeps the sum of equal coefficients in one thread
            is_other |= block[0] > float("-inf")
        a = tl.where(is_other, tiles.coefficients(operands, first_lane, start, end, edges, args), 0)
        return block[0], block[1], a, tl.where(is_other, x, 0)
    else:
        return block


@jit
def _walk(operands: tl.tuple, first_lane: tl.tensor, position: tl.tensor, args: Args) -> tl.tuple:
    """Each lane's state of the classes other than its target."""
    tile: tl.constexpr = args.tile
    types: tl.constexpr = (args.config.wide,) * (4 if args.config.dense else 2)
    position = tiles.for_slots(position, args.tile)
    state = states.filled(tile.width * tile.segments, (float("-inf"), 0, 0, 0), types)
    start, end = tiles.vector_range(operands, first_lane, args)
    if tile.peels:
        state = absorb(state, _read(operands, first_lane, position, start, end, True, args))
    if tile.width == 1:  # a row that is ignored is not read
        end = tl.where(tiles.targets_of(operands, first_lane, args)[0], end, start)
    while start < end:
        state = absorb(state, _read(operands, first_lane, position, start, end, False, args))
        start += tile.steps * tile.segments * tile.run
    if tile.segments > 1:
        nothing = states.filled(tile.width, (float("-inf"), 0, 0, 0), types)
        state = absorb(nothing, [by_lane(part, args.tile) for part in state], of_states=True)
    return state


@jit
def _at_target(
    operands: tl.tuple, i: tl.constexpr, lane: tl.tensor, position: tl.tensor, args: Args
) -> tl.tensor:
    at = offsets(lane, args.lanes, in_runs=False)[i] + offsets(position, args.line)[i]
    return convert(tl.load(operands[i] + at, position >= 0, 0), args.config.wide)


@jit
def _store_stats(operands: tl.tuple, stats: tl.tuple, lane: tl.tensor, args: Args) -> None:
    pointers = operands[args.places.stats] + offsets(lane, args.lanes)[args.places.stats]
    for k in tl.static_range(args.config.parts):
        tl.store(pointers, stats[k].to(pointers.dtype.element_ty), lane < args.lanes.size)
        pointers += args.part_stride


@jit
def _half_loss(stats: tl.tuple, args: Args) -> tl.tensor:
    top, others, mine = shares(stats[0], stats[1], stats[2])
    # One of the terms is 1, and the logarithm takes the rest.
    rest = tl.where(stats[2] > stats[0], others, others - 1 + mine)
    half = top.to(tl.float64) * 0.5
    half_log = (intrinsics.unary(rest, "log1p") * 0.5).to(tl.float64)
    loss = tl.zeros(top.shape, tl.float64)
    if not args.config.soft:
        loss += stats[3].to(tl.float64) * (half - stats[2].to(tl.float64) * 0.5 + half_log)
    if args.config.dense:
        behind = half - in_range.shift_of(stats[0]).to(tl.float64) * 0.5 + half_log
        loss += stats[5].to(tl.float64) + stats[4].to(tl.float64) * behind
    return loss


@jit
def _store_results(result: tl.tensor, total: tl.tensor, sums: tl.tuple, averages: tl.constexpr) -> None:
    plain, small, weights = sums
    if averages:
        plain, small = plain / weights, small / weights
    if result.dtype.element_ty == tl.float64:
        plain = in_range.either_sum(plain, small)
    tl.store(result, convert(plain, result.dtype.element_ty))
    tl.store(total, convert(weights, total.dtype.element_ty))


@jit
def loss_kernel(operands: tl.tuple, args: Args, is_alone: tl.constexpr) -> None:
    """Unless the program `is_alone`, the result of a loss that reduces is a sum for each program."""
    language.let_next_launch_start()
    config: tl.constexpr = args.config
    first_lane = program_id().to(args.index_type) * args.tile.width
    lane = first_lane + tl.arange(0, args.tile.width)
    counts, target, position = tiles.targets_of(operands, lane, args)
    is_here = position >= 0
    if not config.soft:
        valid = ~counts | (target >= 0) & (target < args.classes)
        tl.device_assert(valid, "triton_ops: a target is outside the classes")
    own, weight = _at_target(operands, args.places.logits, lane, position, args), is_here.to(config.wide)
    if args.places.weight is not None:
        weight = _at_target(operands, args.places.weight, lane, position, args)

    if config.normalizes:
        state, coefficient = _walk(operands, first_lane, position, args), weight
        if config.dense:
            coefficient *= tiles.kept_share(args) + tiles.uniform_share(args)
        own = tl.where(is_here, tiles.capped(own, args), float("-inf"))
        rest = (state[2], state[3]) if config.dense else (tl.zeros_like(weight), tl.zeros_like(weight))
        stats = state[0], state[1], own, coefficient, rest[0], rest[1]
        if config.parts:
            _store_stats(operands, stats, lane, args)
        half = tl.where(counts, _half_loss(stats, args), 0)
        loss, small = half * 2, in_range.shrunk(half) * 2
    else:
        loss = tl.where(is_here, -own.to(tl.float64) * weight.to(tl.float64), 0)
        small = in_range.shrunk(own.to(tl.float64)) * -weight.to(tl.float64)

    result, total = operands[args.places.result], operands[args.places.total]
    if config.reduces:
        weights = tl.sum((counts if config.soft else weight).to(tl.float64))
        sums = tl.sum(loss), tl.sum(small) if config.wide == tl.float64 else weights * 0, weights
        if is_alone:
            _store_results(result, total, sums, config.averages)
        else:
            for k in tl.static_range(len(sums)):
                tl.store(result + program_id().to(args.index_type) * len(sums) + k, sums[k])
    else:
        at = offsets(lane, args.lanes)[args.places.result]
        tl.store(result + at, convert(loss, result.dtype.element_ty), lane < args.lanes.size)
        tl.store(total, convert(tl.zeros((), tl.float32), total.dtype.element_ty), program_id() == 0)


@jit
def total_kernel(operands: tl.tuple, count: tl.tensor, block: tl.constexpr, averages: tl.constexpr) -> None:
    """One program adds up the others' sums. The operands are the result, the total and those sums."""
    language.wait_for_previous_launch()
    running = states.filled(block, (0, 0, 0), (tl.float64,) * 3)
    sums, left = operands[2], count
    while left > 0:
        nth = tl.arange(0, block)
        added: tl.tuple = ()
        for k in tl.static_range(len(running)):
            added += (running[k] + tl.load(sums + nth * len(running) + k, nth < left, 0),)
        running, sums, left = added, sums + block * len(running), left - block
    _store_results(operands[0], operands[1], [tl.sum(part) for part in running], averages)
