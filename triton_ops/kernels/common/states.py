"""Operations on the states of scans and reductions: tuples of tensors of one shape.

`combine(*earlier, *later)` is associative, but need not be commutative.
"""

import math
from typing import Any

import torch
import triton.language as tl

from triton_ops._compat import language
from triton_ops._compat.language import jit
from triton_ops.kernels.math import intrinsics

POSITION: Any = "position"
"""In place of a dtype: as wide as the kernel's indices."""


def accumulator(dtype: torch.dtype) -> torch.dtype:
    """Narrower integers wrap around in int32 to the low bits that int64 would give."""
    if dtype.itemsize == 8:
        return dtype
    return torch.float32 if dtype.is_floating_point else torch.int32


def worst_value(dtype: torch.dtype, largest: bool) -> float:
    """The identity of a maximum, or of a minimum."""
    if dtype.is_floating_point:
        return -math.inf if largest else math.inf
    return torch.iinfo(dtype).min if largest else torch.iinfo(dtype).max


@jit
def add(a: tl.tensor, b: tl.tensor) -> tl.tuple:
    return (a + b,)


@jit
def add_pairs(a: tl.tensor, b: tl.tensor, c: tl.tensor, d: tl.tensor) -> tl.tuple:
    return a + c, b + d


@jit
def multiply(a: tl.tensor, b: tl.tensor) -> tl.tuple:
    return (a * b,)


@jit
def greater(a: tl.tensor, b: tl.tensor) -> tl.tuple:
    if a.dtype == tl.float64:  # no instruction passes a NaN on, and the compiler's stand-in takes twenty
        return (tl.where((a > b) | (a != a), a, b),)
    else:
        return (tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL),)


@jit
def lesser(a: tl.tensor, b: tl.tensor) -> tl.tuple:
    if a.dtype == tl.float64:
        return (tl.where((a < b) | (a != a), a, b),)
    else:
        return (tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL),)


@jit
def filled(size: tl.constexpr, values: tl.tuple, types: tl.tuple) -> tl.tuple:
    state: tl.tuple = ()
    for p in tl.static_range(len(types)):
        state += (tl.full((size,), values[p], types[p]),)
    return state


@jit
def take(state: tl.tuple, index: tl.tensor) -> tl.tuple:
    return [tl.gather(part, index, 0) for part in state]


@jit
def choose(condition: tl.tensor, chosen: tl.tuple, otherwise: tl.tuple) -> tl.tuple:
    result: tl.tuple = ()
    for p in tl.static_range(len(chosen)):
        result += (tl.where(condition, chosen[p], otherwise[p]),)
    return result


@jit
def scan(state: tl.tuple, combine: tl.constexpr, length: tl.constexpr, stride: tl.constexpr) -> tl.tuple:
    """Inclusive scans of the runs of `length` elements that are `stride` apart."""
    size: tl.constexpr = state[0].shape[0]
    if length == 1:
        return state
    elif language.INTERPRETING:  # its own scan calls Python for each element
        index = tl.arange(0, size)
        reach = 1
        while reach < length:
            reaches = index // stride % length >= reach
            earlier = take(state, tl.where(reaches, index - stride * reach, 0))
            state = choose(reaches, combine(*earlier, *state), state)
            reach *= 2
        return state
    elif stride == 1:
        rows = language.associative_scan(
            [tl.reshape(part, (size // length, length)) for part in state], 1, combine
        )
        return [tl.reshape(part, (size,)) for part in rows]
    else:
        columns = language.associative_scan(
            [tl.reshape(part, (length, stride)) for part in state], 0, combine
        )
        return [tl.reshape(part, (size,)) for part in columns]


@jit
def halve(state: tl.tuple, combine: tl.constexpr) -> tl.tuple:
    """Joins the neighbours in each row."""
    evens: tl.tuple = ()
    odds: tl.tuple = ()
    for p in tl.static_range(len(state)):
        even, odd = tl.split(tl.reshape(state[p], (state[p].shape[0], state[p].shape[1] // 2, 2)))
        evens += (even,)
        odds += (odd,)
    return combine(*evens, *odds)


@jit
def fold(state: tl.tuple, combine: tl.constexpr, local: tl.constexpr) -> tl.tuple:
    """One state for each row. `combine` must be commutative. With `local`, one thread holds a row."""
    if local or language.INTERPRETING:  # Triton would go element by element: less accurate, or slow
        for _ in tl.static_range(16):
            if state[0].shape[1] > 1:
                state = halve(state, combine)
        return [tl.reshape(part, (part.shape[0],)) for part in state]
    else:
        return language.reduce(state, 1, combine)


@jit
def total(terms: tl.tensor, local: tl.constexpr) -> tl.tensor:
    """Of each row of floats. A product fused into a shuffle would give each thread a total of its own."""
    return fold((terms if local else intrinsics.product(terms, 1.0),), add, local)[0]
