"""How an op states its derivatives.

They name what they need, and only that is saved: the op's arguments and outputs, `shape` and
`input_dtype` for those of the first operand, `operands` for all of them, and `shapes` for theirs.
"""

import functools
import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

Saved = Mapping[str, Any]
Tensors = Sequence[Tensor | None]
Formula = Callable[..., Tensor]
"""Its first parameter is an incoming gradient or tangent, and the others name what it needs."""


class Derivatives(ABC):
    @abstractmethod
    def needs(self, operand: int, forward: bool) -> Sequence[str]:
        """For the gradient of one operand, and with `forward` also for its tangent."""

    @abstractmethod
    def backward(self, gradients: Tensors, saved: Saved, wanted: Sequence[bool]) -> Tensors:
        """From the outputs' gradients, at least one, to the operands', which may still be broadcast."""

    def jvp(self, tangents: Tensors, saved: Saved) -> Tensors:
        """From the operands' tangents to those of the leading outputs. None stands for zeros.

        An op that is `composite` needs none.
        """
        raise NotImplementedError


class PerOperand(Derivatives):
    """For an op whose first output alone is differentiable. An operand without formulas has no derivative."""

    def __init__(self, grads: Sequence[Formula | None], tangents: Sequence[Formula | None]) -> None:
        self.grads, self.tangents = grads, tangents

    def needs(self, operand: int, forward: bool) -> Sequence[str]:
        grad, tangent = self.grads[operand], self.tangents[operand]
        if not (grad and tangent):
            return ()
        return _needs(grad) + _needs(tangent) if forward else _needs(grad)

    def backward(self, gradients: Tensors, saved: Saved, wanted: Sequence[bool]) -> Tensors:
        return [
            self.gradient(operand, grad, gradients[0], saved) if grad and needed else None
            for operand, (grad, needed) in enumerate(zip(self.grads, wanted))
        ]

    def gradient(self, operand: int, formula: Formula, incoming: Any, saved: Saved) -> Tensor:
        return apply(formula, incoming, saved)

    def jvp(self, tangents: Tensors, saved: Saved) -> Tensors:
        pairs = zip(self.tangents, tangents)
        return [total([apply(formula, t, saved) for formula, t in pairs if formula and t is not None])]


def total(shares: Sequence[Tensor]) -> Tensor | None:
    return functools.reduce(torch.ops.triton_ops.add.Tensor, shares) if shares else None


@functools.cache
def _needs(formula: Formula) -> tuple[str, ...]:
    return tuple(inspect.signature(formula).parameters)[1:]


def apply(formula: Formula, incoming: Tensor, saved: Saved, **options: Any) -> Tensor:
    return formula(incoming, *(saved[name] for name in _needs(formula)), **options)
