"""The launcher in C++: its key, its cache, and what it does while kernels compile or when they fail."""

import contextlib
import ctypes
import gc
import math
import random
import warnings
import weakref
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from helpers import DEVICE, assert_same, rand, run_python, tensor
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import triton_ops
from triton_ops import reporting
from triton_ops._compat import language
from triton_ops.routing import api
from triton_ops.runtime import binaries, cache, executor
from triton_ops.runtime.native import kernels, launcher
from triton_ops.runtime.variant import BuildError
from triton_ops.sizes import Trace

pytestmark = pytest.mark.usefixtures("driver", "fresh_plans")
on_the_fake_driver = pytest.mark.skipif(not language.INTERPRETING, reason="it plants a fault in the driver")
bf16, f64, i8 = torch.bfloat16, torch.float64, torch.int8


def rows():
    return {(row.op, row.where, row.why): row.calls for row in triton_ops.report(reset=True).rows}


def random_call(rng):
    """Calls that are alike but for one thing that the key, a guard or a limit must tell apart."""
    dtype, size = rng.choice([torch.float32, bf16, i8]), rng.choice([1, 2, 8, 9])
    memory = torch.arange(64, device=DEVICE).to(dtype)
    start, step = rng.choice([0, 1, 4, 16, 32]), rng.choice([1, 1, 2])
    x, y = memory[16 : 16 + size], memory[start : start + size * step : step]
    numbers = [True, 0, 1, 2, -3, 200, 1000, 2**40, 0.0, -0.0, 2.5, 1e-42, 1e39, math.inf, math.nan]
    number, other = rng.choice(numbers), rng.choice([torch.tensor(2.5, dtype=f64), torch.tensor(3), y])
    ns = rng.choice([torch, triton_ops])
    method = torch.Tensor if ns is torch else ns
    return memory, rng.choice(
        [
            lambda: ns.mul(x, number),
            lambda: ns.mul(x, other),
            lambda: ns.add(x, y, alpha=number),
            lambda: method.add_(x, y),
            lambda: method.copy_(x, other),
            lambda: ns.masked_fill(x, y > 17, number),
            lambda: ns.remainder(x, number or 1),
            lambda: ns.mean(x.view(1, -1), 1),
        ]
    )


def outcome(seed):
    rng = random.Random(seed)
    memory, call = random_call(rng)
    flags = {name: rng.random() < 0.8 for name in ("use_stride_compute_kernel", "allow_fallback")}
    torch.set_default_dtype(rng.choice([torch.float32, f64]))
    try:
        with triton_ops.flags.override(**flags, force_int64_index=DEVICE == "cpu" and rng.random() < 0.2):
            with torch.inference_mode(rng.random() < 0.2):
                result = call()
        return result.dtype, result.stride(), repr(result.tolist()), repr(memory.tolist())
    except RuntimeError as error:
        return type(error), str(error), repr(memory.tolist())
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.long
def test_a_cached_call_equals_a_fresh_one(fresh_plans):
    seeds = range(600 if language.INTERPRETING else 150)
    with triton_ops.enabled(include=["mul", "add", "copy", "masked_fill", "remainder", "mean"]):
        cached, planned = list(map(outcome, seeds)), fresh_plans.misses
        for seed, found in zip(seeds, cached):
            cache.clear()
            assert outcome(seed) == found, seed
    assert fresh_plans.misses - planned > 1.2 * planned, "the first pass must have used its cache"


SITES = {
    "rope": lambda n: rand(2, n, 4, 16).transpose(1, 2) * rand(n, 16),
    "a cache of keys": lambda n: torch.cat([rand(1, 2, n, 64), rand(1, 2, 1, 64)], 2),
    "a mask": lambda n: rand(2, n, n) + rand(200, 200)[:n, :n],
    "in place": lambda n: rand(2, n, 64)[..., :32].add_(rand(32)),
    "two halves": lambda n: torch.Tensor.mul_(*rand(n, 64).chunk(2, -1)),
    "a mean": lambda n: rand(n, 64).mean(),
    "a variance": lambda n: rand(2, n, 64).var(1),
    "a bias gradient": lambda n: rand(2, n, 64).sum((0, 1)),
    "a norm": lambda n: torch.layer_norm(rand(2, n, 64), [64]),
    "a scan": lambda n: rand(2, n).cumsum(1),
    "a router": lambda n: rand(n, 64).topk(2),
}


@on_the_fake_driver
@pytest.mark.parametrize("site", SITES)
def test_a_plan_serves_a_range_of_sizes(site, driver, fresh_plans):
    driver.interprets = False
    with triton_ops.enabled(
        include=["mul", "add", "cat", "mean", "var", "sum", "layer_norm", "cumsum", "topk"]
    ):
        for length in range(70, 200):
            SITES[site](length)
    assert len(driver.launches) >= 130 and fresh_plans.misses <= 8


def test_a_new_number_is_no_new_plan(fresh_plans):
    x = rand(5)
    with triton_ops.enabled(include="addcdiv"):
        found = [torch.addcdiv(x, x, x, value=0.1 * step) for step in range(1, 9)]
    torch.testing.assert_close(found, [x + 0.1 * step for step in range(1, 9)])
    assert fresh_plans.misses == 1


def test_a_plan_can_be_printed(fresh_plans):
    triton_ops.nonzero(tensor([0, 1, 1]))
    lines = [line.strip() for line in str(fresh_plans.made[0]).splitlines()]
    assert lines[0].startswith("compaction, 32-bit, on ") and lines[-1] == "return buffer3"
    assert lines[-4:-2] == ["count = buffer0[-1]", "buffer3 = empty([count, 1], [1, count], int64)"]


def test_the_cache_is_bounded(monkeypatch, driver):
    x = rand(3)
    with monkeypatch.context() as patch:
        patch.setattr(launcher, "CAPACITY", 5)
        launcher.start(driver.table if driver else launcher.shared.cuda_driver())
        for shift in range(20):
            assert_same(triton_ops.roll(x, shift, 0), x.roll(shift, 0))
        size = launcher.module.size()
    launcher.start(driver.table if driver else launcher.shared.cuda_driver())
    assert size == 5


def test_calls_that_never_recur_stop_being_planned(fresh_plans):
    x = rand(4)
    expected = [x.roll(shift, 0) for shift in range(200)]
    with triton_ops.enabled():
        found = [x.roll(shift, 0) for shift in range(200)]
    assert_same(found, expected)
    assert (
        fresh_plans.misses <= 70
        and rows()["aten.roll", "aten", "too many kinds of call to repay their plans"]
    )


@on_the_fake_driver
def test_a_gather_takes_few_guards(monkeypatch):
    lengths, program = [], Trace.program
    monkeypatch.setattr(Trace, "program", lambda *args: lengths.append(len(found := program(*args))) or found)
    x, index = rand(3, 40), tensor([[0, 1]] * 3)
    with triton_ops.enabled():
        x.gather(1, index)
    assert rows() == {("aten.gather", "triton", "elements, 32-bit"): 1} and max(lengths) < 100


def test_a_cleared_cache_starts_with_fresh_credit(fresh_plans):
    x = rand(4)
    with triton_ops.enabled():
        for shift in range(100):
            x.roll(shift, 0)
        fresh_plans.clear(), rows()
        for shift in range(50):
            x.roll(shift, 0)
    assert {where for _, where, _ in rows()} == {"triton"}


def test_large_calls_repay_their_plans(driver):
    small, large = rand(4), torch.empty(1 << 26, device=DEVICE)
    if driver:
        driver.interprets = False
    with triton_ops.enabled():
        for shift in range(100):
            small.roll(shift, 0)
        rows()
        for shift in range(1, 6):
            large.roll(shift, 0)
    assert {where for _, where, _ in rows()} == {"triton"}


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


@pytest.fixture
def slow_compiles(monkeypatch):
    """Nothing is stored, and nothing compiles until a call waits for it. The list has the kernels waited for."""
    build, waited = binaries.stored if language.INTERPRETING else binaries.build, []
    monkeypatch.setattr(kernels, "KERNELS", {})
    monkeypatch.setattr(kernels.Kernel, "start", lambda _: None)
    monkeypatch.setattr(binaries, "stored", lambda *_: None)
    monkeypatch.setattr(
        binaries, "build", lambda variant, target: waited.append(variant) or build(variant, target)
    )
    monkeypatch.setattr(reporting, "_said", set())
    yield waited
    cache.clear()


def test_aten_stands_in_only_where_it_gives_our_bits(slow_compiles, caplog):
    x = rand(4, 2000)
    with triton_ops.enabled():
        x + x, x.sum(1), torch.add(x, x, alpha=3), x.to(bf16) * tensor(2.0)
        assert {op: where for op, where, _ in rows() if op != "aten.add"} == {
            "aten.sum": "triton",
            "aten.copy_": "aten",
            "aten.mul": "triton",
        }
        assert [variant.name.split("_")[2] for variant in slow_compiles] == ["sum", "add", "mul"]
        x - x
        assert rows() == {("aten.sub", "aten", "our kernel was still compiling"): 1}
        triton_ops.testing.finish_compiling()
        x - x
        assert rows() == {("aten.sub", "triton", "dense, 32-bit"): 1}
    assert [record.getMessage()[:23] for record in caplog.records] == ["triton_ops is compiling"]


def test_a_nans_bits_do_not_depend_on_whether_a_kernel_is_compiled(slow_compiles):
    x = tensor([math.nan, -math.nan], torch.float16)
    with triton_ops.enabled():
        for _ in range(2):
            x.neg(), x.double()
            assert {op: where for op, where, _ in rows()} == {"aten.neg": "triton", "aten.copy_": "aten"}
            triton_ops.testing.finish_compiling()


@pytest.mark.gpu
def test_a_graph_waits_for_our_kernel(slow_compiles):
    x = rand(5, 7)
    with triton_ops.enabled():
        x * x[0]
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            product = x * x[0]
    graph.replay()
    assert_same(product, x * x[0])
    assert rows()["aten.mul", "triton", "flat, 32-bit"] == 1


def test_a_kernel_that_cannot_be_built(slow_compiles, monkeypatch):
    def fail(variant, _):
        slow_compiles.append(variant)
        raise variant.failure(OSError(28, "No space left on device"))

    monkeypatch.setattr(binaries, "build", fail)
    x = rand(3, 5)
    with warnings.catch_warnings(record=True) as seen, triton_ops.enabled():
        warnings.simplefilter("always")
        found = [function(x[:n]) for n in (2, 3, 3) for function in (torch.sin, torch.cos)]
    assert_same(found, [function(x[:n]) for n in (2, 3, 3) for function in (torch.sin, torch.cos)])
    (message,) = (str(each.message) for each in seen)
    assert "No space left" in message and "TRITON_CACHE_DIR" in message and len(slow_compiles) == 2
    assert {why for _, _, why in rows()} == {"our kernel could not be built"}


@on_the_fake_driver
def test_a_kernel_that_cannot_be_loaded(slow_compiles, driver):
    x, driver.load_error = rand(3), 222
    with pytest.warns(RuntimeWarning, match="gave error 222"), triton_ops.enabled():
        found = x.sin(), x.sin()
    assert_same(found, (x.sin(), x.sin()))
    assert rows() == {("aten.sin", "aten", "our kernel could not be built"): 2}


@on_the_fake_driver
def test_a_lack_of_memory_for_a_kernel_is_not_remembered(slow_compiles, driver):
    x, driver.load_error = rand(3), 2
    with triton_ops.enabled():
        with pytest.raises(torch.OutOfMemoryError):
            x.sin()
        driver.load_error = 0
        x.sin()
    assert rows() == {("aten.sin", "triton", "dense, 32-bit"): 1}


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


def test_ctrl_c_during_a_compile_reaches_the_program(slow_compiles, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(binaries, "build", interrupt)
    with pytest.raises(KeyboardInterrupt), triton_ops.enabled():
        for _ in range(3):
            rand(3).sin()


def test_a_warm_up_compiles_what_the_calls_then_need(slow_compiles, tmp_path):
    x = rand(6, 2000).requires_grad_()

    def step():
        (x.t() * 2).softmax(0).cumsum(1)[1:].exp().sum().backward()
        x.grad = None

    with triton_ops.testing.record(path := tmp_path / "calls.jsonl"):
        step()
    assert triton_ops.testing.warm_up(path) == len(slow_compiles) > 5
    slow_compiles.clear()
    with triton_ops.enabled():
        step()
    assert not slow_compiles
    # A recording lacks the copies that aten's own kernels make.
    assert {op for op, _, why in rows() if why == "our kernel was still compiling"} <= {"aten.copy_"}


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


def test_a_direct_call_names_the_cause_and_writes_nothing(monkeypatch):
    def fail(variant, *_):
        raise variant.failure(RuntimeError("Failed to find C compiler."))

    monkeypatch.setattr(kernels, "kernel_for", fail)
    monkeypatch.setattr("triton_ops.runtime.executor._load", fail)
    x = tensor([1.0])
    for _ in range(2):
        with pytest.raises(BuildError, match=r"(?s)triton_ops_sin_flat.*Failed to find C compiler.*Install"):
            triton_ops.sin_(x)
    assert (x.item(), x._version) == (1, 0)


@pytest.mark.filterwarnings("ignore:triton_ops could not build")
@pytest.mark.parametrize("ns", [triton_ops, torch], ids=["direct", "routed"])
def test_a_failed_build_keeps_no_tensor(ns, slow_compiles, monkeypatch):
    def fail(*_):
        raise OSError(28, "No space left on device")

    def build(variant, _):
        raise variant.failure(OSError(28, "No space left on device"))

    monkeypatch.setattr(binaries, "build", build)
    monkeypatch.setattr(executor, "LOADED", {})
    monkeypatch.setattr(executor, "current_target", fail)
    monkeypatch.setattr(executor, "language", SimpleNamespace(INTERPRETING=False))
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    given = []
    for size in (3, 3, 5):  # the failure, its cached plan, and its cached kernel
        given.append(weakref.ref(x := rand(size)))
        with pytest.raises(BuildError, match="No space") if ns is triton_ops else triton_ops.enabled():
            ns.sin(x)
    del x
    gc.collect()
    assert [each() for each in given] == [None] * 3
