"""add_rms_norm and add_layer_norm: a residual connection, and the norm layer that follows it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from triton_ops._compat.dispatcher import autocast_devices
from triton_ops.kernels.normalize import residual as normalizers
from triton_ops.kernels.normalize.layer_norm import Options
from triton_ops.kernels.normalize.normalizer import Normalizer
from triton_ops.library import Output, Outs, Values, register
from triton_ops.library.autocast import is_autocast
from triton_ops.library.derivatives import Derivatives, Saved, Tensors, total
from triton_ops.library.function import OpFunction
from triton_ops.library.op import contiguous_layout
from triton_ops.library.register import READS_AUTOCAST, register_composite
from triton_ops.ops.normalize import layer_norm as layers
from triton_ops.ops.normalize.base import Work, check_shape, device_of, widest
from triton_ops.runtime.launch import TRITON_TYPES

__all__ = ["add_layer_norm", "add_rms_norm"]


def _sum_type(x: Tensor, residual: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, residual.dtype)


class _Added(layers.Layer):
    def meta(self, values: Values, outs: Outs) -> tuple[Output, ...]:
        (x, residual, *affine), params = self.split(values)
        stats = contiguous_layout(layers.stats_shape(x, params["rank"]))
        check_shape("residual", residual, x.shape)
        for name, each in zip(self.operands[2:], affine):
            check_shape(name, each, x.shape[-params["rank"] :])
        added = Output(contiguous_layout(x.shape), _sum_type(x, residual), device_of([x, residual, *affine]))
        statistic = Output(stats, params["stats_dtype"] or widest(x, residual, *affine), added.device)
        return added._replace(dtype=params["out_dtype"] or added.dtype), added, *(statistic for _ in affine)

    def work(self, x: Tensor, *_: Any, rank: int, eps: float, **__: Any) -> Work:  # type: ignore[override]
        outputs = {"result": [0, 1], "stats": range(2, len(self.outputs))}
        inputs = {"streamed": [0, 1], "weight": [2], "bias": range(3, len(self.operands))}
        return Work(layers.last_dims(x, rank), outputs, inputs, number=eps)

    def normalizer_for(self, values: Values) -> Normalizer:
        options = self.normalizer.options._replace(sum_type=TRITON_TYPES[_sum_type(*values[:2])])
        return self.normalizer._replace(options=options)


def _formula(
    x: Tensor, residual: Tensor, *affine: Tensor | None, out_dtype: torch.dtype | None = None, **params: Any
) -> tuple[Tensor, ...]:
    added = (x + residual).contiguous()
    out, *stats = layers.layer(len(affine) == 2, added.to(out_dtype or added.dtype), *affine, **params)
    return out, added, *stats


class _Gradients(layers.Gradients):
    """The last operand is the sum's own gradient."""

    def meta(self, values: Values, outs: Outs) -> tuple[Output, ...]:
        (*operands, of_sum), params = self.split(values)
        check_shape("the gradient of the sum", of_sum, operands[1].shape)
        device_of([operands[1], of_sum])
        return layers.describe_gradients(len(self.outputs), *operands, **params)

    def work(self, *operands: Any, **params: Any) -> Work:
        work, last = super().work(*operands[:-1], **params), len(operands) - 1
        return work._replace(inputs={**work.inputs, "streamed": [0, 1, last]})


def _gradients_formula(g: Tensor, x: Tensor, *others: Any, **params: Any) -> tuple[Tensor, ...]:
    *others_of_layer, of_sum = others
    of_x, *of_affine = layers.gradients(g, x.to(widest(g, x, *others)), *others_of_layer, **params)
    types = layers.gradient_types(x, others_of_layer[-1], params.get("bias_dtype"))
    return tuple(
        each.to(dtype)
        for each, dtype in zip((of_x + of_sum if params["wanted"][0] else of_x, *of_affine), types)
    )


@dataclass
class _Derivatives(Derivatives):
    """Those of the layer, whose input is the sum."""

    layer: layers.InOneKernel
    backward_op: OpFunction

    def needs(self, operand: int, forward: bool) -> Sequence[str]:
        return ["sum" if name == "input" else name for name in self.layer.needs(operand - 1, forward)]

    def backward(self, gradients: Tensors, saved: Saved, wanted: Sequence[bool]) -> Tensors:
        (g, of_sum), saved, flags = (
            gradients[:2],
            {**saved, "input": saved["sum"]},
            [any(wanted[:2]), *wanted[2:]],
        )
        if g is not None and of_sum is not None and flags[0] and not self.layer.needs_new_stats(saved):
            of_sum, *of_affine = self.layer.call(self.backward_op, g, saved, flags, of_sum)
        else:
            through, *of_affine = self.layer.backward([g], saved, flags)
            of_sum = total([x for x in (through, of_sum) if x is not None]) if flags[0] else None
        return of_sum, of_sum, *of_affine

    def jvp(self, tangents: Tensors, saved: Saved) -> Tensors:
        of_sum = total([t for t in tangents[:2] if t is not None])
        return *self.layer.jvp([of_sum, *tangents[2:]], {**saved, "input": saved["sum"]}), of_sum


def _register(name: str, layer: layers.InOneKernel) -> OpFunction:
    centered, stats = "mean" in layer.stats, ", ".join(f"Tensor {each}" for each in layer.stats)

    def if_centered(text: str) -> str:
        return f", {text}" if centered else ""

    shared: dict[str, Any] = {"aten": (), "autocast": None, "decompose_when_compiled": False}
    gate = replace(layers.GATE, sizes=())
    backward = _Gradients(
        schema=f"_{name}_backward(Tensor grad_out, Tensor input, {stats}, Tensor? weight, "
        f"Tensor grad_sum, *, int rank, bool[] wanted{if_centered('ScalarType? bias_dtype=None')})"
        f" -> (Tensor grad_input, Tensor grad_weight{if_centered('Tensor grad_bias')})",
        gate=replace(gate, replayable=False),
        normalizer=normalizers.gradient(Options(centered)),
        formula=_gradients_formula,
        **shared,
    )
    forward = _Added(
        schema=f"_{name}(Tensor input, Tensor residual, Tensor? weight{if_centered('Tensor? bias')}, "
        f"{layers.FORWARD_PARAMS}, ScalarType? out_dtype=None)"
        f" -> (Tensor out, Tensor sum, {stats})",
        public_name=name,
        gate=replace(gate, gives_statistics=True),
        differences="Not in torch.",
        normalizer=normalizers.forward(Options(centered)),
        formula=_formula,
        derivatives=_Derivatives(layer, register(backward)),
        **shared,
    )
    return register(forward)


_add_rms_norm = _register("add_rms_norm", layers.RMS_DERIVATIVES)
_add_layer_norm = _register("add_layer_norm", layers.LAYER_DERIVATIVES)


def _rank(affine: Sequence[Tensor | None]) -> int:
    return next((each.ndim for each in affine if each is not None), 1)


def _apply(
    op: OpFunction, layer: str, x: Tensor, residual: Tensor, *affine: Tensor | None, eps: float
) -> Any:
    rank = _rank(affine)
    widens = is_autocast(x) and is_autocast(residual) and x.device.type in autocast_devices(layer)
    stats_dtype, out_dtype = layers.stats_type(x, rank, len(affine)), torch.float32 if widens else None
    return op(x, residual, *affine, rank=rank, eps=eps, stats_dtype=stats_dtype, out_dtype=out_dtype)[:2]


def _rms(x: Tensor, residual: Tensor, weight: Tensor | None = None, eps: float | None = None) -> Any:
    eps = layers.default_eps(_sum_type(x, residual)) if eps is None else eps
    return _apply(_add_rms_norm, "rms_norm", x, residual, weight, eps=eps)


def _layer(
    x: Tensor, residual: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Any:
    return _apply(_add_layer_norm, "layer_norm", x, residual, weight, bias, eps=eps)


def _in_eager(
    layer: Any, count: int, x: Tensor, residual: Tensor, *others: Any, **options: Any
) -> tuple[Tensor, Tensor]:
    added = x + residual
    return layer(added, added.shape[-_rank(others[:count]) :], *others, **options), added


_ARGUMENTS = "Tensor input, Tensor residual, Tensor? weight=None"
_whole_rms = register_composite(
    f"add_rms_norm({_ARGUMENTS}, float? eps=None) -> (Tensor, Tensor)",
    _rms,
    autocast=None,
    eager=partial(_in_eager, functional.rms_norm, 1),
    also_at=READS_AUTOCAST,
)
_whole_layer = register_composite(
    f"add_layer_norm({_ARGUMENTS}, Tensor? bias=None, float eps=1e-05) -> (Tensor, Tensor)",
    _layer,
    autocast=None,
    eager=partial(_in_eager, functional.layer_norm, 2),
    also_at=READS_AUTOCAST,
)


def add_rms_norm(
    input: Tensor, residual: Tensor, weight: Tensor | None = None, eps: float | None = None
) -> tuple[Tensor, Tensor]:
    """`rms_norm` of ``input + residual`` over the weight's dims, or else the last, and that sum."""
    return _whole_rms((input, residual, weight), input, residual, weight, eps)


def add_layer_norm(
    input: Tensor,
    residual: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> tuple[Tensor, Tensor]:
    """`layer_norm` of ``input + residual`` over the weight's dims, or else the last, and that sum."""
    return _whole_layer((input, residual, weight, bias), input, residual, weight, bias, eps)
