"""where and masked_fill."""

import warnings
from typing import Any, overload

import torch
import triton.language as tl
from torch import Tensor

from triton_ops import dtypes, flags, iterator
from triton_ops._compat.language import jit
from triton_ops.dtypes import Operand
from triton_ops.iterator import Ints, Layout
from triton_ops.library import Aten, Gate
from triton_ops.library.gate import EXACT
from triton_ops.library.op import layout_of
from triton_ops.ops.indexing.masked_select import nonzero
from triton_ops.ops.pointwise.base import checks
from triton_ops.ops.pointwise.base.declare import entry, partials
from triton_ops.ops.pointwise.base.promotion import Types, range_of
from triton_ops.ops.pointwise.gradient import trace
from triton_ops.ops.pointwise.gradient.fused import convert

__all__ = ["masked_fill", "masked_fill_", "where"]


def _where_types(condition: Tensor, self: Operand, other: Operand) -> Types:
    if condition.dtype == torch.uint8:
        warnings.warn("where received a uint8 condition tensor, which is deprecated: use bool", stacklevel=2)
    elif condition.dtype != torch.bool:
        raise RuntimeError(f"expected condition to be a boolean tensor, but got dtype {condition.dtype}")
    result = dtypes.result_type((self, other))
    bounds = range_of(result)
    return Types(result, (torch.bool, result, result), {1: bounds, 2: bounds})


def _where_strides(shape: Ints, condition: Tensor, self: Operand, other: Operand) -> Ints:
    """Eager casts the operands first, and its result follows the layouts of those copies."""
    if not flags.use_stride_compute_kernel:
        return iterator.contiguous_strides(shape)
    result = dtypes.result_type((self, other))
    layouts = []
    for operand, dtype in ((condition, torch.bool), (self, result), (other, result)):
        layout = layout_of(operand)
        cast = dtypes.dtype_of(operand) != dtype
        layouts.append(Layout(layout.shape, iterator.preserved_strides(layout)) if cast else layout)
    return iterator.pointwise_strides(shape, layouts)


def _deprecated_condition(condition: Tensor, *_: Operand) -> str | None:
    return "a deprecated type of condition" if condition.dtype == torch.uint8 else None


@entry(
    "where.self(Tensor condition, Tensor self, Tensor other) -> Tensor",
    numbers={"ScalarOther": ("other",), "ScalarSelf": ("self",), "Scalar": ("self", "other")},
    reference=torch.where,
    has_out=True,
    types=_where_types,
    strides=_where_strides,
    derivatives=partials(
        None,
        lambda g, condition: trace.where(condition, g, 0),
        lambda g, condition: trace.where(condition, 0, g),
    ),
    aten=[Aten("where", left_to_aten=_deprecated_condition)],
    same_bits=True,
    gate=Gate(EXACT),
)
@jit
def _where(condition: tl.tensor, a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.where(condition, a, b)


@overload
def where(condition: Tensor) -> tuple[Tensor, ...]: ...
@overload
def where(condition: Tensor, input: Operand, other: Operand, *, out: Tensor | None = None) -> Tensor: ...
def where(condition: Tensor, input: Any = None, other: Any = None, *, out: Tensor | None = None) -> Any:
    """`input` where `condition` holds and `other` elsewhere, as `torch.where`."""
    if input is None and other is None and out is None:
        return nonzero(condition, as_tuple=True)
    return _where(condition, input, other, out=out)


def _masked_fill_types(self: Tensor, mask: Tensor, value: Operand) -> Types:
    if mask.dtype != torch.bool:
        raise RuntimeError(f"only supports boolean masks, but got a mask with dtype {mask.dtype}")
    return Types(self.dtype, (self.dtype, torch.bool, self.dtype), {2: range_of(self.dtype)})


def _masked_fill_batch(x: Tensor, mask: Tensor, value: Operand) -> Tensor:
    if isinstance(value, Tensor) and value.ndim:
        return where(mask, convert(value, x.dtype), x)
    return masked_fill(x, mask, value)


@entry(
    "masked_fill.Tensor(Tensor self, Tensor mask, Tensor value) -> Tensor",
    numbers={"Scalar": ("value",)},
    has_out=False,
    types=_masked_fill_types,
    strides=lambda shape, *_: iterator.contiguous_strides(shape),
    follows_strides=False,
    single="value",
    batched_as=_masked_fill_batch,
    derivatives=partials(
        lambda g, mask: trace.where(mask, 0, g), None, lambda g, mask: trace.where(mask, g, 0)
    ),
    aten=[Aten("masked_fill", wraps_numbers=False, left_to_aten=checks.of_another_type)],
    same_bits=True,
    gate=Gate(EXACT),
)
@jit
def _masked_fill(x: tl.tensor, mask: tl.tensor, value: tl.tensor) -> tl.tensor:
    return tl.where(mask, value, x)


def masked_fill(input: Tensor, mask: Tensor, value: Operand) -> Tensor:
    """`input` with a number or a 0-dim tensor where `mask` holds, as `Tensor.masked_fill`."""
    return _masked_fill(input, mask, value)


def masked_fill_(input: Tensor, mask: Tensor, value: Operand) -> Tensor:
    """`masked_fill`, written into `input`."""
    return _masked_fill.in_place(input, mask, value)
