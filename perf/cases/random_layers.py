"""The sweep's calls of the layers that models are made of."""

import torch

from perf.cases.drawing import USUAL, Draw, Made, dense
from triton_ops import dtypes
from triton_ops.testing import View
from triton_ops.testing.recorded.calls import TensorSpec


def channel_norm(draw: Draw) -> Made:
    dtype, is_batch_norm = draw.pick(USUAL), draw.happens(0.6)
    x = draw.image(dtype, 2, planes_only=not is_batch_norm)  # aten's group norm takes no others
    batch, channels, height, width = x.view.shape
    if is_batch_norm:
        weight = dense(dtypes.compute_type(dtype), channels)
        return "aten.native_batch_norm.default", x, weight, weight, None, None, True, 0.1, 1e-5
    groups = draw.pick([n for n in (1, 8, 32, channels) if channels % n == 0])
    weight = dense(dtype, channels)
    return "aten.native_group_norm.default", x, weight, weight, batch, channels, height * width, groups, 1e-5


def window(draw: Draw) -> Made:
    name, dtype = (
        draw.pick("max max avg adaptive bilinear bilinear nearest bicubic reflect".split()),
        draw.pick(USUAL),
    )
    if name in ("bilinear", "nearest", "bicubic"):
        factor = draw.pick((0.5, 1.5, 2, 2, 4))
        x = draw.image(dtype, 1 + factor**2)
        sizes = tuple(int(size * factor) for size in x.view.shape[2:])
        return (
            f"aten.upsample_{name}2d.default",
            x,
            sizes,
            *([] if name == "nearest" else [draw.happens(0.3)]),
        )
    x, taps = draw.image(dtype, 2), draw.pick((2, 3, 3, 5))
    if name == "reflect":
        return "aten.reflection_pad2d.default", x, (taps // 2,) * 4
    if name == "adaptive":
        return "aten._adaptive_avg_pool2d.default", x, (draw.pick((2, 3, 6, 7)),) * 2
    geometry = ((each, each) for each in (taps, draw.pick((1, 2, 2)), (taps - 1) // 2))
    return f"aten.{'max_pool2d_with_indices' if name == 'max' else 'avg_pool2d'}.default", x, *geometry


def scatter(draw: Draw) -> Made:
    """Of whole rows, some of them several times."""
    count, *row = shape = draw.shape(dtype := draw.pick(USUAL), 1.5, ranks=(2, 2, 2, 3))
    terms, index = draw.tensor(shape, dtype), dense(torch.int64, count)
    table = draw.tensor((-(-count // draw.pick((1, 2, 8, 64))), *row), dtype)
    spread = TensorSpec(View(shape, (1, *[0] * len(row))), torch.int64)
    return draw.pick(
        [
            ("aten.index.Tensor", table, (index,)),
            ("aten.index_put.default", table, (index,), terms, True),
            ("aten.scatter_reduce.two", table, 0, spread, terms, draw.pick(("sum", "amax", "mean"))),
            ("aten.embedding.default", table, index),
        ]
    )


def loss(draw: Draw) -> Made:
    samples, _, *others = shape = draw.shape(dtype := draw.pick(USUAL), 1, ranks=(2, 2, 2, 3, 4))
    target = dense(torch.int64, samples, *others)
    smoothing = draw.pick((0.0, 0.0, 0.1))
    return "aten.cross_entropy_loss.default", draw.tensor(shape, dtype), target, None, 1, -100, smoothing
