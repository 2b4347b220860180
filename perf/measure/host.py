"""Host time of small calls, the time of a first call, and the variants that changing sizes compile."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable

import torch

import triton_ops
from triton_ops.runtime import cache

_CALLS = 1000
_ROUNDS = 15

_FIRST_CALL = """
import time, torch, triton_ops
x = torch.ones(1024, device="cuda")
torch.cuda.synchronize()
start = time.perf_counter()
torch.ops.triton_ops.add(x, x)
torch.cuda.synchronize()
print(time.perf_counter() - start)
"""

_IMPORT = """
import time, torch, triton
start = time.perf_counter()
import triton_ops
print(time.perf_counter() - start)
"""


def import_seconds() -> float:
    """After torch and triton, with bytecode cached as in an installed package."""
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    return min(
        float(subprocess.check_output([sys.executable, "-c", _IMPORT], env=environment)) for _ in range(3)
    )


def _microseconds(call: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(_CALLS):
        call()
    return (time.perf_counter() - start) * 1e6 / _CALLS


def host_microseconds() -> dict[str, dict[str, float]]:
    x, y, leaf = (torch.randn(1024, device="cuda", requires_grad=grad) for grad in (False, False, True))
    pairs = {
        "torch.ops.triton_ops.add(x, y)": (lambda: torch.ops.triton_ops.add(x, y), lambda: torch.add(x, y)),
        "triton_ops.add(x, y)": (lambda: triton_ops.add(x, y), lambda: torch.add(x, y)),
        "triton_ops.mul(x, 2.5)": (lambda: triton_ops.mul(x, 2.5), lambda: torch.mul(x, 2.5)),
        "triton_ops.add_(x, y)": (lambda: triton_ops.add_(x, y), lambda: x.add_(y)),
        "triton_ops.mul(x, y), recording a gradient": (
            lambda: triton_ops.mul(leaf, y),
            lambda: torch.mul(leaf, y),
        ),
    }
    times = {}
    for name, pair in pairs.items():
        # Taking turns spreads the machine's noise over both.
        ours, eager = zip(*([_microseconds(call) for call in pair] for _ in range(_ROUNDS)))
        times[name] = {"ours": statistics.median(ours), "eager": statistics.median(eager)}
    return times


def first_call_seconds() -> dict[str, float]:
    """In a new process with CUDA started: first with an empty Triton cache, then with the filled one."""
    with tempfile.TemporaryDirectory() as folder:
        environment = {**os.environ, "TRITON_CACHE_DIR": folder}
        return {
            state: float(subprocess.check_output([sys.executable, "-c", _FIRST_CALL], env=environment))
            for state in ("cold", "warm")
        }


def variants_for_500_lengths() -> dict[str, int]:
    """`sub` in fp16, which nothing else here has compiled."""

    def r(*shape: int) -> torch.Tensor:
        return torch.randn(shape, device="cuda", dtype=torch.float16)

    sites = {
        "bias": lambda n: (r(4, n, 512), r(512)),
        "transposed": lambda n: (r(4, n, 512), r(4, 512, n).mT.to(torch.bfloat16)),
    }
    counts = {}
    for name, make in sites.items():
        before = cache.variants()
        for length in range(1, 501):
            torch.ops.triton_ops.sub(*make(length))
        counts[name] = cache.variants() - before
    return counts
