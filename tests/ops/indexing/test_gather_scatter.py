"""gather, index_select, scatter_add and index_add."""

import contextlib
import functools

import pytest
import torch
from extremes import on_the_cpu, run
from helpers import DEVICE, QUICKLY, assert_same, paths_taken, rand, run_python, tensor
from hypothesis import given, settings, strategies as st
from indexing_calls import deterministic, indices
from launches import launch_of, launches_of, meta
from layouts import GUARD, shapes, views
from torch.autograd import gradcheck, gradgradcheck

import triton_ops
from triton_ops import dtypes, flags
from triton_ops.kernels.indexing import gather_scatter, scatter_plan

bf16, f64 = torch.bfloat16, torch.float64


def small(view, dtype):
    """Values whose sums no order rounds."""
    return view.within(indices(2, view.end + 2 * GUARD).to(dtype))


@pytest.mark.parametrize("by_slices", [False, True])
@settings(max_examples=25)
@given(
    data=st.data(), shape=shapes(most=2000 if DEVICE == "cpu" else 100_000).filter(len), wide=st.booleans()
)
def test_generated_layouts(by_slices, data, shape, wide):
    dtype, dim = data.draw(st.sampled_from(dtypes.SUPPORTED)), data.draw(st.integers(0, len(shape) - 1))
    picked = (*shape[:dim], data.draw(st.sampled_from([1, 3, 8, 0])), *shape[dim + 1 :])
    layout = data.draw(views(picked[dim : dim + 1] if by_slices else picked, broadcast=False))
    index = layout.within(
        indices(shape[dim], layout.end + GUARD, dtype=data.draw(st.sampled_from([torch.int32, torch.int64])))
    )
    target, source = (
        data.draw(views(shape, broadcast=False)),
        small(data.draw(views(picked, broadcast=False)), dtype),
    )
    buffer = indices(50, target.end + 2 * GUARD).to(dtype)
    expected, x = buffer.clone(), target.within(buffer)
    read, add = ("index_select", "index_add") if by_slices else ("gather", "scatter_add")
    with flags.override(force_int64_index=wide):
        assert_same(getattr(triton_ops, read)(x, dim, index), getattr(torch, read)(x, dim, index.long()))
        getattr(target.within(expected), add + "_")(dim, index.long(), source)
        assert_same(getattr(triton_ops, add)(x, dim, index, source), target.within(expected))
        assert getattr(triton_ops, add + "_")(x, dim, index, source) is x
    assert_same(buffer, expected)


def test_whole_rows_move_in_vectors():
    x, index = rand(50, 96, dtype=bf16)[:, :64], indices(50, 101)
    assert_same(triton_ops.index_select(x, 0, index), x[index])
    assert_same(triton_ops.gather(x, 0, index[:, None].expand(101, 64)), x[index])
    x, source = x.float().round(), rand(101, 64).round()
    assert_same(triton_ops.index_add(x, 0, index, source, alpha=-2), x.index_add(0, index, source, alpha=-2))
    assert paths_taken() == {"rows, 32-bit"}


@pytest.fixture(params=["whole table", "sorted"])
def widening(request, fresh_plans, monkeypatch):
    if request.param == "sorted":
        monkeypatch.setattr(scatter_plan, "SPARE_SLOTS", -(2**40))


@pytest.mark.parametrize("dtype", dtypes.HALVES, ids=dtypes.short_name)
@pytest.mark.parametrize("way", ["kernel", "fallback", "deterministic"])
def test_halves_do_not_round_after_each_term(dtype, way, widening):
    device = "cpu" if way == "fallback" else DEVICE
    slots = 20_000 if way == "fallback" else 9  # where it widens only the slots that it touches
    x, ones = torch.zeros(slots, dtype=dtype, device=device), torch.ones(4096, dtype=dtype, device=device)
    index, expected = ones.long(), x.index_fill(0, ones[:1].long(), 4096)
    with {"kernel": contextlib.nullcontext, "fallback": on_the_cpu, "deterministic": deterministic}[way]():
        for add, read in (("index_add", "index_select"), ("scatter_add", "gather")):
            new, in_place, read = (getattr(triton_ops, name) for name in (add, add + "_", read))
            assert_same(new(x, 0, index, ones), expected)
            assert_same(in_place(x.clone(), 0, index, ones), expected)
            assert_same(new(x, 0, index, ones, out=x + 1), expected)
            assert_same(torch.vmap(new, (0, None, None, None))(x[None], 0, index, ones)[0], expected)
            assert_same(torch.func.vjp(lambda x, f=read: f(x, 0, index), x)[1](ones)[0], expected)


def test_gradients_that_aten_scatters_do_not_round_after_each_term():
    x, ones = tensor([[0, 0]], bf16).requires_grad_(), torch.ones(1, 4096, dtype=bf16, device=DEVICE)
    with flags.override(allow_fallback=True):
        gathered = triton_ops.gather(x, 1, ones.long(), sparse_grad=True)
    (sparse,) = torch.autograd.grad(gathered, x, ones)
    assert sparse.is_sparse and sparse.to_dense().tolist() == [[0, 4096]]


@pytest.mark.parametrize("way", ["kernel", "fallback"])
def test_alpha_times_a_half_is_not_rounded_to_a_half(way):
    def add(x, source, alpha):
        return triton_ops.index_add(x, 0, x.new_zeros(1, dtype=int), source, alpha=alpha)

    cases = [(-60000, 40000, 3, 60000), (-3072, 1025, 3, 3)]
    for x, source, alpha, expected in cases:
        operands = [tensor([[each]], torch.float16) for each in (x, source)]
        for function in (
            functools.partial(add, alpha=alpha),
            torch.vmap(functools.partial(add, alpha=alpha)),
        ):
            assert run(way, function, operands)[0].item() == expected


@pytest.mark.parametrize("dtype", [torch.bool, torch.int8, torch.int16, bf16], ids=dtypes.short_name)
@pytest.mark.parametrize("terms", [40, 300])
def test_sorted_terms_give_what_the_whole_table_does(dtype, terms, widening):
    buffer, source = indices(3, 9, 14).to(dtype), indices(2, terms, 6).to(dtype)
    for add, index in (
        ("index_add_", indices(7, terms)),
        ("scatter_add_", indices(7, terms, 5, dtype=torch.int32)),
        ("scatter_add_", indices(7, terms, 1).expand(terms, 6)),
    ):
        found, expected = buffer.clone(), buffer.long()
        getattr(triton_ops, add)(found[1:8, 2::2], 0, index, source)
        getattr(expected[1:8, 2::2], add)(0, index.long(), source.long())
        assert_same(found, expected.to(dtype))


def test_few_terms_take_little_scratch():
    table, rows = meta(2**17, 4096, dtype=bf16), meta(100, 4096, dtype=bf16)
    for name, index in (("index_add", meta(100, dtype=int)), ("scatter_add", meta(100, 4096, dtype=int))):
        plan = launch_of(name, table, index, rows, dim=0)
        most = 30 * index.numel() + rows.nbytes // 8
        assert sum(size * dtype.itemsize for size, dtype in plan.temporaries) <= most


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(3000, 512), (70_000,)], ids=str)
def test_few_terms_into_a_large_table_of_halves(shape):
    x, source = indices(9, 2**24).to(bf16).view(-1, *shape[1:]), indices(2, *shape).to(bf16)
    for add, index in (("index_add", indices(999, shape[0])), ("scatter_add", indices(999, *shape))):
        expected = getattr(torch, add)(x.float(), 0, index, source.float()).to(bf16)
        assert_same(getattr(triton_ops, add)(x, 0, index, source), expected)
    assert paths_taken() == {"sorted, 32-bit"}


def test_a_source_larger_than_the_index_gets_a_gradient_of_its_shape():
    def add(x, source, index):
        return triton_ops.scatter_add(x, -1, index, source)

    x, source = rand(1, 2, dtype=f64).requires_grad_(), rand(2, 3, dtype=f64).requires_grad_()
    (found,) = torch.autograd.grad(add(x, source, tensor([[1, 1]])), source, tensor([[5, 7]], f64))
    assert found.tolist() == [[7, 7, 0], [0, 0, 0]]
    for table, terms, index in (
        (x, source, tensor([[1]])),
        (x, source, indices(1, 0)),
        (x[0], source[0], tensor(1)),
        (x[0], source[0, 0], tensor([1])),
    ):
        function = functools.partial(add, index=index)
        assert gradcheck(function, (table, terms), check_forward_ad=True, fast_mode=True)
        assert gradgradcheck(lambda *operands, f=function: f(*operands) ** 2, (table, terms), **QUICKLY)


def test_alpha_is_a_double():
    x = tensor([0.0], torch.float64)
    assert triton_ops.index_add(x, 0, tensor([0]), x + 1, alpha=0.1).item() == 0.1


def test_alpha_for_integers():
    x = tensor([1], torch.int8)
    assert triton_ops.index_add(x, 0, tensor([0]), x, alpha=2.0) == 3
    with pytest.raises(RuntimeError, match="overflow"):
        triton_ops.index_add_(x, 0, tensor([0]), x.clone(), alpha=300)
    assert x == 1


@pytest.mark.parametrize("dtype", dtypes.HALVES, ids=dtypes.short_name)
@pytest.mark.parametrize("width", [64, 7])
def test_few_half_terms_with_repeated_indices(dtype, width, widening):
    x, index, source = (
        rand(99, width, dtype=dtype).round(),
        indices(5, 40),
        rand(40, width, dtype=dtype).round(),
    )
    assert_same(triton_ops.index_add(x, 0, index, source), x.index_add(0, index, source))


def test_deterministic_algorithms_run_on_our_kernels():
    x, index, source = rand(4), indices(4, 500), rand(500)
    triton_ops.scatter_add(x, 0, index, source)  # a cached plan must not outlast the switch
    assert paths_taken() == {"elements, 32-bit"}
    with deterministic():
        for add in ("scatter_add", "index_add"):
            expected = getattr(torch, add)(x.double(), 0, index, source.double()).float()
            torch.testing.assert_close(getattr(triton_ops, add)(x, 0, index, source), expected)
        last = [source[index == slot][-1] for slot in range(4)]
        assert_same(triton_ops.scatter(x, 0, index, source), torch.stack(last))
        assert paths_taken() == {"sorted, 32-bit"}
        assert_same(
            triton_ops.scatter_add(index[:4], 0, index, index), index[:4].scatter_add(0, index, index)
        )
        assert paths_taken() == {"elements, 32-bit"}


def test_scatter_of_a_number_and_with_reduce():
    x, index = tensor([[1.0, 2.0, 3.0]]).requires_grad_(), tensor([[2, 0, 2]])
    filled = triton_ops.scatter(x, 1, index, value=0.5)
    assert filled.tolist() == [[0.5, 2, 0.5]] and torch.autograd.grad(filled.sum(), x)[0].tolist() == [
        [0, 1, 0]
    ]
    assert torch.func.jvp(lambda x: triton_ops.scatter(x, 1, index, 7), (x,), (x,))[1].tolist() == [[0, 2, 0]]
    assert triton_ops.scatter(x, 1, index, 2, reduce="add").tolist() == [[3, 2, 7]]
    assert triton_ops.scatter_(x.detach() * 1, 1, index, x.detach(), reduce="multiply").tolist() == [
        [2, 2, 9]
    ]
    assert triton_ops.scatter(x > 9, 1, index, 0.5).tolist() == [[True, False, True]]
    with pytest.raises(RuntimeError, match="overflow"):
        triton_ops.scatter(index.char(), 1, index, 300)


OUT_OF_RANGE = {
    "gather": (RuntimeError, "triton_ops.gather(x, 0, index)"),
    "index_select": (IndexError, "triton_ops.index_select(x, 0, index)"),
    "scatter_add": (RuntimeError, "triton_ops.scatter_add_(x, 0, index, x[:2] + 1)"),
    "index_add": (IndexError, "triton_ops.index_add_(x, 0, index, x[:2] + 1)"),
    "scatter_reduce": (RuntimeError, "triton_ops.scatter_reduce_(x, 0, index, x[:2] + 1, 'mean')"),
    "index_put": (IndexError, "triton_ops.index_put_(x, [index], x[:2] + 1)"),
    "embedding": (IndexError, "triton_ops.embedding(index, x[:, None])"),
}


@pytest.mark.parametrize(("name", "bad"), list(zip(OUT_OF_RANGE, [4, -1, 2**32 + 1, -(2**40), 4, -5, -1])))
@pytest.mark.in_python
def test_an_index_out_of_range_fails_as_in_eager(name, bad):
    error, call = OUT_OF_RANGE[name]
    setup = f"import torch, triton_ops; x = torch.zeros(4, device={DEVICE!r}); index = x.new_tensor([1, {bad}], dtype=int)"
    if DEVICE == "cuda":  # the assertion ends the process's use of the GPU
        done = run_python("-c", f"{setup}; {call}; torch.cuda.synchronize()")
        assert "index out of bounds" in done.stdout + done.stderr and "device-side assert" in done.stderr
        return
    with pytest.raises(error, match=f"index {bad} is out of bounds for dimension 0 with size 4"):
        exec(f"{setup}; {call}", names := {})
    assert not names["x"].any()


def test_vmap_over_the_index():
    x, index, source = rand(5, 2), indices(5, 3, 4), rand(4, 2).round()
    for name, rest in (("index_select", ()), ("index_add", (source,))):
        ours = torch.vmap(lambda i, name=name, rest=rest: getattr(triton_ops, name)(x, 0, i, *rest))(index)
        torch.testing.assert_close(ours, torch.stack([getattr(torch, name)(x, 0, i, *rest) for i in index]))


@pytest.mark.parametrize("dtype", dtypes.HALVES, ids=str)
def test_adding_to_a_half_leaves_its_neighbour_alone(dtype, widening):
    x = tensor([[1, -0.0, 2, torch.inf], [torch.finfo(dtype).tiny / 4, 3, 0, 4]], dtype)
    index, terms = tensor([[0, 2], [3, 1]]), tensor([[5, 6], [7, 8]], dtype)
    found, expected = (
        triton_ops.scatter_add(x, 1, index, terms),
        x.float().scatter_add(1, index, terms.float()),
    )
    assert_same(found.view(torch.int16), expected.to(dtype).view(torch.int16))


@pytest.mark.parametrize("dtype", [torch.float32, bf16, torch.int64], ids=dtypes.short_name)
def test_programs_spread_over_copies_of_a_small_table(dtype, fresh_plans, monkeypatch):
    monkeypatch.setattr(scatter_plan, "TERMS_PER_COPY", 1)
    x, index, source = indices(9, 4, 6).to(dtype)[:, ::2].t(), indices(3, 600), indices(2, 600, 4).to(dtype)
    assert launch_of("index_add", x, index, source, dim=0).temporaries[0][0] >= 8 * x.numel()
    expected = x.double().index_add(0, index, source.double()).to(dtype)
    assert_same(triton_ops.index_add_(x, 0, index, source), expected)


def test_a_large_table_is_read_in_slabs(fresh_plans, monkeypatch):
    monkeypatch.setattr(gather_scatter, "SLAB_BYTES", 2048)
    x, index = rand(4, 512), indices(4, 9)
    walk = launches_of(launch_of("index_select", x, index, dim=0))[0].args[3]
    assert [size.value for size, *_ in walk.axis.divisors] == [32, 9]
    assert_same(triton_ops.index_select(x, 0, index), x[index])


def test_a_transposed_source_with_an_index_that_the_batch_shares():
    """As in the gradient of attention with relative positions."""
    x, source = indices(9, 8, 3, 32).to(bf16), indices(3, 8, 20, 3).to(bf16).mT
    index = indices(32, 3, 20).expand(8, -1, -1)
    with deterministic():
        assert_same(triton_ops.scatter_add(x, 2, index, source), x.scatter_add(2, index, source))


@pytest.mark.parametrize("share", [0.5, 0.97])
def test_a_mask_that_is_shuffled_onto_itself(share):
    mask, other = (torch.rand(2, 16400, device=DEVICE) < share for _ in range(2))
    index = torch.rand(2, 16400, device=DEVICE).argsort(1)[:, :3000]
    assert launches_of(launch_of("scatter", mask, index, mask, dim=1))[-1].args[1].compares
    for source in (mask, other, mask[:, :3000], mask.view(-1, 2).t(), True):
        assert_same(triton_ops.scatter(mask, 1, index, source), mask.scatter(1, index, source))


@pytest.mark.parametrize(("shape", "walk"), [((5, 3, 71), [71, 4]), ((5, 2112), [32, 4])])
def test_a_transposed_table_is_read_a_few_columns_at_a_time(shape, walk):
    x, index = rand(*shape[::-1]).permute(*range(len(shape))[::-1]), indices(5, 4)
    axis = launches_of(launch_of("index_select", x, index, dim=0))[0].args[3].axis
    assert [size.value for size, *_ in axis.divisors] == walk
    assert_same(triton_ops.index_select(x, 0, index), x[index])
