"""What the gate compares: a function of ours, its equivalent in eager, and the rule for their values."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

import triton_ops
from triton_ops import dtypes
from triton_ops._compat.dispatcher import is_op, pick_overload
from triton_ops.library.op import Op
from triton_ops.library.overloads import Bound, Overload
from triton_ops.library.register import OVERLOADS, REGISTERED
from triton_ops.ops.normalize.base import NormalizingOp
from triton_ops.ops.pointwise.custom.op import CustomOp
from triton_ops.ops.reduce.base import ReductionOp
from triton_ops.ops.scan.base import ScanOp
from triton_ops.routing.aten import AtenMapping, aten_mappings, by_name, keep_wanted
from triton_ops.testing.compare import Rule
from triton_ops.testing.corrections import EpsOfFloat32, NormsInRange, RmsByDefinition, corrected, has_float64

_NOISY = frozenset(
    "addcdiv addcmul lerp logaddexp elu gelu hardsigmoid hardswish mish softplus "
    "prod cumprod linear_recurrence vector_norm total_norm scatter_add index_add fold".split()
)
_MOVING = frozenset(
    "clone _copy _to_copy _fill where masked_fill cat stack flip roll pad "
    "topk gather index_select masked_select unfold".split()
)
_NORM_LAYERS = ("_layer_norm", "_layer_norm_backward", "_rms_norm", "_rms_norm_backward")
_COMPOSITES = {
    "triton_ops.to.dtype": torch.ops.aten.to.dtype,
    "triton_ops.prelu.default": torch.ops.aten.prelu.default,
    "triton_ops.layer_norm.default": torch.ops.aten.layer_norm.default,
    "triton_ops.rms_norm.default": torch.ops.aten.rms_norm.default,
}
_BEHIND_FUNCTIONS = {"to": "_to_copy", "copy": "_copy", "fill": "_fill", "prelu": "_prelu"}
_BEHIND_FUNCTIONS |= {"layer_norm": "_layer_norm", "rms_norm": "_rms_norm"}


def bind_call(overload: Overload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Bound:
    return overload.bind_named(*by_name(overload.handle, tuple(args), kwargs))


class _InAten(TorchFunctionMode):
    """Replaces our ops above autograd, so that their derivatives are aten's too."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = str(pick_overload(func, args, kwargs)) if is_op(func) else ""
        if name not in OVERLOADS:
            return _COMPOSITES.get(name, func)(*args, **kwargs)
        overload, values, outs = bind_call(OVERLOADS[name], args, kwargs)
        with self:  # a reference may call other ops of ours
            return overload.call_aten(values, outs)


def _in_aten(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with _InAten():
        return function(*args, **kwargs)


def _through(mapping: AtenMapping, /, *args: Any, **kwargs: Any) -> Any:
    bound = mapping.translate(args, kwargs)
    if isinstance(bound, str):
        raise triton_ops.FallbackError(f"no kernel covers this call of {mapping.aten}: {bound}")
    overload, values, outs = bound
    result, wanted = overload.call(values, outs), overload.op.output_mask(values)
    return result if wanted is None else keep_wanted(result, wanted)


def _aten_or_reference(mapping: AtenMapping, /, *args: Any, **kwargs: Any) -> Any:
    """aten has some of the normalizing ops only on CUDA, or only for halves."""
    try:
        return mapping.aten(*args, **kwargs)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError:
        return _in_aten(_through, mapping, *args, **kwargs)


@dataclass(frozen=True)
class Subject:
    ours: Callable[..., Any]
    eager: Callable[..., Any]
    op: Op | None
    """None for a function that we know nothing about."""
    rule: Rule

    @property
    def name(self) -> str:
        return self.op.name if self.op else ""


def _op_behind(function: Any) -> Op | None:
    """Of a public function, or of what is under torch.ops."""
    if is_op(function):
        found = aten_mappings().get(str(function)) or OVERLOADS.get(str(function))
        return found.op if found else None
    name = getattr(function, "__name__", "")
    if getattr(triton_ops, name, None) is not function:
        return None
    name = name.removesuffix("_")
    op_function = REGISTERED.get(_BEHIND_FUNCTIONS.get(name, name))
    return op_function.op if op_function else None


def is_step_of_derivative(op: Op) -> bool:
    return op.name.startswith("_") and op.name not in _BEHIND_FUNCTIONS.values()


def _rule(op: Op | None, label: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Rule:
    if op is None or op.name in _NORM_LAYERS:  # any function may have such a layer in it
        return Rule(noisy=True, conditioned=True)
    if isinstance(op, (CustomOp, NormalizingOp)):
        return Rule(noisy=True)
    scaled = op.name in ("add", "sub") and kwargs.get("alpha", args[2] if args[2:] else 1) != 1
    noisy = scaled or op.name in _NOISY or is_step_of_derivative(op)
    # Eager's 1/6 has the precision of fp32 in every type.
    precision = torch.float32 if "hardsigmoid" in label or "hardswish" in label else torch.float64
    reduces = isinstance(op, ReductionOp) or op.name == "total_norm"
    kind: Any = "scan" if isinstance(op, ScanOp) else "reduction" if reduces else "element"
    types = [getattr(x, "dtype", x) for x in (*args[:1], *kwargs.values())]
    return Rule(
        kind, noisy or (kind == "scan" and torch.float64 in types), 0, precision, op.name not in _MOVING
    )


def _in_index_order(topk: Callable[..., Any], /, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    values, indices = topk(*args, **kwargs)
    named = dict(zip(("self", "k", "dim", "largest", "sorted"), args)) | kwargs
    if named.get("sorted", True) or not values.ndim:
        return values, indices
    ordered, order = indices.sort(named.get("dim", -1))
    results = values.gather(named.get("dim", -1), order), ordered
    has_outs = "values" in kwargs or kwargs.get("out") is not None
    return (values.copy_(results[0]), indices.copy_(results[1])) if has_outs else results


def _cast_to_out(shift: Callable[..., Tensor], /, *args: Any, out: Tensor, **kwargs: Any) -> Tensor:
    """On CUDA, eager would shift in the type of `out`."""
    promoted = dtypes.result_type((*args, *kwargs.values()))
    result = shift(*args, **kwargs, out=out.new_empty(0, dtype=promoted)).to(out.dtype)
    if not out.numel():
        out.resize_(result.numel()).as_strided_(result.shape, result.stride())
    return out.copy_(result)


def subject_of(
    function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], reference: Callable[..., Any] | None = None
) -> Subject:
    """`function` is an aten op that we have a mapping of, or anything that calls our ops."""
    function = pick_overload(function, args, dict(kwargs))
    mapping, op = (
        aten_mappings().get(str(function)) if is_op(function) else None,
        _op_behind(function),
    )
    if op and op.name in ("max", "min") and isinstance(args[1] if args[1:] else kwargs.get("other"), Tensor):
        op = REGISTERED[op.name + "imum"].op
    ours = functools.partial(_through, mapping) if mapping else function
    is_topk = op is not None and op.name == "topk"
    # aten's topk leaves the order of ties open. Our reference, a stable sort, does not.
    eager = reference or (function if mapping and not is_topk else functools.partial(_in_aten, ours))
    if mapping and not reference and isinstance(op, NormalizingOp):
        eager = functools.partial(_aten_or_reference, mapping)
    if op and op.name.endswith("_shift") and not reference and kwargs.get("out") is not None:
        eager = functools.partial(_cast_to_out, eager)
    if (op is None or op.name == "_rms_norm") and not reference:
        eager = corrected(RmsByDefinition, eager)
    if (op is None or op.name == "_rms_norm") and not has_float64((args, kwargs)):
        eager = corrected(EpsOfFloat32, eager)
    if op and op.name in ("vector_norm", "total_norm") and not reference:
        eager = corrected(NormsInRange, eager)
    if is_topk:
        ours, eager = (functools.partial(_in_index_order, each) for each in (ours, eager))
    rule = _rule(op, getattr(function, "__name__", ""), args, kwargs)
    return Subject(ours, eager, op, rule)
