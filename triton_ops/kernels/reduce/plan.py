"""Plans a reduction: one launch, or one that reduces chunks of the line and one that joins their states.

The chunks and their order follow from the layout alone, so results repeat to the bit.
"""

import itertools
import math
import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from triton_ops import iterator
from triton_ops.iterator import Dim, Layout, count
from triton_ops.kernels.common.axis import index_bits, make_axis
from triton_ops.kernels.common.states import POSITION
from triton_ops.kernels.common.tiling import SHORT_LINE, in_blocks, move_inward, rows_to_fill
from triton_ops.kernels.reduce import tiling as reduce_tiling
from triton_ops.kernels.reduce.kernel import Config, reduce_kernel
from triton_ops.kernels.reduce.reducers import Reducer
from triton_ops.kernels.reduce.tiling import LINE_BYTES, Problem
from triton_ops.runtime.launch import (
    TRITON_TYPES,
    VECTOR_BYTES,
    WARP,
    Launch,
    OperandSpec,
    Path,
    Stages,
    integer,
    pointer,
)
from triton_ops.sizes import cdiv, double_bits

UNSPLIT_TILES = 8  # up to this many take less time than a second launch
LONGEST_WHOLE_ROW = 1 << 15  # the same as a length, where the number of rows must have no say
MOST_TILES = 64  # for one program, which bounds the rounding errors that a running sum collects
CHAINS_PER_SM = 4  # with this many, one program for each chain keeps the GPU full
# Short programs share the bandwidth best. Across the lanes they would leave too many states to read.
ROW_PROGRAMS_PER_SM = 62
COLUMN_PROGRAMS_PER_SM = 4
SHORTEST_LINE = 4  # whose input costs less to scatter than its outputs
SCRATCH_PERCENT = 1  # of the input, for the states of many chunks
LEAST_FOLDED_LINE = 128  # so that the states weigh little beside the input


def plan(
    reducer: Reducer, dims: Sequence[int], specs: Sequence[OperandSpec], num_sms: int
) -> Launch | Stages:
    """`specs` are the outputs, which are not empty and have size 1 along `dims`, and then the input."""
    problem = problem_of(reducer, dims, specs)
    if _rounds_along_rows(problem, dims):
        (size, (step,)), *_ = problem.line
        as_in_a_batch = Dim(1, (*[1] * problem.outputs, size * step))  # which spares a variant
        problem = replace(problem, ignores_batch=True, lanes=problem.lanes or (as_in_a_batch,))
        is_whole = count(problem.line) <= LONGEST_WHOLE_ROW
    else:
        is_whole = problem.tiles <= (
            MOST_TILES if problem.chains >= CHAINS_PER_SM * num_sms else UNSPLIT_TILES
        )
    if is_whole:
        return launch(problem)
    problem = _folded(problem)
    first = to_states(problem)
    programs = (COLUMN_PROGRAMS_PER_SM if problem.column_major else ROW_PROGRAMS_PER_SM) * num_sms
    if problem.reads_single_columns:  # each program then has fewer bytes in flight
        programs *= 2
    chunks = chunk_count(
        first, wanted=programs if problem.ignores_batch else max(1, programs // first.chains)
    )
    outputs, parts = range(problem.outputs), range(len(specs), len(specs) + first.outputs)
    return Stages(
        (
            (launch(first, chunks), (*parts, problem.outputs)),
            (launch(from_states(problem, chunks)), (*outputs, *parts)),
        ),
        tuple((chunks * count(problem.lanes), dtype) for dtype in problem.state),
        Path(f"split {_path(problem).strategy}", problem.bits),
    )


def _rounds_along_rows(problem: Problem, dims: Sequence[int]) -> bool:
    state, rank = problem.reducer.state, len(problem.specs[-1].layout.shape)
    takes_last_dims = rank - 1 in dims and (len(dims) < rank or rank == 1)
    rounds = POSITION not in state and state[0].is_floating_point
    return rounds and takes_last_dims and len(problem.line) == 1 and not problem.column_major


def problem_of(reducer: Reducer, dims: Sequence[int], specs: Sequence[OperandSpec]) -> Problem:
    *targets, source = specs
    shape, itemsize = source.layout.shape, source.dtype.itemsize
    # Positions count in logical order, so the walk is free to follow the memory.
    reduced = tuple(shape[dim] for dim in dims)
    positions = [iterator.contiguous_strides(reduced)] if POSITION in reducer.state else []
    along = map(Dim, reduced, zip([source.layout.strides[dim] for dim in dims], *positions))
    line = iterator.coalesce(sorted(along, key=lambda dim: (dim.strides[0] == 0, dim.strides)))
    if not line or 0 in reduced:
        line = (Dim(int(0 not in reduced), (0,) * (1 + len(positions))),)

    kept = targets[0].layout.shape
    layouts = (*(target.layout for target in targets), Layout(kept, source.layout.strides))
    long_rows = line[0].strides[0] == 1 and line[0].size * itemsize >= LINE_BYTES
    writes_most = count(line) <= max(
        SHORTEST_LINE, sum(target.dtype.itemsize for target in targets) // itemsize
    )
    lanes = iterator.split(kept, layouts, (), lead=0 if long_rows or writes_most else len(targets))[1]
    if not long_rows:
        reorder = in_blocks if count(line) <= SHORT_LINE else move_inward
        lanes = reorder(lanes, len(targets) if writes_most else 0)
    whole = (*lanes, *(Dim(dim.size, (0,) * len(targets) + dim.strides[:1]) for dim in line))
    bits = index_bits(whole, overhang=math.prod(reduce_tiling.FIRST_OF_ROWS) * WARP)
    return Problem(reducer, tuple(specs), len(targets), lanes, line, bits)


def _folded(problem: Problem) -> Problem:
    """With the line's nearest elements among the lanes, where those then fill whole cache lines.

    The outputs do not move along that dim, and the last launch joins it.
    """
    if not problem.lanes or problem.ignores_batch or POSITION in problem.reducer.state:
        return problem
    (size, (step,)), *rest = problem.line
    (width, (*_, between)), bytes_each, fold = problem.lanes[0], problem.itemsize, 1
    if (between, step) == (1, width):  # a few channels, pixel by pixel
        fold = rows_to_fill(LINE_BYTES, width * bytes_each, size, count(problem.line) // LEAST_FOLDED_LINE)
    elif (between, step) == (size, 1) and size * bytes_each % VECTOR_BYTES:  # small planes
        fold = size if count(rest) >= LEAST_FOLDED_LINE // 2 and size <= reduce_tiling.LONG_TILE else 1
    if fold == 1:
        return problem
    lanes = list(problem.lanes)
    lanes.insert(int(between == 1), Dim(fold, (*[0] * problem.outputs, step)))
    line = iterator.coalesce([problem.line[0].split(fold)[1], *rest])
    return replace(problem, lanes=tuple(lanes), line=line)


def chunk_count(problem: Problem, wanted: int) -> int:
    """`wanted`, unless they would be too long: then so many that the last ones to run weigh little."""
    if problem.tiles <= wanted * MOST_TILES:
        return min(wanted, problem.tiles)
    state_bytes = sum(part.itemsize for part in problem.state)
    affordable = count(problem.line) * problem.itemsize * SCRATCH_PERCENT // (100 * state_bytes)
    return max(cdiv(problem.tiles, MOST_TILES), min(cdiv(problem.tiles, MOST_TILES // 4), affordable))


def _state_streams(problem: Problem) -> tuple[OperandSpec, ...]:
    return tuple(OperandSpec(iterator.SCALAR, dtype, dtype, aligned=True) for dtype in problem.state)


def _lanes_with_states(problem: Problem) -> list[tuple[Dim, tuple[int, ...]]]:
    """Each dim of the lanes, and the strides of states that lie in the order of the walk."""
    strides = itertools.accumulate((dim.size for dim in problem.lanes), operator.mul, initial=1)
    return [(dim, (stride,) * len(problem.state)) for dim, stride in zip(problem.lanes, strides)]


def to_states(problem: Problem) -> Problem:
    """The first launch of a split reduction."""
    lanes = tuple(Dim(dim.size, (*own, dim.strides[-1])) for dim, own in _lanes_with_states(problem))
    return replace(
        problem,
        reducer=problem.reducer._replace(finish=None),
        specs=(*_state_streams(problem), problem.specs[-1]),
        outputs=len(problem.state),
        lanes=iterator.coalesce(lanes) if lanes[1:] else lanes,
    )


def from_states(problem: Problem, chunks: int) -> Problem:
    """The last launch of a split reduction."""
    lanes, line = [], []
    for dim, own in _lanes_with_states(problem):
        if dim.strides[0]:
            lanes.append(Dim(dim.size, (*dim.strides[: problem.outputs], *own)))
        else:
            line.append(Dim(dim.size, own))
    line.append(Dim(chunks, (count(problem.lanes),) * len(problem.state)))
    return replace(
        problem,
        reducer=problem.reducer._replace(lift=None, reads_as=problem.state[0]),
        specs=(*problem.specs[: problem.outputs], *_state_streams(problem)),
        lanes=iterator.coalesce(lanes),
        line=iterator.coalesce(line) if line[1:] else tuple(line),
    )


def reducer_arguments(problem: Problem) -> tuple[Any, ...]:
    reducer, last = problem.reducer, torch.iinfo(problem.index_type).max
    config = Config(
        problem.outputs,
        TRITON_TYPES[reducer.reads_as],
        tuple(TRITON_TYPES[part] for part in problem.state),
        tuple(last if part is POSITION else part for part in reducer.identity),
    )
    word = integer(double_bits(reducer.number), 64)
    return (
        reducer.lift,
        reducer.absorb,
        reducer.rule,
        reducer.finish,
        config,
        word,
        TRITON_TYPES[problem.index_type],
    )


def _path(problem: Problem) -> Path:
    return Path("columns" if problem.column_major else "rows", problem.bits)


def launch(problem: Problem, chunks: int = 1) -> Launch:
    tile = problem.tile
    args = (
        tuple(pointer(spec.dtype) for spec in problem.specs),
        *reducer_arguments(problem),
        # No hints on strides: the kernel marks whole vectors itself.
        make_axis(
            problem.lanes, problem.bits, [1] * len(problem.specs), 1, tile.vectors[-1] if tile.run == 1 else 1
        ),
        make_axis(problem.line, problem.bits, [1] * len(problem.line[0].strides), tile.run),
        tile,
        integer(problem.chains, 32),
        integer(chunks, 32),
    )
    programs = problem.chains * chunks
    return Launch(
        reduce_kernel, programs, problem.block_config.warps, args, _path(problem), pdl=problem.reads_states
    )
