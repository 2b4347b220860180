"""The scatters and fold in aten's ops. As in our kernels, partial results have digits and range."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from triton_ops import dtypes
from triton_ops.dtypes import Number
from triton_ops.kernels.indexing.scatter_problem import identity_of
from triton_ops.ops.pointwise.base.formulas import without_overflow
from triton_ops.ops.scan import formulas as extended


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


def index_put_(self: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool) -> Tensor:
    """For floats that accumulate."""
    sums = _widely(lambda x, y: torch.ops.aten.index_put(x, indices, y, accumulate), self, values)
    return self.copy_(sums)


def embedding_backward(grad: Tensor, indices: Tensor, **params: Any) -> Tensor:
    return _widely(lambda g: torch.ops.aten.embedding_dense_backward(g, indices, **params), grad)


def without_self(self: Tensor, index: Tensor, dim: int, reduce: str, include_self: bool) -> Tensor:
    """The table with the reduction's identity in the slots that are not to count their own value."""
    return self if include_self else self.scatter(dim, index, identity_of(reduce, self.dtype))


def _counts(self: Tensor, index: Tensor, dim: int, own: int) -> Tensor:
    ones = torch.ones_like(index, dtype=torch.int64)
    return torch.full_like(self, own, dtype=torch.int64).scatter_add(dim, index, ones).clamp(min=1)


def plain_scatter_reduce(
    self: Tensor, index: Tensor, src: Tensor, dim: int, reduce: str, include_self: bool = True
) -> Tensor:
    """aten's, but an excluded value takes no share of a tie, and the sum of an integer mean has 64 bits."""
    if reduce == "mean" and self.dtype in dtypes.INTEGERS:
        return (
            self.long()
            .scatter_reduce(dim, index, src.long(), reduce, include_self=include_self)
            .to(self.dtype)
        )
    if reduce in ("amax", "amin"):
        self = without_self(self, index, dim, reduce, include_self)
    return self.scatter_reduce(dim, index, src, reduce, include_self=include_self)


def _product(start: Tensor, index: Tensor, src: Tensor, dim: int) -> Tensor:
    """Of mantissas and exponents apart. Logarithms take over where even the mantissas' product underflows."""
    (own, own_exponent), (factors, exponent) = (extended.split(x) for x in (start, src))
    exponent = own_exponent.where(own != 0, 0).scatter_add(dim, index, exponent.where(factors != 0, 0))
    product = own.scatter_reduce(dim, index, factors, "prod")
    log = own.abs().log2().scatter_add(dim, index, factors.abs().log2())
    is_lost = log.isfinite() & (log < -1000)
    whole = log.where(is_lost, 0).round()
    product = (log - whole).exp2().copysign(product).where(is_lost, product)
    return extended.join(extended.split(product, exponent + whole.long())).to(start.dtype)


def scatter_reduce(
    self: Tensor,
    index: Tensor,
    src: Tensor,
    dim: int,
    reduce: str,
    include_self: bool,
    counts_self: bool = True,
) -> Tensor:
    start = without_self(self, index, dim, reduce, include_self)
    if reduce == "prod":
        return _product(start, index, src, dim)
    if reduce in ("amax", "amin"):
        return start.scatter_reduce(dim, index, src, reduce)
    divisor = _counts(self, index, dim, include_self and counts_self) if reduce == "mean" else 1
    return _widely(lambda x, y: x.scatter_add(dim, index, y) / divisor, start, src)
