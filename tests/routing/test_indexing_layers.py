"""Indexing and scatters under `enable()`, as models write them."""

import pytest
import torch
from helpers import DEVICE, assert_same, rand, tensor
from indexing_calls import deterministic, indices
from torch.nn import functional as F
from torch.testing import assert_close

import triton_ops

OPS = "index index_put index_select index_add gather scatter scatter_add scatter_reduce embedding".split()
OPS += ["segment_reduce", "bincount"]


def graph_layer(weight, ends, lengths):
    x = F.embedding(ends[0], weight, padding_idx=1)
    x = x[ends[1]] + x.index_select(0, ends[0]) + x[x[:, 0] > -9]
    spread = ends[1, :, None].expand_as(x)
    peak = x.new_zeros(x.shape).scatter_reduce_(0, spread, x, "amax", include_self=False)
    total = peak.scatter_add(0, spread, x - peak.gather(0, spread)).index_add_(0, ends[0], x)
    total[ends[2], 1:] += x[:, :3]
    total[ends[2, :1]] = 2.0
    total = total.index_put((ends[0],), x, accumulate=True).scatter(0, spread[:1], 1.0)
    return torch.segment_reduce(total, "mean", lengths=lengths), ends[0].bincount()


def test_a_graph_layer_runs_on_our_kernels(router):
    weight, ends = (
        rand(6, 4).requires_grad_(),
        torch.stack([indices(6, 6), indices(6, 6), torch.randperm(6, device=DEVICE)]),
    )

    def step():
        y, counts = graph_layer(weight, ends, tensor([2, 4]))
        return y, counts, torch.autograd.grad(y, weight, y.detach())

    expected = step()
    with triton_ops.enabled(include=OPS):
        assert_close(step(), expected)
    report = triton_ops.report()
    routed = {row.op.removeprefix("aten.").strip("_") for row in report.rows if row.op.startswith("aten.")}
    assert routed == {*OPS, "index_put_impl", "embedding_dense_backward", "segment_reduce_backward"}
    assert not report.fallbacks


def test_errors_stay_atens(router):
    x = rand(3, 2)
    with triton_ops.enabled(include=OPS):
        with pytest.raises(RuntimeError, match="non-negative"):
            tensor([1, -1]).bincount()
        with pytest.raises(RuntimeError, match="rows of lengths along axis"):
            torch.segment_reduce(x, "sum", lengths=tensor([1, 1]))
        with pytest.raises(RuntimeError, match="shape mismatch"):
            x[tensor([True, True, False])] = x + 1
        with pytest.warns(UserWarning, match="uint8"):
            assert_same(x[tensor([1, 0, 0], torch.uint8)], x[:1])


def test_an_index_that_lies_in_the_written_tensor_is_left_to_aten(router):
    x = tensor([[1, 0], [0, 0], [2, 0]])
    with triton_ops.enabled(include=OPS), pytest.raises(RuntimeError, match="single memory location"):
        x.view(-1).index_put_((x[0],), tensor(5))


@pytest.mark.gpu
def test_the_default_routes_them_and_deterministic_algorithms_need_no_aten():
    x, index, source = rand(500, 64), indices(500, 20_000), rand(20_000, 64)
    spread = index[:, None].expand_as(source)
    calls = [
        lambda: x.index_select(0, index),
        lambda: x[index],
        lambda: x.index_add(0, index, source),
        lambda: x.scatter_add(0, spread, source),
        lambda: x.scatter(0, spread, source),
        lambda: x.index_put((index,), source),
        lambda: x.index_put((index,), source, True),
        lambda: index.bincount(source[:, 0]),
    ]
    with deterministic():
        expected = [call() for call in calls[:-1]]
        with triton_ops.enabled():
            first, second = ([call() for call in calls] for _ in range(2))
    assert_same(first, second)
    assert_close(first[:-1], expected, atol=1e-4, rtol=0)
    assert not triton_ops.report().fallbacks


def test_a_write_through_a_mask_counts_once_and_a_source_in_the_target_is_copied(router):
    x, order = tensor([0.0, 1, 2, 3]), tensor([1, 0])
    with triton_ops.enabled(include=OPS):
        x[x > 1] = tensor([7.0, 8])
        assert x._version == 1 and x.tolist() == [0, 1, 7, 8]
        x[::2].scatter_(0, order, x[::2])
    assert x.tolist() == [7, 1, 0, 8]
