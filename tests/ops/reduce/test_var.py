"""What is particular to var, std, var_mean and std_mean. Their row in registry.py brings the other tests."""

import math

import numpy as np
import pytest
import torch
from extremes import WAYS, Exact, each_float, run
from helpers import assert_same, paths_taken, rand, tensor
from row_extremes import check_row_op, each_way, least_normal, lengths, mean, total, with_gradients

import triton_ops

NAMES = ["var", "std", "var_mean", "std_mean"]


def exact(root):
    """The gradient is as accurate as the mean, which is relative to the row's largest element."""

    def results(x, g, dtype):
        deviation = np.where(np.ptp(x, axis=-1, keepdims=True) == 0, 0, x - mean(x))
        variance = total(deviation**2) / (x.shape[-1] - 1)
        divisor = (x.shape[-1] - 1) * (np.sqrt(variance) if root else 0.5)
        factor = np.where(divisor == 0, 0, g / divisor)
        size = abs(factor) * (abs(x).max(-1, keepdims=True) + least_normal(dtype))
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
@pytest.mark.parametrize(("shape", "correction"), [((2, 0), 0), ((2, 1), 1), ((2, 3), 3), ((2, 3), 4)])
def test_without_degrees_of_freedom(name, shape, correction):
    x = rand(*shape)
    found, expected = (getattr(ns, name)(x, 1, correction=correction) for ns in (triton_ops, torch))
    torch.testing.assert_close(found, expected, equal_nan=True)


def test_bad_arguments():
    with pytest.raises(RuntimeError, match="only support floating point"):
        triton_ops.var(tensor([1, 2]))
    with pytest.raises(TypeError, match="exclude each other"):
        triton_ops.var(rand(3), 0, True, correction=1)


def test_only_the_mean_has_a_gradient():
    x = rand(1).requires_grad_()
    assert torch.autograd.grad(triton_ops.var_mean(x)[1], x)[0].item() == 1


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
