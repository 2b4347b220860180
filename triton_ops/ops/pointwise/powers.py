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
from triton_ops.ops.pointwise.entries import (
    binary,
    entry,
    in_float32,
    slopes,
    unary,
)
from triton_ops.ops.pointwise.family import follow_operands
from triton_ops.ops.pointwise.formulas import Term, as_term, where
from triton_ops.ops.pointwise.promotion import (
    Range,
    Types,
    common_type,
    floats_only,
    promoted,
    refuse,
    to_floats,
)

_LN2, _LN10 = math.log(2), math.log(10)

exp, exp_ = unary("exp", maths.unary, to_floats, lambda g, out: g * out, autocast=in_float32)
exp2, exp2_ = unary("exp2", maths.unary, to_floats, lambda g, out: g * out * _LN2)
expm1, expm1_ = unary("expm1", elementary.expm1, to_floats, lambda g, out: g * (out + 1), autocast=in_float32)
log, log_ = unary("log", maths.unary, to_floats, lambda g, self: g / self, autocast=in_float32)
log2, log2_ = unary("log2", maths.unary, to_floats, lambda g, self: g / (self * _LN2), autocast=in_float32)
log10, log10_ = unary(
    "log10", maths.unary, to_floats, lambda g, self: g / (self * _LN10), autocast=in_float32
)
log1p, log1p_ = unary("log1p", maths.unary, to_floats, lambda g, self: g / (self + 1), autocast=in_float32)
sqrt, sqrt_ = unary("sqrt", maths.sqrt, to_floats, lambda g, out: g / (2 * out))
rsqrt, rsqrt_ = unary(
    "rsqrt", maths.unary, to_floats, lambda g, out: -0.5 * g * (out * out * out), autocast=in_float32
)
erf, erf_ = unary(
    "erf", gaussian.erf, to_floats, lambda g, self: g * (-(self * self)).exp() * (2 / math.sqrt(math.pi))
)
hypot, hypot_ = binary(
    "hypot",
    elementary.hypot,
    floats_only,
    (lambda g, self, out: g * (self / out), lambda g, other, out: g * (other / out)),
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
        lambda g, self, other: g * (self - other).sigmoid(),
        lambda g, self, other: g * (other - self).sigmoid(),
    ),
)


@jit
def _square(x: tl.tensor) -> tl.tensor:
    return x * x


square, square_ = unary(
    "square",
    _square,
    lambda self: promoted(dtypes.result_type((self, 2)), 1),
    lambda g, self: g * (2 * self),
    casts_to_out=True,
    autocast=in_float32,
)


def _pow_types(self: Operand, exponent: Operand) -> Types:
    types = common_type(self, exponent)
    if types.result == torch.bool and isinstance(exponent, Tensor):
        raise refuse(torch.bool)
    if not dtypes.is_integral(types.result):
        return types
    most = torch.iinfo(types.inputs[1]).max
    return types._replace(ranges={1: Range(0, most, f"is outside [0, {most}], as integer powers must be")})


def _by_base(g: Term, self: Term, exponent: Any) -> Any:
    if isinstance(exponent, Term):
        return where(exponent == 0, 0, g * (exponent * self.pow(exponent - 1)))
    return 0 if exponent == 0 else g * (exponent * self.pow(exponent - 1))


def _by_exponent(g: Term, self: Any, exponent: Term, out: Term) -> Term:
    base = as_term(self)
    return g * where((base == 0) & (exponent >= 0), 0, out * base.log())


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
