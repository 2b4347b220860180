"""Dtypes, promotion, Python numbers and special values."""

import itertools

import numpy as np
import pytest
import torch
from helpers import (
    DEVICE,
    assert_matches,
    assert_same,
    each_op,
    mixed_layouts,
    operands_for,
    rand,
    tensor,
)

import triton_ops
from triton_ops import dtypes

every_dtype = pytest.mark.parametrize("dtype", dtypes.SUPPORTED, ids=dtypes.short_name)


@each_op(lambda entry: entry.family != "pointwise")
def test_every_dtype(entry):
    for dtype in entry.dtypes:
        operands = mixed_layouts(entry, dtype)
        assert_matches(entry.ours, entry.eager, *operands, **entry.kwargs)


def test_result_type_is_torchs():
    operands = [torch.empty(shape, dtype=dtype) for dtype in dtypes.SUPPORTED for shape in ((), (1,))]
    for pair in itertools.product([*operands, True, 2, 2.5, 1j], repeat=2):
        assert dtypes.result_type(pair) == torch.result_type(*pair), pair


@every_dtype
def test_mixed_dtypes(dtype):
    for other in dtypes.SUPPORTED:
        assert_matches(triton_ops.add, torch.add, rand(9, dtype=dtype), rand(9, dtype=other))


@every_dtype
def test_conversion(dtype):
    source = tensor(
        [0, 1, -1, 0.5, -1.5, 2.5, 100.7, -100.7, 1 + 2**-8, 1 + 3 * 2**-8, 127], torch.float64
    ).to(dtype)
    if dtype in (torch.int32, torch.int64):
        source = torch.cat([source, tensor([257, 65519, 65520, 2**24 + 1, -(2**31)], dtype)])
    for target in dtypes.SUPPORTED:
        assert_same(triton_ops.to(source, target, copy=True), source.to(target))


def test_to_returns_its_input_if_nothing_changes():
    x = rand(3, 4).t()
    assert triton_ops.to(x, x.dtype) is x
    assert torch.ops.triton_ops.to(x, x.dtype) is x
    assert triton_ops.to(x, x.dtype, memory_format=torch.contiguous_format).is_contiguous()


@pytest.mark.parametrize("dtype", dtypes.HALVES, ids=dtypes.short_name)
def test_copies_keep_every_bit(dtype):
    bits = torch.arange(-(2**15), 2**15, 3, device=DEVICE).to(torch.int16)
    assert_same(triton_ops.clone(bits.view(dtype)).view(torch.int16), bits)
    assert_same(triton_ops.to(bits.view(dtype), torch.float32), bits.view(dtype).float())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=dtypes.short_name)
def test_floor_division_does_not_round_up(dtype):
    assert triton_ops.div(tensor(1.0, dtype), tensor(0.1, dtype), rounding_mode="floor").item() == 9


def test_numbers_keep_full_precision():
    ones = torch.ones(3, dtype=torch.float64, device=DEVICE)
    assert triton_ops.mul(ones, 0.1).tolist() == [0.1] * 3
    assert triton_ops.add(ones - 1, ones, alpha=0.1).tolist() == [0.1] * 3
    assert triton_ops.where(ones > 0, 0.1, ones).tolist() == [0.1] * 3
    assert triton_ops.copy_(ones.clone(), 1e-320).tolist() == [1e-320] * 3
    assert triton_ops.mul(ones, -0.0).signbit().all()
    assert triton_ops.mul(ones, 2**63).tolist() == [2.0**63] * 3
    for number in (2**31 + 1, 2**62 + 1, -(2**63) + 1):
        assert triton_ops.add(ones.long(), number).tolist() == [number + 1] * 3
    assert triton_ops.mul(tensor([2**-10], torch.float16), 2.0**20).item() == 1024  # no fp16 holds the number


def test_single_values_keep_full_precision():
    assert triton_ops.mul(tensor([2**-10], torch.float16), tensor(2.0**20)).item() == 1024


def test_one_plan_serves_changing_numbers(fresh_plans):
    def misses(number):
        before = fresh_plans.misses
        assert_matches(triton_ops.mul, torch.mul, x, number)
        assert_matches(triton_ops.mul, torch.mul, x.bool(), number)
        return fresh_plans.misses - before

    x = rand(5)
    for first, second in ((2, 3), (2.0, 0.5), (True, False)):
        assert misses(first) and not misses(second)


def test_numpy_scalars_and_single_tensors_count_as_numbers():
    x = rand(5)
    assert_matches(triton_ops.add, torch.add, x, np.float32(2), alpha=np.int64(4))
    assert_matches(triton_ops.sub, torch.sub, x, x.flip(0), alpha=torch.tensor(2.0))


@pytest.mark.parametrize(
    ("dtype", "alpha"), [(torch.bool, False), (torch.bool, 256), (torch.uint8, -3), (torch.int8, 100)]
)
def test_integer_alpha(dtype, alpha):
    assert_matches(triton_ops.add, torch.add, rand(40, dtype=dtype), rand(40, dtype=dtype), alpha=alpha)


def test_default_dtype_is_followed():
    x = rand(5, dtype=torch.int32)
    assert triton_ops.div(x, x).dtype == triton_ops.add(x, 0.5).dtype == torch.float32
    torch.set_default_dtype(torch.float64)
    try:
        assert triton_ops.div(x, x).dtype == triton_ops.add(x, 0.5).dtype == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


def test_lower_ranks_do_not_widen():
    x = rand(5, dtype=torch.bfloat16)
    for single in (0.5, tensor(0.5, torch.float64), torch.tensor(0.5, dtype=torch.float64)):
        assert assert_matches(triton_ops.add, torch.add, x, single).dtype == torch.bfloat16
    assert_matches(triton_ops.sub, torch.sub, torch.tensor(3), x)
    assert_matches(triton_ops.where, torch.where, torch.tensor(True), x, -x)


def test_out_of_a_wider_dtype_gets_the_rounded_result():
    a, b = rand(50, dtype=torch.bfloat16), rand(50, dtype=torch.bfloat16)
    assert_same(triton_ops.mul(a, b, out=rand(50)), (a * b).float())
    assert_same(triton_ops.add(a > 0, b > 0, out=rand(50)), ((a > 0) | (b > 0)).float())


@each_op()
@pytest.mark.parametrize("shape", [(), (1,), (0,), (3, 0, 2), (1, 1, 5, 1)])
def test_degenerate_shapes(entry, shape, path_flags):
    operands = operands_for(entry, lambda _, dtype: rand(*shape, dtype=dtype))
    try:
        entry.eager(*operands, **entry.kwargs)
    except (IndexError, RuntimeError) as error:  # no elements have no maximum
        with pytest.raises(type(error), match="Expected reduction dim"):
            entry.ours(*operands, **entry.kwargs)
    else:
        assert_matches(entry.ours, entry.eager, *operands, **entry.kwargs)


def test_lazily_negated_views():
    x = torch.randn(5, dtype=torch.complex64, device=DEVICE).conj().imag
    assert x.is_neg()
    assert_same(triton_ops.add(x, 1), x + 1)
    expected = x * 2 + 1
    assert_same(triton_ops.add_(triton_ops.mul_(x, 2), 1), expected)
