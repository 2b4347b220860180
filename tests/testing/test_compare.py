"""The comparison behind the gate notices what it should, and no more."""

import math

import pytest
import torch
from helpers import rand, tensor

from triton_ops.testing import compare
from triton_ops.testing.compare import REDUCTION, SCAN, Rule, mismatch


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


def test_the_worst_element_is_named_across_chunks(monkeypatch):
    monkeypatch.setattr(compare, "_PIECE", 8)
    x = torch.ones_like(rand(3, 20))
    ours = -x
    ours[0, 1], ours[2, 13], ours[1, 19] = -1.5, 8, -2
    assert mismatch(ours, torch.neg, [x], {}) == (
        "3 of 60 elements differ; the worst is at [2, 13]: ours is 8.0, eager's is -1.0, and float64 gives -1.0"
    )


def test_being_better_than_eager_passes():
    x = tensor([1e20, 1.0, 1.0])
    assert mismatch(x[0], torch.linalg.vector_norm, [x], {}, REDUCTION) is None


@pytest.mark.parametrize("rule", [Rule(noisy=True), SCAN, REDUCTION], ids=["noisy", "scan", "reduction"])
@pytest.mark.parametrize(
    ("dtype", "error"), [(torch.float32, 1e-5), (torch.float64, 1e-10), (torch.half, 1e-2)]
)
def test_allowances_are_small(rule, dtype, error):
    x = (1 + rand(4, 8).abs()).to(dtype)
    reference = (lambda x: x.sum(1)) if rule is REDUCTION else (lambda x: x.cumsum(1))
    right = reference(x.double())
    assert mismatch(right.to(dtype), reference, [x], {}, rule) is None
    assert "differ" in mismatch((right * (1 + error)).to(dtype), reference, [x], {}, rule)


def test_one_wild_element_of_eager_excuses_no_other():
    def reference(x):
        return x * 2 if x.dtype == torch.float64 else (x * 2).index_fill(0, tensor([0]), 1e6)

    x = rand(50)
    assert "differ" in mismatch(x * 2.01, reference, [x], {}, Rule(noisy=True))


@pytest.mark.parametrize("rule", [Rule(), Rule(noisy=True), SCAN, REDUCTION], ids=lambda rule: rule.kind)
@pytest.mark.parametrize("lost", [math.inf, math.nan, 0.0])
def test_agreeing_with_float64_passes_where_eager_is_lost(rule, lost):
    def reference(x):
        return x * 2 if x.dtype == torch.float64 else torch.full_like(x, lost)

    x = rand(50)
    assert mismatch(x * 2, reference, [x], {}, rule) is None
    assert "differ" in mismatch(x * 5, reference, [x], {}, rule)
