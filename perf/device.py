"""Device time, peak memory and correctness of the workloads."""

import functools
import inspect
import multiprocessing
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
from torch import Tensor

import triton_ops
from perf.workloads import WORKLOADS, Workload
from triton_ops.testing.compare import metadata_mismatch, value_mismatch
from triton_ops.testing.timing import device_microseconds

IMPLEMENTATIONS = ("ours", "eager", "compile")
_COMPILE_PROCESSES = 12


def is_covered(workload: Workload) -> bool:
    """Whether the op that the workload calls is in triton_ops."""
    asked = []

    class Recorder:
        def __getattr__(self, name: str) -> Callable[..., None]:
            asked.append(name)
            return lambda *args, **kwargs: None

    workload.call(Recorder(), *[None] * (len(inspect.signature(workload.call).parameters) - 1))
    return all(hasattr(triton_ops, name) for name in asked)


def copy_bandwidth() -> float:
    """Bytes read and written for each microsecond, by a large device-to-device copy."""
    source = torch.randn(1 << 29, device="cuda")
    target = torch.empty_like(source)
    return 2 * source.nbytes / device_microseconds(lambda: target.copy_(source))


def peak_bytes(call: Callable[[], object]) -> int:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return torch.cuda.max_memory_allocated() - before


def _function(workload: Workload, implementation: str) -> Callable[..., Any]:
    if implementation != "compile":
        return functools.partial(workload.call, triton_ops if implementation == "ours" else torch)
    torch.compiler.reset()
    return torch.compile(lambda *args: workload.call(torch, *args), fullgraph=True, dynamic=False)


def _fill_caches(names: Sequence[str], implementations: Sequence[str]) -> None:
    from torch._inductor import config

    # Choices tuned while other processes share the GPU would make the peer look slow.
    config.autotune_local_cache, config.compile_threads = False, 1
    for workload in (each for each in WORKLOADS if each.name in names):
        args = workload.make()
        for implementation in implementations:
            try:
                _function(workload, implementation)(*args)
            except Exception:  # the measurement meets it again, and reports it
                continue
        del args
        torch.cuda.empty_cache()


def compile_in_parallel(workloads: Sequence[Workload], implementations: Sequence[str]) -> None:
    small = [workload.name for workload in workloads if workload.family != "big"]
    processes = max(1, min(_COMPILE_PROCESSES, multiprocessing.cpu_count() - 1, len(small)))
    shares = [[workload.name for workload in workloads if workload.family == "big"]]
    shares += [small[start::processes] for start in range(processes)]
    with ProcessPoolExecutor(len(shares), multiprocessing.get_context("spawn")) as pool:
        list(pool.map(_fill_caches, shares, [implementations] * len(shares)))


def _problem(workload: Workload, args: tuple[Tensor, ...], result: Tensor, implementation: str) -> str | None:
    eager = workload.call(torch, *args)

    def exact() -> Tensor:
        return workload.call(torch, *(x.double() if x.is_floating_point() else x for x in args))

    return metadata_mismatch(result, eager, strides=implementation == "ours") or value_mismatch(
        result, eager, exact
    )


def measure(workload: Workload, implementations: Sequence[str], bandwidth: float) -> dict[str, Any]:
    torch.manual_seed(0)
    args = workload.make()
    row: dict[str, Any] = {"name": workload.name, "family": workload.family}
    row["floor_us"] = workload.floor_bytes(args, workload.call(torch, *args)) / bandwidth
    triton_ops.report(reset=True)
    for implementation in implementations:
        call = functools.partial(_function(workload, implementation), *args)
        try:
            problem = _problem(workload, args, call(), implementation)
            row[implementation] = {
                "us": device_microseconds(call),
                "peak_bytes": peak_bytes(call),
                "wrong": problem,
            }
        except Exception as error:
            row[implementation] = {"failed": f"{type(error).__name__}: {error}"[:300]}
    row["path"] = "; ".join(each.why for each in triton_ops.report().rows)
    return row


def flag_on_and_off() -> list[dict[str, Any]]:
    rows = []
    for workload in WORKLOADS:
        if workload.name in ("strided/transpose01_add", "strided/transpose12_add", "strided/as_strided_add"):
            call = functools.partial(workload.call, triton_ops, *workload.make())
            row: dict[str, Any] = {"name": workload.name}
            for state in ("on", "off"):
                with triton_ops.flags.override(use_stride_compute_kernel=state == "on"):
                    row[state] = {"us": device_microseconds(call), "peak_bytes": peak_bytes(call)}
            rows.append(row)
    return rows
