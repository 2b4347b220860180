"""What the tests of batch, group and instance norm share."""

import functools

import pytest
import torch
from helpers import rand
from torch.nn import functional

import triton_ops
from triton_ops.kernels.normalize import tiling
from triton_ops.kernels.normalize.staged import plan as staged_plan
from triton_ops.ops.normalize.channels import as_in_eager
from triton_ops.testing.gate import Trial
from triton_ops.testing.subjects import subject_of

LAYERS = ("batch", "frozen", "group", "instance")
each_layer = pytest.mark.parametrize("layer", LAYERS)


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def call_of(layer, x, groups=2, dtype=None):
    """The function's name, and its arguments, with weights and any running statistics."""
    weight, bias, mean, variance = (rand(x.shape[1], dtype=dtype or x.dtype) for _ in range(4))
    if layer == "group":
        return "group_norm", (x, groups, weight, bias)
    name = "instance_norm" if layer == "instance" else "batch_norm"
    return name, (x, mean, variance.abs() + 0.1, weight, bias, layer != "frozen")


def with_leaves(layer, x, ns=triton_ops, **kwargs):
    """The layer as a function of its input, weight and bias, and those. Each call has fresh running statistics."""
    name, args = call_of(layer, x)

    def function(x, weight, bias, ns=ns):
        if layer == "group":
            return getattr(ns, name)(x, args[1], weight, bias, **kwargs)
        return getattr(ns, name)(x, args[1].clone(), args[2].clone(), weight, bias, args[5], **kwargs)

    return function, [each.requires_grad_() for each in (x, *(args[2:4] if layer == "group" else args[3:5]))]


def in_plain_eager(name, x, *args, **kwargs):
    """eager's backward passes fail on a bias without a weight, and on CUDA on an input with huge strides."""
    if "bias" in kwargs and "weight" not in kwargs:
        kwargs["weight"] = torch.ones_like(kwargs["bias"])
    return as_in_eager(getattr(functional, name), x.clone(), *args, **kwargs)


def check(name, args, by=None, **kwargs):
    """Values, running statistics, strides and gradients, under the current flags."""
    reference = by and functools.partial(by, name)
    trial = Trial(subject_of(getattr(triton_ops, name), args, kwargs, reference), args, kwargs)
    result = trial.check_values({})
    assert trial.check_gradients({})
    return result if isinstance(result, torch.Tensor) else result[0]


def shrink_programs(monkeypatch, *, staged):
    """Gives small inputs the paths of large ones."""
    configs = dict.fromkeys(range(3), tiling.BlockConfig(4, 1))
    for name, value in {"SPLIT": configs, "MOST_WARPS": 0, "MOST_CHUNKS": 3}.items():
        monkeypatch.setattr(tiling, name, value)
    small = {
        "WARPS": 1,
        "EMIT_WARPS": 1,
        "LOADS": 2,
        "EMIT_LOADS": 2,
        "LEAST_ROUNDS": 2,
        "MERGED_LENGTHS": (2,),
    }
    for name, value in small.items():
        monkeypatch.setattr(staged_plan, name, value)
    if staged:
        monkeypatch.setattr(tiling.Held, "is_quick", False)
