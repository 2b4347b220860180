"""Runs a formula that is written in torch's ops on ours, which have derivatives of any order."""

import functools
import importlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, wrap_torch_function


def formula_step(in_torch: Callable[..., Tensor], ours: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """For a step that torch has no single op for."""
    step: Any = wrap_torch_function(lambda *operands: operands)(in_torch)
    step.ours = ours
    return step


@functools.cache
def _public_functions() -> dict[str, Callable[..., Any]]:
    package = importlib.import_module("triton_ops")
    return {name: x for name in package.__all__ if callable(x := vars(package).get(name))}


class _OurOps(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = function.__name__.removeprefix("__").removesuffix("__")
        ours = getattr(function, "ours", None) or _public_functions().get(name, function)
        return ours(*args, **kwargs or {})


def on_our_ops(formula: Callable[..., Any]) -> Callable[..., Any]:
    def decomposition(*args: Any, **kwargs: Any) -> Any:
        with _OurOps():
            return formula(*args, **kwargs)

    return decomposition


def by_formula(op: Any, saved: Mapping[str, Any], g: Tensor, wanted: Sequence[bool]) -> list[Tensor | None]:
    """The gradients through a composite op's first output, where no kernel gives them with derivatives."""
    if not any(wanted):
        return [None] * len(wanted)
    is_recorded = torch.is_grad_enabled()
    with torch.enable_grad():
        # Aliases, since one operand may have been made from another.
        operands = [x.view_as(x) if flag else x for x, flag in zip(saved["operands"], wanted)]
        result = op.decompose((*operands, *(saved[param.name] for param in op.params)))
        chosen = [x for x, flag in zip(operands, wanted) if flag]
        found = iter(
            torch.autograd.grad(result[0] if op.outputs[1:] else result, chosen, g, create_graph=is_recorded)
        )
    return [next(found) if flag else None for flag in wanted]
