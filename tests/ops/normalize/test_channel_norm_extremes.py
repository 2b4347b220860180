"""Batch, group and instance norm, with inputs, weights and gradients at both ends of the range."""

import numpy as np
import pytest
import torch
from channel_norms import channels_last, shrink_programs
from extremes import (
    WAYS,
    WHOLE,
    Exact,
    assert_within_bound,
    each_float,
    pairs,
    rounded,
    rows,
    run,
    scales,
    wide,
)
from helpers import DEVICE, paths_taken
from row_extremes import least_normal, mean, with_gradients
from test_normalize_extremes import exact_layer

import triton_ops

f32 = torch.float32
ways = pytest.mark.parametrize(("way", "staged"), [*((way, False) for way in WAYS), ("kernel", True)])


@pytest.fixture(autouse=True)
def small_programs(staged, fresh_plans, monkeypatch):
    if staged:
        shrink_programs(monkeypatch, staged=True)


def check_instances(way, x, g, weight_scale, eps, arrange=lambda x: x):
    """Each row is a channel of one sample."""
    dtype = x.dtype
    if not eps:  # the result of a constant row would be NaN
        varies = (x != x[:, :1]).any(1)
        x, g = x[varies], g[varies]
    w, b = rounded(np.random.default_rng(2).uniform(-1, 1, (2, len(x))) * weight_scale, dtype)
    layer = lambda x, w, b: triton_ops.instance_norm(x, weight=w, bias=b, eps=eps)  # noqa: E731
    found = run(way, layer, [arrange(x[None, :, None]), w, b], arrange(g[None, :, None]))
    with np.errstate(all="ignore"):
        w, b, tiny = wide(w)[:, None], wide(b)[:, None], least_normal(dtype)
        y, of_input, _, _ = exact_layer(True, eps, wide(x), wide(g), w, b)
        normal, noise = exact_layer(True, eps, wide(x), wide(g), np.ones_like(w), 0)[0]
        total = abs(wide(g)).sum(1)
        noise = noise + tiny / np.sqrt(wide(x).var(1, keepdims=True) + eps)  # the mean may be subnormal
        expected = {
            "value": Exact(y.value, y.size + abs(w) * tiny),
            "input's": of_input,
            "weight's": Exact(
                (wide(g) * normal).sum(1), (abs(wide(g)) * noise).sum(1) + (total + x.shape[1]) * tiny
            ),
            "bias's": Exact(wide(g).sum(1), total),
        }
    for each, (part, exact) in zip(found, expected.items()):
        assert_within_bound(
            f"{part}, weights of {weight_scale:.0e}", each.reshape(exact.value.shape), exact, x, g
        )


@each_float
@pytest.mark.parametrize("eps", [1e-5, 0.0])
@ways
def test_statistics_of_the_input(way, staged, eps, dtype):
    length = 64 if WHOLE else 5
    x, g = with_gradients(dtype, length, length)
    for scale in scales(dtype)[1::2]:
        check_instances(way, x, g, scale, eps, channels_last if staged else lambda x: x)


@pytest.mark.parametrize("staged", [False, True], ids=["held", "staged"])
@pytest.mark.parametrize("length", [300, 1000])
def test_channels_whose_chunks_differ_in_scale(staged, length, monkeypatch):
    shrink_programs(monkeypatch, staged=staged)
    table, rng = rows(f32, 128), np.random.default_rng(3)
    x, g = table[rng.integers(len(table), size=(2, 200 if WHOLE else 5, 8))].flatten(2)[..., :length]
    check_instances("kernel", x, g, 1, 1e-5)
    assert all(path.startswith("staged" if staged else "split") for path in paths_taken())


@ways
def test_groups_whose_channels_differ_in_scale(way, staged):
    table, rng, count = rows(f32, 16), np.random.default_rng(4), 200 if WHOLE else 24
    x, g = table[rng.integers(len(table), size=(2, count, 3))].flatten(2)
    w, b = rounded(rng.uniform(-1, 1, (2, count * 3)), f32)
    layer = lambda x, w, b: triton_ops.group_norm(x, count, w, b)  # noqa: E731
    y, of_input, *_ = run(way, layer, [x.view(1, -1, 16), w, b], g.view(1, -1, 16))
    with np.errstate(all="ignore"):
        w, b = (wide(each).repeat(16).reshape(count, -1) for each in (w, b))
        expected = exact_layer(True, 1e-5, wide(x), wide(g), w, b)
    for part, each, (value, size) in zip(("value", "input's"), (y, of_input), expected):
        assert_within_bound(part, each.reshape(x.shape), Exact(value, size + least_normal(f32)), x, g)


@each_float
@ways
def test_running_statistics(way, staged, dtype):
    x, momentum = rows(dtype, 6), 2.0**-10
    running = torch.zeros(2, len(x), dtype=dtype, device="cpu" if way == "fallback" else DEVICE)
    first, second = running[0].clone(), running[1].clone()
    run(way, lambda x: triton_ops.batch_norm(x, first, second, training=True, momentum=momentum), [x.t()])
    x = wide(x)
    deviation = np.where(np.ptp(x, axis=1, keepdims=True) == 0, 0, x - mean(x))
    floor = least_normal(dtype) * momentum
    assert_within_bound("mean", first, Exact(x.mean(1) * momentum, abs(x).mean(1) * momentum + floor))
    assert_within_bound("variance", second, Exact((deviation**2).sum(1) / 5 * momentum, floor))


@each_float
@pytest.mark.parametrize(("way", "staged"), [(way, False) for way in WAYS])
def test_statistics_that_are_given(way, staged, dtype):
    sizes = rounded(np.array(scales(dtype) if WHOLE else scales(dtype)[1::2]) * 0.7, dtype)[:, None]
    x, g, m, v, w = pairs(*[sizes] * 5)
    x, g, m, v, w = (
        x * x.new_tensor([1, -0.3, 0.9]),
        g * g.new_tensor([0.4, 1, -1]),
        -m[:, 0],
        v[:, 0],
        w[:, 0],
    )
    fixed = [each.to("cpu" if way == "fallback" else DEVICE) for each in (m, v)]
    layer = lambda x, w, b: triton_ops.batch_norm(x, *fixed, w, b, eps=0.0)  # noqa: E731
    y, of_input, of_weight, of_bias = run(way, layer, [x.t(), w, -w], g.t())
    x, g, (m, v, w) = wide(x), wide(g), (wide(each)[:, None] for each in (m, v, w))
    normal = (x - m) / np.sqrt(v)
    assert_within_bound("value", y.t(), Exact(normal * w - w, abs(normal * w) + w))
    assert_within_bound("input's", of_input.t(), Exact(g * w / np.sqrt(v)))
    assert_within_bound("weight's", of_weight, Exact((g * normal).sum(1), abs(g * normal).sum(1)))
    assert_within_bound("bias's", of_bias, Exact(g.sum(1), abs(g).sum(1)))


@pytest.mark.parametrize("activation", ["relu", "silu", "gelu"])
@pytest.mark.parametrize(("way", "staged"), [("kernel", False), ("fallback", False)])
def test_an_activation_of_a_value_that_overflows(way, staged, activation):
    x, w, g = torch.tensor([[[-3.0, 1, 1, 1]]]), torch.tensor([3e38]), torch.tensor([[[1.0, 0, 0, 0]]])
    layer = lambda x, w: triton_ops.instance_norm(x, weight=w, activation=activation)  # noqa: E731
    y, *gradients = run(way, layer, [x, w], g)
    assert y.flatten().tolist() == pytest.approx([0, *[3e38 / 3**0.5] * 3], rel=1e-5)
    assert not any(each.any() for each in gradients)
