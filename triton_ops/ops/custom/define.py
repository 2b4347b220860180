"""Gives users' ops their names, their schemas and their functions, and replaces one that is defined again."""

import functools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from triton_ops import dtypes
from triton_ops._compat.compiler import forget_compiled_code
from triton_ops.library import Op
from triton_ops.library.function import OpFunction, as_number
from triton_ops.library.register import Replaceable
from triton_ops.ops.custom.pointwise_op import as_operand
from triton_ops.ops.custom.signature import Definition, mistake
from triton_ops.ops.pointwise.base.declare import published

DEFAULT_NAMESPACE = "triton_ops_custom"
_NAME = re.compile(r"(?:([A-Za-z]\w*)::)?([A-Za-z]\w*)", re.ASCII)
_TAKEN_NAMESPACES = ("aten", "prim", "prims", "triton_ops", "triton_ops_launcher")

_latest: dict[tuple[str, str], "Defined"] = {}


@dataclass(eq=False)
class Defined:
    """One definition of a name: an op, and perhaps that of its derivative."""

    namespace: str
    name: str
    registered: list[Replaceable] = field(default_factory=list)
    call: Any = None

    @staticmethod
    def named(name: Any, decorator: str) -> "Defined":
        if not isinstance(name, str):
            raise mistake(f'the op needs a name: write @triton_ops.{decorator}("my_op")')
        match = _NAME.fullmatch(name)
        if not match:
            raise mistake(f"{name!r} is neither an identifier nor namespace::identifier", ValueError)
        if match[1] in _TAKEN_NAMESPACES:
            raise mistake(f"the namespace {match[1]!r} is taken: choose one of your own", ValueError)
        return Defined(match[1] or DEFAULT_NAMESPACE, match[2])

    def check_is_latest(self) -> None:
        """For a derivative, whose graph may be older than the latest definition."""
        if _latest[self.namespace, self.name] is not self:
            raise RuntimeError(f"{self.name} has been defined again since this forward pass: run that again")

    def backward(self, *operands: Any, **params: Any) -> Any:
        return self.registered[1].function(*operands, **params)

    def install(
        self, definition: Definition, ops: Sequence[Op], keywords: Sequence[str]
    ) -> Callable[..., Any]:
        """Gives the function for the user. That of an earlier definition then calls this one too."""
        key = self.namespace, self.name
        earlier = _latest[key].registered if key in _latest else []
        for op in ops:
            is_ours = any(each.function.op.name == op.name for each in earlier)
            if hasattr(getattr(torch.ops, self.namespace), op.name) and not is_ours:
                raise mistake(
                    f"the op {self.namespace}::{op.name} exists already: choose another name", ValueError
                )
        if earlier:
            forget_compiled_code()
        for each in earlier:
            each.remove()
        self.registered = [Replaceable(op, self.namespace) for op in ops]
        self.call = _caller(self.registered[0].function, definition, (*definition.constants, *keywords))
        _latest[key] = self

        def latest(*args: Any, **kwargs: Any) -> Any:
            return _latest[key].call(*args, **kwargs)

        return functools.update_wrapper(published(latest, self.name, ""), definition.function.fn)


def numbered(name: str, count: int) -> tuple[str, ...]:
    return (name,) if count == 1 else tuple(f"{name}{k}" for k in range(count))


def schema(name: str, operands: Sequence[str], params: Sequence[str], outputs: int, *more: str) -> str:
    """`operands` come with their types."""
    arguments = [*operands, "*", *params, "int[] numbers=[]", *more]
    returns = "Tensor" if outputs == 1 else f"({', '.join(f'Tensor {x}' for x in numbered('out', outputs))})"
    return f"{name}({', '.join(arguments)}) -> {returns}"


def output_types(name: str, returns: int | None, outputs: Any) -> tuple[torch.dtype | None, ...]:
    """From the decorator's `outputs`, for a function that `returns` so many values, if that shows."""
    outputs = returns or 1 if outputs is None else outputs
    types = [None] * outputs if type(outputs) is int else outputs
    if (
        not isinstance(types, (list, tuple))
        or not types
        or any(t and t not in dtypes.SUPPORTED for t in types)
    ):
        raise mistake(f"outputs must be a count, or a list of supported dtypes and None, not {outputs!r}")
    if returns not in (None, len(types)):
        raise mistake(f"{name} returns {returns} value(s), but outputs says {len(types)}")
    return tuple(types)


def _caller(op: OpFunction, definition: Definition, keywords: Sequence[str]) -> Callable[..., Any]:
    name, inputs, defaults = op.op.name, definition.inputs, definition.defaults

    def call(*args: Any, **kwargs: Any) -> Any:
        for each in inputs[len(args) :]:
            if each not in kwargs and each not in defaults:
                raise TypeError(f"{name}: the input {each!r} is missing")
            args += (kwargs.pop(each, defaults.get(each)),)
        if len(args) > len(inputs) or (kwargs and not all(each in keywords for each in kwargs)):
            raise TypeError(f"{name} takes the inputs {inputs}, and by keyword {keywords}")
        operands, numbers = list(args), []
        for position, x in enumerate(args):
            if not isinstance(x, Tensor):
                operands[position] = as_operand(as_number(name, inputs[position], x))
                numbers.append(position)
        if len(numbers) == len(args):
            raise TypeError(f"{name}: at least one input must be a Tensor")
        return op(*operands, numbers=numbers, **kwargs)

    return published(call, name, "")
