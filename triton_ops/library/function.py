"""How the public functions reach the registered overloads."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any, get_args

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from triton_ops.library.autograd import record_known
from triton_ops.library.op import Op, Values
from triton_ops.library.overloads import Form, Overload
from triton_ops.library.schema import Argument
from triton_ops.runtime.native import launcher

_NUMBERS = (bool, int, float, complex, torch.SymBool, torch.SymInt, torch.SymFloat)


class OpFunction:
    """Calls the overload that fits. torch.ops finds it by catching C++ exceptions, which is slow."""

    def __init__(self, op: Op, overloads: list[Overload]) -> None:
        self.op = op
        self.overloads = overloads
        self._by_kinds: dict[tuple[Any, ...], Overload] = {}
        self._optional = {each.name for each in op.tensors if each.type == "Tensor?"}
        self._routes: dict[Form, list[int]] = {form: [] for form in get_args(Form)}
        self._routed: dict[Form, list[Overload]] = {form: [] for form in get_args(Form)}
        for each in overloads:
            each.routes_of_its_form, each.routed_of_its_form = (
                self._routes[each.form],
                self._routed[each.form],
            )
            kinds = [
                (name not in each.numbers, None) if name in self._optional else (name not in each.numbers,)
                for name in op.operands
            ]
            for are_tensors in itertools.product(*kinds):
                self._by_kinds.setdefault((each.form, *are_tensors), each)

    def pick(self, form: Form, operands: Iterable[Any]) -> Overload | None:
        """The overload that has tensors and numbers in these places."""
        kinds = (None if x is None else isinstance(x, (Tensor, list, tuple)) for x in operands)
        return self._by_kinds.get((form, *kinds))

    def __call__(self, *operands: Any, out: Any = None, **params: Any) -> Any:
        if out is None:
            found = self.if_known(operands, params)
            return self._call("new", operands, params) if found is None else found
        outs = tuple(out) if isinstance(out, (tuple, list)) else (out,)
        if len(outs) != len(self.op.outputs) or not all(isinstance(each, Tensor) for each in outs):
            raise TypeError(f"triton_ops.{self.op.name}: out must be {len(self.op.outputs)} tensor(s)")
        return self._call("out", operands, {**params, **dict(zip(self.op.outputs, outs))})

    def if_known(self, operands: Values, params: dict[str, Any]) -> Any:
        """The result of a call that the dispatcher has checked before and that nothing else sees, or None."""
        if is_dynamo_compiling() or not (routes := self._routes["new"]):
            return None
        if type(found := launcher.module.call(routes, operands, params)) is not list:
            return found
        kinds, result = found
        return record_known(self._routed["new"][kinds & 255], kinds, operands, params, result)

    def in_place(self, *operands: Any, **params: Any) -> Tensor:
        if not is_dynamo_compiling() and (routes := self._routes["in_place"]):
            if isinstance(found := launcher.module.call(routes, operands, params), Tensor):
                return found
        return self._call("in_place", operands, params)

    def _call(self, form: Form, operands: Values, params: dict[str, Any]) -> Any:
        are_tensors: list[bool | None] = [isinstance(operand, Tensor) for operand in operands]
        if False in are_tensors or self.op.takes_list:
            operands = tuple(map(self._operand, self.op.tensors, operands))
            are_tensors = [None if x is None else isinstance(x, (Tensor, list)) for x in operands]
        overload = self._by_kinds.get((form, *are_tensors))
        if overload is None:
            given = ", ".join(type(operand).__name__ for operand in operands)
            raise TypeError(f"triton_ops.{self.op.name.strip('_')}: expected a Tensor, but got ({given})")
        operands, params = overload.arrange(operands, params)
        return overload.handle(*operands, **params)

    def _operand(self, argument: Argument, value: Any) -> Any:
        if argument.type.endswith("[]"):
            return as_list(self.op.name, value, allows_none="?" in argument.type)
        if isinstance(value, Tensor) or (value is None and argument.name in self._optional):
            return value
        return as_number(self.op.name.strip("_"), argument.name, value)


def as_list(op: str, tensors: Any, allows_none: bool = False) -> list[Tensor]:
    if not isinstance(tensors, (list, tuple)):
        raise TypeError(f"triton_ops.{op}: expected a list of tensors, but got a {type(tensors).__name__}")
    for position, x in enumerate(tensors):
        if not (isinstance(x, Tensor) or (allows_none and x is None)):
            raise TypeError(f"triton_ops.{op}: element {position} is a {type(x).__name__}, not a Tensor")
    return list(tensors)


def listed(values: Any) -> list[Any]:
    """For an argument that is one int or several. The test for a `Sequence` is slow, so it comes last."""
    return list(values) if isinstance(values, (list, tuple, Sequence)) else [values]


def as_number(op: str, name: str, value: Any) -> Any:
    """Accepts what torch's functions accept for a number; schemas take only Python's own."""
    if isinstance(value, _NUMBERS):
        return value
    if isinstance(value, (np.generic, np.ndarray)) and not value.ndim:  # Dynamo shows the first as the second
        return value.item()
    if isinstance(value, Tensor) and not (value.ndim or value.requires_grad):
        return value.item()
    raise TypeError(f"triton_ops.{op}: argument {name!r} cannot be a {type(value).__name__}")
