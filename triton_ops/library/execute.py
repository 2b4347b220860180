"""Runs a call on real tensors.

All that follows from metadata is worked out once, into a routine. A call then costs a cache lookup,
an allocation and a launch.
"""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from triton_ops import flags, iterator, reporting
from triton_ops._compat import language
from triton_ops._compat.autograd import increment_version
from triton_ops._compat.device import current_device
from triton_ops._compat.dispatcher import deterministic
from triton_ops.dtypes import kind_of_number
from triton_ops.library import writes
from triton_ops.library.op import (
    ON_THE_CPU,
    DynamicShapeOp,
    Output,
    Outs,
    Slots,
    Values,
    is_aligned,
    layout_of,
)
from triton_ops.library.overloads import Overload, as_result, as_tensors
from triton_ops.runtime import launch as launching
from triton_ops.runtime.launch import VECTOR_BYTES, allocator, pass_tensor

Routine = Callable[[Values, Outs], Any]

_WHERE = "interpreter" if language.INTERPRETING else "triton"
_VARIABLE = frozenset(["Scalar", "Scalar?", "Generator", "Generator?"])
_routines: dict[tuple[Any, ...], Routine] = {}
_inserting = threading.Lock()


def execute(overload: Overload, values: Values, outs: Outs) -> Any:
    key = [overload, flags.use_stride_compute_kernel, flags.force_int64_index, torch.get_default_dtype()]
    key += (deterministic(), launching.poisoned)
    for kind, x in zip(overload.types, values):
        if kind == "Tensor" and x is not None:
            key += (x.shape, x.stride(), x.dtype, x.get_device(), x.data_ptr() % VECTOR_BYTES)
        elif type(x) is list:
            key.append(tuple(map(kind_of_number, x) if kind == "Scalar[]" else x))
        else:
            key.append(kind_of_number(x) if kind in _VARIABLE else repr(x) if kind == "float" else x)
    for x in outs:
        key += (x.shape, x.stride(), x.dtype, x.get_device(), x.data_ptr() % VECTOR_BYTES)
    routine = _routines.get(signature := tuple(key))
    if routine is None:
        routine = prepare(overload, values, outs)
        with _inserting:
            if len(_routines) >= iterator.CACHED_PLANS:
                del _routines[next(iter(_routines))]
            _routines[signature] = routine
    return routine(values, outs)


def fall_back(overload: Overload, why: str, values: Values, outs: Outs) -> Any:
    reporting.count_fallback(overload.name, why)
    return overload.call_aten(values, outs)


def prepare(overload: Overload, values: Values, outs: Outs) -> Routine:
    if why := overload.op.unsupported(values, outs):
        return lambda values, outs: fall_back(overload, why, values, outs)
    outputs = overload.meta(values, outs)
    if any(writes.needs_resize(overload.name, values, *pair) for pair in zip(outs, outputs)):
        return _resizing(overload, outputs)
    on_cpu = outputs[0].device.type == "cpu" and not language.INTERPRETING
    if reason := ON_THE_CPU if on_cpu else overload.op.prefers_aten(values):
        return _in_aten(overload, reason, values, outs, outputs)
    if not flags.use_stride_compute_kernel:
        if not all(value.is_contiguous() for value in values + outs if isinstance(value, Tensor)):
            return _staging(overload, values, outs)
    if isinstance(overload.op, DynamicShapeOp):
        return _counting(overload, *overload.op.prepare(values))
    return _launching(overload, values, outs, outputs)


def _guard(overload: Overload, values: Values, outs: Outs) -> Callable[[Values, Outs], None]:
    check_outs = writes.guard(overload.name, values, outs, overload.op.writable_operands)
    if not overload.op.written:
        return check_outs
    check_written = writes.guard_written(overload.name, values, overload.op.written)

    def check(values: Values, outs: Outs) -> None:
        check_written(values)
        check_outs(values, outs)

    return check


def _in_aten(overload: Overload, why: str, values: Values, outs: Outs, outputs: Sequence[Output]) -> Routine:
    check, checks = _guard(overload, values, outs), overload.op.checks(values)

    def routine(values: Values, outs: Outs) -> Any:
        for position, check_value in checks:
            check_value(values[position])
        check(values, outs)
        reporting.count_fallback(overload.name, why)
        result = overload.call_formula(values, outs)
        keep = outs or has_atens_strides(overload, values) or isinstance(overload.op, DynamicShapeOp)
        return result if keep else restride(result, outputs)

    return routine


def has_atens_strides(overload: Overload, values: Values) -> bool:
    follows = (
        overload.op.decompose_when_compiled
        and overload.op.follows_strides
        and flags.use_stride_compute_kernel
    )
    return follows and not overload.has_formula(values, ())


def restride(result: Any, outputs: Sequence[Output]) -> Any:
    """aten's result, with the strides that our op promises."""

    def one(tensor: Tensor, output: Output) -> Tensor:
        if all(
            size == 1 or a == b for size, a, b in zip(tensor.shape, tensor.stride(), output.layout.strides)
        ):
            return tensor
        return output.allocate().copy_(tensor)

    return as_result(list(map(one, as_tensors(result), outputs)))


def _resizing(overload: Overload, outputs: Sequence[Output]) -> Routine:
    def routine(values: Values, outs: Outs) -> Any:
        writes.fit(overload.name, values, outs, outputs)
        return execute(overload, values, outs)

    return routine


def _staging(overload: Overload, values: Values, outs: Outs) -> Routine:
    """The safe path: aten makes every strided read and write."""
    check = _guard(overload, values, outs)
    copies = reporting.counter(overload.name, "copy", "use_stride_compute_kernel is off")

    def routine(values: Values, outs: Outs) -> Any:
        check(values, outs)
        copies.calls += 1
        staged = tuple(value.contiguous() if isinstance(value, Tensor) else value for value in values)
        if overload.form == "in_place":
            buffers = staged[:1]
        else:
            buffers = tuple(out if out.is_contiguous() else out.new_empty(out.shape) for out in outs)
        result = execute(overload, staged, buffers)
        for at in overload.op.written:
            if staged[at] is not values[at]:
                values[at].copy_(staged[at])
        return as_result(list(map(Tensor.copy_, outs, buffers))) if outs else result

    return routine


def _counting(overload: Overload, run: Callable[..., Tensor], path: str) -> Routine:
    counter = reporting.counter(overload.name, _WHERE, path)

    def routine(values: Values, outs: Outs) -> Any:
        with torch.cuda.device_of(values[0]):
            result = run(*values)
        counter.calls += 1
        return result

    return routine


def _launching(overload: Overload, values: Values, outs: Outs, outputs: Sequence[Output]) -> Routine:
    check, checks = _guard(overload, values, outs), overload.op.checks(values)
    in_place, counts_versions = overload.form == "in_place", overload.counts_versions
    targets = [
        Output(layout_of(out), out.dtype, out.device, is_aligned(out), in_place) for out in outs
    ] or outputs
    device, written = targets[0].device, [at for at in overload.op.written if values[at] is not None]

    slots: Slots
    if not written and all(0 in target.layout.shape for target in targets):
        slots, run, path = (), lambda *_: None, "empty"
    else:
        launch, slots = overload.op.plan(values, targets)
        run, path = launch.runner(device), str(launch.path)
    counter = reporting.counter(overload.name, _WHERE, path)

    index = device.index if device.type == "cuda" else None
    allocators = [allocator(target.layout, target.dtype, device) for target in targets]
    allocate, single = allocators[0], len(targets) == 1

    def routine(values: Values, outs: Outs) -> Any:
        if index is not None and current_device() != index:
            with torch.cuda.device(index):
                return routine(values, outs)
        for position, check_value in checks:
            check_value(values[position])
        inputs = [encode(values[position]) for position, encode in slots]
        if outs or written:
            check(values, outs)
            if counts_versions:
                increment_version((*outs, *(values[at] for at in written)) if written else outs)
        if not outs:
            outs = (allocate(),) if single else tuple(each() for each in allocators)
        run(*map(pass_tensor, outs), *inputs)
        counter.calls += 1
        return outs[0] if single else outs

    return routine
