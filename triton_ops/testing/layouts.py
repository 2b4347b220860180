"""Seeded shapes and layouts, and tensors that sit between guard bands."""

import math
import random
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from triton_ops._compat import language
from triton_ops.iterator import Ints, Layout
from triton_ops.runtime.executor import POISON

DEVICE = "cpu" if language.INTERPRETING else "cuda"
"""Where our kernels run in this process."""

GUARD = 64
SIZES = (1, 1, 2, 3, 4, 5, 8, 16, 33, 40, 67)


def random_values(
    shape: Sequence[int],
    dtype: torch.dtype,
    device: str | torch.device = DEVICE,
    generator: torch.Generator | None = None,
) -> Tensor:
    """Never near 0 unless bool, so that anything can be a divisor."""
    if dtype == torch.bool:
        return torch.rand(shape, device=device, generator=generator) < 0.5
    if dtype.is_floating_point:
        wide = torch.promote_types(dtype, torch.float32)
        values = torch.randn(shape, device=device, dtype=wide, generator=generator)
        return (values + torch.full_like(values, 0.25).copysign_(values)).to(dtype)
    values = torch.randint(1, 100, shape, device=device, dtype=dtype, generator=generator)
    if not dtype.is_signed:
        return values
    return values.where(random_values(shape, torch.bool, device, generator), -values)


class View(NamedTuple):
    """A layout in a buffer that goes on for 64 elements on both sides. All figures count elements."""

    shape: Ints
    strides: Ints
    offset: int = 0

    @property
    def end(self) -> int:
        return self.offset + Layout(self.shape, self.strides).span

    def within(self, buffer: Tensor) -> Tensor:
        return buffer.as_strided(self.shape, self.strides, GUARD + self.offset)

    def random(self, dtype: torch.dtype = torch.float32, device: str | torch.device = DEVICE) -> Tensor:
        """From torch's global generator. The gaps and the guard bands are random too."""
        return self.within(random_values([self.end + 2 * GUARD], dtype, device))


def random_shape(rng: random.Random, sizes: Sequence[int] = SIZES, most: int = 6000) -> Ints:
    """Of rank 0 to 5, from these `sizes`, with at `most` so many elements."""
    shape, count = [], 1
    for _ in range(rng.choice([2, 3, 4, 2, 3, 5, 1, 0])):
        shape.append(rng.choice([size for size in sizes if size * count <= most] or [1]))
        count *= max(shape[-1], 1)
    return tuple(rng.sample(shape, len(shape)))


def random_view(rng: random.Random, shape: Sequence[int], broadcast: bool = True) -> View:
    """Permuted, stepped, padded and offset. With `broadcast`, dims are also dropped, cut to 1 or expanded."""
    sizes, strides = list(shape), [0] * len(shape)
    gaps, step = rng.random() < 0.5, 1
    for dim in rng.sample(range(len(sizes)), len(sizes)):
        kind = rng.choice(["whole"] * 5 + ["one", "expanded"]) if broadcast else "whole"
        if kind == "one":
            sizes[dim] = 1
        if kind != "expanded":
            strides[dim] = step * (rng.choice([1, 1, 2]) if gaps else 1)
            step = strides[dim] * (max(sizes[dim], 1) + (rng.choice([0, 0, 1, 8]) if gaps else 0))
    dropped = rng.choice([0, 0, 0, 0, 1, len(sizes)]) if broadcast else 0
    return View(tuple(sizes[dropped:]), tuple(strides[dropped:]), rng.choice([0, 0, 0, 1, 16]))


def distinct_shape(shape: Sequence[int], strides: Sequence[int]) -> Ints:
    """Without the repeats along expanded dims."""
    return tuple(size if stride else min(size, 1) for size, stride in zip(shape, strides))


def distinct_part(x: Tensor) -> Tensor:
    return x.as_strided(distinct_shape(x.shape, x.stride()), x.stride())


class Guarded:
    """A new tensor with poison in its gaps and around it. Of the offset, only the alignment is kept."""

    def __init__(self, values: Tensor, view: View) -> None:
        """`values` have the distinct shape."""
        view = view._replace(offset=view.offset % GUARD)
        self._buffer = values.new_empty(view.end + 2 * GUARD)
        # A few elements far apart cost address space only, as long as the rest stays untouched.
        self._is_poisoned = view.end <= 64 * math.prod(values.shape) + (1 << 20)
        if self._is_poisoned:
            self._buffer.fill_(POISON)
        self.tensor = view.within(self._buffer).detach()
        distinct_part(self.tensor).copy_(values)

    @classmethod
    def copy_of(cls, x: Tensor) -> "Guarded":
        return cls(distinct_part(x.detach()), View(tuple(x.shape), x.stride(), int(x.storage_offset())))

    def is_intact_around(self) -> bool:
        if not self._is_poisoned:
            return True
        untouched = self._buffer == self._buffer.new_full((), POISON)
        inside = self.tensor.shape, self.tensor.stride(), self.tensor.storage_offset()
        untouched.as_strided(*inside).fill_(True)
        return bool(untouched.all())
