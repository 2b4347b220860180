"""What makes a compiled graph stale, in memory and on disk."""

import uuid

import pytest
import torch
from helpers import DEVICE, rand, run_python
from torch._dynamo.testing import CompileCounterWithBackend
from torch._dynamo.utils import counters
from torch.testing import assert_close

import triton_ops
from triton_ops import flags

ops = torch.ops.triton_ops

pytestmark = pytest.mark.usefixtures("fresh_compiler")


@pytest.mark.parametrize(
    "function", [lambda x: ops.add(x, x), lambda x: triton_ops.add(x, x)], ids=["ops", "function"]
)
def test_toggling_the_flag_recompiles(function):
    backend = CompileCounterWithBackend("aot_eager")
    compiled, x = torch.compile(function, backend=backend, fullgraph=True), rand(3, 4).t()
    for in_place in (True, False, True, False):
        with flags.override(use_stride_compute_kernel=in_place):
            assert_close(compiled(x), function(x), check_stride=True)
            assert compiled(x).is_contiguous() != in_place
    assert backend.frame_count == 2


def test_overriding_the_flag_inside_a_compiled_function():
    def both(x):
        with flags.override(use_stride_compute_kernel=False):
            staged = ops.add(x, x)
        return staged, ops.add(x, x)

    x = rand(3, 4).t()
    assert_close(torch.compile(both, backend="aot_eager")(x), both(x), check_stride=True)


def test_a_cached_graph_does_not_outlive_our_source(monkeypatch):
    def doubled(x):
        return triton_ops.sum(x) * 2

    def cache_hits():
        torch.compiler.reset()
        counters.clear()
        torch.compile(doubled, fullgraph=True)(rand(3))
        return counters["aot_autograd"]["autograd_cache_hit"]

    cache_hits()
    assert cache_hits() == 1
    another = uuid.uuid4().hex
    monkeypatch.setattr("triton_ops.library.tracing.source_digest", lambda: another)
    assert cache_hits() == 0


WARM_CACHE = f"""
import sys, torch, triton_ops
from torch._dynamo.utils import counters
x = torch.ones(3, 4, device={DEVICE!r}).t()
compiled = torch.compile(lambda x: torch.ops.triton_ops.add(x, x), fullgraph=True)
for value in sys.argv[1:]:
    triton_ops.flags.use_stride_compute_kernel = value == "on"
    print(compiled(x).stride())
print(counters["inductor"]["fxgraph_cache_hit"])
"""


@pytest.mark.long
def test_toggling_the_flag_with_a_warm_disk_cache():
    tag = uuid.uuid4().hex  # a folder of its own would also build Inductor's headers anew

    def run(*values):
        done = run_python(
            "-c",
            WARM_CACHE,
            *values,
            TORCH_COMPILE_CACHE_KEY_TAG=tag,
            TORCHINDUCTOR_COMPILE_THREADS="1",
        )
        assert done.returncode == 0, done.stderr
        return done.stdout.splitlines()

    assert run("on") == ["(1, 4)", "0"]
    assert run("off", "on") == ["(3, 1)", "(1, 4)", "1"]
