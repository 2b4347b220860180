"""Advanced indexing: the shape and strides of ``x[indices]``, and masks as integer indices."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from triton_ops import flags, iterator
from triton_ops._compat.compiler import known_true, size_hint
from triton_ops.iterator import Ints, Layout
from triton_ops.library.op import common_shape, contiguous_layout, layout_of
from triton_ops.ops.indexing.base import INDEX_TYPES
from triton_ops.ops.indexing.masked_select import nonzero

Indices = Sequence[Tensor | None]


def is_mask(x: Any) -> bool:
    return isinstance(x, Tensor) and x.dtype in (torch.bool, torch.uint8)


def first_dims(table: Tensor, indices: Indices) -> list[int]:
    """For each index, the first dim of the table that it covers. It checks them."""
    dims, dim = [], 0
    for x in indices:
        if x is not None and not (is_mask(x) or x.dtype in INDEX_TYPES):
            raise IndexError("tensors used as indices must be long, int, byte or bool tensors")
        dims.append(dim)
        dim += x.ndim if x is not None and is_mask(x) else 1
    if max(dim, len(indices)) > table.ndim:
        raise IndexError(
            f"too many indices for tensor of dimension {table.ndim} (got {max(dim, len(indices))})"
        )
    if all(x is None for x in indices):
        raise IndexError("at least one index must be provided")
    for x, dim in zip(indices, dims):
        if x is not None and is_mask(x):
            if not x.ndim or any(known_true(a != b) for a, b in zip(x.shape, table.shape[dim:])):
                raise IndexError(
                    f"The shape of the mask {list(x.shape)} does not match the shape of the indexed tensor "
                    f"{list(table.shape)} at index {dim}"
                )
    return dims


def without_masks(table: Tensor, indices: Indices) -> list[Tensor | None]:
    """It waits for the GPU once for each mask."""
    first_dims(table, indices)
    return [each for x in indices for each in (nonzero(x).unbind(1) if x is not None and is_mask(x) else [x])]


class Selection(NamedTuple):
    """The indices broadcast to a *block* of dims: in their place if they are adjacent, or else first."""

    shape: Ints
    follows: tuple[int | None, ...]
    """For each dim of the result, the dim of the table. None in the block."""
    indexed: Ints
    block: range

    def aligned(self, index: Layout) -> Layout:
        """As it broadcasts to the result."""
        after = len(self.shape) - self.block.stop
        return Layout((*index.shape, *[1] * after), (*index.strides, *[0] * after))


def select(table: Tensor, indices: Indices) -> Selection:
    """A mask counts as if it named all its elements, or as many as the other indices do."""
    given = [(x, dim) for x, dim in zip(indices, first_dims(table, indices)) if x is not None]
    indexed = tuple(dim + k for x, dim in given for k in range(x.ndim if is_mask(x) else 1))
    integers = tuple(x for x, _ in given if not is_mask(x))
    try:
        block = common_shape(integers) if integers else ()
    except RuntimeError:
        shapes = ", ".join(str(list(x.shape)) for x in integers)
        raise IndexError(
            f"shape mismatch: indexing tensors could not be broadcast together with shapes {shapes}"
        ) from None
    if len(integers) < len(given):
        block = block or (min(x.numel() for x, _ in given if is_mask(x)),)
    elif not any(known_true(size == 0) for size in block):
        for dim in (dim for dim in indexed if known_true(table.shape[dim] == 0)):
            raise IndexError(f"index is out of bounds for dimension {dim} with size 0")
    rest = [dim for dim in range(table.ndim) if dim not in indexed]
    first = indexed[0] if indexed[-1] - indexed[0] == len(indexed) - 1 else 0
    sizes = [table.shape[dim] for dim in rest]
    follows = (*rest[:first], *[None] * len(block), *rest[first:])
    return Selection(
        (*sizes[:first], *block, *sizes[first:]), follows, indexed, range(first, first + len(block))
    )


def typical(layout: Layout) -> Layout:
    """Sizes that depend on data cannot be compared. They order dims as any large ones would."""
    shape, strides = (tuple(1 << 20 if size_hint(n) is None else n for n in each) for each in layout)
    return Layout(shape, strides)


def result_layout(table: Tensor, indices: Indices, selection: Selection) -> Layout:
    """Eager's follows the table and then the indices, of which it may have made copies."""
    if any(map(is_mask, indices)) or len(selection.shape) < 2 or not flags.use_stride_compute_kernel:
        return contiguous_layout(selection.shape)
    shape, block = typical(Layout(selection.shape, ())).shape, selection.block
    sizes, layouts = shape[block.start : block.stop], []
    for x in (x for x in indices if x is not None):
        layout = Layout(sizes, typical(layout_of(x)).broadcast_to(sizes))
        layouts.append(
            layout if x.dtype == torch.int64 else Layout(sizes, iterator.preserved_strides(layout))
        )
    if not table.is_cpu and any(each.strides != layouts[0].strides for each in layouts):
        layouts = [Layout(sizes, iterator.contiguous_strides(sizes))]
    own = typical(layout_of(table)).strides
    strides = [tuple(0 if dim is None else own[dim] for dim in selection.follows)]
    order = iterator.order_dims(
        shape, strides + [selection.aligned(each).broadcast_to(shape) for each in layouts]
    )
    if order == iterator.row_major(len(shape)):
        return contiguous_layout(selection.shape)
    return Layout(selection.shape, iterator.dense_strides(selection.shape, order))
