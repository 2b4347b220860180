"""torch.compile(backend="triton_ops")."""

import collections
import importlib.metadata

import pytest
import torch
from helpers import rand
from torch._inductor import config

import triton_ops
from triton_ops.routing import heuristics, inductor

pytestmark = pytest.mark.usefixtures("fresh_compiler")


@pytest.fixture(autouse=True)
def small_thresholds(monkeypatch):
    for name in ("_LEAST_SCANNED", "_LEAST_FOR_TOPK", "_LEAST_COMPILED_ROW", "_LEAST_COMPILED_COLUMN"):
        monkeypatch.setattr(heuristics, name, 32)
    with config.patch(fx_graph_cache=False):  # its keys lack these
        yield


def kernels_run():
    rows = [row for row in triton_ops.report(reset=True).rows if row.where in ("triton", "interpreter")]
    return collections.Counter(row.op for row in rows for _ in range(row.calls))


def model(x, k):
    values, indices = (x.t() * 2).cumsum(1).sin().topk(k)
    return values * x.cumsum(1)[:k].t(), indices


def test_the_entry_point():
    try:
        importlib.metadata.distribution("triton_ops")
    except importlib.metadata.PackageNotFoundError:
        pytest.skip("triton_ops is not installed")
    assert "triton_ops" in torch.compiler.list_backends()
    torch.testing.assert_close(
        torch.compile(lambda x: x.cumsum(0), backend="triton_ops")(x := rand(40)), x.cumsum(0)
    )
    assert kernels_run() == {"cumsum": 1}


def test_training_with_dynamic_shapes():
    """The scan along 5 elements stays Inductor's, forward and backward."""
    compiled = torch.compile(model, backend=inductor.backend, dynamic=True, fullgraph=True)
    for turn, (rows, k) in enumerate([(40, 3), (57, 4)]):
        x = rand(rows, 5).requires_grad_()
        with torch.compiler.set_stance("fail_on_recompile" if turn else "default"):
            results = [(y := f(x, k), torch.autograd.grad(y[0].sum(), x)) for f in (compiled, model)]
        torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
        assert kernels_run() == {"cumsum": 2, "topk": 1}


def test_modes_options_and_a_pass_of_the_users():
    seen, x = [], rand(40, 3)
    options = {"post_grad_custom_post_pass": lambda graph: seen.append(str(graph))}
    found = torch.compile(lambda x: x.cummax(0), backend=inductor.backend, options=options)(x)
    torch.testing.assert_close(found, x.cummax(0))
    assert kernels_run() == {"cummax": 1} and len(seen) == 1
    with pytest.raises(Exception, match="Unrecognized mode"):
        torch.compile(lambda x: x + 1, backend=inductor.backend, mode="quick")(x)


@pytest.mark.gpu
def test_reduce_overhead():
    compiled = torch.compile(model, backend=inductor.backend, mode="reduce-overhead")
    for _ in range(5):
        x = rand(40_000, 5).requires_grad_()
        kernels_run()
        torch.compiler.cudagraph_mark_step_begin()
        values = compiled(x, 1)[0]
        gradient = torch.autograd.grad(values.sum(), x)[0]
        replayed = not kernels_run()
        exact = torch.compile(model, backend=inductor.backend)(x, 1)[0]
        torch.testing.assert_close((values, gradient), (exact, torch.autograd.grad(exact.sum(), x)[0]))
    assert replayed


def test_a_scan_that_inductor_would_split(monkeypatch):
    """As in Mamba 2."""
    monkeypatch.setattr(heuristics, "_LEAST_SCANNED", 1 << 20)

    def decays(steps, rates):
        return (steps * rates).permute(2, 0, 1).cumsum(-1).exp()

    operands = rand(8, 256, 32), rand(32) / 16
    torch.testing.assert_close(
        torch.compile(decays, backend=inductor.backend)(*operands), decays(*operands), rtol=1e-4, atol=0
    )
    assert kernels_run() == {"cumsum": 1}
