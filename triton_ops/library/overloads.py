"""The schemas of an op: one for each form and each choice of operands given as numbers."""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal

from torch import Tensor

from triton_ops.library.op import Op, Output, Outs, Values, check_size
from triton_ops.library.writes import written

Form = Literal["new", "in_place", "out"]
Bound = tuple["Overload", Values, Outs]

_MOST_ARGUMENTS = 32  # which of them require a gradient must fit in a word


def _out_overload(op: Op, overload_name: str) -> str:
    if not op.overloads[overload_name]:
        return op.out_overload
    return "out" if overload_name == "default" else f"{overload_name}_out"


def _converter(kind: str) -> Callable[[Any], Any] | None:
    """To what the dispatcher makes of a valid argument of this type, if that is not the argument itself."""
    return list if "[" in kind else float if kind.startswith("float") else None


class Overload:
    handle: Any  # the registered torch.ops overload
    functional: "Overload"  # the same overload in the form "new"
    counts_versions = True  # off below aten's own ops, which decide that for themselves
    route = 0  # in the launcher, from its first call on the GPU
    routes_of_its_form: list[int]
    routed_of_its_form: list["Overload"]

    def __init__(self, op: Op, form: Form, overload_name: str) -> None:
        self.op, self.form = op, form
        self.recipes: dict[int, Any] = {}  # of what its calls keep for a gradient
        self.registered: Overload | None = self  # the one in the dispatcher
        self.name = op.in_place.__name__.split(".")[0] if op.in_place and form == "in_place" else op.name
        self.numbers = op.overloads[overload_name]
        self.overload_name = overload_name if form != "out" else _out_overload(op, overload_name)
        self.derivatives = (form == "in_place" and op.derivatives_in_place) or op.derivatives
        is_simple = form == "new" and not (op.recorded_as or op.takes_list or op.written)
        self.records_itself = is_simple and bool(self.derivatives) and len(op.arguments) <= _MOST_ARGUMENTS
        """Whether a call's gradient can be recorded after the call has run."""
        self.defaults = (None,) * len(op.operands) + tuple(param.default for param in op.params)
        self.positions = {name: position for position, name in enumerate(op.argument_names)}
        self.types = (
            *("Scalar" if name in self.numbers else "Tensor" for name in op.operands),
            *(param.type for param in op.params),
        )
        self._params = [(param.name, param.default, _converter(param.type)) for param in op.params]
        # For each argument of the schema, its place once the tensors stand first.
        self._places = [(*op.tensors, *op.params).index(each) for each in op.arguments]
        self._is_in_order = self._places == sorted(self._places)
        self._leading = len(list(itertools.takewhile(lambda each: each.is_operand, op.arguments)))

    def values_of(self, operands: Values, params: dict[str, Any]) -> list[Any]:
        """Of a valid call that has skipped the dispatcher."""
        values = [*operands]
        for name, default, convert in self._params:
            x = params.get(name, default)
            values.append(convert(x) if convert and x is not None else x)
        return values

    @property
    def full_name(self) -> str:
        return self.name if self.overload_name == "default" else f"{self.name}.{self.overload_name}"

    @property
    def schema(self) -> str:
        positional: list[str] = []
        keywords: list[str] = []
        for each in self.op.arguments:
            text = each.text.replace("Tensor", "Scalar", 1) if each.name in self.numbers else each.text
            (keywords if each.keyword_only else positional).append(text)
        names = self.op.outputs
        aliases = ("a", "b", *(f"b{position}" for position in range(2, len(names))))
        types = ["Tensor" if self.form == "new" else f"Tensor({alias}!)" for alias, _ in zip(aliases, names)]
        named = [f"{kind} {name}" for kind, name in zip(types, names)]
        if self.form == "in_place":
            positional[0] = positional[0].replace("Tensor", types[0])
        elif self.form == "out":
            keywords += named
        arguments = ", ".join([*positional, "*", *keywords] if keywords else positional)
        returns = types[0] if len(names) == 1 else f"({', '.join(named)})"
        return f"{self.full_name}({arguments}) -> {returns}"

    def bind(self, args: Values, kwargs: dict[str, Any]) -> Bound:
        """From the dispatcher's arguments to the overload that runs them, its values and its outs."""
        values = args + self.defaults[len(args) :] if self._is_in_order else self._reordered(args)
        if kwargs:
            values = tuple(map(kwargs.get, self.positions, values))
        if self.form == "out":
            return self, values, tuple(kwargs[name] for name in self.op.outputs)
        return self, values, args[:1] if self.form == "in_place" else ()

    def bind_named(self, named: Mapping[str, Any], outs: Outs) -> Bound:
        """As `bind`, from arguments by name, and the tensors that `out=` names."""
        values = tuple(map(named.get, self.positions, self.defaults))
        return self, values, values[:1] if self.form == "in_place" else outs

    def _reordered(self, args: Values) -> Values:
        values = list(self.defaults)
        for place, value in zip(self._places, args):
            values[place] = value
        return tuple(values)

    def operands_in(self, args: Values) -> Values:
        """Of the schema's positional arguments."""
        return self._reordered(args)[: len(self.op.operands)]

    def arrange(self, tensors: Values, params: dict[str, Any]) -> tuple[Values, dict[str, Any]]:
        """As the schema takes them: tensors that follow a param go by name."""
        if self._leading == len(tensors):
            return tensors, params
        named = {each.name: x for each, x in zip(self.op.tensors, tensors)}
        return tensors[: self._leading], dict(list(named.items())[self._leading :]) | params

    def unbind(self, values: Values, outs: Outs) -> tuple[Values, dict[str, Any]]:
        operands, params = self.op.split(values)
        operands, params = self.arrange(self.op.grouped(operands), params)
        return operands, params | dict(zip(self.op.outputs, outs)) if self.form == "out" else params

    def meta(self, values: Values, outs: Outs) -> tuple[Output, ...]:
        try:
            outputs = self.op.meta(values, outs)
            for output in outputs:
                check_size(*output.layout)
            return outputs
        except (RuntimeError, IndexError, ValueError) as error:
            error.args = (f"triton_ops.{self.op.public_name or self.op.name.strip('_')}: {error}",)
            raise

    def call(self, values: Values, outs: Outs = ()) -> Any:
        """Through the dispatcher."""
        operands, params = self.unbind(values, outs)
        return self.handle(*operands, **params)

    def _for_aten(self, values: Values) -> tuple[Values, dict[str, Any]]:
        operands, params = self.op.split(values)
        # Even None selects another aten overload, and sparse tensors lack some of those.
        return self.op.grouped(operands), {name: value for name, value in params.items() if value is not None}

    def call_aten(self, values: Values, outs: Outs) -> Any:
        """As eager would run it."""
        operands, params = self._for_aten(values)
        if self.op.in_place and self.form == "in_place":
            return self.op.in_place(*operands, **params)
        if self.op.reference:
            return self.op.reference(*operands, **params, **({"out": as_result(outs)} if outs else {}))
        assert self.op.formula
        return written(self.op.formula(*operands, **params), as_result(outs) if outs else None)

    def has_formula(self, values: Values, outs: Outs) -> bool:
        return not self.op.unsupported(values, outs) and self.op.needs_formula(values)

    def call_formula(self, values: Values, outs: Outs) -> Any:
        """By aten's ops, with the range and accuracy of our kernel. The call has passed our checks."""
        if not (self.op.formula and self.has_formula(values, outs)):
            return self.call_aten(values, outs)
        operands, params = self._for_aten(self.op.values_for(values, outs))
        if self.op.formula_in_place and self.form == "in_place":
            return self.op.formula_in_place(*operands, **params)
        result = self.op.formula(*operands, **params)
        return as_result(list(map(Tensor.copy_, outs, as_tensors(result)))) if outs else result


class ListOverload(Overload):
    """For each length of its lists, such an op is an ordinary one with that many operands."""

    def bind(self, args: Values, kwargs: dict[str, Any]) -> Bound:
        return self._flattened(*super().bind(args, kwargs)[1:])

    def bind_named(self, named: Mapping[str, Any], outs: Outs) -> Bound:
        return self._flattened(*super().bind_named(named, outs)[1:])

    def operands_in(self, args: Values) -> Values:
        return _flat(super().operands_in(args))

    def _flattened(self, values: Values, outs: Outs) -> Bound:
        tensors, params = values[: len(self.op.tensors)], values[len(self.op.tensors) :]
        lengths = tuple(len(x) if isinstance(x, (list, tuple)) else None for x in tensors)
        return _for_lengths(self, lengths), _flat(tensors) + params, outs


def _flat(tensors: Values) -> Values:
    return tuple(itertools.chain.from_iterable(x if isinstance(x, (list, tuple)) else (x,) for x in tensors))


@functools.lru_cache(maxsize=1024)
def _for_lengths(registered: Overload, lengths: tuple[int | None, ...]) -> Overload:
    overload = Overload(
        registered.op.with_lengths(lengths), registered.form, next(iter(registered.op.overloads))
    )
    overload.handle, overload.registered = registered.handle, registered
    overload.functional = overload if overload.form == "new" else _for_lengths(registered.functional, lengths)
    return overload


def as_result(tensors: Sequence[Tensor]) -> Any:
    return tensors[0] if len(tensors) == 1 else tuple(tensors)


def as_tensors(result: Any) -> Outs:
    return (result,) if isinstance(result, Tensor) else tuple(result)


def overloads_of(op: Op) -> Iterator[Overload]:
    kind = ListOverload if op.takes_list else Overload
    for overload_name, numbers in op.overloads.items():
        forms = [kind(op, "new", overload_name)]
        if op.in_place and op.operands[0] not in numbers:
            forms.append(kind(op, "in_place", overload_name))
        if op.has_out:
            forms.append(kind(op, "out", overload_name))
        for overload in forms:
            overload.functional = forms[0]
            yield overload
