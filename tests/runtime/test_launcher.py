"""The launcher in C++ beside the rest of torch: modes, autograd, graphs, the profiler and fork."""

import ctypes
import warnings
from pathlib import Path

import pytest
import torch
from fake_driver import on_the_fake_driver
from helpers import DEVICE, assert_same, rand, run_python, tensor
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import triton_ops
from triton_ops.routing import api
from triton_ops.runtime import executor

pytestmark = pytest.mark.usefixtures("driver", "fresh_plans")
bf16, f64 = torch.bfloat16, torch.float64


def test_the_short_way_is_closed_to_whatever_must_see_a_call():
    x, seen = rand(3), []

    class Functions(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **(kwargs or {}))

    class Dispatches(TorchDispatchMode):
        __torch_dispatch__ = Functions.__torch_function__

    for _ in range(2):
        triton_ops.neg(x)
    for mode in (Functions, Dispatches):
        with mode():
            triton_ops.neg(x)
    assert seen == [torch.ops.triton_ops.neg.default] * 2
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        triton_ops.neg(x)
    assert "triton_ops::neg" in {event.name for event in profile.events()}
    with forward_ad.dual_level():
        assert_same(forward_ad.unpack_dual(triton_ops.neg(forward_ad.make_dual(x, x))).tangent, -x)
    assert_same(triton_ops.neg(torch.complex(x, x).conj().imag.contiguous()), x)
    assert_same(torch.vmap(triton_ops.neg)(x[None]), -x[None])
    triton_ops.softmax(half := x.to(bf16), 0)
    with torch.autocast(DEVICE, bf16):
        assert triton_ops.softmax(half, 0).dtype == half.softmax(0).dtype


def test_the_short_way_records_gradients_and_counts_versions():
    for _ in range(3):
        x, y, dims = rand(2, 3).requires_grad_(), rand(3), [1]
        total = triton_ops.sum(triton_ops.softmax(triton_ops.mul(x, y), 1), dims)
        dims[0] = 0
        found = torch.autograd.grad(total, x, y[:2])
        torch.testing.assert_close(found, torch.autograd.grad((x * y).softmax(1).sum(1), x, y[:2]))
        product = triton_ops.mul(x, y)
        assert triton_ops.add_(y, 1) is y and y._version == 1
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            product.sum().backward()


@on_the_fake_driver
def test_the_short_way_hands_torchs_warnings_to_python(monkeypatch):
    warn = ctypes.CDLL(str(Path(torch.__file__).parent / "lib/libtorch_cpu.so")).aoti_torch_warn
    triton_ops.neg(x := rand(3))
    monkeypatch.setattr(executor, "interpret", lambda *_: warn(b"function", b"file", 1, b"from C++"))
    with pytest.warns(UserWarning, match="from C"):
        triton_ops.neg(x)
    with warnings.catch_warnings(), pytest.raises(UserWarning, match="from C"):
        warnings.simplefilter("error")
        triton_ops.neg(x)


@pytest.mark.filterwarnings("ignore:(?s).*Overriding a previously registered kernel")
def test_another_librarys_kernel_may_go_while_ours_is_in_its_place(monkeypatch):
    z = torch.complex(rand(3), rand(3))
    expected, library = z.atanh(), None
    monkeypatch.setattr(api, "_is_alone", lambda: True)
    triton_ops.disable()  # takes ours out
    for kernel in (torch.zeros_like, torch.ones_like):  # the dispatcher describes both alike
        if library:
            library._destroy()
        (library := torch.library.Library("aten", "IMPL")).impl("atanh", kernel, DEVICE.upper())
        with triton_ops.enabled():
            assert_same(z.atanh(), kernel(z))
    with triton_ops.enabled():
        library._destroy()
        assert_same(z.atanh(), expected)


@pytest.mark.gpu
def test_a_graph_reads_a_pinned_number_on_each_replay():
    pinned, x = torch.zeros(()).pin_memory(), tensor(0.0)
    with triton_ops.enabled(), torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        x.copy_(pinned, non_blocking=True)
    pinned.fill_(3), graph.replay()
    assert x.item() == 3


FORKING = """
import os, torch, triton_ops
triton_ops.enable()
if not (child := os.fork()):
    os._exit(int(torch.ones(3, device="cuda").sum().item()) + triton_ops.report().kernel_calls)
print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
"""


@pytest.mark.gpu
def test_a_child_that_is_forked_after_enable_can_use_the_gpu():
    done = run_python("-c", FORKING)
    assert done.stdout == "4\n", done.stderr


def test_lazy_clones_stay_shared_until_they_are_written():
    x = rand(64)
    clone = torch._lazy_clone(x)
    with triton_ops.enabled(route="all"):
        doubled = clone[1:] * 2, triton_ops.mul(clone[1:], 2)
        assert torch._C._is_cow_tensor(clone)
        clone.add_(x)
    assert_same((*doubled, clone), (x[1:] * 2, x[1:] * 2, x * 2))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", triton_ops.dtypes.SUPPORTED, ids=str)
def test_a_number_in_a_tensor_on_the_host(dtype):
    x = rand(5, dtype=f64)
    for value in (1, 0, 100):
        number = torch.tensor(value).to(dtype)
        assert_same(triton_ops.mul(x, number), x * number)


@pytest.mark.gpu
def test_the_profiler_names_the_op():
    x = rand(9, 2000)
    with triton_ops.enabled(), torch.profiler.profile() as profile:
        x.sin(), x.softmax(1), torch.cuda.synchronize()
    assert {"triton_ops_sin_flat", "triton_ops_softmax_normalize"} <= {
        event.name for event in profile.events()
    }


@pytest.mark.gpu
def test_running_out_of_memory():
    x = rand(1 << 21)
    for ns in (triton_ops, triton_ops, torch):
        with pytest.raises(torch.OutOfMemoryError), triton_ops.enabled():
            ns.atan2(x[:, None], x)
        assert ns.atan2(x[:4, None], x[:4]).shape == (4, 4)
