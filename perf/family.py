"""Time and check every pointwise and layout op against eager, and tabulate their errors."""

import argparse
import itertools
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from perf import device, render
from perf.cases import pointwise
from perf.measure import accuracy, host, models
from perf.workloads import Workload
from triton_ops import dtypes

_PAIR = device.IMPLEMENTATIONS[:2]


def workloads() -> list[Workload]:
    return [*pointwise.every_op(), *pointwise.own_op(), *models.recorded_pointwise()]


def _by_op(rows: Sequence[dict[str, Any]], layouts: Sequence[str]) -> str:
    found = {tuple(row["name"].split("/")): row for row in rows if row["name"].split("/")[0] in layouts}
    columns = list(itertools.product(layouts, ("float32", "bfloat16")))

    def cell(row: dict[str, Any] | None) -> str:
        return render.share_and_speed_up(row) if row else ""

    names = dict.fromkeys(name for _, _, name in found)
    lines = ([name, *(cell(found.get((*column, name))) for column in columns)] for name in names)
    return render.table(["op", *map(" ".join, columns)], lines)


def _error(cell: dict[str, Any]) -> str:
    worst = f"{cell['ulps']:.2f}" if cell["ulps"] < 1000 else f"{cell['ulps']:.0e}"
    return worst + (f" ({cell['lost']})" if cell["lost"] else "")


def markdown(results: render.Results) -> str:
    rows, kinds = results["workloads"], list(map(dtypes.short_name, accuracy.DTYPES))
    errors = (
        [row["name"], *(" / ".join(_error(row[kind][name]) for name in _PAIR) for kind in kinds)]
        for row in results["errors"]
    )
    parts = [
        render.heading(results, "Pointwise and layout ops", "perf.family", "pointwise-and-layout-ops")
        + f" Importing triton_ops takes {results['import_s']:.2f} s.",
        "## Each op on 256 MB: share of copy bandwidth, and speed-up over eager",
        _by_op(rows, ("dense", "transposed")),
        "## Backward passes: share of copy bandwidth, and speed-up over eager",
        _by_op(results["backward"], ("backward",)),
        "## A user's own op, and calls recorded in models, in µs",
        render.against_eager([row for row in rows if row["family"] in ("custom", "recorded")]),
        "## Worst error in units in the last place, ours / eager's",
        "In brackets: for how many samples a NaN or an infinity is wrong or missing.",
        render.table(["op", *kinds], errors),
    ]
    return "\n\n".join(parts) + "\n"


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m perf.family", description=__doc__)
    parser.add_argument("--only", metavar="REGEX", default="", help="time just these workloads")
    parser.add_argument(
        "--out", type=Path, default=Path("perf/out"), help="for pointwise.json and pointwise.md"
    )
    options = parser.parse_args()
    chosen = [workload for workload in workloads() if re.search(options.only, workload.name)]
    if not chosen:
        parser.error(f"no workload matches {options.only!r}")
    device.get_ready(options.out)
    failures = device.compile_in_parallel(chosen, _PAIR, workloads)
    if failures:
        sys.exit("\n".join(f"{name}, {who}: {why}" for (name, who), why in failures.items()))
    bandwidth = device.copy_bandwidth()
    results: render.Results = device.setting(bandwidth) | {
        "workloads": [device.measure(workload, _PAIR, bandwidth, {}) for workload in chosen],
        "backward": [] if options.only else pointwise.backward_times(bandwidth),
        "errors": [] if options.only else accuracy.worst_errors(),
        "import_s": host.import_seconds(),
    }
    render.publish(results, markdown, options.out, "pointwise")
    return device.complain(results["workloads"])


if __name__ == "__main__":
    sys.exit(main())
