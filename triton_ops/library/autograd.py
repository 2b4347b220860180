"""Records calls for reverse mode, forward mode and torch.func, from an op's derivatives."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from triton_ops import _compat
from triton_ops.library import writes
from triton_ops.library.execute import execute, fall_back
from triton_ops.library.op import NOT_STRIDED, Outs, Values, is_strided
from triton_ops.library.overload import Overload, as_tensors


def autograd_kernel(overload: Overload) -> Callable[..., Any]:
    function = _make_function(overload)

    @_compat.hide_from_dynamo
    def kernel(keyset: Any, *args: Any, **kwargs: Any) -> Any:
        values, outs = overload.bind(args, kwargs)
        forward = _compat.forward_ad_possible() and any(map(_compat.has_tangent, values + outs))
        if forward or (torch.is_grad_enabled() and _compat.any_requires_grad(*args, *outs)):
            return _record(overload, function, keyset, forward, values, outs)
        return _run(overload, keyset, values, outs)

    return kernel


def _run(overload: Overload, keyset: Any, values: Values, outs: Outs) -> Any:
    if keyset.raw_repr() in _compat.PLAIN_KEYSETS:  # saves a second trip through the dispatcher
        return execute(overload, values, outs)
    if not all(map(is_strided, values + outs)):  # some of aten's sparse kernels fail below autograd
        return fall_back(overload, NOT_STRIDED, values, outs)
    result = _compat.call_below_autograd(overload.handle, keyset, *overload.unbind(values, outs))
    _compat.increment_version(outs)  # a wrapper has a version apart from that of the tensor inside it
    return result


def _record(overload: Overload, function: Any, keyset: Any, forward: bool, values: Values, outs: Outs) -> Any:
    op, name = overload.op, overload.name
    if why := op.unsupported(values, outs):  # aten's derivatives also cover what only aten covers
        return fall_back(overload, why, values, outs)
    if overload.form == "out":
        raise (NotImplementedError if forward else RuntimeError)(
            f"triton_ops.{name}: functions with out=... arguments don't support automatic "
            "differentiation, but one of the arguments requires grad."
        )
    for out in outs:
        if torch.is_grad_enabled() and (what := _compat.why_autograd_forbids_writing(out)):
            raise RuntimeError(f"triton_ops.{name}: {what} is being used in an in-place operation.")
        if forward or _compat.transforms_active():
            # Tangents and wrapped tensors have in-place rules of their own, which aten's copy knows.
            writes.needs_resize(name, values, out, *overload.describe(values, outs))
            return out.copy_(overload.functional.call(tuple(_shielded(value, outs) for value in values)))

    modes = _compat.autograd_modes() if _compat.transforms_active() else None
    call = _Call(keyset, modes, forward, {}, {}, set())
    for operand, kind, derivative, tangent in zip(values, overload.types, op.derivatives, op.tangents):
        if derivative and tangent and kind == "Tensor" and (forward or operand.requires_grad):
            for need in derivative.needs + tangent.needs * forward:
                position = overload.positions.get(need)
                if position is None:
                    call.from_outputs.add(need)
                elif overload.types[position] != "Tensor":
                    call.constants[need] = values[position]
                elif need not in call.tensors:
                    call.tensors[need] = _shielded(values[position], outs)
    return _compat.apply_single_level(function, *values, call)


def _shielded(value: Any, outs: Outs) -> Any:
    """A copy, if an in-place write could destroy what a derivative needs of `value`."""
    if outs and isinstance(value, Tensor):
        if _compat.transforms_active() or _compat.shares_storage(value, outs[0]):
            return value.clone()
    return value


@dataclass(slots=True)
class _Call:
    """What the Function needs beside the values."""

    keyset: Any
    outer_modes: tuple[bool, bool] | None  # under torch.func
    forward: bool
    tensors: dict[str, Tensor]
    constants: dict[str, Any]
    from_outputs: set[str]  # the needs that are no argument


def _sum_to(gradient: Tensor, shape: torch.Size) -> Tensor:
    """The gradient of an operand that was broadcast from `shape`."""
    added = gradient.ndim - len(shape)
    kept = (1,) * added + shape
    dims = [dim for dim, size in enumerate(gradient.shape) if _is_one(kept[dim]) and not _is_one(size)]
    if dims:
        gradient = torch.ops.triton_ops.sum.default(gradient, dims, True, dtype=gradient.dtype)
    return gradient.squeeze(tuple(range(added))) if added > 0 else gradient


def _is_one(size: Any) -> bool:
    return isinstance(size, int) and size == 1  # tracing makes no symbol of a size of 1


def _make_function(overload: Overload) -> Any:
    op, in_place = overload.op, overload.form == "in_place"

    def forward(ctx: Any, *arguments: Any) -> Any:
        values, call = arguments[:-1], arguments[-1]
        outs = values[:1] if in_place else ()
        if call.outer_modes:  # Function has turned recording off for the outer levels too
            with _compat.set_autograd_modes(*call.outer_modes):
                result = _run(overload, call.keyset, values, outs)
        else:
            result = _run(overload, call.keyset, values, outs)
        if in_place:
            result = values[0]
            ctx.mark_dirty(result)

        tensors = call.tensors
        if call.from_outputs:
            call.constants.update(shape=values[0].shape, input_dtype=values[0].dtype)
            named = zip(op.outputs, as_tensors(result))
            tensors = tensors | {name: output for name, output in named if name in call.from_outputs}
        ctx.tensor_names, ctx.constants = tuple(tensors), call.constants
        ctx.save_for_backward(*tensors.values())
        ctx.set_materialize_grads(False)
        if len(op.operands) > 1:
            ctx.shapes = [getattr(value, "shape", None) for value in values]
        if call.forward:
            ctx.save_for_forward(*tensors.values())
            ctx.result = as_tensors(result)[0].shape, as_tensors(result)[0].dtype
        return result

    def saved(ctx: Any) -> dict[str, Any]:
        return {**ctx.constants, **dict(zip(ctx.tensor_names, ctx.saved_tensors))}

    def backward(ctx: Any, gradient: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
        # The engine casts each gradient to its operand's dtype.
        gradients: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
        if gradient is not None:
            values = saved(ctx)
            for position, derivative in enumerate(op.derivatives):
                if derivative and ctx.needs_input_grad[position]:
                    full = derivative(gradient, values)
                    gradients[position] = _sum_to(full, ctx.shapes[position]) if op.operands[1:] else full
        return tuple(gradients)

    def jvp(ctx: Any, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        shape, dtype = ctx.result
        if not dtype.is_floating_point:
            return (None,) * len(op.outputs)
        # Without this, an outer jvp would take the tangent for a constant.
        with _compat.set_autograd_modes(torch.is_grad_enabled(), True):
            primals = {name: _compat.primal(value) for name, value in saved(ctx).items()}
            pairs = zip(op.tangents, tangents)
            shares = [formula(t.to(dtype), primals) for formula, t in pairs if formula and t is not None]
            tangent = functools.reduce(torch.ops.triton_ops.add, shares)
            # A formula may hand back an operand's tangent, which the output must not share.
            shared = any(tangent is given for given in tangents)
            tangent = tangent.expand(shape).to(dtype, copy=shared or tangent.shape != shape)
        return (tangent, *[None] * (len(op.outputs) - 1))

    name = "TritonOps" + overload.name.strip("_").title().replace("_", "")
    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward), "jvp": staticmethod(jvp)}
    return type(name, (_compat.SingleLevelFunction,), methods)
