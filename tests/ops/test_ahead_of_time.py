"""What the compiler makes of each family's kernels, which kernel_list.py names. No GPU is needed."""

import functools
import re

import pytest
from helpers import compiler_output
from kernel_list import FAMILIES

SCRIPT = "tests/support/scripts/kernel_list.py"
WIDE_LOAD = r"ld\.global.*(v4\.b32|v2\.b64)|load_dwordx4"
WIDE_STORE = r"st\.global.*v4\.b32|store_dwordx4"

QUICKLY = {"TRITON_DISABLE_LINE_INFO": "1", "DISABLE_PTXAS_OPT": "1"}  # neither changes what tests look at
WHOLE_TARGETS = ["sm90", "gfx942"]
OLDER_TARGETS = ["sm80", "sm75"]
DIFFERS_ON_OLDER = {
    "pointwise": "^dense$|functions_bfloat16",
    "reduce": r"^norm_\d",
    "normalize": "gradient_split",
    "indexing": "",
    "scatter": "^a",
}
"""Older NVIDIA GPUs get the kernels with PTX of our own, atomics, early launches or bf16 arithmetic."""


class Kernels(dict):
    def count(self, name, pattern):
        return sum(bool(re.search(pattern, instruction)) for instruction in self[name]["instructions"])


@functools.cache
def build_family(family):
    """One process builds for all targets, since its start costs as much as ten kernels."""
    patterns = dict.fromkeys(WHOLE_TARGETS, "")
    if family in DIFFERS_ON_OLDER:
        patterns |= dict.fromkeys(OLDER_TARGETS, DIFFERS_ON_OLDER[family])
    built = compiler_output(SCRIPT, family, *map("=".join, patterns.items()), **QUICKLY)
    return {target: Kernels(kernels) for target, kernels in built.items()}


def cases(family, targets):
    group = pytest.mark.xdist_group(f"{family} kernels")
    return [pytest.param(family, target, marks=group) for target in targets]


def on(family, targets=WHOLE_TARGETS):
    return pytest.mark.parametrize(("family", "target"), cases(family, targets))


@pytest.fixture
def built(family, target):
    return build_family(family)[target]


@pytest.mark.parametrize(
    ("family", "target"),
    [case for family in FAMILIES for case in cases(family, WHOLE_TARGETS)]
    + [case for family in DIFFERS_ON_OLDER for case in cases(family, OLDER_TARGETS)],
)
def test_every_kernel_builds_without_needless_64_bit_arithmetic(family, built):
    assert built
    for name, kernel in built.items():
        assert not built.count(name, r"^(div|rem)\.[su]64"), name
        assert not kernel["packs_a_sign"], name
        # Places in a workspace or in a counted output always have 64 bits, as do sampling's keys and hash.
        if (
            "_64" not in name
            and family not in ("scan", "sampling")
            and name not in ("nonzero", "masked_select")
        ):
            assert not [op for op, kind in kernel["ir"] if kind == "i64" and re.search("div|rem|mul", op)], (
                name
            )


@on("pointwise")
def test_pointwise(built, target):
    for name in ("dense", "dense_64", "rows", "rows_64", "tiled", "tiled_64"):
        loads = built.count(name, WIDE_LOAD)
        assert loads == 4 or (target == "gfx942" and loads), name
        assert built.count(name, WIDE_STORE), name
    assert built.count("odd", WIDE_LOAD), "the dense operand beside an awkward one"
    assert built.count("copy", WIDE_LOAD) == built.count("copy", WIDE_STORE), "copy_ must not read its target"
    assert ["arith.mulf", "f64"] in built["double_number"]["ir"]
    assert not built.count("double_number", r"cvt.*f32"), "a number must not pass through fp32"
    assert all(built[f"divisor_{name}"]["asserts"] for name in ("rows", "tiled_odd", "narrow"))
    assert not built["div_floor"]["asserts"]
    assert built["dense"]["grid_dims"] == (["x", "y"] if target == "gfx942" else ["x"])
    if target == "gfx942":
        # The instruction takes a subnormal for 0, so those are scaled up, and their roots by 2**-16 or 2**12.
        assert "0x37800000" in built["sqrt"]["literals"] and "0x45800000" in built["rsqrt"]["literals"]
    else:
        assert not built.count("narrow", r"shared|shfl"), "channels are regrouped in registers"
        assert built.count("div_None", r"div\.rn\.f32") and not built.count("div_floor", r"div\.rn\.ftz")


@on("pointwise", OLDER_TARGETS)
def test_pointwise_on_older_gpus(built):
    assert built.keys() == {"dense", "functions_bfloat16_64"}
    assert built.count("dense", WIDE_LOAD) == 4 and built.count("dense", WIDE_STORE)


@on("scan")
def test_scan(built, target):
    for name in ("cumsum", "ragged", "columns", "flattened_64"):
        assert built.count(name, WIDE_LOAD) and built.count(name, WIDE_STORE), name
    if target == "gfx942":
        assert set(built["cumsum"]["past_caches"]) == {"load"}, "a cached line would be polled for ever"
    else:
        assert built.count("cumsum", r"ld\.volatile")


@on("reduce")
def test_reduce(built):
    for name in "norm_0 norm_double norm_peeled sum_columns_0 mean_channels_64_0 max_rows list_1".split():
        assert built.count(name, WIDE_LOAD), name
    assert ["word", "i64"] in built["norm_double"]["signature"], "p arrives as the bits of a double"
    assert built["norm_derivative_double"]["signature"][4][1] == "i64"
    assert not built["norm_double"]["has_fp32"] and not built["norm_derivative_double"]["has_fp32"]


@on("reduce", WHOLE_TARGETS + OLDER_TARGETS)
def test_the_last_launch_of_a_reduction_starts_early_on_sm90(built, target):
    assert built["norm_1"]["pdl"] == (target == "sm90")
    assert built.count("norm_1", r"griddepcontrol\.wait") == (1 if target == "sm90" else 0)


def test_a_launch_starts_early_only_if_its_kernel_waits():
    built = compiler_output(SCRIPT, "reduce", "sm90=^norm_1$", TRITON_OVERRIDE_ARCH="sm80")
    kernel = built["sm90"]["norm_1"]
    assert not kernel["pdl"] and "griddepcontrol.wait" not in kernel["instructions"]


@on("normalize")
def test_normalize(built, target):
    for name in ("softmax_split", "log_softmax_columns", "layer", "layer_backward"):
        assert built.count(name, WIDE_LOAD) and built.count(name, WIDE_STORE), name
    assert built.count("walked_columns", "") < 8000, "no thread holds a copy of the whole tile"
    if target == "gfx942":
        assert set(built["softmax_split"]["past_caches"]) == {"load", "store"}
    else:
        assert built.count("softmax_split", r"ld\.volatile")


@on("normalize", WHOLE_TARGETS + OLDER_TARGETS)
def test_a_split_row_prefetches_on_nvidia(built, target):
    assert built.count("gradient_split", "prefetch") == (0 if target == "gfx942" else 4)


@on("channels")
def test_channels(built, target):
    for name in ("batch_0", "batch_2", "frozen", "batch_backward_0", "batch_backward_2", "group_backward"):
        assert built.count(name, WIDE_LOAD), name
    assert [built[f"batch_{k}"]["pdl"] for k in range(4)] == [False, *[target == "sm90"] * 3]
    assert not any(built.count(name, "atom") for name in built)


@on("indexing", [*WHOLE_TARGETS, "sm80"])
def test_indexing(built):
    for name in ("index_select", "topk_rounds", "topk_walk", "topk_chunks_0", "marks"):
        assert built.count(name, WIDE_LOAD), name


@on("indexing", ["sm90", *OLDER_TARGETS])
def test_topk_compares_pairs_of_bf16_from_sm80_on(built, target):
    assert built["topk_rounds"]["has_bf16x2"] == (target != "sm75")


@on("loss")
def test_a_loss_reads_vectors_at_any_alignment_and_uses_no_atomics(built):
    assert all(built.count(name, WIDE_LOAD) for name in ("peeled_0", "peeled_gradient", "pixels"))
    assert built.count("peeled_gradient", WIDE_STORE) and not built.count("peeled_gradient", "atom")
    assert built["peeled_0"]["asserts"] and built["gathered"]["asserts"]


@on("scatter")
def test_sorted_scatters_read_vectors_and_use_no_atomics(built):
    sorting = [name for name in built if name.startswith("embedding")][1:]  # on AMD an assertion has atomics
    assert built.count(sorting[-1], WIDE_LOAD) and built.count(sorting[-1], WIDE_STORE)
    assert built.count("add_rows", "atom") and not any(built.count(name, "atom") for name in sorting)
