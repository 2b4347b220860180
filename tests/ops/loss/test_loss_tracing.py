"""The losses under torch's transforms and compilers."""

import pytest
import torch
from helpers import DEVICE, QUICKLY, assert_same, rand, tensor
from torch.nn import functional
from torch.testing import assert_close
from transforms import TRANSFORMS

import triton_ops

f64 = torch.float64


def linear(ns, x, weight, target, **options):
    if ns is triton_ops:
        return ns.linear_cross_entropy(x, weight, target, **options)
    return ns.cross_entropy(x @ weight.t(), target, **options)


CALLS = {
    "classes": (
        1,
        lambda ns, x: ns.cross_entropy(x, tensor([2, -100, 0]), tensor([1, 2, 3], f64), label_smoothing=0.1),
    ),
    "probabilities": (3, lambda ns, x, p, w: ns.cross_entropy(x, p, w[0], reduction="none")),
    "nll": (1, lambda ns, x: ns.nll_loss(x, tensor([2, -100, 0]), tensor([1, 2, 3], f64)) ** 2),
    "linear": (2, lambda ns, x, w: linear(ns, x, w, tensor([2, -100, 0]))),
}


def call_of(name):
    count, call = CALLS[name]
    return call, tuple(rand(3, 3, dtype=f64) for _ in range(count))


@pytest.mark.parametrize("name", CALLS)
def test_derivatives_of_both_orders_and_modes(name):
    call, xs = call_of(name)
    ours, xs = lambda *xs: call(triton_ops, *xs), [x.requires_grad_() for x in xs]
    assert torch.autograd.gradcheck(ours, xs, check_forward_ad=True, check_batched_grad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(ours, xs, **QUICKLY)


@pytest.mark.parametrize("transform", ["jacrev", "vmap", "functionalize"])
@pytest.mark.parametrize("name", CALLS)
def test_torch_func(name, transform):
    call, xs = call_of(name)
    assert_close(
        *(TRANSFORMS[transform](lambda *xs, ns=ns: call(ns, *xs), xs) for ns in (triton_ops, functional))
    )


def test_vmap_over_the_targets():
    x, targets = rand(2, 4), tensor([[0, 1], [3, -100], [2, 2]])
    found = torch.vmap(triton_ops.cross_entropy, (None, 0))(x, targets)
    assert_close(found, torch.stack([functional.cross_entropy(x, each) for each in targets]))


def test_probabilities_that_were_made_from_the_logits():
    x = rand(3, 4).requires_grad_()
    assert_close(
        *(torch.autograd.grad(ns.cross_entropy(x, x.softmax(1)), x) for ns in (triton_ops, functional))
    )


def block(x, weight, target):
    return (
        triton_ops.cross_entropy(x * 2, target, label_smoothing=0.1)
        + triton_ops.nll_loss(x, target, reduction="sum")
        + triton_ops.linear_cross_entropy(x, weight, target, softcap=5.0)
    )


def arguments(rows):
    return rand(rows, 5).requires_grad_(), rand(7, 5).requires_grad_(), tensor(range(rows)) % 5


def step(function, x, weight, target):
    return (loss := function(x, weight, target)), *torch.autograd.grad(loss, (x, weight))


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize(("backend", "dynamic"), [("inductor", False), ("aot_eager", True)])
def test_compile(backend, dynamic):
    compiled = torch.compile(block, backend=backend, fullgraph=True, dynamic=dynamic)
    for rows in (4, 9)[: 1 + dynamic]:
        assert_close(step(compiled, *(given := arguments(rows))), step(block, *given))


def test_export_and_gradients_of_a_program_that_was_traced_without():
    class Model(torch.nn.Module):
        forward = staticmethod(block)

    batch = {0: torch.export.Dim("batch")}
    example = tuple(x.detach() for x in arguments(4))
    program = torch.export.export(Model(), example, dynamic_shapes=(batch, None, batch))
    assert "triton_ops.cross_entropy" in program.graph_module.code
    given = arguments(6)
    assert_same(step(program.module(), *given), step(block, *given))
    assert_close(step(program.run_decompositions().module(), *given), step(block, *given))


@pytest.mark.usefixtures("fresh_compiler")
def test_opcheck():
    ops, (x, weight, target) = torch.ops.triton_ops, arguments(4)
    for op, args in (
        (ops.cross_entropy, (x.t().contiguous().t(), target)),
        (ops.linear_cross_entropy, (x, weight, target)),
    ):
        assert set(torch.library.opcheck(op.default, args).values()) == {"SUCCESS"}


def test_the_gate():
    x, weight, target = (each.detach() for each in arguments(4))
    triton_ops.testing.assert_matches_eager(
        triton_ops.cross_entropy, x, target, weight[0].abs(), label_smoothing=0.1
    )
    triton_ops.testing.assert_matches_eager(triton_ops.nll_loss, x, target, reduction="none")
    triton_ops.testing.assert_matches_eager(
        triton_ops.linear_cross_entropy, x.bfloat16(), weight.bfloat16(), target
    )


def test_export_keeps_autocast_and_has_no_guard_on_the_batch():
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(rand(70, 5, dtype=torch.bfloat16))

        def forward(self, x, target):
            with torch.autocast(DEVICE, torch.bfloat16):
                return triton_ops.cross_entropy(x, target), triton_ops.linear_cross_entropy(
                    x, self.weight, target
                )

    (few, many), model = ((rand(n, 5, dtype=torch.bfloat16), tensor([1] * n)) for n in (3, 20)), Model()
    program = torch.export.export(model, few, dynamic_shapes=({0: torch.export.Dim("batch")},) * 2)
    assert_same(program.run_decompositions().module()(*many), model(*many))


def test_as_in_eager_class_indices_give_the_weights_no_gradient():
    with pytest.raises(RuntimeError, match="not differentiable"):
        triton_ops.cross_entropy(rand(2, 3), tensor([0, 1]), rand(3).requires_grad_())
