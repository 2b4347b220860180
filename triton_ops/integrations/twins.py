"""Which of our ops does the work of each aten overload, and with what arguments."""

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from triton_ops import _compat
from triton_ops.library.caller import Caller
from triton_ops.library.op import REQUIRED, Op, Values
from triton_ops.library.overload import Bound, Form
from triton_ops.library.register import REGISTERED
from triton_ops.ops.pointwise import formulas
from triton_ops.ops.pointwise.fusion import cached_trace

Named = dict[str, Any]
Adapter = Callable[[Named], Named | str]
"""From aten's arguments to ours, or to the reason why we have no such call."""

TRANSFER = "a transfer between devices"


def _same(named: Named) -> Named:
    return named


def _conversion(named: Named) -> Named | str:
    x, device = named["self"], named["device"]
    if device is not None and (device.type != x.device.type or device.index not in (None, x.device.index)):
        return TRANSFER
    if named["pin_memory"] or named["layout"] not in (None, torch.strided):
        return "pinned memory, or another layout"
    return named | {"dtype": named["dtype"] or x.dtype}


def _slope_of(name: str, in_place: bool = False) -> Callable[..., Any]:
    op: Any = REGISTERED[name].op
    return inspect.unwrap((op.derivatives_in_place if in_place else op.derivatives).grads[0])


def _backward(formula: Callable[..., Any], *names: str, first: tuple[int, int] = (0, 1)) -> Adapter:
    """`names` are aten's for the formula's arguments after the gradient."""

    def adapt(named: Named) -> Named | str:
        tensors, numbers = (named["grad_output"], named[names[0]]), [named[name] for name in names[1:]]
        if tensors[0].dtype != tensors[1].dtype or not tensors[0].is_floating_point():
            return "not two tensors of one float type"
        kinds = (formulas.TENSOR, formulas.TENSOR, *numbers)
        trace = cached_trace(formula, kinds, repr(numbers), first)
        return {"tensors": [tensors[k] for k in first], "numbers": list(trace.numbers), "steps": trace.text}

    return adapt


def _backwards() -> Iterator[tuple[str, Adapter]]:
    for name, names in {
        "silu": ("self",),
        "hardsigmoid": ("self",),
        "hardswish": ("self",),
        "sigmoid": ("output",),
        "tanh": ("output",),
        "softplus": ("self", "beta", "threshold"),
        "hardtanh": ("self", "min_val", "max_val"),
    }.items():
        yield name, _backward(_slope_of(name), *names)

    mish = _slope_of("mish")
    yield "mish", _backward(lambda g, x: mish(g, x) + x * 0, "self")  # aten's is NaN at an infinity

    gelu = _backward(_slope_of("gelu"), "self", "approximate")
    yield "gelu", lambda named: gelu(named) if named["approximate"] in ("none", "tanh") else "unknown form"

    # These two ops of aten follow the strides of `self` before those of the gradient.
    cut = _backward(lambda g, x, limit: formulas.where(x <= limit, 0, g), "self", "threshold", first=(1, 0))
    yield "threshold", cut
    leaky = _backward(_slope_of("leaky_relu"), "self", "negative_slope", first=(1, 0))
    lost = "a negative slope, in place"
    yield "leaky_relu", lambda x: lost if x["self_is_result"] and x["negative_slope"] < 0 else leaky(x)

    names = ("self_or_result", "alpha", "scale", "input_scale")
    elu = [_backward(_slope_of("elu", in_place), *names) for in_place in (False, True)]
    yield "elu", lambda x: lost if x["is_result"] and x["alpha"] < 0 else elu[x["is_result"]](x)


_OTHER_NAMES = {
    "linalg_vector_norm": "vector_norm",
    "im2col": "unfold",
    "col2im": "fold",
    "_prelu_kernel": "_prelu",
    "constant_pad_nd": "pad",
    "_logcumsumexp": "logcumsumexp",
    "clamp_min": "clamp",
    "clamp_max": "clamp",
    "__lshift__": "bitwise_left_shift",
    "__rshift__": "bitwise_right_shift",
    "copy_": "_copy",
    "fill_": "_fill",
}
_ADAPTED: dict[str, tuple[str, Adapter]] = {
    "_to_copy": ("_to_copy", _conversion),
    "rsub": ("sub", lambda named: named | {"self": named["other"], "other": named["self"]}),
    "zero_": ("_fill", lambda named: named | {"value": 0}),
    "gather": ("gather", lambda named: "a sparse gradient" if named["sparse_grad"] else named),
}
_FALSE_FRIENDS = ("unfold",)  # aten's is a view


@dataclass(frozen=True, eq=False)
class Twin:
    aten: Any
    caller: Caller
    form: Form
    adapt: Adapter

    @property
    def op(self) -> Op:
        return self.caller.op

    def translate(self, args: Values, kwargs: Mapping[str, Any]) -> Bound | str:
        """Our call for these arguments of aten's, or why there is none."""
        given, outs = by_name(self.aten, args, kwargs)
        named = self.adapt(given)
        if isinstance(named, str):
            return named
        operands = list(map(named.get, self.op.operands))
        overload = self.caller.pick(self.form, operands)
        if not overload or not any(isinstance(x, (Tensor, list, tuple)) for x in operands):
            return "no form with numbers in these places"
        for name, kind, *_ in self.op.params:
            if kind == "float" and name in named:
                named[name] = float(named[name])
            elif kind.startswith("int[1]") and type(named.get(name)) is int:
                named[name] = [named[name]]
        return overload.bind_named(named, outs)


@functools.cache
def _signature(op: Any) -> tuple[tuple[str, ...], Named, tuple[str, ...]]:
    arguments = _compat.arguments_of(op)
    defaults = {each.name: each.default for each in arguments if each.default is not REQUIRED}
    return tuple(each.name for each in arguments), defaults, tuple(x.name for x in arguments if x.is_out)


def by_name(op: Any, args: Values, kwargs: Mapping[str, Any]) -> tuple[Named, tuple[Tensor, ...]]:
    """The arguments of a call of any overload, defaults included, and apart from them its `out=` tensors."""
    names, defaults, outs = _signature(op)
    named = {**defaults, **dict(zip(names, args)), **kwargs}
    return named, tuple(map(named.pop, outs))


def _takes_all(op: Op, arguments: tuple[_compat.Argument, ...]) -> bool:
    names = {each.name for each in arguments if not each.is_out}
    required = {*op.operands, *(param.name for param in op.params if param.default is REQUIRED)}
    return required - set(op.optional) <= names <= set(op.argument_names)


def _twins_named(name: str, ours: str, adapt: Adapter) -> Iterator[Twin]:
    callers = [caller for key, caller in REGISTERED.items() if key.split(".")[0] == ours]
    for each in (name, name + "_"):
        packet, in_place = getattr(torch.ops.aten, each, None), each.endswith("_") and "__" not in each
        for aten in _compat.dispatched_overloads(packet) if packet else ():
            arguments = _compat.arguments_of(aten)
            form: Form = "in_place" if in_place else "out" if any(x.is_out for x in arguments) else "new"
            if any(x.name == "dim" and "str" in x.type for x in arguments):  # named dims
                continue
            for caller in callers:
                has_form = any(overload.form == form for overload in caller.overloads)
                if has_form and (adapt is not _same or _takes_all(caller.op, arguments)):
                    yield Twin(aten, caller, form, adapt)


@functools.cache
def twins() -> Mapping[str, Twin]:
    """By names such as "aten.mul.Tensor". Those of aten's arguments that we share have our names."""
    public = (name for name in REGISTERED if name.isidentifier() and not name.startswith("_"))
    table = {name: (name, _same) for name in public if name not in _FALSE_FRIENDS}
    table |= {name: (ours, _same) for name, ours in _OTHER_NAMES.items()}
    backwards = {f"{name}_backward": ("_derivative", adapt) for name, adapt in _backwards()}
    entries = {**table, **_ADAPTED, **backwards}
    return {str(twin.aten): twin for name, entry in entries.items() for twin in _twins_named(name, *entry)}
