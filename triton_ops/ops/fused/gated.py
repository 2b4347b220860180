"""swiglu and geglu. They save their operands alone, and one kernel gives both gradients."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from triton_ops.kernels.math import gated
from triton_ops.kernels.pointwise.expression import Expression
from triton_ops.library import Gate
from triton_ops.library.derivatives import Gradients, Saved, Tensors, is_last_derivative
from triton_ops.library.gate import NOISY
from triton_ops.ops.pointwise.base import formulas
from triton_ops.ops.pointwise.base.declare import STEP, Partials, entry
from triton_ops.ops.pointwise.base.formulas import DENSITY_AT_ZERO, GELU_CUBIC, GELU_LINEAR
from triton_ops.ops.pointwise.base.op import PointwiseOp
from triton_ops.ops.pointwise.base.promotion import Types, floats_only
from triton_ops.ops.pointwise.gradient.fused import Fused
from triton_ops.ops.pointwise.gradient.in_range import minus_abs, product
from triton_ops.ops.pointwise.gradient.trace import Term, where

__all__ = ["geglu", "swiglu"]

_ACTIVATIONS = {None: "silu", "none": "gelu", "tanh": "gelu_tanh"}
_FAR = 70  # where no product has room


def _formula(gate: Tensor, up: Tensor, approximate: str | None = None) -> Tensor:
    x = gate.clamp(-_FAR, _FAR)
    if approximate == "none":
        share, logarithm = formulas.normal_cdf(x), torch.special.log_ndtr(x)
    else:
        logarithm = x * (GELU_LINEAR + GELU_CUBIC * (x * x)) if approximate else gate
        share = formulas.sigmoid(logarithm)
    return formulas.product(gate, up, share, logarithm.masked_fill(gate == -math.inf, -math.inf))


def _share_and_slope(gate: Term, approximate: str | None) -> tuple[tuple[Term, Term], tuple[Term, Term]]:
    """Each with its logarithm, as far as it is tiny."""
    x = gate.maximum(-_FAR).minimum(_FAR)
    if approximate == "none":
        a, exponent = -minus_abs(x), x * x * -0.5
        tail = a._scaled_normal_tail()
        ratio = tail - a * DENSITY_AT_ZERO
        slope = exponent.exp() * ratio  # the slopes at x and -x add up to 1
        return (x._normal_cdf(), exponent + tail.log()), (
            where(x < 0, slope, 1 - slope),
            exponent + ratio.abs().log(),
        )
    z, change = gate, gate
    if approximate:
        z, change = x * (GELU_LINEAR + GELU_CUBIC * (x * x)), x * (GELU_LINEAR + 3 * GELU_CUBIC * (x * x))
    share, ratio = z.sigmoid(), 1 + change * (-z).sigmoid()
    return (share, z), (share * ratio, z + ratio.abs().log())


def _of_gate(g: Term, gate: Term, up: Term, approximate: str | None) -> Term:
    return product(g, up, *_share_and_slope(gate, approximate)[1])


def _of_up(g: Term, gate: Term, approximate: str | None) -> Term:
    return product(g, gate, *_share_and_slope(gate, approximate)[0])


_PARTIALS = Fused(_of_gate), Fused(_of_up)


def _types(*operands: Tensor, approximate: str | None = None) -> Types:
    if approximate not in _ACTIVATIONS:
        raise RuntimeError(f"approximate must be either 'none' or 'tanh', but is {approximate!r}")
    return floats_only(*operands)


class GatedOp(PointwiseOp):
    """With one output or two."""

    def result_types(self, types: Types) -> Sequence[torch.dtype]:
        return [types.result] * len(self.outputs)

    def expression(self, types: Types, params: Mapping[str, Any]) -> Expression:
        steps, (first,), result, _ = super().expression(
            types, {"activation": _ACTIVATIONS[params.get("approximate")]}
        )
        return Expression(steps, tuple(range(first, first + len(self.outputs))), result * len(self.outputs))


class _Gradients(GatedOp):
    def __post_init__(self) -> None:
        super().__post_init__()
        self.formula = None


def _one_by_one(g: Tensor, gate: Tensor, up: Tensor, approximate: str | None = None) -> tuple[Tensor, Tensor]:
    g, gate, up = torch.broadcast_tensors(g, gate, up)
    return _PARTIALS[0](g, gate, up, approximate), _PARTIALS[1](g, gate, approximate)


_gradients = entry(
    "_gated_gradients(Tensor g, Tensor gate, Tensor up, *, str? approximate=None)"
    " -> (Tensor of_gate, Tensor of_up)",
    family=_Gradients,
    reference=_one_by_one,
    types=_types,
    decompose_when_compiled=False,
    gate=STEP,
)(gated.gradients)


class _Derivatives(Partials):
    def __init__(self, *params: str) -> None:
        super().__init__(_PARTIALS, _PARTIALS)
        self.params = params

    def needs(self, operand: int, forward: bool) -> Sequence[str]:
        return "gate", "up", "shapes", *self.params

    def backward(self, gradients: Tensors, saved: Saved, wanted: Sequence[bool]) -> Gradients:
        (g,), gate, up, approximate = gradients, saved["gate"], saved["up"], saved.get("approximate")
        assert g is not None
        if gate.shape == up.shape and is_last_derivative(g, gate, up):
            return _gradients(g, gate, up, approximate=approximate)
        return super().backward(gradients, {**saved, "approximate": approximate}, wanted)

    def jvp(self, tangents: Tensors, saved: Saved) -> Tensors:
        return super().jvp(tangents, {"approximate": None, **saved})


_FIELDS: dict[str, Any] = {
    "family": GatedOp,
    "types": _types,
    "formula": _formula,
    "decompose_when_compiled": False,
    "gate": Gate(NOISY),
    "differences": "Not in torch.",
}

_swiglu = entry(
    "swiglu(Tensor gate, Tensor up) -> Tensor",
    reference=lambda gate, up: functional.silu(gate) * up,
    derivatives=_Derivatives(),
    **_FIELDS,
)(gated.times_activation)

_geglu = entry(
    "geglu(Tensor gate, Tensor up, *, str approximate='none') -> Tensor",
    reference=lambda gate, up, approximate="none": functional.gelu(gate, approximate=approximate) * up,
    derivatives=_Derivatives("approximate"),
    **_FIELDS,
)(gated.times_activation)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """``silu(gate) * up``."""
    return _swiglu(gate, up)


def geglu(gate: Tensor, up: Tensor, approximate: str = "none") -> Tensor:
    """``gelu(gate, approximate) * up``."""
    return _geglu(gate, up, approximate=approximate)
