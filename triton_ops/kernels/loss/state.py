"""What one pass over a lane's logits leaves, and the probabilities that follow from it.

The loss is ``-sum(a * log_softmax(x))``. The target's term is kept apart from the *others*, so that neither
the loss nor the gradient cancels as its probability nears 1. A state has these parts, of which the *stats*
keep as many leading ones as the gradient needs:

    peak         the largest of the other logits
    total        the sum of their exp(x - peak)
    own          the target's logit, or -inf if the line has none
    coefficient  the target's a
    mass         the sum of the others' a
    gap          half the sum of their a * (peak - x): whole, it could overflow
"""

import triton.language as tl

from triton_ops._compat.language import jit
from triton_ops.kernels.common import states
from triton_ops.kernels.math import intrinsics
from triton_ops.kernels.math.in_range import shift_of

PLAIN_PARTS, WEIGHTED_PARTS, DENSE_PARTS, ALL_PARTS = 3, 4, 5, 6


@jit
def _term(x: tl.tensor) -> tl.tensor:
    return intrinsics.quick_exp2(x * tl.full((), 1.4426950408889634, x.dtype))


@jit
def absorb(state: tl.tuple, block: tl.tuple, of_states: tl.constexpr = False) -> tl.tuple:
    """Each row of `block` into `state`. Both are the peak and the total, and perhaps the mass and the gap.

    A block is `of_states`, or else of single elements, which have their logits in the place of gaps.
    """
    local: tl.constexpr = not of_states  # a thread reads a slot's elements, but a lane's slots cross threads
    peak = tl.maximum(state[0], tl.max(block[0], 1))  # a NaN reaches the total all the same
    shift = shift_of(peak)
    total = state[1] * _term(state[0] - shift) + states.total(
        block[1] * _term(block[0] - shift[:, None]), local
    )
    if len(state) == 2:
        return peak, total
    else:
        if of_states:
            gaps = block[3] + block[2] * (shift[:, None] * 0.5 - shift_of(block[0]) * 0.5)
        else:
            gaps = block[2] * (shift[:, None] * 0.5 - block[3] * 0.5)
        gap = state[3] + state[2] * (shift * 0.5 - shift_of(state[0]) * 0.5) + states.total(gaps, local)
        return peak, total, state[2] + states.total(block[2], local), gap


@jit
def shares(peak: tl.tensor, total: tl.tensor, own: tl.tensor) -> tl.tuple:
    """The largest logit of all, and relative to its term, the others' and the target's."""
    top = intrinsics.larger(peak, own)
    lesser = intrinsics.exp(intrinsics.smaller(peak, own) - top)
    one = 1 + (top - top)  # as in eager, an infinite top leaves nothing defined
    return top, total * tl.where(own > peak, lesser, one), tl.where(own > peak, one, lesser)
