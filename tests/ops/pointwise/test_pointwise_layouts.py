"""Every op on generated layouts, and every kernel path on chosen ones."""

import pytest
import torch
from helpers import assert_matches, assert_same, each_of_engine_sample, operands_for, paths_taken, rand
from hypothesis import given, settings, strategies as st
from layouts import GUARD, View, shapes, views

import triton_ops
from triton_ops import dtypes, flags
from triton_ops.testing.compare import in_float64, value_mismatch

f64, f32, bf16, u8 = torch.float64, torch.float32, torch.bfloat16, torch.uint8


def draw_operands(data, entry, shape, dtype):
    return operands_for(entry, lambda _, dtype: data.draw(views(shape)).random(dtype), dtype)


@each_of_engine_sample()
@settings(max_examples=15)
@given(data=st.data(), shape=shapes())
def test_new_output(entry, path_flags, data, shape):
    operands = draw_operands(data, entry, shape, data.draw(st.sampled_from(entry.dtypes)))
    assert_matches(entry.ours, entry.eager, *operands, **entry.kwargs)


def assert_writes_only(view, dtype, write, reference, operands, kwargs):
    """`write(target)` must give `reference(*operands)` in `view`, and leave the rest of its buffer alone."""
    buffer = rand(view.end + 2 * GUARD, dtype=dtype)
    expected = buffer.clone()
    operands = [view.within(buffer).clone() if operand is None else operand for operand in operands]
    target = view.within(buffer)
    assert write(target) is target
    eager = reference(*operands, **kwargs).to(dtype).expand(view.shape)
    problem = value_mismatch(
        target, eager, lambda: in_float64(reference, operands, kwargs).expand(view.shape)
    )
    assert problem is None, problem
    view.within(expected).copy_(target)
    assert_same(buffer, expected)


@each_of_engine_sample(lambda entry: entry.has_out)
@settings(max_examples=6)
@given(data=st.data(), shape=shapes())
def test_out(entry, path_flags, data, shape):
    operands = draw_operands(data, entry, shape, data.draw(st.sampled_from(entry.dtypes)))
    eager = entry.eager(*operands, **entry.kwargs)
    view = data.draw(views(tuple(eager.shape), broadcast=False))

    def write(out):
        return entry.ours(*operands, out=out, **entry.kwargs)

    assert_writes_only(view, eager.dtype, write, entry.eager, operands, entry.kwargs)


@each_of_engine_sample(lambda entry: entry.has_in_place)
@settings(max_examples=6)
@given(data=st.data(), shape=shapes(), dtype=st.sampled_from(dtypes.FLOATS))
def test_in_place(entry, path_flags, data, shape, dtype):
    others = draw_operands(data, entry, shape, dtype)[1:]

    def write(target):
        return entry.ours_in_place(target, *others, **entry.kwargs)

    view = data.draw(views(shape, broadcast=False))
    assert_writes_only(view, dtype, write, entry.eager, [None, *others], entry.kwargs)


@settings(max_examples=60)
@given(
    data=st.data(),
    shape=shapes(),
    source=st.sampled_from(dtypes.SUPPORTED),
    target=st.sampled_from([u8, bf16, f32]),
)
def test_copy(path_flags, data, shape, source, target):
    src = data.draw(views(shape)).random(source)
    view = data.draw(views(shape, broadcast=False))
    assert_writes_only(view, target, lambda out: triton_ops.copy_(out, src), lambda x: x, [src], {})


def dense(*shape, order=None, offset=0):
    """`order` lists the dims from slowest to fastest."""
    return View(
        shape, torch.empty_permuted(shape, order or tuple(range(len(shape))), device="meta").stride(), offset
    )


PATHS = {
    "dense": ("dense", dense(3, 2900), dense(3, 2900)),
    "dense_unaligned": ("dense", dense(8700, offset=1), dense(8700, offset=3)),
    "bias": ("flat", dense(140, 64), dense(64)),
    "odd_channel_scale": ("flat", dense(9, 20, 7, 7), dense(20, 1, 1)),
    "windows": ("flat", dense(2, 3, 2, 3, 64), dense(2, 3, 2, 3, 64, order=(0, 2, 1, 3, 4))),
    "short_columns": ("flat", dense(400, 12), dense(400, 12, order=(1, 0))),
    "small_matrices": ("flat", dense(9, 12, 36), dense(9, 12, 36, order=(0, 2, 1))),
    "transposed": ("tiled", dense(2, 80, 144), dense(2, 80, 144, order=(0, 2, 1))),
    "transposed_odd": ("tiled", dense(67, 131), dense(67, 131, order=(1, 0), offset=1)),
    "transposed_stepped": ("tiled", View((40, 70), (150, 2), 0), View((40, 70), (2, 90), 0)),
    "reversed": ("tiled", dense(9, 8, 7, 8), dense(9, 8, 7, 8, order=(3, 2, 1, 0))),
    "reversed_long": ("tiled", dense(16, 5, 4, 16), dense(16, 5, 4, 16, order=(3, 2, 1, 0))),
    "shared_pair": ("tiled", dense(40, 50, 2), dense(40, 50, 2, order=(1, 0, 2))),
    "twelve_rows": ("tiled", dense(3, 12, 100), dense(3, 12, 100, order=(0, 2, 1))),
    "thirty_rows": ("tiled", dense(2, 30, 96), dense(2, 30, 96, order=(0, 2, 1))),
    "three_of_four_channels": ("tiled", dense(3, 1104), View((3, 1104), (1, 4), 0)),
    "scattered_row": ("tiled", dense(70, 80), View((80,), (70,), 0)),
    "two_channels": ("narrow", dense(2, 2, 600), dense(2, 2, 600, order=(0, 2, 1))),
    "three_channels": ("narrow", dense(3, 3, 400), dense(3, 3, 400, order=(0, 2, 1))),
    "four_channels_unaligned": ("narrow", dense(4, 1032, offset=1), dense(4, 1032, order=(1, 0), offset=1)),
}


@pytest.mark.parametrize("bits", [32, 64])
@pytest.mark.parametrize("dtype", [u8, bf16, f64], ids=dtypes.short_name)
@pytest.mark.parametrize("name", PATHS)
def test_path(name, dtype, bits):
    path, target, source = PATHS[name]
    other = source.random(dtype)
    with flags.override(force_int64_index=bits == 64):
        assert_writes_only(target, dtype, lambda x: triton_ops.add_(x, other), torch.add, [None, other], {})
    assert paths_taken() == {f"{path}, {bits}-bit"}


@pytest.mark.parametrize("channels", [2, 3, 4])
def test_packing_bytes(channels):
    planes = rand(2, channels, 520, dtype=u8).transpose(1, 2)
    assert_matches(triton_ops.clone, torch.clone, planes, memory_format=torch.contiguous_format)
    assert paths_taken() == {"narrow, 32-bit"}


@pytest.mark.parametrize(("path", "rows"), [("tiled", 70), ("narrow", 3)])
@pytest.mark.parametrize("third", [(1,), (0,), (0, 1), ()], ids=["row", "column", "full", "single"])
def test_broadcast_operand_beside_a_transposed_one(path, rows, third):
    shape = (rows, 80)
    other = rand(*(size if dim in third else 1 for dim, size in enumerate(shape)))
    assert_matches(triton_ops.where, torch.where, rand(*shape, dtype=torch.bool), rand(80, rows).t(), other)
    assert_matches(triton_ops.where, torch.where, rand(*shape, dtype=torch.bool), 2.5, rand(80, rows).t())
    assert paths_taken() == {f"{path}, 32-bit"}


def test_operand_too_large_for_the_cache_is_reused_within_a_tile(monkeypatch):
    monkeypatch.setattr("triton_ops.kernels.common.tiling.CACHED_BYTES", 1000)
    assert_matches(triton_ops.add, torch.add, rand(2, 6, 1108), rand(2, 1, 1108))
    assert paths_taken() == {"tiled, 32-bit"}


@pytest.mark.parametrize(
    ("shape", "memory_format"),
    [
        ((2, 3, 4, 5), torch.channels_last),
        ((2, 1, 4, 1), torch.channels_last),
        ((2, 3, 4, 5, 6), torch.channels_last_3d),
        ((2, 3, 4), torch.contiguous_format),
        ((2, 3, 4), torch.preserve_format),
    ],
)
def test_memory_format(shape, memory_format, path_flags):
    x = rand(*reversed(shape)).permute(*reversed(range(len(shape))))
    assert_matches(triton_ops.clone, torch.clone, x, memory_format=memory_format)
    assert_matches(triton_ops.to, torch.Tensor.to, x, bf16, memory_format=memory_format)


def test_high_rank():
    a = rand(*[2] * 11).permute(3, 9, 0, 7, 5, 10, 1, 8, 2, 6, 4)[(None,) * 53]
    b = rand(*[2] * 11)
    assert a.ndim == 64
    assert_same(triton_ops.sub(b, a).flatten(), (b - a[(0,) * 53]).flatten())
