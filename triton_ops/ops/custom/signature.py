"""Reads the signature of a user's function, and says what is wrong with it."""

import ast
import contextlib
import hashlib
import inspect
import linecache
import math
import re
import textwrap
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import triton.language as tl

from triton_ops._compat import language

_RESERVED = re.compile(r"out\d*|grad_out\d*|wanted|numbers|operands|shapes?|input_dtype")
_NOT_SCALAR = re.compile(
    r"(arg)?(max|min)|sum|cumsum|cumprod|sort|flip|reduce|dot|load|store|arange|program_id"
)
_UNNAMED = "triton_ops: "
_CONSTANT_TYPES = {bool: "bool", int: "int", float: "float", str: "str"}


class Definition(NamedTuple):
    function: Any
    inputs: tuple[str, ...]
    constants: tuple[str, ...]
    """The `tl.constexpr` parameters."""
    defaults: dict[str, Any]

    @property
    def name(self) -> str:
        return repr(self.function.fn.__name__)

    def as_params(self, reserved: Collection[str] = ()) -> tuple[str, ...]:
        """For the op itself, whose schema takes the names and the types of the defaults."""
        for name in (*self.inputs, *self.constants):
            if _RESERVED.fullmatch(name) or name in reserved or not name.isascii():
                raise mistake(f"{self.name} cannot have a parameter named {name!r}: rename it")
        for name in self.constants:
            default = self.defaults.get(name)
            if type(default) not in _CONSTANT_TYPES or (
                type(default) is float and not math.isfinite(default)
            ):
                raise mistake(
                    f"the constexpr {name!r} of {self.name} needs a default that is a bool, an int, "
                    "a finite float or a str"
                )
        return tuple(
            f"{_CONSTANT_TYPES[type(self.defaults[name])]} {name}={self.defaults[name]!r}"
            for name in self.constants
        )


def mistake(message: str, kind: type[Exception] = TypeError) -> Exception:
    return kind(f"{_UNNAMED}{message}")


@contextlib.contextmanager
def speaking_for(decorator: str) -> Iterator[None]:
    """Puts its name in the message of a `mistake`."""
    try:
        yield
    except (TypeError, ValueError) as error:
        if str(error).startswith(_UNNAMED):
            error.args = (f"triton_ops.{decorator}: {str(error).removeprefix(_UNNAMED)}",)
        raise


def read(function: Any) -> Definition:
    if not language.is_jit(function):
        raise mistake(
            f"expected a @triton.jit function, but got {function!r}. Put @triton.jit right above the def."
        )
    name = repr(function.fn.__name__)
    inputs: list[str] = []
    constants: list[str] = []
    parameters = inspect.signature(function.fn).parameters.values()
    for parameter in parameters:
        if parameter.kind is not parameter.POSITIONAL_OR_KEYWORD:
            raise mistake(f"{name} may have plain parameters only, but has {parameter.kind.description} ones")
        is_constant = "constexpr" in str(parameter.annotation)
        if constants and not is_constant:
            raise mistake(f"the input {parameter.name!r} of {name} must come before the constexpr parameters")
        (constants if is_constant else inputs).append(parameter.name)
    if not inputs:
        raise mistake(f"{name} has no inputs")
    defaults = {each.name: each.default for each in parameters if each.default is not each.empty}
    return Definition(function, tuple(inputs), tuple(constants), defaults)


def check_scalar_body(definition: Definition) -> int | None:
    """Gives the number of values that it returns, if that shows."""
    function = definition.function.fn
    tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    values = [node.value for node in ast.walk(tree) if isinstance(node, ast.Return)]
    if not values or None in values:
        raise mistake(f"{function.__name__!r} must return its results. It gets values, not pointers.")
    for node in ast.walk(tree):
        if (
            isinstance(node, ast.Attribute)
            and ast.unparse(node.value) == "tl"
            and _NOT_SCALAR.fullmatch(node.attr)
        ):
            raise mistake(
                f"{function.__name__!r} calls tl.{node.attr}, but must treat each element on its own. "
                "For a reduction, use triton_ops.rowwise"
            )
    parts = [part for value in values for part in (value.elts if isinstance(value, ast.Tuple) else [value])]
    if any(isinstance(part, ast.Constant) and part.value is None for part in parts):
        raise mistake(f"{function.__name__!r} returns None, which Triton cannot compile: return 0")
    counts = {
        len(value.elts) if isinstance(value, ast.Tuple) else 1
        for value in values
        if not isinstance(value, (ast.Call, ast.Name, ast.IfExp))  # these may be tuples too
    }
    if len(counts) > 1:
        raise mistake(f"{function.__name__!r} returns {' or '.join(map(str, sorted(counts)))} values")
    return counts.pop() if counts else None


def is_a_library(module: str | None) -> bool:
    return str(module).partition(".")[0] in ("torch", "triton", "triton_ops")


def fingerprint(*parts: Any) -> str:
    """A function stands for its code, its whole file, and the constants and helpers that it names."""
    seen = set[Any]()

    def text(part: Any) -> str:
        function = inspect.unwrap(getattr(part, "fn", part))
        if not inspect.isfunction(function):
            return repr(part)
        if function in seen or (seen and is_a_library(function.__module__)):
            return function.__qualname__
        seen.add(function)
        code, scope = function.__code__, inspect.getclosurevars(function)
        values = [
            *code.co_consts,
            *(function.__defaults__ or ()),
            *scope.nonlocals.values(),
            *scope.globals.values(),
        ]
        values = [each.value if isinstance(each, tl.constexpr) else each for each in values]
        named = [
            text(x)
            for x in values
            if type(x) in _CONSTANT_TYPES or inspect.isfunction(x) or language.is_jit(x)
        ]
        return repr((code.co_name, code.co_code, named, linecache.getlines(code.co_filename)))

    return hashlib.sha256("\n".join(map(text, parts)).encode()).hexdigest()
