"""Host time of small calls: eager's, routed, left to aten, and direct."""

import contextlib
import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

import triton_ops

Call = Callable[[], object]

_CALLS, _ROUNDS = 300, 11


def _microseconds(call: Call) -> float:
    """Few enough calls that the GPU's queue never fills."""
    call()
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(_CALLS):
        call()
    return (time.perf_counter() - start) * 1e6 / _CALLS


def _calls(ns: Any, dtype: torch.dtype) -> dict[str, Call]:
    x, y, leaf = (torch.randn(8, 2048, device="cuda", dtype=dtype, requires_grad=k == 2) for k in range(3))
    weight, long = x[0], torch.randn(1 << 20, device="cuda", dtype=dtype)
    classes = torch.arange(len(x), device="cuda")
    layers = functional if ns is torch else ns
    add_, total = (torch.Tensor.add_ if ns is torch else ns.add_), x.clone()
    return {
        "add": lambda: ns.add(x, y),
        "add in place": lambda: add_(total, y),
        "mul by a number": lambda: ns.mul(x, 2.5),
        "mul, broadcast": lambda: ns.mul(x, weight),
        "silu": lambda: layers.silu(x),
        "cat": lambda: ns.cat([x, y], 1),
        "sum": lambda: ns.sum(x, 1),
        "softmax": lambda: ns.softmax(x, 1),
        "layer_norm": lambda: layers.layer_norm(x, [2048], weight, weight),
        "cumsum of 1M": lambda: ns.cumsum(long, 0),
        "add, recording a gradient": lambda: ns.add(leaf, y),
        "mul, recording a gradient": lambda: ns.mul(leaf, y),
        "sum, recording a gradient": lambda: ns.sum(leaf, 1),
        "softmax, recording a gradient": lambda: ns.softmax(leaf, 1),
        "layer_norm, recording a gradient": lambda: layers.layer_norm(leaf, [2048], weight, weight),
        "cross_entropy, recording a gradient": lambda: layers.cross_entropy(leaf, classes),
    }


@contextlib.contextmanager
def _left_to_aten() -> Any:
    """Each call builds its key, and finds that it is aten's."""
    with triton_ops.enabled(), triton_ops.flags.override(use_stride_compute_kernel=False):
        yield


def host_microseconds() -> list[dict[str, Any]]:
    eager, ours = (_calls(ns, torch.bfloat16) for ns in (torch, triton_ops))
    ways: dict[str, tuple[dict[str, Call], Callable[[], Any]]] = {
        "eager": (eager, contextlib.nullcontext),
        "routed": (eager, triton_ops.enabled),
        "left": (eager, _left_to_aten),
        "direct": (ours, contextlib.nullcontext),
    }

    def one_round(name: str, way: str) -> float:
        calls, setting = ways[way]
        with setting():
            calls[name]()
            triton_ops.testing.finish_compiling()
            return _microseconds(calls[name])

    rows = []
    for name in eager:
        # Taking turns spreads the machine's noise over all.
        rounds = [list(map(functools.partial(one_round, name), ways)) for _ in range(_ROUNDS)]
        rows.append({"name": name, **dict(zip(ways, map(statistics.median, zip(*rounds))))})
    return rows
