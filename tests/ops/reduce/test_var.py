"""What is particular to var, std, var_mean and std_mean. Their row in registry.py brings the other tests."""

import math

import numpy as np
import pytest
import torch
from extremes import WAYS, Exact, each_float, run
from helpers import assert_same, paths_taken, rand, tensor
from row_extremes import check_row_op, each_way, least_normal, lengths, mean, total, with_gradients
from torch.utils._pytree import tree_leaves

import triton_ops

NAMES = ["var", "std", "var_mean", "std_mean"]


def exact(root):
    """An element near the mean cancels, so the gradient's error is relative to the row's deviations."""

    def results(x, g, dtype):
        deviation = np.where(np.ptp(x, axis=-1, keepdims=True) == 0, 0, x - mean(x))
        variance = total(deviation**2) / (x.shape[-1] - 1)
        divisor = (x.shape[-1] - 1) * (np.sqrt(variance) if root else 0.5)
        factor = np.where(divisor == 0, 0, g / divisor)
        size = abs(factor) * (abs(deviation).max(-1, keepdims=True) + least_normal(dtype))
        return Exact(np.sqrt(variance) if root else variance), Exact(factor * deviation, size)

    return results


@each_float
@pytest.mark.parametrize("name", ["var", "std"])
@each_way
def test_both_ends_of_the_range(way, name, dtype):
    def function(x):
        return getattr(triton_ops, name)(x, -1, keepdim=True)

    for length in lengths(way):
        check_row_op(way, name, function, exact(name == "std"), *with_gradients(dtype, length, 1))


@pytest.mark.parametrize("way", WAYS)
def test_a_deviation_whose_variance_overflows(way):
    (found,) = run(way, triton_ops.std, [tensor([1e20, 2e20, 3e20])])
    assert found.item() == pytest.approx(1e20, rel=1e-6)


@pytest.mark.parametrize(("shape", "dim"), [((3, 1000), 1), ((700, 6), 0), ((40_000,), 0)])
def test_a_large_mean_costs_no_digits(shape, dim):
    x = rand(*shape) + 1e6
    found, expected = triton_ops.var_mean(x, dim), torch.var_mean(x.double(), dim)
    torch.testing.assert_close(found, expected, rtol=1e-6, atol=0, check_dtype=False)


@each_float
def test_a_constant_row_has_no_deviation_and_no_gradient(dtype):
    x = tensor([[0.1] * 37, [torch.finfo(dtype).max] * 37], dtype).requires_grad_()
    deviation, average = triton_ops.std_mean(x, 1)
    assert not deviation.any() and not torch.autograd.grad(deviation.sum(), x)[0].any()
    assert_same(average, x[:, 0])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("length", [777, 40001])
def test_nor_has_a_long_one_whose_parts_differ_in_length(length, dtype):
    x = tensor([[-1.0], [0.1], [0.7]], dtype).repeat(1, length)
    assert not triton_ops.std(x, 1).any() and not triton_ops.std(x.t().contiguous(), 0).any()


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    ("args", "kwargs"),
    [
        ((), {}),
        ((False,), {}),
        ((1, False, True), {}),
        (([0, 2],), {"correction": 2.5}),
        ((), {"unbiased": True}),
    ],
)
def test_torchs_signatures(name, args, kwargs):
    x = rand(3, 4, 5).mT
    torch.testing.assert_close(*(getattr(ns, name)(x, *args, **kwargs) for ns in (triton_ops, torch)))


@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    ("shape", "correction"), [((2, 0), 0), ((2, 0), -1), ((2, 1), 1), ((2, 3), 3), ((2, 3), 4)]
)
def test_without_degrees_of_freedom(name, shape, correction):
    x = rand(*shape)
    found, expected = (getattr(ns, name)(x, 1, correction=correction) for ns in (triton_ops, torch))
    torch.testing.assert_close(found, expected, equal_nan=True)


def test_bad_arguments():
    with pytest.raises(RuntimeError, match="only support floating point"):
        triton_ops.var(tensor([1, 2]))
    with pytest.raises(TypeError, match="exclude each other"):
        triton_ops.var(rand(3), 0, True, correction=1)
    with pytest.raises(TypeError, match="must be a bool"):
        triton_ops.var(rand(3), 0, 2)
    with pytest.raises(RuntimeError, match="must be a real number"):
        triton_ops.var(rand(3), correction=1j)


@pytest.mark.parametrize("row", [[2.0], [1, math.inf, 2], [1, math.nan]])
def test_only_the_mean_has_a_gradient(row):
    x = tensor(row).requires_grad_()
    assert_same(torch.autograd.grad(triton_ops.var_mean(x)[1], x)[0], torch.ones_like(x) / len(row))


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", ["var", "std"])
def test_a_large_mean_costs_the_gradient_no_digits(way, name):
    x = rand(64) + 1e7
    wide = x.double().requires_grad_()
    (expected,) = torch.autograd.grad(getattr(torch, name)(wide), wide)
    _, found = run(way, getattr(triton_ops, name), [x], torch.ones_like(x[0]))
    torch.testing.assert_close(found.to(expected), expected, rtol=0, atol=1e-6 * expected.abs().max().item())


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(("size", "step"), [(0, 1), (1e18, 1), (1e-25, 1), (1e30, 1e-25), (1e-30, 1e10)])
def test_forward_mode_and_torch_func_on_zeros_and_far_from_1(name, size, step):
    def derivatives(ns, x, t):
        def last(x):
            return tree_leaves(getattr(ns, name)(x))[-1]

        return torch.func.jvp(getattr(ns, name), (x,), (t,))[1], torch.func.grad(last)(x)

    x, t = tensor([1.0, 2, 4]) * size, tensor([1.0, -2, 5]) * step
    found, expected = derivatives(triton_ops, x, t), derivatives(torch, x.double(), t.double())
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=0, check_dtype=False)


def test_the_hessian_at_zero():
    x = tensor([0.0, 0, 0])
    torch.testing.assert_close(*(torch.func.hessian(ns.var)(x) for ns in (triton_ops, torch)))


def test_the_gate_accepts_an_infinite_mean():
    x = tensor([1, math.inf, 2])
    assert triton_ops.var_mean(x)[1] == math.inf
    triton_ops.testing.assert_matches_eager(triton_ops.var_mean, x)


def test_routed_with_its_backward_pass():
    x = rand(4, 6).requires_grad_()
    expected = torch.autograd.grad(x.std(1).sum(), x)
    with triton_ops.enabled(include=["std", "var"], route="all"):
        found = torch.autograd.grad(x.std(1).sum(), x)
        assert paths_taken() == {"rows, 32-bit"}
        with pytest.warns(UserWarning, match="degrees of freedom"):
            assert math.isnan(x.detach()[0, :1].var())
    torch.testing.assert_close(found, expected)
    assert paths_taken() == {"no degrees of freedom"}
