"""silu, with a backward pass of one kernel."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from triton_ops.kernels import numerics
from triton_ops.ops.arithmetic import add, mul, sub
from triton_ops.ops.pointwise import floats_only, pointwise

aten = torch.ops.aten


def _sigmoid_slope(g: Tensor, self: Tensor) -> Tensor:
    s = _sigmoid(self)
    return mul(g, mul(s, sub(1, s)))


@pointwise(torch.sigmoid, name="_sigmoid", types=floats_only, grads=(_sigmoid_slope,))
@triton.jit
def _sigmoid(x: tl.tensor) -> tl.tensor:
    return numerics.divide(tl.full(x.shape, 1, x.dtype), 1 + numerics.exp(-x))


def _silu_slope(g: Tensor, self: Tensor) -> Tensor:
    return _silu_backward(g, self)


def _silu_curvature(g: Tensor, grad_output: Tensor, self: Tensor) -> Tensor:
    return _sigmoid_slope(mul(mul(g, grad_output), add(mul(self, sub(1, _sigmoid(self), alpha=2)), 2)), self)


@pointwise(
    aten.silu_backward,
    name="_silu_backward",
    operands=("grad_output", "self"),
    types=floats_only,
    grads=(_silu_slope, _silu_curvature),
)
@triton.jit
def _silu_backward(g: tl.tensor, x: tl.tensor) -> tl.tensor:
    s = numerics.divide(tl.full(x.shape, 1, x.dtype), 1 + numerics.exp(-x))
    return g * s * (1 + x * (1 - s))


@pointwise(
    aten.silu,
    in_place=aten.silu_,
    has_out=True,
    types=floats_only,
    grads=(_silu_slope,),
)
@triton.jit
def _silu(x: tl.tensor) -> tl.tensor:
    return numerics.divide(x, 1 + numerics.exp(-x))


def silu(input: Tensor, inplace: bool = False, *, out: Tensor | None = None) -> Tensor:
    """``input * sigmoid(input)``, as `torch.nn.functional.silu`."""
    if inplace and out is not None:
        raise TypeError("triton_ops.silu: inplace=True and out= exclude each other")
    return silu_(input) if inplace else _silu(input, out=out)


def silu_(input: Tensor) -> Tensor:
    """`silu`, written into `input`."""
    return _silu.in_place(input)
