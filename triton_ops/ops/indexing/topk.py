"""topk."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from triton_ops import dtypes
from triton_ops._compat.compiler import known_true
from triton_ops.kernels.indexing import topk_plan
from triton_ops.library import Gate, Op, Output, Outs, Values, register
from triton_ops.library.checks import check_dtype, one_device, wrap_dim
from triton_ops.library.derivatives import PerOperand
from triton_ops.library.dtensor.rule import ShardingRule
from triton_ops.library.gate import EXACT, WITH_TIES
from triton_ops.library.op import Schedule, contiguous_layout, inputs, spec_of
from triton_ops.library.writes import written
from triton_ops.ops.indexing.base import zeros_of
from triton_ops.ops.indexing.gather_scatter import gather, scatter_distinct

__all__ = ["topk"]


class _Topk(Op):
    def prefers_aten(self, values: Values) -> str | None:
        return f"k over {topk_plan.LARGEST_K}" if values[1] > topk_plan.LARGEST_K else None

    def meta(self, values: Values, outs: Outs) -> tuple[Output, ...]:
        x, k, dim, *_ = values
        device, dim = one_device({each.device for each in (x, *outs)}), wrap_dim(dim, x.ndim)
        _check_k(x, k, dim)
        if x.dtype == torch.bool:
            raise NotImplementedError("not implemented for bool")
        types = (x.dtype, torch.int64)
        for name, out, dtype in zip(self.outputs, outs, types):
            check_dtype(name, out, dtype)
        layout = contiguous_layout([k if each == dim else size for each, size in enumerate(x.shape)])
        return tuple(Output(layout, dtype, device) for dtype in types)

    def plan(self, values: Values, targets: Sequence[Output]) -> Schedule:
        x, _, dim, largest, sorts = values
        best, indices, source = (spec_of(each, least_rank=1) for each in (*targets, x))
        return Schedule(
            topk_plan.plan(best, indices, source, wrap_dim(dim, x.ndim), largest, sorts), inputs(1)
        )

    def sharding_rule(self, values: Values) -> ShardingRule:
        return ShardingRule(values[0].shape, [wrap_dim(values[2], values[0].ndim)])

    def vmap_rule(self, values: Values, samples: Values, batch_dims: Sequence[int | None]) -> Values:
        x, k, dim, *rest = values
        x, rank = x.movedim(batch_dims[0], 0), samples[0].ndim
        return (x, k, wrap_dim(dim, rank) + 1, *rest) if rank else (x[:, None], 1, 1, *rest)


def _check_k(x: Tensor, k: int, dim: int) -> None:
    size = x.shape[dim] if x.ndim else 1
    if known_true(k < 0) or known_true(k > size):
        raise RuntimeError(f"selected index k out of range: k is {k}, and dimension {dim} has size {size}")


def _by_sorting(
    self: Tensor, k: int, dim: int, largest: bool, sorted: bool, out: Outs | None = None
) -> tuple[Tensor, ...]:
    """aten's topk does not give ties to the lowest index."""
    _check_k(self, k, wrap_dim(dim, self.ndim))
    keys = self.detach()
    if self.dtype in dtypes.FLOATS:  # on CUDA a long sort goes by bits, also those of NaN and -0
        keys = (keys + 0).nan_to_num_(math.nan, math.inf, -math.inf)
    order = torch.sort(keys, stable=True, dim=dim, descending=largest).indices
    indices = (order.narrow(dim, 0, k) if self.ndim else order).clone(memory_format=torch.contiguous_format)
    results = [self.gather(dim, indices), indices]
    for name, target, result in zip(("values", "indices"), out or (), results):
        check_dtype(name, target, result.dtype)
    return written(tuple(results), out)


def _in_index_order(topk: Callable[..., Any], /, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    values, indices = topk(*args, **kwargs)
    named = dict(zip(("self", "k", "dim", "largest", "sorted"), args)) | kwargs
    if named.get("sorted", True) or not values.ndim:
        return values, indices
    ordered, order = indices.sort(named.get("dim", -1))
    results = values.gather(named.get("dim", -1), order), ordered
    has_outs = "values" in kwargs or kwargs.get("out") is not None
    return (values.copy_(results[0]), indices.copy_(results[1])) if has_outs else results


_topk = register(
    _Topk(
        schema="topk(Tensor self, SymInt k, int dim=-1, bool largest=True, bool sorted=True)"
        " -> (Tensor values, Tensor indices)",
        aten=["topk"],
        autocast=None,
        gate=Gate(EXACT, WITH_TIES, around_both=_in_index_order, eager=torch.topk, sizes=("k",)),
        differences="Ties go to the lowest index. k over 1,024 falls back.",
        has_out=True,
        out_overload="values",
        writable_operands=0,
        reference=_by_sorting,
        derivatives=PerOperand(
            [lambda g, indices, shape, dim: scatter_distinct(zeros_of(g, shape), dim, indices, g)],
            [lambda t, indices, dim: gather(t, dim, indices)],
        ),
    )
)


def topk(
    input: Tensor,
    k: int,
    dim: int = -1,
    largest: bool = True,
    sorted: bool = True,
    *,
    out: Sequence[Tensor] | None = None,
) -> torch.return_types.topk:
    """The k largest or smallest elements along `dim` and their indices, as `torch.topk`.

    NaN is largest, and ties go to the lowest index.
    """
    return torch.return_types.topk(_topk(input, k=k, dim=dim, largest=largest, sorted=sorted, out=out))
