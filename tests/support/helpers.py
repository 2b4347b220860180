import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import registry
import triton_ops
from triton_ops.testing.compare import Rule
from triton_ops.testing.gate import Trial
from triton_ops.testing.layouts import DEVICE, random_values
from triton_ops.testing.subjects import subject_of

ROOT = Path(__file__).parents[2]
QUICKLY = {"fast_mode": True, "check_undefined_grad": False}  # for gradgradcheck: gradcheck covers the latter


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
    return each_op(lambda entry: entry.family == "reduce" and keep(entry))


def opinfo_of(entry):
    from torch.testing._internal import common_utils
    from torch.testing._internal.common_methods_invocations import op_db  # slow, and freezes torch.backends

    common_utils.extract_test_fn = lambda: None  # it reads every frame's source, to look for a unittest

    return next(info for info in op_db if (info.name, info.variant_test_name) == entry.opinfo)


def values_of(result):
    return result[0] if isinstance(result, tuple) else result


def rand(*shape, dtype=torch.float32):
    return random_values(shape, dtype)


def tensor(data, dtype=None):
    return torch.tensor(data, dtype=dtype, device=DEVICE)


def operands_for(entry, make, dtype=torch.float32):
    return entry.make_operands(make, dtype)


def mixed_layouts(entry, dtype=torch.float32, rows=5, columns=7):
    def make(position, dtype):
        return rand(rows, columns, dtype=dtype) if position % 2 else rand(columns, rows, dtype=dtype).t()

    return operands_for(entry, make, dtype)


def assert_matches(ours, eager, *args, atol=0, **kwargs):
    """The gate under the current flags, with no allowance for noise but `atol`. Returns our result."""
    subject = subject_of(ours, args, kwargs, eager)
    subject = replace(subject, rule=Rule(subject.rule.kind, atol=atol))
    return Trial(subject, args, kwargs).check_values({})


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def report_rows():
    return {(row.op, row.where, row.why): row.calls for row in triton_ops.report(reset=True).rows}


def paths_taken():
    return {row.why for row in triton_ops.report(reset=True).rows}


def run_python(*args, **environment):
    """A variable set to None is removed."""
    merged = {**os.environ, **environment}
    merged["PYTHONPATH"] = os.pathsep.join(
        filter(None, [str(ROOT), str(ROOT / "tests/support"), merged.get("PYTHONPATH")])
    )
    env = {name: value for name, value in merged.items() if value is not None}
    return subprocess.run(
        [sys.executable, *args], env=env, cwd=ROOT, capture_output=True, text=True, timeout=420
    )


def compiler_output(*args, **environment):
    """The JSON that a Python without the interpreter prints."""
    done = run_python(*args, TRITON_INTERPRET=None, **environment)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)
