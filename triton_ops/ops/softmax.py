"""softmax and log_softmax."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from triton_ops import dtypes
from triton_ops.kernels import normalisers
from triton_ops.library import Output, Outs, Param, Values, register
from triton_ops.library.checks import one_device, wrap_dim
from triton_ops.library.derivatives import PerOperand
from triton_ops.library.op import contiguous_layout
from triton_ops.ops import autocast
from triton_ops.ops.extrema import amax
from triton_ops.ops.normalising import (
    ATEN,
    OURS,
    NormalisingOp,
    Toolbox,
    Work,
    check_floats,
    check_shape,
    widest,
)
from triton_ops.ops.pointwise.division import div
from triton_ops.ops.pointwise.powers import log

_DIM = Param("dim", "int", keyword_only=False)


class _Softmax(NormalisingOp):
    def describe(self, values: Values, outs: Outs) -> tuple[Output, ...]:
        x, dim, dtype = values
        wrap_dim(dim, x.ndim)
        if dtypes.is_integral(dtype or x.dtype):
            raise NotImplementedError(f"not implemented for {dtypes.short_name(dtype or x.dtype)}")
        return (Output(contiguous_layout(x.shape), dtype or x.dtype, x.device),)

    def work(self, x: Tensor, *, dim: int, dtype: torch.dtype | None) -> Work:  # type: ignore[override]
        normaliser = normalisers.softmax(logs=self.variant)
        return Work(normaliser, (wrap_dim(dim, x.ndim),), {"result": [0]}, {"streamed": [0]}, dtype)


class _Gradient(NormalisingOp):
    def describe(self, values: Values, outs: Outs) -> tuple[Output, ...]:
        g, out, dim, dtype = values
        wrap_dim(dim, g.ndim)
        check_floats(g, out, g.new_empty(0, dtype=dtype, device="meta"))
        check_shape("the gradient", g, out.shape)
        return (Output(contiguous_layout(g.shape), dtype, one_device({g.device, out.device})),)

    def work(self, g: Tensor, out: Tensor, *, dim: int, input_dtype: torch.dtype) -> Work:  # type: ignore[override]
        normaliser = normalisers.softmax_gradient(logs=self.variant)
        return Work(normaliser, (wrap_dim(dim, g.ndim),), {"result": [0]}, {"streamed": [0, 1]})


def _gradient(ops: Toolbox, logs: bool, g: Tensor, out: Tensor, dim: int, input_dtype: torch.dtype) -> Tensor:
    g, out = (ops.to(x, widest(g, out)) for x in (g, out))
    weighted, shares = (g, ops.exp(out)) if logs else (ops.mul(g, out), out)
    return ops.to(ops.sub(weighted, ops.mul(shares, ops.sum(weighted, dim, True))), input_dtype).contiguous()


def _composed(logs: bool, x: Tensor, dim: int, dtype: torch.dtype | None) -> Tensor:
    x = OURS.to(x, result := dtype or x.dtype)
    check_floats(x)
    x = OURS.to(x, widest(x))
    shifted = OURS.sub(x, amax(x.detach(), dim, True)) if x.numel() else x
    total = OURS.sum(terms := OURS.exp(shifted), dim, True)
    return OURS.to(OURS.sub(shifted, log(total)) if logs else div(terms, total), result).contiguous()


def _register(name: str, logs: bool) -> Callable[..., Tensor]:
    backward = register(
        _Gradient(
            name=f"_{name}_backward",
            variant=logs,
            operands=("grad_output", "output"),
            params=(_DIM, Param("input_dtype", "ScalarType", keyword_only=False)),
            reference=functools.partial(_gradient, ATEN, logs),
            composed=functools.partial(_gradient, OURS, logs),
        )
    )

    def grad(g: Tensor, out: Tensor, dim: int, input_dtype: torch.dtype) -> Any:
        return backward(g, out, dim=dim, input_dtype=input_dtype)

    return register(
        _Softmax(
            name=name,
            variant=logs,
            operands=("self",),
            params=(_DIM, Param("dtype", "ScalarType?", None, keyword_only=False)),
            reference=getattr(torch, name),
            composed=functools.partial(_composed, logs),
            derivatives=PerOperand([grad], [grad]),  # `composed` serves forward mode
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
