"""Records calls for reverse mode, forward mode and torch.func, from an op's derivatives."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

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
    sharding = dtensor.plan(overload, values, outs)[0] if is_sharded else None
    recipe = _recipe_for(overload, forward, values)
    kept = [_shielded(values[at], outs) for at in recipe.saved] if outs else None
    return apply_single_level(recipe.function, *values, _Call(recipe, keyset, modes, sharding, kept))


def record_known(
    registered: Overload, kinds: int, operands: Values, params: dict[str, Any], result: Any
) -> Any:
    """For a call that the launcher has a plan for, and in which only reverse mode has a say.

    `kinds` differs where the operands differ in being given or in requiring a gradient. None leaves the call
    to the dispatcher.
    """
    if result is None:
        return registered.op.recorded_as and registered.op.recorded_as(
            *registered.values_of(operands, params)
        )
    if not (recipe := registered.recipes.get(kinds)):
        values = tuple(registered.values_of(operands, params))
        recipe = registered.recipes[kinds] = _recipe_for(registered, False, values)
    return recipe.attach(*operands, (recipe, params, result))


def _shielded(value: Any, outs: Outs) -> Any:
    """A copy, if an in-place write could destroy what a derivative needs of `value`."""
    if outs and isinstance(value, Tensor):
        if transforms_active() or shares_storage(value, outs[0]):
            return value.clone()
    return value


class _Recipe:
    """What a call keeps for its derivatives."""

    def __init__(self, overload: Overload, forward: bool, *requires_grad: bool | None) -> None:
        """The last has None for each value that is no tensor."""
        op, positions = overload.op, overload.positions
        assert overload.derivatives
        differentiated = [
            at
            for at, flag in enumerate(requires_grad[: len(op.operands)])
            if flag or (forward and flag is False)
        ]
        needs = dict.fromkeys(
            need for at in differentiated for need in overload.derivatives.needs(at, forward)
        )
        self.overload, self.forward, self.function = overload, forward, _function_for(overload.name, _forward)
        self.needs_operands = "operands" in needs
        names = [x for x in (*(op.operands if self.needs_operands else ()), *needs) if x in positions]
        tensors = [name for name in dict.fromkeys(names) if requires_grad[positions[name]] is not None]
        self.saved = [positions[name] for name in tensors]
        self.saved_outputs = [
            k for k, name in enumerate(op.outputs) if name in needs and name not in positions
        ]
        self.tensor_names = [*tensors, *(op.outputs[k] for k in self.saved_outputs)]
        self.constants = {name: positions[name] for name in names if name not in tensors}
        self.needs_layouts = any(need not in positions for need in needs)
        self.tensors = [at for at, flag in enumerate(requires_grad) if flag is not None]
        self.attach = _function_for(overload.name, _attach).apply


_recipe = functools.lru_cache(maxsize=4096)(_Recipe)


def _recipe_for(overload: Overload, forward: bool, values: Values) -> _Recipe:
    return _recipe(overload, forward, *[getattr(x, "requires_grad", None) for x in values])


class _Call(NamedTuple):
    """What the Function needs beside the values."""

    recipe: _Recipe
    keyset: Any
    outer_modes: tuple[bool, bool] | None  # under torch.func
    sharding: Any  # of DTensors
    kept: list[Tensor] | None  # in the place of the operands to save, where the call may overwrite those


def _forward(ctx: Any, *arguments: Any) -> Any:
    values = arguments[:-1]
    recipe, keyset, outer_modes, sharding, kept = arguments[-1]
    overload: Overload = recipe.overload
    outs = values[:1] if overload.form == "in_place" else ()
    if outer_modes:  # Function has turned recording off for the outer levels too
        with set_autograd_modes(*outer_modes):
            result = _run(overload, keyset, values, outs)
    else:
        result = _run(overload, keyset, values, outs)
    if outs:
        result = outs[0]
        ctx.mark_dirty(result)

    _keep(ctx, recipe, sharding, list(values), result, kept)
    if recipe.forward:
        ctx.results = [(output.shape, output.dtype, output.device) for output in as_tensors(result)]
    return result


def _attach(ctx: Any, *arguments: Any) -> Any:
    """As `_forward`, for a result that is there already."""
    recipe, params, result = arguments[-1]
    values = recipe.overload.values_of(arguments[:-1], params) if recipe.constants else [*arguments[:-1]]
    _keep(ctx, recipe, None, values, result, None)
    return result


def _keep(ctx: Any, recipe: _Recipe, sharding: Any, values: list[Any], result: Any, kept: Any) -> None:
    if recipe.tensor_names:
        tensors = kept or [*map(values.__getitem__, recipe.saved)]
        if recipe.saved_outputs:
            tensors = [*tensors, *map(as_tensors(result).__getitem__, recipe.saved_outputs)]
        ctx.save_for_backward(*tensors)
        if recipe.forward:
            ctx.save_for_forward(*tensors)
    for at in recipe.tensors:
        x = values[at]
        values[at] = x.shape, x.dtype
    ctx.call = recipe, sharding, values
    ctx.set_materialize_grads(False)


def _layouts(ctx: Any) -> tuple[list[Any], list[Any]]:
    """The shapes and the dtypes of the operands. A number has neither."""
    recipe, _, values = ctx.call
    described = [x if type(x) is tuple else (None, None) for x in values[: len(recipe.overload.op.operands)]]
    return [shape for shape, _ in described], [dtype for _, dtype in described]


def _saved(ctx: Any, tensors: tuple[Tensor, ...]) -> dict[str, Any]:
    recipe, _, values = ctx.call
    saved = {name: values[at] for name, at in recipe.constants.items()}
    if recipe.needs_layouts:
        shapes, dtypes = _layouts(ctx)
        saved |= {"shape": shapes[0], "shapes": shapes, "dtypes": dtypes, "input_dtype": dtypes[0]}
    saved.update(zip(recipe.tensor_names, tensors))
    if recipe.needs_operands:
        saved["operands"] = [saved[name] for name in recipe.overload.op.operands]
    return saved


def _backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
    if all(gradient is None for gradient in gradients):
        return (None,) * len(ctx.needs_input_grad)
    try:
        saved = _saved(ctx, ctx.saved_tensors)
    except RuntimeError as error:
        if "inplace operation" in str(error):
            error.args = (f"{error} {ctx.call[0].overload.derivatives.if_overwritten}".rstrip(),)
        raise
    if sharding := ctx.call[1]:
        return *sharding.backward(functools.partial(_differentiate, ctx), gradients, saved), None
    return *_differentiate(ctx, gradients, saved), None


def _differentiate(ctx: Any, gradients: Tensors, saved: Saved) -> Tensors:
    # The engine casts each gradient to its operand's dtype.
    results: list[Tensor | None] = [None] * (len(ctx.needs_input_grad) - 1)
    derivatives: Derivatives = ctx.call[0].overload.derivatives
    shapes, dtypes = _layouts(ctx)
    wanted = ctx.needs_input_grad[: len(shapes)]
    for position, full in enumerate(derivatives.backward(gradients, saved, wanted)):
        if full is not None and wanted[position]:
            fits = type(full) is Tensor and full.shape == shapes[position]  # traced sizes would get a guard
            if isinstance(full, Packed) or (shapes[1:] and not fits):
                full = _sum_to(full, shapes[position], dtypes[position])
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
    overload = ctx.call[0].overload
    derivatives: Derivatives = overload.derivatives
    widest = functools.reduce(torch.promote_types, floats)
    # Without this, an outer jvp would take the tangent for a constant.
    with set_autograd_modes(torch.is_grad_enabled(), True):
        given = [t if t is None else t.to(widest) for t in tangents[: len(overload.op.operands)]]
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
def _function_for(op: str, forward: Callable[..., Any]) -> Any:
    """An op's classes bear the name that `grad_fn` shows."""
    methods = {
        "forward": staticmethod(forward),
        "backward": staticmethod(_backward),
        "jvp": staticmethod(_jvp),
    }
    return type("TritonOps" + op.strip("_").title().replace("_", ""), (SingleLevelFunction,), methods)
