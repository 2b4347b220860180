"""The scans of floats in aten's ops, with the range and accuracy of our kernels: what CPU tensors run.

They compute in fp64. An extended number is here a mantissa and an int64 exponent of 2.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from triton_ops import dtypes
from triton_ops.ops import exponents
from triton_ops.ops.pointwise.base.formulas import pack

Parts = Sequence[Tensor]
_LEAST = -(1 << 40)  # the exponent of 0


def split(x: Tensor, exponent: Tensor | int = 0) -> Parts:
    mantissa, own = x.double().frexp()
    return mantissa, torch.where(x == 0, _LEAST, own.where(x.isfinite(), 0).long() + exponent)


def join(x: Parts) -> Tensor:
    return exponents.join(*x)


def times(a: Parts, b: Parts, absorbs: bool = False) -> Parts:
    product = a[0] * b[0]
    return split(product.masked_fill((a[0] == 0) | (b[0] == 0), 0) if absorbs else product, a[1] + b[1])


def _plus(a: Parts, b: Parts) -> Parts:
    top = a[1].maximum(b[1])
    first, second = (m * exponents.power_of_two((e - top).clamp(min=-1022), m.dtype) for m, e in (a, b))
    return split(first + second, top)


def _inclusive(combine: Callable[[Parts, Parts], Parts], state: Parts) -> Parts:
    """Along the first dim, by pairs: the work is linear, and the error logarithmic."""
    if len(state[0]) < 2:
        return state
    pairs = _inclusive(combine, combine([x[:-1:2] for x in state], [x[1::2] for x in state]))
    rest = combine([x[: (len(state[0]) - 1) // 2] for x in pairs], [x[2::2] for x in state])
    results = [x.clone() for x in state]
    for result, odd, even in zip(results, pairs, rest):
        result[1::2], result[2::2] = odd, even
    return results


def _scan(
    combine: Callable[[Parts, Parts], Parts],
    state: Parts,
    identity: Sequence[float],
    reverse: bool = False,
    exclusive: bool = False,
) -> Parts:
    state = _inclusive(combine, [x.flip(0) if reverse else x for x in state])
    if exclusive:
        state = [torch.cat([torch.full_like(x[:1], first), x[:-1]]) for x, first in zip(state, identity)]
    return [x.flip(0) if reverse else x for x in state]


def _along_a_dim(function: Callable[..., Any]) -> Callable[..., Any]:
    """From a function of fp64 tensors that scans their first dim. Params named `*dtype` are the outputs'."""

    def formula(*operands: Tensor, dim: int | None = None, **params: Any) -> Any:
        common = dtypes.result_type(x for x in operands if x.is_floating_point())
        types = {name: params.pop(name) for name in list(params) if name.endswith("dtype")}
        whole = torch.broadcast_tensors(*operands)
        lines = [x.flatten() if dim is None else torch.atleast_1d(x).movedim(dim, 0) for x in whole]
        results = function(*(x.double() if x.is_floating_point() else x for x in lines), **params)

        def finished(x: Tensor, name: str) -> Tensor:
            x = x if dim is None else x.movedim(0, dim).reshape(whole[0].shape)
            return x.to(types.get(name) or common, memory_format=torch.contiguous_format, copy=True)

        if isinstance(results, dict):
            return tuple(finished(x, f"{name}_dtype") for name, x in results.items())
        return finished(results, next(iter(types), ""))

    return formula


def accumulating(formula: Callable[..., Tensor], reference: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """For the ops whose `dtype` applies to the input."""

    def either(self: Tensor, dtype: torch.dtype | None = None, **params: Any) -> Tensor:
        dtype = dtype or self.dtype
        if dtype.is_floating_point:
            return formula(self.to(dtype), **params)
        return reference(self, dtype=dtype, **params)

    return either


def _sums(x: Tensor, scan: Callable[[Tensor], Tensor]) -> Tensor:
    plain = scan(x)
    return plain.where(plain.isfinite(), scan(x * 2.0**-64) * 2.0**64)


@_along_a_dim
def cumsum(x: Tensor, **options: bool) -> Tensor:
    return _sums(x, lambda x: _scan(lambda a, b: [a[0] + b[0]], [x], [0], **options)[0])


@_along_a_dim
def collect_runs(x: Tensor, indices: Tensor) -> Tensor:
    def add(a: Parts, b: Parts) -> Parts:
        return torch.where(a[1] == b[1], a[0] + b[0], b[0]), b[1]

    positions = torch.arange(len(x), device=x.device).view(-1, *[1] * (x.ndim - 1))
    return _sums(x, lambda x: _scan(add, [x, indices], (), reverse=True)[0]).where(indices == positions, 0)


def _products(x: Tensor, reverse: bool = False, exclusive: bool = False) -> Parts:
    return _scan(times, split(x), (1, 0), reverse, exclusive)


@_along_a_dim
def cumprod(x: Tensor, **options: bool) -> Tensor:
    return join(_products(x, **options))


def _states(
    a: Tensor, b: Parts, reverse: bool = False, exclusive: bool = False, absorbs: bool = True
) -> Parts:
    def compose(first: Parts, then: Parts) -> Parts:
        carried = times(first[:2], then[2:], absorbs)
        carried = carried[0].masked_fill(first[0] == 0, 0), carried[1]
        return *_plus(carried, then[:2]), *times(first[2:], then[2:], absorbs)

    if not absorbs:  # as in a loop, a gain that is not finite leaves no finite state
        b = b[0] + a.where(a.isnan(), 0), b[1]
    return _scan(compose, (*b, *split(a)), (0, _LEAST, 1, 0), reverse, exclusive)[:2]


def _adjoint(a: Tensor, g: Tensor, reverse: bool, exclusive: bool = False) -> Parts:
    """`reverse` is the direction of this scan, and `exclusive` says what the one it belongs to is."""
    if exclusive:
        return _states(a, split(g), reverse, True)
    return _plus(_states(a, times(split(a), split(g), True), reverse, True), split(g))


@_along_a_dim
def recurrence(a: Tensor, b: Tensor, **options: bool) -> Tensor:
    return join(_states(a, split(b), **options))


@_along_a_dim
def scaled_adjoint(a: Tensor, factor: Tensor, g: Tensor, reverse: bool = False) -> Tensor:
    return join(times(_adjoint(a, g, reverse), split(factor), True))


def _packed(x: Parts, wide: torch.dtype) -> Tensor:
    return pack(join(x).to(wide), join((x[0], x[1] - 64)).to(wide))


def packed_adjoint(*operands: Tensor, **params: Any) -> Tensor:
    @_along_a_dim
    def terms(a: Tensor, factor: Tensor, g: Tensor, reverse: bool = False) -> Tensor:
        return _packed(times(_adjoint(a, g, reverse), split(factor), True), params["scaled_dtype"])

    return terms(*operands, **params)


def recurrence_gradients(*operands: Tensor, packs: Sequence[bool], **params: Any) -> tuple[Tensor, ...]:
    def finished(x: Parts, name: str, is_packed: bool) -> Tensor:
        return _packed(x, params[f"{name}_dtype"]) if is_packed else join(x)

    @_along_a_dim
    def gradients(a: Tensor, b: Tensor, g: Tensor, reverse: bool = False) -> dict[str, Tensor]:
        of_b = _adjoint(a, g, not reverse)
        of_a = times(of_b, _states(a, split(b), reverse, True))
        return {"of_a": finished(of_a, "of_a", packs[0]), "of_b": finished(of_b, "of_b", packs[1])}

    return gradients(*operands, **params)


@_along_a_dim
def recurrence_tangent(a: Tensor, b: Tensor, of_a: Tensor, of_b: Tensor, reverse: bool = False) -> Tensor:
    terms = _plus(times(_states(a, split(b), reverse, True), split(of_a), True), split(of_b))
    return join(_states(a, terms, reverse))


@_along_a_dim
def cumprod_gradient(x: Tensor, g: Tensor, reverse: bool = False, exclusive: bool = False) -> Tensor:
    return join(times(_products(x, reverse, True), _adjoint(x, g, not reverse, exclusive), True))


@_along_a_dim
def cumprod_tangent(x: Tensor, t: Tensor, reverse: bool = False, exclusive: bool = False) -> Tensor:
    return join(_states(x, times(_products(x, reverse, True), split(t), True), reverse, exclusive))


def _add_exponentials(a: Parts, b: Parts) -> Parts:
    """Each is exp(peak) * (1 + rest)."""
    ratio, first = torch.where(a[0] == b[0], 0, -(a[0] - b[0]).abs()).exp(), a[0] > b[0]
    return a[0].maximum(b[0]), a[1].where(first, b[1]) + (ratio * b[1].where(first, a[1]) + ratio)


def _peaks(x: Tensor, **options: bool) -> Parts:
    return _scan(_add_exponentials, (x, torch.zeros_like(x)), (-math.inf, 0), **options)


@_along_a_dim
def logcumsumexp(x: Tensor, **options: bool) -> Tensor:
    peak, rest = _peaks(x, **options)
    return peak + rest.log1p()


def _weighed(x: Parts, power: Tensor) -> Parts:
    """x * exp(power), for a power that is at most a little over 0."""
    root = split((power / 4).exp())
    square = times(root, root)
    return times(x, times(square, square))


def _weighted_sums(x: Parts, outer: Tensor, inner: Tensor, **options: bool) -> Parts:
    def add(a: Parts, b: Parts) -> Parts:
        peak = a[0].maximum(b[0])
        return peak, *_plus(*(_weighed(c[1:], torch.where(c[0] == peak, 0, c[0] - peak)) for c in (a, b)))

    peak, *total = _scan(add, (inner, *x), (-math.inf, 0, _LEAST), **options)
    mantissa, exponent = _weighed(total, outer + peak)
    return mantissa.masked_fill((outer == -math.inf) | (peak == -math.inf), 0), exponent


@_along_a_dim
def weighted_sum(x: Tensor, outer: Tensor, inner: Tensor, **options: bool) -> Tensor:
    return join(_weighted_sums(split(x), outer, inner, **options))


@_along_a_dim
def logcumsumexp_gradient(x: Tensor, g: Tensor, reverse: bool = False, exclusive: bool = False) -> Tensor:
    peak, rest = _peaks(x, reverse=reverse, exclusive=exclusive)
    shares = times(split(g), split(1 / (1 + rest)))
    return join(_weighted_sums(shares, x, -peak, reverse=not reverse, exclusive=exclusive))


@_along_a_dim
def logcumsumexp_tangent(x: Tensor, t: Tensor, **options: bool) -> Tensor:
    peak, rest = _peaks(x, **options)
    return join(times(_weighted_sums(split(t), -peak, x, **options), split(1 / (1 + rest))))


linear_recurrence = partial(recurrence, absorbs=False)
