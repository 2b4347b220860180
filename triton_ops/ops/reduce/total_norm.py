"""total_norm."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from triton_ops import dtypes, iterator
from triton_ops._compat import language
from triton_ops._compat.dispatcher import REDUCTION_DTYPE_ERROR
from triton_ops.kernels.reduce import multi_tensor, vector_norm as norm_reducers
from triton_ops.library import Gate, Op, Output, Outs, Values, register
from triton_ops.library.autocast import smallest_in_float32
from triton_ops.library.checks import one_device
from triton_ops.library.derivatives import Derivatives, Saved, Tensors
from triton_ops.library.dtensor.rule import ShardGroup, ShardingRule
from triton_ops.library.function import as_list
from triton_ops.library.gate import AWAY_FROM_ZERO, NOISY_REDUCTION
from triton_ops.library.op import Schedule, inputs, spec_of
from triton_ops.ops.pointwise.copy import to
from triton_ops.ops.reduce import sum as sums
from triton_ops.ops.reduce.base import empty_dims
from triton_ops.ops.reduce.vector_norm import (
    as_order,
    has_identity,
    has_stats,
    join_norms,
    neutral_for,
    norm_in_aten,
    ties_with,
    unrounded,
    vector_norm,
    weigh,
)
from triton_ops.runtime.launch import OperandSpec, sm_count

__all__ = ["total_norm"]


def _common_type(tensors: Sequence[Tensor]) -> torch.dtype:
    return functools.reduce(torch.promote_types, {x.dtype for x in tensors})


def _with_elements(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    return [x for x in tensors if not empty_dims(x, None)]


def _over_shards(group: ShardGroup, *shards: Tensor, p: float) -> Tensor:
    result = _common_type(shards)
    counted = _with_elements([x for position, x in enumerate(shards) if group.speaks_for(position)])
    # It brings the type in which the part travels, and stands in where this rank has nothing to count.
    neutral = shards[0].new_full((1,), neutral_for(p), dtype=dtypes.compute_type(result))
    return to(join_norms(group.stacked(_total_norm([*counted, neutral], p=p)), p), result)


class _TotalNorm(Op):
    def unsupported(self, values: Values, outs: Outs) -> str | None:
        # Their addresses are not the host's.
        if language.INTERPRETING and any(x.device.type == "cuda" for x in values[:-1]):
            return "CUDA tensors in the interpreter"
        return super().unsupported(values, outs)

    def meta(self, values: Values, outs: Outs) -> tuple[Output, ...]:
        *tensors, p = values
        if not tensors:
            raise RuntimeError("expected at least one tensor")
        for position, x in enumerate(tensors):
            if dtypes.is_integral(x.dtype):
                raise REDUCTION_DTYPE_ERROR(
                    f"expected floating point types, but tensor {position} has {x.dtype}"
                )
        if not has_identity(p) and not _with_elements(tensors):
            raise RuntimeError(f"cannot compute the {p} norm of no elements")
        return (Output(iterator.SCALAR, _common_type(tensors), one_device({x.device for x in tensors})),)

    def decompose(self, values: Values) -> Tensor:
        return _composed(values[:-1], values[-1])

    def sharding_rule(self, values: Values) -> ShardingRule:
        return ShardingRule(exchange=_over_shards)

    def plan(self, values: Values, targets: Sequence[Output]) -> Schedule:
        (*tensors, p), (target,) = values, targets
        specs = [OperandSpec(target.layout, target.dtype, target.dtype)]
        specs += map(spec_of, tensors)
        launch = multi_tensor.plan(norm_reducers.norm(target.dtype, p), specs, sm_count(target.device))
        return Schedule(launch, inputs(len(tensors)))


def _joined(parts: Sequence[Tensor], p: float, norm: Callable[..., Tensor] = vector_norm) -> Tensor:
    """From the norms of the parts."""
    return join_norms(torch.stack([part.to(parts[0].device) for part in parts]), p, norm)


def _composed(tensors: Sequence[Tensor], p: float, norm: Callable[..., Tensor] = vector_norm) -> Tensor:
    result = _common_type(tensors)
    real = dtypes.compute_type(result.to_real())
    parts = [
        norm(x, p, dtype=real.to_complex() if x.is_complex() else real)
        for x in _with_elements(tensors) or tensors
    ]
    return _joined(parts, p, norm).to(result.to_real())


def _in_float64(tensors: Sequence[Tensor], p: float) -> Tensor:
    return _joined([vector_norm(x, p, dtype=torch.float64) for x in _with_elements(tensors) or tensors], p)


class _Gradients(Derivatives):
    def needs(self, operand: int, forward: bool) -> Sequence[str]:
        return "operands", "out", "p"

    def backward(self, gradients: Tensors, saved: Saved, wanted: Sequence[bool]) -> Tensors:
        (g,), tensors, out, p = gradients, saved["operands"], saved["out"], saved["p"]
        assert g is not None
        if has_stats(p):
            tensors, out = unrounded(tensors, out, functools.partial(_in_float64, p=p))
        count: Any = None
        if math.isinf(p):
            count = sums.sum(torch.stack([sums.sum(ties_with(x, out)) for x in tensors]))
        return [
            weigh(g, x, out, p, lambda _: count) if needed else None for x, needed in zip(tensors, wanted)
        ]


_total_norm = register(
    _TotalNorm(
        schema="total_norm(Tensor[] tensors, float p=2.) -> Tensor",
        aten=(),
        gate=Gate(NOISY_REDUCTION, AWAY_FROM_ZERO),
        differences="Differentiable. With `p=0` it counts elements, not tensors.",
        reference=functools.partial(_composed, norm=torch.linalg.vector_norm),
        formula=functools.partial(_composed, norm=norm_in_aten),
        derivatives=_Gradients(),
        autocast=smallest_in_float32,
        autocast_as="linalg_vector_norm",
        composite=True,
    )
)


def total_norm(tensors: Tensor | Iterable[Tensor], p: float | str = 2.0) -> Tensor:
    """The p-norm of all the tensors' elements together, for gradient clipping.

    It is on the first tensor's device, in the dtype that the tensors promote to. No tensors give 0.
    """
    p = float(p) if isinstance(p, str) else as_order("total_norm", "p", p)
    by_device: dict[torch.device, list[Tensor]] = {}
    for x in as_list("total_norm", [tensors] if isinstance(tensors, Tensor) else list(tensors)):
        by_device.setdefault(x.device, []).append(x)
    parts = [_total_norm(group, p=p) for group in by_device.values()]
    if len(parts) > 1:
        return _joined(parts, p)
    return parts[0] if parts else torch.tensor(0.0)
