"""Calls that real models make: the large ones of model_signatures.jsonl, and gradient clipping."""

import functools
import statistics
import time
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import registry
import triton_ops
from perf.workloads import Workload
from triton_ops import dtypes
from triton_ops.testing.recorded.calls import Call, TensorSpec, map_specs, specs_in
from triton_ops.testing.recorded.replay import Replay, load
from triton_ops.testing.timing import device_microseconds

_LEAST_BYTES = 32e6
_REDUCTIONS = ("sum", "mean", "linalg_vector_norm")
_POINTWISE = {entry.name for entry in (*registry.POINTWISE, *registry.LAYOUTS)} | {
    "_to_copy",
    "silu_backward",
}
_LLAMAS = {  # layers, hidden, key and value width, feed-forward width, vocabulary
    "Llama 3 8B, bf16": ((32, 4096, 1024, 14336, 128256), torch.bfloat16),
    "Llama 3.2 1B, fp32": ((16, 2048, 512, 8192, 128256), torch.float32),
    "a Llama of 160M, bf16": ((12, 768, 768, 3072, 32000), torch.bfloat16),
}


def _make(call: Call, device: str = "cuda") -> tuple[Tensor, ...]:
    """Normal samples, as in the other workloads, and not the gate's harder ones."""

    def one(x: TensorSpec) -> Tensor:
        values = torch.randn(x.view.end, device=device)
        return (values > 0 if x.dtype == torch.bool else values.to(x.dtype)).as_strided(*x.view)

    return tuple(map(one, specs_in(call.args)))


def _workload(name: str, replay: Replay) -> Workload:
    ours, eager = replay.functions

    def call(ns: Any, *tensors: Tensor) -> Any:
        given = iter(tensors)
        args, kwargs = replay.arranged(map_specs(lambda _: next(given), replay.named), "cuda")
        return (eager if ns is torch else ours)(*args, **kwargs)

    return Workload(name, functools.partial(_make, replay.call), call)


def _recorded(family: str, names: Collection[str]) -> Iterator[Workload]:
    for replay in load(Path(__file__).parents[1] / "model_signatures.jsonl"):
        call, name = replay.call, replay.call.op.split(".")[1]
        if name in names or name.removesuffix("_") in names:
            what = ", ".join(
                f"{dtypes.short_name(x.dtype)} {list(x.view.shape)}" for x in specs_in(call.args)
            )
            what += f", {list(replay.named.values())[1]}" if family == "reduce" else ""
            workload = _workload(f"{family}/{call.source}: {name} of {what}", replay)
            if workload.floor_bytes(args := _make(call, "meta"), workload.call(torch, *args)) > _LEAST_BYTES:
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
