"""The norm layers in torch's ops, on a view. `dims` are normalized, and the weights broadcast."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from triton_ops._compat.compiler import known_true
from triton_ops.iterator import Ints
from triton_ops.library.derivatives import is_last_derivative
from triton_ops.ops.formula_steps import inverse_unit, quotient
from triton_ops.ops.pointwise.base.formulas import without_overflow

Gradients = Sequence[Callable[[], Tensor]]
"""Of the input, the weight and the bias. Each is computed if it is called."""


def has_rows(x: Tensor) -> bool:
    return not known_true(x.numel() == 0)


def _affine(weighted: Callable[[Tensor], Tensor], weight: Tensor, bias: Tensor | None) -> Tensor:
    if bias is None:
        return weighted(weight)
    return without_overflow(lambda part: weighted(weight * part) + bias.to(weight.dtype) * part)


def affine(normal: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    if weight is None:
        return normal if bias is None else normal + bias
    return _affine(lambda factor: normal * factor, weight.to(normal.dtype), bias)


def standardized(
    y: Tensor, dims: Ints, eps: float, *, centered: bool
) -> tuple[Tensor, list[Tensor], tuple[Tensor, Tensor]]:
    """The result, any mean with the inverse deviation, and the variance with the scale that it is in.

    Each row is brought near 1 first, so that its squares stay in range.
    """
    scale = y.new_ones((), dtype=y.dtype.to_real())
    constant: Tensor | int = 0
    if has_rows(y):
        largest = y.detach().abs().amax(dims, True)
        if centered:  # a constant row becomes zeros exactly, and keeps all of eps
            top = y.detach().amax(dims, True)
            is_constant = top == y.detach().amin(dims, True)
            constant, largest = torch.where(is_constant, top, 0), torch.where(is_constant, 1, largest)
            y = y - constant
        scale = inverse_unit(largest.clamp(min=abs(eps) ** 0.5))
        y = y * scale
    stats = []
    if centered:
        mean = y.mean(dims, True)
        y, stats = y - mean, [mean / scale + constant]
    variance = (y * y).mean(dims, True)
    rstd = (variance + scale * eps * scale).rsqrt()
    return y * rstd, [*stats, rstd * scale], (variance, scale)


def _root_scale(g: Tensor, weight: Tensor | None, dims: Ints) -> Tensor:
    """A power of two whose square brings each row of their product near 1."""
    if not has_rows(g):
        return g.new_ones(())
    root = g.detach().abs().amax(dims, True).clamp(min=torch.finfo(g.dtype).tiny).sqrt()
    if weight is not None:
        largest = weight.detach()[(None,) * (g.ndim - weight.ndim)].abs().amax(dims, True)
        root = root * largest.clamp(min=torch.finfo(g.dtype).tiny).sqrt()
    return inverse_unit(root)


def _total(terms: Callable[[float], Tensor], dims: Ints) -> Tensor:
    added = (0, *(dim + 1 for dim in dims))  # which keeps the list from being empty
    return without_overflow(lambda part: terms(part)[None].sum(added), 2.0**-64)


def normal_of(y: Tensor, stats: Sequence[Tensor], dims: Ints) -> tuple[Tensor, Tensor]:
    """The normalized input and the inverse deviation, from saved statistics, with the derivatives of both."""
    *mean, rstd = (each.detach().to(y.dtype) for each in stats)
    differentiated = not is_last_derivative(y)

    def change(value: Tensor) -> Tensor:
        """0, with the derivative of the mean of `value`. It ties the statistics to the input."""
        return (value - value.detach()).mean(dims, True)

    if mean:
        half = torch.where(rstd < 2.0**-64, 0.5, 1).to(y.dtype)  # the difference may overflow
        y = y * half - mean[0] * half
        normal = (y - change(y) if differentiated else y) * (rstd / half)
    else:
        normal = y * rstd
    if differentiated:
        drift = (change(normal * normal) + 1).rsqrt()
        normal, rstd = normal * drift, rstd * drift
    return normal, rstd


def gradients(
    g: Tensor,
    normal: Tensor,
    rstd: Tensor,
    weight: Tensor | None,
    *,
    dims: Ints,
    shared: Ints,
    centered: bool,
    lift: Tensor | None = None,
) -> Gradients:
    """The weights are broadcast over the dims `shared`. The input may have been multiplied by a `lift`."""
    weight = weight if weight is None else weight.to(g.dtype)
    root = _root_scale(g, weight, dims)
    scaled = (g * root) * (root if weight is None else weight * root)
    inner = scaled - normal * (scaled * normal).mean(dims, True)
    inner = inner - scaled.mean(dims, True) if centered else inner
    return (
        lambda: quotient(inner, rstd, torch.ones_like(root) if lift is None else lift, root, root),
        lambda: _total(lambda part: g * part * normal, shared),
        lambda: _total(lambda part: g * part, shared),
    )


# With statistics that are given, as in evaluation, the normalized input has no bound.


def _times_normal(factor: Tensor, x: Tensor, mean: Tensor, rstd: Tensor, part: float = 1) -> Tensor:
    half = torch.where(mean.abs() > 2.0**64, 0.5, 1).to(x.dtype)  # the difference may overflow
    return quotient(x * half - mean * half, rstd, factor, half, torch.full_like(half, 1 / part))


def frozen(x: Tensor, mean: Tensor, rstd: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    weight = torch.ones_like(rstd) if weight is None else weight.to(x.dtype)
    return _affine(lambda factor: _times_normal(factor, x, mean, rstd), weight, bias)


def frozen_gradients(
    g: Tensor, x: Tensor, mean: Tensor, rstd: Tensor, weight: Tensor | None, shared: Ints
) -> Gradients:
    one = torch.ones_like(rstd)

    def of_weight() -> Tensor:
        total = _total(lambda part: _times_normal(g, x, mean, rstd, part), shared)
        if not has_rows(x):
            return total
        halved = x * 0.5 - mean * 0.5  # these terms can be further out of range than `_total` allows for
        a, b = (inverse_unit(each.detach().abs().amax(shared, True)) for each in (g, halved))
        far = quotient(((g * a) * (halved * b)).sum(shared, True), rstd, one * 2, a, b)
        return torch.where(total.isfinite(), total, far.squeeze(shared))

    return (
        lambda: quotient(g, rstd, one if weight is None else weight.to(g.dtype), one, one),
        of_weight,
        lambda: _total(lambda part: g * part, shared),
    )
