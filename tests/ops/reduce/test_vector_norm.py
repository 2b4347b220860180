"""vector_norm against a reference of 60 digits, over the whole range of each type."""

import decimal
import functools
import itertools
import math
from decimal import Decimal

import pytest
import torch
from helpers import DEVICE, QUICKLY, assert_same, rand, tensor
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close

import triton_ops
from triton_ops import dtypes
from triton_ops.kernels.reduce import plan as reduce_plan
from triton_ops.library.register import REGISTERED
from triton_ops.runtime import cache
from triton_ops.sizes import double_bits

inf, nan = math.inf, math.nan
f64, f32, f16, bf16 = torch.float64, torch.float32, torch.float16, torch.bfloat16
ORDERS = [0, 1, 2, inf, -inf, 3, 2.3, 1.5, 0.5, -1, -2.5]


def exact(x, p):
    """The norm of each row, and its gradient."""
    norms, gradients = [], []
    with decimal.localcontext(decimal.Context(prec=60, Emax=10**15, Emin=-(10**15))):
        for row in x.tolist():
            sizes, order = [abs(Decimal(each)) for each in row], Decimal(p)
            norms.append(norm := sum(size**order for size in sizes) ** (1 / order))
            gradients.append([float((s / norm) ** (order - 1)) for s in sizes])
    return tensor(list(map(float, norms)), f64), tensor(gradients, f64) * x.sign()


def norm_and_gradient(x, p):
    x = x.clone().requires_grad_()
    norm = triton_ops.vector_norm(x, p, 1)
    return norm.detach(), torch.autograd.grad(norm.sum(), x)[0]


@pytest.mark.parametrize("p", [2.3, math.pi])
def test_p_is_a_double(p):
    x = rand(3, 50, dtype=f64)
    assert_close(norm_and_gradient(x, p), exact(x, p), rtol=1e-12, atol=0)
    assert_close(triton_ops.total_norm(x.unbind(), p), exact(x.view(1, -1), p)[0][0], rtol=1e-12, atol=0)


def test_known_values():
    norm = triton_ops.vector_norm(tensor([0.5, 1.5, 2], f64), 2.3)
    assert norm.item() == pytest.approx(2.424716258246888, rel=1e-12)
    assert triton_ops.vector_norm(tensor([1e20, 1, 1])) == tensor(1e20)
    size = 10**8 if DEVICE == "cuda" else 250_000
    assert triton_ops.vector_norm(torch.ones(1, device=DEVICE).expand(size)) == size**0.5


def test_cutting_p_to_fp32_would_be_noticed(fresh_plans, monkeypatch):
    monkeypatch.setattr(reduce_plan, "double_bits", lambda p: double_bits(torch.tensor(p).item()))
    with pytest.raises(AssertionError, match="not close"):
        test_p_is_a_double(2.3)


@pytest.mark.parametrize("dtype", dtypes.FLOATS, ids=dtypes.short_name)
@pytest.mark.parametrize("p", [1, 2, 3, 2.3, 0.5, 0.05, 40, 1000.5, -0.5, -3])
def test_a_norm_that_fits_is_right_with_its_gradient(p, dtype):
    info = torch.finfo(dtype)
    huge, tiny, least = info.max / 2, info.tiny, info.tiny * info.eps
    rows = [[huge, 1, -1], [huge / 2, -huge / 3, tiny], [tiny * 9, tiny * 20, -tiny * 7], [1, 2, 3]]
    rows += [[least, 3 * least, 1], [100 * least, 60 * least, least], [huge**0.5, least, -(huge**0.4)]]
    x = tensor(rows, f64).to(dtype)
    (norm, gradient), (true_norm, true_gradient) = norm_and_gradient(x, p), exact(x, p)
    # Rounding errors in the sum grow by 1 / p, and those of the saved norm by p.
    noise = 4 * torch.finfo(dtypes.compute_type(dtype)).eps * max(1, 1 / abs(p))
    assert_close(norm, true_norm.to(dtype), rtol=info.eps + noise, atol=least)
    normal = (norm >= tiny) & norm.isfinite()
    growth = abs(p - 1) if abs(p - 1) <= info.eps**-0.5 or dtype == f64 else 0
    rtol = (info.eps + noise) * (1 + growth)
    assert_close(gradient[normal], true_gradient.to(dtype)[normal], rtol=rtol, atol=tiny)


@pytest.mark.parametrize(("dtype", "p"), [(bf16, 300), (f16, 2000), (f32, 1e8), (bf16, -300)])
def test_the_gradient_where_the_norm_rounds_to_an_element(dtype, p):
    x = tensor([[100, 100]], dtype).requires_grad_()
    expected = torch.full_like(x, 2 ** (1 / p - 1))
    assert_close(norm_and_gradient(x.detach(), p)[1], expected)
    assert_close(torch.autograd.grad(triton_ops.total_norm(x, p), x)[0], expected)


@pytest.mark.parametrize("p", [2, 2.3, -2.3])
def test_the_scale_follows_a_row_that_grows_or_shrinks(p):
    rising = torch.logspace(-36, 36, 9000 if DEVICE == "cpu" else 900_000, dtype=f64, device=DEVICE).float()
    for x in (rising, rising.flip(0)):
        expected = torch.linalg.vector_norm(x.double(), p).float()
        assert_close(triton_ops.vector_norm(x, p), expected, rtol=5e-7, atol=0)


def test_orders_near_zero_and_infinity():
    x = tensor([0, -2.0, 0])
    for p in (1e-300, 1e-30, 1e30, 1e300):
        assert triton_ops.vector_norm(x, p) == 2
    assert triton_ops.vector_norm(tensor([1.0, -2, 1.999]), 1e300) == 2
    assert triton_ops.vector_norm(x, nan).isnan() and triton_ops.vector_norm(x * 0, nan).isnan()
    small = tensor([[1e-300, 1e-300]], f64)
    assert_close(triton_ops.vector_norm(small, 0.0006, 1), exact(small, 0.0006)[0], rtol=1e-11, atol=0)


@pytest.mark.parametrize("dtype", [f32, f64], ids=dtypes.short_name)
@pytest.mark.parametrize("p", ORDERS)
def test_special_values_and_ties_follow_torch(p, dtype):
    x = tensor(list(itertools.product([-inf, -2.0, 0.0, 2.0, nan], repeat=3)), dtype).requires_grad_()
    ours, eager = triton_ops.vector_norm(x, p, 1), torch.linalg.vector_norm(x, p, 1)
    assert_close(ours, eager, equal_nan=True)
    spread = x.detach().repeat_interleave(30, 1)
    expected = torch.linalg.vector_norm(spread.double(), p, 1).to(dtype)
    assert_close(triton_ops.vector_norm(spread, p, 1), expected, equal_nan=True)
    gradients = (torch.autograd.grad(y.sum(), x, materialize_grads=True)[0] for y in (ours, eager))
    assert_close(*gradients, equal_nan=True)


@pytest.mark.parametrize("p", [0, 1, 2, 2.3, -inf])
def test_no_elements(p):
    assert_same(triton_ops.vector_norm(x := rand(0, 3), p, 1), torch.linalg.vector_norm(x, p, 1))
    if p >= 0:
        assert triton_ops.vector_norm(x, p, 0).tolist() == [0, 0, 0]


@pytest.mark.parametrize("p", [1, 2, 3, inf, 0.5, -1.5])
def test_higher_derivatives(p):
    def norm(x):
        return triton_ops.vector_norm(x, p, 1)

    x = rand(2, 3, dtype=f64).requires_grad_()
    assert gradcheck(norm, [x], check_forward_ad=True, fast_mode=True)
    assert gradgradcheck(norm, [x], **QUICKLY)


@pytest.mark.parametrize(("power", "odd"), list(itertools.product([1, 1.3, 0, -0.7], [False, True])))
def test_the_derivative_in_aten_agrees_with_the_kernel(power, odd):
    x, norm, weight = tensor([[0, -1.0, 2], [0, 0, 0]]), tensor([[3.0], [0]]), rand(2, 1)
    overload, values = (
        REGISTERED["_norm_slope"].overloads[0],
        (x, norm, weight, power, odd, odd and power == 1),
    )
    assert_close(overload.call_aten(values, ()), overload.call(values))


def test_curvature_at_a_zero_element():
    x = tensor([0.0, 3, 4], f64)
    hessians = (torch.autograd.functional.hessian(f, x) for f in (triton_ops.vector_norm, torch.linalg.norm))
    assert_close(*hessians)


def test_a_wider_dtype_holds_a_norm_beyond_the_input_type():
    x = torch.full((4,), 60000, dtype=f16, device=DEVICE, requires_grad=True)
    norm = triton_ops.vector_norm(x, dtype=f32)
    assert norm == 120000 and triton_ops.vector_norm(x) == inf
    assert_same(torch.autograd.grad(norm, x)[0], torch.full_like(x, 0.5))


@pytest.mark.parametrize("power", [2, 0.01, -0.7, 0])
def test_the_derivative_in_a_half_over_the_whole_range(power):
    values = tensor([0, 2.0**-133, 3e-30, 1, -3, 3e38, inf, nan], bf16)
    x, norm, weight = values[:, None, None], values.abs()[:, None], values[1:6]
    slope = functools.partial(REGISTERED["_norm_slope"], power=power, odd=True, linear=False)
    expected = slope(x.double(), norm.double(), weight.double()).to(bf16)
    assert_close(slope(x, norm, weight), expected, rtol=2**-7, atol=2.0**-133, equal_nan=True)


def test_the_gradient_is_one_kernel():
    norm = triton_ops.vector_norm(x := rand(9, 5, dtype=bf16).t().requires_grad_(), 2.3, 1)
    triton_ops.report(reset=True)
    torch.autograd.grad(norm, x, torch.ones_like(norm))
    assert triton_ops.report().kernel_calls == 1


@pytest.mark.gpu
def test_a_new_p_compiles_nothing():
    x = rand(9, 50)
    norm_and_gradient(x, 2.3)
    before = cache.variants()
    for p in (2.4, 3, 0.1, -1, 1000):
        norm_and_gradient(x, p)
    assert cache.variants() == before
