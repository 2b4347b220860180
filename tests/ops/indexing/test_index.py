"""index, index_put and embedding."""

import pytest
import torch
from extremes import on_the_cpu
from helpers import DEVICE, QUICKLY, assert_same, paths_taken, rand, tensor
from hypothesis import given, settings, strategies as st
from indexing_calls import deterministic, indices, skewed, sort_every_scatter
from layouts import GUARD, shapes, views
from torch.autograd import gradcheck, gradgradcheck
from torch.nn import functional as F

import triton_ops
from triton_ops import dtypes, flags

aten, f64, bf16 = torch.ops.aten, torch.float64, torch.bfloat16


@st.composite
def index_lists(draw, shape):
    """Adjacent or not, broadcast, negative, of both types and of any layout."""
    block, found = draw(st.sampled_from([(), (1,), (5,), (2, 3), (0,), (3, 1, 2)])), []
    chosen = draw(st.sets(st.integers(0, len(shape) - 1), min_size=1, max_size=3))
    for dim in range(max(chosen) + 1):
        own = tuple(
            draw(st.sampled_from([size, size, 1])) for size in block[draw(st.sampled_from([0, 0, 1])) :]
        )
        layout, dtype = draw(views(own)), draw(st.sampled_from([torch.int32, torch.int64]))
        values = indices(2 * shape[dim], layout.end + GUARD, dtype=dtype) - shape[dim]
        found.append(layout.within(values) if dim in chosen else None)
    return found


def real_strides(x):
    return [stride for size, stride in zip(x.shape, x.stride()) if size > 1 and x.numel()]


@settings(max_examples=25)
@given(data=st.data(), shape=shapes(most=200 if DEVICE == "cpu" else 50_000).filter(lambda x: x and all(x)))
def test_generated_layouts(data, shape):
    dtype, listed = data.draw(st.sampled_from(dtypes.SUPPORTED)), data.draw(index_lists(shape))
    target, accumulate = data.draw(views(shape, broadcast=False)), data.draw(st.booleans())
    buffer = indices(50, target.end + 2 * GUARD).to(dtype)
    x, expected = target.within(buffer), buffer.clone()
    with flags.override(force_int64_index=data.draw(st.booleans())):
        found, eager = triton_ops.index(x, listed), aten.index(x, listed)
        assert_same(found, eager)
        assert real_strides(found) == real_strides(eager)

        layout = data.draw(views(tuple(eager.shape[data.draw(st.integers(0, eager.ndim)) :])))
        values = layout.within(indices(2, layout.end + GUARD).to(dtype))
        places = aten.index(torch.arange(x.numel(), device=DEVICE).view(shape), listed).flatten().cpu()
        flat = x.flatten().cpu().index_put((places,), values.expand(eager.shape).flatten().cpu(), accumulate)
        target.within(expected).copy_(flat.view(shape))
        with deterministic():  # the last store wins, as in one line on the CPU
            found = triton_ops.index_put(x, listed, values, accumulate)
            assert real_strides(found) == real_strides(x.clone())
            assert triton_ops.index_put_(x, listed, values, accumulate) is x
    assert_same(found, target.within(expected))
    assert_same(buffer, expected)


def test_whole_rows_move_in_vectors():
    x, i, j = rand(5, 6, 32, dtype=bf16), tensor([4, -1, 0]), tensor([[1], [2]])
    assert_same(triton_ops.index(x, (i, j)), x[i, j])
    assert_same(triton_ops.index_put(x, (i[1:], j), x[0, 0]), x.index_put((i[1:], j), x[0, 0]))
    assert_same(
        triton_ops.index_put(x, (i,), torch.tensor(7, dtype=bf16)),
        x.index_put((i,), torch.tensor(7, dtype=bf16)),
    )
    assert paths_taken() == {"rows, 32-bit"}


@pytest.mark.parametrize("ops", [triton_ops, torch.ops.triton_ops], ids=["function", "op"])
def test_masks(ops):
    x, mask = rand(3, 4, 2, dtype=f64), tensor([[True, False], [False, False], [True, True], [False, False]])
    for listed in (
        [None, mask],
        [tensor([[2], [0]]), mask],
        [mask[:3, 0], None, tensor([1, 0])],
        [x[..., 0] > 9],
    ):
        assert_same(ops.index(x, listed), picked := aten.index(x, listed))
        for values in (picked + 1, x[0, 0, 0]):
            assert_same(ops.index_put(x, listed, values), aten.index_put(x, listed, values))
        assert_same(ops.index_put_(x.clone(), listed, picked, True), aten.index_put(x, listed, picked, True))

    def both(x):
        return ops.index_put(x, [None, mask], ops.index(x, [None, mask]).square())

    assert gradcheck(both, [x.clone().requires_grad_()], check_forward_ad=True, **QUICKLY)
    assert_same(torch.vmap(both)(torch.stack([x, -x])), torch.stack([both(x), both(-x)]))
    torch.compiler.reset()
    assert_same(torch.compile(both, backend="aot_eager", fullgraph=True)(x), both(x))


@pytest.mark.gpu
def test_indices_and_values_on_the_host_and_a_mask_with_no_wait():
    x, mask = rand(4, 3), tensor([True, False, True, False])
    assert_same(triton_ops.index(x, [torch.tensor([3, 0])]), x[[3, 0]])
    expected = x.index_put((mask,), torch.tensor(2.0))
    torch.cuda.set_sync_debug_mode("error")
    try:
        triton_ops.index_put_(x, [mask], torch.tensor(2.0))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_same(x, expected)
    assert_same(triton_ops.index_put(x, [tensor([1, 1])], torch.tensor(0.5), True)[1], x[1] + 1)


@pytest.mark.parametrize("pattern", ["i", ":i", "i:i", ":ii"])
def test_vmap_over_any_operand(pattern):
    x, index = rand(2, 3, 3, 3).round(), torch.stack([tensor([2, 0]), tensor([1, -1])])

    def both(ns, x, index, scale):
        listed = [index if each == "i" else None for each in pattern]
        return ns.index_put(x, listed, picked := ns.index(x, listed) * scale, True), picked

    for dims in ((0, None, None), (None, 0, None), (None, None, 0)):
        args = [each[0] if dim is None else each for each, dim in zip((x, index, tensor([2.0, 3.0])), dims)]
        assert_same(
            *(torch.vmap(lambda *args, ns=ns: both(ns, *args), dims)(*args) for ns in (triton_ops, aten))
        )


@pytest.mark.parametrize(
    ("error", "call"),
    [
        (IndexError, lambda ns, x, i: ns.index(x, [i, i, i])),
        (IndexError, lambda ns, x, i: ns.index(x, [i.float()])),
        (IndexError, lambda ns, x, i: ns.index(x, [i, i.repeat(2)])),
        (IndexError, lambda ns, x, i: ns.index(x, [i > 0])),
        (IndexError, lambda ns, x, i: ns.index(x[:0], [i])),
        (RuntimeError, lambda ns, x, i: ns.index_put_(x, [i], x.double()[:2])),
        (RuntimeError, lambda ns, x, i: ns.index_put_(x, [i], x + 1)),
        (RuntimeError, lambda ns, x, i: ns.index_put_(x, [i], x[:2])),
        (RuntimeError, lambda ns, x, i: ns.embedding(*(i, x[0])[:: -1 if ns is aten else 1])),
    ],
)
def test_errors_are_eagers(error, call):
    x = rand(3, 4)
    before = x.clone()
    for ns in (aten, triton_ops):
        with pytest.raises(error):
            call(ns, x, tensor([0, 1]))
    assert_same(x, before)


@pytest.mark.parametrize("way", ["kernel", "fallback"])
def test_halves_do_not_round_after_each_term(way):
    device = "cpu" if way == "fallback" else DEVICE
    x, ones = torch.zeros(3, 1, dtype=bf16, device=device), torch.ones(1024, 1, dtype=bf16, device=device)
    index = ones[:, 0].long()
    with on_the_cpu() if way == "fallback" else flags.override():
        for read in (lambda x: triton_ops.index(x, [index]), lambda x: triton_ops.embedding(index, x)):
            assert torch.func.vjp(read, x)[1](ones)[0].tolist() == [[0], [1024], [0]]


@pytest.mark.parametrize("rows", [9, 900])
@pytest.mark.parametrize(
    "options", [{}, {"padding_idx": -6}, {"padding_idx": 3, "scale_grad_by_freq": True}], ids=str
)
def test_the_gradient_of_embedding(rows, options, fresh_plans, monkeypatch):
    sort_every_scatter(monkeypatch)
    weight, tokens, g = rand(rows, 4).requires_grad_(), skewed(9, 50, 2).t(), rand(50, 4, 2).permute(2, 0, 1)
    found, expected = (
        torch.autograd.grad(ns.embedding(tokens, weight, **options), weight, g) for ns in (triton_ops, F)
    )
    torch.testing.assert_close(found, expected)


def test_embedding_under_transforms():
    weight, tokens = rand(2, 4, 2, dtype=f64), tensor([[1, 1, 3], [0, 1, 0]])

    def loss(ns, weight, tokens):
        return ns.embedding(tokens, weight, padding_idx=3, scale_grad_by_freq=True).sin().sum()

    assert gradgradcheck(
        lambda g: torch.func.vjp(lambda w: loss(triton_ops, w, tokens), weight[0])[1](g)[0],
        [weight[0, 0, 0].clone().requires_grad_()],
        **QUICKLY,
    )
    gradient = torch.func.grad(loss, 1)
    for dims in ((None, 0), (0, 0)):
        weights = weight if dims[0] == 0 else weight[0]
        found = torch.vmap(gradient, (None, *dims))(triton_ops, weights, tokens)
        expected = [gradient(F, weight[k if dims[0] == 0 else 0], tokens[k]) for k in range(2)]
        torch.testing.assert_close(found, torch.stack(expected))


def test_each_sample_of_an_expanded_table_gets_its_own_gradient():
    weight, tokens = tensor(1.0).expand(2, 2, 3, 1).requires_grad_(), tensor([0, 2, 2])
    rows = torch.vmap(torch.vmap(lambda w: triton_ops.embedding(tokens, w)))(weight)
    assert torch.autograd.grad(rows.sum(), weight)[0].flatten().tolist() == [1, 0, 2] * 4


def test_one_value_through_a_mask():
    x, mask = rand(3, 4).t(), tensor([True, False, True, True])
    expected = x.index_put((mask,), x[1, 0].clone())
    assert_same(found := triton_ops.index_put(x, [mask], x[1:2, :1, None]), expected)
    assert found.stride() == expected.stride()
    assert_same(torch.vmap(lambda v: triton_ops.index_put(x.contiguous(), [mask], v))(x[1, :1])[0], expected)
    assert_same(triton_ops.index_put_(x, [mask], x[1, 0]), expected)
