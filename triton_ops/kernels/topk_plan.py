"""Plans topk. No launch's time depends on the data.

Short rows and a small k take one launch of rounds. Otherwise a long row is cut into chunks: the k chunks
with the best keys hold the k best elements. The chunks' keys are a shorter row, for which the same holds.
So launches go up these levels, select k chunks at the top, and come down selecting among the chosen ones.
"""

import itertools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton

from triton_ops import iterator
from triton_ops.iterator import Dim, Dims, Layout, count
from triton_ops.kernels.axis import index_bits, make_axis
from triton_ops.kernels.launch import (
    TRITON_TYPES,
    VECTOR_BYTES,
    WARP,
    Launch,
    Stages,
    Stream,
    integer,
    pointer,
)
from triton_ops.kernels.topk import Line, chunk_kernel, rounds_kernel, select_kernel, sort_kernel

LARGEST_K = 1024
MOST_ROUNDS = 16
LONGEST_IN_ROUNDS = 1024
MOST_CANDIDATES = 16384  # for one program. Counts of them must fit 15 bits
LONGEST_UNCHUNKED = 1024  # longer rows are chunked if that leaves a quarter of the candidates
LONGEST_CHUNK = 512
WARPS = 4
THREAD_ELEMENTS = 32
SORT_WARPS = 8


class _Level(NamedTuple):
    """Rows of values, or of their chunks' keys."""

    operand: int
    stream: Stream  # for its dtype and alignment
    rows: Dims  # with the source's stride only
    size: int
    stride: int
    largest: bool


def _width(size: int) -> int:
    return max(16, triton.next_power_of_2(size))


def _chunk(size: int, k: int) -> int:
    """For a row of this size, or 0 if it is better left whole."""
    if size <= MOST_CANDIDATES and (size <= LONGEST_UNCHUNKED or size < 64 * k):
        return 0
    balanced = 1 << round(math.log2(size / k) / 2)  # as many chunks as candidates
    return max(2, min(balanced, LONGEST_CHUNK, MOST_CANDIDATES // triton.next_power_of_2(k)))


@dataclass(frozen=True)
class _Job:
    k: int
    key_type: torch.dtype
    bits: int

    @property
    def index_type(self) -> torch.dtype:
        return torch.int32 if self.bits == 32 else torch.int64

    @property
    def wide_key(self) -> torch.dtype:
        return torch.promote_types(self.key_type, torch.int32)

    def line(self, level: _Level, most: int) -> Line:
        vector = min(most, VECTOR_BYTES // level.stream.dtype.itemsize)
        multiples = (level.size, *(dim.strides[0] for dim in level.rows))
        if level.stride != 1 or not level.stream.aligned or any(n % vector for n in multiples):
            vector = 1
        size, stride = integer(level.size, self.bits, vector), integer(level.stride, self.bits)
        return Line(size, stride, vector, int(level.largest), TRITON_TYPES[self.key_type])

    def launch(
        self, kernel: Any, programs: int, warps: int, operands: Sequence[torch.dtype], dims: Dims, *args: Any
    ) -> Launch:
        axis = make_axis(dims, self.bits, [1] * (len(dims[0].strides) if dims else 3))
        args = (tuple(map(pointer, operands)), TRITON_TYPES[self.index_type], axis, *args)
        return Launch(kernel, programs, warps, args, f"rounds, {self.bits}-bit")

    def chunked(self, level: _Level, chunk: int, operand: int) -> tuple[Launch, _Level]:
        size = -(-level.size // chunk)
        starts = itertools.accumulate((dim.size for dim in level.rows), operator.mul, initial=size)
        rows = [Dim(dim.size, (*dim.strides, start, 0)) for dim, start in zip(level.rows, starts)]
        across = bool(rows) and 0 < rows[0].strides[0] < level.stride
        along = Dim(size, (0, 1, 1))
        dims = iterator.coalesce([*rows[:1], along, *rows[1:]] if across else [along, *rows])
        height = max(WARP if across else 1, WARPS * WARP * THREAD_ELEMENTS // chunk)
        warps = max(WARPS, height * chunk // (WARP * THREAD_ELEMENTS))
        operands, line = (self.key_type, level.stream.dtype), self.line(level, chunk)
        launch = self.launch(
            chunk_kernel, -(-count(dims) // height), warps, operands, dims, line, height, chunk, across
        )
        keys = Stream(iterator.SCALAR, self.key_type, self.key_type, aligned=True)
        dense = iterator.coalesce([Dim(count(level.rows), (size,))])
        return launch, _Level(operand, keys, dense, size, 1, largest=True)

    def select(self, level: _Level, chunk: int) -> Launch:
        width = _width(triton.next_power_of_2(self.k) * chunk if chunk else level.size)
        threads = max(WARPS * WARP, width // THREAD_ELEMENTS)
        height = max(1, threads * THREAD_ELEMENTS // 4 // width)
        operands = (self.index_type, self.wide_key, level.stream.dtype, *[self.index_type] * bool(chunk))
        args = self.line(level, chunk or 8), integer(self.k, 32), height, width, chunk
        return self.launch(
            select_kernel, -(-count(level.rows) // height), threads // WARP, operands, level.rows, *args
        )


def plan(
    values: Stream, indices: Stream, source: Stream, dim: int, largest: bool, sorts: bool
) -> Launch | Stages:
    """All have one rank, of at least 1. The outputs are not empty."""
    size, k = source.layout.shape[dim], values.layout.shape[dim]
    others = tuple(1 if d == dim else n for d, n in enumerate(source.layout.shape))
    layouts = tuple(Layout(others, each.layout.strides) for each in (source, values, indices))
    rows = iterator.split(others, layouts, (), lead=0)[1]
    whole = (
        Dim(size, (source.layout.strides[dim], 0, 0)),
        Dim(k, (0, values.layout.strides[dim], indices.layout.strides[dim])),
    )
    bits = max(index_bits((*rows, each), MOST_CANDIDATES) for each in whole)
    key_type = {4: torch.int32, 8: torch.int64}.get(source.dtype.itemsize, torch.int16)
    job = _Job(k, key_type, bits)
    strides = tuple(integer(stride, bits) for stride in whole[1].strides[1:])
    own_rows = iterator.coalesce([Dim(each.size, each.strides[:1]) for each in rows])
    levels = [_Level(2, source, own_rows, size, source.layout.strides[dim], largest)]
    results = (values.dtype, indices.dtype, source.dtype)

    if k <= MOST_ROUNDS and size <= LONGEST_IN_ROUNDS and key_type != torch.int64:
        width = _width(size)
        height = max(1, WARPS * WARP * THREAD_ELEMENTS // 4 // width)
        args = job.line(levels[0], 8), integer(k, 32), strides, height, width, 8 if k <= 8 else MOST_ROUNDS
        return job.launch(rounds_kernel, -(-count(rows) // height), WARPS, results, rows, *args)

    # Operands 0 to 2 are the call's. The chosen positions take turns in 3 and 4, and their keys are in 5.
    chosen = count(rows) * k
    temporaries = [(chosen, job.index_type), (chosen, job.index_type), (chosen, job.wide_key)]
    steps: list[tuple[Launch, tuple[int, ...]]] = []
    chunks = []
    while chunk := _chunk(levels[-1].size, k):
        launch, level = job.chunked(levels[-1], chunk, operand=3 + len(temporaries))
        steps.append((launch, (level.operand, levels[-1].operand)))
        temporaries.append((count(rows) * level.size, key_type))
        levels.append(level)
        chunks.append(chunk)
    for depth, (level, chunk) in reversed(list(enumerate(zip(levels, [*chunks, 0])))):
        steps.append(
            (job.select(level, chunk), (3 + depth % 2, 5, level.operand, *[4 - depth % 2] * bool(chunk)))
        )
    width = triton.next_power_of_2(k)
    last = job.line(levels[0], 1), integer(k, 32), strides, integer(width, 32), LARGEST_K, sorts
    operands, programs = (*results, job.index_type, job.wide_key), -(-count(rows) * width // LARGEST_K)
    steps.append((job.launch(sort_kernel, programs, SORT_WARPS, operands, rows, *last), (0, 1, 2, 3, 5)))
    return Stages(tuple(steps), tuple(temporaries), f"{'chunks' if chunks else 'bisection'}, {bits}-bit")
