"""cross_entropy."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from triton_ops import iterator, reporting
from triton_ops._compat.autograd import has_saved_tensors_hooks
from triton_ops.iterator import Layout
from triton_ops.library import Aten, Output, Outs, Values, register
from triton_ops.library.aten import MIXED_TYPES, Named
from triton_ops.library.autocast import is_autocast
from triton_ops.library.checks import check_dtype
from triton_ops.library.decomposition import by_formula
from triton_ops.library.derivatives import Derivatives, Gradients, Saved, Tensors, is_last_derivative
from triton_ops.library.dtensor.rule import ShardGroup
from triton_ops.library.op import contiguous_layout, layout_of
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
    only_the_loss,
    reduction_of,
)
from triton_ops.ops.loss.formulas import parts_of, result_type, sample_shape
from triton_ops.ops.normalize.base import check_floats, check_shape, widest
from triton_ops.runtime.variant import BuildError

__all__ = ["cross_entropy"]

SMOOTHING_AND_CAP = "float label_smoothing=0., float softcap=0."
SHARED_PARAMS = ("reduction", "ignore_index", "label_smoothing", "softcap")
_LEAST_ROUTED = 1 << 24
_MOST_COUNTED_IN_FLOAT16 = 1 << 11  # aten keeps the total weight in the logits' type


class _Forward(LossOp):
    def meta(self, values: Values, outs: Outs) -> tuple[Output, ...]:
        device, ((x, target, weight), params) = self.check(values, outs), self.split(values)
        check_floats(
            torch.empty(0, dtype=(dtype := params["dtype"] or result_type(x, target, weight)), device="meta")
        )
        stats = contiguous_layout((formulas.saved_parts(target, weight, params), *sample_shape(x)))
        return (
            Output(
                contiguous_layout(sample_shape(x) if params["reduction"] == "none" else ()), dtype, device
            ),
            Output(iterator.SCALAR, torch.float64, device),
            Output(stats, widest(x, target, weight), device),
        )

    def loses_to_eager(self, values: Values) -> bool:
        """Our derivative runs in Python. A sum has the whole batch in it, so that may have a say."""
        (x, *_), params = self.split(values)
        overflows = x.dtype == torch.float16 and math.prod(sample_shape(x)) > _MOST_COUNTED_IN_FLOAT16
        return params["reduction"] != "none" and x.numel() < _LEAST_ROUTED and not overflows

    def over_shards(self, group: ShardGroup, *shards: Tensor, **params: Any) -> Any:
        """The ranks exchange a state for each sample, and no logits."""
        _, total, stats = forward(*shards, **params | {"reduction": "sum", "saves": True})
        (_, target, weight), state = shards, formulas.joined(group.stacked(stats))
        is_soft = target.is_floating_point()
        halves = formulas.half_losses(state, is_soft, is_soft or params["label_smoothing"] > 0)
        if not is_soft:
            halves = halves.where(target.long().reshape(halves.shape) != params["ignore_index"], 0)
        out, total = formulas.reduced(halves, total if is_soft else group.total(total), params["reduction"])
        parts = parts_of(target, weight, params["label_smoothing"]) if params["saves"] else 0
        return out.to(params["dtype"] or result_type(*shards)), total, torch.stack(state)[:parts]


class _Backward(LossOp):
    def meta(self, values: Values, outs: Outs) -> tuple[Output, ...]:
        device, (x, target, weight, _, _, stats) = self.check(values, outs), self.split(values)[0]
        parts = parts_of(target, weight, self.split(values)[1]["label_smoothing"])
        check_shape("the statistics", stats, (parts, *sample_shape(x)))
        for out in outs:
            check_dtype("out", out, x.dtype)
        return (Output(Layout(tuple(x.shape), iterator.preserved_strides(layout_of(x))), x.dtype, device),)


class _Derivatives(Derivatives):
    if_overwritten = (
        "triton_ops's cross_entropy saves the logits and the target. Clone what you overwrite, or, "
        'if the call was routed, pass exclude="cross_entropy" to enable().'
    )

    def needs(self, operand: int, forward: bool) -> Sequence[str]:
        return "operands", "total", "stats", *SHARED_PARAMS, "dtype", "saves", "classes", "first"

    def backward(self, gradients: Tensors, saved: Saved, wanted: Sequence[bool]) -> Gradients:
        g, operands = gradients[0], saved["operands"]
        if g is None:
            return [None] * len(wanted)
        if not (wanted[0] and is_last_derivative(g, operands[0])):
            return by_formula(forward.op, saved, g, wanted)
        params = {name: saved[name] for name in SHARED_PARAMS}
        stats = saved["stats"] if saved["saves"] else forward(*operands, **params)[2]
        values = *operands, g, saved["total"], stats
        try:
            of_logits = backward(*values, **params)
        except BuildError:  # a routed model must still run, and aten cannot take over from here
            reporting.count_fallback("cross_entropy", "our kernel could not be built", values)
            of_logits = formulas.cross_entropy_gradient(*values, **params)
        return [of_logits, *by_formula(forward.op, saved, g, [False, *wanted[1:]])[1:]]


def _from_aten(named: Named) -> Named | str:
    x, target, weight = named["self"], named["target"], named["weight"]
    if named["reduction"] not in range(len(REDUCTIONS)) or target.dtype == torch.uint8:
        return "an option that eager takes only in some cases"
    if weight is not None and weight.dtype != x.dtype and not target.is_floating_point():
        if not (is_autocast(x) and is_autocast(weight)):
            return MIXED_TYPES
    return named | {
        "reduction": REDUCTIONS[named["reduction"]],
        "dtype": loss_type(x, target, weight),
        "saves": False,
    }


def _recorded(self: Tensor, target: Tensor, weight: Tensor | None, **params: Any) -> Tensor | None:
    """Under a checkpoint's hooks, a recomputation must save the same tensors even if it is not routed."""
    labels = (target,) if weight is None else (target, weight)
    if any(x.requires_grad or x.is_inference() for x in labels) or has_saved_tensors_hooks():
        return None
    return forward(self, target, weight, **params | {"saves": True})[0]


def _in_eager(x: Tensor, target: Tensor, weight: Tensor | None, **params: Any) -> tuple[Tensor, ...]:
    """The other outputs are the formula's."""
    if params.get("classes") is not None or params["softcap"]:
        return formulas.cross_entropy(x, target, weight, **params)
    options = {name: params[name] for name in SHARED_PARAMS[:-1]}
    loss = _functional(x, target, weight, **options, dtype=params.get("dtype"))
    return loss, *formulas.cross_entropy(x.detach(), target.detach(), weight, **params)[1:]


def _functional(
    x: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    *,
    dtype: torch.dtype | None = None,
) -> Tensor:
    options: dict[str, Any] = {
        "reduction": reduction,
        "ignore_index": ignore_index,
        "label_smoothing": label_smoothing,
    }
    return as_in_eager(functional.cross_entropy, x, target, weight, dtype=dtype, **options)


forward = register(
    _Forward(
        schema=f"_cross_entropy({OPERANDS}, *, {OPTIONS}, {SMOOTHING_AND_CAP}, ScalarType? dtype=None, "
        f"bool saves=True, {OF_A_PART}) -> (Tensor out, Tensor total, Tensor stats)",
        public_name="cross_entropy",
        normalizes=True,
        aten=[Aten("cross_entropy_loss", _from_aten, results=(0,), from_above=True, recorded=_recorded)],
        autocast=None,
        gate=gate_of(around_both=only_the_loss, replayable=lambda named: named.get("classes") is None),
        differences="Has `dtype`. Weights may have any float type. An ignored sample's gradient is 0.",
        formula=formulas.cross_entropy,
        reference=_in_eager,
        derivatives=_Derivatives(),
    )
)
backward = register(
    _Backward(
        schema=f"_cross_entropy_backward({OPERANDS}, Tensor grad_output, Tensor total, Tensor stats, *, "
        f"{OPTIONS}, {SMOOTHING_AND_CAP}, {OF_A_PART}) -> Tensor",
        normalizes=True,
        aten=(),
        autocast=None,
        gate=gate_of(replayable=False),
        has_out=True,
        writable_operands=1,
        formula=formulas.cross_entropy_gradient,
    )
)


def _apply(
    x: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    *,
    dtype: torch.dtype | None = None,
) -> Tensor:
    return loss_from(
        forward,
        *(x, target, weight),
        reduction=reduction,
        dtype=dtype or loss_type(x, target, weight),
        ignore_index=ignore_index,
        label_smoothing=label_smoothing,
        saves=x.requires_grad and torch.is_grad_enabled(),
    )


_cross_entropy = register_composite(
    f"cross_entropy({OPERANDS}=None, {OPTIONS}, float label_smoothing=0., *, ScalarType? dtype=None)"
    " -> Tensor",
    _apply,
    autocast=None,
    also_at=READS_AUTOCAST,
    eager=_functional,
)


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    *,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """The loss of logits against classes or their probabilities, as `torch.nn.functional.cross_entropy`.

    It stores no log-probabilities. `dtype` is that of the result: with fp32, halves need no `.float()`.
    """
    options = reduction_of(size_average, reduce, reduction), ignore_index, label_smoothing
    return _cross_entropy((input, target, weight), input, target, weight, *options, dtype=dtype)
