"""Every pointwise float op and its gradient, with operands and gradients at both ends of the range."""

import math
from typing import NamedTuple

import mpmath
import numpy as np
import pytest
import torch
from extremes import WAYS, WHOLE, Exact, assert_within_bound, pairs, rounded, run, scales, wide
from helpers import tensor

import registry
import triton_ops
from triton_ops import dtypes

f64 = torch.float64
LN2, LN10, PI = np.log(np.longdouble(2)), np.log(np.longdouble(10)), 4 * np.arctan(np.longdouble(1))


class Case(NamedTuple):
    value: object
    derivatives: object
    """For each operand, the derivative, or a tuple of the terms that it is the sum of."""
    exponent: object = lambda *_: 0
    """The magnitude of an exponent that has to be rounded, whose error the power takes on."""
    arguments: tuple = ()
    options: dict = {}  # noqa: RUF012


@np.vectorize(otypes=[np.longdouble])
def erfc(x):
    mantissa, exponent = mpmath.frexp(mpmath.erfc(mpmath.mpf(str(np.clip(x, -100, 100)))))
    return np.ldexp(np.longdouble(float(mantissa)), exponent)


def erf(x):
    return np.where(abs(x) < 1e-100, 2 * x / np.sqrt(PI), np.vectorize(math.erf)(x.astype(float)))


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def softplus(x):
    return np.logaddexp(x, 0)


def sech(x):
    return 1 / np.cosh(x)


def cdf(x):
    return erfc(-x / np.sqrt(np.longdouble(2))) / 2


def gate(x, cubes=1):
    return np.sqrt(8 / PI) * (x + cubes * np.longdouble("0.044715") * x**3)


def gated_derivative(gate, change):
    return sigmoid(gate), change * sigmoid(gate) * sigmoid(-gate)


def power(number):
    return Case(
        lambda x: x**number,
        lambda x: [number * x ** (number - 1)],
        lambda x: abs((number - 1) * np.log(abs(x))),
        arguments=(number,),
    )


def to_decimals(decimals):
    def value(x):
        scaled = x * np.longdouble(10) ** decimals
        near_a_tie = (abs(abs(scaled - np.rint(scaled)) - 0.5) < abs(scaled) * 2**-23) & (abs(scaled) < 2**22)
        return np.where(near_a_tie, np.nan, np.rint(scaled) * (x / scaled))

    return Case(value, flat, options={"decimals": decimals})


def flat(*operands):
    return [0] * len(operands)


def whole_quotient(rounding, **options):
    return Case(lambda a, b: rounding(a, b), flat, options=options)


def truncated(a, b):
    return np.rint((a - np.fmod(a, b)) / b)


CASES = {
    "abs": Case(abs, lambda x: [np.sign(x)]),
    "neg": Case(np.negative, lambda x: [-1]),
    "sign": Case(np.sign, flat),
    "floor": Case(np.floor, flat),
    "ceil": Case(np.ceil, flat),
    "trunc": Case(np.trunc, flat),
    "round": Case(np.rint, flat),
    "round-2": to_decimals(2),
    "round-40": to_decimals(40),
    "exp": Case(np.exp, lambda x: [np.exp(x)], abs),
    "exp2": Case(np.exp2, lambda x: [np.exp2(x) * LN2], abs),
    "expm1": Case(np.expm1, lambda x: [np.exp(x)], abs),
    "log": Case(np.log, lambda x: [1 / x]),
    "log2": Case(np.log2, lambda x: [1 / (x * LN2)]),
    "log10": Case(np.log10, lambda x: [1 / (x * LN10)]),
    "log1p": Case(np.log1p, lambda x: [1 / (1 + x)]),
    "sqrt": Case(np.sqrt, lambda x: [0.5 / np.sqrt(x)]),
    "rsqrt": Case(lambda x: 1 / np.sqrt(x), lambda x: [-0.5 / np.sqrt(x) / x]),
    "square": Case(np.square, lambda x: [2 * x]),
    "reciprocal": Case(np.reciprocal, lambda x: [-1 / x**2]),
    "erf": Case(erf, lambda x: [2 / np.sqrt(PI) * np.exp(-x * x)], np.square),
    "sin": Case(np.sin, lambda x: [np.cos(x)]),
    "cos": Case(np.cos, lambda x: [-np.sin(x)]),
    "tan": Case(np.tan, lambda x: [1 / np.cos(x) ** 2]),
    "asin": Case(np.arcsin, lambda x: [1 / np.sqrt(1 - x * x)]),
    "acos": Case(np.arccos, lambda x: [-1 / np.sqrt(1 - x * x)]),
    "atan": Case(np.arctan, lambda x: [1 / (1 + x * x)]),
    "sinh": Case(np.sinh, lambda x: [np.cosh(x)], abs),
    "cosh": Case(np.cosh, lambda x: [np.sinh(x)], abs),
    "tanh": Case(np.tanh, lambda x: [sech(x) ** 2]),
    "asinh": Case(np.arcsinh, lambda x: [1 / np.sqrt(x * x + 1)]),
    "acosh": Case(np.arccosh, lambda x: [1 / np.sqrt(x * x - 1)]),
    "atanh": Case(np.arctanh, lambda x: [1 / (1 - x * x)]),
    "sigmoid": Case(sigmoid, lambda x: [sigmoid(x) * sigmoid(-x)]),
    "silu": Case(lambda x: x * sigmoid(x), lambda x: [gated_derivative(x, x)]),
    "mish": Case(
        lambda x: x * np.tanh(softplus(x)),
        lambda x: [(np.tanh(softplus(x)), x * sech(softplus(x)) ** 2 * sigmoid(x))],
    ),
    "gelu": Case(
        lambda x: x * cdf(x), lambda x: [(cdf(x), x * np.exp(-x * x / 2) / np.sqrt(2 * PI))], np.square
    ),
    "gelu-tanh": Case(
        lambda x: x * sigmoid(gate(x)),
        lambda x: [gated_derivative(gate(x), gate(x, 3))],
        lambda x: abs(gate(x)),
        options={"approximate": "tanh"},
    ),
    "softplus": Case(
        lambda x: softplus(x / 64) * 64, lambda x: [sigmoid(x / 64)], arguments=(1 / 64, math.inf)
    ),
    "elu": Case(lambda x: np.where(x > 0, x, np.expm1(x)), lambda x: [np.exp(np.minimum(x, 0))]),
    "relu": Case(lambda x: np.maximum(x, 0), lambda x: [x > 0]),
    "leaky_relu": Case(lambda x: np.maximum(x, x / 100), lambda x: [np.where(x > 0, 1, 0.01)]),
    "hardtanh": Case(lambda x: np.clip(x, -1, 1), lambda x: [abs(x) < 1]),
    "hardsigmoid": Case(lambda x: np.clip(x + 3, 0, 6) / 6, lambda x: [(abs(x) < 3) / 6]),
    "hardswish": Case(
        lambda x: x * np.clip(x + 3, 0, 6) / 6, lambda x: [np.where(abs(x) < 3, x / 3 + 0.5, x > 0)]
    ),
    **{f"pow-{number}": power(number) for number in (2, 3, 5, 0.5, -0.5, -1, -2, 2.5)},
    "add": Case(lambda a, b: (a, 2 * b), lambda a, b: [1, 2], options={"alpha": 2}),
    "sub": Case(lambda a, b: (a, -2 * b), lambda a, b: [1, -2], options={"alpha": 2}),
    "mul": Case(np.multiply, lambda a, b: [b, a]),
    "div": Case(np.divide, lambda a, b: [1 / b, -a / b**2]),
    "div-trunc": whole_quotient(lambda a, b: np.trunc(a / b), rounding_mode="trunc"),
    "div-floor": whole_quotient(np.floor_divide, rounding_mode="floor"),
    "floor_divide": whole_quotient(np.floor_divide),
    "fmod": Case(np.fmod, lambda a, b: [1, -truncated(a, b)]),
    "remainder": Case(np.remainder, lambda a, b: [1, -np.floor_divide(a, b)]),
    "pow": Case(
        np.power,
        lambda a, b: [b * np.where(abs(b) < 2.0**60, a ** (b - 1), a**b / a), a**b * np.log(a)],
        lambda a, b: (1 + abs(b)) * abs(np.log(abs(a))),
    ),
    "hypot": Case(np.hypot, lambda a, b: [a / np.hypot(a, b), b / np.hypot(a, b)]),
    "atan2": Case(np.arctan2, lambda a, b: [b / (a * a + b * b), -a / (a * a + b * b)]),
    "logaddexp": Case(
        lambda a, b: (np.maximum(a, b), softplus(-abs(a - b))),
        lambda a, b: [sigmoid(a - b), sigmoid(b - a)],
        lambda a, b: abs(a - b),
    ),
    "copysign": Case(np.copysign, lambda a, b: [np.sign(a) * np.sign(b), 0]),
    "maximum": Case(np.maximum, lambda a, b: [np.sign(a - b) / 2 + 0.5, np.sign(b - a) / 2 + 0.5]),
    "minimum": Case(np.minimum, lambda a, b: [np.sign(b - a) / 2 + 0.5, np.sign(a - b) / 2 + 0.5]),
    "lerp": Case(
        lambda a, b, w: (np.where(abs(w) < 0.5, a, b), np.where(abs(w) < 0.5, w, w - 1) * (b - a)),
        lambda a, b, w: [1 - w, w, b - a],
    ),
}
for _value in (1, 2.0**-80, 2.0**80):
    CASES[f"addcmul-{_value:.0e}"] = Case(
        lambda x, a, b, v=_value: (x, v * a * b),
        lambda x, a, b, v=_value: [1, v * b, v * a],
        options={"value": _value},
    )
    CASES[f"addcdiv-{_value:.0e}"] = Case(
        lambda x, a, b, v=_value: (x, v * a / b),
        lambda x, a, b, v=_value: [1, v / b, -v * a / b**2],
        options={"value": _value},
    )
ONLY_PICK = {"clamp", "clone", "fmax", "fmin", "heaviside", "masked_fill", "nan_to_num", "to", "where"}
ENTRIES = {entry.name: entry for entry in registry.POINTWISE}


def test_every_op_that_computes_a_float_is_swept():
    floats = {name for name, entry in ENTRIES.items() if entry.differentiable}
    assert floats - ONLY_PICK == {label.split("-")[0] for label in CASES}


def points(dtype, operands):
    """For one operand, also where its exponentials leave the range, alone and times the largest gradient."""
    rng, ends = np.random.default_rng(0), np.array(scales(dtype))
    magnitudes = [*ends, 0.3, 2.5]
    if operands < 3:
        magnitudes += [*ends * rng.uniform(0.5, 1, len(ends)), 0.75, 20, 100, 700]
    if operands == 1:
        spans = np.outer(-np.log(ends[:2]), rng.uniform(0.5, 2.2, 200 if WHOLE else 30)).ravel()
        magnitudes += [
            *spans,
            *spans * 64,
            *np.sqrt(2 * spans),
            *np.cbrt(14 * spans),
            *rng.uniform(0, 12, 50),
        ]
        magnitudes += [*np.exp(rng.uniform(np.log(ends[0]), np.log(ends[-1]), 2000 if WHOLE else 100))]
    return rounded([*magnitudes, *np.negative(magnitudes)], dtype)


def exact(terms, factor, exponent):
    terms = [term * factor for term in (terms if isinstance(terms, tuple) else [terms])]
    size = sum(map(abs, terms))
    return Exact(
        sum(terms), (size - abs(sum(terms))) + np.where(size > 0, size * np.minimum(exponent, 2000) / 4, 0)
    )


@pytest.mark.parametrize("label", CASES)
@pytest.mark.parametrize("way", WAYS)
def test_values_and_gradients(way, label):
    case, entry = CASES[label], ENTRIES[label.split("-")[0]]
    count = entry.operands - (entry.name == "pow" and bool(case.arguments))
    # Each compilation takes seconds. Halves run the formulas of fp32.
    types = dtypes.FLOATS
    if way == "compiled":
        types = [torch.float32, torch.float64] if WHOLE else [torch.float32]

    def function(*xs):
        return entry.ours(*xs, *case.arguments, **case.options)

    for dtype in types:
        *operands, g = pairs(*[points(dtype, count)] * count, rounded(np.array(scales(dtype)) * 0.9, dtype))
        value, *gradients = run(way, function, operands, g)
        xs, name = list(map(wide, operands)), f"{label} in {dtypes.short_name(g.dtype)}"
        with np.errstate(all="ignore"):
            expected, exponent = exact(case.value(*xs), 1, case.exponent(*xs)), case.exponent(*xs)
            defined = np.where(np.isnan(expected.value), np.nan, wide(g))
            derivatives = [exact(derivative, defined, exponent) for derivative in case.derivatives(*xs)]
        assert_within_bound(name, value, expected, *operands)
        for position, (found, derivative) in enumerate(zip(gradients, derivatives)):
            assert_within_bound(f"gradient {position} of {name}", found, derivative, *operands, g)


def gradient(function, *values, dtype=torch.float32):
    x = tensor(values, dtype).requires_grad_()
    return torch.autograd.grad(function(x).sum(), x)[0].tolist()


@pytest.mark.parametrize("dtype", dtypes.FLOATS, ids=dtypes.short_name)
def test_mish_is_flat_at_the_least_number(dtype):
    assert gradient(triton_ops.mish, torch.finfo(dtype).min, dtype=dtype) == [0]


@pytest.mark.parametrize("name", ["silu", "mish"])
def test_a_gradient_whose_exponential_has_no_normal_root(name):
    x, g = (torch.tensor([each], dtype=torch.float64) for each in (-1425.5, 1e308))
    found = run("kernel", getattr(triton_ops, name), [x], g)[1]
    assert_within_bound(name, found, Exact(wide(g) * (wide(x) + 1) * np.exp(wide(x))))


def test_a_saturated_result_keeps_its_gradient():
    assert gradient(triton_ops.sigmoid, 20) == pytest.approx([2.0611537e-09], rel=1e-6, abs=0)
    assert gradient(lambda x: triton_ops.tanh_(x * 1), 10) == pytest.approx([8.2446145e-09], rel=1e-6, abs=0)


def test_inductor_keeps_a_remainder_exact(fresh_compiler):
    compiled = torch.compile(lambda x: triton_ops.remainder(x, math.pi), fullgraph=True)
    assert compiled(tensor([1e9])).item() == pytest.approx(1.024195)


def test_inductor_keeps_the_digits_of_cpu_tensors_near_0(fresh_compiler):
    names = ("expm1", "erf", "atanh", "elu", "sinh", "tanh", "log1p")
    x = torch.tensor([-1e-10, -1e-4] * 16)
    with triton_ops.flags.override(allow_fallback=True):
        found = torch.compile(lambda: [getattr(triton_ops, name)(x) for name in names], fullgraph=True)()
    expected = [ENTRIES[name].eager(x.double()).float() for name in names]
    torch.testing.assert_close(found, expected, rtol=1e-6, atol=0)


BEYOND_FLOAT32 = {
    "mul": (lambda x: triton_ops.mul(x, 1e50), 1e-30, 1e20),
    "mul by a 0-dim tensor": (lambda x: triton_ops.mul(x, x.new_full((), 1e50, dtype=f64)), 1e-30, 1e20),
    "mul by a subnormal": (lambda x: triton_ops.mul(x, 1e-44), 1e30, 1e-14),
    "mul of 0": (lambda x: triton_ops.mul(x, 1e39), 0, 0),
    "div": (lambda x: triton_ops.div(x, 1e39), 1e30, 1e-9),
    "add": (lambda x: triton_ops.add(x, 4e38), -(2.0**127), 4e38 - 2.0**127),
    "alpha": (lambda x: triton_ops.add(torch.zeros_like(x), x, alpha=1e-50), 1e30, 1e-20),
    "addcmul": (lambda x: triton_ops.addcmul(x * 0, x, x, value=1e-50), 1e30, 1e10),
    "lerp": (lambda x: triton_ops.lerp(torch.zeros_like(x), x, 1e-50), 1e30, 1e-20),
    "leaky_relu": (lambda x: triton_ops.leaky_relu(x, 1e-50), -1e30, -1e-20),
    "pow": (lambda x: triton_ops.pow(1e50, x), 0.5, 1e25),
    "recurrence": (lambda x: triton_ops.linear_recurrence(1e-50, torch.cat([x, x * 0]), 0)[1:], 1e30, 1e-20),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=dtypes.short_name)
@pytest.mark.parametrize("label", BEYOND_FLOAT32)
def test_a_number_outside_the_range_of_float32(way, label, dtype):
    function, operand, expected = BEYOND_FLOAT32[label]
    (found,) = run(way, function, [tensor([operand], dtype)])
    assert found.dtype == dtype
    assert found.item() == pytest.approx(expected, rel=4 * torch.finfo(dtype).eps, abs=0)


@pytest.mark.parametrize("way", WAYS)
def test_gradients_beside_a_number_outside_the_range_of_float32(way):
    for function in (lambda x: triton_ops.mul(x, 1e-50), lambda x: triton_ops.leaky_relu(x, 1e-50)):
        _, found = run(way, function, [tensor([-1.0])], tensor([1e30]))
        assert found.item() == pytest.approx(1e-20, rel=1e-6, abs=0)


def test_a_cached_plan_tells_such_numbers_from_ordinary_ones():
    x = tensor([2.0**100])
    with triton_ops.enabled(include=["mul"], route="all"):
        for multiply in (triton_ops.mul, torch.mul):
            assert [multiply(x, 2.0**power).item() for power in (-100, -200, -100)] == [1, 2.0**-100, 1]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    ("dtype", "exponent"), [(torch.float32, 2.0**25), (torch.float32, -1e8), (f64, 1e17)]
)
def test_gradient_of_a_negative_base_with_a_huge_exponent(way, dtype, exponent):
    for function in (
        lambda x: triton_ops.pow(x, exponent),
        lambda x: triton_ops.pow(x, torch.full_like(x, exponent)),
    ):
        _, found = run(way, function, [tensor([-1.0], dtype)], tensor([1.0], dtype))
        assert found.item() == -exponent
