"""Every reduction, on generated layouts and on each way to read and split."""

import functools
import math

import pytest
import torch
from helpers import DEVICE, assert_same, each_reduction, paths_taken, rand
from hypothesis import given, settings, strategies as st
from layouts import GUARD, View, shapes, views
from stress import assert_repeatable_under_stress
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import registry
import triton_ops
from triton_ops import dtypes, flags
from triton_ops.kernels.reduce import plan as reduce_plan, tiling as reduce_tiling

ENTRIES = {entry.id: entry for entry in registry.REDUCTIONS}
EXACT = {"sum", "prod", "amax", "amin", "argmax", "argmin", "max", "min", "any", "all"}  # after `make_exact`
ROUNDED = {entry.name for entry in registry.REDUCTIONS} - EXACT
REFERENCE_ERROR = 8 * torch.finfo(torch.float64).eps  # it rounds 1 / p, and the sum is far from 1


@pytest.fixture
def small_tiles(fresh_plans, monkeypatch):
    """Small inputs then take several tiles and chunks. The GPU gets large inputs instead."""
    if DEVICE == "cpu":
        monkeypatch.setattr(reduce_tiling, "WARP", 2)
        monkeypatch.setattr(reduce_tiling, "LANE_BYTES", 32)
        monkeypatch.setattr(reduce_tiling, "FIRST_OF_ROWS", reduce_tiling.BlockConfig(8, 32))
        monkeypatch.setattr(reduce_plan, "UNSPLIT_TILES", 3)
        monkeypatch.setattr(reduce_plan, "LONGEST_WHOLE_ROW", 3 * 256)
        monkeypatch.setattr(reduce_tiling, "FEW_STATES", 4)
        monkeypatch.setattr(reduce_plan, "ROW_PROGRAMS_PER_SM", 5)
        monkeypatch.setattr("triton_ops.ops.reduce.base.sm_count", lambda device: 1)


def make_exact(name, x):
    """Sets values with which no order of evaluation rounds, and with ties."""
    whole = x.as_strided((x.untyped_storage().nbytes() // x.itemsize,), (1,), 0)
    if name == "prod":
        whole.copy_(torch.randint_like(whole, 2, dtype=torch.int8) * 2 - 1)
    elif name in ("any", "all"):
        whole.copy_((torch.rand(whole.shape, device=DEVICE) < 0.02) ^ (name == "all"))
    else:
        whole.copy_(torch.randint_like(whole, 0 if x.dtype == torch.uint8 else -99, 100, dtype=torch.int8))
    return x


def expected_of(entry, x, **options):
    """In float64 or int64, on the CPU."""
    wide = x.cpu().double() if x.is_floating_point() or entry.name in ROUNDED else x.cpu()
    if entry.name == "vector_norm" and options["ord"] not in (0, math.inf, -math.inf):
        # Eager's norm adds one term after another, and its sum does not.
        terms = wide.abs() ** options["ord"]
        return [terms.sum(options["dim"], options["keepdim"]).pow(1 / options["ord"]).to(DEVICE)]
    if entry.name != "prod":
        return [each.to(DEVICE) for each in tree_leaves((entry.precise or entry.eager)(wide, **options))]
    dims = sorted({dim % x.ndim for dim in options["dim"]}, reverse=True) if x.ndim else [0]
    for dim in dims:
        wide = wide.prod(dim, options["keepdim"])
    return [wide.to(DEVICE)]


def assert_right(entry, results, expected):
    for ours, exact in zip(tree_leaves(results), expected, strict=True):
        tolerance = 4 * torch.finfo(ours.dtype).eps + REFERENCE_ERROR if entry.name in ROUNDED else 0
        assert_close(ours, exact.to(ours.dtype), rtol=tolerance, atol=tolerance, equal_nan=True)


def options_for(entry, dims, keepdim=False, p=2):
    if not entry.kwargs:
        return {}
    takes_one = entry.name.startswith("arg") or entry.form == "dim"
    dim = (None if dims[1:] and entry.form != "dim" else dims[0]) if takes_one else dims
    return {"dim": dim, "keepdim": keepdim} | ({"ord": p} if entry.name == "vector_norm" else {})


def draw_call(data, entry, shape):
    x = make_exact(entry.name, data.draw(views(shape)).random(data.draw(st.sampled_from(entry.dtypes))))
    rank = max(1, x.ndim)
    dims = data.draw(st.lists(st.integers(-rank, rank - 1), min_size=1, unique_by=lambda dim: dim % rank))
    p = data.draw(st.sampled_from([2, 2.3, 1, 0, math.inf, -math.inf, 7]))
    return x, options_for(entry, dims, data.draw(st.booleans()), p)


@each_reduction()
@settings(max_examples=8 if DEVICE == "cpu" else 16)
@given(data=st.data(), shape=shapes(most=3000 if DEVICE == "cpu" else 300_000), wide=st.booleans())
def test_new_output(entry, data, shape, wide):
    x, options = draw_call(data, entry, shape)
    with flags.override(force_int64_index=wide):
        results = entry.ours(x, **options)
    assert all(result.is_contiguous() for result in tree_leaves(results))
    assert_right(entry, results, expected_of(entry, x, **options))


@each_reduction(lambda entry: entry.has_out)
@settings(max_examples=6)
@given(data=st.data(), shape=shapes(most=200 if DEVICE == "cpu" else 6000), staged=st.booleans())
def test_out(entry, small_tiles, data, shape, staged):
    x, options = draw_call(data, entry, shape)
    expected = expected_of(entry, x, **options)
    targets = [data.draw(views(tuple(each.shape), broadcast=False)) for each in expected]
    types = [dtypes.floating(x.dtype) if each.is_floating_point() else each.dtype for each in expected]
    buffers = [rand(view.end + 2 * GUARD, dtype=dtype) for view, dtype in zip(targets, types)]
    before = [buffer.clone() for buffer in buffers]
    outs = [view.within(buffer) for view, buffer in zip(targets, buffers)]
    with flags.override(use_stride_compute_kernel=not staged):
        entry.ours(x, out=outs if outs[1:] else outs[0], **options)
    assert_right(entry, outs, expected)
    for view, out, untouched in zip(targets, outs, before):
        view.within(untouched).copy_(out)
    assert_same(buffers, before)


N = 1 if DEVICE == "cpu" else 64  # the GPU's tiles are 16 times as large
STRATEGIES = {
    "three_wide": ("rows", View((70 * N, 3), (3, 1), 0), [1]),
    "many_pairs": ("rows", View((70 * N, 2), (2, 1), 0), [1]),
    "many_sevens": ("columns", View((7, 24 * N), (24 * N, 1), 0), [0]),
    "short_rows": ("rows", View((5 * N, 24), (24, 1), 0), [1]),
    "walked_rows": ("rows", View((3, 264), (264, 1), 0), [1]),
    "peeled_rows": ("rows", View((5, 261), (261, 1), 1), [1]),
    "one_row": ("split rows", View((5120 * N,), (1,), 0), [0]),
    "peeled_row": ("split rows", View((3072 * N + 2,), (1,), 3), [0]),
    "huge_rows": ("split rows", View((2, 2101 * N + 1), (2101 * N + 1, 1), 0), [1]),
    "stepped_row": ("split rows", View((1500 * N,), (2,), 0), [0]),
    "transposed": ("split rows", View((40, 50 * N), (1, 40), 0), [0, 1]),
    "channels": ("split rows", View((30 * N, 2, 48), (96, 48, 1), 0), [0, 2]),
    "expanded": ("split rows", View((40 * N, 40), (0, 1), 0), [0, 1]),
    "columns": ("columns", View((2, 9, 24), (216, 24, 1), 0), [1]),
    "vectors_over_two_dims": ("columns", View((8, 2, 5, 9), (5, 360, 1, 40), 0), [3]),
    "many_odd_rows": ("rows", View((9 * N, 23), (23, 1), 0), [1]),
    "interleaved": ("columns", View((9, 20, 2), (40, 2, 1), 0), [0, 2]),
    "long_columns": ("split columns", View((150 * N, 16), (16, 1), 0), [0]),
    "two_columns": ("split columns", View((1400 * N, 2), (2, 1), 0), [0]),
    "three_columns": ("split columns", View((700 * N, 3), (3, 1), 0), [0]),
}


@pytest.mark.parametrize("op", ["sum", "argmin", "vector_norm"])
@pytest.mark.parametrize("name", STRATEGIES)
def test_strategy(op, name, small_tiles, monkeypatch):
    if "many" in name:
        monkeypatch.setattr(reduce_tiling, "MANY_LANES", 0)
    entry, (path, view, dims) = ENTRIES[op], STRATEGIES[name]
    for dtype, p in ((torch.float32, 2), (torch.bfloat16, 2.3)):
        x, options = make_exact(op, view.random(dtype)), options_for(entry, dims, p=p)
        with flags.override(force_int64_index=dtype == torch.bfloat16):
            assert_right(entry, entry.ours(x, **options), expected_of(entry, x, **options))
    if options["dim"] is not None or len(dims) == x.ndim:
        assert {taken.split(",")[0] for taken in paths_taken()} == {path}


FOLDED = {
    "odd_columns": (View((256 * N, 13), (13, 1), 0), [0]),
    "channels_last": (View((3, 12, 16 * N, 16), (3072 * N, 1, 192, 12), 0), [2, 3]),
    "sliced_batch": (View((2, 256 * N, 6), (1600 * N, 6, 1), 1), [0, 1]),
    "small_planes": (View((70 * N, 3, 5, 5), (75, 25, 5, 1), 0), [0, 2, 3]),
}


@each_reduction(lambda entry: entry.name in ("sum", "mean", "var_mean", "amin", "vector_norm", "logsumexp"))
@pytest.mark.parametrize("name", FOLDED)
def test_near_elements_of_the_line_count_as_lanes(entry, name, small_tiles, monkeypatch):
    (view, dims), lanes, from_states = FOLDED[name], [], reduce_plan.from_states
    monkeypatch.setattr(reduce_plan, "LEAST_FOLDED_LINE", 32)
    monkeypatch.setattr(reduce_plan, "from_states", lambda x, n: lanes.extend(x.lanes) or from_states(x, n))
    x, options = make_exact(entry.name, view.random(torch.bfloat16)), options_for(entry, dims)
    assert_right(entry, entry.ours(x, **options), expected_of(entry, x, **options))
    assert any(dim.strides[0] == 0 for dim in lanes)


@each_reduction()
@pytest.mark.parametrize("name", ["peeled_row", "long_columns"])
def test_every_state_crosses_programs_whole(entry, name, small_tiles):
    _, view, dims = STRATEGIES[name]
    for dtype in {torch.int64, torch.float64} & set(entry.dtypes):
        x, options = make_exact(entry.name, view.random(dtype)), options_for(entry, dims, p=2.3)
        if entry.name not in ("prod", *ROUNDED):  # those show lost bits as they are
            x *= 2**33 + 1
        assert_right(entry, entry.ours(x, **options), expected_of(entry, x, **options))
    assert all(path.startswith("split") for path in paths_taken())


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float16, torch.float64], ids=dtypes.short_name)
def test_peeled_rows_read_each_element_once_and_nothing_else(dtype):
    """Rows at every alignment, whose lengths end just before, at and after a tile."""
    for length in (129, 255, 257, 256 + 15):
        x = make_exact("sum", View((17, length), (length + 2, 1), 1).random(dtype))
        assert_same(triton_ops.sum(x, 1, dtype=torch.float64), x.double().sum(1))
        x.zero_()[range(17), [*range(8), *range(-9, 0)]] = 1
        assert_same(triton_ops.argmax(x, 1), x.argmax(1))


@pytest.mark.parametrize("op", ["sum", "var_mean", "vector_norm"])
@pytest.mark.parametrize("length", [7168, 9001])
def test_long_rows_have_the_same_bits_in_any_batch(op, length):
    entry, x = ENTRIES[op], rand(5, length + 3)[:, :length]
    options = options_for(entry, [1])
    assert_same(
        [each[:1] for each in tree_leaves(entry.ours(x, **options))],
        tree_leaves(entry.ours(x[:1], **options)),
    )
    assert_right(entry, entry.ours(make_exact(op, x), **options), expected_of(entry, x, **options))


@pytest.mark.gpu
@pytest.mark.xdist_group("memory")
def test_split_reductions_repeat_to_the_bit_under_stress():
    inputs = [(rand(5_000_001), rand(40_000, 64)) for _ in range(2)]

    def calls(row, columns):
        norms = triton_ops.vector_norm(row, 2.3), triton_ops.total_norm([row, columns[:, :9]])
        return torch.stack([*norms, triton_ops.sum(row), *triton_ops.sum(columns, 0)[:4]])

    # Stale states would be those of the other input.
    assert_repeatable_under_stress([functools.partial(calls, *each) for each in inputs], rounds=200)
