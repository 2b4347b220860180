"""Bad input raises eager's exception type, and nothing is written."""

import pytest
import torch
from expecttest import assert_expected_inline
from helpers import DEVICE, assert_same, rand

import triton_ops


class Eager:
    def __getattr__(self, name):
        if name in ("silu", "unfold", "fold", "prelu"):
            return getattr(torch.nn.functional, name)
        if name == "vector_norm":
            return torch.linalg.vector_norm
        return getattr(torch.Tensor if name.endswith("_") else torch, name)


BAD_CALLS = {
    "shapes": lambda ns, x, i: ns.add(x, x[:3, :2]),
    "empty_shapes": lambda ns, x, i: ns.mul(x[:0], x[:2]),
    "in_place_grows": lambda ns, x, i: ns.add_(x[0], rand(4, 4)),
    "copy_grows": lambda ns, x, i: ns.copy_(x[0], rand(1, 4)),
    "out_is_a_smaller_input": lambda ns, x, i: ns.add(row := x[0], rand(4, 4), out=row),
    "float_into_int": lambda ns, x, i: ns.add_(i, 0.5),
    "empty_float_into_int": lambda ns, x, i: ns.add_(i[:0], 0.5),
    "true_division_into_int": lambda ns, x, i: ns.div_(i, 2),
    "out_narrower": lambda ns, x, i: ns.mul(x, x, out=i),
    "neg_out_dtype": lambda ns, x, i: ns.neg(i, out=x),
    "where_out_dtype": lambda ns, x, i: ns.where(i > 0, i, i, out=x),
    "float_alpha": lambda ns, x, i: ns.add_(i, i, alpha=1.0),
    "bool_alpha": lambda ns, x, i: ns.add_(x, x, alpha=True),
    "alpha_overflows": lambda ns, x, i: ns.add_(i, i, alpha=2**31),
    "negated_alpha_overflows": lambda ns, x, i: ns.sub_(i, i, alpha=-(2**31)),
    "where_overflows": lambda ns, x, i: ns.where(x > 0, i, 2**31),
    "sub_bool": lambda ns, x, i: ns.sub_(x, x > 0),
    "neg_bool": lambda ns, x, i: ns.neg(x > 0),
    "floor_bool": lambda ns, x, i: ns.div(x > 0, x > 0, rounding_mode="floor"),
    "rounding_mode": lambda ns, x, i: ns.div_(x, x, rounding_mode="up"),
    "silu_int": lambda ns, x, i: ns.silu(i),
    "condition": lambda ns, x, i: ns.where(x, x, x),
    "memory_format": lambda ns, x, i: ns.clone(x, memory_format=torch.channels_last),
    "scan_dim": lambda ns, x, i: ns.cumsum_(x, 2),
    "scan_dim_of_empty": lambda ns, x, i: ns.cumprod(x[:0], -3),
    "scan_dim_of_single": lambda ns, x, i: ns.logcumsumexp(x[0, 0], 1),
    "scan_dtype_and_out": lambda ns, x, i: ns.cumsum(i, 0, dtype=torch.int64, out=x),
    "scan_dtype_in_place": lambda ns, x, i: ns.cumsum_(x, 0, dtype=torch.float64),
    "scan_to_bool": lambda ns, x, i: ns.cumsum(i, 0, dtype=torch.bool),
    "logcumsumexp_int": lambda ns, x, i: ns.logcumsumexp(i, 0),
    "indices_dtype": lambda ns, x, i: ns.cummax(2 * x, 0, out=(x, i)),
    "reduction_dim": lambda ns, x, i: ns.sum(x, (0, 2)),
    "reduction_dim_twice": lambda ns, x, i: ns.amax(x, (1, -1)),
    "reduction_dim_of_empty": lambda ns, x, i: ns.any(x[:0], 2),
    "reduction_dtype_and_out": lambda ns, x, i: ns.sum(i, 0, dtype=torch.int64, out=x[0]),
    "mean_int": lambda ns, x, i: ns.mean(i),
    "logsumexp_into_int": lambda ns, x, i: ns.logsumexp(x, 0, out=i[0]),
    "amax_out_dtype": lambda ns, x, i: ns.amax(i, 0, out=x[0]),
    "amax_of_nothing": lambda ns, x, i: ns.amax(x[:0]),
    "max_of_nothing": lambda ns, x, i: ns.max(x[:0]),
    "max_along_nothing": lambda ns, x, i: ns.max(x[:0], 0),
    "argmax_of_nothing": lambda ns, x, i: ns.argmax(x[:0]),
    "argmax_bool": lambda ns, x, i: ns.argmax(x > 0),
    "argmax_out_dtype": lambda ns, x, i: ns.argmax(x, 0, out=i[0]),
    "any_out_dtype": lambda ns, x, i: ns.any(x, 0, out=i[0]),
    "norm_int": lambda ns, x, i: ns.vector_norm(i),
    "norm_narrowed": lambda ns, x, i: ns.vector_norm(x, dtype=torch.float16),
    "norm_complex_order": lambda ns, x, i: ns.vector_norm(x, 1j),
    "norm_named_order": lambda ns, x, i: ns.vector_norm(x, "fro"),
    "norm_without_identity": lambda ns, x, i: ns.vector_norm(x[:0], -1.5, 0, out=x[1]),
    "topk_k": lambda ns, x, i: ns.topk(x, 5),
    "topk_negative_k": lambda ns, x, i: ns.topk(x, -1),
    "topk_dim": lambda ns, x, i: ns.topk(x, 1, 2),
    "topk_out_dtype": lambda ns, x, i: ns.topk(2 * x, 4, out=(x, i)),
    "mask_dtype": lambda ns, x, i: ns.masked_select(x, i),
    "mask_shape": lambda ns, x, i: ns.masked_select(x, i[:3] > 0),
    "nonzero_out_dtype": lambda ns, x, i: ns.nonzero(x, out=i),
    "gather_index_dtype": lambda ns, x, i: ns.gather(x, 0, x),
    "gather_rank": lambda ns, x, i: ns.gather(x, 0, i[0] * 0),
    "gather_size": lambda ns, x, i: ns.gather(x[:, :3], 0, i * 0),
    "gather_into_its_input": lambda ns, x, i: ns.gather(x, 0, i * 0, out=x),
    "scatter_source_size": lambda ns, x, i: ns.scatter_add_(x, 0, i * 0, rand(3, 4)),
    "scatter_source_dtype": lambda ns, x, i: ns.scatter_add_(x, 0, i * 0, i),
    "scatter_into_its_source": lambda ns, x, i: ns.scatter_add_(x, 0, i * 0, x),
    "index_add_shape": lambda ns, x, i: ns.index_add_(x, 0, i[0] * 0, rand(4, 3)),
    "index_add_matrix": lambda ns, x, i: ns.index_add_(x, 0, i * 0, rand(16, 4)),
    "unfold_too_small": lambda ns, x, i: ns.unfold(x[None], 3, dilation=2),
    "unfold_rank": lambda ns, x, i: ns.unfold(x[None, None, None], 2),
    "unfold_stride": lambda ns, x, i: ns.unfold(x[None], 2, stride=0),
    "unfold_padding": lambda ns, x, i: ns.unfold(x[None], 2, padding=-1),
    "fold_blocks": lambda ns, x, i: ns.fold(x, 4, 2),
    "fold_rows": lambda ns, x, i: ns.fold(x, 4, 3),
    "prelu_channels": lambda ns, x, i: ns.prelu(x, x[0, :3]),
    "prelu_dtypes": lambda ns, x, i: ns.prelu(x, x[0].double()),
    "one_out_for_two": lambda ns, x, i: ns.cummax(2 * x, 0, out=x),
    "string": lambda ns, x, i: ns.add_(x, "1"),
    "number_for_tensor": lambda ns, x, i: ns.neg(1),
    "devices": lambda ns, x, i: ns.add(x, x.to("meta" if DEVICE == "cpu" else "cpu")),
    "own_transpose": lambda ns, x, i: ns.add_(x, x.t()),
    "shifted": lambda ns, x, i: ns.copy_(x[1:], x[:-1]),
    "own_row": lambda ns, x, i: ns.mul(x[0], 2 * x, out=x),
    "expanded_target": lambda ns, x, i: ns.add_(x[0].expand(4, 4), 1),
    "leaf": lambda ns, x, i: ns.mul_(x.requires_grad_(), 2),
    "view_of_leaf": lambda ns, x, i: ns.mul_(x.requires_grad_()[0], 2),
    "one_of_several_views": lambda ns, x, i: ns.mul_((x.requires_grad_() * 1).unbind()[0], 2),
    "out_with_grad": lambda ns, x, i: ns.add(rand(4, 4).requires_grad_(), 1, out=x),
}


def error_of(call, ns):
    x, i = rand(4, 4), rand(4, 4, dtype=torch.int32)
    before = x.clone(), i.clone()
    with pytest.raises((RuntimeError, TypeError, IndexError)) as raised:
        call(ns, x, i)
    assert_same((x.detach(), i), before)
    assert x._version == i._version == 0 or ns is not triton_ops
    return raised.value


@pytest.mark.parametrize("name", BAD_CALLS)
def test_same_exception_as_eager(name, path_flags):
    for _ in range(2):  # the second call may find a cached plan
        assert type(error_of(BAD_CALLS[name], triton_ops)) is type(error_of(BAD_CALLS[name], Eager()))


def test_messages():
    messages = [f"{error_of(call, triton_ops)}" for name, call in BAD_CALLS.items() if name != "devices"]
    assert_expected_inline(
        "\n".join(dict.fromkeys(messages)),
        """\
triton_ops.add: shapes [4, 4] and [3, 2] do not broadcast: size 4 must match size 3 at dim 0
triton_ops.mul: shapes [0, 4] and [2, 4] do not broadcast: size 0 must match size 2 at dim 0
triton_ops.add_: output with shape [4] doesn't match the broadcast shape [4, 4]
triton_ops.copy_: output with shape [4] doesn't match the broadcast shape [1, 4]
triton_ops.add: output with shape [4] doesn't match the broadcast shape [4, 4]
triton_ops.add: result type torch.float32 can't be cast to the desired output type torch.int32
triton_ops.div: result type torch.float32 can't be cast to the desired output type torch.int32
triton_ops.mul: result type torch.float32 can't be cast to the desired output type torch.int32
triton_ops.neg: expected out to be torch.int32, but it is torch.float32
triton_ops.where: expected out to be torch.int32, but it is torch.float32
triton_ops.add: For integral input tensors, argument alpha must not be a floating point number.
triton_ops.add: Boolean alpha only supported for Boolean results.
triton_ops.add: alpha=2147483648 cannot be converted to type int32 without overflow
triton_ops.sub: alpha=-2147483648 cannot be converted to type int32 without overflow
triton_ops.where: other=2147483648 cannot be converted to type int32 without overflow
triton_ops.sub: Subtraction with a bool operand is not supported. Use `^` or `~` on masks.
triton_ops.neg: Negation of a bool tensor is not supported. Use `~` to invert a mask.
triton_ops.div: rounding_mode='floor' is not implemented for bool
triton_ops.div: expected rounding_mode to be one of None, 'trunc', or 'floor' but found 'up'
triton_ops.silu: not implemented for int32
triton_ops.where: expected condition to be a boolean tensor, but got dtype torch.float32
triton_ops.clone: required rank 4 tensor to use channels_last format
triton_ops.cumsum: Dimension out of range (expected to be in range of [-2, 1], but got 2)
triton_ops.cumprod: Dimension out of range (expected to be in range of [-2, 1], but got -3)
triton_ops.logcumsumexp: Dimension out of range (expected to be in range of [-1, 0], but got 1)
triton_ops.cumsum: expected out to be torch.int64, but it is torch.float32
triton_ops.cumsum: expected out to be torch.float64, but it is torch.float32
triton_ops.cumsum: not implemented for a bool result
triton_ops.logcumsumexp: not implemented for int32
triton_ops.cummax: expected indices to be torch.int64, but it is torch.int32
triton_ops.sum: Dimension out of range (expected to be in range of [-2, 1], but got 2)
triton_ops.amax: dim 1 appears multiple times in the list of dims
triton_ops.any: Dimension out of range (expected to be in range of [-2, 1], but got 2)
triton_ops.sum: expected out to be torch.int64, but it is torch.float32
triton_ops.mean: the result must be a floating point type, but it is torch.int32
triton_ops.logsumexp: expected out to be torch.float32, but it is torch.int32
triton_ops.amax: expected out to be torch.int32, but it is torch.float32
triton_ops.amax: Expected reduction dim to be specified for input.numel() == 0.
triton_ops.max: Expected reduction dim to be specified for input.numel() == 0.
triton_ops.max: Expected reduction dim 0 to have non-zero size.
triton_ops.argmax: Expected reduction dim to be specified for input.numel() == 0.
triton_ops.argmax: does not support bool input
triton_ops.argmax: expected out to be torch.int64, but it is torch.int32
triton_ops.any: expected out to be torch.bool, but it is torch.int32
triton_ops.vector_norm: Expected floating point types, but got torch.int32 and dtype=None
triton_ops.vector_norm: the input's torch.float32 should be convertible without narrowing to torch.float16
triton_ops.vector_norm: Expected a non-complex scalar as the order of norm.
triton_ops.vector_norm: argument 'ord' cannot be a str
triton_ops.vector_norm: cannot compute the -1.5 norm on the dimension 0 because this dimension is empty and the operation does not have an identity
triton_ops.topk: selected index k out of range: k is 5, and dimension 1 has size 4
triton_ops.topk: selected index k out of range: k is -1, and dimension 1 has size 4
triton_ops.topk: Dimension out of range (expected to be in range of [-2, 1], but got 2)
triton_ops.topk: expected indices to be torch.int64, but it is torch.int32
triton_ops.masked_select: expected BoolTensor for mask, but got torch.int32
triton_ops.masked_select: shapes [4, 4] and [3, 4] do not broadcast: size 4 must match size 3 at dim 0
expected the out of triton_ops.nonzero to be torch.int64, but it is torch.int32
triton_ops.gather: Expected dtype int32 or int64 for index, but got torch.float32
triton_ops.gather: Index tensor must have the same number of dimensions as input tensor
triton_ops.gather: Size does not match at dimension 1: expected index [4, 4] to be no larger than input [4, 3]
triton_ops.gather: unsupported operation: some elements of the input tensor and the written-to tensor refer to a single memory location. Please clone() the tensor before performing the operation.
triton_ops.scatter_add: Size does not match at dimension 0: expected index [4, 4] to be no larger than source [3, 4]
triton_ops.scatter_add: expected the source to be torch.float32, but it is torch.int32
triton_ops.scatter_add_: unsupported operation: some elements of the input tensor and the written-to tensor refer to a single memory location. Please clone() the tensor before performing the operation.
triton_ops.index_add: expected the source to have shape [4, 4], not [4, 3]
triton_ops.index_add: Index is supposed to be a vector, but has shape [4, 4]
triton_ops.unfold: no sliding block fits an image of size [4, 4] with kernel_size=[3, 3], dilation=[2, 2], padding=[0, 0], stride=[1, 1]
triton_ops.unfold: Expected a 3D or 4D (batch mode) tensor with at most an empty batch, but got [1, 1, 1, 4, 4]
triton_ops.unfold: stride should be at least 1, but got [0, 0]
triton_ops.unfold: padding should be at least 0, but got [-1, -1]
triton_ops.fold: Expected 9 sliding blocks for this geometry, but the input has 4
triton_ops.fold: Expected the input's 4 rows to be divisible by the kernel's 9 elements
triton_ops.prelu: found 3 weights for 4 channel(s)
triton_ops.prelu: the input is torch.float32, but the weight is torch.float64
triton_ops.cummax: out must be 2 tensor(s)
triton_ops.add: argument 'other' cannot be a str
triton_ops.neg: expected a Tensor, but got (int)
triton_ops.add_: unsupported operation: some elements of the input tensor and the written-to tensor refer to a single memory location. Please clone() the tensor before performing the operation.
triton_ops.copy_: unsupported operation: some elements of the input tensor and the written-to tensor refer to a single memory location. Please clone() the tensor before performing the operation.
triton_ops.mul: unsupported operation: some elements of the input tensor and the written-to tensor refer to a single memory location. Please clone() the tensor before performing the operation.
triton_ops.add_: unsupported operation: more than one element of the written-to tensor refers to a single memory location. Please clone() the tensor before performing the operation.
triton_ops.mul_: a leaf Variable that requires grad is being used in an in-place operation.
triton_ops.mul_: a view of a leaf Variable that requires grad is being used in an in-place operation.
triton_ops.mul_: a view that was made without grad mode, or by a function that returns several views, is being used in an in-place operation.
triton_ops.add: functions with out=... arguments don't support automatic differentiation, but one of the arguments requires grad.""",
    )


@pytest.mark.parametrize(
    "call",
    [
        lambda x: triton_ops.add_(x[:, 1:], x[:, :-1]),
        lambda x: triton_ops.sub_(x, x[:, :1]),
        lambda x: triton_ops.cumsum(x[:-1], 0, out=x[1:]),
        lambda x: triton_ops.cumsum(x.t(), None, out=x.flatten()),
        lambda x: triton_ops.cummax(rand(4, 2, dtype=torch.int64), 0, out=(x.view(torch.int64),) * 2),
        lambda x: triton_ops.neg_(x.flatten().unfold(0, 3, 2)),
        lambda x: triton_ops.copy_(x, x.view(torch.int16)[:, :4]),
    ],
    ids=[
        "shifted_columns",
        "own_column",
        "shifted_scan",
        "flattened_scan",
        "one_tensor_for_both",
        "windows",
        "narrower_elements",
    ],
)
def test_overlap_that_eager_lets_race(call):
    assert "single memory location" in str(error_of(lambda ns, x, i: call(x), triton_ops))


def test_views_that_interleave_without_touching(path_flags):
    x = rand(6, 8)
    expected = x.clone()
    for ns, y in ((triton_ops, x), (Eager(), expected)):
        ns.add_(y[:, 0], y[:, 1])
        ns.mul_(y[:, ::2], y[:, 1::2])
        ns.sub_(y[:, :4], y[:, 4:])
        ns.mul_(y, y)
        ns.add(y[:3], y[3:], out=y[3:])
    assert_same(x, expected)


def test_a_cached_plan_still_checks_addresses_and_numbers():
    x, i = rand(20), rand(4, dtype=torch.int8)
    triton_ops.add_(x[:8], x[12:])
    with pytest.raises(RuntimeError, match="single memory location"):
        triton_ops.add_(x[:8], x[4:12])
    triton_ops.add(i, i, alpha=2)
    with pytest.raises(RuntimeError, match="overflow"):
        triton_ops.add(i, i, alpha=200)


def test_inference_tensors_are_written_only_in_inference_mode():
    with torch.inference_mode():
        x = triton_ops.add_(torch.ones(3, device=DEVICE), 1)
    with pytest.raises(RuntimeError, match="inference tensor"):
        triton_ops.add_(x, 1)
    assert x.tolist() == [2, 2, 2]


def test_out_is_resized_as_in_eager(path_flags, recwarn):
    x = rand(3, 4).t()
    out = triton_ops.neg(x, out=rand(0))
    assert not recwarn.list
    assert_same(out, -x)
    assert out.stride() == ((1, 4) if triton_ops.flags.use_stride_compute_kernel else (3, 1))
    with pytest.warns(UserWarning, match="was resized"):
        assert_same(triton_ops.neg(x, out=rand(2)), -x)
