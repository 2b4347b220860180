"""For the families' vmap rules."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from triton_ops.library.op import Values


def batch_first(operands: Values, samples: Values, batch_dims: Sequence[int | None]) -> list[Any]:
    """The operands with their batch dims first, and with the rest lined up to broadcast as the samples do."""
    rank = max(sample.ndim for sample in samples if isinstance(sample, Tensor))
    return [
        x if dim is None else x.movedim(dim, 0)[(slice(None), *[None] * (rank - sample.ndim))]
        for x, sample, dim in zip(operands, samples, batch_dims)
    ]


def batch_first_in_all(operands: Values, batch_dims: Sequence[int | None]) -> list[Any]:
    """The operands with their batch dims first. Tensors without one are expanded."""
    size = next(x.shape[dim] for x, dim in zip(operands, batch_dims) if dim is not None)
    return [
        x.movedim(dim, 0) if dim is not None else x.expand(size, *x.shape) if isinstance(x, Tensor) else x
        for x, dim in zip(operands, batch_dims)
    ]
