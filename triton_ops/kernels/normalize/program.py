"""The normalizer that runs a program: pointwise steps and reductions, on a growing list of values.

All of a program is known at compile time.
"""

from typing import Any, NamedTuple

import triton.language as tl

from triton_ops._compat.language import jit
from triton_ops.kernels.common import states
from triton_ops.kernels.common.conversion import convert, from_bits
from triton_ops.kernels.normalize.args import Config, Roles
from triton_ops.kernels.normalize.layer_norm import inverse_of
from triton_ops.kernels.normalize.normalizer import Normalizer, row_sums
from triton_ops.kernels.pointwise.expression import apply_step


class Instruction(NamedTuple):
    op: Any  # "step", "constant", "length", "inverse_length", "sum" or "amax"
    detail: Any  # the `Step`, the bits of the constant, or the values that are each reduced
    varies: Any  # whether a step's result has an element for each position, or one for the lane


class Program(NamedTuple):
    before: Any  # instructions on the inputs
    state: Any  # the values of those that are the state
    after: Any  # instructions on the inputs and the state
    results: Any  # the values of those that are each kind of output
    stats: Any
    sums: Any


@jit
def _sums(parts: tl.tuple) -> tl.tuple:
    found: tl.tuple = ()
    for first in tl.static_range(0, len(parts), 4):
        some: tl.tuple = ()
        for k in tl.static_range(first, min(first + 4, len(parts))):
            some += (parts[k],)
        sums = row_sums(some)
        for k in tl.static_range(len(some)):
            found += (sums[k],)
    return found


@jit
def _maxima(parts: tl.tuple) -> tl.tuple:
    """`tl.max` would lose a NaN."""
    return [states.fold((part,), states.greater, False)[0] for part in parts]


@jit
def _reduced(instruction: Instruction, values: tl.tuple, exists: tl.tensor, config: Config) -> tl.tuple:
    parts: tl.tuple = ()
    for k in tl.static_range(len(instruction.detail)):
        part = tl.broadcast_to(convert(values[instruction.detail[k]], config.wide), values[0].shape)
        parts += (tl.where(exists, part, 0 if instruction.op == "sum" else float("-inf")),)
    if instruction.op == "sum":
        return _sums(parts)
    else:
        return _maxima(parts)


@jit
def _execute(
    instruction: Instruction, values: tl.tuple, exists: tl.tensor, length: tl.tensor, config: Config
) -> tl.tuple:
    if instruction.op == "step":
        shape: tl.constexpr = values[0].shape if instruction.varies else (values[0].shape[0], 1)
        return apply_step(instruction.detail, values, shape)
    elif instruction.op == "constant":
        return (from_bits(tl.full((), instruction.detail, tl.int64), tl.float64).to(config.wide),)
    elif instruction.op == "length":
        return (length,)
    elif instruction.op == "inverse_length":
        return (inverse_of(length),)
    else:
        return [each[:, None] for each in _reduced(instruction, values, exists, config)]


@jit
def _run(code: tl.tuple, values: tl.tuple, exists: tl.tensor, length: tl.tensor, config: Config) -> tl.tuple:
    count: tl.constexpr = code.__len__()  # Triton's `len` fails on a nested str or None
    for k in tl.static_range(count):
        found = _execute(code[k], values, exists, length, config)
        for j in tl.static_range(len(found)):
            values += (found[j],)
    return values


@jit
def _picked(values: tl.tuple, picks: tl.tuple, by_lane: tl.constexpr, config: Config) -> tl.tuple:
    width: tl.constexpr = values[0].shape[0]
    found: tl.tuple = ()
    for k in tl.static_range(len(picks)):
        value = convert(values[picks[k]], config.wide)
        if by_lane:  # after a reshape, Triton would give each thread a copy of the whole tile
            found += (tl.sum(tl.broadcast_to(value, (width, 1)), 1),)
        else:
            found += (tl.broadcast_to(value, values[0].shape),)
    return found


@jit
def _summarize(
    inputs: tl.tuple, exists: tl.tensor, count: tl.tensor, length: tl.tensor, roles: Roles, config: Config
) -> tl.tuple:
    if len(config.options.state) == 0:  # the kernel needs one
        return (tl.zeros((inputs[0].shape[0],), config.wide),)
    else:
        values = _run(config.options.before, inputs, exists, length, config)
        return _picked(values, config.options.state, True, config)


@jit
def _merge_sums(parts: tl.tuple, counts: tl.tensor, count: tl.tensor) -> tl.tuple:
    return _sums(parts)


@jit
def _merge_maxima(parts: tl.tuple, counts: tl.tensor, count: tl.tensor) -> tl.tuple:
    return _maxima([tl.where(counts > 0, part, float("-inf")) for part in parts])


@jit
def _emit(
    inputs: tl.tuple, state: tl.tuple, count: tl.tensor, length: tl.tensor, roles: Roles, config: Config
) -> tl.tuple:
    values = inputs
    for k in tl.static_range(len(config.options.state)):
        values += (state[k][:, None],)
    values = _run(config.options.after, values, None, length, config)
    stats = _picked(values, config.options.stats, True, config)
    stats += _picked(values, config.options.sums, False, config)
    return _picked(values, config.options.results, False, config), stats


def normalizer(program: Program, takes_maxima: bool) -> Normalizer:
    """Its number is the line's length. If a line may be split, the state must be one kind of reduction."""
    merge = _merge_maxima if takes_maxima else _merge_sums
    return Normalizer(_summarize, merge, _emit, max(1, len(program.state)), program)
