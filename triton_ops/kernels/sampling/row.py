"""How a program walks its row of logits. Each thread is a *slot*, which takes a column of every tile.

Tokens *rank* by their logit, and among equals by the lower index. A `Cut` keeps the leading ones. A token's
*mass* is exp((x - peak) / temperature).
"""

from typing import Any, NamedTuple

import triton.language as tl

from triton_ops._compat.language import jit
from triton_ops.kernels.common.axis import in_vectors
from triton_ops.kernels.common.conversion import convert
from triton_ops.kernels.math import intrinsics
from triton_ops.kernels.reduce.kernel import by_slot


class Tile(NamedTuple):
    """All of it is known at compile time. A slot takes `steps` runs of `run` neighbours."""

    slots: Any
    steps: Any
    run: Any
    wide: Any  # the type of the arithmetic
    held: Any = 4  # of its best tokens, by each slot
    pivots: Any = 12  # in one pass
    even_rounds: Any = 4  # of pivots that are even in value. Those even in key always close the bracket


class Row(NamedTuple):
    start: Any  # a pointer
    size: Any
    stride: Any
    tile: Tile
    index_type: Any  # last: without a constant here, Triton 3.6 loses the nested ones in a loop


class Cut(NamedTuple):
    """It keeps the tokens above `value`, and those at `value` as far as the index `last`."""

    value: Any
    last: Any


@jit
def lowest(row: Row) -> tl.tensor:
    return tl.full((), float("-inf"), row.tile.wide)


@jit
def everything(row: Row) -> Cut:
    return Cut(lowest(row), row.size)


@jit
def stricter(a: Cut, b: Cut) -> Cut:
    first = (a.value > b.value) | (a.value == b.value) & (a.last < b.last)
    return Cut(tl.where(first, a.value, b.value), tl.where(first, a.last, b.last))


@jit
def load(row: Row, start: tl.tensor) -> tl.tensor:
    """The tile at `start`, as it is stored. Past the end of the row it reads as -inf."""
    within = tl.arange(0, row.tile.slots * row.tile.steps * row.tile.run)
    pointers = in_vectors(row.start + start * row.stride, within.to(start.dtype) * row.stride, row.tile.run)
    return tl.load(pointers, exists(within, row, start), float("-inf"))


@jit
def exists(within: tl.tensor, row: Row, start: tl.tensor) -> tl.tensor:
    return within // row.tile.run < tl.minimum(row.size - start, within.numel).to(tl.int32) // row.tile.run


@jit
def positions(tile: Tile) -> tl.tensor:
    """Within a tile, with a row for each slot."""
    nth = tl.arange(0, tile.steps * tile.run)
    within = nth // tile.run * (tile.slots * tile.run) + nth % tile.run
    return (tl.arange(0, tile.slots) * tile.run)[:, None] + within[None, :]


@jit
def finite(x: tl.tensor) -> tl.tensor:
    """An infinite logit counts as the largest number."""
    most: tl.constexpr = (2 - 2.0**-x.dtype.fp_mantissa_width) * 2.0**x.dtype.exponent_bias
    return intrinsics.smaller(x, tl.full((), most, x.dtype))


@jit
def is_kept(x: tl.tensor, within: tl.tensor, start: tl.tensor, cut: Cut) -> tl.tensor:
    last = tl.minimum(tl.maximum(cut.last - start, -1), 1 << 30).to(tl.int32)
    return (x > cut.value) | (x == cut.value) & (within <= last)


@jit
def tokens(flat: tl.tensor, row: Row, start: tl.tensor, cut: Cut) -> tl.tensor:
    """A row for each slot, with -inf for those that `cut` drops. Without one, they are as they are stored."""
    x = by_slot(convert(flat, row.tile.wide), row.tile.slots, row.tile.run)
    if cut is not None:
        x = finite(x)
        x = tl.where(is_kept(x, positions(row.tile), start, cut), x, float("-inf"))
    return x


@jit
def walk(row: Row, cut: Cut, step: tl.constexpr, state: tl.tuple, given: tl.tuple) -> tl.tuple:
    """``state = step(state, tokens, start, given)`` for each tile. The next one is on its way meanwhile."""
    start = tl.zeros((), row.index_type)
    flat = load(row, start)
    while start < row.size:
        following = load(row, start + flat.numel)
        state = step(state, tokens(flat, row, start, cut), start, given)
        start += flat.numel
        flat = following
    return state


@jit
def mass_of(x: tl.tensor, peak: tl.tensor, rate: tl.tensor) -> tl.tensor:
    """`rate` is from `rate_of`. The difference of halves cannot overflow."""
    return intrinsics.quick_exp2((x * 0.5 - peak * 0.5) * rate)


@jit
def rate_of(temperature: tl.tensor, wide: tl.constexpr) -> tl.tensor:
    """Neither 0 nor infinite, either of which would make NaN of some token."""
    rate = finite((tl.full((), 2.8853900817779268, tl.float64) / temperature).to(wide))
    return tl.where(rate > 0, rate, tl.full((), 1, tl.int32).to(tl.float32, bitcast=True).to(wide))


# A *key* is an integer that orders as the row's logits do. Neighbours in their type have neighbouring keys.


@jit
def key_of(x: tl.tensor, row: Row) -> tl.tensor:
    """Rounded towards 0."""
    bits = x.to(tl.int64 if x.dtype == tl.float64 else tl.int32, bitcast=True)
    spare: tl.constexpr = x.dtype.fp_mantissa_width - row.start.dtype.element_ty.fp_mantissa_width
    magnitude = ((bits & bits.dtype.get_int_max_value()) >> spare).to(tl.int64)
    return tl.where(bits < 0, 0 - magnitude, magnitude)


@jit
def value_of(key: tl.tensor, row: Row) -> tl.tensor:
    wide: tl.constexpr = row.tile.wide
    bits = tl.abs(key) << (wide.fp_mantissa_width - row.start.dtype.element_ty.fp_mantissa_width)
    magnitude = bits.to(tl.int64 if wide == tl.float64 else tl.int32).to(wide, bitcast=True)
    return tl.where(key < 0, -magnitude, magnitude)


@jit
def at_least(share: tl.tensor, peak: tl.tensor, temperature: tl.tensor, row: Row) -> Cut:
    """The tokens whose mass is at least `share`."""
    floor = peak.to(tl.float64) + temperature * intrinsics.unary(share, "log")
    key = key_of(floor.to(row.tile.wide), row)
    value = value_of(key + (value_of(key, row).to(tl.float64) < floor).to(tl.int64), row)
    return Cut(tl.minimum(value, peak), row.size)
