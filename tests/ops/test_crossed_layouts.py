"""Operands whose lanes lie in different orders, which the planners walk in blocks."""

import itertools

import pytest
import torch
from helpers import DEVICE, assert_same, paths_taken, rand
from hypothesis import given, settings, strategies as st
from indexing_calls import deterministic, indices
from torch.nn import functional
from torch.testing import assert_close

import triton_ops
from triton_ops import iterator
from triton_ops.iterator import Dim
from triton_ops.kernels.common import tiling
from triton_ops.kernels.indexing import gather_scatter

N = 1 if DEVICE == "cpu" else 31
# Both dims are cut; neither is; both are, but into shorter sides.
each_size = pytest.mark.parametrize(("a", "b"), [(40 * N, 24), (19 * N, 23), (20 * N, 18)])


def crossed(a, b, line, dtype=torch.float32):
    """Whole numbers, in memory the reverse of the logical order."""
    return (4 * rand(line, b, a)).round().to(dtype).permute(2, 1, 0)


def visits(dims):
    places = itertools.product(*(range(dim.size) for dim in dims))
    return sorted(tuple(sum(i * dim.strides[k] for i, dim in zip(at, dims)) for k in (0, 1)) for at in places)


@settings(max_examples=60)
@given(data=st.data(), sizes=st.lists(st.sampled_from([2, 3, 17, 18, 24, 0]), max_size=3))
def test_a_walk_in_blocks_visits_each_element_once(data, sizes):
    orders = [data.draw(st.permutations(range(len(sizes)))) for _ in range(2)]
    dims = tuple(map(Dim, sizes, zip(*(iterator.dense_strides(sizes, order) for order in orders))))
    assert visits(tiling.in_blocks(dims, data.draw(st.integers(0, 1)))) == visits(dims)


def test_a_long_dim_without_a_factor_follows_the_block_of_what_is_written():
    long, short = 423359, 40
    dims = Dim(long, (short, 1, short)), Dim(short, (1, long, 1))
    assert [dim.size for dim in tiling.in_blocks(dims, 0)] == [8, long, 5]
    assert tiling.in_blocks(dims, 2) == dims


@each_size
@pytest.mark.parametrize("line", [3, 12])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_reductions_and_scans(a, b, line, dtype):
    x = crossed(a, b, line, dtype)
    assert_same(triton_ops.sum(x, 2), x.sum(2))
    assert_same(tuple(triton_ops.max(x, 2)), tuple(x.max(2)))
    assert_same(triton_ops.cumsum(x, 2), x.cumsum(2))
    values, places = triton_ops.topk(x, 2)
    assert_same((values, x.gather(2, places)), (x.topk(2).values,) * 2)


@each_size
@pytest.mark.parametrize("dim", [1, 2])
def test_softmax(a, b, dim):
    x, g = crossed(a, b, 4).transpose(2, dim).requires_grad_(), rand(a, b, 4).transpose(2, dim).contiguous()
    ours, exact = triton_ops.softmax(x, dim), x.double().softmax(dim)
    assert_close(ours, exact.float())
    assert_close(torch.autograd.grad(ours, x, g), torch.autograd.grad(exact, x, g.double()))


@each_size
@pytest.mark.parametrize("which", ["table", "index", "source"])
@pytest.mark.parametrize("dim", [0, 2])
def test_gathers_and_scatters(a, b, which, dim):
    given = {"table": crossed(a, 2, b), "index": crossed(a, 2, b).long() % b % a, "source": crossed(a, 2, b)}
    table, index, source = (x if name == which else x.contiguous() for name, x in given.items())
    assert_same(triton_ops.gather(table, dim, index), table.gather(dim, index))
    assert_same(triton_ops.scatter_add(table, dim, index, source), table.scatter_add(dim, index, source))


def test_a_broadcast_index_leaves_the_walk_in_the_results_order(fresh_plans, monkeypatch):
    walks, order = [], gather_scatter._order
    monkeypatch.setattr(gather_scatter, "_order", lambda *args: walks.append(order(*args)) or walks[-1])
    x, rows, columns = rand(4, 64), indices(4, 4, 1), indices(4, 64)
    assert_same(triton_ops.index(x, [rows, columns]), x[rows, columns])
    assert [[int(dim.size) for dim in walk] for walk in walks] == [[64, 4]]


@pytest.mark.parametrize("channels", [24, 19])
def test_fold_of_transposed_columns(channels):
    columns = (4 * rand(2, 4 * 19, channels * 4)).round().mT
    assert_same(triton_ops.fold(columns, (5, 20), 2), functional.fold(columns, (5, 20), 2))


@each_size
@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_a_loss_whose_targets_cross_its_logits(a, b, reduction):
    x, target = crossed(a, b, 3).movedim(2, 1).requires_grad_(), indices(3, a, b)
    ours = triton_ops.cross_entropy(x, target, reduction=reduction)
    exact = functional.cross_entropy(x.double(), target, reduction=reduction)
    assert_close(ours, exact.float())
    assert_close(torch.autograd.grad(ours.sum(), x), torch.autograd.grad(exact.sum(), x))


@pytest.mark.parametrize("width", [64, 37])
@pytest.mark.parametrize("terms", [40, 130])  # the more of them fill chunks
def test_many_sorted_rows_into_a_transposed_table(width, terms):
    table, source = crossed(3, width, 2), crossed(terms, width, 2).mT.contiguous().mT
    index = indices(3, terms)
    with deterministic():
        assert_same(triton_ops.index_add(table, 0, index, source), table.index_add(0, index, source))
    assert paths_taken() == {"sorted, 32-bit"}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_single_elements_across_rows_go_in_slabs(dtype, fresh_plans, monkeypatch):
    walks, in_slabs = [], gather_scatter._in_slabs
    monkeypatch.setattr(gather_scatter, "SLAB_BYTES", 512)
    monkeypatch.setattr(gather_scatter, "_in_slabs", lambda *args: walks.append(in_slabs(*args)) or walks[-1])
    table, source = crossed(2, 9, 160, dtype).contiguous(), crossed(2, 7, 160, dtype).contiguous()
    index = indices(9, *source.shape)
    assert_same(triton_ops.gather(table, 1, index), table.gather(1, index))
    assert_same(triton_ops.scatter_add(table, 1, index, source), table.scatter_add(1, index, source))
    assert [[int(dim.size) for dim in walk] for walk in walks] == [[32, 7, 5, 2]] * 2
