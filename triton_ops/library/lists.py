"""Registers an op that takes a list of tensors. For each length of list it is an ordinary op."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from triton_ops import _compat
from triton_ops.library import tracing
from triton_ops.library.execute import execute, fall_back
from triton_ops.library.op import Op, Values
from triton_ops.library.overload import NAMESPACE, Overload
from triton_ops.library.register import LIBRARY, TAGS


def register_list_op(
    schema: str,
    op_for: Callable[[int], Op],
    gradients: Callable[..., Sequence[Tensor | None]],
    composed: Callable[..., Tensor],
) -> Any:
    """The schema starts with the list, and has one result and no keyword-only arguments.

    `op_for(n)` is the op with n operands. ``gradients(g, out, wanted, tensors, *params)`` is its derivative.
    ``composed(tensors, *params)`` gives the result from other ops, for forward mode and torch.func.
    """
    name = schema.partition("(")[0]
    LIBRARY.define(schema, tags=TAGS)
    handle = getattr(getattr(torch.ops, NAMESPACE), name).default

    @functools.lru_cache(maxsize=256)
    def overload_for(length: int) -> Overload:
        return Overload(op_for(length), "new", "default")

    def bind(tensors: Sequence[Tensor], params: Values) -> tuple[Overload, Values]:
        overload = overload_for(len(tensors))
        return overload, overload.bind((*tensors, *params), {})[0]

    @_compat.hide_from_dynamo
    def on_cpu_or_cuda(tensors: Sequence[Tensor], *params: Any) -> Any:
        return execute(*bind(tensors, params), ())

    @_compat.hide_from_dynamo
    def elsewhere(tensors: Sequence[Tensor], *params: Any) -> Any:
        overload, values = bind(tensors, params)
        if not tensors:
            overload.describe(values, ())
        return fall_back(overload, overload.op.unsupported(values, ()) or "no CPU or CUDA tensor", values, ())

    def run(keyset: Any, tensors: Sequence[Tensor], params: Values) -> Any:
        if keyset.raw_repr() in _compat.PLAIN_KEYSETS:  # saves a second trip through the dispatcher
            return on_cpu_or_cuda(tensors, *params)
        return _compat.call_below_autograd(handle, keyset, (list(tensors), *params), {})

    def forward(ctx: Any, keyset: Any, params: Values, *tensors: Tensor) -> Tensor:
        out = run(keyset, tensors, params)
        ctx.params = params
        ctx.save_for_backward(out, *tensors)
        return out

    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        out, *tensors = ctx.saved_tensors
        return None, None, *gradients(gradient, out, ctx.needs_input_grad[2:], tensors, *ctx.params)

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function: Any = type("TritonOps" + name.title().replace("_", ""), (_compat.SingleLevelFunction,), methods)

    @_compat.hide_from_dynamo
    def autograd(keyset: Any, tensors: Sequence[Tensor], *params: Any) -> Any:
        dual = _compat.forward_ad_possible() and any(map(_compat.has_tangent, tensors))
        if not dual and not (torch.is_grad_enabled() and _compat.any_requires_grad(tensors)):
            return run(keyset, tensors, params)
        overload, values = bind(tensors, params)
        if why := overload.op.unsupported(values, ()):
            return fall_back(overload, why, values, ())
        params = values[len(tensors) :]
        if dual or _compat.transforms_active():
            return composed(tensors, *params)
        return function.apply(keyset, params, *tensors)

    def batched(tensors: Sequence[Tensor], *params: Any) -> Tensor:
        return composed(tensors, *bind(tensors, params)[1][len(tensors) :])

    def fake(tensors: Sequence[Tensor], *params: Any) -> Any:
        return tracing.fake(overload_for(len(tensors)), *tensors, *params)

    LIBRARY.impl(name, on_cpu_or_cuda, "CPU")
    LIBRARY.impl(name, on_cpu_or_cuda, "CUDA")
    LIBRARY.impl(name, elsewhere, "CompositeExplicitAutograd")
    LIBRARY.impl(name, autograd, "Autograd", with_keyset=True)
    LIBRARY.impl(name, batched, "FuncTorchBatched")
    torch.library.register_fake(handle, fake, lib=LIBRARY)
    return handle
