"""How far a result in float64 moves when what it is computed from moves in its last place.

No computation in that precision can be expected to do better, whatever the order of its steps.
"""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from triton_ops import dtypes

_NUDGE_ULPS = 2
_DRAWS = 32  # so that at no element, even of millions, the nudges cancel in all of them
_DRAWS_AT_A_TIME = 8


@dataclass
class Nudge:
    """Moves each element of the tensors that it is given, at random. The same `draw` gives the same moves."""

    draw: int
    steps: int
    relative: float
    _count: Iterator[int] = field(default_factory=itertools.count)

    def __call__(self, x: Tensor, stored_as: torch.dtype = torch.float64) -> Tensor:
        """`stored_as` is for a value that the real computation rounds to a coarser type."""
        if not x.is_floating_point():
            return x
        x, size = x.detach().double(), max(self.relative, torch.finfo(stored_as).eps / 2)
        generator = torch.Generator(x.device).manual_seed(next(self._count) * _DRAWS + self.draw)
        moves = torch.randn(x.shape, dtype=x.dtype, device=x.device, generator=generator).mul_(size)
        step = x.addcmul(x, moves).sub_(x).nan_to_num_(0, 0, 0)  # rounded first, so that all steps are equal
        # On a GPU, a probability above 1 would trip a device-side assertion in a loss.
        step = step.where((x.abs() > 1) | (x.add(step, alpha=2).abs() <= 1), -step)
        return x.add(step, alpha=self.steps)


def explained_errors(compute: Callable[[Nudge], Tensor], dtype: torch.dtype) -> Iterator[Tensor]:
    """For each element of what `compute` gives, the error that rounding explains in a result of `dtype`.

    Each estimate takes more runs, and is no smaller than the last, so stop at the first that is enough.
    """
    relative = _NUDGE_ULPS * torch.finfo(dtypes.compute_type(dtype)).eps

    def movement(draw: int) -> Tensor:
        """From the first step to the second. The first also breaks ties, where a result may jump."""
        first, second = (compute(Nudge(draw, steps, relative)) for steps in (1, 2))
        return (second - first).abs_().nan_to_num_(0, 0)

    largest = movement(0)
    for draw in range(1, _DRAWS):
        torch.maximum(largest, movement(draw), out=largest)
        if (draw + 1) % _DRAWS_AT_A_TIME == 0:
            yield 2 * largest  # ours and eager's may be off in opposite directions
