"""How an op states its derivatives.

They name what they need, and only that is saved: the op's arguments and outputs, `shape` and
`input_dtype` for those of the first operand, `operands` for all of them, and `shapes` and `dtypes` for
theirs.
"""

import functools
import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from triton_ops._compat.autograd import any_requires_grad, forward_ad_possible, has_tangent, transforms_active

Saved = Mapping[str, Any]
Tensors = Sequence[Tensor | None]
Formula = Callable[..., Tensor]
"""Its first parameter is an incoming gradient or tangent, and the others name what it needs."""


class Packed(NamedTuple):
    """The terms of a broadcast operand's gradient, as `in_range.pack_sums` stores those that overflow."""

    terms: Tensor


Gradients = Sequence[Tensor | Packed | None]


def is_last_derivative(*operands: Tensor) -> bool:
    """Whether nothing can differentiate what is made of these, so that ops without derivatives will do."""
    if transforms_active() or (torch.is_grad_enabled() and any_requires_grad(*operands)):
        return False
    return not (forward_ad_possible() and any(map(has_tangent, operands)))


def broadcast_dims(shape: Sequence[int], gradient: Tensor) -> list[int]:
    """Those that are summed for an operand of this shape."""
    kept = (1,) * (gradient.ndim - len(shape)) + tuple(shape)
    return [dim for dim, size in enumerate(gradient.shape) if _is_one(kept[dim]) and not _is_one(size)]


def _is_one(size: Any) -> bool:
    return isinstance(size, int) and size == 1  # tracing makes no symbol of a size of 1


class Derivatives(ABC):
    if_overwritten = ""
    """Advice for a program that has written into a saved tensor, where eager would not have saved it."""

    @abstractmethod
    def needs(self, operand: int, forward: bool) -> Sequence[str]:
        """For the gradient of one operand, and with `forward` also for its tangent."""

    @abstractmethod
    def backward(self, gradients: Tensors, saved: Saved, wanted: Sequence[bool]) -> Gradients:
        """From the outputs' gradients, at least one, to the operands', which may still be broadcast."""

    def jvp(self, tangents: Tensors, saved: Saved) -> Tensors:
        """From the operands' tangents to those of the leading outputs. None stands for zeros.

        An op that is `composite` needs none: its formula then serves forward mode and torch.func.
        """
        raise NotImplementedError

    @property
    def has_jvp(self) -> bool:
        return type(self).jvp is not Derivatives.jvp


class PerOperand(Derivatives):
    """For an op whose first output alone is differentiable. An operand without formulas has no derivative."""

    def __init__(self, grads: Sequence[Formula | None], tangents: Sequence[Formula | None]) -> None:
        self.grads, self.tangents = grads, tangents

    def needs(self, operand: int, forward: bool) -> Sequence[str]:
        grad, tangent = self.grads[operand], self.tangents[operand]
        if not (grad and tangent):
            return ()
        return needs_of(grad) + needs_of(tangent) if forward else needs_of(grad)

    def backward(self, gradients: Tensors, saved: Saved, wanted: Sequence[bool]) -> Gradients:
        return [
            self.gradient(operand, grad, gradients[0], saved) if grad and needed else None
            for operand, (grad, needed) in enumerate(zip(self.grads, wanted))
        ]

    def gradient(self, operand: int, formula: Formula, incoming: Any, saved: Saved) -> Tensor | Packed:
        return apply(formula, incoming, saved)

    def jvp(self, tangents: Tensors, saved: Saved) -> Tensors:
        pairs = zip(self.tangents, tangents)
        return [total([apply(formula, t, saved) for formula, t in pairs if formula and t is not None])]


def total(shares: Sequence[Tensor]) -> Tensor | None:
    return functools.reduce(torch.ops.triton_ops.add.Tensor, shares) if shares else None


@functools.cache
def needs_of(formula: Formula) -> tuple[str, ...]:
    return tuple(inspect.signature(formula).parameters)[1:]


def apply(formula: Formula, incoming: Tensor, saved: Saved) -> Tensor:
    return formula(incoming, *(saved[name] for name in needs_of(formula)))
