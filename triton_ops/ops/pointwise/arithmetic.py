"""Sums and products."""

from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from triton_ops import dtypes
from triton_ops._compat.dispatcher import BOOL_ARITHMETIC_ERROR
from triton_ops._compat.language import jit
from triton_ops.dtypes import Number, Operand
from triton_ops.kernels.math import exponents, in_range, intrinsics
from triton_ops.library import Aten, Gate
from triton_ops.library.aten import Named
from triton_ops.library.autocast import promote
from triton_ops.library.function import as_number
from triton_ops.library.gate import DIVISORS, NOISY, ROUNDED_ONCE
from triton_ops.ops.pointwise.base import formulas
from triton_ops.ops.pointwise.base.declare import ANY_NUMBERS, binary, entry, partials, unary
from triton_ops.ops.pointwise.base.promotion import (
    Types,
    common_type,
    floats_only,
    not_bool,
    range_of,
    with_scalars,
)
from triton_ops.ops.pointwise.gradient.in_range import product, quotient
from triton_ops.ops.pointwise.gradient.trace import Term, where

__all__ = [
    "add", "add_", "addcdiv", "addcdiv_", "addcmul", "addcmul_", "lerp", "lerp_", "mul", "mul_", "neg",
    "neg_", "sub", "sub_",
]  # fmt: skip


def _add_types(self: Operand, other: Operand, alpha: Number) -> Types:
    result = dtypes.result_type((self, other))
    compute, given = dtypes.compute_type(result), dtypes.dtype_of(alpha)
    if given == torch.bool and result != torch.bool:
        raise RuntimeError("Boolean alpha only supported for Boolean results.")
    if given.is_floating_point and dtypes.is_integral(result):
        raise RuntimeError("For integral input tensors, argument alpha must not be a floating point number.")
    scale = torch.bool if result == torch.bool else compute
    return Types(result, (compute, compute, scale), {2: range_of(result)})


def _sub_types(self: Operand, other: Operand, alpha: Number) -> Types:
    if torch.bool in (dtypes.dtype_of(self), dtypes.dtype_of(other)):
        raise BOOL_ARITHMETIC_ERROR(
            "Subtraction with a bool operand is not supported. Use `^` or `~` on masks."
        )
    types = _add_types(self, other, alpha)
    bounds = types.ranges[2]
    return types._replace(
        ranges={2: bounds._replace(low=-bounds.high, high=-bounds.low)}
    )  # eager adds -alpha


def _with_factor(name: str, factor: str) -> dict[str, Any]:
    """The fields of an op whose one param scales its second operand."""

    def reference(self: Any, second: Any, *others: Tensor, **params: Any) -> Tensor:
        if isinstance(params[factor], torch.SymFloat):  # only as an operand does it stay variable
            result = dtypes.result_type((self, second, *others))
            second = second.to(result) if isinstance(second, Tensor) else second
            second = second * params.pop(factor)
        return getattr(torch, name)(self, second, *others, **params)

    return {
        "reference": reference,
        "in_place": getattr(Tensor, f"{name}_"),
        "aten": [name],
        "has_out": True,
        "casts_to_out": True,
        "takes_symbolic_floats": True,
    }


def _is_one(factor: Any) -> bool:
    return isinstance(factor, int) and factor == 1


def _scaled(g: Term, factor: Any) -> Term:
    return g if _is_one(factor) else g * factor


def _scaled_product(g: Term, x: Term, factor: Any) -> Term:
    return g * x if _is_one(factor) else product(g, x, factor)


_SUM_GATE = Gate(lambda named: ROUNDED_ONCE if named.get("alpha", 1) == 1 else NOISY)


def _swapped(named: Named) -> Named:
    return named | {"self": named["other"], "other": named["self"]}


def _sum_fields(name: str, *more: Aten) -> dict[str, Any]:
    """Of add and sub. ``alpha * other`` may overflow where the sum does not."""
    fields = _with_factor(name, "alpha")

    def formula(a: Operand, b: Operand, alpha: Any) -> Tensor:
        like = next(x for x in (a, b) if isinstance(x, Tensor))
        b = formulas.as_tensor(b, like.dtype, like.device)
        scale = torch.where((b * alpha).isinf(), b.new_full((), 0.5), 1)
        return fields["reference"](a * scale, b * scale, alpha=alpha) / scale

    fields |= {"aten": [name, *more], "same_bits": True}
    return fields | {"formula": formula, "is_plain": lambda *_, alpha: _is_one(alpha)}


@entry(
    "add.Tensor(Tensor self, Tensor other, *, Scalar alpha=1) -> Tensor",
    numbers=ANY_NUMBERS,
    types=_add_types,
    derivatives=partials(lambda g: g, lambda g, alpha: _scaled(g, alpha)),
    **_sum_fields("add"),
    gate=_SUM_GATE,
)
@jit
def _add(a: tl.tensor, b: tl.tensor, alpha: tl.tensor) -> tl.tensor:
    return intrinsics.fma(b, alpha, a) if a.dtype.is_floating() else a + alpha * b


def add(input: Operand, other: Operand, *, alpha: Number = 1, out: Tensor | None = None) -> Tensor:
    """``input + alpha * other``, as `torch.add`."""
    return _add(input, other, alpha=as_number("add", "alpha", alpha), out=out)


def add_(input: Tensor, other: Operand, *, alpha: Number = 1) -> Tensor:
    """`add`, written into `input`."""
    return _add.in_place(input, other, alpha=as_number("add_", "alpha", alpha))


@entry(
    "sub.Tensor(Tensor self, Tensor other, *, Scalar alpha=1) -> Tensor",
    numbers=ANY_NUMBERS,
    types=_sub_types,
    derivatives=partials(lambda g: g, lambda g, alpha: _scaled(g, -alpha)),
    **_sum_fields("sub", Aten("rsub", _swapped, calls="sub")),
    gate=_SUM_GATE,
)
@jit
def _sub(a: tl.tensor, b: tl.tensor, alpha: tl.tensor) -> tl.tensor:
    return intrinsics.fma(b, alpha * -1, a) if a.dtype.is_floating() else a - alpha * b


def sub(input: Operand, other: Operand, *, alpha: Number = 1, out: Tensor | None = None) -> Tensor:
    """``input - alpha * other``, as `torch.sub`."""
    return _sub(input, other, alpha=as_number("sub", "alpha", alpha), out=out)


def sub_(input: Tensor, other: Operand, *, alpha: Number = 1) -> Tensor:
    """`sub`, written into `input`."""
    return _sub.in_place(input, other, alpha=as_number("sub_", "alpha", alpha))


@jit
def _mul(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a * b


mul, mul_ = binary(
    "mul",
    _mul,
    common_type,
    (lambda g, other: g * other, lambda g, self: g * self),
    ANY_NUMBERS,
    takes_symbolic_floats=True,
    same_bits=True,
)


def _neg_types(self: Tensor) -> Types:
    if self.dtype == torch.bool:
        raise BOOL_ARITHMETIC_ERROR("Negation of a bool tensor is not supported. Use `~` to invert a mask.")
    return common_type(self)


@jit
def _neg(a: tl.tensor) -> tl.tensor:
    if a.dtype.is_floating():
        return a * -1  # Triton's -a is 0 - a, which gives +0 for +0
    else:
        return -a


neg, neg_ = unary("neg", _neg, _neg_types, lambda g: -g)  # aten gives a NaN other bits


def _lerp_types(self: Tensor, end: Tensor, weight: Operand) -> Types:
    for name, x in (("end", end), ("weight", weight)):
        if isinstance(x, Tensor) and x.dtype != self.dtype and (name == "end" or x.ndim):
            raise RuntimeError(f"expected dtype {self.dtype} for `{name}` but got dtype {x.dtype}")
    types = floats_only(self, end, weight if isinstance(weight, Tensor) else 0)
    return types._replace(ranges={2: range_of(types.inputs[2])})


def _lerp_by_weight(g: Term, self: Term, end: Term) -> Term:
    scale = where((end - self).isinf(), 0.5, 1)
    return g * (end * scale - self * scale) / scale


@entry(
    "lerp.Tensor(Tensor self, Tensor end, Tensor weight) -> Tensor",
    numbers={"Scalar": ("weight",)},
    types=_lerp_types,
    casts_to_out=True,
    derivatives=partials(
        lambda g, weight: g * (1 - weight),
        lambda g, weight: g * weight,
        _lerp_by_weight,
    ),
    formula=formulas.lerp,
    gate=Gate(NOISY),
)
@jit
def _lerp(start: tl.tensor, end: tl.tensor, weight: tl.tensor) -> tl.tensor:
    """From the nearer end, so that the weights 0 and 1 are exact."""
    near = tl.abs(weight) < 0.5
    overflows = tl.abs(end - start) == float("inf")
    start, end = tl.where(overflows, start * 0.5, start), tl.where(overflows, end * 0.5, end)
    result = intrinsics.fma(
        tl.where(near, weight, (1 - weight) * -1), end - start, tl.where(near, start, end)
    )
    return tl.where(overflows, result * 2, result)


def lerp(input: Tensor, end: Tensor, weight: Operand, *, out: Tensor | None = None) -> Tensor:
    """``input + weight * (end - input)``, as `torch.lerp`."""
    return _lerp(input, end, weight, out=out)


def lerp_(input: Tensor, end: Tensor, weight: Operand) -> Tensor:
    """`lerp`, written into `input`."""
    return _lerp.in_place(input, end, weight)


@entry(
    "addcmul(Tensor self, Tensor tensor1, Tensor tensor2, *, Scalar value=1) -> Tensor",
    autocast=promote,
    types=with_scalars(not_bool),
    derivatives=partials(
        lambda g: g,
        lambda g, tensor2, value: _scaled_product(g, tensor2, value),
        lambda g, tensor1, value: _scaled_product(g, tensor1, value),
    ),
    formula=formulas.addcmul,
    **_with_factor("addcmul", "value"),
    gate=Gate(NOISY),
)
@jit
def _addcmul(x: tl.tensor, a: tl.tensor, b: tl.tensor, value: tl.tensor) -> tl.tensor:
    if x.dtype.is_floating():
        a_mantissa, a_exponent = exponents.split_quickly(a)
        b_mantissa, b_exponent = exponents.split_quickly(b)
        first, second = in_range.balanced(value, a_mantissa * b_mantissa, a_exponent + b_exponent)
        # A value of 1 rounds only once, as in eager.
        return intrinsics.fma(tl.where(value == 1, a, first), tl.where(value == 1, b, second), x)
    else:
        return x + value * (a * b)


def addcmul(
    input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: Number = 1, out: Tensor | None = None
) -> Tensor:
    """``input + value * tensor1 * tensor2``, as `torch.addcmul`."""
    return _addcmul(input, tensor1, tensor2, value=as_number("addcmul", "value", value), out=out)


def addcmul_(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: Number = 1) -> Tensor:
    """`addcmul`, written into `input`."""
    return _addcmul.in_place(input, tensor1, tensor2, value=as_number("addcmul_", "value", value))


def _addcdiv_types(self: Tensor, tensor1: Tensor, tensor2: Tensor) -> Types:
    if dtypes.is_integral(tensor1.dtype) and dtypes.is_integral(tensor2.dtype):
        raise RuntimeError(
            "Integer division with addcdiv is not supported: convert an operand, or use `div`."
        )
    return common_type(self, tensor1, tensor2)


@entry(
    "addcdiv(Tensor self, Tensor tensor1, Tensor tensor2, *, Scalar value=1) -> Tensor",
    autocast=promote,
    types=with_scalars(_addcdiv_types),
    derivatives=partials(
        lambda g: g,
        lambda g, tensor2, value: quotient(g, value, 1, tensor2),
        lambda g, tensor1, tensor2, value: quotient(g, -value, tensor1, tensor2, tensor2),
    ),
    formula=formulas.addcdiv,
    **_with_factor("addcdiv", "value"),
    gate=Gate(NOISY, {"tensor2": DIVISORS}),
)
@jit
def _addcdiv(x: tl.tensor, a: tl.tensor, b: tl.tensor, value: tl.tensor) -> tl.tensor:
    a, a_exponent = exponents.split_quickly(a)
    b, b_exponent = exponents.split_quickly(b)
    first, second = in_range.balanced(value, intrinsics.divide(a, b), a_exponent - b_exponent)
    term = first * second  # as in eager, a subnormal one is rounded first
    is_small = tl.abs(term) < 2.0 ** (1 - x.dtype.exponent_bias)
    return intrinsics.fma(tl.where(is_small, term, first), tl.where(is_small, 1, second), x)


def addcdiv(
    input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: Number = 1, out: Tensor | None = None
) -> Tensor:
    """``input + value * tensor1 / tensor2``, as `torch.addcdiv`."""
    return _addcdiv(input, tensor1, tensor2, value=as_number("addcdiv", "value", value), out=out)


def addcdiv_(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: Number = 1) -> Tensor:
    """`addcdiv`, written into `input`."""
    return _addcdiv.in_place(input, tensor1, tensor2, value=as_number("addcdiv_", "value", value))
