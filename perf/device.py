"""Device time, peak memory and correctness of the workloads."""

import functools
import multiprocessing
import re
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
import triton
from torch import Tensor

import triton_ops
from perf.measure import scans
from perf.workloads import WORKLOADS, Workload
from triton_ops.testing.compare import NOISE_ULPS, REDUCTION, SCAN, Rule, in_float64, mismatch, value_mismatch
from triton_ops.testing.timing import device_microseconds

IMPLEMENTATIONS = ("ours", "eager", "compile")
_COMPILE_PROCESSES = 13
_WRONG_SCAN = 0.02  # the relative error from which a peer's scan is marked

Failures = dict[tuple[str, str], str]  # by workload and implementation
Source = Callable[[], Sequence[Workload]]  # makes the workloads again, in another process


def get_ready(out: Path) -> None:
    if not torch.cuda.is_available() or triton.knobs.runtime.interpret:
        sys.exit("this needs a GPU, and TRITON_INTERPRET unset")
    out.mkdir(parents=True, exist_ok=True)
    triton_ops.flags.allow_fallback = False


def copy_bandwidth() -> float:
    """Bytes read and written for each microsecond, by a large device-to-device copy."""
    source = torch.randn(1 << 29, device="cuda")
    target = torch.empty_like(source)
    return 2 * source.nbytes / device_microseconds(lambda: target.copy_(source))


def setting(bandwidth: float) -> dict[str, Any]:
    versions = {"torch": torch.__version__, "triton": triton.__version__}
    return {"device": torch.cuda.get_device_name(), **versions, "copy_tb_per_s": bandwidth / 1e6}


def complain(rows: Sequence[dict[str, Any]]) -> int:
    """Prints our failures and wrong results, and gives the exit status."""
    faults = {
        row["name"]: fault for row in rows if (fault := row["ours"].get("failed") or row["ours"]["wrong"])
    }
    for name, fault in faults.items():
        print(f"{name}: {fault}", file=sys.stderr)
    return int(bool(faults))


def peak_bytes(call: Callable[[], object]) -> int:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return torch.cuda.max_memory_allocated() - before


def _peers(workload: Workload, implementations: Sequence[str]) -> list[str]:
    return [each for each in implementations if each != "compile" or workload.is_compiled]


def _function(workload: Workload, implementation: str) -> Callable[..., Any]:
    if implementation != "compile":
        return functools.partial(workload.call, triton_ops if implementation == "ours" else torch)
    torch.compiler.reset()
    has_backward = workload.family == "loss"  # which Dynamo leaves to the engine, and Inductor compiles apart
    return torch.compile(lambda *args: workload.call(torch, *args), fullgraph=not has_backward, dynamic=False)


def _named_workloads() -> Sequence[Workload]:
    return WORKLOADS


def compile_beside_others() -> None:
    """Choices that Inductor tuned while other processes share the GPU would make it look slow."""
    from torch._inductor import config

    config.autotune_local_cache, config.compile_threads = False, 1


def _fill_caches(source: Source, names: Sequence[str], implementations: Sequence[str]) -> Failures:
    compile_beside_others()
    failures: Failures = {}
    for workload in (each for each in source() if each.name in names):
        args = workload.make()
        for implementation in _peers(workload, implementations):
            try:
                _function(workload, implementation)(*args)
                torch.cuda.synchronize()
            except Exception as error:
                failures[workload.name, implementation] = f"{type(error).__name__}: {error}"[:300]
        del args
        if not failures:
            torch.cuda.empty_cache()
    triton_ops.testing.finish_compiling()  # or aten would stand in while a routed call is timed
    return failures


def compile_in_parallel(
    workloads: Sequence[Workload], implementations: Sequence[str], source: Source = _named_workloads
) -> Failures:
    """Also finds the calls that fail, where they cannot take the measuring process's CUDA context along."""

    def one_process_after_another(batches: Sequence[Sequence[str]]) -> Failures:
        failures: Failures = {}
        for names in batches:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                failures |= pool.submit(_fill_caches, source, names, implementations).result()
        return failures

    small = [workload.name for workload in workloads if workload.family != "big"]
    big = [[workload.name] for workload in workloads if workload.family == "big"]
    processes = max(1, min(_COMPILE_PROCESSES, multiprocessing.cpu_count() - 2, len(small)))
    queues = [big[::2], big[1::2], *([small[start::processes]] for start in range(processes))]
    with ThreadPoolExecutor(len(queues)) as threads:
        return dict(
            item for found in threads.map(one_process_after_another, queues) for item in found.items()
        )


def _on_a_copy(workload: Workload, target: Tensor, *others: Tensor) -> Tensor:
    return workload.call(torch, target.clone(), *others)


def _problem(workload: Workload, args: tuple[Tensor, ...], result: Any, implementation: str) -> str | None:
    call = functools.partial(workload.call, torch)
    if re.search("reduce|l2", workload.name):
        return mismatch(result, call, args, {}, REDUCTION, strides=implementation == "ours")
    if re.search(
        "norm/(batch|group|instance|frozen|one)|window/|scatter/|deterministic/|loss/", workload.name
    ):
        return mismatch(result, call, args, {}, Rule(noisy=True), strides=implementation == "ours")
    if workload.family in ("variance", "norm"):
        return mismatch(result, call, args, {}, Rule("reduction", noisy=True))
    if "topk" in workload.name:  # eager's ties are in no order
        values, indices = result
        right = torch.equal(values, call(*args).values) and torch.equal(args[0].gather(-1, indices), values)
        return None if right else "not the largest values, or not at their indices"
    if "fold_" in workload.name and "unfold" not in workload.name:
        return mismatch(result, call, args, {}, REDUCTION, strides=implementation == "ours")
    if re.search("float32/gelu(-tanh)?$|SwiGLU", workload.name):  # other roundings than eager's, and several
        noise = NOISE_ULPS * torch.finfo(torch.float32).eps * result.abs().float()
        return mismatch(result, call, args, {}, Rule(atol=noise))
    if workload.name.endswith("bfloat16/logaddexp"):  # near 0 its terms cancel, which are up to 1
        return mismatch(result, call, args, {}, Rule(atol=torch.finfo(torch.float32).eps))
    if not re.search("scan|recurrence", workload.name):
        return mismatch(result, call, args, {}, strides=implementation == "ours")
    if workload.family != "big" and implementation == "ours":
        return mismatch(result, call, args, {}, SCAN)
    if workload.family == "big":  # one long cumsum, of which float64 holds only a piece at a time
        pairs = zip(result.split(scans.PIECE), scans.exact_cumsum(args[0]))
    else:
        pairs = zip(
            *(each if isinstance(each, tuple) else (each,) for each in (result, in_float64(call, args, {})))
        )
    if implementation == "ours":
        return next(
            filter(None, (value_mismatch(piece, exact, exact.clone, SCAN) for piece, exact in pairs)), None
        )
    error = scans.relative_error(pairs)
    return f"relative error {error:.0%}" if error > _WRONG_SCAN else None


def measure(
    workload: Workload, implementations: Sequence[str], bandwidth: float, failures: Failures
) -> dict[str, Any]:
    torch.cuda.empty_cache()
    torch.manual_seed(0)
    args = workload.make()
    row: dict[str, Any] = {"name": workload.name, "family": workload.family}
    row["floor_us"] = workload.floor_bytes(args, workload.call(torch, *args)) / bandwidth
    if (workload.name, "ours") not in failures:  # or aten might stand in for a kernel that is not on disk
        _function(workload, "ours")(*args)
        triton_ops.testing.finish_compiling()
    triton_ops.report(reset=True)
    for implementation in _peers(workload, implementations):
        if failure := failures.get((workload.name, implementation)):
            row[implementation] = {"failed": failure}
            continue
        function = _function(workload, implementation)
        call = functools.partial(function, *args)
        if workload.name.split(" of ")[0].endswith("_"):  # it writes its first argument
            problem = mismatch(
                function(args[0].clone(), *args[1:]), functools.partial(_on_a_copy, workload), args, {}
            )
            microseconds = device_microseconds(call)
        else:
            microseconds = device_microseconds(call)  # first: after a check in float64 the GPU may throttle
            problem = _problem(workload, args, call(), implementation)
        row[implementation] = {"us": microseconds, "peak_bytes": peak_bytes(call), "wrong": problem}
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
