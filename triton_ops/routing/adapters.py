"""The aten ops whose names or arguments are not ours."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch

from triton_ops.library.op import TRANSFER, Values
from triton_ops.library.register import REGISTERED
from triton_ops.ops.normalize.layer_norm import default_eps
from triton_ops.ops.pointwise.gradient import trace
from triton_ops.ops.pointwise.gradient.fused import cached_trace

Named = dict[str, Any]
Adapter = Callable[[Named], Named | str]
"""From aten's arguments to ours, or to the reason why we have no such call."""

_MIXED = "types that eager mixes in its own way"


def unchanged(named: Named) -> Named:
    return named


def left_to_aten(op: str, values: Values) -> str | None:
    """Why a call that our op would take is not routed: aten may raise or warn where we would not."""
    fills_from_tensor = op in ("masked_fill", "_fill") and isinstance(values[-1], torch.Tensor)
    if fills_from_tensor and values[-1].dtype != values[0].dtype:
        return "a value of another type, which may overflow"
    if op == "where" and values[0].dtype == torch.uint8:
        return "a deprecated type of condition"
    return None


def _conversion(named: Named) -> Named | str:
    x, device = named["self"], named["device"]
    if device is not None and (device.type != x.device.type or device.index not in (None, x.device.index)):
        return TRANSFER
    if named["pin_memory"] or named["layout"] not in (None, torch.strided):
        return "pinned memory, or another layout"
    return named | {"dtype": named["dtype"] or x.dtype}


def _derivative_of(name: str) -> Callable[..., Any]:
    op: Any = REGISTERED[name].op
    return inspect.unwrap(op.derivatives.grads[0])


def _elu_derivative_from_result(g: Any, out: Any, alpha: float, scale: float, input_scale: float) -> Any:
    return trace.where(out <= 0, g * input_scale * (out + alpha * scale), g * scale)


def _backward(formula: Callable[..., Any], *names: str, first: tuple[int, int] = (0, 1)) -> Adapter:
    """`names` are aten's for the formula's arguments after the gradient."""

    def adapt(named: Named) -> Named | str:
        tensors, numbers = (named["grad_output"], named[names[0]]), [named[name] for name in names[1:]]
        if tensors[0].dtype != tensors[1].dtype or not tensors[0].is_floating_point():
            return "not two tensors of one float type"
        kinds = (trace.TENSOR, trace.TENSOR, *numbers)
        traced = cached_trace(formula, kinds, repr(numbers), first)
        return {"tensors": [tensors[k] for k in first], "numbers": list(traced.numbers), "steps": traced.text}

    return adapt


def _backwards() -> Iterator[tuple[str, Adapter]]:
    for name, names in {
        "silu": ("self",),
        "hardsigmoid": ("self",),
        "hardswish": ("self",),
        "softplus": ("self", "beta", "threshold"),
        "hardtanh": ("self", "min_val", "max_val"),
    }.items():
        yield name, _backward(_derivative_of(name), *names)

    # aten hands these only the result, where our own derivatives keep the input.
    yield "sigmoid", _backward(lambda g, out: g * (1 - out) * out, "output")
    yield "tanh", _backward(lambda g, out: g * ((1 - out) * (1 + out)), "output")

    mish = _derivative_of("mish")
    yield "mish", _backward(lambda g, x: mish(g, x) + x * 0, "self")  # aten's is NaN at an infinity

    gelu = _backward(_derivative_of("gelu"), "self", "approximate")
    yield "gelu", lambda named: gelu(named) if named["approximate"] in ("none", "tanh") else "unknown form"

    # These two ops of aten follow the strides of `self` before those of the gradient.
    cut = _backward(lambda g, x, limit: trace.where(x <= limit, 0, g), "self", "threshold", first=(1, 0))
    yield "threshold", cut
    leaky = _backward(_derivative_of("leaky_relu"), "self", "negative_slope", first=(1, 0))
    lost = "a negative slope, in place"
    yield "leaky_relu", lambda x: lost if x["self_is_result"] and x["negative_slope"] < 0 else leaky(x)

    names = ("self_or_result", "alpha", "scale", "input_scale")
    elu = [
        _backward(derivative, *names) for derivative in (_derivative_of("elu"), _elu_derivative_from_result)
    ]
    yield "elu", lambda x: lost if x["is_result"] and x["alpha"] < 0 else elu[x["is_result"]](x)


def _softmax(named: Named) -> Named | str:
    x = named["self"]
    if named["half_to_float"] and (x.is_cpu or x.dtype != torch.float16):
        return _MIXED
    return named | {"dtype": torch.float32 if named["half_to_float"] else None}


def _softmax_backward(named: Named) -> Named | str:
    g, out, wanted = named["grad_output"], named["output"], named["input_dtype"]
    narrows = (g.dtype, wanted) == (torch.float32, torch.float16) and not g.is_cpu
    return named if g.dtype == out.dtype and (g.dtype == wanted or narrows) else _MIXED


def _norm_layer(named: Named) -> Named | str:
    """Forward or backward."""
    x, shape = named["input"], tuple(named["normalized_shape"])
    if not shape or tuple(x.shape[-len(shape) :]) != shape or not x.numel():
        return "no elements, or not the normalized shape"
    if named.get("bias") is not None and tuple(named["bias"].shape) != shape:  # our backward op never sees it
        return "a bias of another shape"
    if any(
        each is not None and each.dtype != x.dtype for each in map(named.get, ("weight", "bias", "grad_out"))
    ):
        return _MIXED
    wanted = list(named.get("output_mask", ()))
    if any(flag and named.get(name) is None for name, flag in zip(("weight", "bias"), wanted[1:])):
        return "the gradient of nothing"
    eps = default_eps(x) if named.get("eps") is None else named["eps"]
    stats_dtype = x.dtype if x.is_cpu and "bias" in named else None
    return named | {"rank": len(shape), "eps": eps, "stats_dtype": stats_dtype, "wanted": wanted}


_OTHER_NAMES = {
    "linalg_vector_norm": "vector_norm",
    "im2col": "unfold",
    "col2im": "fold",
    "_prelu_kernel": "_prelu",
    "constant_pad_nd": "pad",
    "_logcumsumexp": "logcumsumexp",
    "clamp_min": "clamp",
    "clamp_max": "clamp",
    "__lshift__": "bitwise_left_shift",
    "__rshift__": "bitwise_right_shift",
    "copy_": "_copy",
    "fill_": "_fill",
}


def adapters() -> dict[str, tuple[str, Adapter]]:
    """For each name in aten: our op, and how to call it."""
    return {
        **{name: (ours, unchanged) for name, ours in _OTHER_NAMES.items()},
        **{f"{name}_backward": ("_derivative", adapt) for name, adapt in _backwards()},
        "_softmax": ("softmax", _softmax),
        "_log_softmax": ("log_softmax", _softmax),
        "_softmax_backward_data": ("_softmax_backward", _softmax_backward),
        "_log_softmax_backward_data": ("_log_softmax_backward", _softmax_backward),
        "native_layer_norm": ("_layer_norm", _norm_layer),
        "native_layer_norm_backward": ("_layer_norm_backward", _norm_layer),
        "_fused_rms_norm": ("_rms_norm", _norm_layer),
        "_fused_rms_norm_backward": ("_rms_norm_backward", _norm_layer),
        "_to_copy": ("_to_copy", _conversion),
        "rsub": ("sub", lambda named: named | {"self": named["other"], "other": named["self"]}),
        "zero_": ("_fill", lambda named: named | {"value": 0}),
        "gather": ("gather", lambda named: "a sparse gradient" if named["sparse_grad"] else named),
    }
