"""Runs a formula that is written in torch's ops on ours, which have derivatives of any order."""

import functools
from collections.abc import Callable
from typing import Any

import triton.language as tl
from torch import Tensor
from torch.overrides import TorchFunctionMode, wrap_torch_function

from triton_ops._compat.language import jit
from triton_ops.kernels.math import exponents as in_kernels
from triton_ops.library.register import REGISTERED
from triton_ops.ops import exponents
from triton_ops.ops.pointwise import (
    arithmetic,
    clamp as clamps,
    comparison,
    copy as copies,
    division,
    powers,
    rounding,
    where,
)
from triton_ops.ops.pointwise.base import formulas
from triton_ops.ops.pointwise.base.declare import entry
from triton_ops.ops.pointwise.base.promotion import floats_only
from triton_ops.ops.reduce import minmax, sum as sums


def _inverse_unit_in_aten(self: Tensor) -> Tensor:
    return exponents.power_of_two(-exponents.exponent_of(self), self.dtype)


@entry(reference=_inverse_unit_in_aten, name="_inverse_unit", types=floats_only)
@jit
def _inverse_unit(x: tl.tensor) -> tl.tensor:
    exponent = tl.minimum(in_kernels.exponent_of(x), x.dtype.exponent_bias - 1)
    return in_kernels.power_of_two(-exponent, x.dtype)


def _step(function: Callable[..., Tensor], name: str) -> Callable[..., Tensor]:
    """A step for formulas that torch has no op for."""
    step = wrap_torch_function(lambda *operands: operands)(function)
    step.__name__ = name
    return step


inverse_unit = _step(_inverse_unit_in_aten, "inverse_unit")
"""The power of two that takes an fp32 or fp64 number near 1."""

exp = _step(formulas.exp, "exp")
quotient = _step(formulas.quotient, "quotient")

_OURS: dict[str, Callable[..., Any]] = {"inverse_unit": _inverse_unit, "quotient": REGISTERED["_quotient"]}
for _module, _names in (
    (arithmetic, "add sub mul neg"),
    (clamps, "clamp maximum"),
    (copies, "to"),
    (division, "div reciprocal"),
    (minmax, "amax amin"),
    (powers, "exp log rsqrt sqrt"),
    (comparison, "eq gt lt isfinite"),
    (rounding, "abs"),
    (sums, "mean sum"),
    (where, "where"),
):
    _OURS |= {name: getattr(_module, name) for name in _names.split()}


class _OurOps(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _OURS.get(function.__name__.strip("_"), function)(*args, **kwargs or {})


def on_our_ops(formula: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(formula)
    def composed(*args: Any, **kwargs: Any) -> Any:
        with _OurOps():
            return formula(*args, **kwargs)

    return composed
