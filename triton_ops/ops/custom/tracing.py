"""Runs a user's Triton function on values that only record what is done with them.

A function of Triton's, libdevice's or ours stands for our op of that name, so the record has derivatives.
"""

import functools
import inspect
import linecache
import traceback
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import triton.language as tl

from triton_ops._compat import language
from triton_ops.ops.custom.graph import INVERSE_LENGTH, ONLY_MASKS, gives_truth, pointwise_op
from triton_ops.ops.custom.signature import Definition, is_a_library, mistake
from triton_ops.ops.pointwise.gradient.trace import Term, as_term, parts_of

_SYNONYMS = {"sqrt_rn": "sqrt", "div_rn": "div", "fdiv": "div", "rint": "round", "nearbyint": "round"}
_NOT_OF_FLOATS = ("bitwise_", "clone", "masked_fill", "nan_to_num", "swiglu", "geglu")
_REDUCTIONS: Mapping[str, Callable[[Term], Term]] = {
    "sum": lambda x: Term("sum", x),
    "mean": lambda x: Term("sum", x) * INVERSE_LENGTH,
    **dict.fromkeys(("max", "amax"), lambda x: Term("amax", x)),
    **dict.fromkeys(("min", "amin"), lambda x: -Term("amax", -x)),
}
_OWN_TYPE = object()
_NO_POSITIONS = "the function gets whole rows as values, and sees neither memory nor positions"


def _refuse(reason: str) -> NoReturn:
    raise NotImplementedError(reason)


def _term(x: Any) -> Any:
    x = x.value if isinstance(x, tl.constexpr) else x
    if not isinstance(x, (Value, bool, int, float)):
        _refuse(f"expected a value or a number, but got {x!r}")
    return x.term if isinstance(x, Value) else x


def _reduce(name: str, x: Any, axis: Any = None, *flags: Any, **options: Any) -> "Value":
    if options.pop("dim", axis) not in (None, 0, -1):
        _refuse(f"{name} reduces the whole row. The op's `dim` says which dim that is")
    _cast(x, options.pop("dtype", None) or _OWN_TYPE)
    if options.keys() - {"keepdim", "keep_dims"} or (name in ("max", "min") and any(flags)):
        _refuse(f"{name} gives no indices, and takes no options")
    return Value(_REDUCTIONS[name](as_term(_term(x))))


def _is_truth(x: Any) -> bool:
    source = parts_of(x)[0] if isinstance(x, Term) else None
    return type(x) is bool or (isinstance(source, str) and gives_truth(source))


def _cast(x: Any, dtype: Any) -> Any:
    if dtype is _OWN_TYPE or dtype == tl.float32 or _is_truth(_term(x)):
        return x
    if dtype != tl.int1:
        _refuse(f"all values have the compute type, so there is no cast to {dtype}. See `outputs`")
    return x != 0


def _apply(name: str, /, *args: Any, **options: Any) -> Any:
    name = _SYNONYMS.get(name, name)
    if name in _REDUCTIONS:
        return _reduce(name, *args, **options)
    if name in ("to", "cast"):
        return _cast(*args, **options)
    if name == "fma":
        return _apply("add", _apply("mul", *args[:2]), *args[2:])
    if name == "zeros_like":
        return Value(as_term(0.0))
    options.pop("propagate_nan", None)  # ours always do
    op = pointwise_op(name)
    if not op or name.startswith(("_", *_NOT_OF_FLOATS)):
        is_about_places = name in ("load", "store", "arange", "program_id", "num_programs", "shape", "numel")
        _refuse(_NO_POSITIONS if is_about_places else f"{name} is no pointwise op, nor sum, mean, max or min")
    terms = [
        *map(_term, (*args, *(options.pop(each) for each in op.operands[len(args) :] if each in options)))
    ]
    if options or len(terms) != len(op.operands):
        _refuse(f"{name} takes {len(op.operands)} value(s) here, and no options")
    inputs = [
        x for x in terms if isinstance(x, Term) and isinstance(parts_of(x)[0], int)
    ]  # each call checks them
    if name.startswith("logical_") and len(inputs) + sum(map(_is_truth, terms)) < len(terms):
        _refuse(ONLY_MASKS)
    return Value(Term(name, *terms))


def _operator(name: str, reflected: bool = False) -> Callable[..., Any]:
    return lambda self, *others: _apply(name, *others, self) if reflected else _apply(name, self, *others)


class Value:
    dtype = _OWN_TYPE

    def __init__(self, term: Term) -> None:
        self.term = term

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return _apply(name) if name in ("shape", "numel") else functools.partial(_apply, name, self)

    def __bool__(self) -> bool:
        _refuse("the function cannot branch on a value: use tl.where")

    def __getitem__(self, _: Any) -> NoReturn:
        _refuse(f"there is no need to index a value, since all broadcast: {_NO_POSITIONS}")

    def __pos__(self) -> "Value":
        return self

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", True)
    __mod__, __rmod__ = _operator("fmod"), _operator("fmod", True)
    __pow__, __rpow__ = _operator("pow"), _operator("pow", True)
    __lt__, __le__, __gt__, __ge__, __eq__, __ne__ = map(_operator, ("lt", "le", "gt", "ge", "eq", "ne"))
    __and__, __or__, __xor__ = map(_operator, ("logical_and", "logical_or", "logical_xor"))
    __rand__, __ror__, __rxor__ = __and__, __or__, __xor__
    __neg__, __invert__, __abs__ = map(_operator, ("neg", "logical_not", "abs"))


class _Library:
    def __init__(self, module: types.ModuleType) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        if self._module.__name__.partition(".")[0] == "torch":
            _refuse("torch's functions take tensors: use those of triton.language or triton_ops")
        found = getattr(self._module, name, None)
        is_data = isinstance(found, (types.ModuleType, tl.dtype, tl.constexpr)) or name == "PropagateNan"
        return _stand_in(found) if is_data else _function_named(name)


def _function_named(name: str) -> Callable[..., Any]:
    in_python: dict[str, Callable[..., Any]] = {
        "static_range": range,
        "range": range,
        "constexpr": lambda x: x,
    }
    return in_python.get(name) or functools.partial(_apply, name)


def _stand_in(x: Any) -> Any:
    """For what a name in the user's function refers to."""
    if isinstance(x, tl.constexpr):
        return _stand_in(x.value)
    if isinstance(x, types.ModuleType):
        return _Library(x) if is_a_library(x.__name__) else _Module(x)
    function = x.fn if language.is_jit(x) else x
    if inspect.isfunction(function) and is_a_library(function.__module__):
        return _function_named(function.__name__)
    return functools.partial(_call, function) if language.is_jit(x) else x


class _Module(_Library):
    """One of the user's, which may hold helpers."""

    def __getattr__(self, name: str) -> Any:
        return _stand_in(getattr(self._module, name))


def _call(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    names = {name: _stand_in(x) for name, x in function.__globals__.items() if not name.startswith("__")}
    cells = tuple(types.CellType(_stand_in(each.cell_contents)) for each in function.__closure__ or ())
    return types.FunctionType(function.__code__, names, None, function.__defaults__, cells)(*args, **kwargs)


def trace(definition: Definition, constants: Mapping[str, Any]) -> Sequence[Any]:
    """The terms of its outputs, on the positions of its inputs."""
    code = definition.function.fn.__code__
    try:
        inputs = (Value(Term(position)) for position in range(len(definition.inputs)))
        returned = _call(definition.function.fn, *inputs, **constants)
        return list(map(_term, returned if isinstance(returned, (tuple, list)) else [returned]))
    except Exception as error:
        frames = [
            x for x in traceback.extract_tb(error.__traceback__) if "/triton_ops/ops/" not in x.filename
        ]
        path, line = (
            (frames[-1].filename, frames[-1].lineno or 0)
            if frames
            else (code.co_filename, code.co_firstlineno)
        )
        source = linecache.getline(path, line).strip()
        raise mistake(
            f"{definition.name} is refused at {path}, line {line}:\n    {source}\n{error}"
        ) from None
