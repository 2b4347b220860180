"""Reductions: special values, ties, dtypes, accuracy and derivatives. The norms have their own file."""

import itertools
import math

import numpy as np
import pytest
import torch
from helpers import DEVICE, assert_matches, assert_same, each_reduction, rand, tensor, values_of
from torch.testing import assert_close

import triton_ops
from triton_ops import dtypes, flags

inf, nan = math.inf, math.nan
f64, f32, f16, bf16 = torch.float64, torch.float32, torch.float16, torch.bfloat16
SPECIAL_ROWS = list(itertools.product([-inf, -2.0, 0.0, 2.0, inf, nan], repeat=3))


@each_reduction(lambda entry: entry.kwargs)
@pytest.mark.parametrize("dtype", [f16, f64], ids=dtypes.short_name)
def test_special_values(entry, dtype):
    x = tensor(SPECIAL_ROWS, dtype)
    for spread in (x, x.repeat_interleave(7, 1).t().contiguous().t()):  # within a thread, and across threads
        if entry.name != "prod" or spread is x:
            assert_matches(entry.ours, entry.precise or entry.eager, spread, **entry.kwargs)


@each_reduction(lambda entry: entry.differentiable and entry.name != "prod")
def test_gradients_at_ties_and_special_values(entry):
    whole = tensor([[2.0, -2, 2, -2], [nan, 1, nan, 2], [inf, -inf, inf, 0]])
    for x in [tensor(SPECIAL_ROWS)] if entry.kwargs else whole:
        x = x.clone().requires_grad_()
        ours, eager = (values_of(f(x, **entry.kwargs)) for f in (entry.ours, entry.eager))
        g = rand(*ours.shape)
        assert_close(torch.autograd.grad(ours, x, g), torch.autograd.grad(eager, x, g), equal_nan=True)


def test_gradient_of_a_product_with_zeros_or_beyond_the_range():
    x = tensor([[2.0, 3, 4], [0, 3, 4], [0, 0, 4], [1e30, 1e30, 1e-30]]).requires_grad_()
    (gradient,) = torch.autograd.grad(triton_ops.prod(x, 1).sum(), x)
    assert_close(gradient, tensor([[12.0, 8, 6], [12, 0, 0], [0, 0, 0], [1, 1, inf]]))
    x = tensor([inf, 2.0, -3]).requires_grad_()
    assert torch.autograd.grad(triton_ops.prod(x), x)[0].tolist() == [-6, -inf, inf]
    x = tensor([[1e-200, 1e-100, 1e200, 1e200], [1e200, 1e100, 1e-200, 1e-200]], f64).requires_grad_()
    (gradient,) = torch.autograd.grad(triton_ops.prod(x, 1).sum(), x)
    assert_close(gradient, tensor([[1e100], [1e-100]], f64) / x.detach(), rtol=1e-14, atol=0)


def test_the_forms_of_dim():
    x = rand(2, 3)
    for dim in (np.int64(1), torch.tensor(1)):
        assert_close(triton_ops.sum(x, dim), x.sum(1))
        assert_same(triton_ops.max(x, dim=dim), x.max(1))
        assert_same(triton_ops.max(x, dim, True), x.max(1, True))
    for call in (lambda: triton_ops.sum(x, True), lambda: triton_ops.max(x, 0, dim=1)):
        with pytest.raises(TypeError):
            call()


@pytest.mark.parametrize("name", ["sum", "mean", "prod", "logsumexp", "amax", "vector_norm"])
@pytest.mark.parametrize(("dim", "keepdim"), [((0, 2), False), ((-1, 0), True), (None, False)])
def test_derivatives_over_scattered_dims(name, dim, keepdim):
    x = rand(2, 3, 2, dtype=f64).permute(2, 0, 1).requires_grad_()

    def function(x):
        return getattr(triton_ops, name)(x, dim=dim, keepdim=keepdim)

    assert torch.autograd.gradcheck(function, [x], check_forward_ad=True, fast_mode=True)


@each_reduction()
@pytest.mark.parametrize("shape", [(), (2, 3)])
def test_vmap(entry, shape):
    x = rand(*shape, 4)
    forms = []
    if entry.kwargs:
        forms.append({"dim": 0, "keepdim": True})
    if entry.form != "dim":
        forms.append({})
    for options in forms:
        ours = torch.vmap(lambda x, options=options: values_of(entry.ours(x, **options)), -1)(x)
        apart = [values_of(entry.ours(each, **options)) for each in x.unbind(-1)]
        assert_close(ours, torch.stack(apart), equal_nan=True)  # one element has no variance


def test_ties_beyond_what_a_half_can_count():
    x = torch.ones(70000, dtype=f16, device=DEVICE, requires_grad=True)
    for function in (triton_ops.amax, triton_ops.max, triton_ops.mean):
        (gradient,) = torch.autograd.grad(function(x), x, tensor(7000, f16))
        assert_same(gradient, torch.full_like(x, 0.1))


def test_the_first_of_equal_extrema_is_first_in_logical_order():
    x = tensor([[0, 9, 0], [9, 0, -9], [0, -9, 0]]).t()
    assert (triton_ops.argmax(x), triton_ops.argmin(x)) == (1, 5)
    lowest = torch.full((3, 70), torch.iinfo(torch.int64).min, device=DEVICE)
    assert_same(triton_ops.max(lowest, 1), torch.max(lowest, 1))


@pytest.mark.parametrize("name", ["sum", "prod"])
def test_every_dtype_argument(name):
    for source, dtype in itertools.product([torch.bool, torch.int8, torch.int64, f32], dtypes.SUPPORTED):
        x = rand(3, 2, dtype=source)
        x = x.abs() if source == f32 else x  # a negative float has no defined unsigned value
        assert_matches(getattr(triton_ops, name), getattr(torch, name), x, 1, dtype=dtype)


def test_out_decides_the_dtype_and_only_its_elements_change():
    a = torch.zeros(2, 3, device=DEVICE)
    triton_ops.sum(torch.ones(4, 2, device=DEVICE), 0, out=a[:, 1])
    assert a.tolist() == [[0, 4, 0], [0, 4, 0]]
    assert triton_ops.sum(tensor([1e8, 1]), 0, out=tensor(0, f64)) == 1e8 + 1
    assert triton_ops.any(tensor([256.0]), out=tensor(7, torch.uint8)) == 1
    assert triton_ops.max(tensor([1.5, 1]), out=tensor(0, f64)) == 1.5
    with pytest.raises(RuntimeError, match="expected out to be"):  # eager refuses this on the CPU only
        triton_ops.mean(tensor([1.0, 2.0]), out=tensor(0))
    with pytest.raises(RuntimeError, match="expected out to be"):
        triton_ops.max(tensor([300.0]), out=tensor(0, torch.uint8))
    with flags.override(allow_fallback=True), pytest.raises(RuntimeError, match="can't be cast"):
        triton_ops.prod(rand(3) * 1j, 0, dtype=torch.complex64, out=rand())


def test_an_output_inside_the_input_is_refused():
    x = rand(4, 4)
    for out in (x[0], x[:, 0], x[3]):
        with pytest.raises(RuntimeError, match="single memory location"):
            triton_ops.sum(x, 0, out=out)


def test_no_dims_are_all_dims_except_for_any_and_all():
    x = rand(2, 3)
    for name in ("sum", "mean", "amax", "any", "all"):
        assert_matches(getattr(triton_ops, name), getattr(torch, name), x, [])


@pytest.mark.parametrize("name", ["sum", "mean", "prod", "logsumexp", "any", "all"])
def test_an_empty_dim_gives_the_identity(name):
    assert_same(getattr(triton_ops, name)(x := rand(3, 0), 1), getattr(torch, name)(x, 1))


def test_halves_accumulate_in_fp32():
    assert triton_ops.sum(torch.ones(70000, 2, dtype=bf16, device=DEVICE), 0).tolist() == [70144] * 2
    assert triton_ops.mean(torch.full((5000,), 60000, dtype=f16, device=DEVICE)) == 60000


def test_a_long_sum_collects_little_error():
    size = 200_000 if DEVICE == "cpu" else 200_000_000
    x = torch.full((size,), 0.1, device=DEVICE)
    for view in (x, x.view(-1, 2), x.view(-1, 64), x[:1].expand(size)):
        ours = triton_ops.sum(view, 0).double()
        assert_close(ours, torch.full_like(ours, x[0].item() * len(view)), rtol=1e-6, atol=0)


def test_a_product_that_fits_is_right_in_any_order():
    x = tensor([1e30] * 40 + [1e-30] * 40 + [3])
    assert_close(triton_ops.prod(x), x.double().log().sum().exp().float(), rtol=1e-5, atol=0)
    assert triton_ops.prod(tensor([1e30, 1e30, 0, 1e30])) == 0
    for dtype, exponent in ((f32, 127), (f64, 1023)):  # the factors after them are subnormal
        ends = tensor([2.0**exponent] * 1000 + [2.0 ** (-exponent - 1)] * 1000, dtype)
        assert triton_ops.prod(torch.cat([ends, ends.new_full((1000,), 2)])) == 1


def test_logsumexp_of_large_values():
    x = tensor([[1e30, 1e30, -1e30], [-1e4, -1e4, -inf], [3e38, -3e38, 0]])
    assert_close(triton_ops.logsumexp(x, 1), torch.logsumexp(x, 1), rtol=1e-7, atol=0)


@each_reduction()
def test_the_fallback_is_eager(entry, fresh_plans, monkeypatch):
    """As for CPU tensors, and as under torch.compile."""
    x = rand(3, 4).t()
    expected = entry.ours(x, **entry.kwargs)
    fresh_plans.clear()
    monkeypatch.setattr("triton_ops.library.op.Op.unsupported", lambda *_: "planted")
    with flags.override(allow_fallback=True):
        assert_close(entry.ours(x, **entry.kwargs), expected)
        if entry.has_out:
            outs = [each.new_empty(0) for each in (expected if isinstance(expected, tuple) else [expected])]
            assert_close(entry.ours(x, **entry.kwargs, out=outs if outs[1:] else outs[0]), expected)
    assert triton_ops.report().fallbacks == (2 if entry.has_out else 1)
