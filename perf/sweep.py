"""Check and time random calls of every family against eager, and list the worst."""

import argparse
import contextlib
import dataclasses
import functools
import itertools
import json
import math
import multiprocessing
import re
import statistics
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import triton_ops
from perf import device, render
from perf.cases import random_calls
from perf.cases.random_calls import Case, layout_bytes, name_of
from triton_ops.library.op import layout_of
from triton_ops.runtime.native import encode
from triton_ops.runtime.plan import Plan, Run
from triton_ops.testing.compare import tensors_in
from triton_ops.testing.gate import Trial
from triton_ops.testing.layouts import DEVICE, GUARD, distinct_shape
from triton_ops.testing.recorded.calls import Call, TensorSpec, map_specs, specs_in
from triton_ops.testing.recorded.replay import Replay
from triton_ops.testing.timing import device_microseconds, run_microseconds

Row = dict[str, Any]

_LARGEST_SCALED = 200 << 20
_SLOW_MICROSECONDS = 10_000  # one such call is measure enough
_REPEATS = 7
_LISTED = 8
_ROUNDING = 4 << 20  # the allocator's, of the outputs and the scratch


def _bytes(tensors: Any) -> int:
    return sum(
        layout_bytes(layout_of(x), x.dtype) for x in {x.data_ptr(): x for x in tensors_in(tensors)}.values()
    )


def _blank(spec: TensorSpec) -> Tensor:
    return spec.view.within(torch.zeros(spec.view.end + 2 * GUARD, dtype=spec.dtype, device=DEVICE))


def _pass(function: Callable[..., Any], args: Sequence[Any], backward: bool) -> tuple[Callable[[], Any], int]:
    """The pass to time, and the bytes that it must read: backward, the gradient and what was saved."""
    if not backward:
        return functools.partial(function, *args), _bytes(args)
    leaves, saved = [x.requires_grad_() for x in tensors_in(args) if x.is_floating_point()], list[Tensor]()

    def keep(x: Tensor) -> Tensor:
        saved.append(x := x.detach())
        return x

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda x: x):
        result = tensors_in(function(*args))[0]
    g = torch.ones_like(result)
    return functools.partial(torch.autograd.grad, result, leaves, g, retain_graph=True), _bytes([g, saved])


def _run_blank(call: Call, backward: bool, is_routed: bool) -> None:
    replay = Replay(call)
    with triton_ops.enabled() if is_routed else contextlib.nullcontext():
        _pass(replay.functions[is_routed], map_specs(_blank, _arguments(replay)), backward)[0]()
    triton_ops.testing.finish_compiling()


def _arguments(replay: Replay) -> list[Any]:
    return list(replay.named.values())[: len(replay.call.args)]


def _is_scaled(case: Case) -> bool:
    return sum(x.numel * x.dtype.itemsize for x in specs_in(case.call.args)) <= _LARGEST_SCALED // 2


def _fill_caches(case: Case) -> None:
    """In a process of its own, which builds kernels but launches none, so as to leave the GPU free."""
    whole = encode.replaying

    def without_launches(call: Any, plan: Plan, *rest: Any) -> bytes:
        steps = tuple(step for step in plan.steps if not isinstance(step, Run))
        return whole(call, dataclasses.replace(plan, steps=steps), *rest)

    encode.replaying = without_launches  # type: ignore[assignment]
    ways = [
        (case.call, False),
        *[(case.larger, False)] * _is_scaled(case),
        *[(case.call, True)] * case.backward,
    ]
    for call, is_routed in ways:
        with contextlib.suppress(
            Exception
        ):  # it will show again, or the processes ran out of memory together
            _run_blank(call, case.backward, is_routed)
    torch.cuda.empty_cache()


def _microseconds(call: Callable[[], object]) -> float:
    for _ in range(2):  # the first may compile
        if (microseconds := run_microseconds(call, 1)) < _SLOW_MICROSECONDS:
            return device_microseconds(call, _REPEATS)
    return microseconds


def _documented_scratch(call: Call, read: int, written: int) -> float:
    """As in docs/reference/ops.md."""
    name, (x, *others) = name_of(call), specs_in(call.args)
    if name in ("scatter_add", "index_add", "index_put", "scatter_reduce"):
        index, terms = others
        by_atomics = (4 * x.numel if x.dtype.itemsize < 4 else 0) + x.numel / 8
        distinct = math.prod(distinct_shape(*index.view[:2]))
        slots = x.numel * distinct / terms.numel
        by_sorting = 30 * distinct + 4 * slots + terms.numel * (1 if x.dtype.itemsize == 8 else 0.5)
        return max(by_atomics, by_sorting if distinct < terms.numel else 0)  # single terms are not sorted
    if "bicubic" in name:
        return max(read, written) * max(1, 4 // x.dtype.itemsize)
    if name in ("masked_select", "nonzero"):
        return x.numel / 4
    return 0.02 * read + (2 * written + read / 8 if name == "topk" else 0)


def _problem(replay: Replay, backward: bool) -> str | None:
    named = replay.fitted(None)
    trial = Trial(replay.subject(named), *replay.made(named, 0, "plain"))
    try:
        trial.check_gradients({}) if backward else trial.check_values({})
    except AssertionError as error:
        return str(error)
    return None


def _routed(function: Callable[..., Any], args: Sequence[Any], backward: bool) -> Row | None:
    """torch's own call under `enable()`. None if all of that is left to aten."""
    with triton_ops.enabled():
        (run := _pass(function, args, backward)[0])()
        triton_ops.testing.finish_compiling()
        triton_ops.report(reset=True)
        microseconds = _microseconds(run)
    return {"us": microseconds} if triton_ops.report().kernel_calls else None


def _times(case: Case, call: Call, bandwidth: float, with_eager: bool) -> Row:
    replay = Replay(call)
    args = replay.made(replay.named, 0, "plain")[0]
    ours, eager = replay.functions
    run, read = _pass(ours, args, case.backward)
    written = _bytes(run())
    read -= written if name_of(call) == "copy_" else 0
    row = {"floor_us": (read + written) / bandwidth, "ours": {"us": _microseconds(run)}}
    scratch = device.peak_bytes(run) - (0 if name_of(call).endswith("_") else written)
    row["excess_bytes"] = max(0, scratch - _ROUNDING - _documented_scratch(call, read, written))
    if with_eager:
        row["eager"] = {"us": _microseconds(_pass(eager, args, case.backward)[0])}
        if replay.mapping:
            row["routed"] = _routed(eager, args, case.backward)
    return row


def _measure(case: Case, bandwidth: float) -> Row:
    row: Row = {"name": str(case.call) + (", backward" if case.backward else ""), "family": case.family}
    row |= {"line": case.call.line, "backward": case.backward}
    try:
        row |= _times(case, case.call, bandwidth, with_eager=True)
        if _is_scaled(case):
            larger = _times(case, case.larger, bandwidth, with_eager=False)
            row["tenfold"] = 10 * (render.share(row, "ours") or 0) / (render.share(larger, "ours") or 1)
        row["ours"]["wrong"] = _problem(Replay(case.call), case.backward)
    except Exception as error:
        row["ours"] = {"failed": f"{type(error).__name__}: {error}"[:300]}
    return row


def _ratio(row: Row, way: str = "ours") -> float:
    return float(row["eager"]["us"] / row[way]["us"])


def _share(row: Row) -> float:
    return render.share(row, "ours") or 0


def _summary(rows: Sequence[Row]) -> list[object]:
    ratios = list(map(_ratio, rows))
    means = (
        statistics.geometric_mean(row["floor_us"] / row[way]["us"] for row in rows)
        for way in ("ours", "eager")
    )
    routed = [_ratio(row, "routed") for row in rows if row.get("routed")]
    losses = (
        f"{sum(x < 1 / 1.05 for x in each)} of {len(each)}, {min(each):.2f}x" if each else ""
        for each in (ratios, routed)
    )
    return [len(rows), *(f"{mean:.0%}" for mean in means), *losses]


def markdown(results: render.Results) -> str:
    everything = results["calls"]
    rows = [row for row in everything if "us" in row["ours"]]
    groups = {name: [row for row in rows if row["family"] == name] for name in random_calls.FAMILIES}
    groups |= {
        name: [x for x in rows if x["backward"] == k] for k, name in enumerate(("forward", "backward"))
    }
    wrong = sum(bool(row["ours"].get("failed") or row["ours"]["wrong"]) for row in everything)
    scaled = [row["tenfold"] for row in rows if "tenfold" in row]
    excess = sum(bool(row["excess_bytes"]) for row in rows if not row["backward"])
    header = [
        "calls",
        "count",
        "our share of copy bandwidth",
        "eager's",
        "over 5% slower than eager, and the worst",
        "the same under `enable()`",
    ]
    parts = [
        render.heading(results, "Random calls", "perf.sweep", "random-calls") + f" Seed {results['seed']}.",
        f"{wrong} of {len(everything)} calls failed or were wrong. {excess} forward calls took more memory "
        f"than documented. Ten times the size took over 11 times as long in {sum(x > 11 for x in scaled)} of "
        f"{len(scaled)} calls, and at worst {max(scaled, default=0):.1f} times.",
        render.table(
            header, ([name, *_summary(its)] for name, its in (groups | {"all": rows}).items() if its)
        ),
    ]
    lists: dict[str, list[Row]] = {
        "share of copy bandwidth": sorted(rows, key=_share),
        "speed-up over eager": sorted(rows, key=_ratio),
        "speed-up under `enable()`": sorted(
            (x for x in rows if x.get("routed")), key=lambda x: _ratio(x, "routed")
        ),
        "time at ten times the size": sorted(rows, key=lambda x: -x.get("tenfold", 0)),
    }
    for title, ranked in lists.items():
        worst = (
            [
                x["line"],
                f"`{x['name']}`",
                f"{_share(x):.0%}",
                *(f"{_ratio(x, way):.2f}x" if x.get(way) else "" for way in ("ours", "routed")),
                f"{x['tenfold']:.1f}" if "tenfold" in x else "",
            ]
            for x in ranked[:_LISTED]
        )
        heads = ["line", "call", "share", "speed-up", "under `enable()`", "tenfold"]
        parts += [f"## The worst by {title}", render.table(heads, worst)]
    return "\n\n".join(parts) + "\n"


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m perf.sweep", description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--calls", type=int, default=400)
    parser.add_argument(
        "--only", metavar="REGEX", default="", help="of those, just the ones whose op matches"
    )
    parser.add_argument(
        "--out", type=Path, default=Path("perf/out"), help="for sweep.json, .md and calls.jsonl"
    )
    options = parser.parse_args()
    drawn = list(itertools.islice(random_calls.cases(options.seed), options.calls))
    cases = [case for case in drawn if re.search(options.only, case.call.op)]
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("fork")) as pool:
        filled = pool.map(_fill_caches, cases)
        device.get_ready(options.out)  # only now: a process that has asked for the GPU cannot fork
        list(filled)
    (options.out / "calls.jsonl").write_text("".join(case.call.to_json() + "\n" for case in drawn))
    bandwidth = device.copy_bandwidth()
    results: render.Results = device.setting(bandwidth) | {"seed": options.seed, "calls": []}
    for case in cases:
        results["calls"].append(row := _measure(case, bandwidth))
        print(json.dumps(row), flush=True)
    render.publish(results, markdown, options.out, "sweep")
    return device.complain(results["calls"])


if __name__ == "__main__":
    sys.exit(main())
