"""The normalisers of softmax and its gradients. Their variant is log_softmax."""

import math

import triton.language as tl

from triton_ops._compat import jit
from triton_ops.kernels import in_range, maths
from triton_ops.kernels.normalise import Form, Roles
from triton_ops.kernels.normalisers import Normaliser, Registers, merge_sums, row_sums


@jit
def _shift(peak: tl.tensor) -> tl.tensor:
    """A piece may be all -inf in a row that is not."""
    return tl.where(peak == float("-inf"), 0, peak)[:, None]


@jit
def _term(x: tl.tensor, coarse: tl.constexpr) -> tl.tensor:
    """exp(x). With `coarse` it is 256 times that, so that the quick form's flush to 0 loses no bfloat16."""
    return maths.quick_exp2(x * 1.4426950408889634 + 8) if coarse else maths.exp(x)


@jit
def _peak_and_total(
    inputs: tl.tuple, exists: tl.tensor, count: tl.tensor, number: tl.tensor, roles: Roles, form: Form
) -> tl.tuple:
    peak = tl.max(inputs[0], 1)  # a NaN reaches the total all the same
    total = tl.sum(_term(inputs[0] - _shift(peak), form.coarse), 1)
    return peak, total * (1 / 256) if form.coarse else total


@jit
def _merge_totals(parts: tl.tuple, counts: tl.tensor, count: tl.tensor) -> tl.tuple:
    peaks = tl.where(counts > 0, parts[0], float("-inf"))
    peak = tl.max(peaks, 1)
    return peak, tl.sum(maths.product(parts[1], maths.exp(peaks - _shift(peak))), 1)


@jit
def _softmax(
    inputs: tl.tuple, state: tl.tuple, count: tl.tensor, number: tl.tensor, roles: Roles, form: Form
) -> tl.tuple:
    shifted = inputs[0] - _shift(state[0])
    stats = state[0], maths.reciprocal(state[1], form.coarse)
    if form.variant:
        return shifted - maths.unary(state[1], "log")[:, None], stats
    else:
        return _term(shifted, form.coarse) * (stats[1] * (1 / 256) if form.coarse else stats[1])[
            :, None
        ], stats


def softmax(*, logs: bool) -> Normaliser:
    """Its stats are the peak, and its probability."""
    return Normaliser(_peak_and_total, _merge_totals, _softmax, 2, logs, padding=-math.inf)


@jit
def _incoming(
    inputs: tl.tuple, exists: tl.tensor, count: tl.tensor, number: tl.tensor, roles: Roles, form: Form
) -> tl.tuple:
    return (tl.sum(inputs[0] if form.variant else inputs[0] * inputs[1], 1),)


@jit
def _from_output(
    inputs: tl.tuple, state: tl.tuple, count: tl.tensor, number: tl.tensor, roles: Roles, form: Form
) -> tl.tuple:
    if form.variant:
        return inputs[0] - maths.exp(inputs[1], form.coarse) * state[0][:, None], ()
    else:  # in eager's order, which decides what an infinity gives
        return inputs[0] * inputs[1] - inputs[1] * state[0][:, None], ()


def gradient_from_output(*, logs: bool) -> Normaliser:
    """Of the gradient and the output, which is all that aten's derivative keeps."""
    return Normaliser(_incoming, merge_sums, _from_output, 1, logs)


# The *top* is an element with most of the probability. Its gradient is a sum over the others, since
# 1 minus its probability would cancel.


@jit
def _shares(inputs: tl.tuple, form: Form) -> tl.tuple:
    """exp(x - peak) as two factors, and where the top is."""
    e, rest = in_range.split_exp(inputs[0] - inputs[2], form.coarse)
    return e, rest, inputs[0] == tl.where(inputs[3] > 0.6, inputs[2], float("nan"))


@jit
def _sums_beside_top(
    inputs: tl.tuple, exists: tl.tensor, count: tl.tensor, number: tl.tensor, roles: Roles, form: Form
) -> tl.tuple:
    """The top's gradient, the others' shares lifted clear of underflow, and the sum of their terms."""
    e, rest, is_top = _shares(inputs, form)
    lift: tl.constexpr = 2.0 ** (form.wide.exponent_bias // 2)
    top, others = tl.where(is_top, inputs[1], 0), tl.where(is_top, 0, inputs[1])
    lifted = tl.where(is_top, 0, e * lift) * (rest * lift)
    if form.variant:
        return row_sums((top, lifted, others, in_range.shrunk(others)))
    else:  # half of a weighted mean cannot overflow
        return row_sums((top, lifted, others * rest * (e * (0.5 * inputs[3]))))


@jit
def _from_input(
    inputs: tl.tuple, state: tl.tuple, count: tl.tensor, number: tl.tensor, roles: Roles, form: Form
) -> tl.tuple:
    e, rest, is_top = _shares(inputs, form)
    g, top_share, top, others = inputs[1], inputs[3], state[0][:, None], state[2][:, None]
    lowered = tl.full(top.shape, 2.0 ** -(form.wide.exponent_bias // 2 * 2), form.wide)
    passed = in_range.product(top * top_share, state[1][:, None], lowered, lowered * float("inf"))
    if form.variant:
        small = state[3][:, None]
        of_top = in_range.either_sum(passed - others * top_share, in_range.shrunk(passed) - small * top_share)
        fits = in_range.is_finite(top + others)
        total = tl.where(fits, top + others, in_range.shrunk(top) + small)
        of_others = maths.fma(total * rest, e * tl.where(fits, -top_share, top_share * -(2.0**64)), g)
    else:
        of_top = (0.5 * passed - others) * (2 * top_share)
        of_others = (0.25 * g - (0.5 * others + top * (0.25 * top_share))) * rest * (e * (4 * top_share))
    return tl.where(is_top, of_top, of_others), ()


def gradient_from_input(*, logs: bool) -> Normaliser:
    """Of the input and the gradient, given the stats."""
    parts = 4 if logs else 3
    return Normaliser(
        _sums_beside_top,
        merge_sums,
        _from_input,
        parts,
        logs,
        -math.inf,
        registers=Registers(rows=80, split=128),
    )
