"""What an op tells the family's kernel: functions of a tile's inputs and its lanes' states.

- ``prepare(inputs, number, roles, config)`` gives the inputs that all the others see.
- ``summarize(inputs, exists, count, number, roles, config)`` gives each lane's state for one tile.
- ``merge(states, counts, count)`` joins each row of states, which stand for so many elements, perhaps none.
- ``emit(inputs, state, count, number, roles, config)`` gives the result, or a tuple of them, and the stats.
- ``weigh(first, inputs, roles, config)`` gives the terms of the weights' gradients, in proportion to `first`.
  Without it, they follow the stats of `emit`.
- ``fits(inputs, state, number, roles)`` says, in a column, which lanes the first try gets right.
  The `second_try` has a stricter one, and redoes the others.

`inputs` are the streamed ones, the given ones, and then any weight and bias. Terms of a merge are rounded
before they are summed: a product fused into a shuffle would give each thread a total of its own.
"""

from typing import Any, NamedTuple

import triton.language as tl

from triton_ops._compat import language
from triton_ops._compat.language import jit
from triton_ops.kernels.common import states


class Registers(NamedTuple):
    """Limits for a thread, where the compiler's own choice would let fewer programs run at once."""

    rows: int | None = None
    columns: int | None = None
    split: int | None = None


STAGED_PARTS = 4


class Staging(NamedTuple):
    """The rules for `staged/kernel.py`. Its states have four parts, and hold any value in range.

    - ``start(inputs)`` gives running values, one of each for each element of a slab.
    - ``absorb(running, inputs, exists, share)`` adds a slab. `share` is 1 over the number of slabs so far.
    - ``close(running, counts, inputs, number, local)`` gives each lane's state, and whether that is right.
    - ``summarize`` gives a slab's state by any means, for the lanes where it is not.
    - ``weighted(state, weight)`` is the state of inputs that are multiplied by a weight.
    - ``merge(states)`` joins each row of states. One of zeros stands for no elements.
    - ``sums(state)`` gives the gradients of the weight and the bias.
    - ``emit`` is as a normalizer's. It gets no state if the statistics are given.
    """

    start: Any
    absorb: Any
    close: Any
    summarize: Any
    merge: Any
    emit: Any
    weighted: Any = None
    sums: Any = None
    parts: int = STAGED_PARTS


class Normalizer(NamedTuple):
    summarize: Any
    merge: Any
    emit: Any
    parts: int = 0  # of a state on the workspace
    options: Any = None  # a named tuple of constants
    padding: float = 0  # what the first streamed input reads as outside the tensor
    weigh: Any = None
    registers: Registers = Registers()
    fits: Any = None
    second_try: "Normalizer | None" = None
    prepare: Any = None
    staging: Staging | None = None
    costly: bool = False  # its steps take many registers
    contracts: bool = True  # as in `Launch`
    late: int = 0  # so many of the last streamed inputs, which only `emit` needs, are read just before it
    held: int = 0  # how many tiles stay in registers, if not one for each streamed input
    rereads: int = 0  # how many streamed inputs `summarize` needs, if it is cheap enough for a walk


@jit
def _add_fours(
    a: tl.tensor,
    b: tl.tensor,
    c: tl.tensor,
    d: tl.tensor,
    e: tl.tensor,
    f: tl.tensor,
    g: tl.tensor,
    h: tl.tensor,
) -> tl.tuple:
    return a + e, b + f, c + g, d + h


@jit
def _add_threes(
    a: tl.tensor, b: tl.tensor, c: tl.tensor, d: tl.tensor, e: tl.tensor, f: tl.tensor
) -> tl.tuple:
    return a + d, b + e, c + f


@jit
def row_sums(parts: tl.tuple, local: tl.constexpr = False) -> tl.tuple:
    """Of up to four tiles. Their shuffles and barriers are shared. With `local`, one thread takes a row."""
    if local:
        return [states.total(part, True) for part in parts]
    elif language.INTERPRETING or len(parts) == 1:
        return [tl.sum(part, 1) for part in parts]
    elif len(parts) == 2:
        return language.reduce(parts, 1, states.add_pairs)
    elif len(parts) == 3:
        return language.reduce(parts, 1, _add_threes)
    else:
        return language.reduce(parts, 1, _add_fours)


@jit
def merge_sums(parts: tl.tuple, counts: tl.tensor, count: tl.tensor) -> tl.tuple:
    return row_sums(parts)
