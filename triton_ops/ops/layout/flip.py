"""flip, roll and pad."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from triton_ops import dtypes, flags, iterator
from triton_ops._compat.dispatcher import autocast_devices
from triton_ops.dtypes import Number
from triton_ops.iterator import Ints, Layout
from triton_ops.kernels.layout import plan as layout_plan
from triton_ops.kernels.layout.plan import Region, offset
from triton_ops.library import Op, Output, Outs, Param, Values, register
from triton_ops.library.autocast import converted
from triton_ops.library.checks import wrap_dim
from triton_ops.library.derivatives import PerOperand
from triton_ops.library.dtensor.rule import ShardingRule
from triton_ops.library.function import as_number, listed
from triton_ops.library.op import Checks, Plan, contiguous_layout, layout_of, spec_of
from triton_ops.ops.pointwise.base.arguments import slot_for
from triton_ops.ops.pointwise.base.checks import number_check
from triton_ops.ops.pointwise.base.promotion import range_of
from triton_ops.runtime.launch import pass_tensor

__all__ = ["flip", "pad", "roll"]


def _copied(x: Tensor, target: Output, parts: Sequence[Region]) -> Plan:
    return Plan(layout_plan.plan(spec_of(target), [spec_of(x)], parts), [(0, pass_tensor)])


def _batched_dims(dims: Sequence[int], rank: int) -> list[int]:
    return [wrap_dim(dim, rank) + 1 for dim in dims] if rank else []


class _Flip(Op):
    def meta(self, values: Values, outs: Outs) -> tuple[Output, ...]:
        x, dims = values
        if len({wrap_dim(dim, x.ndim) for dim in dims}) < len(dims):
            raise RuntimeError(f"a dim appears multiple times in the list of dims {list(dims)}")
        layout = contiguous_layout(x.shape)
        if flags.use_stride_compute_kernel:
            layout = Layout(layout.shape, iterator.preserved_strides(layout_of(x)))
        return (Output(layout, x.dtype, x.device),)

    def plan(self, values: Values, targets: Sequence[Output]) -> Plan:
        x, dims = values
        (shape, strides), flipped = layout_of(x), {wrap_dim(dim, x.ndim) for dim in dims}
        last = [size - 1 if dim in flipped else 0 for dim, size in enumerate(shape)]
        backwards = tuple(-stride if dim in flipped else stride for dim, stride in enumerate(strides))
        return _copied(x, targets[0], [Region((0,) * x.ndim, shape, 0, backwards, offset(last, strides))])

    def sharding_rule(self, values: Values) -> ShardingRule:
        x, dims = values
        return ShardingRule(x.shape, [wrap_dim(dim, x.ndim) for dim in dims])

    def vmap_rule(self, values: Values, samples: Values, batch_dims: Sequence[int | None]) -> Values:
        return values[0].movedim(batch_dims[0], 0), _batched_dims(values[1], samples[0].ndim)


def _flipped(g: Tensor, dims: Sequence[int]) -> Tensor:
    return flip(g, dims)


_flip = register(
    _Flip(
        name="flip",
        operands=("self",),
        params=(Param("dims", "int[]", keyword_only=False),),
        reference=torch.flip,
        derivatives=PerOperand([_flipped], [_flipped]),
        decompose_when_compiled=True,
        follows_strides=True,
    )
)


def flip(input: Tensor, dims: int | Sequence[int]) -> Tensor:
    """`input` in reverse order along `dims`, as `torch.flip`."""
    return _flip(input, dims=listed(dims))


Box = tuple[Ints, Ints]
"""A corner and a shape."""


def _boxes_around(shape: Ints, index: int) -> Iterator[tuple[Box, bool]]:
    """Boxes that cover `shape`, and whether each lies before the element of this index in logical order."""
    corner = [index // stride % size for size, stride in zip(shape, iterator.contiguous_strides(shape))]
    last = max((dim for dim, at in enumerate(corner) if at), default=0)
    for dim in range(last + 1):
        at, later = corner[dim], corner[dim] + (dim < last)
        for start, size, before in ((0, at, True), (later, shape[dim] - later, False)):
            inner = shape[dim + 1 :]
            yield ((*corner[:dim], start, *[0] * len(inner)), (*[1] * dim, size, *inner)), before


class _Roll(Op):
    def meta(self, values: Values, outs: Outs) -> tuple[Output, ...]:
        x, shifts, dims = values
        if not shifts:
            raise RuntimeError("`shifts` required")
        if len(shifts) != (len(dims) or 1):
            raise RuntimeError(f"shifts and dimensions must align. shifts: {len(shifts)}, dims: {len(dims)}")
        if dims and not x.ndim:
            raise IndexError(f"Dimension specified as {dims[0]} but tensor has no dimensions")
        for dim in dims:
            wrap_dim(dim, x.ndim)
        return (Output(contiguous_layout(x.shape), x.dtype, x.device),)

    def plan(self, values: Values, targets: Sequence[Output]) -> Plan:
        (x, shifts, dims), (target,) = values, targets
        shape, strides = layout_of(x)
        parts = []
        if not dims and shape:
            count = math.prod(shape)
            shift = shifts[0] % count
            for (corner, box), before in _boxes_around(shape, -shift % count):
                moved = shift if before or not shift else shift - count
                parts.append(Region(corner, box, 0, strides, offset(corner, strides), moved))
            return _copied(x, target, parts)

        sides = []  # for each dim and each of its two parts: the size, and the starts in source and target
        for dim, size in enumerate(shape):
            shift = sum(shift for shift, each in zip(shifts, dims) if each % len(shape) == dim) % size
            sides.append([(size - shift, 0, shift)] + [(shift, size - shift, 0)] * bool(shift))
        for chosen in itertools.product(*sides):
            box, corner, place = zip(*chosen) if chosen else ((), (), ())
            parts.append(Region(place, box, 0, strides, offset(corner, strides)))
        return _copied(x, target, parts)

    def sharding_rule(self, values: Values) -> ShardingRule:
        x, _, dims = values
        return ShardingRule(x.shape, [wrap_dim(dim, x.ndim) for dim in dims] or range(x.ndim))

    def vmap_rule(self, values: Values, samples: Values, batch_dims: Sequence[int | None]) -> Values:
        x, (_, shifts, dims) = values[0].movedim(batch_dims[0], 0), values
        if dims:
            return x, shifts, _batched_dims(dims, samples[0].ndim)
        return x.reshape(len(x), samples[0].numel()), shifts, [1]


_roll = register(
    _Roll(
        name="roll",
        operands=("self",),
        params=(
            Param("shifts", "SymInt[1]", keyword_only=False),
            Param("dims", "int[1]", [], keyword_only=False),
        ),
        reference=torch.roll,
        derivatives=PerOperand(
            [lambda g, shifts, dims: roll(g, [-shift for shift in shifts], dims)],
            [lambda t, shifts, dims: roll(t, shifts, dims)],
        ),
        decompose_when_compiled=True,
    )
)


def roll(input: Tensor, shifts: int | Sequence[int], dims: int | Sequence[int] | None = None) -> Tensor:
    """`input` moved along `dims`, or as if flattened, and wrapped around, as `torch.roll`."""
    return _roll(input, shifts=listed(shifts), dims=[] if dims is None else listed(dims))


def _margins(pad: Sequence[int], rank: int) -> list[tuple[int, int]]:
    """For each dim, before and after."""
    return [(0, 0)] * (rank - len(pad) // 2) + list(zip(pad[::2], pad[1::2]))[::-1]


def _replaced(values: Ints, dim: int, value: int) -> Ints:
    return (*values[:dim], value, *values[dim + 1 :])


class _Pad(Op):
    def unsupported(self, values: Values, outs: Outs) -> str | None:
        return f"mode {values[2]!r}" if values[2] != "constant" else super().unsupported(values, outs)

    def meta(self, values: Values, outs: Outs) -> tuple[Output, ...]:
        x, pad, *_ = values
        if len(pad) % 2 or len(pad) > 2 * x.ndim:
            raise RuntimeError(f"Padding length must be even and at most {2 * x.ndim}, but is {len(pad)}")
        margins = _margins(pad, x.ndim)
        kept = [size + min(before, 0) + min(after, 0) for size, (before, after) in zip(x.shape, margins)]
        if any(size < 0 for size in kept):
            raise RuntimeError(f"the padding {list(pad)} cuts off more than the shape {list(x.shape)} has")
        shape = tuple(size + before + after for size, (before, after) in zip(x.shape, margins))
        if not flags.use_stride_compute_kernel:
            strides = iterator.contiguous_strides(shape)
        elif all(width <= 0 for width in pad):  # eager clones the slice
            strides = iterator.preserved_strides(Layout(shape, x.stride()))
        else:
            strides = iterator.dense_strides(shape, iterator.suggested_order(layout_of(x)), skip_empty=True)
        return (Output(Layout(shape, strides), x.dtype, x.device),)

    def checks(self, values: Values) -> Checks:
        """`torch.nn.functional.pad` takes the value as a float, which does not wrap around."""
        x, _, _, value = values
        bounds = range_of(x.dtype)._replace(low=0) if x.dtype == torch.uint8 else range_of(x.dtype)
        return [] if value is None else [(3, number_check("pad: value", x.dtype, bounds))]

    def plan(self, values: Values, targets: Sequence[Output]) -> Plan:
        (x, pad, _, value), (target,) = values, targets
        margins, (box, onto) = _margins(pad, x.ndim), target.layout
        parts, corner = [], (0,) * x.ndim
        # The slowest dims first, whose borders then are long runs.
        for dim in sorted(range(x.ndim), key=lambda dim: -onto[dim]):
            before, after = (max(width, 0) for width in margins[dim])
            for first, size in ((0, before), (box[dim] - after, after)):
                parts.append(
                    Region(_replaced(corner, dim, first), _replaced(box, dim, size), 1, (0,) * x.ndim)
                )
            corner, box = _replaced(corner, dim, before), _replaced(box, dim, box[dim] - before - after)
        cut = [max(-before, 0) for before, _ in margins]
        parts.append(Region(corner, box, 0, x.stride(), offset(cut, x.stride())))
        filler, encode = slot_for(value, x.dtype, x.device, default=0)
        launches = layout_plan.plan(spec_of(target), [spec_of(x), filler], parts)
        return Plan(launches, [(0, pass_tensor), (3, encode)])

    def sharding_rule(self, values: Values) -> ShardingRule:
        x, pad, *_ = values
        return (
            ShardingRule(x.shape, [dim for dim, sides in enumerate(_margins(pad, x.ndim)) if any(sides)])
            if values[2] == "constant"
            else ShardingRule()
        )

    def vmap_rule(self, values: Values, samples: Values, batch_dims: Sequence[int | None]) -> Values:
        x = values[0].movedim(batch_dims[0], 0)
        # aten's other modes take at most two leading dims, and never pad the first.
        return x if values[2] == "constant" else x.flatten(0, 1), *values[1:]


def _unpadded(g: Tensor, pad: Sequence[int]) -> Tensor:
    for dim, (before, after) in enumerate(_margins(pad, g.ndim)):
        g = g.narrow(dim, max(before, 0), g.shape[dim] - max(before, 0) - max(after, 0))
    return _pad(g, pad=[max(-width, 0) for width in pad]) if any(width < 0 for width in pad) else g


def _padded(t: Tensor, pad: Sequence[int]) -> Tensor:
    return _pad(t, pad=pad)


def _aten_pad(self: Tensor, pad: Sequence[int], mode: str, value: Any = None) -> Tensor:
    if mode == "constant":  # takes integers that a double cannot hold
        return torch.constant_pad_nd(self, pad, 0 if value is None else value)
    if self.dtype in dtypes.HALVES and self.requires_grad:  # its gradient is a scatter
        return torch.nn.functional.pad(self.double(), pad, mode, value).to(self.dtype)
    return torch.nn.functional.pad(self, pad, mode, value)


def _autocast_pad(values: Values, device: str) -> Values:
    """torch lists each mode and number of padded dims apart."""
    _, pad, mode, _ = values
    kind = {"reflect": "reflection", "replicate": "replication"}.get(mode)
    listed = kind and device in autocast_devices(f"{kind}_pad{len(pad) // 2}d")
    return converted(values, device, torch.float32) if listed else values


_pad = register(
    _Pad(
        name="pad",
        operands=("self",),
        params=(
            Param("pad", "SymInt[]", keyword_only=False),
            Param("mode", "str", "constant", keyword_only=False),
            Param("value", "Scalar?", None, keyword_only=False),
        ),
        reference=_aten_pad,
        derivatives=PerOperand([_unpadded], [_padded]),
        autocast=_autocast_pad,
        autocast_as="replication_pad1d",
        decompose_when_compiled=True,
        follows_strides=True,
    )
)


def pad(input: Tensor, pad: Sequence[int], mode: str = "constant", value: Number | None = None) -> Tensor:
    """`input` with borders of `value`, from the last dim backwards, as `torch.nn.functional.pad`."""
    return _pad(
        input, pad=list(pad), mode=mode, value=None if value is None else as_number("pad", "value", value)
    )
