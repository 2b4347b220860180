"""var, std, var_mean and std_mean."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from triton_ops import dtypes
from triton_ops._compat.compiler import known_true
from triton_ops._compat.language import jit
from triton_ops.kernels.common import states
from triton_ops.kernels.math import exponents, in_range, intrinsics
from triton_ops.kernels.reduce.reducers import Reducer
from triton_ops.library import Aten, Gate
from triton_ops.library.aten import Named
from triton_ops.library.derivatives import Derivatives, Saved, Tensors
from triton_ops.library.dtensor.rule import ShardGroup
from triton_ops.library.function import as_number
from triton_ops.library.gate import NOISY_REDUCTION
from triton_ops.library.overloads import as_result
from triton_ops.ops.formula_steps import inverse_unit
from triton_ops.ops.pointwise.base import formulas
from triton_ops.ops.pointwise.base.declare import FED_BY_AN_OP, entry, partials
from triton_ops.ops.pointwise.base.promotion import Types
from triton_ops.ops.pointwise.copy import to
from triton_ops.ops.pointwise.division import div
from triton_ops.ops.pointwise.gradient.in_range import quotient
from triton_ops.ops.pointwise.gradient.trace import Term, where
from triton_ops.ops.reduce.base import (
    Dims,
    empty_dims,
    reduced_count,
    reduced_dims,
    reduction,
    with_dims_kept,
)
from triton_ops.ops.reduce.sum import mean as mean_of, sum_shares
from triton_ops.ops.reduce.vector_norm import vector_norm

__all__ = ["std", "std_mean", "var", "var_mean"]

# The reducer. A state is (count, unit, mean, rest, spread): the mean is unit * (mean + rest), and the sum of
# squares around it unit**2 * spread. The unit is a power of two near the largest element, so nothing
# overflows, and `rest` keeps a large mean from costing digits. An element is just (1, x).


@jit
def _element(x: tl.tensor, position: tl.tensor, types: tl.tuple, number: tl.tensor) -> tl.tuple:
    return tl.full(x.shape, 1, x.dtype), x


@jit
def _absorb(
    state: tl.tuple, block: tl.tuple, rule: tl.constexpr, local: tl.constexpr, _: tl.tensor
) -> tl.tuple:
    """Two passes over the registers: a rough mean, and then the deviations from it."""
    count, unit, mean, rest, spread = state
    (peak,) = states.greater(unit, *states.fold((tl.abs(block[1]),), states.greater, local))
    exponent = tl.minimum(exponents.exponent_of(peak), unit.dtype.exponent_bias - 1)
    inverse = exponents.power_of_two(-exponent, unit.dtype)
    ratio, ratios = unit * inverse, block[1] * inverse[:, None]
    means = ratios if len(block) == 2 else ratios * block[2]

    total = count + states.total(block[0], local)
    share = intrinsics.quick_reciprocal(tl.maximum(total, 1))
    rough = intrinsics.product(count * (ratio * mean) + states.total(block[0] * means, local), share)
    deviation, deviations = ratio * mean - rough + ratio * rest, means - rough[:, None]
    within = ratio * ratio * spread
    if len(block) > 2:
        deviations += ratios * block[3]
        within += states.total(ratios * ratios * block[4], local)
    excess = count * deviation + states.total(block[0] * deviations, local)
    squares = count * deviation * deviation + states.total(block[0] * deviations * deviations, local)

    excess = tl.where(rough * rough * total < squares, 0, excess)  # near 0 it is only rounding
    noise: tl.constexpr = 2.0 ** (3 - unit.dtype.fp_mantissa_width)
    correction = excess * share
    between = squares - excess * correction
    between = tl.where(between < squares * noise, 0, between)

    # Equal elements must give their very value and no rest, or their states would differ when they meet.
    mean = tl.where(in_range.is_finite(rough), rough + correction, rough)
    rest = rough - mean + correction
    rest = tl.where(tl.abs(rest) > tl.abs(correction) * noise, rest, 0)
    return total, exponents.power_of_two(exponent, unit.dtype), mean, rest, within + between


@jit
def _results(state: tl.tuple, degrees: tl.tensor) -> tl.tuple:
    """The variance, its root, the mean, and what the mean lost in rounding."""
    count, unit, mean, rest, spread = state
    degrees = tl.broadcast_to(degrees.to(spread.dtype), spread.shape)
    scaled = tl.where(count == 0, float("nan"), intrinsics.divide(spread, degrees))
    mean = tl.where(count == 0, float("nan"), mean)
    return scaled * unit * unit, intrinsics.sqrt(scaled) * unit, mean * unit, rest * unit


@jit
def _variance(
    n: tl.tensor, u: tl.tensor, m: tl.tensor, r: tl.tensor, s: tl.tensor, degrees: tl.tensor
) -> tl.tuple:
    variance, _, mean, _ = _results((n, u, m, r, s), degrees)
    return variance, mean


@jit
def _root(
    n: tl.tensor, u: tl.tensor, m: tl.tensor, r: tl.tensor, s: tl.tensor, degrees: tl.tensor
) -> tl.tuple:
    _, root, mean, rest = _results((n, u, m, r, s), degrees)
    return root, mean, rest


def _degrees(count: Any, correction: float) -> Any:
    """Of freedom."""
    return torch.sym_max(count - correction, 0.0)


def _whole(correction: float) -> float:
    """As an integer, it lets a plan serve other counts."""
    return int(correction) if abs(correction) < 2**31 and correction == int(correction) else correction


def _reducer(root: bool, self: Tensor, _: torch.dtype, dim: Dims, correction: float, **__: Any) -> Reducer:
    wide, degrees = (
        dtypes.compute_type(self.dtype),
        max(reduced_count(self.shape, dim) - _whole(correction), 0),
    )
    finish = _root if root else _variance
    return Reducer(_element, _absorb, None, finish, (wide,) * 5, (0,) * 5, wide, degrees, costly=True)


# The same in torch's ops, for fallbacks.


def _formula(root: bool, self: Tensor, dim: Dims, correction: float, keepdim: bool) -> Sequence[Tensor]:
    dims, x = reduced_dims(dim, self.ndim), self.to(dtypes.compute_type(self.dtype))
    is_empty = empty_dims(x, dim)
    scale = x.new_ones(()) if is_empty else inverse_unit(x.detach().abs().amax(dims, True))
    rough = (x * scale).mean(dims, True)
    rest = (x * scale - rough).mean(dims, True)
    squares = (x * scale - rough - rest).square().sum(dims, True)
    scaled = squares / (0 if is_empty else _degrees(reduced_count(x.shape, dim), correction))
    mean = torch.where(rough.isfinite(), rough + rest, rough)
    results = (scaled.sqrt() if root else scaled / scale), mean, (rough - mean + rest).nan_to_num()
    return [each / scale if keepdim else (each / scale).squeeze(dims) for each in results]


# The derivatives: weight * scale * (x - mean - rest) / divisor + offset. The statistics are computed anew,
# because the results may have overflowed, or lost their digits.


def _gradient_in_torch(
    x: Tensor, mean: Tensor, rest: Tensor, weight: Tensor, divisor: Tensor, offset: Tensor, scale: Any
) -> Tensor:
    half = torch.where((x - mean).isinf(), 0.5, torch.ones_like(mean))
    deviation = x * half - mean * half - rest * half
    share = formulas.quotient(weight, deviation, torch.ones_like(mean) * scale, divisor, half)
    return (torch.where(divisor == 0, 0, share) + offset).to(x.dtype)


def _over(g: Term, a: Any, scale: Any, divisor: Term) -> Term:
    return where(divisor == 0, 0, quotient(g, a, scale, divisor))


@entry(
    "_deviation_gradient(Tensor self, Tensor mean, Tensor rest, Tensor weight, Tensor divisor, "
    "Tensor offset, *, Scalar scale) -> Tensor",
    gate=FED_BY_AN_OP,
    reference=_gradient_in_torch,
    takes_symbolic_floats=True,  # `scale` follows from the sizes
    types=lambda self, mean, *_, scale: Types(self.dtype, (mean.dtype,) * 7),
    derivatives=partials(
        lambda g, weight, divisor, scale: _over(g, weight, scale, divisor),
        lambda g, weight, divisor, scale: _over(-g, weight, scale, divisor),
        None,
        lambda g, self, mean, rest, divisor, scale: _over(g, self - mean - rest, scale, divisor),
        lambda g, out, divisor, offset: _over(-g, out - offset, 1, divisor),
        lambda g: g,
    ),
)
@jit
def _deviation_gradient(
    x: tl.tensor,
    mean: tl.tensor,
    rest: tl.tensor,
    weight: tl.tensor,
    divisor: tl.tensor,
    offset: tl.tensor,
    scale: tl.tensor,
) -> tl.tensor:
    half = tl.where(in_range.is_finite(x - mean), 1.0, 0.5).to(x.dtype)
    share = in_range.quotient(weight, x * half - mean * half - rest * half, scale, divisor, half, True)
    return tl.where(divisor == 0, 0, share) + offset


@dataclass
class _Derivatives(Derivatives):
    root: bool

    def needs(self, operand: int, forward: bool) -> Sequence[str]:
        return "self", "dim", "correction", "keepdim"

    def _weighted(self, x: Tensor, weight: Tensor, offset: Tensor | None, saved: Saved) -> Tensor:
        """`weight` times the derivative of the first result by each element. A constant row's std has 0."""
        count = reduced_count(x.shape, saved["dim"])
        degrees = _degrees(count, saved["correction"])
        deviation, mean, rest = _moments(x, dim=saved["dim"], correction=0.0, keepdim=True)
        if known_true(degrees * count == 0):
            scale, divisor = math.nan if self.root else math.inf, torch.ones_like(mean)
        elif self.root:
            scale, divisor = (count * degrees) ** -0.5, deviation
        else:
            scale, divisor = 2 / degrees, torch.ones_like(mean)
        offset = torch.zeros_like(mean) if offset is None else offset
        return _deviation_gradient(x, mean, rest, weight, divisor, offset, scale=scale)

    def backward(self, gradients: Tensors, saved: Saved, wanted: Sequence[bool]) -> Tensors:
        x, dim = saved["self"], saved["dim"]
        kept = [g if g is None else with_dims_kept(g, x.ndim, dim, saved["keepdim"]) for g in gradients]
        offset = None
        if len(kept) > 1 and kept[1] is not None:
            offset = div(to(kept[1], dtypes.compute_type(x.dtype)), reduced_count(x.shape, dim))
        if kept[0] is not None:
            return [self._weighted(x, kept[0], offset, saved)]
        return [None if offset is None else to(offset, x.dtype).expand(x.shape)]

    def jvp(self, tangents: Tensors, saved: Saved) -> Tensors:
        (t,), dim, keepdim = tangents, saved["dim"], saved["keepdim"]
        assert t is not None
        shares = self._weighted(to(saved["self"], dtypes.compute_type(t.dtype)), t, None, saved)
        return sum_shares(shares, dim, keepdim), mean_of(t, dim, keepdim)


def _over_shards(
    root: bool, group: ShardGroup, self: Tensor, *, dim: Dims, correction: float, keepdim: bool, count: int
) -> Sequence[Tensor]:
    """From each shard's moments and its share of the elements."""
    own = torch.stack(_moments(self, dim=dim, correction=0.0, keepdim=keepdim)).double()
    own = torch.zeros_like(own) if empty_dims(self, dim) else own
    share = torch.full_like(own[:1], reduced_count(self.shape, dim)) / count
    deviations, means, rests, shares = group.stacked(torch.cat([own, share])).unbind(1)
    rough = (means * shares).sum(0)
    apart = means / 2 - rough / 2 + rests / 2  # in halves, which cannot overflow
    rest = (apart * shares).sum(0).nan_to_num(0, 0, 0) * 2
    terms = torch.cat([deviations / 2, apart - rest / 2]) * torch.cat([shares, shares]).sqrt()
    result = vector_norm(terms, 2, 0) * 2 / (_degrees(count, correction) / count if count else 0) ** 0.5
    mean = (rough + rest).to(dtypes.compute_type(self.dtype))
    return result if root else result * result, mean, (rough - mean + rest).nan_to_num()


# The declarations.


def _from_aten(named: Named) -> Named | str:
    correction = named.get("unbiased", 1) if named.get("correction") is None else named["correction"]
    return "a complex correction" if isinstance(correction, complex) else named | {"correction": correction}


def _warns_in_aten(self: Tensor, dim: Dims, correction: float, keepdim: bool) -> str | None:
    return "no degrees of freedom" if reduced_count(self.shape, dim) <= _whole(correction) else None


def _reference(name: str, self: Tensor, dim: Dims = None, **params: Any) -> Any:
    result = getattr(torch, name)(self, dim, **params)
    if isinstance(result, Tensor):
        return result
    spread, mean = result  # aten's running mean turns an infinity into NaN
    return spread, torch.where(
        mean.isnan(), self.mean(reduced_dims(dim, self.ndim), params.get("keepdim", False)), mean
    )


def _declare(
    name: str, results: Sequence[str], *, root: bool, unrounded: bool = False, **fields: Any
) -> Callable[..., Any]:
    def result_type(self: Tensor, **_: Any) -> torch.dtype:
        if dtypes.is_integral(self.dtype):
            raise RuntimeError(
                f"std and var only support floating point and complex dtypes, not {self.dtype}"
            )
        return dtypes.compute_type(self.dtype) if unrounded else self.dtype

    def outputs(compute: Callable[..., Sequence[Tensor]]) -> Callable[..., Any]:
        def rounded(*arguments: Any, dim: Dims = None, **params: Any) -> Any:
            dtype = result_type(arguments[-1])
            found = compute(root, *arguments, dim=dim, **params)[: len(results)]
            return as_result([each.to(dtype) for each in found])

        return rounded

    returns = f"({', '.join(f'Tensor {each}' for each in results)})" if results[1:] else "Tensor"
    return reduction(
        f"{name}(Tensor self, int[1]? dim=None, *, float correction=1., bool keepdim=False) -> {returns}",
        functools.partial(_reducer, root),
        autocast=None,
        result_type=result_type,
        later_types=lambda _, result: (result, result),
        has_out=len(results) == 1,
        accepts_out=torch.can_cast,
        formula=outputs(_formula),
        decompose_when_compiled=False,  # the formula reads its input four times
        derivatives=_Derivatives(root),
        exchange=outputs(_over_shards),
        **fields,
    )


def _public(name: str) -> Callable[..., Any]:
    """`name` lists the results."""
    results = name.split("_")

    def eager(self: Tensor, dim: Dims, correction: float, keepdim: bool, out: Any) -> Any:
        return getattr(torch, name)(self, dim, correction=correction, keepdim=keepdim)

    op = _declare(
        name,
        results,
        root="std" in results,
        aten=[Aten(name, _from_aten, left_to_aten=_warns_in_aten)],
        gate=Gate(NOISY_REDUCTION, eager=eager if "mean" in results else None),
        reference=functools.partial(_reference, name),
        differences="No warning if there are no degrees of freedom."
        + (" An infinite mean is infinite, not NaN." if "mean" in results else ""),
    )

    def call(input: Tensor, dim: Any, unbiased: bool | None, correction: Any, **rest: Any) -> Any:
        if isinstance(dim, bool) and unbiased is None:  # as in ``torch.var(x, False)``
            dim, unbiased = None, dim
        if not isinstance(unbiased, bool | None):
            raise TypeError(f"triton_ops.{name}: unbiased must be a bool, not {type(unbiased).__name__}")
        if unbiased is not None and correction is not None:
            raise TypeError(f"triton_ops.{name}: unbiased and correction exclude each other")
        given = as_number(name, "correction", next((x for x in (correction, unbiased) if x is not None), 1))
        if isinstance(given, complex):
            raise RuntimeError(f"triton_ops.{name}: correction must be a real number")
        return op(input, dim=dim, correction=float(given), **rest)

    return call


_moments = _declare(
    "_moments",
    ("std", "mean", "rest"),
    root=True,
    unrounded=True,
    aten=(),
    gate=Gate(NOISY_REDUCTION, gives_statistics=True),
)
_var, _std, _var_mean, _std_mean = map(_public, ("var", "std", "var_mean", "std_mean"))


def var(
    input: Tensor,
    dim: Dims = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """The variance over `dim`, or over all dims, as `torch.var`. `correction` is 1 by default."""
    return _var(input, dim, unbiased, correction, keepdim=keepdim, out=out)


def std(
    input: Tensor,
    dim: Dims = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """The standard deviation, as `torch.std`. It is right also where the variance would overflow."""
    return _std(input, dim, unbiased, correction, keepdim=keepdim, out=out)


def var_mean(
    input: Tensor,
    dim: Dims = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> tuple[Tensor, Tensor]:
    """The variance and the mean from one read, as `torch.var_mean`."""
    return _var_mean(input, dim, unbiased, correction, keepdim=keepdim)


def std_mean(
    input: Tensor,
    dim: Dims = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> tuple[Tensor, Tensor]:
    """The standard deviation and the mean from one read, as `torch.std_mean`."""
    return _std_mean(input, dim, unbiased, correction, keepdim=keepdim)
