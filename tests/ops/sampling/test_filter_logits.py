"""filter_logits."""

import math
from fractions import Fraction

import pytest
import torch
from helpers import DEVICE, assert_same, paths_taken, rand, tensor
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

import triton_ops
from triton_ops import dtypes, filter_logits, flags
from triton_ops.kernels.sampling import plan
from triton_ops.ops.sampling.filter_logits import _formula

f16, bf16, f32, f64 = dtypes.FLOATS
INF, NAN = math.inf, math.nan


def expected_of(row, top_k=None, top_p=None, min_p=None):
    """The kept indices of one row, in plain Python."""
    order = sorted(range(len(row)), key=lambda i: -row[i])[:top_k]
    masses = [math.exp(row[i] - row[order[0]]) for i in order]
    if top_p is not None and top_p < 1:
        goal, before, count = Fraction(top_p * math.fsum(masses)), Fraction(masses[0]), 1
        while before < goal:
            before, count = before + Fraction(masses[count]), count + 1
        order = order[:count]
    return sorted(i for i, mass in zip(order, masses) if mass >= (min_p or 0) and row[i] > -INF)


def kept(logits):
    return [row.isneginf().logical_not().nonzero().flatten().tolist() for row in logits]


def check(x, **options):
    for found in (filter_logits(x, **options), _formula(x, **options)):
        assert kept(found) == [expected_of(row, **options) for row in x.tolist()]
        assert_same(found, x.masked_fill(found.isneginf(), -INF))


@pytest.fixture
def one_warp(monkeypatch, fresh_plans):
    """So that a short row is several tiles, and needs every kind of pass."""
    monkeypatch.setattr(plan, "PROGRAMS", {})
    monkeypatch.setattr(plan, "LARGEST_PROGRAM", (1, 4))


ROWS = {
    "normal": lambda n: rand(1, n) * 2,
    "peaked": lambda n: rand(1, n) * 12,
    "ties": lambda n: (rand(1, n) * 2).round(),
    "equal": lambda n: rand(1, n) * 0,
    "masked": lambda n: rand(1, n).masked_fill(rand(1, n) > 0, -INF),
    "far_apart": lambda n: rand(1, n).masked_fill(rand(1, n) > 0, -6e4),
    "one_slot": lambda n: rand(1, n) + 9 * (torch.arange(n, device=DEVICE) % 32 == 0),
}
FILTERS = [{"top_k": 5}, {"top_k": 250}, {"top_p": 0.83}, {"top_k": 100, "top_p": 0.55, "min_p": 0.04}]


@pytest.mark.usefixtures("one_warp")
@pytest.mark.parametrize("options", FILTERS, ids=lambda options: "-".join(map(str, options.values())))
@pytest.mark.parametrize("kind", ROWS)
def test_the_cut_is_exact(kind, options):
    turn = list(ROWS).index(kind) + FILTERS.index(options)
    check(ROWS[kind](384 if turn % 2 else 301).to((f32, bf16, f32, f16, f64)[turn % 5]), **options)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", dtypes.FLOATS, ids=dtypes.short_name)
@pytest.mark.parametrize("size", [1000, 50257, 131072])
def test_a_whole_vocabulary(dtype, size):
    x = torch.cat([make(size) for make in ROWS.values()] * 3).to(dtype)
    for top_k, top_p in ((50, 1.0), (20_000, 1.0), (size, 0.9), (size, 0.999999), (3000, 0.3)):
        least, most = (
            _formula(x, top_k=top_k, top_p=1 - (1 - top_p) * (1 + slack)) for slack in (1e-6, -1e-6)
        )
        found = filter_logits(x, top_k=top_k, top_p=top_p)
        assert ((found == least) | (found == most)).all()


def test_the_same_as_transformers():
    x = rand(3, 100) * 3
    expected = x
    for warper in (TopKLogitsWarper(30), TopPLogitsWarper(0.9), MinPLogitsWarper(0.05)):
        expected = warper(None, expected)
    assert_same(filter_logits(x, top_k=30, top_p=0.9, min_p=0.05), expected)


@pytest.mark.parametrize(
    ("options", "count"),
    [
        ({"top_p": 0.0}, 1),
        ({"top_p": 0.9}, 9),
        ({"top_p": 0.7}, 7),
        ({"top_p": 1}, 10),
        ({"top_k": 1}, 1),
        ({"top_k": 99}, 10),
        ({"min_p": 1.0}, 10),
        ({}, 10),
    ],
)
def test_ties_go_to_the_lowest_index_and_one_token_stays(options, count):
    x = tensor([[0.0, -0.0] * 5])
    assert kept(filter_logits(x, **options)) == kept(_formula(x, **options)) == [list(range(count))]


def test_each_row_has_its_own_options():
    x, ks, ps = rand(2, 2, 20), tensor([[3, 20], [7, 2**40]]), tensor([0.5, 1.0], f16)
    found = filter_logits(x, top_k=ks, top_p=ps, min_p=torch.tensor(0.125))
    rows = zip(x.flatten(0, 1).tolist(), ks.flatten().tolist(), ps.tolist() * 2)
    assert kept(found.flatten(0, 1)) == [expected_of(*row, 0.125) for row in rows]


@pytest.mark.parametrize("dtype", [f32, bf16])
@pytest.mark.parametrize("function", [filter_logits, _formula])
def test_values_at_the_ends_of_the_range(function, dtype):
    most = torch.finfo(dtype).max
    x = tensor([[1, NAN, 3], [-INF] * 3, [1, INF, INF], [-most, most, 0], [-most, -INF, -most]], dtype)
    expected = [[1, NAN, 3], [-INF] * 3, [-INF, INF, -INF], [-INF, most, -INF], [-most, -INF, -INF]]
    assert_same(function(x, top_k=2, top_p=0.5, min_p=0.5), tensor(expected, dtype))


def test_min_p_is_exact_beside_a_large_peak():
    assert kept(filter_logits(tensor([[2.0**26, 2.0**26 - 4]]), min_p=0.03)) == [[0]]


def test_any_layout(path_flags):
    x = rand(30, 2, 2).permute(2, 1, 0)[..., ::2]
    assert_same(filter_logits(x, top_k=4), _formula(x, top_k=4))


@pytest.mark.parametrize("strides", [(2**31 + 8, 1), (1, 2**30 + 8)])
def test_few_elements_with_huge_strides(strides):
    x = tensor([[1, 5, 2], [7, 3, 4]], f16)
    far = torch.empty_strided(x.shape, strides, dtype=f16, device=DEVICE).copy_(x)
    assert kept(filter_logits(far, top_k=2)) == [[1, 2], [0, 2]]
    assert triton_ops.sample(far, top_p=0.1).tolist() == [1, 0]
    assert paths_taken() == {"rows, 64-bit"}


@pytest.mark.parametrize("shape", [(0, 4), (3, 0)])
def test_empty(shape):
    assert filter_logits(rand(*shape), top_p=0.5).shape == shape


def test_the_gradient_passes_through_the_kept_tokens():
    x = tensor([1.0, 4, 3, 2]).requires_grad_()
    assert torch.autograd.grad(filter_logits(x, top_k=2), x, tensor([5.0, 6, 7, 8]))[0].tolist() == [
        0,
        6,
        7,
        0,
    ]
    assert torch.func.jvp(lambda x: filter_logits(x, top_k=2), (x,), (x,))[1].tolist() == [0, 4, 3, 0]


def test_vmap():
    x, ks = rand(2, 3, 6), tensor([1, 2, 3])
    assert_same(
        torch.vmap(lambda x, k: filter_logits(x, top_k=k), (1, 0), 1)(x, ks), filter_logits(x, top_k=ks)
    )
    found = torch.vmap(lambda k: filter_logits(x[0, 0], top_k=k))(ks)
    assert_same(found, filter_logits(x[0, :1].expand(3, 6), top_k=ks))


@pytest.mark.usefixtures("fresh_compiler")
def test_opcheck_and_the_gate():
    x, ks = rand(6, 2).t(), tensor([2, 4])
    outcomes = torch.library.opcheck(torch.ops.triton_ops.filter_logits.default, (x, ks), {"top_p": 0.8})
    assert set(outcomes.values()) == {"SUCCESS"}
    triton_ops.testing.assert_matches_eager(filter_logits, x, top_k=ks, top_p=0.8)


BAD = [
    *({"top_k": bad} for bad in (0, -1, 2.5, True, torch.tensor([1, 0]), torch.tensor([1.0, 2.0]))),
    *({"top_p": bad} for bad in (-0.1, 1.5, NAN, torch.tensor([0.5, 2.0]), torch.tensor([0.5] * 3))),
    *({"min_p": bad} for bad in (2, "0.5", torch.tensor([[0.5], [0.5]]))),
]


@pytest.mark.parametrize("options", BAD, ids=str)
@pytest.mark.parametrize("function", [filter_logits, triton_ops.sample])
def test_bad_options_are_refused(function, options):
    with (
        flags.override(allow_fallback=True),
        pytest.raises((ValueError, RuntimeError, TypeError), match=next(iter(options))),
    ):
        function(torch.randn(2, 4), **options)


def test_a_known_plan_still_checks_its_numbers(driver):
    x = rand(1, 4)
    for _ in range(2):
        filter_logits(x, top_k=2, top_p=0.5)
    for bad in ({"top_k": 0, "top_p": 0.5}, {"top_k": 2, "top_p": 1.01}, {"top_k": 2, "top_p": NAN}):
        with pytest.raises(ValueError, match="must be"):
            filter_logits(x, **bad)
