"""Registers an op's overloads with the dispatcher."""

from functools import partial
from typing import Any

import torch

from triton_ops import _compat
from triton_ops.library import tracing
from triton_ops.library.autograd import autograd_kernel
from triton_ops.library.execute import execute, fall_back
from triton_ops.library.op import Op
from triton_ops.library.overload import NAMESPACE, Caller, Overload, overloads_of

LIBRARY = torch.library.Library(NAMESPACE, "FRAGMENT")
TAGS = (torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag)

REGISTERED: dict[str, Caller] = {}
"""By name. A second op of one name, such as `max.dim`, goes by its overload's."""


def register(op: Op) -> Caller:
    overloads = list(overloads_of(op))
    for overload in overloads:
        LIBRARY.define(overload.schema, tags=TAGS)
    for overload in overloads:
        overload.handle = getattr(getattr(getattr(torch.ops, NAMESPACE), overload.name), overload.variant)
        _implement(overload)
    caller = Caller(op, overloads)
    REGISTERED[overloads[0].full_name if op.name in REGISTERED else op.name] = caller
    return caller


def _implement(overload: Overload) -> None:
    @_compat.hide_from_dynamo
    def on_cpu_or_cuda(*args: Any, **kwargs: Any) -> Any:
        return execute(overload, *overload.bind(args, kwargs))

    @_compat.hide_from_dynamo
    def elsewhere(*args: Any, **kwargs: Any) -> Any:
        values, outs = overload.bind(args, kwargs)
        why = overload.op.unsupported(values, outs) or "no CPU or CUDA tensor"
        return fall_back(overload, why, values, outs)

    name, handle = overload.full_name, overload.handle
    LIBRARY.impl(name, on_cpu_or_cuda, "CPU")
    LIBRARY.impl(name, on_cpu_or_cuda, "CUDA")
    for key in ("CompositeExplicitAutograd", "NestedTensorCPU", "NestedTensorCUDA"):
        LIBRARY.impl(name, elsewhere, key)
    LIBRARY.impl(name, autograd_kernel(overload), "Autograd", with_keyset=True)
    torch.library.register_fake(handle, partial(tracing.fake, overload), lib=LIBRARY)
    if overload.op.fuses or overload.form != "new":
        rule = partial(tracing.decompose, overload)
        torch.library.register_torch_dispatch(handle, _compat.FunctionalTensorMode, rule, lib=LIBRARY)
    if overload.op.autocast and overload.form == "new":
        LIBRARY.impl(name, partial(tracing.autocast, overload), "AutocastCUDA")
    if overload.form != "new":
        LIBRARY.impl(name, partial(tracing.functionalize, overload), "Functionalize")
    if overload.form != "out":
        torch.library.register_vmap(handle, partial(tracing.vmap, overload), lib=LIBRARY)
