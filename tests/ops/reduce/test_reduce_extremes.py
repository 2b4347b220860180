"""Reductions, with inputs and gradients at both ends of the range."""

import math

import numpy as np
import pytest
import torch
from extremes import (
    Exact,
    each_float,
)
from helpers import assert_same, tensor
from row_extremes import check_row_op, each_way, least_normal, lengths, mean, shares, total, with_gradients

import triton_ops


def exact_sum(x, g, dtype):
    return Exact(total(x), total(abs(x))), Exact(g + 0 * x)


def exact_mean(x, g, dtype):
    return Exact(mean(x), mean(abs(x))), Exact(g / x.shape[-1] + 0 * x)


def exact_logsumexp(x, g, dtype):
    (y, _, growth), peak = shares(x), x.max(-1, keepdims=True)
    return Exact(peak + np.log(total(np.exp(x - peak))), 1 + abs(peak)), Exact(g * y, abs(g) * y * growth)


def exact_norm(p):
    def exact(x, g, dtype):
        scale = abs(x).max(-1, keepdims=True) if p > 0 else abs(x).min(-1, keepdims=True)
        norm = scale * total((abs(x) / scale) ** p) ** (1 / np.longdouble(p))
        derivative = np.where(x == 0, 0, np.sign(x) * (abs(x) / norm) ** (p - 1))
        # The weight g * factor is rounded before the power applies, which only for 0 < p < 1 may exceed 1.
        underflow = abs(derivative) * least_normal(dtype) if 0 < p < 1 else 0
        return Exact(norm, norm), Exact(
            g * derivative, abs(g * derivative) * (1 + abs(np.log(abs(derivative) + 1e-300)) / 16) + underflow
        )

    return exact


CASES = {
    "sum": (lambda x: triton_ops.sum(x, -1, True), exact_sum),
    "mean": (lambda x: triton_ops.mean(x, -1, True), exact_mean),
    "logsumexp": (lambda x: triton_ops.logsumexp(x, -1, True), exact_logsumexp),
    **{
        f"norm-{p}": (lambda x, p=p: triton_ops.vector_norm(x, p, -1, True), exact_norm(p))
        for p in (2, 3, 0.5, -1.5)
    },
}


@each_float
@pytest.mark.parametrize("label", CASES)
@each_way
def test_values_and_gradients(way, label, dtype):
    for length in lengths(way):
        check_row_op(way, label, *CASES[label], *with_gradients(dtype, length, 1))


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
