"""A chain of pointwise ops, to compile and to export."""

import torch
from helpers import rand

import triton_ops

ops = torch.ops.triton_ops


def block(x, y, bias):
    hidden = ops.add(triton_ops.mul(triton_ops.silu(x), y), bias, alpha=2)
    hidden = triton_ops.where(y > 0, triton_ops.div(hidden, 3), triton_ops.neg(hidden))
    return triton_ops.to(triton_ops.sub_(hidden, 1), torch.float64)


def block_inputs(rows=6):
    return rand(rows, 8), rand(8, rows).t(), rand(8)
