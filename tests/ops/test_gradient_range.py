"""Derivatives at the ends of the range that no family's sweep reaches: sums over a broadcast, and torch.func."""

import math

import pytest
import torch
from extremes import WAYS, run
from helpers import tensor
from torch.testing import assert_close

import triton_ops

bf16, f32, f64 = torch.bfloat16, torch.float32, torch.float64

# The op, its whole operand and its broadcast one, the incoming gradient, and the broadcast one's gradient.
# In units of r, whose square just fits the dtype: the terms then do not, but their sum does.
BROADCASTS = {
    "mul": (triton_ops.mul, lambda r: ([4 * r, -3.5 * r], [1], [r, r], 0.5 * r * r)),
    "cancelling": (triton_ops.mul, lambda r: ([64 * r, -64 * r, 0], [1], [r, r, r], 0)),
    "div": (triton_ops.div, lambda r: ([4 * r, -3.5 * r], [0.5], [r / 4, r / 4], -0.5 * r * r)),
    "prelu": (triton_ops.prelu, lambda r: ([-4 * r, -3.5 * r], [1], [r, -r], -0.5 * r * r)),
    "gain": (
        lambda b, a: triton_ops.linear_recurrence(a, b, 0),
        lambda r: ([4 * r, -7.5 * r, 0], [1], [0, 0, r], 0.5 * r * r),
    ),
    "term": (
        lambda a, b: triton_ops.linear_recurrence(a, b, 0),
        lambda r: ([0, -0.875, 4 * r], [1 / r], [0, 0, r], 0.5 * r * r),
    ),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("dtype", [bf16, f32, f64], ids=str)
@pytest.mark.parametrize("name", BROADCASTS)
def test_a_broadcast_gradient_whose_terms_overflow(way, name, dtype):
    function, make = BROADCASTS[name]
    root = 2.0 ** (math.frexp(torch.finfo(dtype).max)[1] // 2 - 1) * 1.5
    *operands, g, expected = make(root)
    _, _, found = run(way, function, [tensor(x, dtype) for x in operands], tensor(g, dtype))
    assert found.item() == pytest.approx(expected, rel=32 * torch.finfo(dtype).eps)


def test_only_the_broadcast_term_of_a_recurrence_needs_a_gradient():
    b = tensor([1.0]).requires_grad_()
    result = triton_ops.linear_recurrence(tensor([0, -0.875, 8e19]), b, 0)
    assert torch.autograd.grad(result, b, tensor([0, 0, 1e19]))[0].item() == pytest.approx(1e38, rel=1e-5)


def derivatives(function, x, direction):
    """By torch.func: reverse, then forward."""
    return torch.func.vjp(function, x)[1](direction)[0], torch.func.jvp(function, (x,), (direction,))[1]


def test_a_saturated_softmax_under_torch_func():
    x, first, small = tensor([0.0, -20]), tensor([1.0, 0]), math.exp(-20)
    found = derivatives(lambda x: triton_ops.softmax(x, 0), x, first)
    assert_close(found, [tensor([small, -small])] * 2, rtol=1e-5, atol=0)
    found = derivatives(lambda x: triton_ops.log_softmax(x, 0), x, first)
    assert_close(found, [tensor([small, -small]), tensor([small, -1])], rtol=1e-5, atol=0)


@pytest.mark.parametrize("name", ["layer_norm", "rms_norm"])
@pytest.mark.parametrize(("size", "step"), [(0, 1), (1e20, 1), (1e30, 1e30), (1e-30, 1e-30), (1e3, 1e37)])
def test_norm_layers_under_torch_func(name, size, step):
    def of(ns, dtype):
        x, t, weight = tensor([1.0, 2, 7]) * size, tensor([3.0, -2, 1]) * step, tensor([0.5, 2, 3], dtype)
        return derivatives(lambda x: getattr(ns, name)(x, [3], weight, eps=1e-5), x.to(dtype), t.to(dtype))

    assert_close(of(triton_ops, f32), of(torch.nn.functional, f64), rtol=1e-5, atol=0, check_dtype=False)
