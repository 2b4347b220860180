"""Finds the cut of top-k or top-p exactly, without a sort.

Both drop the last tokens in rank for as long as their *measure*, a count or a mass, stays within an
allowance. The *tail* of a value is the measure of all tokens up to it. The search keeps a bracket of keys,
with the tail of `low` within the allowance and that of `high` beyond it, and closes it by two kinds of pass
over the row:

- `_collect` leaves each slot's best few tokens in its registers. If the cut lies above all that did not fit,
  bisection finishes there. So one pass does for a cut that keeps a few hundred tokens.
- `_narrow` measures the tails of several pivots at once, until the bracket holds few enough tokens to
  collect.
"""

from typing import Any, NamedTuple

import triton.language as tl

from triton_ops._compat import language
from triton_ops._compat.language import jit
from triton_ops.kernels.math import intrinsics
from triton_ops.kernels.sampling import row as rows
from triton_ops.kernels.sampling.row import Cut, Row


class Scale(NamedTuple):
    """What masses are relative to."""

    peak: Any
    rate: Any
    by_mass: Any  # known at compile time


@jit
def _measure(x: tl.tensor, scale: Scale) -> tl.tensor:
    if scale.by_mass:
        return rows.mass_of(x, scale.peak, scale.rate)
    else:
        return (x > float("-inf")).to(x.dtype)


@jit
def _repeated(x: tl.tensor, times: tl.constexpr) -> tl.tuple:
    copies: tl.tuple = ()
    for _ in tl.static_range(times):
        copies += (x,)
    return copies


@jit
def _columns(x: tl.tensor) -> tl.tuple:
    if x.shape[1] == 1:
        return (tl.reshape(x, (x.shape[0],)),)
    else:
        even, odd = tl.split(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)))
        return _columns(even) + _columns(odd)


@jit
def _hold(state: tl.tuple, x: tl.tensor, start: tl.tensor, given: tl.tuple) -> tl.tuple:
    held, rest, level = state
    columns = _columns(tl.where(x <= given[0], x, float("-inf")))
    added = tl.zeros_like(level)
    for c in tl.static_range(len(columns)):
        falling = columns[c]
        better: tl.tuple = ()
        for r in tl.static_range(len(held)):
            better += (tl.maximum(held[r], falling),)
            falling = tl.minimum(held[r], falling)
        held, level, added = better, tl.maximum(level, falling), added + _measure(falling, given[1])
    return held, rest + added.to(tl.float64), level


@jit
def _collect(row: Row, cut: Cut, high: tl.tensor, scale: Scale) -> tl.tuple:
    """Of the tokens up to `high`: those that are held, the measure of the rest, and the best of the rest."""
    nothing = tl.full((row.tile.slots,), float("-inf"), row.tile.wide)
    state = _repeated(nothing, row.tile.held), tl.zeros((row.tile.slots,), tl.float64), nothing
    held, rest, level = rows.walk(row, cut, _hold, state, (high, scale, tl.constexpr(0)))
    return held, tl.sum(rest), tl.max(level)


@jit
def _held_tail(held: tl.tuple, value: tl.tensor, scale: Scale) -> tl.tensor:
    total = tl.zeros(held[0].shape, tl.float64)
    for r in tl.static_range(len(held)):
        total += tl.where(held[r] <= value, _measure(held[r], scale).to(tl.float64), 0)
    return tl.sum(total)


@jit
def _if_at_most(measure: tl.tensor, x: tl.tensor, pivot: tl.tensor) -> tl.tensor:
    if not language.INTERPRETING and x.dtype == tl.float32 and language.compiling_ptx():
        # A factor of 1 or 0 fuses with the sum. The compiler's own choice takes a third instruction.
        return measure * tl.inline_asm_elementwise(
            "set.le.f32.f32 $0, $1, $2;", "=r,r,r", [x, pivot], x.dtype, True, 1
        )
    else:
        return tl.where(x <= pivot, measure, 0)


@jit
def _add_to_tails(tails: tl.tuple, x: tl.tensor, start: tl.tensor, given: tl.tuple) -> tl.tuple:
    pivots, measure = given[0], _measure(x, given[1])
    added: tl.tuple = ()
    for p in tl.static_range(len(tails)):
        added += (tails[p] + tl.sum(_if_at_most(measure, x, pivots[p]), 1).to(tails[p].dtype),)
    return added


@jit
def _pivots(row: Row, low: tl.tensor, high: tl.tensor, scale: Scale, rounds: tl.tensor) -> tl.tuple:
    """Keys inside the bracket, in rising order. The last one tells whether `high` is a run of ties."""
    most = rows.value_of(high, row)
    least = rows.value_of(low, row)
    if scale.by_mass:  # a row's mass is seldom spread further
        least = tl.maximum(least, most - 48 / scale.rate)
    step, is_even = (
        (most - least) * (1 / row.tile.pivots),
        (least > float("-inf")) & (rounds < row.tile.even_rounds),
    )
    key_step = tl.maximum(((high >> 1) - (low >> 1)) // (row.tile.pivots // 2), 1)
    keys: tl.tuple = ()
    for p in tl.static_range(1, row.tile.pivots):
        key = tl.where(is_even, rows.key_of(least + step * p, row), low + key_step * p)
        keys += (tl.minimum(tl.maximum(key, low + 1), high - 1),)
    return keys + (high - 1,)  # noqa: RUF005, Triton has no starred items


@jit
def _narrow(
    row: Row, cut: Cut, bracket: tl.tuple, allowance: tl.tensor, scale: Scale, rounds: tl.tensor
) -> tl.tuple:
    low, high, below, upto = bracket
    keys = _pivots(row, low, high, scale, rounds)
    zeros = tl.zeros((row.tile.slots,), row.tile.wide if row.index_type == tl.int32 else tl.float64)
    pivots = [rows.value_of(key, row) for key in keys]
    tails = rows.walk(
        row, cut, _add_to_tails, _repeated(zeros, row.tile.pivots), (pivots, scale, tl.constexpr(0))
    )
    for p in tl.static_range(len(keys)):
        tail = tl.sum(tails[p].to(tl.float64))
        raises, lowers = (tail <= allowance) & (keys[p] < high), (tail > allowance) & (keys[p] < high)
        low, below = tl.where(raises, keys[p], low), tl.where(raises, tail, below)
        high, upto = tl.where(lowers, keys[p], high), tl.where(lowers, tail, upto)
    return low, high, below, upto


@jit
def _last_tie(row: Row, cut: Cut, value: tl.tensor, dropped: tl.tensor) -> tl.tensor:
    """The index of the last token at `value` that stays when so many are dropped. The first always does."""
    length: tl.constexpr = row.tile.slots * row.tile.steps * row.tile.run
    start = (row.size - 1) // length * length
    chosen, staying, flat = start * 0 - 1, tl.zeros((), tl.int32), rows.load(row, start)
    while (start >= 0) & (dropped >= 0):
        following = rows.load(row, tl.maximum(start - length, 0))
        ties = tl.sum((rows.tokens(flat, row, start, cut) == value).to(tl.int32))
        chosen = tl.where(ties > 0, start, chosen)
        staying = tl.where(ties > 0, tl.maximum(ties - dropped, 1).to(tl.int32), staying)
        dropped, start, flat = dropped - ties, start - length, following
    is_tie = rows.tokens(rows.load(row, tl.maximum(chosen, 0)), row, chosen, cut) == value
    within, last = rows.positions(row.tile), tl.zeros((), tl.int32)
    bit = length // 2
    while bit > 0:
        last += tl.where(tl.sum((is_tie & (within < last + bit)).to(tl.int32)) < staying, bit, 0)
        bit //= 2
    return tl.where(chosen < 0, row.size, chosen + last)


@jit
def find_cut(row: Row, cut: Cut, kept: tl.tensor, scale: Scale) -> Cut:
    """Of the tokens within `cut`, the best `kept`, or by mass, the fewest that have that share of it."""
    low, high = rows.key_of(rows.lowest(row), row), rows.key_of(rows.finite(-rows.lowest(row)), row) + 1
    below, upto, allowance = tl.zeros((), tl.float64), tl.zeros((), tl.float64), tl.zeros((), tl.float64)
    held, rest = _repeated(tl.full((row.tile.slots,), float("-inf"), row.tile.wide), row.tile.held), below
    rounds, collects, is_held = tl.zeros((), tl.int32), tl.full((), 1, tl.int1), tl.full((), 0, tl.int1)
    while ~is_held & (low + 1 < high):
        if collects:
            held, rest, level = _collect(row, cut, rows.value_of(high, row), scale)
            best = tl.max(held[0])
            if rounds == 0:
                upto = rest + _held_tail(held, best, scale)
                allowance = tl.maximum(upto - (intrinsics.product(upto, kept) if scale.by_mass else kept), 0)
            tail, key = rest + _held_tail(held, level, scale), _ceiling(level, row)
            high = tl.maximum(tl.minimum(high, _ceiling(best, row)), low + 1)
            is_held = (tail <= allowance) & (key < high) | (key <= low)
            raises, lowers = is_held & (key > low), ~is_held & (key < high)
            low, below = tl.where(raises, key, low), tl.where(raises, tail, below)
            high, upto = tl.where(lowers, key, high), tl.where(lowers, tail, upto)
            collects = tl.full((), 0, tl.int1)
        else:
            low, high, below, upto = _narrow(row, cut, (low, high, below, upto), allowance, scale, rounds)
            lightest = _measure(rows.value_of(low + 1, row), scale).to(tl.float64)
            collects = upto - below < lightest * row.tile.slots
        rounds += 1
    while low + 1 < high:
        middle = (low >> 1) + (high >> 1) + (low & high & 1)
        tail = rest + _held_tail(held, rows.value_of(middle, row), scale)
        low, below = tl.where(tail <= allowance, middle, low), tl.where(tail <= allowance, tail, below)
        high = tl.where(tail <= allowance, high, middle)

    value, last = rows.finite(rows.value_of(high, row)), row.size
    dropped = (allowance - below) / _measure(value, scale).to(tl.float64)
    if dropped >= 1:
        last = _last_tie(row, cut, value, intrinsics.smaller(dropped, row.size.to(tl.float64)).to(tl.int64))
    return rows.stricter(Cut(value, last), cut)


@jit
def _ceiling(value: tl.tensor, row: Row) -> tl.tensor:
    """The key of a token. An infinite one counts as a number that a narrower type does not have."""
    key = rows.key_of(value, row)
    return key + (rows.value_of(key, row) < value).to(tl.int64)
