import contextlib
import functools
import os

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it on import

import fake_driver
import hints
import interpreter
import plans
from frame_stack import in_one_chunk

import triton_ops
from triton_ops._compat import autograd, language
from triton_ops.routing import api as routing
from triton_ops.runtime.native import kernels
from triton_ops.sizes import Trace

settings.register_profile(
    "seeded",
    phases=[Phase.generate],
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
torch.set_num_threads(1)
if language.INTERPRETING:
    interpreter.speed_up()
    hints.check_in_interpreter()


def pytest_addoption(parser):
    parser.addoption("--launcher", action="store_true", help="without a GPU, run all calls through the C++")


def pytest_collection_modifyitems(items):
    # No worker should start a long test when the others are nearly done. xdist starts with the groups.
    items.sort(key=lambda item: not item.get_closest_marker("long"))
    for item in items:
        item.runtest = functools.partial(in_one_chunk, item.runtest)
        if language.INTERPRETING and (item.get_closest_marker("gpu") or item.get_closest_marker("big")):
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(autouse=True)
def only_our_kernels(monkeypatch):
    monkeypatch.setattr(autograd, "_traced_forward_ad", False)
    torch.manual_seed(0)
    # Or tests of routed calls on a GPU would test aten while our kernels compile.
    monkeypatch.setattr(kernels.Kernel, "start", kernels.Kernel.wait)
    triton_ops.report(reset=True)
    with triton_ops.flags.override(
        allow_fallback=False, use_stride_compute_kernel=True, force_int64_index=False
    ):
        yield


@pytest.fixture(autouse=True)
def _launcher_if_asked(request):
    if request.config.getoption("--launcher") and not request.node.get_closest_marker("in_python"):
        request.getfixturevalue("driver")


@pytest.fixture
def driver():
    """Calls go through the launcher in C++: to the GPU, or else to a fake driver, which this then gives."""
    with fake_driver.in_use() if language.INTERPRETING else contextlib.nullcontext() as fake:
        yield fake


@pytest.fixture(params=["python", "launcher"] if language.INTERPRETING else ["launcher"])
def router(request):
    """Each way to route that this machine has."""
    if request.param == "launcher":
        request.getfixturevalue("driver")
    yield request.param
    assert not routing._stack


@pytest.fixture
def guard_lengths(monkeypatch):
    """The length of the guard program of each plan that the launcher gets."""
    lengths, program = [], Trace.program
    monkeypatch.setattr(Trace, "program", lambda *args: lengths.append(len(found := program(*args))) or found)
    return lengths


@pytest.fixture(autouse=True)
def free_memory():
    """The workers share one GPU."""
    yield
    if not language.INTERPRETING and torch.cuda.memory_reserved() > 1 << 28:
        torch.cuda.empty_cache()


@pytest.fixture(params=["in_place", "int64", "staged", "staged_int64"])
def path_flags(request):
    """Both values of each flag that changes the path."""
    with triton_ops.flags.override(
        use_stride_compute_kernel="staged" not in request.param, force_int64_index="int64" in request.param
    ):
        yield


@pytest.fixture
def fresh_plans():
    """For a test that changes how calls are planned, or counts the plans. See plans.py."""
    with plans.fresh() as fresh:
        yield fresh


@pytest.fixture
def fresh_compiler():
    torch.compiler.reset()
