"""Arguments for the losses, and their results in float64."""

import torch
from helpers import DEVICE, rand
from torch.nn import functional

OPTIONS = {
    "plain": {},
    "weighted": {"weight": True, "reduction": "sum"},
    "smoothed": {"label_smoothing": 0.2, "reduction": "none"},
    "smoothed_weighted": {"label_smoothing": 0.3, "weight": True, "ignore_index": 1},
    "soft": {"soft": True},
    "soft_weighted": {"soft": True, "weight": True, "label_smoothing": 0.1, "reduction": "none"},
}


def labels_for(shape, dtype, dim=1, soft=False, weight=False, **options):
    """The target, the weight and the other options. The second sample is ignored."""
    dim = dim % len(shape)
    classes, samples = shape[dim], (*shape[:dim], *shape[dim + 1 :])
    target = torch.randint(classes, samples, device=DEVICE)
    target.view(-1)[1:2] = options.get("ignore_index", -100)
    if soft:
        target = rand(*shape).softmax(dim).to(dtype)
    return target, rand(classes).abs().add(0.1).to(dtype) if weight else None, options


def with_gradients(function, *operands, seed=None):
    """The loss, and the gradients of the `operands`."""
    leaves = [x.detach().requires_grad_() for x in operands]
    loss = function(*leaves)
    if seed is None:
        seed = torch.arange(loss.numel(), device=DEVICE).view(loss.shape) % 5 * 0.25 + 0.5
    return loss.detach(), *torch.autograd.grad(loss, leaves, seed.to(loss.dtype))


def doubled(*tensors):
    return [x.double() if x is not None and x.is_floating_point() else x for x in tensors]


def assert_within(found, exact, sizes=None):
    """The error bound of docs/reference/numerics.md."""
    assert found.shape == exact.shape
    limits, eps = torch.finfo(found.dtype), torch.finfo(torch.promote_types(found.dtype, torch.float32)).eps
    size = exact.abs() if sizes is None else torch.maximum(exact.abs(), sizes)
    allowed = limits.eps * exact.abs().clamp(min=limits.tiny) + 16 * eps * size.clamp(min=limits.tiny)
    is_same = (found == exact.to(found.dtype)) | (found.isnan() & exact.isnan())
    excess = ((found.double() - exact).abs() / allowed).masked_fill(is_same, 0)
    assert (excess <= 1).all(), f"{excess.max()} times the bound"


def by_definition(x, target, weight, normalizes, reduction="mean", ignore_index=-100, label_smoothing=0.0):
    """Even in float64, eager's sums lose too much to judge by."""
    dim = min(x.ndim - 1, 1)
    x, weight = x.movedim(dim, -1), 1 if weight is None else weight
    if target.is_floating_point():
        shares, counts = target.movedim(dim, -1), 1
    else:
        shares, counts = (
            (target[..., None] == torch.arange(x.shape[-1], device=DEVICE)).double(),
            target != ignore_index,
        )
    if normalizes:
        x = x - x.detach().amax(-1, True)
        x = x - x.exp().sum(-1, True).log()
    losses = -(x * weight * (shares * (1 - label_smoothing) + label_smoothing / x.shape[-1])).sum(-1) * counts
    total = losses.numel() if target.is_floating_point() else (shares * weight).sum(-1).mul(counts).sum()
    return losses if reduction == "none" else losses.sum() / (total if reduction == "mean" else 1)


def check_loss(ours, x, target, weight, **options):
    """Of a function like torch's of its name."""
    before, (wide, *labels) = x.clone(), doubled(x, target, weight)
    loss, gradient = with_gradients(lambda x: ours(x, target, weight, **options), x)
    exact = with_gradients(
        lambda x: by_definition(x, *labels, ours.__name__ == "cross_entropy", **options), wide
    )
    torch.testing.assert_close(exact[0], getattr(functional, ours.__name__)(wide, *labels, **options))
    assert loss.dtype == gradient.dtype == x.dtype and torch.equal(x, before)
    assert_within(loss, exact[0], torch.ones_like(exact[0]))
    if target.is_floating_point() or options.get("label_smoothing") or x.dtype == torch.float64:
        sizes = exact[1].abs().max()  # the terms cancel
    else:
        sizes = exact[1].abs() * (1 + (wide - wide.max()).abs() / 4)
    assert_within(gradient, exact[1], sizes)
