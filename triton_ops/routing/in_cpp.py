"""Puts the launcher in the place of one of aten's kernels, and plans the calls that are new to it."""

import functools
from collections.abc import Collection

from triton_ops import reporting
from triton_ops._compat.dispatcher import tree_leaves
from triton_ops.library import native
from triton_ops.library.aten import unchanged
from triton_ops.routing import policy
from triton_ops.routing.aten import AtenMapping
from triton_ops.runtime.native import encode, launcher
from triton_ops.runtime.native.tracing import TracedCall, TracedTensor


def _varying(mapping: AtenMapping) -> Collection[str]:
    """An adapter may look at any number."""
    arguments = mapping.op.arguments if mapping.declared.adapt is unchanged else ()
    return {each.name for each in arguments if each.type in native.VARYING_TYPES}


def _plan(mapping: AtenMapping, call: TracedCall, mode: int) -> bytes:
    name, bound = policy.label(mapping), None
    try:
        if any(isinstance(x, TracedTensor) and x.is_lazy for x in tree_leaves(call.named)):
            found: bytes | str = policy.LAZY
        elif isinstance(bound := policy.our_call(mapping, mode, (), call.named), str):
            found = bound
        else:
            found = native.entry_for(call, bound, is_routed=True)
    except Exception as error:
        if (shared := policy.input_to_copy(error, bound)) is not None:
            argument = next(name for name, x in call.named.items() if x is shared)
            return encode.copying_first(call, argument, reporting.counter(name, "copy", policy.OVERLAP))
        found = policy.reason_for(error)
    return found if isinstance(found, bytes) else encode.passing(call, reporting.counter(name, "aten", found))


def route_for(mapping: AtenMapping) -> launcher.Route:
    name, op = policy.label(mapping), mapping.op
    unkeyed = reporting.counter(name, "aten", "an argument of a kind that we do not take")
    unplanned = reporting.counter(name, "aten", "too many kinds of call to repay their plans")
    is_always_alike = op.same_bits and not op.formula
    plan = functools.partial(_plan, mapping)
    return launcher.Route(
        mapping.aten, plan, _varying(mapping), unkeyed, unplanned if is_always_alike else None
    )
