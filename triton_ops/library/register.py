"""Registers an op's overloads with the dispatcher."""

import functools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from triton_ops._compat.compiler import hide_from_dynamo
from triton_ops._compat.dispatcher import FunctionalTensorMode, autocast_devices, destroy, handle_of
from triton_ops._compat.distributed import register_dtensor_rule
from triton_ops.library import native, tracing
from triton_ops.library.autograd import autograd_kernel
from triton_ops.library.execute import execute, fall_back
from triton_ops.library.function import OpFunction
from triton_ops.library.op import Op, Values
from triton_ops.library.overloads import Overload, overloads_of
from triton_ops.runtime.native import launcher

NAMESPACE = "triton_ops"
TAGS = (torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag)
READS_AUTOCAST, DRAWS = ("AutocastCUDA", "AutocastCPU"), ("FuncTorchVmapMode",)

REGISTERED: dict[str, OpFunction] = {}
"""Our own ops, by name. A second op of one name, such as `max.dim`, goes by its overload's."""

OVERLOADS: dict[str, Overload] = {}
"""Users' too, by names such as "triton_ops.add.Tensor"."""

COMPOSITES: dict[str, Callable[..., Any]] = {}
"""By such names, the same in eager."""


@functools.cache
def _library(namespace: str) -> torch.library.Library:
    return torch.library.Library(namespace, "FRAGMENT")


def register(op: Op, namespace: str = NAMESPACE, library: torch.library.Library | None = None) -> OpFunction:
    library, overloads = library or _library(namespace), list(overloads_of(op))
    for overload in overloads:
        library.define(overload.schema, tags=TAGS)
    for overload in overloads:
        overload.handle = handle_of(namespace, overload.name, overload.overload_name)
        _implement(overload, library)
        OVERLOADS[str(overload.handle)] = overload
    op_function = OpFunction(op, overloads)
    if namespace == NAMESPACE:
        REGISTERED[overloads[0].full_name if op.name in REGISTERED else op.name] = op_function
    return op_function


class Replaceable:
    """An op that can be removed, so that another may take its name."""

    def __init__(self, op: Op, namespace: str) -> None:
        self._library = torch.library.Library(namespace, "FRAGMENT")
        self.function = register(op, namespace, self._library)
        for overload in self.function.overloads:
            _keep_entry(namespace, overload.full_name)

    def remove(self) -> None:
        for overload in self.function.overloads:
            native.detach(overload)
            del OVERLOADS[str(overload.handle)]
        destroy(self._library)


@functools.cache
def _keep_entry(namespace: str, name: str) -> None:
    """The dispatcher frees an op that has nothing registered, though graphs may still hold its handle."""
    _library(namespace).impl(name, torch.library.fallthrough_kernel, "PrivateUse3")


def register_composite(
    schema: str,
    function: Callable[..., Any],
    *,
    autocast: Callable[[Values, str], Values] | None,
    eager: Callable[..., Any] | None = None,
    also_at: Sequence[str] = (),
) -> Callable[..., Any]:
    """An op that only calls others of ours, in the place of aten's composite of that name, or of `eager`.

    It gives the quickest way to call the op: a function of a tuple of its tensors, and of all its arguments.
    `also_at` has the dispatch keys of any state that the function must see: `READS_AUTOCAST` or `DRAWS`.
    """
    library, name = _library(NAMESPACE), schema.partition("(")[0]
    library.define(schema)
    for key in ("CompositeImplicitAutograd", "FuncTorchBatchedDecomposition", *also_at):
        library.impl(name, function, key)

    def cast_first(device: str, *args: Any, **kwargs: Any) -> Any:
        assert autocast
        with torch.autocast(device, enabled=False):
            return function(*autocast(args, device), **kwargs)

    for device in autocast_devices(name) if autocast else ():
        library.impl(name, partial(cast_first, device), f"Autocast{device.upper()}")
    packet, _, overload_name = name.partition(".")
    handle = handle_of(NAMESPACE, packet, overload_name or "default")
    COMPOSITES[str(handle)] = eager or getattr(getattr(torch.ops.aten, packet), overload_name or "default")

    def call(tensors: Values, *args: Any, **kwargs: Any) -> Any:
        if (
            not torch.compiler.is_dynamo_compiling()
            and launcher.module
            and launcher.module.is_unseen(tensors)
        ):
            return function(*args, **kwargs)
        return handle(*args, **kwargs)

    return call


def _implement(registered: Overload, library: torch.library.Library) -> None:
    @hide_from_dynamo
    def on_cpu_or_cuda(*args: Any, **kwargs: Any) -> Any:
        return execute(*registered.bind(args, kwargs))

    @hide_from_dynamo
    def elsewhere(*args: Any, **kwargs: Any) -> Any:
        overload, values, outs = registered.bind(args, kwargs)
        if not overload.op.operands:  # an empty list, which the op refuses
            overload.meta(values, outs)
        why = overload.op.unsupported(values, outs) or "no CPU or CUDA tensor"
        return fall_back(overload, why, values, outs)

    op, form, name, handle = registered.op, registered.form, registered.full_name, registered.handle
    library.impl(name, on_cpu_or_cuda, "CPU")
    library.impl(name, on_cpu_or_cuda, "CUDA")
    for key in ("CompositeExplicitAutograd", "NestedTensorCPU", "NestedTensorCUDA"):
        library.impl(name, elsewhere, key)
    library.impl(name, autograd_kernel(registered), "Autograd", with_keyset=True)
    torch.library.register_fake(handle, partial(tracing.fake, registered), lib=library)
    register_dtensor_rule(handle, partial(tracing.on_dtensors, registered))
    if op.decompose_when_compiled or form != "new":
        rule = partial(tracing.decompose, registered)
        torch.library.register_torch_dispatch(handle, FunctionalTensorMode, rule, lib=library)
    for device in op.autocast_devices if form == "new" else ():
        library.impl(name, partial(tracing.autocast, registered, device), f"Autocast{device.upper()}")
    if form != "new":
        library.impl(name, partial(tracing.functionalize, registered), "Functionalize")
    if op.composite and form == "new":
        for key in ("FuncTorchBatched", "Batched"):  # the latter is behind `is_grads_batched`
            library.impl(name, partial(tracing.compose, registered), key)
    elif form != "out":
        torch.library.register_vmap(handle, partial(tracing.vmap, registered), lib=library)
