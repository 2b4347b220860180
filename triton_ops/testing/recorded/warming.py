"""Compiles the kernels of recorded calls ahead of their first use."""

import contextlib
import os
from typing import cast

import torch

from triton_ops.iterator import Layout
from triton_ops.library import planning
from triton_ops.library.overloads import Bound
from triton_ops.routing import policy
from triton_ops.routing.aten import aten_mappings
from triton_ops.runtime.native import kernels, launcher
from triton_ops.runtime.native.tracing import TracedTensor
from triton_ops.runtime.plan import Plan
from triton_ops.testing.recorded.calls import TensorSpec, map_specs
from triton_ops.testing.recorded.replay import Replay, load

_COPY = "aten.copy_.default"


def _plan(replay: Replay, device: torch.device) -> Plan | None:
    def without_memory(spec: TensorSpec) -> TracedTensor:
        (shape, strides, offset), on_host = spec.view, spec.device == "cpu"
        where = torch.device("cpu") if on_host else device
        return TracedTensor.of(Layout(shape, strides), spec.dtype, where, offset * spec.dtype.itemsize)

    bound = replay.our_call(*replay.arranged(map_specs(without_memory, replay.named), str(device)))
    overload, values, outs = bound
    outputs = overload.meta(values, outs)
    if mapping := replay.mapping:
        if mapping.declared.calls == "copy":  # a clone or a cast reaches us as a copy into a new tensor
            target = TracedTensor.of(*outputs[0][:3], address=0)
            overload, values, outs = cast(Bound, aten_mappings()[_COPY].translate((target, values[0]), {}))
        overload = policy.below_aten(overload, mapping.declared.calls or policy.label(mapping))
    is_blocked = planning.obstacle(overload, values, outs, outputs)
    return None if is_blocked else planning.make_plan(overload, values, outs, outputs)


def warm_up(path: str | os.PathLike[str]) -> int:
    """Compile, side by side, what the calls in a file from `record` need on the current GPU.

    Nothing runs, and no tensor is made. Later processes find the kernels on disk.

    Returns:
        The number of kernels that the calls use.
    """
    replays = [replay for replay in load(os.fspath(path)) if replay.named and not replay.not_covered]
    if not (launcher.is_possible() and launcher.load()):
        raise RuntimeError(
            "triton_ops: a warm-up needs an NVIDIA GPU and a C++ compiler, and TRITON_INTERPRET unset"
        )
    device, needed = torch.empty(0, device=launcher.device_type).device, set()
    for replay in replays:
        with contextlib.suppress(RuntimeError, IndexError, ValueError, TypeError):  # `check` names a bad call
            if plan := _plan(replay, device):
                needed |= {kernels.kernel_for(variant, device) for variant in plan.variants}
    kernels.wait_for(needed)
    for kernel in needed:
        kernel.check()
    return len(needed)


def finish_compiling() -> None:
    """Wait for the kernels that are being compiled in the background, as before a measurement."""
    kernels.wait_for(list(kernels.KERNELS.values()))
