"""Powers, roots, exponentials and logarithms."""

import math
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from triton_ops import dtypes
from triton_ops._compat.compiler import known_true
from triton_ops._compat.language import jit
from triton_ops.dtypes import Operand
from triton_ops.iterator import Ints, contiguous_strides
from triton_ops.kernels.math import elementary, erf as erf_kernels, intrinsics, power
from triton_ops.library import Gate
from triton_ops.library.autocast import to_float32
from triton_ops.library.gate import COUNTS, NOISY, POSITIVE, POSITIVE_AWAY_FROM_ZERO, ROUNDED_ONCE
from triton_ops.ops.pointwise.base import formulas
from triton_ops.ops.pointwise.base.declare import (
    Unary,
    UnaryInPlace,
    always,
    binary,
    entry,
    on_the_cpu,
    partials,
    unary,
)
from triton_ops.ops.pointwise.base.op import follow_operands
from triton_ops.ops.pointwise.base.promotion import (
    Range,
    Types,
    common_type,
    floats_only,
    promoted,
    range_of,
    refuse,
    to_floats,
)
from triton_ops.ops.pointwise.gradient.in_range import product, quotient, radius, split_exp, times_sigmoid
from triton_ops.ops.pointwise.gradient.trace import Term, as_term, where

__all__ = [
    "erf", "erf_", "exp", "exp2", "exp2_", "exp_", "expm1", "expm1_", "hypot", "hypot_", "log", "log1p",
    "log1p_", "log2", "log2_", "log10", "log10_", "log_", "logaddexp", "pow", "pow_", "rsqrt", "rsqrt_",
    "sqrt", "sqrt_", "square", "square_",
]  # fmt: skip

_LN2, _ERF_SLOPE_AT_ZERO = math.log(2), 2 / math.sqrt(math.pi)


def _exp_derivative(g: Term, self: Term) -> Term:
    return product(g, 1, self.exp(), self)


exp, exp_ = unary(
    "exp", intrinsics.unary, to_floats, _exp_derivative, formula=formulas.exp, autocast=to_float32
)
exp2, exp2_ = unary(
    "exp2",
    intrinsics.unary,
    to_floats,
    lambda g, self: product(g, _LN2, self.exp2(), self * _LN2),
    formula=formulas.exp2,
)
expm1, expm1_ = unary(
    "expm1",
    elementary.expm1,
    to_floats,
    _exp_derivative,
    formula=formulas.expm1,
    opaque=on_the_cpu,
    autocast=to_float32,
)


def _logarithm(name: str, base: float) -> tuple[Unary, UnaryInPlace]:
    def derivative(g: Term, self: Term) -> Term:
        return g / self if base == math.e else quotient(g, 1 / math.log(base), 1, self)

    formula = formulas.logarithm(getattr(torch, name), base)
    return unary(
        name,
        intrinsics.unary,
        to_floats,
        derivative,
        formula=formula,
        autocast=to_float32,
        gate=Gate(ROUNDED_ONCE, POSITIVE),
    )


log, log_ = _logarithm("log", math.e)
log2, log2_ = _logarithm("log2", 2)
log10, log10_ = _logarithm("log10", 10)
log1p, log1p_ = unary(
    "log1p",
    intrinsics.unary,
    to_floats,
    lambda g, self: g / (self + 1),
    formula=formulas.log1p,
    autocast=to_float32,
    gate=Gate(ROUNDED_ONCE, POSITIVE),
)
sqrt, sqrt_ = unary(
    "sqrt",
    intrinsics.sqrt,
    to_floats,
    lambda g, out: g / (2 * out),
    formula=formulas.sqrt,
    gate=Gate(ROUNDED_ONCE, POSITIVE),
)
rsqrt, rsqrt_ = unary(
    "rsqrt",
    intrinsics.unary,
    to_floats,
    lambda g, self: quotient(g, -0.5, self.rsqrt(), self),
    formula=formulas.rsqrt,
    autocast=to_float32,
    gate=Gate(ROUNDED_ONCE, POSITIVE_AWAY_FROM_ZERO),
)


def _erf_derivative(g: Term, self: Term) -> Term:
    e, rest = split_exp(-(self * self))
    return rest(g) * (e * _ERF_SLOPE_AT_ZERO)


erf, erf_ = unary(
    "erf",
    erf_kernels.erf,
    to_floats,
    _erf_derivative,
    formula=formulas.linear_at_zero(torch.erf, _ERF_SLOPE_AT_ZERO),
    opaque=on_the_cpu,
)


def _hypot_derivative(g: Term, side: Term, other_side: Term) -> Term:
    larger, growth = radius(side, other_side)
    return quotient(g, side, growth.rsqrt(), larger.abs())


hypot, hypot_ = binary(
    "hypot",
    elementary.hypot,
    floats_only,
    (
        lambda g, self, other: _hypot_derivative(g, self, other),
        lambda g, self, other: _hypot_derivative(g, other, self),
    ),
    opaque=always,
)


@jit
def _logaddexp(a: tl.tensor, b: tl.tensor, half_result: tl.constexpr) -> tl.tensor:
    total = elementary.plus_log1p(tl.maximum(a, b), intrinsics.exp(-tl.abs(a - b)), half_result)
    return tl.where((a == b) & (tl.abs(a) == float("inf")), a, total)


logaddexp, _ = binary(
    "logaddexp",
    _logaddexp,
    floats_only,
    (
        lambda g, self, other: times_sigmoid(g, self - other),
        lambda g, self, other: times_sigmoid(g, other - self),
    ),
    formula=formulas.logaddexp,
    gate=Gate(NOISY, operands_cancel=False),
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
    autocast=to_float32,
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
    power = self.pow(exponent - 1)
    if isinstance(exponent, Term) or known_true(abs(exponent) >= 2**24):
        # A huge float is even, and stays even where subtracting 1 rounds.
        rounds = (as_term(exponent) - 1 - exponent + 1).abs() >= 1
        power = where(rounds & (self < 0), -power.abs(), power)
    derivative = product(g, exponent, power, self.abs().log() * (exponent - 1))
    return where(exponent == 0, 0, derivative) if isinstance(exponent, Term) else derivative


def _by_exponent(g: Term, self: Any, exponent: Term) -> Term:
    base = as_term(self)
    logarithm = base.log()
    derivative = product(g, logarithm, base.pow(exponent), logarithm * exponent)
    return where((base == 0) & (exponent >= 0), g * 0, derivative)


def _pow_strides(shape: Ints, self: Operand, exponent: Operand) -> Ints:
    """Eager's power of a number does not follow the exponent's strides."""
    return follow_operands(shape, self, exponent) if isinstance(self, Tensor) else contiguous_strides(shape)


@entry(
    "pow.Tensor(Tensor self, Tensor exponent) -> Tensor",
    numbers={"Scalar": ("exponent",), "ScalarSelf": ("self",)},
    types=_pow_types,
    strides=_pow_strides,
    casts_to_out=True,
    takes_scalars=True,
    derivatives=partials(_by_base, _by_exponent),
    formula=formulas.pow,
    opaque=lambda self, exponent: not formulas.simple_power(exponent),
    autocast=to_float32,
    gate=Gate(ROUNDED_ONCE, {"self": POSITIVE_AWAY_FROM_ZERO, "exponent": COUNTS}),
    differences="A number is not first rounded to fp16 or bf16.",
)
@jit
def _pow(base: tl.tensor, exponent: tl.tensor, half_result: tl.constexpr) -> tl.tensor:
    if base.dtype.is_int():
        return power.of_integers(base, exponent)
    elif len(exponent.shape) == 0:
        return power.of_a_number(base, exponent, half_result)
    else:
        return power.of_floats(tl.broadcast_to(base, exponent.shape), exponent, half_result)


def pow(input: Operand, exponent: Operand, *, out: Tensor | None = None) -> Tensor:
    """``input ** exponent``, as `torch.pow`."""
    return _pow(input, exponent, out=out)


def pow_(input: Tensor, exponent: Operand) -> Tensor:
    """`pow`, written into `input`."""
    return _pow.in_place(input, exponent)
