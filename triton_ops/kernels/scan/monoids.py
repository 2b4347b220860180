"""What the scans compute. Each is three scalar functions over a state, and that state's identity.

- ``lift(*inputs, position, state_types)`` makes the state of one element.
- ``combine(*earlier, *later)`` joins two neighbouring runs.
- ``finish(*state, inputs, position)`` gives the outputs at one element.

Optionally ``advance(*state, *inputs)`` adds one element, where that is much cheaper than `combine`.

A monoid may instead work on whole segments, and then has no `lift` or `finish`. See `Segmentwise`.
"""

import math
from typing import Any, NamedTuple

import torch
import triton.language as tl

from triton_ops._compat.language import jit
from triton_ops.kernels.common import conversion, lookback, states
from triton_ops.kernels.common.states import POSITION, accumulator
from triton_ops.kernels.math import extended, intrinsics


class Segmentwise(NamedTuple):
    """Functions of `steps`: the inputs of each element of a segment, in the order of the scan.

    - ``total(steps, form, state_types)`` gives the segment's state.
    - ``results(before, steps, form, exclusive)`` gives each element's outputs, and the state after them.

    The quick ones give, in a last value, where they are sure. The kernel goes over the other segments again
    with the first two, and reads their inputs anew. A quick result may leave out trailing outputs.
    """

    total: Any = None
    results: Any = None
    options: Any = None  # constants for them
    quick_total: Any = None
    quick_results: Any = None


class Workspace(NamedTuple):
    """How a state passes between programs."""

    parts: tuple[torch.dtype, ...] = ()  # as which it takes up room, if not as itself
    to_words: Any = lookback.to_words
    from_words: Any = lookback.from_words


class Monoid(NamedTuple):
    lift: Any
    combine: Any
    finish: Any
    state: tuple[torch.dtype, ...]
    identity: tuple[float, ...]
    advance: Any = None
    costly: bool = False  # bound by arithmetic, so many threads serve it better than large tiles
    padding: tuple[float, ...] = ()  # inputs that add nothing before a run's first element, where not 0
    long_segments: bool = False  # a step costs much less than `combine`
    crowded: bool = False  # along rows it takes a few more registers than four programs can have
    segmentwise: Segmentwise = Segmentwise()
    start: Any = None  # from each lane's initial value, which is a last operand, to its state
    workspace: Workspace = Workspace()


@jit
def _itself(x: tl.tensor, position: tl.tensor, types: tl.tuple) -> tl.tuple:
    return (conversion.convert(x, types[0]),)


@jit
def _the_state(x: tl.tensor, inputs: tl.tuple, position: tl.tensor) -> tl.tuple:
    return (x,)


def total(dtype: torch.dtype) -> Monoid:
    return Monoid(_itself, states.add, _the_state, (accumulator(dtype),), (0,))


# A float product is an extended number. A run's product may overflow where no prefix does, as in
# [0, 1e30, 1e30], and would then turn the prefix 0 into NaN.


@jit
def _split_exponent(x: tl.tensor, position: tl.tensor, types: tl.tuple) -> tl.tuple:
    return extended.split_factor(conversion.convert(x, types[0]))


@jit
def _times_element(a: tl.tensor, a_exponent: tl.tensor, x: tl.tensor) -> tl.tuple:
    b, b_exponent = _split_exponent(x, None, (a.dtype,))
    return a * b, a_exponent + b_exponent


@jit
def _multiply_split(a: tl.tensor, a_exponent: tl.tensor, b: tl.tensor, b_exponent: tl.tensor) -> tl.tuple:
    return extended.normalized(a * b, a_exponent + b_exponent)


@jit
def _join_exponent(x: tl.tensor, exponent: tl.tensor, inputs: tl.tuple, position: tl.tensor) -> tl.tuple:
    return (extended.join(x, exponent),)


@jit
def _store_exponent(x: tl.tensor, exponent: tl.tensor, inputs: tl.tuple, position: tl.tensor) -> tl.tuple:
    return extended.to_stored(x, exponent)


def product(dtype: torch.dtype) -> Monoid:
    """The padding is a float, as the interpreter cannot make a bf16 of an integer."""
    if dtype.is_floating_point:
        state = (accumulator(dtype), torch.int32)
        advance = None if dtype == torch.float64 else _times_element  # its larger tiles would spill
        monoid = Monoid(_split_exponent, _multiply_split, _join_exponent, state, (1, 0), advance)
        return monoid._replace(padding=(1.0,), long_segments=advance is not None)
    return Monoid(_itself, states.multiply, _the_state, (accumulator(dtype),), (1,), padding=(1.0,))


def stored_product(dtype: torch.dtype) -> Monoid:
    return product(dtype)._replace(finish=_store_exponent)


# A sum of exponentials is exp(peak) * (1 + rest). Leaving the 1 out keeps results near 0 accurate.


@jit
def _as_peak(x: tl.tensor, position: tl.tensor, types: tl.tuple) -> tl.tuple:
    return conversion.convert(x, types[0]), tl.full(x.shape, 0, types[1])


@jit
def _ratio(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """exp(lower - higher), also for two equal infinities."""
    distance = tl.where(a == b, 0, tl.abs(a - b))
    if a.dtype == tl.float32:  # the quick form adds about as much error as the subtraction did
        return tl.exp2(distance * -1.4426950408889634)
    else:
        return intrinsics.exp(-distance)


@jit
def _add_exponentials(a: tl.tensor, a_rest: tl.tensor, b: tl.tensor, b_rest: tl.tensor) -> tl.tuple:
    ratio = _ratio(a, b)
    rest = tl.where(a > b, a_rest, b_rest) + (ratio * tl.where(a > b, b_rest, a_rest) + ratio)
    return states.greater(a, b)[0], rest


@jit
def _logarithm(peak: tl.tensor, rest: tl.tensor, inputs: tl.tuple, position: tl.tensor) -> tl.tuple:
    return (peak + intrinsics.unary(rest, "log1p"),)


@jit
def _coarse_logarithm(peak: tl.tensor, rest: tl.tensor, inputs: tl.tuple, position: tl.tensor) -> tl.tuple:
    series = rest * intrinsics.polynomial(rest, (1.0, -0.5, 0.33333334))  # the quick form's error is absolute
    return (peak + tl.where(rest < 2.0**-6, series, intrinsics.quick_log2(1 + rest) * 0.6931472),)


@jit
def _log_of_inverse(peak: tl.tensor, rest: tl.tensor, inputs: tl.tuple, position: tl.tensor) -> tl.tuple:
    return (intrinsics.quick_log2(1 + rest) * -0.6931471805599453 - peak,)


def log_sum_exp(dtype: torch.dtype) -> Monoid:
    finish = _coarse_logarithm if dtype.itemsize == 2 else _logarithm
    state, nothing = (accumulator(dtype),) * 2, (-math.inf, 0)
    return Monoid(_as_peak, _add_exponentials, finish, state, nothing, costly=True, padding=(-math.inf,))


def log_weights(dtype: torch.dtype) -> Monoid:
    """Minus `log_sum_exp`, for use as an exponent: results near 0 have no more digits than others."""
    return log_sum_exp(dtype)._replace(finish=_log_of_inverse)


@jit
def _peak_and_sum(peak: tl.tensor, rest: tl.tensor, inputs: tl.tuple, position: tl.tensor) -> tl.tuple:
    return peak, 1 + rest


def softmax_statistics(dtype: torch.dtype) -> Monoid:
    """The largest input so far, and the sum of ``exp(input - that)``."""
    return log_sum_exp(dtype)._replace(finish=_peak_and_sum)


@jit
def _with_position(x: tl.tensor, position: tl.tensor, types: tl.tuple) -> tl.tuple:
    return conversion.convert(x, types[0]), position


@jit
def _greater(a: tl.tensor, a_at: tl.tensor, b: tl.tensor, b_at: tl.tensor) -> tl.tuple:
    later = ((b >= a) | (b != b)) & (b_at >= 0)  # as in eager, ties and further NaNs move the index on
    return tl.where(later, b, a), tl.where(later, b_at, a_at)


@jit
def _lesser(a: tl.tensor, a_at: tl.tensor, b: tl.tensor, b_at: tl.tensor) -> tl.tuple:
    later = ((b <= a) | (b != b)) & (b_at >= 0)
    return tl.where(later, b, a), tl.where(later, b_at, a_at)


@jit
def _both(x: tl.tensor, at: tl.tensor, inputs: tl.tuple, position: tl.tensor) -> tl.tuple:
    return x, at


def extremum(dtype: torch.dtype, *, largest: bool) -> Monoid:
    wide = accumulator(dtype)
    combine = _greater if largest else _lesser
    return Monoid(_with_position, combine, _both, (wide, POSITION), (states.worst_value(wide, largest), -1))


# The indices of cummax and cummin form runs, each of which starts at the position that it names.


@jit
def _keyed_if_first(x: tl.tensor, key: tl.tensor, position: tl.tensor, types: tl.tuple) -> tl.tuple:
    return tl.where(key == position, conversion.convert(x, types[0]), 0), key.to(types[1])


@jit
def add_within_run(a: tl.tensor, a_key: tl.tensor, b: tl.tensor, b_key: tl.tensor) -> tl.tuple:
    return tl.where((a_key == b_key) | (b_key < 0), a + b, b), tl.where(b_key < 0, a_key, b_key)


@jit
def _first_part(x: tl.tensor, other: tl.tensor, inputs: tl.tuple, position: tl.tensor) -> tl.tuple:
    return (x,)


def run_starts(dtype: torch.dtype) -> Monoid:
    """Of (x, indices): spreads each run's first element over it."""
    state = (accumulator(dtype), POSITION)
    return Monoid(_keyed_if_first, add_within_run, _first_part, state, (0, -1), padding=(0, -1))
