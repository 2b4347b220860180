"""The reducers of the p-norms. They sum relative to the largest term, so only a result can overflow."""

import math

import torch
import triton.language as tl

from triton_ops import dtypes
from triton_ops._compat.language import jit
from triton_ops.kernels.common import states
from triton_ops.kernels.math import exponents, intrinsics, ratio_power
from triton_ops.kernels.reduce import reducers
from triton_ops.kernels.reduce.reducers import Reducer


@jit
def _is_nonzero(x: tl.tensor, position: tl.tensor, types: tl.tuple, p: tl.tensor) -> tl.tuple:
    return ((x != 0).to(tl.int32),)


@jit
def _magnitude(x: tl.tensor, position: tl.tensor, types: tl.tuple, p: tl.tensor) -> tl.tuple:
    return (tl.abs(x),)


@jit
def _absorb_squares(
    state: tl.tuple, block: tl.tuple, rule: tl.constexpr, local: tl.constexpr, p: tl.tensor
) -> tl.tuple:
    """A state (s, t) stands for s * s * t. Scaling by powers of two rounds nothing."""
    dtype: tl.constexpr = state[0].dtype
    (peak,) = states.greater(state[0], *states.fold((tl.abs(block[0]),), states.greater, local))
    exponent = tl.minimum(exponents.exponent_of(peak), dtype.exponent_bias - 1)
    inverse = exponents.power_of_two(-exponent, dtype)
    new, old = block[0] * inverse[:, None], state[0] * inverse
    added = states.total(new * new * block[1], local)
    return exponents.power_of_two(exponent, dtype), old * old * state[1] + added


@jit
def _square_root(scale: tl.tensor, scaled: tl.tensor, p: tl.tensor) -> tl.tuple:
    return (scale * intrinsics.sqrt(scaled),)


@jit
def _by_term_size(x: tl.tensor, position: tl.tensor, types: tl.tuple, p: tl.tensor) -> tl.tuple:
    return tl.abs(x) * tl.where(p < 0, -1, 1).to(x.dtype), tl.full(x.shape, 1, x.dtype)


@jit
def _power_ratio(x: tl.tensor, peak: tl.tensor, p: tl.tensor) -> tl.tensor:
    """The quotient itself could underflow where its power does not, and whole logarithms would cancel."""
    if x.dtype == tl.float32:
        mantissa, exponent = exponents.split_quickly(x)
        peak_mantissa, peak_exponent = exponents.split_quickly(peak)
        whole = (exponent - peak_exponent).to(x.dtype)
        fraction = intrinsics.quick_log2(tl.abs(mantissa)) - intrinsics.quick_log2(tl.abs(peak_mantissa))
    else:
        whole, fraction = ratio_power.log2_ratio(x, peak)
    return p.to(x.dtype) * (whole + fraction)


@jit
def _root(peak: tl.tensor, scaled: tl.tensor, p: tl.tensor) -> tl.tuple:
    size = tl.abs(peak).to(tl.float64)
    if peak.dtype == tl.float32:
        norm = size * tl.exp2(tl.log2(scaled.to(tl.float64)) * (1 / p))
    else:
        root = intrinsics.binary(scaled, tl.broadcast_to(1 / p, scaled.shape), "pow")
        # For p near 0 the root alone may be out of range.
        third = tl.exp2(tl.log2(scaled) * (1 / (3 * p)))
        norm = tl.where((root > 1e-300) & (root < 1e300), size * root, size * third * third * third)
    settled = (size == 0) | (size == float("inf"))
    size += p - p  # NaN for a p of NaN
    return (tl.where(scaled == 0, 0, tl.where(settled, size, norm)),)  # only no terms sum to 0


# A result in a half can spare the bits that whole logarithms lose.


@jit
def _by_logarithm(x: tl.tensor, position: tl.tensor, types: tl.tuple, p: tl.tensor) -> tl.tuple:
    logarithm = intrinsics.quick_log2(tl.abs(x), subnormals=True)
    return logarithm * tl.where(p < 0, -1, 1).to(x.dtype), tl.full(x.shape, 1, x.dtype)


@jit
def _logarithm_ratio(x: tl.tensor, peak: tl.tensor, p: tl.tensor) -> tl.tensor:
    return tl.abs(p).to(x.dtype) * (x - peak)


@jit
def _coarse_root(peak: tl.tensor, scaled: tl.tensor, p: tl.tensor) -> tl.tuple:
    growth = tl.where(tl.abs(peak) == float("inf"), 0, tl.log2(scaled) / p.to(peak.dtype))
    norm = tl.exp2(tl.where(p < 0, -peak, peak) + growth) + (p - p).to(peak.dtype)
    return (tl.where(scaled == 0, 0, norm),)


# With stats: the norm, a scale, and the factor that takes |x / scale| ** (p - 1) to the derivative.


@jit
def _square_root_and_stats(scale: tl.tensor, scaled: tl.tensor, p: tl.tensor) -> tl.tuple:
    factor = tl.where(scaled == 0, 0, intrinsics.reciprocal(intrinsics.sqrt(scaled)))
    return _square_root(scale, scaled, p)[0], scale, factor


@jit
def _factor(scaled: tl.tensor, p: tl.tensor) -> tl.tensor:
    return tl.exp2(tl.log2(scaled.to(tl.float64)) * (1 / p - 1))


@jit
def _root_and_stats(peak: tl.tensor, scaled: tl.tensor, p: tl.tensor) -> tl.tuple:
    return _root(peak, scaled, p)[0], tl.abs(peak), _factor(scaled, p)


@jit
def _coarse_root_and_stats(peak: tl.tensor, scaled: tl.tensor, p: tl.tensor) -> tl.tuple:
    """Rounded to the input's half, the scale is the peak's magnitude again."""
    return _coarse_root(peak, scaled, p)[0], tl.exp2(tl.where(p < 0, -peak, peak)), _factor(scaled, p)


def norm_and_stats(result: torch.dtype, p: float) -> Reducer:
    """For a p other than 0, 1 and the infinities."""
    general = _coarse_root_and_stats if result in dtypes.HALVES else _root_and_stats
    return norm(result, p)._replace(finish=_square_root_and_stats if p == 2 else general)


def norm(result: torch.dtype, p: float) -> Reducer:
    wide = states.accumulator(result)
    if p == 0:
        return reducers.plain_total(torch.bool, torch.int64)._replace(lift=_is_nonzero, reads_as=wide)
    if p == 1:
        return reducers.plain_total(wide, wide)._replace(lift=_magnitude)
    if math.isinf(p):
        return reducers.extremum(wide, largest=p > 0)._replace(lift=_magnitude)
    if p == 2:
        return Reducer(reducers.one_term, _absorb_squares, None, _square_root, (wide, wide), (0, 0), wide)
    p = math.copysign(max(abs(p), torch.finfo(wide).tiny), p)  # rounded to 0, it would count the zeros
    if result in dtypes.HALVES:
        steps = _by_logarithm, reducers.absorb_scaled, _logarithm_ratio, _coarse_root
        return Reducer(*steps, (wide, wide), (-math.inf, 0), wide, p)
    return Reducer(
        _by_term_size,
        reducers.absorb_scaled,
        _power_ratio,
        _root,
        (wide, wide),
        (-math.inf, 0),
        wide,
        p,
        costly=True,
    )
