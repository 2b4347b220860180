"""Ops as a user would define them."""

import torch
import triton
import triton.language as tl

import triton_ops


@triton.jit
def swiglu_derivative(grad, gate, up):
    s = tl.sigmoid(gate)
    return grad * up * s * (1 + gate * (1 - s)), grad * gate * s


@triton_ops.pointwise("tests::swiglu", derivative=swiglu_derivative, promotion="float")
@triton.jit
def swiglu(gate, up):
    """silu(gate) * up."""
    return gate * tl.sigmoid(gate) * up


def swiglu_in_torch(gate, up):
    return torch.nn.functional.silu(gate) * up


@triton.jit
def rotate_derivative(grad_x, grad_y, grad_flag, x, y, cos, sin, clockwise: tl.constexpr):
    sign: tl.constexpr = -1 if clockwise else 1
    by_sin = sign * (grad_y * x - grad_x * y)
    sin *= sign
    return grad_x * cos + grad_y * sin, grad_y * cos - grad_x * sin, grad_x * x + grad_y * y, by_sin


def rotate_in_torch(x, y, cos, sin, clockwise=False):
    sin = -sin if clockwise else sin
    return x * cos - y * sin, y * cos + x * sin, (x > y).expand_as(x * y * cos * sin)


@triton_ops.pointwise(
    "rotate", derivative=rotate_derivative, outputs=(None, None, torch.bool), reference=rotate_in_torch
)
@triton.jit
def rotate(x, y, cos, sin=0.25, clockwise: tl.constexpr = False):
    if clockwise:
        sin = -sin
    return x * cos - y * sin, y * cos + x * sin, x > y


@triton_ops.pointwise("tests::cube", derivative=lambda grad, x: 3 * grad * x * x)
@triton.jit
def cube(x):
    return x * x * x


@triton_ops.pointwise("tests::sum_and_one")
@triton.jit
def sum_and_one(a, b, c, d, e, f):
    return a + b + c + d + e + f, 1


@triton.jit
def scale_derivative(grad, x, factor, mask):
    return tl.where(~mask, grad * factor, 0), tl.where(~mask, grad * x, 0), 0


@triton_ops.pointwise("tests::scale_unmasked", derivative=scale_derivative, outputs=[torch.float32])
@triton.jit
def scale_unmasked(x, factor, mask=False):
    return tl.where(~mask, x * factor, 0)


@triton_ops.rowwise("tests::gated_rms_norm")
@triton.jit
def gated_rms_norm(x, gate, weight, eps=1e-6):
    return x * tl.rsqrt(triton_ops.mean(x * x) + eps) * weight * (gate * tl.sigmoid(gate))


def gated_rms_norm_in_torch(x, gate, weight, eps=1e-6, dim=-1):
    return x * (x.square().mean(dim, True) + eps).rsqrt() * weight * torch.nn.functional.silu(gate)


@triton_ops.rowwise("tests::capped_softmax")
@triton.jit
def capped_softmax(x, mask, cap=30.0):
    x = tl.where(mask, cap * triton_ops.tanh(x / cap), float("-inf"))
    peak = tl.max(x)
    e = tl.exp(x - peak)
    return e / tl.sum(e), peak + tl.log(tl.sum(e))


def capped_softmax_in_torch(x, mask, cap=30.0, dim=-1):
    x = torch.where(mask, cap * (x / cap).tanh(), float("-inf"))
    return x.softmax(dim), x.logsumexp(dim, True)


@triton_ops.rowwise("tests::unit_range")
@triton.jit
def unit_range(x, centered: tl.constexpr = False):
    if centered:
        x -= triton_ops.mean(x)
    return x / (tl.max(x, 0) - tl.min(x, 0))


def unit_range_in_torch(x, centered=False, dim=-1):
    x = x - x.mean(dim, True) if centered else x
    return x / (x.amax(dim, True) - x.amin(dim, True))
