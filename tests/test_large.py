"""Offsets and counts past 32 bits."""

import pytest
import torch
from helpers import (
    DEVICE,
    assert_same,
    each_op,
    each_pointwise,
    operands_for,
    paths_taken,
    rand,
    tensor,
    values_of,
)
from torch.utils._pytree import tree_map

import triton_ops

f16, u8 = torch.float16, torch.uint8

pytestmark = pytest.mark.xdist_group("memory")


@pytest.fixture(autouse=True)
def free_memory():
    yield
    torch.cuda.empty_cache()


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
        assert_same(entry.ours_in_place(*far, **entry.kwargs), expected)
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
    """In pieces: some of eager's own generators wrap at 2**32."""
    x = torch.empty(shape, dtype=u8, device=DEVICE)
    for piece in x.view(-1).split(2**30):
        piece.random_()
    return x


def assert_equal_in_pieces(ours, function, *inputs, dim=-1):
    step = max(1, 2**29 * ours.shape[dim] // ours.numel())
    for result, *pieces in zip(*(x.expand(ours.shape).split(step, dim) for x in (ours, *inputs))):
        assert torch.equal(result, function(*pieces))


@pytest.mark.big
@pytest.mark.parametrize("size", [2**30 + 1, 2**31 - 8192, 2**31 - 1, 2**31 + 5, 2**32 + 5])
def test_long_vectors(size):
    a, b = random_bytes(size), random_bytes(size)
    buffer = torch.full((size + 8192,), 7, dtype=u8, device=DEVICE)
    assert_equal_in_pieces(triton_ops.add(a, b, out=buffer[4096:-4096]), torch.add, a, b)
    assert (buffer[:4096] == 7).all() and (buffer[-4096:] == 7).all()
    assert paths_taken() == {f"dense, {32 if size <= 2**31 - 8192 else 64}-bit"}


@pytest.mark.big
@each_pointwise()
def test_every_op_past_two_to_the_31(entry):
    def make(_, dtype):
        values = random_bytes(2**31 + 5)
        return values > 127 if dtype == torch.bool else values.to(dtype).add_(1)

    operands = operands_for(entry, make, f16)

    def eager(*pieces):
        return entry.eager(*(x.float() if x.dtype == f16 else x for x in pieces), **entry.kwargs).to(
            ours.dtype
        )

    ours = entry.ours(*operands, **entry.kwargs)
    assert_equal_in_pieces(ours, eager, *operands)


@pytest.mark.big
@pytest.mark.parametrize("length", [2**31 + 64, 2**31 + 5])
def test_broadcast_with_one_long_dim(length):
    a, column, row = random_bytes(2, length), random_bytes(2, 1), random_bytes(length)
    assert_equal_in_pieces(triton_ops.add(a, column), torch.add, a, column)
    assert_equal_in_pieces(triton_ops.add(a, row), torch.add, a, row)
    assert paths_taken() == {"flat, 64-bit", "tiled, 64-bit"}


@pytest.mark.big
def test_transposes_past_two_to_the_32():
    a, b = random_bytes(65600, 65539), random_bytes(65539, 65600).t()
    assert_equal_in_pieces(triton_ops.add(a, b), torch.add, a, b, dim=0)
    del a, b
    image = random_bytes(2**31 + 64, 3).t()
    assert_equal_in_pieces(triton_ops.clone(image, memory_format=torch.contiguous_format), torch.clone, image)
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
    assert_equal_in_pieces(later, torch.add, earlier, terms)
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
        assert_equal_in_pieces(later, torch.add, earlier, x.narrow(dim, 1, x.shape[dim] - 1), dim=0)
        assert_same(ours.select(dim, 0), x.select(dim, 0))


@pytest.mark.big
@pytest.mark.parametrize("size", [2**30 + 1, 2**31 - 1, 2**31 + 5, 2**32 + 5])
def test_long_reductions(size):
    x = random_bytes(size + 1).clamp_(1, 200)[1:]
    assert triton_ops.sum(x) == sum(piece.sum() for piece in x.split(2**28))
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
    for ours, piece in zip(triton_ops.amax(pairs, 1).split(2**28), pairs.split(2**28)):
        assert torch.equal(ours, torch.maximum(*piece.unbind(1)))
