"""Pooling, resizing and the repeating pads: their values, gradients, strides and errors."""

import math
import random

import numpy as np
import pytest
import torch
from helpers import DEVICE, assert_same, paths_taken, rand, tensor, values_of
from torch.nn import functional
from torch.testing import assert_close
from window_calls import CALLS, KINDS, both, channels_last, random_call

import registry
import triton_ops
from triton_ops import dtypes, flags
from triton_ops.kernels.window import plan, tiling
from triton_ops.testing import assert_matches_eager, record
from triton_ops.testing.compare import real_strides
from triton_ops.testing.recorded.replay import load

f16, bf16, f32, f64 = dtypes.FLOATS
SMALL = [(tiling, "FULL_THREADS", 0), (tiling, "SHARED_SLOW_TAPS", 2), (plan, "SEPARATE_TAPS", 8)]
"""With these, small inputs take the paths of large ones."""


@pytest.fixture(params=["as it is", "as if large"])
def any_size(request, monkeypatch, fresh_plans):
    for change in SMALL if request.param == "as if large" else ():
        monkeypatch.setattr(*change)


def check(name, x, *args, **kwargs):
    """Against eager on the CPU in fp32 or fp64, whose backward passes are the true ones. Gives whether it ran."""
    eager, ours = getattr(functional, name), getattr(triton_ops, name)
    wide = x.detach().to("cpu", dtypes.compute_type(x.dtype)).requires_grad_()
    try:
        expected = eager(wide, *args, **kwargs)
    except (RuntimeError, ValueError) as error:
        with pytest.raises(type(error)):
            ours(x, *args, **kwargs)
        return False
    found = ours(x := x.detach().requires_grad_(), *args, **kwargs)
    if isinstance(found, tuple):
        assert_same(found[1].cpu(), expected[1])
    found, expected = values_of(found), values_of(expected)
    g = torch.randn_like(found)
    pairs = [(found, expected)]
    if found.numel():
        pairs.append((*torch.autograd.grad(found, x, g), *torch.autograd.grad(expected, wide, g.to(wide))))
    noise = (
        256 * torch.finfo(wide.dtype).eps
    )  # of coordinates up to 100, with or without a fused multiply-add
    for mine, theirs in pairs:
        assert_close(
            mine.to(theirs), theirs, rtol=torch.finfo(x.dtype).eps + noise, atol=noise, equal_nan=True
        )
    if x.is_cuda or x.dtype not in dtypes.HALVES:
        assert real_strides(found) == real_strides(values_of(eager(x, *args, **kwargs)))
    return True


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kind", [*KINDS, "interpolate"])
def test_random_calls(kind, seed, any_size, request):
    rng, ran = random.Random(request.node.name), 0
    while ran < 4:
        name, x, kwargs = random_call(rng, kind, dtypes.FLOATS)
        with flags.override(force_int64_index=rng.random() < 0.2):
            ran += check(name, x, **kwargs)


def opinfos():
    from torch.testing._internal.common_methods_invocations import op_db

    names = {f"nn.functional.{entry.name}" for entry in registry.WINDOWS}
    return [
        info
        for info in op_db
        if (info.name in names and info.variant_test_name != "lanczos")
        or (info.name == "nn.functional.pad" and info.variant_test_name != "constant")
    ]


@pytest.mark.parametrize("name", [*(entry.name for entry in registry.WINDOWS), "pad"])
def test_torchs_samples_and_errors(name):
    """The maxima have thousands of samples, of which a seeded few are run."""
    infos = [info for info in opinfos() if info.name.endswith(f".{name}")]
    assert infos
    for info in infos:
        samples = list(info.sample_inputs(DEVICE, f32))
        for sample in random.Random(0).sample(samples, min(len(samples), 8)):
            assert check(name, sample.input, *sample.args, **sample.kwargs)
        for error in info.error_inputs(DEVICE) if info.error_inputs_func else ():
            sample = error.sample_input
            with flags.override(allow_fallback=True), pytest.raises(error.error_type):
                getattr(triton_ops, name)(sample.input, *sample.args, **sample.kwargs)


@pytest.mark.parametrize("name", CALLS)
def test_the_public_gate(name):
    function, kwargs = CALLS[name]
    assert_matches_eager(getattr(triton_ops, function), channels_last(rand(2, 4, 5, 6, dtype=bf16)), **kwargs)


def gradient(function, x, g=None):
    y = values_of(function(x := x.detach().requires_grad_()))
    return torch.autograd.grad(y, x, torch.ones_like(y) if g is None else g)[0]


def test_a_window_of_nothing_but_the_least_value_names_its_first():
    x = tensor([[-math.inf] * 4 + [math.nan, 5]])
    assert_same(
        triton_ops.max_pool1d(x, 2, return_indices=True),
        (tensor([[-math.inf, -math.inf, math.nan]]), tensor([[0, 2, 4]])),
    )


def test_shared_windows_keep_the_first_of_equals_and_the_last_nan():
    x = tensor([[-1.0] * 300]).repeat(3, 1)
    x[0, 70], x[0, 200], x[1, 70], x[1, 201], x[2] = -0.0, 0.0, math.nan, math.nan, -math.inf
    found, places = triton_ops.adaptive_max_pool1d(x, 1, return_indices=True)
    assert places.flatten().tolist() == [70, 201, 0] and found[0].signbit() and found[1].isnan()
    assert paths_taken() == {"shared windows, 32-bit"}


def test_the_gradient_of_shrinking_goes_to_the_nearest_element():
    def shrink(x):
        return triton_ops.interpolate(x, scale_factor=0.25)

    x = tensor([[[1.0, 2, 3, 4]]])
    assert (shrink(x).tolist(), gradient(shrink, x).tolist()) == ([[[1]]], [[[1, 0, 0, 0]]])


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
def test_the_gradient_counts_the_reads_of_the_forward_pass(mode):
    """At these sizes the inverse of the rounded scale does not invert it."""
    rounds_as_cuda = DEVICE == "cuda" or mode == "nearest"  # on the CPU, eager adds and subtracts a half
    for size, resized in ((26, 22), (14, 46), (39, 33), (55, 121), (4, 94), (2, 82), (3, 1000)):
        x = torch.arange(size, dtype=f32, device=DEVICE).view(1, 1, -1)
        read = triton_ops.interpolate(x, resized, mode=mode)
        if rounds_as_cuda:
            assert_same(read, functional.interpolate(x, resized, mode=mode))
        found = gradient(lambda x, n=resized: triton_ops.interpolate(x, n, mode=mode), x)
        assert_same(found.flatten().long(), read.flatten().long().bincount(minlength=size))
    backward = "upsample_nearest1d_backward" if mode == "nearest" else "_upsample_nearest_exact1d_backward"
    if rounds_as_cuda:
        assert_matches_eager(getattr(torch.ops.aten, backward).default, rand(1, 1, 94), [94], [1, 1, 4])


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
def test_the_gradient_of_whole_repeats_is_a_sum_over_windows(mode):
    for repeats in range(2, 9):
        length = (1 << 20 if DEVICE == "cuda" else 99) // repeats
        x = torch.arange(length, dtype=f32, device=DEVICE).view(1, 1, -1).requires_grad_()
        read = triton_ops.interpolate(x, scale_factor=repeats, mode=mode)
        g = torch.randint_like(read, 99)
        expected = torch.zeros(length, device=DEVICE).index_add(0, read.flatten().long(), g.flatten())
        assert_same(torch.autograd.grad(read, x, g)[0].flatten(), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "linear"])
@pytest.mark.parametrize(("size", "factor"), [(5_000_011, 3.7), (40_000_003, 0.31), (1000, 1.0003)])
def test_coordinates_are_eagers_at_large_sizes(mode, size, factor):
    """Beyond 2**23 they have no fraction left, and several elements share one."""
    x = rand(1, 1, size).requires_grad_()
    y = triton_ops.interpolate(x, scale_factor=factor, mode=mode)
    assert_close(y, functional.interpolate(x, scale_factor=factor, mode=mode))
    g = torch.randn_like(y)
    transposed = (torch.autograd.grad(y, x, g)[0].double() * x).sum()
    assert transposed.item() == pytest.approx((g.double() * y).sum().item(), abs=1e-2)


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "bilinear", "bicubic"])
@pytest.mark.parametrize("factors", [(1.05, 1.05), (1.05, 2.0)])
def test_a_factor_that_leaves_a_size_as_it_is(mode, factors):
    x = rand(1, 2, 19, 19)
    for options in [{}] if "nearest" in mode else [{}, {"antialias": True}]:
        found, expected = (
            ns.interpolate(x, None, factors, mode, **options) for ns in (triton_ops, functional)
        )
        assert_close(found, expected)


def device_for(way):
    """Only tensors on the CPU fall back."""
    return "cpu" if way == "fallback" else DEVICE


def in_kernel_or_fallback(way, monkeypatch):
    if way == "fallback":
        monkeypatch.setattr(triton_ops.library.Op, "prefers_aten", lambda *_: "asked for")
    return flags.override(allow_fallback=way == "fallback")


@pytest.mark.parametrize("way", ["kernel", "fallback"])
@pytest.mark.parametrize("dtype", [bf16, f32, f64], ids=str)
@pytest.mark.parametrize(
    "name", ["max_pool", "avg_pool", "nearest", "bilinear", "bicubic", "antialias", "replicate"]
)
def test_no_sum_leaves_the_range_on_its_way(name, dtype, way, monkeypatch, fresh_plans):
    (ours, _), info = both(name), torch.finfo(dtype)
    bound = info.eps + 16 * torch.finfo(dtypes.compute_type(dtype)).eps
    x = rand(1, 2, 6, 8).sign().to(device_for(way), dtype) * 1.5
    with in_kernel_or_fallback(way, monkeypatch):
        g = torch.randn_like(ours(x)).sign() * 1.5
        plain = [ours(x), gradient(ours, x, g)]
        for scale in (2.0 ** (math.frexp(info.max)[1] - 1), info.tiny):
            found = [ours(x * scale), gradient(ours, x, g * scale)]
            for mine, expected in zip(found, plain):
                clear = (expected.abs() - 2).abs() > 0.05  # of the end of the range
                assert_close(mine[clear], (expected * scale)[clear], rtol=0, atol=bound * scale)


@pytest.mark.parametrize("name", ["avg_pool", "adaptive_avg_pool", "bilinear", "antialias"])
def test_a_mask_of_the_least_number_stays_finite_and_an_infinity_stays_one(name):
    (ours, _), least = both(name), torch.finfo(f32).min
    x = tensor([least, -math.inf]).view(1, 2, 1, 1).repeat(1, 1, 5, 7)
    assert_close(ours(x)[0, 0], torch.full_like(ours(x)[0, 0], least))
    assert "pool" not in name or ours(x)[0, 1].isneginf().all()


@pytest.mark.parametrize("dtype", [f16, f32], ids=str)
@pytest.mark.parametrize("special", [math.nan, math.inf])
def test_a_second_try_gives_each_element_of_a_bundle_its_own_taps(special, dtype):
    """The last pass is along the height, in bundles along the width. The second try maps both."""
    x = torch.zeros(1, 1, 8, 8, dtype=dtype, device=DEVICE)
    x[0, 0, 3, 3] = special
    found = gradient(lambda x: triton_ops.avg_pool2d(x, 5, 1), x.new_zeros(1, 1, 12, 12), x)
    assert_same(found, functional.pad(x.new_full((1, 1, 5, 5), special), (3, 4, 3, 4)))
    assert (~triton_ops.interpolate(x, scale_factor=2, mode="bicubic").isfinite()).sum() == 64
    assert "separable windows, 32-bit" in paths_taken()


def test_a_global_average_passes_channels_last_on():
    for dims, x in ((2, rand(2, 3, 4, 5)), (3, rand(2, 3, 2, 4, 5))):
        found, expected = (
            getattr(ns, f"adaptive_avg_pool{dims}d")(channels_last(x), 1) for ns in (triton_ops, functional)
        )
        assert_close(found, expected)
        assert found.stride() == expected.stride()


def test_sizes_as_arrays_and_tensors(driver):
    """Beside the launcher, a call skips the dispatcher, which would convert them."""
    x = rand(2, 3, 4, 5)
    for sizes in (np.array([2, 3]), torch.tensor([2, 3]), (np.int64(2), 3), torch.Size([2, 3])):
        assert_same(triton_ops.max_pool2d(x, sizes), functional.max_pool2d(x, (2, 3)))
        assert_close(triton_ops.adaptive_avg_pool2d(x, sizes), functional.adaptive_avg_pool2d(x, (2, 3)))
    with pytest.raises(TypeError):
        triton_ops.avg_pool2d(x, 2.0)


@pytest.mark.parametrize(("factors", "mode"), [(2.1, "nearest"), ((1.1, 2), "bilinear")])
def test_a_factor_that_only_the_cpu_ignores(factors, mode):
    x = rand(1, 1, 4, 4)
    with flags.override(allow_fallback=True):
        assert_close(
            triton_ops.interpolate(x, None, factors, mode), functional.interpolate(x, None, factors, mode)
        )
    assert triton_ops.report().fallbacks == x.is_cpu


def test_the_gate_shrinks_recorded_calls_to_valid_ones(tmp_path):
    x = rand(2, 4, 50, 60).requires_grad_()
    with record(path := tmp_path / "calls.jsonl"):
        y = functional.interpolate(functional.max_pool2d(x, 3, 2, 1), scale_factor=2.1)
        y = functional.pad(triton_ops.avg_pool2d(y, 2), (1, 2, 1, 2), "reflect")
        y.backward(y.detach())
    covered = [replay for replay in load(path) if not replay.not_covered]
    assert len(covered) == 8
    for replay in covered:
        replay.check(replay.fitted(800), 0, thorough=False)


def test_the_gradient_of_a_padded_average_with_its_channels_last():
    """On CUDA in torch 2.11, eager's is wrong."""
    x = channels_last(rand(1, 2, 2, 2))
    g = channels_last(torch.arange(9.0, device=DEVICE).view(3, 3).expand(1, 2, 3, 3))
    assert gradient(lambda x: triton_ops.avg_pool2d(x, 2, 1, 1), x, g)[0].tolist() == [[[2, 3], [5, 6]]] * 2


@pytest.mark.parametrize("layout", [torch.Tensor.contiguous, channels_last], ids=["planes", "pixels"])
def test_rows_that_read_their_common_taps_together(layout, any_size):
    x = layout(rand(1, 4, 40, 32))
    assert check("interpolate", x, (16, 8), mode="bilinear", antialias=True)
    assert check("avg_pool2d", x[:, :, :16], (7, 3), 1, (3, 1))


def test_the_mean_of_equal_elements_is_exact():
    x = torch.arange(1.0, 41, device=DEVICE).view(-1, 1, 1).expand(-1, 7, 7)
    assert_same(triton_ops.avg_pool2d(x, 7, 1, 3, count_include_pad=False), x)


def test_halves_are_summed_in_fp32():
    x = tensor([[[0, 0]]], bf16)
    assert gradient(lambda x: triton_ops.pad(x, (0, 510), "replicate"), x).tolist() == [[[1, 512]]]
    assert gradient(lambda x: triton_ops.interpolate(x, 4096, mode="linear"), x).tolist() == [[[2048] * 2]]


@pytest.mark.parametrize("way", ["kernel", "fallback"])
def test_antialiasing_to_one_column(way, monkeypatch, fresh_plans):
    """On the CPU, eager repeats the first row."""
    x = torch.arange(16.0, device=device_for(way)).view(1, 1, 2, 8)
    with in_kernel_or_fallback(way, monkeypatch):
        found = triton_ops.interpolate(x, (4, 1), mode="bilinear", antialias=True)
    assert found.flatten().tolist() == pytest.approx([3.5, 5.5, 9.5, 11.5])


@pytest.mark.parametrize("dtype", [*dtypes.INTEGERS, f16], ids=str)
def test_a_pad_moves_any_type(dtype):
    x = rand(2, 3, 4, 5, dtype=dtype)
    for ours, eager in map(both, ("reflect", "replicate", "circular")):
        assert_same(ours(x), eager(x))


@pytest.mark.parametrize("name", CALLS)
def test_a_sample_does_not_depend_on_its_batch(name, any_size):
    (ours, _), x = both(name), channels_last(rand(4, 8, 9, 12))
    g = torch.randn_like(ours(x))
    assert_same((ours(x)[1:2], gradient(ours, x, g)[1:2]), (ours(x[1:2]), gradient(ours, x[1:2], g[1:2])))


@pytest.mark.parametrize("name", CALLS)
def test_an_empty_batch(name):
    (ours, eager), x = both(name), rand(0, 2, 5, 6)
    assert ours(x).shape == eager(x.cpu()).shape and gradient(ours, x).shape == x.shape


def test_an_empty_result_has_a_gradient_of_zeros():
    x = rand(2, 3, 4)
    assert_same(gradient(lambda x: triton_ops.adaptive_avg_pool2d(x, (0, 2)), x), torch.zeros_like(x))
    assert_same(gradient(lambda x: triton_ops.pad(x, (-2, -2, 1, 1), "reflect"), x), torch.zeros_like(x))


@pytest.mark.xdist_group("memory")
@pytest.mark.parametrize("name", CALLS)
def test_few_elements_with_huge_strides(name):
    def spread(x):
        strides = (*x.contiguous().stride()[:2], 2**31 // (x.shape[2] - 1) + 64, 1)
        return torch.empty_strided(x.shape, strides, dtype=f16, device=DEVICE).copy_(x)

    (ours, _), x = both(name), rand(1, 2, 4, 4, dtype=f16)
    g = torch.randn_like(ours(x))
    expected = ours(x), gradient(ours, x, g)
    paths_taken()
    assert_same(ours(spread(x)), expected[0])
    assert all(path.endswith("64-bit") for path in paths_taken())
    assert_same(gradient(ours, x, spread(g)), expected[1])


@pytest.mark.big
@pytest.mark.xdist_group("memory")
@pytest.mark.parametrize("layout", [torch.Tensor.contiguous, channels_last], ids=["planes", "pixels"])
@pytest.mark.parametrize("name", ["max_pool", "bilinear", "reflect"])
def test_more_than_2_to_the_31_elements(name, layout):
    (ours, _), part = both(name), layout(rand(1, 64, 128, 128, dtype=bf16))
    whole, g = layout(part.expand(2**11 + 8, -1, -1, -1)), torch.randn_like(ours(part))
    assert_same(ours(whole)[-1:], ours(part))
    assert_same(gradient(ours, whole, g.expand(len(whole), -1, -1, -1))[-1:], gradient(ours, part, g))


IMAGE, LINE = (2, 3, 4, 5), (2, 3, 4)
BAD_CALLS = [
    ("max_pool2d", IMAGE, (5,), {}),
    ("max_pool2d", IMAGE, (2, 0), {}),
    ("max_pool2d", IMAGE, (2, 1, 2), {}),
    ("max_pool2d", IMAGE, ((2, 2, 2),), {}),
    ("max_pool2d", (2, 0, 4, 5), (2,), {}),
    ("max_pool1d", IMAGE, (2,), {}),
    ("avg_pool2d", IMAGE, (2,), {"divisor_override": 0}),
    ("avg_pool2d", IMAGE, (2, 1, -1), {}),
    ("avg_pool3d", IMAGE, (4, 1, 2), {}),
    ("adaptive_avg_pool2d", IMAGE, ((2, -1),), {}),
    ("adaptive_avg_pool3d", LINE, ((2, 2, 2),), {}),
    ("adaptive_max_pool2d", (2, 3, 0, 5), (2,), {}),
    ("interpolate", IMAGE, (), {}),
    ("interpolate", IMAGE, (2, 2.0), {}),
    ("interpolate", IMAGE, ((2, 2, 2),), {}),
    ("interpolate", IMAGE, ((2.5, 2),), {}),
    ("interpolate", IMAGE, (0,), {}),
    ("interpolate", IMAGE, (None, 0.1), {}),
    ("interpolate", IMAGE, (None, math.nan), {}),
    ("interpolate", IMAGE, (2,), {"align_corners": False}),
    ("interpolate", IMAGE, (2,), {"antialias": True}),
    ("interpolate", IMAGE, (2,), {"recompute_scale_factor": True}),
    ("interpolate", IMAGE, (2,), {"mode": "linear"}),
    ("interpolate", IMAGE, (2,), {"mode": "cubic"}),
    ("interpolate", (2, 0, 4, 5), (2,), {}),
    ("interpolate", (4, 5), (2,), {}),
    ("pad", LINE, ((4, 0), "reflect"), {}),
    ("pad", LINE, ((5, 0), "circular"), {}),
    ("pad", LINE, ((-3, -2), "replicate"), {}),
    ("pad", LINE, ((1, 1), "reflect", 2), {}),
    ("pad", LINE, ((1, 1), "mirror"), {}),
    ("pad", IMAGE, ((1, 1), "replicate"), {}),
]


@pytest.mark.parametrize(("name", "shape", "args", "kwargs"), BAD_CALLS, ids=str)
def test_a_bad_call_gets_eagers_error(name, shape, args, kwargs):
    x = rand(*shape)
    with pytest.raises((RuntimeError, ValueError, TypeError)) as expected:
        getattr(functional, name)(x, *args, **kwargs)
    with pytest.raises(expected.type, match="triton_ops"):
        getattr(triton_ops, name)(x, *args, **kwargs)
