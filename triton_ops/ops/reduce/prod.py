"""prod, whose derivatives must survive zeros and the ends of the range."""

import math

import torch
import triton.language as tl
from torch import Tensor

from triton_ops import dtypes
from triton_ops._compat.language import jit
from triton_ops.kernels.math import exponents, intrinsics
from triton_ops.kernels.reduce import reducers
from triton_ops.library import Gate
from triton_ops.library.derivatives import is_last_derivative
from triton_ops.library.gate import FACTORS, NOISY_REDUCTION
from triton_ops.library.writes import written
from triton_ops.ops.pointwise.arithmetic import mul
from triton_ops.ops.pointwise.base.declare import FED_BY_AN_OP, entry
from triton_ops.ops.pointwise.base.promotion import Types
from triton_ops.ops.pointwise.copy import to
from triton_ops.ops.reduce.base import (
    DIMS,
    DIMS_AND_DTYPE,
    Dims,
    as_rows,
    reduced_dims,
    reduction,
    with_dims_kept,
)
from triton_ops.ops.reduce.sum import IN_FLOAT32, sum_shares, widened
from triton_ops.ops.scan import formulas
from triton_ops.ops.scan.cumprod import cumprod, cumprod_jvp
from triton_ops.ops.scan.derivatives import with_derivatives_of
from triton_ops.ops.scan.recurrence import mul_absorbing, times_absorbing

__all__ = ["prod"]


def _aten_prod(
    self: Tensor, dim: Dims = None, keepdim: bool = False, out: Tensor | None = None, **dtype: torch.dtype
) -> Tensor:
    """aten takes one dim, or all."""
    result = torch.prod(as_rows(self, dim), -1, dtype=dtype.get("dtype", None if out is None else out.dtype))
    return written(with_dims_kept(result, self.ndim, dim, not keepdim), out)


def _extended_product(self: Tensor, dim: Dims, keepdim: bool) -> list[Tensor]:
    """In aten's ops. fp64 holds the product of 1,000 mantissas."""
    mantissa, exponent = formulas.split(as_rows(self, dim))
    exponent = exponent.masked_fill(mantissa == 0, 0).sum(-1)
    while mantissa.shape[-1] > 1000:
        groups = torch.nn.functional.pad(mantissa, (0, -mantissa.shape[-1] % 1000), value=1)
        mantissa, more = formulas.split(groups.unflatten(-1, (-1, 1000)).prod(-1))
        exponent = exponent + more.masked_fill(mantissa == 0, 0).sum(-1)
    parts = formulas.split(mantissa.prod(-1), exponent)
    return [with_dims_kept(x, self.ndim, dim, not keepdim) for x in parts]


def _prod_formula(self: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    return formulas.join(_extended_product(self, dim, keepdim)).to(self.dtype)


def _kinds(x: Tensor) -> tuple[Tensor, ...]:
    return x == 0, x.isinf(), x.isnan()


def _ordinary_part(x: Tensor) -> Tensor:
    return x.where(x.isfinite() & (x != 0), torch.where(x < 0, -1, 1))


def _aten_nonzero_product(self: Tensor, dim: Dims = None, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    mantissa, exponent = _extended_product(_ordinary_part(self), dim, keepdim)
    joined = (exponent - 1).clamp(-700, 700) + 1
    counters = (exponent - joined).clamp(-4000, 4000) * 64
    for place, kind in enumerate(_kinds(self)):
        count = as_rows(kind, dim).sum(-1).clamp(max=2)
        counters = counters + with_dims_kept(count, self.ndim, dim, not keepdim) * 4**place
    return formulas.join((mantissa, joined)), counters


_nonzero_product = reduction(
    f"_nonzero_product(Tensor self, {DIMS}) -> (Tensor product, Tensor zeros)",
    lambda self, *_, **__: reducers.nonzero_product(self.dtype),
    aten=(),
    autocast=None,
    gate=Gate(NOISY_REDUCTION, FACTORS, gives_statistics=True),
    reference=_aten_nonzero_product,
    result_type=lambda *_, **__: torch.float64,
    has_out=False,
    decompose_when_compiled=False,
)


def _aten_without_factor(self: Tensor, product: Tensor, zeros: Tensor, weight: Tensor) -> Tensor:
    counters, own = zeros.long(), formulas.split(_ordinary_part(self))
    mantissa, exponent = formulas.split(product, counters >> 6)
    others = mantissa / own[0]
    zero, infinity, nan = (counters >> 2 * place & 3 > kind for place, kind in enumerate(_kinds(self)))
    others = others.where(~infinity, others * math.inf).where(~nan, math.nan).where(~zero, 0)
    scaled = formulas.times((others, exponent - own[1]), formulas.split(weight), absorbs=True)
    return formulas.join(scaled).to(self.dtype)


def _factor_types(self: Tensor, product: Tensor, zeros: Tensor, weight: Tensor) -> Types:
    wide = dtypes.compute_type(torch.promote_types(self.dtype, weight.dtype))
    return Types(self.dtype, (wide, torch.float64, torch.int32, torch.float64))


@entry(
    "_without_factor(Tensor self, Tensor product, Tensor zeros, Tensor weight) -> Tensor",
    reference=_aten_without_factor,
    types=_factor_types,
    decompose_when_compiled=False,
    gate=FED_BY_AN_OP,
)
@jit
def _without_factor(x: tl.tensor, product: tl.tensor, counters: tl.tensor, weight: tl.tensor) -> tl.tensor:
    """The weight times the product of the factors other than x, from the results of `_nonzero_product`."""
    others = (counters & 63) - reducers.special_kind(x)
    special = tl.where(others & 3 != 0, 0, tl.where(others & 48 != 0, float("nan"), float("inf")))
    weight = times_absorbing(weight, tl.where(others != 0, special, 1).to(tl.float64))
    divisor = reducers.ordinary_part(x).to(tl.float64)
    if x.dtype == tl.float64:
        divisor, divisor_exponent = exponents.split(divisor)
        weight, weight_exponent = exponents.split(weight)
        product, exponent = exponents.split_quickly(product)
        exponent += (counters >> 6) + weight_exponent - divisor_exponent
        return exponents.join(product / divisor * weight, exponent)
    else:  # beside the numbers of fp32, 2**±700 is as good as the whole product
        return product * intrinsics.quick_reciprocal(divisor) * weight


def _other_factors(self: Tensor, dim: Dims) -> Tensor:
    """For each element, the product of the others. Scans divide by nothing, and can be differentiated."""
    dims = reduced_dims(dim, self.ndim)
    last = tuple(range(self.ndim - len(dims), self.ndim))
    # In fp64: the products before and after an element may leave fp32's range while theirs does not.
    moved = to(self.movedim(dims, last), torch.float64, memory_format=torch.contiguous_format)
    rows = as_rows(moved, last)
    before, after = (cumprod(rows, -1, reverse=reverse, exclusive=True) for reverse in (False, True))
    return mul_absorbing(before, after).view(moved.shape).movedim(last, dims)


def _prod_grad(g: Tensor, self: Tensor, dim: Dims, keepdim: bool) -> Tensor:
    g, x = with_dims_kept(g, self.ndim, dim, keepdim), self.detach()
    exact = _without_factor(x, *_nonzero_product(x, dim=dim, keepdim=True), g.detach())
    if is_last_derivative(self, g):
        return exact
    return with_derivatives_of(exact, mul(_other_factors(self, dim), g))


def _prod_tangent(t: Tensor, self: Tensor, dim: Dims, keepdim: bool) -> Tensor:
    """That of the last running product: a sum of shares could overflow where their total does not."""
    rows = as_rows(to(self, torch.float64), dim)
    last = cumprod_jvp(as_rows(t, dim), rows, -1, False, False)[..., -1:]
    return with_dims_kept(sum_shares(last, -1, False), self.ndim, dim, not keepdim)  # 0 for no factors


_prod = reduction(
    f"prod(Tensor self, {DIMS_AND_DTYPE}) -> Tensor",
    lambda self, result, **_: reducers.product(self.dtype, result),
    aten=["prod"],
    routed_by_default=False,  # it computes in fp64
    gate=Gate(NOISY_REDUCTION, FACTORS),
    differences="Takes several dims.",
    reference=_aten_prod,
    formula=formulas.accumulating(_prod_formula, _aten_prod),
    decompose_when_compiled=False,
    result_type=widened,
    grad=_prod_grad,
    tangent=_prod_tangent,
    autocast=IN_FLOAT32,
    dtypes_from_out=dtypes.SUPPORTED,
)


def prod(
    input: Tensor,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """The product, as `torch.prod`, but over any set of dims."""
    return _prod(input, dim=dim, keepdim=keepdim, dtype=dtype, out=out)
