"""What an overload does on fake, functional, batched and sharded tensors, and under autocast."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from triton_ops import flags, reporting
from triton_ops._compat.compiler import (
    has_data_dependent_size,
    hide_from_dynamo,
    key_trace_on,
    known_true,
    specialise_trace_on,
)
from triton_ops._compat.distributed import is_dtensor_type
from triton_ops.library import writes
from triton_ops.library.execute import has_atens_strides, restride
from triton_ops.library.op import DynamicShapeOp, Output, Outs, Values
from triton_ops.library.overloads import Overload, as_result, as_tensors
from triton_ops.runtime.store import source_digest


def _meta(overload: Overload, values: Values, outs: Outs) -> Sequence[Output]:
    """Nothing where only aten can say: it has the kernel, or the means to order unknown strides."""
    op = overload.op
    # A cached graph holds our decompositions and derivatives, and must not outlive the code that made them.
    key_trace_on("triton_ops", source_digest)
    if op.fingerprint:
        key_trace_on(overload.handle.name(), op.fingerprint)
    if not op.takes_symbolic_floats:
        # Guards now. Left to the compiler in 2.11, a hit in its cache would go on with an earlier value.
        _ = [float(value) for value in values if isinstance(value, torch.SymFloat)]
    if op.unsupported(values, outs):
        return ()
    if op.follows_strides:
        specialise_trace_on(flags, "use_stride_compute_kernel")
    if op.decompose_when_compiled or op.follows_strides:
        if any(has_data_dependent_size(x) for x in values + outs if isinstance(x, Tensor)):
            return op.meta_unbacked(values)
    outputs = overload.meta(values, outs)
    op.check_numbers(values)
    writes.fit(overload.name, values, outs, outputs)
    return outputs


def _in_aten(overload: Overload, values: Values, outs: Outs, outputs: Sequence[Output]) -> Any:
    result = overload.call_formula(values, outs)
    if outs or has_atens_strides(overload, values) or overload.op.unsupported(values, outs):
        return result
    return restride(result, outputs) if outputs else as_result([x.contiguous() for x in as_tensors(result)])


def _write_through(compute: Callable[[Values], Any], overload: Overload, values: Values, outs: Outs) -> Any:
    results = as_tensors(compute(overload.op.values_for(values, outs)))
    return as_result([out.copy_(result) for out, result in zip(outs, results)])


@hide_from_dynamo
def fake(registered: Overload, *args: Any, **kwargs: Any) -> Any:
    overload, values, outs = registered.bind(args, kwargs)
    outputs = _meta(overload, values, outs)
    if not outputs:
        return _in_aten(overload, values, outs, outputs)
    if overload.op.traces_steps and overload.op.in_steps(values):
        return overload.op.run_steps(values, outs)
    if isinstance(overload.op, DynamicShapeOp):
        most = outputs[0].layout.shape[0]
        count = 0 if known_true(most == 0) else torch.library.get_ctx().new_dynamic_size()
        return overload.op.output(values, count).allocate()
    return as_result(outs or [output.allocate() for output in outputs])


@hide_from_dynamo
def decompose(
    registered: Overload, mode: Any, op: Any, types: Any, args: Values, kwargs: dict[str, Any]
) -> Any:
    """Under torch.compile a write becomes a new tensor and a copy, and an op that fuses becomes aten's."""
    if any(map(is_dtensor_type, types)):  # we are called again for the shards
        return NotImplemented
    overload, values, outs = registered.bind(tuple(args), kwargs)
    decomposes = overload.op.decomposes(values) and not overload.op.checks_elements(values)
    if not (decomposes or outs):
        return mode.__torch_dispatch__(op, types, args, kwargs)
    with mode:
        if not decomposes:
            return functionalize(registered, *args, **kwargs)
        reporting.counter(registered.name, "compiler", "traced as aten ops, for fusion").calls += 1
        outputs = _meta(overload, values, outs)
        if not outs:
            return _in_aten(overload, values, outs, outputs)
        return _write_through(
            lambda values: overload.functional.call_formula(values, ()), overload, values, outs
        )


@hide_from_dynamo
def on_dtensors(
    registered: Overload, _kind: Any, _op: Any, _types: Any, args: Values, kwargs: dict[str, Any]
) -> Any:
    from triton_ops.library.dtensor import run as dtensor

    return dtensor.run(*registered.bind(tuple(args), kwargs))


@hide_from_dynamo
def functionalize(registered: Overload, *args: Any, **kwargs: Any) -> Any:
    overload, values, outs = registered.bind(args, kwargs)
    _meta(overload, values, outs)
    return _write_through(overload.functional.call, overload, values, outs)


@hide_from_dynamo
def autocast(registered: Overload, device: str, *args: Any, **kwargs: Any) -> Any:
    overload, values, _ = registered.bind(args, kwargs)
    assert overload.op.autocast
    with torch.autocast(device, enabled=False):
        return overload.call(overload.op.autocast(values, device))


@hide_from_dynamo
def compose(registered: Overload, *args: Any, **kwargs: Any) -> Any:
    overload, values, _ = registered.bind(args, kwargs)
    return overload.op.decompose(values)


@hide_from_dynamo
def vmap(registered: Overload, info: Any, dims: tuple[int | None, ...], *args: Any, **kwargs: Any) -> Any:
    overload, values, outs = registered.bind(args, kwargs)
    op = overload.op
    dims = (*registered.operands_in(dims), *[None] * len(op.params))
    if outs and dims[0] is None:
        raise RuntimeError(f"vmap: triton_ops.{overload.name} cannot write a batch into an unbatched tensor")
    for device in filter(torch.is_autocast_enabled, () if outs else op.autocast_devices):
        assert op.autocast
        values = op.autocast(values, device)  # the dispatcher comes to it only after the checks below
    samples = tuple(
        x if dim is None else x.new_empty(()).expand(x.movedim(dim, 0).shape[1:])
        for x, dim in zip(values, dims)
    )
    outputs = overload.meta(samples, samples[: len(outs)])
    shape = (info.batch_size, *((-1,) if isinstance(op, DynamicShapeOp) else outputs[0].layout.shape))
    batched = op.vmap_rule(op.values_for(values, outs), samples, dims)

    def compute() -> Any:
        return op.batched_as(*batched) if op.batched_as else overload.functional.call(batched)

    if not outs and op.traces_steps:
        return compute(), 0
    if not outs:
        # Our dtype rules do not know which ops make real numbers of complex ones, as `abs` does.
        results = [
            result.view(shape).to(output.dtype if result.is_complex() else output.dtype.to_real())
            for result, output in zip(as_tensors(compute()), outputs)
        ]
        return as_result(results), 0
    writes.needs_resize(overload.name, samples, samples[0], outputs[0])
    target = outs[0].movedim(dims[0] or 0, 0)
    if not op.batched_as and (target.dtype, target.shape) == (batched[0].dtype, batched[0].shape):
        overload.call((target, *batched[1:]))
    else:  # a batch of 0-dim tensors is not like the 1-dim tensor that holds it
        target.copy_(compute().view(shape))
    return outs[0], dims[0]
