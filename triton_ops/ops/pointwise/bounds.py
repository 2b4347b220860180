"""The larger or smaller of two, and keeping within bounds."""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from triton_ops import dtypes
from triton_ops._compat import jit
from triton_ops.dtypes import Number, Operand
from triton_ops.kernels.maths import larger, smaller
from triton_ops.library import Param
from triton_ops.library.caller import as_number
from triton_ops.ops.pointwise.entries import (
    binary,
    entry,
    slopes,
)
from triton_ops.ops.pointwise.family import follow_operands
from triton_ops.ops.pointwise.formulas import Term, where
from triton_ops.ops.pointwise.promotion import (
    Types,
    common_type,
    promoted,
    range_of,
    refuse,
)


def _unless(g: Term, loses: Term, ties: Term) -> Term:
    return where(loses, 0, where(ties, g * 0.5, g))


maximum, _ = binary(
    "maximum",
    larger,
    common_type,
    (
        lambda g, self, other: _unless(g, self < other, self == other),
        lambda g, self, other: _unless(g, self > other, self == other),
    ),
)
minimum, _ = binary(
    "minimum",
    smaller,
    common_type,
    (
        lambda g, self, other: _unless(g, self > other, self == other),
        lambda g, self, other: _unless(g, self < other, self == other),
    ),
)


@jit
def _ignoring_nan(a: tl.tensor, b: tl.tensor, name: tl.constexpr) -> tl.tensor:
    a, b = tl.where(a != a, b, a), tl.where(b != b, a, b)
    return larger(a, b) if name == "fmax" else smaller(a, b)


def _first_if(wins: Callable[[Term, Term], Term]) -> tuple[Callable[..., Term], ...]:
    return (
        lambda g, self, other: where(wins(self, other) | other.isnan(), g, 0),
        lambda g, self, other: where(wins(self, other) | other.isnan(), 0, g),
    )


fmax, _ = binary("fmax", _ignoring_nan, common_type, _first_if(operator.ge))
fmin, _ = binary("fmin", _ignoring_nan, common_type, _first_if(operator.le))


def _clamp_types(self: Tensor, min: Operand | None, max: Operand | None) -> Types:
    if min is None and max is None:
        raise RuntimeError("At least one of 'min' or 'max' must not be None")
    types = promoted(dtypes.result_type(x for x in (self, min, max) if x is not None), 3)
    if types.result == torch.bool and min is not None and max is not None:
        raise refuse(torch.bool)
    compute = types.inputs[0]
    limits = (
        (-math.inf, math.inf)
        if compute.is_floating_point
        else (torch.iinfo(compute).min, torch.iinfo(compute).max)
    )
    return types._replace(ranges=dict.fromkeys((1, 2), range_of(compute)), defaults=dict(zip((1, 2), limits)))


def _within(g: Term, self: Term, min: Any, max: Any) -> Term:
    if min is None or max is None:
        return where(self <= max if min is None else self >= min, g, 0)
    return where((self >= min) & (self <= max), g, 0)


@entry(
    operands=("self", "min", "max"),
    optional=("min", "max"),
    overloads={"default": ("min", "max"), "Tensor": ()},
    out_variant="Tensor_out",
    types=_clamp_types,
    strides=lambda shape, *operands: follow_operands(shape, *(x for x in operands if isinstance(x, Tensor))),
    casts_to_out=True,
    derivatives=slopes(
        _within,
        lambda g, self, min, max: where(self < min if max is None else (self < min) & (min < max), g, 0),
        lambda g, self, min, max: where(self > max if min is None else (self > max) | (max < min), g, 0),
    ),
)
@jit
def _clamp(x: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return smaller(larger(x, low), high)


def clamp(
    input: Tensor, min: Operand | None = None, max: Operand | None = None, *, out: Tensor | None = None
) -> Tensor:
    """`input`, but at least `min` and then at most `max`, as `torch.clamp`. Both are tensors, or numbers."""
    return _clamp(input, min, max, out=out)


def clamp_(input: Tensor, min: Operand | None = None, max: Operand | None = None) -> Tensor:
    """`clamp`, written into `input`."""
    return _clamp.in_place(input, min, max)


def _nan_to_num_types(self: Tensor, **_: Number | None) -> Types:
    most = 0 if dtypes.is_integral(self.dtype) else torch.finfo(self.dtype).max
    return promoted(self.dtype, 4)._replace(defaults={1: 0, 2: most, 3: -most})


@entry(
    params=tuple(Param(name, "Scalar?", None, keyword_only=False) for name in ("nan", "posinf", "neginf")),
    types=_nan_to_num_types,
    derivatives=slopes(lambda g, self: g * self.isfinite()),
)
@jit
def _nan_to_num(x: tl.tensor, nan: tl.tensor, posinf: tl.tensor, neginf: tl.tensor) -> tl.tensor:
    if x.dtype.is_floating():
        x = tl.where(
            x != x, nan, tl.where(x == float("inf"), posinf, tl.where(x == float("-inf"), neginf, x))
        )
    return x


def _replacements(**given: float | None) -> dict[str, Any]:
    return {name: as_number("nan_to_num", name, value) for name, value in given.items() if value is not None}


def nan_to_num(
    input: Tensor,
    nan: float | None = 0.0,
    posinf: float | None = None,
    neginf: float | None = None,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """NaN and the infinities replaced, by default with 0 and the dtype's limits, as `torch.nan_to_num`."""
    return _nan_to_num(input, **_replacements(nan=nan, posinf=posinf, neginf=neginf), out=out)


def nan_to_num_(
    input: Tensor, nan: float | None = 0.0, posinf: float | None = None, neginf: float | None = None
) -> Tensor:
    """`nan_to_num`, written into `input`."""
    return _nan_to_num.in_place(input, **_replacements(nan=nan, posinf=posinf, neginf=neginf))
