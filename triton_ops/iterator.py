"""Layouts as plain integers: broadcasting, dim order, coalescing, output strides, index width.

Sizes and strides are in elements. `broadcast_shapes` and the stride rules also take symbolic sizes,
so that traced calls get the metadata of real ones.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

Ints = tuple[int, ...]

INT32_MAX = 2**31 - 1


class Layout(NamedTuple):
    shape: Ints
    strides: Ints

    @property
    def span(self) -> int:
        """The length of the stretch of memory from the first element to the last."""
        if 0 in self.shape:
            return 0
        return 1 + sum((size - 1) * stride for size, stride in zip(*self))

    def broadcast_to(self, shape: Ints) -> Ints:
        """The strides that read this layout as if it had `shape`."""
        added = len(shape) - len(self.shape)
        kept = zip(self.shape, self.strides, shape[added:])
        return (0,) * added + tuple(0 if size == 1 and full != 1 else stride for size, stride, full in kept)

    def is_dense_in(self, order: Sequence[int]) -> bool:
        """Whether the elements fill their span when the dims, fastest first, are `order`."""
        expected = 1
        for dim in order:
            if self.shape[dim] != 1:
                if self.strides[dim] != expected:
                    return False
                expected *= self.shape[dim]
        return True

    @property
    def is_contiguous(self) -> bool:
        return 0 in self.shape or self.is_dense_in(row_major(len(self.shape)))

    @property
    def is_dense(self) -> bool:
        real_dims = [dim for dim, size in enumerate(self.shape) if size != 1]
        return self.is_contiguous or self.is_dense_in(sorted(real_dims, key=self.strides.__getitem__))


SCALAR = Layout((), ())


def broadcast_shapes(shapes: Sequence[Ints]) -> Ints:
    """Raises ValueError where two sizes clash."""
    result = [1] * max(map(len, shapes))
    for shape in shapes:
        for dim, size in enumerate(shape, start=len(result) - len(shape)):
            if result[dim] == 1:
                result[dim] = size
            elif size != 1 and size != result[dim]:
                listed = " and ".join(str(list(each)) for each in shapes)
                raise ValueError(
                    f"shapes {listed} do not broadcast: "
                    f"size {result[dim]} must match size {size} at dim {dim}"
                )
    return tuple(result)


def row_major(rank: int) -> Ints:
    return tuple(reversed(range(rank)))


def channels_last(rank: int) -> Ints:
    return (1, *range(rank - 1, 1, -1), 0)


def dense_strides(shape: Ints, order: Sequence[int], *, skip_empty: bool = False) -> Ints:
    """Gapless strides with the dims, fastest first, in `order`.

    Eager is of two minds about a dim of size 0: with `skip_empty` it counts as size 1.
    """
    strides = [0] * len(shape)
    step = 1
    for dim in order:
        strides[dim] = step
        if not (skip_empty and shape[dim] == 0):
            step *= shape[dim]
    return tuple(strides)


def contiguous_strides(shape: Ints) -> Ints:
    return dense_strides(shape, row_major(len(shape)), skip_empty=True)


def order_dims(shape: Ints, strides: Sequence[Ints]) -> Ints:
    """The dims from fastest to slowest, as eager orders them for operands with these strides.

    The first operand that moves along both of two dims decides between them. That is no total
    order, so the result depends on the sorting algorithm, and this must stay an insertion sort.
    """

    def is_slower(first: int, second: int) -> bool | None:
        for operand in strides:
            if operand[first] == 0 or operand[second] == 0:
                continue
            if operand[first] != operand[second]:
                return bool(operand[first] > operand[second])
            if shape[first] > shape[second]:
                return True
        return None

    order = list(row_major(len(shape)))
    for start in range(1, len(order)):
        moving = start
        for earlier in reversed(range(start)):
            verdict = is_slower(order[earlier], order[moving])
            if verdict:
                order[earlier], order[moving] = order[moving], order[earlier]
                moving = earlier
            elif verdict is not None:
                break
    return tuple(order)


def pointwise_strides(shape: Ints, operands: Sequence[Layout]) -> Ints:
    """The strides of eager's result for a pointwise op. A number counts as `SCALAR`."""
    rank = len(shape)
    if all(len(operand.shape) == rank and operand.shape == shape for operand in operands):
        if all(operand.is_contiguous for operand in operands):
            return contiguous_strides(shape)
        if rank == 4 and all(operand.is_dense_in(channels_last(rank)) for operand in operands):
            return dense_strides(shape, channels_last(rank))
        if operands[0].is_dense and all(operand.strides == operands[0].strides for operand in operands):
            return operands[0].strides
    order = order_dims(shape, [operand.broadcast_to(shape) for operand in operands])
    return dense_strides(shape, order, skip_empty=order == row_major(rank))


def preserved_strides(source: Layout) -> Ints:
    """The strides of eager's copy under `torch.preserve_format`."""
    if source.is_dense:
        return source.strides
    return dense_strides(source.shape, order_dims(source.shape, [source.strides]))


def suggested_order(source: Layout) -> Ints:
    """Channels last where eager takes the strides to say so, even with gaps, and otherwise row-major."""
    shape, strides = source
    rank, least = len(shape), 0
    if rank not in (4, 5) or strides[1] == 0:
        return row_major(rank)
    for dim in channels_last(rank):
        if shape[dim] == 0 or strides[dim] < least or (dim == 0 and least == strides[1]):
            return row_major(rank)
        least = strides[dim] * shape[dim]
    return channels_last(rank)


class Dim(NamedTuple):
    size: int
    strides: Ints  # one for each operand

    def split(self, size: int) -> tuple["Dim", "Dim"]:
        """Into an inner dim of `size`, which must divide its own, and an outer one."""
        return Dim(size, self.strides), Dim(self.size // size, tuple(size * n for n in self.strides))


Dims = tuple[Dim, ...]


def count(dims: Sequence[Dim]) -> int:
    return math.prod(dim.size for dim in dims)


def with_size(sizes: Sequence[int], dim: int, size: int) -> Ints:
    """`dim` counts from the front."""
    return tuple(size if each == dim else own for each, own in enumerate(sizes))


def coalesce(dims: Sequence[Dim]) -> Dims:
    """Drop dims of size 1, and merge neighbours that every operand walks as one."""
    merged: list[Dim] = []
    for dim in dims:
        if dim.size == 1:
            continue
        if merged and dim.strides == tuple(merged[-1].size * stride for stride in merged[-1].strides):
            merged[-1] = Dim(merged[-1].size * dim.size, merged[-1].strides)
        else:
            merged.append(dim)
    return tuple(merged)


def iterate(shape: Ints, operands: tuple[Layout, ...]) -> Dims:
    """The fewest dims that visit `shape`, fastest first in the memory order of the first operand."""
    strides = zip(*(operand.broadcast_to(shape) for operand in operands))
    return coalesce(sorted(map(Dim, shape, strides), key=lambda dim: dim.strides[0]))


def split(shape: Ints, operands: tuple[Layout, ...], chosen: Ints, lead: int) -> tuple[Dims, Dims]:
    """The `chosen` dims in logical order, and the others in the memory order of the operand `lead`.

    Both come fastest first. The first operand orders the dims that `lead` is broadcast over.
    """
    dims = list(map(Dim, shape, zip(*(operand.broadcast_to(shape) for operand in operands))))
    others = [dim for position, dim in enumerate(dims) if position not in chosen]
    others.sort(key=lambda dim: dim.strides[lead] or dim.strides[0])
    return coalesce([dims[position] for position in reversed(chosen)]), coalesce(others)


def index_bits(dims: Dims, overhang: int) -> int:
    """32 if every offset fits, and every index up to `overhang` past the last; otherwise 64."""
    reaches = zip(*([(dim.size - 1) * abs(stride) for stride in dim.strides] for dim in dims))
    return 32 if all(each <= INT32_MAX for each in (count(dims) + overhang, *map(sum, reaches))) else 64


def reciprocal(divisor: int, bits: int) -> tuple[int, int]:
    """(m, s) with ``n // divisor == (n * m) >> bits >> s`` for 0 <= n < 2**(bits - 1), divisor >= 2.

    Giving up the sign bit of n is what lets m fit in `bits` bits (Granlund and Montgomery, 1994).
    """
    shift = (divisor - 1).bit_length() - 1
    return ((1 << (bits + shift)) - 1) // divisor + 1, shift
