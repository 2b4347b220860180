"""The derivatives of a scatter's reductions: each term and each slot's own value has a *share* in the result.

A share is linear in a weight, which is a gradient from the slot or the value's own tangent.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from triton_ops._compat.compiler import known_true
from triton_ops.library.register import REGISTERED
from triton_ops.ops.formula_steps import inverse_unit
from triton_ops.ops.indexing.base import zeros_of
from triton_ops.ops.indexing.gather_scatter import gather, scatter, scatter_add
from triton_ops.ops.pointwise.arithmetic import add, mul, sub
from triton_ops.ops.pointwise.clamp import clamp
from triton_ops.ops.pointwise.comparison import eq, isfinite, isinf, isnan, logical_and, logical_or, ne
from triton_ops.ops.pointwise.copy import to
from triton_ops.ops.pointwise.division import div
from triton_ops.ops.pointwise.powers import exp2, log2
from triton_ops.ops.pointwise.rounding import round
from triton_ops.ops.pointwise.where import where

Extended = tuple[Tensor, Tensor]
"""In fp64: a number near 1, which alone has derivatives, and a whole exponent of 2."""


def _split(x: Tensor) -> Extended:
    x = to(x, torch.float64)
    unit = inverse_unit.ours(x.detach())  # type: ignore[attr-defined]
    return mul(x, unit), mul(round(log2(unit)), -1)


def _join(mantissa: Tensor, exponent: Tensor) -> Tensor:
    exponent = clamp(exponent, -2700, 2700)
    third = round(div(exponent, 3))
    return mul(mul(mul(mantissa, step := exp2(third)), step), exp2(sub(exponent, third, alpha=2)))


def _ordinary_part(x: Tensor) -> Tensor:
    """With 1 or -1 for zeros, infinities and NaN."""
    return where(logical_and(isfinite(x), ne(x, 0)), x, where(eq(x, -math.inf), -1, 1))


@dataclass
class Shares:
    """`terms` have the shape of the index."""

    table: Tensor
    index: Tensor
    terms: Tensor
    result: Tensor
    dim: int
    reduce: str
    include_self: bool

    def of_terms(self, g: Tensor | None = None, tangent: Tensor | None = None) -> Tensor:
        """By a gradient of the slots, or else by a tangent of the terms."""

        def weight(divisor: Tensor | None = None) -> Tensor:
            if tangent is not None:
                return tangent if divisor is None else div(tangent, self._spread(divisor))
            assert g is not None
            return self._spread(g if divisor is None else div(g, divisor))

        if self.reduce == "sum":
            return weight()
        if self.reduce == "mean":
            return weight(self._counts)
        if self.reduce == "prod":
            return self._times_others(weight(), self.terms, self._spread, self.include_self)
        return where(self._ties[1], weight(self._counts), 0)

    def of_table(self, weight: Tensor) -> Tensor:
        if not self.include_self:
            return scatter(weight, self.dim, self.index, 0)
        if self.reduce == "sum":
            return weight
        if self.reduce == "prod":
            return self._times_others(weight, None, lambda x: x, False)
        share = div(weight, self._counts)
        return share if self.reduce == "mean" else where(self._ties[0], share, 0)

    def _spread(self, x: Tensor) -> Tensor:
        return gather(x, self.dim, self.index)

    def _total(self, x: Tensor, own: Tensor | None = None) -> Tensor:
        """Of each slot's terms, and of `own`."""
        counted = torch.int32 if known_true(x.numel() < 2**31 - 1) else torch.int64
        dtype = x.dtype if x.is_floating_point() else counted
        start = zeros_of(x, self.result.shape, dtype) if own is None else to(own, dtype)
        return scatter_add(start, self.dim, self.index, to(x, dtype))

    @cached_property
    def _ties(self) -> tuple[Tensor, Tensor]:
        """Of the table and of the terms. A NaN is the result of its slot."""
        pairs = (self.table, self.result), (self.terms, self._spread(self.result.detach()))
        own, terms = (logical_or(eq(x, best), isnan(x)) for x, best in pairs)
        return own, terms

    @cached_property
    def _counts(self) -> Tensor:
        """Of those who share a slot's gradient, and at least 1."""
        if self.reduce == "mean":
            counts = self._total(zeros_of(self.index, (), torch.int32).add(1).expand(self.index.shape))
            return add(counts, 1) if self.include_self else clamp(counts, min=1)
        return clamp(self._total(self._ties[1], self._ties[0] if self.include_self else None), min=1)

    @cached_property
    def _product(self) -> Extended:
        """Of the terms' ordinary parts. It starts from a power of two that keeps it in range."""
        factors = to(_ordinary_part(self.terms), torch.float64)
        size = mul(log2(where(factors < 0, mul(factors, -1), factors).detach()), -1)
        shift = clamp(round(self._total(size)), -1070, 1020)
        product = REGISTERED["scatter_reduce"](exp2(shift), self.index, factors, dim=self.dim, reduce="prod")
        mantissa, exponent = _split(product)
        return mantissa, sub(exponent, shift)

    def _times_others(
        self, weight: Tensor, own: Tensor | None, spread: Callable[[Tensor], Tensor], with_table: bool
    ) -> Tensor:
        """The weight times a slot's factors but `own`. As in `prod`, a zero cancels an infinity."""

        def others(measure: Callable[[Tensor], Tensor]) -> Tensor:
            total = spread(self._total(measure(self.terms), measure(self.table) if with_table else None))
            return total if own is None else sub(total, to(measure(own), total.dtype))

        mantissa, exponent = map(spread, self._product)
        for x in [weight, *([spread(_ordinary_part(self.table))] if with_table else [])]:
            part = _split(x)
            mantissa, exponent = mul(mantissa, part[0]), add(exponent, part[1])
        if own is not None:
            part = _split(_ordinary_part(own))
            mantissa, exponent = div(mantissa, part[0]), sub(exponent, part[1])
        share, zeros = _join(mantissa, exponent), others(lambda x: eq(x, 0))
        beyond = where(others(isnan) > 0, math.nan, where(others(isinf) > 0, math.inf, 1.0))
        # A lone zero stays a factor, for the second derivative.
        lone = mul(where(isfinite(share), share, 0), others(lambda x: where(eq(x, 0), x, 0)))
        share = mul(share, where(eq(weight, 0), 1.0, beyond))
        return to(where(eq(zeros, 0), share, where(eq(zeros, 1), lone, 0)), weight.dtype)
