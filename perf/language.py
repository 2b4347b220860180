"""Time `linear_cross_entropy` beside Liger-Kernel's, and `sample` and `filter_logits` beside a sort."""

import argparse
import functools
import math
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import triton_ops
from perf import device, render
from triton_ops.testing.timing import wall_microseconds

Loss = Callable[[Tensor, Tensor, Tensor], Tensor]

HEADS = [
    *((8192, hidden, classes) for hidden in (2048, 4096) for classes in (32000, 128256, 256000)),
    (2048, 4096, 32000),
    (32768, 2048, 128256),
    (8192, 768, 50257),
]
"""The rows, the hidden size and the vocabulary."""
FILTERS: list[dict[str, Any]] = [{"top_p": 0.9}, {"top_k": 50, "top_p": 0.9}, {"min_p": 0.05}]
VOCABULARY = 131072


def _losses() -> dict[str, Loss]:
    from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss as Liger

    plain, in_float32 = Liger(), Liger(accum_dtype=torch.float32)
    return {
        "triton_ops": triton_ops.linear_cross_entropy,
        "Liger": lambda hidden, weight, target: plain(weight, hidden, target),
        "Liger, fp32 sums": lambda hidden, weight, target: in_float32(weight, hidden, target),
        "eager": lambda hidden, weight, target: functional.cross_entropy(
            (hidden @ weight.t()).float(), target
        ),
    }


def _step(loss: Loss, hidden: Tensor, weight: Tensor, target: Tensor) -> tuple[Tensor, ...]:
    return (value := loss(hidden, weight, target)).detach(), *torch.autograd.grad(value, (hidden, weight))


@torch.no_grad()
def _exact(hidden: Tensor, weight: Tensor, target: Tensor) -> tuple[Tensor, ...]:
    """In fp64, a few rows at a time."""
    weight, losses, of_hidden = weight.double(), [], []
    of_weight = torch.zeros_like(weight)
    for rows, classes in zip(hidden.double().split(1024), target.split(1024)):
        shares = (rows @ weight.t()).softmax(1)
        at = torch.arange(len(rows), device=rows.device), classes
        losses.append(-shares[at].log())
        shares[at] -= 1
        of_hidden.append(shares @ weight)
        of_weight.addmm_(shares.t(), rows)
    return torch.cat(losses).mean(), torch.cat(of_hidden) / len(hidden), of_weight.div_(len(hidden))


def _head(rows: int, size: int, classes: int) -> dict[str, Any]:
    torch.manual_seed(0)
    hidden = torch.randn(rows, size, device="cuda", dtype=torch.bfloat16).requires_grad_()
    weight = (
        torch.randn(classes, size, device="cuda", dtype=torch.bfloat16) * 2 / size**0.5
    ).requires_grad_()
    target = (
        classes ** torch.rand(rows, device="cuda")
    ).long() - 1  # as in text, the first are the commonest
    steps = {name: functools.partial(_step, loss, hidden, weight, target) for name, loss in _losses().items()}
    exact, cells = _exact(hidden, weight, target), {}
    for (name, step), microseconds in zip(steps.items(), wall_microseconds(list(steps.values()), rounds=3)):
        errors = [((x - y).norm() / y.norm()).item() for x, y in zip(step(), exact)]
        cells[name] = {"ms": microseconds / 1000, "peak_bytes": device.peak_bytes(step), "errors": errors}
    return {"shape": [rows, size, classes], "cells": cells}


def _filtered_by_sorting(logits: Tensor, top_k: int = 0, top_p: float = 1, min_p: float = 0) -> Tensor:
    """With the ops that `transformers` uses, of which only top-p sorts."""
    if top_k:
        logits = logits.masked_fill(logits < logits.topk(top_k).values[:, -1:], -math.inf)
    if top_p < 1:
        rising, order = logits.sort()
        dropped = rising.softmax(-1).cumsum(-1) <= 1 - top_p
        logits = logits.masked_fill(dropped.scatter(1, order, dropped), -math.inf)
    if min_p:
        shares = logits.softmax(-1)
        logits = logits.masked_fill(shares < min_p * shares.amax(-1, True), -math.inf)
    return logits


def _draws(rows: int, dtype: torch.dtype, options: dict[str, Any]) -> dict[str, Any]:
    logits = torch.randn(rows, VOCABULARY, device="cuda", dtype=dtype) * 3
    calls = {
        "sample": lambda: triton_ops.sample(logits, **options),
        "eager sample": lambda: torch.multinomial(_filtered_by_sorting(logits, **options).softmax(-1), 1),
        "filter": lambda: triton_ops.filter_logits(logits, **options),
        "eager filter": lambda: _filtered_by_sorting(logits, **options),
    }
    name = ", ".join(
        [str(rows), str(dtype).removeprefix("torch."), *(f"{k}={x}" for k, x in options.items())]
    )
    return {"name": name, **dict(zip(calls, wall_microseconds(list(calls.values()))))}


def markdown(results: render.Results) -> str:
    parts = [render.heading(results, "The ends of a language model", "perf.language", "language-models")]
    if heads := results.get("heads"):
        columns = ["rows, hidden size, vocabulary", *heads[0]["cells"]]

        def table(cell: Callable[[dict[str, Any]], str]) -> str:
            rows = ([", ".join(map(str, x["shape"])), *map(cell, x["cells"].values())] for x in heads)
            return render.table(columns, rows)

        parts += [
            "## `linear_cross_entropy` in bf16, forward and backward: wall time in ms, and peak memory in MB",
            table(lambda cell: f"{cell['ms']:.1f}, {cell['peak_bytes'] / 1e6:.0f}"),
            "## Its relative errors in millionths: the loss, the hidden states' gradient, the weight's",
            table(lambda cell: ", ".join(f"{error * 1e6:.{int(error < 1e-4)}f}" for error in cell["errors"])),
        ]
    if draws := results.get("draws"):
        columns = ["rows, dtype, options", "`sample`", "eager", "`filter_logits`", "eager"]

        def pair(row: dict[str, Any], name: str) -> list[str]:
            ours, eager = row[name], row[f"eager {name}"]
            return [f"{ours:.0f} ({eager / ours:.1f}x)", f"{eager:.0f}"]

        parts += [
            f"## Sampling from {VOCABULARY:,} logits a row: wall time in µs",
            render.table(columns, ([x["name"], *pair(x, "sample"), *pair(x, "filter")] for x in draws)),
        ]
    return "\n\n".join(parts) + "\n"


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m perf.language", description=__doc__)
    parser.add_argument("--only", metavar="REGEX", default="", help='just "heads" or "draws"')
    parser.add_argument(
        "--out", type=Path, default=Path("perf/out"), help="for language.json and language.md"
    )
    options = parser.parse_args()
    device.get_ready(options.out)
    results: render.Results = device.setting(device.copy_bandwidth())
    if re.search(options.only, "draws"):
        batches = (512, torch.float32), (512, torch.bfloat16), (32, torch.float32), (1, torch.float32)
        results["draws"] = [_draws(*batch, each) for batch in batches for each in FILTERS]
    if re.search(options.only, "heads"):
        results["heads"] = [_head(*shape) for shape in HEADS]
    render.publish(results, markdown, options.out, "language")
    return 0


if __name__ == "__main__":
    sys.exit(main())
