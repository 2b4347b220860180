"""Checks on the tensors that a call is about to write."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from triton_ops import overlap
from triton_ops._compat.device import address_of
from triton_ops.iterator import Layout
from triton_ops.library.checks import check_cast
from triton_ops.library.op import Op, Output, Outs, Values, layout_of

_ADVICE = "Please clone() the tensor before performing the operation."


def overlapping_input(error: Exception) -> Tensor | None:
    """If that is what a guard has raised. The error's type is eager's, so it cannot tell."""
    return getattr(error, "overlapping_input", None)


def needs_resize(name: str, values: Values, out: Tensor, output: Output) -> bool:
    """Whether `out` lacks the output's shape. That is an error if it is also an input."""
    if out.shape == output.layout.shape:
        return False
    if any(value is out for value in values):
        raise RuntimeError(
            f"triton_ops.{name}: output with shape {list(out.shape)} doesn't match "
            f"the broadcast shape {list(output.layout.shape)}"
        )
    return True


def _resize(name: str, out: Tensor, layout: Layout) -> None:
    if out.numel():
        warnings.warn(
            f"triton_ops.{name}: An output with one or more elements was resized since it had shape "
            f"{list(out.shape)}, which does not match the required output shape {list(layout.shape)}.",
            stacklevel=2,
        )
    out.resize_(layout.shape).as_strided_(*layout)


def fit(name: str, values: Values, outs: Outs, outputs: Sequence[Output]) -> None:
    misfits = [pair for pair in zip(outs, outputs) if needs_resize(name, values, *pair)]
    for out, output in misfits:
        _resize(name, out, output.layout)


def written(result: Any, out: Any) -> Any:
    """For a reference whose aten ops cannot write `out` themselves. Both are a tensor, or several."""
    if out is None:
        return result
    if not isinstance(out, Tensor):
        return tuple(map(written, result, out))
    check_cast(result.dtype, out)
    return (out if out.shape == result.shape else out.resize_(result.shape)).copy_(result)


def guard(name: str, values: Values, outs: Outs, writable: int | None) -> Callable[[Values, Outs], None]:
    """Checks what layouts decide now, and returns the check of what each call's addresses decide.

    An output may be one of the first `writable` values, element for element.
    """
    writable = len(values) if writable is None else writable
    checks = [_guard_one(name, values + outs[:position], writable, out) for position, out in enumerate(outs)]

    def check(values: Values, outs: Outs) -> None:
        for check_one, out in zip(checks, outs):
            check_one(values + outs, out)

    return check


def guard_call(name: str, op: Op, values: Values, outs: Outs) -> Callable[[Values, Outs], None]:
    """For its outs, and for the operands that it writes on the side."""
    check_outs = guard(name, values, outs, op.writable_operands)
    if not op.written:
        return check_outs
    check_written = _guard_written(name, values, op.written)

    def check(values: Values, outs: Outs) -> None:
        check_written(values)
        check_outs(values, outs)

    return check


def _guard_written(name: str, values: Values, written: Sequence[int]) -> Callable[[Values], None]:
    """For the operands that a call writes on the side, which may share memory with no other."""
    present = [at for at in written if values[at] is not None]
    checks = [_guard_one(name, values[:at] + values[at + 1 :], 0, values[at]) for at in present]

    def check(values: Values) -> None:
        for check_one, at in zip(checks, present):
            check_one(values[:at] + values[at + 1 :], values[at])

    return check


def _guard_one(name: str, values: Values, writable: int, out: Tensor) -> Callable[[Values, Tensor], None]:
    target, itemsize = layout_of(out), out.itemsize
    if overlap.may_overlap_itself(target):
        raise RuntimeError(
            f"triton_ops.{name}: unsupported operation: more than one element of the written-to tensor "
            f"refers to a single memory location. {_ADVICE}"
        )
    end = target.span * itemsize
    inputs = [
        (
            position,
            layout,
            value.itemsize,
            -layout.span * value.itemsize,
            position < writable and _in_step(value, out),
        )
        for position, value in enumerate(values)
        if isinstance(value, Tensor)
        and value.device == out.device
        and end
        and (layout := layout_of(value)).span
    ]

    def check(values: Values, out: Tensor) -> None:
        if out.is_inference() and not torch.is_inference_mode_enabled():
            raise RuntimeError(
                f"triton_ops.{name}: Inplace update to inference tensor outside InferenceMode is not allowed."
            )
        address = out.data_ptr()
        for position, layout, input_itemsize, start, in_step in inputs:
            if in_step and values[position] is out:
                continue
            gap = address_of(values[position]) - address
            # As ``start < gap < end``, but traced it is one guard, on whichever side the input lies.
            near = abs(2 * gap - start - end) < end - start and not (in_step and gap == 0)
            if near and overlap.may_overlap(target, itemsize, layout, input_itemsize, gap):
                error = RuntimeError(
                    f"triton_ops.{name}: unsupported operation: some elements of the input tensor and "
                    f"the written-to tensor refer to a single memory location. {_ADVICE}"
                )
                error.overlapping_input = values[position]  # type: ignore[attr-defined]
                raise error

    return check


def _in_step(source: Tensor, out: Tensor) -> bool:
    """Whether, from one address, each element would be read only to compute itself."""
    if source.numel() > out.numel():  # reduced
        return False
    if source.ndim > out.ndim:  # flattened
        return source.itemsize == out.itemsize and source.is_contiguous() and out.is_contiguous()
    strides = zip(out.shape, layout_of(source).broadcast_to(tuple(out.shape)), out.stride())
    return source.itemsize == out.itemsize and all(size == 1 or own == its for size, own, its in strides)
