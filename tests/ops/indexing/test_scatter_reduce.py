"""scatter_reduce, and with it both ways to run a scatter: by atomics, and by sorting."""

import functools
import math

import extremes
import pytest
import torch
from extremes import Exact, assert_within_bound, each_float, run, wide
from helpers import DEVICE, QUICKLY, assert_same, paths_taken, rand, tensor
from hypothesis import given, settings, strategies as st
from indexing_calls import deterministic, indices, opinfo_samples, skewed, sort_every_scatter
from layouts import GUARD, shapes, views
from torch.autograd import gradcheck, gradgradcheck

import triton_ops
from triton_ops import dtypes, flags

REDUCTIONS = ("sum", "prod", "mean", "amax", "amin")
each_reduction = pytest.mark.parametrize("reduce", REDUCTIONS)
f64, nan, inf = torch.float64, math.nan, math.inf


@pytest.fixture(params=["as planned", "sorted"])
def either_way(request, fresh_plans, monkeypatch):
    if request.param == "sorted":
        sort_every_scatter(monkeypatch)


def exactly(x, dim, index, src, reduce, include_self=True):
    kind = f64 if x.is_floating_point() else torch.int64
    return (
        x.to(kind)
        .scatter_reduce(dim, index.long(), src.to(kind), reduce, include_self=include_self)
        .to(x.dtype)
    )


@settings(max_examples=20)
@given(data=st.data(), shape=shapes(most=300 if DEVICE == "cpu" else 50_000).filter(len), flag=st.booleans())
def test_generated_layouts(either_way, data, shape, flag):
    dtype, reduce = data.draw(st.sampled_from(dtypes.SUPPORTED[1:])), data.draw(st.sampled_from(REDUCTIONS))
    dim, include_self = data.draw(st.integers(0, len(shape) - 1)), data.draw(st.booleans())
    picked = [data.draw(st.sampled_from([size, size, (size + 1) // 2])) for size in shape]
    picked[dim] = data.draw(st.sampled_from([1, 3, 20, 0]))
    layouts = [data.draw(views(tuple(picked))) for _ in range(2)]
    index = (
        layouts[0]
        .within(indices(max(shape[dim], 1), layouts[0].end + GUARD, dtype=torch.int32))
        .expand(picked)
    )
    source = (
        layouts[1].within(indices(2, layouts[1].end + GUARD).to(dtype)).expand(picked)
    )  # no order rounds their sums
    target = data.draw(views(shape, broadcast=False))
    buffer = indices(50, target.end + 2 * GUARD).to(dtype)
    expected, x = buffer.clone(), target.within(buffer)
    target.within(expected).copy_(exactly(x, dim, index, source, reduce, include_self))
    with flags.override(force_int64_index=flag):
        found = triton_ops.scatter_reduce(x, dim, index, source, reduce, include_self=include_self)
        triton_ops.scatter_reduce_(x, dim, index, source, reduce, include_self=include_self)
    torch.testing.assert_close(found, target.within(expected))
    torch.testing.assert_close(buffer, expected)


@pytest.mark.parametrize(
    ("reduce", "dtype", "width", "dim"),
    [
        ("sum", torch.float32, 8, 0),
        ("sum", torch.bfloat16, 16, 1),
        ("sum", torch.int64, 1, 0),
        ("mean", torch.float16, 3, 0),
        ("amax", torch.float32, 2, 0),
        ("amin", torch.float64, 1, 1),
        ("amin", torch.int8, 16, 0),
        ("prod", torch.float32, 6, 0),
    ],
    ids=str,
)
def test_a_slot_that_takes_most_terms(either_way, reduce, dtype, width, dim):
    terms = 300 if DEVICE == "cpu" else 300_000
    x, source = (indices(5, n, width).sub(2).to(dtype) for n in (20, terms))
    source = source.sign().where(source != 0, 1) if reduce == "prod" else source
    index = skewed(19, terms, 1).expand(-1, width)
    if dim:
        x, source, index = x.t().contiguous(), source.t().contiguous(), index.t()
    found = triton_ops.scatter_reduce(x, dim, index, source, reduce)
    torch.testing.assert_close(found, exactly(x, dim, index, source, reduce))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("slots", "terms", "width"),
    [(1, 70_000, 1), (169, 300_000, 24), (300_000, 2049, 64), (5000, 2048, 520), (40_000_000, 3_000_000, 1)],
)
def test_sums_repeat_bit_for_bit(slots, terms, width):
    x, index, source = rand(slots, width), skewed(slots, terms), rand(terms, width)
    with deterministic():
        first, *others = (triton_ops.index_add(x, 0, index, source) for _ in range(3))
    assert paths_taken() == {"sorted, 32-bit"}
    assert all(torch.equal(first, each) for each in others)
    exact, size = (
        a.double().index_add(0, index, b.double()) for a, b in ((x, source), (x.abs(), source.abs()))
    )
    assert ((first - exact).abs() <= 1e-6 * size).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=dtypes.short_name)
@pytest.mark.parametrize("reduce", ["amax", "amin"])
def test_nan_of_either_sign_wins(either_way, reduce, dtype):
    values = [nan, -nan, inf, -inf, 0.0, -1.5, 1e-39, 2.0]
    x, source = tensor(values, dtype).repeat_interleave(8), tensor(values, dtype).repeat(8)
    found = triton_ops.scatter_reduce(
        x, 0, torch.arange(64, device=DEVICE).repeat(2), source.repeat(2), reduce
    )
    assert_same(found, (torch.maximum if reduce == "amax" else torch.minimum)(x, source))


@each_reduction
def test_opinfo_samples(reduce):
    for sample in opinfo_samples("scatter_reduce", reduce, every=5):
        args = sample.input, *sample.args
        torch.testing.assert_close(
            triton_ops.scatter_reduce(*args, **sample.kwargs), torch.scatter_reduce(*args, **sample.kwargs)
        )


@pytest.mark.parametrize("start", [0.0, 4.0])
def test_ties_share_a_gradient_but_not_with_an_excluded_value(start):
    x, source = tensor([start]).requires_grad_(), tensor([1.0, 4.0, 4.0]).requires_grad_()
    found = triton_ops.scatter_reduce(x, 0, tensor([0, 0, 0]), source, "amax", include_self=False)
    assert found.tolist() == [4]
    assert [g.tolist() for g in torch.autograd.grad(found, (x, source))] == [[0], [0, 0.5, 0.5]]


@each_reduction
@pytest.mark.parametrize("include_self", [True, False])
def test_against_finite_differences(reduce, include_self):
    x, source = rand(2, 3, dtype=f64), rand(3, 4, dtype=f64)
    if reduce == "prod":  # a slot with one zero, and one with two
        source[0, 0] = source[1, 0] = source[1, 1] = 0

    def function(x, source):
        return triton_ops.scatter_reduce(
            x, 1, tensor([[0, 0, 1], [2, 2, 2]]), source, reduce, include_self=include_self
        )

    inputs = x.requires_grad_(), source.requires_grad_()
    assert gradcheck(function, inputs, check_forward_ad=True, **QUICKLY)
    assert not include_self or gradgradcheck(function, inputs, **QUICKLY)


@pytest.mark.parametrize("way", ["kernel", "fallback"])
@pytest.mark.parametrize(("dtype", "big"), [(torch.float32, 2.0**100), (f64, 2.0**1000)], ids=str)
def test_a_product_keeps_to_the_range(way, dtype, big):
    def product(source):
        return triton_ops.scatter_reduce(
            source.new_ones(1), 0, source.new_zeros(len(source)).long(), source, "prod"
        )

    assert run(way, product, [tensor([big, big, 1 / big], dtype)])[0].item() == big
    many = tensor([0.5] * 1100 + [2.0] * 1100, dtype)
    assert run(way, product, [many])[0].item() == 1
    factors = tensor([big, big, 1 / big, 0], dtype)
    assert run(way, product, [factors], factors.new_ones(1))[1].tolist() == [0, 0, 0, big]


@each_float
@pytest.mark.parametrize("way", ["kernel", "fallback"])
def test_a_mean_keeps_to_the_range(way, dtype):
    def mean(terms):
        index = terms.new_zeros(terms.shape).long()
        return triton_ops.scatter_reduce(terms[:, :1], 1, index, terms, "mean", include_self=False)

    terms = extremes.rows(dtype, 3)
    exact = Exact(wide(terms).mean(1), abs(wide(terms)).mean(1))
    assert_within_bound("mean", run(way, mean, [terms])[0][:, 0], exact, terms)


def test_an_integer_mean_rounds_down_and_does_not_overflow():
    mean = functools.partial(triton_ops.scatter_reduce, dim=0, index=tensor([0, 0, 1]), reduce="mean")
    assert mean(tensor([100, -2], torch.int8), src=tensor([100, 103, -1], torch.int8)).tolist() == [101, -2]


def test_bad_calls():
    x, index = rand(3), tensor([0])
    with pytest.raises(RuntimeError, match="either sum, prod, mean, amax or amin"):
        triton_ops.scatter_reduce(x, 0, index, x, "store")
    with pytest.raises(NotImplementedError):
        triton_ops.scatter_reduce(x > 0, 0, index, x > 0, "amax")
