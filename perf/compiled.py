"""Time the compile backend against Inductor."""

import argparse
import functools
import multiprocessing
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from perf import device, render
from triton_ops.routing.inductor import backend
from triton_ops.testing.timing import wall_microseconds

Step = Callable[[], object]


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


def _measure(name: str) -> dict[str, Any]:
    torch.compiler.reset()
    inductor, ours = wall_microseconds(_compiled_steps(name), rounds=7)
    return {"name": name, "inductor": inductor / 1000, "ours": ours / 1000}


def _fill_caches(name: str) -> None:
    device.compile_beside_others()
    for step in _compiled_steps(name):
        step()


def markdown(results: render.Results) -> str:
    rows = (
        [x["name"], f"{x['inductor']:.2f}", f"{x['ours']:.2f} ({x['inductor'] / x['ours']:.2f}x)"]
        for x in results["compiled"]
    )
    parts = [
        render.heading(results, "The compile backend", "perf.compiled", "the-compile-backend"),
        "## Wall time of a compiled function in ms",
        render.table(["function", "Inductor", '`backend="triton_ops"`'], rows),
    ]
    return "\n\n".join(parts) + "\n"


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m perf.compiled", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("perf/out"), help="for compiled.json and .md")
    out = parser.parse_args().out
    device.get_ready(out)
    with ProcessPoolExecutor(len(_FUNCTIONS), multiprocessing.get_context("spawn")) as pool:
        list(pool.map(_fill_caches, _FUNCTIONS))
    results = device.setting(device.copy_bandwidth()) | {"compiled": list(map(_measure, _FUNCTIONS))}
    render.publish(results, markdown, out, "compiled")
    return 0


if __name__ == "__main__":
    sys.exit(main())
