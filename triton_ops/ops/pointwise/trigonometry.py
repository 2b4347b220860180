"""The trigonometric and hyperbolic functions, and their inverses."""

import math

import torch

from triton_ops.kernels.math import elementary, intrinsics
from triton_ops.library import Gate
from triton_ops.library.autocast import promote, to_float32
from triton_ops.library.gate import ABOVE_ONE, ROUNDED_ONCE, WITHIN_ONE
from triton_ops.ops.pointwise.base import formulas
from triton_ops.ops.pointwise.base.declare import always, binary, on_the_cpu, unary
from triton_ops.ops.pointwise.base.formulas import linear_at_zero
from triton_ops.ops.pointwise.base.promotion import to_floats
from triton_ops.ops.pointwise.gradient.aten_backward import aten_backward
from triton_ops.ops.pointwise.gradient.in_range import product, quotient, radius, times_sigmoid_derivative
from triton_ops.ops.pointwise.gradient.trace import Term, where

__all__ = [
    "acos", "acos_", "acosh", "acosh_", "asin", "asin_", "asinh", "asinh_", "atan", "atan2", "atan2_",
    "atan_", "atanh", "atanh_", "cos", "cos_", "cosh", "cosh_", "sin", "sin_", "sinh", "sinh_", "tan", "tan_",
    "tanh", "tanh_",
]  # fmt: skip


def _one_minus_square(x: Term) -> Term:
    """As a product, which does not cancel near 1."""
    return (1 - x) * (1 + x)


def _is_large(x: Term) -> Term:
    """Then 1 is nothing beside its square, which may overflow."""
    return x.abs() > 1e9


def _atan_derivative(g: Term, self: Term) -> Term:
    return quotient(g, 1, 1, where(_is_large(self), self, self * self + 1), where(_is_large(self), self, 1))


def _over_root(g: Term, x: Term, square: Term) -> Term:
    return g / where(_is_large(x), x.abs(), square.sqrt())


def _times_hyperbolic(g: Term, x: Term, function: Term) -> Term:
    """Where sinh or cosh overflows, its magnitude is half of exp(|x|)."""
    return product(g, 1, function, where(x.abs() > 1, x.abs() - math.log(2), math.inf))


sin, sin_ = unary(
    "sin", intrinsics.unary, to_floats, lambda g, self: g * self.cos(), formula=linear_at_zero(torch.sin)
)
cos, cos_ = unary("cos", intrinsics.unary, to_floats, lambda g, self: -g * self.sin())
tan, tan_ = unary(
    "tan",
    intrinsics.unary,
    to_floats,
    lambda g, self: g * (1 + self.tan().square()),
    formula=linear_at_zero(torch.tan),
    autocast=to_float32,
)
asin, asin_ = unary(
    "asin",
    elementary.asin,
    to_floats,
    lambda g, self: g * _one_minus_square(self).rsqrt(),
    opaque=always,
    autocast=to_float32,
    gate=Gate(ROUNDED_ONCE, WITHIN_ONE),
)
acos, acos_ = unary(
    "acos",
    elementary.acos,
    to_floats,
    lambda g, self: -g * _one_minus_square(self).rsqrt(),
    opaque=always,
    autocast=to_float32,
    gate=Gate(ROUNDED_ONCE, WITHIN_ONE),
)
atan, atan_ = unary("atan", elementary.atan, to_floats, _atan_derivative, opaque=always)

sinh, sinh_ = unary(
    "sinh",
    elementary.sinh,
    to_floats,
    lambda g, self: _times_hyperbolic(g, self, self.cosh()),
    formula=formulas.sinh,
    autocast=to_float32,
)
cosh, cosh_ = unary(
    "cosh",
    intrinsics.unary,
    to_floats,
    lambda g, self: _times_hyperbolic(g, self, self.sinh()),
    formula=formulas.cosh,
    autocast=to_float32,
)
tanh, tanh_ = unary(
    "tanh",
    intrinsics.unary,
    to_floats,
    lambda g, self: times_sigmoid_derivative(g, self * 2, 4),
    formula=linear_at_zero(torch.tanh),
    aten=["tanh", aten_backward("tanh", lambda g, out: g * ((1 - out) * (1 + out)), "output")],
)
asinh, asinh_ = unary(
    "asinh", elementary.asinh, to_floats, lambda g, self: _over_root(g, self, self * self + 1), opaque=always
)
acosh, acosh_ = unary(
    "acosh",
    elementary.acosh,
    to_floats,
    lambda g, self: _over_root(g, self, (self.abs() - 1) * (self.abs() + 1)),
    opaque=always,
    gate=Gate(ROUNDED_ONCE, ABOVE_ONE),
)
atanh, atanh_ = unary(
    "atanh",
    intrinsics.unary,
    to_floats,
    lambda g, self: g / _one_minus_square(self),
    formula=linear_at_zero(torch.atanh),
    opaque=on_the_cpu,
    gate=Gate(ROUNDED_ONCE, WITHIN_ONE),
)


def _over_squared_radius(g: Term, side: Term, self: Term, other: Term) -> Term:
    larger, growth = radius(self, other)
    return where(larger == 0, g * 0, quotient(g, side, growth.reciprocal(), larger, larger))


atan2, atan2_ = binary(
    "atan2",
    elementary.atan2,
    to_floats,
    (
        lambda g, self, other: _over_squared_radius(g, other, self, other),
        lambda g, self, other: _over_squared_radius(g, -self, self, other),
    ),
    opaque=always,
    autocast=promote,
)
