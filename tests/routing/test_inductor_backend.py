"""torch.compile(backend="triton_ops")."""

import collections
import functools
import importlib.metadata

import pytest
import torch
from functorch.compile import make_boxed_func
from helpers import DEVICE, rand
from torch._inductor import compile_fx, config
from torch.autograd import forward_ad
from torch.nn import functional
from torch.testing._internal.two_tensor import TwoTensor

import triton_ops
from triton_ops.ops.normalize.group_norm import _keeps_channels_last
from triton_ops.routing import group_norm, heuristics, inductor

pytestmark = pytest.mark.usefixtures("fresh_compiler")


@pytest.fixture(autouse=True)
def small_thresholds(monkeypatch):
    for name in [name for name in vars(heuristics) if name.startswith("_LEAST_")]:
        monkeypatch.setattr(heuristics, name, 32)
    with config.patch(fx_graph_cache=False):  # its keys lack these
        yield


@pytest.fixture
def traced(monkeypatch):
    """Compiles with our backend, but runs the graphs as they are traced, which saves generating code."""

    def interpret(graph, *_, **__):
        return make_boxed_func(torch.fx.Interpreter(graph).run)

    monkeypatch.setattr(
        compile_fx, "compile_fx", functools.partial(compile_fx.compile_fx, inner_compile=interpret)
    )
    with (
        config.patch(use_joint_graph_passes=False),
        torch._dynamo.config.patch(capture_scalar_outputs=True, capture_dynamic_output_shape_ops=True),
    ):
        yield functools.partial(torch.compile, backend=inductor.backend, fullgraph=True)


@pytest.fixture
def traced_on_the_cpu(request):
    """Where Inductor's code takes seconds of the C++ compiler. A GPU runs the real thing."""
    if DEVICE == "cpu":
        request.getfixturevalue("traced")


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
    monkeypatch.setattr(heuristics, "_LEAST_ELEMENTS", 1 << 20)

    def decays(steps, rates):
        return (steps * rates).permute(2, 0, 1).cumsum(-1).exp()

    operands = rand(8, 256, 32), rand(32) / 16
    torch.testing.assert_close(
        torch.compile(decays, backend=inductor.backend)(*operands), decays(*operands), rtol=1e-4, atol=0
    )
    assert kernels_run() == {"cumsum": 1}


def compiled_step(function, *operands, dynamic=False):
    """The kernels of ours that it runs, once its values and gradients have proved to be those of fp64."""

    def step(f, *xs):
        leaves = [x.requires_grad_() for x in xs if x.is_floating_point()]
        y = f(*xs)
        return y, *torch.autograd.grad(y, leaves, torch.arange(y.numel()).view(y.shape).remainder(3).to(y))

    found = step(
        torch.compile(function, backend=inductor.backend, dynamic=dynamic, fullgraph=True), *operands
    )
    exact = step(function, *(x.detach().double() if x.is_floating_point() else x for x in operands))
    tolerance = 2**-7 if operands[0].itemsize == 2 else 1e-4
    torch.testing.assert_close(found, exact, rtol=tolerance, atol=tolerance, check_dtype=False)
    return set(kernels_run())


WINDOWS = {
    "bilinear": (lambda x: functional.interpolate(x, scale_factor=2, mode="bilinear"), "interpolate"),
    "nearest": (lambda x: torch.nn.Upsample(size=(x.shape[2] + 3, 9))(x), "interpolate"),
    "like": (lambda x: functional.interpolate(x[:, :, 2:], x.shape[2:], mode="bicubic"), "interpolate"),
    "max_pool": (lambda x: functional.max_pool2d(x, 3, 2, 1), "max_pool"),
    "avg_pool": (lambda x: functional.avg_pool2d(x, 2), "avg_pool"),
    "adaptive": (lambda x: functional.adaptive_avg_pool2d(x, 4), "adaptive_avg_pool"),
    "reflect": (lambda x: functional.pad(x, (2, 1, 1, 2), "reflect"), "pad"),
}


@pytest.mark.parametrize("name", WINDOWS)
@pytest.mark.usefixtures("traced_on_the_cpu")
def test_the_gradients_of_windows_are_ours(name):
    (window, op), dynamic = WINDOWS[name], name != "bilinear"
    ran = compiled_step(lambda x: window(x * 2).flatten(1).sin(), rand(2, 3, 6, 10), dynamic=dynamic)
    assert any(op in each and "backward" in each for each in ran)


def test_images_stay_in_the_layout_that_inductor_chose():
    """It makes them channels last for the convolutions."""

    def block(x, weight):
        x = functional.interpolate(functional.conv2d(x, weight, padding=1), scale_factor=2, mode="bilinear")
        return functional.conv2d(functional.avg_pool2d(x, 2), weight).view(2, -1)

    with torch.backends.cudnn.flags(allow_tf32=False), config.patch(force_layout_optimization=True):
        assert len(compiled_step(block, rand(2, 4, 5, 6), rand(4, 4, 3, 3) / 4)) == 3


def test_resizing_without_a_gradient_is_fused():
    resize, x = WINDOWS["bilinear"][0], rand(2, 3, 6, 10)
    torch.testing.assert_close(torch.compile(resize, backend=inductor.backend)(x), resize(x))
    assert not kernels_run()


SCATTERS = {
    "scatter_add": lambda x, i: x.new_zeros(5, 8).scatter_add(0, i[:, None].expand(-1, 8), x),
    "index_add": lambda x, i: x[:5].index_add(0, i, x),
    "index_put": lambda x, i: x.new_zeros(5, 8).index_put((i,), x, accumulate=True),
}


@pytest.mark.parametrize("name", SCATTERS)
@pytest.mark.usefixtures("traced_on_the_cpu")
def test_a_scatter_is_ours_unless_inductor_can_fuse_wide_terms(name):
    scatter, index = SCATTERS[name], torch.arange(1500, device=DEVICE) % 5
    assert compiled_step(scatter, rand(1500, 8), index) == {name}
    assert compiled_step(lambda x, i: scatter(x * 2, i), rand(1500, 8), index) == set()
    ones = torch.ones(1500, 8, dtype=torch.bfloat16, device=DEVICE)  # whose sums in bf16 stop at 256
    assert compiled_step(lambda x, i: scatter(x * 2, i), ones, index) == {name}


def test_a_small_update_of_a_large_table_stays_in_place():
    table, index, terms = rand(100, 8), torch.arange(9, device=DEVICE), rand(9, 8)
    expected = table.index_add(0, index, terms)
    torch.compile(lambda *xs: xs[0].index_add_(0, *xs[1:]), backend=inductor.backend)(table, index, terms)
    torch.testing.assert_close(table, expected)
    assert not kernels_run()


def test_the_gradient_of_an_embedding_of_halves():
    index = torch.arange(900, device=DEVICE) % 3
    ran = compiled_step(lambda w, i: functional.embedding(i, w, 1), rand(7, 8, dtype=torch.bfloat16), index)
    assert ran == {"_embedding_backward"}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.usefixtures("traced_on_the_cpu")
def test_group_norm_goes_by_channels(dynamic, monkeypatch):
    seen, by_channels = [], group_norm.by_channels
    monkeypatch.setattr(group_norm, "by_channels", lambda *args: seen.append(args) or by_channels(*args))

    def norm(x, *affine):
        return functional.silu(functional.group_norm(x, 2, *affine))

    x = rand(3, 6, 4, 5) + 20 * rand(6, 1, 1)
    assert not compiled_step(norm, x, rand(6), rand(6), dynamic=dynamic)
    assert len(seen) == 1


def test_group_norm_of_an_input_that_is_channels_last(traced):
    _keeps_channels_last.cache_clear()
    x = rand(3, 4, 5, 6).contiguous(memory_format=torch.channels_last)
    found = traced(lambda x: functional.group_norm(x, 2))(x)
    torch.testing.assert_close(found, functional.group_norm(x, 2), check_stride=True)


BY_DATA = {
    "batch": lambda x, i: functional.max_pool2d(x[i[:6] > 1], 2),
    "table": lambda x, i: x.new_zeros(i.max().item() + 1, 4, 5).index_add(0, i, x.flatten(0, 1)),
    "resized": lambda x, i: functional.interpolate(x, (i.max().item(), 3)),
}


@pytest.mark.usefixtures("traced")
@pytest.mark.parametrize("name", BY_DATA)
def test_sizes_that_depend_on_data_are_left_to_inductor(name):
    assert not compiled_step(BY_DATA[name], rand(6, 2, 4, 5), torch.arange(12, device=DEVICE) % 5)


def test_a_factor_that_follows_a_size_needs_no_new_graph(traced):
    def average(table, index, terms):
        return table.index_add(0, index, terms, alpha=1 / terms.shape[0])

    compiled = traced(average, dynamic=True)
    for rows, stance in ((12, "default"), (15, "fail_on_recompile")):
        operands = rand(5, 8), torch.arange(rows, device=DEVICE) % 5, rand(rows, 8)
        with torch.compiler.set_stance(stance):
            torch.testing.assert_close(compiled(*operands), average(*operands))


def test_a_table_of_negative_zeros_keeps_its_signs(traced):
    def signs(index, terms):
        return terms.new_full((20, 8), -0.0).index_add(0, index, terms).signbit()

    operands = torch.arange(12, device=DEVICE), rand(12, 8)
    assert torch.equal(traced(signs)(*operands), signs(*operands))


def test_options_reach_inductors_decompositions(traced):
    def noise(x):
        return functional.dropout(x) + torch.empty_like(x).uniform_() + torch.empty_like(x).exponential_()

    x, found = torch.ones(40, device=DEVICE), []
    for function in (noise, traced(noise, options={"fallback_random": True})):
        torch.manual_seed(0)
        found.append(function(x))
    torch.testing.assert_close(*found)


def test_resizing_in_a_mode_that_we_lack(traced):
    def resize(x):
        return functional.interpolate(x, 9, mode=mode, antialias=mode == "lanczos")

    mode = "lanczos" if DEVICE == "cpu" and hasattr(torch.ops.aten, "_upsample_lanczos2d_aa") else "area"
    x = rand(2, 3, 6, 8).requires_grad_()
    torch.testing.assert_close(traced(resize)(x), resize(x))


def test_resizing_with_a_tangent(traced):
    def tangent(x, t):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(functional.interpolate(forward_ad.make_dual(x, t), 9)).tangent

    operands = rand(2, 3, 4, 5).requires_grad_(), rand(2, 3, 4, 5)
    torch.testing.assert_close(traced(tangent)(*operands), tangent(*operands))


def test_resizing_a_subclass_that_knows_only_atens_ops(traced, monkeypatch):
    def dispatch(_, op, *args, general=TwoTensor.__torch_dispatch__):
        return NotImplemented if op.namespace == "triton_ops" else general(op, *args)

    monkeypatch.setattr(TwoTensor, "__torch_dispatch__", classmethod(dispatch))
    x = TwoTensor(rand(2, 3, 4, 5), rand(2, 3, 4, 5)).requires_grad_()
    torch.testing.assert_close(
        traced(lambda x: functional.interpolate(x, 9))(x).b, functional.interpolate(x.b, 9)
    )


def test_resizing_under_autocast_has_the_dtype_that_dynamo_saw(traced):
    def resize(x):
        y = functional.interpolate(x, 9)
        return y, y.dtype, y.float() @ y.float()

    def widely(x, **params):
        with torch.autocast("cpu", enabled=False):
            return torch.ops.triton_ops._interpolate(x.float(), **params)

    with torch.library._scoped_library("triton_ops", "IMPL") as library, torch.autocast(DEVICE, torch.half):
        library.impl("_interpolate", widely, "AutocastCPU")  # as on CUDA
        y, seen, product = traced(resize)(rand(2, 3, 4, 5, dtype=torch.half).requires_grad_())
    assert y.dtype == seen and product.dtype == torch.half
    assert kernels_run()
