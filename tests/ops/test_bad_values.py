"""A value that eager refuses on the CPU or on CUDA is refused, before anything is written."""

import contextlib
import math

import pytest
import torch
from extremes import _on_the_cpu as on_the_cpu
from helpers import DEVICE, assert_same, run_python, tensor
from torch.nn import functional

import triton_ops
from triton_ops import flags

u8, i8, i32, f16, f32 = torch.uint8, torch.int8, torch.int32, torch.float16, torch.float32


class Eager:
    def __getattr__(self, name):
        owner = functional if name in ("pad", "unfold", "fold", "hardtanh") else torch
        return getattr(torch.Tensor if name.endswith("_") else owner, name)


def zeros_in(x, *shape):
    return x.new_zeros(shape, dtype=torch.int64)


# Each gets a namespace, and four ones of the dtype.
BAD_NUMBERS = {
    "floor_divide": (i32, lambda ns, x: ns.floor_divide_(x, 0)),
    "div": (i32, lambda ns, x: ns.div_(x, False, rounding_mode="trunc")),
    "fmod": (u8, lambda ns, x: ns.fmod_(x, 256)),
    "remainder": (i8, lambda ns, x: ns.remainder_(x, 0)),
    "negative_power": (i32, lambda ns, x: ns.pow_(x, -1)),
    "negative_power_of_nothing": (i32, lambda ns, x: ns.pow(x[:0], -1)),
    "huge_power": (f16, lambda ns, x: ns.pow_(x, 1e5)),
    "fill": (i8, lambda ns, x: ns.fill_(x, 300)),
    "fill_of_nothing": (i8, lambda ns, x: ns.masked_fill(x[:0], x[:0] > 0, 300)),
    "negative_float_as_unsigned": (u8, lambda ns, x: ns.fill_(x, -1.0)),
    "pad": (u8, lambda ns, x: ns.pad(x, (1, 1), value=-1)),
    "clamp": (f16, lambda ns, x: ns.clamp_(x, 1e5)),
    "hardtanh": (f16, lambda ns, x: ns.hardtanh(x, -1e5, 1)),
    "alpha": (f16, lambda ns, x: ns.add_(x, x, alpha=10**5)),
    "weight": (f32, lambda ns, x: ns.lerp_(x, x, 1e39)),
    "index_add": (f32, lambda ns, x: ns.index_add_(x, 0, zeros_in(x, 4), x * 2, alpha=1e39)),
    "uint64_beside_bool": (torch.bool, lambda ns, x: ns.lt(x, 2**63)),
    "unfold": (f32, lambda ns, x: ns.unfold(x.view(1, 1, 2, 2), 2, padding=10**12)),
    "fold": (f32, lambda ns, x: ns.fold(x.view(1, 4, 1), 2**40, 1, stride=2**40)),
    "padding": (f32, lambda ns, x: ns.pad(x.view(1, 2, 2), [10**12] * 4)),
    "broadcast": (f32, lambda ns, x: ns.add(x[0].expand(2**40, 1), x[0].expand(2**40))),
    "cat": (f32, lambda ns, x: ns.cat([x[0].expand(2**62)] * 3)),
}
BAD_ELEMENTS = {
    "divisor": (i32, lambda ns, x: ns.floor_divide_(x, x.cumsum(0, dtype=i32) - 3)),
    "wrapped_divisor": (i8, lambda ns, x: ns.remainder_(x, x.new_full((), 256, dtype=i32))),
    "masked_fill": (i8, lambda ns, x: ns.masked_fill_(x, x > 0, x.new_full((), 300, dtype=i32))),
    "nan": (i32, lambda ns, x: ns.masked_fill(x, x > 0, x.new_full((), math.nan, dtype=f16))),
    "empty_slices": (f32, lambda ns, x: ns.index_select(x.new_zeros(3, 0), 0, zeros_in(x, 1) + 7)),
}
ONLY_WE_REFUSE = {
    "fill": (f16, lambda ns, x: ns.fill_(x, x.new_full((), 1e5, dtype=f32))),
    "index_add": (f32, lambda ns, x: ns.index_add(x[:0].view(3, 0), 0, zeros_in(x, 1) - 1, x[:0].view(1, 0))),
}
"""Eager refuses the same value in `masked_fill`, and the same index in `index_select`."""
ON_HOST = {**BAD_NUMBERS, **BAD_ELEMENTS}


def error_type(call, dtype, device):
    x = torch.ones(4, dtype=dtype, device=device)
    with pytest.raises((RuntimeError, IndexError, TypeError)) as raised:
        call(x)
    assert x.tolist() == [1] * 4
    return raised.type


@pytest.mark.parametrize("name", ON_HOST)
def test_eager_refuses_it_on_the_cpu(name):
    dtype, call = ON_HOST[name]
    with pytest.raises(RuntimeError):
        call(Eager(), torch.ones(4, dtype=dtype))


@pytest.mark.parametrize("way", ["kernel", "fallback", "compiled"])
@pytest.mark.parametrize("name", BAD_NUMBERS)
def test_bad_numbers(name, way):
    dtype, call = BAD_NUMBERS[name]

    def ours(x):
        return call(triton_ops, x)

    if way == "compiled":
        torch.compiler.reset()
        ours = torch.compile(ours, backend="aot_eager", fullgraph=True)
    with on_the_cpu() if way == "fallback" else contextlib.nullcontext():
        for _ in range(1 if way == "compiled" else 2):  # the second call may find a cached plan
            found = error_type(ours, dtype, "cpu" if way == "fallback" else DEVICE)
            assert issubclass(found, RuntimeError) if way == "compiled" else found is RuntimeError


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("name", [*BAD_ELEMENTS, *ONLY_WE_REFUSE])
def test_bad_elements_on_the_host(name, compiled):
    dtype, call = (BAD_ELEMENTS | ONLY_WE_REFUSE)[name]
    torch.compiler.reset()
    ours = torch.compile(call, backend="aot_eager", fullgraph=True) if compiled else call
    for way in (on_the_cpu(), flags.override(allow_fallback=DEVICE != "cpu")):
        with way:
            assert error_type(lambda x: ours(triton_ops, x), dtype, "cpu") is RuntimeError


ON_THE_GPU = """
import sys, torch, triton_ops
from test_bad_values import BAD_ELEMENTS, ONLY_WE_REFUSE
dtype, call = (BAD_ELEMENTS | ONLY_WE_REFUSE)[sys.argv[1]]
call(triton_ops, torch.ones(4, dtype=dtype, device="cuda"))
torch.cuda.synchronize()
"""


@pytest.mark.gpu
@pytest.mark.parametrize("name", [*BAD_ELEMENTS, *ONLY_WE_REFUSE])
def test_bad_elements_trip_a_device_assertion(name):
    assert "device-side assert" in run_python("-c", ON_THE_GPU, name).stderr


@pytest.mark.gpu
def test_routed_calls_keep_what_cuda_allows():
    x = torch.ones(4, dtype=i32, device="cuda")
    with triton_ops.enabled(route="all"):
        _ = x // 0, x % (x - 1), x.new_zeros(3, 0).index_select(0, x + 7)
        clamped = x.half().clamp(max=1e5)
    torch.cuda.synchronize()
    assert_same(clamped, x.half())


def test_what_just_fits_passes():
    x = tensor([1, 2], i8)
    assert triton_ops.masked_fill(x, x > 1, tensor(-128)).tolist() == [1, -128]
    assert triton_ops.fill_(x.half(), tensor(-math.inf)).tolist() == [-math.inf] * 2
    assert triton_ops.fill_(x.byte(), tensor(-1)).tolist() == [255] * 2
    assert triton_ops.floor_divide(x[:0], 0).shape == triton_ops.fmod(x[:0], tensor([0], i8)).shape == (0,)
    assert triton_ops.index_select(x[:0].view(3, 0), 0, tensor([2])).shape == (1, 0)


def test_the_lanes_past_a_divisors_end_are_no_zeros():
    for a, b in (
        (torch.ones(67, 131), torch.ones(131, 67).t()),
        (torch.ones(3, 808), torch.ones(808, 3).t()),
    ):
        for divisor in (b, b[0], b[:, :1], a):
            assert triton_ops.floor_divide(a.to(DEVICE, u8), divisor.to(DEVICE, u8)).all()


def test_a_symbolic_divisor_is_checked_with_each_call():
    torch.compiler.reset()
    compiled = torch.compile(triton_ops.floor_divide, backend="aot_eager", dynamic=True, fullgraph=True)
    assert compiled(tensor([6, 7]), 3).tolist() == [2, 2]
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        compiled(tensor([6, 7]), 0)


def test_the_error_names_the_size():
    with pytest.raises(RuntimeError, match=r"unfold: a result of size \[1, 4, 4000000000012000000000009\]"):
        triton_ops.unfold(torch.ones(1, 1, 4, 4, device=DEVICE), 2, padding=10**12)
