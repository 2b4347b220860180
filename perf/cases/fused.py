"""The fused ops, beside Liger-Kernel's and the plain formulas. All in bf16."""

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

import triton_ops

HEAD_SIZE, LONGEST_SEQUENCE, EPS = 128, 2048, 1e-6


class Fusion(NamedTuple):
    ours: Callable[..., Any]
    plain: Callable[..., Any]
    liger: Callable[..., Any] | None
    make: Callable[[int, int], list[Tensor]]
    """From the rows and the hidden size."""
    saved: int
    """How many tensors of the first one's size the backward pass reads, beside the gradients."""
    shares_a_gradient: bool = False


@triton_ops.rowwise("perf::rms_norm")
@triton.jit
def users_rms_norm(x: tl.tensor, weight: tl.tensor, eps: tl.tensor) -> tl.tensor:
    return x * tl.rsqrt(triton_ops.mean(x * x) + eps) * weight


def _liger(name: str, *operands: Any) -> Any:
    return getattr(importlib.import_module("liger_kernel.transformers.functional"), f"liger_{name}")(
        *operands
    )


def _random(*shape: int) -> Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def operands(streamed: int, weights: int, rows: int, size: int) -> list[Tensor]:
    return [_random(*shape).requires_grad_() for shape in [(rows, size)] * streamed + [(size,)] * weights]


def _heads(rows: int, size: int) -> list[Tensor]:
    """Queries and keys as a projection leaves them, and the two tables."""
    length = min(rows, LONGEST_SEQUENCE)
    heads = (
        _random(rows // length, length, n, HEAD_SIZE).transpose(1, 2)
        for n in (size // HEAD_SIZE, max(1, size // HEAD_SIZE // 4))
    )
    angles = _random(1, length, HEAD_SIZE // 2).repeat(1, 1, 2)
    return [*(x.requires_grad_() for x in heads), angles.cos(), angles.sin()]


def _both(
    rope: Callable[..., Tensor], q: Tensor, k: Tensor, cos: Tensor, sin: Tensor
) -> tuple[Tensor, Tensor]:
    return rope(q, cos, sin), rope(k, cos, sin)


def _halves(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat((-second, first), -1) * sin


def _neighbours(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return x * cos + torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2) * sin


def _after_add(
    layer: Callable[..., Tensor], x: Tensor, residual: Tensor, *affine: Tensor
) -> tuple[Tensor, Tensor]:
    total = x + residual
    return layer(total, total.shape[-1:], *affine, EPS), total


FUSIONS = {
    "add_rms_norm": Fusion(
        partial(triton_ops.add_rms_norm, eps=EPS),
        partial(_after_add, functional.rms_norm),
        lambda *xs: _liger("fused_add_rms_norm", *xs, EPS),
        partial(operands, 2, 1),
        saved=1,
        shares_a_gradient=True,
    ),
    "add_layer_norm": Fusion(
        partial(triton_ops.add_layer_norm, eps=EPS),
        partial(_after_add, functional.layer_norm),
        partial(_after_add, lambda x, _, *others: _liger("layer_norm", x, *others)),
        partial(operands, 2, 2),
        saved=1,
        shares_a_gradient=True,
    ),
    "swiglu": Fusion(
        triton_ops.swiglu,
        lambda gate, up: functional.silu(gate) * up,
        partial(_liger, "swiglu"),
        partial(operands, 2, 0),
        saved=2,
    ),
    "geglu, tanh": Fusion(
        partial(triton_ops.geglu, approximate="tanh"),
        lambda gate, up: functional.gelu(gate, approximate="tanh") * up,
        partial(_liger, "geglu"),
        partial(operands, 2, 0),
        saved=2,
    ),
    "geglu": Fusion(
        triton_ops.geglu, lambda gate, up: functional.gelu(gate) * up, None, partial(operands, 2, 0), saved=2
    ),
    "rope": Fusion(
        partial(_both, triton_ops.rope), partial(_both, _halves), partial(_liger, "rope"), _heads, saved=0
    ),
    "rope, interleaved": Fusion(
        partial(_both, partial(triton_ops.rope, interleaved=True)),
        partial(_both, _neighbours),
        None,
        _heads,
        saved=0,
    ),
}
