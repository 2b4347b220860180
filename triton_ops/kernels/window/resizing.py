"""The maps of `interpolate`. Source coordinates are rounded as eager rounds them on CUDA."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton.language as tl

from triton_ops._compat.language import jit
from triton_ops.kernels.common.conversion import from_bits
from triton_ops.kernels.math import intrinsics
from triton_ops.kernels.window import pooling
from triton_ops.kernels.window.maps import Constant, Extent, Map, Rule
from triton_ops.runtime.launch import integer
from triton_ops.sizes import cdiv, double_bits

TAPS = {"nearest": 1, "nearest-exact": 1, "linear": 2, "cubic": 4}
# Up to these, a step's rounding in fp32 moves no coordinate past a whole number.
_MOST_REPEATS, _LONGEST_REPEATED = 8, 1 << 20


class _Scaling(NamedTuple):
    size: Any
    resized: Any
    numerator: Any  # of the step between the result's elements in the input, as the bits of doubles
    denominator: Any
    # The rest is known at compile time.
    taps: Any  # of the filter, before antialiasing widens it
    centered: Any  # whether elements lie at the centers of their cells, and not at the corners
    antialias: Any
    real: Any


@jit
def _step(side: _Scaling) -> tl.tensor:
    numerator, denominator = from_bits(side.numerator, tl.float64), from_bits(side.denominator, tl.float64)
    return intrinsics.divide(numerator.to(side.real), denominator.to(side.real))


@jit
def _source(at: tl.tensor, side: _Scaling) -> tl.tensor:
    """The coordinate in the input. Only for a plain linear or cubic filter is an element's center whole."""
    step, x = tl.broadcast_to(_step(side), at.shape), at.to(side.real)
    if side.centered and side.taps > 1 and not side.antialias:
        x = intrinsics.fma(step, x + 0.5, -0.5)
        return tl.maximum(x, 0) if side.taps == 2 else x
    else:
        return intrinsics.product(step, x + 0.5 if side.centered else x)


@jit
def _radius(side: _Scaling) -> tl.tensor:
    return (tl.maximum(_step(side), 1) if side.antialias else 1) * (side.taps * 0.5)


@jit
def _span(at: tl.tensor, side: _Scaling) -> tl.tuple:
    """An antialiasing filter ends at the borders. The others repeat the element there."""
    x = _source(at, side)
    if side.antialias:
        first = tl.maximum((x - _radius(side) + 0.5).to(at.dtype), 0)
        return first, tl.minimum((x + _radius(side) + 0.5).to(at.dtype), side.size) - first
    else:
        return tl.floor(x).to(at.dtype) - (side.taps - 1) // 2, tl.zeros_like(at) + side.taps


@jit
def _inside(position: tl.tensor, side: _Scaling) -> tl.tensor:
    return tl.minimum(tl.maximum(position, 0), side.size - 1)


@jit
def _cubic(distance: tl.tensor, beyond_one: tl.tensor, slope: tl.constexpr) -> tl.tensor:
    """Keys' filter, at `distance`, or at one more. `slope` is the one at 1."""
    near = ((slope + 2) * distance - (slope + 3)) * distance * distance + 1
    return tl.where(beyond_one, slope * distance * (1 - distance) * (1 - distance), near)


@jit
def _tap(at: tl.tensor, first: tl.tensor, k: tl.tensor, side: _Scaling) -> tl.tuple:
    x = _source(at, side)
    if side.antialias:
        distance = tl.abs(
            (first.to(x.dtype) - x + k + 0.5)
            * intrinsics.divide(tl.full((), 1, x.dtype), tl.maximum(_step(side), 1))
        )
        if side.taps == 2:
            weight = 1 - distance
        else:
            weight = _cubic(tl.where(distance < 1, distance, distance - 1), distance >= 1, -0.5)
        return first + k, tl.where(distance < side.taps // 2, weight, 0), True
    elif side.taps == 1:
        return _inside(first, side), 1.0, True
    else:
        fraction, nth = x - tl.floor(x), tl.zeros_like(first) + k
        if side.taps == 2:
            weight = tl.where(nth == 0, 1 - fraction, fraction)
        else:
            weight = _cubic(tl.where(nth < 2, fraction, 1 - fraction), (nth == 0) | (nth == 3), -0.75)
        return _inside(first + k, side), weight, True


@jit
def _total_weight(at: tl.tensor, side: _Scaling) -> tl.tensor:
    first, count = _span(at, side)
    total, k, most = (
        tl.zeros(at.shape, side.real),
        tl.zeros((), at.dtype),
        (2 * _radius(side)).to(at.dtype) + 2,
    )
    while k < tl.minimum(most, side.size):
        total += tl.where(k < count, _tap(at, first, k, side)[1], 0)
        k += 1
    return tl.where(total == 0, 1, total)


@jit
def _crossing(x: tl.tensor, lean: tl.constexpr, side: _Scaling, dtype: tl.constexpr) -> tl.tensor:
    """The first of the result's elements whose coordinate reaches `x`. Any error has the sign of `lean`."""
    step = tl.maximum(_step(side), 2.0**-64)
    if side.centered and side.taps > 1 and not side.antialias:
        x += 0.5
    guess, slack = x / step, (tl.abs(x) + _radius(side) + 1) / step + 1
    guess += lean * 2.0 ** (3 - side.real.fp_mantissa_width) * slack - (0.5 if side.centered else 0.0)
    return tl.minimum(tl.ceil(tl.minimum(tl.maximum(guess, 0), side.resized * 1.5)).to(dtype), side.resized)


@jit
def _readers(at: tl.tensor, side: _Scaling) -> tl.tuple:
    """Inverting the coordinates rounds, so the range is taken a little wide, and its ends are then tried."""
    middle = at.to(side.real) + (0.5 if side.antialias or side.taps == 1 else 0.0)
    first = _crossing(middle - _radius(side), -1, side, at.dtype)
    stop = _crossing(middle + _radius(side), 1, side, at.dtype)
    low, count = _span(first, side)
    first = tl.where(at == 0, 0, first + (low + count <= at).to(at.dtype))
    stop -= (_span(tl.maximum(stop - 1, 0), side)[0] > at).to(at.dtype)
    return first, tl.where(at == side.size - 1, side.resized, stop) - first


@jit
def _reader(at: tl.tensor, first: tl.tensor, k: tl.tensor, side: _Scaling) -> tl.tuple:
    reader = first + k
    low, count = _span(reader, side)
    if side.antialias:
        return reader, _tap(reader, low, at - low, side)[1], (low <= at) & (at < low + count)
    else:
        weight, reads = tl.zeros(at.shape, side.real), at < 0
        for nth in tl.static_range(side.taps):
            position, part, _ = _tap(reader, low, nth, side)
            weight, reads = weight + tl.where(position == at, part, 0.0), reads | (position == at)
        return reader, weight, reads


def _repeats(size: int, resized: int, factor: float) -> int:
    """How often the nearest element is taken, where that is the same for all. Otherwise 0."""
    fitting = (n for n in range(1, _MOST_REPEATS + 1) if factor in (0, n) and resized == n * size)
    return next(fitting, 0) if resized <= _LONGEST_REPEATED else 0


def resize(
    sizes: Sequence[int],
    resized: Sequence[int],
    factors: Sequence[float],
    transposed: bool,
    *,
    mode: str,
    align_corners: bool,
    antialias: bool,
    dtype: torch.dtype,
) -> Map:
    """A factor of 0 stands for the ratio of the sizes."""
    taps = TAPS[mode]
    if transposed and taps == 1 and all(repeats := list(map(_repeats, sizes, resized, factors))):
        sides = [pooling.Side.of(size, n, 1, 0, n) for size, n in zip(resized, repeats)]
        return pooling.sliding_mean(sides, False, False, divisor=1)  # whose taps take no search
    real = tl.float64 if dtype == torch.float64 and taps > 1 else tl.float32
    centered = mode != "nearest" and (antialias or not align_corners)
    is_copy = not antialias and (taps > 1 or len(sizes) == 2) and tuple(sizes) == tuple(resized)

    def extent(size: int, new_size: int, factor: float) -> Extent | None:
        # Eager heeds no factor where it copies, nor where an image's nearest elements keep one of its sides.
        if is_copy or (taps == 1 and size == new_size and (len(sizes) == 2 or not factor)):
            return None
        if align_corners:
            step: tuple[float, float] = (size - 1, new_size - 1) if new_size > 1 else (0, 1)
        else:
            step = (1 / factor, 1) if factor else (size, new_size)
        numerator, denominator = (integer(double_bits(each), 64) for each in step)
        side = _Scaling(size, new_size, numerator, denominator, Constant(taps), centered, antialias, real)
        widened = cdiv(taps * max(size, new_size), new_size) if antialias else taps
        reach = 2 * (size + new_size) + widened
        if not transposed:
            return Extent(
                side,
                min(widened, size) if antialias else taps,
                not antialias,
                not antialias,
                is_regular=True,
                reach=reach,
            )
        readers = min(new_size, cdiv(widened * new_size, size))
        return Extent(
            side, readers, is_bound=False, is_regular=True, cost=widened if antialias else 1, reach=reach
        )

    divisor = _total_weight if antialias else None
    rule = Rule(_readers, _reader, divisor) if transposed else Rule(_span, _tap, divisor)
    extents = tuple(map(extent, sizes, resized, factors))
    return Map(rule, "move" if taps == 1 and not transposed else "sum", extents, transposed)
