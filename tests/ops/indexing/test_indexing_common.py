"""What holds for every indexing op, and for unfold, fold and prelu."""

import contextlib
import io

import pytest
import torch
from helpers import DEVICE, QUICKLY, assert_same, opinfo_of, values_of
from indexing_calls import deterministic, example
from torch._dynamo.testing import CompileCounterWithBackend
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map_only
from transforms import TRANSFORMS

import registry
import triton_ops
from triton_ops import flags

f64 = torch.float64


def each(keep=lambda entry: True):
    return pytest.mark.parametrize(
        "entry", list(filter(keep, registry.SELECTIONS)), ids=lambda entry: entry.name
    )


def assert_as_eager(entry, args, kwargs):
    ours, eager = entry.ours(*args, **kwargs), entry.eager(*args, **kwargs)
    if entry.name == "topk":  # eager's ties are in no order
        ours, eager = (x.values.sort(args[2] if args[2:] else -1).values for x in (ours, eager))
    assert_close(ours, eager)
    return ours, eager


@each()
def test_every_dtype(entry):
    for dtype in entry.dtypes:
        args, kwargs = example(entry, dtype)
        if (
            entry.name in ("scatter_add", "index_add", "index_put", "segment_reduce")
            and dtype.is_floating_point
        ):  # eager rounds after each term
            args = tree_map_only(torch.Tensor, lambda x: x.round() if x.is_floating_point() else x, args)
        assert_as_eager(
            entry, args, {**kwargs, **({"alpha": True} if "alpha" in kwargs and dtype == torch.bool else {})}
        )


@each()
def test_on_every_path(entry, path_flags):
    ours, eager = assert_as_eager(entry, *example(entry))
    assert ours.stride() == eager.stride() or (not flags.use_stride_compute_kernel and ours.is_contiguous())
    assert triton_ops.report().kernel_calls == (3 if entry.name == "bincount" else 1)  # with its steps


@each(lambda entry: entry.opinfo)
def test_opinfo_samples(entry):
    samples = list(
        opinfo_of(entry).sample_inputs(DEVICE, torch.int32 if entry.name == "bincount" else torch.float32)
    )
    assert samples
    for sample in samples:
        args = (*sample.args, sample.input) if entry.name == "embedding" else (sample.input, *sample.args)
        falls_back = sample.kwargs.get("sparse") or sample.kwargs.get("max_norm") is not None
        is_racing = (
            entry.name in ("scatter", "index_put") and "reduce" not in sample.kwargs
        )  # some samples store into one slot twice
        with (
            flags.override(allow_fallback=falls_back),
            deterministic() if is_racing else contextlib.nullcontext(),
        ):
            assert_as_eager(entry, args, sample.kwargs)


@each(lambda entry: entry.has_out)
def test_out_changes_only_its_elements(entry):
    args, kwargs = example(entry)
    expected = tree_leaves(entry.ours(*args, **kwargs))
    buffers = [x.new_full((*x.shape, 3), 7) for x in expected]
    for outs in ([buffer[..., 1] for buffer in buffers], [x.new_empty(0) for x in expected]):
        entry.ours(*args, **kwargs, out=outs if outs[1:] else outs[0])
        assert_close(outs, expected)
    assert all((buffer[..., ::2] == 7).all() for buffer in buffers)


def _means_of_segments(x, reduce, offsets):
    """Those of the example."""
    return torch.stack([part.mean(0) for part in x.split([1, 3])])


def of_floats(function, args, kwargs):
    """The op as a function of its float operands, and those."""
    places = [place for place, x in enumerate(args) if isinstance(x, torch.Tensor) and x.is_floating_point()]

    def call(*floats):
        given = dict(zip(places, floats))
        return values_of(function(*(given.get(place, x) for place, x in enumerate(args)), **kwargs))

    return call, tuple(args[place] for place in places)


@each(lambda entry: entry.differentiable)
def test_against_finite_differences(entry):
    args, kwargs = example(entry, f64)
    functions = [entry.ours]
    if entry.has_in_place:
        functions.append(lambda x, *rest, **kwargs: entry.ours_in_place(x * 1, *rest, **kwargs))
    for function in functions:
        ours, inputs = of_floats(function, args, kwargs)
        inputs = [x.requires_grad_() for x in inputs]
        assert gradcheck(ours, inputs, check_forward_ad=True, fast_mode=True)
        assert gradgradcheck(ours, inputs, **QUICKLY)


@each(lambda entry: entry.differentiable)
@pytest.mark.parametrize("transform", ["jacrev", "jacfwd", "hessian", "vmap", "functionalize"])
def test_torch_func(entry, transform):
    call = example(entry, f64, n=2)
    eager = _means_of_segments if entry.name == "segment_reduce" else entry.eager  # which has no forward mode
    assert_close(*(TRANSFORMS[transform](*of_floats(f, *call)) for f in (entry.ours, eager)))
    assert triton_ops.report().kernel_calls


@each()
def test_opcheck(entry):
    args, kwargs = example(entry)
    args = tree_map_only(torch.Tensor, lambda x: x.requires_grad_(x.is_floating_point()), args)
    overload = getattr(
        getattr(torch.ops.triton_ops, entry.name), "src" if entry.name == "scatter" else "default"
    )
    args = args[::-1] if entry.name == "embedding" else args
    assert set(torch.library.opcheck(overload, args, kwargs).values()) == {"SUCCESS"}


@each()
def test_compiles_once_for_all_sizes(entry):
    torch.compiler.reset()
    backend, counts = CompileCounterWithBackend("aot_eager"), []
    compiled = torch.compile(
        lambda *args, **kwargs: entry.ours(*args, **kwargs), backend=backend, fullgraph=True, dynamic=True
    )
    for n in (7, 9):
        args, kwargs = example(entry, n=n)
        leaves = [x.requires_grad_() for x in of_floats(None, args, kwargs)[1]]
        ours, eager = values_of(compiled(*args, **kwargs)), values_of(entry.eager(*args, **kwargs))
        assert_close(ours, eager, check_stride=True)
        if entry.differentiable:
            assert_close(*(torch.autograd.grad(y, leaves, eager.detach()) for y in (ours, eager)))
        counts.append(backend.frame_count)
    assert counts[0] == counts[1] > 0


class Routed(torch.nn.Module):
    def forward(self, x):
        values, indices = triton_ops.topk(x, 2)
        positive = triton_ops.masked_select(values, values > 0)
        rows = triton_ops.index_select(x, 0, triton_ops.nonzero(indices > 1)[:, 0])
        return positive.sum() + rows.sum() + triton_ops.scatter_add(x, 1, indices, values).square().sum()


def test_inductor_and_export_keep_our_kernels():
    torch.compiler.reset()
    x = example(registry.SELECTIONS[0], n=6)[0][0].requires_grad_()
    expected = Routed()(x)
    compiled = torch.compile(Routed(), fullgraph=True)(x)
    assert_close((compiled, torch.autograd.grad(compiled, x)), (expected, torch.autograd.grad(expected, x)))
    torch.export.save(torch.export.export(Routed(), (x.detach(),)), stored := io.BytesIO())
    assert_close(torch.export.load(stored).module()(x.detach()), expected)


@each()
def test_the_fallback_agrees_with_the_kernel(entry, fresh_plans, monkeypatch):
    args, kwargs = example(entry)
    expected = entry.ours(*args, **kwargs)
    fresh_plans.clear()
    monkeypatch.setattr("triton_ops.library.op.Op.unsupported", lambda *_: "planted")
    with flags.override(allow_fallback=True):
        assert_close(entry.ours(*args, **kwargs), expected)
    assert triton_ops.report().fallbacks == 1


def test_prelu_under_autocast():
    args, _ = example(registry.SELECTIONS[-1])
    with torch.autocast(DEVICE, torch.bfloat16):
        assert_same(triton_ops.prelu(*args), torch.nn.functional.prelu(*args))
