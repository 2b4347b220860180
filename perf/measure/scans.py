"""The error of cumsum against float64, beside eager's, with the times."""

import functools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

import triton_ops
from triton_ops import dtypes
from triton_ops.testing.timing import device_microseconds

PIECE = 1 << 27
_SHAPES = [(2 * 10**power,) for power in range(5, 10)] + [(200_000, 100)]


def exact_cumsum(x: Tensor) -> Iterator[Tensor]:
    """Along the first dim, in float64, piece by piece."""
    carry: Tensor | int = 0
    for piece in x.split(PIECE):
        sums = piece.cumsum(0, dtype=torch.float64).add_(carry)
        carry = sums[-1].clone()
        yield sums


def relative_error(pairs: Iterable[tuple[Tensor, Tensor]]) -> float:
    """The largest error over the largest exact value."""
    errors, sizes = zip(
        *(((ours - exact).abs().max().item(), exact.abs().max().item()) for ours, exact in pairs)
    )
    return float(max(errors) / max(sizes))


def cumsum_errors() -> list[dict[str, Any]]:
    rows = []
    for dtype in (torch.float32, torch.bfloat16):
        for shape in _SHAPES:
            torch.manual_seed(0)
            x = torch.randn(shape, device="cuda", dtype=dtype)
            row: dict[str, Any] = {"shape": shape, "dtype": dtypes.short_name(dtype)}
            for name, cumsum in (("ours", triton_ops.cumsum), ("eager", torch.cumsum)):
                call = functools.partial(cumsum, x, 0)
                error = relative_error(zip(call().split(PIECE), exact_cumsum(x)))
                row[name] = {"error": error, "us": device_microseconds(call)}
            rows.append(row)
    return rows
