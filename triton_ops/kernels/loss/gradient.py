"""The gradient of a loss, from one read of the logits and the forward pass's stats.

    gradient = incoming * (sum(a) * softmax(x) - a)

Each element is read before it is written, by the same thread, so the result may take the logits' place.
"""

import triton.language as tl

from triton_ops._compat.language import jit
from triton_ops.kernels.common.axis import offsets
from triton_ops.kernels.common.conversion import convert
from triton_ops.kernels.loss import tiles
from triton_ops.kernels.loss.state import shares
from triton_ops.kernels.loss.tiles import Args
from triton_ops.kernels.math import in_range, intrinsics
from triton_ops.runtime.grid import program_id


@jit
def _scaled(operands: tl.tuple, a: tl.tensor, lane: tl.tensor, args: Args) -> tl.tensor:
    """The gradient of the log-probability whose coefficient is -a."""
    if args.config.averages:
        total = convert(tl.load(operands[args.places.total]), tl.float64)
        unit = tl.where(tl.abs(total) > 2.0**100, 2.0**-64, 1.0).to(a.dtype)  # fp32 may not hold the total
        a = intrinsics.divide(a * unit, tl.broadcast_to((total * unit).to(a.dtype), a.shape))
    return a * convert(tiles.load_lanes(operands, args.places.incoming, lane, args), args.config.wide)


@jit
def _from_stats(operands: tl.tuple, lane: tl.tensor, args: Args) -> tl.tuple:
    """The top logit, the factor of exp(x - top), the target's gradient, and the factor of -a."""
    one = tl.full(lane.shape, 1, args.config.wide)
    pointers = operands[args.places.stats] + offsets(lane, args.lanes, in_runs=False)[args.places.stats]
    stats: tl.tuple = ()
    for _ in tl.static_range(args.config.parts):
        stats += (tl.load(pointers, lane < args.lanes.size, 0).to(args.config.wide),)
        pointers += args.part_stride
    top, others, mine = shares(stats[0], stats[1], stats[2])
    inverse = intrinsics.reciprocal(others + mine)
    own = _scaled(operands, stats[3] if args.config.parts > 3 else one, lane, args) * inverse
    e, rest = in_range.split_exp(stats[0] - top, False)
    factor, of_target = own, -own * rest * (e * stats[1])
    if args.config.dense:
        mass = _scaled(operands, stats[4], lane, args) * inverse
        factor, of_target = own + mass, of_target + mass * mine
    return top, factor, of_target, _scaled(operands, one, lane, args)


@jit
def _from_weight(operands: tl.tuple, lane: tl.tensor, position: tl.tensor, args: Args) -> tl.tensor:
    """The target's gradient, where the input holds log-probabilities."""
    weight = tl.full(lane.shape, 1, args.config.wide)
    if args.places.weight is not None:
        at = offsets(position, args.line)[args.places.weight]
        weight = convert(tl.load(operands[args.places.weight] + at, position >= 0, 0), args.config.wide)
    return -_scaled(operands, weight, lane, args)


@jit
def _emit(
    operands: tl.tuple,
    slots: tl.tuple,
    first_lane: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    read_end: tl.tensor,
    edges: tl.constexpr,
    args: Args,
) -> None:
    """`slots` has what each needs of its lane, as columns."""
    counts, position, of_target = slots[0], slots[1], slots[2]
    is_target = tiles.marks(position, start, end, edges, args)[1]
    if args.config.normalizes:
        x = tiles.load_tile(operands, args.places.logits, first_lane, start, read_end, edges, args)
        e, rest = in_range.split_exp(tiles.capped(x, args) - slots[3], args.config.half_result)
        found = slots[4] * rest * e
        if args.config.dense:
            found -= slots[5] * tiles.coefficients(operands, first_lane, start, read_end, edges, args)
        found = tl.where(is_target, of_target, found)
        if args.config.capped:  # 1 - tanh**2 would cancel
            root = intrinsics.exp(-tl.abs(x) * intrinsics.reciprocal(tiles.number_of(args.cap_bits, args)))
            secant = 2 * root * intrinsics.quick_reciprocal(1 + root * root)
            found = found * secant * secant
        found = tl.where(counts, found, 0)
    else:
        found = tl.where(is_target, of_target, 0)

    run: tl.constexpr = 1 if edges else args.tile.run
    by_step = tl.permute(tl.reshape(found, (found.shape[0], found.shape[1] // run, run)), (1, 0, 2))
    pointers, mask = tiles.access(operands, args.places.result, first_lane, start, end, edges, args)
    tl.store(pointers, convert(tl.reshape(by_step, (found.numel,)), pointers.dtype.element_ty), mask)


@jit
def gradient_kernel(operands: tl.tuple, args: Args, chunks: tl.tensor, chunk_length: tl.tensor) -> None:
    """Each group of lanes has a program for each chunk of the line."""
    tile: tl.constexpr = args.tile
    first_lane = (program_id() // chunks).to(args.index_type) * tile.width
    chunk = (program_id() % chunks).to(args.index_type)
    lane = first_lane + tl.arange(0, tile.width)
    counts, target, position = tiles.targets_of(operands, lane, args)
    if args.config.normalizes:
        top, factor, of_target, scale = _from_stats(operands, lane, args)
        found: tl.tuple = counts, position, of_target, top, factor, scale
    else:
        valid = ~counts | (target >= 0) & (target < args.classes)
        tl.device_assert(valid, "triton_ops: a target is outside the classes")
        found = counts, position, _from_weight(operands, lane, position, args)
    slots = [tiles.for_slots(each, args.tile) for each in found]

    start, end = tiles.vector_range(operands, first_lane, args)
    if tile.peels:
        if chunk == 0:
            _emit(operands, slots, first_lane, start, end, end, True, args)
    start += chunk * chunk_length
    end = start + tl.minimum(end - start, chunk_length)
    read_end = end
    if tile.width == 1:  # a row that is ignored is not read
        read_end = tl.where(tiles.targets_of(operands, first_lane, args)[0], end, start)
    while start < end:
        _emit(operands, slots, first_lane, start, end, read_end, False, args)
        start += tile.steps * tile.segments * tile.run
