"""Make routed and direct calls with changing shapes, on several threads and streams. Watch the memory."""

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
from torch.nn import functional

import triton_ops as ops
from triton_ops.runtime import cache

_THREADS, _ROUNDS, _WIDTH = 4, 10, 192
_MOST_ROWS = 20_000  # with the calls, far more layouts than the cache of plans holds
_HANG_SECONDS = 300
_HOST_GROWTH = 16 << 20  # the allocator's own unrest; a leak of 300 bytes for each call exceeds it


def _gradient(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], object]:
    return lambda x: torch.autograd.grad(function(x := x.detach().requires_grad_()).sum(), x)


def _image(x: Tensor) -> Tensor:
    return x.view(1, -1, 12, 16).permute(0, 3, 1, 2)


_ROUTED: list[Callable[[Tensor], object]] = [
    lambda x: torch.add(x, x[0], alpha=random.random()),
    lambda x: x.t().contiguous().mul_(x.t()),
    lambda x: torch.cat([x, x[:, 64:]], 1),
    lambda x: x.cumsum(0),
    lambda x: x.flatten().cummax(0),
    lambda x: torch.linalg.vector_norm(x, 2.3, 0),
    lambda x: x.view(4, -1).softmax(1),
    lambda x: x.topk(8),
    lambda x: (x > 2).nonzero(),
    lambda x: x.index_select(0, x.argmax(0)),
    _gradient(lambda x: functional.silu(functional.layer_norm(x, [_WIDTH]))[1:, ::2]),
    _gradient(lambda x: functional.batch_norm(_image(x), None, None, training=True)),
    _gradient(lambda x: functional.max_pool2d(_image(x), 2)),
    _gradient(lambda x: functional.cross_entropy(x, x.argmin(1))),
    _gradient(lambda x: x[x.argmax(1)]),
]
_DIRECT: list[Callable[[Tensor], object]] = [
    lambda x: ops.total_norm([x, x[0]]),
    lambda x: ops.sample(x, top_p=0.9),
    _gradient(lambda x: ops.swiglu(*ops.add_rms_norm(x, x, x[0]))),
]


def _work(source: Tensor, stream: torch.cuda.Stream, rng: random.Random, calls: int) -> None:
    with torch.cuda.stream(stream):
        for _ in range(calls):
            rng.choice(_ROUTED + _DIRECT)(source[: rng.randrange(2000, _MOST_ROWS)])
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
    parser.add_argument("--calls", type=int, default=120_000)
    each = parser.parse_args().calls // _ROUNDS // _THREADS
    ops.flags.allow_fallback = False
    ops.enable()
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
    rows = [row for row in ops.report().rows if row.op.startswith("aten.")]
    routed, left = (sum(row.calls for row in rows if row.where == where) for where in ("triton", "aten"))
    print(f"{routed} of aten's calls ran our kernels, and {left} were left to it.")
    recovers = _recovers_from_running_out_of_memory(source)
    print(f"Growth once the caches were full: host {host / 2**20:.1f} MB, device {device} bytes.")
    print("After running out of memory the next call", "worked." if recovers else "did not work.")
    return int(host > _HOST_GROWTH or device > 0 or not recovers)


if __name__ == "__main__":
    sys.exit(main())
