"""Time the fused ops beside Liger-Kernel and torch.compile, a user's `rowwise` op, and examples/llama.py."""

import argparse
import functools
import itertools
import multiprocessing
import re
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import triton_ops
from examples import llama
from perf import device, render
from perf.cases import fused, models
from triton_ops.library.overloads import as_tensors
from triton_ops.testing.timing import device_microseconds, wall_microseconds

SIZES, ROWS = (768, 4096, 16384), (1, 2048, 32768)
Case = tuple[str, int, int]


def _passes(function: Callable[..., Any], operands: Sequence[Tensor]) -> list[Callable[[], Any]]:
    """Forward, forward and backward, and backward alone."""
    leaves, kept = [x for x in operands if x.requires_grad], function(*operands)
    incoming = [torch.randn_like(y) for y in as_tensors(kept)]
    return [
        lambda: function(*operands),
        lambda: torch.autograd.grad(function(*operands), leaves, incoming),
        lambda: torch.autograd.grad(kept, leaves, incoming, retain_graph=True),
    ]


def _ways(case: Case, peers: bool) -> dict[str, list[Callable[[], Any]]]:
    fusion = fused.FUSIONS[case[0]]
    functions: dict[str, Any] = {"triton_ops": fusion.ours}
    if peers:
        torch.compiler.reset()
        compiled = torch.compile(lambda *operands: fusion.plain(*operands), fullgraph=True, dynamic=False)
        functions |= {"Liger": fusion.liger, "torch.compile": compiled}
    return {name: _passes(f, fusion.make(*case[1:])) for name, f in functions.items() if f}


def _fill_caches(case: Case, peers: bool) -> None:
    device.compile_beside_others()
    for passes in _ways(case, peers).values():
        passes[1]()
    del passes
    torch.cuda.empty_cache()


def _shares(case: Case, passes: Sequence[Callable[[], Any]], bandwidth: float) -> list[float]:
    fusion = fused.FUSIONS[case[0]]
    operands, results = fusion.make(*case[1:]), as_tensors(passes[0]())
    read, written, first = sum(x.nbytes for x in operands), sum(y.nbytes for y in results), operands[0].nbytes
    floors = read + written, written + read + (fusion.saved - fusion.shares_a_gradient) * first
    return [floor / bandwidth / device_microseconds(call, 9) for floor, call in zip(floors, passes[::2])]


def _measure(case: Case, peers: bool, bandwidth: float) -> dict[str, Any]:
    ways = _ways(case, peers)
    row: dict[str, Any] = {"case": case}
    if case[1] == ROWS[-1]:
        row["shares"] = _shares(case, ways["triton_ops"], bandwidth)
    for k, name in enumerate(("forward", "both")):
        row[name] = dict(zip(ways, wall_microseconds([passes[k] for passes in ways.values()], rounds=3)))
    return row


def _rowwise(rows: int, size: int) -> dict[str, Any]:
    operands = fused.operands(1, 1, rows, size)
    ours = _passes(lambda x, weight: triton_ops.rms_norm(x, size, weight, fused.EPS), operands)
    users = _passes(lambda x, weight: fused.users_rms_norm(x, weight, fused.EPS), operands)
    times = [[device_microseconds(each[k]) for each in (users, ours)] for k in (0, 2)]
    return {"case": [rows, size], "times": [*times, wall_microseconds([users[1], ours[1]])]}


def _llama_steps() -> list[dict[str, Any]]:
    from liger_kernel.transformers import apply_liger_kernel_to_llama

    sizes, ids = {"num_hidden_layers": 4, **models.LLAMA}, models.tokens(models.LLAMA["vocab_size"], 4, 2048)

    def build(name: str) -> models.Step:
        torch.manual_seed(0)
        model = models.pretrained_shape("LlamaForCausalLM", tie_word_embeddings=True, **sizes).bfloat16()
        if name != "examples/llama.py":
            return models.train(model, lambda: model(ids, labels=ids, use_cache=False).loss, autocast=False)
        with torch.device("cuda"):
            ours = llama.Llama(llama.Config(**sizes)).bfloat16()
        ours.load_state_dict(model.model.state_dict())
        return models.train(ours, lambda: ours(ids), autocast=False)

    apply_liger_kernel_to_llama()
    rows, steps = [], []
    for name in ("examples/llama.py", "transformers with Liger"):
        before = torch.cuda.memory_allocated()
        steps.append(step := build(name))
        losses = [step().item() for _ in range(3)]
        peak = torch.cuda.memory_allocated() - before + device.peak_bytes(step)
        rows.append({"name": name, "losses": losses, "peak_bytes": peak})
    return [row | {"ms": us / 1000} for row, us in zip(rows, wall_microseconds(steps, rounds=7))]


def markdown(results: render.Results) -> str:
    parts = [render.heading(results, "Fused ops", "perf.fused", "fused-ops")]
    if ops := results.get("ops"):

        def cell(times: dict[str, float]) -> str:
            return " / ".join(
                f"{times[x]:.0f}" if x in times else "-" for x in ("triton_ops", "Liger", "torch.compile")
            )

        rows = (
            [
                *x["case"],
                cell(x["forward"]),
                cell(x["both"]),
                ", ".join(f"{share:.0%}" for share in x.get("shares", ())),
            ]
            for x in ops
        )
        heads = [
            "op",
            "rows",
            "hidden size",
            "forward",
            "forward and backward",
            "of copy speed: forward, backward",
        ]
        parts += ["## Wall time in µs: triton_ops / Liger-Kernel / torch.compile", render.table(heads, rows)]
    if users := results.get("rowwise"):
        heads = ["rows", "hidden size", "forward, device", "backward, device", "both, wall"]
        rows = ([*x["case"], *(f"{a:.0f} ({a / b:.2f}x)" for a, b in x["times"])] for x in users)
        parts += [
            "## A user's `rowwise` RMSNorm in µs, and against `rms_norm`'s time",
            render.table(heads, rows),
        ]
    if steps := results.get("llama"):
        rows = (
            [
                x["name"],
                f"{x['ms']:.1f}",
                f"{x['peak_bytes'] / 1e9:.2f}",
                ", ".join(f"{loss:.3f}" for loss in x["losses"]),
            ]
            for x in steps
        )
        parts += [
            "## A training step of Llama",
            render.table(["model", "ms", "peak GB", "first losses"], rows),
        ]
    return "\n\n".join(parts) + "\n"


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m perf.fused", description=__doc__)
    parser.add_argument("--only", metavar="REGEX", default="", help='just these ops, "rowwise" or "llama"')
    parser.add_argument(
        "--no-peers", action="store_true", help="leave out the ops of Liger and torch.compile"
    )
    parser.add_argument("--out", type=Path, default=Path("perf/out"), help="for fused.json and fused.md")
    options = parser.parse_args()
    device.get_ready(options.out)
    chosen, peers = functools.partial(re.search, options.only), not options.no_peers
    cases = list(itertools.product(filter(chosen, fused.FUSIONS), ROWS, SIZES))
    with ProcessPoolExecutor(
        max(1, min(13, multiprocessing.cpu_count() - 2)), multiprocessing.get_context("spawn")
    ) as pool:
        list(pool.map(functools.partial(_fill_caches, peers=peers), cases))
    results: render.Results = device.setting(bandwidth := device.copy_bandwidth())
    results["ops"] = [_measure(case, peers, bandwidth) for case in cases]
    if chosen("rowwise"):
        results["rowwise"] = list(itertools.starmap(_rowwise, itertools.product(ROWS[::2], SIZES)))
    if chosen("llama"):
        results["llama"] = _llama_steps()
    render.publish(results, markdown, options.out, "fused")
    return 0


if __name__ == "__main__":
    sys.exit(main())
