"""The trigonometric and hyperbolic functions, and their inverses."""

from triton_ops.kernels import elementary, maths
from triton_ops.ops.pointwise.entries import (
    binary,
    in_float32,
    unary,
)
from triton_ops.ops.pointwise.formulas import Term, where
from triton_ops.ops.pointwise.promotion import (
    to_floats,
)


def _one_minus_square(x: Term) -> Term:
    """As a product, which does not cancel near 1."""
    return (1 - x) * (1 + x)


sin, sin_ = unary("sin", maths.unary, to_floats, lambda g, self: g * self.cos())
cos, cos_ = unary("cos", maths.unary, to_floats, lambda g, self: -g * self.sin())
tan, tan_ = unary("tan", maths.unary, to_floats, lambda g, out: g * (1 + out * out), autocast=in_float32)
asin, asin_ = unary(
    "asin",
    elementary.asin,
    to_floats,
    lambda g, self: g * _one_minus_square(self).rsqrt(),
    autocast=in_float32,
)
acos, acos_ = unary(
    "acos",
    elementary.acos,
    to_floats,
    lambda g, self: -g * _one_minus_square(self).rsqrt(),
    autocast=in_float32,
)
atan, atan_ = unary("atan", elementary.atan, to_floats, lambda g, self: g / (self * self + 1))

sinh, sinh_ = unary("sinh", elementary.sinh, to_floats, lambda g, self: g * self.cosh(), autocast=in_float32)
cosh, cosh_ = unary("cosh", maths.unary, to_floats, lambda g, self: g * self.sinh(), autocast=in_float32)
tanh, tanh_ = unary("tanh", maths.unary, to_floats, lambda g, out: g * _one_minus_square(out))
asinh, asinh_ = unary("asinh", elementary.asinh, to_floats, lambda g, self: g * (self * self + 1).rsqrt())
acosh, acosh_ = unary("acosh", elementary.acosh, to_floats, lambda g, self: g * (self * self - 1).rsqrt())
atanh, atanh_ = unary("atanh", maths.unary, to_floats, lambda g, self: g / _one_minus_square(self))


def _over_squared_radius(g: Term, side: Term, self: Term, other: Term) -> Term:
    radius = self.hypot(other)
    return g * where(radius == 0, 0, side / radius / radius)


atan2, atan2_ = binary(
    "atan2",
    elementary.atan2,
    to_floats,
    (
        lambda g, self, other: _over_squared_radius(g, other, self, other),
        lambda g, self, other: _over_squared_radius(g, -self, self, other),
    ),
)
