"""The kernel that stands in for one of aten's, and picks ours or aten's for each call."""

import collections
import copy
import operator
import re
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from triton_ops import flags, reporting
from triton_ops._compat import language
from triton_ops._compat.compiler import hide_from_dynamo
from triton_ops._compat.dispatcher import arguments_of, deterministic, has_hidden_meaning, keys_of
from triton_ops.dtypes import kind_of_number
from triton_ops.iterator import CACHED_PLANS
from triton_ops.library.aten import unchanged
from triton_ops.library.execute import prepare
from triton_ops.library.op import Values
from triton_ops.library.overloads import Overload
from triton_ops.ops.pointwise.base.op import PointwiseOp
from triton_ops.routing import heuristics
from triton_ops.routing.aten import AtenMapping, keep_wanted
from triton_ops.routing.wrapped_numbers import aten_kernel
from triton_ops.runtime.launch import VECTOR_BYTES

Kernel = Callable[..., Any]
Way = Callable[[Values, dict[str, Any]], Any]

# By signature: how to run a call, or the count of its reason for aten. They outlast `disable`.
_ways: dict[tuple[AtenMapping, bool], dict[Values, Way | reporting.Counter]] = collections.defaultdict(dict)


def label(mapping: AtenMapping) -> str:
    """In the report, as "aten.mul_"."""
    return str(mapping.aten).rpartition(".")[0]


def _under_label(overload: Overload, name: str) -> Overload:
    relabelled = copy.copy(overload)
    relabelled.name, relabelled.counts_versions = name, False
    relabelled.op = copy.copy(overload.op)
    relabelled.op.strict = False
    return relabelled


def why_not_ours(mapping: AtenMapping, everything: bool, args: Values, kwargs: dict[str, Any]) -> str | None:
    """It depends only on what `_signature` holds."""
    try:
        if isinstance(bound := mapping.translate(args, kwargs), str):
            return bound
        overload, values, outs = bound
        left_to_aten = mapping.declared.left_to_aten
        if why := overload.op.unsupported(values, outs) or (left_to_aten and left_to_aten(*values)):
            return why
        overload.meta(values, outs)
        return overload.op.prefers_aten(values) or (
            None if everything else heuristics.why_not_faster_than_eager(bound)
        )
    except (RuntimeError, IndexError, ValueError, TypeError):
        return "our checks refuse it"


def _signature(values: Iterable[Any], floats_vary: bool) -> list[Any]:
    key: list[Any] = []
    for x in values:
        if isinstance(x, Tensor):
            key += (
                x.shape,
                x.stride(),
                x.dtype,
                x.get_device(),
                x.data_ptr() % VECTOR_BYTES,
                keys_of(x),
            )
        elif type(x) is list:
            key.append(tuple(_signature(x, False)))
        elif type(x) in (float, complex):
            key.append(kind_of_number(x) if floats_vary else repr(x))
        else:
            key += (x, type(x))
    return key


def _apart(value: Any) -> Any:
    """An equal object that is no other argument, so that its place in our call can be told."""
    if type(value) is list:
        return list(map(_apart, value))
    return (
        value.detach() if isinstance(value, Tensor) else float(repr(value)) if type(value) is float else value
    )


def _flat(args: Values, kwargs: dict[str, Any]) -> Values:
    return (*(args[0] if type(args[0]) is list else ()), *args, *kwargs.values())


def _to_ours(mapping: AtenMapping, args: Values, kwargs: dict[str, Any]) -> Way:
    """Translates once. Later calls with this signature only pick their tensors and floats."""
    args, kwargs = tuple(map(_apart, args)), {name: _apart(value) for name, value in kwargs.items()}
    bound, given = mapping.translate(args, kwargs), _flat(args, kwargs)
    assert not isinstance(bound, str)
    overload, values, outs = bound
    routine = prepare(_under_label(overload, label(mapping)), values, outs)
    places = {id(x): place for place, x in enumerate(given) if isinstance(x, (Tensor, float))}
    constants = tuple(None if id(x) in places else x for x in values)
    picks = [places.get(id(x), len(given) + k) for k, x in enumerate(values)]
    pick, writes = operator.itemgetter(*picks, 0), len(outs)
    wanted = overload.op.output_mask(values)

    def run(args: Values, kwargs: dict[str, Any]) -> Any:
        values = pick(_flat(args, kwargs) + constants)[:-1]
        result = routine(values, values[:writes])
        return result if wanted is None else keep_wanted(result, wanted)

    return run


def _deciding(mapping: AtenMapping, everything: bool, in_aten: Kernel) -> Kernel:
    name, ways = label(mapping), _ways[mapping, everything]
    switched_off = reporting.counter(name, "aten", "use_stride_compute_kernel is off")
    floats_vary = mapping.declared.adapt is unchanged and isinstance(mapping.op, PointwiseOp)

    def find_way(args: Values, kwargs: dict[str, Any]) -> Way | reporting.Counter:
        hidden = any(has_hidden_meaning(x) for x in _flat(args, kwargs) if isinstance(x, Tensor))
        why = "a lazy or named tensor" if hidden else why_not_ours(mapping, everything, args, kwargs)
        return reporting.counter(name, "aten", why) if why else _to_ours(mapping, args, kwargs)

    def kernel(*args: Any, **kwargs: Any) -> Any:
        if language.INTERPRETING and getattr(language.in_interpreter, "now", False):
            return in_aten(*args, **kwargs)
        way: Any = switched_off
        if flags.use_stride_compute_kernel:
            try:
                key = _signature(args, floats_vary)
                if kwargs:
                    key += (*kwargs, *_signature(kwargs.values(), floats_vary))
                signature = (
                    *key,
                    flags.force_int64_index,
                    torch.get_default_dtype(),
                    deterministic(),
                )
                if (way := ways.get(signature)) is None:
                    if len(ways) >= CACHED_PLANS:
                        ways.clear()
                    way = ways[signature] = find_way(args, kwargs)
                if type(way) is not reporting.Counter:
                    return way(args, kwargs)
            except torch.OutOfMemoryError:
                raise
            except (RuntimeError, IndexError, ValueError) as error:
                # Nothing is written yet. aten raises its own error, or allows it, as with some overlaps.
                gist = re.sub(r"\d+", "N", str(error).partition("\n")[0])[:100]
                way = reporting.counter(name, "aten", f"ours raised: {gist}")
        way.calls += 1
        return in_aten(*args, **kwargs)

    return hide_from_dynamo(kernel)


def routed_kernel(mapping: AtenMapping, key: str, everything: bool) -> Kernel:
    """Most calls of a launch-bound model are small, so those take the shortest way back."""
    in_aten = aten_kernel(mapping, key)
    decide = _deciding(mapping, everything, in_aten)
    if everything:
        return decide
    plain, least = getattr(in_aten, "plain", in_aten), heuristics.least_operand(mapping.op)
    small = reporting.counter(label(mapping), "aten", heuristics.TOO_SMALL)
    kinds = [each.type for each in arguments_of(mapping.aten)]

    def of_one(x: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        if x.numel() < least:
            small.calls += 1
            return plain(x, *args, **kwargs)
        return decide(x, *args, **kwargs)

    def of_two(x: Any, y: Any, /, *args: Any, **kwargs: Any) -> Any:
        try:
            if x.numel() >= least or y.numel() >= least:
                way = decide
            else:
                way, small.calls = plain, small.calls + 1
        except AttributeError:  # a number
            way = of_any
        return way(x, y, *args, **kwargs)

    def of_any(*args: Any, **kwargs: Any) -> Any:
        for x in args[0] if type(args[0]) is list else args:
            if isinstance(x, Tensor) and x.numel() >= least:
                return decide(*args, **kwargs)
        small.calls += 1
        return in_aten(*args, **kwargs)

    count = sum("Tensor" in kind for kind in kinds)
    chosen = of_one if count == 1 and kinds[0] == "Tensor" else of_any
    for each in (of_one, of_two, of_any):
        hide_from_dynamo(each)
    return of_two if count == 2 and kinds[:2] == ["Tensor"] * 2 else chosen
