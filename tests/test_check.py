"""The gate passes, and it can fail."""

import math

import pytest
import torch
from helpers import DEVICE, rand, run_python, tensor

from triton_ops.testing.cases import Case
from triton_ops.testing.check import run_cases
from triton_ops.testing.compare import mismatch


@pytest.mark.xdist_group("memory")
def test_command_picks_its_own_mode_and_passes():
    done = run_python("-m", "triton_ops", "check", TRITON_INTERPRET=None)
    assert done.returncode == 0, done.stdout + done.stderr
    assert ("speed-up" if DEVICE == "cuda" else "interpreter") in done.stdout
    assert done.stdout.endswith(" passed, 0 failed\n")


def test_a_wrong_kernel_fails_the_command(monkeypatch, capsys):
    from triton_ops import __main__ as command

    monkeypatch.setattr(torch.ops.triton_ops, "add", torch.ops.triton_ops.sub)
    cases = [Case("add", "planted", (rand(9), rand(9))), Case("neg", "sound", (rand(9),))]
    monkeypatch.setattr(command, "built_in_cases", lambda device: cases)
    assert command._check() == 1
    assert (
        "9 of 9 elements differ" in (printed := capsys.readouterr().out) and "1 passed, 1 failed" in printed
    )


def test_a_fallback_or_an_empty_run_does_not_pass():
    assert not run_cases([Case("neg", "complex", (rand(3) * 1j,))], timed=False)
    assert not run_cases([], timed=False)


@pytest.mark.parametrize(
    ("spoil", "word"),
    [
        (lambda x: x.contiguous(), "strides"),
        (lambda x: x.float(), "dtype"),
        (lambda x: x[1:], "shape"),
        (lambda x: x.float().double(), "differ"),
        (lambda x: x * (1 + 2**-49), "differ"),
        (lambda x: x.where(x != x.max(), math.nan), "1 of 12"),
        (lambda x: x.where(x != x.max(), math.inf), "1 of 12"),
    ],
)
def test_comparison_notices(spoil, word):
    x = rand(3, 4, dtype=torch.float64).t()
    assert mismatch(-x, torch.neg, [x], {}) is None
    assert word in mismatch(spoil(-x), torch.neg, [x], {})


def test_comparison_does_not_excuse_a_finite_result_for_a_special_one():
    for special in (math.inf, math.nan):
        assert mismatch(tensor([1e38]), torch.neg, [tensor([special])], {})
