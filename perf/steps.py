"""Time whole steps of unmodified models, their first steps, and single calls, with and without `enable()`."""

import argparse
import contextlib
import multiprocessing
import os
import re
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch

import triton_ops
from perf import device, render
from perf.cases import models, other_models
from perf.measure import calls
from triton_ops.runtime import cache
from triton_ops.testing.timing import run_microseconds

MODELS = models.MODELS | other_models.MODELS
_ROUNDS, _ROUND_SECONDS = 5, 0.15
_UNTIMED, _TIMED = 15, 15  # steps of a model whose shapes keep changing
_GIGABYTES_FOR_A_MODEL = 32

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


def _fixed(name: str) -> tuple[float, float, list[int]]:
    """The median wall time of a step, in eager and routed, and their peak memory. The two take turns."""
    step = MODELS[name]()

    def run(setting: Any, repeats: int) -> float:
        with setting():
            step()
            triton_ops.testing.finish_compiling()
            return run_microseconds(step, repeats) / 1000

    settings = contextlib.nullcontext, triton_ops.enabled
    repeats = max(2, int(1000 * _ROUND_SECONDS / min(run(setting, 1) for setting in settings)))
    triton_ops.report(reset=True)
    eager, ours = map(
        statistics.median, zip(*([run(each, repeats) for each in settings] for _ in range(_ROUNDS)))
    )
    peaks = []
    for setting in settings:
        torch.cuda.reset_peak_memory_stats()
        run(setting, 1)
        peaks.append(torch.cuda.max_memory_allocated())
    return eager, ours, peaks


def _changing(name: str) -> tuple[float, float]:
    """The mean, so that planning counts. Each step meets its shapes for the first time."""
    first = MODELS[name]()
    for _ in range(_UNTIMED + _TIMED):  # eager's attention is slow on a shape that it has not seen
        first()
    del first
    eager, ours, times = MODELS[name](), MODELS[name](), []
    for _ in range(_UNTIMED + _TIMED):
        times.append([run_microseconds(eager, 1) / 1000])
        with triton_ops.enabled():
            times[-1].append(run_microseconds(ours, 1) / 1000)
        triton_ops.testing.finish_compiling()
    return statistics.mean(x for x, _ in times[_UNTIMED:]), statistics.mean(x for _, x in times[_UNTIMED:])


def _measure(name: str, room: Any, quiet: Any, warmed: Any) -> dict[str, Any]:
    """Processes compile side by side, as many as there is `room` for, and then time in turn."""
    is_changing = MODELS[name] in models.CHANGING
    try:
        with room:
            step = MODELS[name]()
            with triton_ops.enabled():
                for _ in range(_UNTIMED + _TIMED if is_changing else 1):
                    step()
            del step
            torch.cuda.empty_cache()
        triton_ops.testing.finish_compiling()
    finally:
        warmed.wait()
    cache.clear()
    with quiet:
        eager, ours, peaks = (*_changing(name), []) if is_changing else _fixed(name)
        torch.cuda.empty_cache()
    report = triton_ops.report()
    print(name, f"{eager:.1f} ms, {eager / ours:.2f}x", flush=True)
    times = {"eager": eager, "enable": ours}
    return {"name": name, **times, "peak_bytes": peaks, "changing": is_changing, "report": str(report)}


def _steps(names: list[str]) -> list[dict[str, Any]]:
    context = multiprocessing.get_context("spawn")
    at_once = max(1, torch.cuda.get_device_properties(0).total_memory // (_GIGABYTES_FOR_A_MODEL << 30))
    with context.Manager() as manager, ProcessPoolExecutor(len(names), context) as pool:
        shared = manager.Semaphore(at_once), manager.Lock(), manager.Barrier(len(names))
        jobs = {name: pool.submit(_measure, name, *shared) for name in names}
    for name, job in jobs.items():
        if error := job.exception():
            print(f"{name} failed: {error!r}", file=sys.stderr)
    return [job.result() for job in jobs.values() if not job.exception()]


def _first_steps() -> dict[str, float]:
    """Of llama, each in a new process, the import included."""
    with tempfile.TemporaryDirectory() as folder:
        command, environment = [sys.executable, "-c", _FIRST_STEP], os.environ | {"TRITON_CACHE_DIR": folder}
        ways = {"cold": "enable", "eager": "eager", "warm": "enable"}
        return {
            name: float(subprocess.check_output([*command, way], env=environment))
            for name, way in ways.items()
        }


def _step_table(steps: list[dict[str, Any]]) -> str:
    rows = [
        [
            x["name"],
            f"{x['eager']:.1f}",
            f"{x['enable']:.1f}",
            f"{x['eager'] / x['enable']:.2f}x",
            " / ".join(f"{peak / 1e9:.1f}" for peak in x["peak_bytes"]),
        ]
        for x in steps
    ]
    if fixed := [x["eager"] / x["enable"] for x in steps if not x["changing"]]:
        rows.insert(len(fixed), ["geometric mean", "", "", f"{statistics.geometric_mean(fixed):.2f}x", ""])
    return render.table(["step", "eager", "`enable()`", "speed-up", "peak GB, eager / `enable()`"], rows)


def markdown(results: render.Results) -> str:
    def beside(base: float, ours: float) -> str:
        return f"{ours:.1f} ({ours / base:.2f}x)"

    parts = [render.heading(results, "Model steps", "perf.steps", "model-steps")]
    for title, group in (("Wall time of a step in ms", models), ("The same for other models", other_models)):
        if steps := [x for x in results.get("steps", ()) if x["name"] in group.MODELS]:
            parts += [f"## {title}", _step_table(steps)]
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
    parser.add_argument("--out", type=Path, default=Path("perf/out"), help="for steps.json and steps.md")
    options = parser.parse_args()
    if not (names := [name for name in (*MODELS, "first", "calls") if re.search(options.only, name)]):
        parser.error(f"nothing matches {options.only!r}")
    device.get_ready(options.out)
    results: render.Results = device.setting(device.copy_bandwidth())
    torch.cuda.empty_cache()
    if steps := [name for name in names if name in MODELS]:
        results["steps"] = _steps(steps)
    if "first" in names:
        results["first"] = _first_steps()
    if "calls" in names:
        results["calls"] = calls.host_microseconds()
    render.publish(results, markdown, options.out, "steps")
    return int(len(results.get("steps", ())) < len(steps))


if __name__ == "__main__":
    sys.exit(main())
