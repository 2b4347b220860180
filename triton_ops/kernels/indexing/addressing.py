"""Which element of a *table* goes with each of a *plain* tensor: a gather's result, or a scatter's source.

Along some dims of the plain tensor the table advances too. Index tensors supply the rest of its offset. Where
none of them changes, as along a row that one index names, a thread takes a *bundle* of elements at once.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import triton.language as tl

from triton_ops import iterator
from triton_ops._compat import language
from triton_ops._compat.language import jit
from triton_ops.iterator import Dim, Dims, Ints
from triton_ops.kernels.common import interleave
from triton_ops.kernels.common.conversion import convert, from_bits
from triton_ops.kernels.indexing.steps import Operand
from triton_ops.runtime.launch import VECTOR_BYTES, integer


class Addressing(NamedTuple):
    shape: Ints
    """Of the plain tensor. The indices broadcast to it."""
    follows: tuple[int | None, ...]
    """For each of its dims, the dim of the table that advances with it."""
    indexed: Ints
    """For each index, the dim of the table along which it names a position."""
    indices: tuple[Operand, ...]
    wraps: bool = False
    """Whether a negative index counts from the end."""

    def table_strides(self, strides: Ints) -> Ints:
        return tuple(strides[dim] if dim is not None and strides else 0 for dim in self.follows)

    def plain_strides(self, operand: Operand) -> Ints:
        return operand.spec.layout.broadcast_to(self.shape)

    def dims(self, *strides: Ints) -> list[Dim]:
        """In logical order, with these strides and then those of the indices."""
        return list(map(Dim, self.shape, zip(*strides, *map(self.plain_strides, self.indices))))

    @property
    def lanes(self) -> Ints:
        """The dims along which the table advances and no index changes."""
        changes = [size > 1 and any(strides) for size, strides in self.dims()] or [False] * len(self.shape)
        return tuple(d for d, dim in enumerate(self.follows) if dim is not None and not changes[d])

    def bounds(self, shape: Ints, strides: Sequence[int], bits: int) -> tuple[Any, ...]:
        """The argument of `locate`, for a table of that shape."""
        return tuple((integer(shape[dim], bits), integer(strides[dim], bits)) for dim in self.indexed)


class Bundle(NamedTuple):
    """A kernel argument. A block of them has the shape [bundles, width], or [bundles] for a width of 1."""

    units: Any  # for each operand: the width where a bundle is an aligned vector, and offsets count those
    steps: Any  # for each operand: between the elements of a bundle
    width: Any  # last, for Triton 3.6 loses the constants in nested tuples unless one follows them

    @staticmethod
    def of_one(operands: int) -> "Bundle":
        return Bundle((1,) * operands, (0,) * operands, 1)


def bundle_of(operands: Sequence[Operand], dim: Dim, others: Sequence[Ints], most: int, bits: int) -> Bundle:
    """The widest that divides `dim`. `others` has, for each operand, the other strides in its offsets."""
    width = most
    while dim.size % width:
        width //= 2
    if width == 1:
        return Bundle.of_one(len(operands))
    units = tuple(
        width
        if step == 1 and x.spec.aligned and width <= widest_vector(x) and all(n % width == 0 for n in strides)
        else 1
        for x, step, strides in zip(operands, dim.strides, others)
    )
    steps = (1 if unit > 1 else integer(step, bits) if step else 0 for unit, step in zip(units, dim.strides))
    return Bundle(units, tuple(steps), width)


def widest_vector(*operands: Operand) -> int:
    return VECTOR_BYTES // max(x.dtype.itemsize for x in operands)


def in_units(dims: Sequence[Dim], bundle: Bundle, along: int | None) -> Dims:
    """With a step for each bundle `along` that dim. Any further operands count elements."""

    def scaled(dim: Dim, width: int) -> Dim:
        units = (*bundle.units, *[1] * len(dim.strides))
        return Dim(
            dim.size // width, tuple(stride * width // unit for stride, unit in zip(dim.strides, units))
        )

    return iterator.coalesce([scaled(dim, bundle.width if d == along else 1) for d, dim in enumerate(dims)])


@jit
def across(x: tl.tensor, bundle: Bundle) -> tl.tensor:
    """One value for each bundle, to broadcast over it."""
    return tl.expand_dims(x, -1) if bundle.width > 1 else x


@jit
def vectors_at(base: tl.tensor, at: tl.tensor, width: tl.constexpr) -> tl.tensor:
    return base + (tl.expand_dims(at * width, -1) + tl.arange(0, width)) if width > 1 else base + at


@jit
def load(base: tl.tensor, at: tl.tensor, mask: tl.tensor, bundle: Bundle, operand: tl.constexpr) -> tl.tensor:
    """With 0 where `mask` does not hold. Triton would spread a bundle that is no vector over threads."""
    other = None if mask is None else 0.0
    if bundle.units[operand] == bundle.width:
        return tl.load(
            vectors_at(base, at, bundle.width), None if mask is None else across(mask, bundle), other
        )
    elif isinstance(bundle.steps[operand], tl.constexpr):
        return tl.broadcast_to(tl.load(base + at, mask, other)[:, None], (at.shape[0], bundle.width))
    else:
        parts: tl.tuple = ()
        for k in tl.static_range(bundle.width):
            parts += (tl.load(base + (at + k * bundle.steps[operand]), mask, other),)
        return tl.reshape(interleave.merge(parts), (at.shape[0], bundle.width))


@jit
def store(
    base: tl.tensor, at: tl.tensor, x: tl.tensor, mask: tl.tensor, bundle: Bundle, operand: tl.constexpr
) -> None:
    if bundle.units[operand] == bundle.width:
        tl.store(vectors_at(base, at, bundle.width), x, None if mask is None else across(mask, bundle))
    else:
        parts = interleave.deal(tl.reshape(x, (x.numel,)), bundle.width)
        for k in tl.static_range(bundle.width):
            tl.store(base + (at + k * bundle.steps[operand]), parts[k], mask)


@jit
def number_as(word: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return convert(from_bits(word, tl.float64 if dtype.is_floating() else tl.int64), dtype)


@jit
def locate(indices: tl.tuple, bounds: tl.tuple, wraps: tl.constexpr, offset: tl.tensor) -> tl.tuple:
    """`offset` plus that of the positions that `indices` name, and whether all of those exist."""
    valid = tl.full(offset.shape, True, tl.int1)
    for k in tl.static_range(len(indices)):
        size, stride = bounds[k]
        index = indices[k]
        if wraps:
            index = tl.where(index < 0, index + size, index)
        valid &= (index >= 0) & (index < size)
        offset += index.to(offset.dtype) * stride
    return offset, valid


@jit
def assert_in_bounds(valid: tl.tensor) -> None:
    """It holds a barrier, so it comes last. In the interpreter, the host has looked."""
    if not language.INTERPRETING:
        tl.device_assert(valid, "triton_ops: index out of bounds")
