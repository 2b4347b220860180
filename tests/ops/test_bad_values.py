"""A value that eager refuses on the CPU or on CUDA is refused, before anything is written."""

import contextlib
import math

import pytest
import torch
from bad_values import BAD_ELEMENTS, BAD_NUMBERS, ONLY_WE_REFUSE, i8, i32, u8
from extremes import on_the_cpu
from helpers import DEVICE, assert_same, run_python, tensor
from torch.nn import functional

import triton_ops
from triton_ops import flags


class Eager:
    def __getattr__(self, name):
        owner = functional if name in ("pad", "unfold", "fold", "hardtanh") else torch
        return getattr(torch.Tensor if name.endswith("_") else owner, name)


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
from bad_values import BAD_ELEMENTS, ONLY_WE_REFUSE
dtype, call = (BAD_ELEMENTS | ONLY_WE_REFUSE)[sys.argv[1]]
call(triton_ops, torch.ones(4, dtype=dtype, device="cuda"))
torch.cuda.synchronize()
"""


@pytest.mark.gpu
@pytest.mark.parametrize("name", [*BAD_ELEMENTS, *ONLY_WE_REFUSE])
def test_bad_elements_trip_a_device_assertion(name):
    assert "device-side assert" in run_python("-c", ON_THE_GPU, name).stderr


BAD_FOR_LOGITS = {
    "cross_entropy(x, n * 4)": "a target is outside",
    "nll_loss(x, -n)": "a target is outside",
    "linear_cross_entropy(x, x, n * 2)": "a target is outside",
    "sample(x.log() / 0)": "a row of logits",
    "sample(-x / 0)": "a row of logits",
    "filter_logits(x, top_p=n * 2)": "top_p must be",
}


@pytest.mark.gpu
@pytest.mark.parametrize("call", BAD_FOR_LOGITS)
def test_bad_targets_logits_and_options_trip_a_device_assertion(call):
    setting = "import torch, triton_ops; x = torch.ones(2, 4).cuda(); n = x[:, 0].long()"
    assert BAD_FOR_LOGITS[call] in run_python("-c", f"{setting}; triton_ops.{call}.cpu()").stderr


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
