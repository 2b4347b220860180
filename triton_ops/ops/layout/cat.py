"""cat and stack."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from triton_ops import flags, iterator
from triton_ops._compat.compiler import known_true
from triton_ops.iterator import Ints, Layout
from triton_ops.kernels.layout import plan as layout_plan
from triton_ops.library import Aten, Gate, Op, Output, Outs, Values, register
from triton_ops.library.checks import one_device, wrap_dim
from triton_ops.library.derivatives import Derivatives, Saved, Tensors
from triton_ops.library.dtensor.rule import ShardingRule
from triton_ops.library.function import OpFunction
from triton_ops.library.gate import EXACT
from triton_ops.library.op import Schedule, inputs, layout_of, spec_of
from triton_ops.library.vmap import batch_first_in_all

__all__ = ["cat", "stack"]


def _is_void(shape: Sequence[Any]) -> bool:
    """`cat` takes such a tensor beside those of any shape."""
    return len(shape) == 1 and known_true(shape[0] == 0)


def _inserted(values: Ints, dim: int, value: int) -> Ints:
    return (*values[:dim], value, *values[dim:])


def _common_order(layouts: Sequence[Layout], rank: int) -> Ints:
    orders = set(map(iterator.suggested_order, layouts))
    return orders.pop() if len(orders) == 1 and flags.use_stride_compute_kernel else iterator.row_major(rank)


@dataclass(eq=False, kw_only=True)
class _Join(Op):
    adds_dim: bool

    def meta(self, values: Values, outs: Outs) -> tuple[Output, ...]:
        *tensors, dim = values
        if not tensors:
            raise (RuntimeError if self.adds_dim else ValueError)("expected a non-empty list of Tensors")
        layout = (_stacked if self.adds_dim else _concatenated)(list(map(layout_of, tensors)), dim)
        dtype = functools.reduce(torch.promote_types, {x.dtype for x in tensors})
        if outs and not torch.can_cast(dtype, outs[0].dtype):
            raise TypeError(
                f"triton_ops.{self.name}: {dtype} can't be cast to the desired output type {outs[0].dtype}"
            )
        return (Output(layout, dtype, one_device({x.device for x in (*tensors, *outs)})),)

    def loses_to_eager(self, values: Values) -> bool:
        """It copies tensors of many shapes in one launch."""
        return len(self.operands) > layout_plan.MOST_INTERLEAVED

    def plan(self, values: Values, targets: Sequence[Output]) -> Schedule:
        (*tensors, dim), (target,) = values, targets
        dim = wrap_dim(dim, len(target.layout.shape))
        parts, filled = [], 0
        for position, (shape, strides) in enumerate(map(layout_of, tensors)):
            if self.adds_dim:
                shape, strides = _inserted(shape, dim, 1), _inserted(strides, dim, 0)
            if not _is_void(shape):
                corner = _inserted((0,) * (len(shape) - 1), dim, filled)
                parts.append(layout_plan.Region(corner, shape, position, strides))
                filled += shape[dim]
        launches = layout_plan.plan(spec_of(target), list(map(spec_of, tensors)), parts)
        return Schedule(launches, inputs(len(tensors)))

    def sharding_rule(self, values: Values) -> ShardingRule:
        *tensors, dim = values
        shape = max((x.shape for x in tensors), key=len)
        dim, dims = wrap_dim(dim, len(shape) + self.adds_dim), range(len(shape))
        return (
            ShardingRule(shape, outputs=[[*dims[:dim], None, *dims[dim:]]])
            if self.adds_dim
            else ShardingRule(shape, [dim])
        )

    def vmap_rule(self, values: Values, samples: Values, batch_dims: Sequence[int | None]) -> Values:
        *tensors, dim = values
        batched = batch_first_in_all(tuple(tensors), batch_dims)
        rank = max(x.ndim for x in samples[:-1])
        if not self.adds_dim and rank > 1:
            batched = [x.flatten() if _is_void(sample.shape) else x for x, sample in zip(batched, samples)]
        return (*batched, wrap_dim(dim, rank + self.adds_dim) + 1)


def _concatenated(layouts: Sequence[Layout], dim: int) -> Layout:
    for position, layout in enumerate(layouts):
        if not layout.shape:
            raise RuntimeError(f"zero-dimensional tensor (at position {position}) cannot be concatenated")
    shapes = {position: layout.shape for position, layout in enumerate(layouts) if not _is_void(layout.shape)}
    if not shapes:
        return Layout((0,), (1,))
    first = next(iter(shapes.values()))
    dim = wrap_dim(dim, len(first))
    for position, shape in shapes.items():
        if len(shape) != len(first) or shape[:dim] + shape[dim + 1 :] != first[:dim] + first[dim + 1 :]:
            raise RuntimeError(
                f"Sizes of tensors must match except in dimension {dim}. "
                f"Expected {list(first)}, but got {list(shape)} for tensor number {position} in the list."
            )
    joined = (*first[:dim], sum(shape[dim] for shape in shapes.values()), *first[dim + 1 :])
    return Layout(joined, iterator.dense_strides(joined, _common_order(layouts, len(first)), skip_empty=True))


def _stacked(layouts: Sequence[Layout], dim: int) -> Layout:
    """Eager concatenates and splits that dim, unless the new dim is the last."""
    first = layouts[0].shape
    dim = wrap_dim(dim, len(first) + 1)
    for position, (shape, _) in enumerate(layouts):
        if shape != first:
            raise RuntimeError(
                f"expects each tensor to be equal size, but got {list(first)} at entry 0 "
                f"and {list(shape)} at entry {position}"
            )
    if dim == len(first):
        return _concatenated([Layout((*shape, 1), (*strides, 1)) for shape, strides in layouts], dim)
    strides = _concatenated(layouts, dim).strides
    return Layout(_inserted(first, dim, len(layouts)), _inserted(strides, dim, strides[dim] * first[dim]))


@dataclass
class _Slices(Derivatives):
    adds_dim: bool

    def needs(self, operand: int, forward: bool) -> Sequence[str]:
        return "shapes", "dim"

    def backward(self, gradients: Tensors, saved: Saved, wanted: Sequence[bool]) -> Tensors:
        (g,), shapes, dim = gradients, saved["shapes"], saved["dim"]
        assert g is not None
        if self.adds_dim:
            return g.unbind(dim)
        sizes = [0 if _is_void(shape) else shape[dim] for shape in shapes]
        starts = itertools.accumulate(sizes, initial=0)
        return [
            g.new_zeros(0) if _is_void(shape) else g.narrow(dim, start, size)
            for shape, start, size in zip(shapes, starts, sizes)
        ]

    def jvp(self, tangents: Tensors, saved: Saved) -> Tensors:
        zero = next(t for t in tangents if t is not None).new_zeros(())
        parts = [zero.expand(shape) if t is None else t for t, shape in zip(tangents, saved["shapes"])]
        return [(stack if self.adds_dim else cat)(parts, saved["dim"])]


def _joining(name: str, aten: Aten, adds_dim: bool) -> OpFunction:
    return register(
        _Join(
            schema=f"{name}(Tensor[] tensors, int dim=0) -> Tensor",
            aten=[aten],
            same_bits=True,
            autocast=None,
            gate=Gate(EXACT),
            adds_dim=adds_dim,
            reference=getattr(torch, name),
            has_out=True,
            writable_operands=0,
            derivatives=_Slices(adds_dim),
            decompose_when_compiled=True,
            follows_strides=True,
        )
    )


_cat = _joining("cat", Aten("cat"), adds_dim=False)
_stack = _joining("stack", Aten("stack", calls="cat"), adds_dim=True)


def cat(tensors: Sequence[Tensor], dim: int = 0, *, out: Tensor | None = None) -> Tensor:
    """The tensors end to end along `dim`, as `torch.cat`."""
    return _cat(tensors, dim=dim, out=out)


def stack(tensors: Sequence[Tensor], dim: int = 0, *, out: Tensor | None = None) -> Tensor:
    """The tensors along a new dim, as `torch.stack`."""
    return _stack(tensors, dim=dim, out=out)
