"""What the compiler makes of the kernels, and how many variants there are."""

import json
import re

import pytest
import torch
from helpers import run_python
from launches import bf16, f32, launch_of, meta

TARGETS = {"sm80": ["cuda", 80, 32], "sm90": ["cuda", 90, 32], "gfx942": ["hip", "gfx942", 64]}


@pytest.mark.parametrize("target", TARGETS)
def test_ahead_of_time(target):
    done = run_python("tests/launches.py", json.dumps(TARGETS[target]), TRITON_INTERPRET=None)
    assert done.returncode == 0, done.stderr
    built = json.loads(done.stdout)

    def count(name, pattern):
        return sum(bool(re.search(pattern, instruction)) for instruction in built[name]["instructions"])

    wide_load, wide_store = r"ld\.global.*v4\.b32|load_dwordx4", r"st\.global.*v4\.b32|store_dwordx4"
    for name in ("dense", "dense_64", "rows", "rows_64", "tiled", "tiled_64"):
        assert count(name, wide_load) == 4 or (target == "gfx942" and count(name, wide_load)), name
        assert count(name, wide_store), name
    assert count("odd", wide_load), "the dense operand beside an awkward one"
    assert count("copy", wide_load) == count("copy", wide_store), "copy_ must not read its target"

    for name, build in built.items():
        assert not count(name, r"^(div|rem)\.[su]64"), name
        if not name.endswith("_64"):
            assert not [op for op, kind in build["ir"] if kind == "i64" and re.search("div|rem|mul", op)], (
                name
            )
    assert ["arith.mulf", "f64"] in built["double_number"]["ir"]
    assert not count("double_number", r"cvt.*f32"), "a number must not pass through fp32"
    if target != "gfx942":
        assert not count("narrow", r"shared|shfl"), "channels are regrouped in registers"
        assert count("div_None", r"div\.rn\.f32") and not count("div_floor", r"div\.rn\.ftz")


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
    "symmetrise": lambda n, t: launch_of("add", meta(4, n, n, dtype=t), meta(4, n, n, dtype=t).mT),
    "mixed_orders": lambda n, t: launch_of("add", meta(4, n, 96, dtype=t), meta(4, 96, n, dtype=t).mT),
}


@pytest.mark.parametrize("dtype", [f32, bf16], ids=str)
@pytest.mark.parametrize("site", CALL_SITES)
def test_500_sequence_lengths_need_few_variants(site, dtype):
    assert len({CALL_SITES[site](length, dtype).variant for length in range(1, 501)}) <= 8
