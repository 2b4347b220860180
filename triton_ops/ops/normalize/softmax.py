"""softmax and log_softmax."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from triton_ops import dtypes
from triton_ops._compat.compiler import known_true
from triton_ops.iterator import Ints, with_size
from triton_ops.kernels.normalize import softmax as normalizers
from triton_ops.library import Aten, Gate, Output, Outs, Values, autocast, register
from triton_ops.library.aten import MIXED_TYPES, Named
from triton_ops.library.checks import one_device, wrap_dim
from triton_ops.library.derivatives import PerOperand, is_last_derivative
from triton_ops.library.gate import EXPONENTS, NOISY
from triton_ops.library.op import contiguous_layout
from triton_ops.ops.formula_steps import exp
from triton_ops.ops.normalize.base import (
    NAN_OR_INFINITE,
    NormalizingOp,
    Work,
    check_floats,
    check_shape,
    widest,
)
from triton_ops.ops.pointwise.base.formulas import without_overflow
from triton_ops.ops.pointwise.copy import to
from triton_ops.ops.reduce.logsumexp import logsumexp_tangent

__all__ = ["log_softmax", "softmax"]

_NARROW = 1024  # beyond it, eager changes its kernel
_VECTOR = 8  # of halves
_HELD = 16384  # the longest row that a program holds, of fp32 or of two tensors of halves


def _stats_shape(x: Tensor, dim: int) -> Ints:
    return with_size(x.shape, wrap_dim(dim, x.ndim), 1)


def _lines(x: Tensor, dim: int) -> tuple[int, int]:
    """Their length, and how many lie side by side."""
    return (x.shape[dim], math.prod(x.shape[wrap_dim(dim, x.ndim) + 1 :])) if x.ndim else (1, 1)


class _Softmax(NormalizingOp):
    """Any further outputs are each row's peak, and the probability of that."""

    def meta(self, values: Values, outs: Outs) -> tuple[Output, ...]:
        x, dim, dtype = values
        wrap_dim(dim, x.ndim)
        if dtypes.is_integral(result := dtype or x.dtype):
            raise NotImplementedError(f"not implemented for {dtypes.short_name(result)}")
        stats = Output(contiguous_layout(_stats_shape(x, dim)), dtypes.compute_type(result), x.device)
        return Output(contiguous_layout(x.shape), result, x.device), *(stats for _ in self.outputs[1:])

    def loses_to_eager(self, values: Values) -> bool:
        """We load an unaligned row by single elements. That loses if it is narrow, or too long to hold."""
        x, dim, _ = values
        width, lanes = _lines(x, dim)
        if lanes % _VECTOR == 0:
            return False
        is_long = width > 2 * _HELD if x.itemsize == 2 else _HELD < width <= 2 * _HELD
        return 1 < lanes < _VECTOR or (
            (width <= _NARROW or (is_long and lanes == 1)) and width % _VECTOR != 0
        )

    def work(self, x: Tensor, *, dim: int, dtype: torch.dtype | None) -> Work:  # type: ignore[override]
        outputs = {"result": [0], "stats": range(1, len(self.outputs))}
        return Work((wrap_dim(dim, x.ndim),), outputs, {"streamed": [0]}, dtype)


class _FromOutput(NormalizingOp):
    def meta(self, values: Values, outs: Outs) -> tuple[Output, ...]:
        g, out, dim, dtype = values
        wrap_dim(dim, g.ndim)
        check_floats(g, out, torch.empty(0, dtype=dtype, device="meta"))
        check_shape("the gradient", g, out.shape)
        return (Output(contiguous_layout(g.shape), dtype, one_device({g.device, out.device})),)

    def loses_to_eager(self, values: Values) -> bool:
        g, _, dim, _ = values
        width, lanes = _lines(g, dim)
        may_lose = self.name == "_log_softmax_backward" or (g.itemsize == 2 and width > _HELD)
        return may_lose and width % _VECTOR != 0 and lanes % _VECTOR != 0

    def work(self, g: Tensor, out: Tensor, *, dim: int, input_dtype: torch.dtype) -> Work:  # type: ignore[override]
        return Work((wrap_dim(dim, g.ndim),), {"result": [0]}, {"streamed": [0, 1]})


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
        return Work((wrap_dim(dim, x.ndim),), {"result": [0]}, {"streamed": [0, 1], "given": [2, 3]}, g.dtype)


def _with_stats(log: bool, x: Tensor, dim: int, dtype: torch.dtype | None = None) -> tuple[Tensor, ...]:
    x = x.to(result := dtype or x.dtype)
    check_floats(x)
    x = x.to(widest(x))
    peak = x.detach().sum(dim, True) if known_true(x.numel() == 0) else x.detach().amax(dim, True)
    total = (terms := exp(x - peak)).sum(dim, True)
    return (
        (x - peak - total.log() if log else terms / total).to(result).contiguous(),
        peak,
        total.detach().reciprocal(),
    )


def _from_output(log: bool, g: Tensor, out: Tensor, dim: int, input_dtype: torch.dtype) -> Tensor:
    g, out = (x.to(widest(g, out)) for x in (g, out))
    weighted, shares = (g, out.exp()) if log else (g * out, out)
    return (weighted - shares * weighted.sum(dim, True)).to(input_dtype).contiguous()


def _from_input(log: bool, x: Tensor, g: Tensor, peak: Tensor, top_share: Tensor, dim: int) -> Tensor:
    """`kernels/normalize/softmax.py` explains the top."""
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
    if log:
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


def _log_tangent(t: Tensor, x: Tensor, peak: Tensor, top_share: Tensor, dim: int) -> Tensor:
    """Taken from the top's tangent, which would otherwise cancel against its own share."""
    t, x = to(t, torch.float64), to(x, torch.float64)
    is_top = (x == peak) & (top_share > 0.6)
    halves = t / 2 - torch.where(is_top, t / 2, 0).sum(dim, True)
    return (halves - logsumexp_tangent(halves, x, dim, True)) * 2


def _from_aten(named: Named) -> Named | str:
    x = named["self"]
    if named["half_to_float"] and (x.is_cpu or x.dtype != torch.float16):
        return MIXED_TYPES
    return named | {"dtype": torch.float32 if named["half_to_float"] else None}


def _backward_from_aten(named: Named) -> Named | str:
    g, out, wanted = named["grad_output"], named["output"], named["input_dtype"]
    narrows = (g.dtype, wanted) == (torch.float32, torch.float16) and not g.is_cpu
    return named if g.dtype == out.dtype and (g.dtype == wanted or narrows) else MIXED_TYPES


def _register(name: str, log: bool) -> Callable[..., Tensor]:
    register(
        _FromOutput(
            schema=f"_{name}_backward(Tensor grad_output, Tensor output, int dim, ScalarType input_dtype)"
            " -> Tensor",
            aten=[Aten(f"_{name}_backward_data", _backward_from_aten)],
            autocast=None,
            gate=Gate(NOISY, accumulates=True, aten_has_gaps=True) if log else NAN_OR_INFINITE,
            normalizer=normalizers.gradient_from_output(log=log),
            formula=functools.partial(_from_output, log),
        )
    )
    backward = register(
        _FromInput(
            schema=f"_{name}_gradient(Tensor self, Tensor grad_output, Tensor peak, Tensor top_share, "
            "int dim) -> Tensor",
            aten=(),
            autocast=None,
            gate=Gate(NOISY, replayable=False),
            normalizer=normalizers.gradient_from_input(log=log),
            formula=functools.partial(_from_input, log),
        )
    )

    def grad(g: Tensor, self: Tensor, peak: Tensor, top_share: Tensor, dim: int) -> Any:
        return backward(self, g, peak, top_share, dim=dim)

    def tangent(t: Tensor, self: Tensor, peak: Tensor, top_share: Tensor, dim: int) -> Any:
        x = to(self, t.dtype)
        # The Jacobian of softmax is symmetric.
        return _log_tangent(t, x, peak, top_share, dim) if log else grad(t, x, peak, top_share, dim)

    arguments = "Tensor self, int dim, ScalarType? dtype=None"
    gate = Gate(NOISY, EXPONENTS, accumulates=True, aten_has_gaps=True)
    with_stats = register(
        _Softmax(
            schema=f"_{name}({arguments}) -> (Tensor out, Tensor peak, Tensor top_share)",
            public_name=name,
            aten=(),
            autocast=None,
            gate=replace(gate, gives_statistics=True),
            normalizer=normalizers.softmax(log=log),
            formula=functools.partial(_with_stats, log),
            derivatives=PerOperand([grad], [tangent]),
        )
    )
    plain = register(
        _Softmax(
            schema=f"{name}({arguments}) -> Tensor",
            aten=[name, Aten(f"_{name}", _from_aten)],
            autocast=autocast.in_float32(dtype_position=2),
            gate=gate,
            normalizer=normalizers.softmax(log=log),
            reference=getattr(torch, name),
            formula=lambda *args, **params: _with_stats(log, *args, **params)[0],
            recorded_as=lambda self, dim, dtype: with_stats(self, dim=dim, dtype=dtype)[0],
        )
    )

    def call(x: Tensor, dim: int, dtype: torch.dtype | None) -> Tensor:
        if isinstance(x, Tensor) and x.requires_grad and torch.is_grad_enabled():  # skips `plain`
            if found := with_stats.if_known((x,), {"dim": dim, "dtype": dtype}):
                return found[0]
        return plain(x, dim=dim, dtype=dtype)

    return call


_softmax, _log_softmax = _register("softmax", log=False), _register("log_softmax", log=True)


class _Safe(_Softmax):
    def loses_to_eager(self, values: Values) -> bool:
        """aten takes three passes."""
        return False


def _zeros_where_masked(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    x = x.to(dtype or x.dtype)
    is_masked = x.isneginf().all(dim, True)
    return _with_stats(False, x.masked_fill(is_masked, 0), dim)[0].masked_fill(is_masked, 0)


register(  # attention's, where no fused kernel takes the call
    _Safe(
        schema="_safe_softmax(Tensor self, int dim, ScalarType? dtype=None) -> Tensor",
        public_name="softmax",
        aten=[Aten("_safe_softmax", aliases=("softmax",))],
        autocast=None,
        gate=Gate(NOISY, EXPONENTS, accumulates=True, aten_has_gaps=True),
        normalizer=normalizers.softmax(log=False, safe=True),
        reference=torch.ops.aten._safe_softmax,
        formula=_zeros_where_masked,
    )
)


def softmax(input: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    """The exponentials of `input` over their sum along `dim`, as `torch.softmax`."""
    return _softmax(input, dim, dtype)


def log_softmax(input: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    """`input` minus its `logsumexp` along `dim`, as `torch.log_softmax`."""
    return _log_softmax(input, dim, dtype)
