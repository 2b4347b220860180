"""What pooling, resizing and padding have in common, forward and backward.

Along each of the last dims, an element of the result reads a short run of *taps*, each with a weight. The
backward pass is such a map too: the transposed one, in which an input's taps are the outputs that read it.
"""

from typing import Any, Literal, NamedTuple

_LARGEST_CONSTANT = 4


class Rule(NamedTuple):
    """Triton functions of a position `at` along one dim, and of that dim's `side`."""

    span: Any
    """(at, side) -> the first tap, and how many there are."""
    tap: Any
    """(at, first, k, side) -> the position of tap k, its weight, and whether it is one after all."""
    divisor: Any = None
    """(position in the forward pass's result, side) -> what that element's sum is divided by."""


class Extent(NamedTuple):
    """One dim of a map."""

    side: Any
    """For the rule. Its integers become arguments of the kernel, unless they are `Constant`."""
    taps: int
    """The most for one element."""
    is_bound: bool = True
    """Off where `taps` is only an estimate."""
    is_full: bool = False
    """Whether every element has that many."""
    is_regular: bool = False
    """Whether nearly every element has about that many."""
    cost: int = 1
    """Of a tap's weight, in plain taps."""
    reach: int = 0
    """A bound on the integers that the rule computes, if they exceed the dim's sizes."""


Combine = Literal["move", "sum", "max", "select"]
"""Of the taps. "max" also tells the place of the winner, and "select" sums those that name this place."""


class Map(NamedTuple):
    rule: Rule
    combine: Combine
    extents: tuple[Extent | None, ...]
    """None for a dim that stays as it is."""
    transposed: bool
    divisor: int = 1
    """Of every sum, beside the rule's."""


class Constant(int):
    """It is compiled into the kernel."""


def constant_if_small(number: int) -> int:
    """Those few values are the usual ones, and spare the kernel its divisions."""
    return Constant(number) if number <= _LARGEST_CONSTANT else number
