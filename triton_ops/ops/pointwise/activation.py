"""Activations."""

import inspect
from collections.abc import Callable
from typing import Any, Protocol

import torch
import triton.language as tl
from torch import Tensor

from triton_ops._compat.language import jit
from triton_ops.dtypes import Number
from triton_ops.kernels.math import elementary, erf as erf_kernels, in_range, intrinsics
from triton_ops.kernels.math.intrinsics import larger, smaller
from triton_ops.library import Aten, Gate
from triton_ops.library.aten import Named
from triton_ops.library.autocast import to_float32
from triton_ops.library.function import OpFunction, as_number
from triton_ops.library.gate import NOISY, POSITIVE, ROUNDED_ONCE, WITH_ZEROS
from triton_ops.library.schema import parse
from triton_ops.ops.pointwise.base import formulas
from triton_ops.ops.pointwise.base.declare import (
    STEP,
    UnaryInPlace,
    entry,
    on_the_cpu,
    partials,
    published,
    unary,
)
from triton_ops.ops.pointwise.base.promotion import (
    Range,
    Types,
    floats_only,
    not_bool,
    range_of,
    to_floats,
    with_scalars,
)
from triton_ops.ops.pointwise.gradient.aten_backward import adapted_backward, adapter, aten_backward
from triton_ops.ops.pointwise.gradient.in_range import (
    minus_abs,
    split_exp,
    times_gated_slope,
    times_sigmoid,
    times_sigmoid_derivative,
)
from triton_ops.ops.pointwise.gradient.trace import Term, where

__all__ = [
    "elu", "elu_", "gelu", "gelu_", "hardsigmoid", "hardsigmoid_", "hardswish", "hardswish_", "hardtanh",
    "hardtanh_", "leaky_relu", "leaky_relu_", "mish", "mish_", "relu", "relu_", "sigmoid", "sigmoid_", "silu",
    "silu_", "softplus",
]  # fmt: skip

aten = torch.ops.aten


class Activation(Protocol):
    def __call__(self, input: Tensor, inplace: bool = False, *, out: Tensor | None = None) -> Tensor:
        """As the function of this name in `torch.nn.functional`."""


def _activation(
    schema: str, derivative: Callable[..., Any], backward: Aten | None = None, **fields: Any
) -> Callable[[Any], OpFunction]:
    """Unless given, aten's `backward` op takes the arguments of `derivative`."""
    name = parse(schema).name
    backward = backward or aten_backward(
        name, derivative, *list(inspect.signature(derivative).parameters)[1:]
    )
    defaults = {
        "reference": getattr(aten, name),
        "in_place": getattr(aten, name + "_", None),
        "has_out": True,
        "aten": [name, backward],
        "types": with_scalars(floats_only) if "Scalar" in schema else floats_only,
    }
    return entry(schema, derivatives=partials(derivative), **defaults | fields)


def _call(op: OpFunction, input: Tensor, inplace: bool, out: Tensor | None, **numbers: Any) -> Tensor:
    if inplace and out is not None:
        raise TypeError(f"triton_ops.{op.op.name}: inplace=True and out= exclude each other")
    params = {name: as_number(op.op.name, name, value) for name, value in numbers.items()}
    return op.in_place(input, **params) if inplace else op(input, out=out, **params)


def _without_params(
    name: str, function: Any, derivative: Callable[..., Any], **fields: Any
) -> tuple[Activation, UnaryInPlace]:
    op = _activation(f"{name}(Tensor self) -> Tensor", derivative, **fields)(function)

    def new(input: Tensor, inplace: bool = False, *, out: Tensor | None = None) -> Tensor:
        return _call(op, input, inplace, out)

    def in_place(input: Tensor) -> Tensor:
        return op.in_place(input)

    return (
        published(new, name, f"`{name}` of each element, as `torch.nn.functional.{name}`."),
        published(in_place, f"{name}_", f"`{name}`, written into `input`."),
    )


@jit
def _relu(x: tl.tensor) -> tl.tensor:
    return larger(x, tl.zeros_like(x))


relu, relu_ = _without_params(
    "relu",
    _relu,
    lambda g, out: where(out <= 0, 0, g),
    types=not_bool,
    backward=aten_backward(
        "threshold", lambda g, x, limit: where(x <= limit, 0, g), "self", "threshold", first=(1, 0)
    ),
    gate=Gate(ROUNDED_ONCE, WITH_ZEROS),
)

_LOST_SIGN = "a negative slope, in place"


def _leaky_derivative(g: Term, self: Term, negative_slope: float) -> Term:
    return where(self > 0, g, g * negative_slope)


def _leaky_backward(named: Named) -> Named | str:
    if named["self_is_result"] and named["negative_slope"] < 0:
        return _LOST_SIGN
    return adapter(_leaky_derivative, "self", "negative_slope", first=(1, 0))(named)


def _leaky_derivative_from_result(g: Term, out: Term, negative_slope: float) -> Term:
    if negative_slope < 0:
        raise RuntimeError(
            "triton_ops.leaky_relu_: with a negative slope, the result does not tell the derivative. "
            "Call the out-of-place version instead."
        )
    return where(out > 0, g, g * negative_slope)


@_activation(
    "leaky_relu(Tensor self, Scalar negative_slope=0.01) -> Tensor",
    _leaky_derivative,
    adapted_backward("leaky_relu", _leaky_backward),
    derivatives_in_place=partials(_leaky_derivative_from_result),
    gate=Gate(ROUNDED_ONCE, WITH_ZEROS),
)
@jit
def _leaky_relu(x: tl.tensor, negative_slope: tl.tensor) -> tl.tensor:
    return tl.where(x > 0, x, x * negative_slope)


def leaky_relu(
    input: Tensor, negative_slope: float = 0.01, inplace: bool = False, *, out: Tensor | None = None
) -> Tensor:
    """`input`, times `negative_slope` where it is not positive, as `torch.nn.functional.leaky_relu`."""
    return _call(_leaky_relu, input, inplace, out, negative_slope=negative_slope)


def leaky_relu_(input: Tensor, negative_slope: float = 0.01) -> Tensor:
    """`leaky_relu`, written into `input`."""
    return leaky_relu(input, negative_slope, True)


def _elu_derivative(g: Term, self: Term, alpha: float, scale: float, input_scale: float) -> Term:
    e, rest = split_exp(where(self <= 0, self * input_scale, 0))
    return where(self <= 0, rest(g) * (e * (input_scale * alpha * scale)), g * scale)


def _elu_derivative_from_result(g: Term, out: Term, alpha: float, scale: float, input_scale: float) -> Term:
    return where(out <= 0, g * input_scale * (out + alpha * scale), g * scale)


def _elu_backward(named: Named) -> Named | str:
    if named["is_result"] and named["alpha"] < 0:
        return _LOST_SIGN
    formula = _elu_derivative_from_result if named["is_result"] else _elu_derivative
    return adapter(formula, "self_or_result", "alpha", "scale", "input_scale")(named)


@_activation(
    "elu(Tensor self, Scalar alpha=1, Scalar scale=1, Scalar input_scale=1) -> Tensor",
    _elu_derivative,
    adapted_backward("elu", _elu_backward),
    formula=formulas.elu,
    opaque=on_the_cpu,
    gate=Gate(NOISY, WITH_ZEROS),
)
@jit
def _elu(
    x: tl.tensor, alpha: tl.tensor, scale: tl.tensor, input_scale: tl.tensor, half_result: tl.constexpr
) -> tl.tensor:
    return tl.where(x > 0, x * scale, elementary.expm1(x * input_scale, half_result) * (alpha * scale))


def elu(input: Tensor, alpha: float = 1.0, inplace: bool = False, *, out: Tensor | None = None) -> Tensor:
    """`input` where it is positive and ``alpha * expm1(input)`` elsewhere, as `torch.nn.functional.elu`."""
    return _call(_elu, input, inplace, out, alpha=alpha)


def elu_(input: Tensor, alpha: float = 1.0) -> Tensor:
    """`elu`, written into `input`."""
    return elu(input, alpha, True)


@jit
def _sigmoid(x: tl.tensor, half_result: tl.constexpr) -> tl.tensor:
    return in_range.times_sigmoid(tl.full(x.shape, 1, x.dtype), x, half_result)


sigmoid, sigmoid_ = unary(
    "sigmoid",
    _sigmoid,
    to_floats,
    lambda g, self: times_sigmoid_derivative(g, self),
    formula=formulas.sigmoid,
    aten=["sigmoid", aten_backward("sigmoid", lambda g, out: g * (1 - out) * out, "output")],
)


@jit
def _silu(x: tl.tensor, half_result: tl.constexpr) -> tl.tensor:
    return in_range.times_sigmoid(x, x, half_result)


silu, silu_ = _without_params(
    "silu",
    _silu,
    lambda g, self: times_gated_slope(g, self, self),
    formula=formulas.silu,
    gate=Gate(ROUNDED_ONCE),
)


entry(
    "_normal_cdf(Tensor self) -> Tensor",
    reference=formulas.normal_cdf,
    types=floats_only,
    derivatives=partials(lambda g, self: g * (self * self * -0.5).exp() * formulas.DENSITY_AT_ZERO),
    gate=STEP,
)(erf_kernels.normal_cdf)

entry(
    "_scaled_normal_tail(Tensor self) -> Tensor",
    reference=formulas.scaled_normal_tail,
    types=floats_only,
    derivatives=partials(lambda g, self, out: g * (self * out - formulas.DENSITY_AT_ZERO)),
    gate=Gate(NOISY, POSITIVE),
)(erf_kernels.scaled_tail)


def _gelu_derivative(g: Term, self: Term, approximate: str) -> Term:
    if approximate == "none":
        a = -minus_abs(self)
        e, rest = split_exp(a * a * -0.5)
        tail = e * (a._scaled_normal_tail() - a * formulas.DENSITY_AT_ZERO)
        return where(self < 0, rest(g) * tail, g * (1 - rest(tail)))
    # (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel for negative u.
    x = self.maximum(-40).minimum(40)  # from there on the slope is 0 or 1 in any precision
    linear, cubic = formulas.GELU_LINEAR, formulas.GELU_CUBIC
    return times_gated_slope(g, x * (linear + cubic * (x * x)), self * 0 + x * (linear + 3 * cubic * (x * x)))


def _gelu_types(self: Tensor, approximate: str) -> Types:
    if approximate not in ("none", "tanh"):
        raise RuntimeError(f"approximate must be either 'none' or 'tanh', but is {approximate!r}")
    return floats_only(self)


def _gelu_backward(named: Named) -> Named | str:
    is_known = named["approximate"] in ("none", "tanh")
    return adapter(_gelu_derivative, "self", "approximate")(named) if is_known else "unknown form"


@_activation(
    "gelu(Tensor self, *, str approximate='none') -> Tensor",
    _gelu_derivative,
    adapted_backward("gelu", _gelu_backward),
    types=_gelu_types,
    formula=formulas.gelu,
    gate=Gate(NOISY),
    differences="Keeps its relative accuracy for negative inputs.",
)
@jit
def _gelu(x: tl.tensor, approximate: tl.constexpr, half_result: tl.constexpr) -> tl.tensor:
    if approximate == "none":
        return erf_kernels.times_normal_cdf(x, half_result)
    else:
        return in_range.times_sigmoid(x, 1.5957691216057308 * (x + 0.044715 * (x * x * x)), half_result)


def gelu(input: Tensor, approximate: str = "none", *, out: Tensor | None = None) -> Tensor:
    """`input` times the normal distribution function of it, as `torch.nn.functional.gelu`."""
    return _gelu(input, approximate=approximate, out=out)


def gelu_(input: Tensor, approximate: str = "none") -> Tensor:
    """`gelu`, written into `input`."""
    return _gelu.in_place(input, approximate=approximate)


@_activation(
    "softplus(Tensor self, Scalar beta=1, Scalar threshold=20) -> Tensor",
    lambda g, self, beta, threshold: where(self * beta > threshold, g, times_sigmoid(g, self * beta)),
    formula=formulas.softplus,
    takes_scalars=True,
    autocast=to_float32,
    gate=Gate(NOISY),
)
@jit
def _softplus(x: tl.tensor, beta: tl.tensor, threshold: tl.tensor, half_result: tl.constexpr) -> tl.tensor:
    y, back = in_range.lifted(x * beta)
    if half_result:
        smooth = (elementary.plus_log1p(_relu(y), tl.exp(-tl.abs(y)), half_result)) * (1 / beta)
    else:
        smooth = intrinsics.unary(intrinsics.exp(y), "log1p")
        if beta != 1:  # the division costs more than the memory traffic leaves
            smooth = intrinsics.divide(smooth, beta)
    return tl.where(x * beta > tl.minimum(threshold, 40), x, smooth * back)  # past 40 it is x anyway


def softplus(
    input: Tensor, beta: float = 1.0, threshold: float = 20.0, *, out: Tensor | None = None
) -> Tensor:
    """``log1p(exp(beta * input)) / beta``, linear past the threshold, as `torch.nn.functional.softplus`."""
    return _call(_softplus, input, False, out, beta=beta, threshold=threshold)


@jit
def _mish(x: tl.tensor, half_result: tl.constexpr) -> tl.tensor:
    y, back = in_range.lifted(x)
    if half_result:  # tanh(log(1 + e)) is a ratio of polynomials in e
        e = intrinsics.exp(tl.minimum(y, 20), half_result)
        return x * intrinsics.divide(e * (e + 2), e * (e + 2) + 2, half_result) * back
    else:
        return x * intrinsics.unary(intrinsics.unary(intrinsics.exp(y), "log1p"), "tanh") * back


def _mish_derivative(g: Term, self: Term) -> Term:
    x = self.minimum(20)  # from there on the slope is 1 in any precision
    e, rest = split_exp(x)
    inverse = (e * (e + 2) + 2).reciprocal()
    return rest(g) * (inverse * (e * (e + 2) + 4 * (e + 1) * inverse * (e * x)))


mish, mish_ = _without_params(
    "mish",
    _mish,
    _mish_derivative,
    # aten's is NaN at an infinity.
    backward=aten_backward("mish", lambda g, x: _mish_derivative(g, x) + x * 0, "self"),
    formula=formulas.mish,
    gate=Gate(NOISY),
)


def _hardtanh_types(self: Tensor, **limits: Number) -> Types:
    types = with_scalars(not_bool)(self, **limits)
    unsigned = Range(0, 255, "is outside the range of an unsigned type")
    bounds = unsigned if self.dtype == torch.uint8 else range_of(self.dtype)
    return types._replace(ranges=dict.fromkeys((1, 2), bounds))


@_activation(
    "hardtanh(Tensor self, Scalar min_val=-1, Scalar max_val=1) -> Tensor",
    lambda g, self, min_val, max_val: where((self.clone() <= min_val) | (self.clone() >= max_val), 0, g),
    types=_hardtanh_types,
    gate=Gate(ROUNDED_ONCE, thresholds=True),
)
@jit
def _hardtanh(x: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return smaller(larger(x, low), high)


def hardtanh(
    input: Tensor,
    min_val: float = -1.0,
    max_val: float = 1.0,
    inplace: bool = False,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """`input`, kept between the two values, as `torch.nn.functional.hardtanh`."""
    if min_val > max_val:
        raise ValueError("triton_ops.hardtanh: min_val cannot be greater than max_val")
    return _call(_hardtanh, input, inplace, out, min_val=min_val, max_val=max_val)


def hardtanh_(input: Tensor, min_val: float = -1.0, max_val: float = 1.0) -> Tensor:
    """`hardtanh`, written into `input`."""
    return hardtanh(input, min_val, max_val, True)


_WITH_A_SIXTH: dict[str, Any] = {
    "gate": Gate(NOISY._replace(precision=torch.float32)),
    "differences": "In fp64, eager's 1/6 has the precision of fp32.",
}


@jit
def _ramp(x: tl.tensor) -> tl.tensor:
    return smaller(_relu(x + 3), tl.full(x.shape, 6, x.dtype))


@jit
def _hardsigmoid(x: tl.tensor) -> tl.tensor:
    return _ramp(x) * (1 / 6)


hardsigmoid, hardsigmoid_ = _without_params(
    "hardsigmoid",
    _hardsigmoid,
    lambda g, self: where((self > -3) & (self < 3), g * (1 / 6), 0),
    **_WITH_A_SIXTH,
)


@jit
def _hardswish(x: tl.tensor) -> tl.tensor:
    return tl.where(x >= 3, x, x * _relu(x + 3) * (1 / 6))


hardswish, hardswish_ = _without_params(
    "hardswish",
    _hardswish,
    lambda g, self: where(self <= -3, 0, where(self < 3, g * ((self + 1.5) * (1 / 3)), g)),
    formula=formulas.hardswish,
    **_WITH_A_SIXTH,
)
