"""Runs cases through torch.ops, compares them with eager, and prints a table."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from triton_ops import flags, ledger
from triton_ops.testing.cases import Case
from triton_ops.testing.compare import mismatch
from triton_ops.testing.timing import device_microseconds

_ROW = "{:<12} {:<32} {:<21} {:<6}"
_TIMES = " {:>9} {:>9} {:>9}"


def run_cases(cases: Iterable[Case], *, timed: bool) -> bool:
    """Whether something was checked and nothing failed."""
    print(
        _ROW.format("op", "inputs", "path", "result")
        + _TIMES.format("ours µs", "eager µs", "speed-up") * timed
    )
    passed = failed = 0
    for case in cases:
        ours, eager = getattr(torch.ops.triton_ops, case.op), getattr(torch.ops.aten, case.aten or case.op)
        ledger.report(reset=True)
        try:
            with flags.override(allow_fallback=False):
                problem = _problem(case, ours, eager)
        except Exception as error:  # one broken case must not hide the others
            problem = f"{type(error).__name__}: {error}"
        path = next((row.why for row in ledger.report().rows if row.where != "copy"), "none")
        line = _ROW.format(case.op, case.inputs, path, "FAILED" if problem else "ok")
        if problem:
            line += f"\n    {problem}"
        elif timed:
            mine, theirs = _time(case, ours), _time(case, eager)
            line += _TIMES.format(f"{mine:.0f}", f"{theirs:.0f}", f"{theirs / mine:.2f}x")
        print(line.rstrip(), flush=True)
        passed, failed = passed + (not problem), failed + bool(problem)
    print(f"\n{passed} passed, {failed} failed")
    return passed > 0 and failed == 0


def _problem(case: Case, ours: Callable[..., Tensor], eager: Callable[..., Tensor]) -> str | None:
    def on_a_copy(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        def call(first: Tensor, *rest: Any, **kwargs: Any) -> Tensor:
            return function(
                first.new_empty_strided(first.shape, first.stride()).copy_(first), *rest, **kwargs
            )

        return call if case.op.endswith("_") else function

    result = on_a_copy(ours)(*case.args, **case.kwargs)
    if case.judge:
        return case.judge(result, eager, case.args, dict(case.kwargs))
    strides = flags.use_stride_compute_kernel
    return mismatch(result, on_a_copy(eager), case.args, dict(case.kwargs), strides=strides)


def _time(case: Case, function: Callable[..., Tensor]) -> float:
    return device_microseconds(lambda: function(*case.args, **case.kwargs))
