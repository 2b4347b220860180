"""One walk over the plain tensor, which reads, writes or updates the table: plain[i] <-> table[index[i]]."""

import math
from typing import Any, Literal, NamedTuple

import torch
import triton.language as tl

from triton_ops import iterator
from triton_ops._compat.language import jit
from triton_ops.iterator import Dims
from triton_ops.kernels.common.axis import (
    in_vectors,
    index_bits,
    index_type,
    make_axis,
    moves_in_vectors,
    offsets,
)
from triton_ops.kernels.common.blocks import Blocks, masked_indices, share
from triton_ops.kernels.common.conversion import convert
from triton_ops.kernels.common.tiling import in_blocks, move_inward
from triton_ops.kernels.indexing import atomics
from triton_ops.kernels.indexing.addressing import (
    Addressing,
    Bundle,
    assert_in_bounds,
    bundle_of,
    in_units,
    load,
    locate,
    number_as,
    store,
    widest_vector,
)
from triton_ops.kernels.indexing.steps import Operand
from triton_ops.runtime.grid import program_id
from triton_ops.runtime.launch import (
    SECTOR_BYTES,
    VECTOR_BYTES,
    WARP,
    KernelArg,
    Launch,
    Path,
    integer,
    pointer,
)

Action = Literal["gather", "store", "sum", "amax", "amin"]

WARPS = 8
THREAD_ELEMENTS = 16  # a program then meets much of a row, and finds it in the L1 cache
LEAST_CACHED_BYTES, MOST_CACHED_BYTES = 4 << 10, 256 << 10  # of such a row
LEAST_STORED_BYTES = 16 << 10
SCATTERED_ELEMENTS = 4  # otherwise many threads hide the waits best
ROW_WARPS = 4  # where whole vectors move
ROW_VECTORS = 4
ATOMIC_ROW_VECTORS = 2  # their terms stay in registers until all are judged
INDEX_VECTOR = 4
HOT_SLOTS = 8  # the most whose terms a block joins before its atomics
SLAB_BYTES, NARROWEST_SLAB = 8 << 20, 16  # of a table, to stay in the L2 cache; and its rows, in vectors
FEW_ROWS = 8192  # leave slabs so wide that they cost nothing
COLUMNS, MOST_COLUMNS = (32, 24, 40, 16, 20, 28), 2048  # of a transposed table at a time, the best first


class Config(NamedTuple):
    """All of it is known at compile time."""

    action: Any
    vectors: Any  # for a gather without bundles: of the result, the table and each index
    scaled: Any  # whether the operand after the indices is a number, by which to multiply the terms
    guarded: Any  # whether to leave the extreme terms to `scatter_rescaled`, whose workspace comes last
    compares: Any  # whether to skip a store that changes nothing. The table's original then comes last
    hot_slots: Any


class Walk(NamedTuple):
    axis: Any
    bounds: Any
    bundle: Any
    apart: Any  # for atomics: the steps to a bundle in the same lane, some way ahead
    copies: Any  # of the table, among which programs take turns: their number less 1, and their stride
    wraps: Any


@jit
def _block(operands: tl.tuple, place: tl.tensor, mask: tl.tensor, walk: Walk, config: Config) -> None:
    at, plain, table = offsets(place, walk.axis), operands[0], operands[1]
    indices: tl.tuple = ()
    for k in tl.static_range(2, len(at)):
        indices += (
            tl.load(in_vectors(operands[k], at[k], config.vectors[k]), mask, None if mask is None else 0),
        )
    slot, valid = locate(indices, walk.bounds, walk.wraps, at[1])
    inside = valid if mask is None else valid & mask
    element: tl.constexpr = table.dtype.element_ty
    if config.action == "gather":
        x = load(table, slot, inside, walk.bundle, 1)
        if walk.bundle.width > 1:
            store(plain, at[0], x, mask, walk.bundle, 0)
        else:
            tl.store(in_vectors(plain, at[0], config.vectors[0]), x, mask)
    elif config.action == "store":
        x = load(plain, at[0], mask, walk.bundle, 0) if plain.dtype.is_ptr() else number_as(plain, element)
        if config.compares:
            # A mask that is shuffled onto itself has half of its elements right already, or more.
            # Its original stays in the L1 cache, from which stores would drop the table.
            looks = inside & (operands[len(at)].to(tl.int64) == plain.to(tl.int64))
            inside &= ~looks | ((tl.load(plain + slot, looks, 0) != 0) != (x != 0))
        store(table, slot, x, inside, walk.bundle, 1)
    else:
        x = convert(load(plain, at[0], mask, walk.bundle, 0), element)
        if config.action == "sum":
            alpha = number_as(operands[len(at)], element) if config.scaled else tl.full((), 1, element)
            x = atomics.scaled(x, alpha, operands, config.guarded)
        slot += (program_id() & walk.copies[0]) * walk.copies[1]
        atomics.update(
            table, tl.where(inside, slot, -1), x, walk.bundle, walk.apart, config.action, config.hot_slots
        )
    assert_in_bounds(valid)


@jit
def indexing_kernel(
    operands: tl.tuple, config: Config, index_type: tl.constexpr, walk: Walk, blocks: Blocks
) -> None:
    """`operands` are the plain tensor or a number to store, the table and the indices."""
    is_moving: tl.constexpr = config.action == "gather" or config.action == "store"
    if is_moving and program_id() < walk.axis.size // blocks.whole:
        start = program_id().to(index_type) * blocks.whole
        _block(operands, start + tl.arange(0, blocks.whole), None, walk, config)
    else:
        if is_moving:
            place = masked_indices(walk.axis.size, blocks, index_type)
        else:  # atomics are bound by the cache, and a second branch would only take longer to compile
            place = program_id().to(index_type) * blocks.whole + tl.arange(0, blocks.whole)
        _block(operands, place, place < walk.axis.size, walk, config)


def _blocks_of_indices(walk: Dims) -> Dims:
    """An index that is broadcast along the first dim is not read scattered."""
    return in_blocks(walk, 2) if walk and walk[0].strides[2] else walk


def _order(action: Action, addressing: Addressing, plain: Operand, table: Operand) -> Dims:
    dims = addressing.dims(addressing.plain_strides(plain), addressing.table_strides(table.strides))
    has_lanes = any(addressing.shape[d] > 1 for d in addressing.lanes)
    if action == "gather":
        walk = iterator.coalesce(sorted(dims, key=lambda each: each.strides[0]))
        return walk if has_lanes else _blocks_of_indices(walk)
    nearest = min(table.strides[dim] for dim in addressing.indexed)  # writes cost most
    own = [nearest if dim is None else table.strides[dim] for dim in addressing.follows]
    walk = iterator.coalesce([dims[d] for d in sorted(range(len(dims)), key=lambda d: (own[d], -d))])
    return move_inward(walk, 0) if has_lanes else _blocks_of_indices(in_blocks(walk, 0))


def _element_vectors(dims: Dims, operands: tuple[Operand, ...]) -> tuple[int, ...]:
    """For a gather of single elements, whose result and indices can still move in vectors."""
    fits = [x.spec.aligned and moves_in_vectors(dims, k, INDEX_VECTOR) for k, x in enumerate(operands)]
    vector = widest_vector(operands[0])
    if dims and any(dims[0].strides[2:]):  # a thread's indices must stay within a sector
        vector = min(vector, INDEX_VECTOR if all(fits[2:]) else 2)
    elif dims and (dims[0].strides[1] == 1 or (dims[0].strides[1] and dims[0].size > MOST_COLUMNS)):
        vector = 1  # neighbouring threads then meet neighbours in the table
    return tuple(
        min(vector, VECTOR_BYTES // x.dtype.itemsize)
        if k != 1 and x.spec.aligned and moves_in_vectors(dims, k, vector)
        else 1
        for k, x in enumerate(operands)
    )


def _in_slabs(dims: Dims, rows: int, itemsize: int, slab: int) -> Dims:
    """The second dim picks among the rows. Of a `slab` or more of their columns, the cache keeps far more."""
    size, column = dims[0].size, rows * itemsize
    if size % slab or size * column <= 2 * SLAB_BYTES or slab * column > 8 * SLAB_BYTES:
        return dims
    while size % (2 * slab) == 0 and 2 * slab * column <= SLAB_BYTES:
        slab *= 2
    inner, outer = dims[0].split(slab)
    return iterator.coalesce([inner, dims[1], outer, *dims[2:]])


def _repeats_rows(dims: Dims, rows: int) -> bool:
    is_rows = len(dims) == 2 and not any(dims[0].strides[2:])
    return is_rows and dims[1].size >= (rows if rows <= FEW_ROWS else 2 * rows)


def _repeats_sectors(dims: Dims, rows: int, itemsize: int) -> bool:
    """Where each element has an index of its own, across the rows of a table that outgrows the cache."""
    if len(dims) < 2 or not any(dims[0].strides[2:]) or (dims[0].strides[1], dims[1].strides[1]) != (1, 0):
        return False
    column = rows * itemsize
    return dims[1].size * SECTOR_BYTES >= 2 * column and dims[0].size * column > 4 * SLAB_BYTES


def _by_columns(dims: Dims, addressing: Addressing, table: Operand) -> Dims:
    """Where the table is transposed, all indices take their turns at a few columns while those are cached."""
    if not dims or any(dims[0].strides[2:]):
        return dims
    size, strides = dims[0]
    if strides[1] <= min(table.strides[dim] for dim in addressing.indexed):
        return dims
    widths = *COLUMNS, *(addressing.shape[d] for d in addressing.lanes)
    columns = next((n for n in widths if min(COLUMNS) <= n <= MOST_COLUMNS and size % n == 0), size)
    inner, outer = dims[0].split(columns)
    return iterator.coalesce([inner, *sorted((outer, *dims[1:]), key=lambda x: not any(x.strides[2:]))])


def _has_cached_rows(addressing: Addressing, table: Operand, least_bytes: int) -> bool:
    rows = (table.shape[dim] * table.dtype.itemsize for dim in addressing.indexed if table.strides[dim] == 1)
    return any(least_bytes <= row < MOST_CACHED_BYTES for row in rows)


def stores_into_long_rows(addressing: Addressing, table: Operand) -> bool:
    """Of single narrow elements, for which large programs are quicker."""
    is_narrow = table.dtype.itemsize <= 2 and not addressing.lanes
    return is_narrow and _has_cached_rows(addressing, table, LEAST_STORED_BYTES)


def plan(
    action: Action,
    addressing: Addressing,
    plain: Operand,
    table: Operand,
    scaled: bool = False,
    guarded: bool = False,
    copies: int = 1,
    compares: bool = False,
) -> Launch:
    """The plain tensor is not empty. The table's `copies`, a power of two, lie one after another."""
    operands, is_moving = (plain, table, *addressing.indices), action in ("gather", "store")
    dims = _order(action, addressing, plain, table)
    is_far = max((table.spec.layout.span, *table.shape)) > iterator.INT32_MAX
    bits = 64 if is_far else index_bits(dims, WARPS * WARP * THREAD_ELEMENTS * VECTOR_BYTES)

    bundle, vectors = Bundle.of_one(2), (1,) * len(operands)
    has_vectors = is_moving or (action, table.dtype) == ("sum", torch.float32)  # the only vector atomics
    if has_vectors and dims and dims[0].strides[1] == 1 and not any(dims[0].strides[2:]):
        others = [[dim.strides[k] for dim in dims[1:]] for k in (0, 1)]
        others[1] += [table.strides[dim] for dim in addressing.indexed if table.shape[dim] > 1]
        found = bundle_of(operands[:2], dims[0], list(map(tuple, others)), widest_vector(plain, table), bits)
        bundle = found if found.units[1] > 1 and (found.units[0] > 1 or not dims[0].strides[0]) else bundle
    dims = in_units(dims, bundle, 0)
    rows = math.prod(table.shape[dim] for dim in addressing.indexed)
    if action == "gather" and bundle.width > 1:
        dims = _in_slabs(dims, rows, VECTOR_BYTES, NARROWEST_SLAB) if _repeats_rows(dims, rows) else dims
    elif _repeats_sectors(dims, rows, table.dtype.itemsize):
        dims = _in_slabs(dims, rows, table.dtype.itemsize, WARP)
    elif action == "gather":
        dims = _by_columns(dims, addressing, table)
    if bundle.width > 1:
        warps, each = ROW_WARPS, ROW_VECTORS if is_moving else ATOMIC_ROW_VECTORS
    else:
        vectors = _element_vectors(dims, operands) if action == "gather" else vectors
        if action == "gather":
            is_large = _has_cached_rows(addressing, table, LEAST_CACHED_BYTES)
        else:
            is_large = action == "store" and stores_into_long_rows(addressing, table)
        warps, each = WARPS, max(*vectors, THREAD_ELEMENTS if is_large else SCATTERED_ELEMENTS)

    programs, blocks = share(iterator.count(dims), warps, each)
    arguments = [x.argument(unit) for x, unit in zip(operands, (*bundle.units, *[1] * len(operands)))]
    arguments += (
        [KernelArg("i64")] * scaled + [pointer(torch.int64)] * guarded + [table.argument()] * compares
    )
    lanes = iterator.count(dims[: next((d for d, dim in enumerate(dims) if any(dim.strides[2:])), 0)])
    apart = integer(lanes * (blocks.whole // HOT_SLOTS // lanes or 1), bits)
    spread = integer(copies - 1, 32), integer(table.spec.layout.span // bundle.width, bits)
    walk = Walk(
        make_axis(dims, bits, [1] * len(operands), max(vectors)),
        addressing.bounds(table.shape, [stride // bundle.units[1] for stride in table.strides], bits),
        bundle,
        None if is_moving else apart,
        None if is_moving else spread,
        addressing.wraps,
    )
    config = Config(action, vectors, scaled, guarded, compares, HOT_SLOTS)
    path = Path("rows" if bundle.width > 1 else "elements", bits)
    args = (tuple(arguments), config, index_type(bits), walk, blocks)
    return Launch(indexing_kernel, programs, warps, args, path, asserts=True)
