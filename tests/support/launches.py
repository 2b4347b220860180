"""Plans calls on meta tensors and builds their kernels, which needs no GPU."""

import re

import torch
from triton.backends.compiler import GPUTarget

from triton_ops.kernels.reduce import multi_tensor, vector_norm as norm_reducers
from triton_ops.library.op import spec_of
from triton_ops.library.register import REGISTERED
from triton_ops.runtime.launch import Stages
from triton_ops.runtime.variant import Variant

f64, f32, bf16, u8 = torch.float64, torch.float32, torch.bfloat16, torch.uint8


def meta(*shape, dtype=f32):
    return torch.empty(shape, dtype=dtype, device="meta")


def launch_of(name, *operands, **params):
    op = REGISTERED[name].op
    if op.takes_list:
        operands = operands[0]
    values = (*operands, *(params.get(param.name, param.default) for param in op.params))
    return op.plan(values, op.meta(values, ())).work


def launches_of(plan):
    return (
        [each for step, _ in plan.steps for each in launches_of(step)] if isinstance(plan, Stages) else [plan]
    )


def variant_of(launch):
    return Variant.of(launch, "test")


def list_plan(tensors, p=2.0):
    specs = list(map(spec_of, (meta(), *tensors)))
    return multi_tensor.plan(norm_reducers.norm(f32, p), specs, num_sms=132)


def build(launch, target):
    """The facts about the compiled kernel that tests look at."""
    compiled = variant_of(launch).compile(GPUTarget(*target))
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
