"""How topk's kernels read and write. `topk_plan.py` says how they work together.

They compare *keys*: signed integers that order as the values do, best first from the top. A *row* is what
one result is chosen from. `rows` has strides for the source, and then for whatever the kernel writes.
"""

from typing import Any, NamedTuple

import triton.language as tl

from triton_ops._compat import language
from triton_ops._compat.language import jit
from triton_ops.kernels.common.axis import in_vectors


class Line(NamedTuple):
    """A row of the source."""

    size: Any
    stride: Any
    largest: Any  # known at compile time, as is the next
    key_type: Any


class Tile(NamedTuple):
    """What a program reads at once. Threads take vectors along a run, then down the rows, then the next runs.

    So a row belongs to run / vector threads, if there are rows for all.
    """

    height: Any
    width: Any
    run: Any
    vector: Any  # so many neighbours are aligned in memory: of a run, or rows if the run is 1


@jit
def places(tile: Tile) -> tl.tuple:
    """The row and the column of each element, flat and in the order of reading."""
    index = tl.arange(0, tile.height * tile.width)
    return index // tile.run % tile.height, index // (tile.run * tile.height) * tile.run + index % tile.run


@jit
def in_rows(flat: tl.tensor, tile: Tile) -> tl.tensor:
    """From the order of reading to (height, width). No element leaves its thread."""
    runs = tl.reshape(flat, (tile.width // tile.run, tile.height, tile.run))
    return tl.reshape(tl.permute(runs, (1, 0, 2)), (tile.height, tile.width))


@jit
def in_order(table: tl.tensor) -> tl.tensor:
    """Flat, and dealt out to the threads for a store.

    Left to itself, Triton would move each pointer and mask instead, and 3.6 can move masks wrongly.
    """
    flat = tl.reshape(table, (table.numel,))
    return tl.gather(flat, tl.arange(0, flat.shape[0]), 0)


@jit
def _float_key_in_ptx(x: tl.tensor) -> tl.tensor:
    """Adding 0 makes -0 positive, and on NVIDIA turns any NaN into the one with the largest bits."""
    if x.dtype == tl.float32:
        bits = tl.inline_asm_elementwise("add.f32 $0, $1, 0f00000000;", "=r,r", [x], tl.int32, True, 1)
        return bits ^ (bits >> 31 & 0x7FFFFFFF)
    else:
        add: tl.constexpr = (
            "mov.b32 t, 0x3C003C00; fma.rn.f16x2 t, $1, t, s;"
            if x.dtype == tl.float16
            else "mov.b32 t, 0x3F803F80; fma.rn.bf16x2 t, $1, t, s;"
        )
        flip: tl.constexpr = "prmt.b32 s, t, 0, 0xBB99; and.b32 s, s, 0x7FFF7FFF; xor.b32 $0, t, s;"
        code: tl.constexpr = "{ .reg .b32 s, t; mov.b32 s, 0;" + add + flip + "}"
        return tl.inline_asm_elementwise(code, "=r,r", [x.to(tl.int16, bitcast=True)], tl.int16, True, 2)


@jit
def _key(x: tl.tensor, line: Line) -> tl.tensor:
    """In at least 32 bits. NaN is largest, and the zeros are equal."""
    wide: tl.constexpr = tl.int64 if line.key_type == tl.int64 else tl.int32
    if not language.INTERPRETING and x.dtype.primitive_bitwidth == 32 and not language.compiling_ptx():
        # Triton 3.8's LLVM aborts on AMD if it pairs up elements of different loads, so it must not see them.
        x = tl.inline_asm_elementwise("", "=v,0", [x], x.dtype, True, 1)
    capability: tl.constexpr = 80 if x.dtype == tl.bfloat16 else 0
    if not x.dtype.is_floating():
        key = x.to(wide)
    elif not language.INTERPRETING and x.dtype != tl.float64 and language.compiling_ptx(capability):
        key = _float_key_in_ptx(x).to(wide)
    else:
        bits = x.to(line.key_type, bitcast=True).to(wide)
        most: tl.constexpr = line.key_type.get_int_max_value()
        magnitude = bits & most
        is_nan = magnitude > most >> x.dtype.fp_mantissa_width << x.dtype.fp_mantissa_width
        key = tl.where(is_nan, most, tl.where(bits < 0, -magnitude, magnitude)).to(wide)
    if not line.largest:
        key = -1 - key
    return key


@jit
def read_keys(
    starts: tl.tensor, step: tl.tensor, end: tl.tensor, line: Line, vector: tl.constexpr
) -> tl.tensor:
    """So many steps along the line from `starts`. From step `end` on, the worst value stands in."""
    dtype: tl.constexpr = starts.dtype.element_ty
    if dtype.is_floating():  # -inf or NaN
        bits: tl.constexpr = -1 << dtype.fp_mantissa_width if line.largest else -1
        worst = tl.full(step.shape, bits, line.key_type).to(dtype, bitcast=True)
    else:
        extreme: tl.constexpr = dtype.get_int_min_value() if line.largest else dtype.get_int_max_value()
        # Not a constant: Triton 3.6 extends its sign over the neighbours that share its register.
        worst = tl.broadcast_to(tl.where(line.size > 0, extreme, 0).to(dtype), step.shape)
    exists = step < end
    if vector > 1:
        exists = tl.max_constancy(exists, vector)
    return _key(tl.load(in_vectors(starts, step * line.stride, vector), exists, worst), line)


@jit
def write_results(
    operands: tl.tuple,
    at: tl.tuple,
    rank: tl.tensor,
    position: tl.tensor,
    exists: tl.tensor,
    line: Line,
    strides: tl.tuple,
) -> None:
    """`operands` start with the values, the indices and the source."""
    values = tl.load(operands[2] + (at[0] + position.to(at[0].dtype) * line.stride), exists)
    tl.store(operands[0] + (at[1] + rank * strides[0]), values, exists)
    tl.store(operands[1] + (at[2] + rank * strides[1]), position.to(tl.int64), exists)
