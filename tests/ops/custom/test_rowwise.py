"""`triton_ops.rowwise`."""

import io
from functools import partial

import pytest
import torch
import triton
import triton.language as tl
from custom_ops import (
    capped_softmax,
    capped_softmax_in_torch,
    gated_rms_norm,
    gated_rms_norm_in_torch,
    unit_range,
    unit_range_in_torch,
)
from extremes import run
from helpers import DEVICE, QUICKLY, assert_same, paths_taken, rand, tensor
from hypothesis import given, settings, strategies as st
from layouts import shapes, views
from torch.autograd import gradgradcheck
from torch.testing import assert_close
from transforms import TRANSFORMS

import triton_ops
from triton_ops import rowwise
from triton_ops.library.overloads import as_tensors

f64, f32, bf16 = torch.float64, torch.float32, torch.bfloat16


def assert_agrees(ours, eager, *operands, **options):
    """In values and gradients, with fp64."""
    found = []
    for function, cast in ((ours, torch.Tensor.detach), (eager, lambda x: x.detach().double())):
        inputs = [cast(x).requires_grad_() if x.is_floating_point() else x for x in operands]
        outputs = as_tensors(function(*inputs, **options))
        found.append([*outputs])
        incoming = [(y.detach() + 1).cos().to(bf16).to(x.dtype) for x, y in zip(outputs, found[0])]
        found[-1] += torch.autograd.grad(outputs, [x for x in inputs if x.requires_grad], incoming)
    for x, exact in zip(*found, strict=True):
        noise = (
            64 * torch.finfo(torch.promote_types(x.dtype, f32)).eps * exact.abs().max().clamp(min=1).item()
        )
        assert_close(x.double(), exact, rtol=torch.finfo(x.dtype).eps, atol=noise)


@settings(max_examples=10)
@given(data=st.data(), shape=shapes(most=2000).filter(lambda shape: shape and all(shape)))
def test_any_layout_and_dim(data, shape):
    x = data.draw(views(shape, broadcast=False)).random(f64)
    gate, weight = (data.draw(views(shape)).random(f64) for _ in range(2))
    dim = data.draw(st.integers(-len(shape), len(shape) - 1))
    assert_agrees(gated_rms_norm, gated_rms_norm_in_torch, x, gate, weight, dim=dim, eps=0.1)


@pytest.mark.parametrize("dtype", [bf16, f32])
def test_a_layer_is_one_kernel_each_way(dtype):
    x, gate = rand(9, 128, dtype=dtype).chunk(2, -1)
    assert_agrees(gated_rms_norm, gated_rms_norm_in_torch, x, gate, rand(64, dtype=dtype))
    assert [row.calls for row in triton_ops.report().rows] == [1, 1] and paths_taken() == {"rows, 32-bit"}


@pytest.mark.parametrize(("shape", "dim"), [((5, 33), 1), ((2, 40000), 1), ((2100, 3, 16), 0)])
def test_reductions_one_after_another(shape, dim):
    x = rand(*shape)
    assert_agrees(capped_softmax, capped_softmax_in_torch, x * 9, rand(*shape) > -1, tensor(5.0), dim=dim)
    assert_agrees(partial(unit_range, centered=True), partial(unit_range_in_torch, centered=True), x, dim=dim)


def test_a_row_far_beyond_the_chip():
    x = rand(1, 600_001 if DEVICE == "cuda" else 70_001)
    assert_agrees(gated_rms_norm, gated_rms_norm_in_torch, x, rand(1, 1), x[0].cos())


def test_ties_share_the_gradient_and_nan_wins():
    assert_agrees(unit_range, unit_range_in_torch, tensor([[2.0, 2, 0, 0, 0, 1]]))
    assert unit_range(tensor([[1, float("nan")], [1, 3]])).isnan().tolist() == [[True, True], [False, False]]

    @rowwise("tests::peak")
    @triton.jit
    def peak(x):
        return tl.max(x)

    assert run("kernel", peak, [tensor([1, float("nan")])], tensor([1.0]))[1].isnan().all()


def test_a_value_equals_the_maximum_that_it_set():
    @rowwise("tests::scaled_softmax")
    @triton.jit
    def scaled_softmax(x, scale):
        e = tl.exp(x * scale - tl.max(x * scale))
        return e / tl.sum(e)

    assert scaled_softmax(tensor([torch.finfo(f32).min] * 4), 128**-0.5).tolist() == [0.25] * 4


def test_masks_combine_but_integers_have_no_bits():
    @rowwise("tests::count")
    @triton.jit
    def count(x, mask):
        return tl.sum((True & mask & ~(tl.clamp(x, min=0, max=1) == tl.zeros_like(x))).to(tl.int32))

    assert count(tensor([-1.0, 2, 3]), tensor([True, True, False])) == 1
    with pytest.raises(RuntimeError, match="no bits"):
        count(tensor([1.0]), tensor([2]))


def test_rows_of_one_beside_a_number():
    assert_agrees(gated_rms_norm, gated_rms_norm_in_torch, rand(2, 1), rand(1), rand(2, 1), eps=0.1)


def test_types_and_empty_inputs():
    halves = rand(3, 4, dtype=bf16)
    assert gated_rms_norm(halves, 1.5, halves[0]).dtype == bf16
    assert gated_rms_norm(halves, halves, rand(4)).dtype == f32
    assert unit_range(tensor([0, 2, 4])).tolist() == [0, 0.5, 1]
    weight = rand(4).requires_grad_()
    assert torch.autograd.grad(gated_rms_norm(rand(0, 4), 1, weight).sum(), weight)[0].tolist() == [0] * 4
    assert gated_rms_norm(rand(3, 0), 1, 1).shape == (3, 0)
    with pytest.raises(IndexError, match="no maximum"):
        unit_range(rand(3, 0))


def test_outputs_of_other_types():
    @rowwise("tests::quantize", outputs=(torch.int8, f32))
    @triton.jit
    def quantize(x):
        scale = tl.max(tl.abs(x)) / 127
        return triton_ops.round(x / scale), scale

    found = quantize(tensor([[254, -100], [1, 127]], bf16))
    assert_same(found, (tensor([[127, -50], [1, 127]], torch.int8), tensor([[2.0], [1]])))


def test_second_derivatives():
    assert gradgradcheck(
        gated_rms_norm, [rand(*s, dtype=f64).requires_grad_() for s in ((2, 3), (2, 1), (3,))], **QUICKLY
    )


@pytest.mark.parametrize("transform", ["grad", "jvp", "vmap", "functionalize"])
def test_torch_func(transform):
    operands = tuple(rand(*shape, dtype=f64) for shape in ((2, 3), (2, 3), (3,)))
    assert_close(*(TRANSFORMS[transform](f, operands) for f in (gated_rms_norm, gated_rms_norm_in_torch)))


@pytest.mark.parametrize("way", ["fallback", "compiled"])
def test_on_the_cpu_and_compiled(way, fresh_compiler):
    operands, g = [rand(5, 8), rand(5, 8), rand(8)], rand(5, 8)
    assert_close(
        run(way, gated_rms_norm, operands, g), run("kernel", gated_rms_norm, operands, g), check_device=False
    )


def test_exported_with_any_size():
    class Layer(torch.nn.Module):
        def forward(self, x):
            return capped_softmax(x, x > -1)

    sizes = [{0: torch.export.Dim("rows"), 1: torch.export.Dim("length")}]
    torch.export.save(
        torch.export.export(Layer(), (rand(4, 6),), dynamic_shapes=sizes), stored := io.BytesIO()
    )
    stored.seek(0)
    x = rand(3, 50)
    assert_same(torch.export.load(stored).module()(x), Layer()(x))


@triton.jit
def scans(x):
    total = tl.sum(x)
    return tl.cumsum(x) / total


@triton.jit
def branches(x):
    if tl.sum(x) > 0:
        x = -x
    return x


@triton.jit
def counts(x):
    return tl.sum(x * tl.arange(0, 8))


@triton.jit
def narrows(x):
    return tl.sum(x.to(tl.float16))


@triton.jit
def reduces_another_dim(x):
    return x - tl.max(x, 1)


@triton.jit
def reads_a_bit(x):
    return tl.sum(x & 2)


@triton.jit
def asks_for_indices(x):
    return tl.max(x, 0, True)


@pytest.mark.parametrize(
    ("function", "line", "reason"),
    [
        (reads_a_bit, "x & 2", "no bits"),
        (asks_for_indices, "tl.max(x, 0, True)", "no indices"),
        (scans, "tl.cumsum(x) / total", "cumsum is no pointwise op"),
        (branches, "if tl.sum(x) > 0:", "use tl.where"),
        (counts, "tl.arange(0, 8)", "neither memory nor positions"),
        (narrows, "x.to(tl.float16)", "no cast"),
        (reduces_another_dim, "tl.max(x, 1)", "The op's `dim`"),
    ],
    ids=["bit", "indices", "scan", "branch", "position", "cast", "axis"],
)
def test_refused_with_the_line_and_the_reason(function, line, reason):
    with pytest.raises(TypeError, match=rf"(?s)rowwise.*test_rowwise.py, line \d+:.*{reason}") as error:
        rowwise("tests::refused")(function)
    assert line in str(error.value) and not hasattr(torch.ops.tests, "refused")
