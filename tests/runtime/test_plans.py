"""Grids, workspaces and compiler settings of the plans, and how many variants there are."""

import itertools
import random
import re

import pytest
import torch
from helpers import ROOT, assert_same, compiler_output, run_python
from launches import bf16, f32, launch_of, launches_of, meta, variant_of

import triton_ops
from triton_ops._compat import language
from triton_ops._compat.launching import SHUFFLES_BYTES_WRONGLY
from triton_ops.runtime import grid

ASSERTING = """
import json, torch, triton, triton.language as tl, triton_ops
from launches import build, meta, variant_of
from triton_ops.library.register import OVERLOADS
from triton_ops.ops.pointwise.base.op import PointwiseOp

@triton_ops.pointwise("tests::positive")
@triton.jit
def positive(x):
    tl.device_assert(x > 0, "not positive")
    return x

op, values = OVERLOADS["tests.positive.default"].op, (meta(9), [])
launch = PointwiseOp.plan(op, values, op.meta(values, ())).work
triton.knobs.compilation.instrumentation_mode = "planted"
mode = variant_of(launch).compile(triton.backends.compiler.GPUTarget("cuda", 90, 32)).metadata.instrumentation_mode
print(json.dumps([build(launch, ["cuda", 90, 32])["asserts"], mode]))
"""


def test_tritons_debug_settings_reach_a_users_function(tmp_path):
    (script := tmp_path / "asserting.py").write_text(ASSERTING)
    assert compiler_output(script, TRITON_DEBUG="1") == [True, "planted"]


HUGE = """
import json, torch
from launches import build, f64, launch_of, launches_of, meta

n = 2**35
plans = [
    launch_of("add", meta(n, dtype=f64), 1.0),
    launch_of("gather", meta(9), meta(n, dtype=torch.int64), dim=0),
    launch_of("fold", meta(n // 64, 9, 64), output_size=8, kernel_size=3, padding=1),
    launch_of("topk", meta(n // 4, 4, dtype=f64), k=2),
    launch_of("softmax", meta(n // 16, 17), dim=1),
    launch_of("sum", meta(n, 3), dim=[1]),
    launch_of("cumsum", meta(n, 17), dim=1),
]
found = []
for flat in (launches_of(plan)[0] for plan in plans):
    launch = flat.in_rows()
    dims = build(launch, ["hip", "gfx942", 64])["grid_dims"]
    found.append([flat.programs, launch.programs, launch.rows, max(64, 32 * flat.warps), dims])
print(json.dumps(found))
"""


def test_huge_grids_stay_within_hips_limit():
    for programs, columns, rows, threads, dims in compiler_output("-c", HUGE):
        assert columns * threads < 2**32 <= programs * threads
        assert programs <= columns * rows < 2**31 and dims == ["x", "y"]


@pytest.mark.skipif(not language.INTERPRETING, reason="NVIDIA's kernels have a flat grid")
@pytest.mark.in_python
def test_a_grid_in_rows_does_each_programs_work_once(fresh_plans, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(grid, "ROW_THREADS", 512)
    index = torch.arange(5000) % 7
    flat = launches_of(launch_of("scatter_add", index[:7], index, index, dim=0))[-1]
    assert flat.in_rows().programs * flat.in_rows().rows > flat.programs
    assert_same(triton_ops.scatter_add(index[:7], 0, index, index), index[:7].scatter_add(0, index, index))
    assert_same(triton_ops.cumsum(index.repeat(9), 0), index.repeat(9).cumsum(0))


def test_kernels_take_their_number_from_the_grid():
    sources = (ROOT / "triton_ops").rglob("*.py")
    assert [path.name for path in sources if "tl.program_id" in path.read_text()] == ["grid.py"]


def contiguous(x):
    return launch_of("clone", x, memory_format=torch.contiguous_format)


CALL_SITES = {
    "residual": lambda n, t: launch_of("add", meta(4, n, 512, dtype=t), meta(4, n, 512, dtype=t)),
    "bias": lambda n, t: launch_of("add", meta(4, n, 512, dtype=t), meta(512, dtype=t)),
    "rope": lambda n, t: launch_of("mul", meta(4, n, 8, 64, dtype=t).transpose(1, 2), meta(n, 64, dtype=t)),
    "cache_slice": lambda n, t: launch_of("mul", meta(4, 8, 512, 64, dtype=t)[:, :, :n], 0.5),
    "attention_mask": lambda n, t: launch_of(
        "add", meta(4, 8, n, n, dtype=t), meta(512, 512, dtype=t)[:n, :n]
    ),
    "to_channels_first": lambda n, t: contiguous(meta(4, n, 512, dtype=t).mT),
    "from_channels_first": lambda n, t: contiguous(meta(4, 512, n, dtype=t).mT),
    "heads_first": lambda n, t: contiguous(meta(4, 8, 64, n, dtype=t).mT),
    "scan_rows": lambda n, t: launch_of("cumsum", meta(64, n, dtype=t), dim=1),
    "scan_columns": lambda n, t: launch_of("cumsum", meta(4, n, 512, dtype=t), dim=1),
    "symmetrize": lambda n, t: launch_of("add", meta(4, n, n, dtype=t), meta(4, n, n, dtype=t).mT),
    "mixed_orders": lambda n, t: launch_of("add", meta(4, n, 96, dtype=t), meta(4, 96, n, dtype=t).mT),
}


@pytest.mark.parametrize("dtype", [f32, bf16], ids=str)
@pytest.mark.parametrize("site", CALL_SITES)
def test_500_sequence_lengths_need_few_variants(site, dtype):
    assert len({variant_of(CALL_SITES[site](length, dtype)) for length in range(1, 501)}) <= 8


REDUCTION_SITES = {
    "rows": lambda n, t: launch_of("sum", meta(4096, n, dtype=t), dim=[1]),
    "hidden": lambda n, t: launch_of("vector_norm", meta(4, n, 512, dtype=t), dim=[2]),
    "bias": lambda n, t: launch_of("sum", meta(4, n, 512, dtype=t), dim=[0, 1]),
    "pool": lambda n, t: launch_of("mean", meta(4, n, 512, dtype=t), dim=[1]),
    "loss": lambda n, t: launch_of("mean", meta(4, n, 512, dtype=t)),
}


@pytest.mark.parametrize("dtype", [f32, bf16], ids=str)
@pytest.mark.parametrize("site", REDUCTION_SITES)
def test_500_sequence_lengths_need_few_reduction_variants(site, dtype):
    """From 2 on: a dim of length 1 is not reduced at all, which can be one more.

    Short rows have four more: their tiles are those for a huge batch, as their bits must be the same in any.
    """
    plans = [REDUCTION_SITES[site](length, dtype) for length in range(2, 502)]
    assert len({variant_of(launch) for plan in plans for launch in launches_of(plan)}) <= (
        12 if site == "rows" else 8
    )


def test_a_new_p_is_no_new_variant():
    orders = [2.3, 3.0, 4.0, 0.5, 1e-3, 1e9, -1.0, -2.0, -0.3]
    assert len({variant_of(launch_of("vector_norm", meta(64, 512), ord=p, dim=[1])) for p in orders}) == 1


SHAPES = [
    (1, 2**33, 1),
    (4, 2**24, 1),
    (2**22, 3, 1),
    (1, 2**19, 64),
    (1, 2**22, 2),
    (1, 8192, 8192),
    (3, 700, 4096),
    (1, 80001, 25001),
]


@pytest.mark.parametrize("op", ["sum", "vector_norm", "max.dim", "var_mean"])
def test_reductions_fill_the_gpu_with_little_scratch(op):
    types = [bf16, f32, torch.float64, *[torch.int8] * (op in ("sum", "max.dim"))]
    for shape, dtype in itertools.product(SHAPES, types):
        plan = launch_of(op, x := meta(*shape, dtype=dtype), dim=1)
        scratch = sum(size * kind.itemsize for size, kind in getattr(plan, "temporaries", ()))
        assert scratch <= max(0.01 * x.nbytes, 2**21), (shape, dtype)
        assert launches_of(plan)[0].programs >= 2 * 132, (shape, dtype)


def test_no_kernel_reads_a_global_constexpr():
    """See triton_ops/kernels/__init__.py."""
    sources = [path.read_text() for path in (ROOT / "triton_ops").rglob("*.py")]
    assert sources and not any(re.search(r"^\w+.* = tl\.constexpr\(", text, re.MULTILINE) for text in sources)


LINES = [(1, n, 1) for n in (9000, 2 * 10**5, 2**33)] + [
    (4, 2**24, 1),
    (2**22, 16, 1),
    (1, 2**19, 64),
    (1, 2**22, 2),
]
LINES += [(1, 8192, 8192), (1024, 256, 256), (3, 700, 4096), (1, 3, 2**24), (64, 128256, 1), (1, 10**6, 24)]


@pytest.mark.parametrize("op", ["cumsum", "cumprod", "cummax", "logcumsumexp"])
def test_scans_fill_the_gpu_with_little_scratch(op):
    for shape, dtype in itertools.product(LINES, [torch.bool, bf16, f32, torch.float64]):
        if (op, dtype) != ("logcumsumexp", torch.bool):
            launch = launch_of(op, x := meta(*shape, dtype=dtype), dim=1)
            assert 8 * launch.scratch_words <= 0.02 * x.nbytes, (shape, dtype)
            assert launch.programs >= min(4 * 132, x.numel() // 2**15), (shape, dtype)


ONE_WARP = """
from launches import launch_of, meta, u8, variant_of
from triton.backends.compiler import GPUTarget
from triton_ops.kernels.scan import plan as scan_plan
scan_plan.WARPS, scan_plan.THREAD_ELEMENTS, scan_plan.SCRATCH_PERCENT = 1, 8, 10000
variant_of(launch_of("cummin", meta(2, 80000, 8, dtype=u8), dim=1)).compile(GPUTarget("cuda", 90, 32))
"""


def test_a_kernel_that_triton_would_miscompile_is_refused():
    """With 3.6 this one stores element 1 of each segment in the place of element 2."""
    done = run_python("-c", ONE_WARP, TRITON_INTERPRET=None)
    assert "may miscompile" in done.stderr if SHUFFLES_BYTES_WRONGLY else done.returncode == 0


@pytest.mark.parametrize(("op", "most"), [("softmax", 19), ("topk", 43)])
def test_rows_of_any_length_and_number_need_few_variants(op, most):
    rng, params = random.Random(0), {"k": 50} if op == "topk" else {}
    shapes = [(int(2 ** rng.uniform(0, 14)), int(2 ** rng.uniform(6, 17))) for _ in range(1500)]
    plans = [launch_of(op, meta(*shape), dim=1, **params) for shape in shapes]
    assert len({variant_of(launch) for plan in plans for launch in launches_of(plan)}) <= most
