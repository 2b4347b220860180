"""bincount, whose size depends on the data."""

from collections.abc import Sequence
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from triton_ops import dtypes
from triton_ops._compat.compiler import known_true
from triton_ops._compat.language import jit
from triton_ops.kernels.indexing import histogram
from triton_ops.kernels.indexing.addressing import Addressing
from triton_ops.kernels.reduce import reducers
from triton_ops.library import Aten, Gate, Op, Output, Outs, Values, register
from triton_ops.library.checks import one_device
from triton_ops.library.derivatives import PerOperand
from triton_ops.library.dtensor.rule import ShardingRule
from triton_ops.library.gate import NOISY, Sampler
from triton_ops.library.op import DynamicShapeOp, Schedule, contiguous_layout
from triton_ops.library.vmap import batch_first_in_all
from triton_ops.ops.indexing import formulas
from triton_ops.ops.indexing.base import INDEX_TYPES, Planning, indices_from, zeros_of
from triton_ops.ops.indexing.gather_scatter import index_add, index_select
from triton_ops.ops.pointwise.base.declare import FED_BY_AN_OP
from triton_ops.ops.pointwise.copy import to
from triton_ops.ops.reduce.base import reduction

__all__ = ["bincount"]

_ONLY = "bincount only supports 1-d non-negative integral inputs."
_NEGATIVE = 2**63 - 1


@jit
def _negative_is_greatest(x: tl.tensor, position: tl.tensor, types: tl.tuple, number: tl.tensor) -> tl.tuple:
    return (tl.where(x.to(tl.int64) < 0, 2**63 - 1, x.to(tl.int64)),)


_last_bin = reduction(
    "_last_bin(Tensor self) -> Tensor",
    lambda *_, **__: reducers.extremum(torch.int64, largest=True)._replace(lift=_negative_is_greatest),
    aten=(),
    autocast=None,
    gate=FED_BY_AN_OP,
    reference=lambda self: self.long().masked_fill(self < 0, _NEGATIVE).max(),
    result_type=lambda *_, **__: torch.int64,
    has_out=False,
)
"""One pass and one wait, where eager takes two for the least and the greatest value."""


def _result_type(weights: Tensor | None) -> torch.dtype:
    return (
        torch.int64 if weights is None else torch.float32 if weights.dtype == torch.float32 else torch.float64
    )


class _Histogram(Op):
    """Of values that are known to be below `size`."""

    def meta(self, values: Values, outs: Outs) -> tuple[Output, ...]:
        return (Output(contiguous_layout((values[2],)), _result_type(values[1]), values[0].device),)

    def plan(self, values: Values, targets: Sequence[Output]) -> Schedule:
        planning = Planning(values, targets[0])
        x, steps, dtype = planning.operand(0), planning.steps, targets[0].dtype
        if values[1] is None and values[2] <= histogram.BINS[-1] and x.shape[0]:
            return Schedule(histogram.plan(steps, planning.target, x), steps.slots)
        terms = steps.constant(1, dtype) if values[1] is None else planning.operand(1)
        return planning.scatter(
            "sum", Addressing(x.shape, (None,), (0,), (x,)), steps.constant(0, dtype), terms
        )

    def sharding_rule(self, values: Values) -> ShardingRule:
        return ShardingRule()


class _Bincount(DynamicShapeOp):
    def max_size(self, values: Values) -> Any:
        """There is no bound. This one holds for the gate's inputs."""
        x, weights, minlength = values
        one_device({each.device for each in (x, weights) if each is not None})
        if known_true(minlength < 0):
            raise RuntimeError("minlength should be >= 0")
        if x.ndim != 1:
            raise RuntimeError(_ONLY)
        if x.dtype not in dtypes.INTEGERS:
            raise NotImplementedError(f"not implemented for {x.dtype}")
        if weights is not None and (weights.ndim != 1 or known_true(weights.shape[0] != x.shape[0])):
            raise RuntimeError("weights should be 1-d and have the same length as input")
        return x.shape[0] + minlength

    def output(self, values: Values, count: Any) -> Output:
        return Output(contiguous_layout((count,)), _result_type(values[1]), values[0].device)

    def in_steps(self, values: Values) -> bool:
        return True

    def run_steps(self, values: Values, outs: Outs) -> Tensor:
        x, weights, size = values
        if x.numel():
            if (last := int(_last_bin(x).item())) == _NEGATIVE:
                raise RuntimeError(f"triton_ops.bincount: {_ONLY}")
            size = max(size, last + 1)
        return _histogram(x, weights, size=size)

    def sharding_rule(self, values: Values) -> ShardingRule:
        return ShardingRule()

    def vmap_rule(self, values: Values, samples: Values, batch_dims: Sequence[int | None]) -> Values:
        if batch_dims[0] is not None:
            raise RuntimeError("vmap: triton_ops.bincount cannot batch what decides the size of its result")
        return values[0], batch_first_in_all(values[:2], batch_dims)[1], values[2]


def _as_index(x: Tensor) -> Tensor:
    return x if x.dtype in INDEX_TYPES else to(x, torch.int32)


def _batched(x: Tensor, weights: Tensor, minlength: int) -> Tensor:
    weights, size = to(weights, _result_type(weights)), len(_bincount(x, None, minlength=minlength))
    return index_add(zeros_of(weights, (len(weights), size)), 1, _as_index(x), weights)


def _weights_grad(g: Tensor, self: Tensor) -> Tensor:
    return index_select(g, 0, _as_index(self))


def _weights_tangent(t: Tensor, self: Tensor, minlength: int) -> Tensor:
    return _bincount(self, t, minlength=minlength)


def _in_aten(self: Tensor, weights: Tensor | None, minlength: int = 0) -> Tensor:
    """aten's has no derivative, and gives integers for no input."""
    counts = torch.bincount(self, minlength=minlength)
    if weights is None:
        return counts
    weights = weights.to(_result_type(weights))
    return formulas.index_add_(torch.zeros_like(counts, dtype=weights.dtype), self, weights, 0, 1)


def _drawn(x: Tensor, sampler: Sampler) -> Tensor:
    bins = sampler.params["minlength"] or x.numel() // 4
    return sampler.below(max(1, min(bins, torch.iinfo(x.dtype).max)), x.shape).to(x.dtype)


def _eager(self: Tensor, weights: Tensor | None, minlength: int, out: None) -> Tensor:
    return torch.bincount(self, weights, minlength)


_histogram = register(
    _Histogram(
        schema="_histogram(Tensor self, Tensor? weights, SymInt size) -> Tensor",
        aten=(),
        autocast=None,
        gate=FED_BY_AN_OP,
        formula=lambda self, weights, size: _in_aten(self, weights, size),
        composite=True,
        size_params=("size",),
    )
)
_bincount = register(
    _Bincount(
        schema="bincount(Tensor self, Tensor? weights=None, SymInt minlength=0) -> Tensor",
        aten=[
            Aten(
                "bincount",
                left_to_aten=lambda x, *_: None if x.numel() else "no input, for which aten gives integers",
            )
        ],
        autocast=None,
        gate=Gate(
            NOISY, {"self": indices_from(_drawn)}, accumulates=True, sizes=("minlength",), eager=_eager
        ),
        formula=_in_aten,
        derivatives=PerOperand((None, _weights_grad), (None, _weights_tangent)),
        batched_as=_batched,
        differences="The weights have a gradient, and decide the dtype of an empty input's result too.",
    )
)


def bincount(input: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    """How often each value occurs, or the sum of its weights, as `torch.bincount`."""
    return _bincount(input, weights, minlength=minlength)
