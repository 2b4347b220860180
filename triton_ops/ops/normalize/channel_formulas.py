"""Batch, group and instance norm and their gradients in torch's ops: `formulas.py` on a `View`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from triton_ops.library.decomposition import formula_step
from triton_ops.library.register import REGISTERED
from triton_ops.ops.normalize import formulas
from triton_ops.ops.normalize.base import gradient_types, widest
from triton_ops.ops.normalize.channels import View
from triton_ops.ops.pointwise import activation as ours
from triton_ops.ops.pointwise.base import formulas as pointwise

aten = torch.ops.aten
_FLAT = 1e4  # beyond it, an activation's slope is 0 or 1

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": torch.relu,
    "silu": formula_step(pointwise.silu, ours.silu),
    "gelu": formula_step(lambda z: pointwise.gelu(z, "none"), ours.gelu),
}


def _by_our_derivative(name: str, g: Tensor, z: Tensor) -> Any:
    derivatives, saved = REGISTERED[name].op.derivatives, {"self": z, "out": z, "approximate": "none"}
    assert derivatives
    return derivatives.backward([g], saved | {"shapes": [z.shape], "dtypes": [z.dtype]}, [True])[0]


_SLOPES = {
    name: formula_step(in_aten, functools.partial(_by_our_derivative, name))
    for name, in_aten in {
        "relu": lambda g, z: aten.threshold_backward(g, z, 0),
        "silu": lambda g, z: aten.silu_backward(g, z),
        "gelu": lambda g, z: aten.gelu_backward(g, z),
    }.items()
}


def times_slope(g: Tensor, z: Tensor, activation: str) -> Tensor:
    return _SLOPES[activation](g, z.clamp(-_FLAT, _FLAT))


def _move(running: Tensor, momentum: float, terms: Tensor) -> None:
    change = terms.detach().sum((0, *range(2, terms.ndim)))
    running.copy_(running.to(torch.float64) * (1 - momentum) + change)


def forward(
    over_batch: bool,
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    fixed_mean: Tensor | None = None,
    fixed_var: Tensor | None = None,
    *,
    eps: float,
    momentum: float = 0,
    groups: int | None = None,
    activation: str | None = None,
    stats_dtype: torch.dtype | None = None,
    copies_fixed: bool = True,
    **_: Any,
) -> tuple[Tensor, ...]:
    view, kept = View.of(x, groups, over_batch), widest(x, weight, bias, fixed_mean, fixed_var)
    wide = torch.promote_types(kept, stats_dtype or kept)
    y, weight, bias = view.of_input(x.to(wide)), view.of_weight(weight), view.of_weight(bias)
    if fixed_mean is not None and fixed_var is not None:
        stats = [fixed_mean.detach().to(wide), (fixed_var.detach().to(wide) + eps).rsqrt()]
        y = formulas.frozen(y, *map(view.of_stats, stats), weight, bias)  # type: ignore[call-arg, arg-type]
        stats = [each.clone() if copies_fixed else each.new_empty(0) for each in stats]
    else:
        normal, stats, (variance, scale) = formulas.standardized(y, view.dims, eps, centered=True)
        y = formulas.affine(normal, weight, bias)
        if running_mean is not None and running_var is not None and formulas.has_rows(x):
            share, scale = momentum / variance.shape[0], scale.to(torch.float64)
            _move(running_mean, momentum, stats[0].to(torch.float64) * share)
            unbiased = variance.to(torch.float64) * share * view.length / (view.length - 1)
            _move(running_var, momentum, unbiased / scale / scale)
        stats = [view.to_stats(each) for each in stats]
    if activation:
        y = _ACTIVATIONS[activation](y.clamp(min=-_FLAT))
    return view.to_input(y).to(x.dtype), *(each.to(stats_dtype or kept) for each in stats)


def backward(
    g: Tensor,
    x: Tensor,
    mean: Tensor,
    rstd: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    over_batch: bool,
    wanted: Sequence[bool],
    groups: int | None = None,
    frozen: bool = False,
    eps: float | None = None,
    activation: str | None = None,
    bias_dtype: torch.dtype | None = None,
    lift: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, ...]:
    """`x` may be the input times a `lift`."""
    view, types = View.of(x, groups, over_batch), gradient_types(x, weight, bias_dtype)
    wide = widest(g, x, mean, rstd, weight, bias)
    g, y = (view.of_input(each.to(wide)) for each in (g, x))
    mean, rstd = (view.of_stats(each.detach().to(wide)) for each in (mean, rstd))
    weight, bias = view.of_weight(weight), view.of_weight(bias)
    if frozen or eps is not None:
        rstd = rstd if eps is None else (rstd + eps).rsqrt()
        if activation:
            g = times_slope(g, formulas.frozen(y, mean, rstd, weight, bias), activation)
        found = formulas.frozen_gradients(g, y, mean, rstd, weight, view.shared)
    else:
        normal, rstd = formulas.normal_of(y, (mean, rstd), view.dims)
        if activation:
            g = times_slope(g, formulas.affine(normal, weight, bias), activation)
        lift = lift if lift is None else view.of_stats(lift)
        found = formulas.gradients(
            g, normal, rstd, weight, dims=view.dims, shared=view.shared, centered=True, lift=lift
        )
    shaped = view.to_input, view.to_weight, view.to_weight
    return tuple(
        shape(formula()).to(dtype) if flag else x.new_empty(0, dtype=dtype)
        for formula, shape, dtype, flag in zip(found, shaped, types, wanted)
    )
