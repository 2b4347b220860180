"""Every scan and every option, on generated layouts and on each strategy."""

import itertools
import math

import pytest
import torch
from helpers import DEVICE, assert_same, each_scan, paths_taken, rand
from hypothesis import given, settings, strategies as st
from layouts import GUARD, View, shapes, views
from torch.utils._pytree import tree_leaves

import registry
import triton_ops
from triton_ops import dtypes, flags
from triton_ops.kernels.scan import plan as scan_plan
from triton_ops.testing.compare import SCAN, value_mismatch

EXAMPLES = 4 if DEVICE == "cpu" else 8
IDENTITIES = {"cumsum": 0, "cumprod": 1, "logcumsumexp": -math.inf}
OPTIONS = [{"reverse": r, "exclusive": e} for r, e in itertools.product([False, True], repeat=2)]


@pytest.fixture
def small_tiles(fresh_plans, monkeypatch):
    """Small inputs then take several tiles, and several levels of the look-back tree."""
    smaller = {"WARPS": 2, "THREAD_ELEMENTS": 8, "THREAD_BYTES": 64, "LEAST_FAN": 2, "SCRATCH_PERCENT": 10000}
    for name, value in (smaller | ({"WARP": 1} if DEVICE == "cpu" else {})).items():
        monkeypatch.setattr(scan_plan, name, value)


def make_exact(name, x):
    """Sets values with which no order of evaluation rounds, and with ties for cummax and cummin."""
    whole = x.as_strided((x.untyped_storage().nbytes() // x.itemsize,), (1,), 0)
    if name in ("cumprod", "linear_recurrence"):
        whole.copy_(torch.randint_like(whole, 2, dtype=torch.int8) * 2 - 1)
    elif name != "logcumsumexp":
        whole.copy_(torch.randint_like(whole, 0 if x.dtype == torch.uint8 else -3, 4, dtype=torch.int8))
    return x


def expected_of(entry, operands, dim, reverse=False, exclusive=False):
    """In float64 or int64, on the CPU."""
    wide = [x.cpu().double() if x.is_floating_point() else x.cpu() for x in operands]
    if dim is None:
        wide, dim = [x.flatten() for x in wide], 0
    if exclusive:  # the same scan with the identity in front, less its last element
        (x,), shape = wide, wide[0].shape
        x = torch.atleast_1d(x if x.is_floating_point() else x.long()).movedim(dim, 0)
        start = x.new_full((1, *x.shape[1:]), IDENTITIES[entry.name])
        result = entry.eager(torch.cat([start, x.flip(0) if reverse else x]), 0)[:-1]
        return [(result.flip(0) if reverse else result).movedim(0, dim).reshape(shape).to(DEVICE)]
    results = tree_leaves(entry.eager(*(x.flip(dim) if reverse else x for x in wide), dim))
    return [(result.flip(dim) if reverse else result).to(DEVICE) for result in results]


def assert_right(entry, results, expected):
    for ours, exact in zip(tree_leaves(results), expected, strict=True):
        if entry.name == "logcumsumexp":
            assert ours.shape == exact.shape
            assert (problem := value_mismatch(ours, exact, exact.clone, SCAN)) is None, problem
        else:
            assert_same(ours, exact.to(ours.dtype))


def draw_call(data, entry, shape):
    dtype = data.draw(st.sampled_from(entry.dtypes))
    operands = [make_exact(entry.name, data.draw(views(shape)).random(dtype)) for _ in range(entry.operands)]
    rank = max(1, *(x.ndim for x in operands))
    dims = list(range(-rank, rank))
    if entry.operands == 1:
        dims.append(None)
    dim = data.draw(st.sampled_from(dims))
    return operands, dim, data.draw(st.sampled_from(OPTIONS)) if entry.name in IDENTITIES else {}


@each_scan()
@settings(max_examples=EXAMPLES)
@given(data=st.data(), shape=shapes(most=3000 if DEVICE == "cpu" else 60_000))
def test_new_output(entry, path_flags, data, shape):
    operands, dim, options = draw_call(data, entry, shape)
    results = entry.ours(*operands, dim, **options)
    assert all(result.is_contiguous() for result in tree_leaves(results))
    assert_right(entry, results, expected_of(entry, operands, dim, **options))


@each_scan(lambda entry: entry.has_out)
@pytest.mark.parametrize("staged", [False, True])
@settings(max_examples=EXAMPLES)
@given(data=st.data(), shape=shapes(most=100 if DEVICE == "cpu" else 6000))
def test_out_and_in_place(entry, small_tiles, staged, data, shape):
    (x,), dim, options = draw_call(data, entry, shape)
    expected = expected_of(entry, [x], dim, **options)
    targets = [data.draw(views(tuple(each.shape), broadcast=False)) for each in expected]
    types = [x.dtype if each.is_floating_point() else each.dtype for each in expected]
    buffers = [rand(view.end + 2 * GUARD, dtype=dtype) for view, dtype in zip(targets, types)]
    before = [buffer.clone() for buffer in buffers]
    outs = [view.within(buffer) for view, buffer in zip(targets, buffers)]
    with flags.override(use_stride_compute_kernel=not staged):
        if entry.has_in_place and dim is not None and data.draw(st.booleans()):
            assert entry.ours_in_place(outs[0].copy_(x), dim, **options) is outs[0]
        else:
            entry.ours(x, dim, out=outs if outs[1:] else outs[0], **options)
    assert_right(entry, outs, expected)
    for view, out, untouched in zip(targets, outs, before):
        view.within(untouched).copy_(out)
    assert_same(buffers, before)


LONG = 100 if DEVICE == "cpu" else 400_000
STRATEGIES = {
    "short_rows": ("rows", View((13, 3), (3, 1), 0), 1),
    "walked_rows": ("rows", View((2, LONG), (LONG, 1), 0), 1),
    "walked_columns": ("columns", View((LONG // 4, 8), (8, 1), 0), 0),
    "many_pairs": ("rows", View((LONG // 2, 2), (2, 1), 0), 1),
    "many_sevens": ("rows", View((LONG // 8, 7), (7, 1), 1), 1),
    "many_columns": ("columns", View((7, LONG // 25 * 4), (LONG // 25 * 4, 1), 0), 0),
    "many_odd_columns": ("columns", View((19, LONG // 25 * 2 + 1), (LONG // 10, 1), 0), 0),
    "many_with_three_orders": ("columns", View((LONG // 2000 + 9, 3, 33), (1, 33 * 256, 256), 0), 1),
    "one_row": ("split rows", View((3 * LONG,), (1,), 0), 0),
    "ragged_row": ("split rows", View((LONG + 1,), (1,), 0), 0),
    "unaligned_rows": ("split rows", View((2, LONG + 1), (LONG + 1, 1), 1), 1),
    "columns": ("split columns", View((2, LONG // 5, 8), (8 * LONG // 5, 8, 1), 0), 1),
    "three_columns": ("split columns", View((LONG // 2, 3), (3, 1), 0), 0),
    "input_column_major": ("split columns", View((5, LONG // 4), (1, 5), 0), 1),
    "output_column_major": ("split columns", View((LONG // 5, 8), (1, LONG // 5), 0), 0),
}


@pytest.mark.parametrize(
    ("entry", "name"),
    [
        pytest.param(entry, name, id=f"{name}-{entry.name}")
        for entry, name in itertools.product(registry.SCANS, STRATEGIES)
        # The interpreter is slow. It takes one op for each kind of state everywhere, and all ops along a row.
        if DEVICE == "cuda" or entry.name in ("cumsum", "cummin", "linear_recurrence") or name == "ragged_row"
    ],
)
def test_strategy(entry, name, small_tiles, monkeypatch):
    path, view, dim = STRATEGIES[name]
    if "walked" in name:
        monkeypatch.setattr(scan_plan, "CHAINS_PER_SM", 0)
    if "many" in name:
        monkeypatch.setattr(scan_plan, "MANY_LANES", 0)
        monkeypatch.setattr(scan_plan, "OWNED_LANES_PER_SM", 0)
        monkeypatch.setattr(scan_plan, "VECTORS_PER_SM", 0)
    operands = [make_exact(entry.name, view.random(torch.float32)) for _ in range(entry.operands)]
    if entry.name == "linear_recurrence":  # with gains of ±1, h is their running product times a running sum
        signs = operands[0].double().cumprod(dim)
        calls = [({}, [signs * (operands[1] * signs).cumsum(dim)])]
    else:
        options = OPTIONS if entry.name == "cumsum" else OPTIONS[::3] if entry.name in IDENTITIES else [{}]
        calls = [(each, expected_of(entry, operands, dim, **each)) for each in options]
    for turn, (options, expected) in enumerate(calls):
        with flags.override(force_int64_index=turn == 1 or entry.name == "cummin"):
            assert_right(entry, entry.ours(*operands, dim, **options), expected)
    assert {taken.split(",")[0] for taken in paths_taken()} == {path}


@pytest.mark.parametrize("dtype", dtypes.SUPPORTED, ids=dtypes.short_name)
@pytest.mark.parametrize("name", ["one_row", "columns"])
def test_every_state_crosses_programs_whole(dtype, name, small_tiles):
    _, view, dim = STRATEGIES[name]
    x = view.random(dtype)
    if dtype == torch.int64:
        x *= 2**33 + 1
    assert_same(triton_ops.cummin(x, dim), torch.cummin(x, dim))
    if not dtype.is_floating_point:
        assert_same(triton_ops.cumsum(x, dim), torch.cumsum(x, dim))
