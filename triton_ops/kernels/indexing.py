"""Reads or writes a *table* at the places that an index tensor names along one dim.

The kernel walks the *plain* tensor: the result of a gather, or the source of a scatter. The table has a
stride of 0 for the indexed dim in that walk, and the index supplies the rest of its offset.
"""

import math
from typing import Any, Literal, NamedTuple

import torch
import triton.language as tl

from triton_ops import _compat, iterator
from triton_ops._compat import jit
from triton_ops.iterator import Layout
from triton_ops.kernels.axis import (
    Axis,
    in_vectors,
    index_bits,
    index_type,
    make_axis,
    moves_in_vectors,
    offsets,
)
from triton_ops.kernels.blocks import Blocks, masked_indices, share
from triton_ops.kernels.grid import program_id
from triton_ops.kernels.launch import (
    TRITON_TYPES,
    VECTOR_BYTES,
    WARP,
    Launch,
    Runtime,
    Stream,
    integer,
    pointer,
)
from triton_ops.kernels.numerics import convert, from_word
from triton_ops.kernels.tiling import sooner

Action = Literal["gather", "store", "add"]

WARPS = 8
THREAD_ELEMENTS = 16  # a program then meets much of a row, and finds it in the L1 cache
CACHED_ROW_BYTES = range(4 << 10, 256 << 10)
SCATTERED_ELEMENTS = 4  # otherwise many threads hide the waits best
ROW_WARPS = 4  # where whole vectors move
ROW_VECTORS = 4
INDEX_VECTOR = 4
VECTOR_ATOMICS = (torch.float16, torch.bfloat16, torch.float32)


class Recipe(NamedTuple):
    """All of it is known at compile time."""

    action: Any
    vectors: Any  # for the plain tensor, the table and the index
    scale: Any  # the type in which to multiply by the last operand, a number; or None
    in_pairs: Any  # single halves are added to, in a table that is aligned and has no gaps


@jit
def _add_in_pairs(table: tl.tensor, terms: tl.tensor, mask: tl.tensor) -> None:
    """The GPU adds to a single half by compare and swap, but to a pair at once. The neighbour gets -0."""
    address = table.to(tl.int64)
    bits = terms.to(tl.uint16, bitcast=True).to(tl.uint32)
    pair = tl.where((address & 2) != 0, bits << 16 | 0x8000, bits | 0x80000000)
    add: tl.constexpr = "@p red.global.add.noftz." + ("bf16x2" if terms.dtype == tl.bfloat16 else "f16x2")
    code: tl.constexpr = "{ .reg .pred p; setp.ne.b32 p, $3, 0; " + add + " [$1], $2; }"
    tl.inline_asm_elementwise(code, "=r,l,r,r", [address & -4, pair, mask.to(tl.int32)], tl.int32, False, 1)


@jit
def _add_to_one(place: tl.tensor, terms: tl.tensor, mask: tl.tensor) -> None:
    total, count = tl.sum(tl.where(mask, terms, 0).to(tl.float32)), tl.sum(mask.to(tl.int32))
    tl.atomic_add(place, total.to(terms.dtype), count > 0, sem="relaxed")


@jit
def _block(
    operands: tl.tuple,
    place: tl.tensor,
    mask: tl.tensor,
    axis: Axis,
    size: tl.tensor,
    stride: tl.tensor,
    odd_last: tl.tensor,
    recipe: Recipe,
) -> None:
    at = offsets(place, axis)
    index = tl.load(in_vectors(operands[2], at[2], recipe.vectors[2]), mask, None if mask is None else 0)
    valid = (index >= 0) & (index < size)
    inside = valid if mask is None else valid & mask
    plain = in_vectors(operands[0], at[0], recipe.vectors[0])
    in_table = at[1] + index.to(place.dtype) * stride
    table = in_vectors(operands[1], in_table, recipe.vectors[1])
    if recipe.action == "gather":
        tl.store(plain, tl.load(table, inside), mask)
    elif recipe.action == "store":
        tl.store(table, tl.load(plain, mask), inside)
    else:
        terms = tl.load(plain, mask)
        if recipe.scale is not None:
            number = from_word(operands[3], tl.float64 if recipe.scale.is_floating() else tl.int64)
            terms = convert(terms, recipe.scale) * number.to(recipe.scale)
        terms = convert(terms, operands[1].dtype.element_ty)
        if not _compat.INTERPRETING and recipe.in_pairs and _compat.compiling_ptx():
            if odd_last is not None:
                _add_to_one(operands[1] + odd_last, terms, inside & (in_table == odd_last))
                inside &= in_table != odd_last
            _add_in_pairs(table, terms, inside)
        else:
            tl.atomic_add(table, terms, inside, sem="relaxed")
    if not _compat.INTERPRETING:  # there the host has looked. Last, because it holds a barrier
        tl.device_assert(valid, "triton_ops: index out of bounds")


@jit
def indexing_kernel(
    operands: tl.tuple,
    recipe: Recipe,
    index_type: tl.constexpr,
    axis: Axis,
    size: tl.tensor,
    stride: tl.tensor,
    odd_last: tl.tensor,
    blocks: Blocks,
) -> None:
    """`operands` are the plain tensor, the table and the index. `odd_last` is any place without a pair."""
    if program_id() < axis.size // blocks.whole:
        start = program_id().to(index_type) * blocks.whole
        _block(operands, start + tl.arange(0, blocks.whole), None, axis, size, stride, odd_last, recipe)
    else:
        place = masked_indices(axis.size, blocks, index_type)
        _block(operands, place, place < axis.size, axis, size, stride, odd_last, recipe)


def plan(
    action: Action, plain: Stream, table: Stream, index: Stream, dim: int, scale: torch.dtype | None = None
) -> Launch:
    """All have one rank, of at least 1. The index broadcasts to `plain`, which is not empty."""
    shape, size, stride = plain.layout.shape, table.layout.shape[dim], table.layout.strides[dim]
    around = Layout(shape, tuple(0 if d == dim else s for d, s in enumerate(table.layout.strides)))
    dims = list(
        map(iterator.Dim, shape, zip(plain.layout.strides, around.strides, index.layout.broadcast_to(shape)))
    )
    if action != "gather" and math.prod(index.layout.shape) == shape[dim]:  # scattered atomics cost most
        by_table = sorted(range(len(dims)), key=table.layout.strides.__getitem__)
        walk = sooner(iterator.coalesce([dims[d] for d in by_table]), 0)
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
    whole_rows &= action != "add" or table.dtype in VECTOR_ATOMICS
    vectors = tuple(
        vector if stream.aligned and moves_in_vectors(walk, i, vector) and (i != 1 or whole_rows) else 1
        for i, stream in enumerate((plain, table, index))
    )
    if (whole_rows and vectors[1] == 1) or (action != "gather" and vectors[1] == 1):
        vectors = (1, 1, 1)  # neighbouring threads then meet neighbours in the table
    rereads = action == "gather" and stride == 1 and size * table.dtype.itemsize in CACHED_ROW_BYTES
    warps, elements = WARPS, max(*vectors, THREAD_ELEMENTS if rereads else SCATTERED_ELEMENTS)
    if vectors[1] > 1:
        warps, elements = ROW_WARPS, ROW_VECTORS * vector
    programs, blocks = share(iterator.count(walk), warps * WARP * elements)
    adds_single_halves = action == "add" and table.dtype.itemsize == 2 and vectors[1] == 1
    in_pairs = adds_single_halves and table.aligned and table.layout.is_dense
    args = (
        (*(pointer(stream.dtype) for stream in (plain, table, index)), *[Runtime("i64")] * bool(scale)),
        Recipe(
            action,
            (*vectors[:2], min(vectors[2], VECTOR_BYTES // index.dtype.itemsize)),
            scale and TRITON_TYPES[scale],
            in_pairs,
        ),
        index_type(bits),
        make_axis(walk, bits, [1, 1, 1], max(vectors), vectors[1]),
        integer(size, bits),
        integer(stride, bits),
        integer(table.layout.span - 1, bits) if in_pairs and table.layout.span % 2 else None,
        blocks,
    )
    path = f"{'rows' if vectors[1] > 1 else 'elements'}, {bits}-bit"
    return Launch(indexing_kernel, programs, warps, args, path, asserts=True)
