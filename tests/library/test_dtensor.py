"""DTensors on several ranks. The checks are in dtensor_checks.py."""

import functools
import json
import re
import tempfile
from pathlib import Path

import pytest
from helpers import ROOT, run_python

ALL = re.findall(r"^def check_(\w+)", (ROOT / "tests/support/dtensor_checks.py").read_text(), re.MULTILINE)
EXCHANGES = [name for name in ALL if re.search("exchange|norm", name)]
CHECKS = {
    1: ["families", "norms_keep_precision_and_range", "your_own_ops", "writes", "inductor"],
    2: [*EXCHANGES, "inductor"],
    3: [name for name in ALL if name not in ("inductor", "two_mesh_dims")],
    4: ["two_mesh_dims"],
}


@functools.cache
def outcomes(ranks):
    """For each rank and check: a traceback, or how many of our kernels ran.

    One rank has the GPU. Several run interpreted: NCCL wants a GPU for each, and gloo crashes on DTensors there.
    """
    device, interpret = ("cuda", None) if ranks == 1 else ("cpu", "1")
    environment = {"TRITON_INTERPRET": interpret, "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    with tempfile.TemporaryDirectory() as folder:
        done = run_python(
            "tests/support/dtensor_checks.py", device, str(ranks), folder, *CHECKS[ranks], **environment
        )
        assert done.returncode == 0, done.stderr
        return [json.loads(Path(folder, f"{rank}.json").read_text()) for rank in range(ranks)]


@pytest.mark.parametrize(
    ("ranks", "check"),
    [
        pytest.param(
            ranks, check, marks=[pytest.mark.xdist_group(f"{ranks} ranks"), *[pytest.mark.gpu] * (ranks == 1)]
        )
        for ranks, checks in CHECKS.items()
        for check in checks
    ],
)
def test_on_ranks(ranks, check):
    for outcome in (each[check] for each in outcomes(ranks)):
        assert isinstance(outcome, int), outcome
        assert bool(outcome) == (not check.startswith("errors"))
