"""Records calls for reverse mode, forward mode and torch.func, from an op's derivatives."""

from collections.abc import Callable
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
        if reverse or forward:
            return _record(overload, function, keyset, forward, *overload.bind(args, kwargs))
        return _run(overload, keyset, args, kwargs)

    return kernel


def _run(overload: Overload, keyset: Any, args: Values, kwargs: dict[str, Any]) -> Tensor:
    if keyset.raw_repr() in _compat.PLAIN_KEYSETS:  # saves a second trip through the dispatcher
        return execute(overload, *overload.bind(args, kwargs))
    return _compat.call_below_autograd(overload.handle, keyset, args, kwargs)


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
            return out.copy_(overload.functional.call(_shielded(values, out, op.argument_names, overload)))

    needs = {
        need
        for operand, derivative in zip(values, op.derivatives)
        if derivative and isinstance(operand, Tensor) and (forward or operand.requires_grad)
        for need in derivative.needs
    }
    kept = values if out is None else _shielded(values, out, needs, overload)
    saved = {name: value for name, value in zip(op.argument_names, kept) if name in needs}
    call = _Call(keyset, _compat.autograd_modes(), saved, forward)
    return _compat.apply_single_level(function, *values, call)


def _shielded(values: Values, out: Tensor, needs: Any, overload: Overload) -> Values:
    """Copies of the values that a derivative needs and that writing `out` would destroy."""
    return tuple(
        value.clone() if name in needs and isinstance(value, Tensor) and _may_alias(value, out) else value
        for name, value in zip(overload.op.argument_names, values)
    )


def _may_alias(value: Tensor, out: Tensor) -> bool:
    return value is out or _compat.transforms_active() or _compat.shares_storage(value, out)


class _Call:
    """What the Function needs beside the values. A class, so that torch.func does not look inside."""

    def __init__(self, keyset: Any, modes: tuple[bool, bool], saved: dict[str, Any], forward: bool) -> None:
        self.keyset, self.modes, self.saved, self.forward = keyset, modes, saved, forward


def _make_function(overload: Overload) -> Any:
    op = overload.op

    def forward(ctx: Any, *arguments: Any) -> Tensor:
        *values, call = arguments
        operands, params = op.split(tuple(values))
        if _compat.transforms_active():  # Function has turned recording off for the outer levels too
            with _compat.set_autograd_modes(*call.modes):
                result = _compat.call_below_autograd(overload.handle, call.keyset, operands, params)
        else:
            result = _run(overload, call.keyset, operands, params)
        if overload.form == "in_place":
            result = operands[0]
            ctx.mark_dirty(result)

        tensors = {name: value for name, value in call.saved.items() if isinstance(value, Tensor)}
        ctx.tensor_names = tuple(tensors)
        ctx.constants = {name: value for name, value in call.saved.items() if name not in tensors}
        ctx.save_for_backward(*tensors.values())
        ctx.set_materialize_grads(False)
        if call.forward:
            ctx.save_for_forward(*tensors.values())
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
