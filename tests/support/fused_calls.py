"""A call of each fused op, beside the plain formula. Each gives one tensor."""

from functools import partial

import pytest
import torch
from helpers import rand
from torch.nn import functional

import triton_ops


def plain_rope(x, cos, sin, interleaved=False):
    turned = torch.empty_like(x)
    half = x.shape[-1] // 2
    first, second = (
        (slice(0, None, 2), slice(1, None, 2)) if interleaved else (slice(half), slice(half, None))
    )
    turned[..., first], turned[..., second] = -x[..., second], x[..., first]
    return x * cos + turned * sin


def _plain_norm(layer, x, residual, *affine):
    return torch.stack((layer(x + residual, x.shape[-1:], *affine, eps=1e-3), x + residual))


def _norm(op, *operands):
    return torch.stack(op(*operands, eps=1e-3))


def _plain_geglu(gate, up, approximate="none"):
    return functional.gelu(gate, approximate=approximate) * up


_ROWS, _ROW = (3, 2, 6), (6,)
CALLS = {
    "add_rms_norm": (
        partial(_norm, triton_ops.add_rms_norm),
        partial(_plain_norm, functional.rms_norm),
        [_ROWS, _ROWS, _ROW],
    ),
    "add_layer_norm": (
        partial(_norm, triton_ops.add_layer_norm),
        partial(_plain_norm, functional.layer_norm),
        [_ROWS, _ROWS, _ROW, _ROW],
    ),
    "swiglu": (triton_ops.swiglu, lambda gate, up: functional.silu(gate) * up, [_ROWS] * 2),
    "geglu": (triton_ops.geglu, _plain_geglu, [_ROWS] * 2),
    "geglu-broadcast": (
        partial(triton_ops.geglu, approximate="tanh"),
        partial(_plain_geglu, approximate="tanh"),
        [_ROW, _ROWS],
    ),
    "rope": (triton_ops.rope, plain_rope, [_ROWS, (3, 1, 6), (3, 1, 6)]),
    "rope-interleaved": (
        partial(triton_ops.rope, interleaved=True),
        partial(plain_rope, interleaved=True),
        [_ROWS, (2, 6), (2, 6)],
    ),
}
each_call = pytest.mark.parametrize("name", CALLS)


def call_of(name, dtype=torch.float64):
    ours, plain, shapes = CALLS[name]
    return ours, plain, tuple(rand(*shape, dtype=dtype) for shape in shapes)
