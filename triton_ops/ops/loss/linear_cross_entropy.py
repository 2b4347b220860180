"""linear_cross_entropy."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from triton_ops import dtypes, iterator
from triton_ops._compat.autograd import is_ordinary, keeps_graph
from triton_ops._compat.compiler import size_hint
from triton_ops.library import Op, Output, Outs, Values, register
from triton_ops.library.autocast import is_autocast
from triton_ops.library.checks import one_device
from triton_ops.library.decomposition import by_formula
from triton_ops.library.derivatives import Derivatives, Gradients, Saved, Tensors, is_last_derivative
from triton_ops.library.dtensor.rule import ShardingRule
from triton_ops.library.gate import POSITIVE_AWAY_FROM_ZERO, Domain, Named, Tolerance
from triton_ops.library.op import NOTHING, contiguous_layout
from triton_ops.library.register import READS_AUTOCAST, register_composite
from triton_ops.ops.loss import chunks, formulas
from triton_ops.ops.loss.base import (
    OPTIONS,
    check_labels,
    check_options,
    gate_of,
    loss_from,
    only_the_loss,
    targets_among,
)
from triton_ops.ops.loss.cross_entropy import SHARED_PARAMS, SMOOTHING_AND_CAP
from triton_ops.ops.normalize.base import check_floats, check_shape, widest
from triton_ops.ops.pointwise.arithmetic import mul, mul_

__all__ = ["linear_cross_entropy"]

_OPERANDS = "Tensor self, Tensor weight, Tensor target, Tensor? bias, Tensor? class_weight"
_PARAMS = f"{OPTIONS}, {SMOOTHING_AND_CAP}, ScalarType product"
_AHEAD = ("hidden_ahead", "weight_ahead", "bias_ahead")
_FACTORS = (0, 1, 3)  # the operands that those are the gradients of
SUMMED_CLASSES_PER_ROW = 4
"""Up to so many, a half weight's gradient is summed ahead in fp32, which takes 8 times the hidden states'
memory. Beyond that it costs a fourth matmul instead."""


class _InChunks(Op):
    def in_steps(self, values: Values) -> bool:
        return True

    def gradients(self, values: Values, types: Sequence[torch.dtype]) -> list[Output]:
        """It checks the call."""
        (hidden, weight, target, bias, class_weight, *_), params = self.split(values)
        check_options(params)
        check_floats(hidden, weight, bias, torch.empty(0, dtype=params["product"], device="meta"))
        if not hidden.ndim or weight.ndim != 2 or hidden.shape[-1] != weight.shape[1]:
            shapes = f"{list(hidden.shape)} and a weight of {list(weight.shape)}"
            raise RuntimeError(f"hidden states of {shapes} cannot be multiplied")
        check_shape("the bias", bias, weight.shape[:1])
        shape = (*hidden.shape[:-1], weight.shape[0])
        check_labels(shape, len(shape) - 1, target, class_weight, params["ignore_index"], True)
        device = one_device({x.device for x in self.split(values)[0] if x is not None})
        return [
            Output(contiguous_layout(x.shape) if flag else NOTHING, dtype, device)
            for x, dtype, flag in zip((hidden, weight, bias), types, params["wanted"][-3:])
        ]

    def sharding_rule(self, values: Values) -> ShardingRule:
        """Each rank takes the whole weight and its own samples."""
        (hidden, _, target, *_), params = self.split(values)
        is_forward, samples = len(self.outputs) > len(_AHEAD), [*range(hidden.ndim - 1)]
        if params["reduction"] == "mean" and is_forward:
            return ShardingRule()
        loss, stats = samples if params["reduction"] == "none" else [], [None, *samples]
        rows, whole = [*samples, None], [None, None]
        gradients = [rows, whole, [None]]
        return ShardingRule(
            hidden.shape[:-1],
            outputs=[loss, [], stats, *gradients] if is_forward else gradients,
            operands=[rows, whole, rows[: target.ndim], [None], [None], loss, [], stats],
        )


class _Forward(_InChunks):
    def meta(self, values: Values, outs: Outs) -> tuple[Output, ...]:
        (hidden, _, target, _, class_weight), params = self.split(values)
        ahead = self.gradients(values, chunks.ahead_types(hidden, params["product"]))
        samples, device = hidden.shape[:-1], hidden.device
        parts = formulas.parts_of(target, class_weight, params["label_smoothing"])
        wide = torch.promote_types(params["product"], widest(target, class_weight))
        return (
            Output(
                contiguous_layout(samples if params["reduction"] == "none" else ()), params["dtype"], device
            ),
            Output(iterator.SCALAR, torch.float64, device),
            Output(contiguous_layout((parts, *samples)), wide, device),
            *ahead,
        )

    def run_steps(self, values: Values, outs: Outs) -> Any:
        operands, params = self.split(values)
        return chunks.forward(*operands, **params)


class _Backward(_InChunks):
    def meta(self, values: Values, outs: Outs) -> tuple[Output, ...]:
        return tuple(self.gradients(values, chunks.gradient_types(*(values[at] for at in _FACTORS))))

    def run_steps(self, values: Values, outs: Outs) -> Any:
        operands, params = self.split(values)
        return chunks.backward(*operands, **params)


def _all_logits(
    hidden: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None, product: torch.dtype
) -> tuple[Tensor, Tensor, Tensor]:
    """The hidden states, the logits and the target, each with a row for a sample."""
    rows = math.prod(hidden.shape[:-1])
    hidden = hidden.reshape(rows, hidden.shape[-1]).to(product)
    logits = functional.linear(hidden, weight.to(product), bias if bias is None else bias.to(product))
    return hidden, logits, target.reshape(logits.shape if target.is_floating_point() else (rows,))


def _backward_formula(*operands: Any, product: torch.dtype, wanted: Sequence[bool], **options: Any) -> Any:
    hidden, weight, target, bias, class_weight, g, total, stats = operands
    rows, logits, target = _all_logits(hidden, weight, target, bias, product)
    stats = stats.reshape(len(stats), len(rows))
    slopes = formulas.cross_entropy_gradient(logits, target, class_weight, g, total, stats, **options)
    found = (slopes @ weight.to(product)).reshape(hidden.shape), slopes.t() @ rows, slopes.sum(0)
    types = chunks.gradient_types(hidden, weight, bias)
    return tuple(
        x.to(dtype) if flag else x.new_empty(0, dtype=dtype) for x, dtype, flag in zip(found, types, wanted)
    )


def _formula(
    *operands: Any, product: torch.dtype, dtype: torch.dtype, wanted: Sequence[bool], **options: Any
) -> Any:
    """It holds all the logits."""
    (hidden, weight, target, bias, class_weight), samples = operands, operands[0].shape[:-1]
    _, logits, target = _all_logits(hidden, weight, target, bias, product)
    out, total, stats = formulas.cross_entropy(
        logits, target, class_weight, dtype=dtype, saves=True, **options
    )
    ahead = [logits.new_empty(0)] * len(_AHEAD)
    if any(wanted[3:]):
        with torch.no_grad():
            given = torch.ones_like(out), total, stats
            ahead = _backward_formula(*operands, *given, product=product, wanted=wanted[3:], **options)
    out, stats = out.reshape(samples) if out.ndim else out, stats.reshape(len(stats), *samples)
    return out, total, stats, *map(Tensor.to, ahead, chunks.ahead_types(hidden, product))


def _times(ahead: Tensor, g: Tensor, dtype: torch.dtype) -> Tensor:
    """It takes no more memory than it must: after the last backward pass, nothing else reads `ahead`."""
    if not (is_ordinary(ahead) and is_ordinary(g)):
        return mul(ahead, g)
    if ahead.dtype == dtype and not keeps_graph():
        return mul_(ahead.detach(), g)
    return mul(ahead, g, out=torch.empty_like(ahead, dtype=dtype))


class _Derivatives(Derivatives):
    def needs(self, operand: int, forward: bool) -> Sequence[str]:
        return "operands", "total", "stats", *_AHEAD, *SHARED_PARAMS, "product", "dtype", "wanted"

    def backward(self, gradients: Tensors, saved: Saved, wanted: Sequence[bool]) -> Gradients:
        g, operands = gradients[0], saved["operands"]
        if g is None:
            return [None] * len(wanted)
        if not is_last_derivative(g, *(x for x in operands if x is not None)):
            return by_formula(_forward.op, saved, g, wanted)
        found = by_formula(
            _forward.op, saved, g, [flag and at not in _FACTORS for at, flag in enumerate(wanted)]
        )
        is_ahead = saved["wanted"][3:]
        missing = [wanted[at] and not flag for at, flag in zip(_FACTORS, is_ahead)]
        params = {name: saved[name] for name in (*SHARED_PARAMS, "product")}
        late = (
            _backward(*operands, g, saved["total"], saved["stats"], wanted=missing, **params)
            if any(missing)
            else ()
        )
        for k, at in enumerate(_FACTORS):
            if wanted[at]:
                found[at] = late[k] if missing[k] else _times(saved[_AHEAD[k]], g, operands[at].dtype)
        return found


def _tolerance(named: Named) -> Tolerance:
    """The logits are rounded to the type of the product."""
    return Tolerance(noisy=True, precision=named.get("product") or named["self"].dtype)


_GATE = replace(
    gate_of(around_both=only_the_loss),
    tolerance=_tolerance,
    inputs={
        "weight": Domain(lambda x, _: x / max(x.shape[-1], 1) ** 0.5),
        "target": targets_among(lambda sampler: (len(sampler.without_data("weight")), -1)),
        "class_weight": POSITIVE_AWAY_FROM_ZERO,
    },
)

_forward = register(
    _Forward(
        schema=f"_linear_cross_entropy({_OPERANDS}, *, {_PARAMS}, ScalarType dtype, bool[] wanted)"
        f" -> (Tensor out, Tensor total, Tensor stats, {', '.join(f'Tensor {name}' for name in _AHEAD)})",
        public_name="linear_cross_entropy",
        aten=(),
        autocast=None,
        gate=_GATE,
        differences="Not in torch 2.11. The loss of halves has fp32.",
        formula=_formula,
        composite=True,
        derivatives=_Derivatives(),
    )
)
_backward = register(
    _Backward(
        schema=f"_linear_cross_entropy_backward({_OPERANDS}, Tensor grad_output, Tensor total, Tensor stats, "
        f"*, {_PARAMS}, bool[] wanted) -> (Tensor grad_hidden, Tensor grad_weight, Tensor grad_bias)",
        aten=(),
        autocast=None,
        gate=replace(_GATE, replayable=False),
        formula=_backward_formula,
        composite=True,
    )
)


def _product_type(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> torch.dtype:
    """As `functional.linear` has it."""
    found = {
        torch.get_autocast_dtype(x.device.type) if is_autocast(x) else x.dtype
        for x in (hidden, weight, bias)
        if x is not None
    }
    if len(found) > 1:
        names = " and ".join(sorted(map(dtypes.short_name, found)))
        raise RuntimeError(
            f"triton_ops.linear_cross_entropy: the factors must have one dtype, but have {names}"
        )
    return found.pop()


def _apply(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    class_weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    softcap: float | None = None,
) -> Tensor:
    if softcap == 0:
        raise ValueError("triton_ops.linear_cross_entropy: softcap must be positive and finite, but it is 0")
    product = _product_type(hidden, weight, bias)
    # Gradients of fp16 would underflow without the loss scale, which only the backward pass brings.
    is_early = torch.is_grad_enabled() and reduction != "none" and product != torch.float16
    ahead = [is_early and x is not None and x.requires_grad for x in (hidden, weight, bias)]
    if ahead[1] and weight.dtype in dtypes.HALVES and weight.ndim:  # either is right, so there is no guard
        ahead[1] = (size_hint(weight.shape[0]) or 0) <= SUMMED_CLASSES_PER_ROW * (
            size_hint(math.prod(hidden.shape[:-1])) or 0
        )
    return loss_from(
        _forward,
        *(hidden, weight, target, bias, class_weight),
        reduction=reduction,
        dtype=dtypes.compute_type(product),
        ignore_index=ignore_index,
        label_smoothing=label_smoothing,
        softcap=softcap or 0.0,
        product=product,
        wanted=[True, True, True, *ahead],
    )


def _in_eager(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    class_weight: Tensor | None = None,
    softcap: float | None = None,
    **options: Any,
) -> Tensor:
    product = _product_type(hidden, weight, bias)
    _, logits, target = _all_logits(hidden, weight, target, bias, product)
    logits = logits.to(dtypes.compute_type(product))
    logits = (logits / softcap).tanh() * softcap if softcap else logits
    target = target if target.is_floating_point() else target.long()
    class_weight = class_weight if class_weight is None else class_weight.to(logits.dtype)
    loss = functional.cross_entropy(logits, target, class_weight, **options).to(logits.dtype)
    return loss.reshape(hidden.shape[:-1]) if loss.ndim else loss


_linear_cross_entropy = register_composite(
    "linear_cross_entropy(Tensor self, Tensor weight, Tensor target, Tensor? bias=None, *, "
    f"Tensor? class_weight=None, {OPTIONS}, float label_smoothing=0., float? softcap=None) -> Tensor",
    _apply,
    autocast=None,
    also_at=READS_AUTOCAST,
    eager=_in_eager,
)


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    class_weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    softcap: float | None = None,
) -> Tensor:
    """`cross_entropy` of ``linear(hidden, weight, bias)`` over its last dim, without holding all the logits.

    With a `softcap`, the logits are ``softcap * tanh(logits / softcap)``.
    """
    return _linear_cross_entropy(
        (hidden, weight, target, bias, class_weight),
        *(hidden, weight, target, bias),
        class_weight=class_weight,
        reduction=reduction,
        ignore_index=ignore_index,
        label_smoothing=label_smoothing,
        softcap=softcap,
    )
