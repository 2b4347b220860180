"""An op is one entry: a scalar Triton function, a dtype rule and a formula for each operand's derivative.

Its overloads and its aten reference follow from its name, and so do its tests and its row in the manual.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from triton_ops.dtypes import Operand
from triton_ops.library import Gate, register
from triton_ops.library.derivatives import Formula, Packed, PerOperand, Saved, broadcast_dims, needs_of
from triton_ops.library.function import OpFunction
from triton_ops.library.gate import NOISY, ROUNDED_ONCE
from triton_ops.library.schema import parse
from triton_ops.ops.pointwise.base.op import PointwiseOp
from triton_ops.ops.pointwise.base.promotion import Rule, to_floats
from triton_ops.ops.pointwise.gradient.fused import Fused

Overloads = Mapping[str, tuple[str, ...]]

NUMBER_SECOND: Overloads = {"Scalar": ("other",)}
EITHER_NUMBER: Overloads = {**NUMBER_SECOND, "ScalarSelf": ("self",)}
ANY_NUMBERS: Overloads = {**EITHER_NUMBER, "Scalars": ("self", "other")}

STEP, FED_BY_AN_OP = Gate(NOISY), Gate(NOISY, replayable=False)
"""For the private ops of which derivatives are made."""


def diagonal(*grads: Formula | None) -> PerOperand:
    """From functions of tensors. The Jacobians are diagonal, so they serve forward mode too."""
    return PerOperand(grads, grads)


class Partials(PerOperand):
    def needs(self, operand: int, forward: bool) -> Sequence[str]:
        return *super().needs(operand, forward), "shapes"

    def gradient(self, operand: int, formula: Any, incoming: Tensor, saved: Saved) -> Tensor | Packed:
        arguments = incoming, *(saved[name] for name in needs_of(formula))
        if broadcast_dims(saved["shapes"][operand], incoming):
            return formula.terms(*arguments, total_type=saved["dtypes"][operand])
        return formula(*arguments)


def partials(*formulas: Callable[..., Any] | None) -> PerOperand:
    """From formulas, as `gradient/trace.py` describes them. Each runs as one kernel."""
    grads = [Fused(formula) if formula else None for formula in formulas]
    return Partials(grads, grads) if grads[1:] else diagonal(*grads)


def always(*_: Any, **__: Any) -> bool:
    """For `opaque`: Inductor's function is less accurate than eager's, and no formula would be as quick."""
    return True


def on_the_cpu(self: Tensor, **_: Any) -> bool:
    """For `opaque`: there, Inductor's function loses all its digits near 0."""
    return self.is_cpu


def entry(
    schema: str, *, gate: Gate, family: type[PointwiseOp] = PointwiseOp, **fields: Any
) -> Callable[[Any], OpFunction]:
    """Register the decorated scalar function as an op. `fields` are those of `PointwiseOp`.

    Without a `reference`, it is torch's op of that name: with `out=`, any in-place form, and routing.
    """
    name, inherited = parse(schema).name, dict[str, Any](aten=(), autocast=None)
    if "reference" not in fields:
        inherited |= {"reference": getattr(torch, name), "in_place": getattr(Tensor, name + "_", None)}
        inherited |= {"has_out": True, "aten": [name]}
    return lambda function: register(
        family(schema=schema, gate=gate, function=function, **inherited | fields)
    )


class Unary(Protocol):
    def __call__(self, input: Tensor, *, out: Tensor | None = None) -> Tensor:
        """As the function of this name in torch."""


class UnaryInPlace(Protocol):
    def __call__(self, input: Tensor) -> Tensor:
        """As the method of this name in torch."""


class Binary(Protocol):
    def __call__(self, input: Operand, other: Operand, *, out: Tensor | None = None) -> Tensor:
        """As the function of this name in torch."""


class BinaryInPlace(Protocol):
    def __call__(self, input: Tensor, other: Operand) -> Tensor:
        """As the method of this name in torch."""


Function = TypeVar("Function", bound=Callable[..., Any])


def published(function: Function, name: str, doc: str) -> Function:
    """Gives a closure its public name. Code of its own also keeps Dynamo from pooling its cache entries."""
    function.__name__ = function.__qualname__ = name
    function.__module__, function.__doc__ = "triton_ops", doc
    function.__code__ = function.__code__.replace(co_name=name)
    return function


def _pair(name: str, new: Any, in_place: Any) -> tuple[Any, Any]:
    return (
        published(new, name, f"`{name}` element by element, as `torch.{name}`."),
        published(in_place, f"{name}_", f"`{name}`, written into `input`."),
    )


def unary(
    name: str, function: Any, types: Rule, derivative: Callable[..., Any] | None = None, **fields: Any
) -> tuple[Unary, UnaryInPlace]:
    """Register an op of one tensor, and give its public functions. By default it has the strictest gate."""
    fields = {
        "gate": Gate(ROUNDED_ONCE),
        "casts_to_out": types is to_floats,
        "derivatives": derivative and partials(derivative),
        **fields,
    }
    op = entry(f"{name}(Tensor self) -> Tensor", types=types, **fields)(function)

    def new(input: Tensor, *, out: Tensor | None = None) -> Tensor:
        return op(input, out=out)

    def in_place(input: Tensor) -> Tensor:
        return op.in_place(input)

    return _pair(name, new, in_place)


def binary(
    name: str,
    function: Any,
    types: Rule,
    formulas: Sequence[Callable[..., Any]] = (),
    numbers: Overloads | None = None,
    **fields: Any,
) -> tuple[Binary, BinaryInPlace]:
    """As `unary`, for an op of `self` and `other`."""
    defaults: dict[str, Any] = {"gate": Gate(ROUNDED_ONCE), "casts_to_out": True}
    schema = f"{name}{'.Tensor' if numbers else ''}(Tensor self, Tensor other) -> Tensor"
    derivatives = partials(*formulas) if formulas else None
    op = entry(schema, types=types, numbers=numbers or {}, derivatives=derivatives, **defaults | fields)(
        function
    )

    def new(input: Operand, other: Operand, *, out: Tensor | None = None) -> Tensor:
        return op(input, other, out=out)

    def in_place(input: Tensor, other: Operand) -> Tensor:
        return op.in_place(input, other)

    return _pair(name, new, in_place)
