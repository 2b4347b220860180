"""Runs a formula that is written in torch's ops on ours, which have derivatives of any order."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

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
