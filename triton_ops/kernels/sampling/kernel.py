"""The kernels of `filter_logits` and `sample`. A program takes one row.

A draw needs no cut for top-p. It takes a token from all that are left, and the next pass weighs the tokens
that rank before it. If those have less than top-p of the mass, it stands. If not, neither it nor any after it
can be kept, and the same pass has given the masses for the next draw. So it takes 2 + log(1 / top_p) passes
on average.
"""

from typing import Any, NamedTuple

import triton.language as tl

from triton_ops._compat.language import jit
from triton_ops.kernels.common.axis import Axis, in_vectors, offsets
from triton_ops.kernels.common.conversion import convert, from_bits
from triton_ops.kernels.math import in_range
from triton_ops.kernels.sampling import row as rows
from triton_ops.kernels.sampling.row import Cut, Row, Tile
from triton_ops.kernels.sampling.selection import Scale, find_cut
from triton_ops.runtime.grid import program_id


class Places(NamedTuple):
    """Of the operands after the result and the logits, known at compile time. None for one that is absent."""

    seed: Any = None
    temperature: Any = None
    top_k: Any = None
    top_p: Any = None
    min_p: Any = None


class Args(NamedTuple):
    lanes: Axis
    size: Any
    stride: Any
    places: Places
    are_numbers: Any  # for each operand, known at compile time
    tile: Tile
    index_type: Any  # last: without a constant here, Triton 3.6 loses the nested ones in a loop


@jit
def _option(operands: tl.tuple, i: tl.constexpr, at: tl.tuple, default: tl.tensor, args: Args) -> tl.tensor:
    """In fp64."""
    if i is None:
        return default + tl.zeros((), tl.float64)
    elif args.are_numbers[i]:
        return from_bits(operands[i], tl.float64)
    else:
        return convert(tl.load(operands[i] + at[i]), tl.float64)


@jit
def _options(operands: tl.tuple, at: tl.tuple, args: Args) -> tl.tuple:
    temperature = _option(operands, args.places.temperature, at, 1, args)
    top_k = _option(operands, args.places.top_k, at, args.size, args)
    top_p = _option(operands, args.places.top_p, at, 1, args)
    min_p = _option(operands, args.places.min_p, at, 0, args)
    is_finite = temperature < float("inf")
    tl.device_assert((temperature >= 0) & is_finite, "triton_ops: temperature must be finite and at least 0")
    tl.device_assert(top_k >= 1, "triton_ops: top_k must be at least 1")
    tl.device_assert((top_p >= 0) & (top_p <= 1), "triton_ops: top_p must be between 0 and 1")
    tl.device_assert((min_p >= 0) & (min_p <= 1), "triton_ops: min_p must be between 0 and 1")
    return temperature, top_k, top_p, min_p


@jit
def rows_kernel(operands: tl.tuple, work: tl.constexpr, args: Args) -> None:
    """`work` is `filter_row` or `sample_row`."""
    at = offsets(program_id().to(args.index_type), args.lanes)
    size = args.size + tl.zeros((), args.index_type)
    # Assigned to a name, the row would lose its constants.
    work(
        operands,
        at,
        Row(operands[1] + at[1], size, args.stride, args.tile, tl.constexpr(args.index_type)),
        args,
    )


@jit
def _raise_peaks(state: tl.tuple, x: tl.tensor, start: tl.tensor, given: tl.tuple) -> tl.tuple:
    return tl.maximum(state[0], tl.max(x, 1)), state[1] | tl.max((x != x).to(tl.int32), 1)


@jit
def filter_row(operands: tl.tuple, at: tl.tuple, row: Row, args: Args) -> None:
    """The result is contiguous."""
    temperature, top_k, top_p, min_p = _options(operands, at, args)
    nothing = tl.full((args.tile.slots,), float("-inf"), args.tile.wide)
    peaks, has_nan = rows.walk(
        row, None, _raise_peaks, (nothing, tl.zeros(nothing.shape, tl.int32)), (at[0],)
    )
    peak, rate = rows.finite(tl.max(peaks)), rows.rate_of(temperature, args.tile.wide)
    is_ordered = (tl.max(has_nan) == 0) & (peak > float("-inf"))
    cut = rows.everything(row)
    if is_ordered:
        if args.places.top_k is not None:
            if top_k < row.size:
                cut = find_cut(row, cut, top_k, Scale(peak, rate, tl.constexpr(False)))
        if args.places.top_p is not None:
            if top_p < 1:
                cut = find_cut(row, cut, top_p, Scale(peak, rate, tl.constexpr(True)))
        if args.places.min_p is not None:
            cut = rows.stricter(cut, rows.at_least(min_p, peak, temperature, row))

    length: tl.constexpr = args.tile.slots * args.tile.steps * args.tile.run
    start, within = tl.zeros((), args.index_type), tl.arange(0, length)
    while start < row.size:
        x = rows.load(row, start)
        stays = ~is_ordered | rows.is_kept(rows.finite(convert(x, args.tile.wide)), within, start, cut)
        excluded = convert(rows.lowest(row), x.dtype)
        pointers = in_vectors(operands[0] + at[0] + start, within, args.tile.run)
        tl.store(pointers, tl.where(stays, x, excluded), rows.exists(within, row, start))
        start += length


@jit
def _survey(state: tl.tuple, x: tl.tensor, start: tl.tensor, given: tl.tuple) -> tl.tuple:
    """Each slot's peak, its mass relative to that, and the tile in which it first has it."""
    peak = tl.maximum(state[0], tl.max(x, 1))
    shift = in_range.shift_of(peak)
    added = tl.sum(rows.mass_of(x, shift[:, None], given[0]), 1)
    mass = state[1] * rows.mass_of(state[0], shift, given[0]) + added
    return peak, mass, tl.where(peak > state[0], start, state[2])


@jit
def _weigh(state: tl.tuple, x: tl.tensor, start: tl.tensor, given: tl.tuple) -> tl.tuple:
    return (state[0] + tl.sum(rows.mass_of(x, given[0], given[1]), 1).to(tl.float64),)


@jit
def _masses(row: Row, cut: Cut, peak: tl.tensor, rate: tl.tensor) -> tl.tensor:
    return rows.walk(row, cut, _weigh, (tl.zeros((row.tile.slots,), tl.float64),), (peak, rate))[0]


@jit
def _uniform(seed: tl.tensor, turn: tl.tensor) -> tl.tensor:
    """Inside (0, 1), by the SplitMix64 generator."""
    z = seed.to(tl.uint64) + (turn.to(tl.uint64) + 1) * tl.full((), 0x9E3779B97F4A7C15, tl.uint64)
    z = (z ^ (z >> 30)) * tl.full((), 0xBF58476D1CE4E5B9, tl.uint64)
    z = (z ^ (z >> 27)) * tl.full((), 0x94D049BB133111EB, tl.uint64)
    return (((z ^ (z >> 31)) >> 12).to(tl.float64) + 0.5) * 2.0**-52


@jit
def _pick(masses: tl.tensor, goal: tl.tensor) -> tl.tensor:
    """Where their running sum passes `goal`. However that is rounded, it is never at a mass of 0."""
    reached = (masses > 0) & (tl.cumsum(masses, 0) - masses <= goal)
    return tl.max(tl.where(reached, tl.arange(0, masses.shape[0]), -1))


@jit
def _draw(
    row: Row, cut: Cut, masses: tl.tensor, peak: tl.tensor, rate: tl.tensor, seed: tl.tensor, turn: tl.tensor
) -> tl.tensor:
    """First a slot, and then one of its tokens, which all threads read together. -1 if it has none."""
    tile: tl.constexpr = row.tile
    nth = tl.arange(0, tile.slots)
    slot = _pick(masses, _uniform(seed, 2 * turn) * tl.sum(masses))
    goal = _uniform(seed, 2 * turn + 1) * tl.sum(tl.where(nth == slot, masses, 0))
    start, token = tl.zeros((), row.index_type) + slot * tile.run, tl.full((), -1, row.index_type)
    within = nth // tile.run * (tile.slots * tile.run) + nth % tile.run
    while (start < row.size) & (goal >= 0):
        x = tl.load(row.start + (start + within) * row.stride, within < row.size - start, float("-inf"))
        x = convert(x, tile.wide)
        own = tl.where(rows.is_kept(x, within, start, cut), rows.mass_of(x, peak, rate), 0).to(tl.float64)
        picked = _pick(own, goal)
        found = start + picked // tile.run * (tile.slots * tile.run) + picked % tile.run
        token, goal = tl.where(picked >= 0, found, token), goal - tl.sum(own)
        start += tile.slots * tile.slots
    return token


@jit
def sample_row(operands: tl.tuple, at: tl.tuple, row: Row, args: Args) -> None:
    temperature, top_k, top_p, min_p = _options(operands, at, args)
    seed, rate = (
        tl.load(operands[args.places.seed] + at[args.places.seed]),
        rows.rate_of(temperature, args.tile.wide),
    )
    nothing = tl.full((args.tile.slots,), float("-inf"), args.tile.wide)
    state = nothing, tl.zeros_like(nothing), tl.zeros(nothing.shape, args.index_type)
    peaks, masses, starts = rows.walk(row, None, _survey, state, (rate,))
    peak = tl.max(peaks)
    masses = (masses * rows.mass_of(peaks, peak, rate)).to(tl.float64)
    total = tl.sum(masses)
    is_valid = total > 0  # each kind of bad row makes it NaN
    tl.device_assert(is_valid, "triton_ops: a row of logits has NaN or +inf, or none that is finite")

    token = tl.zeros((), args.index_type)
    if is_valid & ((temperature == 0) | (top_k == 1) | (top_p == 0)):
        token = tl.min(tl.where(peaks == peak, starts, row.size))
        is_peak = rows.tokens(rows.load(row, token), row, token, None) == peak
        token += tl.min(tl.where(is_peak, rows.positions(args.tile), 1 << 30))
    elif is_valid:
        cut, floor = rows.everything(row), rows.everything(row)
        if args.places.top_k is not None:
            if top_k < row.size:
                cut = find_cut(row, cut, top_k, Scale(peak, rate, tl.constexpr(False)))
                masses = _masses(row, cut, peak, rate)
                total = tl.sum(masses)
        if args.places.min_p is not None:
            floor = rows.at_least(min_p, peak, temperature, row)
        turn, stands = tl.zeros((), tl.int32), tl.full((), 0, tl.int1)
        while ~stands:
            token = _draw(row, cut, masses, peak, rate, seed, turn)
            if token >= 0:
                x = convert(tl.load(row.start + token * row.stride), args.tile.wide)
                stands = x >= floor.value
                if ~stands | (top_p < 1):
                    cut = rows.stricter(Cut(x, token - 1), floor)
                    masses = _masses(row, cut, peak, rate)
                    stands &= tl.sum(masses) < top_p * total
            turn += 1
    tl.store(operands[0] + at[0], token.to(tl.int64))
