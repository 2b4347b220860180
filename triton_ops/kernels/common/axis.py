"""An axis is a group of dims that a kernel walks with one flat index.

This is how kernels see a layout: they pick indices along a few axes, and add up the offsets.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton.language as tl

from triton_ops import flags, iterator
from triton_ops._compat.language import jit
from triton_ops.iterator import Dims
from triton_ops.runtime.launch import TRITON_TYPES, integer


class Axis(NamedTuple):
    """A kernel argument, from `make_axis`."""

    size: Any
    divisors: Any  # (size, multiplier, shift) for every dim but the last
    strides: Any  # for each operand a stride for every dim, or a single one for the flat index
    run: Any  # aligned groups of this many indices stay in one row of the first dim


def index_bits(dims: Dims, overhang: int) -> int:
    return 64 if flags.force_int64_index else iterator.index_bits(dims, overhang)


def index_dtype(bits: int) -> torch.dtype:
    return torch.int32 if bits == 32 else torch.int64


def index_type(bits: int) -> tl.dtype:
    return TRITON_TYPES[index_dtype(bits)]


def _own_dims(dims: Dims, operand: int) -> Dims:
    return iterator.coalesce([iterator.Dim(dim.size, (dim.strides[operand],)) for dim in dims])


def operand_strides(dims: Dims, operand: int) -> tuple[int, ...]:
    """One stride if the operand moves evenly along the whole axis, otherwise one for each dim."""
    own = _own_dims(dims, operand)
    if len(own) > 1:
        return tuple(dim.strides[operand] for dim in dims)
    return own[0].strides if own else (0,)


def has_whole_vectors(fast: Dims, slow: Dims, operand: int, vector: int) -> bool:
    """Whether an aligned operand is nothing but aligned vectors along `fast`."""
    starts = (iterator.count(fast), *(dim.strides[operand] for dim in slow))
    return all(n % vector == 0 for n in starts) and moves_in_vectors(fast, operand, vector)


def moves_in_vectors(dims: Dims, operand: int, width: int) -> bool:
    """Whether each aligned group of `width` indices is an aligned run of neighbouring elements."""
    first, *others = _own_dims(dims, operand) or (iterator.Dim(1, (0,)),)
    starts = (first.size, *(dim.strides[0] for dim in others)) if others else ()
    return first.strides == (1,) and all(n % width == 0 for n in starts)


def has_vector_strides(dims: Dims, operand: int, width: int) -> bool:
    """Whether it moves in vectors, and the strides tell the compiler so without `in_vectors`."""
    return moves_in_vectors(dims, operand, width) and (
        len(operand_strides(dims, operand)) == 1 or dims[0].size % width == 0
    )


def make_axis(dims: Dims, bits: int, multiples: Sequence[int], run: int = 1, size_multiple: int = 1) -> Axis:
    """Describe `dims` to a kernel that indexes with `bits` bits.

    `multiples` has, for each operand, a number that divides all of its strides other than 1.
    Strides of 0 and leading strides of 1 are compiled in: they decide how memory is read.
    """
    run = run if len(dims) > 1 and dims[0].size % run == 0 else 1
    divisors = []
    for position, dim in enumerate(dims[:-1]):
        multiplier, shift = iterator.reciprocal(dim.size, bits)
        size = integer(dim.size, bits, run if position == 0 else 1)
        divisors.append((size, integer(multiplier, bits), integer(shift, 32)))
    strides = tuple(
        tuple(
            stride if stride == 0 or (stride, position) == (1, 0) else integer(stride, bits, multiple)
            for position, stride in enumerate(
                operand_strides(dims, operand) if len(dims) != 1 else [dims[0].strides[operand]]
            )
        )
        for operand, multiple in enumerate(multiples)
    )
    return Axis(integer(iterator.count(dims), bits, size_multiple), tuple(divisors), strides, run)


@jit
def offsets(index: tl.tensor, axis: Axis, in_runs: tl.constexpr = True) -> tl.tuple:
    """Where each operand has the elements at `index`: a scalar, or a vector of the axis's whole runs."""
    unsigned: tl.constexpr = tl.uint32 if index.dtype == tl.int32 else tl.uint64
    coordinates: tl.tuple = ()
    rest = index
    for dim in tl.static_range(len(axis.divisors)):
        size, multiplier, shift = axis.divisors[dim]
        high = tl.umulhi(rest.to(unsigned), multiplier.to(index.dtype).to(unsigned))
        quotient = high.to(index.dtype) >> shift.to(index.dtype)
        if in_runs and axis.run > 1 and len(index.shape) == 1:
            quotient = tl.max_constancy(quotient, axis.run)
        coordinates += (rest - quotient * size,)
        rest = quotient
    coordinates += (rest,)

    result: tl.tuple = ()
    for operand in tl.static_range(len(axis.strides)):
        if len(axis.strides[operand]) == 1:
            offset = index * axis.strides[operand][0]
        else:
            offset = coordinates[0] * axis.strides[operand][0]
            for dim in tl.static_range(1, len(coordinates)):
                offset += coordinates[dim] * axis.strides[operand][dim]
        result += (offset,)
    return result


@jit
def in_vectors(base: tl.tensor, at: tl.tensor, vector: tl.constexpr) -> tl.tensor:
    """Pointers, with the promise that each group of `vector` is an aligned run of neighbours."""
    pointers = base + at  # here: a hint on a function's argument is lost
    if vector > 1:
        itemsize: tl.constexpr = (pointers.dtype.element_ty.primitive_bitwidth + 7) // 8
        pointers = tl.max_contiguous(tl.multiple_of(pointers, vector * itemsize), vector)
    return pointers
