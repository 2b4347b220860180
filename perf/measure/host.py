"""The time of our import, and the variants that changing sizes compile."""

import os
import subprocess
import sys

import torch

from triton_ops.runtime import cache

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
