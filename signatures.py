"""Writes triton_ops/__init__.pyi, from which editors learn the functions that are made at import time."""

import inspect
import re
import textwrap
from pathlib import Path
from typing import Any

import triton_ops
from triton_ops.library.register import REGISTERED

_HEAD = """\
# Generated: python signatures.py > triton_ops/__init__.pyi

from torch import Tensor

from triton_ops import flags as flags, testing as testing
from triton_ops.dtypes import Operand
"""


def _definition(name: str, function: Any) -> str:
    op = REGISTERED[name.removesuffix("_")].op
    numbers = {"input" if each == "self" else each for names in op.overloads.values() for each in names}

    def narrowed(operand: re.Match[str]) -> str:
        return f"{operand[1]}: {'Operand' if operand[1] in numbers else 'Tensor'}"

    parameters = str(inspect.signature(function)).replace("torch.", "")
    parameters = re.sub(r"(\w+): Tensor \| bool \| int \| float \| complex", narrowed, parameters)
    return f'def {name}{parameters}:\n    """{function.__doc__}"""\n'


def stub() -> str:
    functions = {name: x for name in triton_ops.__all__ if callable(x := getattr(triton_ops, name))}
    made = {name: x for name, x in functions.items() if x.__module__ == "triton_ops"}
    imports = (
        f"from {x.__module__} import {name} as {name}\n" for name, x in functions.items() if name not in made
    )
    listed = textwrap.indent(
        textwrap.fill(", ".join(f'"{name}"' for name in triton_ops.__all__), 100), "    "
    )
    public = f"__all__ = [\n{listed},\n]\n"
    return "\n".join(
        [
            _HEAD + "".join(sorted(imports)),
            "__version__: str\n",
            public,
            *map(_definition, made, made.values()),
        ]
    )


if __name__ == "__main__":
    Path(__file__).with_name("triton_ops").joinpath("__init__.pyi").write_text(stub())
