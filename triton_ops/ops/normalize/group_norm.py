"""group_norm. The private op behind it also gives each group's statistics, for the gradient."""

import functools
import math

import torch
from torch import Tensor
from torch.nn import functional

from triton_ops._compat.compiler import known_true
from triton_ops._compat.dispatcher import REFUSES_EMPTY_GROUPS, without_dispatch_modes
from triton_ops.library import Aten, register
from triton_ops.library.aten import MIXED_TYPES, Named
from triton_ops.library.autocast import to_float32
from triton_ops.library.register import register_composite
from triton_ops.ops.normalize import channel_formulas
from triton_ops.ops.normalize.base import ANY_TYPES
from triton_ops.ops.normalize.channel_gradients import ChannelDerivatives
from triton_ops.ops.normalize.channels import (
    FEW_VALUES,
    GATE,
    PARAMS,
    RESULTS,
    Forward,
    as_in_eager,
    format_of,
    stats_dtype_for,
)

__all__ = ["group_norm"]


@functools.cache
def _keeps_channels_last(device: torch.device) -> bool:
    """Whether aten's op does. That differs between devices, and on CUDA between versions of torch."""
    with without_dispatch_modes():  # a tracer would hand the probe back to us, which then asks again
        probe = torch.empty(1, 2, 2, 2, device=device).permute(0, 3, 1, 2)
        return not torch.group_norm(probe, 1).is_contiguous()


def _from_aten(named: Named) -> Named | str:
    """The composite, the op below it, or the backward op."""
    x, is_native = named["input"], "group" in named
    if x.ndim < 2 or not x.numel():
        return FEW_VALUES
    if is_native and (named["N"], named["C"], named["HxW"]) != (*x.shape[:2], math.prod(x.shape[2:])):
        return "sizes that are not the input's"
    others = map(named.get, ("weight", "bias", "grad_out", "mean", "rstd"))
    if any(each is not None and each.dtype != x.dtype for each in others):
        return MIXED_TYPES
    wanted = list(named.get("output_mask", ()))
    if named["weight"] is None and any(wanted[1:]):
        return "the gradient of nothing"
    is_channels_last = format_of(x) != torch.contiguous_format and x.device.type != "meta"
    keeps_layout = is_channels_last and _keeps_channels_last(x.device)
    return named | {
        "groups": named["group" if is_native else "num_groups"],
        "stats_dtype": x.dtype if is_native else None,
        "memory_format": None if keeps_layout else torch.contiguous_format,
        "over_batch": False,
        "wanted": wanted,
    }


_group_norm = register(
    Forward(
        schema="_group_norm(Tensor input, Tensor? weight=None, Tensor? bias=None, "
        f"*, int groups, {PARAMS}) -> {RESULTS}",
        public_name="group_norm",
        aten=[
            Aten("group_norm", _from_aten, results=(0,), from_above=True),
            Aten("native_group_norm", _from_aten),
            Aten("native_group_norm_backward", _from_aten, runs="_channel_norm_backward"),
        ],
        autocast=None,
        gate=GATE,
        differences=f"{ANY_TYPES} Takes `activation`. Keeps channels last.",
        formula=functools.partial(channel_formulas.forward, False),
        derivatives=ChannelDerivatives("_group_norm", over_batch=False, params=("groups",)),
    )
)


def _apply(
    x: Tensor,
    groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    activation: str | None = None,
) -> Tensor:
    count = math.prod(x.shape[1:]) // max(groups, 1)
    if x.ndim > 1 and groups > 0 and known_true(x.shape[0] * count == 1):
        raise ValueError(
            f"triton_ops.group_norm: Expected more than 1 value per group, got input size {x.shape}"
        )
    if REFUSES_EMPTY_GROUPS and any(known_true(size == 0) for size in x.shape[1:]):
        raise RuntimeError(f"triton_ops.group_norm: the groups of an input of size {list(x.shape)} are empty")
    stats_dtype = stats_dtype_for(x, count)
    return _group_norm(
        x, weight, bias, groups=groups, eps=eps, activation=activation, stats_dtype=stats_dtype
    )[0]


_whole_group_norm = register_composite(
    "group_norm(Tensor input, int num_groups, Tensor? weight=None, Tensor? bias=None, float eps=1e-05, "
    "*, str? activation=None) -> Tensor",
    _apply,
    autocast=to_float32,
    eager=functools.partial(as_in_eager, functional.group_norm),
)


def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    activation: str | None = None,
) -> Tensor:
    """Each sample's groups of channels brought to mean 0 and variance 1, as `torch.nn.functional.group_norm`.

    An `activation` of "relu", "silu" or "gelu" follows in the same kernel.
    """
    return _whole_group_norm(
        (input, weight, bias), input, num_groups, weight, bias, eps, activation=activation
    )
