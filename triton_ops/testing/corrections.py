"""Where eager in float64 is not the truth as it stands."""

import contextlib
import math
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from triton_ops.testing.compare import tensors_in

_SAFE_EXPONENT = 900  # of two, with room for a sum


def _name_of(func: Any) -> str:
    """Without the overload."""
    return getattr(func, "__name__", "").partition(".")[0]


class EpsOfFloat32(TorchFunctionMode):
    """The default eps of rms_norm follows the dtype, so once widened it would compute another function."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if _name_of(func) in ("rms_norm", "_fused_rms_norm"):
            eps = args[3] if args[3:] else kwargs.get("eps")
            args, kwargs["eps"] = args[:3], torch.finfo(torch.float32).eps if eps is None else eps
        return func(*args, **kwargs)


class RmsByDefinition(TorchFunctionMode):
    """On CUDA a narrow row's mean square comes from its variance, which an infinity turns into NaN."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        found = func(*args, **(kwargs := kwargs or {}))
        if _name_of(func) not in ("rms_norm", "_fused_rms_norm"):
            return found
        named = dict(zip(("input", "normalized_shape", "weight", "eps"), args)) | kwargs
        x, weight, eps = named["input"], named.get("weight"), named.get("eps")
        squares = x.square().mean(tuple(range(-len(named["normalized_shape"]), 0)), True)
        rstd = (squares + (torch.finfo(x.dtype).eps if eps is None else eps)).rsqrt()
        exact = (x * rstd if weight is None else x * rstd * weight), rstd.detach()
        results = tuple(torch.empty_like(each).copy_(value) for each, value in zip(tensors_in(found), exact))
        return results if isinstance(found, tuple) else results[0]


class NormsInRange(TorchFunctionMode):
    """Scales the lines whose powers would leave even the range of float64, as for a norm of order 1000."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        named = dict(zip(("x", "ord", "dim", "keepdim"), args)) | kwargs
        is_norm = _name_of(func) == "linalg_vector_norm" and args and args[0].dtype == torch.float64
        if not (is_norm and args[0].numel() and 1 < abs(order := named.get("ord", 2)) < math.inf):
            return func(*args, **kwargs)
        extreme = torch.linalg.vector_norm(args[0].detach(), order * math.inf, named.get("dim"), keepdim=True)
        exponent = (order * extreme.log2()).abs()
        scale = extreme.where((exponent > _SAFE_EXPONENT) & exponent.isfinite(), 1)
        norm = func(args[0] / scale, *args[1:], **kwargs)
        scale = scale.reshape(norm.shape)
        return norm * scale if kwargs.get("out") is None else norm.mul_(scale)


def has_float64(arguments: Any) -> bool:
    return any(x.dtype == torch.float64 for x in tensors_in(arguments))


def corrected(mode: type[TorchFunctionMode], eager: Callable[..., Any]) -> Callable[..., Any]:
    """`eager`, under the mode whenever it runs in float64."""

    def call(*args: Any, **kwargs: Any) -> Any:
        with mode() if has_float64((args, kwargs)) else contextlib.nullcontext():
            return eager(*args, **kwargs)

    return call
