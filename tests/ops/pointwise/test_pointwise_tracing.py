"""Every pointwise op under vmap and through the compiler's tracing."""

import pickle

import pytest
import torch
from helpers import assert_same, each_pointwise, mixed_layouts, rand, tensor
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close

import registry
import triton_ops


@each_pointwise()
def test_vmap_and_fake_tensors(entry):
    operands = mixed_layouts(entry, entry.dtypes[-1])

    def call(*xs):
        return entry.ours(*xs, **entry.kwargs)

    expected = call(*operands)
    assert_same(torch.vmap(call, tuple(0 if x.ndim else None for x in operands))(*operands), expected)
    with FakeTensorMode() as mode:
        fake = call(*map(mode.from_tensor, operands))
    assert (fake.shape, fake.stride(), fake.dtype) == (expected.shape, expected.stride(), expected.dtype)


@pytest.mark.long
def test_one_graph_of_all_ops_with_their_gradients(fresh_compiler):
    calls = [(entry.ours, entry.kwargs) for entry in registry.POINTWISE]
    operands = [mixed_layouts(entry, entry.dtypes[-1], 3, 2) for entry in registry.POINTWISE]
    leaves = [x.requires_grad_() for each in operands for x in each if x.is_floating_point()]

    def everything(operands):
        return [function(*each, **kwargs) for (function, kwargs), each in zip(calls, operands)]

    def with_gradients(results):
        total = sum(result.sum() for result in results if result.requires_grad)
        return results, torch.autograd.grad(total, leaves, materialize_grads=True)

    compiled = with_gradients(torch.compile(everything, backend="aot_eager", fullgraph=True)(operands))
    opaque = "acos acosh asin asinh atan atan2 div floor_divide fmod hypot pow remainder round"
    if leaves[0].is_cpu:
        opaque += " atanh elu erf expm1"
    assert {row.op for row in triton_ops.report().rows if row.where != "compiler"} == set(opaque.split())
    assert_close(compiled, with_gradients(everything(operands)), equal_nan=True)


@pytest.mark.long
def test_inductor_follows_a_changing_number(fresh_compiler):
    """Each later value would hit the cache entry of the second, if only the compiler specialised on it."""

    def function(ns, x, s):
        return ns.pow(x, s) + ns.clamp(x, max=s) * ns.gt(x, s)

    compiled = torch.compile(lambda x, s: function(triton_ops, x, s), fullgraph=True)
    x = rand(6).abs().requires_grad_()
    for number in (0.7, 1.5, 2.5):
        ours, eager = compiled(x, number), function(torch, x, number)
        assert_close((ours, torch.autograd.grad(ours.sum(), x)), (eager, torch.autograd.grad(eager.sum(), x)))


def test_a_changing_step_size_is_traced_once(fresh_compiler):
    def step(ns, x, size):
        return ns.addcdiv(ns.addcmul(x, x, x, value=size), x, x + 1, value=-size)

    backend, x = CompileCounterWithBackend("aot_eager"), rand(6).abs().requires_grad_()
    compiled = torch.compile(lambda x, size: step(triton_ops, x, size), backend=backend, fullgraph=True)
    for size in (0.7, 1.5, 2.5, 3.5):
        ours, eager = compiled(x, size), step(torch, x, size)
        assert_close((ours, torch.autograd.grad(ours.sum(), x)), (eager, torch.autograd.grad(eager.sum(), x)))
    assert backend.frame_count == 2  # for a constant, and then for a variable


def test_vmap_over_a_single_value():
    x, values = rand(4), rand(3, dtype=torch.float64)
    ours = torch.vmap(lambda value: triton_ops.masked_fill(x, x > 0, value))(values)
    assert_same(ours, torch.stack([x.masked_fill(x > 0, value) for value in values]))
    assert_same(torch.vmap(triton_ops.fill_)(rand(3, 2), values), values.float()[:, None].expand(3, 2))
    halves = tensor([2**-10], torch.float16)
    assert torch.vmap(lambda single: triton_ops.mul(halves, single))(tensor([2.0**20])).item() == 1024


def test_generated_functions_are_like_written_ones():
    functions = [
        each for name in triton_ops.__all__ if hasattr(each := getattr(triton_ops, name), "__code__")
    ]
    assert all(each.__doc__ and pickle.loads(pickle.dumps(each)) is each for each in functions)
    assert len({id(each.__code__) for each in functions}) == len(functions), "Dynamo caches by code object"
