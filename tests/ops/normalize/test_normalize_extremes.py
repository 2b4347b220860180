"""softmax, log_softmax and the norm layers, with inputs and gradients at both ends of the range."""

import numpy as np
import pytest
import torch
from extremes import (
    WAYS,
    WHOLE,
    Exact,
    assert_within_bound,
    each_float,
    rounded,
    rows,
    run,
    scales,
    wide,
)
from helpers import paths_taken, tensor
from row_extremes import check_row_op, each_way, least_normal, lengths, mean, shares, total, with_gradients

import triton_ops
from triton_ops.kernels.normalize import tiling as normalize_tiling


def largest(x):
    return abs(x).max(-1, keepdims=True)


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


SOFTMAXES = {
    "softmax": (lambda x: triton_ops.softmax(x, -1), exact_softmax),
    "log_softmax": (lambda x: triton_ops.log_softmax(x, -1), exact_log_softmax),
}


@each_float
@pytest.mark.parametrize("label", SOFTMAXES)
@each_way
def test_softmaxes(way, label, dtype):
    for length in lengths(way):
        check_row_op(way, label, *SOFTMAXES[label], *with_gradients(dtype, length, length))


def exact_layer(centered, eps, x, g, w, b):
    """A normalized value is as accurate as the row's largest element over the deviation."""
    deviation = x - mean(x) if centered else x
    deviation = np.where(centered & (np.ptp(x, axis=-1, keepdims=True) == 0), 0, deviation)
    rstd = 1 / np.sqrt(mean(deviation**2) + eps)
    normal, scaled = deviation * rstd, g * w
    noise = np.where(deviation.any(-1, keepdims=True), largest(x) * rstd, 0) + abs(normal)
    inner = scaled - normal * mean(scaled * normal) - centered * mean(scaled)
    size = largest(g) * largest(w) * rstd * (1 + noise) * (1 + abs(normal))
    return [
        Exact(normal * w + b, noise * abs(w) + abs(b)),
        Exact(inner * rstd, size),
        Exact((g * normal).sum(0), (abs(g) * noise).sum(0)),
        Exact(g.sum(0), abs(g).sum(0)),
    ]


def check_layer(way, name, eps, x, g, weight_scales):
    centered, dtype, length = name == "layer_norm", x.dtype, x.shape[1]
    if not eps:  # the result of a constant row would be NaN, and so would all gradients of the weight
        varies = (x != x[:, :1]).any(1) if centered else x.any(1)
        x, g = x[varies], g[varies]
    rng = np.random.default_rng(2)
    for scale in weight_scales:
        w, b = rounded(rng.uniform(-1, 1, (2, length)) * scale, dtype)
        found = run(
            way,
            lambda x, *ws: getattr(triton_ops, name)(x, [length], *ws, eps=eps),
            [x, w, b] if centered else [x, w],
            g,
        )
        with np.errstate(all="ignore"):
            expected = exact_layer(centered, eps, wide(x), wide(g), wide(w), wide(b) * centered)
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
@pytest.mark.parametrize(("path", "most_chunks"), [("split rows", 64), ("split walked rows", 2)])
def test_rows_whose_chunks_differ_in_scale(name, path, most_chunks, fresh_plans, monkeypatch):
    """Small programs give short rows the paths of long ones."""
    configs = dict.fromkeys(range(3), normalize_tiling.BlockConfig(1, 1))
    for limit, value in {"SPLIT": configs, "MOST_WARPS": 0, "MOST_CHUNKS": most_chunks}.items():
        monkeypatch.setattr(normalize_tiling, limit, value)
    table, rng = rows(torch.float32, 32), np.random.default_rng(3)
    x, g = table[rng.integers(len(table), size=(2, 200 if WHOLE else 8, 3))].flatten(2)[..., :88]
    if "softmax" in name:
        check_row_op("kernel", name, *SOFTMAXES[name], x, g)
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


@each_layer
@pytest.mark.parametrize("way", WAYS[:2])
def test_weight_gradients_whose_partial_sums_overflow(way, name):
    most = torch.finfo(torch.float32).max
    x, g = torch.tensor([[1.0, -1, 1, -1]] * 801), torch.tensor([[most, most, 1e-30, 1]] * 801)
    g[401:, :2] *= -1
    check_layer(way, name, 1e-5, x, g / 2, weight_scales=[1])
