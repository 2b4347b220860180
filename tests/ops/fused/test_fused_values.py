"""The fused ops in any layout, and at the ends of the range."""

from functools import partial

import numpy as np
import pytest
import torch
from extremes import Exact, assert_within_bound, each_float, pairs, rounded, run, scales, wide
from fused_calls import plain_rope
from helpers import assert_same, paths_taken, rand, tensor
from hypothesis import given, settings, strategies as st
from layouts import shapes, views
from torch.testing import assert_close

import triton_ops
from triton_ops import add_layer_norm, add_rms_norm, geglu, rope, swiglu

f64, f32, f16, bf16 = torch.float64, torch.float32, torch.float16, torch.bfloat16
each_norm = pytest.mark.parametrize(
    ("fused", "layer", "count"),
    [(add_rms_norm, triton_ops.rms_norm, 1), (add_layer_norm, triton_ops.layer_norm, 2)],
    ids=["rms", "layer"],
)


def exact_gate(x, approximate):
    """The share, the slope, the magnitudes of the slope's terms, and the exponent."""
    if approximate == "none":
        t, a = x * x / 2, abs(x)
        tail = wide(torch.special.erfcx(rounded(a, f64) * 0.5**0.5)) / 2 * np.exp(-t)
        share, bend = np.where(x < 0, tail, 1 - tail), x * np.exp(-t) / np.sqrt(2 * np.longdouble(np.pi))
    else:
        linear, cubic = ((8 / np.pi) ** 0.5, 0.044715 * (8 / np.pi) ** 0.5) if approximate else (1, 0)
        t = x * (linear + cubic * x * x)
        share = 1 / (1 + np.exp(-t))
        bend = x * (linear + 3 * cubic * x * x) * share / (1 + np.exp(t))
    return share, share + bend, share + abs(bend), np.where(x < 0, abs(t), 0)


@each_float
@pytest.mark.parametrize("way", ["kernel", "fallback"])
@pytest.mark.parametrize("approximate", [None, "none", "tanh"])
def test_gates_in_range(dtype, way, approximate):
    sizes = np.array([0, *scales(dtype)]) * 0.7
    points = np.array([0.3, 1, 2.5, 6, 10, 12, 14, 17, 21, 23, 40, 62, 95, 150, 200, 270, 800, 1500, 2000])
    gate, up, g = pairs(
        rounded([*sizes, *-sizes, *points[:6], *-points], dtype),
        rounded(-sizes, dtype),
        rounded(sizes, dtype),
    )
    function = partial(geglu, approximate=approximate) if approximate else swiglu
    found, (x, u, incoming) = run(way, function, [gate, up], g), map(wide, (gate, up, g))
    with np.errstate(all="ignore"):
        share, slope, terms, t = exact_gate(x, approximate)
        values = x * share * u, incoming * u * slope, incoming * x * share
        magnitudes = abs(values[0]), abs(incoming * u) * terms, abs(values[2])
        for label, ours, value, size in zip(("value", "of gate", "of up"), found, values, magnitudes):
            assert_within_bound(label, ours, Exact(value, size * (t / 4 + (label == "of gate"))), gate, up, g)


@pytest.mark.parametrize("way", ["kernel", "fallback"])
def test_infinite_gates_give_what_eager_does_on_the_gpu(way):
    for function in (swiglu, geglu, partial(geglu, approximate="tanh")):
        (found,) = run(way, function, [tensor([-np.inf, np.inf]), tensor([1.0, 1.0])])
        assert found[0].isnan() and found[1] == np.inf


@settings(max_examples=12)
@given(data=st.data(), shape=shapes(most=1500).filter(len), interleaved=st.booleans())
def test_rope_in_any_layout(path_flags, data, shape, interleaved):
    shape = (*shape[:-1], 2 * shape[-1])
    x, cos, sin = (data.draw(views(shape, broadcast=False)).random(f64) for _ in range(3))
    cos = cos[:1] if cos.ndim > 1 else cos
    found, expected = (
        run("kernel", partial(f, interleaved=interleaved), [x, cos, sin], x) for f in (rope, plain_rope)
    )
    assert_close(found, expected)


@pytest.mark.parametrize("interleaved", [False, True])
def test_rope_reads_transposed_heads_in_place(interleaved):
    x = rand(2, 70, 3, 4, 32, dtype=bf16)[:, :, 1].transpose(1, 2)
    cos, sin = rand(2, 2, 1, 70, 32, dtype=bf16)
    found = rope(x, cos, sin, interleaved=interleaved)
    assert_same(found, plain_rope(x.double(), cos, sin, interleaved).float().to(bf16))
    assert found.transpose(1, 2).is_contiguous() and triton_ops.report().kernel_calls == 1


@pytest.mark.parametrize("way", ["kernel", "fallback"])
def test_rope_in_range(way):
    x, cos = tensor([2.0**127, 2.0**127]), tensor([4.0, 0])
    assert run(way, rope, [x, cos, tensor([3.5, 0.5])])[0].tolist() == [2.0**126] * 2


@each_norm
@pytest.mark.parametrize(
    ("shape", "dtype", "path"),
    [
        ((9, 256), bf16, "rows"),
        ((5, 33), f16, "rows"),
        ((2, 20000), f32, "split rows"),
        ((40, 24), f32, "columns"),
    ],
)
def test_a_norm_is_the_layer_of_the_rounded_sum(fused, layer, count, shape, dtype, path):
    x, residual, g, of_sum = (
        rand(*shape[::-1], dtype=dtype).t() if path == "columns" else rand(*shape, dtype=dtype)
        for _ in range(4)
    )
    if dtype != f16:  # rows that need the second try
        x[0] *= 2.0**100
        residual[1], x[1] = 0, x[1] * 2.0**-100
    operands = [x, residual, *rand(count, shape[1], dtype=dtype)]
    operands = [each.detach().requires_grad_() for each in operands]
    out, total = fused(*operands, eps=1e-5)
    found = torch.autograd.grad((out, total), operands, (g, of_sum))
    assert triton_ops.report().kernel_calls == 2 and paths_taken() == {f"{path}, 32-bit"}
    assert_same(total, x + residual)
    exact = [each.detach().double().requires_grad_() for each in (total, *operands[2:])]
    expected = layer(exact[0], shape[1], *exact[1:], eps=1e-5)
    of_x, *of_affine = torch.autograd.grad(expected, exact, g.double())
    for ours, value in zip((out, *found), (expected, *[of_x + of_sum] * 2, *of_affine)):
        assert_close(ours.double(), value, rtol=torch.finfo(dtype).eps, atol=2e-6 * value.abs().max().item())


@each_norm
def test_a_norm_with_one_output_used_and_mixed_types(fused, layer, count):
    x, residual, weight = rand(4, 2, 6, dtype=bf16).requires_grad_(), rand(4, 2, 6), rand(2, 6)
    for k, expected in enumerate((layer(x + residual, (2, 6), weight), x + residual)):
        found = fused(x, residual, weight)[k]
        assert_close(*((y, *torch.autograd.grad(y, x, residual)) for y in (found, expected)))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: rope(rand(2, 5), rand(5), rand(5)), "whole pairs"),
        (lambda: rope(rand(2, 8), rand(4), rand(4)), "a value for each element"),
        (lambda: rope(rand(1, 8), rand(2, 8), rand(8)), "must broadcast to the input"),
        (lambda: add_rms_norm(rand(2, 8), rand(8)), "residual to be of shape"),
        (lambda: add_layer_norm(rand(2, 8), rand(2, 8), rand(7)), "weight to be of shape"),
        (lambda: geglu(rand(2), rand(2), "erf"), "'none' or 'tanh'"),
        (lambda: swiglu(tensor([1]), tensor([1])), "swiglu"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(RuntimeError, match=message):
        call()
