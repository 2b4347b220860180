"""sample."""

import math

import pytest
import torch
from helpers import DEVICE, assert_same, rand, tensor

import triton_ops
from triton_ops import dtypes, flags, sample
from triton_ops.kernels.sampling import plan
from triton_ops.ops.sampling.sample import _formula

f16, bf16, f32, f64 = dtypes.FLOATS
INF, NAN = math.inf, math.nan
DRAWS = 1_000_000 if DEVICE == "cuda" else 60


def probabilities(row, temperature=1.0, top_k=None, top_p=1.0, min_p=0.0):
    """By a sort, in float64."""
    ranked, order = (row.double() / temperature).sort(descending=True, stable=True)
    shares = ranked[:top_k].softmax(0)
    shares *= (shares.cumsum(0) - shares < top_p) & (shares >= min_p * shares[0])
    return torch.zeros_like(ranked).index_copy(0, order[:top_k], shares / shares.sum())


def assert_drawn_from(tokens, expected):
    """Chi-squared at 1e-6, over bins of neighbours in rank that each expect ten draws or more."""
    assert (expected[tokens] > 0).all()
    ranked, order = expected.sort(descending=True)
    counts, bins = torch.bincount(tokens, minlength=len(expected))[order], min(200, len(tokens) // 10)
    group = ((ranked.cumsum(0) - ranked) * bins).long().clamp(max=bins - 1)
    seen, due = (torch.bincount(group, each.double()) for each in (counts, ranked * len(tokens)))
    statistic, freedom = ((seen - due)[due > 0].square() / due[due > 0]).sum(), (due > 0).sum() - 1
    assert not freedom or torch.special.gammaincc(freedom.double() / 2, statistic / 2) > 1e-6


def by_sorting(x, **options):
    return _formula(x, torch.randint(2**62, x.shape[:-1], device=DEVICE), **options)


OPTIONS = [
    {"temperature": 0.7},
    {"top_p": 0.4},
    {"min_p": 0.3, "temperature": 1.5},
    {"top_k": 6, "top_p": 0.8, "min_p": 0.01},
]
each_options = pytest.mark.parametrize("options", OPTIONS, ids=lambda options: "-".join(options))


@each_options
def test_the_distribution(options):
    row = (rand(24) * 3).round() / 2
    draws = DRAWS // 2 if "top_k" in options else DRAWS
    assert_drawn_from(sample(row.expand(draws, -1), **options), probabilities(row, **options))
    assert_drawn_from(by_sorting(row.expand(20_000, -1), **options), probabilities(row, **options))


@pytest.mark.gpu
@each_options
@pytest.mark.parametrize(
    ("size", "dtype"), [(1000, f16), (5001, f64), (50257, bf16), (131072, f32), (300_000, bf16)]
)
def test_the_distribution_over_a_vocabulary(options, size, dtype):
    row = (rand(size) * 2).to(dtype)
    tokens = sample(row.expand(50_000, -1), **options)
    assert_drawn_from(tokens, probabilities(row, **options))


def test_a_token_of_probability_0_is_never_drawn():
    shares = tensor([0, 1, 0, 3], f64) / 4
    assert_drawn_from(sample(shares.log().float().expand(DRAWS, -1)), shares)


def test_a_slot_with_more_tokens_than_the_program_has_threads(monkeypatch, fresh_plans):
    monkeypatch.setattr(plan, "PROGRAMS", {})
    monkeypatch.setattr(plan, "LARGEST_PROGRAM", (1, 16))
    row = torch.full((1101,), -INF, device=DEVICE).index_fill_(0, tensor([5, 1029, 1093]), 0)
    assert set(sample(row.expand(16, -1)).tolist()) == {5, 1029, 1093}


@pytest.mark.parametrize(
    "options", [{"temperature": 0}, {"top_k": 1}, {"top_p": 0.0}, {"top_p": 1e-30}], ids=str
)
def test_the_argmax_is_the_first(options):
    x = rand(2, 2100).clamp(max=2.5).to(bf16)
    assert_same(sample(x, **options), x.argmax(-1))
    assert_same(by_sorting(x, **options), x.argmax(-1))


@pytest.mark.parametrize("temperature", [1e-300, 1e-40, 1e-3])
def test_a_temperature_near_0_neither_overflows_nor_makes_nan(temperature):
    assert sample(tensor([[3e38, -3e38, 3.1e38, -INF]]), temperature=temperature).tolist() == [2]


def test_a_huge_temperature_still_leaves_out_what_is_masked():
    assert set(sample(tensor([3e38, -INF, -3e38]).expand(12, -1), temperature=1e300).tolist()) == {0, 2}


def test_each_row_has_its_own_options():
    x = tensor([0.0, 0.5, 0.25]).expand(10, 2, 3)
    tokens = sample(x, temperature=tensor([0, 50.0]), top_k=tensor([3, 2]), top_p=tensor(1.0))
    assert set(tokens[:, 0].tolist()) == {1} and set(tokens[:, 1].tolist()) == {1, 2}


def test_a_seed_decides_the_tokens_and_a_generator_keeps_to_itself():
    x, generator = rand(4, 100), torch.Generator(DEVICE)
    state = (torch.cuda if DEVICE == "cuda" else torch).get_rng_state
    before, first = state(), sample(x, generator=generator.manual_seed(1))
    assert not torch.equal(sample(x, generator=generator), first)
    assert_same((sample(x, generator=generator.manual_seed(1)), state()), (first, before))
    torch.manual_seed(1)
    assert_same(sample(x), first)


def test_shapes():
    assert sample(rand(5)).shape == () and sample(rand(0, 5)).shape == (0,)
    assert sample(rand(2, 1).requires_grad_()).tolist() == [0, 0]
    with pytest.raises(RuntimeError, match="a token to draw"):
        sample(rand(2, 0))


@pytest.mark.parametrize("row", [[1, NAN], [-INF, -INF], [INF, 1]], ids=str)
def test_a_row_that_is_no_distribution_is_refused_on_the_host(row):
    with flags.override(allow_fallback=True), pytest.raises(RuntimeError, match="a row of logits"):
        sample(torch.tensor([[0, 1.0], row]))


@pytest.mark.parametrize("bad", [-1.0, INF, NAN])
def test_a_bad_temperature_is_refused(bad):
    with pytest.raises(ValueError, match="temperature"):
        sample(rand(4), temperature=bad)


def test_vmap_follows_its_randomness():
    x = rand(1, 500).expand(4, -1)
    assert len(torch.vmap(sample, randomness="same")(x).unique()) == 1
    assert len(torch.vmap(sample, randomness="different")(x).unique()) > 1
    with pytest.raises(RuntimeError, match="randomness"):
        torch.vmap(sample)(x)
    assert len(torch.vmap(lambda _: sample(x[0]), randomness="different")(x).unique()) > 1


def twice(x, top_p):
    return sample(x, top_p=top_p), sample(x, top_p=top_p), triton_ops.filter_logits(x, top_k=2)


@pytest.mark.usefixtures("fresh_compiler")
def test_compiled_calls_draw_apart():
    x, compiled = rand(2, 500), torch.compile(twice, fullgraph=True)
    first, second, filtered = compiled(x, 0.99)
    assert not torch.equal(first, second) and not torch.equal(first, compiled(x, 0.99)[0])
    assert_same((compiled(x, 0.0)[0], filtered), (x.argmax(-1), triton_ops.filter_logits(x, top_k=2)))


def test_export():
    class Model(torch.nn.Module):
        forward = staticmethod(twice)

    batch = {0: torch.export.Dim("batch")}
    program = torch.export.export(Model(), (rand(2, 50), rand(2).abs()), dynamic_shapes=(batch, batch))
    given, found = (rand(3, 50), tensor([0.5, 0.9, 1.0])), []
    for function in (program.module(), twice):
        torch.manual_seed(1)
        found.append(function(*given))
    assert_same(*found)


def test_the_gate():
    triton_ops.testing.assert_matches_eager(sample, rand(2, 30), top_k=tensor([3, 9]), top_p=0.7)


@pytest.mark.gpu
def test_no_sync_and_a_cuda_graph_draws_anew():
    x, top_p, graph = rand(64, 5000), tensor([0.9] * 64), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        tokens = sample(x, top_k=1000, top_p=top_p)
    graph.replay()
    first = tokens.clone()
    graph.replay()
    assert (first != tokens).sum() > 50
    top_p.zero_()
    graph.replay()
    assert_same(tokens, x.argmax(-1))
