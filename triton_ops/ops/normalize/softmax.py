"""softmax and log_softmax."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from triton_ops import dtypes
from triton_ops._compat.compiler import known_true
from triton_ops.kernels.normalize import softmax as normalizers
from triton_ops.library import Output, Outs, Param, Values, autocast, register
from triton_ops.library.checks import one_device, wrap_dim
from triton_ops.library.derivatives import PerOperand
from triton_ops.library.op import contiguous_layout
from triton_ops.ops.decomposition import exp, on_our_ops
from triton_ops.ops.normalize.base import NormalizingOp, Work, check_floats, check_shape, widest
from triton_ops.ops.pointwise.base.formulas import without_overflow
from triton_ops.ops.scan.derivatives import is_last_derivative

__all__ = ["log_softmax", "softmax"]

_DIM = Param("dim", "int", keyword_only=False)
_DTYPE = Param("dtype", "ScalarType?", None, keyword_only=False)
_STATS = ("peak", "top_share")


def _stats_shape(x: Tensor, dim: int) -> list[int]:
    return [1 if each == wrap_dim(dim, x.ndim) else size for each, size in enumerate(x.shape)]


class _Softmax(NormalizingOp):
    """Any further outputs are each row's peak, and the probability of that."""

    def meta(self, values: Values, outs: Outs) -> tuple[Output, ...]:
        x, dim, dtype = values
        wrap_dim(dim, x.ndim)
        if dtypes.is_integral(result := dtype or x.dtype):
            raise NotImplementedError(f"not implemented for {dtypes.short_name(result)}")
        stats = Output(contiguous_layout(_stats_shape(x, dim)), dtypes.compute_type(result), x.device)
        return Output(contiguous_layout(x.shape), result, x.device), *(stats for _ in self.outputs[1:])

    def work(self, x: Tensor, *, dim: int, dtype: torch.dtype | None) -> Work:  # type: ignore[override]
        outputs = {"result": [0], "stats": range(1, len(self.outputs))}
        return Work(
            normalizers.softmax(logs=self.variant),
            (wrap_dim(dim, x.ndim),),
            outputs,
            {"streamed": [0]},
            dtype,
        )


class _FromOutput(NormalizingOp):
    def meta(self, values: Values, outs: Outs) -> tuple[Output, ...]:
        g, out, dim, dtype = values
        wrap_dim(dim, g.ndim)
        check_floats(g, out, g.new_empty(0, dtype=dtype, device="meta"))
        check_shape("the gradient", g, out.shape)
        return (Output(contiguous_layout(g.shape), dtype, one_device({g.device, out.device})),)

    def work(self, g: Tensor, out: Tensor, *, dim: int, input_dtype: torch.dtype) -> Work:  # type: ignore[override]
        normalizer = normalizers.gradient_from_output(logs=self.variant)
        return Work(normalizer, (wrap_dim(dim, g.ndim),), {"result": [0]}, {"streamed": [0, 1]})


class _FromInput(NormalizingOp):
    """The input is read as the gradient's dtype, which is the result's."""

    def meta(self, values: Values, outs: Outs) -> tuple[Output, ...]:
        x, g, *stats, dim = values
        wrap_dim(dim, x.ndim)
        check_floats(x, g, *stats)
        check_shape("the gradient", g, x.shape)
        for each in stats:
            check_shape("the statistics", each, _stats_shape(x, dim))
        return (
            Output(contiguous_layout(x.shape), x.dtype, one_device({each.device for each in values[:-1]})),
        )

    def work(self, x: Tensor, g: Tensor, *_: Tensor, dim: int) -> Work:  # type: ignore[override]
        normalizer, inputs = (
            normalizers.gradient_from_input(logs=self.variant),
            {"streamed": [0, 1], "given": [2, 3]},
        )
        return Work(normalizer, (wrap_dim(dim, x.ndim),), {"result": [0]}, inputs, g.dtype)


def _with_stats(logs: bool, x: Tensor, dim: int, dtype: torch.dtype | None = None) -> tuple[Tensor, ...]:
    x = x.to(result := dtype or x.dtype)
    check_floats(x)
    x = x.to(widest(x))
    peak = x.detach().sum(dim, True) if known_true(x.numel() == 0) else x.detach().amax(dim, True)
    total = (terms := exp(x - peak)).sum(dim, True)
    return (
        (x - peak - total.log() if logs else terms / total).to(result).contiguous(),
        peak,
        total.detach().reciprocal(),
    )


def _from_output(logs: bool, g: Tensor, out: Tensor, dim: int, input_dtype: torch.dtype) -> Tensor:
    g, out = (x.to(widest(g, out)) for x in (g, out))
    weighted, shares = (g, out.exp()) if logs else (g * out, out)
    return (weighted - shares * weighted.sum(dim, True)).to(input_dtype).contiguous()


def _from_input(logs: bool, x: Tensor, g: Tensor, peak: Tensor, top_share: Tensor, dim: int) -> Tensor:
    """`kernels/softmax.py` explains the top."""
    wide = widest(g, peak, top_share)
    shifted, g, top_share = x.to(g.dtype).to(wide) - peak.detach(), g.to(wide), top_share.detach().to(wide)
    far, is_top = shifted < -80, torch.where(top_share > 0.6, shifted, 1) == 0
    e = exp(torch.where(far, shifted * 0.5, shifted))
    rest = torch.where(far, e, 1)
    share = e * top_share
    if not is_last_derivative(g, x):  # ties the statistic to the input
        share = share / ((share * rest - (share * rest).detach()).sum(dim, True) + 1)
        top_share = torch.where(is_top, share, 0).sum(dim, True)
    top, others = torch.where(is_top, g, 0).sum(dim, True), torch.where(is_top, 0, g)
    passed = torch.where(is_top, 0, top * rest * share).sum(dim, True)
    if logs:
        scale = torch.where((others.sum(dim, True) + top).isfinite(), 1, 2.0**-64).to(wide)
        summed = (others * scale).sum(dim, True)
        of_top = (passed * scale - summed * top_share) / scale
        taken = (summed + top * scale) * rest
        of_others = without_overflow(lambda part: g * part - taken * (share / scale * part))
    else:
        half_mean = (others * rest * (share * 0.5)).sum(dim, True)
        of_top = (passed * 0.5 - half_mean) * (top_share * 2)
        of_others = (g * 0.25 - (half_mean * 0.5 + top * (top_share * 0.25))) * rest * (share * 4)
    return torch.where(is_top, of_top, of_others).to(x.dtype).contiguous()


def _register(name: str, logs: bool) -> Callable[..., Tensor]:
    def formulas(formula: Callable[..., Any]) -> dict[str, Any]:
        reference = functools.partial(formula, logs)
        return {"variant": logs, "reference": reference, "composed": on_our_ops(reference)}

    params = (_DIM, Param("input_dtype", "ScalarType", keyword_only=False))
    register(
        _FromOutput(
            name=f"_{name}_backward",
            operands=("grad_output", "output"),
            params=params,
            **formulas(_from_output),
        )
    )
    operands = ("self", "grad_output", *_STATS)
    backward = register(
        _FromInput(name=f"_{name}_gradient", operands=operands, params=(_DIM,), **formulas(_from_input))
    )

    def grad(g: Tensor, self: Tensor, peak: Tensor, top_share: Tensor, dim: int) -> Any:
        return backward(self, g, peak, top_share, dim=dim)

    fields: dict[str, Any] = formulas(_with_stats) | {"operands": ("self",), "params": (_DIM, _DTYPE)}
    derivatives = PerOperand([grad], [grad])  # `composed` serves forward mode
    with_stats = register(
        _Softmax(name=f"_{name}", outputs=("out", *_STATS), derivatives=derivatives, **fields)
    )
    return register(
        _Softmax(
            name=name,
            variant=logs,
            operands=("self",),
            params=(_DIM, _DTYPE),
            reference=getattr(torch, name),
            formula=lambda *args, **params: fields["reference"](*args, **params)[0],
            recorded_as=lambda self, dim, dtype: with_stats(self, dim=dim, dtype=dtype)[0],
            composed=lambda *values: fields["composed"](*values)[0],
            autocast=autocast.in_float32(dtype_position=2),
        )
    )


_softmax, _log_softmax = _register("softmax", False), _register("log_softmax", True)


def softmax(input: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    """The exponentials of `input` over their sum along `dim`, as `torch.softmax`."""
    return _softmax(input, dim=dim, dtype=dtype)


def log_softmax(input: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    """`input` minus its `logsumexp` along `dim`, as `torch.log_softmax`."""
    return _log_softmax(input, dim=dim, dtype=dtype)
