"""Every pointwise op against eager and float64: dtypes, special values, numbers, and the forms that write."""

import math

import numpy as np
import pytest
import torch
from extremes import rounded, wide
from helpers import DEVICE, assert_matches, assert_same, each_pointwise, mixed_layouts, rand, tensor
from special_values import combinations, special_values

import triton_ops
from perf.measure.accuracy import ulps
from triton_ops import dtypes
from triton_ops.testing import assert_matches_eager
from triton_ops.testing.compare import Rule, in_float64, value_mismatch

f64, f32, bf16, i16 = torch.float64, torch.float32, torch.bfloat16, torch.int16

DIVIDES_INTEGERS = ("div-trunc", "div-floor", "floor_divide", "fmod", "remainder")
TIES_OF_ZEROS = ("maximum", "minimum", "fmax", "fmin", "clamp", "relu")  # either may win


def in_eager(entry, *operands):
    """Halves compute in fp32, where eager rounds between the steps of some ops."""
    wide = [x.float() if x.dtype in dtypes.HALVES and entry.name != "nan_to_num" else x for x in operands]
    result = entry.eager(*wide, **entry.kwargs)
    narrow = next((x.dtype for x in operands if x.dtype in dtypes.HALVES), None)
    return result.to(narrow) if narrow and result.is_floating_point() and entry.name != "to" else result


def eager_accepts(entry, operands):
    try:
        entry.eager(*operands, **entry.kwargs)
    except (RuntimeError, TypeError):
        return False
    return True


@each_pointwise()
def test_special_values_in_every_dtype(entry):
    for dtype in entry.dtypes:
        operands = combinations(entry, special_values, dtype)
        if entry.id in DIVIDES_INTEGERS and not dtype.is_floating_point:  # these two are unspecified
            operands[1] = operands[1][(operands[1] != 0) & (operands[1] != -1)][:, None]
        if (entry.name, dtype) == ("hardtanh", torch.uint8):  # which cannot hold the default of -1
            assert_matches(entry.ours, entry.eager, *operands, 1, 7)
            with pytest.raises(RuntimeError):
                entry.ours(*operands)
            continue
        ours = entry.ours(*operands, **entry.kwargs)
        if dtype == torch.bool and not eager_accepts(entry, operands):  # we take a few more
            expected = in_eager(entry, *(x.byte() for x in operands)).to(ours.dtype)
        else:
            expected = in_eager(entry, *operands)
        assert ours.dtype == expected.dtype

        def exact(operands=operands):
            wide = [x if x.dtype == torch.bool and entry.mask is not None else x.double() for x in operands]
            return (entry.precise or entry.eager)(*wide, **entry.kwargs)

        assert value_mismatch(ours, expected, exact) is None, dtype
        if entry.name not in TIES_OF_ZEROS and (DEVICE, entry.id) != ("cpu", "gelu"):  # oneDNN loses the sign
            zeros = (ours == 0) & (expected == 0)
            assert_same(ours.signbit() & zeros, expected.signbit() & zeros)


@each_pointwise(lambda entry: entry.dtypes != dtypes.SUPPORTED)
def test_refuses_no_dtype_that_eager_takes(entry):
    for dtype in set(dtypes.SUPPORTED) - set(entry.dtypes):
        operands = mixed_layouts(entry, dtype)
        assert not eager_accepts(entry, operands), dtype
        with pytest.raises(RuntimeError, match=f"triton_ops.{entry.name}"):
            entry.ours(*operands, **entry.kwargs)


def spread_out(count, dtype):
    """Half are ordinary, and half have any magnitude."""
    exponents = torch.empty(count, dtype=f64, device=DEVICE).uniform_(-1, 1) * math.log(
        torch.finfo(dtype).max
    )
    return (rand(count, dtype=f64) * torch.where(rand(count, dtype=torch.bool), exponents.exp(), 2)).to(dtype)


@each_pointwise(lambda entry: f32 in entry.dtypes)
def test_accuracy_over_the_whole_range(entry):
    count = 100_000 if DEVICE == "cuda" else 1000
    for dtype in dtypes.FLOATS if DEVICE == "cuda" else (bf16, f32):
        operands = entry.make_operands(
            lambda _, dtype: rand(count, dtype=dtype) if dtype == torch.bool else spread_out(count, dtype),
            dtype,
        )
        ours, eager = entry.ours(*operands, **entry.kwargs), in_eager(entry, *operands)
        exact = in_float64(entry.precise or entry.eager, operands, entry.kwargs)
        if dtype == f64:
            exact = in_long_double(entry, operands[0], exact)
        rule = Rule(atol=cancellation(entry, operands))
        assert value_mismatch(ours, eager, exact.clone, rule) is None, dtype


def in_long_double(entry, x, eagers):
    """Where eager cannot be its own reference: its tanh cancels, or its exponential leaves the range."""
    if entry.id == "gelu-tanh":
        with np.errstate(over="ignore"):
            gate = np.sqrt(2 / np.arctan(np.longdouble(1))) * (
                wide(x) + wide(x) ** 3 * np.longdouble("0.044715")
            )
            return rounded(wide(x) / (1 + np.exp(-gate)), f64).to(DEVICE)
    if entry.id not in ("sigmoid", "silu", "mish"):
        return eagers
    tail = np.exp(wide(x.clamp(max=0))) * (1 if entry.id == "sigmoid" else wide(x))
    return eagers.where(x > -708, rounded(tail, f64).to(DEVICE))


def cancellation(entry, operands):
    """The CPU rounds these ops' terms otherwise than the GPU, whose order we follow."""
    if entry.name == "gelu":  # eager's own error, which one element may be spared; the next test is stricter
        return 0 if (x := operands[0]).dtype in dtypes.HALVES else torch.finfo(x.dtype).eps / 2 * x.abs()
    if DEVICE == "cuda" or entry.name not in ("addcmul", "addcdiv", "lerp", "gelu", "logaddexp"):
        return 0
    terms = operands[:1] if entry.name == "addcmul" else operands[:2]
    return 2 * torch.finfo(f32).eps * sum(x.double().abs() for x in terms)


WORST_ULPS = {
    "acos": 0.8,
    "asin": 0.8,
    "atan": 1.2,
    "atan2": 1.5,
    "acosh": 1.6,
    "asinh": 1.6,
    "erf": 1.05,
    "gelu": 12,
    "hypot": 0.8,
    "pow": 1.5,
}


@each_pointwise(lambda entry: entry.id in WORST_ULPS)
def test_our_own_functions_in_units_in_the_last_place(entry):
    operands = [spread_out(1 << 20 if DEVICE == "cuda" else 8000, f32) for _ in range(entry.operands)]
    errors = ulps(entry.ours(*operands), in_float64(entry.precise or entry.eager, operands, {}))
    assert errors.max() <= WORST_ULPS[entry.id]


@each_pointwise(lambda entry: entry.has_in_place or entry.has_out)
def test_forms_that_write(entry):
    operands = mixed_layouts(entry, entry.dtypes[-1])
    expected = entry.ours(*operands, **entry.kwargs)
    if entry.has_out:
        out = torch.zeros(7, 10, dtype=expected.dtype, device=DEVICE)[:, ::2].t()
        assert entry.ours(*operands, out=out, **entry.kwargs) is out
        assert_same(out, expected)
    if entry.has_in_place:
        assert entry.ours_in_place(*operands, **entry.kwargs) is operands[0]
        assert_same(operands[0], expected.to(operands[0].dtype))


@each_pointwise(lambda entry: entry.numbers)
def test_numbers_in_each_place(entry):
    for dtype in {i16, bf16, f64} & set(entry.dtypes):
        for places in (places for places in entry.numbers if len(places) < entry.operands):
            for number in (3, -2.5) if f64 in entry.dtypes else (3,):
                operands = entry.make_operands(lambda _, dtype: rand(9, dtype=dtype), dtype)
                operands = [number + i if i in places else x for i, x in enumerate(operands)]
                assert_matches(entry.ours, entry.eager, *operands, **entry.kwargs)
    assert_matches(getattr(torch.ops.triton_ops, entry.name), entry.eager, *operands, **entry.kwargs)


@pytest.mark.parametrize("exponent", [0, 1, 2, 3, 0.5, -0.5, -1, -2, 2.5, -3, 7, math.inf, math.nan])
def test_pow_of_a_number(exponent):
    for dtype in (f32, f64):
        assert_matches(triton_ops.pow, torch.pow, special_values(dtype), exponent)


def test_integer_powers():
    assert triton_ops.pow(tensor([3, -3, 2]), tensor([39, 39, 64])).tolist() == [3**39, -(3**39), 0]
    assert triton_ops.pow(tensor([2, 1, -1, -1]), tensor([-1, -5, -3, -2])).tolist() == [0, 1, -1, 1]
    with pytest.raises(RuntimeError, match="integer powers"):
        triton_ops.pow(tensor([2]), -1)


@pytest.mark.parametrize("name", ["eq", "ne", "lt", "le", "gt", "ge", "fmod", "remainder"])
def test_results_that_jump_see_a_number_as_eager_does(name):
    x = tensor([0.1, 0.3, 100], bf16)
    for number in (0.1, 0.3):
        assert_same(getattr(triton_ops, name)(x, number), getattr(torch, name)(x, tensor([number], bf16)))


def test_a_shift_into_a_wider_out_keeps_the_promoted_type():
    x, out = tensor([32767], torch.int16), tensor([0], torch.int64)
    assert triton_ops.bitwise_left_shift(x, torch.full_like(x, 6), out=out).tolist() == [-64]
    x = x.expand(3, 2).contiguous().t()
    assert_matches_eager(triton_ops.bitwise_left_shift, x, torch.full_like(x, 6), out=out.new_empty(0))


def test_large_integers_compare_exactly():
    assert triton_ops.eq(tensor([2**62, 2**62 + 1]), 2**62 + 1).tolist() == [False, True]
    assert triton_ops.clamp(tensor([0]), 2**62 + 1).item() == 2**62 + 1


@pytest.mark.parametrize("dtype", [i16, bf16], ids=dtypes.short_name)
def test_clamp_with_one_bound(dtype):
    x = special_values(dtype)
    for name in ("min", "max"):
        for bound in (2, 2.5, rand(len(x), dtype=dtype), tensor(2.5, f64)):
            assert_matches(triton_ops.clamp, torch.clamp, x, **{name: bound})
    assert_matches(torch.ops.triton_ops.clamp, torch.clamp, x, None, 2)
    assert triton_ops.clamp(x, math.nan).isnan().all()
    assert_same(triton_ops.clamp_(x.clone(), max=2), x.clamp(max=2))


def test_fill():
    buffer = torch.zeros(4, 6, dtype=torch.int64, device=DEVICE)
    for value in (2**62 + 1, True, -2.7, tensor(3.5), torch.tensor(4)):
        expected = buffer.clone()
        expected[1:, ::2].t().fill_(value)
        triton_ops.fill_(buffer[1:, ::2].t(), value)
        assert_same(buffer, expected)
    assert triton_ops.fill_(rand(2, dtype=f64), 0.1).tolist() == [0.1, 0.1]


@pytest.mark.parametrize("value", [math.nan, math.inf, 300, 1e30])
def test_values_that_do_not_fit_are_refused(value):
    x = torch.ones(3, dtype=torch.int8, device=DEVICE)
    for call in (
        lambda: triton_ops.fill_(x, value),
        lambda: triton_ops.masked_fill_(x, x > 0, value),
        lambda: triton_ops.pad(x, (1, 1), value=value),
    ):
        with pytest.raises(RuntimeError, match="without overflow"):
            call()
    assert x.tolist() == [1, 1, 1]


def test_max_and_min_of_two_tensors():
    for name in ("max", "min"):
        assert_same(getattr(triton_ops, name)(a := rand(5), b := rand(2, 5)), getattr(torch, name)(a, b))


def test_a_power_of_a_number_is_contiguous_as_in_eager():
    assert assert_matches(triton_ops.pow, torch.pow, 2, rand(3, 5).t()).is_contiguous()
