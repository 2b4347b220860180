"""Offsets and counts past 32 bits."""

import itertools
import math

import pytest
import torch
from custom_ops import gated_rms_norm
from helpers import (
    DEVICE,
    assert_same,
    each_of_engine_sample,
    each_op,
    operands_for,
    paths_taken,
    rand,
    tensor,
    values_of,
)
from indexing_calls import example
from torch.testing import assert_close
from torch.utils._pytree import tree_map

import registry
import triton_ops
from triton_ops.library.planning import IN_STEPS

f16, u8 = torch.float16, torch.uint8

pytestmark = pytest.mark.xdist_group("memory")


def spread(values, strides):
    """The same values far apart. Untouched pages cost nothing on the CPU."""
    return torch.empty_strided(values.shape, strides, dtype=values.dtype, device=DEVICE).copy_(values)


@each_op()
def test_few_elements_with_huge_strides(entry):
    values = tensor([[1, -2], [3, 4], [5, -6]], f16)
    dense = operands_for(
        entry, lambda i, dtype: values > 0 if dtype == torch.bool else values.roll(i, 0), f16
    )
    far = [spread(x, (2**30 + 8, 1)) for x in dense]
    expected = entry.ours(*dense, **entry.kwargs)
    assert all(path.endswith("32-bit") for path in paths_taken())
    assert_same(entry.ours(*far, **entry.kwargs), expected)
    if entry.has_out and values_of(expected).ndim:
        out = tree_map(lambda x: spread(torch.zeros_like(x), (2**30 + 8, 1)[: x.ndim]), expected)
        assert_same(entry.ours(*dense, out=out, **entry.kwargs), expected)
    if entry.has_in_place:
        assert_same(entry.ours_in_place(*far, **entry.kwargs), expected.to(f16))
    assert all(path.endswith("64-bit") for path in paths_taken())


@pytest.mark.parametrize("batch_stride", [2**31 - 1024, 2**31 + 1024, 2**32 + 1024])
@pytest.mark.parametrize(("path", "rows"), [("tiled", 40), ("narrow", 3)])
def test_huge_strides_on_every_path(path, rows, batch_stride):
    values = rand(2, rows, 400, dtype=u8)
    far = spread(values, (batch_stride, 1, rows))
    assert_same(triton_ops.clone(far, memory_format=torch.contiguous_format), values)
    assert_same(triton_ops.copy_(far, values + 1), values + 1)
    assert f"{path}, 64-bit" in (paths := paths_taken()) and all("64" in each for each in paths)


def test_largest_offset_that_32_bits_hold():
    values = rand(2, 2, dtype=u8)
    assert_same(triton_ops.neg(spread(values, (2**31 - 2, 1))), -values)
    assert paths_taken() == {"flat, 32-bit"}


def random_bytes(*shape):
    """In chunks: some of eager's own generators wrap at 2**32."""
    x = torch.empty(shape, dtype=u8, device=DEVICE)
    for chunk in x.view(-1).split(2**30):
        chunk.random_()
    return x


def assert_equal_in_chunks(ours, function, *inputs, dim=-1):
    step = max(1, 2**29 * ours.shape[dim] // ours.numel())
    for result, *chunks in zip(*(x.expand(ours.shape).split(step, dim) for x in (ours, *inputs))):
        assert torch.equal(result, function(*chunks))


@pytest.mark.big
@pytest.mark.parametrize("size", [2**30 + 1, 2**31 - 8192, 2**31 - 1, 2**31 + 5, 2**32 + 5])
def test_long_vectors(size):
    a, b = random_bytes(size), random_bytes(size)
    buffer = torch.full((size + 8192,), 7, dtype=u8, device=DEVICE)
    assert_equal_in_chunks(triton_ops.add(a, b, out=buffer[4096:-4096]), torch.add, a, b)
    assert (buffer[:4096] == 7).all() and (buffer[-4096:] == 7).all()
    assert paths_taken() == {f"dense, {32 if size <= 2**31 - 8192 else 64}-bit"}


@pytest.mark.big
@each_of_engine_sample()
def test_every_op_past_two_to_the_31(entry):
    def make(_, dtype):
        values = random_bytes(2**31 + 5)
        return values > 127 if dtype == torch.bool else values.to(dtype).add_(1)

    operands = operands_for(entry, make, f16)

    def eager(*chunks):
        return entry.eager(*(x.float() if x.dtype == f16 else x for x in chunks), **entry.kwargs).to(
            ours.dtype
        )

    ours = entry.ours(*operands, **entry.kwargs)
    assert_equal_in_chunks(ours, eager, *operands)


@pytest.mark.big
@pytest.mark.parametrize("length", [2**31 + 64, 2**31 + 5])
def test_broadcast_with_one_long_dim(length):
    a, column, row = random_bytes(2, length), random_bytes(2, 1), random_bytes(length)
    assert_equal_in_chunks(triton_ops.add(a, column), torch.add, a, column)
    assert_equal_in_chunks(triton_ops.add(a, row), torch.add, a, row)
    assert paths_taken() == {"flat, 64-bit", "tiled, 64-bit"}


@pytest.mark.big
def test_transposes_past_two_to_the_32():
    a, b = random_bytes(65600, 65539), random_bytes(65539, 65600).t()
    assert_equal_in_chunks(triton_ops.add(a, b), torch.add, a, b, dim=0)
    del a, b
    image = random_bytes(2**31 + 64, 3).t()
    assert_equal_in_chunks(triton_ops.clone(image, memory_format=torch.contiguous_format), torch.clone, image)
    assert paths_taken() == {"tiled, 64-bit", "narrow, 64-bit"}


def test_scan_of_a_few_columns_with_huge_strides():
    values = tensor([[1, -2], [3, 4], [5, -6]], f16)
    assert_same(
        triton_ops.cumsum(spread(values, (2**30 + 8, 1)), 0, reverse=True),
        tensor([[9, -4], [8, -2], [5, -6]], f16),
    )


@pytest.mark.big
@pytest.mark.parametrize("size", [2**30 + 1, 2**31 - 1, 2**31 + 5, 2**32 + 5])
@pytest.mark.parametrize("reverse", [False, True])
def test_long_scans(size, reverse):
    x = random_bytes(size)
    buffer = torch.full((size + 8192,), 7, dtype=torch.int32, device=DEVICE)
    ours = triton_ops.cumsum(x, 0, reverse=reverse, out=buffer[4096:-4096])
    # Differences that are the input, from the right start, leave only one sequence.
    later, earlier, terms = (ours[:-1], ours[1:], x[:-1]) if reverse else (ours[1:], ours[:-1], x[1:])
    assert_equal_in_chunks(later, torch.add, earlier, terms)
    assert ours[-reverse] == x[-reverse]
    assert (buffer[:4096] == 7).all() and (buffer[-4096:] == 7).all()


@pytest.mark.big
def test_scan_indices_past_two_to_the_32():
    x = torch.ones(2**32 + 5, dtype=u8, device=DEVICE)
    marks = [0, 2**31 + 1, 2**32 + 2]
    for value, mark in enumerate(marks, start=2):
        x[mark] = value
    values, indices = triton_ops.cummax(x, 0)
    for value, (mark, end) in enumerate(zip(marks, [*marks[1:], None]), start=2):
        assert (values[mark:end] == value).all() and (indices[mark:end] == mark).all()


@pytest.mark.big
def test_scans_whose_dims_fit_32_bits_but_not_their_product():
    assert not triton_ops.cumsum(torch.zeros(309504, 1, 16384, device=DEVICE), 1).any()
    x = random_bytes(65600, 65539)
    for dim in (0, 1):
        ours = triton_ops.cumsum(x, dim, dtype=u8)
        later, earlier = (ours.narrow(dim, start, x.shape[dim] - 1) for start in (1, 0))
        assert_equal_in_chunks(later, torch.add, earlier, x.narrow(dim, 1, x.shape[dim] - 1), dim=0)
        assert_same(ours.select(dim, 0), x.select(dim, 0))


@pytest.mark.big
@pytest.mark.parametrize("size", [2**30 + 1, 2**31 - 1, 2**31 + 5, 2**32 + 5])
def test_long_reductions(size):
    x = random_bytes(size + 1).clamp_(1, 200)[1:]
    assert triton_ops.sum(x) == sum(chunk.sum() for chunk in x.split(2**28))
    assert triton_ops.all(x)
    x[-2], x[-3], x[-1] = 255, 0, 255
    assert triton_ops.argmax(x) == size - 2 and triton_ops.amax(x) == 255
    assert [each.item() for each in triton_ops.min(x, 0)] == [0, size - 3]
    assert not triton_ops.all(x)


@pytest.mark.big
def test_norms_past_two_to_the_32():
    size = 2**32 + 5
    x = torch.zeros(size, dtype=f16, device=DEVICE)
    x[2**31 + 1], x[-1] = 3, -4
    for p, expected in ((0, 2), (1, 7), (2, 5), (0.5, (3**0.5 + 2) ** 2), (float("inf"), 4)):
        assert triton_ops.vector_norm(x, p) == triton_ops.total_norm([x[:9], x], p) == tensor(expected, f16)
    ones = torch.ones(1, device=DEVICE).expand(size)
    assert triton_ops.vector_norm(ones) == 2**16 and triton_ops.mean(ones) == 1
    assert triton_ops.sum(ones.bool()[:1].expand(size)) == size
    (gradient,) = torch.autograd.grad(triton_ops.vector_norm(x.requires_grad_()), x)
    assert_same(gradient[[0, 2**31 + 1, -1]], tensor([0, 0.6, -0.8], f16))


@pytest.mark.big
def test_gradient_of_a_maximum_past_two_to_the_31():
    x = torch.zeros(2**31 + 5, dtype=f16, device=DEVICE)
    x[-2] = 1
    (gradient,) = torch.autograd.grad(triton_ops.max(x.requires_grad_(), 0).values, x)
    assert torch.equal(gradient, x)


@pytest.mark.big
def test_reductions_whose_dims_fit_32_bits_but_not_their_product():
    x = random_bytes(65600, 65539)
    rows = x.split(4096)
    assert_same(triton_ops.sum(x, 1), torch.cat([each.sum(1) for each in rows]))
    assert_same(triton_ops.sum(x, 0), sum(each.sum(0) for each in rows))
    x.clamp_(max=254)[-1, -2] = 255
    assert triton_ops.argmax(x.t()) == 65537 * 65600 + 65599
    pairs = x.view(-1, 2)
    for ours, chunk in zip(triton_ops.amax(pairs, 1).split(2**28), pairs.split(2**28)):
        assert torch.equal(ours, torch.maximum(*chunk.unbind(1)))


@pytest.mark.parametrize("entry", registry.SELECTIONS, ids=lambda entry: entry.name)
def test_indexing_among_few_elements_with_huge_strides(entry):
    args, kwargs = example(entry, f16 if f16 in entry.dtypes else torch.int16)
    expected = entry.ours(*args, **kwargs)
    assert all(path.endswith("32-bit") for path in paths_taken() - {IN_STEPS})
    for position in (each for each, x in enumerate(args) if isinstance(x, torch.Tensor) and x.itemsize <= 2):
        x, far = args[position], list(args)
        far[position] = spread(x, (2**31 // (len(x) - 1) + 8, *x.contiguous().stride()[1:]))
        assert_close(entry.ours(*far, **kwargs), expected)
        assert all(path.endswith("64-bit") for path in paths_taken() - {IN_STEPS})


MARKS = [5, 2**31 + 1, 2**31 + 900]


def marked(size=2**31 + 1000):
    x = torch.zeros(size, dtype=f16, device=DEVICE)
    x[MARKS] = tensor([1, 3, 2], f16)
    return x


@pytest.mark.big
def test_topk_and_masked_select_past_two_to_the_31():
    x = marked().requires_grad_()
    values, indices = triton_ops.topk(x, 5)
    assert (values.tolist(), indices.tolist()) == ([3, 2, 1, 0, 0], [*MARKS[1:], MARKS[0], 0, 1])
    assert torch.equal(torch.autograd.grad(values, x, values)[0], x)
    assert triton_ops.nonzero(x).tolist() == [[mark] for mark in MARKS]
    assert triton_ops.nonzero(x.view(-1, 8)).tolist() == [list(divmod(mark, 8)) for mark in MARKS]
    selected = triton_ops.masked_select(x, x > 0)
    assert selected.tolist() == [1, 3, 2]
    assert torch.equal(torch.autograd.grad(selected, x, selected)[0], x)
    assert torch.equal(triton_ops.masked_select(x, tensor(True)), x)
    assert triton_ops.topk(x.view(-1, 8), 1).indices[MARKS[1] // 8] == MARKS[1] % 8


@pytest.mark.big
def test_a_count_past_two_to_the_31():
    indices = triton_ops.nonzero(tensor([True]).expand(2**31 + 5))
    assert len(indices) == 2**31 + 5 and indices[-1] == 2**31 + 4
    assert_equal_in_chunks(indices[1:, 0], lambda earlier: earlier + 1, indices[:-1, 0])


@pytest.mark.big
def test_indexing_past_two_to_the_31():
    x, index = marked(), tensor(MARKS)
    assert (
        triton_ops.gather(x, 0, index).tolist() == triton_ops.index_select(x, 0, index).tolist() == [1, 3, 2]
    )
    rows, row_index = x.view(-1, 8), (index // 8).int()
    picked = triton_ops.index_select(rows, 0, row_index)
    assert_same(picked, rows[index // 8])
    assert torch.equal(triton_ops.index_add(torch.zeros_like(rows), 0, row_index, picked), rows)
    assert torch.equal(triton_ops.scatter_add_(torch.zeros_like(x), 0, index, x[index]), x)
    swapped = triton_ops.gather(rows, 1, torch.arange(7, -1, -1, device=DEVICE).expand(rows.shape))
    assert torch.equal(triton_ops.index_add_(torch.zeros_like(rows), 1, 7 - tensor(range(8)), swapped), rows)


@pytest.mark.big
def test_scatters_and_segments_past_two_to_the_31():
    x, index = marked(), tensor(MARKS)
    rows, values = x.view(-1, 8), x[index]
    assert triton_ops.index(rows, [index // 8, index % 8 - 8]).tolist() == [1, 3, 2]
    assert_same(triton_ops.embedding(index // 8, rows), rows[index // 8])
    assert torch.equal(triton_ops.index_put(x, [index], -values, accumulate=True), torch.zeros_like(x))
    assert torch.equal(triton_ops.scatter_(torch.zeros_like(x), 0, index, values), x)
    assert triton_ops.bincount(x.char()).tolist() == [len(x) - 3, 1, 1, 1]
    first = torch.zeros((), dtype=torch.int64, device=DEVICE).expand(rows.shape)
    found = triton_ops.scatter_reduce(x.new_zeros(1, 8), 0, first, rows, "amax")
    assert_same(found[0], rows[index // 8].amax(0))
    halves, ends = rows.half(), tensor([0, 9, len(rows)])
    expected = torch.stack([halves[:9].sum(0), halves[9:].sum(0)])
    assert_same(triton_ops.segment_reduce(halves, "sum", offsets=ends), expected)
    weight = halves.new_zeros(2, 8).requires_grad_()
    (gradient,) = torch.autograd.grad(triton_ops.embedding(first[:, 0], weight), weight, halves)
    assert_same(gradient[0], expected.sum(0))


@pytest.mark.big
def test_windows_past_two_to_the_31():
    """Only the columns are that large."""
    image = random_bytes(1, 2, 11000, 11000).to(f16)
    columns = triton_ops.unfold(image, 3, padding=1)
    assert columns.numel() > 2**31
    padded = torch.nn.functional.pad(image, (1, 1, 1, 1))
    for row, (channel, down, along) in enumerate(itertools.product(range(2), range(3), range(3))):
        assert torch.equal(
            columns[0, row].view(11000, 11000), padded[0, channel, down:, along:][:11000, :11000]
        )
    folded = triton_ops.fold(columns, 11000, 3, padding=1)
    assert torch.equal(folded[..., 1:-1, 1:-1], image[..., 1:-1, 1:-1] * 9)
    del columns, folded, padded
    image = marked().view(1, 1, -1, 8)
    columns = triton_ops.unfold(image, (1, 2), stride=(1, 2))
    assert torch.equal(columns[0].t().reshape(image.shape), image)
    assert torch.equal(triton_ops.fold(columns, image.shape[2:], (1, 2), stride=(1, 2)), image)


@pytest.mark.big
def test_prelu_past_two_to_the_31():
    x, weight = (-marked()).view(-1, 8), tensor(range(8), f16).requires_grad_()
    y = triton_ops.prelu(x, weight)
    assert y.view(-1)[MARKS].tolist() == [-5, -3, -8]
    assert torch.autograd.grad(y, weight, tensor(1, f16).expand(y.shape))[0].tolist() == [
        0,
        -3,
        0,
        0,
        -2,
        -1,
        0,
        0,
    ]


@pytest.mark.big
def test_losses_and_sampling_past_two_to_the_31():
    x = torch.zeros(2**31 + 2**16, dtype=f16, device=DEVICE)
    x[-1] = 40
    for shape in ((-1, 2**15), (-1, 16), (1, -1)):
        logits = x.view(shape).requires_grad_()
        classes, target = logits.shape[1], torch.zeros(len(logits), dtype=torch.int64, device=DEVICE)
        losses = triton_ops.cross_entropy(logits, target, reduction="none")
        assert losses[-1] == 40 and (losses[:-1] == tensor(math.log(classes), f16)).all()
        (gradient,) = torch.autograd.grad(losses, logits, torch.ones_like(losses))
        assert gradient[-1, [0, 1, -1]].tolist() == [-1, 0, 1]
        assert triton_ops.nll_loss(logits, target + classes - 1, reduction="sum") == -40
        del gradient
        if classes > 16:
            assert triton_ops.sample(logits, top_p=0.5)[-1] == classes - 1
            assert triton_ops.filter_logits(logits, top_k=2)[-1, [0, 1, -1]].tolist() == [0, -math.inf, 40]


@pytest.mark.big
def test_fused_ops_past_two_to_the_31():
    x = torch.zeros(2**21 + 8, 1024, dtype=f16, device=DEVICE)
    x[-1], row = rand(1024), rand(1024, dtype=f16).requires_grad_()
    for call in (
        lambda x: triton_ops.add_rms_norm(x, x, row, 1e-3),
        lambda x: triton_ops.add_layer_norm(x, x, row, row),
        lambda x: (triton_ops.swiglu(x, x), triton_ops.geglu(x, x)),
        lambda x: [
            triton_ops.rope(x, row.detach(), row.detach(), interleaved=each) for each in (False, True)
        ],
        lambda x: [gated_rms_norm(x, x, row)],
        lambda x: [triton_ops.linear_recurrence(0.5, x, 1, reverse=True, initial=x[:, 0])],
    ):
        ends = []
        for part in (x.detach().requires_grad_(), x[-64:].detach().requires_grad_()):
            results = call(part)
            ends.append(
                [
                    y[-2:].clone()
                    for y in (*results, *torch.autograd.grad(results, part, [part] * len(results)))
                ]
            )
            del results
        torch.testing.assert_close(*ends)


@pytest.mark.big
def test_routed_slices_masked_rows_and_few_channels_past_two_to_the_31():
    x, aten = torch.zeros(2**27 + 8, 24, dtype=f16, device=DEVICE), torch.ops.aten
    x[-1] = rand(24).round() + 9
    with triton_ops.enabled(route="all"):
        assert_same(x.sum(0), x[-1])
        assert_same(x.view(-1, 4, 6).sum((0, 2)), x[-1].view(4, 6).sum(1))
        spread = aten.slice_backward(x[:, :12], x.shape, 1, 1, 24, 2)
        assert_same(spread[-1, 1::2], x[-1, :12])
        assert not spread[:-1].any() and not spread[-1, ::2].any()
        del spread
        assert_same(aten.select_backward(x[-1], x.shape, 0, -1).amax(0), x[-1].clamp(min=0))
        for of_rows in (
            aten._safe_softmax,
            torch.log_softmax,
            torch.var,
            lambda x, _: torch.rms_norm(x, [24]),
        ):
            assert_same(of_rows(x, 1)[-2:], of_rows(x[-2:], 1))
    assert {"aten.slice_backward", "aten.select_backward", "aten._safe_softmax"} <= {
        row.op for row in triton_ops.report().rows if row.where == "triton"
    }
