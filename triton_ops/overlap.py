"""Exact answers to whether strided layouts share memory.

Eager gives up on layouts with gaps and lets the write race. NumPy has a solver for the general
question, which needs addresses and strides but never touches the memory.
"""

import functools
from types import SimpleNamespace
from typing import Any

import numpy as np

from triton_ops.iterator import Layout
from triton_ops.sizes import pinned

_SOLVER_STEPS = 1_000_000  # the problem is NP-hard; views made by slicing need a handful
_SOLVED = 1024
_ORIGIN = 1 << 61


def _phantom(layout: Layout, itemsize: int, address: int) -> Any:
    dims = [(size, stride * itemsize) for size, stride in zip(*layout) if size != 1 and stride]
    interface = {
        "version": 3,
        "data": (_ORIGIN + address, True),
        "typestr": f"|V{itemsize}",
        "shape": tuple(size for size, _ in dims),
        "strides": tuple(stride for _, stride in dims),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def _interleave(first: Layout, first_itemsize: int, second: Layout, second_itemsize: int, gap: int) -> bool:
    """Whether they keep to different parts of each row, as two slices of a last dim do."""
    sides = [
        [(size, stride * itemsize) for size, stride in zip(*layout) if size != 1 and stride]
        for layout, itemsize in ((first, first_itemsize), (second, second_itemsize))
    ]
    for _, row in sides[0]:
        widths = [
            itemsize + sum((size - 1) * step for size, step in dims if step % row)
            for dims, itemsize in zip(sides, (first_itemsize, second_itemsize))
        ]
        if widths[0] <= gap % row <= row - widths[1]:
            return True
    return False


def may_overlap(first: Layout, first_itemsize: int, second: Layout, second_itemsize: int, gap: int) -> bool:
    """Whether two non-empty layouts share a byte when the second starts `gap` bytes after the first.

    True also where the solver runs out of steps.
    """
    problem = first, first_itemsize, second, second_itemsize, gap
    return not _interleave(*problem) and _solve(*pinned(problem))


@functools.lru_cache(maxsize=_SOLVED)
def _solve(first: Layout, first_itemsize: int, second: Layout, second_itemsize: int, gap: int) -> bool:
    arrays = _phantom(first, first_itemsize, 0), _phantom(second, second_itemsize, gap)
    try:
        return bool(np.shares_memory(*arrays, max_work=_SOLVER_STEPS))
    except np.exceptions.TooHardError:
        return True


def may_overlap_itself(layout: Layout) -> bool:
    """Whether two indices of `layout` name one element."""
    if 0 in layout.shape:
        return False
    inner = Layout((), ())
    for stride, size in sorted((stride, size) for size, stride in zip(*layout) if size > 1):
        # Two indices that differ last in this dim can be shifted so that one has coordinate 0 in it.
        rest = Layout((*inner.shape, size - 1), (*inner.strides, stride))
        if stride < inner.span and may_overlap(inner, 1, rest, 1, stride):
            return True
        inner = Layout((*inner.shape, size), rest.strides)
    return False
