"""flip."""

from collections.abc import Sequence

import torch
from torch import Tensor

from triton_ops import flags, iterator
from triton_ops.iterator import Layout
from triton_ops.kernels.layout.plan import Region, offset
from triton_ops.library import Gate, Op, Output, Outs, Values, register
from triton_ops.library.checks import wrap_dim
from triton_ops.library.derivatives import PerOperand
from triton_ops.library.dtensor.rule import ShardingRule
from triton_ops.library.function import listed
from triton_ops.library.gate import EXACT
from triton_ops.library.op import Schedule, contiguous_layout, layout_of
from triton_ops.ops.layout.base import batched_dims, copied

__all__ = ["flip"]


class _Flip(Op):
    def meta(self, values: Values, outs: Outs) -> tuple[Output, ...]:
        x, dims = values
        if len({wrap_dim(dim, x.ndim) for dim in dims}) < len(dims):
            raise RuntimeError(f"a dim appears multiple times in the list of dims {list(dims)}")
        layout = contiguous_layout(x.shape)
        if flags.use_stride_compute_kernel:
            layout = Layout(layout.shape, iterator.preserved_strides(layout_of(x)))
        return (Output(layout, x.dtype, x.device),)

    def plan(self, values: Values, targets: Sequence[Output]) -> Schedule:
        x, dims = values
        (shape, strides), flipped = layout_of(x), {wrap_dim(dim, x.ndim) for dim in dims}
        last = [size - 1 if dim in flipped else 0 for dim, size in enumerate(shape)]
        backwards = tuple(-stride if dim in flipped else stride for dim, stride in enumerate(strides))
        return copied(x, targets[0], [Region((0,) * x.ndim, shape, 0, backwards, offset(last, strides))])

    def sharding_rule(self, values: Values) -> ShardingRule:
        x, dims = values
        return ShardingRule(x.shape, [wrap_dim(dim, x.ndim) for dim in dims])

    def vmap_rule(self, values: Values, samples: Values, batch_dims: Sequence[int | None]) -> Values:
        return values[0].movedim(batch_dims[0], 0), batched_dims(values[1], samples[0].ndim)


def _flipped(g: Tensor, dims: Sequence[int]) -> Tensor:
    return flip(g, dims)


_flip = register(
    _Flip(
        schema="flip(Tensor self, int[] dims) -> Tensor",
        aten=["flip"],
        same_bits=True,
        autocast=None,
        gate=Gate(EXACT),
        reference=torch.flip,
        derivatives=PerOperand([_flipped], [_flipped]),
        decompose_when_compiled=True,
        follows_strides=True,
    )
)


def flip(input: Tensor, dims: int | Sequence[int]) -> Tensor:
    """`input` in reverse order along `dims`, as `torch.flip`."""
    return _flip(input, dims=listed(dims))
