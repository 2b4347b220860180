"""Derivatives as formulas: Python functions of terms, which record the ops that they would run.

A term has Python's operators, and a method for each pointwise op. Numbers are just numbers.
"""

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

TENSOR = object()
"""Stands for a tensor among a formula's arguments."""

_STEP = re.compile(r"(\w+)\(([tns]\d+(?:,[tns]\d+)*)\)")


class Trace(NamedTuple):
    text: str
    """Steps such as ``cos(t1) mul(t0,s0)``, on tensors, numbers and steps. The last is the result."""
    tensors: tuple[int, ...]
    """Their positions among the arguments."""
    numbers: tuple[Any, ...]
    result: int | None = None
    """Without steps: the position of the argument that is the result. None stands for zeros."""


class _Tape:
    def __init__(self) -> None:
        self.steps: list[str] = []
        self.tensors: list[int] = []
        self.numbers: list[Any] = []

    def name(self, operand: Any) -> str:
        """Names a term when it is first needed, so that the tape holds no unused step."""
        if not isinstance(operand, Term):
            self.numbers.append(operand)
            return f"n{len(self.numbers) - 1}"
        if not operand._name:
            if isinstance(operand._source, int):
                self.tensors.append(operand._source)
                operand._name = f"t{len(self.tensors) - 1}"
            else:
                self.steps.append(f"{operand._source}({','.join(map(self.name, operand._operands))})")
                operand._name = f"s{len(self.steps) - 1}"
        return operand._name


def _operator(op: str, reflected: bool = False) -> Callable[..., Any]:
    return lambda self, *others: Term(op, *others, self) if reflected else Term(op, self, *others)


class Term:
    def __init__(self, source: str | int, *operands: Any) -> None:
        """An op's name and its operands, or the position of an argument."""
        self._source, self._operands, self._name = source, operands, ""

    def __getattr__(self, op: str) -> Callable[..., "Term"]:
        return functools.partial(Term, op, self)

    def __bool__(self) -> bool:
        raise TypeError("a formula cannot branch on a tensor: use `where`")

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", True)
    __lt__, __le__, __gt__, __ge__ = map(_operator, ("lt", "le", "gt", "ge"))
    __eq__, __ne__ = _operator("eq"), _operator("ne")
    __and__, __or__ = _operator("logical_and"), _operator("logical_or")
    __neg__, __invert__ = _operator("neg"), _operator("logical_not")


def parts_of(term: Term) -> tuple[str | int, tuple[Any, ...]]:
    """What it was made from."""
    return term._source, term._operands


def where(condition: Term, a: Any, b: Any) -> Term:
    return Term("where", condition, a, b)


def as_term(operand: Any) -> Term:
    """For an operand that may be a number."""
    return operand if isinstance(operand, Term) else Term("clone", operand)


def trace(formula: Callable[..., Any], arguments: Sequence[Any], first: Sequence[int] = ()) -> Trace:
    """The tensors at the positions `first` lead, in that order, which decides the result's strides."""
    terms = [Term(position) if x is TENSOR else x for position, x in enumerate(arguments)]
    result = formula(*terms)
    if not isinstance(result, Term):
        assert result == 0
        return Trace("", (), ())
    if isinstance(result._source, int):
        return Trace("", (), (), result._source)
    tape = _Tape()
    for term in (*(terms[position] for position in first), result):
        tape.name(term)
    return Trace(" ".join(tape.steps), tuple(tape.tensors), tuple(tape.numbers))


@functools.lru_cache(maxsize=1024)
def parse(text: str, tensors: int, numbers: int) -> tuple[tuple[str, tuple[int, ...]], ...]:
    """Each step's op, and its operands' positions among the tensors, then the numbers, then the steps."""
    steps: list[tuple[str, tuple[int, ...]]] = []
    for written in text.split(" "):
        known = {"t": range(tensors), "n": range(tensors, tensors + numbers)}
        known["s"] = range(tensors + numbers, tensors + numbers + len(steps))
        step = _STEP.fullmatch(written)
        if not step or any(int(name[1:]) >= len(known[name[0]]) for name in step[2].split(",")):
            raise ValueError(f"cannot read the step {written!r}")
        steps.append((step[1], tuple(known[name[0]][int(name[1:])] for name in step[2].split(","))))
    return tuple(steps)
