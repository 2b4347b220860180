"""topk against a stable sort."""

import math

import pytest
import torch
from helpers import DEVICE, assert_same, paths_taken, rand, tensor
from hypothesis import given, settings, strategies as st
from layouts import shapes, views

import registry
import triton_ops
from triton_ops import dtypes, flags
from triton_ops.kernels.indexing import topk_plan

inf, nan = math.inf, math.nan


def assert_right(x, k, dim=-1, largest=True, sorted=True):
    values, indices = triton_ops.topk(x, k, dim, largest, sorted)
    expected = torch.sort(x.cpu(), stable=True, dim=dim, descending=largest).indices.to(DEVICE)
    expected = expected.narrow(dim, 0, k) if x.ndim else expected
    assert_same(*(each if sorted else each.sort(dim).values for each in (indices, expected)))
    assert_same(values, x.gather(dim, indices))


def test_known_values():
    assert_same(triton_ops.topk(tensor([1, nan, inf, 2]), 2).values, tensor([nan, inf]))
    assert triton_ops.topk(tensor([3, 2, 3, 2]), 2).indices.tolist() == [0, 2]
    assert [each.tolist() for each in triton_ops.topk(tensor([[1, 5], [3, 2]]).t(), 1)] == [
        [[3], [5]],
        [[1], [0]],
    ]


@settings(max_examples=40)
@given(
    data=st.data(),
    shape=shapes(most=1000 if DEVICE == "cpu" else 100_000),
    flips=st.tuples(*[st.booleans()] * 3),
)
def test_generated_layouts(data, shape, flips):
    x = data.draw(views(shape)).random(data.draw(st.sampled_from(registry.NOT_BOOL)))
    dim = data.draw(st.integers(-max(1, x.ndim), max(0, x.ndim - 1)))
    k = data.draw(st.integers(1, x.shape[dim])) if x.ndim else 1
    with flags.override(force_int64_index=flips[2]):
        assert_right(x, k, dim, *flips[:2])


@pytest.mark.parametrize(("size", "k"), [(3, 1), (40, 20)])
def test_rows_in_another_order_than_the_results(size, k):
    assert_right(rand(2, 3, size, 33).permute(2, 3, 1, 0), k, 0)


def extremes(dtype):
    if dtype.is_floating_point:
        info = torch.finfo(dtype)
        return tensor([-inf, info.min, -0.0, 0.0, info.tiny * info.eps, info.max, inf, nan, -nan], dtype)
    return tensor([torch.iinfo(dtype).min, 0, 1, torch.iinfo(dtype).max], dtype)


def extreme_rows(dtype, mixed_rows, size):
    """And then a row of the least value, and one of the largest."""
    values = extremes(dtype)
    mixed = values[torch.randint(len(values), (mixed_rows, size), device=DEVICE)]
    return torch.cat([mixed, values[[0, -1], None].expand(2, size)])


@pytest.fixture
def replan(fresh_plans, monkeypatch):
    def with_limits(**limits):
        fresh_plans.clear()
        for name, value in limits.items():
            monkeypatch.setattr(topk_plan, name, value)

    return with_limits


@pytest.mark.parametrize("dtype", registry.NOT_BOOL, ids=dtypes.short_name)
@pytest.mark.parametrize(
    ("path", "size", "k"), [("rounds", 13, 13), ("bisection", 67, 67), ("chunks", 1501, 20)]
)
def test_ties_and_extremes_and_padding_never_wins(dtype, path, size, k):
    x = extreme_rows(dtype, 1, size)
    for largest in (True, False):
        assert_right(x, k, largest=largest)
    assert paths_taken() == {f"{'bisection' if (path, dtype.itemsize) == ('rounds', 8) else path}, 32-bit"}


@pytest.mark.parametrize(
    ("path", "dtype", "rows", "size", "k", "column_major"),
    [
        ("rounds", torch.bfloat16, 5, 80, 50, False),  # three quarters, in vectors, and several batches
        ("rounds", torch.float32, 5, 1000, 3, False),
        ("rounds", torch.int16, 5, 80, 3, False),  # padding in vectors of narrow integers
        ("rounds", torch.int8, 5, 80, 3, False),
        ("bisection", torch.int8, 5, 304, 99, False),
        ("rounds", torch.float16, 8, 7, 3, True),  # vectors of rows
        ("rounds", torch.int8, 7, 40, 20, True),
        ("walked rounds", torch.float16, 16, 21, 1, True),
        ("walked rounds", torch.uint8, 16, 1030, 4, True),
        ("walked rounds", torch.float32, 5, 140, 7, True),
        ("walked rounds", torch.int32, 3, 50, 2, True),  # two threads for a row
        ("bisection", torch.float32, 11, 300, 17, True),
        ("chunks", torch.bfloat16, 4, 1104, 9, True),
        ("chunks", torch.float16, 3, 4400, 3, False),
    ],
    ids=str,
)
def test_extremes_in_each_way_to_read(path, dtype, rows, size, k, column_major, replan):
    replan(BUSY_THREADS=4)
    x = extreme_rows(dtype, rows - 2, size)
    x[0] = rand(size, dtype=dtype)
    for largest in (True, False):
        assert_right(*((x.t().contiguous(), k, 0) if column_major else (x, k, 1)), largest)
    assert paths_taken() == {f"{path}, 32-bit"}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=dtypes.short_name)
def test_every_nan_is_the_same_and_no_subnormal_is_zero(dtype):
    integers = torch.int32 if dtype == torch.float32 else torch.int16
    infinity, sign = tensor(inf, dtype).view(integers).item(), torch.iinfo(integers).min
    magnitudes = [0, 2, 1, infinity + 1, infinity, ~sign, infinity + 2, 0]
    x = tensor([bits | negative for bits in magnitudes for negative in (sign, 0)], integers).view(dtype)
    for largest in (True, False):
        assert_right(x, len(x), largest=largest)


@pytest.mark.parametrize("order", ["random", "rising", "falling", "few"])
@pytest.mark.parametrize("column_major", [False, True])
def test_several_levels(order, column_major, replan):
    size = 3001 if DEVICE == "cpu" else 3_000_001
    if DEVICE == "cpu":
        replan(LONGEST_CHUNK=4, LONGEST_UNCHUNKED=64)
    x = rand(2, size)
    x = {"random": x, "few": x.round(), "rising": x.sort().values, "falling": -x.sort().values}[order]
    assert_right(*((x.t().contiguous(), 3, 0) if column_major else (x, 3)))
    assert paths_taken() == {"chunks, 32-bit"}


@pytest.mark.parametrize("size", [1024, 16385, 128256, 5_000_000] if DEVICE == "cuda" else [1024, 16385])
def test_the_largest_k(size):
    assert_right(rand(size, dtype=torch.bfloat16), topk_plan.LARGEST_K)


def test_a_larger_k_falls_back_with_the_same_ties():
    with flags.override(allow_fallback=True):
        assert_right(rand(2, 2000).round(), 1500)
    assert [(row.where, row.why) for row in triton_ops.report().rows] == [("aten", "k over 1024")]
    x = torch.arange(2000, device=DEVICE)
    with flags.override(allow_fallback=True), pytest.raises(RuntimeError, match="single memory location"):
        triton_ops.topk(x, 1500, out=(x[:1500], x.new_empty(1500)))


@pytest.mark.parametrize("dtype", dtypes.FLOATS, ids=dtypes.short_name)
@pytest.mark.parametrize("size", [2000, 9000])
def test_the_fallback_takes_any_nan_for_largest_and_the_zeros_for_equal(dtype, size):
    x = torch.zeros(size, 2, dtype=dtype, device=DEVICE).t()
    x[:, ::3], x[:, 9] = -0.0, torch.nan
    x.view({2: torch.int16, 4: torch.int32, 8: torch.int64}[dtype.itemsize])[:, 5] = -1  # a NaN with a sign
    zeros = [k for k in range(size) if k not in (5, 9)]
    with flags.override(allow_fallback=True):
        for largest, expected in ((True, [5, 9, *zeros]), (False, [*zeros, 5, 9])):
            values, indices = triton_ops.topk(x, size - 1, largest=largest)
            assert indices.tolist() == [expected[:-1]] * 2
            assert values.is_contiguous() and indices.is_contiguous()
            assert_same(values.view(torch.uint8), x.gather(1, indices).view(torch.uint8))


def test_nothing_to_choose():
    assert_right(rand(3, 4), 0)
    assert_right(rand(0, 4), 2)
    assert_right(rand(3, 0), 0)
