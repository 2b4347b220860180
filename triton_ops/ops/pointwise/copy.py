"""clone, copy_, fill_ and dtype conversion."""

from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from triton_ops import flags, iterator
from triton_ops._compat.language import jit
from triton_ops.dtypes import Operand
from triton_ops.iterator import Ints
from triton_ops.library import Outs, Param, Values
from triton_ops.library.op import TRANSFER, layout_of
from triton_ops.library.register import register_composite
from triton_ops.ops.pointwise.base.declare import entry, partials
from triton_ops.ops.pointwise.base.op import PointwiseOp
from triton_ops.ops.pointwise.base.promotion import exactly, range_of

__all__ = ["clone", "copy_", "fill_", "to"]

aten = torch.ops.aten

_MEMORY_FORMAT = Param("memory_format", "MemoryFormat?", None)
_CHANNELS_LAST_RANKS = {torch.channels_last: 4, torch.channels_last_3d: 5}


def _format_strides(shape: Ints, self: Tensor, *_: Any, memory_format: Any = None, **__: Any) -> Ints:
    if rank := _CHANNELS_LAST_RANKS.get(memory_format):
        if len(shape) != rank:
            name = str(memory_format).removeprefix("torch.")
            raise RuntimeError(f"required rank {rank} tensor to use {name} format")
        return iterator.dense_strides(shape, iterator.channels_last(rank))
    if memory_format == torch.contiguous_format or not flags.use_stride_compute_kernel or self.shape != shape:
        return iterator.contiguous_strides(shape)
    return iterator.preserved_strides(layout_of(self))


@entry(
    reference=torch.clone,
    params=(_MEMORY_FORMAT,),
    types=lambda self, memory_format: exactly(self.dtype),
    strides=_format_strides,
    derivatives=partials(
        lambda g: g,
    ),
)
@jit
def _clone(x: tl.tensor) -> tl.tensor:
    return x


@entry(
    reference=aten._to_copy,
    name="_to_copy",
    params=(Param("dtype", "ScalarType"), _MEMORY_FORMAT),
    types=lambda self, dtype, memory_format: exactly(dtype),
    strides=_format_strides,
    derivatives=partials(
        lambda g: g,
    ),
)
@jit
def _to_copy(x: tl.tensor) -> tl.tensor:
    return x


class _Copy(PointwiseOp):
    def unsupported(self, values: Values, outs: Outs) -> str | None:
        target, source, _ = values
        if (
            isinstance(source, Tensor)
            and source.device != target.device
            and (source.ndim or not source.is_cpu)
        ):
            return TRANSFER
        return super().unsupported(values, outs)


def _aten_copy(self: Tensor, src: Operand, non_blocking: bool) -> Tensor:
    return aten.copy(self, src, non_blocking)


@entry(
    reference=_aten_copy,
    name="_copy",
    family=_Copy,
    in_place=Tensor.copy_,
    operands=("self", "src"),
    overloads={"default": (), "Scalar": ("src",)},
    params=(Param("non_blocking", "bool", False, keyword_only=False),),
    types=lambda self, src, non_blocking: exactly(self.dtype, 2),
    strides=_format_strides,
    # Not None: writing through a view would then drop the gradient of the rest of its base.
    derivatives=partials(lambda g: 0, lambda g: g),
)
@jit
def _copy(target: tl.tensor, source: tl.tensor) -> tl.tensor:
    return source  # the compiler drops the unused load


@entry(
    "_fill",
    ("self", "value"),
    reference=lambda self, value: (
        aten.copy(self, value) if isinstance(value, Tensor) else aten.fill(self, value)
    ),
    in_place=Tensor.fill_,
    overloads={"Scalar": ("value",), "Tensor": ()},
    types=lambda self, value: exactly(self.dtype, 2)._replace(ranges={1: range_of(self.dtype)}),
    strides=_format_strides,
    single="value",
    batched_as=_copy,
    derivatives=partials(lambda g: 0, lambda g: g),
)
@jit
def _fill(target: tl.tensor, value: tl.tensor) -> tl.tensor:
    return value


def fill_(input: Tensor, value: Operand) -> Tensor:
    """Write a number or a 0-dim tensor into each element of `input`, as `Tensor.fill_`."""
    return _fill.in_place(input, value)


def _to(
    self: Tensor,
    dtype: torch.dtype,
    non_blocking: bool = False,
    copy: bool = False,
    memory_format: Any = None,
) -> Tensor:
    if self.dtype == dtype and not copy:
        if memory_format in (None, torch.preserve_format) or self.is_contiguous(memory_format=memory_format):
            return self
    return _to_copy(self, dtype=dtype, memory_format=memory_format)


register_composite(
    "to.dtype(Tensor(a) self, ScalarType dtype, bool non_blocking=False, bool copy=False, "
    "MemoryFormat? memory_format=None) -> Tensor(a)",
    _to,
)


def clone(input: Tensor, *, memory_format: torch.memory_format = torch.preserve_format) -> Tensor:
    """A copy of `input`, as `torch.clone`."""
    return _clone(input, memory_format=memory_format)


def copy_(input: Tensor, src: Operand, non_blocking: bool = False) -> Tensor:
    """Write `src` into `input`, broadcasting and converting it, as `Tensor.copy_`."""
    return _copy.in_place(input, src, non_blocking=non_blocking)


def to(
    input: Tensor,
    dtype: torch.dtype,
    non_blocking: bool = False,
    copy: bool = False,
    *,
    memory_format: torch.memory_format = torch.preserve_format,
) -> Tensor:
    """`input` converted to `dtype`, as `Tensor.to`: `input` itself if nothing changes and `copy` is off."""
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"triton_ops.to converts dtypes only, but got {dtype!r}; use Tensor.to for devices")
    return _to(input, dtype, non_blocking, copy, memory_format)
