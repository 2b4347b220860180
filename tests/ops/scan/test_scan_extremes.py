"""The scans and prod at the ends of each dtype's range: values, gradients and tangents."""

import itertools
import math

import extremes
import numpy as np
import pytest
import torch
from extremes import WAYS, WHOLE, Exact, assert_within_bound, each_float, rounded, wide
from helpers import DEVICE, assert_same, paths_taken, tensor
from torch.autograd import forward_ad
from torch.testing import assert_close

import triton_ops
from triton_ops import dtypes
from triton_ops.kernels.scan import plan as scan_plan

inf, nan = math.inf, math.nan
f64, f32, bf16 = torch.float64, torch.float32, torch.bfloat16
LENGTH = 12  # long double holds the product of 15 doubles
each_way = pytest.mark.parametrize("way", WAYS)
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

# The exact results, for inclusive scans along the last dim. Each function gives the value, the gradients for an
# incoming g, and the tangent when every operand's is g. A size is the same sum over the terms' magnitudes.


def shifted(x, first):
    return np.concatenate([np.full_like(x[:, :1], first), x[:, :-1]], 1)


def times(a, b):
    return np.where((a == 0) | (b == 0), 0, a * b)


def recur(a, b):
    """It visits only the columns that change a state."""
    active, states = ((a != 1) | (b != 0)).any(0), [np.zeros_like(b[:, 0])]
    for t in np.flatnonzero(active):
        states.append(times(a[:, t], states[-1]) + b[:, t])
    return np.stack(states, 1)[:, active.cumsum()]


def recur_back(a, g):
    return recur(shifted(a[:, ::-1], 1), g[:, ::-1])[:, ::-1]


def with_sizes(function, *inputs, weight=1):
    pairs = zip(function(*inputs), function(*map(abs, inputs)))
    return [Exact(value, weight * size) for value, size in pairs]


def exact_cumsum(x, g):
    return with_sizes(lambda x, g: (x.cumsum(1), g[:, ::-1].cumsum(1)[:, ::-1], g.cumsum(1)), x, g)


def exact_cumprod(x, g):
    def results(x, g):
        before = shifted(np.where((x == 0).cumsum(1), 0, x.cumprod(1)), 1)
        return x.cumprod(1), times(before, recur_back(x, g)), recur(x, times(before, g))

    return with_sizes(results, x, g)


def exact_prod(x, g):
    """Of each row, with the first column of g for the incoming gradient."""
    last = np.zeros_like(g)
    last[:, -1] = g[:, 0]
    value, gradient, _ = exact_cumprod(x, last)
    ends = (Exact(each.value[:, -1:], each.size[:, -1:]) for each in (value, exact_cumprod(x, g)[2]))
    return next(ends), gradient, next(ends)


def exact_linear_recurrence(a, b, g):
    def results(a, b, g):
        h, adjoint = recur(a, b), recur_back(a, g)
        return h, adjoint * shifted(h, 0), adjoint, recur(a, shifted(h, 0) * g + g)

    return with_sizes(results, a, b, g)


def exact_logcumsumexp(x, g):
    """The error of an exponent grows with its distance from the peak, and so do the sizes."""
    columns = np.flatnonzero(((x != -inf) | (g != 0)).any(0))
    below = np.maximum.accumulate(x, 1)[:, :, None] - x[:, None, columns]
    seen = (np.arange(x.shape[1])[:, None] >= columns) & np.isfinite(below)
    terms = np.exp(-below, where=seen, out=np.zeros_like(below))
    total = terms.sum(2, keepdims=True)
    weights = times(terms, 1 / total)
    sizes = times(weights, 1 + below / 8)
    gradient = np.zeros((2, *x.shape), np.longdouble)
    gradient[:, :, columns] = (weights * g[:, :, None]).sum(1), (sizes * abs(g)[:, :, None]).sum(1)
    tangent = Exact((weights * g[:, None, columns]).sum(2), (sizes * abs(g)[:, None, columns]).sum(2))
    return Exact(np.maximum.accumulate(x, 1) + np.log(total[..., 0]), 1), Exact(*gradient), tangent


def exact_cummax(x, g):
    best = np.maximum.accumulate(x, 1)
    at = np.maximum.accumulate(np.where(x == best, np.arange(x.shape[1]), 0), 1)
    gradient = np.zeros((2, *x.shape), np.longdouble)
    for total, terms in zip(gradient, (g, abs(g))):
        np.add.at(total, (np.arange(len(x))[:, None], at), terms)
    return Exact(best), Exact(*gradient), Exact(np.take_along_axis(g, at, 1))


def exact_cummin(x, g):
    value, *derivatives = exact_cummax(-x, g)
    return Exact(-value.value), *derivatives


OPS = {  # and the operands that change nothing
    "cumsum": (exact_cumsum, [0]),
    "cumprod": (exact_cumprod, [1]),
    "logcumsumexp": (exact_logcumsumexp, [-inf]),
    "linear_recurrence": (exact_linear_recurrence, [1, 0]),
    "cummax": (exact_cummax, [-inf]),
    "cummin": (exact_cummin, [inf]),
    "prod": (exact_prod, [1]),
}


def factors(dtype, rng, special):
    """Rows whose products leave the range and come back, and rows with zeros or with infinities."""
    exponents = np.array([1, 1, 1, -1, -1, -1] * 2) * np.array([[0.4], [0.95], [-0.4], [-0.95]])
    exponents = np.concatenate(
        [exponents, np.sort(exponents), -np.sort(exponents), rng.permuted(exponents, axis=1)]
    )
    found = np.longdouble(torch.finfo(dtype).max) ** exponents * rng.uniform(0.5, 1, exponents.shape)
    marked = [np.where(rng.random(found.shape) < 0.15, each, found) for each in special]
    return rounded(np.concatenate([found * rng.choice([-1, 1], found.shape), *marked]), dtype)


def table(name, dtype, count):
    """The operands and g, with `count` rows each."""
    rng, most = np.random.default_rng(0), torch.finfo(dtype).max
    signs = [[1, 1, -1, -1] * 3, [-1, 1, 1, -1] * 3, [0, 0] + [1] * 5 + [-1] * 5]
    swings = rounded(np.where(signs, np.array(signs) * most, torch.finfo(dtype).tiny / 3), dtype)
    plain = torch.cat([extremes.rows(dtype, LENGTH), swings])
    sparse = torch.cat([plain * (torch.arange(LENGTH) == at) for at in (0, LENGTH - 1)])
    terms = torch.cat([plain, plain, sparse])
    first = plain
    if name == "linear_recurrence":  # the grouping of its steps decides where an infinity meets a 0
        first = torch.cat([plain, factors(dtype, rng, [0])])
    elif name in ("cumprod", "prod"):
        first = torch.cat([plain, factors(dtype, rng, [0, inf])])
    elif name == "cumsum":
        first = torch.cat([plain, swings.index_fill(1, torch.tensor(7), -inf)])
    tables = [first, *[terms] * len(OPS[name][1])]
    tables = [each[rng.permutation(np.arange(max(count, len(each))) % len(each))[:count]] for each in tables]
    # Terms of both signs times an infinity make NaN in some orders only.
    return [x.where(tables[0].isfinite().all(1, True), x.abs()) for x in tables] if "prod" in name else tables


def spread(tables, neutral, length):
    """Groups of neighbours, far apart among elements that change nothing."""
    places = torch.tensor(
        [0, 1, 2, 3, *(length // 2 + k for k in (-2, -1, 0, 1, 2)), *range(length - 3, length)]
    )
    return [x.new_full((len(x), length), fill).index_copy(1, places, x) for x, fill in zip(tables, neutral)]


def check(way, name, dtype, length=LENGTH, count=128, columns=False, reverse=False, exclusive=False):
    exact_results, neutral = OPS[name]
    *operands, g = spread(table(name, dtype, count), [*neutral, 0], length)
    if exclusive:  # the inclusive scan, of the operand after the identity
        expected = exact_results(shifted(wide(operands[0]), neutral[0]), wide(g))
        tangent = exact_results(shifted(wide(operands[0]), neutral[0]), shifted(wide(g), 0))[2]
        gradient = Exact(*(shifted(each[:, ::-1], 0)[:, ::-1] for each in expected[1]))
        expected = expected[0], gradient, tangent
    else:
        expected = exact_results(*map(wide, operands), wide(g))

    def arranged(x):
        x = x.flip(1) if reverse else x
        return x.t().contiguous() if columns else x

    def restored(x):
        x = x.t() if columns else x
        return x.flip(1) if reverse else x

    def function(*operands):
        options = {"reverse": True} if reverse else {"keepdim": True} if name == "prod" else {}
        result = getattr(triton_ops, name)(
            *operands, 1 - columns, **options | ({"exclusive": True} if exclusive else {})
        )
        return result[0] if name in ("cummax", "cummin") else result

    def tangent_of(*operands):
        with forward_ad.dual_level():
            duals = [forward_ad.make_dual(x, arranged(g).to(x.device)) for x in operands]
            return forward_ad.unpack_dual(function(*duals)).tangent

    inputs = list(map(arranged, operands))
    found = extremes.run(way, function, inputs, arranged(g[:, :1] if name == "prod" else g))
    if way == "fallback" or (way == "kernel" and (dtype == f32 or not WHOLE)):  # each compiles for seconds
        found += extremes.run(way, tangent_of, inputs)
    labels = ["value", *["gradient"] * len(operands), "tangent"]
    for label, ours, exact in zip(labels, found, expected):
        assert_within_bound(f"{name}, {label}", restored(ours), exact, *operands, g)


# A GPU compiles anew for each layout, so the dtypes and the ops take turns.
LAYOUTS = [
    {"length": 20_000, "count": 64},
    {"length": 3000, "count": 64, "columns": True},
    {"length": 1001},
    {"count": 60_000, "columns": True},
]


def layout_for(name, dtype):
    return LAYOUTS[(list(OPS).index(name) + dtypes.FLOATS.index(dtype)) % len(LAYOUTS)] if WHOLE else {}


# Kernels are slow to interpret or compile, so the halves take turns. cummin has no code of its own.
KERNELS = [(name, dtypes.HALVES[1 - turn % 2]) for turn, name in enumerate(OPS)]
KERNELS += [(name, dtype) for name in OPS for dtype in (f32, f64) if name != "cummin"]


@pytest.mark.parametrize(("name", "dtype"), KERNELS, ids=str)
def test_kernels(name, dtype):
    check("kernel", name, dtype, **layout_for(name, dtype))


@each_float
@pytest.mark.parametrize("name", OPS)
def test_fallbacks(name, dtype):
    check("fallback", name, dtype, count=1024)
    check("fallback", name, dtype, length=301, columns=True)


@pytest.mark.parametrize("name", ["cumsum", "cumprod", "logcumsumexp", "linear_recurrence", "prod"])
def test_compiled(name):
    check("compiled", name, f32, **layout_for(name, f32))


@pytest.mark.parametrize("name", ["cumsum", "cumprod", "logcumsumexp"])
def test_options(name):
    check("kernel", name, bf16, reverse=True, exclusive=True)
    for reverse, exclusive in itertools.product([False, True], repeat=2):
        check("fallback", name, f64, reverse=reverse, exclusive=exclusive)


@pytest.mark.parametrize(("name", "dtype"), [("cumsum", f32), ("cumsum", f64), ("linear_recurrence", f32)])
def test_states_cross_programs(name, dtype, fresh_plans, monkeypatch):
    layout = {"length": 3000} if WHOLE else {"length": 20}
    if not WHOLE:
        monkeypatch.setattr(scan_plan._Problem, "choose", lambda _: (64, 8, True))
    check("kernel", name, dtype, count=64, columns=True, **layout)
    assert any(path.startswith("split") for path in paths_taken())


@pytest.mark.gpu
def test_recurrence_down_as_many_columns_as_fill_the_gpu():
    columns = 4 * 32 * torch.cuda.get_device_properties().multi_processor_count
    a, b, _ = spread(table("linear_recurrence", f32, 128), [1, 0, 0], 300)
    expected = exact_linear_recurrence(wide(a), wide(b), wide(b))[0]
    found = triton_ops.linear_recurrence(*(x.t().repeat(1, columns // 128).cuda() for x in (a, b)), 0)
    assert_within_bound("value", found[:, -128:].t(), expected, a, b)


def gradient(way, function, x, g):
    return extremes.run(way, function, [x], g)[1]


@pytest.mark.parametrize("dtype", [bf16, f32, f64], ids=dtypes.short_name)
def test_sums_that_fit_after_ones_that_do_not(dtype):
    most, least = torch.finfo(dtype).max, torch.finfo(dtype).tiny * torch.finfo(dtype).eps
    x = tensor([[least, most, most, -most], [least, -most, most, most], [0, most, most, -inf]], dtype)
    expected = [[least, most, inf, most], [least, -most, 0, most], [0, most, inf, -inf]]
    found = triton_ops.cumsum(x, 1)
    found[1, 2] = found[1, 2].round()  # `least` may or may not be left
    assert_same(found, tensor(expected, dtype))


@pytest.mark.gpu
def test_a_bf16_sum_comes_back_from_far_beyond_the_range():
    x = tensor([2.0**127, -(2.0**127)], bf16).repeat_interleave(2**17 + 2**15)
    assert triton_ops.cumsum(x, 0)[-2:].tolist() == [2.0**127, 0]


@pytest.mark.parametrize("way", WAYS[:2])
def test_a_recurrence_whose_gain_leaves_the_range(way):
    a, b = tensor([1] * 32 + [1e20] * 20 + [1e-20] * 12, f64), tensor([1e-300] + [0] * 63, f64)
    (h,) = extremes.run(way, lambda a, b: triton_ops.linear_recurrence(a, b, 0), [a, b])
    assert h[-1].item() == pytest.approx(1e-140, rel=1e-13, abs=0)
    for gain in (2.0**126, 2.0**-126):  # and its state, for longer than fp64 could hold it
        a, b = tensor([1] + [gain] * 40 + [1 / gain] * 40), tensor([3.0] + [0] * 80)
        h, of_a, of_b = extremes.run(
            way, lambda a, b: triton_ops.linear_recurrence(a, b, 0), [a, b], b.flip(0)
        )
        assert (h[-1], of_b[0]) == (3, 3)
        assert_same(of_a[1:].cpu(), 9 / a[1:].cpu())


@each_way
def test_gradient_of_logcumsumexp_under_a_finite_mask(way):
    x = tensor([-1e9] * 1000 + [0, 1])
    found = gradient(way, lambda x: triton_ops.logcumsumexp(x, 0), x, torch.ones_like(x))
    assert found[0].item() == pytest.approx(7.48547, rel=1e-6)


def test_higher_derivatives_of_logcumsumexp_under_a_finite_mask():
    def derivatives(function, x):
        v = torch.arange(6, dtype=x.dtype, device=DEVICE)
        first = torch.func.grad(lambda x: function(x).sum())
        return *torch.func.jvp(first, (x,), (v.repeat(2, 1),)), torch.func.grad(
            lambda x: (first(x) @ v).sum()
        )(x)

    masked = tensor([[mask] * 4 + [0, 1] for mask in (-1e9, torch.finfo(f32).min)])
    ours = derivatives(lambda x: triton_ops.logcumsumexp(x, 1), masked)
    exact = derivatives(lambda x: x.exp().cumsum(1).log(), masked.double().clamp(min=-100))
    assert_close(ours, exact, check_dtype=False, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("way", WAYS[:2])
def test_gradient_of_cumprod_between_products_beyond_fp64(way):
    x = tensor([0.5] * 1100 + [2] * 1100)
    found = gradient(way, lambda x: triton_ops.cumprod(x, 0)[-1], x, tensor(1.0))
    assert found.tolist() == [2] * 1100 + [0.5] * 1100


def test_gradients_that_can_be_differentiated_keep_the_range():
    x = tensor([2.0**-1000] * 3 + [2.0**1000] * 3, f64)
    for last in (triton_ops.prod, lambda x: triton_ops.cumprod(x, 0)[-1]):
        assert_same(torch.func.grad(last)(x), 1 / x)
        assert torch.func.jvp(last, (x,), (x,))[1] == 6
    a, b = torch.cat([x[:1], x]), tensor([1] + [0] * 6, f64)
    assert_same(torch.func.grad(lambda a: triton_ops.linear_recurrence(a, b, 0)[-1])(a)[1:], 1 / x)


@each_way
def test_a_product_that_fits(way):
    (found,) = extremes.run(way, triton_ops.prod, [tensor([1e30, 1e30, 1e-30])])
    assert found.item() == pytest.approx(1e30, rel=1e-6)


@pytest.mark.parametrize("way", WAYS[:2])
@pytest.mark.parametrize("dtype", [f32, f64], ids=dtypes.short_name)
def test_gradient_of_prod_beside_special_factors(way, dtype):
    x = tensor([[inf, 2, 1], [-inf, inf, 3], [nan, 2, 3], [0, -inf, 3], [0, 0, nan]], dtype)
    expected = [[2, inf, inf], [inf, -inf, -inf], [6, nan, nan], [-inf, 0, 0], [0, 0, 0]]
    found = gradient(way, lambda x: triton_ops.prod(x, 1), x, x.new_ones(5))
    assert_same(found.to(DEVICE), tensor(expected, dtype))
