"""Reads or writes a *table* at the places that an index tensor names along one dim.

The kernel walks the *plain* tensor: the result of a gather, or the source of a scatter. The table has a
stride of 0 for the indexed dim in that walk, and the index supplies the rest of its offset.
"""

import math
from typing import Any, Literal, NamedTuple

import torch
import triton.language as tl

from triton_ops import iterator
from triton_ops._compat import language
from triton_ops._compat.language import jit
from triton_ops.iterator import Layout
from triton_ops.kernels.common.axis import (
    Axis,
    in_vectors,
    index_bits,
    index_type,
    make_axis,
    moves_in_vectors,
    offsets,
)
from triton_ops.kernels.common.blocks import Blocks, masked_indices, share
from triton_ops.kernels.common.conversion import convert, from_bits
from triton_ops.kernels.common.tiling import move_inward
from triton_ops.kernels.indexing import scatter_rescaled
from triton_ops.runtime.grid import program_id
from triton_ops.runtime.launch import (
    VECTOR_BYTES,
    WARP,
    KernelArg,
    Launch,
    OperandSpec,
    Path,
    integer,
    pointer,
)

Action = Literal["gather", "store", "add", "claim", "read_claim"]
"""A claim is the offset in the plain tensor, kept as the bits of the table's element."""

WARPS = 8
THREAD_ELEMENTS = 16  # a program then meets much of a row, and finds it in the L1 cache
LEAST_CACHED_BYTES, MOST_CACHED_BYTES = 4 << 10, 256 << 10  # of such a row
SCATTERED_ELEMENTS = 4  # otherwise many threads hide the waits best
ROW_WARPS = 4  # where whole vectors move
ROW_VECTORS = 4
GUARDED_ROW_VECTORS = 2  # their terms stay in registers until all are judged
INDEX_VECTOR = 4


class Config(NamedTuple):
    """All of it is known at compile time."""

    action: Any
    vectors: Any  # for the plain tensor, the table and the index
    scaled: Any  # whether to multiply the terms by the fourth operand, a number
    guarded: (
        Any  # whether to leave terms near the ends of the range to `scatter_rescaled`. Its workspace is last
    )


@jit
def _any_in_vector(flags: tl.tensor, vector: tl.constexpr) -> tl.tensor:
    if vector == 1:
        return flags
    else:
        groups = tl.reshape(flags, (flags.shape[0] // vector, vector))
        found = tl.broadcast_to(tl.max(groups.to(tl.int32), 1, keep_dims=True) != 0, groups.shape)
        return tl.reshape(found, flags.shape)


@jit
def _add(operands: tl.tuple, x: tl.tensor, table: tl.tensor, inside: tl.tensor, config: Config) -> None:
    alpha = tl.full((), 1, x.dtype)
    if config.scaled:
        alpha = from_bits(operands[3], tl.float64 if x.dtype.is_floating() else tl.int64).to(x.dtype)
    terms = x * alpha
    if config.guarded:
        tiny, huge = scatter_rescaled.kinds(x, alpha)
        # Adding 0 would flush a subnormal in the table.
        if scatter_rescaled.announce(operands[len(operands) - 1], tiny, huge):
            tl.atomic_add(table, terms, inside & (terms != 0) & ~(tiny | huge), sem="relaxed")
        else:
            adds = tl.max_constancy(inside & _any_in_vector(terms != 0, config.vectors[1]), config.vectors[1])
            tl.atomic_add(table, terms, adds, sem="relaxed")
    else:
        tl.atomic_add(table, terms, inside, sem="relaxed")


@jit
def _block(
    operands: tl.tuple,
    place: tl.tensor,
    mask: tl.tensor,
    axis: Axis,
    size: tl.tensor,
    stride: tl.tensor,
    config: Config,
) -> None:
    at = offsets(place, axis)
    index = tl.load(in_vectors(operands[2], at[2], config.vectors[2]), mask, None if mask is None else 0)
    valid = (index >= 0) & (index < size)
    inside = valid if mask is None else valid & mask
    plain = in_vectors(operands[0], at[0], config.vectors[0])
    table = in_vectors(operands[1], at[1] + index.to(place.dtype) * stride, config.vectors[1])
    element: tl.constexpr = operands[1].dtype.element_ty
    width: tl.constexpr = element.primitive_bitwidth
    bits: tl.constexpr = tl.uint8 if width == 8 else tl.uint16 if width == 16 else tl.uint32
    if config.action == "gather":
        tl.store(plain, convert(tl.load(table, inside), operands[0].dtype.element_ty), mask)
    elif config.action == "store":
        tl.store(table, tl.load(plain, mask), inside)
    elif config.action == "claim":
        tl.store(table, at[0].to(bits).to(element, bitcast=True), inside)
    elif config.action == "read_claim":
        tl.store(plain, tl.load(table, inside).to(bits, bitcast=True).to(tl.int32), mask)
    else:
        _add(
            operands,
            convert(tl.load(plain, mask, None if mask is None else 0), element),
            table,
            inside,
            config,
        )
    if not language.INTERPRETING:  # there the host has looked. Last, because it holds a barrier
        tl.device_assert(valid, "triton_ops: index out of bounds")


@jit
def indexing_kernel(
    operands: tl.tuple,
    config: Config,
    index_type: tl.constexpr,
    axis: Axis,
    size: tl.tensor,
    stride: tl.tensor,
    blocks: Blocks,
) -> None:
    """`operands` are the plain tensor, the table and the index."""
    if program_id() < axis.size // blocks.whole:
        start = program_id().to(index_type) * blocks.whole
        _block(operands, start + tl.arange(0, blocks.whole), None, axis, size, stride, config)
    else:
        place = masked_indices(axis.size, blocks, index_type)
        _block(operands, place, place < axis.size, axis, size, stride, config)


def dims_of(plain: Layout, index: Layout, dim: int, *tables: Layout) -> list[iterator.Dim]:
    """With the strides of the plain tensor, the first table, the index, and any further tables."""
    first, *others = ([0 if d == dim else s for d, s in enumerate(table.strides)] for table in tables)
    strides = zip(plain.strides, first, index.broadcast_to(plain.shape), *others)
    return list(map(iterator.Dim, plain.shape, strides))


def pointers(
    plain: OperandSpec, table: OperandSpec, index: OperandSpec, scaled: bool, guarded: bool
) -> tuple[KernelArg, ...]:
    found = [pointer(spec.dtype) for spec in (plain, table, index)]
    if scaled:
        found.append(KernelArg("i64"))
    if guarded:
        found.append(pointer(torch.int64))
    return tuple(found)


def plan(
    action: Action,
    plain: OperandSpec,
    table: OperandSpec,
    index: OperandSpec,
    dim: int,
    scaled: bool = False,
    guarded: bool = False,
) -> Launch:
    """All have one rank, of at least 1. The index broadcasts to `plain`, which is not empty."""
    shape, size, stride = plain.layout.shape, table.layout.shape[dim], table.layout.strides[dim]
    dims = dims_of(plain.layout, index.layout, dim, table.layout)
    writes = action not in ("gather", "read_claim")
    if writes and math.prod(index.layout.shape) == shape[dim]:  # scattered atomics cost most
        by_table = sorted(range(len(dims)), key=table.layout.strides.__getitem__)
        walk = move_inward(iterator.coalesce([dims[d] for d in by_table]), 0)
    elif any(each.size > 1 and not each.strides[0] for each in dims):
        walk = iterator.coalesce(dims[::-1])
    else:
        walk = iterator.coalesce(sorted(dims, key=lambda each: each.strides[0]))

    bits = max(
        index_bits(walk, WARPS * WARP * THREAD_ELEMENTS),
        64 if max(size, table.layout.span) > iterator.INT32_MAX else 32,
    )
    vector = min(THREAD_ELEMENTS, VECTOR_BYTES // max(plain.dtype.itemsize, table.dtype.itemsize))
    if walk and walk[0].strides[2]:  # a thread's indices must stay within a sector
        vector = min(vector, INDEX_VECTOR if index.aligned and moves_in_vectors(walk, 2, INDEX_VECTOR) else 2)
    whole_rows = (
        bool(walk) and walk[0].strides[2] == 0 and walk[0].size % vector == 0 and stride % vector == 0
    )
    whole_rows &= action != "add" or table.dtype == torch.float32  # the only vector atomics that we use
    vectors = tuple(
        vector if spec.aligned and moves_in_vectors(walk, i, vector) and (i != 1 or whole_rows) else 1
        for i, spec in enumerate((plain, table, index))
    )
    if (whole_rows and vectors[1] == 1) or (writes and vectors[1] == 1):
        vectors = (1, 1, 1)  # neighbouring threads then meet neighbours in the table
    row_bytes = size * table.dtype.itemsize
    rereads = action == "gather" and stride == 1 and LEAST_CACHED_BYTES <= row_bytes < MOST_CACHED_BYTES
    warps, elements = WARPS, max(*vectors, THREAD_ELEMENTS if rereads else SCATTERED_ELEMENTS)
    if vectors[1] > 1:
        warps, elements = ROW_WARPS, (GUARDED_ROW_VECTORS if guarded else ROW_VECTORS) * vector
    programs, blocks = share(iterator.count(walk), warps * WARP * elements)
    args = (
        pointers(plain, table, index, scaled, guarded),
        Config(
            action, (*vectors[:2], min(vectors[2], VECTOR_BYTES // index.dtype.itemsize)), scaled, guarded
        ),
        index_type(bits),
        make_axis(walk, bits, [1, 1, 1], max(vectors), vectors[1]),
        integer(size, bits),
        integer(stride, bits),
        blocks,
    )
    path = Path("rows" if vectors[1] > 1 else "elements", bits)
    return Launch(indexing_kernel, programs, warps, args, path, asserts=True)
