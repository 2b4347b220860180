"""The schemas of an op: one for each form and each choice of operands given as numbers."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from triton_ops.library.op import REQUIRED, Op, Output, Outs, Values

NAMESPACE = "triton_ops"

Form = Literal["new", "in_place", "out"]

_NUMBERS = (bool, int, float, complex, torch.SymBool, torch.SymInt, torch.SymFloat)


class Overload:
    handle: Any  # the registered torch.ops overload
    functional: "Overload"  # the same overload in the form "new"

    def __init__(self, op: Op, form: Form, variant: str) -> None:
        self.op, self.form = op, form
        self.name = op.in_place.__name__.split(".")[0] if op.in_place and form == "in_place" else op.name
        self.numbers = op.overloads[variant]
        self.variant = variant if form != "out" else f"{variant}_out" if self.numbers else op.out_variant
        self.defaults = (None,) * len(op.operands) + tuple(param.default for param in op.params)
        self.positions = {name: position for position, name in enumerate(op.argument_names)}
        self.types = (
            *("Scalar" if name in self.numbers else "Tensor" for name in op.operands),
            *(param.type for param in op.params),
        )

    @property
    def full_name(self) -> str:
        return self.name if self.variant == "default" else f"{self.name}.{self.variant}"

    @property
    def schema(self) -> str:
        positional = [f"{kind} {name}" for kind, name in zip(self.types, self.op.operands)]
        keywords: list[str] = []
        for name, kind, default, keyword_only in self.op.params:
            text = f"{kind} {name}" if default is REQUIRED else f"{kind} {name}={default!r}"
            (keywords if keyword_only else positional).append(text)
        if self.op.dim_second:
            positional.insert(1, positional.pop(len(self.op.operands)))
        names = self.op.outputs
        types = ["Tensor" if self.form == "new" else f"Tensor({alias}!)" for alias, _ in zip("ab", names)]
        named = [f"{kind} {name}" for kind, name in zip(types, names)]
        if self.form == "in_place":
            positional[0] = positional[0].replace("Tensor", types[0])
        elif self.form == "out":
            keywords += named
        arguments = ", ".join([*positional, "*", *keywords] if keywords else positional)
        returns = types[0] if len(names) == 1 else f"({', '.join(named)})"
        return f"{self.full_name}({arguments}) -> {returns}"

    def bind(self, args: Values, kwargs: dict[str, Any]) -> tuple[Values, Outs]:
        """From the dispatcher's arguments."""
        values = (self.op.in_order(args) if self.op.dim_second else args) + self.defaults[len(args) :]
        if kwargs:
            values = tuple(map(kwargs.get, self.positions, values))
        if self.form == "out":
            return values, tuple(kwargs[name] for name in self.op.outputs)
        return values, args[:1] if self.form == "in_place" else ()

    def unbind(self, values: Values, outs: Outs) -> tuple[Values, dict[str, Any]]:
        operands, params = self.op.arrange(*self.op.split(values))
        return operands, params | dict(zip(self.op.outputs, outs)) if self.form == "out" else params

    def describe(self, values: Values, outs: Outs) -> tuple[Output, ...]:
        try:
            return self.op.describe(values, outs)
        except (RuntimeError, IndexError) as error:
            error.args = (f"triton_ops.{self.op.name.strip('_')}: {error}",)
            raise

    def call(self, values: Values) -> Any:
        """Through the dispatcher, for the forms without `out`."""
        operands, params = self.op.arrange(*self.op.split(values))
        return self.handle(*operands, **params)

    def call_aten(self, values: Values, outs: Outs) -> Any:
        operands, params = self.op.split(values)
        # Even None selects another aten overload, and sparse tensors lack some of those.
        params = {name: value for name, value in params.items() if value is not None}
        if self.op.in_place and self.form == "in_place":
            return self.op.in_place(*operands, **params)
        return self.op.reference(*operands, **params, **({"out": as_result(outs)} if outs else {}))


def as_result(tensors: Sequence[Tensor]) -> Any:
    return tensors[0] if len(tensors) == 1 else tuple(tensors)


def as_tensors(result: Any) -> Outs:
    return (result,) if isinstance(result, Tensor) else tuple(result)


def overloads_of(op: Op) -> Iterator[Overload]:
    for variant, numbers in op.overloads.items():
        forms = [Overload(op, "new", variant)]
        if op.in_place and op.operands[0] not in numbers:
            forms.append(Overload(op, "in_place", variant))
        if op.has_out:
            forms.append(Overload(op, "out", variant))
        for overload in forms:
            overload.functional = forms[0]
            yield overload


class Caller:
    """Calls the overload that fits. torch.ops finds it by catching C++ exceptions, which is slow."""

    def __init__(self, op: Op, overloads: list[Overload]) -> None:
        self.op = op
        self.overloads = overloads
        self._handles = {
            (each.form, *(name not in each.numbers for name in op.operands)): each.handle
            for each in overloads
        }

    def __call__(self, *operands: Any, out: Any = None, **params: Any) -> Any:
        if out is None:
            return self._call("new", operands, params)
        outs = tuple(out) if isinstance(out, (tuple, list)) else (out,)
        if len(outs) != len(self.op.outputs) or not all(isinstance(each, Tensor) for each in outs):
            raise TypeError(f"triton_ops.{self.op.name}: out must be {len(self.op.outputs)} tensor(s)")
        return self._call("out", operands, {**params, **dict(zip(self.op.outputs, outs))})

    def in_place(self, *operands: Any, **params: Any) -> Tensor:
        return self._call("in_place", operands, params)

    def _call(self, form: Form, operands: Values, params: dict[str, Any]) -> Any:
        are_tensors = [isinstance(operand, Tensor) for operand in operands]
        if False in are_tensors:
            operands = tuple(self._operand(name, value) for name, value in zip(self.op.operands, operands))
        handle = self._handles.get((form, *are_tensors))
        if handle is None:
            given = ", ".join(type(operand).__name__ for operand in operands)
            raise TypeError(f"triton_ops.{self.op.name.strip('_')}: expected a Tensor, but got ({given})")
        if self.op.dim_second:
            operands, params = self.op.arrange(operands, params)
        return handle(*operands, **params)

    def _operand(self, name: str, value: Any) -> Any:
        return value if isinstance(value, Tensor) else as_number(self.op.name.strip("_"), name, value)


def as_number(op: str, name: str, value: Any) -> Any:
    """Accepts what torch's functions accept for a number; schemas take only Python's own."""
    if isinstance(value, _NUMBERS):
        return value
    if isinstance(value, (np.generic, np.ndarray)) and not value.ndim:  # Dynamo shows the first as the second
        return value.item()
    if isinstance(value, Tensor) and not (value.ndim or value.requires_grad):
        return value.item()
    raise TypeError(f"triton_ops.{op}: argument {name!r} cannot be a {type(value).__name__}")
