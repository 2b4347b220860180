"""Random shapes, layouts and dtypes for the calls of the sweep."""

import itertools
import math
import random
from collections.abc import Sequence
from typing import Any

import torch

from triton_ops import dtypes, iterator
from triton_ops.iterator import Ints
from triton_ops.testing import View
from triton_ops.testing.recorded.calls import TensorSpec

Made = tuple[Any, ...]
"""The op, and its positional arguments."""

USUAL = (torch.float32, torch.bfloat16) * 3 + (torch.float16,) * 2 + (torch.float64,)
ANY = USUAL * 2 + (*dtypes.INTEGERS, torch.bool)


def _prime_from(least: int) -> int:
    return next(n for n in itertools.count(least) if all(n % k for k in range(2, math.isqrt(n) + 1)))


def dense(dtype: torch.dtype, *shape: int) -> TensorSpec:
    return TensorSpec(View(shape, iterator.contiguous_strides(shape)), dtype)


class Draw:
    """The random choices of one call. `scale` stretches one dim, and changes no other choice."""

    def __init__(self, seed: int, size: float, scale: int) -> None:
        self.rng, self._bytes, self._scale = random.Random(seed), size, scale
        self.pick = self.rng.choice

    def happens(self, chance: float) -> bool:
        return self.rng.random() < chance

    def _near(self, size: float) -> int:
        """Aligned, prime, or as it comes."""
        kind, whole = self.pick(("aligned", "aligned", "prime", "any")), max(2, round(size))
        unit = 64 if whole > 256 else 8 if whole > 8 else 2
        return {"aligned": -(-whole // unit) * unit, "prime": _prime_from(whole), "any": whole}[kind]

    def shape(
        self, dtype: torch.dtype, tensors: float, ranks: Sequence[int] = (1, 2, 2, 2, 3, 3, 3, 4, 4, 5, 6)
    ) -> Ints:
        """So that this many `tensors` of it make the call's bytes."""
        count, weights = (
            self._bytes / tensors / dtype.itemsize,
            [self.rng.random() for _ in range(self.pick(ranks))],
        )
        sizes = [self._near(count ** (weight / sum(weights))) for weight in sorted(weights)[:-1]]
        sizes.append(self._scale * self._near(count / math.prod(sizes)))
        return tuple(self.rng.sample(sizes, len(sizes)))

    def tensor(self, shape: Sequence[int], dtype: torch.dtype) -> TensorSpec:
        """Contiguous in four cases of ten. Otherwise permuted, sliced, stepped or unaligned, or several."""
        order, dims = iterator.row_major(len(shape)), range(len(shape))
        order = tuple(self.rng.sample(order, len(order))) if self.happens(0.35) else order
        sliced, stepped = (
            self.pick(dims) if dims and self.happens(chance) else None for chance in (0.2, 0.1)
        )
        strides, step, margin = [0] * len(shape), 1, self.pick((1, 8, 64))
        for dim in order:
            strides[dim] = step * (2 if dim == stepped else 1)
            step = strides[dim] * (shape[dim] + (min(margin, shape[dim]) if dim == sliced else 0))
        offset = self.pick((1, 3))
        return TensorSpec(View(tuple(shape), tuple(strides), offset if self.happens(0.12) else 0), dtype)

    def image(self, dtype: torch.dtype, tensors: float, planes_only: bool = False) -> TensorSpec:
        """A batch of them. In a third of the cases it is channels last."""
        channels, side = self._near(3 * 400 ** self.rng.random()), self._near(7 * 70 ** self.rng.random())
        height, width = side, side if self.happens(0.7) else self._near(side * 1.5)
        batch = self._scale * max(
            1, round(self._bytes / tensors / dtype.itemsize / channels / height / width)
        )
        shape, plane = (batch, channels, height, width), height * width
        if planes_only:
            return dense(dtype, *shape)
        pixels = TensorSpec(View(shape, (plane * channels, 1, width * channels, channels)), dtype)
        return pixels if self.happens(1 / 3) else self.tensor(shape, dtype)

    def beside(self, shape: Ints, dtype: torch.dtype) -> TensorSpec:
        """A further operand, which is broadcast in half of the cases."""
        broadcast = self.happens(0.5)
        return self.tensor([1 if broadcast and self.happens(0.5) else size for size in shape], dtype)

    def dim(self, shape: Sequence[int]) -> int:
        return len(shape) - 1 if self.happens(0.4) else self.rng.randrange(len(shape))

    def dims(self, shape: Sequence[int]) -> Ints:
        several = sorted(self.rng.sample(range(len(shape)), self.rng.randint(1, len(shape))))
        return tuple(several) if self.happens(0.4) else (self.dim(shape),)
