"""prelu."""

import torch
import triton.language as tl
from torch import Tensor

from triton_ops._compat.language import jit
from triton_ops.library import Gate
from triton_ops.library.autocast import to_lower_precision
from triton_ops.library.gate import ROUNDED_ONCE, WITH_ZEROS
from triton_ops.library.register import register_composite
from triton_ops.ops.pointwise.base.declare import STEP, diagonal, entry, partials
from triton_ops.ops.pointwise.base.promotion import floats_only
from triton_ops.ops.pointwise.gradient.trace import where

__all__ = ["prelu"]


# Exported programs may name this op, though `_prelu` has formulas for its derivatives.
@entry(
    "_leaky(Tensor self, Tensor x, Tensor slope, *, bool passes) -> Tensor",
    reference=lambda self, x, slope, passes: torch.where(self > 0, x if passes else 0, x * slope),
    types=lambda *operands, passes: floats_only(*operands),
    derivatives=diagonal(
        None,
        lambda g, self, slope, passes: _again(self, g, slope, passes),
        lambda g, self, x: _again(self, g, x, False),
    ),
    gate=STEP,
)
@jit
def _leaky(gate: tl.tensor, x: tl.tensor, slope: tl.tensor, passes: tl.constexpr) -> tl.tensor:
    """Where the gate is positive, x if it `passes` and otherwise 0. Elsewhere x times the slope."""
    return tl.where(gate > 0, x if passes else 0, x * slope)


def _again(gate: Tensor, x: Tensor, slope: Tensor, passes: bool) -> Tensor:
    return _leaky(gate, x, slope, passes=passes)


@entry(
    "_prelu(Tensor self, Tensor weight) -> Tensor",
    reference=lambda self, weight: torch.where(self > 0, self, self * weight),
    types=floats_only,
    derivatives=partials(
        lambda g, self, weight: where(self > 0, g, g * weight), lambda g, self: where(self > 0, 0, g * self)
    ),
    public_name="prelu",
    aten=["_prelu_kernel"],
    gate=Gate(ROUNDED_ONCE, WITH_ZEROS),
)
@jit
def _prelu(x: tl.tensor, weight: tl.tensor) -> tl.tensor:
    return tl.where(x > 0, x, x * weight)


def _by_channel(self: Tensor, weight: Tensor) -> Tensor:
    if self.dtype != weight.dtype:
        raise RuntimeError(f"triton_ops.prelu: the input is {self.dtype}, but the weight is {weight.dtype}")
    if weight.ndim > 1:
        raise RuntimeError(f"triton_ops.prelu: Expected `weight` to be a scalar or 1D, not {weight.ndim}D")
    channels = self.shape[1] if self.ndim > 1 else 1
    if weight.numel() != 1 and weight.numel() != channels:
        raise RuntimeError(f"triton_ops.prelu: found {weight.numel()} weights for {channels} channel(s)")
    return _prelu(self, weight.view([weight.numel() if dim == 1 else 1 for dim in range(self.ndim)]))


register_composite("prelu(Tensor self, Tensor weight) -> Tensor", _by_channel, autocast=to_lower_precision)


def prelu(input: Tensor, weight: Tensor) -> Tensor:
    """`input`, times its channel's weight where it is not positive, as `torch.nn.functional.prelu`."""
    return torch.ops.triton_ops.prelu.default(input, weight)
