"""Records calls for reverse mode, forward mode and torch.func, from an op's derivatives."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from triton_ops import _compat
from triton_ops.library import writes
from triton_ops.library.execute import execute, fall_back
from triton_ops.library.op import Values
from triton_ops.library.overload import Overload


def autograd_kernel(overload: Overload) -> Callable[..., Tensor]:
    function = _make_function(overload)

    @_compat.hide_from_dynamo
    def kernel(keyset: Any, *args: Any, **kwargs: Any) -> Tensor:
        reverse = torch.is_grad_enabled() and _compat.any_requires_grad(*args, **kwargs)
        forward = _compat.forward_ad_active() and any(map(_has_tangent, (*args, *kwargs.values())))
        values, out = overload.bind(args, kwargs)
        if reverse or forward:
            return _record(overload, function, keyset, forward, values, out)
        return _run(overload, keyset, values, out)

    return kernel


def _run(overload: Overload, keyset: Any, values: Values, out: Tensor | None) -> Tensor:
    if keyset.raw_repr() in _compat.PLAIN_KEYSETS:  # saves a second trip through the dispatcher
        return execute(overload, values, out)
    return _compat.call_below_autograd(overload.handle, keyset, *overload.unbind(values, out))


def _has_tangent(value: Any) -> bool:
    return isinstance(value, Tensor) and forward_ad.unpack_dual(value).tangent is not None


def _record(
    overload: Overload, function: Any, keyset: Any, forward: bool, values: Values, out: Tensor | None
) -> Tensor:
    op, name = overload.op, overload.name
    if why := op.unsupported(values, out):  # aten's derivatives also cover what only aten covers
        return fall_back(overload, why, values, out)
    if overload.form == "out":
        raise (NotImplementedError if forward else RuntimeError)(
            f"triton_ops.{name}: functions with out=... arguments don't support automatic "
            "differentiation, but one of the arguments requires grad."
        )
    if out is not None:
        if torch.is_grad_enabled() and (what := _compat.why_autograd_forbids_writing(out)):
            raise RuntimeError(f"triton_ops.{name}: {what} is being used in an in-place operation.")
        if forward or _compat.transforms_active():
            # Tangents and wrapped tensors have in-place rules of their own, which aten's copy knows.
            writes.needs_resize(name, values, out, op.describe(values, out))
            return out.copy_(overload.functional.call(tuple(_shielded(value, out) for value in values)))

    tensors, constants = {}, {}
    for operand, kind, derivative in zip(values, overload.types, op.derivatives):
        if derivative and kind == "Tensor" and (forward or operand.requires_grad):
            for need in derivative.needs:
                position = overload.positions[need]
                if overload.types[position] != "Tensor":
                    constants[need] = values[position]
                elif need not in tensors:
                    tensors[need] = values[position] if out is None else _shielded(values[position], out)
    modes = _compat.autograd_modes() if _compat.transforms_active() else None
    return _compat.apply_single_level(function, *values, _Call(keyset, modes, tensors, constants, forward))


def _shielded(value: Any, out: Tensor) -> Any:
    """A copy, if writing `out` could destroy what a derivative needs of `value`."""
    if isinstance(value, Tensor) and (_compat.transforms_active() or _compat.shares_storage(value, out)):
        return value.clone()
    return value


@dataclass(slots=True)
class _Call:
    """What the Function needs beside the values."""

    keyset: Any
    outer_modes: tuple[bool, bool] | None  # under torch.func
    tensors: dict[str, Tensor]
    constants: dict[str, Any]
    forward: bool


def _make_function(overload: Overload) -> Any:
    op, in_place = overload.op, overload.form == "in_place"

    def forward(ctx: Any, *arguments: Any) -> Tensor:
        values, call = arguments[:-1], arguments[-1]
        out = values[0] if in_place else None
        if call.outer_modes:  # Function has turned recording off for the outer levels too
            with _compat.set_autograd_modes(*call.outer_modes):
                result = _run(overload, call.keyset, values, out)
        else:
            result = _run(overload, call.keyset, values, out)
        if in_place:
            result = values[0]
            ctx.mark_dirty(result)

        ctx.tensor_names, ctx.constants = tuple(call.tensors), call.constants
        ctx.save_for_backward(*call.tensors.values())
        ctx.set_materialize_grads(False)
        if call.forward:
            ctx.save_for_forward(*call.tensors.values())
            ctx.result = result.shape, result.dtype
        return result

    def saved(ctx: Any) -> dict[str, Any]:
        return {**ctx.constants, **dict(zip(ctx.tensor_names, ctx.saved_tensors))}

    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        # The engine sums each gradient over broadcast dims, and casts it to its operand's dtype.
        gradients: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
        if gradient is not None:
            values = saved(ctx)
            for position, derivative in enumerate(op.derivatives):
                if derivative and ctx.needs_input_grad[position]:
                    gradients[position] = derivative(gradient, values)
        return tuple(gradients)

    def jvp(ctx: Any, *tangents: Tensor | None) -> Tensor | None:
        shape, dtype = ctx.result
        if not dtype.is_floating_point:
            return None
        # Without this, an outer jvp would take the tangent for a constant.
        with _compat.set_autograd_modes(torch.is_grad_enabled(), True):
            primals = {name: _primal(value) for name, value in saved(ctx).items()}
            tangent = op.tangent([t if t is None else t.to(dtype) for t in tangents], primals)
            # A formula may hand back an operand's tangent, which the output must not share.
            shared = any(tangent is given for given in tangents)
            return tangent.expand(shape).to(dtype, copy=shared or tangent.shape != shape)

    name = "TritonOps" + overload.name.strip("_").title().replace("_", "")
    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward), "jvp": staticmethod(jvp)}
    return type(name, (_compat.SingleLevelFunction,), methods)


def _primal(value: Any) -> Any:
    return forward_ad.unpack_dual(value).primal if isinstance(value, Tensor) else value
