"""The gradients of slices and of `select` under enable()."""

import pytest
import torch
from helpers import assert_same, rand
from hypothesis import given, settings, strategies as st
from torch.autograd import gradcheck

import triton_ops
from triton_ops.kernels.layout import plan as layout_plan
from triton_ops.testing.recorded.calls import Call, TensorSpec
from triton_ops.testing.recorded.replay import Replay

aten, ours = torch.ops.aten, torch.ops.triton_ops._slice_backward
NAMES = ["slice_backward", "select_backward"]
bounds = st.one_of(st.none(), st.integers(-14, 14))
parts = st.one_of(st.integers(-6, 5), st.builds(slice, bounds, bounds, st.sampled_from([1, 2, 3, 6])))


@pytest.fixture(params=[0, layout_plan.SMALL_BYTES])
def small_or_not(request, fresh_plans, monkeypatch):
    monkeypatch.setattr(layout_plan, "SMALL_BYTES", request.param)


def places():
    return {(row.op, row.where == "aten") for row in triton_ops.report(reset=True).rows}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@settings(max_examples=12)
@given(dim=st.integers(0, 2), part=parts, transposed=st.booleans())
def test_they_have_eagers_bits_and_strides(router, small_or_not, dtype, dim, part, transposed):
    x = rand(6, 12, 24, dtype=dtype).requires_grad_()
    y = x[(*[slice(None)] * dim, part)]
    g = rand(*y.mT.shape, dtype=dtype).mT if transposed else rand(*y.shape, dtype=dtype)
    (expected,) = torch.autograd.grad(y, x, g, retain_graph=True)
    places()
    with triton_ops.enabled(include=NAMES):
        (found,) = torch.autograd.grad(y, x, g)
    assert_same(found, expected)
    is_all = y.grad_fn.name() == "AliasBackward0"
    assert is_all or found.is_contiguous()
    assert places() == (set() if is_all else {(f"aten.{NAMES[isinstance(part, int)]}", False)})


def test_a_dim_that_ends_within_a_step_is_atens(router):
    g = rand(4)
    with triton_ops.enabled(include=NAMES):
        found = aten.slice_backward(g, [7], 0, 0, 7, 2)
    assert_same(found[::2], g)
    assert not found[1::2].any() and places() == {("aten.slice_backward", True)}


def test_bad_calls_raise_eagers_errors(router):
    with triton_ops.enabled(include=NAMES):
        with pytest.raises(IndexError, match="out of range"):
            aten.select_backward(rand(3), [2, 3], 0, 2)
        with pytest.raises(RuntimeError, match="must match"):
            aten.slice_backward(rand(3), [8], 0, 0, 2, 1)
        assert aten.slice_backward(rand(1), [8], 0, 0, 2, 1).count_nonzero() == 2  # aten broadcasts


@pytest.mark.parametrize(("end", "step", "shape"), [(None, 1, (2,)), (6, 2, (2, 3))])
def test_the_op_has_derivatives_and_a_batching_rule(end, step, shape):
    def call(g):
        return ours(g, [2, 6], -1, 1, end, step)

    assert gradcheck(call, rand(*shape, dtype=torch.float64).requires_grad_(), check_forward_ad=True)
    arguments = rand(*shape).requires_grad_(), [2, 6], -1, 1, end, step
    assert set(torch.library.opcheck(ours.default, arguments).values()) == {"SUCCESS"}
    assert_same(torch.vmap(call)(batch := rand(3, *shape)), torch.stack([call(g) for g in batch]))


@pytest.mark.parametrize(
    ("name", "shape", "where"), [(NAMES[0], (900, 250, 64), (101, 600, 2)), (NAMES[1], (900, 64), (-1,))]
)
def test_the_gate_shrinks_them(name, shape, where):
    g = TensorSpec(triton_ops.testing.View(shape, torch.empty(shape, device="meta").stride()), torch.float32)
    replay = Replay(Call(f"aten.{name}.default", (g, (900, 1000, 64), 1, *where)))
    small = replay.fitted(2000)
    assert 0 < small["grad_output"].numel <= 2000
    replay.check(small, 0, thorough=False)
    assert triton_ops.report().kernel_calls
