"""roll."""

import itertools
import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from triton_ops import iterator
from triton_ops.iterator import Ints
from triton_ops.kernels.layout.plan import Region, offset
from triton_ops.library import Gate, Op, Output, Outs, Values, register
from triton_ops.library.checks import wrap_dim
from triton_ops.library.derivatives import PerOperand
from triton_ops.library.dtensor.rule import ShardingRule
from triton_ops.library.function import listed
from triton_ops.library.gate import EXACT
from triton_ops.library.op import Schedule, contiguous_layout, layout_of
from triton_ops.ops.layout.base import batched_dims, copied

__all__ = ["roll"]


Box = tuple[Ints, Ints]
"""A corner and a shape."""


def _boxes_around(shape: Ints, index: int) -> Iterator[tuple[Box, bool]]:
    """Boxes that cover `shape`, and whether each lies before the element of this index in logical order."""
    corner = [index // stride % size for size, stride in zip(shape, iterator.contiguous_strides(shape))]
    last = max((dim for dim, at in enumerate(corner) if at), default=0)
    for dim in range(last + 1):
        at = corner[dim]
        later = at if dim == last else at + 1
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

    def plan(self, values: Values, targets: Sequence[Output]) -> Schedule:
        (x, shifts, dims), (target,) = values, targets
        shape, strides = layout_of(x)
        parts = []
        if not dims and shape:
            count = math.prod(shape)
            shift = shifts[0] % count
            for (corner, box), before in _boxes_around(shape, -shift % count):
                moved = shift if before or not shift else shift - count
                parts.append(Region(corner, box, 0, strides, offset(corner, strides), moved))
            return copied(x, target, parts)

        sides = []  # for each dim and each of its two parts: the size, and the starts in source and target
        for dim, size in enumerate(shape):
            shift = sum(shift for shift, each in zip(shifts, dims) if each % len(shape) == dim) % size
            sides.append([(size - shift, 0, shift), (shift, size - shift, 0)] if shift else [(size, 0, 0)])
        for chosen in itertools.product(*sides):
            box, corner, place = zip(*chosen) if chosen else ((), (), ())
            parts.append(Region(place, box, 0, strides, offset(corner, strides)))
        return copied(x, target, parts)

    def sharding_rule(self, values: Values) -> ShardingRule:
        x, _, dims = values
        return ShardingRule(x.shape, [wrap_dim(dim, x.ndim) for dim in dims] or range(x.ndim))

    def vmap_rule(self, values: Values, samples: Values, batch_dims: Sequence[int | None]) -> Values:
        x, (_, shifts, dims) = values[0].movedim(batch_dims[0], 0), values
        if dims:
            return x, shifts, batched_dims(dims, samples[0].ndim)
        return x.reshape(len(x), samples[0].numel()), shifts, [1]


_roll = register(
    _Roll(
        schema="roll(Tensor self, SymInt[1] shifts, int[1] dims=[]) -> Tensor",
        aten=["roll"],
        same_bits=True,
        autocast=None,
        gate=Gate(EXACT),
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
