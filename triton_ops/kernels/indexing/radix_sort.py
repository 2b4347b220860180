"""A stable sort of keys with a payload, by as few digits as the keys' bound needs, the lowest first.

A pass sorts each tile by its digit, works out where each tile's run of each digit belongs, and moves the runs
there. aten's sort would take every bit of a key, and a plan could not hold it.
"""

from typing import Any, NamedTuple

import torch
import triton.language as tl

from triton_ops._compat import language
from triton_ops._compat.language import jit
from triton_ops.kernels.common.axis import index_type
from triton_ops.kernels.indexing.steps import Operand, Steps
from triton_ops.runtime.grid import program_id
from triton_ops.runtime.launch import VECTOR_BYTES, WARP, Launch, Path, integer
from triton_ops.sizes import cdiv

TILE_BITS = 11
DIGIT_BITS = 9
WARPS = 4
SCANNED_TILES = 1024


class Cube(NamedTuple):
    """A tile with an axis for each bit of a place. All of it is known at compile time."""

    shape: Any
    axes: Any  # from the highest bit of a sorted place to the lowest
    sides: Any  # for each axis, the shape that has only it


def _cube() -> Cube:
    """A sorting network compares along the low bits most often, so those get the axes within a thread."""
    vector_bits, thread_bits = 2, (WARPS * WARP - 1).bit_length()
    axes = list(range(TILE_BITS))
    first = max(0, TILE_BITS - vector_bits - thread_bits)
    order = (*axes[first:-vector_bits], *axes[:first], *axes[-vector_bits:])
    return Cube((2,) * TILE_BITS, order, tuple(tuple(1 + (k == axis) for k in axes) for axis in axes))


@jit
def _side(cube: Cube, bit: tl.constexpr) -> tl.tensor:
    return tl.reshape(tl.arange(0, 2), cube.sides[cube.axes[len(cube.axes) - 1 - bit]])


@jit
def _sorted(words: tl.tensor, cube: Cube) -> tl.tensor:
    """A bitonic network, in half the instructions of `tl.sort`. A run that is to fall is sorted inverted."""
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
    tile_bits: tl.constexpr,
    most_digits: tl.constexpr,
    cube: Cube,
) -> None:
    """From the keys: each tile's sorted *words*, of a digit and a place in the tile, and its runs' ends."""
    language.follow_previous_launch()
    words, ends, keys = operands
    place = tl.arange(0, 1 << tile_bits)
    at = (program_id().to(index_type) << tile_bits) + place
    digit = (tl.load(keys + at) >> shift).to(tl.int32) & (digits - 1)
    word = tl.where(at < count, digit << tile_bits | place, 0x7FFFFFFF)
    word = _sorted(word, cube)
    tl.store(words + at, word)
    if count > 1 << tile_bits:
        each = tl.arange(0, most_digits)
        end = tl.zeros((most_digits,), tl.int32)
        for step in tl.static_range(tile_bits + 1):  # the last finds a run that ends with the tile
            reach = tl.maximum((1 << tile_bits) >> step + 1, 1)
            end += tl.where(tl.gather(word, end + (reach - 1), 0) >> tile_bits <= each, reach, 0)
        tiles = (count - 1 >> tile_bits) + 1
        tl.store(ends + (each * tiles + program_id()), end, each < digits)


@jit
def bases_kernel(operands: tl.tuple, tiles: tl.tensor, block: tl.constexpr) -> None:
    """For one digit. Before a tile's run come the smaller digits of later tiles, and all up to it of earlier."""
    language.follow_previous_launch()
    bases, ends = [x + program_id() * tiles for x in operands]
    wide: tl.constexpr = bases.dtype.element_ty
    total, first = tl.zeros((), wide), tiles * 0
    while first < tiles:
        tile = first + tl.arange(0, block)
        total += tl.sum(tl.load(ends - tiles + tile, (tile < tiles) & (program_id() > 0), 0))
        first += block
    first = tiles * 0
    while first < tiles:
        tile = first + tl.arange(0, block)
        end = tl.load(ends + tile, tile < tiles, 0)
        lengths = end - tl.load(ends - tiles + tile, (tile < tiles) & (program_id() > 0), 0)
        tl.store(bases + tile, total + (tl.cumsum(lengths, 0) - end), tile < tiles)
        total += tl.sum(lengths)
        first += block


@jit
def move_kernel(
    operands: tl.tuple, index_type: tl.constexpr, count: tl.tensor, tile_bits: tl.constexpr
) -> None:
    """`operands` are the new keys and payload, the old ones, the words and the bases."""
    language.follow_previous_launch()
    start, place = program_id().to(index_type) << tile_bits, tl.arange(0, 1 << tile_bits)
    word, exists = tl.load(operands[4] + (start + place)), start + place < count
    tiles = (count - 1 >> tile_bits) + 1
    to = place + tl.load(operands[5] + ((word >> tile_bits) * tiles + program_id()), exists & (tiles > 1), 0)
    origin = start + (word & (1 << tile_bits) - 1)
    key, payload = tl.load(operands[2] + origin, exists), tl.load(operands[3] + origin, exists)
    tl.store(operands[0] + to, key, exists)
    tl.store(operands[1] + to, payload, exists)


def room_for(count: int) -> int:
    """Keys are read in whole tiles."""
    return cdiv(count, 1 << TILE_BITS) << TILE_BITS


def sort(
    steps: Steps, keys: Operand, payload: Operand, count: int, greatest: int, bits: int
) -> tuple[Operand, Operand]:
    """Both are scratch memory, with `room_for` so many, and as wide as an index of `bits` bits."""
    tiles, key_bits = cdiv(count, 1 << TILE_BITS), greatest.bit_length()
    passes = int(cdiv(key_bits, DIGIT_BITS if tiles > 1 else 30 - TILE_BITS))
    width, path = cdiv(key_bits, passes), Path("sort", bits)
    words = steps.scratch(keys.shape, torch.int32)
    ends, bases = (steps.scratch((tiles << DIGIT_BITS,), dtype) for dtype in (torch.int32, keys.dtype))
    pairs = [
        (keys, payload),
        (steps.scratch(keys.shape, keys.dtype), steps.scratch(keys.shape, payload.dtype)),
    ]

    def run(kernel: object, programs: int, operands: tuple[Operand, ...], *args: object) -> None:
        pointers = tuple(
            x.argument(VECTOR_BYTES // x.dtype.itemsize if kernel is tiles_kernel else 1) for x in operands
        )
        steps.run(Launch(kernel, programs, WARPS, (pointers, *args), path, pdl=True), *operands)

    extent = index_type(bits), integer(count, bits)
    for turn in range(passes):
        digit = integer(turn * width, 32), integer(1 << width, 32)
        run(tiles_kernel, tiles, (words, ends, pairs[0][0]), *extent, *digit, TILE_BITS, 1 << DIGIT_BITS, _cube())
        if tiles > 1:
            run(bases_kernel, 1 << width, (bases, ends), integer(tiles, bits), SCANNED_TILES)
        run(move_kernel, tiles, (*pairs[1], *pairs[0], words, bases), *extent, TILE_BITS)
        pairs.reverse()
    return pairs[0]
