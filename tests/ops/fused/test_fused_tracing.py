"""The fused ops under autograd, torch.func, torch.compile, torch.export and the gate."""

import io

import pytest
import torch
from extremes import run
from fused_calls import call_of, each_call
from helpers import assert_same, rand
from torch.testing import assert_close
from transforms import TRANSFORMS

import triton_ops

f32, bf16 = torch.float32, torch.bfloat16


@each_call
@pytest.mark.parametrize("way", ["kernel", "fallback", "compiled"])
def test_values_and_gradients(name, way, fresh_compiler):
    ours, plain, operands = call_of(name)
    g = torch.randn_like(plain(*operands))
    before = [x.clone() for x in (*operands, g)]
    assert_close(run(way, ours, operands, g), run("kernel", plain, operands, g), check_device=False)
    assert_same([*operands, g], before)


@each_call
def test_each_gradient_alone(name):
    ours, plain, operands = call_of(name)
    for k in range(len(operands)):
        inputs = [x.detach().requires_grad_(at == k) for at, x in enumerate(operands)]
        assert_close(*(torch.autograd.grad(f(*inputs).sin().sum(), inputs[k]) for f in (ours, plain)))


@each_call
def test_second_derivatives(name):
    ours, plain, operands = call_of(name)
    operands = [x.requires_grad_() for x in operands]

    def second(function):
        first = torch.autograd.grad(function(*operands).sin().sum(), operands, create_graph=True)
        return torch.autograd.grad(sum(g.square().sum() for g in first), operands)

    assert_close(second(ours), second(plain))


@each_call
@pytest.mark.parametrize("transform", ["grad", "jvp", "vmap"])
def test_torch_func(name, transform):
    ours, plain, operands = call_of(name)
    assert_close(*(TRANSFORMS[transform](f, operands) for f in (ours, plain)))


@each_call
def test_exported_with_any_batch(name):
    ours, _, operands = call_of(name, f32)

    class Layer(torch.nn.Module):
        def forward(self, operands):
            return ours(*operands)

    batch = torch.export.Dim("batch")
    sizes = (tuple({0: batch} if x.ndim == 3 else None for x in operands),)
    torch.export.save(torch.export.export(Layer(), (operands,), dynamic_shapes=sizes), stored := io.BytesIO())
    stored.seek(0)
    longer = tuple(torch.cat([x, -x]) if x.ndim == 3 else x for x in operands)
    assert_same(torch.export.load(stored).module()(longer), ours(*longer))


@pytest.mark.parametrize("name", ["add_rms_norm", "add_layer_norm", "swiglu", "geglu", "rope"])
def test_the_gate(name):
    operands = [x.requires_grad_() for x in call_of(name, bf16)[2]]
    triton_ops.testing.assert_matches_eager(getattr(triton_ops, name), *operands)


@pytest.mark.parametrize("op", [triton_ops.swiglu, triton_ops.geglu])
def test_a_gate_keeps_only_the_projection(op):
    projection, kept = rand(4, 64, dtype=bf16).requires_grad_(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x):
        op(*projection.chunk(2, -1)).sum().backward()
    assert {x.untyped_storage().data_ptr() for x in kept} == {projection.data_ptr()}
    assert triton_ops.report().kernel_calls == 2
