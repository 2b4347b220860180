"""Exact answers to whether strided layouts share memory.

Eager gives up on layouts with gaps and lets the write race. NumPy has a solver for the general
question, which needs addresses and strides but never touches the memory.
"""

import functools
from types import SimpleNamespace
from typing import Any

import numpy as np

from triton_ops.iterator import CACHED_PLANS, Layout

_SOLVER_STEPS = 1_000_000  # the problem is NP-hard; views made by slicing need a handful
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


@functools.lru_cache(maxsize=CACHED_PLANS)
def may_overlap(first: Layout, first_itemsize: int, second: Layout, second_itemsize: int, gap: int) -> bool:
    """Whether two non-empty layouts share a byte when the second starts `gap` bytes after the first.

    True also where the solver runs out of steps.
    """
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
