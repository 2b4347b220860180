"""The count of what ran where and why, behind `triton_ops.report`, and what else users are told."""

import contextlib
import ctypes
import logging
import time
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from triton_ops import flags
from triton_ops.tables import table

_OURS = ("triton", "interpreter")


class FallbackError(RuntimeError):
    """No kernel covers the call, and the flag `allow_fallback` is off."""


class _Fields(NamedTuple):
    op: str
    where: str  # "triton", "interpreter", "aten", "copy" or "compiler"
    why: str
    calls: int


class Row(_Fields):
    bytes = 0
    """The sizes of the calls' tensor arguments and results."""


def _size(count: int) -> str:
    power = min((len(str(count)) - 1) // 3, 4)
    return f"{count / 1000**power:.1f} {' kMGT'[power]}B" if power else f"{count} B"


@dataclass(frozen=True)
class Report:
    """Calls since the last reset, those with most bytes first. Print it for a table."""

    rows: tuple[Row, ...]
    compiles: int = 0
    """The kernels that had to be compiled."""
    compile_seconds: float = 0
    waited_seconds: float = 0
    """For which calls stood still, for those compiles and for the build of the launcher."""

    @property
    def kernel_calls(self) -> int:
        """Calls that ran one of our kernels, compiled or interpreted."""
        return sum(row.calls for row in self.rows if row.where in _OURS)

    @property
    def fallbacks(self) -> int:
        """Calls that were handed to aten."""
        return sum(row.calls for row in self.rows if row.where == "aten")

    def __str__(self) -> str:
        if not (self.rows or self.compiles):
            return "no triton_ops calls"
        ours, left = (sum(row.bytes for row in self.rows if row.where in each) for each in (_OURS, ("aten",)))
        share = f" ({ours / (ours + left):.0%})" if ours + left else ""
        lines = [
            f"Our kernels: {self.kernel_calls:,} calls, {_size(ours)}{share}. "
            f"Left to aten: {self.fallbacks:,} calls, {_size(left)}."
        ]
        if self.compiles or self.waited_seconds:
            lines.append(
                f"Compiled {self.compiles:,} kernels in {self.compile_seconds:.1f} s. "
                f"Calls waited {self.waited_seconds:.1f} s."
            )
        rows = [(row.op, row.where, row.calls, _size(row.bytes), row.why) for row in self.rows]
        return "\n".join([*lines, "", *table("<<>><", [("op", "where", "calls", "bytes", "why"), *rows])])


class Counter(ctypes.Structure):
    """The launcher adds to it too, without the GIL. So it is never set back."""

    _fields_: ClassVar[Any] = [("calls", ctypes.c_int64), ("bytes", ctypes.c_int64)]

    calls_at_reset = bytes_at_reset = 0

    def add(self, values: Iterable[Any] = ()) -> None:
        """One call, with these arguments and results."""
        self.calls += 1
        self.bytes += sum(map(_bytes_of, values))


def _bytes_of(value: Any) -> int:
    if isinstance(value, (list, tuple)):
        return sum(map(_bytes_of, value))
    count = value.numel() * value.dtype.itemsize if hasattr(value, "numel") else 0
    return count if type(count) is int else 0  # a symbolic size is not yet known


_counters: dict[tuple[str, str, str], Counter] = {}
_compile_times: list[float] = []
_waits: list[float] = []
_said: set[str] = set()


def counter(op: str, where: str, why: str) -> Counter:
    """The counter of one row. Plans keep theirs, so that counting a call needs no lookup."""
    return _counters.setdefault((op, where, why), Counter())


def count_fallback(op: str, why: str, arguments: Iterable[Any] = ()) -> Counter:
    """Call this before handing a call to aten: it raises where that is not allowed."""
    if not flags.allow_fallback:
        raise FallbackError(f"triton_ops.{op} has no kernel for this call ({why}), and allow_fallback is off")
    (found := counter(op, "aten", why)).add(arguments)
    return found


def count_results(counted: Counter, results: Any) -> Any:
    counted.bytes += _bytes_of(results)
    return results


def count_compile(seconds: float) -> None:
    _compile_times.append(seconds)


def _is_first(topic: str) -> bool:
    is_first = topic not in _said
    _said.add(topic)
    return is_first


@contextlib.contextmanager
def waiting(what: str) -> Iterator[None]:
    """Around a compile for which a call stands still."""
    if _is_first("waiting"):
        logging.getLogger("triton_ops").warning(
            "triton_ops is compiling %s, so the first calls take longer. Later runs find it all on disk.",
            what,
        )
    start = time.perf_counter()
    try:
        yield
    finally:
        _waits.append(time.perf_counter() - start)


def warn_once(topic: str, message: str) -> None:
    if _is_first(topic):
        warnings.warn(message, RuntimeWarning, stacklevel=2)


def report(*, reset: bool = False) -> Report:
    """What ran where and why, in this process. With `reset`, counting then starts again from zero."""
    rows = []
    for key in [key for key, each in _counters.copy().items() if each.calls > each.calls_at_reset]:
        counted = _counters[key]
        calls, size = counted.calls, counted.bytes
        rows.append(Row(*key, calls - counted.calls_at_reset))
        rows[-1].bytes = size - counted.bytes_at_reset
        if reset:
            counted.calls_at_reset, counted.bytes_at_reset = calls, size
    compiles, waits = _compile_times[:], _waits[:]
    if reset:
        del _compile_times[: len(compiles)], _waits[: len(waits)]
    rows.sort(key=lambda row: (-row.bytes, row.op, row.where, row.why))
    return Report(tuple(rows), len(compiles), sum(compiles), sum(waits))
