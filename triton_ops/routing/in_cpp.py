"""Puts the launcher in the place of one of aten's kernels, and plans the calls that are new to it."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from triton_ops import reporting
from triton_ops._compat.compiler import hide_from_dynamo
from triton_ops._compat.dispatcher import arguments_of, tree_leaves
from triton_ops.library import native
from triton_ops.library.aten import unchanged
from triton_ops.library.execute import run_steps
from triton_ops.library.planning import IN_STEPS
from triton_ops.routing import policy
from triton_ops.routing.aten import AtenMapping
from triton_ops.runtime.native import encode, launcher
from triton_ops.runtime.native.tracing import RealCall, TracedCall, TracedTensor


def _varying(mapping: AtenMapping) -> Mapping[str, str]:
    """Our names, each with aten's. An adapter may look at any other number."""
    if mapping.declared.adapt is not unchanged:
        return mapping.declared.passes
    return {each.name: each.name for each in mapping.op.arguments if each.type in native.VARYING_TYPES}


def _left_to_aten(mapping: AtenMapping, why: str) -> reporting.Counter | None:
    """A composite's steps are counted in its place."""
    return None if mapping.declared.from_above else reporting.counter(policy.label(mapping), "aten", why)


@functools.cache
def _in_steps(mapping: AtenMapping) -> Callable[[list[Any]], Tensor | None]:
    arguments, name = arguments_of(mapping.aten), policy.label(mapping)

    @hide_from_dynamo
    def run(leaves: list[Any]) -> Tensor | None:
        named = RealCall(arguments, leaves, (), ()).named
        try:
            bound = mapping.translate((), named)
            assert not isinstance(bound, str)
            counter = reporting.counter(name, "triton", IN_STEPS)
            return run_steps(policy.below_aten(bound[0], name), counter, *bound[1:])
        except Exception as error:
            reporting.counter(name, "aten", policy.reason_for(error)).add(named.values())
            return None

    return run


@functools.cache
def _recording(mapping: AtenMapping) -> Callable[[list[Any]], Tensor | None]:
    """Such an op takes no lists, so each leaf is an argument."""
    names = [each.name for each in arguments_of(mapping.aten)]
    return hide_from_dynamo(lambda leaves: policy.record(mapping, dict(zip(names, leaves))))


def _plan(mapping: AtenMapping, call: TracedCall, mode: int) -> bytes:
    name, bound = policy.label(mapping), None
    try:
        if any(isinstance(x, TracedTensor) and x.is_lazy for x in tree_leaves(call.named)):
            found: bytes | str = policy.LAZY
        elif isinstance(bound := policy.our_call(mapping, mode & launcher.MODE_BITS, (), call.named), str):
            found = bound
        elif mode & launcher.RECORDING:
            bound[0].meta(*bound[1:])
            return encode.in_python(call, _recording(mapping))
        else:
            call.leaves = {
                ours: call.leaves[its] for ours, its in _varying(mapping).items() if its in call.leaves
            }
            found = native.entry_for(call, bound, mapping.results(bound))
    except Exception as error:
        shared = policy.input_to_copy(error, bound)
        if argument := next((name for name, x in call.named.items() if x is shared and x is not None), None):
            return encode.copying_first(call, argument, reporting.counter(name, "copy", policy.OVERLAP))
        found = policy.reason_for(error)
    if found == IN_STEPS:
        return encode.in_python(call, _in_steps(mapping))
    return found if isinstance(found, bytes) else encode.passing(call, _left_to_aten(mapping, found))


def route_for(mapping: AtenMapping) -> launcher.Route:
    is_always_alike = mapping.op.same_bits and not mapping.op.formula
    return launcher.Route(
        mapping.aten,
        functools.partial(_plan, mapping),
        _varying(mapping).values(),
        _left_to_aten(mapping, "an argument of a kind that we do not take"),
        _left_to_aten(mapping, "too many kinds of call to repay their plans") if is_always_alike else None,
        from_above=mapping.declared.from_above,
        differentiates=bool(mapping.declared.recorded),
        sizes=mapping.op.size_params,
        written={each.name for each in mapping.op.arguments if each.is_written},
    )
