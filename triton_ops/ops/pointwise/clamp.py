"""The larger or smaller of two, and keeping within bounds."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from triton_ops import dtypes
from triton_ops._compat.autograd import CLAMP_IS_FLAT_AT_A_NUMBER, CLAMP_SPLITS_TIES, FMAX_SPLITS_TIES
from triton_ops._compat.language import jit
from triton_ops.dtypes import Number, Operand
from triton_ops.kernels.math.intrinsics import larger, smaller
from triton_ops.library import Gate
from triton_ops.library.function import as_number
from triton_ops.library.gate import ROUNDED_ONCE
from triton_ops.ops.pointwise.base.declare import binary, entry, partials
from triton_ops.ops.pointwise.base.op import follow_operands
from triton_ops.ops.pointwise.base.promotion import Types, common_type, promoted, range_of, refuse
from triton_ops.ops.pointwise.gradient.trace import Term, where

__all__ = ["clamp", "clamp_", "fmax", "fmin", "maximum", "minimum", "nan_to_num", "nan_to_num_"]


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
    def share(g: Term, self: Term, other: Term, first: bool) -> Term:
        chosen = wins(self, other) | other.isnan()
        whole = where(chosen, g, 0) if first else where(chosen, 0, g)
        return where(self == other, g * 0.5, whole) if FMAX_SPLITS_TIES else whole

    return lambda g, self, other: share(g, self, other, True), lambda g, self, other: share(
        g, self, other, False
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
    return types._replace(
        ranges=dict.fromkeys((1, 2), range_of(types.result)), defaults=dict(zip((1, 2), limits))
    )


def _clamp_by_self(g: Term, self: Term, min: Any, max: Any) -> Term:
    if CLAMP_SPLITS_TIES and (isinstance(min, Term) or isinstance(max, Term)):
        if min is None or max is None:
            return _unless(g, self > max, self == max) if min is None else _unless(g, self < min, self == min)
        return _unless(g, (self < min) | (self > max), ((self == min) | (self == max)) & (min < max))
    is_strict = CLAMP_IS_FLAT_AT_A_NUMBER and not isinstance(min, Term) and not isinstance(max, Term)
    below = operator.lt if is_strict else operator.le
    sides = [
        below(low, high) for low, high in ((min, self), (self, max)) if low is not None and high is not None
    ]
    return where(functools.reduce(operator.and_, sides), g, 0)


def _clamp_by_min(g: Term, self: Term, min: Term, max: Term | None) -> Term:
    if not CLAMP_SPLITS_TIES:
        return where(self < min if max is None else (self < min) & (min < max), g, 0)
    if max is None:
        return _unless(g, self > min, self == min)
    return where((self == min) & (min < max), g * 0.5, where((self < min) & (min <= max), g, 0))


def _clamp_by_max(g: Term, self: Term, min: Term | None, max: Term) -> Term:
    if min is None:
        return _unless(g, self < max, self == max) if CLAMP_SPLITS_TIES else where(self > max, g, 0)
    whole = where((self > max) | (max < min), g, 0)
    return where((self == max) & (min < max), g * 0.5, whole) if CLAMP_SPLITS_TIES else whole


@entry(
    "clamp.Tensor(Tensor self, Tensor? min=None, Tensor? max=None) -> Tensor",
    numbers={"default": ("min", "max")},
    out_overload="Tensor_out",
    types=_clamp_types,
    strides=lambda shape, *operands: follow_operands(shape, *(x for x in operands if isinstance(x, Tensor))),
    casts_to_out=True,
    derivatives=partials(_clamp_by_self, _clamp_by_min, _clamp_by_max),
    aten=["clamp", "clamp_min", "clamp_max"],
    gate=Gate(ROUNDED_ONCE, thresholds=True),
    differences="A single bound of NaN gives NaN, also on torch 2.11.",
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
    "nan_to_num(Tensor self, Scalar? nan=None, Scalar? posinf=None, Scalar? neginf=None) -> Tensor",
    types=_nan_to_num_types,
    derivatives=partials(lambda g, self: g * self.isfinite()),
    gate=Gate(ROUNDED_ONCE),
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
