"""embedding, and its dense gradient."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from triton_ops import reporting
from triton_ops._compat.compiler import known_true
from triton_ops.kernels.indexing.addressing import Addressing
from triton_ops.kernels.indexing.steps import Operand
from triton_ops.library import Aten, Gate, Output, Outs, Values, register
from triton_ops.library.checks import one_device
from triton_ops.library.derivatives import PerOperand
from triton_ops.library.dtensor.rule import ShardingRule
from triton_ops.library.gate import EXACT, NOISY, Sampler
from triton_ops.library.op import Schedule, contiguous_layout
from triton_ops.library.vmap import batch_first_in_all
from triton_ops.ops.indexing import formulas
from triton_ops.ops.indexing.base import INDEX_TYPES, IndexedOp, Planning, indices_from, zeros_of
from triton_ops.ops.indexing.gather_scatter import index_add
from triton_ops.ops.indexing.index import index
from triton_ops.ops.pointwise.division import div
from triton_ops.ops.pointwise.where import masked_fill

__all__ = ["embedding"]

aten = torch.ops.aten


def _device_of(first: Tensor, indices: Tensor) -> torch.device:
    if indices.dtype not in INDEX_TYPES:
        raise RuntimeError(f"Expected dtype int32 or int64 for indices, but got {indices.dtype}")
    return one_device({first.device, indices.device})


def _rows(indices: Operand, width: int) -> Addressing:
    aligned = indices.viewed((*indices.shape, 1), (*indices.strides, 0))
    return Addressing((*indices.shape, width), (*[None] * len(indices.shape), 1), (0,), (aligned,))


def _each_sample(x: Tensor, indices: Tensor, rows: int) -> Tensor:
    """Indices into the samples' tables, one after another. A bad one stays bad."""
    firsts = torch.arange(len(x), device=x.device).view(-1, *[1] * (indices.ndim - 1)) * rows
    return (indices + firsts).where((indices >= 0) & (indices < rows), -1)


class _Embedding(IndexedOp):
    def meta(self, values: Values, outs: Outs) -> tuple[Output, ...]:
        weight, indices = values[:2]
        if weight.ndim != 2:
            raise RuntimeError("'weight' must be 2-D")
        device = _device_of(weight, indices)
        if known_true(weight.shape[0] == 0) and not known_true(indices.numel() == 0):
            raise IndexError("every index is out of bounds for dimension 0 with size 0")
        return (Output(contiguous_layout((*indices.shape, weight.shape[1])), weight.dtype, device),)

    def bounds(self, values: Values) -> Sequence[tuple[int, int, int]]:
        return [(1, 0, values[0].shape[0])]

    def plan(self, values: Values, targets: Sequence[Output]) -> Schedule:
        planning = Planning(values, targets[0])
        return planning.gather(_rows(planning.operand(1), values[0].shape[1]), planning.operand(0))

    def sharding_rule(self, values: Values) -> ShardingRule:
        weight, indices = values[:2]
        return ShardingRule(
            (*indices.shape, weight.shape[1]), operands=[(None, indices.ndim), range(indices.ndim)]
        )

    def vmap_rule(self, values: Values, samples: Values, batch_dims: Sequence[int | None]) -> Values:
        if batch_dims[0] is None and not values[3]:  # the samples share the table, and count nothing
            return values[0], values[1].movedim(batch_dims[1], 0), *values[2:]
        return *batch_first_in_all(values[:2], batch_dims), *values[2:]


def _batched(weight: Tensor, indices: Tensor, padding_idx: int, scale_grad_by_freq: bool) -> Tensor:
    if weight.ndim == 2:
        return _embedding(weight, indices, padding_idx=padding_idx)
    places = _each_sample(weight, indices, weight.shape[1])
    rows = _embedding(weight.flatten(0, 1), places, scale_grad_by_freq=scale_grad_by_freq)
    return rows if padding_idx < 0 else rows.detach().where((indices == padding_idx)[..., None], rows)


class _Backward(IndexedOp):
    def meta(self, values: Values, outs: Outs) -> tuple[Output, ...]:
        g, indices, rows = values[:3]
        if g.ndim != indices.ndim + 1 or any(known_true(a != b) for a, b in zip(g.shape, indices.shape)):
            raise RuntimeError(
                f"a gradient of shape {list(g.shape)} does not fit indices of {list(indices.shape)}"
            )
        if not g.is_floating_point():
            raise NotImplementedError(f"not implemented for {g.dtype}")
        if known_true(rows == 0) and not known_true(indices.numel() == 0):
            raise IndexError("every index is out of bounds for dimension 0 with size 0")
        return (Output(contiguous_layout((rows, g.shape[-1])), g.dtype, _device_of(g, indices)),)

    def bounds(self, values: Values) -> Sequence[tuple[int, int, int]]:
        return [(1, 0, values[2])]

    def plan(self, values: Values, targets: Sequence[Output]) -> Schedule:
        g, _, _, padding_idx, by_frequency = values
        planning = Planning(values, targets[0])
        operands = (
            _rows(planning.operand(1), g.shape[-1]),
            planning.steps.constant(0, g.dtype),
            planning.operand(0),
        )
        skipped = padding_idx if 0 <= padding_idx < values[2] else -1
        reduce: Any = "mean" if by_frequency else "sum"
        return planning.scatter(reduce, *operands, include_self=False, repeatable=True, skipped=skipped)

    def sharding_rule(self, values: Values) -> ShardingRule:
        """Each rank sums the rows that it has, unless their counts matter."""
        g, last = values[0], values[0].ndim - 1
        along = range(last) if values[4] or g.dtype.itemsize < 4 else ()  # halves are rounded once
        return ShardingRule(g.shape, along, outputs=[(None, last)], operands=[range(g.ndim), range(last)])

    def vmap_rule(self, values: Values, samples: Values, batch_dims: Sequence[int | None]) -> Values:
        return *batch_first_in_all(values[:2], batch_dims), *values[2:]


def _batched_backward(g: Tensor, indices: Tensor, rows: int, padding_idx: int, by_frequency: bool) -> Tensor:
    params = {"num_weights": len(g) * rows, "padding_idx": -1, "scale_grad_by_freq": by_frequency}
    total = _backward(g, _each_sample(g, indices, rows), **params).unflatten(0, (len(g), rows))
    return masked_fill(total, (torch.arange(rows, device=g.device) == padding_idx)[:, None], 0)


def _weight_grad(
    g: Tensor, indices: Tensor, shape: torch.Size, padding_idx: int, scale_grad_by_freq: bool
) -> Tensor:
    return _summed(g, indices, shape[0], padding_idx, scale_grad_by_freq)


def _summed(
    g: Tensor, indices: Tensor, num_weights: int, padding_idx: int, scale_grad_by_freq: bool
) -> Tensor:
    return _backward(
        g, indices, num_weights=num_weights, padding_idx=padding_idx, scale_grad_by_freq=scale_grad_by_freq
    )


def _looked_up(x: Tensor, indices: Tensor) -> Tensor:
    return _embedding(x, indices)


def _transposed(g: Tensor, indices: Tensor, padding_idx: int, scale_grad_by_freq: bool) -> Tensor:
    rows = _embedding(g, indices)
    if scale_grad_by_freq:
        flat = indices.reshape(-1)
        counts = index_add(zeros_of(flat, g.shape[:1]), 0, flat, torch.ones_like(flat))
        rows = div(rows, index(counts, [indices])[..., None])
    return rows if padding_idx < 0 else masked_fill(rows, (indices == padding_idx)[..., None], 0)


def _drawn(x: Tensor, sampler: Sampler) -> Tensor:
    rows = sampler.params.get("num_weights") or len(sampler.without_data("weight"))
    return sampler.below(max(rows, 1), x.shape).to(x.dtype)


_DOMAINS = {"indices": indices_from(_drawn)}

_embedding = register(
    _Embedding(
        schema="embedding(Tensor weight, Tensor indices, SymInt padding_idx=-1, "
        "bool scale_grad_by_freq=False) -> Tensor",
        aten=[Aten("embedding", lambda named: {name: x for name, x in named.items() if name != "sparse"})],
        autocast=None,
        gate=Gate(EXACT, _DOMAINS),
        reference=aten.embedding.default,
        same_bits=True,
        derivatives=PerOperand((_weight_grad, None), (_looked_up, None)),
        batched_as=_batched,
        differences="`max_norm` and `sparse` fall back. Under vmap, each sample has its own frequencies.",
    )
)
_backward = register(
    _Backward(
        schema="_embedding_backward(Tensor grad_output, Tensor indices, SymInt num_weights, "
        "SymInt padding_idx, bool scale_grad_by_freq) -> Tensor",
        aten=[Aten("embedding_dense_backward", aliases=("embedding",))],
        autocast=None,
        gate=Gate(NOISY, _DOMAINS, accumulates=True, sizes=("num_weights",)),
        reference=aten.embedding_dense_backward.default,
        formula=formulas.embedding_backward,
        derivatives=PerOperand((_transposed, None), (_summed, None)),
        batched_as=_batched_backward,
    )
)


def embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    """The rows of `weight` that `input` names, as `torch.nn.functional.embedding`."""
    if max_norm is not None or sparse:
        reporting.count_fallback("embedding", "a sparse gradient" if sparse else "max_norm")
        return torch.nn.functional.embedding(
            input, weight, padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse
        )
    if padding_idx and not -weight.shape[0] <= padding_idx < weight.shape[0]:
        raise AssertionError("triton_ops.embedding: Padding_idx must be within num_embeddings")
    padding_idx = (
        -1 if padding_idx is None else padding_idx + weight.shape[0] if padding_idx < 0 else padding_idx
    )
    return _embedding(weight, input, padding_idx=padding_idx, scale_grad_by_freq=scale_grad_by_freq)
