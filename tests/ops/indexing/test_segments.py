"""segment_reduce and bincount."""

import math

import pytest
import torch
from extremes import run
from helpers import DEVICE, QUICKLY, assert_same, rand, run_python, tensor
from indexing_calls import deterministic, indices, opinfo_samples, skewed, sort_every_scatter
from torch.autograd import gradcheck
from torch.testing import assert_close

import triton_ops

each_reduction = pytest.mark.parametrize("reduce", ["sum", "prod", "mean", "max", "min"])
f64 = torch.float64


@pytest.mark.parametrize("variant", ["lengths", "offsets"])
def test_opinfo_samples(variant):
    for sample in opinfo_samples("_segment_reduce", variant, every=13):
        args = sample.input, *sample.args
        found, expected = (ns.segment_reduce(*args, **sample.kwargs) for ns in (triton_ops, torch))
        assert_close(found, expected, equal_nan=True)


@each_reduction
@pytest.mark.parametrize("way", ["kernel", "fallback"])
def test_long_empty_and_left_out_segments(reduce, way, fresh_plans, monkeypatch):
    sort_every_scatter(monkeypatch)
    data, offsets = 1 + rand(2, 4, 100, dtype=f64).mT / 100, tensor([[3, 3, 90, 91], [0, 50, 50, 100]])
    for x, ends, axis, initial in ((data, offsets, 1, None), (data[0], offsets[0].int(), 0, 2.0)):
        options = {"axis": axis, "initial": initial}
        (found,) = run(
            way,
            lambda x, e=ends, o=options: triton_ops.segment_reduce(x, reduce, offsets=e.to(x.device), **o),
            [x],
        )
        expected = torch.segment_reduce(x.cpu(), reduce, offsets=ends.cpu(), **options)
        assert_close(found.cpu(), expected, equal_nan=True)


def test_many_more_segments_than_terms():
    offsets = torch.arange(40, device=DEVICE).div(10, rounding_mode="floor") + 1
    found = triton_ops.segment_reduce(tensor([1.0, 2, 3, 4, 5]), "sum", offsets=offsets)
    assert found.nonzero()[:, 0].tolist() == [9, 19, 29] and found[9::10].tolist() == [2, 3, 4]


@each_reduction
def test_against_finite_differences(reduce):
    def function(x):
        return triton_ops.segment_reduce(x, reduce, offsets=tensor([1, 3, 3, 4]), initial=0.25)

    assert gradcheck(function, [rand(5, 2, dtype=f64).requires_grad_()], check_forward_ad=True, **QUICKLY)


def test_ties_share_a_gradient_of_either_sign():
    x = tensor([4.0, 1.0, 4.0, 2.0, 2.0]).requires_grad_()
    found = triton_ops.segment_reduce(x, "max", lengths=tensor([3, 2]))
    assert torch.autograd.grad(found, x, tensor([1.0, -1.0]))[0].tolist() == [0.5, 0, 0.5, -0.5, -0.5]


@pytest.mark.parametrize(
    "segments",
    [
        {"lengths": [2, 2]},
        {"lengths": [4, -1]},
        {"lengths": [[3]]},
        {},
        {"indices": [0, 0, 0], "lengths": [3]},
    ],
    ids=str,
)
def test_bad_segments_raise_as_in_eager(segments):
    for ns in (torch, triton_ops):
        with pytest.raises(RuntimeError):
            ns.segment_reduce(rand(3), "sum", **{name: tensor(x) for name, x in segments.items()})


@pytest.mark.in_python
@pytest.mark.parametrize("offsets", [[0, 2, 1], [0, 4]], ids=str)
def test_bad_offsets_are_refused(offsets):
    call = f"triton_ops.segment_reduce(x := torch.ones(3, device={DEVICE!r}), 'sum', offsets=x.new_tensor({offsets}).long()).cpu()"
    if DEVICE == "cuda":
        done = run_python("-c", f"import torch, triton_ops; {call}")
        assert "segments out of order or bounds" in done.stdout + done.stderr and done.returncode
        return
    with pytest.raises(RuntimeError, match="must not decrease or leave the data"):
        eval(call)


@pytest.mark.parametrize("dtype", [None, torch.float32, torch.float16, torch.int32], ids=str)
@pytest.mark.parametrize("bins", [3, 5000])
def test_bincount(dtype, bins):
    x = skewed(bins, 300 if DEVICE == "cpu" else 3_000_000).short()
    weights = dtype and indices(3, len(x)).to(dtype)
    expected = torch.bincount(x, weights, minlength=4)
    assert_same(triton_ops.bincount(x, weights, minlength=4), expected)
    with deterministic():
        assert_same(triton_ops.bincount(x, weights, minlength=4), expected)


def test_bincount_has_a_gradient_and_takes_a_batch_of_weights():
    x, weights = tensor([2, 0, 2], torch.uint8), rand(2, 3, dtype=f64)
    assert gradcheck(
        lambda w: triton_ops.bincount(x, w), [weights[0].requires_grad_()], check_forward_ad=True, **QUICKLY
    )
    found = torch.vmap(triton_ops.bincount, (None, 0))(x, weights)
    assert_close(found, torch.stack([torch.bincount(x, each) for each in weights]))


def test_bincount_keeps_to_the_range_and_refuses_what_eager_does():
    most = torch.finfo(torch.float32).max
    assert triton_ops.bincount(tensor([0, 0, 0, 1]), tensor([most, most, -most, math.inf])).tolist() == [
        most,
        math.inf,
    ]
    for args in (
        [tensor([1, -1])],
        [tensor([[1]])],
        [tensor([1.0])],
        [tensor([1]), rand(2)],
        [tensor([1]), None, -1],
    ):
        for ns in (torch, triton_ops):
            with pytest.raises(RuntimeError):
                ns.bincount(*args)


@pytest.mark.parametrize("reduce", ["sum", "amax"])
@pytest.mark.parametrize("cut", [5, 4], ids=["one run", "with gaps"])
def test_rows_of_several_dims(reduce, cut, fresh_plans, monkeypatch):
    sort_every_scatter(monkeypatch)
    table, terms = rand(3, 4, 5).round()[..., :cut], (9 * rand(150, 4, 5)).round()[..., :cut]
    index = skewed(3, 150)[:, None, None].expand_as(terms)
    for start in (table, table[:, :1].expand_as(table)):
        found = triton_ops.scatter_reduce(start, 0, index, terms, reduce)
        assert_same(found + 0, start.scatter_reduce(0, index, terms, reduce) + 0)
