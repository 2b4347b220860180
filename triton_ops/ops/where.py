"""where."""

import warnings
from typing import Any, overload

import torch
import triton
import triton.language as tl
from torch import Tensor

from triton_ops import dtypes, flags, iterator, ledger
from triton_ops.dtypes import Operand
from triton_ops.iterator import Ints, Layout
from triton_ops.library.op import layout_of
from triton_ops.ops.pointwise import Types, pointwise


def _where_types(condition: Tensor, self: Operand, other: Operand) -> Types:
    if condition.dtype == torch.uint8:
        warnings.warn("where received a uint8 condition tensor, which is deprecated: use bool", stacklevel=2)
    elif condition.dtype != torch.bool:
        raise RuntimeError(f"expected condition to be a boolean tensor, but got dtype {condition.dtype}")
    result = dtypes.result_type((self, other))
    bounds = dtypes.number_range(result)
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


@pointwise(
    torch.where,
    operands=("condition", "self", "other"),
    overloads={"self": (), "ScalarOther": ("other",), "ScalarSelf": ("self",), "Scalar": ("self", "other")},
    has_out=True,
    types=_where_types,
    strides=_where_strides,
    grads=(None, lambda g, condition: where(condition, g, 0), lambda g, condition: where(condition, 0, g)),
)
@triton.jit
def _where(condition: tl.tensor, a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.where(condition, a, b)


@overload
def where(condition: Tensor) -> tuple[Tensor, ...]: ...
@overload
def where(condition: Tensor, input: Operand, other: Operand, *, out: Tensor | None = None) -> Tensor: ...
def where(condition: Tensor, input: Any = None, other: Any = None, *, out: Tensor | None = None) -> Any:
    """`input` where `condition` holds and `other` elsewhere, as `torch.where`."""
    if input is None and other is None and out is None:
        ledger.count_fallback("where", "the form with one argument")
        return torch.where(condition)
    return _where(condition, input, other, out=out)
