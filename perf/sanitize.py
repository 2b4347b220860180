"""Run every kernel and path on small odd shapes under compute-sanitizer, without the caching allocator."""

import argparse
import itertools
import os
import re
import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

import triton_ops
from perf.cases import fused, random_calls
from triton_ops import kernels
from triton_ops._compat.dispatcher import tree_map_only
from triton_ops.iterator import Layout
from triton_ops.runtime.native import kernels as loaded
from triton_ops.testing.compare import tensors_in
from triton_ops.testing.layouts import DEVICE, distinct_part
from triton_ops.testing.recorded.replay import Replay

KERNELS = {
    name
    for path in Path(kernels.__file__).parent.rglob("*.py")
    for name in re.findall(r"^def (\w+_kernel)\(", path.read_text(), re.MULTILINE)
}


def _without_margins(x: Tensor) -> Tensor:
    """It ends with its allocation, so that a step too far is seen."""
    offset, span = int(x.storage_offset()) % 4, Layout(tuple(x.shape), x.stride()).span
    bare = x.new_empty(offset + span).as_strided(x.shape, x.stride(), offset)
    distinct_part(bare).copy_(distinct_part(x))
    return bare


def _random(case: random_calls.Case) -> object:
    replay = Replay(case.call)
    args = tree_map_only(Tensor, _without_margins, replay.made(replay.named, 0, "plain")[0])
    return _both_passes(replay.functions[0], *args, backward=case.backward)


def _both_passes(function: Callable[..., object], *args: object, backward: bool = True) -> object:
    leaves = [x.requires_grad_() for x in tensors_in(args) if backward and x.is_floating_point()]
    result = tensors_in(function(*args))[0]
    return torch.autograd.grad(result, leaves, torch.ones_like(result)) if leaves else result


def _rare_paths() -> Iterator[Callable[[], object]]:
    """Those that small random calls seldom take."""

    def r(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.randn(shape, device=DEVICE).to(dtype)

    ops = triton_ops
    yield lambda: ops.clone(r(5, 104, 3, dtype=torch.uint8).mT, memory_format=torch.contiguous_format)
    yield lambda: _both_passes(
        ops.total_norm, [r(7001), r(33, 65).t(), r(9, 70)[:, ::3], r(3, dtype=torch.half)]
    )
    yield lambda: ops.add(r(3, 67, 131), r(3, 131, 67, dtype=torch.bfloat16).mT)
    yield lambda: _both_passes(ops.pad, r(9, 37, 35), [1, 2, 1, 1])
    yield lambda: _both_passes(lambda x: ops.fold(ops.unfold(x, 3), (17, 19), 3), r(2, 3, 17, 19))
    yield lambda: _both_passes(ops.masked_select, r(301, 37), r(301, 37) > 0)
    yield lambda: _both_passes(ops.index_select, r(37, 64), 0, torch.randint(37, [51], device=DEVICE))
    halves = r(37, 51, dtype=torch.bfloat16)
    yield lambda: ops.scatter_add(halves, 1, torch.randint(51, halves.shape, device=DEVICE), halves)
    hubs = torch.randint(700, [3001], device=DEVICE) * (r(3001) > 0)
    yield lambda: _both_passes(ops.embedding, hubs, r(700, 24, dtype=torch.bfloat16))
    yield lambda: _both_passes(ops.index, r(5, 700, 3), [None, hubs])
    for reduce in ("sum", "amax", "prod"):
        yield partial(_both_passes, ops.scatter_reduce, r(8, 700), 1, hubs.expand(8, -1), r(8, 3001), reduce)
    yield lambda: _both_passes(partial(ops.segment_reduce, offsets=hubs.sort().values), r(701, 3), "max")
    yield lambda: ops.bincount(hubs.repeat(99) % 7, r(3001 * 99))
    for shape in ((5, 4201), (70, 3), (3, 7, 8, 30), (2, 301, 12)):
        classes = torch.randint(shape[1], (shape[0], *shape[2:]), device=DEVICE)
        yield partial(_both_passes, ops.nll_loss, r(*shape), classes)
        for target in (classes, r(*shape).softmax(1)):
            smoothed = partial(ops.cross_entropy, target=target, weight=r(shape[1]), label_smoothing=0.1)
            yield partial(_both_passes, smoothed, r(*shape, dtype=torch.half))
    for shape in ((7, 99), (5, 3001), (3, 50257)):
        for choose in (ops.sample, ops.filter_logits):
            yield partial(choose, r(*shape, dtype=torch.bfloat16), top_k=shape[1] // 2, top_p=0.7)
    for shape in ((37, 70), (9, 4104), (3, 40008)):
        x, weight = r(*shape, dtype=torch.bfloat16), r(shape[1])
        yield partial(_both_passes, lambda *xs: sum(ops.add_layer_norm(*xs)), x, x, weight, weight)
        yield partial(_both_passes, lambda *xs: sum(ops.add_rms_norm(*xs)), x, x, weight)
        yield partial(_both_passes, fused.users_rms_norm, x, weight, 1e-6)
        yield partial(_both_passes, ops.geglu, x, x)
        yield partial(
            _both_passes, partial(ops.linear_recurrence, dim=1, reverse=True, initial=r(shape[0])), x, x
        )
        for interleaved in (False, True):
            yield partial(_both_passes, partial(ops.rope, interleaved=interleaved), x, weight, weight)
    for shape, dims in (((2048, 13), [0]), ((3, 4096, 24), [1]), ((1100, 7, 49), [0, 2]), ((9001, 256), [0])):
        for reduction in (ops.mean, ops.var):
            yield partial(reduction, r(*shape, dtype=torch.bfloat16), dims)
    yield lambda: torch.ops.triton_ops._slice_backward(r(9, 7, 33), [9, 18, 33], 1, 3, 17, 2)
    yield lambda: ops.index_put(r(7, 4, 5), [hubs % 7], r(3001, 4, 5), True)
    yield lambda: ops.bincount(hubs.repeat(999) % 7)
    mask = r(3, 16411) > 0
    yield lambda: ops.scatter(mask, 1, r(3, 16411).argsort(1), mask)
    yield lambda: ops.index_select(r(96, 37).t(), 0, hubs % 37)
    yield lambda: _both_passes(partial(ops.interpolate, scale_factor=3), r(3, 7, 9, 5).movedim(3, 1))
    yield lambda: _both_passes(ops.softmax, r(3, 13, 72, dtype=torch.bfloat16), 1)
    for x in (r(2, 270001, dtype=torch.half), r(3, 21, 34)):
        classes = torch.randint(21, (len(x), *x.shape[2:]), device=DEVICE)
        yield partial(_both_passes, partial(ops.cross_entropy, target=classes, label_smoothing=0.1), x)
    for x in (r(33, 37, 9, 24, dtype=torch.bfloat16).movedim(3, 1), r(33, 24, 7, 7), r(3, 24, 130, 70)):
        running = partial(ops.batch_norm, running_mean=r(24), running_var=r(24).abs(), training=True)
        yield partial(_both_passes, partial(running, weight=r(24).requires_grad_()), x)
        yield partial(_both_passes, ops.group_norm, x, 4, r(24), r(24))
    yield lambda: (ops.sum(r(3, 9001), 1), ops.vector_norm(r(2, 16384, dtype=torch.half), 2, 1))
    yield lambda: ops.topk(r(43, 70001), 3, 0)
    crossed = r(3, 42, 56).permute(2, 1, 0)
    for op in (ops.sum, ops.cumsum, ops.softmax):
        yield partial(_both_passes, op, crossed, 2)
    yield lambda: _both_passes(
        ops.gather, r(56, 42, 3), 1, torch.randint_like(crossed, 42, dtype=torch.int64)
    )
    long = r(3, 8200, dtype=torch.bfloat16)
    yield lambda: (ops.softmax(long, 1), ops.layer_norm(long, 8200))
    yield lambda: torch.ops.triton_ops._log_softmax_backward(long, long, 1, long.dtype)
    for shape, dim in (((7, 60001), 0), ((270001, 3), 1), ((1100001, 2), 1), ((271, 9001, 2), 1)):
        for many in (ops.logcumsumexp, ops.prod, ops.log_softmax):
            yield partial(_both_passes, many, r(*shape, dtype=torch.half), dim)
    yield lambda: _both_passes(ops.softmax, r(271, 16411, dtype=torch.half), 1)
    yield lambda: _both_passes(ops.linear_recurrence, r(3001, 37), r(3001, 37), 0)
    for shape, k in (((37, 101), 5), ((5, 701), 99), ((3, 70001), 33)):
        yield lambda shape=shape, k=k: _both_passes(ops.topk, r(*shape), k)  # type: ignore[misc]
    for shape in ((3, 40008), (3, 300001), (1101, 19), (9001, 17), (2049, 4501)):
        for op in (ops.cumsum, ops.logsumexp, ops.softmax):
            yield lambda shape=shape, op=op: _both_passes(op, r(*shape), int(shape[0] == 3))  # type: ignore[misc]
    for shape in ((5, 40008), (2, 300001)):
        yield lambda shape=shape: _both_passes(ops.layer_norm, r(*shape), shape[1], r(shape[1]), r(shape[1]))  # type: ignore[misc]


def _run_part(part: int, parts: int, seed: int, count: int) -> None:
    triton_ops.flags.allow_fallback = False
    cases = itertools.islice(random_calls.cases(seed, 4 << 10, 1 << 20), count)
    calls: list[Callable[[], object]] = [*_rare_paths(), *(partial(_random, case) for case in cases)]
    for number, call in list(enumerate(calls))[part::parts]:
        with triton_ops.flags.override(force_int64_index=(number + seed) % 3 == 0):
            call()
    torch.cuda.synchronize()
    print("ran", *{variant.kernel.__name__ for variant, _ in loaded.KERNELS}, sep="\nkernel: ")
    print("ran", *{path for row in triton_ops.report().rows for path in row.why.split(" + ")}, sep="\npath: ")


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m perf.sanitize", description=__doc__)
    parser.add_argument("tool", choices=["memcheck", "racecheck"])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--calls", type=int, default=200, help="random ones, beside those for rare paths")
    parser.add_argument("--processes", type=int, default=os.cpu_count())
    parser.add_argument("--part", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.part is not None:
        _run_part(options.part, options.processes, options.seed, options.calls)
        return 0
    command = ["compute-sanitizer", f"--tool={options.tool}", "--error-exitcode=1"]
    command += ["--kernel-name", "kns=triton_ops_"]
    command += [sys.executable, "-m", "perf.sanitize", *sys.argv[1:], "--part"]
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    parts = [
        subprocess.Popen([*command, str(part)], env=environment, stdout=subprocess.PIPE, text=True)
        for part in range(options.processes)
    ]
    lines = [line for part in parts for line in part.communicate()[0].splitlines()]
    print(*(line for line in lines if line.startswith("=====")), sep="\n")
    print(*sorted({line for line in lines if line.startswith("path: ")}), sep="\n")
    if missed := KERNELS - {line.removeprefix("kernel: ") for line in lines}:
        print("never ran:", *sorted(missed))
    return int(bool(missed) or any(part.returncode for part in parts))


if __name__ == "__main__":
    sys.exit(main())
