"""Plans topk.

A small k takes one launch of rounds, if rows are short, or many and side by side in memory.

Otherwise a long row is cut into chunks: the k chunks with the best keys hold the k best elements.
The chunks' keys are a shorter row, for which the same holds.
So launches go up these levels, select k chunks at the top, and come down selecting among the chosen ones.
"""

import itertools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from triton_ops import iterator
from triton_ops.iterator import Dim, Dims, Layout, count
from triton_ops.kernels.common.axis import index_bits, index_dtype, make_axis
from triton_ops.kernels.common.tiling import SHORT_LINE, first_stride, in_blocks, is_column_major, move_inward
from triton_ops.kernels.indexing.topk_keys import Line, Tile
from triton_ops.kernels.indexing.topk_select import chunk_kernel, select_kernel, sort_kernel
from triton_ops.kernels.indexing.topk_small_k import rounds_kernel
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
from triton_ops.sizes import cdiv, next_power_of_2

LARGEST_K = 1024
WARPS = 4
THREAD_ELEMENTS = 32

MOST_ROUNDS = {torch.int16: 64, torch.int32: 16}  # a wider key leaves no bits for a position
LONGEST_HELD = 1024  # in rounds: a warp holds the row
LONGEST_WALKED = 32768  # positions must fit 16 bits
BATCH = 8  # rounds that are unrolled, and written together
ELEMENTS_PER_ROUND = 4  # of a row, for one thread: the more rounds, the more it pays to spare shuffles
THREAD_RESULTS = 8
LANES_ACROSS = 4  # up to so many threads for a row still read enough neighbouring rows
WALKED_BYTES = 16  # if a row's results take more, chunks are cheaper than a long walk
BUSY_THREADS = 1 << 16  # so many keep a GPU's memory busy

MOST_CANDIDATES = 16384  # for one program. Counts of them must fit 15 bits
LONGEST_UNCHUNKED = 1024  # longer rows are chunked if that leaves a quarter of the candidates
LONGEST_CHUNK = 512
CHUNK_LANES = 16  # threads that share a chunk
WORD = 16  # neighbouring candidates that one thread turns into bits
SELECT_ELEMENTS = 32  # for a thread
SORT_WARPS = 8


class _Level(NamedTuple):
    """Rows of values, or of their chunks' keys."""

    operand: int
    spec: OperandSpec  # for its dtype and alignment
    rows: Dims  # with the source's stride only
    size: int
    stride: int
    largest: bool

    @property
    def column_major(self) -> bool:
        """Whether neighbouring rows are closer than a row's elements."""
        return is_column_major(first_stride(self.rows, 0), self.stride, also_if_broadcast=False)

    def vector(self, most: int, column_major: bool = False) -> int:
        """How many elements of a row, or how many rows, can be read as one."""
        dims = [Dim(self.size, (self.stride,)), *self.rows]
        inner = dims.pop(int(column_major))
        if inner.strides != (1,) or not self.spec.aligned:
            return 1
        whole = VECTOR_BYTES // self.spec.dtype.itemsize
        vector = math.gcd(most, whole)  # or none: narrower ones would not repay their variants
        return 1 if any(n % vector for n in (inner.size, *(dim.strides[0] for dim in dims))) else vector


def _chunk(size: int, k: int) -> int:
    """For a row of this size, or 0 if it is better left whole."""
    if size <= MOST_CANDIDATES and (size <= LONGEST_UNCHUNKED or size < 64 * k):
        return 0
    balanced = 1 << int((size // k).bit_length() // 2)  # as many chunks as candidates
    return max(2, min(balanced, LONGEST_CHUNK, MOST_CANDIDATES // next_power_of_2(k)))


def _tile_for_rounds(level: _Level, k: int) -> tuple[Tile, int] | None:
    """And how many of them hold a row, or 0 to walk along it. Nothing if the row is too long."""
    rows, width = count(level.rows), next_power_of_2(min(level.size, LONGEST_WALKED))
    batch = min(BATCH, next_power_of_2(k))
    share = min(width, max(8, ELEMENTS_PER_ROUND * batch))  # of a row, for each of its lanes
    own_rows = max(1, min(THREAD_ELEMENTS // share, THREAD_RESULTS // batch))
    lanes, longest = min(WARP, width // share), LONGEST_HELD
    if level.column_major and k <= BATCH and (own_rows > 1 or lanes > LANES_ACROSS):
        # A thread for each row reads best, if that makes enough threads.
        lanes = next_power_of_2(min(lanes, cdiv(BUSY_THREADS, rows)))
        if lanes <= LANES_ACROSS and k * level.spec.dtype.itemsize <= WALKED_BYTES:
            longest = LONGEST_WALKED
    else:
        share = width // lanes
    if level.size > longest:
        return None
    own_rows = min(own_rows, THREAD_ELEMENTS // share)
    if level.size <= lanes * share:
        # In quarters, of which the last may be left out.
        share //= 4 if share >= THREAD_ELEMENTS and lanes > 1 else 1
        held = -(-level.size // (lanes * share))
    else:
        own_rows, held = next_power_of_2(min(own_rows, cdiv(rows, BUSY_THREADS))), 0
    height = WARPS * WARP // lanes * own_rows
    if lanes * share == batch:  # Triton would deal out the results as vectors too, and then move them again
        return Tile(height, batch, 1, 1), held
    if level.column_major and lanes == 1:
        return Tile(height, share, 1, level.vector(own_rows, column_major=True)), held
    vector = level.vector(share)
    return Tile(height, lanes * share, lanes * vector, vector), held


@dataclass(frozen=True)
class _Problem:
    k: int
    key_type: torch.dtype
    bits: int

    @property
    def index_type(self) -> torch.dtype:
        return index_dtype(self.bits)

    def line(self, level: _Level) -> Line:
        stride = 1 if level.stride == 1 else integer(level.stride, self.bits)
        return Line(integer(level.size, self.bits), stride, int(level.largest), TRITON_TYPES[self.key_type])

    def launch(
        self, kernel: Any, programs: int, warps: int, operands: Sequence[torch.dtype], dims: Dims, *args: Any
    ) -> Launch:
        # A lone row takes the variant of many.
        dims = dims or (Dim(1, (VECTOR_BYTES,) * (1 if kernel is select_kernel else 3)),)
        axis = make_axis(dims, self.bits, [1] * len(dims[0].strides))
        args = (tuple(map(pointer, operands)), TRITON_TYPES[self.index_type], axis, *args)
        return Launch(kernel, programs, warps, args, Path("rounds", self.bits))

    def chunked(self, level: _Level, chunk: int, operand: int) -> tuple[Launch, _Level]:
        whole = VECTOR_BYTES // self.key_type.itemsize
        size = -(-level.size // (chunk * whole)) * whole  # empty chunks fill the last vector of keys
        starts = itertools.accumulate((dim.size for dim in level.rows), operator.mul, initial=size)
        rows = [Dim(dim.size, (*dim.strides, start, 0)) for dim, start in zip(level.rows, starts)]
        along = Dim(size, (0, 1, 1))
        dims = iterator.coalesce([*rows[:1], along, *rows[1:]] if level.column_major else [along, *rows])
        height = max(WARP if level.column_major else 1, WARPS * WARP * THREAD_ELEMENTS // chunk)
        if level.column_major:
            tile = Tile(height, chunk, 1, level.vector(4, column_major=True))
        else:
            vector = level.vector(chunk)
            lanes = max(min(CHUNK_LANES, chunk // 8), chunk // THREAD_ELEMENTS, 1)
            tile = Tile(height, chunk, min(chunk, lanes * vector), vector)
        warps = max(WARPS, height * chunk // (WARP * THREAD_ELEMENTS))
        operands, programs = (self.key_type, level.spec.dtype), -(-count(dims) // height)
        launch = self.launch(chunk_kernel, programs, warps, operands, dims, self.line(level), tile)
        keys = OperandSpec(iterator.SCALAR, self.key_type, self.key_type, aligned=True)
        dense = iterator.coalesce([Dim(count(level.rows), (size,))])
        return launch, _Level(operand, keys, dense, size, 1, largest=True)

    def select(self, level: _Level, chunk: int) -> Launch:
        words = next_power_of_2(-(-(self.k * chunk or level.size) // WORD))
        column_major = level.column_major and not chunk
        # One warp needs no barriers. Across, several rows share what is read.
        height = max(1, (8 * WARP if column_major else WARP) // words)
        warps = max(1, height * words * WORD // (WARP * SELECT_ELEMENTS))
        vector = level.vector(min(chunk or WORD, WORD))
        tile = Tile(height * words, WORD, vector, vector)
        operands = (self.index_type, level.spec.dtype, self.index_type)
        args = self.line(level), integer(self.k, 32), tile, words, chunk, column_major
        return self.launch(select_kernel, -(-count(level.rows) // height), warps, operands, level.rows, *args)


def plan(
    values: OperandSpec, indices: OperandSpec, source: OperandSpec, dim: int, largest: bool, sorts: bool
) -> Launch | Stages:
    """All have one rank, of at least 1. The outputs are not empty."""
    size, k = source.layout.shape[dim], values.layout.shape[dim]
    others = tuple(1 if d == dim else n for d, n in enumerate(source.layout.shape))
    layouts = tuple(Layout(others, each.layout.strides) for each in (source, values, indices))
    rows = iterator.split(others, layouts, (), lead=0)[1]
    if source.layout.strides[dim] != 1 or size <= LONGEST_HELD:  # few reads for each scattered store
        rows = (in_blocks if size <= SHORT_LINE else move_inward)(rows, 2)
    whole = (
        Dim(size, (source.layout.strides[dim], 0, 0)),
        Dim(k, (0, values.layout.strides[dim], indices.layout.strides[dim])),
    )
    bits = max(index_bits((*rows, each), MOST_CANDIDATES) for each in whole)
    key_type = {4: torch.int32, 8: torch.int64}.get(source.dtype.itemsize, torch.int16)
    problem = _Problem(k, key_type, bits)
    strides = tuple(integer(stride, bits) for stride in whole[1].strides[1:])
    own_rows = iterator.coalesce([Dim(each.size, each.strides[:1]) for each in rows])
    levels = [_Level(2, source, own_rows, size, source.layout.strides[dim], largest)]
    results = (values.dtype, indices.dtype, source.dtype)

    if k <= MOST_ROUNDS.get(key_type, 0) and (tiling := _tile_for_rounds(levels[0], k)):
        writes_across = bool(rows) and rows[0].strides[2] < whole[1].strides[2]
        rounds = k if k <= BATCH else integer(k, 32)  # one batch needs no loop, and so fewer registers
        args = problem.line(levels[0]), rounds, strides, *tiling, min(k, BATCH), writes_across
        launch = problem.launch(
            rounds_kernel, -(-count(rows) // tiling[0].height), WARPS, results, rows, *args
        )
        return launch if tiling[1] else replace(launch, path=launch.path._replace(strategy="walked rounds"))

    # Operands 0 to 2 are the call's. The chosen positions take turns in 3 and 4.
    temporaries = [(count(rows) * k, problem.index_type)] * 2
    steps: list[tuple[Launch, tuple[int, ...]]] = []
    chunks = []
    while chunk := _chunk(levels[-1].size, k):
        launch, level = problem.chunked(levels[-1], chunk, operand=3 + len(temporaries))
        steps.append((launch, (level.operand, levels[-1].operand)))
        temporaries.append((count(rows) * level.size, key_type))
        levels.append(level)
        chunks.append(chunk)
    for depth, (level, chunk) in reversed(list(enumerate(zip(levels, [*chunks, 0])))):
        steps.append((problem.select(level, chunk), (3 + depth % 2, level.operand, 4 - depth % 2)))
    width = next_power_of_2(k)
    last = problem.line(levels[0]), integer(k, 32), strides, integer(width, 32), LARGEST_K, sorts
    operands, programs = (*results, problem.index_type), -(-count(rows) * width // LARGEST_K)
    steps.append((problem.launch(sort_kernel, programs, SORT_WARPS, operands, rows, *last), (0, 1, 2, 3)))
    steps[1:] = [(replace(launch, pdl=True), picks) for launch, picks in steps[1:]]
    return Stages(tuple(steps), tuple(temporaries), Path("chunks" if chunks else "bisection", bits))
