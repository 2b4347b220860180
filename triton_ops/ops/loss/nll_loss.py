"""nll_loss."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from triton_ops import iterator
from triton_ops.library import Aten, Output, Outs, Values, register
from triton_ops.library.aten import MIXED_TYPES, Named
from triton_ops.library.decomposition import by_formula
from triton_ops.library.derivatives import Derivatives, Gradients, Saved, Tensors
from triton_ops.library.dtensor.rule import ShardGroup
from triton_ops.library.op import contiguous_layout
from triton_ops.library.register import READS_AUTOCAST, register_composite
from triton_ops.ops.loss import formulas
from triton_ops.ops.loss.base import (
    OF_A_PART,
    OPERANDS,
    OPTIONS,
    REDUCTIONS,
    LossOp,
    as_in_eager,
    gate_of,
    loss_from,
    loss_type,
    reduction_of,
)
from triton_ops.ops.loss.formulas import result_type, sample_shape
from triton_ops.ops.normalize.base import check_floats

__all__ = ["nll_loss"]


class _Forward(LossOp):
    def meta(self, values: Values, outs: Outs) -> tuple[Output, ...]:
        device, ((x, *labels), params) = self.check(values, outs), self.split(values)
        types = params["dtype"] or result_type(x, *labels), params["total_dtype"] or torch.float64
        check_floats(*(torch.empty(0, dtype=each, device="meta") for each in types))
        layout = contiguous_layout(sample_shape(x) if params["reduction"] == "none" else ())
        return Output(layout, types[0], device), Output(iterator.SCALAR, types[1], device)

    def over_shards(self, group: ShardGroup, *shards: Tensor, **params: Any) -> Any:
        """One rank has each sample's target, and the others add 0."""
        return tuple(map(group.total, forward(*shards, **params)))


class _Backward(LossOp):
    """It reads only the shape and the dtype of its first operand."""

    def meta(self, values: Values, outs: Outs) -> tuple[Output, ...]:
        return (Output(contiguous_layout(values[0].shape), values[0].dtype, self.check(values, outs)),)


class _Derivatives(Derivatives):
    def needs(self, operand: int, forward: bool) -> Sequence[str]:
        return "operands", "total", "reduction", "ignore_index", "dtype", "total_dtype", "classes", "first"

    def backward(self, gradients: Tensors, saved: Saved, wanted: Sequence[bool]) -> Gradients:
        if (g := gradients[0]) is None:
            return [None] * len(wanted)
        x, target, weight = saved["operands"]
        if wanted[2]:
            return by_formula(forward.op, saved, g, wanted)
        params = {name: saved[name] for name in ("reduction", "ignore_index")}
        return _backward(x.detach(), target, weight, g, saved["total"].detach(), **params), None, None


def _from_aten(ranks: Sequence[int], named: Named) -> Named | str:
    x, target = named["self"], named["target"]
    if x.ndim not in ranks or named["reduction"] not in range(len(REDUCTIONS)) or target.dtype != torch.int64:
        return "an option that eager takes only in some cases"
    if any(each is not None and each.dtype != x.dtype for each in map(named.get, ("weight", "grad_output"))):
        return MIXED_TYPES
    reduction = REDUCTIONS[named["reduction"]]
    reduction = "sum" if x.ndim == 1 and reduction == "none" else reduction  # which gives a total weight too
    return named | {"reduction": reduction, "total_dtype": x.dtype, "total": named.get("total_weight")}


def _functional(
    x: Tensor, target: Tensor, weight: Tensor | None = None, reduction: str = "mean", ignore_index: int = -100
) -> Tensor:
    return as_in_eager(functional.nll_loss, x, target, weight, reduction=reduction, ignore_index=ignore_index)


def _in_eager(x: Tensor, target: Tensor, weight: Tensor | None, **params: Any) -> tuple[Tensor, ...]:
    loss, total = formulas.nll_loss(x, target, weight, **params)
    if params.get("classes") is None:
        options = {name: params.get(name) for name in ("reduction", "ignore_index", "dtype")}
        loss = as_in_eager(functional.nll_loss, x, target, weight, **options)
    return loss, total


_ADAPTERS = {
    "nll_loss": functools.partial(_from_aten, (1, 2)),
    "nll_loss2d": functools.partial(_from_aten, (4,)),
}

forward = register(
    _Forward(
        schema=f"_nll_loss({OPERANDS}, *, {OPTIONS}, ScalarType? dtype=None, ScalarType? total_dtype=None, "
        f"{OF_A_PART}) -> (Tensor out, Tensor total)",
        public_name="nll_loss",
        normalizes=False,
        aten=[Aten(f"{name}_forward", adapt) for name, adapt in _ADAPTERS.items()],
        autocast=None,
        gate=gate_of(replayable=lambda named: named.get("classes") is None),
        differences="The weights may have any float type.",
        formula=formulas.nll_loss,
        reference=_in_eager,
        derivatives=_Derivatives(),
    )
)
_backward = register(
    _Backward(
        schema=f"_nll_loss_backward({OPERANDS}, Tensor grad_output, Tensor total, *, {OPTIONS}, {OF_A_PART})"
        " -> Tensor",
        normalizes=False,
        aten=[Aten(f"{name}_backward", adapt) for name, adapt in _ADAPTERS.items()],
        autocast=None,
        gate=gate_of(replayable=lambda named: named.get("classes") is None),
        formula=formulas.nll_loss_gradient,
    )
)


def _apply(
    x: Tensor, target: Tensor, weight: Tensor | None = None, reduction: str = "mean", ignore_index: int = -100
) -> Tensor:
    return loss_from(
        forward,
        x,
        target,
        weight,
        reduction=reduction,
        dtype=loss_type(x, target, weight),
        ignore_index=ignore_index,
    )


_nll_loss = register_composite(
    f"nll_loss({OPERANDS}=None, {OPTIONS}) -> Tensor",
    _apply,
    autocast=None,
    also_at=READS_AUTOCAST,
    eager=_functional,
)


def nll_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """The negated log-probabilities of the targets, as `torch.nn.functional.nll_loss`."""
    reduction = reduction_of(size_average, reduce, reduction)
    return _nll_loss((input, target, weight), input, target, weight, reduction, ignore_index)
