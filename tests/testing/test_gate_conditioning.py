"""The gate excuses the rounding that a norm layer magnifies, and no fault."""

import functools
import json
import math

import pytest
import torch
from helpers import DEVICE, rand, tensor
from torch.nn import functional

from triton_ops import dtypes, reporting
from triton_ops.__main__ import _main
from triton_ops.testing import assert_matches_eager, record, subjects
from triton_ops.testing.conditioning import Nudge
from triton_ops.testing.gate import Trial
from triton_ops.testing.recorded.calls import parse
from triton_ops.testing.recorded.replay import Replay

f16, bf16, f32, f64 = dtypes.FLOATS
NARROW = [("layer", 1), ("layer", 2), ("layer", 3), ("rms", 1), ("rms", 2)]
EPS = {"layer": 1e-5, "rms": torch.finfo(f32).eps}


def recorded(kind, rows, width, dtype):
    x, weight = ({"shape": shape, "dtype": str(dtype)} for shape in ([rows, width], [width]))
    call = {"op": "aten.native_layer_norm", "args": [x, [width], weight, weight, EPS[kind]]}
    if kind == "rms":
        call = {"op": "aten._fused_rms_norm", "args": [x, [width], weight, None]}
    return Replay(parse(json.dumps(call), 1))


class AsOnAGpu(torch.autograd.Function):
    """With statistics in fp32, and the last bit of its own that an approximate rsqrt gives each kernel."""

    @staticmethod
    def forward(ctx, x, weight, kind, seed, fault):
        y, weight = (each.to(dtypes.compute_type(x.dtype)) for each in (x, weight))
        mean = y.mean(1, True) if kind == "layer" else torch.zeros_like(y[:, :1])
        eps = 2 * EPS[kind] if fault == "eps" else EPS[kind]
        rstd = ((y - mean).square().mean(1, True) + eps).rsqrt()
        last_bit = torch.randint(-1, 2, rstd.shape, generator=torch.Generator().manual_seed(seed))
        rstd = rstd * (1 + last_bit.to(rstd) * torch.finfo(rstd.dtype).eps)
        ctx.save_for_backward(y, weight, mean, rstd.half().to(y.dtype) if fault == "statistics" else rstd)
        ctx.kind, ctx.seed, ctx.fault = kind, seed, fault
        return ((y - mean) * rstd * weight).to(x.dtype)

    @staticmethod
    def backward(ctx, g):
        x, weight, mean, rstd = ctx.saved_tensors
        normal, scaled = (x - mean) * rstd, g * weight
        shift = scaled.mean(1, True) if ctx.kind == "layer" else 0
        along = normal * (scaled * normal).mean(1, True)
        dx = (scaled - shift - along) * rstd if ctx.seed % 2 else rstd * scaled - rstd * (along + shift)
        if ctx.fault == "projection":
            dx = dx + 0.01 * along * rstd
        if ctx.fault == "scale":
            dx = dx * (1 + {f32: 1e-3, f64: 1e-9}[g.dtype])
        if ctx.fault == "tail":
            dx[-64:] = 0
        return dx, (g * normal).sum(0), None, None, None


def check_emulated(kind, rows, width, dtype, seed=0, fault=None):
    """On the inputs that the gate makes for such a layer."""
    replay = recorded(kind, rows, width, dtype)
    (x, _, weight, *_), _ = replay.made(replay.named, seed, "plain")

    def layer(seed, fault, x, weight):
        return AsOnAGpu.apply(x, weight, kind, seed, fault)

    ours, eager = functools.partial(layer, 2 * seed, fault), functools.partial(layer, 2 * seed + 1, None)
    trial = Trial(subjects.subject_of(ours, (x, weight), {}, eager), (x, weight), {}, seed)
    trial.check_values({}, needs_kernel=False)
    assert trial.check_gradients({})


@pytest.mark.parametrize("dtype", dtypes.FLOATS, ids=str)
@pytest.mark.parametrize(("kind", "width"), NARROW)
def test_independent_noise_of_eagers_size_passes(kind, width, dtype):
    for seed, rows in enumerate([4096, 4096, 300, 8]):
        check_emulated(kind, rows, width, dtype, seed)


@pytest.mark.parametrize("fault", ["eps", "statistics", "projection", "scale", "tail"])
@pytest.mark.parametrize(
    ("kind", "width"), [("layer", 2), ("layer", 3), ("layer", 96), ("rms", 1), ("rms", 2), ("rms", 96)]
)
def test_faults_in_norm_layers_fail(kind, width, fault):
    is_below_the_last_place = (kind, width, fault) == ("rms", 96, "eps")
    for dtype in [f64] if is_below_the_last_place else [f32, f64]:
        with pytest.raises(AssertionError, match="elements differ"):
            check_emulated(kind, max(128, 2048 // width), width, dtype, fault=fault)


@pytest.mark.parametrize("dtype", dtypes.HALVES, ids=str)
@pytest.mark.parametrize("width", [2, 96])
@pytest.mark.parametrize("kind", EPS)
def test_a_wrong_gradient_of_a_recorded_layer_fails_in_halves(kind, width, dtype, monkeypatch):
    def planted(mapping, x, *others):
        reporting.counter(kind, "triton", "planted").calls += 1
        if (x := x.view_as(x)).requires_grad:
            x.register_hook(lambda g: g * {f16: 1.05, bf16: 1.25}[dtype])
        return mapping.aten(x, *others)

    monkeypatch.setattr(subjects, "_through", planted)
    replay = recorded(kind, 4096 // width, width, dtype)
    with pytest.raises(AssertionError, match="gradient of float tensor 0"):
        replay.check(replay.fitted(None), 0, thorough=True)


@pytest.mark.parametrize(("kind", "width", "dtype"), [("layer", 2, f32), ("layer", 2, f16), ("rms", 1, bf16)])
def test_our_kernels_pass_on_narrow_rows(kind, width, dtype):
    replay = recorded(kind, 4096, width, dtype)
    trial = Trial(replay.subject(replay.named), *replay.made(replay.named, 0, "plain"))
    trial.check_values({})
    assert trial.check_gradients({})


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", dtypes.FLOATS, ids=str)
@pytest.mark.parametrize(("kind", "width"), NARROW)
def test_recorded_narrow_layers_pass(kind, width, dtype, tmp_path, capsys):
    layer = (torch.nn.LayerNorm if kind == "layer" else torch.nn.RMSNorm)(width, device=DEVICE, dtype=dtype)
    x, g = rand(4096, width, dtype=dtype).requires_grad_(), rand(4096, width, dtype=dtype)
    with record(path := str(tmp_path / "calls.jsonl")):
        layer(x).backward(g)
    for seed in range(3):
        status, printed = _main(["check", path, "--seed", str(seed)]), capsys.readouterr().out
        assert status == 0, printed
        assert any(" ok " in line and "_norm_backward" in line for line in printed.splitlines()), printed


def test_the_reference_of_a_recorded_rms_norm_has_the_eps_of_its_dtype():
    replay, x = recorded("rms", 1, 1, bf16), tensor([[1e-4]], f64)
    exact = replay.subject(replay.named).eager(x, [1], None, None)[0]
    assert exact.item() == pytest.approx(1e-4 / math.sqrt(1e-8 + EPS["rms"]))


def test_float64_keeps_the_default_eps_of_rms_norm():
    """With float64's own, eager would seem so far off on small rows that it excused anything."""
    x = 1e-4 * rand(8, 16)
    with pytest.raises(AssertionError, match="elements differ"):
        assert_matches_eager(
            lambda x: functional.rms_norm(x, [16], eps=1e-7),
            x,
            reference=lambda x: functional.rms_norm(x, [16]),
        )


def with_gradient_times(factor, function):
    def changed(x):
        if (x := x.view_as(x)).requires_grad:
            x.register_hook(lambda g: g * factor)
        return function(x)

    return changed


@pytest.mark.parametrize(("dtype", "factor"), [(f32, 1.0001), (f64, 1 + 1e-9)])
@pytest.mark.parametrize("function", [torch.max, lambda x: x.amax(1), lambda x: x.clamp(max=1)])
def test_a_jump_at_a_tie_excuses_nothing(function, dtype, factor):
    x = rand(20, 6, dtype=dtype).round()
    with pytest.raises(AssertionError, match="gradient"):
        assert_matches_eager(with_gradient_times(factor, function), x, reference=function)


def test_conditioning_excuses_nothing_where_eager_is_accurate():
    x = rand(20, 6)
    x[0] = -1e6

    def wrong_under_the_mask(x):
        return x.softmax(1) * torch.where(x < -100, 1.01, 1)

    with pytest.raises(AssertionError, match="6 of 120 elements differ"):
        assert_matches_eager(wrong_under_the_mask, x, reference=lambda x: x.softmax(1))


def test_a_reference_that_refuses_nudged_inputs_still_shows_the_fault():
    def reference(x):
        if x.max() > 3:
            raise RuntimeError("outside the domain")
        return x.exp()

    with pytest.raises(AssertionError, match="elements differ"):
        assert_matches_eager(lambda x: reference(x) * 1.01, tensor([0.3, 3.0, 3.0]), reference=reference)


def test_nudged_probabilities_stay_probabilities():
    p = tensor([0.0, 1.0, 1 - 2**-24] * 50)
    for steps in (1, 2):
        nudged = Nudge(0, steps, 1e-6)(p)
        assert nudged.min() == 0 and nudged.max() < 1


def test_a_gradient_that_overflows_in_eager_is_held_to_float64():
    def reference(x):
        return x.exp().log()

    x = tensor([1.0, 100.0])
    assert math.isinf(reference(x)[1])
    assert_matches_eager(torch.clone, x, reference=reference)
    with pytest.raises(AssertionError, match="gradient"):
        assert_matches_eager(with_gradient_times(tensor([1.0, 2.0]), torch.clone), x, reference=reference)
