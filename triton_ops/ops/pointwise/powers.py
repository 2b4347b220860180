"""Powers, roots, exponentials and logarithms."""

import math
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from triton_ops import dtypes
from triton_ops._compat import jit
from triton_ops.dtypes import Operand
from triton_ops.iterator import Ints, contiguous_strides
from triton_ops.kernels import elementary, gaussian, maths, power
from triton_ops.ops.pointwise import in_aten
from triton_ops.ops.pointwise.entries import (
    Unary,
    UnaryInPlace,
    always,
    binary,
    entry,
    in_float32,
    slopes,
    unary,
)
from triton_ops.ops.pointwise.family import follow_operands
from triton_ops.ops.pointwise.formulas import Term, as_term, where
from triton_ops.ops.pointwise.in_range import product, quotient, radius, split_exp, times_sigmoid
from triton_ops.ops.pointwise.promotion import (
    Range,
    Types,
    common_type,
    floats_only,
    promoted,
    range_of,
    refuse,
    to_floats,
)

_LN2, _ERF_SLOPE_AT_ZERO = math.log(2), 2 / math.sqrt(math.pi)


def _exp_slope(g: Term, self: Term) -> Term:
    return product(g, 1, self.exp(), self)


exp, exp_ = unary("exp", maths.unary, to_floats, _exp_slope, in_aten=in_aten.exp, autocast=in_float32)
exp2, exp2_ = unary(
    "exp2",
    maths.unary,
    to_floats,
    lambda g, self: product(g, _LN2, self.exp2(), self * _LN2),
    in_aten=in_aten.exp2,
)
expm1, expm1_ = unary(
    "expm1", elementary.expm1, to_floats, _exp_slope, in_aten=in_aten.expm1, autocast=in_float32
)


def _logarithm(name: str, base: float) -> tuple[Unary, UnaryInPlace]:
    def slope(g: Term, self: Term) -> Term:
        return g / self if base == math.e else quotient(g, 1 / math.log(base), 1, self)

    formula = in_aten.logarithm(getattr(torch, name), base)
    return unary(name, maths.unary, to_floats, slope, in_aten=formula, autocast=in_float32)


log, log_ = _logarithm("log", math.e)
log2, log2_ = _logarithm("log2", 2)
log10, log10_ = _logarithm("log10", 10)
log1p, log1p_ = unary(
    "log1p",
    maths.unary,
    to_floats,
    lambda g, self: g / (self + 1),
    in_aten=in_aten.log1p,
    autocast=in_float32,
)
sqrt, sqrt_ = unary("sqrt", maths.sqrt, to_floats, lambda g, out: g / (2 * out), in_aten=in_aten.sqrt)
rsqrt, rsqrt_ = unary(
    "rsqrt",
    maths.unary,
    to_floats,
    lambda g, self: quotient(g, -0.5, self.rsqrt(), self),
    in_aten=in_aten.rsqrt,
    autocast=in_float32,
)


def _erf_slope(g: Term, self: Term) -> Term:
    e, rest = split_exp(-(self * self))
    return rest(g) * (e * _ERF_SLOPE_AT_ZERO)


erf, erf_ = unary(
    "erf", gaussian.erf, to_floats, _erf_slope, in_aten=in_aten.linear_at_zero(torch.erf, _ERF_SLOPE_AT_ZERO)
)


def _hypot_slope(g: Term, side: Term, other_side: Term) -> Term:
    larger, growth = radius(side, other_side)
    return quotient(g, side, growth.rsqrt(), larger.abs())


hypot, hypot_ = binary(
    "hypot",
    elementary.hypot,
    floats_only,
    (
        lambda g, self, other: _hypot_slope(g, self, other),
        lambda g, self, other: _hypot_slope(g, other, self),
    ),
    opaque=always,
)


@jit
def _logaddexp(a: tl.tensor, b: tl.tensor, coarse: tl.constexpr) -> tl.tensor:
    total = elementary.plus_log1p(tl.maximum(a, b), maths.exp(-tl.abs(a - b)), coarse)
    return tl.where((a == b) & (tl.abs(a) == float("inf")), a, total)


logaddexp, _ = binary(
    "logaddexp",
    _logaddexp,
    floats_only,
    (
        lambda g, self, other: times_sigmoid(g, self - other),
        lambda g, self, other: times_sigmoid(g, other - self),
    ),
    in_aten=in_aten.logaddexp,
)


@jit
def _square(x: tl.tensor) -> tl.tensor:
    return x * x


square, square_ = unary(
    "square",
    _square,
    lambda self: promoted(dtypes.result_type((self, 2)), 1),
    lambda g, self: g * self * 2,
    casts_to_out=True,
    autocast=in_float32,
    autocast_as="pow",
)


def _pow_types(self: Operand, exponent: Operand) -> Types:
    types = common_type(self, exponent)
    if types.result == torch.bool and isinstance(exponent, Tensor):
        raise refuse(torch.bool)
    if not dtypes.is_integral(types.result):
        return types._replace(ranges={1: range_of(types.result)})
    most = torch.iinfo(types.inputs[1]).max
    return types._replace(ranges={1: Range(0, most, f"is outside [0, {most}], as integer powers must be")})


def _by_base(g: Term, self: Term, exponent: Any) -> Any:
    if type(exponent) in (int, float) and exponent in (0, 2, 3):  # the usual ones, at less cost
        return {0: 0, 2: g * self * 2, 3: product(g, self, self) * 3}[exponent]
    slope = product(g, exponent, self.pow(exponent - 1), self.abs().log() * (exponent - 1))
    return where(exponent == 0, 0, slope) if isinstance(exponent, Term) else slope


def _by_exponent(g: Term, self: Any, exponent: Term) -> Term:
    base = as_term(self)
    logarithm = base.log()
    slope = product(g, logarithm, base.pow(exponent), logarithm * exponent)
    return where((base == 0) & (exponent >= 0), g * 0, slope)


def _pow_strides(shape: Ints, self: Operand, exponent: Operand) -> Ints:
    """Eager's power of a number does not follow the exponent's strides."""
    return follow_operands(shape, self, exponent) if isinstance(self, Tensor) else contiguous_strides(shape)


@entry(
    operands=("self", "exponent"),
    overloads={"Tensor": (), "Scalar": ("exponent",), "ScalarSelf": ("self",)},
    types=_pow_types,
    strides=_pow_strides,
    casts_to_out=True,
    takes_scalars=True,
    derivatives=slopes(_by_base, _by_exponent),
    in_aten=in_aten.pow,
    opaque=lambda self, exponent: not in_aten.simple_power(exponent),
    autocast=in_float32,
)
@jit
def _pow(base: tl.tensor, exponent: tl.tensor, coarse: tl.constexpr) -> tl.tensor:
    if base.dtype.is_int():
        return power.of_integers(base, exponent)
    elif len(exponent.shape) == 0:
        return power.of_a_number(base, exponent, coarse)
    else:
        return power.of_floats(tl.broadcast_to(base, exponent.shape), exponent, coarse)


def pow(input: Operand, exponent: Operand, *, out: Tensor | None = None) -> Tensor:
    """``input ** exponent``, as `torch.pow`."""
    return _pow(input, exponent, out=out)


def pow_(input: Tensor, exponent: Operand) -> Tensor:
    """`pow`, written into `input`."""
    return _pow.in_place(input, exponent)
