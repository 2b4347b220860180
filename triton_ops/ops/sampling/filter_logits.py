"""filter_logits."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from triton_ops.library import Gate, Output, Outs, Values, register
from triton_ops.library.derivatives import PerOperand
from triton_ops.library.gate import EXACT
from triton_ops.library.op import contiguous_layout
from triton_ops.ops.pointwise.comparison import eq
from triton_ops.ops.pointwise.where import masked_fill
from triton_ops.ops.sampling.base import (
    DOMAINS,
    FILTERS,
    ROUNDING,
    Option,
    SamplingOp,
    arranged,
    kept_by_sorting,
    named_options,
    schema_of,
)

__all__ = ["filter_logits"]


class _Filter(SamplingOp):
    def meta(self, values: Values, outs: Outs) -> tuple[Output, ...]:
        return (Output(contiguous_layout(values[0].shape), values[0].dtype, self.check(values)),)


def _formula(x: Tensor, *tensors: Option, **numbers: Any) -> Tensor:
    stays = kept_by_sorting(x, named_options(FILTERS, tensors, numbers)) | x.isnan().any(-1, keepdim=True)
    return torch.where(stays & (x != -math.inf), x, -math.inf).contiguous()


def _apart_from_the_edge(
    function: Callable[..., Tensor], /, x: Tensor, *tensors: Option, **named: Any
) -> Tensor:
    """For the gate: tokens that rounding may keep or drop count as kept."""

    options = named_options(FILTERS, tensors, named)
    is_open = kept_by_sorting(x, options, ROUNDING) != kept_by_sorting(x, options, -ROUNDING)
    return torch.where(is_open.contiguous(), x.contiguous(), function(x, *tensors, **named))


def _where_kept(g: Tensor, out: Tensor) -> Tensor:
    return masked_fill(g, eq(out, -math.inf), 0)


_filter_logits = register(
    _Filter(
        schema=f"filter_logits(Tensor self, {schema_of(FILTERS)}) -> Tensor",
        aten=(),
        autocast=None,
        gate=Gate(EXACT, DOMAINS, accumulates=True, around_both=_apart_from_the_edge),
        differences="Not in torch.",
        formula=_formula,
        derivatives=PerOperand(*[(_where_kept, None, None, None)] * 2),
    )
)


def filter_logits(
    logits: Tensor, *, top_k: int | Tensor | None = None, top_p: Option = None, min_p: Option = None
) -> Tensor:
    """`logits` with -inf for the tokens along the last dim that `top_k`, `top_p` and `min_p` exclude in turn.

    Each option is a number, or a tensor with a value for each row. At least one token stays, and ties go to
    the lowest index.
    """
    tensors, numbers = arranged("filter_logits", top_k=top_k, top_p=top_p, min_p=min_p)
    return _filter_logits(logits, *tensors, **numbers)
