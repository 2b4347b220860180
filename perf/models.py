"""Calls that real models make: the large ones of model_signatures.jsonl, and gradient clipping."""

import functools
import json
import statistics
import time
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

import registry
import triton_ops
from perf.workloads import Workload
from triton_ops.iterator import Layout
from triton_ops.ops.pointwise.activation import silu_slope
from triton_ops.ops.pointwise.fusion import fused
from triton_ops.testing.timing import device_microseconds

_LEAST_BYTES = 32e6
_REDUCTIONS = ("sum", "mean", "linalg_vector_norm")
_POINTWISE = {entry.name for entry in (*registry.POINTWISE, *registry.LAYOUTS)} | {
    "_to_copy",
    "silu_backward",
}
_OURS: dict[str, Callable[..., Tensor]] = {
    "linalg_vector_norm": triton_ops.vector_norm,
    "_to_copy": triton_ops.to,
    "silu_backward": fused(silu_slope),
}
_LLAMAS = {  # layers, hidden, key and value width, feed-forward width, vocabulary
    "Llama 3 8B, bf16": ((32, 4096, 1024, 14336, 128256), torch.bfloat16),
    "Llama 3.2 1B, fp32": ((16, 2048, 512, 8192, 128256), torch.float32),
    "a Llama of 160M, bf16": ((12, 768, 768, 3072, 32000), torch.bfloat16),
}


def _is_tensor(argument: Any) -> bool:
    return isinstance(argument, dict)


def _tensors_of(record: dict[str, Any]) -> list[dict[str, Any]]:
    return list(filter(_is_tensor, tree_leaves(record["args"], _is_tensor)))


def _make(record: dict[str, Any], device: str = "cuda") -> tuple[Tensor, ...]:
    def one(x: dict[str, Any]) -> Tensor:
        layout, dtype = Layout(tuple(x["shape"]), tuple(x["stride"])), getattr(torch, x["dtype"])
        values = torch.randn(x["offset"] + layout.span, device=device)
        return (values > 0 if dtype == torch.bool else values.to(dtype)).as_strided(*layout, x["offset"])

    return tuple(map(one, _tensors_of(record)))


def _call(record: dict[str, Any], ns: Any, *tensors: Tensor) -> Any:
    name, given = record["op"].split(".")[1], iter(tensors)
    args = tree_map(
        lambda x: next(given) if _is_tensor(x) else float(x) if type(x) is str else x,
        record["args"],
        is_leaf=_is_tensor,
    )
    kwargs = {key: getattr(torch, x) if type(x) is str else x for key, x in record["kwargs"].items()}
    function = getattr(torch.ops.aten, name) if ns is torch else _OURS.get(name) or getattr(ns, name)
    return function(*args, **kwargs)


def _recorded(family: str, names: Collection[str]) -> Iterator[Workload]:
    for line in Path(__file__).with_name("model_signatures.jsonl").read_text().splitlines():
        record = json.loads(line)
        name = record["op"].split(".")[1]
        if name in names or name.removesuffix("_") in names:
            what = ", ".join(f"{x['dtype']} {x['shape']}" for x in _tensors_of(record))
            what += f", {record['args'][1]}" if family == "reduce" else ""
            make, call = functools.partial(_make, record), functools.partial(_call, record)
            workload = Workload(f"{family}/{record['source']}: {name} of {what}", make, call)
            if workload.floor_bytes(args := make("meta"), call(torch, *args)) > _LEAST_BYTES:
                yield workload


def recorded_reductions() -> Iterator[Workload]:
    return _recorded("reduce", _REDUCTIONS)


def recorded_pointwise() -> Iterator[Workload]:
    return _recorded("recorded", _POINTWISE)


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
