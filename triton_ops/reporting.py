"""The count of what ran where and why, behind `triton_ops.report`."""

from dataclasses import dataclass
from typing import NamedTuple

from triton_ops import flags
from triton_ops.tables import table


class FallbackError(RuntimeError):
    """No kernel covers the call, and the flag `allow_fallback` is off."""


class Row(NamedTuple):
    op: str
    where: str  # "triton", "interpreter", "aten", "copy" or "compiler"
    why: str
    calls: int


@dataclass(frozen=True)
class Report:
    """Calls since the last reset. Print it for a table."""

    rows: tuple[Row, ...]

    @property
    def kernel_calls(self) -> int:
        """Calls that ran one of our kernels, compiled or interpreted."""
        return sum(row.calls for row in self.rows if row.where in ("triton", "interpreter"))

    @property
    def fallbacks(self) -> int:
        """Calls that were handed to aten."""
        return sum(row.calls for row in self.rows if row.where == "aten")

    def __str__(self) -> str:
        if not self.rows:
            return "no triton_ops calls"
        rows = [(op, where, calls, why) for op, where, why, calls in self.rows]
        return "\n".join(table("<<><", [("op", "where", "calls", "why"), *rows]))


@dataclass(slots=True)
class Counter:
    calls: int = 0


_counters: dict[tuple[str, str, str], Counter] = {}


def counter(op: str, where: str, why: str) -> Counter:
    """The counter of one row. Plans keep theirs, so that counting a call needs no lookup."""
    return _counters.setdefault((op, where, why), Counter())


def count_fallback(op: str, why: str) -> None:
    """Call this before handing a call to aten: it raises where that is not allowed."""
    if not flags.allow_fallback:
        raise FallbackError(f"triton_ops.{op} has no kernel for this call ({why}), and allow_fallback is off")
    counter(op, "aten", why).calls += 1


def report(*, reset: bool = False) -> Report:
    """What ran where and why, in this process. With `reset`, counting then starts again from zero."""
    rows = []
    for key, counter in sorted(_counters.copy().items()):
        if calls := counter.calls:
            rows.append(Row(*key, calls))
            if reset:
                counter.calls -= calls
    return Report(tuple(rows))
