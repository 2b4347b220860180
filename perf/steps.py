"""Time whole steps of unmodified models with and without routing, and the backend against Inductor."""

import argparse
import contextlib
import functools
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
from perf.cases import architectures
from triton_ops.routing import api as routing
from triton_ops.routing.inductor import backend
from triton_ops.testing.timing import run_microseconds

Step = Callable[[], object]
Way = tuple[Step, Callable[[], contextlib.AbstractContextManager[Any]]]

_ROUNDS, _ROUND_SECONDS = 7, 0.05
_STEPS = (*architectures.ARCHITECTURES, "sampling", "decode")
_GRAPHED = ("Swin", "ConvNeXt", "Llama")  # those that the host limits, or nearly


def _step(name: str) -> Step:
    if name == "sampling":
        return functools.partial(architectures.sampling_step, torch.randn(256, 128256, device="cuda"))
    model, batch = architectures.build(
        "Llama" if name == "decode" else name, "cuda", tiny=False, dtype=torch.bfloat16
    )
    if name == "decode":
        return architectures.decode_step(model, batch["input_ids"][:1, :512])
    return functools.partial(architectures.training_step, model, batch)


def _milliseconds(ways: Sequence[Way]) -> list[float]:
    """The median wall time of a step in each way. They take turns."""

    def run(way: Way, repeats: int) -> float:
        step, setting = way
        with setting():
            step()
            return run_microseconds(step, repeats) / 1e6

    repeats = max(2, int(_ROUND_SECONDS / max(run(way, 1) for way in ways)))
    rounds = [[run(way, repeats) for way in ways] for _ in range(_ROUNDS)]
    return [1000 * statistics.median(times) for times in zip(*rounds)]


def _routed(name: str) -> dict[str, Any]:
    step = _step(name)
    choice = triton_ops.enable_for(step, verbose=False)
    tuned = routing.in_force()
    triton_ops.disable()
    settings = (contextlib.nullcontext, triton_ops.enabled, functools.partial(routing.applied, tuned))
    times = _milliseconds([(step, setting) for setting in settings])
    return {"name": name, **dict(zip(("eager", "enable", "enable_for"), times)), "choice": str(choice)}


def _captured(step: Step) -> Step:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        step()
    with torch.cuda.graph(graph):
        step()
    return graph.replay


def _graphed(name: str) -> dict[str, Any]:
    step = _step(name)
    replays = [_captured(step)]
    with triton_ops.enabled():
        replays.append(_captured(step))
    eager, ours = _milliseconds([(replay, contextlib.nullcontext) for replay in replays])
    return {"name": name, "eager": eager, "enable": ours}


def _scan(x: Tensor) -> Tensor:
    return (x * x).cumsum(0).sqrt()


def _router(logits: Tensor) -> tuple[Tensor, Tensor]:
    weights, experts = logits.softmax(-1).topk(8)
    return weights / weights.sum(-1, keepdim=True), experts


def _block(x: Tensor, w: Tensor) -> Tensor:
    return x + torch.nn.functional.gelu(torch.nn.functional.layer_norm(x, x.shape[-1:]) @ w)


_FUNCTIONS: dict[str, tuple[Callable[..., Any], Sequence[Sequence[int]]]] = {
    "a long scan, 2e8": (lambda x: x.cumsum(0), [[200_000_000]]),
    "a scan down 8192 columns, between pointwise ops": (_scan, [[8192, 8192]]),
    "a router's top 8 of 256": (_router, [[262144, 256]]),
    "short scans, which stay Inductor's": (_scan, [[256, 262144]]),
    "a norm, a matmul and a residual": (_block, [[16384, 1024], [1024, 1024]]),
}


def _compiled_steps(name: str) -> list[Step]:
    function, shapes = _FUNCTIONS[name]
    args = [torch.randn(shape, device="cuda") for shape in shapes]
    return [
        functools.partial(torch.compile(function, backend=each, dynamic=False), *args)
        for each in ("inductor", backend)
    ]


def _compiled(name: str) -> dict[str, Any]:
    torch.compiler.reset()
    inductor, ours = _milliseconds([(step, contextlib.nullcontext) for step in _compiled_steps(name)])
    return {"name": name, "inductor": inductor, "ours": ours}


def _fill_caches(name: str) -> None:
    device.compile_beside_others()
    with triton_ops.enabled(), contextlib.suppress(torch.OutOfMemoryError):  # the processes share the GPU
        for step in _compiled_steps(name) if name in _FUNCTIONS else [_step(name)]:
            step()


def markdown(results: render.Results) -> str:
    def beside(base: float, ours: float) -> str:
        return f"{ours:.2f} ({base / ours:.2f}x)"

    routed = (
        [x["name"], f"{x['eager']:.2f}", *(beside(x["eager"], x[way]) for way in ("enable", "enable_for"))]
        for x in results["routed"]
    )
    graphed = ([x["name"], f"{x['eager']:.2f}", beside(x["eager"], x["enable"])] for x in results["graphed"])
    compiled = (
        [x["name"], f"{x['inductor']:.2f}", beside(x["inductor"], x["ours"])] for x in results["compiled"]
    )
    parts = [
        render.heading(results, "Model steps", "perf.steps", "model-steps")
        + f" transformers {architectures.transformers.__version__}.",
        "## Wall time of a step in ms",
        render.table(["step", "eager", "`enable()`", "`enable_for(step)`"], routed),
        "## Wall time of a step in a CUDA graph, in ms",
        render.table(["step", "eager", "`enable()`"], graphed),
        "## Wall time of a compiled function in ms",
        render.table(["function", "Inductor", '`backend="triton_ops"`'], compiled),
    ]
    return "\n\n".join(parts) + "\n"


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m perf.steps", description=__doc__)
    parser.add_argument("--only", metavar="REGEX", default="", help="time just these")
    parser.add_argument("--out", type=Path, default=Path("perf/out"), help="for steps.json and steps.md")
    options = parser.parse_args()
    names = [name for name in (*_STEPS, *_FUNCTIONS) if re.search(options.only, name)]
    if not names:
        parser.error(f"no step matches {options.only!r}")
    device.get_ready(options.out)
    with ProcessPoolExecutor(len(names), multiprocessing.get_context("spawn")) as pool:
        list(pool.map(_fill_caches, names))
    results: render.Results = device.setting(device.copy_bandwidth())
    kinds = ("routed", _routed, _STEPS), ("compiled", _compiled, _FUNCTIONS), ("graphed", _graphed, _GRAPHED)
    for kind, measure, its_names in kinds:
        results[kind] = []
        for name in (name for name in names if name in its_names):
            torch.cuda.empty_cache()
            results[kind].append(row := measure(name))
            print(*row.values(), flush=True)
    render.publish(results, markdown, options.out, "steps")
    return 0


if __name__ == "__main__":
    sys.exit(main())
