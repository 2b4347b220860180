"""What a pointwise kernel computes: scalar functions of the inputs and of each other's results.

All of a program is known at compile time.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton.language as tl

from triton_ops._compat.language import jit
from triton_ops.kernels.common.conversion import convert
from triton_ops.runtime.launch import TRITON_TYPES


class Step(NamedTuple):
    function: Any
    picks: Any  # its arguments, among the inputs and then the results of the steps before
    rounded: Any  # the type to which each is rounded first
    types: Any  # the type in which the function takes each
    options: Any  # passed after them
    takes_scalars: Any  # whether numbers stay scalars, on which the function can branch
    returns: Any = ()  # for a user's function: the types that its results are bound for


class Expression(NamedTuple):
    steps: Any
    results: Any  # for each output, a value as `picks` count them
    types: Any  # for each output, the type to which that value is rounded first
    divides: Any = False  # whether to assert that the first step's second input is not 0


def triton_types(dtypes: Sequence[torch.dtype]) -> tuple[Any, ...]:
    return tuple(TRITON_TYPES[dtype] for dtype in dtypes)


def copying(dtype: torch.dtype, count: int = 1) -> Expression:
    """Each output is its input."""
    return Expression((), tuple(range(count)), triton_types([dtype] * count))


@jit
def _checked(results: tl.tuple, types: tl.tuple) -> tl.tuple:
    tl.static_assert(
        len(results) == len(types), "the function returns another number of values than it has `outputs`"
    )
    checked: tl.tuple = ()
    for k in tl.static_range(len(results)):
        result = results[k]  # a constant becomes a tensor
        tl.static_assert(
            types[k].is_floating() or not result.dtype.is_floating(),
            'the function returns a float for an integer output: cast it, or pass promotion="float"',
        )
        checked += (result,)
    return checked


@jit
def apply_step(step: Step, values: tl.tuple, shape: tl.constexpr) -> tl.tuple:
    arguments: tl.tuple = ()
    for i in tl.static_range(len(step.picks)):
        argument = convert(convert(values[step.picks[i]], step.rounded[i]), step.types[i])
        if not step.takes_scalars:
            argument = tl.broadcast_to(argument, shape)
        arguments += (argument,)
    returned = step.function(*arguments, *step.options)
    if hasattr(returned, "__len__"):  # a tuple, compiled or interpreted
        results = returned
    else:
        results = (returned,)
    if len(step.returns) > 0:
        results = _checked(results, step.returns)
    return results


@jit
def run(expression: Expression, inputs: tl.tuple, shape: tl.constexpr) -> tl.tuple:
    """An input is a scalar, or a block of this shape, as each result is."""
    values = inputs
    if expression.divides:  # from a division the compiler would conclude that `check` cannot fail
        divisor = convert(inputs[1], expression.steps[0].types[1])
        values = inputs[0], tl.where(divisor == 0, 1, divisor).to(divisor.dtype)
    count: tl.constexpr = expression.steps.__len__()  # Triton's `len` fails on a nested str or None
    for s in tl.static_range(count):
        values += apply_step(expression.steps[s], values, shape)
    results: tl.tuple = ()
    for k in tl.static_range(len(expression.results)):
        results += (tl.broadcast_to(convert(values[expression.results[k]], expression.types[k]), shape),)
    return results


@jit
def check(expression: Expression, inputs: tl.tuple, mask: tl.tensor) -> None:
    """To come after the stores, because it holds a barrier."""
    if expression.divides:
        usable = convert(inputs[1], expression.steps[0].types[1]) != 0
        tl.device_assert(usable if mask is None else usable | ~mask, "triton_ops: ZeroDivisionError")
