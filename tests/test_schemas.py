"""The registered overloads: their schemas, and what torch.library checks of them."""

import pytest
import torch
from expecttest import assert_expected_inline
from helpers import rand
from torch.utils._pytree import tree_leaves

import registry
import triton_ops
from triton_ops.library.register import REGISTERED

ops = torch.ops.triton_ops

pytestmark = pytest.mark.usefixtures("fresh_compiler")


OVERLOADS = [overload for caller in REGISTERED.values() for overload in caller.overloads]


# test_selection.py checks these.
OWN_ARGUMENTS = {entry.name for entry in registry.SELECTIONS} | {"_scatter", "_unpack"}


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


def test_meta_tensors():
    result = triton_ops.add(torch.empty(3, 2**40, device="meta").t(), 1)
    assert result.is_meta and result.stride() == (1, 2**40)
