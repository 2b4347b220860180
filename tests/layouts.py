"""Hypothesis strategies for layouts, and tensors that sit between guard bands."""

from typing import NamedTuple

import torch
from helpers import DEVICE, rand
from hypothesis import strategies as st

GUARD = 64
SIZES = (1, 1, 2, 3, 4, 5, 8, 16, 33, 40, 67)


class View(NamedTuple):
    shape: tuple
    strides: tuple
    offset: int

    @property
    def end(self):
        return (
            self.offset + 1 + sum(max(size - 1, 0) * stride for size, stride in zip(self.shape, self.strides))
        )

    def random(self, dtype):
        """A view into a buffer that goes on for a while on both sides."""
        return self.within(rand(self.end + 2 * GUARD, dtype=dtype))

    def within(self, buffer):
        return buffer.as_strided(self.shape, self.strides, GUARD + self.offset)

    def empty(self, dtype=torch.float32):
        return self.within(torch.empty(self.end + GUARD, dtype=dtype, device=DEVICE))


@st.composite
def shapes(draw, sizes=SIZES, most=6000):
    shape, count = [], 1
    for _ in range(draw(st.sampled_from([2, 3, 4, 2, 3, 5, 1, 0]))):
        shape.append(draw(st.sampled_from([size for size in sizes if size * count <= most])))
        count *= max(shape[-1], 1)
    return tuple(draw(st.permutations(shape)))


@st.composite
def views(draw, shape, broadcast=True):
    """Permuted, stepped, padded and offset. With `broadcast`, also with dims dropped, cut to 1 or expanded."""
    shape, strides = list(shape), [0] * len(shape)
    gaps = draw(st.booleans())
    step = 1
    for dim in draw(st.permutations(range(len(shape)))):
        kind = draw(st.sampled_from(["whole"] * 5 + ["one", "expanded"])) if broadcast else "whole"
        if kind == "one":
            shape[dim] = 1
        if kind != "expanded":
            strides[dim] = step * (draw(st.sampled_from([1, 1, 2])) if gaps else 1)
            step = strides[dim] * (max(shape[dim], 1) + (draw(st.sampled_from([0, 0, 1, 8])) if gaps else 0))
    dropped = draw(st.sampled_from([0, 0, 0, 0, 1, len(shape)])) if broadcast else 0
    return View(tuple(shape[dropped:]), tuple(strides[dropped:]), draw(st.sampled_from([0, 0, 0, 1, 16])))
