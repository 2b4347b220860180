"""Integers that record what a planner does with them, so that its plan serves other sizes too.

Arithmetic on a `Size` becomes an instruction, and each comparison a guard. Any other use, such as a hash or
an index, *pins* it: the guard is then its very value. So a planner needs no knowledge of this module to be
right, only to give plans that serve many sizes. torch's `SymInt` does the same at a hundred times the cost.
"""

import operator
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

INT64 = range(-(2**63), 2**63)

OPERATIONS: dict[str, Callable[[int, int], int]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "//": operator.floordiv,
    "%": operator.mod,
    "<<": operator.lshift,
    "distance": lambda a, b: abs(a - b),
    "bit_length": lambda a, _: a.bit_length(),
    "double_bits": lambda a, _: double_bits(a),
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
}
"""In the order of `Operation` in native/plan.cpp."""


class Register(NamedTuple):
    """The inputs come first."""

    number: int


Value = int | Register


class Instruction(NamedTuple):
    operation: str
    left: Value
    right: Value
    result: Register | None  # None for a guard


class Trace:
    def __init__(self) -> None:
        self.inputs = 0
        self._instructions: dict[tuple[str, Value, Value], Instruction] = {}
        self._equals: dict[Value, Value] = {}

    def input(self, value: int, least: int) -> Any:
        """The next input. The plan's key must hold whether it is below `least`, and if so its value."""
        self.inputs += 1
        return value if value < least else Size(self, Register(self.inputs - 1), value, least)

    def name(self, x: Any) -> Value:
        """Of those that are known to be equal, always the same one."""
        found: Value = x.register if type(x) is Size else int(x)
        while found in self._equals:
            found = self._equals[found]
        return found

    def compute(self, operation: str, a: Any, b: Any, value: int) -> Any:
        left, right = self.name(a), self.name(b)
        if type(left) is int and type(right) is int:
            return value
        key = operation, left, right
        if key not in self._instructions:
            self._instructions[key] = Instruction(*key, Register(self.inputs + len(self._instructions)))
        result = self._instructions[key].result
        assert result is not None
        return Size(self, result, value, _least_result(operation, _least(a), _least(b)))

    def require(self, relation: str, a: Any, b: Any) -> None:
        left, right = self.name(a), self.name(b)
        if left == right or (type(left) is int and type(right) is int):
            return
        self._instructions.setdefault((relation, left, right), Instruction(relation, left, right, None))
        if relation == "==":
            kept, dropped = sorted((left, right), key=lambda x: x.number if isinstance(x, Register) else -1)
            self._equals[dropped] = kept

    def program(self, wanted: Sequence[Value]) -> tuple[Instruction, ...]:
        """The guards, and whatever they or the `wanted` values need."""
        needed, kept = set(wanted), []
        for each in reversed(self._instructions.values()):
            if each.result is None or each.result in needed:
                needed |= {each.left, each.right}
                kept.append(each)
        return tuple(reversed(kept))


def _least(x: Any) -> int:
    return x.least if type(x) is Size else x


def _least_result(operation: str, a: int, b: int) -> int:
    """From the least operands. It spares guards such as ``size != 0``."""
    if operation in ("distance", "bit_length"):
        return 0
    if operation == "-" or min(a, b) < 0:
        return INT64.start
    return min(OPERATIONS[operation](a, b), 2**62) if operation in ("+", "*") else 0


def _arithmetic(operation: str, neutral: int | None = None, reflected: bool = False) -> Callable[..., Any]:
    function = OPERATIONS[operation]

    def method(self: "Size", other: Any) -> Any:
        a, b = (other, self) if reflected else (self, other)
        if not isinstance(other, (int, Size)):  # a float, or a sequence to repeat
            return function(*((other, int(self)) if reflected else (int(self), other)))
        if type(other) is not Size and other == neutral:
            return self
        value = function(_example(a), _example(b))
        if type(other) is not Size and (operation, other, reflected) in _GIVE_ZERO:
            return 0
        if value not in INT64 or _example(other) not in INT64:
            return function(int(a), int(b))
        return self.trace.compute(operation, a, b, value)

    return method


_GIVE_ZERO = {("*", 0, False), ("*", 0, True), ("%", 1, False)}


def _example(x: Any) -> int:
    return x.example if type(x) is Size else int(x)


class Size:
    __slots__ = ("example", "least", "register", "trace")

    def __init__(self, trace: Trace, register: Register, example: int, least: int) -> None:
        self.trace, self.register, self.example, self.least = trace, register, example, least

    __add__, __radd__ = _arithmetic("+", 0), _arithmetic("+", 0)
    __mul__, __rmul__ = _arithmetic("*", 1), _arithmetic("*", 1, reflected=True)
    __sub__, __rsub__ = _arithmetic("-", 0), _arithmetic("-", reflected=True)
    __floordiv__, __rfloordiv__ = _arithmetic("//", 1), _arithmetic("//", reflected=True)
    __mod__, __rmod__ = _arithmetic("%"), _arithmetic("%", reflected=True)
    __lshift__, __rlshift__ = _arithmetic("<<", 0), _arithmetic("<<", reflected=True)

    def __neg__(self) -> Any:
        return 0 - self

    def __abs__(self) -> Any:
        return self if self.least >= 0 else self.trace.compute("distance", self, 0, abs(self.example))

    def bit_length(self) -> Any:
        return self.trace.compute("bit_length", self, 0, self.example.bit_length())

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, (int, Size)):
            return isinstance(other, float) and int(self) == other
        if type(other) is not Size and not self.least <= other < INT64.stop:
            return False
        equal = self.example == _example(other)
        self.trace.require("==" if equal else "!=", self, other)
        return equal

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __lt__(self, other: Any) -> bool:
        if not isinstance(other, (int, Size)):
            return bool(int(self) < other)
        if type(other) is not Size and other <= self.least:
            return False
        if type(other) is not Size and other >= INT64.stop:  # the guard keeps its check for overflow alive
            self.trace.require("<=", self, INT64[-1])
            return True
        less = self.example < _example(other)
        self.trace.require(*(("<", self, other) if less else ("<=", other, self)))
        return less

    def __le__(self, other: Any) -> bool:
        if type(other) is Size:
            return not other < self
        return self < other + 1 if isinstance(other, int) else bool(int(self) <= other)

    def __gt__(self, other: Any) -> bool:
        return not self <= other

    def __ge__(self, other: Any) -> bool:
        return not self < other

    def __bool__(self) -> bool:
        return self != 0

    def __index__(self) -> int:
        self.trace.require("==", self, self.example)
        return self.example

    def __hash__(self) -> int:
        return hash(int(self))

    def __repr__(self) -> str:
        return repr(int(self))

    def __truediv__(self, other: Any) -> float:
        return int(self) / float(other)

    def __rtruediv__(self, other: Any) -> float:
        return float(other) / int(self)


def double_bits(number: float) -> int:
    """Numbers travel as 64-bit words: Triton would cut a float argument to fp32."""
    if isinstance(number, Size):
        return number.trace.compute("double_bits", number, 0, double_bits(number.example))
    return int(struct.unpack("q", struct.pack("d", number))[0])


def cdiv(size: int, block: int) -> int:
    return (size + (block - 1)) // block


def next_power_of_2(size: int) -> int:
    """A plain integer, for it ends up in a kernel's type. The guard is on its range."""
    return 1 << int((size - 1).bit_length()) if size > 0 else 0


def leaves(tree: Any) -> Iterator[Any]:
    """Of nested tuples."""
    if isinstance(tree, tuple):
        for item in tree:
            yield from leaves(item)
    else:
        yield tree


def map_leaves(function: Callable[[Any, tuple[int, ...]], Any], tree: Any, path: tuple[int, ...] = ()) -> Any:
    if not isinstance(tree, tuple):
        return function(tree, path)
    items = [map_leaves(function, item, (*path, position)) for position, item in enumerate(tree)]
    return type(tree)(*items) if hasattr(tree, "_fields") else tuple(items)


def pinned(tree: Any) -> Any:
    """With plain integers in its nested tuples."""
    return map_leaves(lambda leaf, _: int(leaf) if type(leaf) is Size else leaf, tree)
