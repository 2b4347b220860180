"""fold, the scatters and the gradients that are such sums, at the ends of each dtype's range."""

import contextlib

import extremes
import numpy as np
import pytest
import torch
from extremes import WHOLE, Exact, assert_within_bound, each_float, run, wide
from helpers import DEVICE
from indexing_calls import deterministic

import triton_ops
from triton_ops import dtypes
from triton_ops.kernels.indexing import scatter_plan

LENGTHS = (3, 9, 64) if WHOLE else (3,)
WAYS = extremes.WAYS if WHOLE else ("kernel", "fallback")


def sums_of(terms):
    return Exact(wide(terms).sum(1), abs(wide(terms)).sum(1))


@each_float
@pytest.mark.parametrize("way", WAYS)
def test_fold_and_the_gradient_of_unfold(way, dtype):
    """Each row becomes the taps that lie on the middle pixel of an image."""
    for n in LENGTHS:
        terms = extremes.rows(dtype, n)
        columns, image = terms.diag_embed().flip(2), terms.new_zeros(len(terms), 1, 1, 2 * n - 1)
        (folded,) = run(way, lambda x, n=n: triton_ops.fold(x, (1, 2 * n - 1), (1, n)), [columns])
        _, gradient = run(way, lambda x, n=n: triton_ops.unfold(x, (1, n)), [image], columns)
        for label, found in (("fold", folded), ("unfold's gradient", gradient)):
            assert_within_bound(label, found[:, 0, 0, n - 1], sums_of(terms), terms)


def check_scatters(way, dtype, slots):
    """Each row is added up in the first of its slots."""
    for n in LENGTHS:
        terms = extremes.rows(dtype, n)
        table = terms.new_zeros(len(terms), slots)
        started = torch.cat([terms[:, :1], table[:, 1:]], 1)
        for add, read, by_slices in (("scatter_add", "gather", False), ("index_add", "index_select", True)):

            def index_for(x, count, by_slices=by_slices):
                return x.new_zeros((count,) if by_slices else (len(x), count), dtype=torch.int64)

            add, read = getattr(triton_ops, add), getattr(triton_ops, read)
            (added,) = run(
                way, lambda x, y, f=add: f(x, 1, index_for(x, y.shape[1]), y), [started, terms[:, 1:]]
            )
            _, gradient = run(way, lambda x, f=read, n=n: f(x, 1, index_for(x, n)), [table], terms)
            for label, found in ((add.__name__, added), (f"{read.__name__}'s gradient", gradient)):
                assert_within_bound(label, found[:, 0], sums_of(terms), terms)


@pytest.mark.parametrize("dtype", dtypes.HALVES, ids=dtypes.short_name)
@pytest.mark.parametrize("way", [way for way in WAYS if way != "fallback"])
@pytest.mark.parametrize("spare_slots", [2**40, -(2**40)], ids=["whole table", "sorted"])
def test_scatters_of_halves(way, dtype, spare_slots, fresh_plans, monkeypatch):
    monkeypatch.setattr(scatter_plan, "SPARE_SLOTS", spare_slots)
    check_scatters(way, dtype, 2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=dtypes.short_name)
@pytest.mark.parametrize("way", [way for way in WAYS if way != "fallback"])
def test_scatters_that_add_in_their_own_type(way, dtype):
    check_scatters(way, dtype, 2)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=dtypes.short_name)
def test_whole_rows_of_many_terms_in_place(dtype):
    """Each column has a slot's terms, and many programs meet in a slot."""
    terms = extremes.rows(dtype, 4000 if WHOLE else 40)[:24].to(DEVICE)
    table = terms.new_zeros(70, 48)[:, :24]
    table[67] = terms[:, 0]
    triton_ops.index_add_(table, 0, torch.full_like(terms[0, 1:], 67).long(), terms[:, 1:].t().contiguous())
    total, size = sums_of(terms)
    chain = max(1, terms.shape[1] / 2 / extremes.ULPS)  # each atomic addition rounds
    assert_within_bound("index_add_", table[67], Exact(total, size * chain), terms)
    assert not table[:67].any() and not table[68:].any()


@each_float
@pytest.mark.parametrize("way", ["fallback", "deterministic"])
@pytest.mark.parametrize("slots", [2, 300])
def test_scatters_in_aten_and_in_a_fixed_order(way, dtype, slots):
    with deterministic() if way == "deterministic" else contextlib.nullcontext():
        check_scatters("kernel" if way == "deterministic" else way, dtype, slots)


@pytest.mark.parametrize("way", WAYS)
def test_alpha_times_the_source_may_be_out_of_range(way):
    most = torch.finfo(torch.bfloat16).max
    x, source = (torch.tensor([each], dtype=torch.bfloat16) for each in (-most, most))
    (found,) = run(
        way, lambda x, y: triton_ops.index_add(x, 0, x.new_zeros(1).long(), y, alpha=2), [x, source]
    )
    assert_within_bound("index_add", found, Exact(np.array([most], np.longdouble)))
