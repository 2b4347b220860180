"""masked_select and nonzero."""

import math
import warnings

import pytest
import torch
from helpers import DEVICE, assert_same, rand, tensor
from hypothesis import given, settings, strategies as st
from layouts import shapes, views

import triton_ops
from triton_ops import dtypes, flags
from triton_ops.kernels.indexing import compaction


@settings(max_examples=15 if DEVICE == "cpu" else 30)
@given(data=st.data(), shape=shapes(most=3000 if DEVICE == "cpu" else 300_000), wide=st.booleans())
def test_generated_layouts(data, shape, wide):
    x = data.draw(views(shape)).random(data.draw(st.sampled_from(dtypes.SUPPORTED)))
    mask = data.draw(views(shape)).random(torch.bool)
    with flags.override(force_int64_index=wide):
        assert_same(triton_ops.masked_select(x, mask), torch.masked_select(x, mask))
        assert_same(triton_ops.nonzero(mask), torch.nonzero(mask))


@pytest.mark.parametrize(
    "dtype", [torch.bool, torch.int8, torch.bfloat16, torch.int64], ids=dtypes.short_name
)
@pytest.mark.parametrize("share", [0, 0.001, 0.5, 1])
def test_several_tiles(dtype, share):
    rows = 2 * compaction.TILE // 64 + 3 if DEVICE == "cpu" else 100_003
    x = (rand(rows, 96, dtype=dtype) * (torch.rand(rows, 96, device=DEVICE) < share))[:, :64]
    assert_same(triton_ops.nonzero(x), torch.nonzero(x))


def test_every_byte_but_zero_counts():
    x = torch.arange(2 * compaction.TILE, device=DEVICE).remainder(257).to(torch.uint8)
    assert_same(triton_ops.nonzero(x), torch.nonzero(x))


def test_the_gradient_across_tiles_with_both_sides_broadcast():
    x, mask = rand(90, 1, 2).requires_grad_(), rand(2, 60, dtype=torch.bool).t()
    results = triton_ops.masked_select(x, mask), torch.masked_select(x, mask)
    assert_same(*results)
    g = rand(len(results[0]), 2).round()[:, 0]
    assert_same(*(torch.autograd.grad(y, x, g) for y in results))


def test_special_values():
    x = tensor([0.0, -0.0, math.nan, 1e-45, -math.inf])
    assert triton_ops.nonzero(x, as_tuple=True)[0].tolist() == [2, 3, 4]
    assert_same(triton_ops.masked_select(x, tensor(True)).view(torch.int32), x.view(torch.int32))


@pytest.mark.parametrize("shape", [(), (1,), (0,), (2, 0, 3)])
@pytest.mark.parametrize("value", [False, True])
def test_degenerate_shapes(shape, value):
    mask, x = torch.full(shape, value, device=DEVICE), rand(*shape)
    assert_same(triton_ops.masked_select(x, mask), torch.masked_select(x, mask))
    for as_tuple in (False, True):
        assert_same(triton_ops.nonzero(mask, as_tuple=as_tuple), torch.nonzero(mask, as_tuple=as_tuple))


def test_vmap_cannot_batch_the_mask():
    with pytest.raises(RuntimeError, match="cannot batch"):
        torch.vmap(triton_ops.nonzero)(rand(2, 3))


@pytest.mark.gpu
def test_one_synchronization_forward_and_none_backward():
    x, mask = rand(300, 300).requires_grad_(), rand(300, dtype=torch.bool)

    def calls():
        y = triton_ops.masked_select(x, mask)
        return torch.autograd.grad(y, x, y), triton_ops.nonzero(mask)

    calls()
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            calls()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert sum("synchronizing" in str(each.message) for each in caught) == 2


def test_where_with_one_argument():
    for mask in (rand(4, 5).t() > 0, rand(1)[0] != 0):
        assert_same(triton_ops.where(mask), torch.where(mask))
