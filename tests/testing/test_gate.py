"""assert_matches_eager passes what is right, and fails each planted fault."""

import dataclasses
import random
import re

import pytest
import torch
import triton
import triton.language as tl
from helpers import DEVICE, assert_same, rand
from sample_calls import COVERED, sample_call

import triton_ops
from triton_ops import iterator
from triton_ops.kernels.pointwise import plan as pointwise_plan
from triton_ops.library.op import spec_of
from triton_ops.library.register import OVERLOADS
from triton_ops.ops.pointwise.base import arguments
from triton_ops.ops.pointwise.base.declare import partials
from triton_ops.runtime import executor
from triton_ops.testing import View, assert_matches_eager, random_shape, random_view, subjects
from triton_ops.testing.recorded.replay import Replay

f64, bf16 = torch.float64, torch.bfloat16


@pytest.fixture
def plant(fresh_plans, monkeypatch):
    """Changes the engine, which then plans every call anew."""

    def change(*args):
        fresh_plans.clear()
        monkeypatch.setattr(*args)

    return change


def passes_then_fails(fault, pattern, op, *args, **kwargs):
    assert_matches_eager(op, *args, **kwargs)
    fault()
    with pytest.raises(AssertionError, match=pattern):
        assert_matches_eager(op, *args, **kwargs)


def test_a_dropped_stride(plant):
    def as_if_contiguous(x):
        return spec_of(x)._replace(
            layout=iterator.Layout(tuple(x.shape), iterator.contiguous_strides(x.shape))
        )

    fault = lambda: plant(arguments, "spec_of", as_if_contiguous)  # noqa: E731
    passes_then_fails(fault, r"the worst is at \[\d+, \d+\]", triton_ops.add, rand(5, 8), rand(5, 16)[:, ::2])


def test_a_scalar_cut_to_fp32(plant):
    def fault(bits=executor.double_bits):
        plant(executor, "double_bits", lambda number: bits(torch.tensor(number, dtype=torch.float32).item()))

    passes_then_fails(fault, "40 of 40 elements differ", triton_ops.mul, rand(40, dtype=f64), 0.1)


@pytest.mark.parametrize("op", [triton_ops.neg, triton_ops.neg_])
def test_an_unwritten_tail(plant, op):
    """Memory that is used again holds the right values, from the first run."""

    def fault(plan=pointwise_plan.plan):
        plant(
            pointwise_plan,
            "plan",
            lambda *args: dataclasses.replace(x := plan(*args), programs=x.programs - 1),
        )

    passes_then_fails(fault, r"^3 of 16387 elements differ", op, rand(16387))


@pytest.mark.parametrize(("dtype", "factor"), [(torch.float32, 1.0001), (bf16, 1.1), (f64, 1 + 1e-9)])
def test_a_wrong_gradient(plant, dtype, factor):
    def fault():
        wrong = partials(lambda g, other: g * other, lambda g, self: g * self * factor)
        plant(OVERLOADS["triton_ops.mul.Tensor"], "derivatives", wrong)

    x, y = rand(6, 50, dtype=dtype), rand(50, dtype=dtype)
    passes_then_fails(fault, "gradient of float tensor 1", triton_ops.mul, x, y)


def test_a_wrapped_32_bit_offset(plant):
    """The view starts 2 GB into its buffer, so that the wrapped offset stays inside."""
    step = 2**30 + 8
    buffer = torch.empty(2**31 + 2 * step + 64, dtype=torch.int8, device=DEVICE)
    x = buffer.as_strided((3, 2), (step, 1), 2**31).copy_(rand(3, 2, dtype=torch.int8))
    buffer[:64] = 0
    fault = lambda: plant(iterator, "index_bits", lambda *_: 32)  # noqa: E731
    passes_then_fails(fault, r"2 of 6 elements differ; the worst is at \[2, ", triton_ops.neg, x)


@pytest.mark.parametrize(
    ("broken", "state"),
    [
        (lambda: triton_ops.flags.force_int64_index, "force_int64_index=True"),
        (lambda: not triton_ops.flags.use_stride_compute_kernel, "use_stride_compute_kernel=False"),
    ],
)
def test_a_fault_behind_a_flag(broken, state):
    with pytest.raises(AssertionError, match=state):
        assert_matches_eager(lambda x: triton_ops.add(x, 1 + broken()), rand(4), reference=lambda x: x + 1)


def _past_the_end(x):
    x.as_strided((x.numel() + 1,), (1,))[-1] = 0
    return x.neg_()


@pytest.mark.parametrize(
    ("ours", "reference", "pattern"),
    [
        (_past_the_end, torch.neg_, "wrote outside"),
        (lambda x: x.neg_().clone(), torch.neg, "changed an input"),
        (lambda x: x.neg().detach(), torch.neg, "records no gradient"),
        (lambda x: (-x, x), torch.neg, r"gives 2 tensor\(s\)"),
        (lambda x: x.neg().repeat_interleave(2)[::2], torch.neg, "strides are"),
        (lambda x: x.neg().double(), torch.neg, "dtype is"),
        (torch.neg, None, "no kernel of triton_ops ran"),
        (lambda x: triton_ops.neg(x * 1j), None, "allow_fallback is off"),
    ],
)
def test_other_faults(ours, reference, pattern):
    with pytest.raises(AssertionError, match=pattern):
        assert_matches_eager(ours, rand(9), reference=reference)


def test_what_it_takes():
    x, y = rand(5, 7).t(), rand(7, 5).requires_grad_()
    before = x.clone()
    assert_matches_eager(triton_ops.add_, x, y, alpha=2)
    assert_matches_eager(triton_ops.relu, x, True)
    assert_matches_eager(triton_ops.mul, y, y, out=x)
    assert_matches_eager(torch.ops.triton_ops.mul, x, 2.5)
    assert_matches_eager(torch.ops.aten.silu_backward.default, x, y)
    assert_matches_eager(triton_ops.cumsum, x, 1, reverse=True)
    assert_matches_eager(triton_ops.max, x, y)
    assert_matches_eager(triton_ops.to, x, bf16)
    assert_matches_eager(triton_ops.prelu, x, rand(5))
    assert_matches_eager(triton_ops.topk, x.round(), 3, sorted=False)
    assert_matches_eager(triton_ops.total_norm, [x, y])
    assert_matches_eager(lambda x, y: triton_ops.sum(triton_ops.silu(x) * y, 0), x, y)
    with torch.inference_mode():
        assert_matches_eager(triton_ops.exp_, rand(3))
    assert_same(x, before)
    assert y.grad is None and triton_ops.report().fallbacks == 0


def test_a_call_that_eager_refuses():
    with pytest.raises(RuntimeError, match="eager refuses the call"):
        assert_matches_eager(triton_ops.add, rand(2), rand(3))


@triton.jit
def _halved_derivative(grad, x):
    return grad * tl.cos(x) / 2


@triton_ops.pointwise("gate_tests::sine", derivative=_halved_derivative, reference=torch.sin)
@triton.jit
def sine(x):
    return tl.sin(x)


@pytest.mark.parametrize("reference", [None, torch.sin])
def test_a_users_op(reference):
    x = rand(6, 9, dtype=bf16).t()
    assert_matches_eager(sine, x, reference=reference, check_gradients=False)
    with pytest.raises(AssertionError, match="gradient of float tensor 0"):
        assert_matches_eager(sine, x, reference=reference)


def test_atol():
    def ours(x):
        return triton_ops.add(x, 1.001)

    assert_matches_eager(ours, rand(9), reference=lambda x: x + 1, atol=0.002)
    with pytest.raises(AssertionError):
        assert_matches_eager(ours, rand(9), reference=lambda x: x + 1, atol=0.0005)


def test_layouts_are_seeded_and_varied():
    def draw(seed):
        rng = random.Random(seed)
        shape = random_shape(rng, most=500)
        return shape, random_view(rng, shape), random_view(rng, shape, broadcast=False)

    drawn = list(map(draw, range(200)))
    assert drawn == list(map(draw, range(200)))
    for shape, broadcast, whole in drawn:
        assert torch.broadcast_shapes(broadcast.shape, shape) == shape == whole.shape
    tensors = [view.random() for _, view, _ in drawn]
    assert {x.ndim for x in tensors} == set(range(6))
    assert any(0 in x.stride() for x in tensors) and any(x.data_ptr() % 16 for x in tensors)
    assert any(x.ndim == 2 and x.stride(0) == 1 < x.stride(1) for x in tensors)
    assert View((2, 3), (1, 4), 1).random(bf16).stride() == (1, 4)


# Ours differ from aten's in little but their names, so a few of them are enough.
SAMPLED = [
    name
    for name in COVERED
    if re.search(r"^aten|cum|norm|fold|recurrence|topk|index|logits|pow|_ops.copy_", name)
]


@pytest.mark.parametrize("name", SAMPLED)
def test_each_covered_overload_passes(name):
    replay = Replay(sample_call(name, random.Random(name)))
    replay.check(replay.fitted(None), 0, thorough=True)


@pytest.mark.parametrize("dtype", [torch.float32, f64], ids=str)
@pytest.mark.parametrize("order", [1000, -1000])
def test_a_norm_whose_powers_leave_the_range_of_float64(plant, order, dtype):
    x = rand(6, 40, dtype=dtype)
    assert_matches_eager(torch.ops.aten.linalg_vector_norm.default, x, order, [1])
    assert_matches_eager(triton_ops.vector_norm, x, order, 0, True, out=x.new_empty(1, 40))
    assert_matches_eager(triton_ops.total_norm, [x, x[0]], order)

    def fault(through=subjects._through):
        plant(subjects, "_through", lambda *args: through(*args) * 1.001)

    passes_then_fails(fault, "elements differ", torch.ops.aten.linalg_vector_norm.default, x, order)
