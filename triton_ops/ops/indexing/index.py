"""index and index_put: ``x[indices]``, and ``x[indices] = values``."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from triton_ops import dtypes, flags, iterator
from triton_ops._compat.compiler import is_single, known_true
from triton_ops.kernels.indexing.addressing import Addressing
from triton_ops.library import Aten, Gate, Output, Outs, Values, register
from triton_ops.library.aten import Named
from triton_ops.library.autocast import promote
from triton_ops.library.checks import check_dtype, common_device
from triton_ops.library.derivatives import Derivatives, Saved, Tensors
from triton_ops.library.dtensor.rule import Labels, ShardingRule
from triton_ops.library.function import OpFunction, as_list
from triton_ops.library.gate import EXACT, NOISY, Sampler
from triton_ops.library.op import TRANSFER, Schedule, contiguous_layout, layout_of
from triton_ops.library.vmap import batch_first_in_all
from triton_ops.ops.indexing import advanced, formulas
from triton_ops.ops.indexing.advanced import Indices, Selection, is_mask
from triton_ops.ops.indexing.base import (
    IndexedOp,
    Planning,
    distinct_below,
    indices_from,
    last_store_wins,
    zeros_of,
)
from triton_ops.ops.indexing.masked_select import nonzero
from triton_ops.ops.pointwise.copy import clone
from triton_ops.ops.pointwise.where import masked_fill, masked_fill_

__all__ = ["index", "index_put", "index_put_"]

aten = torch.ops.aten
_LEAST_MASKED = 1 << 24  # elements of a table, below which the steps for a mask cost more than they save


class _Advanced(IndexedOp):
    """The operands are the table, the indices, and for `index_put` the values."""

    def indices(self, values: Values) -> Indices:
        return values[1 : 1 + (self.lengths[1] or 0)]

    def selection(self, values: Values) -> Selection:
        return advanced.select(values[0], self.indices(values))

    def unsupported(self, values: Values, outs: Outs) -> str | None:
        is_elsewhere = any(x is not None and x.is_cpu and not values[0].is_cpu for x in self.indices(values))
        return super().unsupported(values, outs) or (TRANSFER if is_elsewhere else None)

    def in_steps(self, values: Values) -> bool:
        return any(map(is_mask, self.indices(values)))

    def loses_to_eager(self, values: Values) -> bool:
        """A mask's steps outlast a small call. aten is as good, unless it adds up repeats of halves."""
        may_repeat = any(x is not None and not is_mask(x) for x in self.indices(values))
        rounds = may_repeat and self.needs_formula(values) and values[0].dtype in dtypes.HALVES
        return self.in_steps(values) and values[0].numel() < _LEAST_MASKED and not rounds

    def meta_unbacked(self, values: Values) -> tuple[Output, ...]:
        return self.meta(values, ())

    def wraps(self) -> bool:
        return True

    def checks_elements(self, values: Values) -> bool:
        return False  # like eager, which looks at no index of an empty result

    def bounds(self, values: Values) -> Sequence[tuple[int, int, int]]:
        if self.in_steps(values) or any(known_true(size == 0) for size in self.selection(values).shape):
            return []
        return [(1 + d, d, values[0].shape[d]) for d, x in enumerate(self.indices(values)) if x is not None]

    def addressing(self, planning: Planning) -> Addressing:
        selection = self.selection(planning.values)
        indices = [planning.operand(1 + dim) for dim in selection.indexed]
        aligned = tuple(x.viewed(*selection.aligned(x.spec.layout)) for x in indices)
        return Addressing(selection.shape, selection.follows, selection.indexed, aligned, wraps=True)

    def labels(self, values: Values, selection: Selection) -> list[Labels]:
        """Of the table and of the indices."""
        table = [
            selection.follows.index(d) if d in selection.follows else None for d in range(values[0].ndim)
        ]
        stop = selection.block.stop
        return [table, *(() if x is None else range(stop - x.ndim, stop) for x in self.indices(values))]

    def batched(self, values: Values, samples: Values, batch_dims: Sequence[int | None]) -> Values:
        """The table, and the indices led by one that names each sample, so that the block comes first.

        Then where the block is in such a call, and where in a batch of the samples' results.
        """
        given, block = self.indices(values), self.selection(samples).block
        if any(is_mask(x) and dim is not None for x, dim in zip(given, batch_dims[1:])):
            raise RuntimeError(f"vmap: triton_ops.{self.name} cannot batch a mask")
        table, *indices = batch_first_in_all(values[: len(self.operands)], batch_dims)[: 1 + len(given)]
        listed = [torch.arange(table.shape[0], device=table.device)]
        for own, x in zip(given, indices):
            listed += nonzero(own).mT[:, None].unbind() if own is not None and is_mask(own) else [x]
        lined_up = [x if x is None else x[(slice(None), *[None] * (len(block) + 1 - x.ndim))] for x in listed]
        return table, lined_up, list(range(1, 1 + len(block))), [1 + dim for dim in block]


class _Index(_Advanced):
    def meta(self, values: Values, outs: Outs) -> tuple[Output, ...]:
        table, selection = values[0], self.selection(values)
        layout = advanced.result_layout(table, self.indices(values), selection)
        return (Output(layout, table.dtype, common_device(values, (table,))),)

    def run_steps(self, values: Values, outs: Outs) -> Tensor:
        return index(values[0], values[1:])

    def plan(self, values: Values, targets: Sequence[Output]) -> Schedule:
        planning = Planning(values, targets[0])
        return planning.gather(self.addressing(planning), planning.operand(0))

    def sharding_rule(self, values: Values) -> ShardingRule:
        if self.in_steps(values):
            return ShardingRule()
        selection = self.selection(values)
        return ShardingRule(selection.shape, operands=self.labels(values, selection))

    def vmap_rule(self, values: Values, samples: Values, batch_dims: Sequence[int | None]) -> Values:
        return self.batched(values, samples, batch_dims)


def _is_masked_fill(table: Tensor, indices: Indices, values: Tensor, accumulate: bool) -> bool:
    given = [x for x in indices if x is not None]
    return not accumulate and len(given) == 1 and is_mask(given[0]) and is_single(values)


class _IndexPut(_Advanced):
    def meta(self, values: Values, outs: Outs) -> tuple[Output, ...]:
        table, source, shape = values[0], values[-2], self.selection(values).shape
        check_dtype("the values", source, table.dtype)
        fits = all(
            known_true(own == 1) or not known_true(own != its)
            for own, its in zip(source.shape[::-1], shape[::-1])
        )
        if source.ndim > len(shape) or not (fits or self.in_steps(values)):
            raise RuntimeError(
                f"shape mismatch: value tensor of shape {list(source.shape)} cannot be broadcast to indexing "
                f"result of shape {list(shape)}"
            )
        layout = contiguous_layout(table.shape)
        if table.ndim > 1 and flags.use_stride_compute_kernel:
            own = advanced.typical(layout_of(table))
            order = iterator.order_dims(own.shape, [iterator.preserved_strides(own)])
            layout = layout._replace(strides=iterator.dense_strides(layout.shape, order, skip_empty=True))
        return (Output(layout, table.dtype, common_device(values, (table,))),)

    def needs_formula(self, values: Values) -> bool:
        return bool(values[-1]) and values[0].is_floating_point()

    def run_steps(self, values: Values, outs: Outs) -> Tensor:
        return (index_put_ if outs else index_put)(values[0], self.indices(values), *values[-2:])

    def plan(self, values: Values, targets: Sequence[Output]) -> Schedule:
        planning = Planning(values, targets[0])
        operands = self.addressing(planning), planning.operand(0), planning.operand(len(values) - 2)
        # Eager's sums of floats repeat bit for bit.
        repeatable: dict[str, Any] = {"repeatable": True} if self.needs_formula(values) else {}
        return planning.scatter("sum" if values[-1] else "store", *operands, **repeatable)

    def sharding_rule(self, values: Values) -> ShardingRule:
        if self.in_steps(values):
            return ShardingRule()
        selection = self.selection(values)
        labels, rank = self.labels(values, selection), len(selection.shape)
        operands = [*labels, range(rank - values[-2].ndim, rank)]
        return ShardingRule(selection.shape, selection.block, outputs=labels[:1], operands=operands)

    def vmap_rule(self, values: Values, samples: Values, batch_dims: Sequence[int | None]) -> Values:
        table, indices, now, before = self.batched(values, samples, batch_dims)
        source = batch_first_in_all(values[:-1], batch_dims)[-1].to(table.device)
        source = source[(slice(None), *[None] * (len(self.selection(samples).shape) + 1 - source.ndim))]
        return table, indices, source.movedim(before, now), values[-1]


_INDEX_NAMES = tuple(f"indices_{k}" for k in range(64))  # a tensor has no more dims


def _saved_indices(saved: Saved) -> Indices:
    return [saved[name] for name in _INDEX_NAMES if name in saved]


class _OfIndex(Derivatives):
    def needs(self, operand: int, forward: bool) -> Sequence[str]:
        return *_INDEX_NAMES, "shape"

    def backward(self, gradients: Tensors, saved: Saved, wanted: Sequence[bool]) -> Tensors:
        (g,) = gradients
        assert g is not None
        return [index_put(zeros_of(g, saved["shape"]), _saved_indices(saved), g, accumulate=True)]

    def jvp(self, tangents: Tensors, saved: Saved) -> Tensors:
        assert tangents[0] is not None
        return [index(tangents[0], _saved_indices(saved))]


class _OfIndexPut(Derivatives):
    def needs(self, operand: int, forward: bool) -> Sequence[str]:
        return *_INDEX_NAMES, "shapes", "accumulate"

    def backward(self, gradients: Tensors, saved: Saved, wanted: Sequence[bool]) -> Tensors:
        (g,), indices = gradients, _saved_indices(saved)
        assert g is not None
        by_table = g if saved["accumulate"] or not wanted[0] else index_put(g, indices, zeros_of(g, ()))
        return [by_table, *[None] * len(indices), index(g, indices) if wanted[-1] else None]

    def jvp(self, tangents: Tensors, saved: Saved) -> Tensors:
        like = next(t for t in tangents if t is not None)
        table, source = (
            zeros_of(like, saved["shapes"][k]) if (t := tangents[k]) is None else t for k in (0, -1)
        )
        return [index_put(table, _saved_indices(saved), source, saved["accumulate"])]


def _mask_length(sampler: Sampler) -> int:
    """How many elements each mask must name, for the other arguments to fit."""
    table, indices, *source = (sampler.without_data(name) for name in ("self", "indices", "values"))
    selection, least = advanced.select(table, indices), min(x.numel() for x in indices if is_mask(x))
    sizes = [x.shape[-1] for x in indices if x is not None and x.ndim and not is_mask(x)]
    if source[0] is not None and source[0].ndim >= (back := len(selection.shape) - selection.block.stop + 1):
        sizes.append(source[0].shape[-back])
    return min(least, next((size for size in sizes if size != 1), (least + 1) // 2))


def _drawn_index(x: Tensor, sampler: Sampler) -> Tensor:
    if is_mask(x):
        return (
            (distinct_below(max(1, x.numel()), x.flatten().long(), 0, sampler) < _mask_length(sampler))
            .view(x.shape)
            .to(x.dtype)
        )
    table = sampler.without_data("self")
    size = max(
        1, min(table.shape[dim] for dim in advanced.select(table, sampler.without_data("indices")).indexed)
    )
    if sampler.params.get("accumulate", True):
        return (sampler.below(2 * size, x.shape) - size).to(x.dtype)
    return distinct_below(size, x.flatten(), 0, sampler).view(x.shape)


def _repeats(
    input: Tensor, indices: Indices, values: Tensor, accumulate: bool = False, *_: Any, **__: Any
) -> bool:
    if accumulate:
        return False
    named = aten.index(torch.arange(math.prod(input.shape), device=input.device).view(input.shape), indices)
    return len(named.unique()) < named.numel()


def _old_masks(table: Tensor, *others: Any) -> str | None:
    is_old = any(
        isinstance(x, Tensor) and x.dtype == torch.uint8
        for x in others[: -2 if type(others[-1]) is bool else None]
    )
    return "a mask of uint8, about which aten warns" if is_old else None


def _put_left_to_aten(table: Tensor, *others: Any) -> str | None:
    fills = _is_masked_fill(table, others[:-2], *others[-2:]) and others[-2].is_cpu
    return "aten hands it to masked_fill_" if fills else _old_masks(table, *others)


def _without_unsafe(named: Named) -> Named:
    return {name: x for name, x in named.items() if name != "unsafe"}


_DOMAINS = {"indices": indices_from(_drawn_index)}

_index: OpFunction = register(
    _Index(
        schema="index(Tensor self, Tensor?[] indices) -> Tensor",
        aten=[Aten("index", left_to_aten=_old_masks)],
        autocast=None,
        gate=Gate(EXACT, _DOMAINS),
        reference=aten.index.Tensor,
        same_bits=True,
        follows_strides=True,
        derivatives=_OfIndex(),
        traces_steps=True,
        batched_as=lambda table, indices, *moves: _index(table, indices).movedim(*moves),
    )
)
_index_put: OpFunction = register(
    _IndexPut(
        schema="index_put(Tensor self, Tensor?[] indices, Tensor values, bool accumulate=False) -> Tensor",
        aten=[
            Aten("index_put", left_to_aten=_put_left_to_aten),
            Aten("_index_put_impl_", _without_unsafe, left_to_aten=_put_left_to_aten),
        ],
        autocast=promote,
        gate=Gate(NOISY, _DOMAINS, accumulates=True, around_both=last_store_wins(_repeats)),
        reference=aten.index_put.default,
        in_place=aten.index_put_.default,
        formula=lambda self, *rest, **params: formulas.index_put_(self.clone(), *rest, **params),
        formula_in_place=formulas.index_put_,
        writable_operands=1,
        same_bits=True,
        follows_strides=True,
        derivatives=_OfIndexPut(),
        batched_as=lambda table, indices, source, accumulate: _index_put(
            table, indices, source, accumulate=accumulate
        ),
    )
)


def _as_integers(name: str, input: Tensor, indices: Indices) -> Indices:
    """On the table's device, where eager moves them too."""
    listed: Indices = as_list(name, indices, allows_none=True)
    if any(x is not None and (is_mask(x) or x.is_cpu != input.is_cpu) for x in listed):
        moved = [x.to(input.device) if x is not None and x.is_cpu else x for x in listed]
        return advanced.without_masks(input, moved)
    return listed


def index(input: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    """``input[tuple(indices)]``, for integer tensors and masks. None takes a whole dim, as ``:`` does."""
    return _index(input, _as_integers("index", input, indices))


def _filled(input: Tensor, indices: Indices, value: Tensor, in_place: bool) -> Tensor:
    """With no wait for the GPU."""
    mask, dim = next((x, d) for x, d in zip(indices, advanced.first_dims(input, indices)) if x is not None)
    mask = mask.to(input.device, torch.bool)[(..., *[None] * (input.ndim - dim - mask.ndim))]
    value = value.reshape(())
    if in_place:  # the value may lie in the input
        return masked_fill_(input, mask, value if value.device != input.device else clone(value))
    # `masked_fill` gives a contiguous result, and eager's `index_put` keeps the input's order.
    return (
        masked_fill(input, mask, value) if input.is_contiguous() else masked_fill_(clone(input), mask, value)
    )


def _put(input: Tensor, indices: Indices, values: Tensor, accumulate: bool, in_place: bool) -> Tensor:
    indices = as_list("index_put", indices, allows_none=True)
    is_alike = isinstance(values, Tensor) and values.dtype == input.dtype
    if is_alike and _is_masked_fill(input, indices, values, accumulate):
        return _filled(input, indices, values, in_place)
    call = _index_put.in_place if in_place else _index_put
    return call(input, _as_integers("index_put", input, indices), values, accumulate=accumulate)


def index_put(
    input: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False
) -> Tensor:
    """`input` with `values` stored at `indices`, or added there, as `torch.index_put`."""
    return _put(input, indices, values, accumulate, in_place=False)


def index_put_(
    input: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False
) -> Tensor:
    """`index_put`, written into `input`."""
    return _put(input, indices, values, accumulate, in_place=True)
