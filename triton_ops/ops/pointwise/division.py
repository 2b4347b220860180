"""Quotients and remainders."""

from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from triton_ops import dtypes
from triton_ops._compat.language import jit
from triton_ops.dtypes import Operand
from triton_ops.kernels.math import intrinsics
from triton_ops.library import Gate
from triton_ops.library.autocast import to_float32
from triton_ops.library.gate import AWAY_FROM_ZERO, DIVISORS, ROUNDED_ONCE
from triton_ops.ops.pointwise.base import formulas
from triton_ops.ops.pointwise.base.declare import (
    ANY_NUMBERS,
    EITHER_NUMBER,
    NUMBER_SECOND,
    always,
    binary,
    entry,
    partials,
    unary,
)
from triton_ops.ops.pointwise.base.promotion import Types, not_bool, promoted, rounding_first, to_floats
from triton_ops.ops.pointwise.gradient.in_range import quotient
from triton_ops.ops.pointwise.gradient.trace import Term, as_term, where

__all__ = [
    "div", "div_", "floor_divide", "floor_divide_", "fmod", "fmod_", "reciprocal", "reciprocal_", "remainder",
    "remainder_",
]  # fmt: skip


_DIVISION = Gate(ROUNDED_ONCE, {"other": DIVISORS})
_REMAINDER = Gate(ROUNDED_ONCE, {"other": DIVISORS}, extremes_on_the_cpu=False)


@jit
def _opposed(rest: tl.tensor, divisor: tl.tensor) -> tl.tensor:
    """Whether `rest` is not 0, and of the other sign."""
    if rest.dtype.is_int():
        return (rest != 0) & ((rest < 0) != (divisor < 0))
    else:
        return rest * intrinsics.copysign(tl.full(rest.shape, 1, rest.dtype), divisor) < 0


@jit
def _floor_divide(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """As Python's `//`: floor(a / b) is one too high where the division rounds up to an integer."""
    if a.dtype.is_int():
        quotient = a // b  # Triton truncates
        return quotient - _opposed(a - quotient * b, b).to(a.dtype)
    else:
        whole = tl.floor(intrinsics.divide(a, b))
        rest = tl.where(whole == 0, a, intrinsics.fma(-whole, b, a))  # its sign is exact
        whole = tl.where(_opposed(rest, b), whole - 1, whole)
        return tl.where((tl.abs(a) == float("inf")) & (b != 0), float("nan"), whole)


floor_divide, floor_divide_ = binary(
    "floor_divide",
    _floor_divide,
    not_bool,
    (lambda g: 0, lambda g: 0),
    EITHER_NUMBER,
    opaque=always,
    formula=formulas.floor_divide,
    divides=True,
    gate=_DIVISION,
    differences='As `div` with `rounding_mode="floor"`. Has a derivative, of 0.',
)


def _div_types(self: Operand, other: Operand, rounding_mode: str | None) -> Types:
    if rounding_mode not in (None, "trunc", "floor"):
        raise RuntimeError(
            f"expected rounding_mode to be one of None, 'trunc', or 'floor' but found {rounding_mode!r}"
        )
    result = dtypes.result_type((self, other))
    if rounding_mode and result == torch.bool:
        raise NotImplementedError(f"rounding_mode={rounding_mode!r} is not implemented for bool")
    return promoted(result if rounding_mode else dtypes.floating(result), 2)


@entry(
    "div.Tensor(Tensor self, Tensor other, *, str? rounding_mode=None) -> Tensor",
    numbers=ANY_NUMBERS,
    types=_div_types,
    divides=True,
    takes_symbolic_floats=True,
    casts_to_out=True,
    derivatives=partials(
        lambda g, other, rounding_mode: 0 if rounding_mode else g / other,
        lambda g, self, other, rounding_mode: 0 if rounding_mode else quotient(g, self, -1, other, other),
    ),
    formula=formulas.div,
    is_plain=lambda *_, rounding_mode: not rounding_mode,
    opaque=lambda *_, rounding_mode: bool(rounding_mode),  # Inductor's quotient is not correctly rounded
    gate=_DIVISION,
    differences="Divides by a number, where eager multiplies by its inverse. "
    "With a `rounding_mode`, fp16 and bf16 round the fp32 quotient.",
)
@jit
def _div(a: tl.tensor, b: tl.tensor, rounding_mode: tl.constexpr) -> tl.tensor:
    if rounding_mode == "floor":
        return _floor_divide(a, b)
    elif a.dtype.is_int():
        return a // b
    elif rounding_mode == "trunc":
        return intrinsics.unary(intrinsics.divide(a, b), "trunc")
    else:
        return intrinsics.divide(a, b)


def div(
    input: Operand, other: Operand, *, rounding_mode: str | None = None, out: Tensor | None = None
) -> Tensor:
    """``input / other``, as `torch.div`. `rounding_mode` is None, "trunc" or "floor"."""
    return _div(input, other, rounding_mode=rounding_mode, out=out)


def div_(input: Tensor, other: Operand, *, rounding_mode: str | None = None) -> Tensor:
    """`div`, written into `input`."""
    return _div.in_place(input, other, rounding_mode=rounding_mode)


reciprocal, reciprocal_ = unary(
    "reciprocal",
    intrinsics.reciprocal,
    to_floats,
    lambda g, self: quotient(g, -1, 1, self, self),
    autocast=to_float32,
    gate=Gate(ROUNDED_ONCE, AWAY_FROM_ZERO),
)


@jit
def _fmod(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    if a.dtype.is_int():
        return a % b
    else:
        return intrinsics.binary(a, b, "fmod")  # exact, which a compiled `%` is not


def _by_divisor(g: Term, self: Any, other: Term, whole: Term) -> Term:
    """Minus the `whole` quotient, which needs no rounding where it overflows."""
    huge = whole.isinf()
    return quotient(g, where(huge, self, whole), -1, where(huge, other, 1))


def _truncated(a: Term, b: Any) -> Term:
    """By floor division, which stays exact under torch.compile."""
    return where(a.isinf(), a / b, a.abs().floor_divide(as_term(b).abs()).copysign(a / b))


fmod, fmod_ = binary(
    "fmod",
    _fmod,
    rounding_first(not_bool),
    (lambda g: g, lambda g, self, other: _by_divisor(g, self, other, _truncated(self, other))),
    NUMBER_SECOND,
    divides=True,
    formula=formulas.in_steps(torch.fmod),
    opaque=always,
    gate=_REMAINDER,
)


@jit
def _remainder(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    rest = _fmod(a, b)
    return tl.where(_opposed(rest, b), rest + b, rest)


remainder, remainder_ = binary(
    "remainder",
    _remainder,
    rounding_first(not_bool),
    (lambda g: g, lambda g, self, other: _by_divisor(g, self, other, as_term(self).floor_divide(other))),
    EITHER_NUMBER,
    divides=True,
    formula=formulas.in_steps(torch.remainder),
    opaque=always,
    gate=_REMAINDER,
)
