"""Signs, and rounding to whole numbers."""

from collections.abc import Callable

import torch
import triton.language as tl
from torch import Tensor

from triton_ops._compat.language import jit
from triton_ops.kernels.math import intrinsics
from triton_ops.library import Gate
from triton_ops.library.gate import ROUNDED_ONCE, WITH_ZEROS
from triton_ops.ops.pointwise.base import formulas
from triton_ops.ops.pointwise.base.declare import NUMBER_SECOND, binary, entry, partials, unary
from triton_ops.ops.pointwise.base.promotion import (
    Types,
    common_type,
    exactly,
    floats_only,
    not_bool,
    to_floats,
)
from triton_ops.ops.pointwise.gradient.trace import Term, where

__all__ = [
    "abs", "abs_", "ceil", "ceil_", "copysign", "copysign_", "floor", "floor_", "heaviside", "heaviside_",
    "round", "round_", "sign", "sign_", "trunc", "trunc_",
]  # fmt: skip


def _flat(g: Term) -> int:
    return 0


@jit
def _abs(x: tl.tensor) -> tl.tensor:
    return tl.abs(x)


abs, abs_ = unary(
    "abs",
    _abs,
    common_type,
    lambda g, self: g * self.sign(),
    gate=Gate(ROUNDED_ONCE, WITH_ZEROS),
)


@jit
def sign_of(x: tl.tensor) -> tl.tensor:
    return (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


sign, sign_ = unary("sign", sign_of, common_type, _flat)

copysign, copysign_ = binary(
    "copysign",
    intrinsics.copysign,
    lambda self, other: exactly(to_floats(self, other).result, 2),
    (lambda g, self, out: g * where(self == 0, 0, out / self), _flat),
    NUMBER_SECOND,
)


def _heaviside_types(self: Tensor, values: Tensor) -> Types:
    if self.dtype != values.dtype:
        raise RuntimeError(
            f"not implemented for tensors with different dtypes: {self.dtype} and {values.dtype}"
        )
    return common_type(self, values)


@entry(
    "heaviside(Tensor self, Tensor values) -> Tensor",
    types=_heaviside_types,
    derivatives=partials(_flat, lambda g, self: where(self == 0, g, 0)),
    gate=Gate(ROUNDED_ONCE),
    differences="Has a derivative.",
)
@jit
def _heaviside(x: tl.tensor, values: tl.tensor) -> tl.tensor:
    return tl.where(x == 0, values, (x > 0).to(x.dtype))


def heaviside(input: Tensor, values: Tensor, *, out: Tensor | None = None) -> Tensor:
    """0 where `input` is negative, `values` where it is 0, and otherwise 1, as `torch.heaviside`."""
    return _heaviside(input, values, out=out)


def heaviside_(input: Tensor, values: Tensor) -> Tensor:
    """`heaviside`, written into `input`."""
    return _heaviside.in_place(input, values)


@jit
def _whole(x: tl.tensor, name: tl.constexpr) -> tl.tensor:
    return intrinsics.unary(x, name) if x.dtype.is_floating() else x


floor, floor_ = unary("floor", _whole, not_bool, _flat, formula=formulas.floor)
ceil, ceil_ = unary("ceil", _whole, not_bool, _flat, formula=formulas.ceil)
trunc, trunc_ = unary("trunc", _whole, not_bool, _flat)


def _round_types(self: Tensor, decimals: int) -> Types:
    if not -308 <= decimals <= 308:
        raise RuntimeError(f"decimals must be between -308 and 308, but is {decimals}")
    types = floats_only(self) if decimals else not_bool(self)
    return (
        types if -38 <= decimals <= 38 else types._replace(inputs=(torch.float64,))
    )  # fp32 lacks that scale


def _aten_round(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """With `decimals`, even 0, aten refuses integers."""

    def call(self: Tensor, decimals: int, **out: Tensor) -> Tensor:
        return function(self, decimals=decimals, **out) if decimals else function(self, **out)

    call.__name__ = function.__name__
    return call


@entry(
    "round(Tensor self, *, int decimals=0) -> Tensor",
    reference=_aten_round(torch.round),
    in_place=_aten_round(Tensor.round_),
    has_out=True,
    types=_round_types,
    derivatives=partials(_flat),
    formula=formulas.round_to,
    opaque=lambda self, decimals: decimals != 0,
    aten=["round"],
    gate=Gate(ROUNDED_ONCE),
    differences="With `decimals`, fp16 and bf16 are scaled in fp32.",
)
@jit
def _round(x: tl.tensor, decimals: tl.constexpr) -> tl.tensor:
    if decimals == 0:
        return _whole(x, "nearbyint")
    else:
        scale = tl.full(x.shape, 10.0 ** (decimals if decimals > 0 else -decimals), tl.float64).to(x.dtype)
        if decimals > 0:
            rounded = intrinsics.divide(_whole(x * scale, "nearbyint"), scale)
            return tl.where(tl.abs(x * scale) == float("inf"), x, rounded)
        else:
            return _whole(intrinsics.divide(x, scale), "nearbyint") * scale


def round(input: Tensor, *, decimals: int = 0, out: Tensor | None = None) -> Tensor:
    """To the nearest multiple of ``10 ** -decimals``, and ties to even, as `torch.round`."""
    return _round(input, decimals=decimals, out=out)


def round_(input: Tensor, *, decimals: int = 0) -> Tensor:
    """`round`, written into `input`."""
    return _round.in_place(input, decimals=decimals)
