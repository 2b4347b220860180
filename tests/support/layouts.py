"""The package's layout generator, as Hypothesis strategies."""

from hypothesis import strategies as st

from triton_ops.testing import View, random_shape, random_view
from triton_ops.testing.layouts import GUARD, SIZES

__all__ = ["GUARD", "View", "shapes", "views"]


def shapes(sizes=SIZES, most=6000):
    return st.randoms(use_true_random=True).map(lambda rng: random_shape(rng, sizes, most))


def views(shape, broadcast=True):
    return st.randoms(use_true_random=True).map(lambda rng: random_view(rng, shape, broadcast))
