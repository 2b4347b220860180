"""batch_norm and instance_norm. The private ops behind them also give the statistics, for the gradient."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from triton_ops import dtypes, iterator
from triton_ops._compat.compiler import known_true
from triton_ops.library import Aten, register
from triton_ops.library.aten import MIXED_TYPES, Named
from triton_ops.library.function import as_number
from triton_ops.library.op import layout_of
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
    stats_dtype_for,
)

__all__ = ["batch_norm", "instance_norm"]

_PER_CHANNEL = ("weight", "bias", "running_mean", "running_var")


def _is_in_its_format(x: Tensor) -> bool:
    return layout_of(x).is_dense_in(iterator.suggested_order(layout_of(x)))


def _refusal(named: Named, is_training: bool) -> str | None:
    """Of the calls that aten may treat in its own way."""
    x: Tensor = named["input"]
    if x.ndim < 2 or not x.numel() or (is_training and x.numel() == x.shape[1]):
        return FEW_VALUES
    types = {named[name].dtype for name in _PER_CHANNEL if named.get(name) is not None}
    is_plain = types <= {x.dtype} or types == {dtypes.compute_type(x.dtype)}
    if not is_plain or ("grad_out" in named and named["grad_out"].dtype != x.dtype):
        return MIXED_TYPES
    if not is_training and any(named.get(name) is None for name in _PER_CHANNEL[2:]):
        return "evaluation without running statistics"
    return None


def _from_native(named: Named) -> Named | str:
    if why := _refusal(named, named["training"]):
        return why
    x, given = named["input"], [each for each in map(named.get, _PER_CHANNEL) if each is not None]
    ours = {"memory_format": torch.preserve_format, "stats_dtype": dtypes.compute_type(x.dtype)}
    if x.is_cpu:
        ours = {"stats_dtype": (*given, x)[0].dtype, "copies_fixed": False}
    if not named["training"]:
        ours |= {"fixed_mean": named["running_mean"], "fixed_var": named["running_var"]}
        ours |= {"running_mean": None, "running_var": None}
    return named | ours


def _cudnn_refusal(named: Named, tensors: Sequence[Tensor | None]) -> str | None:
    x, weight = named["input"], named["weight"]
    if x.ndim > 5 or named["epsilon"] < 0 or not all(x is not None and _is_in_its_format(x) for x in tensors):
        return "arguments that cuDNN may refuse"
    return MIXED_TYPES if weight.dtype != dtypes.compute_type(x.dtype) else None


def _from_cudnn(named: Named) -> Named | str:
    ours = _from_native(named | {"momentum": named["exponential_average_factor"], "eps": named["epsilon"]})
    if isinstance(ours, str):
        return ours
    why = _cudnn_refusal(named, [named[name] for name in ("input", "weight", "bias")])
    return why or ours | {"memory_format": None, "copies_fixed": False}


def _is_fused_in_aten(named: Named) -> bool:
    """Whether its backward op takes one kernel on CUDA. That decides its strides, and what it reads."""
    x, (of_input, *of_weights) = named["input"], named["output_mask"]
    layout = layout_of(x)
    if x.ndim in (4, 5) and layout.is_dense_in(iterator.channels_last(x.ndim)):
        return False
    is_small = all(max(y.numel(), layout_of(y).span) < 2**31 - 1 for y in (x, named["grad_out"]))
    has_sums = named["train"] or any(of_weights)
    return of_input and has_sums and is_small and not (layout.is_contiguous and layout.strides[1] == 1)


def _from_native_backward(named: Named) -> Named | str:
    if why := _refusal(named, named["train"]):
        return why
    wanted, weight = list(named["output_mask"]), named["weight"]
    is_training, is_cpu, is_fused = named["train"], named["input"].is_cpu, _is_fused_in_aten(named)
    saved = named["save_mean"], named["save_invstd"]
    reads_saved = is_training or not (is_cpu or is_fused or any(x is None or not x.numel() for x in saved))
    mean, rstd = saved if reads_saved else map(named.get, _PER_CHANNEL[2:])
    if mean is None or rstd is None or (weight is None and any(wanted[1:])):
        return "the gradient of nothing"
    return named | {
        "mean": mean,
        "rstd": rstd,
        "over_batch": True,
        "wanted": wanted,
        "frozen": not is_training,
        "eps": None if reads_saved else named["eps"],
        "bias_dtype": weight if weight is None else weight.dtype,
        "memory_format": None if is_cpu or (is_training and not is_fused) else torch.contiguous_format,
    }


def _from_cudnn_backward(named: Named) -> Named | str:
    renamed = {"grad_out": named["grad_output"], "save_invstd": named["save_var"]}
    ours = _from_native_backward(named | renamed | {"train": True, "output_mask": [True] * 3})
    if isinstance(ours, str):
        return ours
    return _cudnn_refusal(named, [named["input"], named["grad_output"]]) or ours | {"memory_format": None}


def _from_instance_norm(named: Named) -> Named | str:
    """aten's makes its input contiguous, and repeats the weights for each sample."""
    x = named["input"]
    if not named["use_input_stats"] or math.prod(x.shape[2:]) == 1:
        return FEW_VALUES
    return _refusal(named, True) or named | {"memory_format": torch.contiguous_format}


def _with_statistics(*values: Any) -> Any:
    """The gradient needs the copies of fixed statistics, also where aten gives none."""
    operands, params = _batch_norm.op.split(values)
    if params["copies_fixed"] or operands[-1] is None:
        return None
    result, *stats = _batch_norm(*operands, **params | {"copies_fixed": True})
    return result, *(each.new_empty(0) for each in stats)


_OPERANDS = (
    "Tensor input, Tensor? weight=None, Tensor? bias=None, "
    "Tensor(a!)? running_mean=None, Tensor(b!)? running_var=None"
)
_MOMENTUM = {"momentum": "momentum"}
_BACKWARD = "_channel_norm_backward"

_batch_norm = register(
    Forward(
        schema=f"_batch_norm({_OPERANDS}, Tensor? fixed_mean=None, Tensor? fixed_var=None, "
        f"*, Scalar momentum=0, {PARAMS}, bool copies_fixed=True) -> {RESULTS}",
        public_name="batch_norm",
        over_batch=True,
        aten=[
            Aten("native_batch_norm", _from_native, passes=_MOMENTUM),
            Aten("_native_batch_norm_legit", _from_native, passes=_MOMENTUM),
            # cuDNN's fourth result is a workspace, which it uses only where it fuses an activation.
            Aten(
                "cudnn_batch_norm",
                _from_cudnn,
                passes={"momentum": "exponential_average_factor"},
                results=(0, 1, 2, torch.uint8),
            ),
            Aten("native_batch_norm_backward", _from_native_backward, runs=_BACKWARD),
            Aten("cudnn_batch_norm_backward", _from_cudnn_backward, runs=_BACKWARD),
        ],
        autocast=None,
        gate=GATE,
        differences=f"{ANY_TYPES} Takes `activation`.",
        formula=functools.partial(channel_formulas.forward, True),
        derivatives=ChannelDerivatives("_batch_norm", over_batch=True),
        recorded_as=_with_statistics,
    )
)
_instance_norm = register(
    Forward(
        schema=f"_instance_norm({_OPERANDS}, *, Scalar momentum=0, {PARAMS}) -> {RESULTS}",
        public_name="instance_norm",
        aten=[
            Aten(
                "instance_norm",
                _from_instance_norm,
                passes=_MOMENTUM,
                results=(0,),
                from_above=True,
                calls="batch_norm",
            )
        ],
        autocast=None,
        gate=GATE,
        differences=f"{ANY_TYPES} Takes `activation`. Keeps channels last.",
        formula=functools.partial(channel_formulas.forward, False),
        derivatives=ChannelDerivatives("_instance_norm", over_batch=False),
    )
)


def _apply(
    name: str,
    x: Tensor,
    mean: Tensor | None = None,
    variance: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    is_training: bool | None = None,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    activation: str | None = None,
) -> Tensor:
    """The checks are those of `torch.nn.functional`."""
    over_batch = name == "batch_norm"
    is_training = not over_batch if is_training is None else is_training
    count = math.prod(x.shape[2:]) * (x.shape[0] if over_batch and x.ndim else 1)
    if is_training and known_true(count == 1):
        what = "value per channel" if over_batch else "spatial element"
        raise ValueError(
            f"triton_ops.{name}: Expected more than 1 {what} when training, got input size {x.shape}"
        )
    if is_training and x.ndim < 2 and all(each is None for each in (mean, variance, weight, bias)):
        raise IndexError(f"triton_ops.{name}: an input of size {list(x.shape)} has no dim of channels")
    if over_batch and (eps <= 0 if is_training else eps < 0):
        raise ValueError(f"triton_ops.{name}: eps must be positive, but got {eps}")
    if not is_training and (mean is None or variance is None):
        raise RuntimeError(
            f"triton_ops.{name}: running_mean and running_var must be defined in evaluation mode"
        )
    if torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in (mean, variance)):
        raise RuntimeError(f"triton_ops.{name} is not differentiable with respect to its running statistics")
    if not is_training:
        return _batch_norm(x, weight, bias, None, None, mean, variance, eps=eps, activation=activation)[0]
    operands = x, weight, bias, mean, variance
    params = {
        "momentum": momentum,
        "eps": eps,
        "activation": activation,
        "stats_dtype": stats_dtype_for(x, count),
    }
    return (
        _batch_norm(*operands, None, None, **params) if over_batch else _instance_norm(*operands, **params)
    )[0]


def _composite(name: str, arguments: str) -> Any:
    return register_composite(
        f"{name}(Tensor input, {arguments}, float momentum=0.1, float eps=1e-05, "
        "*, str? activation=None) -> Tensor",
        functools.partial(_apply, name),
        autocast=None,
        eager=functools.partial(as_in_eager, getattr(functional, name)),
    )


_WEIGHTS = "Tensor? weight=None, Tensor? bias=None"
_whole_batch_norm = _composite(
    "batch_norm", f"Tensor(a!)? running_mean, Tensor(b!)? running_var, {_WEIGHTS}, bool training=False"
)
_whole_instance_norm = _composite(
    "instance_norm",
    f"Tensor(a!)? running_mean=None, Tensor(b!)? running_var=None, {_WEIGHTS}, bool use_input_stats=True",
)


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    activation: str | None = None,
) -> Tensor:
    """Each channel brought to mean 0 and variance 1, as `torch.nn.functional.batch_norm`.

    An `activation` of "relu", "silu" or "gelu" follows in the same kernel.
    """
    tensors = input, running_mean, running_var, weight, bias
    momentum = as_number("batch_norm", "momentum", momentum)
    return _whole_batch_norm(tensors, *tensors, bool(training), momentum, eps, activation=activation)


def instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    activation: str | None = None,
) -> Tensor:
    """Each sample's channels brought to mean 0 and variance 1, as `torch.nn.functional.instance_norm`.

    An `activation` of "relu", "silu" or "gelu" follows in the same kernel.
    """
    tensors = input, running_mean, running_var, weight, bias
    momentum = as_number("instance_norm", "momentum", momentum)
    return _whole_instance_norm(
        tensors, *tensors, bool(use_input_stats), momentum, eps, activation=activation
    )
