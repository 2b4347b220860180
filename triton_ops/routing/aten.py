"""Which of our ops does the work of each aten overload, and with what arguments."""

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from triton_ops._compat.dispatcher import Argument, arguments_of, dispatched_overloads
from triton_ops.library.aten import Aten, Named, Results, unchanged
from triton_ops.library.function import OpFunction
from triton_ops.library.op import Op, Values
from triton_ops.library.overloads import Bound, Form, as_tensors
from triton_ops.library.register import REGISTERED
from triton_ops.library.schema import REQUIRED


@dataclass(frozen=True, eq=False)
class AtenMapping:
    aten: Any
    op_function: OpFunction
    form: Form
    declared: Aten
    owner: Op
    """The op that declares it, which for a backward op is not the one that runs."""

    @property
    def op(self) -> Op:
        return self.op_function.op

    def translate(self, args: Values, kwargs: Mapping[str, Any]) -> Bound | str:
        """Our call for these arguments of aten's, or why there is none."""
        given, outs = by_name(self.aten, args, kwargs)
        named = self.declared.adapt(given)
        if isinstance(named, str):
            return named
        operands = list(map(named.get, self.op.operands))
        overload = self.op_function.pick(self.form, operands)
        if not overload or not any(isinstance(x, (Tensor, list, tuple)) for x in operands):
            return "no form with numbers in these places"
        for name, kind, *_ in self.op.params:
            if kind == "float" and name in named:
                named[name] = float(named[name])
            elif kind.startswith("int[1]") and type(named.get(name)) is int:
                named[name] = [named[name]]
        return overload.bind_named(named, outs)

    def results(self, bound: Bound) -> Results:
        """aten gives None for a gradient that is not wanted, where we give an empty tensor."""
        op, values = bound[0].op, bound[1]
        wanted = op.output_mask(values) or [True] * len(op.outputs)
        return self.declared.results or [k if flag else None for k, flag in enumerate(wanted)]

    def as_atens(self, bound: Bound, result: Any) -> Any:
        ours = as_tensors(result)
        picked = [
            ours[0].new_empty(0, dtype=x) if isinstance(x, torch.dtype) else x if x is None else ours[x]
            for x in self.results(bound)
        ]
        return picked[0] if len(picked) == 1 else tuple(picked)


@functools.cache
def _signature(op: Any) -> tuple[tuple[str, ...], Named, tuple[str, ...]]:
    arguments = arguments_of(op)
    defaults = {each.name: each.default for each in arguments if each.default is not REQUIRED}
    return tuple(each.name for each in arguments), defaults, tuple(x.name for x in arguments if x.is_out)


def by_name(op: Any, args: Values, kwargs: Mapping[str, Any]) -> tuple[Named, tuple[Tensor, ...]]:
    """The arguments of a call of any overload, defaults included, and apart from them its `out=` tensors."""
    names, defaults, outs = _signature(op)
    named = {**defaults, **dict(zip(names, args)), **kwargs}
    return named, tuple(map(named.pop, outs))


def _takes_all(op: Op, arguments: tuple[Argument, ...]) -> bool:
    names = {each.name for each in arguments if not each.is_out}
    required = {each.name for each in op.arguments if each.default is REQUIRED}
    return required <= names <= set(op.argument_names)


def _mappings_of(declared: Aten, owner: OpFunction) -> Iterator[AtenMapping]:
    runs = REGISTERED[declared.runs] if declared.runs else owner
    for name in (declared.name, declared.name + "_"):
        packet, in_place = getattr(torch.ops.aten, name, None), name.endswith("_") and "__" not in name
        for aten in dispatched_overloads(packet) if packet else ():
            arguments = arguments_of(aten)
            form: Form = "in_place" if in_place else "out" if any(x.is_out for x in arguments) else "new"
            has_named_dim = any(x.name == "dim" and "str" in x.type for x in arguments)
            if has_named_dim or any(x.name == declared.without for x in arguments):
                continue
            has_form = any(overload.form == form for overload in runs.overloads)
            if has_form and (declared.adapt is not unchanged or _takes_all(runs.op, arguments)):
                yield AtenMapping(aten, runs, form, declared, owner.op)


@functools.cache
def aten_mappings() -> Mapping[str, AtenMapping]:
    """By names such as "aten.mul.Tensor", from what the ops declare."""
    return {
        str(mapping.aten): mapping
        for owner in REGISTERED.values()
        for declared in owner.op.aten
        for mapping in _mappings_of(Aten(declared) if isinstance(declared, str) else declared, owner)
    }
