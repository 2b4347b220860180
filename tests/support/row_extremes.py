"""What the range sweeps of the reductions and of the normalizing ops share. Each op works along the last dim."""

import numpy as np
import pytest
import torch
from extremes import (
    WAYS,
    WHOLE,
    assert_within_bound,
    pairs,
    rows,
    run,
    wide,
)

from triton_ops import dtypes

each_way = pytest.mark.parametrize("way", WAYS)


def total(x):
    return x.sum(-1, keepdims=True)


def mean(x):
    return x.mean(-1, keepdims=True)


def least_normal(dtype):
    """Each term that underflows is off by a unit in the last place of this."""
    return np.longdouble(torch.finfo(dtypes.compute_type(dtype)).tiny)


def shares(x):
    """The probabilities, the sum of the others for each, and how far the exponents' rounding moves them."""
    shifted = x - x.max(-1, keepdims=True)
    y = np.exp(shifted) / total(np.exp(shifted))
    return y, np.where(y > 0.65, total(np.where(y > 0.65, 0, y)), 1 - y), 1 + np.minimum(-shifted, 2000) / 4


def lengths(way):
    """The longest is split among programs."""
    return (3, 64, 40_001) if WHOLE and way == "kernel" else (64,) if WHOLE else (5,)


def with_gradients(dtype, length, width):
    x, g = rows(dtype, length), rows(dtype, max(width, 3), seed=1)[:, :width]
    if length < 1000:
        return pairs(x, g)
    return x.repeat(3, 1), torch.cat([g.roll(shift, 0) for shift in (0, 7, 15)])


def check_row_op(way, label, function, exact, x, g):
    dtype, length = x.dtype, x.shape[1]
    with np.errstate(all="ignore"):
        expected = exact(wide(x), wide(g), dtype)
    for name, found, each in zip(("value", "gradient"), run(way, function, [x], g), expected):
        assert_within_bound(f"{name} of {label}, {length} long", found, each, x, g)
