"""Runs a call on real tensors.

All that follows from metadata is worked out once, into a routine. A call then costs a cache lookup,
an allocation and a launch.
"""

import itertools
import operator
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from triton_ops import _compat, flags, iterator, ledger
from triton_ops.kernels.launch import VECTOR_BYTES, pass_tensor
from triton_ops.library import writes
from triton_ops.library.op import Feeds, Output, Values, layout_of
from triton_ops.library.overload import Overload

Routine = Callable[[Values, Any], Tensor]

_routines: dict[tuple[Any, ...], Routine] = {}
_inserting = threading.Lock()


def execute(overload: Overload, values: Values, out: Tensor | None) -> Tensor:
    key = [overload, flags.use_stride_compute_kernel, flags.force_int64_index, torch.get_default_dtype()]
    for kind, value in zip(overload.types, values):
        if kind == "Tensor":
            key += (
                value.shape,
                value.stride(),
                value.dtype,
                value.get_device(),
                value.data_ptr() % VECTOR_BYTES,
            )
        else:
            key.append(type(value) if kind == "Scalar" else value)
    if out is not None:
        key += (out.shape, out.stride(), out.dtype, out.get_device(), out.data_ptr() % VECTOR_BYTES)
        key += map(operator.is_, values, itertools.repeat(out))
    routine = _routines.get(signature := tuple(key))
    if routine is None:
        routine = _prepare(overload, values, out)
        with _inserting:
            if len(_routines) >= iterator.CACHED_PLANS:
                del _routines[next(iter(_routines))]
            _routines[signature] = routine
    return routine(values, out)


def fall_back(overload: Overload, why: str, values: Values, out: Tensor | None) -> Tensor:
    ledger.count_fallback(overload.name, why)
    return overload.call_aten(values, out)


def _prepare(overload: Overload, values: Values, out: Tensor | None) -> Routine:
    op = overload.op
    if why := op.unsupported(values, out):
        return lambda values, out: fall_back(overload, why, values, out)
    output = op.describe(values, out)
    if output.device.type == "cpu" and not _compat.INTERPRETING:
        return _on_cpu(overload, output)
    if out is not None and writes.needs_resize(overload.name, values, out, output):
        return _resizing(overload, output)
    if not flags.use_stride_compute_kernel:
        if not all(value.is_contiguous() for value in (*values, out) if isinstance(value, Tensor)):
            return _staging(overload, values, out)
    return _launching(overload, values, out, output)


def _on_cpu(overload: Overload, output: Output) -> Routine:
    def routine(values: Values, out: Tensor | None) -> Tensor:
        result = fall_back(overload, "CPU tensors without TRITON_INTERPRET=1", values, out)
        return result if out is not None or flags.use_stride_compute_kernel else restride(result, output)

    return routine


def restride(result: Tensor, output: Output) -> Tensor:
    """aten's result, with the strides that our op promises."""
    if all(size == 1 or a == b for size, a, b in zip(result.shape, result.stride(), output.layout.strides)):
        return result
    return result.new_empty_strided(*output.layout).copy_(result)


def _resizing(overload: Overload, output: Output) -> Routine:
    def routine(values: Values, out: Tensor) -> Tensor:
        writes.resize(overload.name, out, output.layout)
        return execute(overload, values, out)

    return routine


def _staging(overload: Overload, values: Values, out: Tensor | None) -> Routine:
    """The safe path: aten makes every strided read and write."""
    check = writes.guard(overload.name, values, out) if out is not None else None
    copies = ledger.tally(overload.name, "copy", "use_stride_compute_kernel is off")

    def routine(values: Values, out: Tensor | None) -> Tensor:
        if check and out is not None:
            check(values, out)
        copies.calls += 1
        staged = tuple(value.contiguous() if isinstance(value, Tensor) else value for value in values)
        if out is None or out.is_contiguous():
            return execute(overload, staged, out)
        buffer = staged[0] if overload.form == "in_place" else out.new_empty(out.shape)
        return out.copy_(execute(overload, staged, buffer))

    return routine


def _launching(overload: Overload, values: Values, out: Tensor | None, output: Output) -> Routine:
    check = None
    if out is not None:
        check = writes.guard(overload.name, values, out)
        output = Output(layout_of(out), out.dtype, out.device)
    (shape, strides), dtype, device = output
    where = "interpreter" if _compat.INTERPRETING else "triton"

    feeds: Feeds
    if 0 in shape:
        feeds, run, tally = (), lambda *_: None, ledger.tally(overload.name, where, "empty")
    else:
        launch, feeds = overload.op.plan(values, output, out is None or out.data_ptr() % VECTOR_BYTES == 0)
        run, tally = launch.runner(device), ledger.tally(overload.name, where, launch.path)

    index = device.index if device.type == "cuda" else None

    def routine(values: Values, out: Any) -> Tensor:
        if index is not None and _compat.current_device() != index:
            with torch.cuda.device(index):
                return routine(values, out)
        inputs = [encode(values[position]) for position, encode in feeds]
        if check:
            check(values, out)
            _compat.increment_version((out,))
        else:
            out = (
                output.allocate() if index is None else _compat.empty_on_current_device(shape, strides, dtype)
            )
        run(pass_tensor(out), *inputs)
        tally.calls += 1
        return out

    return routine
