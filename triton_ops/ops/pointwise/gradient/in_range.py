"""Steps for derivatives, which stay in range for any size of the gradient and of the operands."""

import math
from collections.abc import Callable
from typing import Any

from triton_ops.kernels.math import in_range
from triton_ops.ops.pointwise.base import formulas
from triton_ops.ops.pointwise.base.declare import FED_BY_AN_OP, STEP, entry, partials
from triton_ops.ops.pointwise.base.promotion import floats_only
from triton_ops.ops.pointwise.gradient.trace import Term, where


def product(a: Term, b: Any, c: Any, log_c: Any = math.inf) -> Term:
    """a * b * c. If c may have left the range already, give the logarithm of its magnitude too."""
    return Term("_product", a, b, c, log_c)


def quotient(a: Term, b: Any, c: Any, d: Any, e: Any = 1) -> Term:
    """a * b * c / (d * e)."""
    return Term("_quotient", a, b, c, d, e)


entry(
    "_product(Tensor a, Tensor b, Tensor c, Tensor log_c) -> Tensor",
    reference=lambda a, b, c, log_c: a * b * c,
    formula=formulas.product,
    types=floats_only,
    derivatives=partials(
        lambda g, b, c, log_c: product(g, b, c, log_c),
        lambda g, a, c, log_c: product(g, a, c, log_c),
        lambda g, a, b: product(g, a, b),
        None,  # c has the same derivative
    ),
    gate=FED_BY_AN_OP,
)(in_range.product)

entry(
    "_quotient(Tensor a, Tensor b, Tensor c, Tensor d, Tensor e) -> Tensor",
    reference=lambda a, b, c, d, e: a * b * c / d / e,
    formula=formulas.quotient,
    types=floats_only,
    derivatives=partials(
        lambda g, b, c, d, e: quotient(g, b, c, d, e),
        lambda g, a, c, d, e: quotient(g, a, c, d, e),
        lambda g, a, b, d, e: quotient(g, a, b, d, e),
        lambda g, out, d: quotient(g, out, -1, d),
        lambda g, out, e: quotient(g, out, -1, e),
    ),
    gate=STEP,
)(in_range.quotient)

# Its derivative and that of `_packed_sum` are together those of a plain sum.
entry(
    "_pack(Tensor plain, Tensor small) -> Tensor",
    reference=lambda plain, small: plain,
    formula=formulas.pack,
    types=floats_only,
    derivatives=partials(lambda g: g, None),
    gate=FED_BY_AN_OP,
)(in_range.pack_terms)


def split_exp(x: Term) -> tuple[Term, Callable[[Term], Term]]:
    """exp(x) as e times a rest, which the function applies. Give it the gradient, before anything else.

    The rest is 1 unless e is negligible beside 1. For x below 80, at much less cost than `product`.
    """
    far = x < -86
    e = where(far, x * 0.5 + 6, x).exp()  # the 6 keeps e normal as long as any product can be
    return e, lambda factor: where(far, factor * e * math.exp(-12), factor)


def minus_abs(x: Term) -> Term:
    """Unlike `abs`, it has a slope at 0, which a smooth function's higher derivatives need."""
    return where(x < 0, x, -x)


def times_gated_slope(g: Term, gate: Term, change: Any) -> Term:
    """The derivative of x * sigmoid(gate), where `change` is x times the gate's slope."""
    return Term("_times_gated_slope", g, gate, change)


entry(
    "_times_gated_slope(Tensor self, Tensor gate, Tensor change) -> Tensor",
    reference=formulas.times_gated_slope,
    formula=formulas.times_gated_slope,
    types=floats_only,
    derivatives=partials(
        lambda g, gate, change: times_gated_slope(g, gate, change),
        lambda g, self, gate, change: product(
            times_sigmoid_derivative(g, gate), self, 1 - change * (gate * 0.5).tanh()
        ),
        lambda g, self, gate: times_sigmoid_derivative(g, gate) * self,
    ),
    gate=STEP,
)(in_range.times_gated_slope)


def times_sigmoid(g: Term, x: Term) -> Term:
    return times_gated_slope(g, x, 0)


def times_sigmoid_derivative(g: Term, x: Term, factor: float = 1) -> Term:
    e, rest = split_exp(minus_abs(x))
    return rest(g) * (factor * e / ((1 + e) * (1 + e)))


def radius(a: Term, b: Term) -> tuple[Term, Term]:
    """The one of larger magnitude, and the factor from 1 to 2 that takes its square to a * a + b * b."""
    first = a.abs() > b.abs()
    larger = where(first, a, b)
    ratio = where(first, b, a) / larger
    return larger, 1 + ratio * ratio
