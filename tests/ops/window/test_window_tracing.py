"""Pooling, resizing and the repeating pads under torch's transforms and compilers."""

import pytest
import torch
from helpers import QUICKLY, assert_same, rand
from torch.testing import assert_close
from transforms import TRANSFORMS
from window_calls import CALLS, both, channels_last

import triton_ops

f64 = torch.float64
SAMPLE = ("max_pool", "adaptive_avg_pool", "antialias", "reflect")
"""The others share their derivatives and rules with one of these."""


@pytest.mark.parametrize("name", [*SAMPLE, "adaptive_max_pool", "avg_pool"])
def test_derivatives_of_both_orders_and_modes(name):
    (ours, _), x = both(name), rand(1, 2, 4, 5, dtype=f64).requires_grad_()
    assert torch.autograd.gradcheck(ours, x, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(ours, x, check_fwd_over_rev=True, **QUICKLY)


@pytest.mark.parametrize("transform", ["jvp", "hessian", "vmap", "functionalize"])
@pytest.mark.parametrize("name", SAMPLE)
def test_torch_func(name, transform):
    x = rand(1, 1, 4, 4, dtype=f64)
    assert_close(*(TRANSFORMS[transform](function, (x,)) for function in both(name)))


def test_vmap_over_samples_without_a_batch():
    def call(x):
        return *triton_ops.max_pool1d(x, 2, return_indices=True), triton_ops.pad(x, (1, 2), "circular")

    x = rand(3, 5, 6)
    assert_same(torch.vmap(call, 1)(x), call(x.movedim(1, 0)))


def everything(x):
    return [both(name)[0](x) for name in CALLS]


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("dynamic", [False, True])
def test_compile(dynamic):
    def block(x):
        x = triton_ops.max_pool2d(triton_ops.pad(x, (1, 1, 1, 1), "reflect"), 3, 2)
        x = triton_ops.interpolate(x, scale_factor=1.5, mode="bilinear")
        return triton_ops.adaptive_avg_pool2d(x, (None, 2)), triton_ops.avg_pool1d(x[0], 2)

    compiled = torch.compile(block, backend="aot_eager", fullgraph=True, dynamic=dynamic)
    for height in (6, 9)[: 1 + dynamic]:
        x = channels_last(rand(2, 3, height, 8)).requires_grad_()
        found, expected = (
            (*results, *torch.autograd.grad(sum(y.square().sum() for y in results), x))
            for results in (compiled(x), block(x))
        )
        assert_close(found, expected, check_stride=True)


def test_export():
    class Model(torch.nn.Module):
        def forward(self, x):
            return everything(x)

    program = torch.export.export(
        Model(), (rand(2, 3, 6, 8),), dynamic_shapes=({0: torch.export.Dim("batch")},)
    )
    assert "triton_ops.max_pool2d" in program.graph_module.code
    assert_same(program.module()(x := rand(3, 3, 6, 8)), everything(x))


def test_opcheck():
    ops, x = torch.ops.triton_ops, channels_last(rand(2, 3, 4, 6)).requires_grad_()
    window = {
        "kernel_size": [2, 2],
        "stride": [1, 1],
        "padding": [0, 0],
        "dilation": [1, 1],
        "ceil_mode": False,
    }
    indices = ops._max_pool_with_indices(rand(2, 3, 5, 7), **window)[1]
    for op, args, kwargs in (
        (ops._max_pool_with_indices, (x,), window),
        (ops._max_pool_backward, (x, indices, [5, 7]), window),
    ):
        assert set(torch.library.opcheck(op.default, args, kwargs).values()) == {"SUCCESS"}
