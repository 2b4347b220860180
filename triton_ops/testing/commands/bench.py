"""The `bench` command: what recorded calls cost in eager and with our kernels."""

from collections.abc import Sequence
from typing import Any

import torch

from triton_ops import flags
from triton_ops.tables import Cells, Columns, table
from triton_ops.testing.commands.check import counter
from triton_ops.testing.commands.outcomes import identity
from triton_ops.testing.recorded.calls import first_line, printable
from triton_ops.testing.recorded.replay import Replay
from triton_ops.testing.timing import wall_microseconds

Row = dict[str, Any]

_WIDEST_TIMES = ("99999999.9", "99999999.9", "9999.99x")  # rows are printed as they are timed


def _timed(replay: Replay) -> Row:
    row = identity(replay.call)
    try:
        calls = replay.for_timing(replay.at_full_size())
        with flags.override(allow_fallback=False):
            row["ours_us"], row["eager_us"] = wall_microseconds(calls)
    except Exception as error:  # one broken call must not hide the others
        row["refused"] = first_line(error)
    return row


def _cells(row: Row) -> Cells:
    place = f"line {row['line']}:"
    if "refused" in row:
        return row["count"], "", "", "REFUSED", place, f"{row['call']}: {row['refused']}"
    eager, ours = row["eager_us"], row["ours_us"]
    return row["count"], f"{eager:.1f}", f"{ours:.1f}", f"{eager / ours:.2f}x", place, row["call"]


def run_bench(replays: Sequence[Replay]) -> list[Row]:
    covered, rows = [replay for replay in replays if not replay.not_timed], []
    heads = "", "count", "eager µs", "ours µs", "speed-up", "call", ""
    last = counter(len(covered), len(covered))
    widest = [(last, x.call.count, *_WIDEST_TIMES, f"line {x.call.line}:", "") for x in covered]
    columns = Columns("<>>>><<", [heads, *widest])
    print(columns.line(heads))
    for done, replay in enumerate(covered, 1):
        rows.append(row := _timed(replay))
        print(columns.line([counter(done, len(covered)), *_cells(row)]), flush=True)
        if "refused" not in row:
            torch.cuda.empty_cache()
    return rows


def weighted(rows: Sequence[Row]) -> dict[str, float]:
    """Milliseconds for all calls, each as often as it was recorded."""
    timed = [row for row in rows if "refused" not in row]
    return {
        "eager_ms": sum(row["count"] * row["eager_us"] for row in timed) / 1000,
        "ours_ms": sum(row["count"] * row["ours_us"] for row in timed) / 1000,
        "faster_of_each_ms": sum(row["count"] * min(row["ours_us"], row["eager_us"]) for row in timed) / 1000,
    }


def summary(rows: Sequence[Row]) -> str:
    timed = [row for row in rows if "refused" not in row]
    if not timed:
        return "\nNothing was timed."
    by_op = {op: weighted([row for row in timed if row["op"] == op]) for op in {row["op"] for row in timed}}
    ranked = sorted(by_op.items(), key=lambda item: item[1]["ours_ms"] - item[1]["eager_ms"])
    eager, ours, best = weighted(timed).values()
    cells = [("op", "eager ms", "ours ms", "saved ms")]
    for op, (theirs, mine, _) in ((op, each.values()) for op, each in ranked):
        cells.append((printable(op, 80), f"{theirs:.3f}", f"{mine:.3f}", f"{theirs - mine:.3f}"))
    return "\n".join(
        [
            "",
            *table("<>>>", cells),
            "",
            f"Weighted by their counts, the {len(timed)} timed calls take {eager:.3f} ms in eager.",
            f"With our kernels for all: {ours:.3f} ms, {eager / ours:.2f}x, {eager - ours:+.3f} ms saved.",
            f"With ours only where faster: {best:.3f} ms, {eager / best:.2f}x, {eager - best:+.3f} ms saved.",
            "The rest of the model, such as its matmuls, takes the same time either way.",
        ]
    )
