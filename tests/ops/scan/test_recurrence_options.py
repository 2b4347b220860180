"""`linear_recurrence` in reverse, and from an initial state."""

from functools import partial

import pytest
import torch
from extremes import run
from helpers import QUICKLY, assert_same, paths_taken, rand, tensor
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close
from transforms import TRANSFORMS

import triton_ops
from triton_ops import linear_recurrence

f64, f32, bf16 = torch.float64, torch.float32, torch.bfloat16
both_ways = pytest.mark.parametrize("reverse", [False, True])


def by_steps(a, b, initial, dim=-1, reverse=False):
    a, b = (x.double().unbind(dim) for x in torch.broadcast_tensors(a, b))
    h, states = initial, [None] * len(a)
    for t in sorted(range(len(a)), reverse=reverse):
        h = states[t] = a[t] * h + b[t]
    return torch.stack(states, dim)


def ours(a, b, initial, dim=-1, reverse=False):
    return linear_recurrence(a, b, dim, reverse=reverse, initial=initial)


@both_ways
@pytest.mark.parametrize(
    ("shape", "dim", "path"),
    [
        ((5, 37), 1, "rows"),
        ((3, 70, 6), 1, "columns"),
        ((2, 9001), 1, "split rows"),
        ((1100, 20), 0, "split columns"),
    ],
)
def test_the_initial_state_reaches_the_last_step(shape, dim, path, reverse):
    a, b = 1 - rand(*shape).abs() / 1e4, rand(*shape) / 100
    initial = rand(*shape).select(dim, 0) + 9
    assert_close(
        ours(a, b, initial, dim, reverse), by_steps(a, b, initial, dim, reverse).float(), rtol=2e-5, atol=0
    )
    assert triton_ops.report().kernel_calls == 1 and paths_taken() == {f"{path}, 32-bit"}


def test_discounted_returns():
    rewards, bootstrap = tensor([[1.0, 2, 3], [0, 0, 4]]), tensor([8.0, 16])
    assert ours(0.5, rewards, bootstrap, reverse=True).tolist() == [[3.75, 5.5, 7], [3, 6, 12]]
    assert linear_recurrence(0.5, rewards, -1, reverse=True).tolist() == [[2.75, 3.5, 3], [1, 2, 4]]
    assert_same(ours(0.5, rewards, bootstrap[:, None]), ours(0.5, rewards, bootstrap))
    assert (
        ours(0.5, rewards.to(bf16), 8).dtype == bf16 and ours(0.5, rewards.to(bf16), bootstrap).dtype == f32
    )
    assert_same(
        torch.ops.triton_ops.linear_recurrence(rewards, rewards, 1, reverse=True, initial=bootstrap),
        ours(rewards, rewards, bootstrap, reverse=True),
    )


def test_the_initial_state_may_leave_the_range_and_come_back():
    a, initial = tensor([1e30, 1e-30, 1e-30]).requires_grad_(), tensor(1e30).requires_grad_()
    last = ours(a, 0, initial)[-1]
    assert_close(last, tensor(1.0))
    assert_close(torch.autograd.grad(last, (a, initial)), (1 / a, 1 / initial), atol=0, rtol=1e-6)
    shared = tensor(0.0).requires_grad_()
    states = ours(tensor([[2.0**100], [2.0**100]]), 0, shared)
    assert torch.autograd.grad(states, shared, tensor([[2.0**30], [-(2.0**30) + 2.0**20]]))[0] == 2.0**120


@both_ways
@pytest.mark.parametrize("shapes", [[(2, 5), (2, 5), (2,)], [(), (2, 5), ()], [(2, 5), (5,), (1,)]])
def test_derivatives(shapes, reverse):
    operands = [rand(*shape, dtype=f64).requires_grad_() for shape in shapes]
    function, g = partial(ours, reverse=reverse), rand(2, 5, dtype=f64)
    expected = torch.autograd.grad(by_steps(*operands, reverse=reverse), operands, g)
    assert_close(torch.autograd.grad(function(*operands), operands, g), expected)
    for k, wanted in enumerate(operands):
        alone = [x if x is wanted else x.detach() for x in operands]
        for create_graph in (False, True):
            assert_close(
                torch.autograd.grad(function(*alone), wanted, g, create_graph=create_graph)[0], expected[k]
            )
    assert_close(run("fallback", function, operands, g)[1:], list(expected), check_device=False)


def test_higher_orders_and_forward_mode():
    operands = [rand(*shape, dtype=f64).requires_grad_() for shape in ((2, 3), (3,), (2,))]
    function = partial(ours, reverse=True)
    assert gradcheck(function, operands, check_forward_ad=True, **QUICKLY)
    assert gradgradcheck(function, operands, **QUICKLY)
    assert gradcheck(partial(function, initial=None), operands[:2], check_forward_ad=True, **QUICKLY)


@pytest.mark.parametrize("transform", ["grad", "jvp", "vmap"])
def test_torch_func(transform):
    operands = tuple(rand(*shape, dtype=f64) for shape in ((2, 3), (3,), (2,)))
    assert_close(*(TRANSFORMS[transform](partial(f, reverse=True), operands) for f in (ours, by_steps)))


def test_compiled(fresh_compiler):
    operands = [rand(*shape).requires_grad_() for shape in ((2, 5), (2, 5), (1,))]
    compiled = torch.compile(ours, backend="aot_eager", fullgraph=True, dynamic=True)
    assert_same(*(torch.autograd.grad(f(*operands, reverse=True).sum(), operands) for f in (compiled, ours)))


def test_no_steps():
    initial = rand(2).requires_grad_()
    assert torch.autograd.grad(ours(0.5, rand(2, 0), initial).sum(), initial)[0].tolist() == [0, 0]


@pytest.mark.parametrize("shape", [(2, 5), (3,), (1, 2, 1)])
def test_an_initial_state_that_is_no_step(shape):
    with pytest.raises(RuntimeError, match="linear_recurrence"):
        ours(0.5, rand(2, 5), rand(*shape))
