"""The monoids of ``h[t] = a[t] * h[t - 1] + b[t]``, and of the derivatives that are such recurrences.

A run is its last state from h = 0, and its gain. Both are extended numbers, as either may leave the range
and come back. A segment is first tried in plain floats, which take far fewer instructions.

The inputs are (a, b), or (a, factor, b). The factor's stored exponent may follow, and then a second term.
"""

from typing import Any, NamedTuple

import torch
import triton.language as tl

from triton_ops._compat.language import jit
from triton_ops.kernels.common.conversion import convert
from triton_ops.kernels.common.states import accumulator
from triton_ops.kernels.math import extended, in_range
from triton_ops.kernels.scan.monoids import Monoid, Segmentwise


class Recurrence(NamedTuple):
    """All of it is known at compile time."""

    absorbs: Any = True  # 0 times anything is 0: in a derivative, what is cut off has no say
    adjoint: Any = False  # h[t] = a[t - 1] * h[t - 1] + b[t], as an exclusive scan of a * h
    tangent: Any = False  # the factor applies to b, and not to the result
    both: Any = False  # the result without the factor is a second output
    stored: Any = False  # the outputs are a stored extended number
    dense: Any = False  # no stored factor is an ordinary float
    packs: Any = (False, False)  # of `both`, whether each is stored as by `in_range.pack_sums`


@jit
def _compose(first: tl.tuple, then: tl.tuple, absorbs: tl.constexpr) -> tl.tuple:
    h, gain = (first[0], first[1]), (then[2], then[3])
    carried = extended.times(h, gain, absorbs)
    if not absorbs:  # the NaN of an infinite gain times 0 is in the later state already, if it is due
        carried = tl.where(h[0] == 0, 0, carried[0]), carried[1]
    h = extended.normalized(*extended.plus(carried, (then[0], then[1])))
    gain = extended.normalized(*extended.times((first[2], first[3]), gain, absorbs))
    return h[0], h[1], gain[0], gain[1]


@jit
def _combine(
    h: tl.tensor,
    h_exponent: tl.tensor,
    gain: tl.tensor,
    gain_exponent: tl.tensor,
    next_h: tl.tensor,
    next_h_exponent: tl.tensor,
    next_gain: tl.tensor,
    next_gain_exponent: tl.tensor,
) -> tl.tuple:
    then = next_h, next_h_exponent, next_gain, next_gain_exponent
    return _compose((h, h_exponent, gain, gain_exponent), then, False)


@jit
def _combine_absorbing(
    h: tl.tensor,
    h_exponent: tl.tensor,
    gain: tl.tensor,
    gain_exponent: tl.tensor,
    next_h: tl.tensor,
    next_h_exponent: tl.tensor,
    next_gain: tl.tensor,
    next_gain_exponent: tl.tensor,
) -> tl.tuple:
    then = next_h, next_h_exponent, next_gain, next_gain_exponent
    return _compose((h, h_exponent, gain, gain_exponent), then, True)


@jit
def _factor(inputs: tl.tuple, dtype: tl.constexpr) -> tl.tuple:
    if len(inputs) > 3:
        return extended.from_stored(inputs[1], inputs[3])
    else:
        return extended.split(convert(inputs[1], dtype))


@jit
def _step(h: tl.tuple, inputs: tl.tuple, options: Recurrence, exclusive: tl.constexpr) -> tl.tuple:
    """The next state, the element's own result, and its gain."""
    dtype: tl.constexpr = h[0].dtype
    a = extended.split(convert(inputs[0], dtype))
    b = extended.split(convert(inputs[2 if len(inputs) > 2 else 1], dtype))
    if options.tangent:
        b = extended.times(_factor(inputs, dtype), b, options.absorbs)
        if len(inputs) > 4:
            b = extended.plus(b, extended.split(convert(inputs[4], dtype)))
    if options.adjoint:
        own = extended.plus(h, b)
        after = extended.times(a, own, options.absorbs)
    else:
        after = extended.plus(extended.times(a, h, options.absorbs), b)
        own = h if exclusive else after
    return after, own, a


@jit
def _total(steps: tl.tuple, options: Recurrence, types: tl.tuple) -> tl.tuple:
    zeros = tl.zeros(steps[0][0].shape, tl.int32)
    h = extended.as_term(zeros.to(types[0]), zeros)
    gain = h[0] + 1, zeros
    for k in tl.static_range(len(steps)):
        h, _, a = _step(h, steps[k], options, False)
        gain = extended.times(gain, a, options.absorbs)
    h, gain = extended.normalized(*h), extended.normalized(*gain)
    return h[0], h[1], gain[0], gain[1]


@jit
def _joined(x: tl.tuple, packs: tl.constexpr) -> tl.tensor:
    if packs:
        return in_range.pack_terms(extended.join(*x), extended.join(x[0], x[1] - 32))
    else:
        return extended.join(*x)


@jit
def _results(before: tl.tuple, steps: tl.tuple, options: Recurrence, exclusive: tl.constexpr) -> tl.tuple:
    h = before[0], before[1]
    results: tl.tuple = ()
    for k in tl.static_range(len(steps)):
        h, own, _ = _step(h, steps[k], options, exclusive)
        if options.stored:
            results += (extended.to_stored(*own),)
        elif options.tangent or len(steps[k]) == 2:
            results += ((extended.join(*own),),)
        else:
            scaled = extended.times(own, _factor(steps[k], h[0].dtype), not options.both)
            scaled = _joined(scaled, options.packs[0])
            results += ((scaled, _joined(own, options.packs[1])) if options.both else (scaled,),)
    h = extended.normalized(*h)
    return results, (h[0], h[1], before[2], before[3])


# The try in plain floats. An overflow lasts to the end of the segment, as an infinity or NaN. An underflow is
# judged by a state's size, the sum of its terms' magnitudes, so that the state itself may cancel to 0.


@jit
def _operand(inputs: tl.tuple, i: tl.constexpr, like: tl.tensor) -> tl.tensor:
    return convert(inputs[i if len(inputs) > i else 1], like.dtype)


@jit
def _advance(h: tl.tensor, a: tl.tensor, b: tl.tensor, options: Recurrence) -> tl.tensor:
    return a * (h + b) if options.adjoint else a * h + b


@jit
def _least_normal(like: tl.tensor) -> tl.tensor:
    return tl.full((), 2.0 ** (1 - like.dtype.exponent_bias), like.dtype)


@jit
def _gain(steps: tl.tuple, like: tl.tensor) -> tl.tuple:
    gain, exponent = tl.full(like.shape, 1, tl.float64), tl.zeros(like.shape, tl.int32)
    for k in tl.static_range(len(steps)):
        a = _operand(steps[k], 0, like)
        if a.dtype == tl.float64:
            a, own = extended.split_factor(a)
            exponent += own
        gain *= a.to(tl.float64)
        if k == len(steps) - 1 or (k % 6 == 5 and a.dtype == tl.float32):  # fp64 has room for six of those
            gain, exponent = extended.normalized(gain, exponent)
    return extended.as_term(gain.to(like.dtype), exponent)


@jit
def _quick_total(steps: tl.tuple, options: Recurrence, types: tl.tuple) -> tl.tuple:
    h = tl.zeros(steps[0][0].shape, types[0])
    size, alive, roundings, terms = h, h, h, h
    for k in tl.static_range(len(steps)):
        a, b = _operand(steps[k], 0, h), _operand(steps[k], 2, h)
        h, a, b = _advance(h, a, b, options), tl.abs(a), tl.abs(b)
        size, roundings, terms = _advance(size, a, b, options), a * roundings + 1, terms + b
        # It is positive where the size would be, if that could not underflow.
        alive = tl.minimum(alive + b, a) if options.adjoint else tl.minimum(alive, a) + b
    sure = (size < float("inf")) & ((size >= roundings * _least_normal(h)) | (alive == 0))
    gain, h = _gain(steps, h), extended.split(h)
    if not options.absorbs:  # nothing ends a NaN
        sure |= (terms != terms) | (gain[0] != gain[0])
    return (h[0], h[1], gain[0], gain[1]), sure


@jit
def _quick_states(
    before: tl.tuple, steps: tl.tuple, options: Recurrence, exclusive: tl.constexpr
) -> tl.tuple:
    """As the results. An underflow then does no harm unless a gain magnifies it."""
    h = extended.join(before[0], before[1])
    least, terms, steepest = tl.where(before[0] == 0, 1, tl.abs(h)), tl.abs(before[0]), tl.zeros_like(h)
    results: tl.tuple = ()
    for k in tl.static_range(len(steps)):
        a, b = _operand(steps[k], 0, h), _operand(steps[k], 2, h)
        results += ((h if exclusive else a * h + b,),)
        h = a * h + b
        least, steepest = tl.minimum(least, tl.abs(h)), tl.maximum(steepest, tl.abs(a))
        terms += tl.abs(b)
    sure = (tl.abs(h) < float("inf")) & ((steepest <= 1) | (least >= _least_normal(h)) | (terms == 0))
    if not options.absorbs:  # nothing ends an infinity or a NaN
        sure |= ~extended.is_ordinary(before[0])
    return results, sure


@jit
def _quick_factors(
    before: tl.tuple, steps: tl.tuple, options: Recurrence, exclusive: tl.constexpr
) -> tl.tuple:
    """The states are to be multiplied, here or in a later pass, so tiny ones need their digits too."""
    h = extended.join(before[0], before[1])
    size, steepest, largest = tl.abs(h), tl.zeros_like(h), tl.zeros_like(h)
    starts_tiny = (size < _least_normal(h)) & (before[0] != 0)
    # From further down, no ordinary factor brings a state back.
    underflows = starts_tiny & (before[1] > -h.dtype.exponent_bias - h.dtype.fp_mantissa_width)
    peak = size
    results: tl.tuple = ()
    for k in tl.static_range(len(steps)):
        a, b = _operand(steps[k], 0, h), _operand(steps[k], 2, h)
        own = h + b if options.adjoint else h if exclusive else a * h + b
        if options.stored:
            results += ((own,),)
        else:
            factor = _operand(steps[k], 1, h)
            if options.dense:
                mantissa, exponent = extended.from_dense(factor, steps[k][3])
                own_mantissa, own_exponent = extended.split_factor(own)
                scaled = extended.join(own_mantissa * mantissa, own_exponent + exponent)
                factor = extended.join(mantissa, exponent)
            else:
                scaled = own * factor
            results += ((scaled, own) if options.both else (tl.where(own == 0, 0, scaled),),)
            largest = tl.maximum(largest, tl.abs(factor))
        h, a, b = _advance(h, a, b, options), tl.abs(a), tl.abs(b)
        alive = tl.minimum(size + b if options.adjoint else size, a) > 0
        peak, steepest = tl.maximum(peak, size + b), tl.maximum(steepest, a)
        size = _advance(size, a, b, options)
        underflows |= alive & (size < _least_normal(h))
    sure, exact = extended.is_ordinary(size), ~(underflows | starts_tiny)
    if options.stored:
        return results, sure & exact & extended.is_ordinary(peak)
    else:
        if options.packs[0] or options.packs[1]:
            sure &= in_range.packs_as_itself(peak * tl.maximum(largest, 1))
        harmless = (steepest <= 1) & ((largest <= 1) | ~underflows)
        return results, sure & tl.where(
            extended.is_ordinary(largest), exact | harmless, exact & options.dense
        )


@jit
def _start(initial: tl.tensor) -> tl.tuple:
    h = extended.normalized(*extended.split(initial))
    return h[0], h[1], tl.full(initial.shape, 1, initial.dtype), tl.zeros_like(h[1])


def recurrence(
    dtype: torch.dtype, options: Recurrence, *, quick: bool = True, initial: bool = False
) -> Monoid:
    """Only an adjoint with a factor, or a recurrence without one, can be `quick`."""
    results = _quick_factors if options.adjoint or options.stored else _quick_states
    tries = (_quick_total, results) if quick else ()
    return Monoid(
        lift=None,
        combine=_combine_absorbing if options.absorbs else _combine,
        finish=None,
        state=(accumulator(dtype), torch.int32) * 2,
        identity=(0, -(1 << 29), 1, 0),
        costly=options.both or options.dense or not quick,
        segmentwise=Segmentwise(_total, _results, options, *tries),
        long_segments=quick,
        crowded=quick and not (options.adjoint or options.stored),
        padding=(1,) if initial else (),
        start=_start if initial else None,
    )
