"""What calls do while their kernels compile, and when those cannot be built or loaded."""

import contextlib
import gc
import math
import warnings
import weakref
from types import SimpleNamespace

import pytest
import torch
from fake_driver import on_the_fake_driver
from helpers import assert_same, rand, report_rows, tensor

import triton_ops
from triton_ops import reporting
from triton_ops._compat import language
from triton_ops.runtime import binaries, cache, executor
from triton_ops.runtime.native import kernels
from triton_ops.runtime.variant import BuildError

pytestmark = pytest.mark.usefixtures("driver", "fresh_plans")
bf16 = torch.bfloat16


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
        assert {op: where for op, where, _ in report_rows() if op != "aten.add"} == {
            "aten.sum": "triton",
            "aten.copy_": "aten",
            "aten.mul": "triton",
        }
        assert [variant.name.split("_")[2] for variant in slow_compiles] == ["sum", "add", "mul"]
        x - x
        assert report_rows() == {("aten.sub", "aten", "our kernel was still compiling"): 1}
        triton_ops.testing.finish_compiling()
        x - x
        assert report_rows() == {("aten.sub", "triton", "dense, 32-bit"): 1}
    assert [record.getMessage()[:23] for record in caplog.records] == ["triton_ops is compiling"]


def test_a_nans_bits_do_not_depend_on_whether_a_kernel_is_compiled(slow_compiles):
    x = tensor([math.nan, -math.nan], torch.float16)
    with triton_ops.enabled():
        for _ in range(2):
            x.neg(), x.double()
            assert {op: where for op, where, _ in report_rows()} == {
                "aten.neg": "triton",
                "aten.copy_": "aten",
            }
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
    assert report_rows()["aten.mul", "triton", "flat, 32-bit"] == 1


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
    assert {why for _, _, why in report_rows()} == {"our kernel could not be built"}


@on_the_fake_driver
def test_a_kernel_that_cannot_be_loaded(slow_compiles, driver):
    x, driver.load_error = rand(3), 222
    with pytest.warns(RuntimeWarning, match="gave error 222"), triton_ops.enabled():
        found = x.sin(), x.sin()
    assert_same(found, (x.sin(), x.sin()))
    assert report_rows() == {("aten.sin", "aten", "our kernel could not be built"): 2}


@on_the_fake_driver
def test_a_lack_of_memory_for_a_kernel_is_not_remembered(slow_compiles, driver):
    x, driver.load_error = rand(3), 2
    with triton_ops.enabled():
        with pytest.raises(torch.OutOfMemoryError):
            x.sin()
        driver.load_error = 0
        x.sin()
    assert report_rows() == {("aten.sin", "triton", "dense, 32-bit"): 1}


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
    assert {op for op, _, why in report_rows() if why == "our kernel was still compiling"} <= {"aten.copy_"}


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
