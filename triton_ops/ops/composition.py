"""Runs a formula that is written in torch's ops on ours, which have derivatives of any order."""

import functools
from collections.abc import Callable
from typing import Any

import triton.language as tl
from torch import Tensor
from torch.overrides import TorchFunctionMode, wrap_torch_function

from triton_ops._compat import jit
from triton_ops.kernels import exponents as in_kernels
from triton_ops.library.register import REGISTERED
from triton_ops.ops import exponents, extrema, totals
from triton_ops.ops.pointwise import (
    arithmetic,
    bounds,
    copies,
    division,
    in_aten,
    powers,
    predicates,
    signs,
    where,
)
from triton_ops.ops.pointwise.entries import entry
from triton_ops.ops.pointwise.promotion import floats_only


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

exp = _step(in_aten.exp, "exp")
quotient = _step(in_aten.quotient, "quotient")

_OURS: dict[str, Callable[..., Any]] = {"inverse_unit": _inverse_unit, "quotient": REGISTERED["_quotient"]}
for _module, _names in (
    (arithmetic, "add sub mul neg"),
    (bounds, "clamp maximum"),
    (copies, "to"),
    (division, "div reciprocal"),
    (extrema, "amax amin"),
    (powers, "exp log rsqrt sqrt"),
    (predicates, "eq gt lt isfinite"),
    (signs, "abs"),
    (totals, "mean sum"),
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
