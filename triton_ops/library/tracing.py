"""What an overload does on fake, functional and batched tensors."""

from typing import Any

from torch import Tensor

from triton_ops import _compat, flags, ledger
from triton_ops.library import writes
from triton_ops.library.execute import restride
from triton_ops.library.op import Output, Values
from triton_ops.library.overload import Overload


def _describe(overload: Overload, values: Values, out: Tensor | None) -> Output | None:
    """None where only aten can say: it has the kernel, or the means to reason about unknown sizes."""
    _compat.specialise_trace_on(flags, "use_stride_compute_kernel")
    tensors = [value for value in (*values, out) if isinstance(value, Tensor)]
    if overload.op.unsupported(values, out) or any(map(_compat.has_data_dependent_size, tensors)):
        return None
    output = overload.op.describe(values, out)
    if out is not None and writes.needs_resize(overload.name, values, out, output):
        writes.resize(overload.name, out, output.layout)
    return output


def _in_aten(overload: Overload, values: Values, out: Tensor | None, output: Output | None) -> Tensor:
    result = overload.call_aten(values, out)
    if out is not None or flags.use_stride_compute_kernel or overload.op.unsupported(values, out):
        return result
    return restride(result, output) if output else result.contiguous()


@_compat.hide_from_dynamo
def fake(overload: Overload, *args: Any, **kwargs: Any) -> Tensor:
    values, out = overload.bind(args, kwargs)
    output = _describe(overload, values, out)
    if output is None:
        return _in_aten(overload, values, out, output)
    return out if out is not None else output.allocate()


@_compat.hide_from_dynamo
def decompose(
    overload: Overload, mode: Any, _op: Any, _types: Any, args: Values, kwargs: dict[str, Any]
) -> Tensor:
    """Under torch.compile the op becomes aten's, which Inductor can fuse with its neighbours."""
    values, out = overload.bind(tuple(args), kwargs)
    ledger.tally(overload.name, "compiler", "traced as aten ops, for fusion").calls += 1
    with mode:
        output = _describe(overload, values, out)
        if out is None:
            return _in_aten(overload, values, out, output)
        return out.copy_(overload.functional.call_aten(values, None))


@_compat.hide_from_dynamo
def functionalize(overload: Overload, *args: Any, **kwargs: Any) -> Tensor:
    """A write as a new tensor and a copy, for `torch.func.functionalize`."""
    values, out = overload.bind(args, kwargs)
    assert out is not None
    _describe(overload, values, out)
    return out.copy_(overload.functional.call(values))


@_compat.hide_from_dynamo
def vmap(
    overload: Overload, _info: Any, dims: tuple[int | None, ...], *args: Any, **kwargs: Any
) -> tuple[Tensor, int]:
    values, out = overload.bind(args, kwargs)
    dims = (*dims, *[None] * (len(values) - len(dims)))
    batched = overload.op.batch(values, dims)
    if out is None:
        return overload.call(batched), 0
    if dims[0] is None:
        raise RuntimeError(f"vmap: triton_ops.{overload.name} cannot write a batch into an unbatched tensor")
    target = out.movedim(dims[0], 0)
    if target.dtype == batched[0].dtype:
        overload.call((target, *batched[1:]))
    else:  # a batch of 0-dim tensors, which promote differently from the batch as a whole
        target.copy_(overload.functional.call(batched))
    return out, dims[0]
