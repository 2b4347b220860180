"""The kernels that test_ahead_of_time.py builds. As a script: FAMILY TARGET=PATTERN..., which prints their facts.

Each family yields names and plans. The launches of a plan with several are named name_0, name_1 and so on.
"""

import dataclasses
import gc
import importlib
import json
import re
import sys

import torch
from frame_stack import in_one_chunk
from launches import bf16, build, f32, f64, launch_of, launches_of, list_plan, meta, u8

import registry
import triton_ops
from triton_ops import dtypes
from triton_ops.kernels.common import blocks
from triton_ops.kernels.indexing import compaction
from triton_ops.kernels.pointwise import plan as pointwise_plan
from triton_ops.kernels.pointwise.expression import Expression, triton_types
from triton_ops.library.op import spec_of
from triton_ops.library.register import OVERLOADS, REGISTERED
from triton_ops.ops.pointwise.base.arguments import slot_for

TARGETS = {
    "sm75": ["cuda", 75, 32],
    "sm80": ["cuda", 80, 32],
    "sm90": ["cuda", 90, 32],
    "gfx942": ["hip", "gfx942", 64],
}


def pointwise():
    """Every kernel at both index widths, and every scalar function."""
    layouts = {
        "dense": (meta(5001, dtype=bf16), meta(5001, dtype=bf16)),
        "rows": (meta(9, 5, 64), meta(9, 1, 64)),
        "odd": (meta(9, 5, 7, dtype=bf16), meta(5, 1, dtype=bf16)),
        "tiled": (meta(3, 128, 256, dtype=bf16), meta(3, 256, 128, dtype=bf16).mT),
        "tiled_odd": (meta(3, 67, 131), meta(3, 131, 67, dtype=u8).mT),
        "narrow": (meta(2, 3, 800, dtype=u8), meta(2, 800, 3, dtype=u8).mT),
    }
    for name, operands in layouts.items():
        yield name, launch_of("add", *operands)
        with triton_ops.flags.override(force_int64_index=True):
            yield f"{name}_64", launch_of("add", *operands)
    yield "one_element", launch_of("sub", meta(1, dtype=torch.int8), 1)
    yield "double_number", launch_of("mul", meta(100, dtype=f64), 0.1)
    yield "pack", launch_of("_pack", meta(100), meta(100))
    yield "copy", launch_of("_copy", meta(5001, dtype=f32), meta(5001, dtype=f32))
    yield "where", launch_of("where", meta(9, dtype=torch.bool), meta(9, dtype=bf16), 0.5)
    yield "to", launch_of("_to_copy", meta(9, dtype=f64), dtype=torch.bool)
    for mode in (None, "floor"):
        yield f"div_{mode}", launch_of("div", meta(9), meta(9), rounding_mode=mode)
    for name in ("rows", "tiled_odd", "narrow"):
        yield f"divisor_{name}", launch_of("floor_divide", *(x.to(u8) for x in layouts[name]))
    yield from ((name, launch_of(name, meta(9))) for name in ("sqrt", "rsqrt"))
    for dtype in (bf16, f64, torch.int8, torch.bool):
        yield f"functions_{dtypes.short_name(dtype)}_64", every_function(dtype)


def every_function(dtype):
    """All pointwise functions in one kernel of few elements, which builds far sooner than one for each."""
    steps, results = [], []
    for entry in registry.POINTWISE:
        if dtype in entry.dtypes and entry.name != "to":
            op = REGISTERED[entry.name].op
            params = {param.name: param.default for param in op.params} | entry.kwargs
            types = op.types(*entry.make_operands(lambda _, kind: meta(1, dtype=kind), dtype), **params)
            tensors_only, with_a_number = (0, 1, 0, 1), (0, 2, 2, 2)
            for picks in [tensors_only, with_a_number] if op.takes_scalars else [tensors_only]:
                scalars = (2,) * (len(types.inputs) - len(op.operands))  # a "Scalar" is never a tensor
                steps.append(op.step(picks[: len(op.operands)] + scalars, types, params, dtype == bf16))
                results.append(types.result)
    expression = Expression(tuple(steps), tuple(range(3, 3 + len(steps))), triton_types(results))
    specs = [spec_of(meta(1, dtype=each)) for each in (*results, dtype, dtype)]
    launch = pointwise_plan.plan(expression, [*specs, slot_for(2.5, 2, dtype, None)[0]])
    return dataclasses.replace(launch, args=(*launch.args[:-1], blocks.Blocks(32, 32)), warps=1)


def layout():
    yield "cat", launch_of("cat", [meta(64, 64), meta(64, 64)], dim=1).steps[0][0]
    yield "pad", launch_of("pad", meta(9, 64, 64, dtype=bf16), pad=[1, 1, 1, 1]).steps[0][0]
    yield "stack", launch_of("stack", [meta(99, dtype=torch.bool)] * 2, dim=1).steps[0][0]
    yield "flip", launch_of("flip", meta(64, 64, dtype=bf16), dims=[1]).steps[0][0]


def scan():
    yield "cumsum", launch_of("cumsum", meta(10**8), dim=0)
    yield (
        "ragged",
        launch_of("cumprod", meta(10**6 + 1, dtype=bf16), dim=0, reverse=True, exclusive=True),
    )
    yield "columns", launch_of("linear_recurrence", meta(9, 4000, 64), meta(9, 4000, 64), dim=1)
    for name, count in (("_recurrence_gradients", 3), ("_logcumsumexp_gradient", 2)):
        yield name, launches_of(launch_of(name, *[meta(999, 64, dtype=bf16)] * count, dim=1))[1]
    halves, summed = [meta(999, 64, dtype=bf16)] * 3, {"packs": [True, False], "of_a_dtype": f32}
    yield "packing", launches_of(launch_of("_recurrence_gradients", *halves, dim=1, **summed))[1]
    yield "narrow", launch_of("cummin", meta(10**5, 3, dtype=u8), dim=0)
    yield "transposed", launch_of("logcumsumexp", meta(300, 70, dtype=f64).t(), dim=1)
    yield "flattened", launch_of("cumsum", meta(5, 2).t(), dim=None)
    yield "flattened_64", launch_of("cummax", meta(2**16, 2**16 + 8)[:, 8:], dim=None)


def reduce():
    """Every reducer, and every way to read."""
    yield "norm", launch_of("vector_norm", meta(10**8, dtype=bf16))
    yield "norm_double", launch_of("vector_norm", meta(9999, 4096, dtype=f64), ord=2.3, dim=[1])
    yield "norm_peeled", launch_of("vector_norm", meta(9999, 301), ord=-1.5, dim=[1])
    yield "sum_columns", launch_of("sum", meta(40000, 256, dtype=bf16), dim=[0])
    yield "sum_small_planes", launch_of("sum", meta(256, 384, 14, 14, dtype=bf16), dim=[0, 2, 3])
    yield "mean_channels_64", launch_of("mean", meta(2**11, 2**10, 2**11), dim=[0, 2])
    yield "max_rows", launch_of("max.dim", meta(9999, 128, dtype=u8), dim=1)
    yield "packed_sum", launch_of("_packed_sum", meta(9999, 256, dtype=bf16), dim=[0])
    yield "var_rows", launch_of("var", meta(9999, 4096, dtype=bf16), dim=[1])
    yield "std_columns", launch_of("std_mean", meta(40000, 64), dim=[0])
    yield "prod_narrow", launch_of("prod", meta(9999, 3), dim=[1])
    yield "any_columns", launch_of("any", meta(9, 4096, dtype=torch.bool), dim=[0])
    yield "logsumexp", launch_of("logsumexp", meta(9999, 16), dim=[1])
    yield "argmax_transposed", launch_of("argmax", meta(64, 24, dtype=bf16).t())
    yield "list", list_plan([meta(5000, 64, dtype=bf16)[:, :32]])
    options = {"power": 1.3, "odd": True, "linear": False}
    yield "norm_derivative_double", launch_of("_norm_slope", *[meta(9, dtype=f64)] * 3, **options)


def _normalizing_plans():
    x, stats, everything = meta(999, 768, dtype=bf16), meta(999, 1), {"rank": 1, "wanted": [True] * 3}
    yield "softmax_split", launch_of("softmax", meta(9, 128256, dtype=bf16), dim=1)
    yield (
        "log_softmax_columns",
        launch_of("_log_softmax_backward", *[meta(64, 640)] * 2, dim=0, input_dtype=f32),
    )
    for name in ("softmax", "log_softmax"):
        yield f"{name}_gradient", launch_of(f"_{name}_gradient", x, x, stats, stats, dim=1)
    yield "layer", launch_of("_layer_norm", x, x[0], x[0], rank=1, eps=1e-5)
    yield "layer_backward", launch_of("_layer_norm_backward", x, x, stats, stats, x[0], **everything)
    x, stats = meta(9, 96, 49, dtype=bf16).mT, meta(9, 49, 1)
    yield "layer_columns", launch_of("_layer_norm_backward", x, x, stats, stats, None, **everything)
    yield "rms_walked", launch_of("_rms_norm", meta(2, 10**6 + 1, dtype=f64), None, rank=1, eps=1e-5)
    yield "walked_columns", launch_of("_rms_norm", meta(38400, 6345, dtype=bf16).t(), None, rank=1, eps=1e-5)
    yield "gradient_split", launch_of("_softmax_backward", *[meta(9, 128256)] * 2, dim=1, input_dtype=f32)


def normalize():
    """Every normalizer, and every way to read. Any later launch of a plan is a reduction."""
    return ((name, launches_of(plan)[0]) for name, plan in _normalizing_plans())


def channels():
    """The kernels that are particular to batch, group and instance norm."""
    planes, last = meta(64, 96, 48, 48, dtype=bf16), meta(64, 48, 48, 96, dtype=bf16).movedim(3, 1)
    c, groups, both = meta(96), meta(64, 32), {"wanted": [True] * 3, "activation": "silu"}
    yield "batch", launch_of("_batch_norm", last, c, c, c, c, None, None, eps=1e-5)
    yield "frozen", launch_of("_batch_norm", planes, c, c, None, None, c, c, eps=1e-5, activation="gelu")
    yield "group", launch_of("_group_norm", meta(8, 96, 16, 16, dtype=bf16), c, c, groups=32, eps=1e-5)
    yield "batch_backward", launch_of("_channel_norm_backward", last, last, *[c] * 4, over_batch=True, **both)
    operands = planes, planes, groups, groups, c, c
    plan = launch_of("_channel_norm_backward", *operands, groups=32, over_batch=False, **both)
    yield "group_backward", launches_of(plan)[0]


def indexing():
    index = meta(99, 64, dtype=torch.int64)
    yield "gather", launch_of("gather", meta(99, 640), index, dim=1)
    yield "index_select", launch_of("index_select", meta(999, 64, dtype=bf16), index[:, 0], dim=0)
    yield "topk_rounds", launch_of("topk", meta(999, 256, dtype=bf16), k=8)
    yield "topk_shorts", launch_of("topk", meta(99, 80, dtype=torch.int16), k=1)
    yield "topk_walk", launch_of("topk", meta(99, 2**18), k=2, dim=0)
    yield "topk_chunks", launch_of("topk", meta(9, 128256), k=50)
    mask = spec_of(meta(512, 512, dtype=torch.bool))
    yield "nonzero", compaction.plan("coordinates", mask, None, (512, 512), 132).move
    packing = compaction.plan("pack", mask, spec_of(meta(512, 512)), (512, 512), 132)
    yield "masked_select", packing.move
    yield "marks", launches_of(packing.mark)[0]


def scatter():
    """Atomics, and each way to read sorted terms."""
    index, halves = meta(9999, 64, dtype=torch.int64), meta(9999, 64, dtype=torch.float16)
    yield "add_rows", launch_of("index_add", meta(999, 64), index[:, 0], meta(9999, 64), dim=0).steps[1][0]
    yield "add_elements", launch_of("scatter_add", halves, index, halves, dim=1).steps[1][0]
    doubles, rows = halves.double(), index[:, :1].expand(-1, 64)
    yield "amin", launch_of("scatter_reduce", doubles, index, doubles, dim=1, reduce="amin").steps[1][0]
    params = {"num_weights": 999, "padding_idx": -1, "scale_grad_by_freq": True}
    yield "embedding", launch_of("_embedding_backward", halves.bfloat16(), index[:, 0], **params)
    few, columns = halves[:50].char(), halves[:50].t().contiguous().t()
    yield (
        "bytes",
        launch_of("scatter_reduce", halves.char(), rows[:50], few, dim=0, reduce="prod").steps[-1][0],
    )
    yield (
        "planes",
        launch_of("scatter_reduce", halves[:50], rows[:50], columns, dim=0, reduce="prod").steps[-1][0],
    )
    yield "histogram", launch_of("_histogram", index[:, 0], None, size=9).steps[1][0]
    yield "owners_64", launch_of("_segment_owners", None, index, size=99)
    yield "in_order", launch_of("segment_reduce", meta(200), None, index[0], reduce="max").steps[1][0]


def window():
    yield "unfold", launch_of("unfold", meta(2, 3, 8, 8), kernel_size=3, padding=1)
    yield "fold", launch_of("fold", meta(2, 27, 64), output_size=8, kernel_size=3, padding=1)
    planes, pixels = meta(64, 64, 64, 64), meta(64, 64, 64, 64, dtype=bf16).permute(0, 3, 1, 2)
    window = {"kernel_size": [3, 3], "stride": [2, 2], "padding": [1, 1], "ceil_mode": False}
    yield "max_pool", launch_of("_max_pool_with_indices", pixels, dilation=[1, 1], **window)
    window["input_size"] = [128, 128]
    yield (
        "max_pool_backward",
        launch_of("_max_pool_backward", pixels, pixels.long(), dilation=[1, 1], **window),
    )
    yield "avg_pool_backward", launch_of("_avg_pool_backward", planes, count_include_pad=False, **window)
    yield "global_max_pool", launch_of("_adaptive_max_pool_with_indices", planes.double(), output_size=[1, 1])
    resizing = {"scale_factors": [0.0, 0.0], "align_corners": False, "antialias": False, "mode": "linear"}
    yield "bilinear", launch_of("_interpolate", planes, output_size=[128, 128], **resizing)
    resizing |= {"input_size": [32, 32], "output_size": [64, 64]}
    yield "bilinear_backward", launch_of("_interpolate_backward", pixels, **resizing)
    resizing |= {"input_size": [200, 200], "antialias": True, "mode": "cubic"}
    yield "antialias_backward", launch_of("_interpolate_backward", planes, **resizing)
    yield "reflect", launch_of("pad", meta(9, 99, dtype=u8), pad=[3, 3], mode="reflect")
    with triton_ops.flags.override(force_int64_index=True):
        yield (
            "circular_backward_64",
            launch_of("_pad_backward", meta(9, 99), input_size=[93], pad=[3, 3], mode="circular"),
        )


def loss():
    """Each way to read, and each option."""
    target, odd, pixels = meta(999, dtype=torch.int64), meta(999, 50257, dtype=bf16), meta(9, 21, 64, 64)
    labels, some = meta(9, 64, 64, dtype=torch.int64), meta(999, 2048, dtype=bf16)
    yield "peeled", launch_of("_cross_entropy", odd, target, None)
    yield (
        "peeled_gradient",
        launch_of("_cross_entropy_backward", odd, target, None, meta(), meta(dtype=f64), meta(3, 999)),
    )
    options = {"label_smoothing": 0.1, "reduction": "none"}
    yield "pixels", launch_of("_cross_entropy", pixels, labels, meta(21), **options)
    given = meta(999), meta(dtype=f64), meta(5, 999)
    options |= {"softcap": 30.0, "classes": 9999}
    yield "soft_gradient", launch_of("_cross_entropy_backward", some, some, some[0], *given, **options)
    yield "gathered", launch_of("_nll_loss", meta(999, 10, dtype=f64), target, None)


def sampling():
    seeds = meta(9, dtype=torch.int64)
    yield "top_p", launch_of("_sample", meta(9, 131072), seeds, None, None, meta(9), None, min_p=0.1)
    yield "top_k", launch_of("filter_logits", meta(9, 99, dtype=bf16), seeds, None, None)


def fused():
    """And users' rowwise ops."""
    x, stats, heads = (
        meta(999, 4096, dtype=bf16),
        meta(999, 1),
        meta(9, 99, 8, 128, dtype=bf16).transpose(1, 2),
    )
    yield "add_rms", launch_of("_add_rms_norm", x, x, x[0], rank=1, eps=1e-5)
    plan = launch_of("_add_layer_norm_backward", x, x, stats, stats, x[0], x, rank=1, wanted=[True] * 3)
    yield "add_layer_backward", launches_of(plan)[0]
    yield "swiglu", launch_of("swiglu", *x.float().chunk(2, 1))
    yield "geglu_gradients", launch_of("_gated_gradients", x, x, x, approximate="none")
    table = meta(99, 128, dtype=bf16)
    yield "rope", launch_of("rope", heads, table, table)
    yield "rope_interleaved", launch_of("_transposed_rope", heads, table, table, interleaved=True)
    yield "initial", launch_of("_linear_recurrence_from", x[0], x[0], meta(), dim=0, reverse=True)
    yield "rowwise", users_plan("capped_softmax", x, x.bool(), torch.tensor(9.0), -1, [2])
    gradient = x, x, x[0], torch.tensor(0.1), x, -1, [3], [True] * 3 + [False], [False, False, True, False]
    yield (
        "rowwise_of_one",
        users_plan("gated_rms_norm", x[:, :1], x[0, :1], x[:, :1], torch.tensor(0.1), -1, [3]),
    )
    yield "rowwise_gradient", launches_of(users_plan("gated_rms_norm_backward", *gradient))[0]


def users_plan(name, *values):
    importlib.import_module("custom_ops")
    op = OVERLOADS[f"tests.{name}.default"].op
    return op.plan(values, op.meta(values, ())).work


FAMILIES = {
    each.__name__: each
    for each in (
        pointwise,
        layout,
        scan,
        reduce,
        normalize,
        channels,
        indexing,
        scatter,
        window,
        fused,
        loss,
        sampling,
    )
}


def named_launches(family):
    for name, plan in FAMILIES[family]():
        launches = launches_of(plan)
        for turn, launch in enumerate(launches):
            yield f"{name}_{turn}" if len(launches) > 1 else name, launch


def build_all(family, target, pattern):
    torch.version.hip = "7.0" if TARGETS[target][0] == "hip" else None  # plans ask for it
    chosen = [(name, launch) for name, launch in named_launches(family) if re.search(pattern, name)]
    return {name: in_one_chunk(build, launch, TARGETS[target]) for name, launch in chosen}


if __name__ == "__main__":
    gc.disable()  # a tenth of the time, in a short life
    family, *requests = sys.argv[1:]
    patterns = dict(request.split("=") for request in requests)
    print(json.dumps({target: build_all(family, target, pattern) for target, pattern in patterns.items()}))
