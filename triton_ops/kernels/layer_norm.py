"""The normalisers of rms_norm and its gradient. Their variant is layer_norm.

A tile whose sums come near either end of the range is summed again, in units of a power of two. The last part
of a state is that *unit*, which is otherwise 1.
"""

import triton.language as tl

from triton_ops._compat import jit
from triton_ops.kernels import exponents, in_range, maths
from triton_ops.kernels.normalise import Form, Roles
from triton_ops.kernels.normalisers import Normaliser, row_sums


@jit
def _has_room(size: tl.tensor) -> tl.tensor:
    """Whether sums of this size lost nothing to underflow, and any number of them can be merged."""
    bias: tl.constexpr = size.dtype.exponent_bias
    return (size > 2.0 ** (50 - bias)) & (size < 2.0 ** (bias - 40))


@jit
def _unit(needed: tl.tensor, exponent: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return exponents.power_of_two(tl.where(needed, tl.minimum(exponent, dtype.exponent_bias - 1), 0), dtype)


@jit
def _inverse(unit: tl.tensor) -> tl.tensor:
    return exponents.power_of_two(-exponents.exponent_of(unit), unit.dtype)


@jit
def _common_unit(units: tl.tensor) -> tl.tuple:
    """The largest in each row, and the others' ratios to it."""
    unit = tl.max(units, 1)
    return unit, units * _inverse(unit)[:, None]


@jit
def _weighted(x: tl.tensor, weights: tl.tensor) -> tl.tensor:
    """A mask's products are exact, so they may fuse into a sum, which saves registers."""
    return x * weights.to(x.dtype) if weights.dtype == tl.int1 else maths.product(x, weights)


@jit
def _moments(x: tl.tensor, weights: tl.tensor, count: tl.tensor) -> tl.tuple:
    """The mean, and the sum of squares around it. A second pass corrects the first one's rounding."""
    inverse = maths.reciprocal(count)
    rough = maths.product(tl.sum(_weighted(x, weights), 1), inverse)  # the same rounded value in each use
    weighted = _weighted(x - rough[:, None], weights)
    excess, squares = row_sums((weighted, weighted * (x - rough[:, None])))
    # Near 0 the subtractions round off more than the first pass did, and in halves all in one direction.
    excess = tl.where(rough * rough * count < squares, 0, excess)
    spread = squares - excess * (excess * inverse)
    is_constant = spread < squares * 2.0 ** (3 - x.dtype.fp_mantissa_width)  # no more is left than rounding
    return rough + excess * inverse, tl.where(is_constant, 0, spread)


@jit
def _mean_and_spread(x: tl.tensor, exists: tl.tensor, count: tl.tensor, form: Form) -> tl.tuple:
    if form.variant:
        return _moments(x, exists, count)
    else:
        spread = tl.sum(x * x, 1)
        return tl.zeros_like(spread), spread


@jit
def _summarise(
    inputs: tl.tuple, exists: tl.tensor, count: tl.tensor, eps: tl.tensor, roles: Roles, form: Form
) -> tl.tuple:
    mean, spread = _mean_and_spread(inputs[0], exists, count, form)
    unit = tl.full(spread.shape, 1, form.wide)
    if form.rescales:
        fits = _has_room(spread + tl.abs(eps)) & _has_room(mean * mean + 1)
        if tl.min(fits.to(tl.int32)) == 0:
            largest = tl.maximum(tl.max(tl.abs(inputs[0]), 1), tl.sqrt(tl.abs(eps)))
            unit = _unit(~fits, exponents.exponent_of(largest), form.wide)
            mean, spread = _mean_and_spread(inputs[0] * _inverse(unit)[:, None], exists, count, form)
    if form.variant:
        return mean, spread, unit
    else:
        return spread, unit


@jit
def _merge_squares(parts: tl.tuple, counts: tl.tensor, count: tl.tensor) -> tl.tuple:
    unit, ratios = _common_unit(parts[len(parts) - 1])
    if len(parts) == 2:
        return tl.sum(maths.product(parts[0] * ratios, ratios), 1), unit
    else:
        mean, between = _moments(parts[0] * ratios, counts, count)
        return mean, between + tl.sum(maths.product(parts[1] * ratios, ratios), 1), unit


@jit
def _normalised(
    inputs: tl.tuple, state: tl.tuple, count: tl.tensor, eps: tl.tensor, roles: Roles, form: Form
) -> tl.tuple:
    spread, unit = state[len(state) - 2], state[len(state) - 1]
    scale = _inverse(unit)
    eps_scale = tl.where((spread == 0) & (unit > 1), 1, scale)  # eps must not vanish from a constant row
    rstd = maths.unary(spread * maths.reciprocal(count) + eps * eps_scale * eps_scale, "rsqrt")
    result = inputs[0] * scale[:, None] if form.rescales else inputs[0]
    if form.variant:
        result -= state[0][:, None]
    result *= rstd[:, None]
    if roles.weight and roles.bias:
        result = maths.fma(
            result, tl.broadcast_to(inputs[1], result.shape), tl.broadcast_to(inputs[2], result.shape)
        )
    elif roles.weight:
        result *= inputs[1]
    elif roles.bias:
        result += inputs[1]
    if form.variant:
        return result, (state[0] * unit, rstd * eps_scale)
    else:
        return result, (rstd * eps_scale,)


def forward(*, centres: bool) -> Normaliser:
    return Normaliser(_summarise, _merge_squares, _normalised, 3 if centres else 2, centres)


@jit
def _normal(inputs: tl.tuple, roles: Roles, form: Form) -> tl.tensor:
    """The input as the layer normalised it."""
    rstd = inputs[1 + roles.given]
    if form.variant and form.rescales:  # the difference may overflow
        halves = rstd < 2.0**-64
        half = tl.where(halves, 0.5, 1.0).to(form.wide)
        return (inputs[1] * half - inputs[2] * half) * tl.where(halves, 2 * rstd, rstd)
    elif form.variant:
        return (inputs[1] - inputs[2]) * rstd
    else:
        return inputs[1] * rstd


@jit
def _scaled(inputs: tl.tuple, unit: tl.tensor, roles: Roles) -> tl.tensor:
    """The gradient times the weight, each in this unit if there is one."""
    g, weight = inputs[0], inputs[2 + roles.given] if roles.weight else 1
    if unit is None:
        return g * weight
    else:
        scale = _inverse(unit)[:, None]
        return (g * scale) * (weight * scale)


@jit
def _project(scaled: tl.tensor, normal: tl.tensor, form: Form) -> tl.tuple:
    if form.variant:
        return row_sums((scaled * normal, scaled))
    else:
        along = tl.sum(scaled * normal, 1)
        return along, tl.zeros_like(along)


@jit
def _projections(
    inputs: tl.tuple, exists: tl.tensor, count: tl.tensor, number: tl.tensor, roles: Roles, form: Form
) -> tl.tuple:
    normal = _normal(inputs, roles, form)
    along, total = _project(_scaled(inputs, None, roles), normal, form)
    unit = tl.full(along.shape, 1, form.wide)
    if form.rescales:
        fits = _has_room(tl.abs(along) + tl.abs(total))
        if tl.min(fits.to(tl.int32)) == 0:
            exponent = exponents.exponent_of(tl.max(tl.abs(inputs[0]), 1))
            if roles.weight:
                exponent += exponents.exponent_of(tl.max(tl.abs(inputs[2 + roles.given]), 1))
            unit = _unit(~fits, exponent >> 1, form.wide)
            along, total = _project(_scaled(inputs, unit, roles), tl.where(exists, normal, 0), form)
    if form.variant:
        return along, total, unit
    else:
        return along, unit


@jit
def _merge_projections(parts: tl.tuple, counts: tl.tensor, count: tl.tensor) -> tl.tuple:
    unit, ratios = _common_unit(parts[len(parts) - 1])
    along = maths.product(parts[0] * ratios, ratios)
    if len(parts) == 2:
        return tl.sum(along, 1), unit
    else:
        along, total = row_sums((along, maths.product(parts[1] * ratios, ratios)))
        return along, total, unit


@jit
def _input_gradient(
    inputs: tl.tuple, state: tl.tuple, count: tl.tensor, number: tl.tensor, roles: Roles, form: Form
) -> tl.tuple:
    inverse, unit, rstd = maths.reciprocal(count), state[len(state) - 1], inputs[1 + roles.given]
    inner = _scaled(inputs, unit, roles) if form.rescales else _scaled(inputs, None, roles)
    if form.variant:
        inner -= (state[1] * inverse)[:, None]
    inner -= _normal(inputs, roles, form) * (state[0] * inverse)[:, None]
    if form.rescales:
        first, second = in_range.balanced(rstd, 1, 2 * exponents.exponent_of(unit)[:, None])
        return inner * first * second, ()
    else:
        return inner * rstd, ()


@jit
def _weight_terms(g: tl.tensor, inputs: tl.tuple, roles: Roles, form: Form) -> tl.tuple:
    terms: tl.tuple = ()
    if roles.weight_sum:
        terms += (g * _normal(inputs, roles, form),)
    if roles.bias_sum:
        terms += (g,)
    return terms


def gradient(*, centres: bool) -> Normaliser:
    """Of the gradient and the input, given any mean and the inverse deviation."""
    parts = 3 if centres else 2
    return Normaliser(_projections, _merge_projections, _input_gradient, parts, centres, weigh=_weight_terms)
