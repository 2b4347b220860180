"""Device time and wall time of a call."""

import statistics
import time
from collections.abc import Callable, Sequence

import torch

from triton_ops._compat.device import stall_device

_FLUSH_BYTES = 128 << 20
_CYCLES_PER_SECOND = 2e9
_HEAD_START_CYCLES = 200_000  # for each call, beside twice its host time
_BUDGET_MICROSECONDS = 200_000
_RUN_MICROSECONDS = 10_000


def device_microseconds(call: Callable[[], object], repeats: int = 25) -> float:
    """The median of up to `repeats` event-timed calls, each from a cold L2 cache, with host time hidden."""
    call()
    start = time.perf_counter()
    call()
    head_start = _HEAD_START_CYCLES + int(2 * (time.perf_counter() - start) * _CYCLES_PER_SECOND)
    first = _timed(call, 1, head_start)[0]
    repeats = max(3, min(repeats, int(_BUDGET_MICROSECONDS / first)))
    return statistics.median(_timed(call, repeats, head_start))


def _timed(call: Callable[[], object], repeats: int, head_start: int) -> list[float]:
    flush = torch.empty(_FLUSH_BYTES, dtype=torch.uint8, device="cuda")
    events = [
        (torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)) for _ in range(repeats)
    ]
    stall_device(head_start * (repeats + 1))
    for start, end in events:
        flush.zero_()
        start.record()
        call()
        end.record()
    torch.cuda.synchronize()
    return [1000 * start.elapsed_time(end) for start, end in events]


def run_microseconds(call: Callable[[], object], repeats: int) -> float:
    """The mean wall time of a call in one run of them, from an idle device to an idle device."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    torch.cuda.synchronize()
    return 1e6 * (time.perf_counter() - start) / repeats


def wall_microseconds(calls: Sequence[Callable[[], object]], rounds: int = 5) -> list[float]:
    """For each, the median time of a call in a run of them, which host or device may limit."""
    for call in calls:
        call()
    lengths = [max(2, min(200, int(_RUN_MICROSECONDS / run_microseconds(call, 1)))) for call in calls]
    times = [list(map(run_microseconds, calls, lengths)) for _ in range(rounds)]
    return list(map(statistics.median, zip(*times)))
