"""From a call to its plan. Both executors get theirs here, for direct and for routed calls."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from torch import Tensor

from triton_ops import flags
from triton_ops._compat import language
from triton_ops.library import writes
from triton_ops.library.op import ON_THE_CPU, DynamicShapeOp, Output, Outs, Values, is_aligned, layout_of
from triton_ops.library.overloads import Overload
from triton_ops.runtime.plan import Buffer, Builder, Input, Plan

STRIDES_ARE_OFF = "use_stride_compute_kernel is off"
IN_STEPS = "in steps, which are counted too"


class Obstacle(NamedTuple):
    """Why no plan serves a call as it stands."""

    remedy: Literal["resize", "aten", "steps", "copy"]
    why: str


def obstacle(overload: Overload, values: Values, outs: Outs, outputs: Sequence[Output]) -> Obstacle | None:
    """For a call of types that we support, which has passed `meta`."""
    if any(writes.needs_resize(overload.name, values, *pair) for pair in zip(outs, outputs)):
        return Obstacle("resize", "an output of another size")
    on_cpu = outputs[0].device.type == "cpu" and not language.INTERPRETING
    if reason := ON_THE_CPU if on_cpu else overload.op.prefers_aten(values):
        return Obstacle("aten", reason)
    if overload.op.in_steps(values):
        return Obstacle("steps", IN_STEPS)
    if not flags.use_stride_compute_kernel:
        if not all(value.is_contiguous() for value in values + outs if isinstance(value, Tensor)):
            return Obstacle("copy", STRIDES_ARE_OFF)
    return None


def make_plan(overload: Overload, values: Values, outs: Outs, outputs: Sequence[Output]) -> Plan:
    """For a call without an obstacle. Nothing is compiled."""
    op, builder = overload.op, Builder(overload.name, outputs[0].device)
    if isinstance(op, DynamicShapeOp):
        return op.plan_counting(values, builder)
    in_place = overload.form == "in_place"
    targets = [Output(layout_of(out), out.dtype, out.device, is_aligned(out), in_place) for out in outs]
    results: list[Input | Buffer] = [Input(len(values) + k) for k in range(len(outs))]
    results = results or [builder.buffer(output.layout, output.dtype) for output in outputs]
    writes_aside = any(values[at] is not None for at in op.written)
    if not writes_aside and all(0 in target.layout.shape for target in targets or outputs):
        return builder.plan(results, "empty")
    work, slots = op.plan(values, targets or outputs)
    builder.launch(work, *results, *slots)
    return builder.plan(results, work.path)
