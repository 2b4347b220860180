"""The errors of p-norms against float64, beside eager's, and the time of the backward pass."""

import functools
from typing import Any

import torch

import triton_ops
from perf.workloads import norm
from triton_ops.testing.timing import device_microseconds

_SHAPE = (16384, 4096)
_ORDERS = (1, 2, 3, 2.3, 0.5, -1.5)


def _worst(ours: torch.Tensor, exact: torch.Tensor) -> float:
    """The largest relative error of an element that fp32 can hold."""
    errors = (ours / exact - 1).abs_()
    return errors[exact.abs() > torch.finfo(torch.float32).tiny].max().item()


def errors_and_backward_times(bandwidth: float) -> list[dict[str, Any]]:
    torch.manual_seed(0)
    x = torch.randn(_SHAPE, device="cuda").requires_grad_()
    wide, g = x.detach().double().requires_grad_(), torch.ones(len(x), device="cuda")
    rows = []
    for p in _ORDERS:
        exact = torch.linalg.vector_norm(wide, p, 1)
        (exact_gradient,) = torch.autograd.grad(exact, wide, g.double())
        row: dict[str, Any] = {"p": p, "floor_us": 2 * x.nbytes / bandwidth}
        for label, ns in (("ours", triton_ops), ("eager", torch)):
            result = norm(ns)(x, p, 1)
            backward = functools.partial(torch.autograd.grad, result, x, g, retain_graph=True)
            row[label] = {
                "error": _worst(result.detach(), exact.detach()),
                "gradient_error": _worst(backward()[0], exact_gradient),
                "us": device_microseconds(backward),
            }
        rows.append(row)
    return rows
