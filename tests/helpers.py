import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import registry
import triton_ops
from triton_ops import _compat
from triton_ops.testing.compare import mismatch, reduction_mismatch, scan_mismatch

DEVICE = "cpu" if _compat.INTERPRETING else "cuda"
ROOT = Path(__file__).parents[1]
QUICKLY = {"fast_mode": True, "check_undefined_grad": False}  # for gradgradcheck: gradcheck covers the latter
JUDGES = {entry.ours: scan_mismatch for entry in registry.SCANS}
JUDGES |= {entry.ours: reduction_mismatch for entry in registry.REDUCTIONS}


def each_op(keep=lambda entry: True):
    return pytest.mark.parametrize("entry", [e for e in registry.OPS if keep(e)], ids=lambda entry: entry.id)


def each_pointwise(keep=lambda entry: True):
    return pytest.mark.parametrize(
        "entry", list(filter(keep, registry.POINTWISE)), ids=lambda entry: entry.id
    )


def each_of_engine_sample(keep=lambda entry: True):
    return each_op(lambda entry: entry.family == "pointwise" and keep(entry))


def each_scan(keep=lambda entry: True):
    return each_op(lambda entry: entry.family == "scan" and keep(entry))


def each_reduction(keep=lambda entry: True):
    return each_op(lambda entry: entry.family == "reduction" and keep(entry))


def values_of(result):
    return result[0] if isinstance(result, tuple) else result


def rand(*shape, dtype=torch.float32):
    """Never 0 unless bool, so that anything can be a divisor."""
    if dtype == torch.bool:
        return torch.rand(shape, device=DEVICE) < 0.5
    if dtype.is_floating_point:
        values = torch.randn(shape, device=DEVICE, dtype=torch.float64)
        return (values + 0.25 * values.sign()).to(dtype)
    values = torch.randint(1, 100, shape, device=DEVICE)
    return (values * (1 - 2 * rand(*shape, dtype=torch.bool) * dtype.is_signed)).to(dtype)


def tensor(data, dtype=None):
    return torch.tensor(data, dtype=dtype, device=DEVICE)


def operands_for(entry, make, dtype=torch.float32):
    return entry.make_operands(make, dtype)


def mixed_layouts(entry, dtype=torch.float32, rows=5, columns=7):
    def make(position, dtype):
        return rand(rows, columns, dtype=dtype) if position % 2 else rand(columns, rows, dtype=dtype).t()

    return operands_for(entry, make, dtype)


def assert_matches(ours, eager, *args, atol=0, **kwargs):
    """Returns our result, having checked that a kernel made it and that it is eager's."""
    before = triton_ops.report()
    result = ours(*args, **kwargs)
    after = triton_ops.report()
    assert after.kernel_calls > before.kernel_calls and after.fallbacks == before.fallbacks
    if judge := JUDGES.get(ours):
        problem = judge(result, eager, args, kwargs)
        assert problem is None, problem
        return result
    in_place = triton_ops.flags.use_stride_compute_kernel
    # On the CPU eager casts mixed operands first, and follows the strides of those copies.
    types = {arg.dtype for arg in args if isinstance(arg, torch.Tensor)}
    comparable = DEVICE == "cuda" or types <= {result.dtype} or eager in (torch.where, torch.Tensor.to)
    problem = mismatch(result, eager, args, kwargs, strides=in_place and comparable, atol=atol)
    assert problem is None, problem
    assert in_place or result.is_contiguous(memory_format=_explicit_format(kwargs))
    return result


def _explicit_format(kwargs):
    given = kwargs.get("memory_format")
    return torch.contiguous_format if given in (None, torch.preserve_format) else given


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def paths_taken():
    return {row.why for row in triton_ops.report(reset=True).rows}


def run_python(*args, **environment):
    """A variable set to None is removed."""
    merged = {**os.environ, **environment}
    merged["PYTHONPATH"] = os.pathsep.join(
        filter(None, [str(ROOT), str(ROOT / "tests"), merged.get("PYTHONPATH")])
    )
    env = {name: value for name, value in merged.items() if value is not None}
    return subprocess.run(
        [sys.executable, *args], env=env, cwd=ROOT, capture_output=True, text=True, timeout=420
    )
