"""torch.compile."""

import numpy as np
import pytest
import torch
from helpers import assert_same, each_op, mixed_layouts, rand, tensor, values_of
from pointwise_block import block, block_inputs
from torch._dynamo.testing import CompileCounterWithBackend
from torch._inductor import metrics
from torch._inductor.utils import run_and_get_code
from torch.autograd import forward_ad
from torch.testing import assert_close

import triton_ops

ops = torch.ops.triton_ops

pytestmark = pytest.mark.usefixtures("fresh_compiler")


@each_op(lambda entry: not entry.mirrors)
def test_compiles_once_for_all_sizes(entry):
    backend = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(
        lambda *xs: values_of(entry.ours(*xs, **entry.kwargs)), backend=backend, fullgraph=True, dynamic=True
    )
    counts = []  # a float argument makes Dynamo start the first compilation over
    for rows, columns in ((5, 7), (9, 4), (3, 11)):
        operands = mixed_layouts(entry, rows=rows, columns=columns)
        leaves = [x.requires_grad_() for x in operands if x.is_floating_point()]
        ours, eager = compiled(*operands), values_of(entry.eager(*operands, **entry.kwargs))
        assert_close(ours, eager, check_stride=True)
        if entry.differentiable:
            assert_close(torch.autograd.grad(ours.sum(), leaves), torch.autograd.grad(eager.sum(), leaves))
        counts.append(backend.frame_count)
    assert counts[0] == counts[-1] > 0


def test_inductor_fuses_our_ops_into_one_kernel():
    metrics.reset()
    with torch._inductor.config.patch(force_disable_caches=True):
        result = torch.compile(block, fullgraph=True, dynamic=True)(*(inputs := block_inputs()))
    assert metrics.generated_kernel_count == 1
    assert {row.where for row in triton_ops.report().rows} == {"compiler"}
    assert_close(result, block(*inputs), rtol=1e-5, atol=1e-5, check_stride=True)


def test_compiled_writes():
    def writes(x, y, out):
        triton_ops.mul_(x[:, 1:], y[:, 1:])
        triton_ops.copy_(y[0], 2)
        return triton_ops.add(x, y, out=out)

    inputs = rand(3, 4), rand(3, 4), rand(3, 4)
    copies = [x.clone() for x in inputs]
    assert_same(torch.compile(writes, backend="aot_eager", fullgraph=True)(*copies), writes(*inputs))
    assert_same(copies, inputs)


def test_compiled_in_place_gradients():
    def step(x, y):
        return triton_ops.silu_(triton_ops.mul_(x + 1, y)).sum()

    inputs = rand(3, 4).requires_grad_(), rand(4).requires_grad_()
    compiled = torch.compile(step, backend="aot_eager", fullgraph=True)
    assert_close(torch.autograd.grad(compiled(*inputs), inputs), torch.autograd.grad(step(*inputs), inputs))


def test_compiled_with_changing_numbers_and_sizes_as_operands():
    def scale(x, factor):
        return triton_ops.div(triton_ops.add(x, x, alpha=factor), x.shape[0])

    compiled = torch.compile(scale, backend="aot_eager", fullgraph=True, dynamic=True)
    for size, factor in ((3, 0.5), (4, 0.25), (5, 3)):
        assert_close(compiled(x := rand(size), factor), scale(x, factor))


def test_inductor_follows_a_changing_alpha():
    compiled = torch.compile(lambda x, s: triton_ops.add(triton_ops.mul(x, s), x, alpha=s), fullgraph=True)
    assert [compiled(tensor([1.0]), s).item() for s in (1.5, 2.5, 3.5, 4.5)] == [3, 5, 7, 9]


def test_compiled_with_a_numpy_scalar():
    compiled = torch.compile(lambda x: triton_ops.div(x, np.sqrt(64)), backend="aot_eager", fullgraph=True)
    assert_same(compiled(x := rand(3, dtype=torch.bfloat16)), x / 8)


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_compiled_forward_mode(backend):
    def by_transform(x):
        return torch.func.jvp(lambda a: triton_ops.mul(a, a) + a, (x,), (torch.ones_like(x),))[1]

    def by_duals(x):
        with forward_ad.dual_level():
            a = forward_ad.make_dual(x, torch.ones_like(x))
            return forward_ad.unpack_dual(triton_ops.mul(a, a) + a).tangent

    for function in (by_duals, by_transform):
        assert torch.compile(function, backend=backend, fullgraph=True)(tensor([1.0, 2, 3])).tolist() == [
            3,
            5,
            7,
        ]


def test_scans_stay_our_kernels_under_inductor():
    def step(x, out):
        y = triton_ops.cumsum_(x.t() * 2, 1, reverse=True)
        triton_ops.cummin(out * 2, 0, out=(out, torch.empty_like(out, dtype=torch.int64)))
        return triton_ops.cummax(triton_ops.logcumsumexp(y, None), 0).values.sum()

    x, out = rand(5, 6).requires_grad_(), rand(5)
    expected = torch.autograd.grad(step(x, eager_out := out.clone()), x)
    triton_ops.report(reset=True)
    assert_close(torch.autograd.grad(torch.compile(step, fullgraph=True, dynamic=True)(x, out), x), expected)
    assert_same(out, eager_out)
    ran = {row.op for row in triton_ops.report().rows if row.where != "compiler"}
    assert ran == {"cumsum", "logcumsumexp", "cummax", "cummin", "_logcumsumexp_gradient", "_collect_runs"}


def test_inductor_fuses_plain_reductions():
    def squared_distances(x, y):
        return triton_ops.sum(triton_ops.mul(x - y, x - y), 1)

    x, y = rand(40, 6).t(), rand(40)
    metrics.reset()
    with torch._inductor.config.patch(force_disable_caches=True):
        result, (code,) = run_and_get_code(torch.compile(squared_distances, fullgraph=True), x, y)
    # The CPU's counter counts each of the nodes that share a loop.
    assert (metrics.generated_kernel_count if x.is_cuda else code.count("for(int64_t x1=")) == 1
    assert {row.where for row in triton_ops.report().rows} == {"compiler"}
    assert_close(result, squared_distances(x, y))


def test_inductor_gives_logical_indices():
    def indices(x):
        return triton_ops.argmax(x), triton_ops.argmin(triton_ops.neg(x)), triton_ops.max(x, 0).indices

    x = rand(40, 30).t()
    x[3, 7] = x[9, 2] = x[9, 7] = 9
    assert_same(torch.compile(indices, fullgraph=True)(x), indices(x))


def test_norms_give_the_same_bits_under_inductor():
    def norms(x, p):
        return triton_ops.vector_norm(x, p, 1), triton_ops.total_norm([x, x.t()[1:]], p)

    compiled = torch.compile(norms, fullgraph=True, dynamic=True)
    for rows, p in ((3, 2.3), (4, 2.3), (5, 3.7)):
        x = (rand(rows, 7) * 1e20).requires_grad_()
        ours, eager = compiled(x, p), norms(x, p)
        assert_same(ours, eager)
        assert ours[0].isfinite().all()
        assert_same(torch.autograd.grad(ours[0].sum(), x), torch.autograd.grad(eager[0].sum(), x))


def test_compiled_with_a_size_that_depends_on_data():
    def doubled(x):
        picked = x[x > 0]
        return triton_ops.cumsum(triton_ops.add(picked, triton_ops.vector_norm(picked)), 0)

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert_same(torch.compile(doubled, backend="aot_eager", fullgraph=True)(x := rand(20)), doubled(x))


def test_compiled_bad_input_is_refused():
    with pytest.raises(RuntimeError, match="can't be cast"):
        torch.compile(triton_ops.add_, backend="aot_eager", fullgraph=True)(rand(3, dtype=torch.int32), 0.5)
