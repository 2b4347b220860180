"""Defining a name again, as a rerun cell of a notebook does."""

import pytest
import torch
import triton
import triton.language as tl
from helpers import tensor
from torch.fx.experimental.proxy_tensor import make_fx

import triton_ops
from triton_ops.ops.custom.signature import fingerprint


def define_pointwise(name, factor):
    @triton.jit
    def twice(x):
        return x * 2

    @triton.jit
    def thrice(x):
        return x * 3

    @triton.jit
    def of_twice(g, x):
        return g * 2

    @triton.jit
    def of_thrice(g, x):
        return g * 3

    function, derivative = (twice, of_twice) if factor == 2 else (thrice, of_thrice)
    return triton_ops.pointwise(name, derivative=derivative)(function)


def define_rowwise(name, factor):
    @triton.jit
    def twice(x):
        return tl.sum(x) * 2

    @triton.jit
    def thrice(x):
        return tl.sum(x) * 3

    return triton_ops.rowwise(name)(twice if factor == 2 else thrice)


each_decorator = pytest.mark.parametrize("define", [define_pointwise, define_rowwise])


def value_and_slope(function):
    y = function(x := tensor([1.0]).requires_grad_())
    return y.item(), torch.autograd.grad(y, x)[0].item()


@each_decorator
def test_every_caller_gets_the_new_op(define, fresh_compiler):
    first = define("tests::again", 2)
    callers = [
        first,
        lambda x: torch.ops.tests.again(x),
        torch.compile(first, fullgraph=True),
    ]
    assert [value_and_slope(each) for each in callers * 3] == [(2, 2)] * 9
    callers.append(define("tests::again", 3))
    assert [value_and_slope(each) for each in callers * 3] == [(3, 3)] * 12


@each_decorator
def test_an_older_graph_is_refused(define):
    y = define("tests::stale", 2)(tensor([1.0]).requires_grad_())
    define("tests::stale", 3)
    with pytest.raises(RuntimeError, match="defined again"):
        y.backward()


def traced(function):
    graph = make_fx(lambda x: function(x))(tensor([1.0])).graph
    return next(node.target for node in graph.nodes if node.op == "call_function")


def test_the_signature_may_change_and_a_mistake_leaves_the_old_op():
    @triton.jit
    def both(x, y):
        return x + y, x - y

    old = define_rowwise("tests::changing", 2)
    assert traced(old) is torch.ops.tests.changing.default
    with pytest.raises(TypeError, match="reduces nothing"):
        triton_ops.rowwise("tests::changing")(both)
    assert value_and_slope(old) == (2, 2)
    triton_ops.pointwise("tests::changing")(both)
    assert [x.item() for x in torch.ops.tests.changing(tensor(5), tensor(1))] == [6, 4]
    assert not hasattr(torch.ops.tests, "changing_backward")
    assert traced(lambda x: old(x, x)) is torch.ops.tests.changing.default


def test_constants_and_helpers_are_part_of_the_key_of_cached_graphs():
    def define(factor):
        @triton.jit
        def helper(x):
            return x * factor

        @triton.jit
        def scaled(x):
            return helper(x)

        return scaled

    first, same, other = (fingerprint(define(tl.constexpr(factor))) for factor in (2, 2, 3))
    assert first == same != other
