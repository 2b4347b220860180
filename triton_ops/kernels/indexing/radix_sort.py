"""A stable sort of pairs of a key and a payload, by as few digits as the keys' bound needs, the lowest first.

A pass sorts each tile by its digit, works out where each tile's run of each digit belongs, and moves the runs
there. aten's sort would take every bit of a key, and a plan could not hold it.
"""

from typing import Any, NamedTuple

import torch
import triton.language as tl

from triton_ops._compat import language
from triton_ops._compat.language import jit
from triton_ops.kernels.common.axis import index_type
from triton_ops.kernels.indexing.addressing import vectors_at
from triton_ops.kernels.indexing.steps import Operand, Steps
from triton_ops.runtime.grid import program_id
from triton_ops.runtime.launch import WARP, Launch, Path, integer
from triton_ops.sizes import cdiv

DIGIT_BITS = 9
TILE_BITS = 10
FEW_TILES_PER_SM = 2  # up to which the time for one tile counts, so that tiles are half as long
MOVE_WARPS = 4
BASES_WARPS, SCANNED_TILES, SCANNED_DIGITS = 8, 512, 4


class Cube(NamedTuple):
    """A tile with an axis for each bit of a place. All of it is known at compile time."""

    shape: Any
    axes: Any  # from the highest bit of a sorted place to the lowest
    sides: Any  # for each axis, the shape that has only it


def _cube(bits: int) -> Cube:
    """A sorting network compares along the low bits most often, so those get the axes within a thread."""
    axes, across_threads = tuple(range(bits)), WARP.bit_length() - 1
    order = axes[-across_threads:] + axes[:-across_threads]
    return Cube((2,) * bits, order, tuple(tuple(1 + (k == axis) for k in axes) for axis in axes))


@jit
def _side(cube: Cube, bit: tl.constexpr) -> tl.tensor:
    return tl.reshape(tl.arange(0, 2), cube.sides[cube.axes[len(cube.axes) - 1 - bit]])


@jit
def _sorted(words: tl.tensor, cube: Cube) -> tl.tensor:
    """A bitonic network, in a third of the instructions of `tl.sort`. A run that is to fall is inverted."""
    bits: tl.constexpr = len(cube.axes)
    x = tl.reshape(words, cube.shape)
    for merged in tl.static_range(1, bits + 1):
        if merged > 1:
            x ^= -_side(cube, merged - 1)
        if merged < bits:
            x ^= -_side(cube, merged)
        for bit in tl.static_range(merged - 1, -1, -1):
            rival = tl.sum(x, cube.axes[bits - 1 - bit], keep_dims=True) - x
            x = tl.where(_side(cube, bit) == 0, tl.minimum(x, rival), tl.maximum(x, rival))
    return tl.reshape(tl.permute(x, cube.axes), words.shape)


@jit
def tiles_kernel(
    operands: tl.tuple,
    index_type: tl.constexpr,
    count: tl.tensor,
    shift: tl.tensor,
    digits: tl.tensor,
    most_digits: tl.constexpr,
    cube: Cube,
) -> None:
    """From the pairs: each tile's sorted *words*, of a digit and a place in the tile, and its runs' ends.

    One warp takes a tile, because a network across warps spends most of its time in shared memory.
    """
    language.let_next_launch_start()
    tile_bits: tl.constexpr = len(cube.axes)
    start, place = program_id().to(index_type) << tile_bits, tl.arange(0, 1 << tile_bits)
    words, ends, exists = operands[0] + start, operands[1], start + place < count
    digit = (tl.load(operands[2] + 2 * (start + place), exists) >> shift).to(tl.int32) & (digits - 1)
    tl.store(words + place, _sorted(tl.where(exists, digit << tile_bits | place, 0x7FFFFFFF), cube))
    if count > 1 << tile_bits:
        tl.debug_barrier()
        each = tl.arange(0, most_digits)
        end, reach = tl.zeros((most_digits,), tl.int32), tl.full((), 1 << tile_bits, tl.int32)
        while reach > 0:  # the last turn finds a run that ends with the tile
            reach >>= 1
            step = tl.maximum(reach, 1)
            end += tl.where(tl.load(words + (end + (step - 1))) >> tile_bits <= each, step, 0)
        tl.store(ends + (program_id().to(index_type) * digits + each), end, each < digits)


@jit
def bases_kernel(
    operands: tl.tuple, tiles: tl.tensor, digits: tl.tensor, height: tl.constexpr, width: tl.constexpr
) -> None:
    """Before a tile's run come the later tiles' smaller digits, and the earlier tiles' up to its own."""
    language.let_next_launch_start()
    bases, ends = operands
    digit = (program_id() * width + tl.arange(0, width))[None, :]
    total, first = tl.zeros((1, width), bases.dtype.element_ty), tiles * 0
    while first < tiles:
        tile = first + tl.arange(0, height)[:, None]
        exists = (tile < tiles) & (digit < digits)
        total += tl.sum(
            tl.load(ends + (tile * digits + digit - 1), exists & (digit > 0), 0), 0, keep_dims=True
        )
        first += height
    first = tiles * 0
    while first < tiles:
        tile = first + tl.arange(0, height)[:, None]
        at, exists = tile * digits + digit, (tile < tiles) & (digit < digits)
        end = tl.load(ends + at, exists, 0)
        lengths = end - tl.load(ends + (at - 1), exists & (digit > 0), 0)
        tl.store(bases + at, total + (tl.cumsum(lengths, 0) - end), exists)
        total += tl.sum(lengths, 0, keep_dims=True)
        first += height


@jit
def move_kernel(
    operands: tl.tuple, index_type: tl.constexpr, count: tl.tensor, digits: tl.tensor, tile_bits: tl.constexpr
) -> None:
    language.follow_previous_launch()
    new, old, words, bases = operands
    start, place = program_id().to(index_type) << tile_bits, tl.arange(0, 1 << tile_bits)
    word, exists = tl.load(words + (start + place)), start + place < count
    run = program_id().to(index_type) * digits + (word >> tile_bits)
    to = place + tl.load(bases + run, exists & (count > 1 << tile_bits), 0)
    pairs = tl.load(vectors_at(old, start + (word & (1 << tile_bits) - 1), 2), exists[:, None])
    tl.store(vectors_at(new, to, 2), pairs, exists[:, None])


def sort(steps: Steps, pairs: Operand, greatest: int, bits: int) -> Operand:
    """`pairs` is scratch memory of shape [count, 2], keys first. Twice its size fits into `bits` bits."""
    count, key_bits = pairs.shape[0], greatest.bit_length()
    tile_bits = TILE_BITS - (count <= FEW_TILES_PER_SM * steps.num_sms << TILE_BITS)
    tiles, spare = cdiv(count, 1 << tile_bits), steps.scratch(pairs.shape, pairs.dtype)
    passes = int(cdiv(key_bits, DIGIT_BITS if tiles > 1 else 30 - tile_bits))
    words = steps.scratch((tiles << tile_bits,), torch.int32)
    ends, bases = (
        steps.scratch((tiles << DIGIT_BITS if tiles > 1 else 1,), dtype)
        for dtype in (torch.int32, pairs.dtype)
    )

    def run(kernel: Any, programs: int, warps: int, operands: tuple[Operand, ...], *args: Any) -> None:
        pointers = tuple(x.argument(len(x.shape)) for x in operands)  # a pair is aligned
        pdl = kernel is move_kernel  # programs that start early crowd onto the few SMs that have room
        steps.run(Launch(kernel, programs, warps, (pointers, *args), Path("sort", bits), pdl=pdl), *operands)

    extent = index_type(bits), integer(count, bits)
    for turn in range(passes):
        width = cdiv(key_bits, passes)
        shift, digits = integer(turn * width, 32), integer(1 << width, 32)
        run(
            tiles_kernel,
            tiles,
            1,
            (words, ends, pairs),
            *extent,
            shift,
            digits,
            1 << DIGIT_BITS,
            _cube(tile_bits),
        )
        if tiles > 1:
            shape = integer(tiles, bits), digits, SCANNED_TILES, SCANNED_DIGITS
            run(bases_kernel, cdiv(1 << width, SCANNED_DIGITS), BASES_WARPS, (bases, ends), *shape)
        run(move_kernel, tiles, MOVE_WARPS, (spare, pairs, words, bases), *extent, digits, tile_bits)
        pairs, spare = spare, pairs
    return pairs
