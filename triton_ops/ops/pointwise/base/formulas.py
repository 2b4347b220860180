"""Pointwise ops in aten's ops, with the range and accuracy of our kernels, on operands in fp32 or fp64.

They are for fallbacks and torch.compile. On a GPU, Inductor's math functions take a subnormal fp32 for 0
and give 0 in place of one, while its plain arithmetic keeps them.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from triton_ops.ops import exponents

Unary = Callable[[Tensor], Tensor]

_LIFT = 48
# gelu's tanh form is x * sigmoid(x * (GELU_LINEAR + GELU_CUBIC * x * x)).
GELU_LINEAR, GELU_CUBIC = math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi)
DENSITY_AT_ZERO = 1 / math.sqrt(2 * math.pi)


def as_tensor(x: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Only as an operand does a symbolic number stay variable."""
    if isinstance(x, Tensor):
        return x
    if isinstance(x, (torch.SymInt, torch.SymFloat)):
        return torch.ones((), dtype=dtype, device=device).mul(x)
    return torch.full((), x, dtype=dtype, device=device)


def _is_subnormal(x: Tensor) -> Tensor:
    return x.abs() < torch.finfo(x.dtype).tiny


def linear_at_zero(function: Unary, derivative: float = 1) -> Unary:
    return lambda x: torch.where(_is_subnormal(x), x * derivative, function(x))


def _of_scaled(function: Unary, undo: Unary) -> Unary:
    """`undo` gives the result from that for 2**64 times the input."""

    def formula(x: Tensor) -> Tensor:
        result = function(torch.where(small := _is_subnormal(x), x * 2.0**64, x))
        return torch.where(small, undo(result), result)

    return formula


def logarithm(function: Unary, base: float) -> Unary:
    return _of_scaled(function, lambda result: result - 64 * math.log(2, base))


sqrt = _of_scaled(torch.sqrt, lambda root: root * 2.0**-32)
rsqrt = _of_scaled(torch.rsqrt, lambda inverse: inverse * 2.0**32)
expm1, log1p = linear_at_zero(torch.expm1), linear_at_zero(torch.log1p)


def floor(x: Tensor) -> Tensor:
    return torch.where((whole := x.floor()) > x, whole - 1, whole)


def ceil(x: Tensor) -> Tensor:
    return torch.where((whole := x.ceil()) < x, whole + 1, whole)


def _exponential_below(function: Unary, x: Tensor, power: Callable[[float], float] = math.exp) -> Tensor:
    """Of a function that is proportional to `power` far below 0, where that would underflow."""
    far = x < math.log(torch.finfo(x.dtype).tiny, power(1)) + 8
    return function(torch.where(far, x + _LIFT, x)) * torch.where(far, x.new_full((), power(-_LIFT)), 1)


def exp(x: Tensor) -> Tensor:
    return _exponential_below(torch.exp, x)


def exp2(x: Tensor) -> Tensor:
    return _exponential_below(torch.exp2, x, lambda x: 2.0**x)


def split_exp(x: Tensor) -> tuple[Tensor, Tensor]:
    """exp(x) as e * rest. The rest is 1 unless e is negligible beside 1."""
    far = x < -80
    e = exp(torch.where(far, x / 2, x))
    return e, torch.where(far, e, 1)


def _hyperbolic(function: Unary, x: Tensor, sign: Tensor | float) -> Tensor:
    """On the CPU, aten's overflow as soon as exp(x) does."""
    root = (x.abs() / 2).exp()
    return torch.where(
        x.abs() > math.log(torch.finfo(x.dtype).max) - 1, sign * 0.5 * root * root, function(x)
    )


def sinh(x: Tensor) -> Tensor:
    return _hyperbolic(linear_at_zero(torch.sinh), x, x.sign())


def cosh(x: Tensor) -> Tensor:
    return _hyperbolic(torch.cosh, x, 1)


def _times_sigmoid(factor: Tensor | float, x: Tensor) -> Tensor:
    return _exponential_below(lambda x: factor / (1 + (-x).exp()), x)


def times_gated_slope(g: Tensor, gate: Tensor, change: Tensor) -> Tensor:
    below = torch.where(gate < 0, gate, -gate)
    e = torch.where(far := below < -86, below * 0.5 + 6, below).exp()
    inverse = (1 + e).reciprocal()
    tail = e * inverse * (1 + torch.where(gate < 0, change, -change) * inverse)
    lifted_g, rest = (torch.where(far, x * e * math.exp(-12), x) for x in (g, torch.ones_like(e)))
    return torch.where(gate < 0, lifted_g * tail, g * (1 - rest * tail))


def sigmoid(x: Tensor) -> Tensor:
    return _times_sigmoid(1, x)


def silu(x: Tensor) -> Tensor:
    return _times_sigmoid(x, x)


def mish(x: Tensor) -> Tensor:
    return _exponential_below(lambda y: x * y.exp().log1p().tanh(), x)


def softplus(x: Tensor, beta: float, threshold: float) -> Tensor:
    smooth = _exponential_below(lambda y: y.exp().log1p() / beta, x * beta)
    return torch.where(x * beta > min(threshold, 40), x, smooth)


def elu(x: Tensor, alpha: float, scale: float, input_scale: float) -> Tensor:
    return torch.where(x > 0, x * scale, expm1(x * input_scale) * (alpha * scale))


def normal_cdf(x: Tensor) -> Tensor:
    """torch's `ndtr` cancels for negative inputs."""
    return 0.5 * torch.erfc(x * -math.sqrt(0.5))


def scaled_normal_tail(x: Tensor) -> Tensor:
    return 0.5 * torch.special.erfcx(x * math.sqrt(0.5))


def gelu(x: Tensor, approximate: str) -> Tensor:
    if approximate == "tanh":
        return _times_sigmoid(x, math.sqrt(8 / math.pi) * (x + 0.044715 * (x * x * x)))
    a = x.abs().clamp(max=40)
    tail = _exponential_below(lambda y: a * scaled_normal_tail(a) * y.exp(), -0.5 * a * a)
    return x * (x > 0) - tail


def hardswish(x: Tensor) -> Tensor:
    return torch.where(x >= 3, x, x * (x + 3).clamp(0, 6) / 6)


def logaddexp(a: Tensor, b: Tensor) -> Tensor:
    total = torch.maximum(a, b) + log1p(exp(-(a - b).abs()))
    return torch.where((a == b) & a.isinf(), a, total)


def without_overflow(linear: Callable[[float], Tensor], scale: float = 0.25) -> Tensor:
    """`linear(scale)` computes the result times `scale`, from terms that it scales first."""
    plain = linear(1)
    return torch.where(plain.isfinite(), plain, linear(scale) * (1 / scale))


def pack(plain: Tensor, small: Tensor) -> Tensor:
    """As `in_range.pack_terms`."""
    bias = exponents.bias_of(plain.dtype)
    total = torch.where(plain.isfinite(), plain, small * 2.0**64)
    small = torch.where(plain.isfinite(), plain * 2.0**-64, small)
    root = small.abs().sqrt().copysign(small) * 2.0 ** ((bias + 33) // 2)
    return torch.where(total.abs() < 2.0 ** (bias - 31), total, root)


def unpack(packed: Tensor) -> tuple[Tensor, Tensor]:
    """As `in_range.unpack_sums`."""
    bias = exponents.bias_of(packed.dtype)
    root, is_plain = packed * 2.0 ** -((bias + 33) // 2), packed.abs() < 2.0 ** (bias - 31)
    small = torch.where(is_plain, packed * 2.0**-64, root * root.abs())
    return torch.where(is_plain, packed, small * 2.0**64), small


def lerp(start: Tensor, end: Tensor, weight: Any) -> Tensor:
    weight = as_tensor(weight, start.dtype, start.device)
    near = weight.abs() < 0.5
    step, base = torch.where(near, weight, weight - 1), torch.where(near, start, end)
    return without_overflow(lambda scale: base * scale + step * (end * scale - start * scale))


def _split_quotient(factors: tuple[Tensor, ...], divisors: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
    mantissa, exponent = exponents.split(factors[0])
    for part, shift in map(exponents.split, factors[1:]):
        mantissa, exponent = mantissa * part, exponent + shift
    for part, shift in map(exponents.split, divisors):
        mantissa, exponent = mantissa / part, exponent - shift
    return mantissa, exponent


def quotient(a: Tensor, b: Tensor, c: Tensor, d: Tensor, e: Tensor) -> Tensor:
    return exponents.join(*_split_quotient((a, b, c), (d, e)))


def product(a: Tensor, b: Tensor, c: Tensor, log_c: Tensor) -> Tensor:
    lost = (_is_subnormal(c) | c.isinf()) & log_c.isfinite()
    log2 = torch.where(lost, log_c / math.log(2), 0).clamp(-4096, 4096)
    c = torch.where(lost, (log2 - log2.floor()).exp2().copysign(c), c)
    mantissa, exponent = _split_quotient((a, b, c), ())
    return exponents.join(mantissa, exponent + log2.floor().int())


def _plus_quotient(
    x: Tensor, value: Any, factors: tuple[Tensor, ...], divisors: tuple[Tensor, ...]
) -> Tensor:
    mantissa, exponent = _split_quotient((*factors, as_tensor(value, x.dtype, x.device)), divisors)
    return without_overflow(lambda scale: x * scale + exponents.join(mantissa * scale, exponent))


def addcmul(x: Tensor, a: Tensor, b: Tensor, value: Any) -> Tensor:
    return _plus_quotient(x, value, (a, b), ())


def addcdiv(x: Tensor, a: Tensor, b: Tensor, value: Any) -> Tensor:
    return _plus_quotient(x, value, (a,), (b,))


def in_steps(remainder: Callable[[Tensor, Tensor], Tensor]) -> Callable[[Any, Any], Tensor]:
    """On the CPU, aten's gives NaN where the quotient overflows. So multiples of the divisor go first."""

    def formula(a: Any, b: Any) -> Tensor:
        like = a if isinstance(a, Tensor) else b
        a, b = (as_tensor(x, like.dtype, like.device) for x in (a, b))
        step = 2.0 ** (64 if like.dtype == torch.float32 else 512)
        for multiple in (b * step * step * step * step, b * step * step * step, b * step * step, b * step):
            a = torch.where(a.abs() > multiple.abs(), a.fmod(multiple), a)
        return remainder(a, b)

    return formula


def floor_divide(a: Any, b: Any) -> Tensor:
    """On the CPU, aten's gives NaN where the quotient overflows."""
    plain = torch.div(a, b)
    return torch.where(plain.isinf() & (a - a == 0), plain, torch.div(a, b, rounding_mode="floor"))


def div(a: Any, b: Any, rounding_mode: str | None = None) -> Tensor:
    return floor_divide(a, b) if rounding_mode == "floor" else torch.div(a, b, rounding_mode=rounding_mode)


def round_to(x: Tensor, decimals: int) -> Tensor:
    if not decimals:
        return x.round()
    scale = 10.0 ** abs(decimals)
    if decimals < 0:
        return (x / scale).round() * scale
    return torch.where((x * scale).isinf(), x, (x * scale).round() / scale)


def _inverse_square(x: Tensor) -> Tensor:
    inverse = x.reciprocal()
    return torch.where(_is_subnormal(x * x) | (x * x).isinf(), inverse * inverse, (x * x).reciprocal())


_SIMPLE_POWERS: dict[float, Unary] = {
    1: torch.clone,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    0.5: sqrt,
    -0.5: rsqrt,
    -1: torch.reciprocal,
    -2: _inverse_square,
}


def simple_power(exponent: Any) -> Unary | None:
    """Inductor's general power is off by up to 11 units in the last place."""
    return _SIMPLE_POWERS.get(exponent) if type(exponent) in (int, float) else None


def pow(base: Any, exponent: Any) -> Tensor:
    simple = simple_power(exponent)
    return simple(base) if simple else torch.pow(base, exponent)
