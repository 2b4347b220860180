"""Schemas, opcheck, torch.export and torch.compile."""

import io
import math
import uuid

import numpy as np
import pytest
import torch
from expecttest import assert_expected_inline
from helpers import DEVICE, assert_same, each_op, mixed_layouts, rand, run_python, tensor, values_of
from torch._dynamo.testing import CompileCounterWithBackend
from torch._dynamo.utils import counters
from torch._inductor import metrics
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import registry
import triton_ops
from triton_ops import flags
from triton_ops.library.register import REGISTERED

ops = torch.ops.triton_ops
OVERLOADS = [overload for caller in REGISTERED.values() for overload in caller.overloads]

OWN_ARGUMENTS = {entry.name for entry in registry.SELECTIONS} | {
    "_scatter",
    "_unpack",
}  # see test_selection.py


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def test_schemas():
    """Stored graphs name these: add to the list, but change nothing in it."""
    schemas = [str(each.handle._schema) for each in OVERLOADS] + [
        str(each._schema) for each in (ops.to.dtype, ops.total_norm.default, ops.prelu.default)
    ]
    assert_expected_inline(
        "\n".join(schema.removeprefix("triton_ops::") for schema in schemas),
        """\
add.Tensor(Tensor self, Tensor other, *, Scalar alpha=1) -> Tensor
add_.Tensor(Tensor(a!) self, Tensor other, *, Scalar alpha=1) -> Tensor(a!)
add.out(Tensor self, Tensor other, *, Scalar alpha=1, Tensor(a!) out) -> Tensor(a!)
add.Scalar(Tensor self, Scalar other, *, Scalar alpha=1) -> Tensor
add_.Scalar(Tensor(a!) self, Scalar other, *, Scalar alpha=1) -> Tensor(a!)
add.Scalar_out(Tensor self, Scalar other, *, Scalar alpha=1, Tensor(a!) out) -> Tensor(a!)
add.ScalarSelf(Scalar self, Tensor other, *, Scalar alpha=1) -> Tensor
add.ScalarSelf_out(Scalar self, Tensor other, *, Scalar alpha=1, Tensor(a!) out) -> Tensor(a!)
add.Scalars(Scalar self, Scalar other, *, Scalar alpha=1) -> Tensor
add.Scalars_out(Scalar self, Scalar other, *, Scalar alpha=1, Tensor(a!) out) -> Tensor(a!)
sub.Tensor(Tensor self, Tensor other, *, Scalar alpha=1) -> Tensor
sub_.Tensor(Tensor(a!) self, Tensor other, *, Scalar alpha=1) -> Tensor(a!)
sub.out(Tensor self, Tensor other, *, Scalar alpha=1, Tensor(a!) out) -> Tensor(a!)
sub.Scalar(Tensor self, Scalar other, *, Scalar alpha=1) -> Tensor
sub_.Scalar(Tensor(a!) self, Scalar other, *, Scalar alpha=1) -> Tensor(a!)
sub.Scalar_out(Tensor self, Scalar other, *, Scalar alpha=1, Tensor(a!) out) -> Tensor(a!)
sub.ScalarSelf(Scalar self, Tensor other, *, Scalar alpha=1) -> Tensor
sub.ScalarSelf_out(Scalar self, Tensor other, *, Scalar alpha=1, Tensor(a!) out) -> Tensor(a!)
sub.Scalars(Scalar self, Scalar other, *, Scalar alpha=1) -> Tensor
sub.Scalars_out(Scalar self, Scalar other, *, Scalar alpha=1, Tensor(a!) out) -> Tensor(a!)
mul.Tensor(Tensor self, Tensor other) -> Tensor
mul_.Tensor(Tensor(a!) self, Tensor other) -> Tensor(a!)
mul.out(Tensor self, Tensor other, *, Tensor(a!) out) -> Tensor(a!)
mul.Scalar(Tensor self, Scalar other) -> Tensor
mul_.Scalar(Tensor(a!) self, Scalar other) -> Tensor(a!)
mul.Scalar_out(Tensor self, Scalar other, *, Tensor(a!) out) -> Tensor(a!)
mul.ScalarSelf(Scalar self, Tensor other) -> Tensor
mul.ScalarSelf_out(Scalar self, Tensor other, *, Tensor(a!) out) -> Tensor(a!)
mul.Scalars(Scalar self, Scalar other) -> Tensor
mul.Scalars_out(Scalar self, Scalar other, *, Tensor(a!) out) -> Tensor(a!)
div.Tensor(Tensor self, Tensor other, *, str? rounding_mode=None) -> Tensor
div_.Tensor(Tensor(a!) self, Tensor other, *, str? rounding_mode=None) -> Tensor(a!)
div.out(Tensor self, Tensor other, *, str? rounding_mode=None, Tensor(a!) out) -> Tensor(a!)
div.Scalar(Tensor self, Scalar other, *, str? rounding_mode=None) -> Tensor
div_.Scalar(Tensor(a!) self, Scalar other, *, str? rounding_mode=None) -> Tensor(a!)
div.Scalar_out(Tensor self, Scalar other, *, str? rounding_mode=None, Tensor(a!) out) -> Tensor(a!)
div.ScalarSelf(Scalar self, Tensor other, *, str? rounding_mode=None) -> Tensor
div.ScalarSelf_out(Scalar self, Tensor other, *, str? rounding_mode=None, Tensor(a!) out) -> Tensor(a!)
div.Scalars(Scalar self, Scalar other, *, str? rounding_mode=None) -> Tensor
div.Scalars_out(Scalar self, Scalar other, *, str? rounding_mode=None, Tensor(a!) out) -> Tensor(a!)
neg(Tensor self) -> Tensor
neg_(Tensor(a!) self) -> Tensor(a!)
neg.out(Tensor self, *, Tensor(a!) out) -> Tensor(a!)
_sigmoid(Tensor self) -> Tensor
_silu_backward(Tensor grad_output, Tensor self) -> Tensor
silu(Tensor self) -> Tensor
silu_(Tensor(a!) self) -> Tensor(a!)
silu.out(Tensor self, *, Tensor(a!) out) -> Tensor(a!)
clone(Tensor self, *, MemoryFormat? memory_format=None) -> Tensor
_to_copy(Tensor self, *, ScalarType dtype, MemoryFormat? memory_format=None) -> Tensor
_copy(Tensor self, Tensor src, bool non_blocking=False) -> Tensor
copy_(Tensor(a!) self, Tensor src, bool non_blocking=False) -> Tensor(a!)
_copy.Scalar(Tensor self, Scalar src, bool non_blocking=False) -> Tensor
copy_.Scalar(Tensor(a!) self, Scalar src, bool non_blocking=False) -> Tensor(a!)
_mul_absorbing(Tensor self, Tensor other) -> Tensor
_recurrence(Tensor a, Tensor b, int? dim=None, *, bool reverse=False, bool exclusive=False) -> Tensor
linear_recurrence(Tensor a, Tensor b, int dim) -> Tensor
cumsum(Tensor self, int? dim=None, *, ScalarType? dtype=None, bool reverse=False, bool exclusive=False) -> Tensor
cumsum_(Tensor(a!) self, int? dim=None, *, ScalarType? dtype=None, bool reverse=False, bool exclusive=False) -> Tensor(a!)
cumsum.out(Tensor self, int? dim=None, *, ScalarType? dtype=None, bool reverse=False, bool exclusive=False, Tensor(a!) out) -> Tensor(a!)
cumprod(Tensor self, int? dim=None, *, ScalarType? dtype=None, bool reverse=False, bool exclusive=False) -> Tensor
cumprod_(Tensor(a!) self, int? dim=None, *, ScalarType? dtype=None, bool reverse=False, bool exclusive=False) -> Tensor(a!)
cumprod.out(Tensor self, int? dim=None, *, ScalarType? dtype=None, bool reverse=False, bool exclusive=False, Tensor(a!) out) -> Tensor(a!)
_weighted_sum(Tensor x, Tensor outer, Tensor inner, int? dim=None, *, bool reverse=False, bool exclusive=False) -> Tensor
logcumsumexp(Tensor self, int? dim=None, *, bool reverse=False, bool exclusive=False) -> Tensor
logcumsumexp.out(Tensor self, int? dim=None, *, bool reverse=False, bool exclusive=False, Tensor(a!) out) -> Tensor(a!)
sum(Tensor self, int[1]? dim=None, bool keepdim=False, *, ScalarType? dtype=None) -> Tensor
sum.out(Tensor self, int[1]? dim=None, bool keepdim=False, *, ScalarType? dtype=None, Tensor(a!) out) -> Tensor(a!)
mean(Tensor self, int[1]? dim=None, bool keepdim=False, *, ScalarType? dtype=None) -> Tensor
mean.out(Tensor self, int[1]? dim=None, bool keepdim=False, *, ScalarType? dtype=None, Tensor(a!) out) -> Tensor(a!)
_quotient_if_normal(Tensor self, Tensor product, Tensor scanned) -> Tensor
prod(Tensor self, int[1]? dim=None, bool keepdim=False, *, ScalarType? dtype=None) -> Tensor
prod.out(Tensor self, int[1]? dim=None, bool keepdim=False, *, ScalarType? dtype=None, Tensor(a!) out) -> Tensor(a!)
_softmax_weighted(Tensor self, Tensor total, Tensor weight) -> Tensor
logsumexp(Tensor self, int[1]? dim=None, bool keepdim=False, *, ScalarType? dtype=None) -> Tensor
logsumexp.out(Tensor self, int[1]? dim=None, bool keepdim=False, *, ScalarType? dtype=None, Tensor(a!) out) -> Tensor(a!)
where.self(Tensor condition, Tensor self, Tensor other) -> Tensor
where.out(Tensor condition, Tensor self, Tensor other, *, Tensor(a!) out) -> Tensor(a!)
where.ScalarOther(Tensor condition, Tensor self, Scalar other) -> Tensor
where.ScalarOther_out(Tensor condition, Tensor self, Scalar other, *, Tensor(a!) out) -> Tensor(a!)
where.ScalarSelf(Tensor condition, Scalar self, Tensor other) -> Tensor
where.ScalarSelf_out(Tensor condition, Scalar self, Tensor other, *, Tensor(a!) out) -> Tensor(a!)
where.Scalar(Tensor condition, Scalar self, Scalar other) -> Tensor
where.Scalar_out(Tensor condition, Scalar self, Scalar other, *, Tensor(a!) out) -> Tensor(a!)
_matches(Tensor self, Tensor other, *, bool nan_matches=False, bool by_magnitude=False) -> Tensor
amax(Tensor self, int[1]? dim=None, bool keepdim=False) -> Tensor
amax.out(Tensor self, int[1]? dim=None, bool keepdim=False, *, Tensor(a!) out) -> Tensor(a!)
argmax(Tensor self, int? dim=None, bool keepdim=False) -> Tensor
argmax.out(Tensor self, int? dim=None, bool keepdim=False, *, Tensor(a!) out) -> Tensor(a!)
max(Tensor self) -> Tensor
max.out(Tensor self, *, Tensor(a!) out) -> Tensor(a!)
max.dim(Tensor self, int dim, bool keepdim=False) -> (Tensor values, Tensor indices)
max.dim_max(Tensor self, int dim, bool keepdim=False, *, Tensor(a!) values, Tensor(b!) indices) -> (Tensor(a!) values, Tensor(b!) indices)
amin(Tensor self, int[1]? dim=None, bool keepdim=False) -> Tensor
amin.out(Tensor self, int[1]? dim=None, bool keepdim=False, *, Tensor(a!) out) -> Tensor(a!)
argmin(Tensor self, int? dim=None, bool keepdim=False) -> Tensor
argmin.out(Tensor self, int? dim=None, bool keepdim=False, *, Tensor(a!) out) -> Tensor(a!)
min(Tensor self) -> Tensor
min.out(Tensor self, *, Tensor(a!) out) -> Tensor(a!)
min.dim(Tensor self, int dim, bool keepdim=False) -> (Tensor values, Tensor indices)
min.dim_min(Tensor self, int dim, bool keepdim=False, *, Tensor(a!) values, Tensor(b!) indices) -> (Tensor(a!) values, Tensor(b!) indices)
gather(Tensor self, int dim, Tensor index) -> Tensor
gather.out(Tensor self, int dim, Tensor index, *, Tensor(a!) out) -> Tensor(a!)
index_select(Tensor self, int dim, Tensor index) -> Tensor
index_select.out(Tensor self, int dim, Tensor index, *, Tensor(a!) out) -> Tensor(a!)
scatter_add(Tensor self, int dim, Tensor index, Tensor src) -> Tensor
scatter_add_(Tensor(a!) self, int dim, Tensor index, Tensor src) -> Tensor(a!)
scatter_add.out(Tensor self, int dim, Tensor index, Tensor src, *, Tensor(a!) out) -> Tensor(a!)
index_add(Tensor self, int dim, Tensor index, Tensor source, *, Scalar alpha=1) -> Tensor
index_add_(Tensor(a!) self, int dim, Tensor index, Tensor source, *, Scalar alpha=1) -> Tensor(a!)
index_add.out(Tensor self, int dim, Tensor index, Tensor source, *, Scalar alpha=1, Tensor(a!) out) -> Tensor(a!)
_scatter(Tensor self, int dim, Tensor index, Tensor src) -> Tensor
any(Tensor self, int[1]? dim=None, bool keepdim=False) -> Tensor
any.out(Tensor self, int[1]? dim=None, bool keepdim=False, *, Tensor(a!) out) -> Tensor(a!)
all(Tensor self, int[1]? dim=None, bool keepdim=False) -> Tensor
all.out(Tensor self, int[1]? dim=None, bool keepdim=False, *, Tensor(a!) out) -> Tensor(a!)
masked_select(Tensor self, Tensor mask) -> Tensor
nonzero(Tensor self) -> Tensor
_unpack(Tensor self, Tensor mask) -> Tensor
_times_sign(Tensor self, Tensor weight) -> Tensor
_norm_slope(Tensor self, Tensor norm, Tensor weight, *, Scalar power, bool odd, bool linear) -> Tensor
vector_norm(Tensor self, float ord=2., int[1]? dim=None, bool keepdim=False, *, ScalarType? dtype=None) -> Tensor
vector_norm.out(Tensor self, float ord=2., int[1]? dim=None, bool keepdim=False, *, ScalarType? dtype=None, Tensor(a!) out) -> Tensor(a!)
_leaky(Tensor self, Tensor x, Tensor slope, *, bool passes) -> Tensor
_prelu(Tensor self, Tensor weight) -> Tensor
_spread_runs(Tensor x, Tensor indices, int? dim=None) -> Tensor
_collect_runs(Tensor x, Tensor indices, int? dim=None) -> Tensor
cummax(Tensor self, int? dim=None) -> (Tensor values, Tensor indices)
cummax.out(Tensor self, int? dim=None, *, Tensor(a!) values, Tensor(b!) indices) -> (Tensor(a!) values, Tensor(b!) indices)
cummin(Tensor self, int? dim=None) -> (Tensor values, Tensor indices)
cummin.out(Tensor self, int? dim=None, *, Tensor(a!) values, Tensor(b!) indices) -> (Tensor(a!) values, Tensor(b!) indices)
topk(Tensor self, SymInt k, int dim=-1, bool largest=True, bool sorted=True) -> (Tensor values, Tensor indices)
topk.values(Tensor self, SymInt k, int dim=-1, bool largest=True, bool sorted=True, *, Tensor(a!) values, Tensor(b!) indices) -> (Tensor(a!) values, Tensor(b!) indices)
unfold(Tensor self, int[2] kernel_size, int[2] dilation=1, int[2] padding=0, int[2] stride=1) -> Tensor
fold(Tensor self, SymInt[2] output_size, int[2] kernel_size, int[2] dilation=1, int[2] padding=0, int[2] stride=1) -> Tensor
to.dtype(Tensor(a) self, ScalarType dtype, bool non_blocking=False, bool copy=False, MemoryFormat? memory_format=None) -> Tensor(a)
total_norm(Tensor[] tensors, float p=2.) -> Tensor
prelu(Tensor self, Tensor weight) -> Tensor""",
    )


@pytest.mark.parametrize(
    "overload",
    [each for each in OVERLOADS if each.numbers != each.op.operands and each.op.name not in OWN_ARGUMENTS],
    ids=lambda each: each.full_name,
)
def test_opcheck(overload):
    def operand(position, name):
        if name in overload.numbers:
            return 1.5
        x = rand(4, 3).t() if position % 2 == 0 else rand(3, 4)
        x = x.double() if overload.name == "_quotient_if_normal" else x
        if name == "indices":
            return x.cummax(1).indices
        if name == "self" and overload.name == "_leaky":  # a gate, which has no gradient
            return x
        return x > 0 if name == "condition" else x.requires_grad_(overload.form == "new")

    args = [operand(*pair) for pair in enumerate(overload.op.operands)]
    kwargs = {"dtype": torch.float64} if overload.name == "_to_copy" else {}
    examples = {"dim": 1, "power": 1.3, "odd": True, "linear": False, "passes": True}
    kwargs |= {name: value for name, value in examples.items() if name in overload.positions}
    if overload.form == "out":
        results = tree_leaves(overload.functional.handle(*args, **kwargs))
        kwargs |= dict(zip(overload.op.outputs, map(torch.ones_like, results)))
    assert set(torch.library.opcheck(overload.handle, args, kwargs).values()) == {"SUCCESS"}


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


def block(x, y, bias):
    hidden = ops.add(triton_ops.mul(triton_ops.silu(x), y), bias, alpha=2)
    hidden = triton_ops.where(y > 0, triton_ops.div(hidden, 3), triton_ops.neg(hidden))
    return triton_ops.to(triton_ops.sub_(hidden, 1), torch.float64)


class Block(torch.nn.Module):
    def forward(self, x, y, bias):
        return block(x, y, bias)


def block_inputs(rows=6):
    return rand(8, rows).t(), rand(rows, 8), rand(8)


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
    assert ran == {"cumsum", "logcumsumexp", "cummax", "cummin", "_weighted_sum", "_collect_runs"}


def test_inductor_fuses_plain_reductions():
    def squared_distances(x, y):
        return triton_ops.sum(triton_ops.mul(x - y, x - y), 1)

    x, y = rand(40, 6).t(), rand(40)
    metrics.reset()
    with torch._inductor.config.patch(force_disable_caches=True):
        result = torch.compile(squared_distances, fullgraph=True)(x, y)
    assert metrics.generated_kernel_count == 1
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


def test_compiled_with_a_size_that_depends_on_data():
    def doubled(x):
        picked = x[x > 0]
        return triton_ops.cumsum(triton_ops.add(picked, triton_ops.vector_norm(picked)), 0)

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert_same(torch.compile(doubled, backend="aot_eager", fullgraph=True)(x := rand(20)), doubled(x))


def test_compiled_bad_input_is_refused():
    with pytest.raises(RuntimeError, match="can't be cast"):
        torch.compile(triton_ops.add_, backend="aot_eager", fullgraph=True)(rand(3, dtype=torch.int32), 0.5)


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


def test_meta_tensors():
    result = triton_ops.add(torch.empty(3, 2**40, device="meta").t(), 1)
    assert result.is_meta and result.stride() == (1, 2**40)


@pytest.mark.parametrize(
    "function", [lambda x: ops.add(x, x), lambda x: triton_ops.add(x, x)], ids=["ops", "function"]
)
def test_toggling_the_flag_recompiles(function):
    backend = CompileCounterWithBackend("aot_eager")
    compiled, x = torch.compile(function, backend=backend, fullgraph=True), rand(3, 4).t()
    for in_place in (True, False, True, False):
        with flags.override(use_stride_compute_kernel=in_place):
            assert_close(compiled(x), function(x), check_stride=True)
            assert compiled(x).is_contiguous() != in_place
    assert backend.frame_count == 2


def test_overriding_the_flag_inside_a_compiled_function():
    def both(x):
        with flags.override(use_stride_compute_kernel=False):
            staged = ops.add(x, x)
        return staged, ops.add(x, x)

    x = rand(3, 4).t()
    assert_close(torch.compile(both, backend="aot_eager")(x), both(x), check_stride=True)


def test_a_cached_graph_does_not_outlive_our_source(monkeypatch):
    def doubled(x):
        return triton_ops.sum(x) * 2

    def cache_hits():
        torch.compiler.reset()
        counters.clear()
        torch.compile(doubled, fullgraph=True)(rand(3))
        return counters["aot_autograd"]["autograd_cache_hit"]

    cache_hits()
    assert cache_hits() == 1
    another = uuid.uuid4().hex
    monkeypatch.setattr("triton_ops.library.tracing._source_digest", lambda: another)
    assert cache_hits() == 0


WARM_CACHE = f"""
import sys, torch, triton_ops
from torch._dynamo.utils import counters
x = torch.ones(3, 4, device={DEVICE!r}).t()
compiled = torch.compile(lambda x: torch.ops.triton_ops.add(x, x), fullgraph=True)
for value in sys.argv[1:]:
    triton_ops.flags.use_stride_compute_kernel = value == "on"
    print(compiled(x).stride())
print(counters["inductor"]["fxgraph_cache_hit"])
"""


def test_toggling_the_flag_with_a_warm_disk_cache(tmp_path):
    def run(*values):
        done = run_python(
            "-c",
            WARM_CACHE,
            *values,
            TORCHINDUCTOR_CACHE_DIR=str(tmp_path),
            TORCHINDUCTOR_COMPILE_THREADS="1",
        )
        assert done.returncode == 0, done.stderr
        return done.stdout.splitlines()

    assert run("on") == ["(1, 4)", "0"]
    assert run("off", "on") == ["(3, 1)", "(1, 4)", "1"]
