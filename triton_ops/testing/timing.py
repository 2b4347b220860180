"""Device time of a call."""

import statistics
from collections.abc import Callable

import torch

from triton_ops import _compat

_FLUSH_BYTES = 128 << 20
_HEAD_START_CYCLES = 200_000  # for each call: about 100 µs
_BUDGET_MICROSECONDS = 200_000


def device_microseconds(call: Callable[[], object], repeats: int = 25) -> float:
    """The median of up to `repeats` event-timed calls, each from a cold L2 cache, with host time hidden."""
    call()
    first = _timed(call, 1)[0]
    return statistics.median(_timed(call, max(3, min(repeats, int(_BUDGET_MICROSECONDS / first)))))


def _timed(call: Callable[[], object], repeats: int) -> list[float]:
    flush = torch.empty(_FLUSH_BYTES, dtype=torch.uint8, device="cuda")
    events = [
        (torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)) for _ in range(repeats)
    ]
    _compat.stall_device(_HEAD_START_CYCLES * (repeats + 1))
    for start, end in events:
        flush.zero_()
        start.record()
        call()
        end.record()
    torch.cuda.synchronize()
    return [1000 * start.elapsed_time(end) for start, end in events]
