"""The normalizers of `layer_norm` for rows near either end of the range.

They work in a *unit*, a power of two that brings the row near 1. It is the last part of a state.
"""

import triton.language as tl

from triton_ops._compat.language import jit
from triton_ops.kernels.math import exponents, in_range, intrinsics
from triton_ops.kernels.normalize import activation, layer_norm
from triton_ops.kernels.normalize.args import Config, Roles
from triton_ops.kernels.normalize.normalizer import Normalizer, Registers, row_sums


@jit
def unit_of(exponent: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return exponents.power_of_two(tl.minimum(exponent, dtype.exponent_bias - 1), dtype)


@jit
def _inverse(unit: tl.tensor) -> tl.tensor:
    return exponents.power_of_two(-exponents.exponent_of(unit), unit.dtype)


@jit
def _common_unit(parts: tl.tuple) -> tl.tuple:
    """The largest in each row of states, and the others' ratios to it."""
    unit = tl.max(parts[len(parts) - 1], 1)
    return unit, parts[len(parts) - 1] * _inverse(unit)[:, None]


@jit
def mean_and_spread(
    inputs: tl.tuple, exists: tl.tensor, count: tl.tensor, eps: tl.tensor, roles: Roles, config: Config
) -> tl.tuple:
    largest = tl.maximum(tl.max(tl.abs(inputs[0]), 1), tl.sqrt(tl.abs(eps)))
    unit = unit_of(exponents.exponent_of(largest), config.wide)
    state = layer_norm.mean_and_spread(
        (inputs[0] * _inverse(unit)[:, None],), exists, count, eps, roles, config
    )
    state += (unit,)
    return state


@jit
def merge_spreads(parts: tl.tuple, counts: tl.tensor, count: tl.tensor) -> tl.tuple:
    unit, ratios = _common_unit(parts)
    spreads = intrinsics.product(parts[len(parts) - 2] * ratios, ratios)
    state = layer_norm.merge_spreads(
        (parts[0] * ratios, spreads) if len(parts) == 3 else (spreads,), counts, count
    )
    state += (unit,)
    return state


@jit
def normalized(
    inputs: tl.tuple, state: tl.tuple, count: tl.tensor, eps: tl.tensor, roles: Roles, config: Config
) -> tl.tuple:
    spread, unit = state[len(state) - 2], state[len(state) - 1]
    scale = _inverse(unit)
    eps_scale = tl.where((spread == 0) & (unit > 1), 1, scale)  # eps must not vanish from a constant row
    scaled: tl.tuple = ()
    for k in tl.static_range(len(inputs)):
        scaled += (inputs[k] * scale[:, None] if k == 0 else inputs[k],)
    result, stats = layer_norm.normalized(
        scaled, (state[0], spread), count, eps * eps_scale * eps_scale, roles, config
    )
    rstd = stats[1 if config.options.centered else 0] * eps_scale
    return result, (state[0] * unit, rstd, spread, unit) if config.options.centered else (rstd,)


@jit
def _is_ordinary(inputs: tl.tuple, state: tl.tuple, eps: tl.tensor, roles: Roles) -> tl.tensor:
    spread, unit = state[len(state) - 2][:, None], state[len(state) - 1][:, None]
    bias: tl.constexpr = unit.dtype.exponent_bias
    return (unit < 2.0 ** (bias // 3)) & (spread * unit * unit + tl.abs(eps) > 2.0 ** (51 - bias))


def forward(options: layer_norm.Options) -> Normalizer:
    rescaled = Normalizer(mean_and_spread, merge_spreads, normalized, fits=_is_ordinary)
    return layer_norm.forward(options)._replace(second_try=rescaled, registers=Registers(columns=128))


@jit
def normal_of(inputs: tl.tuple, roles: Roles, config: Config) -> tl.tensor:
    rstd = inputs[1 + roles.given]
    if config.options.centered:  # the difference may overflow
        halves = rstd < 2.0**-64
        half = tl.where(halves, 0.5, 1.0).to(config.wide)
        return (inputs[1] * half - inputs[2] * half) * tl.where(halves, 2 * rstd, rstd)
    else:
        return inputs[1] * rstd


@jit
def _before_activation(inputs: tl.tuple, number: tl.tensor, roles: Roles, config: Config) -> tl.tuple:
    return activation.backwards(
        inputs, layer_norm.affine(normal_of(inputs, roles, config), inputs, roles), config
    )


@jit
def _scaled(inputs: tl.tuple, unit: tl.tensor, roles: Roles) -> tl.tensor:
    """The gradient times the weight, each in this unit."""
    scale = _inverse(unit)[:, None]
    return (inputs[0] * scale) * (inputs[2 + roles.given] * scale if roles.weight else scale)


@jit
def _projections(
    inputs: tl.tuple, exists: tl.tensor, count: tl.tensor, number: tl.tensor, roles: Roles, config: Config
) -> tl.tuple:
    """Before the unit comes the largest of the gradient and the weight."""
    largest = tl.max(tl.abs(inputs[0]), 1)
    exponent = exponents.exponent_of(largest)
    if roles.weight:
        largest_weight = tl.max(tl.abs(inputs[2 + roles.given]), 1)
        exponent += exponents.exponent_of(largest_weight)
        largest = tl.maximum(largest, largest_weight)
    unit = unit_of(exponent >> 1, config.wide)
    normal = tl.where(exists, normal_of(inputs, roles, config), 0)
    state = layer_norm.project(_scaled(inputs, unit, roles), normal, config)
    state += (largest, unit)
    return state


@jit
def _merge_projections(parts: tl.tuple, counts: tl.tensor, count: tl.tensor) -> tl.tuple:
    unit, ratios = _common_unit(parts)
    terms: tl.tuple = ()
    for k in tl.static_range(len(parts) - 2):
        terms += (intrinsics.product(parts[k] * ratios, ratios),)
    state = row_sums(terms)
    state += (tl.max(parts[len(parts) - 2], 1), unit)
    return state


@jit
def input_gradient(
    inputs: tl.tuple, state: tl.tuple, count: tl.tensor, number: tl.tensor, roles: Roles, config: Config
) -> tl.tuple:
    unit = state[len(state) - 1]
    inner = layer_norm.without_projections(
        _scaled(inputs, unit, roles), normal_of(inputs, roles, config), state, count, config
    )
    first, second = in_range.balanced(inputs[1 + roles.given], 1, 2 * exponents.exponent_of(unit)[:, None])
    return inner * first * second, ()


@jit
def _weigh(g: tl.tensor, inputs: tl.tuple, roles: Roles, config: Config) -> tl.tuple:
    return layer_norm.weight_terms(g, normal_of(inputs, roles, config), roles)


@jit
def _has_ordinary_gradient(inputs: tl.tuple, state: tl.tuple, number: tl.tensor, roles: Roles) -> tl.tensor:
    largest = state[len(state) - 2][:, None]
    return layer_norm.stats_fit(inputs, roles) & (largest < 2.0 ** (largest.dtype.exponent_bias // 6))


def gradient(options: layer_norm.Options) -> Normalizer:
    rescaled = Normalizer(
        _projections, _merge_projections, input_gradient, weigh=_weigh, fits=_has_ordinary_gradient
    )
    return layer_norm.gradient(options)._replace(
        second_try=rescaled, prepare=_before_activation if options.activation else None
    )
