"""softmax, log_softmax, layer_norm and rms_norm."""

import math

import pytest
import torch
from helpers import DEVICE, QUICKLY, assert_same, opinfo_of, paths_taken, rand, tensor
from hypothesis import given, settings, strategies as st
from layouts import shapes, views
from torch.nn import functional

import registry
import triton_ops
from triton_ops import dtypes
from triton_ops.kernels.normalize import tiling as normalize_tiling
from triton_ops.library.register import REGISTERED
from triton_ops.testing import assert_matches_eager
from triton_ops.testing.gate import Trial
from triton_ops.testing.subjects import subject_of

f16, bf16, f32, f64 = dtypes.FLOATS
NAMES = [entry.name for entry in registry.NORMALIZATIONS]
each_name = pytest.mark.parametrize("name", NAMES)


def arguments(name, x):
    """For the last dim."""
    weights = [rand(x.shape[-1], dtype=x.dtype) for _ in range({"layer_norm": 2, "rms_norm": 1}.get(name, 0))]
    return (x, x.shape[-1:], *weights) if weights else (x, -1)


def check(name, *args, **kwargs):
    """Values and gradients, under the current flags."""
    trial = Trial(
        subject_of(getattr(triton_ops, name), args, kwargs, getattr(functional, name)), args, kwargs
    )
    result = trial.check_values({})
    assert trial.check_gradients({})
    return result


@pytest.mark.parametrize("entry", registry.NORMALIZATIONS, ids=NAMES)
def test_torchs_samples_and_errors(entry):
    info = opinfo_of(entry)
    for sample in info.sample_inputs(DEVICE, f32):
        check(entry.name, sample.input, *sample.args, **sample.kwargs)
    for error in info.error_inputs(DEVICE) if info.error_inputs_func else ():
        with pytest.raises(error.error_type):
            entry.ours(error.sample_input.input, *error.sample_input.args, **error.sample_input.kwargs)


@each_name
@settings(max_examples=12 if DEVICE == "cpu" else 16)
@given(
    data=st.data(), shape=shapes().filter(len), dtype=st.sampled_from([f16, bf16, f32]), wide=st.booleans()
)
def test_any_layout(name, data, shape, dtype, wide):
    """Not in float64: on a constant row, eager's weight gradient is all noise, and there is no better one."""
    x = data.draw(views(shape)).random(dtype).expand(shape)
    rank = data.draw(st.integers(1, len(shape)))
    weights = [
        data.draw(views(shape[-rank:], False)).random(dtype) if data.draw(st.booleans()) else None
        for _ in "wb"
    ]
    args = {"layer_norm": (shape[-rank:], *weights, 0.01), "rms_norm": (shape[-rank:], weights[0], 0.01)}
    with triton_ops.flags.override(force_int64_index=wide):
        assert check(name, x, *args.get(name, (rank - 1,))).is_contiguous()


PATHS = {
    "rows": lambda: rand(70, 96, dtype=bf16),
    "rows, unaligned": lambda: rand(9, 301, dtype=f16),
    "rows, pairs": lambda: rand(300, 2, dtype=f16),
    "rows, short and odd": lambda: rand(150, 13, dtype=bf16),
    "columns, two together": lambda: rand(3, 600, 2, dtype=bf16).mT,
    "columns": lambda: rand(2, 40, 72, dtype=bf16).mT,
    "split rows": lambda: rand(5, 20_000),
    "split rows, unaligned doubles": lambda: rand(2, 9_001, dtype=f64),
    "split columns": lambda: rand(1100, 20).t(),
    "split walked columns": lambda: rand(9000, 17).t(),
}


@each_name
@pytest.mark.parametrize("path", PATHS)
def test_each_path(name, path):
    check(name, *arguments(name, PATHS[path]()))
    assert f"{path.split(',')[0]}, 32-bit" in paths_taken()


@each_name
@pytest.mark.parametrize("width", [8200, 16400])
def test_rows_that_would_leave_a_tile_half_empty_are_walked(name, width):
    x, *others = arguments(name, rand(3, width, dtype=bf16))
    x[1] *= 2.0**70  # for the second try
    result = getattr(triton_ops, name)(x, *others)
    assert paths_taken() == {"walked rows, 32-bit"}
    wide = (each.double() if isinstance(each, torch.Tensor) else each for each in others)
    exact = getattr(functional, name)(x.double(), *wide, **({"eps": 2.0**-23} if name == "rms_norm" else {}))
    torch.testing.assert_close(result.double(), exact, rtol=2.0**-8, atol=1e-6)
    assert_same(getattr(triton_ops, name)(x[2:], *others), result[2:])


@pytest.mark.parametrize("name", ["_softmax_backward", "_log_softmax_backward"])
@pytest.mark.parametrize(("width", "dtype"), [(4104, f16), (17000, bf16), (10000, f32)])
def test_atens_gradient_walks_rows_that_stay_cached(name, width, dtype):
    g, out = rand(3, width, dtype=dtype), getattr(torch, name[1:-9])(rand(3, width, dtype=dtype), 1)
    result = getattr(torch.ops.triton_ops, name)(g, out, 1, dtype)
    assert paths_taken() == {"walked rows, 32-bit"}
    exact = getattr(torch, f"{name}_data")(g.double(), out.double(), 1, f64)
    torch.testing.assert_close(result, exact.to(dtype))
    assert_same(getattr(torch.ops.triton_ops, name)(g[2:], out[2:], 1, dtype), result[2:])


@pytest.mark.parametrize(("classes", "dtype"), [(5, bf16), (13, f32), (21, f16)])
def test_a_few_classes_for_each_pixel(classes, dtype):
    check("softmax", rand(2, classes, 9, 8, dtype=dtype), 1)


@pytest.fixture
def replan(fresh_plans, monkeypatch):
    def change(name, value):
        fresh_plans.clear()
        monkeypatch.setattr(normalize_tiling, name, value)

    return change


@pytest.mark.parametrize("name", ["softmax", "layer_norm"])
def test_a_walk_by_one_program(name, replan):
    replan("MOST_CHUNKS", 1)
    check(name, *arguments(name, rand(9, 17_000)))
    assert paths_taken() == {"walked rows, 32-bit"}


def test_many_unaligned_lines_are_walked_whole(replan):
    replan("WALKERS_PER_SM", 0)
    check("log_softmax", rand(3, 10_001, 2, dtype=f16), 1)
    assert "walked columns, 32-bit" in paths_taken()


@pytest.mark.gpu
@each_name
def test_wide_rows_repeat_to_the_bit_even_with_a_spin_limit_of_0(name, replan):
    x = rand(300, 262144, dtype=bf16).requires_grad_()
    args, g = arguments(name, x), rand(300, 262144, dtype=bf16)
    check(name, *args)

    def both():
        y = getattr(triton_ops, name)(*args)
        return y, *torch.autograd.grad(y, x, g)

    first = both()
    assert_same(both(), first)
    replan("SPIN_LIMIT", 0)
    assert_same(both(), first)


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
@pytest.mark.parametrize("width", [6, 20_000])
def test_infinities(name, width):
    x = 30 * rand(6, width)
    x[0], x[1, 2:], x[2, :-1], x[3, -1], x[4, 1] = -math.inf, -math.inf, -math.inf, math.inf, math.nan
    x[5] -= 1e30
    assert_matches_eager(
        getattr(triton_ops, name), x, 1, reference=getattr(torch, name), check_gradients=False
    )


@pytest.mark.parametrize("width", [96, 20_000])
def test_layer_norm_far_from_zero(width):
    constant = tensor([[1234.567], [-0.1]]).expand(2, width).contiguous()
    assert not triton_ops.layer_norm(constant, width).any()
    check("layer_norm", 1e4 + rand(3, width), [width])


def test_the_mean_of_halves_near_zero():
    x = torch.randn(32, 4096, device=DEVICE).half()
    mean = torch.ops.triton_ops._layer_norm(x, None, None, rank=1, eps=1e-5)[1]
    assert (mean - x.double().mean(1, keepdim=True)).abs().max() < 4e-9


@pytest.mark.parametrize(("name", "width"), [("layer_norm", 2), ("rms_norm", 1)])
def test_a_gradient_that_only_eps_leaves(name, width):
    x, g = 5 * rand(50, width), rand(50, width)

    def gradient(ns, dtype):
        leaf = x.to(dtype).requires_grad_()
        return torch.autograd.grad(getattr(ns, name)(leaf, [width], eps=1e-5), leaf, g.to(dtype))[0].float()

    torch.testing.assert_close(gradient(triton_ops, f32), gradient(functional, f64), rtol=1e-6, atol=0)


@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128], ids=str)
def test_complex_rms_norm_falls_back_with_eagers_eps(dtype):
    z = 1e-4 * torch.complex(rand(3, 8), rand(3, 8)).to(dtype)
    with triton_ops.flags.override(allow_fallback=True):
        torch.testing.assert_close(triton_ops.rms_norm(z, 8), functional.rms_norm(z, [8]))
    assert [row.where for row in triton_ops.report().rows] == ["aten"]


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_dtype_applies_to_the_input_without_a_copy(name):
    for source, dtype in ((bf16, f32), (f32, f16), (f32, f64)):
        check(name, rand(4, 40, dtype=source), 1, dtype=dtype)
    assert {row.op for row in triton_ops.report().rows} == {name, f"_{name}", f"_{name}_gradient"}
    assert_matches_eager(getattr(triton_ops, name), rand(4, 9, dtype=torch.int8), 0, dtype=f32)


@pytest.mark.parametrize("wanted", [(1, 0, 0), (0, 1, 0), (0, 0, 1), (0, 1, 1)])
def test_some_gradients_and_mixed_types(wanted):
    x, weight, bias = (
        t.requires_grad_(bool(k)) for t, k in zip((rand(9, 40, dtype=bf16), rand(40), rand(40)), wanted)
    )
    leaves, g = [t for t in (x, weight, bias) if t.requires_grad], rand(9, 40, dtype=bf16)
    eager = functional.layer_norm(x.float(), [40], weight, bias).to(bf16)
    ours = triton_ops.layer_norm(x, 40, weight, bias)
    torch.testing.assert_close(*((y, *torch.autograd.grad(y, leaves, g)) for y in (ours, eager)))


@each_name
def test_higher_orders_forward_mode_and_vmap(name):
    args = arguments(name, rand(3, 5, dtype=f64))
    leaves = [x.requires_grad_() for x in args if isinstance(x, torch.Tensor)]

    def ours(x, *weights, ns=triton_ops):
        return getattr(ns, name)(x, args[1], *weights)

    assert torch.autograd.gradcheck(ours, leaves, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(ours, leaves, **QUICKLY)
    mapped = torch.vmap(lambda row: ours(row, *leaves[1:]))(leaves[0])
    torch.testing.assert_close(mapped, ours(*leaves, ns=functional))


@each_name
def test_compiled_and_exported(name, fresh_compiler):
    class Model(torch.nn.Module):
        def forward(self, x, *weights):
            return getattr(triton_ops, name)(x, x.shape[-1:] if weights else -1, *weights)

    leaves = [x.requires_grad_() for x in arguments(name, rand(6, 4).t()) if isinstance(x, torch.Tensor)]
    compiled = torch.compile(Model(), backend="aot_eager", fullgraph=True, dynamic=True)
    exported, g = torch.export.export(Model(), tuple(leaves)), rand(4, 6)
    assert f"triton_ops.{name}" in str(exported.graph)
    results = [
        (y := f(*leaves), *torch.autograd.grad(y, leaves, g)) for f in (Model(), compiled, exported.module())
    ]
    torch.testing.assert_close(results[1:], results[:1] * 2)


@each_name
def test_opcheck(name, fresh_compiler):
    x, shape, *weights = arguments(name, rand(4, 3).t().requires_grad_())
    handle = REGISTERED[f"_{name}" if weights else name].overloads[0].handle
    args, kwargs = ((x, *weights), {"rank": 1, "eps": 0.1}) if weights else ((x, shape), {})
    if weights:  # the statistics take no gradient, and opcheck would give them one
        x.requires_grad_(False)
    assert set(torch.library.opcheck(handle, args, kwargs).values()) == {"SUCCESS"}


@pytest.mark.gpu
@each_name
def test_autocast(name):
    args = arguments(name, rand(4, 64, dtype=f16))
    with torch.autocast("cuda"):
        torch.testing.assert_close(getattr(triton_ops, name)(*args), getattr(functional, name)(*args))


@each_name
def test_offsets_past_32_bits(name):
    buffer = torch.empty(2**31 + 100, dtype=f16, device=DEVICE)
    x = buffer.as_strided((3, 4), (2**30 + 8, 1)).copy_(rand(3, 4, dtype=f16))
    for each in (x, x.t()):
        check(name, *arguments(name, each))


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda x: triton_ops.softmax(x, 2), IndexError, "out of range"),
        (lambda x: triton_ops.softmax(x.long(), 0), NotImplementedError, "int64"),
        (lambda x: triton_ops.layer_norm(x, [3]), RuntimeError, r"expected input with shape \[\*, 3\]"),
        (lambda x: triton_ops.layer_norm(x, []), RuntimeError, "at least 1-dimensional"),
        (lambda x: triton_ops.layer_norm(x, 4, None, x), RuntimeError, "bias to be of shape"),
        (lambda x: triton_ops.rms_norm(x.int(), 4), RuntimeError, "int32"),
    ],
)
def test_errors(call, error, words):
    with pytest.raises(error, match=words):
        call(rand(3, 4))
