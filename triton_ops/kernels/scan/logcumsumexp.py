"""Running sums of ``x[s] * exp(outer[t] + inner[s])``, of which the derivatives of logcumsumexp are made.

A run is m * exp(key) * 4**e, with the key and the exponent of its leading term. The keys are inputs, so their
differences keep all digits however large they are. The exponent is 0 unless x lies near an end of the range.
"""

import math

import torch
import triton.language as tl

from triton_ops._compat.language import jit
from triton_ops.kernels.common.conversion import convert
from triton_ops.kernels.common.states import accumulator
from triton_ops.kernels.math import exponents, intrinsics
from triton_ops.kernels.scan.monoids import Monoid


@jit
def _term(x: tl.tensor, key: tl.tensor, dtype: tl.constexpr) -> tl.tuple:
    x, key = convert(x, dtype), convert(key, dtype)
    bound: tl.constexpr = 40 if dtype == tl.float32 else 340
    shift: tl.constexpr = 45 if dtype == tl.float32 else 350
    large, small = tl.abs(x) > tl.full((), 2.0**bound, dtype), tl.abs(x) < tl.full((), 2.0**-bound, dtype)
    inwards = tl.where(
        large, tl.full((), 4.0**-shift, dtype), tl.where(small, tl.full((), 4.0**shift, dtype), 1)
    )
    exponent = tl.where(large, shift * 1.0, tl.where(small, shift * -1.0, 0.0))
    return tl.where((x == 0) & (key == key), -float("inf"), key), x * inwards, exponent  # a 0 must not lead


@jit
def _add(
    a_key: tl.tensor,
    a: tl.tensor,
    a_exponent: tl.tensor,
    b_key: tl.tensor,
    b: tl.tensor,
    b_exponent: tl.tensor,
) -> tl.tuple:
    apart = tl.where(a_key == b_key, 0, a_key - b_key)  # also for two equal infinities
    lead = apart * tl.full((), 1.4426950408889634, a.dtype) + (2 * (a_exponent - b_exponent)).to(a.dtype)
    first = lead > 0
    total = tl.where(first, a, b) + intrinsics.quick_exp2(-tl.abs(lead)) * tl.where(first, b, a)
    return tl.where(first, a_key, b_key), total, tl.where(first, a_exponent, b_exponent)


@jit
def _value(
    key: tl.tensor, m: tl.tensor, exponent: tl.tensor, outer: tl.tensor, half_result: tl.constexpr
) -> tl.tensor:
    # In two halves: the weight may underflow where its product with x does not.
    root = intrinsics.exp((outer + key) * 0.5, half_result) * exponents.power_of_two(
        exponent.to(tl.int32), m.dtype
    )
    weightless = (outer == -float("inf")) | ((key == -float("inf")) & (m == m))
    return tl.where(weightless, 0, m * root * root)


@jit
def _lift(x: tl.tensor, outer: tl.tensor, inner: tl.tensor, position: tl.tensor, types: tl.tuple) -> tl.tuple:
    return _term(x, inner, types[0])


@jit
def _finish(
    key: tl.tensor, m: tl.tensor, exponent: tl.tensor, inputs: tl.tuple, position: tl.tensor
) -> tl.tuple:
    return (_value(key, m, exponent, convert(inputs[1], m.dtype), inputs[0].dtype.primitive_bitwidth == 16),)


def weighted_sum(dtype: torch.dtype) -> Monoid:
    """Of (x, outer, inner)."""
    state = (accumulator(dtype), accumulator(dtype), torch.float32)
    nothing, padding = (-math.inf, 0, 0), (0, 0, -math.inf)
    return Monoid(_lift, _add, _finish, state, nothing, costly=True, crowded=True, padding=padding)


# The weight of input s in result t is exp(x[s] - peak[t]) / total[t]. The inputs are (x, peak, g, total).


@jit
def _lift_gradient(
    x: tl.tensor, peak: tl.tensor, g: tl.tensor, total: tl.tensor, position: tl.tensor, types: tl.tuple
) -> tl.tuple:
    key, m, exponent = _term(g, -convert(peak, types[0]), types[0])
    return key, m * intrinsics.quick_reciprocal(total), exponent


@jit
def _finish_gradient(
    key: tl.tensor, m: tl.tensor, exponent: tl.tensor, inputs: tl.tuple, position: tl.tensor
) -> tl.tuple:
    return (_value(key, m, exponent, convert(inputs[0], m.dtype), inputs[0].dtype.primitive_bitwidth == 16),)


def log_sum_exp_gradient(dtype: torch.dtype) -> Monoid:
    return weighted_sum(dtype)._replace(lift=_lift_gradient, finish=_finish_gradient, padding=(0, 0, 0, 1))


@jit
def _lift_tangent(
    x: tl.tensor, peak: tl.tensor, t: tl.tensor, total: tl.tensor, position: tl.tensor, types: tl.tuple
) -> tl.tuple:
    return _term(t, x, types[0])


@jit
def _finish_tangent(
    key: tl.tensor, m: tl.tensor, exponent: tl.tensor, inputs: tl.tuple, position: tl.tensor
) -> tl.tuple:
    share = m * intrinsics.quick_reciprocal(inputs[3])
    return (_value(key, share, exponent, -convert(inputs[1], m.dtype), False),)


def log_sum_exp_tangent(dtype: torch.dtype) -> Monoid:
    return weighted_sum(dtype)._replace(lift=_lift_tangent, finish=_finish_tangent, padding=(0, 0, 0, 1))
