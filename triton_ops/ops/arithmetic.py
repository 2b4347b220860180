"""add, sub, mul, div and neg."""

import operator
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from triton_ops import _compat, dtypes
from triton_ops.dtypes import Number, Operand
from triton_ops.kernels import numerics
from triton_ops.library import Param
from triton_ops.library.overload import as_number
from triton_ops.ops.pointwise import Types, common_type, pointwise, promoted

_BINARY: dict[str, Any] = {
    "operands": ("self", "other"),
    "overloads": {"Tensor": (), "Scalar": ("other",), "ScalarSelf": ("self",), "Scalars": ("self", "other")},
    "has_out": True,
    "casts_to_out": True,
}
_ALPHA = (Param("alpha", "Scalar", 1),)


def _add_types(self: Operand, other: Operand, alpha: Number) -> Types:
    result, (compute, _), _ = common_type(self, other)
    given = dtypes.dtype_of(alpha)
    if given == torch.bool and result != torch.bool:
        raise RuntimeError("Boolean alpha only supported for Boolean results.")
    if given.is_floating_point and dtypes.is_integral(result):
        raise RuntimeError("For integral input tensors, argument alpha must not be a floating point number.")
    scale = torch.bool if result == torch.bool else compute
    return Types(result, (compute, compute, scale), {2: dtypes.number_range(scale)})


def _sub_types(self: Operand, other: Operand, alpha: Number) -> Types:
    if torch.bool in (dtypes.dtype_of(self), dtypes.dtype_of(other)):
        raise _compat.BOOL_ARITHMETIC_ERROR(
            "Subtraction with a bool operand is not supported. Use `^` or `~` on masks."
        )
    types = _add_types(self, other, alpha)
    low, high = types.ranges[2]
    return types._replace(ranges={2: (-high, -low)})  # eager adds -alpha


def _in_aten(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def reference(self: Any, other: Any, alpha: Any, **out: Tensor) -> Tensor:
        if isinstance(alpha, torch.SymFloat):  # Inductor 2.11 keeps using the value that it first saw
            result = dtypes.result_type((self, other))
            other = other.to(result) if isinstance(other, Tensor) else other
            other, alpha = operator.mul(other, alpha), 1
        return function(self, other, alpha=alpha, **out)

    return reference


def _scaled(gradient: Tensor, factor: Any) -> Tensor:
    return gradient if isinstance(factor, int) and factor == 1 else mul(gradient, factor)


@pointwise(
    _in_aten(torch.add),
    in_place=Tensor.add_,
    params=_ALPHA,
    types=_add_types,
    grads=(lambda g: g, lambda g, alpha: _scaled(g, alpha)),
    **_BINARY,
)
@triton.jit
def _add(a: tl.tensor, b: tl.tensor, alpha: tl.tensor) -> tl.tensor:
    return a + alpha * b


@pointwise(
    _in_aten(torch.sub),
    in_place=Tensor.sub_,
    params=_ALPHA,
    types=_sub_types,
    grads=(lambda g: g, lambda g, alpha: _scaled(g, -alpha)),
    **_BINARY,
)
@triton.jit
def _sub(a: tl.tensor, b: tl.tensor, alpha: tl.tensor) -> tl.tensor:
    return a - alpha * b


@pointwise(
    torch.mul,
    in_place=Tensor.mul_,
    grads=(lambda g, other: mul(g, other), lambda g, self: mul(g, self)),
    **_BINARY,
)
@triton.jit
def _mul(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a * b


def _div_types(self: Operand, other: Operand, rounding_mode: str | None) -> Types:
    if rounding_mode not in (None, "trunc", "floor"):
        raise RuntimeError(
            f"expected rounding_mode to be one of None, 'trunc', or 'floor' but found {rounding_mode!r}"
        )
    result = dtypes.result_type((self, other))
    if rounding_mode and result == torch.bool:
        raise NotImplementedError(f"rounding_mode={rounding_mode!r} is not implemented for bool")
    return promoted(result if rounding_mode else dtypes.floating(result), 2)


def _div_by_numerator(g: Tensor, other: Operand, rounding_mode: str | None) -> Tensor:
    return torch.zeros_like(g) if rounding_mode else div(g, other)


def _div_by_denominator(g: Tensor, self: Operand, other: Tensor, rounding_mode: str | None) -> Tensor:
    # Dividing twice stays in range where the square of `other` would not.
    return torch.zeros_like(g) if rounding_mode else mul(neg(g), div(div(self, other), other))


@triton.jit
def _floor_quotient(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """As Python's `//` on floats: floor(a / b) is one too high where the division rounds up to an integer."""
    remainder = numerics.fmod(a, b)
    multiple = tl.where(b == 0, a, a - remainder)
    # The GPU divides 0 on a slow path, and this 0 has lost its sign anyway.
    is_zero = (multiple == 0) & (b != 0)
    zero = a * 0 * tl.where(b < 0, -1, 1)
    nearly_whole = tl.where(is_zero, zero, numerics.divide(tl.where(is_zero, b, multiple), b))
    nearly_whole = tl.where((remainder != 0) & ((remainder < 0) != (b < 0)), nearly_whole - 1, nearly_whole)
    whole = tl.floor(nearly_whole)
    return tl.where(nearly_whole - whole > 0.5, whole + 1, whole)


@pointwise(
    torch.div,
    in_place=Tensor.div_,
    params=(Param("rounding_mode", "str?", None),),
    types=_div_types,
    grads=(_div_by_numerator, _div_by_denominator),
    **_BINARY,
)
@triton.jit
def _div(a: tl.tensor, b: tl.tensor, rounding_mode: tl.constexpr) -> tl.tensor:
    if a.dtype.is_int():
        quotient = a // b  # Triton truncates
        if rounding_mode == "floor":
            quotient -= ((quotient * b != a) & ((a < 0) != (b < 0))).to(a.dtype)
    elif rounding_mode == "floor":
        quotient = _floor_quotient(a, b)
    else:
        quotient = numerics.divide(a, b)
        if rounding_mode == "trunc":
            quotient = tl.where(quotient < 0, tl.ceil(quotient), tl.floor(quotient))
    return quotient


def _neg_types(self: Tensor) -> Types:
    if self.dtype == torch.bool:
        raise _compat.BOOL_ARITHMETIC_ERROR(
            "Negation of a bool tensor is not supported. Use `~` to invert a mask."
        )
    return common_type(self)


@pointwise(torch.neg, in_place=Tensor.neg_, has_out=True, types=_neg_types, grads=(lambda g: neg(g),))
@triton.jit
def _neg(a: tl.tensor) -> tl.tensor:
    if a.dtype.is_floating():
        return a * -1  # Triton's -a is 0 - a, which gives +0 for +0
    else:
        return -a


def add(input: Operand, other: Operand, *, alpha: Number = 1, out: Tensor | None = None) -> Tensor:
    """``input + alpha * other``, as `torch.add`."""
    return _add(input, other, alpha=as_number("add", "alpha", alpha), out=out)


def add_(input: Tensor, other: Operand, *, alpha: Number = 1) -> Tensor:
    """`add`, written into `input`."""
    return _add.in_place(input, other, alpha=as_number("add_", "alpha", alpha))


def sub(input: Operand, other: Operand, *, alpha: Number = 1, out: Tensor | None = None) -> Tensor:
    """``input - alpha * other``, as `torch.sub`."""
    return _sub(input, other, alpha=as_number("sub", "alpha", alpha), out=out)


def sub_(input: Tensor, other: Operand, *, alpha: Number = 1) -> Tensor:
    """`sub`, written into `input`."""
    return _sub.in_place(input, other, alpha=as_number("sub_", "alpha", alpha))


def mul(input: Operand, other: Operand, *, out: Tensor | None = None) -> Tensor:
    """``input * other``, as `torch.mul`."""
    return _mul(input, other, out=out)


def mul_(input: Tensor, other: Operand) -> Tensor:
    """`mul`, written into `input`."""
    return _mul.in_place(input, other)


def div(
    input: Operand, other: Operand, *, rounding_mode: str | None = None, out: Tensor | None = None
) -> Tensor:
    """``input / other``, as `torch.div`. `rounding_mode` is None, "trunc" or "floor"."""
    return _div(input, other, rounding_mode=rounding_mode, out=out)


def div_(input: Tensor, other: Operand, *, rounding_mode: str | None = None) -> Tensor:
    """`div`, written into `input`."""
    return _div.in_place(input, other, rounding_mode=rounding_mode)


def neg(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """``-input``, as `torch.neg`."""
    return _neg(input, out=out)


def neg_(input: Tensor) -> Tensor:
    """`neg`, written into `input`."""
    return _neg.in_place(input)
