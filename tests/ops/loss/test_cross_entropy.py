"""cross_entropy and nll_loss: values, layouts, extremes and errors."""

import math

import pytest
import torch
from helpers import DEVICE, assert_same, opinfo_of, paths_taken, rand, tensor
from loss_calls import OPTIONS, assert_within, check_loss, doubled, labels_for, with_gradients
from torch.nn import functional
from torch.testing import assert_close

import registry
import triton_ops
from triton_ops import cross_entropy, dtypes, flags, nll_loss
from triton_ops.kernels.loss import plan
from triton_ops.ops.loss import formulas

f16, bf16, f32, f64 = dtypes.FLOATS
INF, NAN = math.inf, math.nan

LAYOUTS = {
    "vector": lambda r: r(37),
    "one_class": lambda r: r(5, 1),
    "short_rows": lambda r: r(70, 3),
    "aligned_rows": lambda r: r(9, 64),
    "odd_rows": lambda r: r(5, 301),
    "peeled_by_a_warp": lambda r: r(3, 777),
    "long_rows": lambda r: r(3, 8704),
    "peeled": lambda r: r(5, 4201),
    "sliced": lambda r: r(3, 4300)[:, 3:-4],
    "stepped": lambda r: r(4, 600)[:, ::2],
    "broadcast": lambda r: r(1, 40).expand(6, 40),
    "pixels": lambda r: r(3, 7, 8, 30),
    "odd_pixels": lambda r: r(2, 5, 3, 3, 7),
    "channels_last": lambda r: r(2, 5, 6, 21).movedim(3, 1),
    "transposed": lambda r: r(300, 40).t(),
    "sequences": lambda r: r(2, 4, 4101)[:, :-1].transpose(1, 2),
}


def cases():
    """The interpreter gets each layout with two sets of options, and the dtypes in turn."""
    for row, layout in enumerate(LAYOUTS):
        for column, options in enumerate(OPTIONS):
            if DEVICE == "cuda" or (row + column) % 3 == 0:
                dtype = (f32, bf16, f32, f16, f64)[(row + column // 3 + column) % 5]
                yield pytest.param(
                    layout, options, dtype, id=f"{layout}-{options}-{dtypes.short_name(dtype)}"
                )


@pytest.mark.parametrize(("layout", "options", "dtype"), list(cases()))
def test_values_and_gradients(layout, options, dtype):
    x = LAYOUTS[layout](lambda *shape: rand(*shape, dtype=dtype) * 3)
    target, weight, options = labels_for(x.shape, dtype, **OPTIONS[options])
    check_loss(cross_entropy, x, target, weight, **options)


@pytest.mark.parametrize(
    "layout", ["vector", "short_rows", "peeled", "pixels", "channels_last", "transposed"]
)
@pytest.mark.parametrize(("reduction", "weight"), [("mean", True), ("none", False)])
def test_nll_loss(layout, reduction, weight):
    x = LAYOUTS[layout](rand)
    target, weight, _ = labels_for(x.shape, f32, weight=weight)
    check_loss(nll_loss, x, target, weight, reduction=reduction)


def test_every_flag(path_flags):
    x = rand(3, 5, 4).transpose(0, 2)
    check_loss(cross_entropy, x, *labels_for(x.shape, f32, weight=True)[:2], label_smoothing=0.1)


def test_many_programs_sums_are_added_in_several_rounds(monkeypatch, fresh_plans):
    monkeypatch.setattr(plan, "TOTAL_BLOCK", 2)
    monkeypatch.setattr(plan, "GATHERED_LANES", 4)
    x = rand(19, 3)
    check_loss(nll_loss, x, *labels_for(x.shape, f32, weight=True)[:2])


@pytest.mark.parametrize("entry", registry.LOSSES[:2], ids=lambda entry: entry.id)
def test_opinfo_samples(entry):
    samples = list(opinfo_of(entry).sample_inputs(DEVICE, f32))
    for sample in samples if DEVICE == "cuda" else samples[::3]:
        assert_close(
            *(f(sample.input, *sample.args, **sample.kwargs) for f in (entry.ours, entry.eager)),
            equal_nan=True,
        )
    assert samples


def by_formula(x, target, weight=None, **options):
    """What a fallback runs, forward and backward."""
    params = {"reduction": "mean", "ignore_index": -100, "label_smoothing": 0.0, "softcap": 0.0} | options
    loss, total, stats = formulas.cross_entropy(x, target, weight, saves=True, **params)
    return loss, formulas.cross_entropy_gradient(
        x, target, weight, torch.ones_like(loss), total, stats, **params
    )


def by_kernels(x, target, weight=None, **options):
    return with_gradients(lambda x: cross_entropy(x, target, weight, **options), x, seed=tensor(1.0))


def by_autograd(x, target, weight=None, **options):
    return torch.func.grad_and_value(lambda x: cross_entropy(x, target, weight, **options))(x)[::-1]


each_way = pytest.mark.parametrize("way", [by_kernels, by_formula, by_autograd])


@each_way
def test_smoothing_with_weights_and_an_ignored_row(way):
    loss, gradient = way(tensor([[5.0, 1], [0, 1]]), tensor([-100, 0]), tensor([1.0, 3]), label_smoothing=0.2)
    assert_close(loss, tensor(1.275914), rtol=0, atol=1e-6)
    assert_close(gradient, tensor([[0, 0], [-0.57727, 0.57727]]), rtol=0, atol=1e-5)


@each_way
def test_a_confident_answer_keeps_its_digits(way):
    """Eager gives 0 for the loss, and for the target's gradient."""
    loss, gradient = way(tensor([[30.0, 0, 0]]), tensor([0]))
    tiny = math.exp(-30)
    assert_close(loss, tensor(2 * tiny), rtol=1e-5, atol=0)
    assert_close(gradient, tensor([[-2 * tiny, tiny, tiny]]), rtol=1e-5, atol=0)


@each_way
@pytest.mark.parametrize("dtype", [f32, f64])
def test_a_mean_that_fits_does_not_overflow_on_the_way(way, dtype):
    most = torch.finfo(dtype).max
    loss, gradient = way(tensor([[most, -most]] + [[0, 0]] * 3, dtype), tensor([1, 0, 0, 0]))
    assert_close(loss, tensor(most / 2, dtype))
    assert gradient[0].tolist() == [0.25, -0.25]
    masked = tensor([[1, 2, -most, -most]] * 20, dtype)
    assert_close(way(masked, tensor([0] * 20), label_smoothing=0.5)[0], tensor(most / 4, dtype))


@each_way
def test_huge_weights_cancel_in_a_mean(way):
    x, target = rand(9, 3), torch.randint(3, (9,), device=DEVICE)
    assert_close(way(x, target, tensor([2e38] * 3)), way(x, target))


@each_way
def test_smoothing_is_not_lost_in_a_large_offset(way):
    x, target = (rand(2, 40) * 4).round(), tensor([3, 7])
    assert_close(way(x + 2**22, target, label_smoothing=0.5), way(x, target, label_smoothing=0.5))


def test_a_large_incoming_gradient_lifts_a_probability_that_underflows():
    gradient = with_gradients(
        lambda x: cross_entropy(x, tensor([0])), tensor([[110.0, 0]]), seed=tensor(1e30)
    )[1]
    assert_close(gradient, tensor([[-1, 1]]) * (1e30 * math.exp(-110)), rtol=1e-5, atol=0)


def test_halves_are_counted_and_summed_wide():
    x, target = (
        torch.zeros(70_000, 2, dtype=f16, device=DEVICE),
        torch.zeros(70_000, dtype=int, device=DEVICE),
    )
    loss, gradient = with_gradients(lambda x: nll_loss(x - 1, target), x, seed=tensor(1024.0))
    assert loss == 1 and gradient[-1, 0] == tensor(-1024 / 70_000, f16)


@pytest.mark.parametrize("options", ["plain", "smoothed", "soft"])
def test_values_that_are_not_finite_give_what_eager_gives(options):
    rows = [
        [0, -INF, 1],
        [-INF, 0, 1],
        [1, -INF, -INF],
        [-INF] * 3,
        [INF, 0, 1],
        [0, INF, 1],
        [NAN, 0, 1],
        [0, 1, NAN],
    ]
    x, options = tensor(rows), OPTIONS[options] | {"reduction": "none"}
    target = tensor([[0.5, 0.0, 0.5] if options.pop("soft", False) else 0] * len(rows))
    expected = with_gradients(
        lambda x: functional.cross_entropy(x, target, **options), x, seed=torch.ones_like(x[:, 0])
    )
    found = with_gradients(lambda x: cross_entropy(x, target, **options), x, seed=torch.ones_like(x[:, 0]))
    assert_close(found, expected, equal_nan=True)
    assert_close(by_formula(x, target, **options), expected, equal_nan=True)


@pytest.mark.parametrize("width", [5, 5000])
def test_an_ignored_row_may_hold_anything(width):
    x = rand(2, width).index_fill_(0, tensor([0]), NAN)
    loss, gradient = by_kernels(x, tensor([-100, 2]))
    assert_same((loss, gradient[1:]), by_kernels(x[1:].clone(), tensor([2])))
    assert not gradient[0].any()
    loss, gradient = by_kernels(x, tensor([-100, -100]))
    assert loss.isnan() and not gradient.any()


@pytest.mark.parametrize("shape", [(0, 3), (2, 3, 0), (0, 0)])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("name", ["cross_entropy", "nll_loss"])
def test_empty(shape, reduction, name):
    x, target = rand(*shape), torch.zeros(shape[0], *shape[2:], dtype=int, device=DEVICE)
    found, expected = (
        with_gradients(lambda x, ns=ns: getattr(ns, name)(x, target, reduction=reduction), x)
        for ns in (triton_ops, functional)
    )
    assert_same(found, expected)


def test_a_row_has_the_same_bits_in_any_batch():
    x, target = rand(6, 4096), torch.randint(4096, (6,), device=DEVICE)
    whole = cross_entropy(x, target, reduction="none")
    assert_same(whole[:1], cross_entropy(x[:1], target[:1], reduction="none"))


def test_only_the_logits_and_a_few_numbers_a_row_are_saved_and_a_second_backward_works():
    x, target, saved = rand(4, 50).requires_grad_(), tensor([0, 1, 2, 3]), []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each) or each, lambda each: each):
        loss = cross_entropy(x, target)
    assert [each.data_ptr() for each in saved if each.numel() > 3 * len(x)] == [x.data_ptr()]
    assert_same(*(torch.autograd.grad(loss, x, retain_graph=True) for _ in range(2)))


def test_the_result_may_be_wider_than_the_logits_and_the_weights_of_any_type():
    x, target, weight = rand(3, 40, dtype=bf16), tensor([0, 9, 4], torch.uint8), rand(40).abs()
    found = cross_entropy(x, target, weight, dtype=f32)
    assert found.dtype == f32
    assert_within(found, functional.cross_entropy(*doubled(x, target.long(), weight)))


@pytest.mark.parametrize(
    ("older", "reduction"), [({"size_average": False}, "sum"), ({"reduce": False}, "none")]
)
def test_torchs_older_arguments(older, reduction):
    x, target = rand(3, 4), tensor([0, 1, 2])
    assert_same(cross_entropy(x, target, **older), cross_entropy(x, target, reduction=reduction))


def test_few_elements_with_huge_strides():
    x, target = rand(3, 2, dtype=f16), tensor([1, 0, 1])
    for strides in ((2**30 + 8, 1), (1, 2**31 + 8)):
        far = torch.empty_strided(x.shape, strides, dtype=f16, device=DEVICE).copy_(x)
        paths_taken()
        assert_same(by_kernels(far, target), by_kernels(x, target))
        assert any("64-bit" in path for path in paths_taken())
        assert_same(nll_loss(far, target), nll_loss(x, target))


BAD = {
    "reduction": lambda x, t: (x, t, None, None, -100, None, "total"),
    "batch": lambda x, t: (x, t[:2]),
    "target_dims": lambda x, t: (x, t[:, None].expand(3, 2)),
    "target_type": lambda x, t: (x, t.int()),
    "float_target": lambda x, t: (x, t.float()),
    "integer_logits": lambda x, t: (x.long(), t),
    "weight": lambda x, t: (x, t, rand(3)),
    "smoothing": lambda x, t: (x, t, None, None, -100, None, "mean", 1.5),
    "ignored_probabilities": lambda x, t: (x, x, None, None, 0),
    "no_dims": lambda x, t: (x[0, 0], t[0]),
    "pixels": lambda x, t: (x[..., None], t[:, None].expand(3, 2)),
}


@pytest.mark.parametrize("name", BAD)
def test_bad_calls_raise_eagers_type(name):
    args = BAD[name](rand(3, 4), tensor([0, 1, 2]))
    with pytest.raises((RuntimeError, ValueError, IndexError)) as eagers:
        functional.cross_entropy(*args)
    with pytest.raises(
        RuntimeError if issubclass(eagers.type, RuntimeError) else eagers.type, match="triton_ops"
    ):
        cross_entropy(*args)


def test_negative_smoothing_is_refused():
    with pytest.raises(RuntimeError, match="label_smoothing"):
        cross_entropy(rand(3, 4), tensor([0, 1, 2]), label_smoothing=-0.1)


@pytest.mark.parametrize("bad", [4, -1])
@pytest.mark.parametrize("function", [cross_entropy, nll_loss])
def test_a_target_outside_the_classes_is_refused_on_the_host(function, bad):
    with (
        flags.override(allow_fallback=True),
        pytest.raises(IndexError, match=f"Target {bad} is out of bounds"),
    ):
        function(torch.randn(2, 4), torch.tensor([0, bad]))
