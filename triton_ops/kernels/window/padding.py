"""The maps of the paddings that repeat the input's elements."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import triton.language as tl

from triton_ops._compat.language import jit
from triton_ops.kernels.window.maps import Extent, Map, Rule


class _Border(NamedTuple):
    padded: Any
    before: Any
    first: Any  # of the elements that are repeated. Only a circular padding leaves out those that it crops
    last: Any
    mode: Any


@jit
def _one(at: tl.tensor, side: _Border) -> tl.tuple:
    return at - side.before, tl.zeros_like(at) + 1


@jit
def _original(at: tl.tensor, first: tl.tensor, k: tl.tensor, side: _Border) -> tl.tuple:
    if side.mode == "reflect":
        position = side.last - tl.abs(side.last - tl.abs(first))
    elif side.mode == "replicate":
        position = tl.minimum(tl.maximum(first, 0), side.last)
    else:
        period = side.last - side.first + 1
        position = first + tl.where(first < side.first, period, tl.where(first > side.last, -period, 0))
    return position, 1.0, True


@jit
def _echoes(at: tl.tensor, side: _Border) -> tl.tuple:
    """Where the margins before and after would hold an element, and whether they do."""
    if side.mode == "reflect":
        early, late = side.before - at, side.before + 2 * side.last - at
        return early, late, (at > 0) & (early >= 0), (at < side.last) & (late < side.padded)
    else:
        period = side.last - side.first + 1
        early, late = at + side.before - period, at + side.before + period
        return early, late, (at <= side.last) & (early >= 0), (at >= side.first) & (late < side.padded)


@jit
def _copies(at: tl.tensor, side: _Border) -> tl.tuple:
    own = at + side.before
    if side.mode == "replicate":
        first = tl.where(at == 0, 0, tl.maximum(own, 0))
        return first, tl.where(at == side.last, side.padded, tl.minimum(own + 1, side.padded)) - first
    else:
        _, _, is_early, is_late = _echoes(at, side)
        return own, 1 + is_early.to(at.dtype) + is_late.to(at.dtype)


@jit
def _copy(at: tl.tensor, first: tl.tensor, k: tl.tensor, side: _Border) -> tl.tuple:
    if side.mode == "replicate":
        return first + k, 1.0, True
    else:
        early, late, is_early, _ = _echoes(at, side)
        nth = tl.zeros_like(at) + k
        position = tl.where(nth == 0, first, tl.where((nth == 1) & is_early, early, late))
        is_kept = (side.first <= at) & (at <= side.last)
        return position, 1.0, is_kept & (position >= 0) & (position < side.padded)


def pad(sizes: Sequence[int], margins: Sequence[tuple[int, int]], transposed: bool, mode: str) -> Map:
    def extent(size: int, sides: tuple[int, int]) -> Extent | None:
        before, after = sides
        if not (before or after):
            return None
        start, end = (max(-before, 0), max(-after, 0)) if mode == "circular" else (0, 0)
        side = _Border(size + before + after, before, start, size - 1 - end, mode)
        reach = 3 * size + abs(before) + abs(after)
        if not transposed:
            return Extent(side, 1, is_full=True, reach=reach)
        return Extent(
            side, 1 + max(before, after, 0) if mode == "replicate" else 3, is_bound=False, reach=reach
        )

    rule = Rule(_copies, _copy) if transposed else Rule(_one, _original)
    return Map(rule, "sum" if transposed else "move", tuple(map(extent, sizes, margins)), transposed)
