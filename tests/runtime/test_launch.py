"""Threads, streams, CUDA graphs, memory and caches."""

import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import DEVICE, assert_same, rand, run_python

import triton_ops
from triton_ops._compat.device import stall_device
from triton_ops.runtime import executor
from triton_ops.runtime.native import launcher


def test_threads_on_a_cold_kernel():
    start = threading.Barrier(4)
    inputs = [(rand(45, 70, dtype=torch.int16), rand(70, 45, dtype=torch.int8).t()) for _ in range(4)]

    def work(pair):
        start.wait()
        return [triton_ops.sub(*pair) for _ in range(3)]

    with ThreadPoolExecutor(4) as pool:
        for results, (a, b) in zip(pool.map(work, inputs), inputs):
            assert_same(results, [a - b] * 3)
    assert triton_ops.report().kernel_calls == 12


def test_the_plan_cache_drops_its_oldest(fresh_plans, monkeypatch):
    def misses(sizes):
        before = fresh_plans.misses
        for size in sizes:
            with executor.poisoning():  # which only the Python executor does
                assert_same(triton_ops.neg(x := rand(size)), -x)
        return fresh_plans.misses - before

    triton_ops.neg(rand(1))  # loads any launcher with its usual bound
    monkeypatch.setattr(launcher, "CAPACITY", 5)
    assert misses(range(2, 12)) == 10
    assert misses(range(7, 12)) == 0
    assert misses([6]) == 1


def test_a_plan_keeps_no_tensor_alive():
    x, out = rand(123), rand(123)
    triton_ops.add(x, torch.tensor(2.0), out=out)
    triton_ops.add_(x, out)
    freed = []
    for each in (x, out):
        weakref.finalize(each, freed.append, True)
    del x, out, each
    assert len(freed) == 2


def test_a_plan_for_aligned_memory_is_not_used_on_unaligned():
    x = rand(5000)
    for start in (0, 1, 4, 2):
        assert_same(triton_ops.neg(x[start : start + 4096]), -x[start : start + 4096])


def test_dispatch_modes_see_our_ops():
    from torch.utils._python_dispatch import TorchDispatchMode

    class Spy(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **(kwargs or {}))

    seen, x = [], rand(3)
    with Spy():
        result = triton_ops.mul(x, 2)
    assert seen == [torch.ops.triton_ops.mul.Scalar]
    assert_same(result, x * 2)


@pytest.mark.gpu
def test_side_stream():
    x, side = torch.zeros(1 << 20, device=DEVICE), torch.cuda.Stream()
    triton_ops.add(x, 1)
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        stall_device(100_000_000)  # a launch on any other stream would overtake the fill
        result = triton_ops.add(x.fill_(2), 1)
    side.synchronize()
    assert (result == 3).all()


FIRST_CALL_IN_A_GRAPH = """
import torch, triton_ops
a, b = torch.zeros(70, 90, device="cuda"), torch.zeros(90, 70, device="cuda").t()
with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
    result = triton_ops.mul_(triton_ops.add(a, b), 2)
for _ in range(2):
    a.normal_(), b.normal_(), graph.replay()
    assert torch.equal(result, (a + b) * 2)
"""


@pytest.mark.gpu
def test_first_call_inside_graph_capture():
    done = run_python("-c", FIRST_CALL_IN_A_GRAPH, FLAGS_allow_fallback="0")
    assert done.returncode == 0, done.stderr


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensor_on_another_gpu():
    x = torch.randn(5000, device="cuda:1")
    assert_same(triton_ops.neg(x), -x)
    assert torch.cuda.current_device() == 0


@pytest.mark.gpu
def test_peak_memory_is_the_output():
    a, b = rand(1024, 2048, dtype=torch.bfloat16)[:, ::2], rand(1024, 1024).t()
    for call, output_bytes in ((lambda: triton_ops.add(a, b), b.nbytes), (lambda: triton_ops.add_(b, a), 0)):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        assert torch.cuda.max_memory_allocated() - before == output_bytes


@pytest.mark.gpu
def test_profilers_that_hook_triton_see_our_launches():
    import triton

    seen, x = [], rand(9)
    triton.knobs.runtime.launch_enter_hook.add(hook := lambda metadata: seen.append(metadata.get()["name"]))
    try:
        assert_same(triton_ops.neg(x), -x)
    finally:
        triton.knobs.runtime.launch_enter_hook.remove(hook)
    assert seen == ["triton_ops_neg_flat"]
