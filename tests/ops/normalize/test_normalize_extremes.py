"""Reductions, softmax and the norm layers, with inputs and gradients at both ends of the range."""

import math

import numpy as np
import pytest
import torch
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
from helpers import assert_same, paths_taken, tensor

import triton_ops
from triton_ops import dtypes
from triton_ops.kernels.normalize import plan as normalize_plan
from triton_ops.library import execute

each_way = pytest.mark.parametrize("way", WAYS)


def total(x):
    return x.sum(-1, keepdims=True)


def mean(x):
    return x.mean(-1, keepdims=True)


def largest(x):
    return abs(x).max(-1, keepdims=True)


def least_normal(dtype):
    """Each term that underflows is off by a unit in the last place of this."""
    return np.longdouble(torch.finfo(dtypes.compute_type(dtype)).tiny)


def exact_sum(x, g, dtype):
    return Exact(total(x), total(abs(x))), Exact(g + 0 * x)


def exact_mean(x, g, dtype):
    return Exact(mean(x), mean(abs(x))), Exact(g / x.shape[-1] + 0 * x)


def shares(x):
    """The probabilities, the sum of the others for each, and how far the exponents' rounding moves them."""
    shifted = x - x.max(-1, keepdims=True)
    y = np.exp(shifted) / total(np.exp(shifted))
    return y, np.where(y > 0.65, total(np.where(y > 0.65, 0, y)), 1 - y), 1 + np.minimum(-shifted, 2000) / 4


def exact_logsumexp(x, g, dtype):
    (y, _, growth), peak = shares(x), x.max(-1, keepdims=True)
    return Exact(peak + np.log(total(np.exp(x - peak))), 1 + abs(peak)), Exact(g * y, abs(g) * y * growth)


def beside(terms, is_top):
    """For each element the sum of the others, which for the top does not cancel."""
    return np.where(is_top, total(np.where(is_top, 0, terms)), total(terms) - terms)


def exact_softmax(x, g, dtype):
    y, others, growth = shares(x)
    is_top, floor = y > 0.65, x.shape[-1] * least_normal(dtype)
    gradient = y * (g * others - beside(y * g, is_top))
    size = (
        y
        * growth
        * (
            abs(g) * np.where(is_top, beside(y * growth, is_top), 1)
            + total(np.where(is_top, 0, 1) * y * growth * abs(g))
        )
    )
    size += np.where(is_top, 0, y * growth * total(y * abs(g)))
    return Exact(y, y * growth), Exact(gradient, size + floor)


def exact_log_softmax(x, g, dtype):
    (y, others, growth), shifted = shares(x), x - x.max(-1, keepdims=True)
    is_top, floor = y > 0.65, x.shape[-1] * least_normal(dtype)
    gradient = g * others - y * beside(g, is_top)
    size = np.where(
        is_top,
        abs(g) * beside(y * growth, is_top) + beside(abs(g), is_top),
        abs(g) + y * growth * total(abs(g)),
    )
    return Exact(shifted - np.log(total(np.exp(shifted))), 1), Exact(gradient, size + floor)


def exact_norm(p):
    def exact(x, g, dtype):
        scale = abs(x).max(-1, keepdims=True) if p > 0 else abs(x).min(-1, keepdims=True)
        norm = scale * total((abs(x) / scale) ** p) ** (1 / np.longdouble(p))
        slope = np.where(x == 0, 0, np.sign(x) * (abs(x) / norm) ** (p - 1))
        # The weight g * factor is rounded before the power applies, which only for 0 < p < 1 may exceed 1.
        underflow = abs(slope) * least_normal(dtype) if 0 < p < 1 else 0
        return Exact(norm, norm), Exact(
            g * slope, abs(g * slope) * (1 + abs(np.log(abs(slope) + 1e-300)) / 16) + underflow
        )

    return exact


CASES = {
    "sum": (lambda x: triton_ops.sum(x, -1, True), exact_sum),
    "mean": (lambda x: triton_ops.mean(x, -1, True), exact_mean),
    "logsumexp": (lambda x: triton_ops.logsumexp(x, -1, True), exact_logsumexp),
    "softmax": (lambda x: triton_ops.softmax(x, -1), exact_softmax),
    "log_softmax": (lambda x: triton_ops.log_softmax(x, -1), exact_log_softmax),
    **{
        f"norm-{p}": (lambda x, p=p: triton_ops.vector_norm(x, p, -1, True), exact_norm(p))
        for p in (2, 3, 0.5, -1.5)
    },
}


def lengths(way):
    """The longest is split among programs."""
    return (3, 64, 40_001) if WHOLE and way == "kernel" else (64,) if WHOLE else (5,)


def with_gradients(dtype, length, width):
    x, g = rows(dtype, length), rows(dtype, max(width, 3), seed=1)[:, :width]
    if length < 1000:
        return pairs(x, g)
    return x.repeat(3, 1), torch.cat([g.roll(shift, 0) for shift in (0, 7, 15)])


def check_row_op(way, label, x, g):
    (function, exact), dtype, length = CASES[label], x.dtype, x.shape[1]
    with np.errstate(all="ignore"):
        expected = exact(wide(x), wide(g), dtype)
    for name, found, each in zip(("value", "gradient"), run(way, function, [x], g), expected):
        assert_within_bound(f"{name} of {label}, {length} long", found, each, x, g)


@each_float
@pytest.mark.parametrize("label", CASES)
@each_way
def test_values_and_gradients(way, label, dtype):
    for length in lengths(way):
        check_row_op(way, label, *with_gradients(dtype, length, length if "softmax" in label else 1))


def exact_layer(centres, eps, x, g, w, b):
    """A normalized value is as accurate as the row's largest element over the deviation."""
    deviation = x - mean(x) if centres else x
    deviation = np.where(centres & (np.ptp(x, axis=-1, keepdims=True) == 0), 0, deviation)
    rstd = 1 / np.sqrt(mean(deviation**2) + eps)
    normal, scaled = deviation * rstd, g * w
    noise = np.where(deviation.any(-1, keepdims=True), largest(x) * rstd, 0) + abs(normal)
    inner = scaled - normal * mean(scaled * normal) - centres * mean(scaled)
    size = largest(g) * largest(w) * rstd * (1 + noise) * (1 + abs(normal))
    return [
        Exact(normal * w + b, noise * abs(w) + abs(b)),
        Exact(inner * rstd, size),
        Exact((g * normal).sum(0), (abs(g) * noise).sum(0)),
        Exact(g.sum(0), abs(g).sum(0)),
    ]


def check_layer(way, name, eps, x, g, weight_scales):
    centres, dtype, length = name == "layer_norm", x.dtype, x.shape[1]
    if not eps:  # the result of a constant row would be NaN, and so would all gradients of the weight
        varies = (x != x[:, :1]).any(1) if centres else x.any(1)
        x, g = x[varies], g[varies]
    rng = np.random.default_rng(2)
    for scale in weight_scales:
        w, b = rounded(rng.uniform(-1, 1, (2, length)) * scale, dtype)
        found = run(
            way,
            lambda x, *ws: getattr(triton_ops, name)(x, [length], *ws, eps=eps),
            [x, w, b][: 2 + centres],
            g,
        )
        with np.errstate(all="ignore"):
            expected = exact_layer(centres, eps, wide(x), wide(g), wide(w), wide(b) * centres)
            floors = abs(wide(w)), 0, abs(wide(g)).sum(0) + len(x), 0  # a normalized value may be subnormal
        for part, each, (value, size), floor in zip(
            ("value", "input's", "weight's", "bias's"), found, expected, floors
        ):
            inputs = (x, g) if each.ndim == 2 else ()
            exact = Exact(value, size + floor * least_normal(dtype))
            assert_within_bound(
                f"{part} of {name}, {length} long, weights of {scale:.0e}", each, exact, *inputs
            )


each_layer = pytest.mark.parametrize("name", ["layer_norm", "rms_norm"])


@each_float
@pytest.mark.parametrize("eps", [1e-5, 0.0])
@each_layer
@each_way
def test_norm_layers(way, name, eps, dtype):
    for length in lengths(way):
        check_layer(way, name, eps, *with_gradients(dtype, length, length), scales(dtype)[1::2])


@pytest.mark.parametrize("name", ["softmax", "log_softmax", "layer_norm", "rms_norm"])
@pytest.mark.parametrize(("path", "most_pieces"), [("split rows", 64), ("split walked rows", 2)])
def test_rows_whose_pieces_differ_in_scale(name, path, most_pieces, monkeypatch):
    """Small programs give short rows the paths of long ones."""
    configs = dict.fromkeys(range(3), normalize_plan.BlockConfig(1, 1))
    for limit, value in {"SPLIT": configs, "MOST_WARPS": 0, "MOST_CHUNKS": most_pieces}.items():
        monkeypatch.setattr(normalize_plan, limit, value)
    monkeypatch.setattr(execute, "_routines", {})
    table, rng = rows(torch.float32, 32), np.random.default_rng(3)
    x, g = table[rng.integers(len(table), size=(2, 200 if WHOLE else 8, 3))].flatten(2)[..., :88]
    if "softmax" in name:
        check_row_op("kernel", name, x, g)
    else:
        check_layer("kernel", name, 1e-5, x, g, weight_scales=[1])
    assert f"{path}, 32-bit" in paths_taken()


@pytest.mark.parametrize("name", ["layer_norm", "rms_norm"])
def test_a_large_row_normalizes_as_a_small_one(name):
    expected = {
        "layer_norm": [-1.34164, -0.44721, 0.44721, 1.34164],
        "rms_norm": [0.36515, 0.73030, 1.09545, 1.46059],
    }
    found = getattr(triton_ops, name)(tensor([1e19, 2e19, 3e19, 4e19]), 4)
    assert found.tolist() == pytest.approx(expected[name], abs=1e-5)


@pytest.mark.parametrize("value", [1e36, torch.finfo(torch.float32).min])
def test_a_large_constant_row_normalizes_to_zero(value):
    assert triton_ops.layer_norm(tensor([value] * 4096), 4096).tolist() == [0] * 4096


def test_a_broadcast_gradient_is_summed_before_it_is_rounded():
    x, weight = tensor([1e-4] * 1000, torch.float16), tensor([1.0], torch.float16).requires_grad_()
    (found,) = torch.autograd.grad(triton_ops.mul(x, weight), weight, x)
    assert found.item() == pytest.approx(1e-5, rel=0.01)
    bias = tensor(0.0).requires_grad_()
    assert torch.autograd.grad(triton_ops.add(x, bias), bias, torch.full_like(x, 1000))[0].item() == 1e6


@each_float
def test_the_gradient_of_a_total_norm_that_overflows(dtype):
    tensors = [tensor([torch.finfo(dtype).max] * 2, dtype).requires_grad_() for _ in range(2)]
    norm = triton_ops.total_norm(tensors)
    assert norm == math.inf
    assert_same(torch.autograd.grad(norm, tensors), [tensor([0.5, 0.5], dtype)] * 2)


@each_layer
@pytest.mark.parametrize("way", WAYS[:2])
def test_weight_gradients_whose_partial_sums_overflow(way, name):
    most = torch.finfo(torch.float32).max
    x, g = torch.tensor([[1.0, -1, 1, -1]] * 801), torch.tensor([[most, most, 1e-30, 1]] * 801)
    g[401:, :2] *= -1
    check_layer(way, name, 1e-5, x, g / 2, weight_scales=[1])
