"""The kernel that applies a map. One program makes each element, from its taps in a fixed order.

Working out a tap costs more than loading it, so a thread uses it for several *planes*, and for a *bundle* of
channels where those are a vector in memory. Where an element has many taps, threads *share* them.
"""

from typing import Any, NamedTuple

import triton.language as tl

from triton_ops._compat.language import jit
from triton_ops.kernels.common.axis import Axis, in_vectors, offsets
from triton_ops.kernels.common.conversion import convert, from_bits
from triton_ops.kernels.math import in_range, intrinsics
from triton_ops.kernels.window.maps import Rule
from triton_ops.runtime.grid import program_id


class Taps(NamedTuple):
    """Along one dim."""

    side: Any
    strides: Any  # in each source, and in the place
    shares: Any
    apart: Any  # how far the threads that share them are, in the block
    unrolled: Any  # their number, or 0 for a loop
    turn: Any  # how many a thread takes in each turn of a loop
    period: Any
    """If not None, a loop's step s takes the tap whose position is s modulo this, among the first so many.

    Elements with taps in common then read them at the same time, while they are in a cache.
    """


class Gather(NamedTuple):
    axis: Axis
    """Walks the bundles. Its operands: the results, the sources, the place, and the position in each dim.

    A *place* counts the elements of an input's plane row by row, as the indices of a maximum do.
    """
    dims: Any
    """The slowest first."""
    sources: Any
    """Their positions among the kernel's operands."""
    plane_strides: Any
    divisor_bits: Any
    is_full: Any  # whether all taps exist, so that loads need no mask


class Config(NamedTuple):
    """All of it is known at compile time."""

    rule: Rule
    combine: Any
    transposed: Any
    results: Any
    planes: Any
    bundle: Any
    vector: Any  # without bundles: so many neighbours in the results are an aligned vector
    width: Any  # the bundles that a program makes in each plane
    shares: Any
    shares_first: Any  # whether neighbouring threads share an element, or else take neighbouring ones
    divides: Any  # at the end
    may_overflow: Any
    wide: Any
    index_type: Any


class SecondTry(NamedTuple):
    """The map from its first pass on, one element of a bundle at a time: there their taps may differ."""

    gather: Gather
    config: Config
    bundle: Any
    bundle_strides: Any  # for each operand of the axis


@jit
def _spread(x: tl.tensor, config: Config) -> tl.tensor:
    """From one for each bundle."""
    return tl.broadcast_to(x[:, None], (x.shape[0], config.bundle)) if config.bundle > 1 else x


@jit
def _pointers(
    base: tl.tensor, i: tl.constexpr, plane: tl.tensor, at: tl.tensor, gather: Gather, config: Config
) -> tl.tensor:
    base += plane * gather.plane_strides[i]
    if config.bundle == 1:
        return in_vectors(base, at, config.vector if i < config.results else 1)
    else:
        pointers = (base + at)[:, None] + tl.arange(0, config.bundle)[None, :]
        size: tl.constexpr = config.bundle * ((base.dtype.element_ty.primitive_bitwidth + 7) // 8)
        return tl.max_contiguous(tl.multiple_of(pointers, (1, size)), (1, config.bundle))


@jit
def _absorb(
    state: tl.tuple,
    bases: tl.tuple,
    at: tl.tuple,
    weights: tl.tuple,
    exists: tl.tensor,
    gather: Gather,
    config: Config,
) -> tl.tuple:
    """One tap, in each plane. The state is a value for each, and for a maximum then a place for each."""
    planes: tl.constexpr = len(state) // 2 if config.combine == "max" else len(state)
    weight = weights[0]
    if config.transposed and config.rule.divisor is not None:
        weight = intrinsics.divide(weight, weights[1])
    if config.combine == "sum" and not gather.is_full:
        weight = tl.where(exists, weight, 0)
    weight, mask, place = _spread(weight, config), _spread(exists, config), _spread(at[len(bases)], config)
    values: tl.tuple = ()
    places: tl.tuple = ()
    for p in tl.static_range(planes):
        pointers = _pointers(bases[0], config.results, p, at[0], gather, config)
        if gather.is_full:
            x = tl.load(pointers)
        else:
            x = tl.load(pointers, mask, -float("inf") if config.combine == "max" else 0)
        if config.combine == "move":
            values += (x,)
        elif config.combine == "max":  # as in eager, the first of equals wins, but the last NaN
            x = convert(x, config.wide)
            wins = (x > state[p]) | (x != x)
            values += (tl.where(wins, x, state[p]),)
            places += (tl.where(wins, place, state[planes + p]),)
        elif config.combine == "select":
            named = tl.load(_pointers(bases[1], config.results + 1, p, at[1], gather, config), mask, 0)
            values += (
                state[p] + tl.where(named.to(place.dtype) == place, convert(x, config.wide), 0) * weight,
            )
        else:
            values += (state[p] + convert(x, config.wide) * weight,)
    return values + places


@jit
def _visit(
    state: tl.tuple,
    bases: tl.tuple,
    at: tl.tuple,
    weights: tl.tuple,
    exists: tl.tensor,
    k: tl.tensor,
    spans: tl.tuple,
    dim: tl.constexpr,
    gather: Gather,
    config: Config,
) -> tl.tuple:
    """Tap k along `dim`, with all those along the later dims. The weights are a factor and a divisor."""
    position, first, count, _, _ = spans[dim]
    source, factor, is_tap = config.rule.tap(position, first, k, gather.dims[dim].side)
    moved: tl.tuple = ()
    for i in tl.static_range(len(at)):
        moved += (at[i] + source * gather.dims[dim].strides[i],)
    divisor = weights[1]
    if config.transposed and config.rule.divisor is not None:
        divisor *= config.rule.divisor(source, gather.dims[dim].side).to(config.wide)
    exists &= (k < count) & is_tap
    return _sweep(state, bases, moved, (weights[0] * factor, divisor), exists, spans, dim + 1, gather, config)


@jit
def _sweep(
    state: tl.tuple,
    bases: tl.tuple,
    at: tl.tuple,
    weights: tl.tuple,
    exists: tl.tensor,
    spans: tl.tuple,
    dim: tl.constexpr,
    gather: Gather,
    config: Config,
) -> tl.tuple:
    """All taps along the dims from `dim` on."""
    if dim == len(spans):
        state = _absorb(state, bases, at, weights, exists, gather, config)
    elif gather.dims[dim].unrolled:
        for k in tl.static_range(gather.dims[dim].unrolled):
            state = _visit(state, bases, at, weights, exists, k, spans, dim, gather, config)
    else:
        start, most = spans[dim][3], spans[dim][4]
        done = tl.zeros_like(most)
        while done < most:
            for _ in tl.static_range(gather.dims[dim].turn):
                k = done + start
                if gather.dims[dim].period is not None:
                    period = gather.dims[dim].period
                    k = tl.where(done < period, tl.where(k < period, k, k - period), done)
                state = _visit(state, bases, at, weights, exists, k, spans, dim, gather, config)
                done += gather.dims[dim].shares
    return state


@jit
def _by_share(x: tl.tensor, config: Config) -> tl.tensor:
    """The shares are along the middle dim."""
    if config.shares_first:
        return tl.reshape(x, (config.width, config.shares, 1))
    else:
        return tl.reshape(x, (1, config.shares, config.width * config.bundle))


@jit
def _to_all(joined: tl.tensor, like: tl.tensor, config: Config) -> tl.tensor:
    return tl.reshape(tl.broadcast_to(joined, _by_share(like, config).shape), like.shape)


@jit
def _greatest(values: tl.tensor, places: tl.tensor) -> tl.tuple:
    """Of the shares. The value is picked by its bits, which keeps the sign of a zero."""
    is_nan = values != values
    last_nan = tl.max(tl.where(is_nan, places, -1), 1, keep_dims=True)
    is_top = values == tl.max(tl.where(is_nan, -float("inf"), values), 1, keep_dims=True)
    beyond: tl.constexpr = 2 ** (places.dtype.primitive_bitwidth - 1) - 1
    place = tl.where(last_nan >= 0, last_nan, tl.min(tl.where(is_top, places, beyond), 1, keep_dims=True))
    wins = (places == place) & tl.where(last_nan >= 0, is_nan, is_top)
    bits = values.to(tl.int64 if values.dtype == tl.float64 else tl.int32, bitcast=True)
    least: tl.constexpr = -(2 ** (bits.dtype.primitive_bitwidth - 1))
    return tl.max(tl.where(wins, bits, least), 1, keep_dims=True).to(values.dtype, bitcast=True), place


@jit
def _join_shares(state: tl.tuple, config: Config) -> tl.tuple:
    if config.shares == 1:
        return state
    elif config.combine == "max":
        planes: tl.constexpr = len(state) // 2
        values: tl.tuple = ()
        places: tl.tuple = ()
        for p in tl.static_range(planes):
            value, place = _greatest(_by_share(state[p], config), _by_share(state[planes + p], config))
            values += (_to_all(value, state[p], config),)
            places += (_to_all(place, state[p], config),)
        return values + places
    else:
        return [_to_all(tl.sum(_by_share(x, config), 1, keep_dims=True), x, config) for x in state]


@jit
def _combined(
    operands: tl.tuple,
    located: tl.tuple,
    plane: tl.tensor,
    planes: tl.constexpr,
    scale: tl.constexpr,
    gather: Gather,
    config: Config,
) -> tl.tuple:
    """The state in so many planes from `plane` on. Sums are times `scale`."""
    thread = tl.arange(0, config.width * config.shares)
    place: tl.constexpr = config.results + len(gather.sources)
    bases: tl.tuple = ()
    at: tl.tuple = ()
    for i in tl.static_range(len(gather.sources)):
        bases += (operands[gather.sources[i]] + plane * gather.plane_strides[config.results + i],)
        at += (located[config.results + i],)
    at += (located[place],)

    spans: tl.tuple = ()
    first_place = located[place]
    for dim in tl.static_range(len(located) - place - 1):
        position = located[place + 1 + dim]
        first, count = config.rule.span(position, gather.dims[dim].side)
        most = tl.zeros((), count.dtype) if gather.dims[dim].unrolled else tl.max(count)
        if gather.dims[dim].period is None:
            first_step = thread // gather.dims[dim].apart % gather.dims[dim].shares
        else:
            period = gather.dims[dim].period
            first_step, most = (
                period - 1 - (tl.maximum(first, 0) + (period - 1)) % period,
                tl.maximum(most, period),
            )
        spans += ((position, first, count, first_step, most),)
        first_place += first * gather.dims[dim].strides[len(gather.sources)]

    dtype: tl.constexpr = bases[0].dtype.element_ty if config.combine == "move" else config.wide
    start = (
        tl.full(thread.shape, -float("inf"), dtype)
        if config.combine == "max"
        else tl.zeros(thread.shape, dtype)
    )
    state: tl.tuple = ()
    for p in tl.static_range(2 * planes if config.combine == "max" else planes):
        state += (_spread(start if p < planes else first_place, config),)
    one = tl.full(thread.shape, 1, config.wide)
    return _join_shares(
        _sweep(state, bases, at, (one * scale, one), thread >= 0, spans, 0, gather, config), config
    )


@jit
def _divisor(located: tl.tuple, gather: Gather, config: Config) -> tl.tensor:
    first: tl.constexpr = config.results + len(gather.sources) + 1
    divisor = tl.full(located[0].shape, 1, config.wide)
    if gather.divisor_bits is not None:
        divisor *= from_bits(gather.divisor_bits, tl.float64).to(config.wide)
    if not config.transposed and config.rule.divisor is not None:
        for dim in tl.static_range(len(located) - first):
            divisor *= config.rule.divisor(located[first + dim], gather.dims[dim].side).to(config.wide)
    return divisor


@jit
def _locate(gather: Gather, config: Config) -> tl.tuple:
    """The offsets of each thread's bundles, and whether it is to store them.

    Past the end a thread makes the first ones again, so that its loads need no mask.
    """
    thread = tl.arange(0, config.width * config.shares)
    if config.shares_first:
        own, share = thread // config.shares, thread % config.shares
    else:
        own, share = thread % config.width, thread // config.width
    index = program_id().to(config.index_type) * config.width + (own if config.shares > 1 else thread)
    exists = index < gather.axis.size
    located = offsets(tl.where(exists, index, index % config.vector), gather.axis)
    return located, _spread(exists & (share == 0) if config.shares > 1 else exists, config)


@jit
def _redo(
    operands: tl.tuple, located: tl.tuple, plane: tl.tensor, stores: tl.tensor, gather: Gather, config: Config
) -> None:
    """The sums that are not finite, from terms that are scaled down until no part of a sum overflows."""
    total = _combined(operands, located, plane, 1, 2.0**-64, gather, config)[0]
    small = intrinsics.divide(total, _divisor(located, gather, config))
    last_digit: tl.constexpr = 2.0**-config.wide.fp_mantissa_width
    largest = tl.full((), 2.0 ** (config.wide.exponent_bias - 64) * (2 - last_digit), config.wide)
    # Weights that should add up to 1 can carry the largest number past the end of the range.
    only_rounded = tl.abs(small) - largest <= largest * (8 * last_digit)
    small = tl.where(only_rounded, tl.minimum(tl.maximum(small, -largest), largest), small)
    pointers = _pointers(operands[0], 0, plane, located[0], gather, config)
    is_lost = stores & ~in_range.is_finite(convert(tl.load(pointers), config.wide))
    tl.store(pointers, convert(small * 2.0**64, pointers.dtype.element_ty), is_lost)


@jit
def _try_again(operands: tl.tuple, second: SecondTry) -> None:
    first, stores = _locate(second.gather, second.config)
    done = tl.zeros((), second.config.index_type)
    while done < second.config.planes * second.bundle:
        located: tl.tuple = ()
        for i in tl.static_range(len(first)):
            located += (first[i] + done % second.bundle * second.bundle_strides[i],)
        _redo(operands, located, done // second.bundle, stores, second.gather, second.config)
        done += 1


@jit
def gather_kernel(operands: tl.tuple, gather: Gather, second: SecondTry, config: Config) -> None:
    """`second` is None unless a sum may overflow."""
    located, stores = _locate(gather, config)
    state = _combined(operands, located, 0, config.planes, 1.0, gather, config)
    dtype: tl.constexpr = operands[0].dtype.element_ty
    if config.divides:
        divisor = _divisor(located, gather, config)
        divisor, inverse = _spread(divisor, config), _spread(intrinsics.reciprocal(divisor), config)
    alarm = tl.zeros(state[0].shape, config.wide)
    for p in tl.static_range(config.planes):
        result = state[p]
        if config.divides:
            result *= inverse
            if dtype.primitive_bitwidth > 16:  # as good as a division, at a third of its cost
                result = intrinsics.fma(intrinsics.fma(-result, divisor, state[p]), inverse, result)
        if config.may_overflow:
            alarm += result * 0
        tl.store(_pointers(operands[0], 0, p, located[0], gather, config), convert(result, dtype), stores)
        if config.results == 2:
            places = state[config.planes + p].to(tl.int64)
            tl.store(_pointers(operands[1], 1, p, located[1], gather, config), places, stores)
    if config.may_overflow:
        if tl.sum(alarm) != 0:
            tl.debug_barrier()
            _try_again(operands, second)
