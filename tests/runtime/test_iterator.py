import itertools

import pytest
import torch
from expecttest import assert_expected_inline
from hypothesis import given, settings, strategies as st
from layouts import shapes, views

from triton_ops import iterator, overlap
from triton_ops.iterator import Dim, Layout
from triton_ops.kernels.common.axis import moves_in_vectors
from triton_ops.library.op import layout_of

SMALL = (0, 1, 1, 2, 2, 3, 3, 4)


def plan_of(*inputs):
    layouts = [layout_of(x) for x in inputs]
    shape = iterator.broadcast_shapes([layout.shape for layout in layouts])
    output = Layout(shape, iterator.pointwise_strides(shape, layouts))
    dims = iterator.iterate(shape, (output, *layouts))
    walk = " ".join(f"{dim.size}x{dim.strides}" for dim in dims)
    return f"strides {output.strides}, {iterator.index_bits(dims, 1024)}-bit: {walk}"


def meta(*shape):
    return torch.empty(shape, device="meta")


def test_plans():
    assert_expected_inline(
        plan_of(meta(4, 5, 6), meta(4, 5, 6)), """strides (30, 6, 1), 32-bit: 120x(1, 1, 1)"""
    )
    assert_expected_inline(
        plan_of(meta(5, 4, 6).transpose(0, 1), meta(4, 5, 6)),
        """strides (6, 24, 1), 32-bit: 6x(1, 1, 1) 4x(6, 6, 30) 5x(24, 24, 6)""",
    )
    assert_expected_inline(
        plan_of(meta(4, 5, 6), meta(5, 4, 6).transpose(0, 1)),
        """strides (30, 6, 1), 32-bit: 6x(1, 1, 1) 5x(6, 6, 24) 4x(30, 30, 6)""",
    )
    assert_expected_inline(
        plan_of(meta(6), meta(6, 5).t()), """strides (1, 5), 32-bit: 5x(1, 0, 1) 6x(5, 1, 5)"""
    )
    assert_expected_inline(
        plan_of(meta(5, 1), meta(6, 5).t()), """strides (1, 5), 32-bit: 5x(1, 1, 1) 6x(5, 0, 5)"""
    )
    assert_expected_inline(
        plan_of(meta(6, 5).t(), meta(4, 5, 6)),
        """strides (30, 1, 5), 32-bit: 5x(1, 1, 6) 6x(5, 5, 1) 4x(30, 0, 30)""",
    )
    assert_expected_inline(plan_of(meta(), meta(1, 1)), """strides (1, 1), 32-bit: """)
    assert_expected_inline(
        plan_of(meta(2, 2**31 + 64), meta(2, 1)),
        """strides (2147483712, 1), 64-bit: 2147483712x(1, 1, 0) 2x(2147483712, 2147483712, 1)""",
    )
    assert_expected_inline(
        plan_of(meta(2**32).as_strided((3, 2), (2**30 + 8, 1))),
        """strides (2, 1), 64-bit: 2x(1, 1) 3x(2, 1073741832)""",
    )


@settings(max_examples=1000)
@given(st.data(), shapes(SMALL), st.integers(1, 2))
def test_pointwise_strides_are_eagers_to_the_last_dim(data, shape, count):
    inputs = [data.draw(views(shape)).random() for _ in range(count)]
    eager = (torch.neg if count == 1 else torch.add)(*inputs)
    assert iterator.pointwise_strides(tuple(eager.shape), [layout_of(x) for x in inputs]) == eager.stride()


@settings(max_examples=400)
@given(shapes(SMALL).flatmap(views))
def test_preserved_strides_are_eagers(view):
    assert iterator.preserved_strides(layout_of(view.random())) == view.random().clone().stride()


def every_offset(sizes, strides):
    return [sum(i * s for i, s in zip(index, strides)) for index in itertools.product(*map(range, sizes))]


@given(st.data(), shapes(SMALL[1:]))
def test_iterate_pairs_up_the_same_elements(data, shape):
    layouts = tuple(Layout(*data.draw(views(shape, broadcast=i > 0))[:2]) for i in range(3))
    dims = iterator.iterate(shape, layouts)
    walked = zip(*(every_offset([d.size for d in dims], [d.strides[i] for d in dims]) for i in range(3)))
    assert sorted(walked) == sorted(zip(*(every_offset(shape, x.broadcast_to(shape)) for x in layouts)))


@pytest.mark.parametrize(
    ("dims", "overhang", "bits"),
    [
        ([Dim(2**31 - 1025, (1,))], 1024, 32),
        ([Dim(2**31 - 1024, (1,))], 1024, 64),
        ([Dim(2, (1, 2**31 - 1))], 1024, 32),
        ([Dim(2, (1, 2**31))], 1024, 64),
        ([Dim(2, (1, 2**30)), Dim(2, (2, 2**30))], 0, 64),
        ([Dim(2**16, (0,)), Dim(2**16, (1,))], 0, 64),
        ([], 1024, 32),
    ],
)
def test_index_width(dims, overhang, bits):
    assert iterator.index_bits(tuple(dims), overhang) == bits


@settings(max_examples=500)
@given(st.data(), st.sampled_from([32, 64]))
def test_reciprocal_divides_exactly(data, bits):
    top = 2 ** (bits - 1) - 1
    near_powers = [2**k + d for k in range(2, bits - 1) for d in (-2, -1, 0, 1)]
    divisor = data.draw(st.integers(2, top) | st.sampled_from(near_powers))
    multiplier, shift = iterator.reciprocal(divisor, bits)
    assert multiplier < 2**bits
    last = top // divisor * divisor
    for n in (0, divisor - 1, divisor, last - 1, last, top, data.draw(st.integers(0, top))):
        assert n * multiplier >> bits >> shift == n // divisor


ANY_LAYOUT = st.lists(st.tuples(st.integers(1, 4), st.integers(0, 9)), max_size=3).map(
    lambda dims: Layout(tuple(size for size, _ in dims), tuple(stride for _, stride in dims))
)


@settings(max_examples=500)
@given(ANY_LAYOUT, st.sampled_from([1, 2, 4]), ANY_LAYOUT, st.sampled_from([1, 2, 4]), st.integers(-40, 40))
def test_overlap_is_exact(first, first_size, second, second_size, gap):
    def every_byte(layout, size, start):
        return {start + offset * size + byte for offset in every_offset(*layout) for byte in range(size)}

    shared = every_byte(first, first_size, 0) & every_byte(second, second_size, gap)
    assert overlap.may_overlap(first, first_size, second, second_size, gap) == bool(shared)
    offsets = every_offset(*first)
    assert overlap.may_overlap_itself(first) == (len(set(offsets)) < len(offsets))


def test_vectors_are_aligned_runs_of_neighbours():
    """The interpreter ignores such claims, and a GPU would read the wrong elements."""
    claimed = []
    for sizes in itertools.product((2, 3, 4), repeat=3):
        for strides in itertools.product((0, 1, 2), (0, 2, 3, 4, 6), (4, 6, 8, 9, 12)):
            if moves_in_vectors(tuple(map(Dim, sizes, zip(strides))), 0, 4):
                at = torch.arange(99).as_strided(sizes[::-1], strides[::-1]).flatten()
                groups = at[: len(at) // 4 * 4].view(-1, 4)
                assert torch.equal(groups, groups[:, :1] // 4 * 4 + torch.arange(4)), (sizes, strides)
                claimed.append((sizes, strides))
    assert ((3, 4, 2), (1, 3, 4)) in claimed
