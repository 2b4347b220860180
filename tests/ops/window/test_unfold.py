"""unfold and fold."""

import math

import numpy as np
import pytest
import torch
from helpers import DEVICE, assert_same, rand
from hypothesis import assume, given, settings, strategies as st
from launches import launch_of, meta
from layouts import views
from torch.nn import functional

import triton_ops
from triton_ops import dtypes, flags


def pairs(low, high):
    return st.tuples(*[st.integers(low, high)] * 2)


@settings(max_examples=40)
@given(
    data=st.data(), size=pairs(1, 12), geometry=st.tuples(pairs(1, 4), pairs(1, 2), pairs(0, 3), pairs(1, 5))
)
def test_generated_geometry_and_layouts(data, size, geometry):
    assume(
        all(n + 2 * padding > dilation * (taps - 1) for n, taps, dilation, padding, _ in zip(size, *geometry))
    )
    dtype, batch = data.draw(st.sampled_from(dtypes.FLOATS)), data.draw(st.sampled_from([(), (1,), (3,)]))
    image = data.draw(views((*batch, 2, *size), broadcast=False)).random(dtype)
    with flags.override(force_int64_index=data.draw(st.booleans())):
        columns = triton_ops.unfold(image, *geometry)
        assert_same(columns, functional.unfold(image, *geometry))
        columns = data.draw(views(tuple(columns.shape), broadcast=False)).random(dtype).round_()
        assert_same(triton_ops.fold(columns, size, *geometry), functional.fold(columns, size, *geometry))


def test_a_window_as_large_as_the_image_is_no_long_loop():
    n = 300
    fold = launch_of("fold", meta(1, n * n, 1), output_size=n, kernel_size=n)
    assert [turns.value for turns in fold.args[6]] == [1, 1]
    assert launch_of("unfold", meta(1, 1, n, n), kernel_size=n).programs >= 1000
    image = rand(2, 5, 4)
    assert_same(
        triton_ops.fold(triton_ops.unfold(image, np.array([5, 4])), torch.tensor([5, 4]), (5, 4)), image
    )


def test_an_empty_batch():
    assert triton_ops.fold(triton_ops.unfold(rand(0, 2, 5, 5), 2), 5, 2).shape == (0, 2, 5, 5)


def test_fold_sums_halves_in_fp32_and_keeps_nan_in_its_place():
    columns = torch.ones(400, 1, dtype=torch.bfloat16, device=DEVICE).expand(400, 400)
    assert triton_ops.fold(columns, 1, 20, padding=19).item() == 400
    columns = rand(4, 4).index_fill_(0, torch.tensor(3, device=DEVICE), math.nan)
    assert_same(triton_ops.fold(columns, 3, 2).isnan(), functional.fold(columns, 3, 2).isnan())


@pytest.mark.parametrize("geometry", [(2**40,), (3, 2**62), (2, 1, 0, -1), ((1, 2, 3),), (0,)])
def test_impossible_geometry_is_refused(geometry):
    with pytest.raises(RuntimeError):
        triton_ops.unfold(rand(1, 4, 4), *geometry)
    assert not triton_ops.report().kernel_calls
