"""torch.export."""

import io
import math

import pytest
import torch
from helpers import assert_same, rand
from pointwise_block import block, block_inputs
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import triton_ops

ops = torch.ops.triton_ops

pytestmark = pytest.mark.usefixtures("fresh_compiler")


class Block(torch.nn.Module):
    def forward(self, x, y, bias):
        return block(x, y, bias)


def test_exported_reductions():
    class Reductions(torch.nn.Module):
        def forward(self, x):
            norms = triton_ops.vector_norm(x, -math.inf, 0), triton_ops.total_norm([x, x[0]], math.pi)
            return *norms, triton_ops.max(x, 1).indices, triton_ops.prod(x, (0, 1))

    rows = {0: torch.export.Dim("rows", min=2)}
    program = torch.export.export(Reductions(), (rand(3, 4),), dynamic_shapes=(rows,))
    torch.export.save(program, stored := io.BytesIO())
    loaded, x = torch.export.load(stored), rand(5, 4, dtype=torch.float32)
    assert {ops.vector_norm.default, ops.max.dim} <= {node.target for node in loaded.graph.nodes}
    assert_same(loaded.module()(x), Reductions()(x))
    assert_close(program.run_decompositions().module()(x), Reductions()(x))


def test_exported_scans_survive_decomposition():
    class Scan(torch.nn.Module):
        def forward(self, x):
            return triton_ops.cumsum(x, None, exclusive=True)

    program = torch.export.export(
        Scan(), (rand(3, 4),), dynamic_shapes=({0: torch.export.Dim("rows", min=2)},)
    )
    torch.export.save(program.run_decompositions(), stored := io.BytesIO())
    loaded = torch.export.load(stored)
    assert ops.cumsum.default in {node.target for node in loaded.graph.nodes}
    assert_same(loaded.module()(x := rand(5, 4)), Scan()(x))


@pytest.mark.parametrize("strict", [False, True])
def test_export_keeps_our_ops(strict):
    rows = {0: torch.export.Dim("rows", min=2)}
    program = torch.export.export(Block(), block_inputs(), dynamic_shapes=(rows, rows, None), strict=strict)
    torch.export.save(program, stored := io.BytesIO())
    loaded = torch.export.load(stored)
    assert {ops.add.Tensor, ops.silu.default, ops.sub_.Scalar} <= {node.target for node in loaded.graph.nodes}
    inputs = block_inputs(rows=9)
    triton_ops.report(reset=True)
    assert_same(loaded.module()(*inputs), block(*inputs))
    assert triton_ops.report().kernel_calls == 16
    assert_close(program.run_decompositions().module()(*inputs), block(*inputs), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    "function",
    [lambda x: triton_ops.gelu(x, approximate="tanh"), triton_ops.softplus, lambda x: triton_ops.pow(x, 3)],
    ids=["gelu", "softplus", "pow"],
)
def test_a_backward_pass_with_whole_and_fractional_numbers_is_saved(function):
    def gradient(x):
        leaf = x.detach().requires_grad_()
        return torch.autograd.grad(function(leaf), leaf, x)

    torch.export.save(torch.export.export(make_fx(gradient)(rand(5)), (rand(5),)), stored := io.BytesIO())
    assert_same(torch.export.load(stored).module()(x := rand(5)), gradient(x))
