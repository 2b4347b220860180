"""What a family of ops tells the library."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from triton_ops import dtypes
from triton_ops.iterator import SCALAR, Layout
from triton_ops.kernels.launch import Launch

Values = tuple[Any, ...]
"""The arguments of a call in schema order, defaults filled in, without `out`."""

REQUIRED: Any = inspect.Parameter.empty
_SUPPORTED = frozenset(dtypes.SUPPORTED)


class Param(NamedTuple):
    """An argument that follows the operands. A "Scalar" may change from call to call under one plan."""

    name: str
    type: str
    default: Any = REQUIRED
    keyword_only: bool = True


class Output(NamedTuple):
    layout: Layout
    dtype: torch.dtype
    device: torch.device

    def allocate(self) -> Tensor:
        return torch.empty_strided(*self.layout, dtype=self.dtype, device=self.device)


Feeds = Sequence[tuple[int, Callable[[Any], Any]]]
"""For each kernel operand after the output: which value it comes from, and how to encode that."""


class Plan(NamedTuple):
    launch: Launch
    feeds: Feeds


class Derivative:
    """A formula whose first parameter is the incoming gradient.

    Its other parameters name the arguments of the op that it needs. Only those are saved.
    """

    def __init__(self, formula: Callable[..., Tensor]) -> None:
        self.formula = formula
        self.needs = tuple(inspect.signature(formula).parameters)[1:]

    def __call__(self, gradient: Tensor, saved: Mapping[str, Any]) -> Tensor:
        return self.formula(gradient, *(saved[name] for name in self.needs))


def layout_of(operand: Any) -> Layout:
    return Layout(tuple(operand.shape), operand.stride()) if isinstance(operand, Tensor) else SCALAR


@dataclass(eq=False, kw_only=True)
class Op(ABC):
    name: str
    operands: tuple[str, ...]
    """The leading arguments, which are tensors."""
    overloads: Mapping[str, tuple[str, ...]] = field(default_factory=lambda: {"default": ()})
    """Overload name -> the operands that it takes as Python numbers."""
    params: tuple[Param, ...] = ()
    reference: Callable[..., Tensor]
    """The same op in aten. It gets operands by position, and params and `out` by keyword."""
    in_place: Callable[..., Tensor] | None = None
    """aten's in-place form, if it has one. Ours takes its name."""
    has_out: bool = False
    derivatives: tuple[Derivative | None, ...]
    """For each operand, from the output's gradient to that operand's."""

    @property
    def argument_names(self) -> tuple[str, ...]:
        return (*self.operands, *(param.name for param in self.params))

    def split(self, values: Values) -> tuple[Values, dict[str, Any]]:
        """The operands, and the params by name."""
        count = len(self.operands)
        return values[:count], {param.name: value for param, value in zip(self.params, values[count:])}

    def unsupported(self, values: Values, out: Tensor | None) -> str | None:
        """Why no kernel could run this call on any device."""
        for value in (*values, out):
            if isinstance(value, Tensor):
                if value.layout is not torch.strided or value.is_nested:
                    return "not a strided tensor"
                value = value.dtype
            elif type(value) is complex:
                value = torch.complex128
            if type(value) is torch.dtype and value not in _SUPPORTED:
                return f"dtype {dtypes.short_name(value)}"
        return None

    @abstractmethod
    def describe(self, values: Values, out: Tensor | None) -> Output:
        """Check the call and say what a new output would be. Sizes may be symbolic.

        `out` is the tensor to be written, if there is one. Its shape is the library's concern.
        """

    @abstractmethod
    def plan(self, values: Values, target: Output, aligned: bool) -> Plan:
        """How to fill `target`, which is not empty. This is cached, so numbers must not decide it."""

    @abstractmethod
    def tangent(self, tangents: Sequence[Tensor | None], saved: Mapping[str, Any]) -> Tensor:
        """Forward mode: the output's tangent, up to broadcasting and dtype."""

    @abstractmethod
    def batch(self, values: Values, batch_dims: Sequence[int | None]) -> Values:
        """vmap: arguments for one call that does the whole batch, along the output's first dim."""
