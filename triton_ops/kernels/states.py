"""Operations on scan states: tuples of equally long one-dimensional tensors.

`combine(*earlier, *later)` is associative, but need not be commutative.
"""

import triton
import triton.language as tl

from triton_ops import _compat


@triton.jit
def take(state: tl.tuple, index: tl.tensor) -> tl.tuple:
    return [tl.gather(part, index, 0) for part in state]


@triton.jit
def choose(condition: tl.tensor, chosen: tl.tuple, otherwise: tl.tuple) -> tl.tuple:
    result: tl.tuple = ()
    for p in tl.static_range(len(chosen)):
        result += (tl.where(condition, chosen[p], otherwise[p]),)
    return result


@triton.jit
def scan(state: tl.tuple, combine: tl.constexpr, length: tl.constexpr, stride: tl.constexpr) -> tl.tuple:
    """Inclusive scans of the runs of `length` elements that are `stride` apart."""
    size: tl.constexpr = state[0].shape[0]
    if length == 1:
        return state
    elif _compat.INTERPRETING:  # its own scan calls Python for each element
        index = tl.arange(0, size)
        reach = 1
        while reach < length:
            reaches = index // stride % length >= reach
            earlier = take(state, tl.where(reaches, index - stride * reach, 0))
            state = choose(reaches, combine(*earlier, *state), state)
            reach *= 2
        return state
    elif stride == 1:
        rows = _compat.associative_scan(
            [tl.reshape(part, (size // length, length)) for part in state], 1, combine
        )
        return [tl.reshape(part, (size,)) for part in rows]
    else:
        columns = _compat.associative_scan([tl.reshape(part, (length, stride)) for part in state], 0, combine)
        return [tl.reshape(part, (size,)) for part in columns]
