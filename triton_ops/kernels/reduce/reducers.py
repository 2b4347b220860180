"""What the reductions compute. Each is three functions over a state, and that state's identity.

- ``lift(x, position, state_types, number)`` makes the state of one element.
- ``absorb(state, block, rule, local, number)`` adds each row of `block` to `state`, in any order.
- ``finish(*state, number)`` gives the outputs.

`number` is the reducer's one run-time argument, in fp64. `local` says that a thread holds a whole row.
"""

import math
from typing import Any, NamedTuple

import torch
import triton.language as tl

from triton_ops import dtypes
from triton_ops._compat import language
from triton_ops._compat.language import jit
from triton_ops.kernels.common import conversion, states
from triton_ops.kernels.common.states import POSITION, accumulator
from triton_ops.kernels.math import exponents, in_range, intrinsics


class Reducer(NamedTuple):
    lift: Any
    absorb: Any
    rule: Any  # a function that `absorb` is built on
    finish: Any
    state: tuple[torch.dtype, ...]
    identity: tuple[Any, ...]  # POSITION stands for one that is after all others
    reads_as: torch.dtype  # the input is converted to this first
    number: float = 0
    costly: bool = False  # bound by arithmetic and registers


@jit
def itself(x: tl.tensor, position: tl.tensor, types: tl.tuple, number: tl.tensor) -> tl.tuple:
    return (conversion.convert(x, types[0]),)


@jit
def the_state(x: tl.tensor, number: tl.tensor) -> tl.tuple:
    return (x,)


@jit
def absorb_pairwise(
    state: tl.tuple, block: tl.tuple, combine: tl.constexpr, local: tl.constexpr, number: tl.tensor
) -> tl.tuple:
    """The block's types may be narrower than the state's."""
    return combine(*state, *states.fold(block, combine, local))


@jit
def _as_int32(x: tl.tensor, position: tl.tensor, types: tl.tuple, number: tl.tensor) -> tl.tuple:
    return (x.to(tl.int32),)


def _before_arithmetic(source: torch.dtype, result: torch.dtype) -> torch.dtype:
    """As in eager, the result's type applies to the input. Integers get the same low bits without."""
    return source if dtypes.is_integral(source) and result in dtypes.INTEGERS else result


@jit
def _twice(x: tl.tensor, position: tl.tensor, types: tl.tuple, number: tl.tensor) -> tl.tuple:
    x = conversion.convert(x, types[0])
    return x, in_range.shrunk(x)


@jit
def _unpacked(x: tl.tensor, position: tl.tensor, types: tl.tuple, number: tl.tensor) -> tl.tuple:
    return in_range.unpack_sums(x)


@jit
def _either_sum(plain: tl.tensor, small: tl.tensor, number: tl.tensor) -> tl.tuple:
    return (in_range.either_sum(plain, small),)


def plain_total(source: torch.dtype, result: torch.dtype) -> Reducer:
    """For terms whose partial sums cannot overflow before the result does."""
    reads_as = _before_arithmetic(source, result)
    state = accumulator(result) if result.is_floating_point else torch.int64
    small = dtypes.is_integral(reads_as) and reads_as.itemsize <= 2  # a thread's share then fits 32 bits
    return Reducer(
        _as_int32 if small else itself, absorb_pairwise, states.add, the_state, (state,), (0,), reads_as
    )


def may_overflow(source: torch.dtype, result: torch.dtype) -> bool:
    """Whether a partial sum may."""
    return result.is_floating_point and all(
        dtypes.fills_range(x, accumulator(result)) for x in (source, result)
    )


def total(source: torch.dtype, result: torch.dtype) -> Reducer:
    if not may_overflow(source, result):
        return plain_total(source, result)
    wide = accumulator(result)
    return Reducer(_twice, absorb_pairwise, states.add_pairs, _either_sum, (wide, wide), (0, 0), result)


def packed_total(dtype: torch.dtype) -> Reducer:
    """Of partial sums from `in_range.pack_sums`."""
    return total(dtype, dtype)._replace(lift=_unpacked)


@jit
def _average(x: tl.tensor, count: tl.tensor) -> tl.tuple:
    return (intrinsics.divide(x, tl.broadcast_to(count.to(x.dtype), x.shape)),)


@jit
def _either_average(plain: tl.tensor, small: tl.tensor, count: tl.tensor) -> tl.tuple:
    """A mean of finite terms is finite, however their sum was rounded."""
    most: tl.constexpr = (2 - 2.0**-small.dtype.fp_mantissa_width) * 2.0 ** (small.dtype.exponent_bias - 64)
    (mean,) = _average(small, count)
    limit = tl.full(mean.shape, most, mean.dtype)
    mean = tl.where(in_range.is_finite(mean), tl.minimum(tl.maximum(mean, -limit), limit), mean)
    return (in_range.either_sum(_average(plain, count)[0], mean),)


def mean(source: torch.dtype, result: torch.dtype, count: int) -> Reducer:
    finish = _either_average if may_overflow(source, result) else _average
    return total(source, result)._replace(finish=finish, number=count)


@jit
def _split(x: tl.tensor, position: tl.tensor, types: tl.tuple, number: tl.tensor) -> tl.tuple:
    return exponents.split(conversion.convert(x, types[0]))


@jit
def _as_double(x: tl.tensor, position: tl.tensor, types: tl.tuple, number: tl.tensor) -> tl.tuple:
    return conversion.convert(x, types[0]), tl.zeros(x.shape, tl.int32)


@jit
def _absorb_factors(
    state: tl.tuple, block: tl.tuple, rule: tl.constexpr, local: tl.constexpr, number: tl.tensor
) -> tl.tuple:
    """fp64 holds the product of four fp32 numbers or of 1,000 mantissas, and each factor is one of those."""
    factors = (block[0],)
    if local:
        for _ in tl.static_range(2):
            if factors[0].shape[1] > 1:
                factors = states.halve(factors, states.multiply)
    mantissas, shifts = exponents.split_quickly(factors[0])
    product, shift = exponents.split_quickly(state[0] * states.fold((mantissas,), states.multiply, local)[0])
    (given,) = states.fold((block[1],), states.add, local)
    (found,) = states.fold((shifts,), states.add, local)
    return product, state[1] + (given + found + shift)


@jit
def _join(x: tl.tensor, exponent: tl.tensor, number: tl.tensor) -> tl.tuple:
    return (exponents.join(x, exponent),)


def product(source: torch.dtype, result: torch.dtype) -> Reducer:
    """Floats keep their exponent apart, so that the order of the factors cannot make a product overflow."""
    if result.is_floating_point:
        lift = _split if source == result == torch.float64 else _as_double
        return Reducer(lift, _absorb_factors, None, _join, (torch.float64, torch.int64), (1, 0), result)
    state, reads_as = accumulator(result), _before_arithmetic(source, result)
    return Reducer(itself, absorb_pairwise, states.multiply, the_state, (state,), (1,), reads_as)


# A gradient needs the product of the other factors, so zeros, infinities and NaN are only counted.
# Each kind has two bits in a counter: the low one for at least one, the high one for more.


@jit
def special_kind(x: tl.tensor) -> tl.tensor:
    """The counter of one factor."""
    return tl.where(x == 0, 1, tl.where(tl.abs(x) < float("inf"), 0, tl.where(x == x, 4, 16)))


@jit
def ordinary_part(x: tl.tensor) -> tl.tensor:
    """A factor, or the sign of one that is counted."""
    return tl.where((x != 0) & (tl.abs(x) < float("inf")), x, tl.where(x < 0, -1, 1))


@jit
def _add_counters(a: tl.tensor, b: tl.tensor) -> tl.tuple:
    return (a | b | (a & b & 21) << 1,)


@jit
def _specials_apart(x: tl.tensor, position: tl.tensor, types: tl.tuple, number: tl.tensor) -> tl.tuple:
    if x.dtype == tl.float64:
        factor, exponent = _split(ordinary_part(x), position, types, number)
    else:
        factor, exponent = _as_double(ordinary_part(x), position, types, number)
    return factor, exponent, special_kind(x)


@jit
def _absorb_and_count(
    state: tl.tuple, block: tl.tuple, rule: tl.constexpr, local: tl.constexpr, number: tl.tensor
) -> tl.tuple:
    product, exponent = _absorb_factors(state, block, rule, local, number)
    return product, exponent, _add_counters(state[2], *states.fold((block[2],), _add_counters, local))[0]


@jit
def _join_and_count(x: tl.tensor, exponent: tl.tensor, counter: tl.tensor, number: tl.tensor) -> tl.tuple:
    joined = exponents.clamp(exponent, -700, 700)
    counts = counter ^ (counter >> 1 & 21)
    return exponents.join(x, joined), exponents.clamp(exponent - joined, -4000, 4000) << 6 | counts


def nonzero_product(dtype: torch.dtype) -> Reducer:
    """The product of the `ordinary_part`s, held within 2**±701, and an integer that tells the rest.

    From the lowest up, two bits each count the zeros, infinities and NaNs as far as 2. What the product
    lacks of its exponent follows.
    """
    state, reads_as = (torch.float64, torch.int64, torch.int32), torch.promote_types(dtype, torch.float32)
    return Reducer(_specials_apart, _absorb_and_count, None, _join_and_count, state, (1, 0, 0), reads_as)


def extremum(dtype: torch.dtype, *, largest: bool) -> Reducer:
    wide = accumulator(dtype)
    pick = states.greater if largest else states.lesser
    return Reducer(
        itself, absorb_pairwise, pick, the_state, (wide,), (states.worst_value(wide, largest),), dtype
    )


def logical(*, any_suffices: bool) -> Reducer:
    return extremum(torch.bool, largest=any_suffices)._replace(identity=(int(not any_suffices),))


@jit
def _with_position(x: tl.tensor, position: tl.tensor, types: tl.tuple, number: tl.tensor) -> tl.tuple:
    return conversion.convert(x, types[0]), position


@jit
def _if_best(x: tl.tensor, position: tl.tensor, best: tl.tensor) -> tl.tensor:
    return tl.where((x == best) | (x != x), position, position.dtype.get_int_max_value())


@jit
def _absorb_first_best(
    state: tl.tuple, block: tl.tuple, pick: tl.constexpr, local: tl.constexpr, number: tl.tensor
) -> tl.tuple:
    (best,) = pick(state[0], *states.fold((block[0],), pick, local))
    (first,) = states.fold((_if_best(block[0], block[1], best[:, None]),), states.lesser, local)
    return best, tl.minimum(first, _if_best(state[0], state[1], best))


@jit
def _both(x: tl.tensor, position: tl.tensor, number: tl.tensor) -> tl.tuple:
    return x, position


@jit
def _the_position(x: tl.tensor, position: tl.tensor, number: tl.tensor) -> tl.tuple:
    return (position,)


def first_extremum(dtype: torch.dtype, *, largest: bool, with_value: bool) -> Reducer:
    """As in eager, NaN beats every number, and the lowest position wins a tie."""
    plain = extremum(dtype, largest=largest)
    return plain._replace(
        lift=_with_position,
        absorb=_absorb_first_best,
        finish=_both if with_value else _the_position,
        state=(*plain.state, POSITION),
        identity=(*plain.identity, POSITION),
    )


@jit
def _share(log2_ratio: tl.tensor) -> tl.tensor:
    """Two equal infinities give NaN, which the GPU's minimum drops."""
    if language.INTERPRETING:
        return intrinsics.quick_exp2(tl.where(log2_ratio < 0, log2_ratio, 0))
    else:
        return intrinsics.quick_exp2(tl.minimum(log2_ratio, 0.0))


@jit
def absorb_scaled(
    state: tl.tuple, block: tl.tuple, log2_ratio: tl.constexpr, local: tl.constexpr, number: tl.tensor
) -> tl.tuple:
    """For a sum of terms that grow with a key. A state is the largest key, and the sum over its term."""
    (peak,) = states.greater(state[0], *states.fold((block[0],), states.greater, local))
    terms = block[1] * _share(log2_ratio(block[0], peak[:, None], number))
    added = states.total(terms, local)
    return peak, state[1] * _share(log2_ratio(state[0], peak, number)) + added


@jit
def one_term(x: tl.tensor, position: tl.tensor, types: tl.tuple, number: tl.tensor) -> tl.tuple:
    return conversion.convert(x, types[0]), tl.full(x.shape, 1, types[1])


@jit
def _exponential_ratio(x: tl.tensor, peak: tl.tensor, number: tl.tensor) -> tl.tensor:
    return (x - peak) * tl.full((), 1.4426950408889634, x.dtype)


@jit
def _logarithm(peak: tl.tensor, scaled: tl.tensor, number: tl.tensor) -> tl.tuple:
    return (peak + tl.log(scaled),)


@jit
def _logarithm_and_stats(peak: tl.tensor, scaled: tl.tensor, number: tl.tensor) -> tl.tuple:
    return peak + tl.log(scaled), peak, intrinsics.reciprocal(scaled)


def log_sum_exp(source: torch.dtype, result: torch.dtype, *, with_stats: bool = False) -> Reducer:
    """The stats are the peak, and the factor that takes exp(x - peak) to the derivative."""
    wide, finish = (
        accumulator(torch.promote_types(source, result)),
        _logarithm_and_stats if with_stats else _logarithm,
    )
    return Reducer(one_term, absorb_scaled, _exponential_ratio, finish, (wide, wide), (-math.inf, 0), wide)
