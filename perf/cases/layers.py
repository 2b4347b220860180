"""The calls that cost unmodified models the most, in plain torch. For triton_ops they run under `enable()`."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

import triton_ops
from perf.workloads import M, Workload, bf16, f16, r, ri

aten = torch.ops.aten
ALL = [True, True, True]


def _call(function: Callable[..., Any], ns: Any, *args: Tensor) -> Any:
    with contextlib.nullcontext() if ns is torch else triton_ops.enabled():
        return function(*args)


def W(name: str, make: Callable[[], tuple[Tensor, ...]], call: Callable[..., Any], read: int | None = None) -> Workload:
    return Workload(name, make, functools.partial(_call, call), read)


def _deterministically(call: Callable[..., Any], *args: Any) -> Any:
    torch.use_deterministic_algorithms(True)
    try:
        return call(*args)
    finally:
        torch.use_deterministic_algorithms(False)


def nhwc(*shape: int, dtype: torch.dtype = bf16) -> Tensor:
    return r(*shape, dtype=dtype).contiguous(memory_format=torch.channels_last)


def hubs(nodes: int, edges: int) -> Tensor:
    """Node numbers in random order, with the low ones far more common."""
    return (torch.rand(edges, device="cuda").square() * nodes).long().clamp(max=nodes - 1)


def buckets(batch: int, length: int, count: int) -> Tensor:
    """Relative positions, as in DeBERTa: most of a row falls into the first or the last bucket."""
    at = torch.arange(length, device="cuda")
    return (at[:, None] - at + count // 2).clamp(0, count - 1).expand(batch, -1, -1)


def channels(x: Tensor, count: int) -> tuple[Tensor, ...]:
    return x, *(r(x.shape[1]).abs() + 0.5 for _ in range(count))


def with_grad(x: Tensor, *rest: Tensor) -> tuple[Tensor, ...]:
    return torch.randn_like(x), x, *rest


def batch_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.batch_norm(x, None, None, weight, bias, training=True)


def batch_norm_backward(grad: Tensor, x: Tensor, weight: Tensor, mean: Tensor, rstd: Tensor) -> Any:
    return aten.native_batch_norm_backward(grad, x, weight, None, None, mean, rstd, True, 1e-5, ALL)


def group_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.group_norm(x, 32, weight.to(x.dtype), bias.to(x.dtype))


def group_norm_backward(grad: Tensor, x: Tensor, weight: Tensor, mean: Tensor, rstd: Tensor) -> Any:
    return aten.native_group_norm_backward(grad, x, mean, rstd, weight, len(x), x.shape[1], x[0, 0].numel(), 32, ALL)


def max_pool_backward(grad: Tensor, x: Tensor, places: Tensor) -> Tensor:
    return aten.max_pool2d_with_indices_backward(grad, x, [3, 3], [2, 2], [1, 1], [1, 1], False, places)


def pooled(x: Tensor) -> tuple[Tensor, ...]:
    y, places = F.max_pool2d(x, 3, 2, 1, return_indices=True)
    return torch.randn_like(y), x, places


def backward_of(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """Forward and backward, with the result for its own gradient."""

    def both(x: Tensor) -> Tensor:
        y = function(x := x.detach().requires_grad_())
        return torch.autograd.grad(y, x, y.detach())[0]

    return both


def bilinear_backward(side: int) -> Any:
    return lambda g: aten.upsample_bilinear2d_backward(g, g.shape[2:], [*g.shape[:2], side, side], False)


def cross_entropy(logits: Tensor, target: Tensor) -> Tensor:
    """Forward and backward. The logits are read twice."""
    logits = logits.detach().requires_grad_()
    return torch.autograd.grad(F.cross_entropy(logits, target), logits)[0]


WORKLOADS = [
    W("norm/batch_nhwc_56", lambda: channels(nhwc(256, 256, 56, 56), 2), batch_norm),
    W("norm/batch_nhwc_7", lambda: channels(nhwc(256, 2048, 7, 7), 2), batch_norm),
    W("norm/batch_nchw_64", lambda: channels(r(16, 2048, 64, 64, dtype=bf16), 2), batch_norm),
    W("norm/batch_nchw_14_f32", lambda: channels(r(256, 1024, 14, 14), 2), batch_norm),
    W("norm/batch_backward_nhwc_56", lambda: with_grad(*channels(nhwc(256, 256, 56, 56), 3)), batch_norm_backward),
    W("norm/batch_backward_nchw_256", lambda: with_grad(*channels(r(16, 64, 256, 256, dtype=bf16), 3)), batch_norm_backward),
    W("norm/group_nhwc_512", lambda: channels(nhwc(4, 128, 512, 512), 2), group_norm),
    W("norm/group_nchw_64", lambda: channels(r(32, 320, 64, 64, dtype=f16), 2), group_norm),
    W("norm/group_backward_128", lambda: with_grad(*channels(r(16, 256, 128, 128), 1), r(16, 32), r(16, 32).abs()), group_norm_backward),
    W("norm/instance_3d", lambda: (r(2, 32, 128, 128, 128, dtype=f16),), lambda x: F.instance_norm(x)),
    W("norm/var_rows_bf16", lambda: (r(32768, 4096, dtype=bf16),), lambda x: x.var(1)),
    W("norm/std_columns", lambda: (r(M, 64),), lambda x: x.std(0)),
    W("window/bilinear_x4", lambda: (r(12, 150, 128, 128),), lambda x: F.interpolate(x, scale_factor=4, mode="bilinear")),
    W("window/bilinear_x2_nhwc", lambda: (nhwc(16, 256, 96, 96),), lambda x: F.interpolate(x, scale_factor=2, mode="bilinear")),
    W("window/bilinear_backward_x8", lambda: (r(16, 21, 512, 512),), bilinear_backward(64)),
    W("window/bilinear_backward_x2_nhwc", lambda: (nhwc(16, 256, 192, 192),), bilinear_backward(96)),
    W("window/nearest_x2", lambda: (r(8, 256, 256, 256, dtype=bf16),), lambda x: F.interpolate(x, scale_factor=2)),
    W("window/bicubic_antialias", lambda: (r(32, 3, 1080, 1440),), lambda x: F.interpolate(x, (224, 224), mode="bicubic", antialias=True)),
    W("window/max_pool_nhwc", lambda: (nhwc(256, 64, 112, 112),), lambda x: F.max_pool2d(x, 3, 2, 1, return_indices=True)),
    W("window/max_pool_backward_nhwc", lambda: pooled(nhwc(256, 64, 112, 112)), max_pool_backward, 256 * 64 * 56 * 56 * 10),
    W("window/avg_pool_2x2", lambda: (r(96, 128, 112, 112, dtype=bf16),), lambda x: F.avg_pool2d(x, 2)),
    W("window/avg_pool_backward_2x2", lambda: (r(96, 128, 56, 56, dtype=bf16), r(96, 128, 112, 112, dtype=bf16)),
      lambda g, x: aten.avg_pool2d_backward(g, x, [2, 2], [2, 2], [0, 0], False, True, None), 96 * 128 * 56 * 56 * 2),
    W("window/reflect_pad", lambda: (r(16, 128, 256, 256, dtype=f16),), lambda x: F.pad(x, (3, 3, 3, 3), "reflect")),
    W("scatter/select_narrow_rows", lambda: (r(170_000, 4), hubs(170_000, 8 * M)), lambda x, i: x.index_select(0, i)),
    W("scatter/select_node_rows", lambda: (r(170_000, 256), hubs(170_000, 1_200_000)), lambda x, i: x.index_select(0, i)),
    W("scatter/index_two_tensors", lambda: (r(64, 2048, 768, dtype=bf16), ri(64, 100_000), ri(2048, 100_000)), lambda x, i, j: x[i, j], 100_000 * 768 * 2),
    W("scatter/index_add_node_rows", lambda: (r(170_000, 256), hubs(170_000, 1_200_000), r(1_200_000, 256)), lambda x, i, y: x.index_add(0, i, y)),
    W("scatter/add_buckets_bf16", lambda: (r(384, 512, 512, dtype=bf16), buckets(384, 512, 512), r(384, 512, 512, dtype=bf16)), lambda x, i, y: x.scatter_add(2, i, y)),
    W("scatter/amax_node_rows", lambda: (r(170_000, 128), hubs(170_000, 2 * M)[:, None].expand(-1, 128), r(2 * M, 128)), lambda x, i, y: x.scatter_reduce(0, i, y, "amax")),
    W("scatter/put_expert_rows_bf16", lambda: (r(16384, 2048, dtype=bf16), torch.randperm(131072, device="cuda") // 8, r(131072, 2048, dtype=bf16)), lambda x, i, y: x.index_put((i,), y, True)),
    W("scatter/put_few_slots", lambda: (r(169, 24), ri(169, 2 * M), r(2 * M, 24)), lambda x, i, y: x.index_put((i,), y, True)),
    W("scatter/embedding_backward", lambda: (r(65536, 1024, dtype=bf16), hubs(32000, 65536)), lambda g, i: aten.embedding_dense_backward(g, i, 32000, -1, False)),
    W("loss/cross_entropy_vocab", lambda: (r(4096, 128256), ri(128256, 4096)), cross_entropy, 2 * 4096 * 128256 * 4),
    W("loss/cross_entropy_odd_vocab_bf16", lambda: (r(8192, 50257, dtype=bf16), ri(50257, 8192)), cross_entropy, 2 * 8192 * 50257 * 2),
    W("loss/cross_entropy_pixels", lambda: (r(16, 21, 512, 512), ri(21, 16, 512, 512)), cross_entropy, 2 * 16 * 512 * 512 * (21 * 4 + 8)),
]

# The same scatters with deterministic algorithms on, for eager too.
WORKLOADS += [
    dataclasses.replace(each, name=each.name.replace("scatter/", "deterministic/"), call=functools.partial(_deterministically, each.call), is_compiled=False)
    for each in WORKLOADS
    if each.family == "scatter"
]

# Shapes at the edges of the norms' planners. They are in no mean with the ones above.
WORKLOADS += [
    W("more_norm/batch_3_channels_nhwc", lambda: channels(nhwc(64, 3, 512, 512), 2), batch_norm),
    W("more_norm/batch_3_channels_nchw", lambda: channels(r(64, 3, 512, 512), 2), batch_norm),
    W("more_norm/batch_24_channels_nhwc", lambda: channels(nhwc(256, 24, 112, 112), 2), batch_norm),
    W("more_norm/batch_nchw_7", lambda: channels(r(512, 2048, 7, 7, dtype=bf16), 2), batch_norm),
    W("more_norm/batch_backward_nchw_14", lambda: with_grad(*channels(r(256, 1024, 14, 14, dtype=bf16), 3)), batch_norm_backward),
    W("more_norm/batch_features", lambda: channels(r(65536, 1000), 2), batch_norm),
    W("more_norm/batch_small", lambda: channels(r(32, 128, 16, 16), 2), batch_norm),
    W("more_norm/batch_backward_small", lambda: with_grad(*channels(r(32, 128, 16, 16), 3)), batch_norm_backward),
    W("more_norm/frozen_nhwc", lambda: channels(nhwc(256, 256, 56, 56), 4), F.batch_norm),
    W("more_norm/frozen_nchw", lambda: channels(r(64, 256, 56, 56), 4), F.batch_norm),
    W("more_norm/one_group", lambda: (r(1, 64, 1024, 1024, dtype=bf16),), lambda x: F.group_norm(x, 1)),
    W("more_norm/group_nhwc_32", lambda: channels(nhwc(64, 1280, 32, 32), 2), group_norm),
    W("more_norm/group_nchw_7", lambda: channels(r(512, 2048, 7, 7, dtype=bf16), 2), group_norm),
    W("more_norm/group_backward_7", lambda: with_grad(*channels(r(256, 2048, 7, 7), 1), r(256, 32), r(256, 32).abs()), group_norm_backward),
    W("more_norm/instance_tiny_planes", lambda: (r(1024, 2048, 6, 6, dtype=bf16),), F.instance_norm),
]

# And at the edges of the windows' planner. The floor of a "step" counts only its input and its gradient.
WORKLOADS += [
    W("more_window/trilinear_x2", lambda: (r(2, 32, 64, 64, 64, dtype=f16),), lambda x: F.interpolate(x, scale_factor=2, mode="trilinear")),
    W("more_window/trilinear_backward_x2", lambda: (r(2, 32, 128, 128, 128),), lambda g: aten.upsample_trilinear3d_backward(g, [128] * 3, [2, 32, 64, 64, 64], False)),
    W("more_window/max_pool_3d", lambda: (r(4, 32, 96, 96, 96, dtype=f16),), lambda x: F.max_pool3d(x, 2)),
    W("more_window/max_pool_step", lambda: (r(64, 64, 112, 112),), backward_of(lambda x: F.max_pool2d(x, 3, 2, 1))),
    W("more_window/max_pool_13_nhwc", lambda: (nhwc(64, 512, 20, 20),), lambda x: F.max_pool2d(x, 13, 1, 6)),
    W("more_window/max_pool_5", lambda: (r(64, 512, 20, 20, dtype=f16),), lambda x: F.max_pool2d(x, 5, 1, 2)),
    W("more_window/global_max_pool", lambda: (r(64, 256, 56, 56),), lambda x: F.adaptive_max_pool2d(x, 1)),
    W("more_window/avg_pool_tiny_planes", lambda: (r(512, 2048, 7, 7, dtype=bf16),), lambda x: F.avg_pool2d(x, 3, 1, 1)),
    W("more_window/avg_pool_7_of_7", lambda: (r(512, 2048, 7, 7),), lambda x: F.avg_pool2d(x, 7)),
    W("more_window/avg_pool_31", lambda: (r(32, 8, 352, 352),), lambda x: F.avg_pool2d(x, 31, 1, 15)),
    W("more_window/avg_pool_long_line", lambda: (r(16, 2, M),), lambda x: F.avg_pool1d(x, 4, 2, 2)),
    W("more_window/adaptive_avg_pool_6_step", lambda: (r(8, 2048, 60, 60),), backward_of(lambda x: F.adaptive_avg_pool2d(x, 6))),
    W("more_window/bilinear_3_channels_nhwc", lambda: (nhwc(32, 3, 720, 1280, dtype=torch.float32),), lambda x: F.interpolate(x, (512, 910), mode="bilinear")),
    W("more_window/bilinear_backward_to_1", lambda: (r(16, 256, 64, 64),), bilinear_backward(1)),
    W("more_window/bicubic_x2", lambda: (r(16, 3, 720, 1280),), lambda x: F.interpolate(x, scale_factor=2, mode="bicubic")),
    W("more_window/antialias_step", lambda: (r(16, 3, 1024, 1024),), backward_of(lambda x: F.interpolate(x, 224, mode="bicubic", antialias=True))),
    W("more_window/nearest_backward_x2", lambda: (r(8, 256, 256, 256, dtype=bf16),), lambda g: aten.upsample_nearest2d_backward(g, [256, 256], [8, 256, 128, 128])),
    W("more_window/reflect_pad_step", lambda: (r(16, 64, 256, 256),), backward_of(lambda x: F.pad(x, (3, 3, 3, 3), "reflect"))),
    W("more_window/replicate_pad_nhwc", lambda: (nhwc(16, 128, 256, 256),), lambda x: F.pad(x, (1, 1, 1, 1), "replicate")),
    W("more_window/small", lambda: (r(8, 64, 32, 32),), lambda x: F.interpolate(x, scale_factor=2, mode="bilinear")),
]
