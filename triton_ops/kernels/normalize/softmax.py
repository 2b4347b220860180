"""The normalizers of softmax, log_softmax and their gradients."""

import math
from typing import Any, NamedTuple

import triton.language as tl

from triton_ops._compat.language import jit
from triton_ops.kernels.math import in_range, intrinsics
from triton_ops.kernels.normalize.args import Config, Roles
from triton_ops.kernels.normalize.normalizer import Normalizer, Registers, merge_sums, row_sums


class Options(NamedTuple):
    log: Any
    safe: Any = False  # a row of nothing but -inf gives zeros


@jit
def _term(x: tl.tensor, half_result: tl.constexpr) -> tl.tensor:
    """exp(x). With `half_result` it is 256 times that, so that a flush to 0 loses no bfloat16."""
    return intrinsics.quick_exp2(x * 1.4426950408889634 + 8) if half_result else intrinsics.exp(x)


@jit
def _peak_and_total(
    inputs: tl.tuple, exists: tl.tensor, count: tl.tensor, number: tl.tensor, roles: Roles, config: Config
) -> tl.tuple:
    peak = tl.max(inputs[0], 1)  # a NaN reaches the total all the same
    total = tl.sum(_term(inputs[0] - in_range.shift_of(peak)[:, None], config.half_result), 1)
    return peak, total * (1 / 256) if config.half_result else total


@jit
def _merge_totals(parts: tl.tuple, counts: tl.tensor, count: tl.tensor) -> tl.tuple:
    peaks = tl.where(counts > 0, parts[0], float("-inf"))
    peak = tl.max(peaks, 1)
    return peak, tl.sum(
        intrinsics.product(parts[1], intrinsics.exp(peaks - in_range.shift_of(peak)[:, None])), 1
    )


@jit
def _softmax(
    inputs: tl.tuple, state: tl.tuple, count: tl.tensor, number: tl.tensor, roles: Roles, config: Config
) -> tl.tuple:
    shifted = inputs[0] - in_range.shift_of(state[0])[:, None]
    stats = state[0], intrinsics.reciprocal(state[1], config.half_result)
    if config.options.safe:
        stats = state[0], tl.where(state[1] == 0, 0, stats[1])
    if config.options.log:
        return shifted - intrinsics.unary(state[1], "log")[:, None], stats
    else:
        return _term(shifted, config.half_result) * (
            stats[1] * (1 / 256) if config.half_result else stats[1]
        )[:, None], stats


def softmax(*, log: bool, safe: bool = False) -> Normalizer:
    """Its stats are the peak, and its probability."""
    return Normalizer(_peak_and_total, _merge_totals, _softmax, 2, Options(log, safe), -math.inf, rereads=1)


@jit
def _incoming(
    inputs: tl.tuple, exists: tl.tensor, count: tl.tensor, number: tl.tensor, roles: Roles, config: Config
) -> tl.tuple:
    return (tl.sum(inputs[0] if config.options.log else inputs[0] * inputs[1], 1),)


@jit
def _from_output(
    inputs: tl.tuple, state: tl.tuple, count: tl.tensor, number: tl.tensor, roles: Roles, config: Config
) -> tl.tuple:
    if config.options.log:
        return inputs[0] - intrinsics.exp(inputs[1], config.half_result) * state[0][:, None], ()
    else:  # in eager's order, which decides what an infinity gives
        return inputs[0] * inputs[1] - inputs[1] * state[0][:, None], ()


def gradient_from_output(*, log: bool) -> Normalizer:
    """Of the gradient and the output, which is all that aten's derivative keeps."""
    return Normalizer(_incoming, merge_sums, _from_output, 1, Options(log), rereads=1 if log else 2)


# The *top* is an element with most of the probability. Its gradient is a sum over the others, since
# 1 minus its probability would cancel.


@jit
def _shares(inputs: tl.tuple, config: Config) -> tl.tuple:
    """exp(x - peak) as two factors, and where the top is."""
    e, rest = in_range.split_exp(inputs[0] - inputs[2], config.half_result)
    return e, rest, inputs[0] == tl.where(inputs[3] > 0.6, inputs[2], float("nan"))


@jit
def _sums_beside_top(
    inputs: tl.tuple, exists: tl.tensor, count: tl.tensor, number: tl.tensor, roles: Roles, config: Config
) -> tl.tuple:
    """The top's gradient, the others' shares lifted clear of underflow, and the sum of their terms."""
    e, rest, is_top = _shares(inputs, config)
    lift: tl.constexpr = 2.0 ** (config.wide.exponent_bias // 2)
    top, others = tl.where(is_top, inputs[1], 0), tl.where(is_top, 0, inputs[1])
    lifted = tl.where(is_top, 0, e * lift) * (rest * lift)
    if config.options.log:
        return row_sums((top, lifted, others, in_range.shrunk(others)))
    else:  # half of a weighted mean cannot overflow
        return row_sums((top, lifted, others * rest * (e * (0.5 * inputs[3]))))


@jit
def _from_input(
    inputs: tl.tuple, state: tl.tuple, count: tl.tensor, number: tl.tensor, roles: Roles, config: Config
) -> tl.tuple:
    e, rest, is_top = _shares(inputs, config)
    g, top_share, top, others = inputs[1], inputs[3], state[0][:, None], state[2][:, None]
    lowered = tl.full(top.shape, 2.0 ** -(config.wide.exponent_bias // 2 * 2), config.wide)
    passed = in_range.product(top * top_share, state[1][:, None], lowered, lowered * float("inf"))
    if config.options.log:
        small = state[3][:, None]
        of_top = in_range.either_sum(passed - others * top_share, in_range.shrunk(passed) - small * top_share)
        fits = in_range.is_finite(top + others)
        total = tl.where(fits, top + others, in_range.shrunk(top) + small)
        of_others = intrinsics.fma(total * rest, e * tl.where(fits, -top_share, top_share * -(2.0**64)), g)
    else:
        of_top = (0.5 * passed - others) * (2 * top_share)
        of_others = (0.25 * g - (0.5 * others + top * (0.25 * top_share))) * rest * (e * (4 * top_share))
    return tl.where(is_top, of_top, of_others), ()


def gradient_from_input(*, log: bool) -> Normalizer:
    """Of the input and the gradient, given the stats."""
    parts = 4 if log else 3
    return Normalizer(
        _sums_beside_top,
        merge_sums,
        _from_input,
        parts,
        Options(log),
        -math.inf,
        registers=Registers(rows=80, split=128),
    )
