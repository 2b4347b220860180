import math

import pytest
import torch
from helpers import DEVICE, QUICKLY, assert_same, rand, tensor
from launches import launches_of, list_plan, meta
from torch import func
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close

import triton_ops
from triton_ops import dtypes, flags
from triton_ops.kernels.reduce import multi_tensor

f64, f32, f16, bf16 = torch.float64, torch.float32, torch.float16, torch.bfloat16
LONG = 40_000 if DEVICE == "cpu" else 4_000_000


@pytest.fixture(autouse=True)
def short_launches(monkeypatch):
    """The interpreter takes long over hundreds of arguments."""
    if DEVICE == "cpu":
        monkeypatch.setattr(multi_tensor, "ADDRESSES", 4)
        monkeypatch.setattr(multi_tensor, "WORDS", 12)


def mixed():
    return [
        rand(LONG + 1)[1:],
        rand(7, 5, dtype=bf16).t(),
        rand(),
        rand(0, 3),
        rand(6, 64, dtype=f16)[:, :32],
        rand(3, 5, 7)[:, 1:, ::2],
        rand(9, dtype=bf16).expand(4, 9),
        rand(64),
    ]


def concatenated(tensors, p):
    return torch.linalg.vector_norm(torch.cat([x.double().flatten() for x in tensors]), p)


@pytest.mark.parametrize("p", [0, 1, 2, 2.3, -1.5, math.inf, -math.inf])
def test_mixed_sizes_layouts_and_dtypes(p):
    tensors = mixed()
    assert_close(triton_ops.total_norm(tensors, p), concatenated(tensors, p).float(), rtol=5e-7, atol=0)
    assert triton_ops.report().kernel_calls == 1


def test_on_every_path(path_flags):
    tensors = mixed()[1:]
    assert_close(triton_ops.total_norm(tensors), concatenated(tensors, 2).float(), rtol=5e-7, atol=0)


def test_more_tensors_than_a_launch_takes():
    sizes = range(2, 2 * multi_tensor.ADDRESSES + 5)
    tensors = [torch.full((size,), float(size), device=DEVICE) for size in sizes]
    assert triton_ops.total_norm(tensors, 1) == sum(size * size for size in sizes)


def test_hundreds_of_tensors_take_a_few_launches(monkeypatch):
    monkeypatch.undo()
    kinds = [lambda n: meta(n, 64), lambda n: meta(7, n, dtype=bf16).t(), lambda n: meta(n, 64)[:, :32]]
    launches = launches_of(list_plan([make(n) for make in kinds for n in range(2, 102)]))
    assert [launch.path.strategy for launch in launches] == ["table"] * 4 + ["list"] * 3 + ["rows"]


def test_as_get_total_norm():
    tensors = [rand(5, 3), rand(4)]
    for p in (2.0, "inf", 1):
        assert_close(triton_ops.total_norm(iter(tensors), p), torch.nn.utils.get_total_norm(tensors, p))
    assert_close(triton_ops.total_norm(tensors[0]), torch.nn.utils.get_total_norm(tensors[0]))
    assert_same(triton_ops.total_norm([]), torch.nn.utils.get_total_norm([]))
    for pair in ((bf16, bf16), (bf16, f16), (f16, f64)):
        tensors = [rand(3, dtype=dtype) for dtype in pair]
        assert triton_ops.total_norm(tensors).dtype == torch.nn.utils.get_total_norm(tensors).dtype


def test_range_and_special_values():
    assert triton_ops.total_norm([tensor([3e30]), tensor([1.0, 4e30])]).item() == pytest.approx(5e30)
    assert triton_ops.total_norm([tensor([6e4] * 4, f16), tensor([0.0])]) == 12e4
    assert triton_ops.total_norm([rand(3), tensor([math.inf])]) == math.inf
    assert triton_ops.total_norm([tensor([math.nan]), tensor([math.inf])], math.inf).isnan()


def test_bad_input():
    with pytest.raises(RuntimeError, match=r"tensor 1 has torch\.int64"):
        triton_ops.total_norm([rand(3), tensor([1])])
    with pytest.raises(TypeError, match="element 1 is a NoneType"):
        triton_ops.total_norm([rand(3), None])
    with pytest.raises(RuntimeError, match="inf norm of no elements"):
        triton_ops.total_norm([rand(0)], math.inf)


@pytest.mark.parametrize("p", [2, math.inf])
def test_derivatives(p):
    def norm(*tensors):
        return triton_ops.total_norm(tensors, p)

    tensors = [
        rand(3, 2, dtype=f64).t().requires_grad_(),
        rand(dtype=f64).requires_grad_(),
        rand(2, dtype=f64),
    ]
    assert gradcheck(norm, tensors, check_forward_ad=True, fast_mode=True)
    assert gradgradcheck(norm, tensors, **QUICKLY)


@pytest.mark.parametrize("dtype", [f32, bf16], ids=dtypes.short_name)
def test_ties_share_the_gradient_across_tensors(dtype):
    tensors = [tensor([2.0, -2, 1], dtype).requires_grad_(), tensor([[2.0], [2]]).requires_grad_()]
    gradients = torch.autograd.grad(triton_ops.total_norm(tensors, math.inf), tensors)
    assert [each.tolist() for each in gradients] == [[0.25, -0.25, 0], [[0.25], [0.25]]]


def test_elements_of_a_narrower_dtype_tie_only_if_they_are_equal():
    tensors = [tensor([1.0, 0.5]).requires_grad_(), tensor([1 + 1e-9], f64).requires_grad_()]
    gradients = torch.autograd.grad(triton_ops.total_norm(tensors, math.inf), tensors)
    assert [each.tolist() for each in gradients] == [[0, 0], [1]]


def test_norms_of_per_sample_gradients():
    a, b = rand(4, 3, 2), rand(5)
    ours = func.vmap(lambda x: triton_ops.total_norm([x, b]))(a)
    assert_close(ours, torch.stack([concatenated([x, b], 2) for x in a]).float())
    assert_close(func.grad(lambda x: triton_ops.total_norm([x, b]))(a), a / concatenated([a, b], 2).float())


def test_opcheck():
    tensors = [rand(4, 3).t().requires_grad_(), rand(5)]
    assert set(torch.library.opcheck(torch.ops.triton_ops.total_norm.default, (tensors, 2.3)).values()) == {
        "SUCCESS"
    }


def test_gradient_of_a_fractional_order():
    tensors = [rand(3, 2).t().requires_grad_(), rand(2, dtype=f16).requires_grad_()]
    norms = triton_ops.total_norm(tensors, 2.3), concatenated(tensors, 2.3)
    assert_close(*(torch.autograd.grad(norm, tensors) for norm in norms))


def test_complex_tensors_fall_back():
    tensors = [rand(3) * (1 + 1j), rand(2)]
    with flags.override(allow_fallback=True):
        assert_close(triton_ops.total_norm(tensors), torch.nn.utils.get_total_norm(tensors))
    assert triton_ops.report().fallbacks == 1


@pytest.mark.gpu
def test_several_devices():
    tensors = [rand(3), torch.randn(4), rand(2)]
    with flags.override(allow_fallback=True):
        assert_close(triton_ops.total_norm(tensors), torch.nn.utils.get_total_norm(tensors))
