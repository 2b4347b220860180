"""Reduces a list of tensors to one number. Tensors that are alike in dtype and layout share launches.

Addresses and layouts travel as kernel arguments. A table in device memory would need a copy from the host,
which a CUDA graph cannot capture safely.
"""

import collections
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import triton
import triton.language as tl

from triton_ops.iterator import Layout
from triton_ops.kernels import reduce_plan
from triton_ops.kernels.axis import Axis, make_axis
from triton_ops.kernels.launch import Launch, Stages, Stream, integer, pointer
from triton_ops.kernels.reduce import Recipe, Tile, reduce_piece
from triton_ops.kernels.reduce_tiling import Job
from triton_ops.kernels.reducers import Reducer

ARGUMENT_BYTES = 3840  # of the 4,096 that a kernel may take
MOST_TENSORS = 128
PROGRAMS_PER_PROCESSOR = 256
PIECE_TILES = 2  # at least: a program must first find its tensor


@triton.jit
def _find(program: tl.tensor, sources: tl.tuple, entries: tl.tuple) -> tl.tuple:
    """The last source and entry whose first program is not after this one."""
    if len(entries) == 1:
        return sources[0], entries[0]
    else:
        half: tl.constexpr = len(entries) // 2
        if program < entries[half][0]:
            found = _find(program, sources[:half], entries[:half])
        else:
            found = _find(program, sources[half:], entries[half:])
        return found


@triton.jit
def list_kernel(
    operands: tl.tuple,
    lift: tl.constexpr,
    absorb: tl.constexpr,
    rule: tl.constexpr,
    finish: tl.constexpr,
    recipe: Recipe,
    word: tl.tensor,
    index_type: tl.constexpr,
    lanes: Axis,
    tile: Tile,
    entries: tl.tuple,
    earlier_states: tl.tensor,
) -> None:
    """`operands` are the parts of the states, and then a source for each entry."""
    program = tl.program_id(0)
    source, entry = _find(program, operands[recipe.outputs :], entries)
    first, pieces, size, divisors, strides = entry
    reduce_piece(
        operands[: recipe.outputs] + (source,),  # noqa: RUF005 - Triton cannot unpack into a tuple
        lift,
        absorb,
        rule,
        finish,
        recipe,
        word,
        lanes,
        Axis(size, divisors, (strides,), 1),
        tile,
        tl.zeros((), index_type),
        (program - first).to(index_type),
        pieces,
        earlier_states + program,
    )


class _Member(NamedTuple):
    operand: int
    job: Job
    pieces: int


def _entry(first_program: int, member: _Member) -> tuple[Any, ...]:
    """Without constants, which would not survive the search."""
    line, bits = member.job.line, member.job.bits
    size, divisors, _, _ = make_axis(line, bits, [1])
    strides = tuple(integer(dim.strides[0], bits) for dim in line)
    return integer(first_program, 32), integer(member.pieces, 32), size, divisors, strides


def _capacity(job: Job) -> int:
    entry_bytes = 16 + 4 * len(job.line) * job.bits // 8 - job.bits // 4
    return min(MOST_TENSORS, 1 << (ARGUMENT_BYTES // entry_bytes).bit_length() - 1)


def _launch(members: Sequence[_Member], earlier_states: int) -> tuple[Launch, list[int]]:
    """Also the sources. Entries that no program reaches fill it up, so that one variant serves any count."""
    job = members[0].job
    entries, programs = [], 0
    for member in members:
        entries.append(_entry(programs, member))
        programs += member.pieces
    spare = _capacity(job) - len(members)
    args = (
        (*map(pointer, job.state), *[pointer(job.streams[-1].dtype)] * _capacity(job)),
        *reduce_plan.reducer_arguments(job),
        make_axis((), job.bits, [1] * len(job.streams)),
        _tile(job),
        (*entries, *[_entry(programs, members[0])] * spare),
        integer(earlier_states, 32),
    )
    sources = [member.operand for member in members] + [members[0].operand] * spare
    return Launch(list_kernel, programs, job.crew.warps, args, "list"), sources


def _tile(job: Job) -> Tile:
    """Without what would only tell tensors apart by their size."""
    return job.tile._replace(eviction="")


def plan(reducer: Reducer, streams: Sequence[Stream], processors: int) -> Stages:
    """`streams` are the 0-dim output, and then at least one input."""
    target, *sources = streams
    jobs = [
        reduce_plan.describe(
            reducer,
            range(rank := len(source.layout.shape)),
            [target._replace(layout=Layout((1,) * rank, (0,) * rank)), source],
        )
        for source in sources
    ]
    firsts = list(map(reduce_plan.to_states, jobs))
    span = max(PIECE_TILES, sum(job.tiles for job in firsts) // (PROGRAMS_PER_PROCESSOR * processors))
    groups = collections.defaultdict(list)
    for operand, job in enumerate(firsts, start=1):
        if len(job.line) == 1 and job.tile.run > 1:  # then neither size nor alignment asks for a launch more
            job = replace(job, streams=(*job.streams[:-1], job.streams[-1]._replace(aligned=False)))
        member = _Member(operand, job, reduce_plan.piece_count(job, -(-job.tiles // span)))
        groups[job.streams[-1].dtype, _tile(job), len(job.line), job.bits].append(member)

    parts = range(len(streams), len(streams) + len(reducer.state))
    steps, states = [], 0
    for members in groups.values():
        capacity = _capacity(members[0].job)
        for start in range(0, len(members), capacity):
            launch, picked = _launch(members[start : start + capacity], states)
            steps.append((launch, (*parts, *picked)))
            states += launch.programs
    steps.append((reduce_plan.launch(reduce_plan.from_states(jobs[0], states)), (0, *parts)))
    bits = max(job.bits for job in jobs)
    return Stages(tuple(steps), tuple((states, dtype) for dtype in reducer.state), f"list, {bits}-bit")
