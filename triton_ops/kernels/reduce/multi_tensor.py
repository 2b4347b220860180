"""Reduces a list of tensors to one number. Tensors that are alike in dtype and layout share a launch.

Programs find their tensor in a table. A kernel writes that table from its arguments, because a CUDA graph
cannot capture a copy from the host safely.
"""

import collections
import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import triton.language as tl

from triton_ops import iterator
from triton_ops._compat.language import jit
from triton_ops.iterator import Layout
from triton_ops.kernels.common.axis import Axis, make_axis
from triton_ops.kernels.reduce import plan as reduce_plan
from triton_ops.kernels.reduce.kernel import Config, Tile, reduce_chunk
from triton_ops.kernels.reduce.reducers import Reducer
from triton_ops.kernels.reduce.tiling import Problem
from triton_ops.runtime.grid import program_id
from triton_ops.runtime.launch import TRITON_TYPES, Launch, OperandSpec, Path, Stages, integer, pointer, wrap

# What one launch writes. A kernel's arguments may take 4,096 bytes.
ADDRESSES = 120
WORDS = 360
PROGRAMS_PER_SM = 64
LEAST_TILES = 4  # for one program, which must first find its tensor


@jit
def table_kernel(operands: tl.tuple, words: tl.tuple, addresses_at: tl.tensor, words_at: tl.tensor) -> None:
    """`operands` are the table, and then the tensors."""
    for i in tl.static_range(1, len(operands)):
        tl.store(operands[0] + addresses_at + (i - 1), operands[i].to(tl.int64))
    for i in tl.static_range(len(words)):
        tl.store(operands[0] + words_at + i, words[i])


class Group(NamedTuple):
    """A kernel argument: where in the table a launch finds its tensors."""

    dtype: Any  # known at compile time, as is the rank
    rank: Any
    count: Any
    addresses_at: Any
    entries_at: Any


def _entry(first_state: int, problem: Problem) -> list[int]:
    """A program for each state. The next entry's first state ends them."""
    sizes = [dim.size for dim in problem.line[:-1]]
    divisors = [
        wrap(n, problem.bits) for size in sizes for n in (size, *iterator.reciprocal(size, problem.bits))
    ]
    return [first_state, iterator.count(problem.line), *(dim.strides[0] for dim in problem.line), *divisors]


@jit
def list_kernel(
    operands: tl.tuple,
    lift: tl.constexpr,
    absorb: tl.constexpr,
    rule: tl.constexpr,
    finish: tl.constexpr,
    config: Config,
    word: tl.tensor,
    index_type: tl.constexpr,
    lanes: Axis,
    tile: Tile,
    group: Group,
) -> None:
    """`operands` are the parts of the states, and then the table."""
    table = operands[config.outputs]
    width: tl.constexpr = 4 * group.rank - 1
    entries = table + group.entries_at
    state = tl.load(entries) + program_id()
    low, high = group.count * 0, group.count
    while high - low > 1:
        middle = (low + high) // 2
        reached = tl.load(entries + middle * width) <= state
        low, high = tl.where(reached, middle, low), tl.where(reached, high, middle)

    entry = entries + low * width
    fields: tl.tuple = ()
    for f in tl.static_range(1, width):
        fields += (tl.load(entry + f).to(index_type),)
    divisors: tl.tuple = ()
    for f in tl.static_range(1 + group.rank, width - 1, 3):
        divisors += (fields[f : f + 3],)
    source = (tl.load(table + group.addresses_at + low).to(tl.pointer_type(group.dtype)),)
    first = tl.load(entry)
    reduce_chunk(
        operands[: config.outputs] + source,
        lift,
        absorb,
        rule,
        finish,
        config,
        word,
        lanes,
        Axis(fields[0], divisors, (fields[1 : 1 + group.rank],), 1),
        tile,
        tl.zeros((), index_type),
        (state - first).to(index_type),
        (tl.load(entry + width) - first).to(tl.int32),
        state,
    )


Steps = list[tuple[Launch, tuple[int, ...]]]


def _table_steps(table: int, sources: Sequence[int], words: Sequence[int], launches: int) -> Steps:
    """Padded, so that one variant serves every list. The words come after all the addresses."""
    padded_sources = itertools.chain(sources, itertools.repeat(sources[0]))
    padded_words = itertools.chain(words, itertools.repeat(0))
    steps: Steps = []
    for turn in range(launches):
        args = (
            (pointer(torch.int64), *[pointer(torch.uint8)] * ADDRESSES),
            tuple(integer(word, 64) for word in itertools.islice(padded_words, WORDS)),
            integer(turn * ADDRESSES, 32),
            integer(launches * ADDRESSES + turn * WORDS, 32),
        )
        picks = (table, *itertools.islice(padded_sources, ADDRESSES))
        steps.append((Launch(table_kernel, 1, 1, args, Path("table", 32)), picks))
    return steps


def _whole(reducer: Reducer, target: OperandSpec, source: OperandSpec) -> Problem:
    rank = len(source.layout.shape)
    problem = reduce_plan.problem_of(
        reducer, range(rank), [target._replace(layout=Layout((1,) * rank, (0,) * rank)), source]
    )
    if len(problem.line) == 1:  # peeled, so that neither its size nor its alignment asks for another launch
        problem = replace(problem, specs=(target, source._replace(aligned=False)))
    return problem


def plan(reducer: Reducer, specs: Sequence[OperandSpec], num_sms: int) -> Stages:
    """`specs` are the 0-dim output, and then at least one input."""
    wholes = [_whole(reducer, specs[0], source) for source in specs[1:]]
    problems = list(map(reduce_plan.to_states, wholes))
    span = max(LEAST_TILES, sum(problem.tiles for problem in problems) // (PROGRAMS_PER_SM * num_sms))
    groups = collections.defaultdict(list)
    for operand, problem in enumerate(problems, start=1):
        groups[
            problem.specs[-1].dtype, len(problem.line), problem.bits, problem.tile._replace(eviction="")
        ].append((operand, problem))

    sources: list[int] = []
    words: list[int] = []
    states, starts = 0, []
    for members in groups.values():
        starts.append((len(sources), len(words), states))
        for operand, problem in members:
            sources.append(operand)
            words += _entry(states, problem)
            states += reduce_plan.chunk_count(problem, -(-problem.tiles // span))
    words.append(states)

    *parts, table = range(len(specs), len(specs) + len(reducer.state) + 1)
    launches = max(-(-len(sources) // ADDRESSES), -(-len(words) // WORDS))
    steps = _table_steps(table, sources, words, launches)
    ends = [first_state for _, _, first_state in starts[1:]] + [states]
    for ((dtype, rank, bits, tile), members), (address, word, first_state), end in zip(
        groups.items(), starts, ends
    ):
        problem = members[0][1]
        places = len(members), address, launches * ADDRESSES + word
        args = (
            (*map(pointer, problem.state), pointer(torch.int64)),
            *reduce_plan.reducer_arguments(problem),
            make_axis((), bits, [1] * len(problem.specs)),
            tile,
            Group(TRITON_TYPES[dtype], rank, *(integer(place, 32) for place in places)),
        )
        steps.append(
            (
                Launch(
                    list_kernel,
                    end - first_state,
                    problem.block_config.warps,
                    args,
                    Path("list", problem.bits),
                ),
                (*parts, table),
            )
        )
    steps.append((reduce_plan.launch(reduce_plan.from_states(wholes[0], states)), (0, *parts)))
    temporaries = (
        *((states, dtype) for dtype in reducer.state),
        (launches * (ADDRESSES + WORDS), torch.int64),
    )
    return Stages(tuple(steps), temporaries, Path("list", max(problem.bits for problem in problems)))
