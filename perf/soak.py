"""Make many mixed calls with changing shapes on several threads and streams, and watch the memory."""

import argparse
import faulthandler
import gc
import random
import resource
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from torch import Tensor

import triton_ops as ops
from triton_ops.runtime import cache

_THREADS, _ROUNDS, _WIDTH = 4, 10, 192
_MOST_ROWS = 20_000  # with the calls, far more layouts than the cache of plans holds
_HANG_SECONDS = 300
_HOST_GROWTH = 16 << 20  # the allocator's own unrest; a leak of 300 bytes for each call exceeds it


def _gradient(x: Tensor) -> object:
    x = x.detach().requires_grad_()
    return torch.autograd.grad(ops.sum(ops.silu(ops.layer_norm(x, _WIDTH))), x)


_CALLS: list[Callable[[Tensor], object]] = [
    lambda x: ops.add(x, x[0], alpha=random.random()),
    lambda x: ops.mul_(ops.clone(x.t(), memory_format=torch.contiguous_format), x.t()),
    lambda x: ops.cat([x, x[:, 64:]], 1),
    lambda x: ops.cumsum(x, 0),
    lambda x: ops.cummax(x.flatten(), 0),
    lambda x: ops.vector_norm(x, 2.3, 0),
    lambda x: ops.total_norm([x, x[0]]),
    lambda x: ops.softmax(x.view(4, -1), 1),
    lambda x: ops.topk(x, 8),
    lambda x: ops.nonzero(ops.gt(x, 2)),
    lambda x: ops.index_select(x, 0, ops.argmax(x, 0)),
    _gradient,
]


def _work(source: Tensor, stream: torch.cuda.Stream, rng: random.Random, calls: int) -> None:
    with torch.cuda.stream(stream):
        for _ in range(calls):
            rng.choice(_CALLS)(source[: rng.randrange(2000, _MOST_ROWS)])
    stream.synchronize()


def _memory() -> tuple[int, int]:
    """The host's resident bytes, and the device's that tensors take."""
    gc.collect()
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return pages * resource.getpagesize(), torch.cuda.memory_allocated()


def _recovers_from_running_out_of_memory(source: Tensor) -> bool:
    expected = ops.cumsum(source, 0)
    try:
        ops.cumsum(source.expand(1 << 20, -1, -1), 1)
    except torch.OutOfMemoryError:
        return torch.equal(ops.cumsum(source, 0), expected)
    return False


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m perf.soak", description=__doc__)
    parser.add_argument("--calls", type=int, default=100_000)
    each = parser.parse_args().calls // _ROUNDS // _THREADS
    ops.flags.allow_fallback = False
    source, samples = torch.randn(_MOST_ROWS, _WIDTH, device="cuda"), []
    workers = [(torch.cuda.Stream(), random.Random(seed)) for seed in range(_THREADS)]
    torch.cuda.synchronize()
    with ThreadPoolExecutor(_THREADS) as pool:
        for done in range(1, _ROUNDS + 1):
            faulthandler.dump_traceback_later(_HANG_SECONDS, exit=True)
            list(pool.map(lambda worker: _work(source, *worker, each), workers))  # type: ignore[call-arg]
            samples.append(_memory())
            host, device, reserved = (size / 2**20 for size in (*samples[-1], torch.cuda.memory_reserved()))
            print(
                f"{done * each * _THREADS} calls: host {host:.1f} MB, device {device:.1f} MB "
                f"of {reserved:.0f} reserved, {cache.variants()} kernels",
                flush=True,
            )
    faulthandler.cancel_dump_traceback_later()
    host, device = (last - settled for last, settled in zip(samples[-1], samples[_ROUNDS // 3]))
    recovers = _recovers_from_running_out_of_memory(source)
    print(f"Growth once the caches were full: host {host / 2**20:.1f} MB, device {device} bytes.")
    print("After running out of memory the next call", "worked." if recovers else "did not work.")
    return int(host > _HOST_GROWTH or device > 0 or not recovers)


if __name__ == "__main__":
    sys.exit(main())
