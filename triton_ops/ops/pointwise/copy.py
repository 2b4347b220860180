"""clone, copy_, fill_ and dtype conversion."""

from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from triton_ops import flags, iterator
from triton_ops._compat.language import jit
from triton_ops.dtypes import Operand
from triton_ops.iterator import Ints
from triton_ops.library import Aten, Gate, Outs, Values
from triton_ops.library.aten import Named
from triton_ops.library.gate import EXACT
from triton_ops.library.op import TRANSFER, layout_of
from triton_ops.library.register import register_composite
from triton_ops.ops.pointwise.base import checks
from triton_ops.ops.pointwise.base.declare import entry, partials
from triton_ops.ops.pointwise.base.op import PointwiseOp
from triton_ops.ops.pointwise.base.promotion import exactly, range_of

__all__ = ["clone", "copy_", "fill_", "to"]

aten = torch.ops.aten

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
    "clone(Tensor self, *, MemoryFormat? memory_format=None) -> Tensor",
    reference=torch.clone,
    types=lambda self, memory_format: exactly(self.dtype),
    strides=_format_strides,
    derivatives=partials(
        lambda g: g,
    ),
    aten=[Aten("clone", calls="copy", aliases=("contiguous",))],
    gate=Gate(EXACT),
)
@jit
def _clone(x: tl.tensor) -> tl.tensor:
    return x


def _conversion(named: Named) -> Named | str:
    x, device = named["self"], named["device"]
    if device is not None and (device.type != x.device.type or device.index not in (None, x.device.index)):
        return TRANSFER
    if named["pin_memory"] or named["layout"] not in (None, torch.strided):
        return "pinned memory, or another layout"
    return named | {"dtype": named["dtype"] or x.dtype}


@entry(
    "_to_copy(Tensor self, *, ScalarType dtype, MemoryFormat? memory_format=None) -> Tensor",
    reference=aten._to_copy,
    types=lambda self, dtype, memory_format: exactly(dtype),
    strides=_format_strides,
    derivatives=partials(
        lambda g: g,
    ),
    public_name="to",
    aten=[Aten("_to_copy", _conversion, calls="copy", aliases=("to",))],
    gate=Gate(EXACT),
    differences="Takes a dtype, not a device. A `memory_format` is always honored.",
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


def _left_to_aten(self: Tensor, src: Operand, non_blocking: bool) -> str | None:
    if not isinstance(src, Tensor):
        return None
    # aten reads even a 0-dim source in the stream's order, and anew on each replay of a graph.
    if src.device != self.device:
        return TRANSFER
    # It gives a NaN other bits here, so the result would depend on whether it stood in for us.
    return "float16 to float64" if (src.dtype, self.dtype) == (torch.float16, torch.float64) else None


def _aten_copy(self: Tensor, src: Operand, non_blocking: bool) -> Tensor:
    return aten.copy(self, src, non_blocking)


@entry(
    "_copy(Tensor self, Tensor src, bool non_blocking=False) -> Tensor",
    numbers={"Scalar": ("src",)},
    reference=_aten_copy,
    family=_Copy,
    in_place=Tensor.copy_,
    types=lambda self, src, non_blocking: exactly(self.dtype, 2),
    strides=_format_strides,
    # Not None: writing through a view would then drop the gradient of the rest of its base.
    derivatives=partials(lambda g: 0, lambda g: g),
    public_name="copy_",
    aten=[Aten("copy_", left_to_aten=_left_to_aten)],
    same_bits=True,
    gate=Gate(EXACT),
    differences="Transfers fall back.",
)
@jit
def _copy(target: tl.tensor, source: tl.tensor) -> tl.tensor:
    return source  # the compiler drops the unused load


@entry(
    "_fill.Tensor(Tensor self, Tensor value) -> Tensor",
    numbers={"Scalar": ("value",)},
    reference=lambda self, value: (
        aten.copy(self, value) if isinstance(value, Tensor) else aten.fill(self, value)
    ),
    in_place=Tensor.fill_,
    types=lambda self, value: exactly(self.dtype, 2)._replace(ranges={1: range_of(self.dtype)}),
    strides=_format_strides,
    single="value",
    batched_as=_copy,
    derivatives=partials(lambda g: 0, lambda g: g),
    public_name="fill_",
    same_bits=True,
    routed_by_default=False,
    aten=[
        Aten("fill_", left_to_aten=checks.of_another_type),
        Aten("zero_", lambda named: named | {"value": 0}, calls="fill"),
    ],
    gate=Gate(EXACT),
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
    autocast=None,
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
