import pytest
import torch
from expecttest import assert_expected_inline
from helpers import DEVICE, assert_same, paths_taken, rand, run_python

import triton_ops
from triton_ops import flags


def test_assignment():
    flags.force_int64_index = True
    triton_ops.neg(rand(3))
    flags.force_int64_index = False
    triton_ops.neg(rand(3))
    assert paths_taken() == {"dense, 64-bit", "dense, 32-bit"}


def test_override_nests_and_survives_errors():
    with flags.override(force_int64_index=True):
        with pytest.raises(KeyError), flags.override(force_int64_index=False, allow_fallback=True):
            assert not flags.force_int64_index and flags.allow_fallback
            raise KeyError
        assert flags.force_int64_index and not flags.allow_fallback
    assert not flags.force_int64_index


def test_wrong_names_and_values():
    with pytest.raises(AttributeError) as raised:
        flags.use_strides = True
    assert_expected_inline(
        str(raised.value),
        """triton_ops has no flag 'use_strides'; the flags are allow_fallback, force_int64_index, use_stride_compute_kernel""",
    )
    with pytest.raises(AttributeError, match="has no flag"):
        _ = flags.use_strides
    with pytest.raises(TypeError, match="must be True or False, not 'off'"):
        flags.allow_fallback = "off"
    with (
        pytest.raises(AttributeError, match="has no flag"),
        flags.override(force_int64_index=True, typo=True),
    ):
        pass
    assert not flags.force_int64_index


@pytest.mark.parametrize(
    ("text", "value"),
    [("1", True), ("TRUE", True), ("On", True), ("0", False), ("false", False), (" OFF ", False)],
)
def test_environment_values(monkeypatch, text, value):
    flags.force_int64_index = not value
    monkeypatch.setenv("FLAGS_force_int64_index", text)
    monkeypatch.setenv("FLAGS_use_stride_kernel", "another library's")
    flags._read_environment()
    assert flags.force_int64_index is value


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("allow_fallback", "maybe", "must be one of 1, true"),
        ("allow_fallbacks", "1", "did you mean FLAGS_allow_fallback"),
        ("ALLOW_FALLBACK", "1", "did you mean FLAGS_allow_fallback"),
    ],
)
def test_wrong_environment(monkeypatch, name, text, message):
    monkeypatch.setenv(f"FLAGS_{name}", text)
    with pytest.raises(ValueError, match=message):
        flags._read_environment()


def test_defaults_and_environment_on_import():
    show = "from triton_ops import flags as f; print(f.use_stride_compute_kernel, f.force_int64_index, f.allow_fallback)"
    assert run_python("-c", show, FLAGS_allow_fallback="Off").stdout == "True False False\n"


def test_safe_path_reads_and_writes_contiguous_memory_only():
    a, b, out = rand(40, 50).t(), rand(50, 80)[:, ::2], rand(40, 50).t()
    with flags.override(use_stride_compute_kernel=False):
        assert triton_ops.add(a, b).is_contiguous()
        assert_same(triton_ops.add(a, b, out=out), a + b)
    assert paths_taken() == {"dense, 32-bit", "use_stride_compute_kernel is off"}


def test_safe_path_keeps_the_layout_of_a_given_output():
    x = torch.ones(3, 4, device=DEVICE).t()
    with flags.override(use_stride_compute_kernel=False):
        assert triton_ops.add_(x, 1).stride() == (1, 4)
    assert (x == 2).all()
