"""Runs a call on real tensors: by the launcher in C++ if that has a plan for it, and otherwise here.

All that follows from metadata is worked out once, into a routine. A call then costs a cache lookup,
its checks, and what its plan says.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from triton_ops import flags, reporting
from triton_ops._compat import language
from triton_ops._compat.autograd import increment_version
from triton_ops._compat.device import address_of
from triton_ops._compat.dispatcher import deterministic
from triton_ops.dtypes import kind_of_number
from triton_ops.library import native, planning, writes
from triton_ops.library.op import DynamicShapeOp, Output, Outs, Values
from triton_ops.library.overloads import Overload, as_result, as_tensors
from triton_ops.runtime import cache, executor
from triton_ops.runtime.launch import VECTOR_BYTES
from triton_ops.runtime.variant import BuildError

Routine = Callable[[Values, Outs], Any]

_WHERE = "interpreter" if language.INTERPRETING else "triton"
_VARIABLE = frozenset(["Scalar", "Scalar?", "Generator", "Generator?"])


def execute(overload: Overload, values: Values, outs: Outs) -> Any:
    if (result := native.run(overload, values, outs)) is not None:
        return result
    key = [overload, flags.use_stride_compute_kernel, flags.force_int64_index, torch.get_default_dtype()]
    key += (deterministic(), executor.poisoned)
    for kind, x in zip(overload.types, values):
        if kind == "Tensor" and x is not None:
            key += (x.shape, x.stride(), x.dtype, x.get_device(), address_of(x) % VECTOR_BYTES)
        elif type(x) is list:
            key.append(tuple(map(kind_of_number, x) if kind == "Scalar[]" else x))
        else:
            key.append(kind_of_number(x) if kind in _VARIABLE else repr(x) if kind == "float" else x)
    for x in outs:
        key += (x.shape, x.stride(), x.dtype, x.get_device(), x.data_ptr() % VECTOR_BYTES)
    if (routine := cache.find(signature := tuple(key))) is None:
        cache.keep(signature, routine := _prepare(overload, values, outs))
    return routine(values, outs)


def fall_back(overload: Overload, why: str, values: Values, outs: Outs) -> Any:
    counter = reporting.count_fallback(overload.name, why, values)
    return reporting.count_results(counter, overload.call_aten(values, outs))


def _prepare(overload: Overload, values: Values, outs: Outs) -> Routine:
    if why := overload.op.unsupported(values, outs):
        return lambda values, outs: fall_back(overload, why, values, outs)
    outputs = overload.meta(values, outs)
    if (obstacle := planning.obstacle(overload, values, outs, outputs)) is None:
        return _launching(overload, values, outs, outputs)
    if obstacle.remedy == "aten":
        return _in_aten(overload, obstacle.why, values, outs, outputs)
    if obstacle.remedy == "steps":
        return functools.partial(run_steps, overload, reporting.counter(overload.name, _WHERE, obstacle.why))
    return _resizing(overload, outputs) if obstacle.remedy == "resize" else _staging(overload, values, outs)


def _checks(overload: Overload, values: Values, outs: Outs) -> Callable[[Values, Outs], None]:
    check_writes, checks = (
        writes.guard_call(overload.name, overload.op, values, outs),
        overload.op.checks(values),
    )

    def check(values: Values, outs: Outs) -> None:
        for position, check_value in checks:
            check_value(values[position])
        check_writes(values, outs)

    return check


def _in_aten(overload: Overload, why: str, values: Values, outs: Outs, outputs: Sequence[Output]) -> Routine:
    check = _checks(overload, values, outs)

    def routine(values: Values, outs: Outs) -> Any:
        check(values, outs)
        counter = reporting.count_fallback(overload.name, why, values)
        result = reporting.count_results(counter, overload.call_formula(values, outs))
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


def run_steps(overload: Overload, counter: reporting.Counter, values: Values, outs: Outs) -> Tensor:
    """Below aten, which counts the write itself, the steps get an alias with a version of its own."""
    aliases = tuple(out if overload.counts_versions else out.data for out in outs)
    result = overload.op.run_steps((*aliases, *values[len(outs) :]), aliases)
    counter.add()
    return outs[0] if outs else result


def _resizing(overload: Overload, outputs: Sequence[Output]) -> Routine:
    def routine(values: Values, outs: Outs) -> Any:
        writes.fit(overload.name, values, outs, outputs)
        return execute(overload, values, outs)

    return routine


def _staging(overload: Overload, values: Values, outs: Outs) -> Routine:
    """The safe path: aten makes every strided read and write."""
    check = writes.guard_call(overload.name, overload.op, values, outs)
    copies = reporting.counter(overload.name, "copy", planning.STRIDES_ARE_OFF)

    def routine(values: Values, outs: Outs) -> Any:
        check(values, outs)
        copies.add(values)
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


def _launching(overload: Overload, values: Values, outs: Outs, outputs: Sequence[Output]) -> Routine:
    check, plan = _checks(overload, values, outs), planning.make_plan(overload, values, outs, outputs)
    counter = reporting.counter(overload.name, _WHERE, plan.path)
    aside = [at for at in overload.op.written if values[at] is not None]
    try:
        run = executor.Executor(plan)
    except BuildError as error:
        return functools.partial(_fail, str(error))

    def routine(values: Values, outs: Outs) -> Any:
        check(values, outs)
        if (written := (*outs, *(values[at] for at in aside))) and overload.counts_versions:
            increment_version(written)
        results = run(values + outs, written)
        counter.add((values, results))
        return as_result(results)

    return routine


def _fail(message: str, *_: Any) -> None:
    raise BuildError(message)
