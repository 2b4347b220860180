"""What the gate compares: a function of ours, its equivalent in eager, and the rule for their values."""

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

import triton_ops
from triton_ops._compat.dispatcher import is_op, pick_overload
from triton_ops.library.gate import CONDITIONED
from triton_ops.library.op import Op
from triton_ops.library.overloads import Bound, Overload
from triton_ops.library.register import COMPOSITES, OVERLOADS, REGISTERED
from triton_ops.routing.aten import AtenMapping, aten_mappings, by_name
from triton_ops.testing.compare import Rule
from triton_ops.testing.corrections import EpsOfFloat32, NormsInRange, RmsByDefinition, corrected, has_float64


def bind_call(overload: Overload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Bound:
    return overload.bind_named(*by_name(overload.handle, tuple(args), kwargs))


class _InAten(TorchFunctionMode):
    """Replaces our ops above autograd, so that their derivatives are aten's too."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = str(pick_overload(func, args, kwargs)) if is_op(func) else ""
        if name not in OVERLOADS:
            return COMPOSITES.get(name, func)(*args, **kwargs)
        overload, values, outs = bind_call(OVERLOADS[name], args, kwargs)
        with self:  # a reference may call other ops of ours
            return overload.call_aten(values, outs)


def _in_aten(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with _InAten():
        return function(*args, **kwargs)


def _through(mapping: AtenMapping, /, *args: Any, **kwargs: Any) -> Any:
    bound = mapping.translate(args, kwargs)
    if isinstance(bound, str):
        raise triton_ops.FallbackError(f"no kernel covers this call of {mapping.aten}: {bound}")
    overload, values, outs = bound
    return mapping.as_atens(bound, overload.call(values, outs))


def _aten_or_reference(mapping: AtenMapping, /, *args: Any, **kwargs: Any) -> Any:
    try:
        return mapping.aten(*args, **kwargs)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError:
        return _in_aten(_through, mapping, *args, **kwargs)


@dataclass(frozen=True)
class Subject:
    ours: Callable[..., Any]
    eager: Callable[..., Any]
    op: Op | None
    """None for a function that we know nothing about."""
    rule: Rule


def _op_behind(function: Any) -> Op | None:
    """Of a public function, or of what is under torch.ops."""
    if is_op(function):
        found = aten_mappings().get(str(function)) or OVERLOADS.get(str(function))
        return found.op if found else None
    name = getattr(function, "__name__", "")
    if getattr(triton_ops, name, None) is not function:
        return None
    ops = (each.op for each in REGISTERED.values())
    behind = [op for op in ops if op.public_name in (name, re.sub(r"(_|\dd)$", "", name))]
    return min(behind, key=lambda op: op.name != op.public_name, default=None)


def _rule(op: Op | None, mapping: AtenMapping | None, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Rule:
    if op is None:  # any function may have a norm layer in it
        return Rule(**CONDITIONED._asdict())
    named = dict(zip((each.name for each in op.arguments), args)) | dict(kwargs)
    tolerance = op.gate.tolerance_of(named)
    if mapping:
        tolerance = tolerance._replace(precision=mapping.owner.gate.tolerance_of(named).precision)
    types = [getattr(x, "dtype", x) for x in (*args[:1], *kwargs.values())]
    is_own_reference = tolerance.kind == "scan" and torch.float64 in types
    return Rule(**tolerance._replace(noisy=tolerance.noisy or is_own_reference)._asdict())


def subject_of(
    function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], reference: Callable[..., Any] | None = None
) -> Subject:
    """`function` is an aten op that one of ours stands in for, or anything that calls our ops."""
    function = pick_overload(function, args, dict(kwargs))
    mapping, op = aten_mappings().get(str(function)) if is_op(function) else None, _op_behind(function)
    if op and op.gate.stands_for and (other := op.gate.stands_for(args, kwargs)):
        op = REGISTERED[other].op
    ours = functools.partial(_through, mapping) if mapping else function
    eager = reference or _eager_for(ours, mapping, op)
    if not has_float64((args, kwargs)):  # the innermost mode sees a call first, and the others need its eps
        eager = corrected(EpsOfFloat32, eager)
    if not reference:
        eager = corrected(NormsInRange, corrected(RmsByDefinition, eager))
    if op and op.gate.around_both:
        ours, eager = (functools.partial(op.gate.around_both, each) for each in (ours, eager))
    return Subject(ours, eager, op, _rule(op, mapping, args, kwargs))


def _eager_for(ours: Callable[..., Any], mapping: AtenMapping | None, op: Op | None) -> Callable[..., Any]:
    eager: Callable[..., Any] = functools.partial(_in_aten, ours)
    if mapping and not mapping.op.gate.eager:
        has_gaps = mapping.op.gate.aten_has_gaps
        eager = functools.partial(_aten_or_reference, mapping) if has_gaps else mapping.aten
    return functools.partial(op.gate.around_eager, eager) if op and op.gate.around_eager else eager
