"""cumsum."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from triton_ops import dtypes
from triton_ops.kernels.scan import cumsum as cumsum_monoids
from triton_ops.library import Gate
from triton_ops.library.autocast import in_float32
from triton_ops.library.dtensor.rule import ShardGroup
from triton_ops.library.gate import SCAN
from triton_ops.ops.pointwise.arithmetic import add_
from triton_ops.ops.pointwise.copy import to
from triton_ops.ops.reduce import sum as sums
from triton_ops.ops.scan import formulas, reference as references
from triton_ops.ops.scan.base import OPTIONS, scan

__all__ = ["cumsum", "cumsum_"]

HAS_OPTIONS = "Has `reverse`, `exclusive` and `dim=None`."


def _sum_type(self: Tensor, dtype: torch.dtype | None) -> torch.dtype:
    if dtype == torch.bool:
        raise NotImplementedError("not implemented for a bool result")
    return dtype or dtypes.of_sum(self.dtype)


def accumulating_fields(name: str, identity: int, formula: Callable[..., Tensor]) -> dict[str, Any]:
    reference = references.cumulative(getattr(torch, name), identity)
    return {
        "schema": f"{name}(Tensor self, int? dim=None, *, ScalarType? dtype=None, {OPTIONS}) -> Tensor",
        "aten": [name],
        "differences": HAS_OPTIONS,
        "reference": reference,
        "formula": formulas.accumulating(formula, reference),
        "in_place": references.in_place(reference, f"{name}_"),
        "has_out": True,
        "result_type": _sum_type,
        "autocast": in_float32(dtype_position=2),
    }


def _cumsum_grad(
    g: Tensor, shape: torch.Size, input_dtype: torch.dtype, dim: int | None, reverse: bool, exclusive: bool
) -> Tensor:
    dtype = g.dtype if g.dtype == input_dtype else torch.promote_types(input_dtype, g.dtype)
    return cumsum(g, dim, dtype=dtype, reverse=not reverse, exclusive=exclusive).view(shape)


def _cumsum_tangent(t: Tensor, dim: int | None, reverse: bool, exclusive: bool) -> Tensor:
    return cumsum(t, dim, reverse=reverse, exclusive=exclusive)


def _cumsum_over_shards(
    group: ShardGroup, self: Tensor, *, dim: int | None, dtype: torch.dtype | None, **options: bool
) -> Tensor:
    """Each shard's scan, and the totals of those before it."""
    result = _sum_type(self, dtype)
    wide = dtypes.of_partial_sum(result)
    self = to(self, result) if wide != result else self
    total = sums.sum(self, dim or 0, True, dtype=wide)
    before = group.own(cumsum(group.stacked(total), 0, reverse=options["reverse"], exclusive=True))
    return to(add_(_cumsum(self, dim=dim, dtype=wide, **options), before), result)


_cumsum = scan(
    monoid=cumsum_monoids.total,
    gate=Gate(SCAN, exact_on_whole_numbers=True),
    exchange=_cumsum_over_shards,
    grads=(_cumsum_grad,),
    tangents=(_cumsum_tangent,),
    **accumulating_fields("cumsum", 0, formulas.cumsum),
)


def cumsum(
    input: Tensor,
    dim: int | None = None,
    *,
    dtype: torch.dtype | None = None,
    reverse: bool = False,
    exclusive: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """Running sums, as `torch.cumsum`.

    `dim=None` scans the flattened tensor, `reverse` starts from the end, and `exclusive` leaves each
    element out of its own sum.
    """
    return _cumsum(input, dim=dim, dtype=dtype, reverse=reverse, exclusive=exclusive, out=out)


def cumsum_(
    input: Tensor,
    dim: int,
    *,
    dtype: torch.dtype | None = None,
    reverse: bool = False,
    exclusive: bool = False,
) -> Tensor:
    """`cumsum`, written into `input`."""
    return _cumsum.in_place(input, dim=dim, dtype=dtype, reverse=reverse, exclusive=exclusive)
