"""Plans calls for the launcher in C++, and puts it in front of our own ops."""

import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from triton_ops import reporting
from triton_ops.library import planning, writes
from triton_ops.library.aten import Results
from triton_ops.library.op import NumberCheck, Outs, Values
from triton_ops.library.overloads import Bound, Overload
from triton_ops.runtime import executor
from triton_ops.runtime.native import encode, kernels, launcher
from triton_ops.runtime.native.tracing import TracedCall

VARYING_TYPES = frozenset(("Tensor", "Tensor?", "Scalar", "Scalar?", "Scalar[]"))
"""The numbers among such arguments do not decide a plan."""

_attaching = threading.Lock()


def entry_for(call: TracedCall, bound: Bound, results: Results | None = None) -> bytes | str:
    """The plan for the launcher, or why it has none. It raises the call's errors.

    A routed call has the `results` of aten's op.
    """
    is_routed = results is not None
    overload, values, outs = bound
    op = overload.op
    outputs = overload.meta(values, outs)
    if found := planning.obstacle(overload, values, outs, outputs):
        return found.why
    leaves = {at: call.leaves[name] for at, name in enumerate(op.argument_names) if name in call.leaves}
    leaves = {at: leaf for at, leaf in leaves.items() if values[at] is not None}
    for at, check in op.checks(values):
        if isinstance(values[at], Tensor) or not isinstance(check, NumberCheck):
            return "elements that must be checked"
        if at in leaves:
            call.limits.append((leaves[at], *check.alike(values[at])))
        check(values[at])
    writes.guard_call(overload.name, op, values, outs)(values, outs)
    plan = planning.make_plan(overload, values, outs, outputs)

    needed = [kernels.kernel_for(variant, plan.device) for variant in plan.variants]
    is_capturing = plan.device.type == "cuda" and torch.cuda.is_current_stream_capturing()
    if is_routed and op.gives_eagers_bits(values) and not is_capturing:
        for kernel in needed:
            kernel.start()
    else:
        kernels.wait_for(needed)
    for kernel in needed:
        kernel.check()
    early = reporting.counter(overload.name, "aten", "our kernel was still compiling") if is_routed else None
    counters = reporting.counter(overload.name, "triton", plan.path), early
    return encode.replaying(call, plan, values + outs, leaves, needed, counters, results)


def _plan_direct(registered: Overload, call: TracedCall) -> bytes:
    """Whatever has no plan is Python's to run, or to refuse."""
    named = dict(call.named)
    outs = tuple(map(named.pop, registered.op.outputs)) if registered.form == "out" else ()
    overload, values, outs = bound = registered.bind_named(named, outs)
    try:
        if not (executor.poisoned or overload.op.unsupported(values, outs)):
            if isinstance(found := entry_for(call, bound), bytes):
                return found
    except Exception:  # Python meets it again
        pass
    return encode.passing(call, None)


def _attach(registered: Overload) -> None:
    op = registered.op
    order = [each.name for each in (*op.tensors, *op.params)]
    route = launcher.Route(
        registered.handle,
        lambda call, _: _plan_direct(registered, call),
        varying={each.name for each in op.arguments if each.type in VARYING_TYPES},
        order=[*order, *op.outputs] if registered.form == "out" else order,
        records_itself=registered.records_itself,
        sizes=op.size_params,
        has_autocast=bool(op.autocast_devices),
    )
    route.set_mode(launcher.Mode.ALWAYS)
    registered.route = route.address
    registered.routed_of_its_form.append(registered)
    registered.routes_of_its_form.append(route.address)


def detach(registered: Overload) -> None:
    """For good: the op is about to be removed."""
    with _attaching:
        registered.registered = None
        for route in launcher.routes:
            if route.address == registered.route:
                route.set_mode(launcher.Mode.OFF)
                route.remove()
        launcher.routes[:] = [route for route in launcher.routes if route.address != registered.route]


def _is_on(device_type: str | None, values: Sequence[Any]) -> bool:
    return any(isinstance(x, Tensor) and x.device.type == device_type for x in values)


def run(overload: Overload, values: Values, outs: Outs) -> Any:
    """The result from the launcher, or None if the call is Python's to run."""
    registered, op = overload.registered, overload.op
    if registered is None:
        return None
    if not registered.route:
        if not (_is_on(launcher.device_type, values) and launcher.load()):
            return None
        with _attaching:
            if not registered.route:
                _attach(registered)
    if op.takes_list:
        values = op.grouped(values[: len(op.operands)]) + values[len(op.operands) :]
    return launcher.module.run(registered.route, values + outs if overload.form == "out" else values)
