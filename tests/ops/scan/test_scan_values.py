"""The scans' accuracy, special values, derivatives and fallbacks."""

import math

import pytest
import torch
from helpers import DEVICE, QUICKLY, assert_same, rand, tensor, values_of
from stress import assert_repeatable_under_stress
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close

import registry
import triton_ops
from triton_ops import dtypes, flags
from triton_ops.library.register import REGISTERED
from triton_ops.ops.scan.base import ScanOp

inf, nan = math.inf, math.nan
f64, f32, bf16 = torch.float64, torch.float32, torch.bfloat16
both_widths = pytest.mark.parametrize("dtype", [f32, f64], ids=dtypes.short_name)


@both_widths
def test_logcumsumexp_over_the_whole_range(dtype):
    def scanned(values):
        return triton_ops.logcumsumexp(tensor(values, dtype), 0)

    assert_close(scanned([2, -inf, -inf, 1]), tensor([2, 2, 2, 2 + math.log1p(math.exp(-1))], dtype))
    assert_same(
        scanned([-inf, -inf, 0, inf, inf, nan, 1]), tensor([-inf, -inf, 0, inf, inf, nan, nan], dtype)
    )
    big = torch.finfo(dtype).max
    assert_same(scanned([-big, -big, big, big, 0]), tensor([-big, -big, big, big, big], dtype))
    assert_close(scanned([-1000, -1000, 1000]), tensor([-1000, -1000 + math.log(2), 1000], dtype))
    assert scanned([0, -30])[1].item() == pytest.approx(math.exp(-30), rel=1e-5, abs=0)


def test_logcumsumexp_in_a_half_is_accurate_near_zero():
    x = torch.stack([torch.zeros(80), -torch.arange(80.0) / 4], 1).to(DEVICE, bf16)
    assert_close(triton_ops.logcumsumexp(x, 1).double(), x.double().logcumsumexp(1), rtol=2**-8, atol=0)


@pytest.mark.parametrize("name", ["cummax", "cummin"])
@pytest.mark.parametrize(
    "values",
    [[1, 1, nan, 5, nan, 0], [-inf, -inf, inf, inf, -inf], [inf, inf, 0.0, -0.0], [nan] * 40, [2.0] * 40],
)
def test_extrema_return_eagers_indices(name, values):
    ours, eager = (getattr(ns, name)(tensor(values), 0) for ns in (triton_ops, torch))
    assert type(ours) is type(eager)
    assert_same(ours, eager)


def test_extrema_of_the_extreme_integers():
    for dtype in dtypes.INTEGERS:
        low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
        assert triton_ops.cummax(tensor([low, low, high, low], dtype), 0).indices.tolist() == [0, 1, 2, 2]
        assert triton_ops.cummin(tensor([high, high, low, high], dtype), 0).indices.tolist() == [0, 1, 2, 2]


def test_halves_accumulate_in_fp32():
    assert triton_ops.cumsum(torch.ones(70000, 2, dtype=bf16, device=DEVICE), 0)[-1].tolist() == [70144] * 2


@pytest.mark.gpu
def test_long_columns_stay_accurate():
    assert_close(
        triton_ops.cumsum(torch.full((4_000_000, 2), 0.1, device=DEVICE), 0)[-1],
        tensor([4e5] * 2),
        rtol=1e-6,
        atol=0,
    )


@pytest.mark.gpu
def test_more_programs_than_a_grids_y_allows():
    assert (triton_ops.cumsum(torch.ones(2, 1280, 1280, device=DEVICE), 0)[1] == 2).all()
    assert (triton_ops.cumsum(torch.ones(2, 2**14, 2**14, device=DEVICE), 0)[1] == 2).all()


def test_options_subtract_nothing():
    assert triton_ops.cumsum(tensor([1e8] * 32 + [1] * 32), 0, reverse=True)[32] == 32
    assert (
        triton_ops.cumsum(tensor([1, 1e30, inf, 1]), 0, exclusive=True).tolist()
        == tensor([0, 1, 1e30, inf]).tolist()
    )


def test_dtype_applies_before_the_scan():
    assert triton_ops.cumsum(tensor([0.9, 0.9, 1.9]), 0, dtype=torch.int32).tolist() == [0, 0, 1]
    assert triton_ops.cumsum(tensor([0.9, 1.9]), 0, out=tensor([0, 0])).tolist() == [0, 1]
    assert triton_ops.cumsum(tensor([200, 100], torch.uint8), 0).tolist() == [200, 300]
    assert triton_ops.cumsum_(tensor([200, 100], torch.uint8), 0).tolist() == [200, 44]
    assert triton_ops.cumsum(tensor([1, 2**-30]), 0, dtype=f64).tolist() == [1, 1 + 2**-30]
    assert_same(triton_ops.cumsum(tensor([], torch.int32), 0), tensor([], torch.int64))
    assert torch.compile(triton_ops.cumsum, backend="aot_eager", fullgraph=True)(tensor(5.0), 0).item() == 5


@both_widths
def test_products_survive_the_range_of_their_runs(dtype):
    info = torch.finfo(dtype)
    large, least = 2.0 ** math.floor(math.log2(info.max) - 1), info.tiny * info.eps

    def scanned(values):
        return triton_ops.cumprod(tensor(values, dtype), 0)

    assert not scanned([0] + [large] * 70).any()
    assert scanned([large, large, 1 / large, -1 / large]).tolist() == [large, inf, large, -1]
    assert scanned([least, 3, least, large, large]).tolist() == [
        least,
        3 * least,
        0,
        0,
        3 * (least * large) ** 2,
    ]
    assert_same(
        scanned([info.max, 1, -inf, 2, 0, 1]), tensor([info.max, info.max, -inf, -inf, nan, nan], dtype)
    )
    assert scanned([-0.0, 2, -1]).signbit().tolist() == [True, True, False]
    assert_close(
        scanned(values := (1 + rand(300, dtype=dtype) / 9).tolist()), tensor(values, f64).cumprod(0).to(dtype)
    )


def test_recurrence_from_a_zero_state_survives_large_gains():
    h = triton_ops.linear_recurrence(tensor([1e10] * 69 + [0, 2]), tensor([0.0] * 68 + [1, 3, 1]), 0)
    assert h.tolist() == [0] * 68 + [1, 3, 7]
    assert triton_ops.linear_recurrence(tensor([1, nan, 1]), tensor([0.0, 0, 1]), 0).isnan().tolist() == [
        False,
        True,
        True,
    ]


@both_widths
def test_recurrence_survives_gains_outside_the_range_of_fp32(dtype):
    large = 2.0**124
    for a, b in (
        ([1] * 4 + [1 / large, 1 / large, large, 1], [large] + [0] * 7),
        ([1] * 16 + [large, large, 0, large, large, 3], [1 / large] + [0] * 19 + [1, 1]),
        ([large] * 40 + [0] + [large] * 40 + [2, 2], [0] * 81 + [1, 1]),
        ([1] * 16 + [inf] + [1] * 20, [0] * 16 + [1] * 21),
        ([1, inf, 1], [0, 1, 1]),
    ):
        a, b = tensor(a, dtype), tensor(b, dtype)
        assert_same(triton_ops.linear_recurrence(a, b, 0), registry.SCANS[-1].eager(a, b, 0))


def test_a_single_gain_keeps_its_precision():
    b = torch.ones(2, 2000, dtype=bf16, device=DEVICE)
    for gain in (0.999, tensor(0.999), torch.tensor(0.999)):
        assert triton_ops.linear_recurrence(gain, b, 1)[0, -1] == 864
    gain = tensor(0.999)
    assert_same(
        torch.vmap(lambda row: triton_ops.linear_recurrence(gain, row, 0))(b),
        triton_ops.linear_recurrence(gain, b, 1),
    )
    assert REGISTERED["linear_recurrence"].op.reference(gain, b, dim=1)[0, -1] == 864
    assert triton_ops.linear_recurrence(tensor([2.0, 2, 2]), 1, 0).tolist() == [1, 3, 7]


def test_recurrence_broadcasts_and_promotes():
    h = triton_ops.linear_recurrence(tensor(0.5, f64), torch.ones(2, 4, dtype=bf16, device=DEVICE), 1)
    assert_same(h, tensor([[1, 1.5, 1.75, 1.875]] * 2, bf16))
    with pytest.raises(RuntimeError, match="linear_recurrence"):
        triton_ops.linear_recurrence(rand(3), rand(4), 0)


@pytest.mark.parametrize("name", ["cumsum", "cumprod", "logcumsumexp"])
@pytest.mark.parametrize(
    "options",
    [
        {"dim": 0, "reverse": True},
        {"dim": 1, "exclusive": True},
        {"dim": None, "reverse": True, "exclusive": True},
    ],
    ids=str,
)
def test_derivatives_of_the_options(name, options):
    def function(x):
        result = getattr(triton_ops, name)(x, **options)
        return result.exp() if name == "logcumsumexp" else result  # the identity is infinite

    x = rand(3, 2, dtype=f64).t().requires_grad_()
    assert gradcheck(function, [x], check_forward_ad=True, fast_mode=True)
    assert gradgradcheck(function, [x], **QUICKLY)


@pytest.mark.parametrize("name", ["cumsum", "cummax"])
@pytest.mark.parametrize(("shape", "dim"), [((), 0), ((), None), ((3, 2), None), ((3, 2), 0)])
def test_vmap_over_any_rank(name, shape, dim):
    batch = rand(2, *shape)

    def function(x):
        return values_of(getattr(triton_ops, name)(x, dim))

    assert_close(torch.vmap(function)(batch), torch.stack([function(x) for x in batch]))


def test_cumprod_gradient_with_zeros():
    x = tensor([[2, 0, 3, 4, 5], [0, 2, 0, 3, 1], [1, 2, 3, 4, 0], [0, 0, 0, 0, 0]], f64).requires_grad_()
    g = rand(4, 5, dtype=f64)
    assert_close(*(torch.autograd.grad(ns.cumprod(x, 1), x, g) for ns in (triton_ops, torch)))
    assert gradgradcheck(lambda x: triton_ops.cumprod(x, 1), [x], **QUICKLY)
    steep = tensor([0] + [1e20] * 5).requires_grad_()
    assert not torch.autograd.grad(triton_ops.cumprod(steep, 0).sum(), steep)[0][1:].any()


@pytest.mark.parametrize(
    ("values", "used", "expected"),
    [
        ([2, 0] + [1e20] * 30, 32, [1, inf, 0]),
        ([2, 0, inf], 3, [1, inf, 0]),
        ([2, 3, 0, inf, 5], 2, [4, 2, 0]),
        ([2.0**-100, 2.0**100, 2.0**100, 2.0**-100], 4, [inf, 1, 1]),
        ([2.0**-50, 2.0**-50, 2.0**100, 2.0**100], 4, [inf, inf, 1]),
        ([2.0**-100, 2.0**40, 2.0**100, 2.0**50], 4, [inf, 2.0**50, 2.0**-10]),
    ],
)
def test_cumprod_gradient_where_partial_products_overflow(values, used, expected):
    x = tensor(values, f32).requires_grad_()
    assert torch.autograd.grad(triton_ops.cumprod(x, 0)[:used].sum(), x)[0][:3].tolist() == expected


@pytest.mark.parametrize("wanted", ["a", "b", "ab", "cumprod"])
def test_fused_gradients_agree_with_the_differentiable_ones(wanted):
    values = tensor([0, 0, 1, -1, 2, 0.5, 3, inf, nan], bf16)
    a, b, g = (values[torch.randint(9, (200, 3), device=DEVICE)] for _ in range(3))
    g = g.nan_to_num(1, 1).abs()
    a = a.abs()  # terms of both signs before an infinite gain make NaN in some orders only
    leaves = [
        x.requires_grad_() for name, x in (("a", a), ("b", b)) if name in wanted.replace("cumprod", "a")
    ]
    y = triton_ops.cumprod(a, 1) if wanted == "cumprod" else triton_ops.linear_recurrence(a, b, 1)
    triton_ops.report(reset=True)
    fused = torch.autograd.grad(y, leaves, g, retain_graph=True)
    assert triton_ops.report().kernel_calls == 1
    assert_close(fused, torch.autograd.grad(y, leaves, g, create_graph=True), rtol=0, atol=0, equal_nan=True)


def test_a_shared_gains_gradient_is_summed_before_it_is_rounded():
    a = tensor([1, 1], torch.float16).requires_grad_()
    b, g = tensor([[300, 0], [-300, 0]], a.dtype), tensor([[0, 300], [0, 299]], a.dtype)
    assert torch.autograd.grad(triton_ops.linear_recurrence(a, b, 1), a, g)[0].tolist() == [0, 300]


def test_cumsum_gradient_has_the_range_of_the_input():
    x = rand(100).requires_grad_()
    y = triton_ops.cumsum(x, 0, dtype=torch.float16)
    assert torch.autograd.grad(y, x, torch.full_like(y, 1000))[0][:2].tolist() == [100_000, 99_000]


def test_logcumsumexp_gradient_in_a_half_is_rounded_once():
    x, g = (20 + rand(300)).to(bf16).requires_grad_(), rand(300, dtype=bf16)
    (ours,), (exact,) = (
        torch.autograd.grad(ns.logcumsumexp(y, 0), y, g.to(y.dtype))
        for ns, y in ((triton_ops, x), (torch, x.double()))
    )
    assert_close(ours.double(), exact, rtol=2**-7, atol=1e-5)


def test_logcumsumexp_gradient_with_masked_and_distant_inputs():
    x = tensor([-inf, -inf, -500, -inf, 500, 500]).requires_grad_()
    (gradient,) = torch.autograd.grad(triton_ops.logcumsumexp(x, 0), x, tensor([0, 0, 1, 1, -1, 4.0]))
    assert_close(gradient, tensor([0, 0, 2, 0, 1, 2.0]), rtol=1e-4, atol=0)


@pytest.mark.parametrize("name", ["cumsum", "cumprod", "logcumsumexp", "cummax", "linear_recurrence"])
def test_gradients_across_tiles(name):
    x = (1 + rand(2, 9000 if DEVICE == "cpu" else 90_000, dtype=f64) / 100).requires_grad_()
    g = rand(*x.shape, dtype=f64)

    def gradient(ns):
        if name != "linear_recurrence":
            return torch.autograd.grad(values_of(getattr(ns, name)(x, 1)), x, g)
        h = x.cumprod(1) * (g / x.cumprod(1)).cumsum(1) if ns is torch else ns.linear_recurrence(x, g, 1)
        return torch.autograd.grad(h, x, g)

    (ours,), (eager,) = gradient(triton_ops), gradient(torch)
    assert_close(ours, eager, rtol=1e-7, atol=1e-9 * eager.abs().max().item())


def test_backward_is_one_reverse_scan():
    from torch.utils._python_dispatch import TorchDispatchMode

    class Spy(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.append((function, kwargs))
            return function(*args, **(kwargs or {}))

    seen, x, g = [], rand(3, 4).requires_grad_(), rand(3, 4)
    y = triton_ops.cumsum(x, 1)
    with Spy():
        torch.autograd.grad(y, x, g)
    working = [(function, kwargs) for function, kwargs in seen if not function.is_view]
    assert working == [(torch.ops.triton_ops.cumsum.default, {"dtype": f32, "reverse": True})]


@pytest.mark.parametrize(
    "name", [name for name, caller in REGISTERED.items() if isinstance(caller.op, ScanOp)]
)
@pytest.mark.parametrize(("shape", "dim"), [((3, 7), 1), ((5, 2), 0), ((), 0), ((0, 2), 0), ((2, 3), None)])
def test_the_fallback_agrees_with_the_kernel(name, shape, dim):
    overload = REGISTERED[name].overloads[0]
    types = {param.name: param.type for param in overload.op.params}
    if name.endswith("_runs") or types["dim"] == "int":  # these never meet an unflattened tensor
        dim = dim or 0
    shape = shape or ((1,) if "initial" in overload.op.operands else ())
    step = [1 if k == dim else size for k, size in enumerate(shape)]
    operands = [rand(*(step if each == "initial" else shape), dtype=f64) for each in overload.op.operands]
    if name.endswith("_runs"):
        operands[1] = operands[1].cummax(dim).indices
    for on in (False, True):
        params = {"dim": dim, "reverse": on, "exclusive": on, "packs": [False, False]}
        params |= {each: f64 for each, kind in types.items() if kind == "ScalarType"}
        values = (*operands, *(params.get(param.name, param.default) for param in overload.op.params))
        assert_close(overload.call_aten(values, ()), overload.call(values))


def test_complex_scans_fall_back():
    z = torch.randn(5, dtype=torch.complex128, device=DEVICE, requires_grad=True)
    with flags.override(allow_fallback=True):
        assert_close(triton_ops.cumsum(z, 0, reverse=True), z.flip(0).cumsum(0).flip(0))
        assert_close(triton_ops.cumprod_(z * 1, 0), z.cumprod(0))
        assert_close(triton_ops.linear_recurrence(z, z, 0)[1], z[1] * z[0] + z[1])
        assert triton_ops.report().fallbacks == 3
        with pytest.raises(RuntimeError, match="expected the input to be"):
            triton_ops.cumsum_(rand(3), 0, dtype=torch.complex64)
        with pytest.raises(RuntimeError, match="expected out to be"):
            triton_ops.cumsum(rand(5), 0, dtype=f32, out=z.detach())
        assert gradcheck(lambda z: triton_ops.linear_recurrence(z, z, 0), [z], fast_mode=True)


@pytest.mark.gpu
@pytest.mark.xdist_group("memory")
def test_long_scans_repeat_to_the_bit_and_beat_eagers_error():
    x = torch.randn(200_000_000, device=DEVICE)
    first, exact = triton_ops.cumsum(x, 0), x.double().cumsum(0)
    assert all(torch.equal(triton_ops.cumsum(x, 0), first) for _ in range(10))
    assert (first - exact).abs().max() <= (x.cumsum(0) - exact).abs().max()


@pytest.mark.gpu
@pytest.mark.xdist_group("memory")
def test_split_scans_under_stress():
    row, columns, rows = rand(5_000_001), rand(40_000, 64), rand(3, 700_000, dtype=f64)
    calls = [
        lambda: triton_ops.cumsum(row, 0),
        lambda: triton_ops.cumsum(columns, 0, reverse=True),
        lambda: triton_ops.logcumsumexp(rows, 1),
        lambda: triton_ops.cummax(row, 0).indices,
    ]
    assert_repeatable_under_stress(calls, rounds=500)
    assert all(row.why.startswith("split") for row in triton_ops.report().rows)
