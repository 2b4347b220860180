"""An activation of a gate times another value, and its gradients, in range wherever the result is.

Each activation is its input times a *share* from 0 to 1. Far below 0, that and the slope come as a
factor times the fourth power of a *root*, because the product with large values may still fit.
"""

import triton.language as tl

from triton_ops._compat.language import jit
from triton_ops.kernels.math import erf, in_range, intrinsics


@jit
def _decay(t: tl.tensor, negative: tl.tensor, half_result: tl.constexpr) -> tl.tuple:
    """exp(-t): as a factor and a root if the gate is `negative`, and as a term to add to 1."""
    if half_result:  # it has the digits to take the root anywhere
        root = intrinsics.quick_exp2(t * -0.36067376022224085)
        return tl.full(t.shape, 1, t.dtype), tl.where(negative, root, 1), (root * root) * (root * root)
    else:
        far = negative & (t > 60)
        e = intrinsics.exp(tl.where(far, t * -0.25, -t))
        return tl.where(far, 1, e), tl.where(far, e, 1), tl.where(far, 0, e)


@jit
def _parts(x: tl.tensor, activation: tl.constexpr, half_result: tl.constexpr) -> tl.tuple:
    """The factors of the share and of the slope, and their root. The slopes at x and -x add up to 1."""
    a, negative = tl.abs(x), x < 0
    near = intrinsics.smaller(a, tl.zeros_like(a) + 70)  # beyond it no product has room for a gelu's slope
    if activation == "gelu":
        factor, root, term = _decay(a * a * 0.5, negative, half_result)
        tail = erf.scaled_tail(a, half_result)
        share = tl.where(negative, factor * tail, 1 - term * tail)
        slope = tail - near * tl.full((), 0.3989422804014327, a.dtype)
    else:
        t, change = a, a
        if activation == "gelu_tanh":
            linear, cubic = (
                tl.full((), 1.5957691216057308, a.dtype),
                tl.full((), 0.07135481627260025, a.dtype),
            )
            t, change = a * (linear + cubic * (a * a)), near * (linear + 3 * cubic * (near * near))
        factor, root, term = _decay(t, negative, half_result)
        inverse = intrinsics.quick_reciprocal(1 + term) if half_result else intrinsics.reciprocal(1 + term)
        share, slope = tl.where(negative, factor, 1) * inverse, inverse * (1 - change * inverse)
    return share, tl.where(negative, factor * slope, 1 - term * slope), root


@jit
def _product(a: tl.tensor, b: tl.tensor, factor: tl.tensor, root: tl.tensor) -> tl.tensor:
    fits = in_range.is_finite(a * b)
    return (tl.where(fits, a * b, a) * root * root) * (tl.where(fits, 1, b) * (factor * root) * root)


@jit
def _activated(
    x: tl.tensor, b: tl.tensor, share: tl.tensor, root: tl.tensor, half_result: tl.constexpr
) -> tl.tensor:
    if half_result:  # a half has digits to spare where these are subnormal
        return (x * share * (root * root)) * (b * (root * root))
    else:
        return _product(x, b, share, root)


@jit
def times_activation(
    gate: tl.tensor, up: tl.tensor, activation: tl.constexpr, half_result: tl.constexpr
) -> tl.tensor:
    share, _, root = _parts(gate, activation, half_result)
    return _activated(gate, up, share, root, half_result)


@jit
def gradients(
    g: tl.tensor, gate: tl.tensor, up: tl.tensor, activation: tl.constexpr, half_result: tl.constexpr
) -> tl.tuple:
    share, slope, root = _parts(gate, activation, half_result)
    return _product(g, up, slope, root), _activated(gate, g, share, root, half_result)
