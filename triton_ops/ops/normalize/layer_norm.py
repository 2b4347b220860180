"""layer_norm and rms_norm. The private ops behind them also give each row's statistics, for the gradient.

Their `rank` says how many of the last dims are normalized.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from triton_ops import dtypes
from triton_ops._compat.compiler import known_true
from triton_ops.iterator import Ints
from triton_ops.kernels.normalize import layer_norm_rescaled as normalizers
from triton_ops.kernels.normalize.layer_norm import Options
from triton_ops.library import Aten, Output, Outs, Values, register
from triton_ops.library.aten import MIXED_TYPES, Named
from triton_ops.library.autocast import to_float32
from triton_ops.library.decomposition import on_our_ops
from triton_ops.library.derivatives import Saved, Tensors
from triton_ops.library.dtensor.rule import Labels, ShardingRule
from triton_ops.library.function import OpFunction, listed
from triton_ops.library.gate import CONDITIONED
from triton_ops.library.op import NOTHING, contiguous_layout
from triton_ops.library.register import register_composite
from triton_ops.ops.normalize import formulas
from triton_ops.ops.normalize.base import (
    ANY_TYPES,
    NAN_OR_INFINITE,
    NormalizingOp,
    Work,
    check_shape,
    device_of,
    gradient_types,
    widest,
)
from triton_ops.ops.normalize.derivatives import LayerDerivatives

__all__ = ["layer_norm", "rms_norm"]


def last_dims(x: Tensor, rank: int) -> Ints:
    if not 1 <= rank <= x.ndim:
        raise RuntimeError(f"cannot normalize {rank} of {x.ndim} dimension(s)")
    return tuple(range(x.ndim - rank, x.ndim))


def stats_shape(x: Tensor, rank: int) -> Ints:
    return (*x.shape[: last_dims(x, rank)[0]], *[1] * rank)


class Layer(NormalizingOp):
    def meta(self, values: Values, outs: Outs) -> tuple[Output, ...]:
        (x, *affine), params = self.split(values)
        device, stats = device_of([x, *affine]), contiguous_layout(stats_shape(x, params["rank"]))
        for name, each in zip(self.operands[1:], affine):
            check_shape(name, each, x.shape[-params["rank"] :])
        statistic = Output(stats, params["stats_dtype"] or widest(x, *affine), device)
        return Output(contiguous_layout(x.shape), x.dtype, device), *(statistic for _ in self.outputs[1:])

    def work(self, x: Tensor, *_: Any, rank: int, eps: float, **__: Any) -> Work:  # type: ignore[override]
        outputs = {"result": [0], "stats": range(1, len(self.outputs))}
        inputs = {"streamed": [0], "weight": [1], "bias": range(2, len(self.operands))}
        return Work(last_dims(x, rank), outputs, inputs, number=eps)


def describe_gradients(
    count: int,
    g: Tensor,
    x: Tensor,
    *others: Any,
    rank: int,
    wanted: Sequence[bool],
    bias_dtype: torch.dtype | None = None,
) -> tuple[Output, ...]:
    (*stats, weight), device = others, device_of([g, x, *others])
    for each in stats:
        check_shape("the statistics", each, stats_shape(x, rank))
    check_shape("the gradient", g, x.shape)
    check_shape("weight", weight, x.shape[-rank:])
    if len(wanted) != count:
        raise RuntimeError(f"expected {count} flags for the gradients, not {len(wanted)}")
    shapes = x.shape, x.shape[-rank:], x.shape[-rank:]
    return tuple(
        Output(contiguous_layout(shape) if flag else NOTHING, dtype, device)
        for shape, dtype, flag in zip(shapes, gradient_types(x, weight, bias_dtype), wanted)
    )


class Gradients(NormalizingOp):
    """The operands are the gradient, the input, any mean, the inverse deviation, and the weight."""

    def meta(self, values: Values, outs: Outs) -> tuple[Output, ...]:
        operands, params = self.split(values)
        return describe_gradients(len(self.outputs), *operands, **params)

    def sharding_rule(self, values: Values) -> ShardingRule:
        rule, (_, params) = super().sharding_rule(values), self.split(values)
        labels: list[Labels] = [range(len(rule.shape)), *[[None] * params["rank"]] * 2]
        return rule._replace(outputs=labels)

    def work(self, g: Tensor, *others: Any, rank: int, wanted: Sequence[bool], **__: Any) -> Work:  # type: ignore[override]
        roles = zip(("result", "weight_sum", "bias_sum"), wanted)
        outputs = {role: [k] for k, (role, flag) in enumerate(roles) if flag}
        weight = len(others)
        return Work(
            last_dims(g, rank), outputs, {"streamed": [0, 1], "given": range(2, weight), "weight": [weight]}
        )


def layer(
    centered: bool,
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    rank: int,
    eps: float,
    stats_dtype: torch.dtype | None = None,
) -> tuple[Tensor, ...]:
    wide = torch.promote_types(widest(x, weight, bias), stats_dtype or torch.float32)
    normal, stats, _ = formulas.standardized(x.to(wide), last_dims(x, rank), eps, centered=centered)
    y = formulas.affine(normal, weight, bias).to(x.dtype)
    return y.contiguous(), *(each.to(stats_dtype or wide).contiguous() for each in stats)


def _layer_norm_in_aten(
    x: Tensor, *affine: Tensor | None, rank: int, eps: float, stats_dtype: torch.dtype | None = None
) -> tuple[Tensor, ...]:
    wide = widest(x, *affine)
    weight, bias = (each if each is None else each.to(wide) for each in affine)
    y, *stats = torch.native_layer_norm(x.to(wide), x.shape[-rank:], weight, bias, eps)
    return y.to(x.dtype), *(each.to(stats_dtype or wide) for each in stats)


def gradients(
    g: Tensor,
    x: Tensor,
    *others: Any,
    rank: int,
    wanted: Sequence[bool],
    bias_dtype: torch.dtype | None = None,
    lift: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """`x` may be the input times a `lift`."""
    *stats, weight = others
    types, wide, dims = gradient_types(x, weight, bias_dtype), widest(g, x, *others), last_dims(x, rank)
    normal, rstd = formulas.normal_of(x.to(wide), stats, dims)
    found = formulas.gradients(
        g.to(wide),
        normal,
        rstd,
        weight,
        dims=dims,
        shared=tuple(range(dims[0])),
        centered=len(stats) == 2,
        lift=lift,
    )
    return tuple(
        formula().to(dtype).contiguous() if flag else x.new_empty(0, dtype=dtype)
        for formula, dtype, flag in zip(found, types, wanted)
    )


@dataclass
class InOneKernel(LayerDerivatives):
    backward_op: OpFunction
    stats: tuple[str, ...]

    def needs(self, operand: int, forward: bool) -> Sequence[str]:
        affine = ("weight", "bias") if operand == 2 else ("weight",)
        return "input", *affine, "rank", "eps", *self.stats

    def standardized(self, x: Tensor, saved: Saved) -> Sequence[Tensor]:
        op = _layer_norm if "mean" in self.stats else _rms_norm
        nothing = [None] * len(self.stats)
        return op(x, *nothing, rank=saved["rank"], eps=saved["eps"], stats_dtype=torch.float64)

    def gradients(self, g: Tensor, saved: Saved, wanted: Sequence[bool], lift: Tensor | None) -> Tensors:
        run = self.backward_op if lift is None else on_our_ops(functools.partial(gradients, lift=lift))
        return self.call(run, g, saved, wanted)

    def call(
        self, run: Callable[..., Any], g: Tensor, saved: Saved, wanted: Sequence[bool], *more: Tensor
    ) -> Any:
        bias = {"bias_dtype": saved["bias"].dtype} if "bias" in saved else {}
        operands = (saved[name] for name in ("input", *self.stats, "weight"))
        return run(g, *operands, *more, rank=saved["rank"], wanted=list(wanted), **bias)


def _from_aten(named: Named) -> Named | str:
    """Forward or backward."""
    x, shape = named["input"], tuple(named["normalized_shape"])
    if not shape or tuple(x.shape[-len(shape) :]) != shape or not x.numel():
        return "no elements, or not the normalized shape"
    if named.get("bias") is not None and tuple(named["bias"].shape) != shape:  # our backward op never sees it
        return "a bias of another shape"
    if any(
        each is not None and each.dtype != x.dtype for each in map(named.get, ("weight", "bias", "grad_out"))
    ):
        return MIXED_TYPES
    wanted = list(named.get("output_mask", ()))
    if any(flag and named.get(name) is None for name, flag in zip(("weight", "bias"), wanted[1:])):
        return "the gradient of nothing"
    eps = default_eps(x.dtype) if named.get("eps") is None else named["eps"]
    stats_dtype = x.dtype if x.is_cpu and "bias" in named else None
    return named | {"rank": len(shape), "eps": eps, "stats_dtype": stats_dtype, "wanted": wanted}


FORWARD_PARAMS = "*, int rank, float eps, ScalarType? stats_dtype=None"
GATE = replace(NAN_OR_INFINITE, tolerance=CONDITIONED, sizes=("normalized_shape",))
_LAYER_GATE = replace(GATE, gives_statistics=True)

_layer_norm_backward = register(
    Gradients(
        schema="_layer_norm_backward(Tensor grad_out, Tensor input, Tensor mean, Tensor rstd, "
        "Tensor? weight=None, *, int rank, bool[] wanted, ScalarType? bias_dtype=None)"
        " -> (Tensor grad_input, Tensor grad_weight, Tensor grad_bias)",
        aten=[Aten("native_layer_norm_backward", _from_aten)],
        autocast=None,
        gate=GATE,
        normalizer=normalizers.gradient(Options(centered=True)),
        formula=gradients,
    )
)
LAYER_DERIVATIVES = InOneKernel(_layer_norm_backward, ("mean", "rstd"))
_layer_norm = register(
    Layer(
        schema=f"_layer_norm(Tensor input, Tensor? weight=None, Tensor? bias=None, {FORWARD_PARAMS})"
        " -> (Tensor out, Tensor mean, Tensor rstd)",
        public_name="layer_norm",
        aten=[Aten("native_layer_norm", _from_aten)],
        autocast=None,
        gate=_LAYER_GATE,
        differences=ANY_TYPES,
        normalizer=normalizers.forward(Options(centered=True)),
        reference=_layer_norm_in_aten,
        formula=functools.partial(layer, True),
        derivatives=LAYER_DERIVATIVES,
    )
)
_rms_norm_backward = register(
    Gradients(
        schema="_rms_norm_backward(Tensor grad_out, Tensor input, Tensor rstd, Tensor? weight=None, "
        "*, int rank, bool[] wanted) -> (Tensor grad_input, Tensor grad_weight)",
        aten=[Aten("_fused_rms_norm_backward", _from_aten)],
        autocast=None,
        gate=GATE,
        normalizer=normalizers.gradient(Options(centered=False)),
        formula=gradients,
    )
)
RMS_DERIVATIVES = InOneKernel(_rms_norm_backward, ("rstd",))
_rms_norm = register(
    Layer(
        schema=f"_rms_norm(Tensor input, Tensor? weight=None, {FORWARD_PARAMS}) -> (Tensor out, Tensor rstd)",
        public_name="rms_norm",
        aten=[Aten("_fused_rms_norm", _from_aten)],
        autocast=None,
        gate=replace(_LAYER_GATE, non_finite=(-math.inf, math.inf, math.nan)),
        differences=ANY_TYPES,
        normalizer=normalizers.forward(Options(centered=False)),
        formula=functools.partial(layer, False),
        derivatives=RMS_DERIVATIVES,
    )
)


def rank_of(name: str, x: Tensor, normalized_shape: Sequence[int]) -> int:
    rank = len(normalized_shape)
    if not rank:
        raise RuntimeError(f"triton_ops.{name}: Expected normalized_shape to be at least 1-dimensional")
    if rank > x.ndim or tuple(x.shape[-rank:]) != tuple(normalized_shape):
        error = ValueError if name == "rms_norm" and rank > x.ndim else RuntimeError
        raise error(
            f"triton_ops.{name}: Given normalized_shape={list(normalized_shape)}, expected input with shape "
            f"[*, {', '.join(map(str, normalized_shape))}], but got input of size {list(x.shape)}"
        )
    return rank


def default_eps(dtype: torch.dtype) -> float:
    """Integers get one too, so that the op itself refuses them."""
    return torch.finfo(dtypes.compute_type(dtypes.floating(dtype))).eps


def stats_type(x: Tensor, rank: int, stats: int) -> torch.dtype | None:
    """In a row with no more elements than statistics, the gradient's terms cancel but for what eps leaves."""
    return (
        torch.float64 if known_true(math.prod(x.shape[-rank:]) <= stats) and x.is_floating_point() else None
    )


def _apply(op: OpFunction, x: Tensor, *affine: Tensor | None, rank: int, eps: float) -> Tensor:
    return op(x, *affine, rank=rank, eps=eps, stats_dtype=stats_type(x, rank, len(affine)))[0]


def _public_layer_norm(
    x: Tensor,
    shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Any:
    return _apply(_layer_norm, x, weight, bias, rank=rank_of("layer_norm", x, shape), eps=eps)


def _public_rms_norm(
    x: Tensor, shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Any:
    eps = default_eps(x.dtype) if eps is None else eps
    return _apply(_rms_norm, x, weight, rank=rank_of("rms_norm", x, shape), eps=eps)


_ARGUMENTS = "Tensor input, SymInt[] normalized_shape, Tensor? weight=None"
_whole_layer_norm = register_composite(
    f"layer_norm({_ARGUMENTS}, Tensor? bias=None, float eps=1e-05) -> Tensor",
    _public_layer_norm,
    autocast=to_float32,
)
_whole_rms_norm = register_composite(
    f"rms_norm({_ARGUMENTS}, float? eps=None) -> Tensor", _public_rms_norm, autocast=to_float32
)


def layer_norm(
    input: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """The last dims brought to mean 0 and variance 1, as `torch.nn.functional.layer_norm`."""
    return _whole_layer_norm((input, weight, bias), input, listed(normalized_shape), weight, bias, eps)


def rms_norm(
    input: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Tensor:
    """The last dims over their root mean square, as `torch.nn.functional.rms_norm`."""
    return _whole_rms_norm((input, weight), input, listed(normalized_shape), weight, eps)
