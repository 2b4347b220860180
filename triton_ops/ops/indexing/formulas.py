"""scatter_add, index_add and fold in aten's ops. As in our kernels, partial sums have digits and range."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from triton_ops.dtypes import Number
from triton_ops.ops.pointwise.base.formulas import without_overflow


def _widely(linear: Callable[..., Tensor], *operands: Tensor) -> Tensor:
    """Of fp64 operands, the sums that overflow are taken again at a smaller scale."""
    dtype = operands[0].dtype
    if dtype != torch.float64:
        wide = torch.float32 if dtype == torch.float16 else torch.float64
        return linear(*(x.to(wide) for x in operands)).to(dtype)
    return without_overflow(lambda scale: linear(*(x * scale for x in operands)), 2.0**-64)


def fold(self: Tensor, **geometry: Any) -> Tensor:
    return _widely(lambda x: torch.nn.functional.fold(x, **geometry), self)


class _Functions(NamedTuple):
    """aten's, for one kind of index."""

    read: Callable[..., Tensor]
    add: Callable[..., Tensor]
    write: Callable[..., Tensor]


_BY_ELEMENTS = _Functions(Tensor.gather, Tensor.scatter_add, Tensor.scatter_)
_BY_SLICES = _Functions(Tensor.index_select, Tensor.index_add, Tensor.index_copy_)


def _add(aten: _Functions, table: Tensor, dim: int, index: Tensor, source: Tensor, alpha: Number) -> None:
    """With few terms it widens only their slots. A slot's sum then lies where sorting first has its index."""

    def sums(start: Tensor, places: Tensor) -> Tensor:
        return _widely(lambda x, y: aten.add(x, dim, places, y if alpha == 1 else y * alpha), start, source)

    if 4 * source.numel() >= table.numel():
        table.copy_(sums(table, index))
    elif source.numel():
        along = dim if index.ndim > 1 else 0
        lines = index.movedim(along, -1).contiguous()
        ordered = lines.sort().values
        places = torch.searchsorted(ordered, lines).movedim(-1, along)
        found = sums(aten.read(table, dim, ordered.movedim(-1, along)), places)
        aten.write(table, dim, index, aten.read(found, dim, places))


def scatter_add_(self: Tensor, index: Tensor, src: Tensor, dim: int, alpha: Number = 1) -> Tensor:
    if index.numel():
        table, index, src = torch.atleast_1d(self, index.long(), src)
        _add(_BY_ELEMENTS, table, dim, index, src[tuple(map(slice, index.shape))], alpha)
    return self


def index_add_(self: Tensor, index: Tensor, source: Tensor, dim: int, alpha: Number) -> Tensor:
    table, index, source = torch.atleast_1d(self, index.long(), source)
    _add(_BY_SLICES, table, dim, index, source, alpha)
    return self


def on_a_copy(in_place: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda self, *operands, **params: in_place(
        self.clone(memory_format=torch.contiguous_format), *operands, **params
    )
