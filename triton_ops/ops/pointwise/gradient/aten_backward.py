"""aten's backward ops of the activations, as formulas that run in one kernel."""

from collections.abc import Callable
from typing import Any

from triton_ops.library.aten import Adapter, Aten, Named
from triton_ops.ops.pointwise.gradient.fused import cached_trace
from triton_ops.ops.pointwise.gradient.trace import TENSOR


def adapter(formula: Callable[..., Any], *names: str, first: tuple[int, int] = (0, 1)) -> Adapter:
    """`names` are aten's for the formula's arguments after the gradient. The `first` decides the strides."""

    def adapt(named: Named) -> Named | str:
        tensors, numbers = (named["grad_output"], named[names[0]]), [named[name] for name in names[1:]]
        if tensors[0].dtype != tensors[1].dtype or not tensors[0].is_floating_point():
            return "not two tensors of one float type"
        traced = cached_trace(formula, (TENSOR, TENSOR, *numbers), repr(numbers), first)
        return {"tensors": [tensors[k] for k in first], "numbers": list(traced.numbers), "steps": traced.text}

    return adapt


def adapted_backward(name: str, adapt: Adapter) -> Aten:
    return Aten(f"{name}_backward", adapt, runs="_derivative")


def aten_backward(
    name: str, formula: Callable[..., Any], *names: str, first: tuple[int, int] = (0, 1)
) -> Aten:
    """Where aten hands over only the result, `formula` cannot be the op's own, which reads the input."""
    return adapted_backward(name, adapter(formula, *names, first=first))
