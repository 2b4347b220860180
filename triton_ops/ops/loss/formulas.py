"""The losses and their gradients in torch's ops, step for step as in `kernels/loss/`."""

import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from triton_ops._compat.compiler import known_true
from triton_ops.kernels.loss.state import ALL_PARTS, DENSE_PARTS, PLAIN_PARTS, WEIGHTED_PARTS
from triton_ops.ops.formula_steps import exp
from triton_ops.ops.normalize.base import widest


def class_dim(x: Tensor) -> int:
    return min(x.ndim - 1, 1)


def sample_shape(x: Tensor) -> tuple[int, ...]:
    return (x.shape[0], *x.shape[2:]) if x.ndim > 1 else ()


def result_type(x: Tensor, target: Tensor, weight: Tensor | None) -> torch.dtype:
    return functools.reduce(
        torch.promote_types, (each.dtype for each in (x, target, weight) if each is not None)
    )


def parts_of(target: Tensor, weight: Tensor | None, smoothing: float) -> int:
    """Of the stats that the gradient needs."""
    if target.is_floating_point() or smoothing > 0:
        return DENSE_PARTS
    return PLAIN_PARTS if weight is None else WEIGHTED_PARTS


def saved_parts(target: Tensor, weight: Tensor | None, params: Mapping[str, Any]) -> int:
    """A part of the classes keeps all, which the ranks then join."""
    if not params["saves"]:
        return 0
    return parts_of(target, weight, params["label_smoothing"]) if params.get("classes") is None else ALL_PARTS


class Labels(NamedTuple):
    """A call's targets. All of it broadcasts with the logits."""

    counts: Tensor
    position: Tensor  # of the target in the line, or else 0
    is_here: Tensor
    is_target: Tensor
    weight: Tensor  # of the target, and 0 where it is not here
    others: Tensor | None  # the coefficients of the other classes
    own_share: float


def _at(x: Tensor, position: Tensor) -> Tensor:
    """It refuses a target outside the classes."""
    dim = class_dim(x)
    if known_true(x.shape[dim] == 0):
        return x.sum(dim, True).expand(position.shape)
    return x.gather(dim, position)


def labels_of(
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    *,
    ignore_index: int,
    label_smoothing: float = 0,
    classes: int | None = None,
    first: int = 0,
    **_: Any,
) -> Labels:
    dim, wide = class_dim(x), widest(x, target, weight)
    size, trailing = x.shape[dim], [1] * (x.ndim - dim - 1)
    share = label_smoothing / max(size if classes is None else classes, 1) if label_smoothing else 0
    weights = (torch.ones(size, device=x.device) if weight is None else weight).to(wide).view(size, *trailing)
    lanes = (*x.shape[:dim], 1, *x.shape[dim + 1 :])
    if target.is_floating_point():
        others = (target.to(wide) * (1 - label_smoothing) + share) * weights
        position = torch.zeros((), dtype=torch.int64, device=x.device).expand(lanes)
        return Labels(position == 0, position, position < 0, position < 0, position.to(wide), others, 0)
    target = target.to(torch.int64).reshape(lanes)
    counts, position = target != ignore_index, target - first
    is_here = counts if classes is None else counts & (position >= 0) & (position < size)
    position = torch.where(is_here, position, 0)
    is_target = is_here & (torch.arange(size, device=x.device).view(size, *trailing) == position)
    own = torch.where(is_here, _at(weights.expand(x.shape), position), 0)
    dense = torch.where(is_target, 0, weights * share) if label_smoothing else None
    return Labels(counts, position, is_here, is_target, own, dense, 1 - label_smoothing + share)


def _capped(x: Tensor, cap: float) -> Tensor:
    return (x / cap).tanh() * cap if cap else x


def _shift(peak: Tensor) -> Tensor:
    return torch.where(peak == -math.inf, 0, peak)


def state_of(x: Tensor, labels: Labels) -> list[Tensor]:
    """As `kernels/loss/state.py` lists its parts, with the class dim kept."""
    dim, others = class_dim(x), torch.where(labels.is_target, -math.inf, x)
    if known_true(x.shape[dim] == 0):
        peak = others.detach().sum(dim, True) - math.inf
    else:
        peak = others.detach().amax(dim, True)
    own = torch.where(labels.is_here, _at(x, labels.position), -math.inf)
    state = [peak, exp(others - _shift(peak)).sum(dim, True), own, labels.weight * labels.own_share]
    if labels.others is None:
        return [*state, *[torch.zeros_like(peak)] * 2]
    gaps = labels.others * (_shift(peak) * 0.5 - torch.where(labels.is_target, _shift(peak), x) * 0.5)
    return [*state, labels.others.expand(x.shape).sum(dim, True), gaps.sum(dim, True)]


def joined(states: Tensor) -> list[Tensor]:
    """From a stack of the states of parts of the classes."""
    peaks, totals, owns, coefficients, masses, gaps = states.unbind(1)
    peak = peaks.amax(0)
    total = (totals * exp(peaks - _shift(peak))).sum(0)
    gap = (gaps + masses * (_shift(peak) * 0.5 - _shift(peaks) * 0.5)).sum(0)
    return [peak, total, owns.amax(0), coefficients.sum(0), masses.sum(0), gap]


def _shares(peak: Tensor, total: Tensor, own: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Whether the target has the top logit, and relative to the top's term, the others' and the target's."""
    is_top, top = own > peak, torch.maximum(own, peak).detach()
    lesser, one = exp(torch.where(is_top, peak - own, own - peak)), top - top + 1
    return is_top, total * torch.where(is_top, lesser, one), torch.where(is_top, one, lesser)


def half_losses(state: list[Tensor], is_soft: bool, is_dense: bool) -> Tensor:
    peak, total, own, coefficient, mass, gap = (part.to(torch.float64) for part in state)
    is_top, others, mine = _shares(peak, total, own)
    half_log = torch.where(is_top, others + (mine - 1), others - 1 + mine).log1p() * 0.5
    ahead = own * 0.5 - _shift(peak) * 0.5
    loss = gap + mass * (torch.where(is_top, ahead, 0) + half_log) if is_dense else gap
    return loss if is_soft else loss + coefficient * (half_log - torch.where(is_top, 0, ahead))


def reduced(halves: Tensor, weights: Tensor, reduction: str) -> tuple[Tensor, Tensor]:
    """The loss and the total weight, in fp64."""
    total = weights.to(torch.float64).sum()
    if reduction == "none":
        return halves * 2, torch.zeros_like(total)
    if reduction == "sum":
        return halves.sum() * 2, total
    return halves.sum() / total * 2 if known_true(halves.numel() == 0) else (halves / total).sum() * 2, total


def cross_entropy(x: Tensor, target: Tensor, weight: Tensor | None, **params: Any) -> tuple[Tensor, ...]:
    labels, shape, is_soft = (
        labels_of(x, target, weight, **params),
        sample_shape(x),
        target.is_floating_point(),
    )
    state = state_of(_capped(x.to(labels.weight.dtype), params["softcap"]), labels)
    halves = torch.where(labels.counts, half_losses(state, is_soft, labels.others is not None), 0)
    out, total = reduced(
        halves.reshape(shape), labels.counts if is_soft else labels.weight, params["reduction"]
    )
    stats = torch.stack([part.detach().reshape(shape) for part in state])[
        : saved_parts(target, weight, params)
    ]
    return out.to(params.get("dtype") or result_type(x, target, weight)), total.detach(), stats


def nll_loss(x: Tensor, target: Tensor, weight: Tensor | None, **params: Any) -> tuple[Tensor, ...]:
    labels = labels_of(x, target, weight, **params)
    halves = torch.where(labels.is_here, _at(x, labels.position), 0).to(torch.float64) * labels.weight * -0.5
    out, total = reduced(halves.reshape(sample_shape(x)), labels.weight, params["reduction"])
    return out.to(params.get("dtype") or result_type(x, target, weight)), total.detach().to(
        params.get("total_dtype") or torch.float64
    )


def _scale(g: Tensor, total: Tensor, labels: Labels, reduction: str) -> Tensor:
    g = g.to(torch.float64)
    return (
        g.reshape(labels.position.shape) if reduction == "none" else g / total if reduction == "mean" else g
    )


def nll_loss_gradient(
    x: Tensor, target: Tensor, weight: Tensor | None, g: Tensor, total: Tensor, **params: Any
) -> Tensor:
    labels = labels_of(x, target, weight, **params)
    own = -labels.weight * _scale(g, total, labels, params["reduction"])
    return torch.where(labels.is_target, own.to(x.dtype), 0)


def cross_entropy_gradient(
    x: Tensor, target: Tensor, weight: Tensor | None, g: Tensor, total: Tensor, stats: Tensor, **params: Any
) -> Tensor:
    labels, cap = labels_of(x, target, weight, **params), params["softcap"]
    wide, scale = labels.weight.dtype, _scale(g, total, labels, params["reduction"])
    parts = [part.reshape(labels.position.shape).to(torch.float64) for part in stats.unbind(0)]
    coefficient = parts[WEIGHTED_PARTS - 1] if len(parts) >= WEIGHTED_PARTS else 1
    mass = parts[DENSE_PARTS - 1] if len(parts) >= DENSE_PARTS else 0
    _, others, mine = _shares(*parts[:PLAIN_PARTS])
    factor = scale / (others + mine)
    shifted = _capped(x.to(wide), cap) - torch.maximum(parts[0], parts[2]).to(wide)
    far = shifted < -80
    e = exp(torch.where(far, shifted * 0.5, shifted))
    found = ((coefficient + mass) * factor).to(wide) * torch.where(far, e, 1) * e
    if labels.others is not None:
        found = found - scale.to(wide) * labels.others
    found = torch.where(labels.is_target, ((mass * mine - coefficient * others) * factor).to(wide), found)
    if cap:
        secant = (x.to(wide) / cap).cosh().reciprocal()
        found = found * secant * secant
    return torch.where(labels.counts, found, 0).to(x.dtype)
