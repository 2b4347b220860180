"""Time whole steps of unmodified models: in eager, under `enable()`, torch.compile and our backend."""

import argparse
import os
import re
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch

from perf import charts, device, render
from perf.cases import models, other_models
from perf.measure import calls, steps
from perf.measure.steps import MODELS, Row

# `generate` breaks the graph at every token.
_COMPILED = [each.__name__ for each in models.FIXED if each is not models.decode]
_HEADS = {"enable": "`enable()`", "compile": "torch.compile", "backend": '`backend="triton_ops"`'}

_FIRST_STEP = """
import sys, time, torch
from perf.cases import models
step = models.llama()
torch.cuda.synchronize()
start = time.perf_counter()
if sys.argv[1] == "enable":
    import triton_ops
    triton_ops.enable()
step()
torch.cuda.synchronize()
print(time.perf_counter() - start)
if sys.argv[1] == "enable":
    triton_ops.testing.finish_compiling()
"""


def _first_steps() -> dict[str, float]:
    """Of llama, each in a new process, the import included."""
    with tempfile.TemporaryDirectory() as folder:
        command, environment = [sys.executable, "-c", _FIRST_STEP], os.environ | {"TRITON_CACHE_DIR": folder}
        ways = {"cold": "enable", "eager": "eager", "warm": "enable"}
        return {
            name: float(subprocess.check_output([*command, way], env=environment))
            for name, way in ways.items()
        }


def _speed_ups(row: Row) -> dict[str, float]:
    return {way: row["ms"]["eager"] / ms for way, ms in row["ms"].items()}


def _cell(row: Row, way: str) -> str:
    if way in row["ms"]:
        return f"{_speed_ups(row)[way]:.2f}x ({row['first'][way]:.0f} s)"
    return "fails" if way in row["failed"] else ""


def _means(title: str, rows: Sequence[Row], ways: Sequence[str]) -> list[str]:
    """For the ways that ran all these steps."""
    found = [[_speed_ups(row).get(way, 0) for row in rows] for way in ways]
    return [
        title,
        "",
        *(f"{statistics.geometric_mean(each):.2f}x" if all(each) else "" for each in found),
        "",
    ]


def _step_table(rows: Sequence[Row]) -> str:
    ways = [way for way in _HEADS if any(_cell(row, way) for row in rows)]
    lines = [
        [
            x["name"],
            f"{x['ms']['eager']:.1f} ms ({x['first']['eager']:.0f} s)",
            *(_cell(x, way) for way in ways),
            ""
            if x["changing"]
            else " / ".join(f"{x['peak_bytes'][way] / 1e9:.1f}" for way in ("eager", "enable")),
        ]
        for x in rows
    ]
    fixed = [x for x in rows if not x["changing"]]
    shared = [x for x in fixed if all(way in x["ms"] for way in ways)]
    means = [_means("geometric mean", fixed, ways)] if fixed[1:] else []
    if shared[1:] and shared != fixed:
        means.append(_means(f"the same, of the {len(shared)} that all ran", shared, ways))
    lines[len(fixed) : len(fixed)] = means
    return render.table(
        ["step", "eager", *(_HEADS[way] for way in ways), "peak GB, eager / `enable()`"], lines
    )


def markdown(results: render.Results) -> str:
    def beside(base: float, ours: float) -> str:
        return f"{ours:.1f} ({ours / base:.2f}x)"

    parts = [render.heading(results, "Model steps", "perf.steps", "model-steps")]
    titles = "Speed-up over eager, and the time to the first step", "The same for other models"
    for title, group in zip(titles, (models, other_models)):
        if rows := [x for x in results.get("steps", ()) if x["name"] in group.MODELS]:
            parts += [f"## {title}", _step_table(rows)]
    if first := results.get("first"):
        heads = ["eager", "`enable()`, empty cache", "`enable()`, filled cache"]
        cells = [f"{first[name]:.1f}" for name in ("eager", "cold", "warm")]
        parts += ["## The first step of llama in a new process, in s", render.table(heads, [cells])]
    if timed := results.get("calls"):
        heads = ["call", "eager", "routed", "left to aten, extra", "`triton_ops.NAME`"]
        lines = (
            [
                x["name"],
                f"{(base := x['eager']):.1f}",
                beside(base, x["routed"]),
                f"{x['left'] - base:.1f}",
                beside(base, x["direct"]),
            ]
            for x in timed
        )
        parts += ["## Host time of a call in µs", render.table(heads, lines)]
    return "\n\n".join(parts) + "\n"


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m perf.steps", description=__doc__)
    parser.add_argument("--only", metavar="REGEX", default="", help='just these models, "first" or "calls"')
    parser.add_argument("--no-compile", action="store_true", help="leave out both backends of torch.compile")
    parser.add_argument("--out", type=Path, default=Path("perf/out"), help="for steps.json, .md and .png")
    options = parser.parse_args()
    if not (names := [name for name in (*MODELS, "first", "calls") if re.search(options.only, name)]):
        parser.error(f"nothing matches {options.only!r}")
    device.get_ready(options.out)
    results: render.Results = device.setting(device.copy_bandwidth())
    torch.cuda.empty_cache()
    if chosen := [name for name in names if name in MODELS]:
        results["steps"] = steps.measure(chosen, () if options.no_compile else _COMPILED)
    if "first" in names:
        results["first"] = _first_steps()
    if "calls" in names:
        results["calls"] = calls.host_microseconds()
    render.publish(results, markdown, options.out, "steps")
    if rows := [x for x in results.get("steps", ()) if x["name"] in models.MODELS]:
        speed_ups, first = {x["name"]: _speed_ups(x) for x in rows}, {x["name"]: x["first"] for x in rows}
        charts.steps(speed_ups, first, results["device"], options.out / "steps.png")
    return int(len(results.get("steps", ())) < len(chosen))


if __name__ == "__main__":
    sys.exit(main())
