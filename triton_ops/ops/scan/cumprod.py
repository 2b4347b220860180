"""cumprod."""

from functools import partial

import torch
from torch import Tensor

from triton_ops.kernels.scan import monoids
from triton_ops.kernels.scan.linear_recurrence import Recurrence, recurrence
from triton_ops.library import Gate
from triton_ops.library.gate import FACTORS, NOISY_SCAN
from triton_ops.ops.pointwise.arithmetic import mul
from triton_ops.ops.pointwise.copy import to
from triton_ops.ops.scan import formulas
from triton_ops.ops.scan.base import flattened, scan
from triton_ops.ops.scan.cumsum import accumulating_fields
from triton_ops.ops.scan.derivatives import DERIVATIVE_PARAMS, differentiable, two_passes
from triton_ops.ops.scan.recurrence import adjoint, mul_absorbing, recur

__all__ = ["cumprod", "cumprod_"]

# The factors before an element times those after it. Nothing is divided, so zeros are no special case.
_cumprod_gradient = two_passes(
    f"_cumprod_gradient(Tensor self, Tensor g, {DERIVATIVE_PARAMS}) -> Tensor",
    formulas.cumprod_gradient,
    gate=Gate(NOISY_SCAN, {"self": FACTORS}, non_finite=()),
    first_monoid=monoids.stored_product,
    monoid=partial(recurrence, options=Recurrence(adjoint=True, dense=True)),
    exclusive_monoid=partial(recurrence, options=Recurrence(), quick=False),
    transposed=True,
    exclusive=True,
)

_cumprod_tangent = two_passes(
    f"_cumprod_tangent(Tensor self, Tensor t, {DERIVATIVE_PARAMS}) -> Tensor",
    formulas.cumprod_tangent,
    gate=Gate(NOISY_SCAN, {"self": FACTORS}, non_finite=()),
    first_monoid=monoids.stored_product,
    monoid=partial(recurrence, options=Recurrence(tangent=True), quick=False),
)


def _products_before(self: Tensor, dim: int | None, reverse: bool) -> tuple[Tensor, Tensor]:
    """In fp64: the products before and after an element may leave fp32's range while theirs does not."""
    factors = to(flattened(self, dim), torch.float64)
    return factors, cumprod(factors, dim, reverse=reverse, exclusive=True)


def _cumprod_backward(g: Tensor, self: Tensor, dim: int | None, reverse: bool, exclusive: bool) -> Tensor:
    def composed() -> Tensor:
        factors, before = _products_before(self, dim, reverse)
        return mul_absorbing(before, adjoint(g, factors, dim, reverse, exclusive))

    options = {"dim": dim, "reverse": reverse, "exclusive": exclusive, "out_dtype": self.dtype}
    return differentiable(_cumprod_gradient, composed, flattened(self, dim), g, **options).view(self.shape)


def cumprod_jvp(t: Tensor, self: Tensor, dim: int | None, reverse: bool, exclusive: bool) -> Tensor:
    def composed() -> Tensor:
        factors, before = _products_before(self, dim, reverse)
        return recur(factors, mul(before, flattened(t, dim)), dim, reverse, exclusive)

    return differentiable(_cumprod_tangent, composed, self, t, dim=dim, reverse=reverse, exclusive=exclusive)


_cumprod = scan(
    monoid=monoids.product,
    gate=Gate(NOISY_SCAN, FACTORS),
    grads=(_cumprod_backward,),
    tangents=(cumprod_jvp,),
    **accumulating_fields("cumprod", 1, formulas.cumprod),
)


def cumprod(
    input: Tensor,
    dim: int | None = None,
    *,
    dtype: torch.dtype | None = None,
    reverse: bool = False,
    exclusive: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """Running products, as `torch.cumprod`, with the options of `cumsum`."""
    return _cumprod(input, dim=dim, dtype=dtype, reverse=reverse, exclusive=exclusive, out=out)


def cumprod_(
    input: Tensor,
    dim: int,
    *,
    dtype: torch.dtype | None = None,
    reverse: bool = False,
    exclusive: bool = False,
) -> Tensor:
    """`cumprod`, written into `input`."""
    return _cumprod.in_place(input, dim=dim, dtype=dtype, reverse=reverse, exclusive=exclusive)
