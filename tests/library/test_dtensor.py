"""DTensors on several ranks. The checks are in dtensor_checks.py."""

import functools
import json
import tempfile
from pathlib import Path

import pytest
from dtensor_checks import harness
from helpers import run_python


@functools.cache
def outcomes(ranks):
    """For each rank and check: a traceback, or how many of our kernels ran.

    One rank has the GPU. Several run interpreted: NCCL wants a GPU for each, and gloo crashes on DTensors there.
    """
    device, interpret = ("cuda", None) if ranks == 1 else ("cpu", "1")
    environment = {"TRITON_INTERPRET": interpret, "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    if device == "cpu":  # forked ranks cannot use the GPU, which Dynamo would ask for its random state
        environment["CUDA_VISIBLE_DEVICES"] = ""
    with tempfile.TemporaryDirectory() as folder:
        done = run_python(
            "tests/support/scripts/dtensor_checks.py",
            device,
            str(ranks),
            folder,
            *harness.CHECKS[ranks],
            **environment,
        )
        assert done.returncode == 0, done.stderr
        return [json.loads(Path(folder, f"{rank}.json").read_text()) for rank in range(ranks)]


def cases():
    for ranks, checks in harness.CHECKS.items():
        marks = [pytest.mark.xdist_group(f"{ranks} ranks"), pytest.mark.long]
        if ranks == 1:
            marks.append(pytest.mark.gpu)
        for check in checks:
            yield pytest.param(ranks, check, marks=marks)


@pytest.mark.parametrize(("ranks", "check"), list(cases()))
def test_on_ranks(ranks, check):
    for outcome in (each[check] for each in outcomes(ranks)):
        assert isinstance(outcome, int), outcome
        assert bool(outcome) == (not check.startswith("errors"))
