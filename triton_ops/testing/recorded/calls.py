"""A recorded call, and its line of JSON. Reading one looks names up in tables, and never runs anything."""

import difflib
import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from triton_ops import dtypes, iterator
from triton_ops._compat.dispatcher import arguments_of, tree_leaves, tree_map_only
from triton_ops.library.op import is_strided
from triton_ops.library.schema import REQUIRED
from triton_ops.testing.layouts import View

VERSION = 1
MOST_DIMS = 64
MOST_ELEMENTS = 1 << 56
_LONGEST_LIST = 10_000
_DEEPEST = 8
_KEYS = ("version", "source", "op", "args", "kwargs", "count")
_NOT_FINITE = {"inf": math.inf, "+inf": math.inf, "-inf": -math.inf, "nan": math.nan}
_NOT_FINITE |= {name.replace("inf", "infinity"): value for name, value in _NOT_FINITE.items()}


def _members(kind: type) -> dict[str, Any]:
    return {name: value for name, value in vars(torch).items() if isinstance(value, kind)}


_ENUMS = {
    "ScalarType": _members(torch.dtype),
    "MemoryFormat": _members(torch.memory_format),
    "Layout": _members(torch.layout),
}
_NOUNS = {"ScalarType": "dtype", "MemoryFormat": "memory format", "Layout": "layout", "Device": "device"}


@dataclass(frozen=True)
class TensorSpec:
    view: View
    dtype: torch.dtype
    device: str = ""
    """Given only where a call has several, or ran on the CPU among calls that did not."""

    @property
    def numel(self) -> int:
        return math.prod(self.view.shape)


@dataclass(frozen=True)
class Opaque:
    """An argument that the format has no form for, or that this torch does not know."""

    what: str


@dataclass(frozen=True)
class Call:
    op: str
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    source: str = ""
    count: int = 1
    line: int = 0

    def __str__(self) -> str:
        given = [*map(_shown, self.args), *(f"{name}={_shown(x)}" for name, x in self.kwargs.items())]
        return printable(f"{self.op}({', '.join(given)})", 400)

    def to_json(self) -> str:
        kwargs = {name: _encoded(value) for name, value in self.kwargs.items()}
        values = VERSION, self.source, self.op, _encoded(self.args), kwargs, self.count
        return json.dumps(dict(zip(_KEYS, values)), allow_nan=False)


def printable(text: str, most: int = 2000) -> str:
    """Without the characters that a terminal would obey, or that XML forbids."""
    cut = text if len(text) <= most else text[: most - 3] + "..."
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in cut)


def first_line(error: BaseException) -> str:
    return printable(str(error).strip().partition("\n")[0])


def _shown(value: Any) -> str:
    if isinstance(value, TensorSpec):
        (shape, strides, offset), name = value.view, dtypes.short_name(value.dtype)
        text = f"{name}{list(shape)}"
        if not iterator.Layout(shape, strides).is_contiguous:
            text += f" by {list(strides)}"
        if offset:
            text += f" at {offset}"
        return text.replace(", ", ",") + (f" on {value.device}" if value.device else "")
    if isinstance(value, (list, tuple)):
        return f"[{', '.join(map(_shown, value))}]"
    return str(value).removeprefix("torch.")


def map_specs(change: Callable[[TensorSpec], Any], value: Any) -> Any:
    return tree_map_only(TensorSpec, change, value)


def specs_in(value: Any) -> list[TensorSpec]:
    return [x for x in tree_leaves(value) if isinstance(x, TensorSpec)]


def opaque_in(value: Any) -> Opaque | None:
    return next((x for x in tree_leaves(value) if isinstance(x, Opaque)), None)


# --- From a call that is being made


def devices_in(arguments: Any) -> set[str]:
    leaves = tree_leaves(arguments)
    return {x.device.type for x in leaves if isinstance(x, Tensor)} | {
        x.type for x in leaves if isinstance(x, torch.device)
    }


def describe(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Call:
    devices = devices_in((args, kwargs))

    def one(value: Any) -> Any:
        if isinstance(value, (list, tuple)):
            return tuple(map(one, value))
        if isinstance(value, Tensor):
            if not is_strided(value):
                return Opaque("a tensor that is not strided")
            view = View(tuple(value.shape), value.stride(), int(value.storage_offset()))
            return TensorSpec(view, value.dtype, value.device.type if len(devices) > 1 else "")
        if isinstance(value, (torch.dtype, torch.memory_format, torch.layout, torch.device)):
            return str(getattr(value, "type", value)).removeprefix("torch.")
        plain = value is None or type(value) in (bool, int, float, complex, str)
        return value if plain else Opaque(f"a {type(value).__name__}")

    return Call(str(op), one(args), {name: one(value) for name, value in kwargs.items()})


def _encoded(value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        return list(map(_encoded, value))
    if isinstance(value, TensorSpec):
        values = *value.view, dtypes.short_name(value.dtype)
        device = {"device": value.device} if value.device else {}
        return dict(zip(("shape", "stride", "offset", "dtype"), values)) | device
    if isinstance(value, Opaque):
        return {"opaque": value.what}
    if isinstance(value, complex):
        return {"complex": _encoded([value.real, value.imag])}
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


# --- From a line. Whatever is wrong with it is a ValueError.


def _brief(value: Any) -> str:
    return _shown(value)[:60] if isinstance(value, (TensorSpec, tuple)) else repr(value)[:60]


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"the key {_brief(key)} appears twice")
        found[key] = value
    return found


def _natural(value: Any, what: str, least: int = 0) -> int:
    whole = int(value) if isinstance(value, float) and value.is_integer() else value
    if type(whole) is not int or not least <= whole < 1 << 63:
        raise ValueError(f"{what} must be a whole number from {least} to 2^63 - 1, not {_brief(value)}")
    return whole


def _member(kind: str, name: Any) -> Any:
    """A name that this torch lacks may be one of a later torch, so it spoils only its own call."""
    if not isinstance(name, str):
        raise ValueError(f"expected the name of a {_NOUNS[kind]}, not {_brief(name)}")
    plain = name.removeprefix("torch.")
    found = _device_type(plain) if kind == "Device" else _ENUMS[kind].get(plain)
    return Opaque(f"the {_NOUNS[kind]} {_brief(name)}, unknown to this torch") if found is None else found


def _device_type(name: str) -> str | None:
    try:
        return torch.device(name).type
    except (RuntimeError, UnicodeError):
        return None


def _tensor(fields: dict[str, Any]) -> TensorSpec | Opaque:
    if unknown := fields.keys() - {"shape", "stride", "offset", "dtype", "device"}:
        raise ValueError(
            f"a tensor has shape, stride, offset, dtype and device, but no {_brief(min(unknown))}"
        )
    if missing := {"shape", "dtype"} - fields.keys():
        raise ValueError(f'a tensor lacks "{min(missing)}"')

    def sizes(key: str) -> iterator.Ints:
        if not isinstance(fields[key], list) or len(fields[key]) > MOST_DIMS:
            raise ValueError(
                f'"{key}" must be a list of at most {MOST_DIMS} numbers, not {_brief(fields[key])}'
            )
        return tuple(_natural(each, f'each of "{key}"') for each in fields[key])

    shape = sizes("shape")
    strides = sizes("stride") if "stride" in fields else iterator.contiguous_strides(shape)
    if len(shape) != len(strides):
        raise ValueError(f'"shape" has {len(shape)} dims, but "stride" has {len(strides)}')
    view = View(shape, strides, _natural(fields.get("offset", 0), '"offset"'))
    if max(math.prod(size or 1 for size in shape), view.end) > MOST_ELEMENTS:
        raise ValueError("a tensor is too large: it has or spans more than 2^56 elements")
    dtype = _member("ScalarType", fields["dtype"])
    device = "" if fields.get("device", "") == "" else _member("Device", fields["device"])
    return opaque_in((dtype, device)) or TensorSpec(view, dtype, device)


def _decoded(value: Any, depth: int = 0) -> Any:
    if depth > _DEEPEST:
        raise ValueError(f"lists are nested more than {_DEEPEST} deep")
    if isinstance(value, list):
        return tuple(_decoded(each, depth + 1) for each in value)
    if not isinstance(value, dict):
        return value
    if value.keys() == {"opaque"}:
        return Opaque(_typed("str", value["opaque"]))
    if value.keys() == {"complex"}:
        parts = _typed("List[float]", _decoded(value["complex"], depth + 1))
        if len(parts) != 2:
            raise ValueError('"complex" must hold two numbers')
        return complex(*parts)
    return _tensor(value)


def parse(text: str, line: int) -> Call:
    try:
        record = json.loads(text, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        raise ValueError(f"not JSON: {error.msg.removesuffix(' at')} at column {error.colno}") from None
    except RecursionError:
        raise ValueError(f"lists are nested more than {_DEEPEST} deep") from None
    if not isinstance(record, dict):
        raise ValueError("expected one JSON object on each line")
    if (version := _natural(record.get("version", 1), '"version"', 1)) > VERSION:
        raise ValueError(f"format version {version} is newer than ours, {VERSION}: upgrade triton_ops")
    for key in record.keys() - set(_KEYS):  # others may be the user's notes
        if meant := difflib.get_close_matches(key[:20].lower(), _KEYS, n=1, cutoff=0.8):
            raise ValueError(f'unknown key {_brief(key)}; did you mean "{meant[0]}"?')
    record.setdefault("kwargs", {})
    record.setdefault("source", "")
    for key, kind in {"op": str, "args": list, "kwargs": dict, "source": str}.items():
        if not isinstance(record.get(key), kind):
            wanted = {str: "a string", list: "a list", dict: "an object"}[kind]
            raise ValueError(f'"{key}" must be {wanted}' if key in record else f'"{key}" is missing')
    op = record["op"].strip().removeprefix("torch.ops.").replace("::", ".")
    return Call(
        f"{op}.default" if op.count(".") == 1 else op,
        _decoded(record["args"]),
        {name: _decoded(value) for name, value in record["kwargs"].items()},
        record["source"],
        _natural(record.get("count", 1), '"count"', 1),
        line,
    )


def _typed(kind: str, value: Any) -> Any:
    """As an argument of this type in a schema. Strings mean what the type makes of them."""
    if kind.startswith("Optional["):
        return None if value is None else _typed(kind[9:-1], value)
    if kind.startswith("List["):
        if isinstance(value, tuple):
            if len(value) > (most := 2 * MOST_DIMS if kind == "List[int]" else _LONGEST_LIST):
                raise ValueError(f"a list has more than the limit of {most:,} elements")
            return [_typed(kind[5:-1], each) for each in value]
        if kind == "List[int]" and type(value) is int:
            return _typed("int", value)
    elif kind in _NOUNS:
        return _member(kind, value)
    elif kind in ("Tensor", "number", "float"):
        number = _NOT_FINITE.get(value.lower()) if isinstance(value, str) else value
        if type(number) is int and not -(1 << 63) <= number < 1 << 64:
            raise ValueError(f"{_brief(value)} does not fit 64 bits")
        if isinstance(number, (int, float)):
            return float(number) if kind == "float" else number
        if (isinstance(value, TensorSpec) and kind == "Tensor") or (
            type(value) is complex and kind != "float"
        ):
            return value
    elif type(value) is {"int": int, "SymInt": int, "bool": bool, "str": str}.get(kind):
        if type(value) is not int or abs(value) < 1 << 63:
            return value
    raise ValueError(f"expected {kind}, not {_brief(value)}")


def typed_arguments(call: Call, op: Any) -> dict[str, Any]:
    """The arguments that the call gives, by name, checked against the overload's schema."""
    arguments = {each.name: each for each in arguments_of(op)}
    positional = [name for name, each in arguments.items() if not each.keyword_only]
    if len(call.args) > len(positional):
        raise ValueError(f"{op} takes {len(positional)} positional arguments, not {len(call.args)}")
    named = dict(zip(positional, call.args))
    for name in call.kwargs:
        if name in named or name not in arguments:
            raise ValueError(
                f"{op} {'gets twice the' if name in named else 'has no'} argument {_brief(name)}"
            )
    named |= call.kwargs
    for name, argument in arguments.items():
        if name not in named and argument.default is REQUIRED:
            raise ValueError(f"{op} needs the argument {name!r}")
        try:
            if name in named:
                named[name] = _typed(argument.type, named[name])
        except ValueError as error:
            raise ValueError(f"argument {name!r} of {op}: {error}") from None
    return named
