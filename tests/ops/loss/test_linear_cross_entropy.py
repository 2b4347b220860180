"""linear_cross_entropy."""

import pytest
import torch
from helpers import DEVICE, assert_same, rand, tensor
from loss_calls import OPTIONS, doubled, labels_for, with_gradients
from torch.nn import functional
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from triton_ops import dtypes, flags, linear_cross_entropy
from triton_ops.ops.loss import chunks

f16, bf16, f32, f64 = dtypes.FLOATS


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    for name, value in {
        "LEAST_ROWS": 8,
        "MOST_ROWS": 8,
        "MOST_CLASSES": 16,
        "LONGEST_SUM": 16,
        "LEAST_LOGITS": 1,
        "MULTIPLE": 8,
    }.items():
        monkeypatch.setattr(chunks, name, value)


def unfused(hidden, weight, target, bias=None, *, class_weight=None, softcap=None, **options):
    logits = functional.linear(hidden, weight, bias)
    logits = logits.to(dtypes.compute_type(logits.dtype))
    logits = softcap * (logits / softcap).tanh() if softcap else logits
    target = target.movedim(-1, 1) if target.is_floating_point() else target
    return functional.cross_entropy(logits.movedim(-1, 1), target, class_weight, **options)


def factors(rows, classes, dtype):
    return rand(*rows, 8, dtype=dtype), rand(classes, 8, dtype=dtype) / 2, rand(classes, dtype=dtype)


def results(function, operands, target, seed=None, **options):
    return with_gradients(lambda h, w, b: function(h, w, target, b, **options), *operands, seed=seed)


@pytest.mark.parametrize("options", OPTIONS)
def test_values_and_gradients(options):
    cap, operands = 2.0 if "weighted" in options else None, factors((2, 9), 37, f64)
    operands = (operands[0].transpose(0, 1).contiguous().transpose(0, 1), *operands[1:])
    target, weight, options = labels_for((2, 9, 37), f64, -1, **OPTIONS[options])
    options |= {"class_weight": weight, "softcap": cap}
    assert_close(*(results(each, operands, target, **options) for each in (linear_cross_entropy, unfused)))


@pytest.mark.parametrize(
    ("rows", "dtype"), [(20, bf16), (9, bf16), (20, f16)], ids=["summed", "again", "late"]
)
def test_halves_err_no_more_than_eager(rows, dtype):
    operands, (target, *_) = factors((rows,), 41, dtype), labels_for((rows, 41), dtype)
    found, eager = (results(each, operands, target) for each in (linear_cross_entropy, unfused))
    assert [x.dtype for x in found] == [f32, dtype, dtype, dtype]
    for ours, theirs, exact in zip(found, eager, results(unfused, doubled(*operands), target)):
        assert (ours - exact).norm() <= 1.1 * (theirs - exact).norm() + 1e-6


def test_the_weights_gradient_is_summed_in_fp32():
    """Each chunk adds 1/512 of the first one's, which bf16 would drop."""
    hidden, weight = tensor([[512.0]] * 8 + [[1.0]] * 64, bf16), torch.zeros(2, 1, dtype=bf16, device=DEVICE)
    target = torch.zeros(72, dtype=int, device=DEVICE)
    found = with_gradients(
        lambda w: linear_cross_entropy(hidden, w, target, reduction="sum"), weight, seed=tensor(1.0)
    )
    assert found[1].tolist() == [[-2080], [2080]]


def test_a_loss_scale_keeps_fp16_gradients_from_underflow():
    hidden, weight, target = tensor([[1.0]], f16), tensor([[20.0], [0.0]], f16), tensor([0])
    found = with_gradients(lambda w: linear_cross_entropy(hidden, w, target), weight, seed=tensor(2.0**20))[1]
    assert_close(found, tensor([[-0.002161], [0.002161]], f16))


@pytest.mark.parametrize("dtype", [f32, bf16])
def test_a_second_backward_gives_the_same_and_the_operands_stay(dtype):
    operands, target = (
        [x.requires_grad_() for x in factors((10,), 20, dtype)],
        torch.arange(10, device=DEVICE),
    )
    before, loss = [x.clone() for x in operands], linear_cross_entropy(*operands[:2], target, operands[2]) * 3
    assert_same(torch.autograd.grad(loss, operands, retain_graph=True), torch.autograd.grad(loss, operands))
    assert_same(operands, before)


class Largest(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.elements = max(
            self.elements, *(x.untyped_storage().nbytes() // x.itemsize for x in tree_leaves(result))
        )
        return result


def test_no_chunk_is_near_all_the_logits():
    (hidden, weight, _), target = factors((32,), 64, f32), torch.arange(32, device=DEVICE)
    options = {
        "reduction": "mean",
        "ignore_index": -100,
        "label_smoothing": 0.0,
        "softcap": 0.0,
        "product": f32,
    }
    with Largest() as seen:
        _, total, stats, *_ = chunks.forward(
            hidden, weight, target, None, None, dtype=f32, wanted=[True] * 5 + [False], **options
        )
        chunks.backward(
            hidden,
            weight,
            target,
            None,
            None,
            tensor(1.0),
            total,
            stats,
            wanted=[True, True, False],
            **options,
        )
    assert seen.elements == 32 * 64 // 4


def test_a_frozen_weight_and_no_gradient():
    (hidden, weight, _), target = factors((10,), 20, f32), torch.arange(10, device=DEVICE)
    found, expected = (
        with_gradients(lambda h, f=f: f(h, weight, target), hidden) for f in (linear_cross_entropy, unfused)
    )
    assert_close(found, expected)
    assert_same(linear_cross_entropy(hidden, weight, target), found[0])


def test_autocast_gives_fp32_weights_their_gradient_unrounded():
    operands, target = factors((10,), 20, f32), torch.arange(10, device=DEVICE)
    with torch.autocast(DEVICE, bf16):
        found = results(linear_cross_entropy, operands, target)
    assert_close(
        found[0], unfused(operands[0].bfloat16(), operands[1].bfloat16(), target, operands[2].bfloat16())
    )
    assert_close(found, results(unfused, operands, target), rtol=0.02, atol=0.01)
    assert (found[2] != found[2].bfloat16()).any()


@pytest.mark.parametrize("rows", [(0,), ()])
def test_no_samples_and_a_single_one(rows):
    operands, target = factors(rows, 5, f32), torch.zeros(rows, dtype=int, device=DEVICE)
    found = results(linear_cross_entropy, operands, target, reduction="sum")
    expected = with_gradients(
        lambda *xs: functional.cross_entropy(functional.linear(*xs), target, reduction="sum"), *operands
    )
    assert_close(found, expected)


def test_the_fallback_gives_the_same(monkeypatch):
    operands, target = factors((10,), 20, f32), torch.arange(10, device=DEVICE)
    expected = results(unfused, operands, target, softcap=3.0)
    monkeypatch.setattr(
        "triton_ops.library.planning.language", type("Compiling", (), {"INTERPRETING": False})
    )
    with flags.override(allow_fallback=True):
        found = results(
            linear_cross_entropy, [x.cpu() for x in operands], target.cpu(), tensor(0.5).cpu(), softcap=3.0
        )
    assert_close(found, expected, check_device=False)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"weight": rand(5, 7)}, "cannot be multiplied"),
        ({"weight": rand(5, 8, dtype=f64)}, "one dtype"),
        ({"bias": rand(4)}, "the bias"),
        ({"class_weight": rand(4)}, "weight of the classes"),
        ({"target": tensor([0, 1])}, "batch_size"),
        ({"softcap": 0.0}, "softcap"),
        ({"softcap": -1.0}, "softcap"),
        ({"reduction": "all"}, "reduction"),
    ],
)
def test_bad_calls(change, message):
    with pytest.raises((RuntimeError, ValueError), match=message):
        linear_cross_entropy(
            **{"hidden": rand(3, 8), "weight": rand(5, 8), "target": tensor([0, 1, 2])} | change
        )
