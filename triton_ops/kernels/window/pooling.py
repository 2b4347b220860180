"""The maps of pooling: windows that slide, and adaptive ones that share out a dim."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import triton.language as tl

from triton_ops._compat.language import jit
from triton_ops.kernels.window.maps import Combine, Extent, Map, Rule, constant_if_small
from triton_ops.sizes import cdiv


class Side(NamedTuple):
    """Sliding windows along one dim."""

    size: Any
    taps: Any
    dilation: Any
    padding: Any
    step: Any
    windows: Any

    @staticmethod
    def of(size: int, taps: int, dilation: int, padding: int, step: int, ceil_mode: bool = False) -> "Side":
        """With `ceil_mode` a last window may overhang, as long as it starts before the padding."""
        room = size + 2 * padding - dilation * (taps - 1) - 1
        windows = (room + step - 1 if ceil_mode else room) // step + 1
        if ceil_mode and (windows - 1) * step >= size + padding:
            windows -= 1
        return Side(size, taps, dilation, padding, step, windows)

    @property
    def width(self) -> int:
        return self.dilation * (self.taps - 1) + 1

    @property
    def overhang(self) -> int:
        """Of the last window, beyond the input."""
        return (self.windows - 1) * self.step + self.width - self.padding - self.size


@jit
def _window(at: tl.tensor, side: Side) -> tl.tuple:
    """Without the taps in the padding."""
    start = at * side.step - side.padding
    skipped = (tl.maximum(-start, 0) + (side.dilation - 1)) // side.dilation
    first = start + skipped * side.dilation
    return first, tl.minimum(-skipped + side.taps, (side.size - first + (side.dilation - 1)) // side.dilation)


@jit
def _dilated_tap(at: tl.tensor, first: tl.tensor, k: tl.tensor, side: Side) -> tl.tuple:
    return first + k * side.dilation, 1.0, True


@jit
def _windows_over(at: tl.tensor, side: Side) -> tl.tuple:
    """Also those whose dilation skips the position. Only a maximum has one, and it checks the place."""
    padded = at + side.padding
    first = tl.maximum(padded - side.dilation * (side.taps - 1) + (side.step - 1), 0) // side.step
    return first, tl.minimum(padded // side.step + 1, side.windows) - first


@jit
def _next_tap(at: tl.tensor, first: tl.tensor, k: tl.tensor, side: tl.tuple) -> tl.tuple:
    return first + k, 1.0, True


@jit
def _taps_inside(at: tl.tensor, side: Side) -> tl.tensor:
    return _window(at, side)[1]


@jit
def _taps_with_padding(at: tl.tensor, side: Side) -> tl.tensor:
    return tl.minimum(side.size + 2 * side.padding - at * side.step, side.taps)


def _sliding_extent(side: Side, transposed: bool) -> Extent | None:
    if side.taps == side.step == 1:
        return None
    taps = cdiv(side.width, side.step) if transposed else side.taps
    if transposed:
        is_full = side.width == side.step and side.overhang >= 0
    else:
        is_full = not side.padding and side.overhang <= 0
    reach = 2 * (side.size + side.padding + side.step + side.width)
    small = {name: constant_if_small(getattr(side, name)) for name in ("taps", "dilation", "padding", "step")}
    return Extent(
        side._replace(**small), taps, is_full=is_full, is_regular=side.taps <= side.size, reach=reach
    )


def _sliding(sides: Sequence[Side], combine: Combine, transposed: bool, divisor: Any = None) -> Map:
    rule = Rule(_windows_over, _next_tap, divisor) if transposed else Rule(_window, _dilated_tap, divisor)
    return Map(rule, combine, tuple(_sliding_extent(side, transposed) for side in sides), transposed)


def sliding_max(sides: Sequence[Side], transposed: bool) -> Map:
    return _sliding(sides, "select" if transposed else "max", transposed)


def sliding_mean(sides: Sequence[Side], transposed: bool, counts_padding: bool, divisor: int | None) -> Map:
    def is_whole(side: Side) -> bool:
        return side.overhang <= side.padding and (counts_padding or not side.padding)

    if divisor is None and not all(map(is_whole, sides)):
        return _sliding(sides, "sum", transposed, _taps_with_padding if counts_padding else _taps_inside)
    return _sliding(sides, "sum", transposed)._replace(divisor=divisor or math.prod(x.taps for x in sides))


class _Shares(NamedTuple):
    size: Any
    windows: Any


@jit
def _overlapping(at: tl.tensor, parts: tl.tensor, others: tl.tensor) -> tl.tuple:
    """A line is cut evenly in two ways. Those of the `others` that overlap one of the `parts`."""
    first = at * others // parts
    return first, ((at + 1) * others + (parts - 1)) // parts - first


@jit
def _share(at: tl.tensor, side: _Shares) -> tl.tuple:
    return _overlapping(at, side.windows, side.size)


@jit
def _shares_over(at: tl.tensor, side: _Shares) -> tl.tuple:
    return _overlapping(at, side.size, side.windows)


@jit
def _share_length(at: tl.tensor, side: _Shares) -> tl.tensor:
    return _share(at, side)[1]


def adaptive(sizes: Sequence[int], windows: Sequence[int], transposed: bool, *, is_max: bool) -> Map:
    def extent(size: int, count: int) -> Extent | None:
        if size == count:
            return None
        parts, others = (size, count) if transposed else (count, size)
        taps = max(1, cdiv(others, parts) + (others % parts != 0))
        return Extent(_Shares(size, count), taps, is_bound=False, reach=(size + 1) * (count + 1))

    rule = Rule(_shares_over if transposed else _share, _next_tap, None if is_max else _share_length)
    combine: Combine = "sum" if not is_max else "select" if transposed else "max"
    return Map(rule, combine, tuple(map(extent, sizes, windows)), transposed)
