"""The `check` command: replays calls, and prints progress and a summary."""

import collections
import textwrap
import time
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from triton_ops import reporting
from triton_ops.tables import Cells, Columns
from triton_ops.testing.commands.outcomes import Outcome, totals
from triton_ops.testing.gate import EagerError
from triton_ops.testing.layouts import DEVICE
from triton_ops.testing.recorded.calls import Call, first_line, printable
from triton_ops.testing.recorded.replay import Refused, Replay
from triton_ops.testing.timing import device_microseconds

_WIDEST_TIMES = ("9999999", "9999999", "9999.99x")


class Run(NamedTuple):
    command: str
    """The one that repeats this run."""
    seed: int = 0
    max_elements: int | None = None
    thorough: bool = True


def _checked(replay: Replay, run: Run) -> Outcome:
    outcome, start = Outcome(replay.call, "passed"), time.perf_counter()
    reporting.report(reset=True)
    try:
        named = replay.fitted(run.max_elements)
        outcome.shrunk_to = replay.shown(named) if repr(named) != repr(replay.named) else ""
        outcome.gradients = replay.check(named, run.seed, run.thorough)
    except (Refused, EagerError, torch.OutOfMemoryError) as error:
        outcome.status, outcome.message = "refused", first_line(error)
    except AssertionError as error:
        outcome.status, outcome.message = "failed", first_line(error)
    except Exception as error:  # one broken call must not hide the others
        outcome.status, outcome.message = "failed", f"{type(error).__name__}: {first_line(error)}"
    if outcome.status != "passed":
        outcome.reproduce = f"{run.command} --line {replay.call.line}"
    outcome.paths = sorted({row.why for row in reporting.report().rows if row.where != "copy"})
    outcome.seconds = round(time.perf_counter() - start, 3)
    return outcome


def _device_is_lost() -> bool:
    """After an illegal access, every later call in the process fails."""
    try:
        if DEVICE == "cuda":
            torch.cuda.synchronize()
            torch.cuda.empty_cache()
    except RuntimeError:
        return True
    return False


def _speed(replay: Replay, run: Run) -> Cells:
    try:
        ours, eager = map(device_microseconds, replay.for_timing(replay.fitted(run.max_elements)))
    except (Refused, torch.OutOfMemoryError):
        return "", "", "no room"
    return f"{ours:.0f}", f"{eager:.0f}", f"{eager / ours:.2f}x"


def _result(outcome: Outcome) -> str:
    return "ok" if outcome.status == "passed" else outcome.status.upper()


class _Progress:
    """A line for each call of a file, as it ends."""

    def __init__(self, replays: Sequence[Replay]) -> None:
        self._total, self._done = len(replays), 0
        self._columns = Columns("<<<", [("REFUSED", f"line {x.call.line}:", "") for x in replays])

    def line(self, outcome: Outcome, replay: Replay) -> str:
        self._done += 1
        call = f"{outcome.call} (shrunk)" if outcome.shrunk_to and DEVICE == "cuda" else outcome.call
        cells = _result(outcome), f"line {outcome.call.line}:", call
        return f"{counter(self._done, self._total)} {self._columns.line(cells)}"


class _CaseTable:
    """A row for each built-in case. Its path is known only once it has run, so that comes last."""

    def __init__(self, replays: Sequence[Replay], run: Run) -> None:
        self._run = run
        self._timed = ("ours µs", "eager µs", "speed-up") if DEVICE == "cuda" else ()
        heads = "op", "inputs", "result", *self._timed, "path"
        widest = [
            (x.our_name, x.call.source, "REFUSED", *_WIDEST_TIMES[: len(self._timed)], "") for x in replays
        ]
        self._columns = Columns("<<<" + ">" * len(self._timed) + "<", [heads, *widest])
        print(self._columns.line(heads))

    def line(self, outcome: Outcome, replay: Replay) -> str:
        is_timed = self._timed and outcome.status == "passed"
        times = _speed(replay, self._run) if is_timed else [""] * len(self._timed)
        cells = replay.our_name, outcome.call.source, _result(outcome), *times, "; ".join(outcome.paths)
        return self._columns.line(cells)


def counter(done: int, total: int) -> str:
    return f"[{done:>{len(str(total))}}/{total}]"


def run_checks(replays: Sequence[Replay], run: Run) -> list[Outcome]:
    covered, lost = [replay for replay in replays if not replay.not_covered], False
    progress = _Progress(covered) if run.thorough else _CaseTable(covered, run)
    outcomes = []
    for replay in replays:
        if replay.not_covered:
            outcomes.append(Outcome(replay.call, "not covered", replay.not_covered))
        elif lost:
            outcomes.append(Outcome(replay.call, "refused", "not run: an earlier call left the GPU unusable"))
        else:
            outcomes.append(_checked(replay, run))
            lost = _device_is_lost()
            print(progress.line(outcomes[-1], replay), flush=True)
    return outcomes


def list_not_covered(reasons: Iterable[tuple[Call, str | None]], views: int) -> str:
    by_reason: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    for call, why in reasons:
        if why:
            by_reason[why][printable(call.op, 80)] += 1
    listed = "".join(
        f"\nNot covered ({why}):\n"
        + textwrap.fill(
            ", ".join(f"{op}({lines})" if lines > 1 else op for op, lines in sorted(ops.items())),
            110,
            initial_indent="    ",
            subsequent_indent="    ",
        )
        + "\n"
        for why, ops in by_reason.items()
    )
    return f"{listed}\n{views} view(s) move no data, and are left out.\n" if views else listed


def summary(outcomes: Sequence[Outcome]) -> str:
    lines = []
    for each in outcomes:
        if each.status in ("failed", "refused"):
            source = f" ({printable(each.call.source, 200)})" if each.call.source else ""
            lines += ["", f"{each.status.upper()} line {each.call.line}{source}: {each.call}"]
            details = [each.shrunk_to and f"shrunk to {each.shrunk_to}", each.message]
            details.append(each.reproduce and f"reproduce: {each.reproduce}")
            lines += [f"    {detail}" for detail in details if detail]
    counts = totals(outcomes)
    shown = [
        f"{count} {status}" for status, count in counts.items() if count or status in ("passed", "failed")
    ]
    lines.append("")
    if shrunk := sum(bool(each.shrunk_to) for each in outcomes):
        lines.append(f"{shrunk} call(s) were checked on shrunk shapes.")
    if not counts["passed"] and not counts["failed"]:
        lines.append("Nothing was checked.")
    return "\n".join([*lines, ", ".join(shown)])
