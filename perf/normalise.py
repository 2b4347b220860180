"""Time softmax, log_softmax, layer_norm and rms_norm, forward and backward, and var and std."""

import argparse
import functools
import itertools
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch.nn import functional

import registry
import triton_ops
from perf import device, render
from perf.workloads import Workload, r
from triton_ops import dtypes
from triton_ops.testing.compare import Rule, mismatch
from triton_ops.testing.timing import device_microseconds

Case = tuple[str, torch.dtype, int]

_BYTES = 256 << 20
_WIDTHS = (96, 768, 4096, 128256)
_TYPES = (torch.float32, torch.bfloat16)
_VARIANCES = (
    ("var", torch.bfloat16, (32768, 4096), 1),
    ("var", torch.float32, (87381, 768), 1),
    ("std", torch.float32, (1 << 20, 64), 0),
    ("std", torch.bfloat16, (32768, 4096), 0),
    ("var", torch.float32, (1 << 26,), 0),
)
CASES: list[Case] = list(
    itertools.product((entry.name for entry in registry.NORMALIZATIONS), _TYPES, _WIDTHS)
)


def passes(case: Case, ns: Any) -> tuple[functools.partial[Any], functools.partial[Any]]:
    """Forward, and backward to the input and any weights."""
    (name, dtype, width), generator = case, torch.Generator("cuda").manual_seed(0)
    shapes = [(_BYTES // dtype.itemsize // width, width)] * 2 + [(width,)] * {
        "layer_norm": 2,
        "rms_norm": 1,
    }.get(name, 0)
    g, x, *weights = (torch.randn(shape, dtype=dtype, device="cuda", generator=generator) for shape in shapes)
    leaves = [each.requires_grad_() for each in (x, *weights)]
    forward = functools.partial(getattr(ns, name), x, *([[width], *weights] if weights else [-1]))
    return forward, functools.partial(torch.autograd.grad, forward(), leaves, g, retain_graph=True)


def _fill_caches(case: Case) -> None:
    passes(case, triton_ops)[1]()


def _measure(case: Case, bandwidth: float) -> list[dict[str, Any]]:
    rows = []
    for label, tensors, ours, eager in zip(
        ("forward", "backward"), (2, 3), passes(case, triton_ops), passes(case, functional)
    ):
        moved = tensors * (_BYTES // case[1].itemsize // case[2]) * case[1].itemsize * case[2]
        row: dict[str, Any] = {
            "name": f"{case[0]} {label}",
            "dtype": dtypes.short_name(case[1]),
            "width": case[2],
        }
        row |= {"floor_us": moved / bandwidth, "eager": {"us": device_microseconds(eager), "wrong": None}}
        row["ours"] = {"us": device_microseconds(ours), "wrong": None}
        if label == "forward":
            with torch.no_grad():
                row["ours"]["wrong"] = mismatch(ours(), eager.func, eager.args, {}, Rule(noisy=True))
        rows.append(row)
    return rows


def _variance(name: str, ns: Any, x: torch.Tensor, *, dim: int) -> torch.Tensor:
    return getattr(ns, name)(x, dim)


def variances() -> list[Workload]:
    return [
        Workload(
            f"variance/`{name}` of {dtypes.short_name(dtype)} {list(shape)} along dim {dim}",
            functools.partial(lambda shape, dtype: (r(*shape, dtype=dtype),), shape, dtype),
            functools.partial(_variance, name, dim=dim),
        )
        for name, dtype, shape, dim in _VARIANCES
    ]


def markdown(results: render.Results) -> str:
    cells: dict[tuple[str, str], list[str]] = {}
    for row in results["workloads"]:
        cells.setdefault((row["name"], row["dtype"]), []).append(render.share_and_speed_up(row))
    table = render.table(["pass", "dtype", *map(str, _WIDTHS)], ([*key, *row] for key, row in cells.items()))
    title = "## Rows of each width in 256 MB: share of copy bandwidth, and speed-up over eager"
    heading = render.heading(results, "Softmax and norm layers", "perf.normalise", "softmax-and-norm-layers")
    return (
        "\n\n".join(
            [heading, title, table, "## Variances, in µs", render.against_eager(results["variances"])]
        )
        + "\n"
    )


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m perf.normalise", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("perf/out"), help="for normalize.json and .md")
    out = parser.parse_args().out
    device.get_ready(out)
    with ProcessPoolExecutor(
        min(12, multiprocessing.cpu_count()), multiprocessing.get_context("spawn")
    ) as pool:
        list(pool.map(_fill_caches, CASES))
    bandwidth = device.copy_bandwidth()
    results = device.setting(bandwidth) | {
        "workloads": [row for case in CASES for row in _measure(case, bandwidth)],
        "variances": [
            device.measure(each, device.IMPLEMENTATIONS[:2], bandwidth, {}) for each in variances()
        ],
    }
    render.publish(results, markdown, out, "normalize")
    return device.complain(results["workloads"] + results["variances"])


if __name__ == "__main__":
    sys.exit(main())
