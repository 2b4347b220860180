"""cat, stack, flip, roll and pad."""

import pytest
import torch
from helpers import DEVICE, QUICKLY, assert_matches, assert_same, paths_taken, rand, tensor
from hypothesis import given, settings, strategies as st
from layouts import GUARD, shapes, views
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close
from transforms import TRANSFORMS

import triton_ops
from triton_ops import dtypes
from triton_ops.kernels.layout import plan as layout_plan

ops = torch.ops.triton_ops
f64, f32, bf16, u8 = torch.float64, torch.float32, torch.bfloat16, torch.uint8
some_dtype = st.sampled_from([f32, bf16, u8, torch.int64, torch.bool])
small_shapes = shapes(most=2000)


@pytest.fixture(autouse=True)
def _planned_as_if_large(fresh_plans, monkeypatch):
    monkeypatch.setattr(layout_plan, "SMALL_BYTES", 0)


def eager_roll(*args, **kwargs):
    return torch.roll(*args, **kwargs).contiguous()  # as on CUDA


EAGER = {"roll": eager_roll, "pad": torch.nn.functional.pad}


def function_in(ns, name):
    return EAGER.get(name) or getattr(torch, name) if ns is torch else getattr(ns, name)


def check(name, *args, **kwargs):
    return assert_matches(function_in(triton_ops, name), function_in(torch, name), *args, **kwargs)


def dims_of(shape, added=0):
    return st.integers(-len(shape) - added, len(shape) - 1 + added)


@pytest.mark.parametrize("name", ["cat", "stack"])
@settings(max_examples=12)
@given(data=st.data(), shape=small_shapes.filter(len), count=st.integers(1, 3))
def test_cat_and_stack(name, path_flags, data, shape, count):
    dim, tensors = data.draw(dims_of(shape, name == "stack")), []
    for _ in range(count):
        own = list(shape)
        if name == "cat":
            own[dim] = data.draw(st.sampled_from([shape[dim], shape[dim], 0, 1, 5]))
        tensors.append(data.draw(views(own)).random(data.draw(some_dtype)).expand(own))
    expected = check(name, tensors, dim)

    view = data.draw(views(tuple(expected.shape), broadcast=False))
    buffer = rand(view.end + 2 * GUARD, dtype=expected.dtype)
    whole = buffer.clone()
    view.within(whole).copy_(expected)
    getattr(triton_ops, name)(tensors, dim, out=view.within(buffer))
    assert_same(buffer, whole)


@settings(max_examples=15)
@given(data=st.data(), shape=small_shapes, dtype=some_dtype)
def test_flip(path_flags, data, shape, dtype):
    x = data.draw(views(shape)).random(dtype)
    check("flip", x, [dim for dim in range(x.ndim) if data.draw(st.sampled_from([True, True, False]))])


@settings(max_examples=15)
@given(data=st.data(), shape=small_shapes, dtype=some_dtype)
def test_roll(path_flags, data, shape, dtype):
    x = data.draw(views(shape)).random(dtype)
    dims = data.draw(st.lists(dims_of(x.shape), max_size=3)) if x.ndim else []
    check("roll", x, [data.draw(st.sampled_from([1, -3, 8, 0, 131, -1000])) for _ in dims or [0]], dims)


@settings(max_examples=15)
@given(data=st.data(), shape=small_shapes, dtype=some_dtype, value=st.sampled_from([None, 1, 7.5]))
def test_pad(path_flags, data, shape, dtype, value):
    x, pad = data.draw(views(shape)).random(dtype), []
    for size in x.shape[::-1][: data.draw(st.sampled_from([2, 1, 3, 0]))]:
        widths = st.sampled_from([1, 0, 3, 8, -(size // 2)])
        pad += [data.draw(widths), data.draw(widths)]
    check("pad", x, pad, value=value)


@pytest.mark.parametrize("dtype", [u8, bf16, f32], ids=dtypes.short_name)
@pytest.mark.parametrize("dims", [(-1,), (0,), (1, 2)], ids=str)
def test_flip_on_every_path(dtype, dims):
    check("flip", rand(3, 5, 160, dtype=dtype), dims)
    check("flip", rand(3, 5, 176, dtype=dtype)[..., 16:], dims)
    check("flip", rand(2, 1, 4096, dtype=dtype).expand(2, 2, 4096), dims)
    check("roll", rand(2, 80, 72, dtype=dtype).mT, [16] * len(dims), dims)
    check("cat", [rand(2, 400, 3, dtype=dtype).mT] * 2, dims[0])


@pytest.mark.parametrize("shape", [(2, 3, 4, 5), (2, 1, 4, 5), (2, 3, 1, 1), (2, 3, 2, 4, 5)], ids=str)
def test_channels_last_is_kept_as_in_eager(shape):
    x = rand(*shape).movedim(1, -1).contiguous().movedim(-1, 1)
    for dim in (0, 1, -1):
        for other in (x, x.contiguous(), x[..., :]):
            check("cat", [x, other], dim)
            check("stack", [x, other], dim)
    check("pad", x, (1, 2, 0, 1))
    check("pad", x, (0, 0))


@pytest.mark.parametrize("dtype", [torch.bool, bf16, f64], ids=dtypes.short_name)
def test_short_unaligned_regions_are_written_in_one_walk(dtype):
    x = rand(5, 30, 64, dtype=dtype)
    check("pad", x, (1, 2, -3, 1), value=1)
    check("roll", x, (3, -1), (1, 2))
    check("cat", [x[..., :3], x.float(), x[..., 1:]], -1)
    check("stack", [x, x.flip(0)], -1)
    check("pad", rand(3, 200, dtype=dtype).t(), (2, 2))
    assert paths_taken() == {"interleaved, 32-bit"}
    check("cat", [x, x[..., :32]], -1)
    check("pad", rand(3, 80, 80, dtype=dtype).mT, (1, 2))
    assert not any("interleaved" in path for path in paths_taken())


@pytest.mark.parametrize("dtype", [torch.bool, bf16, f64], ids=dtypes.short_name)
def test_a_small_result_takes_one_launch(dtype, fresh_plans, monkeypatch):
    monkeypatch.setattr(layout_plan, "SMALL_BYTES", 1 << 20)
    x = rand(3, 64, 40, dtype=dtype)
    check("cat", [x, x[:, :1], x[:, :0], x[:, :8]], 1)
    check("cat", [x, x[:1].float()])
    check("pad", x, (0, 0, 8, 16), value=1)
    assert paths_taken() == {"interleaved, 32-bit"}


def test_like_regions_share_launches(fresh_plans):
    check("stack", list(rand(19, 7, 3)), -1)
    assert len(fresh_plans.made[0].variants) == 3


def test_cat_skips_empty_vectors_but_for_their_dtype():
    void, x = tensor([], f64), rand(2, 3)
    assert check("cat", [void, x, void, x], 1).dtype == f64
    check("cat", [void, void], 3)
    leaves = [each.requires_grad_() for each in (void, x)]
    assert [g.shape for g in torch.autograd.grad(triton_ops.cat(leaves, 1).sum(), leaves)] == [(0,), (2, 3)]
    assert_same(torch.vmap(lambda rows: triton_ops.cat([void, rows], -1))(x[None]), x[None].double())


def test_pad_keeps_a_large_integer():
    assert triton_ops.pad(tensor([1]), (1, 0), value=2**62 + 1).tolist() == [2**62 + 1, 1]


@pytest.mark.xdist_group("memory")
def test_few_elements_with_huge_strides():
    values = rand(3, 2, dtype=bf16)
    far = torch.empty_strided((3, 2), (2**30 + 8, 1), dtype=bf16, device=DEVICE).copy_(values)
    assert_same(triton_ops.flip(far, [0, 1]), values.flip(0, 1))
    assert_same(triton_ops.cat([far, values]), torch.cat([values, values]))
    assert all("64-bit" in path for path in paths_taken())
    assert_same(triton_ops.roll(far, 1, 0), values.roll(1, 0))  # only a region's start is past 2**31
    assert_same(triton_ops.pad(far, (0, 1, -2, 0)), torch.nn.functional.pad(values, (0, 1, -2, 0)))
    assert_same(triton_ops.stack(list(values.flip(0)), out=far), values.flip(0))


@pytest.mark.big
@pytest.mark.xdist_group("memory")
def test_past_two_to_the_32():
    x = torch.empty(2**32 + 5, dtype=u8, device=DEVICE)
    for chunk in x.split(2**30):
        chunk.random_()
    assert torch.equal(triton_ops.cat([x, x[:9]])[-14:], torch.cat([x[-5:], x[:9]]))
    assert torch.equal(triton_ops.roll(x, 7)[7:], x[:-7])
    assert torch.equal(triton_ops.pad(x, (3, 2))[3:-2], x)
    flipped = triton_ops.flip(x, 0)
    assert torch.equal(flipped[:99], x[-99:].flip(0)) and torch.equal(triton_ops.flip(flipped, 0), x)


CALLS = {
    "cat": lambda f, x, y: f([x, y[:, :1], x], -1),
    "stack": lambda f, x, y: f([x, y], 1),
    "flip": lambda f, x, y: f(x * y, [1]),
    "roll": lambda f, x, y: f(x, [1, -1], [0, 1]) * f(y, [4]),
    "pad": lambda f, x, y: f(x * y, [2, -1, 0, 1], "constant", 0.5),
}


def call_in(ns, name):
    return lambda x, y: CALLS[name](function_in(ns, name), x, y)


@pytest.mark.parametrize("name", CALLS)
def test_derivatives(name):
    inputs = rand(2, 3, dtype=f64), rand(3, 2, dtype=f64).t()
    ours, eager = call_in(triton_ops, name), call_in(torch, name)
    for transform in ("jvp", "hessian", "vmap", "functionalize"):
        assert_close(TRANSFORMS[transform](ours, inputs), TRANSFORMS[transform](eager, inputs))
    leaves = [x.requires_grad_() for x in inputs]
    assert gradcheck(ours, leaves, fast_mode=True) and gradgradcheck(ours, leaves, **QUICKLY)


@pytest.mark.parametrize("name", CALLS)
def test_registration(name, fresh_compiler):
    def checked(*args):
        assert set(torch.library.opcheck(getattr(ops, name).default, args).values()) == {"SUCCESS"}
        return 1

    x, y = (rand(3, 4).requires_grad_() for _ in range(2))
    CALLS[name](checked, x, y) if name in ("cat", "stack") else checked(*ARGUMENTS[name](x))


ARGUMENTS = {"flip": lambda x: (x, [1]), "roll": lambda x: (x, [2], [1]), "pad": lambda x: (x, [1, -1])}


def test_compiled_and_exported_for_all_sizes(fresh_compiler):
    class Everything(torch.nn.Module):
        def forward(self, x, y):
            out = x.new_empty(2, *x.shape)
            shifted = triton_ops.pad(triton_ops.roll(x, x.shape[0] - 1, 1), (0, x.shape[0]))
            return (
                *(call_in(triton_ops, name)(x, y) for name in CALLS),
                shifted,
                triton_ops.stack([x, y], out=out),
            )

    compiled = torch.compile(Everything(), backend="aot_eager", fullgraph=True, dynamic=True)
    rows = {0: torch.export.Dim("rows", min=2)}
    program = torch.export.export(Everything(), (rand(5, 3), rand(5, 3)), dynamic_shapes=(rows, rows))
    assert {ops.cat.default, ops.pad.default} <= {node.target for node in program.graph.nodes}
    for size in (5, 7):
        inputs = rand(size, 3), rand(size, 3)
        assert_same(compiled(*inputs), Everything()(*inputs))
        assert_same(program.module()(*inputs), Everything()(*inputs))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: triton_ops.cat(x), TypeError, "list of tensors"),
        (lambda x: triton_ops.cat([x, 1]), TypeError, "element 1"),
        (lambda x: triton_ops.cat([]), ValueError, "non-empty"),
        (lambda x: triton_ops.cat([x, x.t()]), RuntimeError, "must match except"),
        (lambda x: triton_ops.cat([x[:1], x[1:]], out=x), RuntimeError, "single memory location"),
        (lambda x: triton_ops.cat([x], out=x.int()), TypeError, "can't be cast"),
        (lambda x: triton_ops.stack([x, x[:1]]), RuntimeError, "equal size"),
        (lambda x: triton_ops.stack([x], 3), IndexError, "out of range"),
        (lambda x: triton_ops.flip(x, [1, -1]), RuntimeError, "multiple times"),
        (lambda x: triton_ops.roll(x, [1, 2], [0]), RuntimeError, "must align"),
        (lambda x: triton_ops.pad(x, [1]), RuntimeError, "must be even"),
        (lambda x: triton_ops.pad(x, [-2, -2]), RuntimeError, "cuts off more"),
    ],
)
def test_bad_input(call, error, message):
    before = (x := rand(2, 3)).clone()
    with pytest.raises(error, match=message):
        call(x)
    assert_same(x, before)
