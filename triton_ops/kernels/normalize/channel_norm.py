"""The normalizers of batch, group and instance norm: those of the other norm layers, with rules for stages.

Forward, a staged state is the count, and a state of `layer_norm_rescaled`. Backward, it is two sums, of the
gradient times the normalized input and of the gradient alone, and the exponent that each is relative to.
"""

import triton.language as tl

from triton_ops._compat.language import jit
from triton_ops.kernels.common.states import fold
from triton_ops.kernels.math import exponents, in_range, intrinsics
from triton_ops.kernels.normalize import activation, layer_norm, layer_norm_rescaled as rescaled
from triton_ops.kernels.normalize.args import Config, Roles
from triton_ops.kernels.normalize.normalizer import Normalizer, Staging, row_sums


@jit
def _start_moments(inputs: tl.tuple) -> tl.tuple:
    """Welford's mean and spread, of the distance from the first element. So a large mean costs no digits."""
    return inputs[0], tl.zeros_like(inputs[0]), tl.zeros_like(inputs[0])


@jit
def _absorb_moments(running: tl.tuple, inputs: tl.tuple, exists: tl.tensor, share: tl.tensor) -> tl.tuple:
    origin, mean, spread = running
    step = tl.where(exists, inputs[0] - origin - mean, 0)
    return origin, mean + step * share, spread + step * (step * (1 - share))


@jit
def _close_moments(
    running: tl.tuple, counts: tl.tensor, inputs: tl.tuple, eps: tl.tensor, local: tl.constexpr
) -> tl.tuple:
    count = tl.sum(counts)
    mean, spread = layer_norm.merge_spreads((running[0] + running[1], running[2]), counts, count, local)
    limit: tl.constexpr = 2.0 ** (mean.dtype.exponent_bias // 3)  # which leaves room for any merge
    fits = tl.reshape(layer_norm.spread_fits(inputs, (spread,), eps, None), mean.shape)
    fits &= (tl.abs(mean) < limit) & (spread < limit * limit)
    return (tl.zeros_like(mean) + count, mean, spread, tl.zeros_like(mean) + 1), fits


@jit
def _moments(
    inputs: tl.tuple, exists: tl.tensor, count: tl.tensor, eps: tl.tensor, roles: Roles, config: Config
) -> tl.tuple:
    mean, spread, unit = rescaled.mean_and_spread(inputs, exists, count, eps, roles, config)
    return tl.zeros_like(mean) + count, mean, spread, unit


@jit
def _merge_moments(states: tl.tuple) -> tl.tuple:
    count = tl.sum(states[0], 1)
    mean, spread, unit = rescaled.merge_spreads((states[1], states[2], states[3]), states[0], count)
    return count, mean, spread, unit


@jit
def _normalized(
    inputs: tl.tuple, state: tl.tuple, count: tl.tensor, eps: tl.tensor, roles: Roles, config: Config
) -> tl.tuple:
    return rescaled.normalized(inputs, (state[1], state[2], state[3]), count, eps, roles, config)


def forward(activation: str | None) -> Normalizer:
    staging = Staging(_start_moments, _absorb_moments, _close_moments, _moments, _merge_moments, _normalized)
    return rescaled.forward(layer_norm.Options(True, activation))._replace(staging=staging)


@jit
def _start_sums(inputs: tl.tuple) -> tl.tuple:
    """The third value is the gradient's largest magnitude."""
    return tl.zeros_like(inputs[0]), tl.zeros_like(inputs[0]), tl.zeros_like(inputs[0])


@jit
def _absorb_sums(running: tl.tuple, inputs: tl.tuple, exists: tl.tensor, share: tl.tensor) -> tl.tuple:
    g = inputs[0]
    return running[0] + g * (inputs[1] - inputs[2]), running[1] + g, tl.maximum(running[2], tl.abs(g))


@jit
def _exponent_bias() -> int:
    """With it, 0 is below all exponents."""
    return 8192


@jit
def _relative(total: tl.tensor, factor: tl.tensor) -> tl.tuple:
    """Their product, and its exponent."""
    total, exponent = exponents.split_quickly(total)
    factor, more = exponents.split_quickly(factor)
    return total * factor, tl.where(total * factor == 0, 0, exponent + more + _exponent_bias()).to(
        total.dtype
    )


@jit
def _larger(a: tl.tensor, b: tl.tensor) -> tl.tuple:
    return (tl.maximum(a, b),)


@jit
def _close_sums(
    running: tl.tuple, counts: tl.tensor, inputs: tl.tuple, number: tl.tensor, local: tl.constexpr
) -> tl.tuple:
    products, total = row_sums((running[0], running[1]), local)
    largest = fold((running[2],), _larger, True)[0] if local else tl.max(running[2], 1)
    limit: tl.constexpr = 2.0 ** (total.dtype.exponent_bias - 40)
    fits = (largest == 0) | ((tl.abs(products) > 1 / limit) & (largest < limit))
    fits &= in_range.is_finite(products) & (tl.sum(counts) > 0)  # the statistics of nothing are NaN
    products, exponent = _relative(products, tl.reshape(inputs[3], products.shape))
    top = exponents.exponent_of(largest)
    return (products, exponents.join(total, -top), exponent, (top + _exponent_bias()).to(total.dtype)), fits


@jit
def _merge_sums(states: tl.tuple) -> tl.tuple:
    tops = tl.max(states[2], 1), tl.max(states[3], 1)
    terms: tl.tuple = ()
    for k in tl.static_range(2):
        terms += (
            intrinsics.product(
                exponents.join(states[k], (states[2 + k] - tops[k][:, None]).to(tl.int32)), 1.0
            ),
        )
    products, total = row_sums(terms)
    return products, total, tops[0], tops[1]


@jit
def _sums(
    inputs: tl.tuple, exists: tl.tensor, count: tl.tensor, number: tl.tensor, roles: Roles, config: Config
) -> tl.tuple:
    """Each element has its own exponent."""
    g, exponent = exponents.split_quickly(inputs[0])
    half = _half_if_large(inputs[2])
    products, more = _relative(tl.where(exists, inputs[1] * half - inputs[2] * half, 0), inputs[3])
    more = tl.where((g == 0) | (more == 0), 0, more + exponent.to(g.dtype))
    return _merge_sums((products * g / half, g, more, (exponent + _exponent_bias()).to(g.dtype)))


@jit
def _weighted(state: tl.tuple, weight: tl.tensor) -> tl.tuple:
    mantissa, exponent = exponents.split_quickly(weight)
    added = exponent.to(weight.dtype)
    return state[0] * mantissa, state[1] * mantissa, state[2] + added, state[3] + added


@jit
def _in_unit(state: tl.tuple, exponent: tl.tensor) -> tl.tuple:
    return [exponents.join(state[k], state[2 + k].to(tl.int32) - _exponent_bias() - exponent) for k in (0, 1)]


@jit
def _weight_gradients(state: tl.tuple) -> tl.tuple:
    return _in_unit(state, 0)


@jit
def _input_gradient(
    inputs: tl.tuple, state: tl.tuple, count: tl.tensor, number: tl.tensor, roles: Roles, config: Config
) -> tl.tuple:
    least: tl.constexpr = 1 - config.wide.exponent_bias
    unit = rescaled.unit_of(tl.maximum((state[3].to(tl.int32) - _exponent_bias()) >> 1, least), config.wide)
    products, total = _in_unit(state, 2 * exponents.exponent_of(unit))
    return rescaled.input_gradient(inputs, (products, total, unit), count, number, roles, config)


_GRADIENT = Staging(
    _start_sums, _absorb_sums, _close_sums, _sums, _merge_sums, _input_gradient, _weighted, _weight_gradients
)


def gradient(activation: str | None) -> Normalizer:
    return rescaled.gradient(layer_norm.Options(True, activation))._replace(staging=_GRADIENT)


# With statistics that are given, as in evaluation, the normalized input has no bound.


@jit
def _half_if_large(mean: tl.tensor) -> tl.tensor:
    """A factor that keeps any distance from it finite."""
    return tl.where(tl.abs(mean) > 2.0**64, 0.5, 1.0).to(mean.dtype)


@jit
def _gain(inputs: tl.tuple, roles: Roles, half: tl.tensor) -> tl.tuple:
    """Two factors of the weight times the inverse deviation, over `half`.

    The second is 2 if it can be. It then leaves room for a bias, and hardly magnifies a subnormal's rounding.
    """
    rstd, exponent = exponents.split(inputs[roles.streamed + 1])
    weight, more = exponents.split(inputs[roles.streamed + 2] if roles.weight else tl.zeros_like(rstd) + 1)
    exponent += more + (half < 1).to(tl.int32)
    most: tl.constexpr = rstd.dtype.exponent_bias
    first = exponents.clamp(exponent - 1, 1 - most, most - 2)
    second = exponents.clamp(exponent - first, 1 - most, most)
    return weight * rstd * exponents.power_of_two(first, rstd.dtype), exponents.power_of_two(
        second, rstd.dtype
    )


@jit
def _frozen_affine(inputs: tl.tuple, roles: Roles) -> tl.tensor:
    x, mean = inputs[roles.streamed - 1], inputs[roles.streamed]
    half = _half_if_large(mean)
    first, second = _gain(inputs, roles, half)
    scaled = (x * half - mean * half) * first
    if roles.bias:
        bias = tl.broadcast_to(inputs[len(inputs) - 1], x.shape)
        return intrinsics.fma(scaled, tl.broadcast_to(second, x.shape), bias)
    else:
        return scaled * second


@jit
def _prepare_frozen(inputs: tl.tuple, eps: tl.tensor, roles: Roles, config: Config) -> tl.tuple:
    changed: tl.tuple = ()
    for k in tl.static_range(len(inputs)):
        if k == roles.streamed + 1 and config.options.given_variance:
            changed += (intrinsics.unary(inputs[k] + eps, "rsqrt"),)
        else:
            changed += (inputs[k],)
    if roles.streamed == 2 and config.options.activation is not None:
        changed = activation.backwards(changed, _frozen_affine(changed, roles), config)
    return changed


@jit
def _frozen(
    inputs: tl.tuple, state: tl.tuple, count: tl.tensor, eps: tl.tensor, roles: Roles, config: Config
) -> tl.tuple:
    stats = [tl.reshape(inputs[k], (inputs[0].shape[0],)) for k in (1, 2)]
    return activation.apply(_frozen_affine(inputs, roles), config), stats


@jit
def _frozen_gradient(
    inputs: tl.tuple, state: tl.tuple, count: tl.tensor, number: tl.tensor, roles: Roles, config: Config
) -> tl.tuple:
    first, second = _gain(inputs, roles, tl.zeros_like(inputs[2]) + 1)
    return inputs[0] * first * second, ()


def frozen(activation: str | None, *, backward: bool, given_variance: bool) -> Normalizer:
    """Its result needs no state."""
    options = layer_norm.Options(True, activation, given_variance)
    staging = _GRADIENT._replace(emit=_frozen_gradient if backward else _frozen)
    return Normalizer(None, None, None, options=options, prepare=_prepare_frozen, staging=staging)
