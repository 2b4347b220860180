"""Calls that real models make: the large reductions of model_signatures.jsonl, and gradient clipping."""

import functools
import json
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import triton_ops
from perf.workloads import Workload, norm
from triton_ops.iterator import Layout
from triton_ops.testing.timing import device_microseconds

_LEAST_BYTES = 32e6
_FUNCTIONS: dict[str, Callable[[Any], Any]] = {
    "aten.sum.dim_IntList": lambda ns: ns.sum,
    "aten.mean.dim": lambda ns: ns.mean,
    "aten.linalg_vector_norm.default": norm,
}
_LLAMAS = {  # layers, hidden, key and value width, feed-forward width, vocabulary
    "Llama 3 8B, bf16": ((32, 4096, 1024, 14336, 128256), torch.bfloat16),
    "Llama 3.2 1B, fp32": ((16, 2048, 512, 8192, 128256), torch.float32),
    "a Llama of 160M, bf16": ((12, 768, 768, 3072, 32000), torch.bfloat16),
}


def _make(layout: Layout, offset: int, dtype: torch.dtype) -> tuple[Tensor]:
    return (torch.randn(offset + layout.span, device="cuda", dtype=dtype).as_strided(*layout, offset),)


def _call(op: str, rest: list[Any], ns: Any, x: Tensor) -> Any:
    return _FUNCTIONS[op](ns)(x, *rest)


def recorded_reductions() -> Iterator[Workload]:
    for line in Path(__file__).with_name("model_signatures.jsonl").read_text().splitlines():
        record = json.loads(line)
        if record["op"] in _FUNCTIONS:
            x, *rest = record["args"]
            layout, dtype = Layout(tuple(x["shape"]), tuple(x["stride"])), getattr(torch, x["dtype"])
            if layout.span * dtype.itemsize > _LEAST_BYTES:
                what = f"{record['op'].split('.')[1]} of {x['dtype']} {x['shape']}, {rest[0]}"
                yield Workload(
                    f"reduce/{record['source']}: {what}",
                    functools.partial(_make, layout, x["offset"], dtype),
                    functools.partial(_call, record["op"], rest),
                )


def _llama_shapes(layers: int, hidden: int, kv: int, wide: int, vocabulary: int) -> list[tuple[int, ...]]:
    attention = [(hidden, hidden), (kv, hidden), (kv, hidden), (hidden, hidden)]
    layer = [*attention, (wide, hidden), (wide, hidden), (hidden, wide), (hidden,), (hidden,)]
    return [(vocabulary, hidden), *layer * layers, (hidden,), (vocabulary, hidden)]


def _wall_microseconds(call: Callable[[], Tensor]) -> float:
    def once() -> float:
        start = time.perf_counter()
        call().item()
        return 1e6 * (time.perf_counter() - start)

    return statistics.median(once() for _ in range(15))


def total_norms(bandwidth: float) -> list[dict[str, Any]]:
    rows = []
    for name, (sizes, dtype) in _LLAMAS.items():
        tensors = [torch.randn(shape, device="cuda", dtype=dtype) for shape in _llama_shapes(*sizes)]
        exact = torch.stack([torch.linalg.vector_norm(x, dtype=torch.float64) for x in tensors]).norm()
        row: dict[str, Any] = {"name": name, "tensors": len(tensors)}
        row["floor_us"] = sum(x.nbytes for x in tensors) / bandwidth
        for label, function in (("ours", triton_ops.total_norm), ("eager", torch.nn.utils.get_total_norm)):
            call = functools.partial(function, tensors)
            row[label] = {
                "error": (call().double() / exact - 1).abs().item(),
                "us": device_microseconds(call),
                "wall_us": _wall_microseconds(call),
            }
        rows.append(row)
    return rows
