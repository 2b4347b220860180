"""Plans calls on meta tensors, which needs no GPU. As a script, builds kernels ahead of time."""

import dataclasses
import json
import re
import sys

import torch
from triton.backends.compiler import GPUTarget

import registry
import triton_ops
from triton_ops import dtypes
from triton_ops.kernels.common import blocks
from triton_ops.kernels.indexing import compaction
from triton_ops.kernels.pointwise import plan as pointwise_plan
from triton_ops.kernels.pointwise.expression import Expression, triton_types
from triton_ops.kernels.reduce import multi_tensor, vector_norm as norm_reducers
from triton_ops.library.op import spec_of
from triton_ops.library.register import REGISTERED
from triton_ops.ops.pointwise.base.arguments import slot_for
from triton_ops.runtime.launch import Stages

f64, f32, bf16, u8 = torch.float64, torch.float32, torch.bfloat16, torch.uint8


def meta(*shape, dtype=f32):
    return torch.empty(shape, dtype=dtype, device="meta")


def launch_of(name, *operands, **params):
    op = REGISTERED[name].op
    if op.takes_list:
        operands = operands[0]
    values = (*operands, *(params.get(param.name, param.default) for param in op.params))
    return op.plan(values, op.meta(values, ())).launch


def launches_of(plan):
    return (
        [each for step, _ in plan.steps for each in launches_of(step)] if isinstance(plan, Stages) else [plan]
    )


def list_plan(tensors, p=2.0):
    specs = list(map(spec_of, (meta(), *tensors)))
    return multi_tensor.plan(norm_reducers.norm(f32, p), specs, num_sms=132)


def reductions():
    """Every reducer, and every way to read."""
    yield "norm", launch_of("vector_norm", meta(10**8, dtype=bf16))
    yield "norm_double", launch_of("vector_norm", meta(9999, 4096, dtype=f64), ord=2.3, dim=[1])
    yield "norm_peeled", launch_of("vector_norm", meta(9999, 301), ord=-1.5, dim=[1])
    yield "sum_columns", launch_of("sum", meta(40000, 256, dtype=bf16), dim=[0])
    yield "mean_channels_64", launch_of("mean", meta(2**11, 2**10, 2**11), dim=[0, 2])
    yield "max_rows", launch_of("max.dim", meta(9999, 128, dtype=u8), dim=1)
    yield "var_rows", launch_of("var", meta(9999, 4096, dtype=bf16), dim=[1])
    yield "std_columns", launch_of("std_mean", meta(40000, 64), dim=[0])
    yield "prod_narrow", launch_of("prod", meta(9999, 3), dim=[1])
    yield "any_columns", launch_of("any", meta(9, 4096, dtype=torch.bool), dim=[0])
    yield "logsumexp", launch_of("logsumexp", meta(9999, 16), dim=[1])
    yield "argmax_transposed", launch_of("argmax", meta(64, 24, dtype=bf16).t())


def selections():
    index = meta(99, 64, dtype=torch.int64)
    yield "gather", launch_of("gather", meta(99, 640), index, dim=1)
    yield "index_select", launch_of("index_select", meta(999, 64, dtype=bf16), index[:, 0], dim=0)
    yield (
        "index_add",
        launch_of(
            "index_add",
            meta(999, 64, dtype=torch.float16),
            index[:, 0],
            meta(99, 64, dtype=torch.float16),
            dim=0,
        ),
    )
    halves = meta(99, 64, dtype=torch.float16)
    yield "scatter_halves", launch_of("scatter_add", halves, index, halves, dim=1)
    table = meta(10**5, 64, dtype=bf16)
    yield "index_add_touched", launch_of("index_add", table, index[:, 0], table[:99], dim=0)
    yield "scatter_touched", launch_of("scatter_add", table.byte(), index, table[:99].byte(), dim=0)
    yield "unfold", launch_of("unfold", meta(2, 3, 8, 8), kernel_size=3, padding=1)
    yield "fold", launch_of("fold", meta(2, 27, 64), output_size=8, kernel_size=3, padding=1)
    yield "topk_rounds", launch_of("topk", meta(999, 256, dtype=bf16), k=8)
    yield "topk_shorts", launch_of("topk", meta(99, 80, dtype=torch.int16), k=1)
    yield "topk_walk", launch_of("topk", meta(99, 2**18), k=2, dim=0)
    yield "topk_chunks", launch_of("topk", meta(9, 128256), k=50)
    mask = spec_of(meta(512, 512, dtype=torch.bool))
    yield "nonzero", compaction.plan("coordinates", mask, None, (512, 512), 132).move
    packing = compaction.plan("pack", mask, spec_of(meta(512, 512)), (512, 512), 132)
    yield "masked_select", packing.move
    yield "marks", launches_of(packing.mark)[0]


def normalizations():
    """Every normalizer, and every way to read."""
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


def builds():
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
    yield "scan", launch_of("cumsum", meta(10**8), dim=0)
    yield (
        "scan_ragged",
        launch_of("cumprod", meta(10**6 + 1, dtype=bf16), dim=0, reverse=True, exclusive=True),
    )
    yield "scan_columns", launch_of("linear_recurrence", meta(9, 4000, 64), meta(9, 4000, 64), dim=1)
    for name, count in (("_recurrence_gradients", 3), ("_logcumsumexp_gradient", 2)):
        yield f"scan{name}", launches_of(launch_of(name, *[meta(999, 64, dtype=bf16)] * count, dim=1))[1]
    yield "scan_narrow", launch_of("cummin", meta(10**5, 3, dtype=u8), dim=0)
    yield "scan_transposed", launch_of("logcumsumexp", meta(300, 70, dtype=f64).t(), dim=1)
    yield "scan_flattened", launch_of("cumsum", meta(5, 2).t(), dim=None)
    yield "scan_flattened_64", launch_of("cummax", meta(2**16, 2**16 + 8)[:, 8:], dim=None)
    for name, plan in reductions():
        yield from zip([f"reduce_{name}", f"reduce_{name}_last"], launches_of(plan))
    listed = launches_of(list_plan([meta(5000, 64, dtype=bf16)[:, :32]]))
    yield from zip(["reduce_table", "reduce_list"], listed)
    for name, plan in selections():
        yield from ((f"select_{name}_{turn}", launch) for turn, launch in enumerate(launches_of(plan)))
    yield from ((f"normalize_{name}", launches_of(plan)[0]) for name, plan in normalizations())
    slope = {"power": 1.3, "odd": True, "linear": False}
    yield "norm_slope_double", launch_of("_norm_slope", *[meta(9, dtype=f64)] * 3, **slope)
    yield "one_element", launch_of("sub", meta(1, dtype=torch.int8), 1)
    yield "double_number", launch_of("mul", meta(100, dtype=f64), 0.1)
    yield "copy", launch_of("_copy", meta(5001, dtype=f32), meta(5001, dtype=f32))
    yield "where", launch_of("where", meta(9, dtype=torch.bool), meta(9, dtype=bf16), 0.5)
    yield "to", launch_of("_to_copy", meta(9, dtype=f64), dtype=torch.bool)
    for mode in (None, "floor"):
        yield f"div_{mode}", launch_of("div", meta(9), meta(9), rounding_mode=mode)
    for name in ("rows", "tiled_odd", "narrow"):
        yield f"divisor_{name}", launch_of("floor_divide", *(x.to(u8) for x in layouts[name]))
    yield "cat", launch_of("cat", [meta(64, 64), meta(64, 64)], dim=1).steps[0][0]
    yield "pad", launch_of("pad", meta(9, 64, 64, dtype=bf16), pad=[1, 1, 1, 1]).steps[0][0]
    yield "stack", launch_of("stack", [meta(99, dtype=torch.bool)] * 2, dim=1).steps[0][0]
    yield "flip", launch_of("flip", meta(64, 64, dtype=bf16), dims=[1]).steps[0][0]
    yield from ((name, launch_of(name, meta(9))) for name in ("sqrt", "rsqrt"))
    for dtype in (bf16, f64, torch.int8, torch.bool):
        yield f"functions_{dtypes.short_name(dtype)}_64", every_function(dtype)


def every_function(dtype):
    """All pointwise functions in one kernel of few elements, which builds far move_inward than one for each."""
    steps, results = [], []
    for entry in registry.POINTWISE:
        if dtype in entry.dtypes and entry.name != "to":
            op = REGISTERED[entry.name].op
            params = {param.name: param.default for param in op.params} | entry.kwargs
            types = op.types(*entry.make_operands(lambda _, kind: meta(1, dtype=kind), dtype), **params)
            for picks in ((0, 1, 0, 1), (0, 2, 2, 2))[: 1 + op.takes_scalars]:
                steps.append(op.step(picks[: len(types.inputs)], types, params, dtype == bf16))
                results.append(types.result)
    expression = Expression(tuple(steps), tuple(range(3, 3 + len(steps))), triton_types(results))
    specs = [spec_of(meta(1, dtype=each)) for each in (*results, dtype, dtype)]
    launch = pointwise_plan.plan(expression, [*specs, slot_for(2.5, dtype, None)[0]])
    return dataclasses.replace(launch, args=(*launch.args[:-1], blocks.Blocks(32, 32)), warps=1)


def build(launch, target):
    """The facts about the compiled kernel that tests look at."""
    compiled = launch.compile(GPUTarget(*target))
    asm = compiled.asm
    code = asm["ptx" if target[0] == "cuda" else "amdgcn"]
    return {
        "instructions": re.findall(r"^\s+(?:@!?%p\d+ )?([a-z][\w.:]+)", code, re.MULTILINE),
        "past_caches": re.findall(r"(load|store)_dwordx2 .* sc0 sc1", code),
        "literals": sorted(set(re.findall(r"\b0x\w{8}\b", code))),
        "ir": re.findall(r"\b(arith\.\w+)\b.*(i64|i32|f64)\b", asm["ttir"]),
        "signature": re.findall(r"%(\w+)[\w.]*: ([\w!.<>]+)", re.search(r"tt.func public.*", asm["ttir"])[0]),
        # Triton 3.6 turns the other elements of such a vector's padding into -1.
        "packs_a_sign": bool(re.search(r"mov\.u32 %\w+, 0xf{12}(8000|ff80);", code)),
        "has_bf16x2": ".bf16x2" in code,
        "has_fp32": "f32" in asm["ttir"],
        "asserts": "__assertfail" in code if target[0] == "cuda" else "tt.assert" in asm["ttir"],
        "grid_dims": sorted(set(re.findall(r"get_program_id (\w)", asm["ttir"]))),
        "pdl": getattr(compiled.metadata, "launch_pdl", False),
    }


if __name__ == "__main__":
    target, wanted = json.loads(sys.argv[1]), sys.argv[2]
    torch.version.hip = "7.0" if target[0] == "hip" else None  # plans ask for it
    print(json.dumps({name: build(launch, target) for name, launch in builds() if re.search(wanted, name)}))
