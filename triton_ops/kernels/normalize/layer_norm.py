"""The normalizers of the norm layers and their gradients.

These are right while their sums stay clear of both ends of the range. `layer_norm_rescaled` has the others.
"""

from typing import Any, NamedTuple

import triton.language as tl

from triton_ops._compat.language import jit
from triton_ops.kernels.math import intrinsics
from triton_ops.kernels.normalize import activation
from triton_ops.kernels.normalize.args import Config, Roles
from triton_ops.kernels.normalize.normalizer import Normalizer, merge_sums, row_sums


class Options(NamedTuple):
    centered: Any  # whether the mean is subtracted, as in all but rms_norm
    activation: Any = None  # a name that `activation.py` knows
    given_variance: Any = False  # in the place of the inverse deviation, with eps as the number
    sum_type: Any = None  # to which `residual.py` rounds


@jit
def inverse_of(count: tl.tensor) -> tl.tensor:
    """By a Newton step: a division holds a call, across which the compiler would keep all widened weights."""
    guess = intrinsics.quick_reciprocal(count)
    return intrinsics.fma(guess, intrinsics.fma(-count, guess, 1.0), guess)


@jit
def _weighted(x: tl.tensor, weights: tl.tensor) -> tl.tensor:
    """A mask's products are exact, so they may fuse into a sum, which saves registers."""
    return x * weights.to(x.dtype) if weights.dtype == tl.int1 else intrinsics.product(x, weights)


@jit
def _moments(x: tl.tensor, weights: tl.tensor, count: tl.tensor, local: tl.constexpr = False) -> tl.tuple:
    """The mean, and the sum of squares around it. A second pass corrects the first one's rounding."""
    inverse = inverse_of(count)
    (total,) = row_sums((_weighted(x, weights),), local)
    rough = intrinsics.product(total, inverse)  # the same rounded value in each use
    weighted = _weighted(x - rough[:, None], weights)
    excess, squares = row_sums((weighted, weighted * (x - rough[:, None])), local)
    # Near 0 the subtractions round off more than the first pass did, and in halves all in one direction.
    excess = tl.where(rough * rough * count < squares, 0, excess)
    spread = squares - excess * (excess * inverse)
    is_constant = spread < squares * 2.0 ** (3 - x.dtype.fp_mantissa_width)  # no more is left than rounding
    return rough + excess * inverse, tl.where(is_constant, 0, spread)


@jit
def mean_and_spread(
    inputs: tl.tuple, exists: tl.tensor, count: tl.tensor, eps: tl.tensor, roles: Roles, config: Config
) -> tl.tuple:
    """The *spread* is a sum of squares. rms_norm has no mean."""
    if config.options.centered:
        return _moments(inputs[0], exists, count)
    else:
        return (tl.sum(inputs[0] * inputs[0], 1),)


@jit
def merge_spreads(
    parts: tl.tuple, counts: tl.tensor, count: tl.tensor, local: tl.constexpr = False
) -> tl.tuple:
    if len(parts) == 1:
        return (tl.sum(parts[0], 1),)
    else:
        mean, between = _moments(parts[0], counts, count, local)
        return mean, between + row_sums((parts[1],), local)[0]


@jit
def affine(normal: tl.tensor, inputs: tl.tuple, roles: Roles) -> tl.tensor:
    last = inputs[len(inputs) - 1]
    if roles.weight and roles.bias:
        weight = tl.broadcast_to(inputs[len(inputs) - 2], normal.shape)
        return intrinsics.fma(normal, weight, tl.broadcast_to(last, normal.shape))
    elif roles.weight:
        return normal * last
    elif roles.bias:
        return normal + last
    else:
        return normal


@jit
def normalized(
    inputs: tl.tuple, state: tl.tuple, count: tl.tensor, eps: tl.tensor, roles: Roles, config: Config
) -> tl.tuple:
    """The last two stats, for running statistics, are the spread and its unit."""
    spread = state[len(state) - 1]
    rstd = intrinsics.unary(spread * inverse_of(count) + eps, "rsqrt")
    normal = (inputs[0] - state[0][:, None] if config.options.centered else inputs[0]) * rstd[:, None]
    result = activation.apply(affine(normal, inputs, roles), config)
    return result, (state[0], rstd, spread, tl.zeros_like(rstd) + 1) if config.options.centered else (rstd,)


@jit
def spread_fits(inputs: tl.tuple, state: tl.tuple, eps: tl.tensor, roles: Roles) -> tl.tensor:
    size = state[len(state) - 1][:, None] + tl.abs(eps)
    return (size > 2.0 ** (50 - size.dtype.exponent_bias)) & (size < float("inf"))


def forward(options: Options) -> Normalizer:
    parts = 2 if options.centered else 1
    return Normalizer(mean_and_spread, merge_spreads, normalized, parts, options, fits=spread_fits, rereads=1)


# The gradient's inputs are the incoming gradient, the input, any mean, the inverse deviation, and any weight.
# With an activation, any bias follows.


@jit
def _normal(inputs: tl.tuple, roles: Roles, config: Config) -> tl.tensor:
    """The input as the layer normalized it."""
    return (inputs[1] - inputs[2] if config.options.centered else inputs[1]) * inputs[1 + roles.given]


@jit
def _lifted(inputs: tl.tuple, roles: Roles, config: Config) -> tl.tensor:
    """The gradient times the weight, so far lifted that the inverse deviation magnifies no underflow."""
    lift: tl.constexpr = 2.0 ** (config.wide.fp_mantissa_width + 1) if config.may_overflow else 1
    return inputs[0] * (inputs[2 + roles.given] * lift if roles.weight else lift)


@jit
def project(scaled: tl.tensor, normal: tl.tensor, config: Config) -> tl.tuple:
    return row_sums((scaled * normal, scaled) if config.options.centered else (scaled * normal,))


@jit
def without_projections(
    scaled: tl.tensor, normal: tl.tensor, state: tl.tuple, count: tl.tensor, config: Config
) -> tl.tensor:
    inverse = inverse_of(count)
    if config.options.centered:
        scaled -= (state[1] * inverse)[:, None]
    return scaled - normal * (state[0] * inverse)[:, None]


@jit
def weight_terms(g: tl.tensor, normal: tl.tensor, roles: Roles) -> tl.tuple:
    terms: tl.tuple = ()
    if roles.weight_sum:
        terms += (g * normal,)
    if roles.bias_sum:
        terms += (g,)
    return terms


@jit
def _projections(
    inputs: tl.tuple, exists: tl.tensor, count: tl.tensor, number: tl.tensor, roles: Roles, config: Config
) -> tl.tuple:
    return project(_lifted(inputs, roles, config), _normal(inputs, roles, config), config)


@jit
def input_gradient(
    inputs: tl.tuple, state: tl.tuple, count: tl.tensor, number: tl.tensor, roles: Roles, config: Config
) -> tl.tuple:
    inner = without_projections(
        _lifted(inputs, roles, config), _normal(inputs, roles, config), state, count, config
    )
    lowered: tl.constexpr = 2.0 ** -(config.wide.fp_mantissa_width + 1) if config.may_overflow else 1
    return inner * (inputs[1 + roles.given] * lowered), ()


@jit
def _weigh(g: tl.tensor, inputs: tl.tuple, roles: Roles, config: Config) -> tl.tuple:
    return weight_terms(g, _normal(inputs, roles, config), roles)


@jit
def stats_fit(inputs: tl.tuple, roles: Roles) -> tl.tensor:
    rstd = inputs[1 + roles.given]
    bias: tl.constexpr = rstd.dtype.exponent_bias
    fits = (rstd > 2.0 ** -(bias // 2)) & (rstd < 2.0**rstd.dtype.fp_mantissa_width)
    if roles.given == 2:  # the padding is normalized too
        fits &= tl.abs(inputs[2]) < 2.0 ** (bias // 2)
    return fits


@jit
def _projections_fit(inputs: tl.tuple, state: tl.tuple, number: tl.tensor, roles: Roles) -> tl.tensor:
    fits = stats_fit(inputs, roles)
    if roles.result:
        size = (tl.abs(state[0]) + tl.abs(state[len(state) - 1]))[:, None]
        fits &= size < 2.0 ** (size.dtype.exponent_bias - 40)
    return fits


def gradient(options: Options) -> Normalizer:
    parts = 2 if options.centered else 1
    return Normalizer(
        _projections, merge_sums, input_gradient, parts, options, weigh=_weigh, fits=_projections_fit
    )
