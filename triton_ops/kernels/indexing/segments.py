"""Reduces *segments*, the runs of terms that share a slot, with no atomics and in a fixed order.

A thread takes one segment in one bundle of lanes. So that a long segment holds nobody up, launches before it
reduce each aligned *chunk* of terms that lies within one segment, then each chunk of chunks, and so on. On
every level a segment then has under two chunks' worth left to read, at its two ends.
"""

from typing import Any, NamedTuple

import triton.language as tl

from triton_ops._compat import language
from triton_ops._compat.language import jit
from triton_ops.kernels.common import states
from triton_ops.kernels.common.axis import Axis, offsets
from triton_ops.kernels.common.conversion import convert
from triton_ops.kernels.indexing.addressing import (
    Bundle,
    across,
    assert_in_bounds,
    load,
    locate,
    number_as,
    store,
    vectors_at,
)
from triton_ops.kernels.math import intrinsics
from triton_ops.runtime.grid import program_id


class Reduction(NamedTuple):
    """All of it is known at compile time. The functions are a `Monoid`'s; without them the last term wins."""

    lift: Any
    combine: Any
    finish: Any
    types: Any
    identity: Any
    is_sum: Any
    chunk: Any
    unroll: Any  # for terms, and for partial states


class Ending(NamedTuple):
    """How a segment's state becomes its slot's value. All of it is known at compile time."""

    includes_start: Any
    scaled: Any
    divisor: Any  # for a mean: what is added to the number of terms. Otherwise None
    in_place: Any


@jit
def keys_kernel(
    operands: tl.tuple,
    index_type: tl.constexpr,
    terms: Axis,
    bounds: tl.tuple,
    wraps: tl.constexpr,
    checks: tl.constexpr,
    dropped: tl.tuple,
    block: tl.constexpr,
) -> None:
    """Each term's *pair*: its slot's number, and its offset in the source. The other operands are indices.

    `dropped` has the key for terms without a slot, and a slot that is to get none.
    """
    language.let_next_launch_start()
    place = program_id().to(index_type) * block + tl.arange(0, block)
    at, exists = offsets(place, terms), place < terms.size
    indices: tl.tuple = ()
    for k in tl.static_range(2, len(at)):
        indices += (tl.load(operands[k - 1] + at[k], exists, 0),)
    key, valid = locate(indices, bounds, wraps, at[1])
    key = tl.where(valid & (key != dropped[1]), key, dropped[0])
    tl.store(vectors_at(operands[0], place, 2), tl.join(key, at[0]), exists[:, None])
    if checks:
        assert_in_bounds(valid)


@jit
def count_below(line: tl.tensor, step: tl.tensor, size: tl.tensor, bound: tl.tensor) -> tl.tensor:
    """How many of a sorted line's elements are less than `bound`. Each turn takes three loads at once."""
    low, left = tl.zeros(bound.shape, bound.dtype), size.to(bound.dtype)
    while left > 0:
        reach = left // 4 + 1
        found = tl.zeros(bound.shape, bound.dtype)
        for k in tl.static_range(1, 4):
            probe = low + (k * reach - 1)
            found += ((probe < size) & (tl.load(line + probe * step, probe < size, 0) < bound)).to(
                bound.dtype
            )
        low, left = low + found * reach, reach - 1
    return low


@jit
def starts_kernel(
    operands: tl.tuple,
    index_type: tl.constexpr,
    count: tl.tensor,
    queries: tl.tensor,
    by_terms: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """In the sorted keys: where each slot's segment starts or, `by_terms`, where each term's ends."""
    language.follow_previous_launch()
    place = program_id().to(index_type) * block + tl.arange(0, block)
    bound = tl.load(operands[1] + 2 * place, place < queries, 0) + 1 if by_terms else place
    tl.store(operands[0] + place, count_below(operands[1], 2, count, bound), place < queries)


@jit
def _nothing(like: tl.tensor, bundle: Bundle, how: Reduction) -> tl.tuple:
    shape: tl.constexpr = (like.shape[0], bundle.width) if bundle.width > 1 else (like.shape[0],)
    state: tl.tuple = ()
    for p in tl.static_range(len(how.types)):
        state += (tl.full(shape, how.identity[p], how.types[p]),)
    return state


@jit
def _offsets_of(order: tl.tensor, span: tl.tuple, done: tl.tensor, unroll: tl.constexpr) -> tl.tuple:
    """Of the next terms, and -1 past the end. `order` is the sorted pairs, or else the terms' stride."""
    first, count, head, gap = span
    found: tl.tuple = ()
    for k in tl.static_range(unroll):
        place, exists = first + (done + k) + tl.where(done + k < head, 0, gap), done + k < count
        if order.dtype.is_ptr():
            found += (tl.load(order + (2 * place + 1), exists, -1),)
        else:
            found += (tl.where(exists, place * order.to(place.dtype), -1),)
    return found


@jit
def _absorb(
    state: tl.tuple,
    terms: tl.tuple,
    span: tl.tuple,
    bundle: Bundle,
    how: Reduction,
    are_partial: tl.constexpr,
) -> tl.tuple:
    """`terms` are the source or the parts of the partial states, their order, and the lanes' offsets.

    `span` has the first term, how many to read, and after how many of them to skip how many.
    """
    parts, order, lane = terms
    unroll: tl.constexpr = how.unroll[1] if are_partial else how.unroll[0]
    done = tl.zeros((), lane.dtype)
    at, most = _offsets_of(order, span, done, unroll), tl.max(span[1])
    while done < most:
        found: tl.tuple = ()
        for k in tl.static_range(unroll):
            loaded: tl.tuple = ()
            for p in tl.static_range(len(parts)):
                loaded += (load(parts[p], at[k] + lane, at[k] >= 0, bundle, 1 if are_partial else 0),)
            found += (loaded,)
        done += unroll
        ahead = _offsets_of(order, span, done, unroll)  # so that a turn waits for memory only once
        for k in tl.static_range(unroll):
            term = found[k] if are_partial else how.lift(found[k][0], None, how.types)
            if not how.is_sum:
                term = states.choose(across(at[k] >= 0, bundle), term, _nothing(lane, bundle, how))
            state = how.combine(*state, *term)
        at = ahead
    return state


@jit
def _split(begin: tl.tensor, end: tl.tensor, has_chunks: tl.tensor, chunk: tl.constexpr) -> tl.tuple:
    """The span of a range's two ends, and the range of the chunks between them."""
    first = (begin + (chunk - 1)) // chunk
    chunks = tl.where(has_chunks, tl.maximum(end // chunk - first, 0), 0)
    return (begin, end - begin - chunks * chunk, first * chunk - begin, chunks * chunk), first, first + chunks


@jit
def chunks_kernel(
    operands: tl.tuple,
    index_type: tl.constexpr,
    axis: Axis,
    bundle: Bundle,
    how: Reduction,
    level: tl.tuple,
    are_partial: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """`operands` are the source, its order, the segments' starts and the partial states.

    `level` has the number of slots, the terms under one of its chunks, the number of the first chunk below it
    and that of its own first, and the stride between chunks.
    """
    language.follow_previous_launch()
    source, order, starts = operands[:3]
    slots, length, below, own, stride = level
    place = program_id().to(index_type) * block + tl.arange(0, block)
    lane, partial_lane, _, _, chunk = offsets(place, axis)
    exists, first, partials = place < axis.size, chunk * length, operands[3:]
    if order.dtype.is_ptr():
        exists &= tl.load(order + 2 * first, exists, 0) == tl.load(
            order + 2 * (first + length - 1), exists, 0
        )
    else:
        exists &= first + length <= tl.load(starts + count_below(starts, 1, slots, first + 1))
    terms = (partials, stride, partial_lane) if are_partial else ((source,), order, lane)
    span = (below + chunk * how.chunk, tl.where(exists, how.chunk, 0), 0, 0)
    state = _absorb(_nothing(place, bundle, how), terms, span, bundle, how, are_partial)
    for p in tl.static_range(len(state)):
        store(partials[p], (own + chunk) * stride + partial_lane, state[p], exists, bundle, 1)


@jit
def _reduced(
    operands: tl.tuple,
    at: tl.tuple,
    begin: tl.tensor,
    end: tl.tensor,
    bundle: Bundle,
    how: Reduction,
    levels: tl.tuple,
) -> tl.tuple:
    count, left, stride = levels
    span, begin, end = _split(begin, end, left > 0, how.chunk)
    state = _nothing(begin, bundle, how)
    state = _absorb(state, ((operands[0],), operands[1], at[0]), span, bundle, how, False)
    first = count * 0
    while tl.max(end - begin) > 0:
        count, left = count // how.chunk, left - 1
        span, begin, end = _split(begin, end, left > 0, how.chunk)
        span = (first + span[0], span[1], span[2], span[3])
        state = _absorb(state, (operands[6:], stride, at[1]), span, bundle, how, True)
        first += count
    return state


@jit
def _finished(
    state: tl.tuple, start: tl.tensor, count: tl.tensor, alpha: tl.tensor, how: Reduction, ending: Ending
) -> tl.tensor:
    if ending.scaled:
        state = [part * number_as(alpha, part.dtype) for part in state]
    if ending.includes_start:
        state = how.combine(*how.lift(start, None, how.types), *state)
    if ending.divisor is not None:
        divisor = tl.broadcast_to(tl.maximum(count + ending.divisor, 1).to(state[0].dtype), start.shape)
        if divisor.dtype.is_floating():
            state = [intrinsics.divide(part, divisor, start.dtype.primitive_bitwidth == 16) for part in state]
        else:
            state = (state[0] // divisor - (state[0] % divisor < 0).to(divisor.dtype),)
    return convert(how.finish(*state, None, None)[0], start.dtype)


@jit
def segments_kernel(
    operands: tl.tuple,
    index_type: tl.constexpr,
    axis: Axis,
    slots: Axis,
    bundle: Bundle,
    how: Reduction,
    ending: Ending,
    levels: tl.tuple,
    block: tl.constexpr,
) -> None:
    """`operands` are the source, its order, the starts, the target, its start, a scale and the partials.

    `axis` walks the target and has each slot's number. Or it walks the terms and lanes, and a segment's
    first term finds its slot among `slots`. `levels` has the number of terms and of levels, and a stride.
    """
    language.follow_previous_launch()
    source, pairs, starts, target, origin, alpha = operands[:6]
    place = program_id().to(index_type) * block + tl.arange(0, block)
    at, exists = offsets(place, axis), place < axis.size
    target_at, start_at = at[2], at[3]
    if slots is None:
        begin = tl.load(starts + at[4], exists, 0).to(index_type)
        end = tl.load(starts + at[4] + 1, exists, 0).to(index_type)
    else:
        begin, key = at[4], tl.load(pairs + 2 * at[4], exists, 0)
        exists &= (key < slots.size) & (tl.load(pairs + 2 * (at[4] - 1), exists & (begin > 0), -1) != key)
        end = tl.where(exists, tl.load(starts + at[4], exists, 0), begin)
        target_at += offsets(key, slots)[0]
        start_at = target_at
    count = end - begin
    writes = exists & (count > 0) if ending.in_place else exists
    if origin.dtype.is_ptr():
        start = load(origin, start_at, writes if ending.includes_start else writes & (count == 0), bundle, 3)
    else:
        shape: tl.constexpr = (block, bundle.width) if bundle.width > 1 else (block,)
        start = tl.broadcast_to(number_as(origin, target.dtype.element_ty), shape)
    if how.combine is None:
        result = load(source, tl.load(pairs + (2 * end - 1), count > 0, 0) + at[0], count > 0, bundle, 0)
    else:
        state = _reduced(operands, at, begin, end, bundle, how, levels)
        result = _finished(state, start, across(count, bundle), alpha, how, ending)
    store(target, target_at, tl.where(across(count > 0, bundle), result, start), writes, bundle, 2)
