"""Rotates pairs of elements. Each element has a cosine and a sine of its own.

A `transposed` rotation is the gradient's: each element goes to its partner by its own sine.
"""

import triton.language as tl

from triton_ops._compat.language import jit
from triton_ops.kernels.math import in_range, intrinsics


@jit
def _combined(x: tl.tensor, cos: tl.tensor, partner: tl.tensor, sin: tl.tensor) -> tl.tensor:
    small = intrinsics.fma(in_range.shrunk(x), cos, in_range.shrunk(partner) * sin)
    return in_range.either_sum(intrinsics.fma(x, cos, partner * sin), small)


@jit
def apart(
    x: tl.tensor,
    y: tl.tensor,
    cos_x: tl.tensor,
    cos_y: tl.tensor,
    sin_x: tl.tensor,
    sin_y: tl.tensor,
    transposed: tl.constexpr,
) -> tl.tuple:
    """Of a block of the pairs' first elements, and one of their second."""
    if transposed:
        sin_x, sin_y = -sin_y, -sin_x
    return _combined(x, cos_x, y, -sin_x), _combined(y, cos_y, x, sin_y)


@jit
def _dealt(block: tl.tensor) -> tl.tuple:
    return tl.split(tl.reshape(block, (block.shape[0] // 2, 2)))


@jit
def side_by_side(x: tl.tensor, cos: tl.tensor, sin: tl.tensor, transposed: tl.constexpr) -> tl.tensor:
    """Of a flat block of whole pairs, which can be read in vectors."""
    first, second = apart(*_dealt(x), *_dealt(cos), *_dealt(sin), transposed)
    return tl.reshape(tl.join(first, second), x.shape)
