"""masked_select and nonzero, whose sizes depend on the data."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from triton_ops.iterator import Layout
from triton_ops.kernels.indexing import compaction
from triton_ops.library import Gate, Op, Output, Outs, Values, register, writes
from triton_ops.library.checks import check_dtype, one_device
from triton_ops.library.derivatives import PerOperand
from triton_ops.library.dtensor.rule import ShardingRule
from triton_ops.library.gate import EXACT, ROUNDED_ONCE, Domain, Sampler
from triton_ops.library.op import (
    DynamicShapeOp,
    Schedule,
    common_shape,
    contiguous_layout,
    inputs,
    layout_of,
    spec_of,
)
from triton_ops.ops.pointwise.base.declare import FED_BY_AN_OP
from triton_ops.ops.pointwise.copy import copy_
from triton_ops.runtime.launch import Stages, sm_count
from triton_ops.runtime.plan import Builder, Input, Plan

__all__ = ["masked_select", "nonzero"]


class _Packing(DynamicShapeOp):
    """The last operand is the mask."""

    def max_size(self, values: Values) -> Any:
        one_device({x.device for x in values})
        return math.prod(common_shape(values))

    def plan_counting(self, values: Values, builder: Builder) -> Plan:
        x, selects, shape = values[0], len(values) == 2, common_shape(values)
        if 0 in shape:
            return builder.plan([builder.buffer(*self.output(values, 0)[:2])], "empty")
        action: compaction.Action = "pack" if selects else "coordinates"
        unpacked = spec_of(x) if selects else None
        plan = compaction.plan(action, spec_of(values[-1]), unpacked, shape, sm_count(x.device))
        counts, marks = (
            builder.buffer(Layout((size,), (1,)), torch.int64) for size in (plan.tiles, plan.marks)
        )
        builder.launch(plan.mark, counts, marks, Input(len(values) - 1))
        count = builder.read(counts)
        out = builder.buffer(*self.output(values, count)[:2])
        if selects or x.ndim:  # or there are no coordinates
            builder.launch(plan.move, out, marks, counts, count, *inputs(len(values) - 1))
        return builder.plan([out], plan.move.path)

    def sharding_rule(self, values: Values) -> ShardingRule:
        """An element's place depends on all before it, so the input is gathered."""
        return ShardingRule()

    def vmap_rule(self, values: Values, samples: Values, batch_dims: Sequence[int | None]) -> Values:
        if batch_dims[len(values) - 1] is not None:
            raise RuntimeError(
                f"vmap: triton_ops.{self.name} cannot batch what decides the size of its result"
            )
        x, mask = values[0].movedim(batch_dims[0], 0), values[1]
        return x[(slice(None), *[None] * (mask.ndim - samples[0].ndim))], mask


class _Nonzero(_Packing):
    def output(self, values: Values, count: Any) -> Output:
        return Output(Layout((count, values[0].ndim), (1, count)), torch.int64, values[0].device)


class _MaskedSelect(_Packing):
    def max_size(self, values: Values) -> Any:
        if values[1].dtype != torch.bool:
            raise RuntimeError(f"expected BoolTensor for mask, but got {values[1].dtype}")
        return super().max_size(values)

    def output(self, values: Values, count: Any) -> Output:
        return Output(Layout((count,), (1,)), values[0].dtype, values[0].device)


class _Unpacking(Op):
    """The packed elements where the mask holds, and 0 elsewhere."""

    def meta(self, values: Values, outs: Outs) -> tuple[Output, ...]:
        packed, mask = values
        return (Output(contiguous_layout(mask.shape), packed.dtype, packed.device),)

    def plan(self, values: Values, targets: Sequence[Output]) -> Schedule:
        (packed, mask), (target,) = values, targets
        num_sms = sm_count(target.device)
        plan = compaction.plan("unpack", spec_of(mask), spec_of(target), target.layout.shape, num_sms)
        # The operands are the output, the packed elements, the mask and a stride; then counts and marks.
        steps = ((plan.mark, (4, 5, 2)), (plan.move, (1, 5, 4, 3, 0)))
        stages = Stages(steps, ((plan.tiles, torch.int64), (plan.marks, torch.int64)), plan.move.path)
        return Schedule(stages, [*inputs(2), packed.stride(0)])

    def sharding_rule(self, values: Values) -> ShardingRule:
        """An element's place depends on all before it, so the input is gathered."""
        return ShardingRule()

    def vmap_rule(self, values: Values, samples: Values, batch_dims: Sequence[int | None]) -> Values:
        packed, mask = values[0].movedim(batch_dims[0], 0), values[1]
        return packed.flatten(), mask.expand(len(packed), *mask.shape)


def _unpacked(x: Tensor, mask: Tensor) -> Tensor:
    return _unpack(x, mask)


def _packed(x: Tensor, mask: Tensor) -> Tensor:
    return masked_select(x, mask)


def _select_grad(g: Tensor, mask: Tensor, shape: torch.Size) -> Tensor:
    return _unpack(g, mask.expand(torch.broadcast_shapes(shape, mask.shape)))


def _half_zeros(x: Tensor, sampler: Sampler) -> Tensor:
    return x * (sampler.uniform(x) < 0.5)


_OUT_COSTS_A_COPY = "`out=` costs a copy of the result."

_masked_select = register(
    _MaskedSelect(
        schema="masked_select(Tensor self, Tensor mask) -> Tensor",
        aten=["masked_select"],
        autocast=None,
        gate=Gate(EXACT),
        same_bits=True,
        differences=_OUT_COSTS_A_COPY,
        reference=torch.masked_select,
        derivatives=PerOperand([_select_grad, None], [_packed, None]),
    )
)
_nonzero = register(
    _Nonzero(
        schema="nonzero(Tensor self) -> Tensor",
        aten=["nonzero"],
        autocast=None,
        gate=Gate(ROUNDED_ONCE, Domain(_half_zeros, near_zero=False), gives_positions=True),
        same_bits=True,
        differences=_OUT_COSTS_A_COPY,
        reference=torch.nonzero,
    )
)
_unpack = register(
    _Unpacking(
        schema="_unpack(Tensor self, Tensor mask) -> Tensor",
        aten=(),
        autocast=None,
        gate=FED_BY_AN_OP,
        reference=lambda self, mask: self.new_zeros(mask.shape).masked_scatter(mask, self),
        derivatives=PerOperand([_packed, None], [_unpacked, None]),
    )
)


def _into(name: str, result: Tensor, out: Tensor | None, inputs: Sequence[Tensor]) -> Tensor:
    if out is None:
        return result
    check_dtype(f"the out of triton_ops.{name}", out, result.dtype)
    one_device({out.device, result.device})
    if result.requires_grad:
        raise RuntimeError(
            f"triton_ops.{name}: functions with out=... don't support automatic differentiation"
        )
    writes.guard(name, tuple(inputs), (out,), writable=0)(tuple(inputs), (out,))
    writes.fit(name, (), (out,), [Output(layout_of(result), result.dtype, result.device)])
    return copy_(out, result)


def masked_select(input: Tensor, mask: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The elements where `mask` holds, in logical order, as `torch.masked_select`. Both sides broadcast."""
    return _into("masked_select", _masked_select(input, mask), out, (input, mask))


def nonzero(input: Tensor, *, out: Tensor | None = None, as_tuple: bool = False) -> Any:
    """The indices of the elements that are not 0, in logical order, as `torch.nonzero`."""
    if not as_tuple:
        return _into("nonzero", _nonzero(input), out, (input,))
    if out is not None:
        raise RuntimeError("triton_ops.nonzero: as_tuple and out exclude each other")
    return _nonzero(input if input.ndim else input[None]).unbind(1)
