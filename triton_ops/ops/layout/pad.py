"""pad."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from triton_ops import flags, iterator
from triton_ops._compat.dispatcher import autocast_devices
from triton_ops.dtypes import Number
from triton_ops.iterator import Ints, Layout
from triton_ops.kernels.layout import plan as layout_plan
from triton_ops.kernels.layout.plan import Region, offset
from triton_ops.library import Aten, Gate, Op, Output, Outs, Values, register
from triton_ops.library.autocast import converted
from triton_ops.library.derivatives import PerOperand
from triton_ops.library.dtensor.rule import ShardingRule
from triton_ops.library.function import as_number
from triton_ops.library.gate import EXACT
from triton_ops.library.op import Checks, NumberCheck, Schedule, layout_of, spec_of
from triton_ops.ops.pointwise.base.arguments import slot_for
from triton_ops.ops.pointwise.base.checks import number_check
from triton_ops.ops.pointwise.base.promotion import range_of
from triton_ops.ops.window import base, borders
from triton_ops.ops.window.borders import Borders
from triton_ops.runtime.plan import Input

__all__ = ["pad"]


def _margins(pad: Sequence[int], rank: int) -> list[tuple[int, int]]:
    """For each dim, before and after."""
    return [(0, 0)] * (rank - len(pad) // 2) + list(zip(pad[::2], pad[1::2]))[::-1]


def _kept(shape: Sequence[int], margins: Sequence[tuple[int, int]]) -> Ints:
    """What negative margins leave of it."""
    return tuple(size + min(before, 0) + min(after, 0) for size, (before, after) in zip(shape, margins))


def _refuse_value(value: Number) -> None:
    if value != 0:
        raise RuntimeError('triton_ops.pad: only the mode "constant" takes a value')


class _Pad(Op):
    def unsupported(self, values: Values, outs: Outs) -> str | None:
        is_refused = values[2] in borders.ATEN_NAMES and values[0].dtype == torch.bool  # by aten, then
        return super().unsupported(values, outs) or ("dtype bool" if is_refused else None)

    def meta(self, values: Values, outs: Outs) -> tuple[Output, ...]:
        x, pad, mode, _ = values
        if len(pad) % 2 or len(pad) > 2 * x.ndim:
            raise RuntimeError(f"Padding length must be even and at most {2 * x.ndim}, but is {len(pad)}")
        if mode != "constant":
            return (base.result_of(Borders(pad, mode), x),)
        margins = _margins(pad, x.ndim)
        if any(size < 0 for size in _kept(x.shape, margins)):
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
        x, _, mode, value = values
        if mode != "constant":
            return [] if value is None else [(3, NumberCheck(_refuse_value, lambda _: (0, 0)))]
        bounds = range_of(x.dtype)._replace(low=0) if x.dtype == torch.uint8 else range_of(x.dtype)
        return [] if value is None else [(3, number_check("pad: value", x.dtype, bounds))]

    def plan(self, values: Values, targets: Sequence[Output]) -> Schedule:
        (x, pad, mode, value), (target,) = values, targets
        if mode != "constant":
            return base.schedule(
                Borders(pad, mode).map(x.shape[-(len(pad) // 2) :], x.dtype, False), [x], targets
            )
        margins = _margins(pad, x.ndim)
        corner, cut = (tuple(max(sign * before, 0) for before, _ in margins) for sign in (1, -1))
        box = Region(corner, _kept(x.shape, margins), 0, x.stride(), offset(cut, x.stride()))
        parts = layout_plan.with_borders(box, target.layout, 1)
        filler, slot = slot_for(value, 3, x.dtype, x.device, default=0)
        launches = layout_plan.plan(spec_of(target), [spec_of(x), filler], parts)
        return Schedule(launches, [Input(0), slot])

    def sharding_rule(self, values: Values) -> ShardingRule:
        x, pad, mode, _ = values
        if mode != "constant":
            return base.by_batch(x, len(pad) // 2)
        return ShardingRule(x.shape, [dim for dim, sides in enumerate(_margins(pad, x.ndim)) if any(sides)])

    def vmap_rule(self, values: Values, samples: Values, batch_dims: Sequence[int | None]) -> Values:
        x = values[0].movedim(batch_dims[0], 0)
        # aten's other modes take at most two leading dims, and never pad the first.
        return x if values[2] == "constant" else x.flatten(0, 1), *values[1:]


def _unpadded(g: Tensor, pad: Sequence[int], mode: str, shape: Ints) -> Tensor:
    if mode != "constant":
        return borders.gradient(g, {"pad": pad, "mode": mode, "shape": shape})
    for dim, (before, after) in enumerate(_margins(pad, g.ndim)):
        g = g.narrow(dim, max(before, 0), g.shape[dim] - max(before, 0) - max(after, 0))
    return _pad(g, pad=[max(-width, 0) for width in pad]) if any(width < 0 for width in pad) else g


def _padded(t: Tensor, pad: Sequence[int], mode: str) -> Tensor:
    return _pad(t, pad=pad, mode=mode)


def _aten_pad(self: Tensor, pad: Sequence[int], mode: str, value: Any = None) -> Tensor:
    if mode == "constant":  # takes integers that a double cannot hold
        return torch.constant_pad_nd(self, pad, 0 if value is None else value)
    return torch.nn.functional.pad(self, pad, mode, value)


def _autocast_pad(values: Values, device: str) -> Values:
    """torch lists each mode and number of padded dims apart."""
    _, pad, mode, _ = values
    kind = borders.ATEN_NAMES.get(mode)
    listed = kind and device in autocast_devices(f"{kind}_pad{len(pad) // 2}d")
    return converted(values, device, torch.float32) if listed else values


_pad = register(
    _Pad(
        schema="pad(Tensor self, SymInt[] pad, str mode='constant', Scalar? value=None) -> Tensor",
        aten=[
            "pad",
            "constant_pad_nd",
            *borders.in_aten(),
            Aten("_pad_circular", lambda named: named | {"mode": "circular"}, from_above=True),
        ],
        gate=Gate(EXACT, sizes=("pad",)),
        reference=_aten_pad,
        derivatives=PerOperand([_unpadded], [_padded]),
        same_bits=True,
        autocast=_autocast_pad,
        autocast_as="replication_pad1d",
        decompose_when_compiled=True,
        follows_strides=True,
    )
)


def pad(input: Tensor, pad: Sequence[int], mode: str = "constant", value: Number | None = None) -> Tensor:
    """`input` with borders, from the last dim backwards, as `torch.nn.functional.pad`."""
    return _pad(
        input, pad=list(pad), mode=mode, value=None if value is None else as_number("pad", "value", value)
    )
