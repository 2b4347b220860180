"""Records calls for reverse mode, forward mode and torch.func, from an op's derivatives."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from triton_ops._compat.autograd import (
    SingleLevelFunction,
    any_requires_grad,
    apply_single_level,
    autograd_modes,
    forward_ad_possible,
    has_tangent,
    increment_version,
    primal,
    set_autograd_modes,
    shares_storage,
    transforms_active,
    why_autograd_forbids_writing,
)
from triton_ops._compat.compiler import hide_from_dynamo
from triton_ops._compat.dispatcher import PLAIN_KEYSETS, call_below_autograd
from triton_ops._compat.distributed import is_dtensor_type
from triton_ops.library import writes
from triton_ops.library.derivatives import Derivatives, Packed, Saved, Tensors, broadcast_dims
from triton_ops.library.execute import execute, fall_back
from triton_ops.library.op import NOT_STRIDED, Outs, Values, is_strided
from triton_ops.library.overloads import Overload, as_tensors


def autograd_kernel(registered: Overload) -> Callable[..., Any]:
    @hide_from_dynamo
    def kernel(keyset: Any, *args: Any, **kwargs: Any) -> Any:
        overload, values, outs = registered.bind(args, kwargs)
        forward = forward_ad_possible() and any(map(has_tangent, values + outs))
        if forward or (torch.is_grad_enabled() and any_requires_grad(*args, *outs)):
            return _record(overload, keyset, forward, values, outs)
        return _run(overload, keyset, values, outs)

    return kernel


def _run(overload: Overload, keyset: Any, values: Values, outs: Outs) -> Any:
    if keyset.raw_repr() in PLAIN_KEYSETS:  # saves a second trip through the dispatcher
        return execute(overload, values, outs)
    if not all(map(is_strided, values + outs)):  # some of aten's sparse kernels fail below autograd
        return fall_back(overload, NOT_STRIDED, values, outs)
    result = call_below_autograd(overload.handle, keyset, *overload.unbind(values, outs))
    increment_version(outs)  # a wrapper has a version apart from that of the tensor inside it
    return result


def _record(overload: Overload, keyset: Any, forward: bool, values: Values, outs: Outs) -> Any:
    op, name, derivatives = overload.op, overload.name, overload.derivatives
    is_sharded = keyset.raw_repr() not in PLAIN_KEYSETS and any(is_dtensor_type(type(x)) for x in values)
    if is_sharded:
        from triton_ops.library.dtensor import run as dtensor
    if why := op.unsupported(values, outs):  # aten's derivatives also cover what only aten covers
        if is_sharded and not outs:
            return dtensor.record_on_shards(overload, values)
        return fall_back(overload, why, values, outs)
    is_reverse_only = not (forward or transforms_active())
    if op.recorded_as and (is_reverse_only or not derivatives) and not outs:
        if (result := op.recorded_as(*values)) is not None:
            return result
    if op.composite and not (derivatives and (is_reverse_only or derivatives.has_jvp)) and not outs:
        return op.decompose(values)
    if not (derivatives or op.composite) and not any(out.requires_grad or has_tangent(out) for out in outs):
        return _run(overload, keyset, values, outs)
    if overload.form == "out":
        raise (NotImplementedError if forward else RuntimeError)(
            f"triton_ops.{name}: functions with out=... arguments don't support automatic "
            "differentiation, but one of the arguments requires grad."
        )
    for out in outs:
        if torch.is_grad_enabled() and (what := why_autograd_forbids_writing(out)):
            raise RuntimeError(f"triton_ops.{name}: {what} is being used in an in-place operation.")
        if not (is_reverse_only and derivatives):
            # Tangents and wrapped tensors have in-place rules of their own, which aten's copy knows.
            writes.needs_resize(name, values, out, *overload.meta(values, outs))
            return out.copy_(overload.functional.call(tuple(_shielded(value, outs) for value in values)))

    assert derivatives
    modes = autograd_modes() if transforms_active() else None
    call = _Call(overload, keyset, modes, forward, {}, {}, set())
    if is_sharded:
        call.sharding = dtensor.plan(overload, values, outs)[0]
    for position, operand in enumerate(values[: len(op.operands)]):
        if isinstance(operand, Tensor) and (forward or operand.requires_grad):
            for need in derivatives.needs(position, forward):
                call.keep(need, values, outs)
    return apply_single_level(_function_for(name), *values, call)


def _shielded(value: Any, outs: Outs) -> Any:
    """A copy, if an in-place write could destroy what a derivative needs of `value`."""
    if outs and isinstance(value, Tensor):
        if transforms_active() or shares_storage(value, outs[0]):
            return value.clone()
    return value


@dataclass(slots=True)
class _Call:
    """What the Function needs beside the values."""

    overload: Overload
    keyset: Any
    outer_modes: tuple[bool, bool] | None  # under torch.func
    forward: bool
    tensors: dict[str, Tensor]
    constants: dict[str, Any]
    others: set[str]  # the needs that are no argument
    sharding: Any = None  # of DTensors

    def keep(self, need: str, values: Values, outs: Outs) -> None:
        position = self.overload.positions.get(need)
        if position is None:
            if need == "operands" and need not in self.others:
                self.tensors.update(zip(self.overload.op.operands, values))
            self.others.add(need)
        elif not isinstance(values[position], Tensor):
            self.constants[need] = values[position]
        elif need not in self.tensors:
            self.tensors[need] = _shielded(values[position], outs)


def _forward(ctx: Any, *arguments: Any) -> Any:
    values, call = arguments[:-1], arguments[-1]
    overload: Overload = call.overload
    outs = values[:1] if overload.form == "in_place" else ()
    if call.outer_modes:  # Function has turned recording off for the outer levels too
        with set_autograd_modes(*call.outer_modes):
            result = _run(overload, call.keyset, values, outs)
    else:
        result = _run(overload, call.keyset, values, outs)
    if outs:
        result = outs[0]
        ctx.mark_dirty(result)

    tensors, operands = call.tensors, values[: len(overload.op.operands)]
    ctx.shapes = [getattr(operand, "shape", None) for operand in operands]
    ctx.dtypes = [getattr(operand, "dtype", None) for operand in operands]
    if call.others:
        call.constants.update(shape=ctx.shapes[0], shapes=ctx.shapes, dtypes=ctx.dtypes)
        call.constants["input_dtype"] = getattr(operands[0], "dtype", None)
        named = zip(overload.op.outputs, as_tensors(result))
        tensors = tensors | {name: output for name, output in named if name in call.others}
    ctx.overload, ctx.tensor_names, ctx.constants = overload, tuple(tensors), call.constants
    ctx.needs_operands, ctx.sharding = "operands" in call.others, call.sharding
    ctx.save_for_backward(*tensors.values())
    ctx.set_materialize_grads(False)
    if call.forward:
        ctx.save_for_forward(*tensors.values())
        ctx.results = [(output.shape, output.dtype, output.device) for output in as_tensors(result)]
    return result


def _saved(ctx: Any, tensors: tuple[Tensor, ...]) -> dict[str, Any]:
    saved = {**ctx.constants, **dict(zip(ctx.tensor_names, tensors))}
    if ctx.needs_operands:
        saved["operands"] = [saved[name] for name in ctx.overload.op.operands]
    return saved


def _backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
    if all(gradient is None for gradient in gradients):
        return (None,) * len(ctx.needs_input_grad)
    saved = _saved(ctx, ctx.saved_tensors)
    if ctx.sharding:
        return *ctx.sharding.backward(functools.partial(_differentiate, ctx), gradients, saved), None
    return *_differentiate(ctx, gradients, saved), None


def _differentiate(ctx: Any, gradients: Tensors, saved: Saved) -> Tensors:
    # The engine casts each gradient to its operand's dtype.
    results: list[Tensor | None] = [None] * (len(ctx.needs_input_grad) - 1)
    derivatives: Derivatives = ctx.overload.derivatives
    wanted = ctx.needs_input_grad[: len(ctx.shapes)]
    for position, full in enumerate(derivatives.backward(gradients, saved, wanted)):
        if full is not None and wanted[position]:
            if isinstance(full, Packed) or ctx.shapes[1:]:
                full = _sum_to(full, ctx.shapes[position], ctx.dtypes[position])
            results[position] = full
    return results


def _sum_to(terms: Tensor | Packed, shape: torch.Size, dtype: torch.dtype) -> Tensor:
    """The gradient of an operand that was broadcast from `shape`. Its `dtype` may have more range."""
    ops = torch.ops.triton_ops
    gradient, total = (terms.terms, ops._packed_sum) if isinstance(terms, Packed) else (terms, ops.sum)
    added, dims = gradient.ndim - len(shape), broadcast_dims(shape, gradient)
    if added > 0 and is_dtensor_type(type(gradient)):  # even a dim of size 1 may be sharded
        dims = sorted({*dims, *range(added)})
    if dims:
        wider = torch.promote_types(gradient.dtype, dtype)
        gradient = total.default(gradient, dims, True, dtype=wider)
    for _ in range(added):  # DTensor takes one dim at a time
        gradient = gradient.squeeze(0)
    return gradient


def _jvp(ctx: Any, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
    results: list[Tensor | None] = [None] * len(ctx.results)
    floats = [dtype for _, dtype, _ in ctx.results if dtype.is_floating_point]
    if not floats:
        return tuple(results)
    derivatives: Derivatives = ctx.overload.derivatives
    widest = functools.reduce(torch.promote_types, floats)
    # Without this, an outer jvp would take the tangent for a constant.
    with set_autograd_modes(torch.is_grad_enabled(), True):
        given = [t if t is None else t.to(widest) for t in tangents[: len(ctx.shapes)]]
        found = derivatives.jvp(given, _saved(ctx, tuple(map(primal, ctx.saved_tensors))))
        for position, (shape, dtype, device) in enumerate(ctx.results):
            if not dtype.is_floating_point:
                continue
            if (tangent := found[position] if position < len(found) else None) is None:
                tangent = torch.zeros(shape, dtype=dtype, device=device)
            # A formula may hand back an operand's tangent, which the output must not share.
            shared = any(tangent is each for each in tangents)
            results[position] = tangent.expand(shape).to(device, dtype, copy=shared or tangent.shape != shape)
    return tuple(results)


@functools.cache
def _function_for(op: str) -> Any:
    """The classes differ in nothing but the name that `grad_fn` shows."""
    methods = {
        "forward": staticmethod(_forward),
        "backward": staticmethod(_backward),
        "jvp": staticmethod(_jvp),
    }
    return type("TritonOps" + op.strip("_").title().replace("_", ""), (SingleLevelFunction,), methods)
