"""Calls of pooling, resizing and the repeating pads: a few by name, and random ones."""

import functools

import torch
from helpers import rand
from torch.nn import functional

import triton_ops

KINDS = ("max_pool", "avg_pool", "adaptive_max_pool", "adaptive_avg_pool", "interpolate", "pad")
CALLS = {
    "max_pool": ("max_pool2d", {"kernel_size": 3, "stride": 2, "padding": 1}),
    "avg_pool": ("avg_pool2d", {"kernel_size": 3, "stride": 2, "padding": 1, "count_include_pad": False}),
    "adaptive_max_pool": ("adaptive_max_pool2d", {"output_size": (2, 3)}),
    "adaptive_avg_pool": ("adaptive_avg_pool2d", {"output_size": (2, 3)}),
    "nearest": ("interpolate", {"scale_factor": 1.7}),
    "bilinear": ("interpolate", {"size": (7, 3), "mode": "bilinear"}),
    "bicubic": ("interpolate", {"scale_factor": 2, "mode": "bicubic", "align_corners": True}),
    "antialias": ("interpolate", {"size": (2, 3), "mode": "bicubic", "antialias": True}),
    **{mode: ("pad", {"pad": (2, 1, 0, 3), "mode": mode}) for mode in ("reflect", "replicate", "circular")},
}
"""Of a batch of images of at least 4 by 4."""


def both(name):
    """Ours and eager's, as functions of the input."""
    function, kwargs = CALLS[name]
    return [functools.partial(getattr(ns, function), **kwargs) for ns in (triton_ops, functional)]


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def _arguments(rng, kind, dims, longest):
    def each(*choices):
        return [rng.choice(choices) for _ in range(dims)]

    def coin():
        return rng.random() < 0.5

    window = {"kernel_size": each(1, 2, 3, 3, 5, 9), "stride": rng.choice([None, each(1, 2, 3, 5)])}
    window |= {"padding": each(0, 0, 1), "ceil_mode": coin()}
    if kind == "max_pool":
        return window | {"dilation": each(1, 1, 2), "return_indices": coin()}
    if kind == "avg_pool":
        divisor = {"divisor_override": rng.choice([None, None, 3, -2])} if dims > 1 else {}
        return window | {"count_include_pad": coin()} | divisor
    if kind.startswith("adaptive"):
        return {"output_size": each(1, 2, 3, 7)} | ({"return_indices": True} if "max" in kind else {})
    if kind == "pad":
        return {"pad": each(0, 1, 2, 5, -1) + each(0, 1, 3, -1), "mode": rng.choice(list(CALLS)[-3:])}
    filters = [["linear"], ["bilinear", "bicubic"] * 2, ["trilinear"]][dims - 1]
    found = {"mode": rng.choice(["nearest", "nearest-exact", "area", *filters])}
    if found["mode"] in filters:
        found |= {"align_corners": coin(), "antialias": dims == 2 and coin()}
    if coin():
        return found | {"size": each(2, 3, rng.randint(2, longest))}
    return found | {"scale_factor": each(0.5, 0.6, 1.7, 2, 3), "recompute_scale_factor": coin()}


def random_call(rng, kind, dtypes):
    """The function's name, its input and its other arguments. Eager may refuse it."""
    dims = rng.choice([1, 2, 2, 3])
    longest = (60, 14, 6)[dims - 1]
    sizes = [rng.choice([4, rng.randint(4, longest), rng.randint(4, longest)]) for _ in range(dims)]
    lead = [rng.choice([1, 2, 3, 4]), rng.choice([1, 3, 4, 8])]
    x = rand(*lead, *sizes, dtype=rng.choice(dtypes))
    if "max" in kind:  # ties, and windows of nothing but NaN or the least value
        x = x.round()
        x = x.masked_fill(x == 1, torch.nan).masked_fill(x < 0, -torch.inf) if rng.random() < 0.3 else x
    layouts = [lambda x: x, channels_last, channels_last, lambda x: x.mT.contiguous().mT]
    x = rng.choice([*layouts, lambda x: x.repeat_interleave(2, 1)[:, ::2]])(x)
    x = x[0] if kind != "interpolate" and rng.random() < 0.2 else x
    return f"{kind}{dims}d" if "pool" in kind else kind, x, _arguments(rng, kind, dims, longest)
