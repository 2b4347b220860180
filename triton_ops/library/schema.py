"""Reads an op's schema, which is a string in torch's notation."""

import ast
import inspect
import re
from typing import Any, NamedTuple

REQUIRED: Any = inspect.Parameter.empty

_SCHEMA = re.compile(r"(\w+)(?:\.(\w+))?\((.*)\) -> (?:Tensor|\((Tensor \w+(?:, Tensor \w+)+)\))")
_DEFAULT = r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|\[[^\]]*\]|[^,]+"""
_ARGUMENT = re.compile(rf"(\*, )?((\w+)(\(\w+!\))?((?:\?|\[\d*\])*) (\w+)(?:=({_DEFAULT}))?)(?:, |$)")


class Argument(NamedTuple):
    """A "Scalar" or a "Generator" may change from call to call under one plan."""

    name: str
    type: str  # as "Tensor?[]"
    default: Any
    keyword_only: bool
    is_written: bool
    text: str  # as it stands in the schema

    @property
    def is_operand(self) -> bool:
        return self.type.startswith("Tensor")


class Schema(NamedTuple):
    name: str
    overload_name: str
    arguments: tuple[Argument, ...]
    outputs: tuple[str, ...]


def parse(text: str) -> Schema:
    """Of an op that returns new tensors. It may write an operand on the side: ``Tensor(m!) running_mean``."""
    whole = _SCHEMA.fullmatch(text)
    found = list(_ARGUMENT.finditer(whole[3])) if whole else []
    if not whole or "".join(each[0] for each in found) != whole[3]:
        raise ValueError(f"cannot read the schema {text!r}")
    arguments, keyword_only = [], False
    for each in found:
        star, written_as, kind, alias, suffix, name, default = each.groups()
        keyword_only |= bool(star)
        value = REQUIRED if default is None else ast.literal_eval(default)
        arguments.append(Argument(name, kind + suffix, value, keyword_only, bool(alias), written_as))
    outputs = tuple(re.findall(r"Tensor (\w+)", whole[4])) if whole[4] else ("out",)
    return Schema(whole[1], whole[2] or "default", tuple(arguments), outputs)
