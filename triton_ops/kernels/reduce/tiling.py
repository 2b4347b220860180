"""A reduction as one launch sees it, and the tile that suits its layout."""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

import torch

from triton_ops.iterator import Dims, count
from triton_ops.kernels.common.axis import index_dtype, moves_in_vectors
from triton_ops.kernels.common.states import POSITION
from triton_ops.kernels.common.tiling import is_column_major, neighbours
from triton_ops.kernels.reduce.kernel import Tile
from triton_ops.kernels.reduce.reducers import Reducer
from triton_ops.runtime.launch import SECTOR_BYTES, VECTOR_BYTES, WARP, OperandSpec


class BlockConfig(NamedTuple):
    """The size of a program."""

    warps: int
    thread_elements: int


WHOLE = BlockConfig(4, 32)
FIRST_OF_ROWS = BlockConfig(16, 32)  # of the two launches of a split reduction
FIRST_OF_COLUMNS = BlockConfig(4, 64)
LAST_OF_ONE = BlockConfig(16, 16)  # one tile then holds all the states
LAST_OF_MANY = BlockConfig(4, 16)
CROWDED = BlockConfig(8, 32)  # the most where each element takes several registers
# The first launch down columns, for a state of many parts. Few threads leave few states to join.
OF_WIDE_STATES = BlockConfig(2, 64)
WIDE_STATE_PARTS = 5
WITH_POSITIONS = BlockConfig(4, 16)
SHORT_ELEMENTS = 16
THREAD_BYTES = 128
LINE_BYTES = 128  # a cache line
LANE_BYTES = 256
MANY_LANES = 1 << 20  # enough to fill a GPU with threads that have their lanes to themselves
# So small a matrix, as of a norm layer's partial sums, takes narrow tiles: more programs, in fewer turns.
FEW_LANES, FEW_ROWS = 8192, (129, 1024)
# By the longest line that takes it. A short row is best read in one go, but each length is a variant.
TILE_LENGTHS = {4: 4, 16: 16, 32: 32, 64: 64, 511: 128, 767: 512}
SHORTEST_LENGTHS = (2, 4, 8, 16)  # for many lanes, which pay for more variants
LONGEST_SHORT_ROW = 511
LONG_TILE = 1024
LEAST_LONG_ROW, LONG_ROW_WARPS = 7168, 8
FEW_STATES = 64
STATE_LANES = 4
# Loads that leave the L2 cache as it is save writing it back, but stream a few percent slower.
SPARE_CACHE_BELOW = 6 * (50 << 20)


@dataclass(frozen=True)
class Problem:
    """The lanes have strides for every operand. The line has them for the inputs, then the position."""

    reducer: Reducer
    specs: tuple[OperandSpec, ...]
    outputs: int
    lanes: Dims
    line: Dims
    bits: int
    ignores_batch: bool = False
    """Whether the order of a row's terms must not depend on the lanes. They then count as many."""

    @property
    def index_type(self) -> torch.dtype:
        return index_dtype(self.bits)

    @property
    def state(self) -> list[torch.dtype]:
        return [self.index_type if part is POSITION else part for part in self.reducer.state]

    @property
    def reads_states(self) -> bool:
        return self.reducer.lift is None

    @property
    def writes_states(self) -> bool:
        return self.reducer.finish is None

    @property
    def inputs(self) -> range:
        return range(self.outputs, len(self.specs))

    @property
    def itemsize(self) -> int:
        return max(self.specs[i].dtype.itemsize for i in self.inputs)

    @property
    def column_major(self) -> bool:
        """Whether neighbouring lanes are closer in memory than most of a lane's elements."""
        if self.ignores_batch:  # also of its states
            return False
        between = self.lanes[0].strides[-1] if self.lanes else 0
        interleaved = len(self.line) > 1 and between * self.itemsize < SECTOR_BYTES
        along = self.line[0].strides[0]
        return (interleaved and between > 0) or is_column_major(between, along, also_if_broadcast=True)

    @property
    def tiled_lanes(self) -> int:
        """How many the tile is chosen for."""
        return MANY_LANES if self.ignores_batch else count(self.lanes)

    @property
    def has_one_lane(self) -> bool:
        """Whether a program takes a lane, however short."""
        if self.ignores_batch:
            return self.reads_states and count(self.line) > FEW_STATES
        return not self.lanes

    @property
    def chains(self) -> int:
        """The groups of lanes that share a tile."""
        return -(-count(self.lanes) // self.shape[0])

    @property
    def tiles(self) -> int:
        """Along the line."""
        return max(1, -(-count(self.line) // self.shape[1]))

    @functools.cached_property
    def block_config(self) -> BlockConfig:
        if self.reads_states:
            return LAST_OF_ONE if self.has_one_lane else LAST_OF_MANY
        is_wide = len(self.state) >= WIDE_STATE_PARTS and self.state[0] == torch.float32
        if is_wide and self.writes_states and self.column_major and not self.reads_single_columns:
            return OF_WIDE_STATES
        warps, elements = (
            (FIRST_OF_COLUMNS if self.column_major else FIRST_OF_ROWS) if self.writes_states else WHOLE
        )
        if self.writes_states and not self.column_major and self.line[0].strides[0] != 1:
            warps = WHOLE.warps  # an address for each element leaves room for only one large program
        if self.has_long_rows:
            warps = LONG_ROW_WARPS
        if self.has_short_lines:
            elements = SHORT_ELEMENTS
        if self.reducer.costly or POSITION in self.reducer.state:
            in_fp64 = self.reducer.costly and self.state[0] == torch.float64
            warps, elements = min(warps, CROWDED.warps), CROWDED.thread_elements // (4 if in_fp64 else 1)
        if POSITION in self.reducer.state and (self.writes_states or self.column_major):
            warps, elements = WITH_POSITIONS
        elif self.reads_single_columns and sum(part.itemsize for part in self.state) > 4:
            elements = min(elements, CROWDED.thread_elements)
        if self.reads_single_columns and self.itemsize == 8:  # each takes four registers, with its address
            elements = min(elements, THREAD_BYTES // 16)
        return BlockConfig(warps, min(elements, THREAD_BYTES // self.itemsize))

    @property
    def has_short_lines(self) -> bool:
        """So that a thread takes several of them, each with its addresses."""
        size = count(self.line)
        is_short_row = not self.column_major and self.itemsize == 4 and size <= LONGEST_SHORT_ROW
        return not self.writes_states and (is_short_row or (size <= 4 and self.tiled_lanes >= MANY_LANES))

    @property
    def has_long_rows(self) -> bool:
        """That one program takes whole. With few of them, its turns are all the time."""
        is_whole = self.ignores_batch and not (self.writes_states or self.reads_states)
        return is_whole and count(self.line) >= LEAST_LONG_ROW

    @property
    def reads_single_columns(self) -> bool:
        return self.column_major and self._lane_vector(self.outputs, 2) == 1

    def _line_vector(self, wanted: int) -> int:
        others = (count(self.line), *(dim.strides[-1] for dim in self.lanes))
        aligned = self.specs[-1].aligned and all(n % wanted == 0 for n in others)
        return wanted if aligned and not self.reads_states and moves_in_vectors(self.line, 0, wanted) else 1

    def _lane_vector(self, i: int, wanted: int) -> int:
        others = [dim.strides[i - self.outputs] for dim in self.line if i in self.inputs]
        aligned = self.specs[i].aligned and all(n % wanted == 0 for n in (count(self.lanes), *others))
        return wanted if aligned and moves_in_vectors(self.lanes, i, wanted) else 1

    @functools.cached_property
    def shape(self) -> tuple[int, int]:
        """The tile's width and length."""
        area, size, lanes = math.prod(self.block_config) * WARP, count(self.line), self.tiled_lanes
        if self.has_one_lane or (self.writes_states and not self.column_major):
            return 1, area
        if self.ignores_batch and self.reads_states:
            return area // FEW_STATES, FEW_STATES
        longest = area
        if self.column_major:
            widths = [2, 4, 16, LANE_BYTES // max(2, self.itemsize)]
            if self.reads_states:  # many states are those of few lanes, which then get a program each
                widths = [STATE_LANES if STATE_LANES * size <= 2 * area else 1]
            near = neighbours(self.lanes, -1, self.line[0].strides[0])
            if not self.writes_states and lanes <= FEW_LANES and FEW_ROWS[0] <= size <= FEW_ROWS[1]:
                widths = widths[:3]
            longest //= next((width for width in widths if near <= width), widths[-1])
            # Joining threads costs more for a state of several parts.
            enough = MANY_LANES // (8 if len(self.state) > 1 else 1)
            if lanes >= enough and near >= widths[-1] and size <= 256:
                longest = 4 if lanes >= MANY_LANES and self._lane_vector(self.outputs, 4) > 1 else 16
        elif self.reducer.costly and self.itemsize != 4 and lanes >= size // 8:
            longest //= (
                self.block_config.warps
            )  # a warp for each row: every thread of a lane works out its result
        is_worth_all = self.has_long_rows or -size % longest <= size // 8
        lengths = (length for most, length in TILE_LENGTHS.items() if size <= most)
        length = next(lengths, longest if is_worth_all else LONG_TILE)
        if lanes >= MANY_LANES and size <= SHORTEST_LENGTHS[-1]:
            length = next(n for n in SHORTEST_LENGTHS if size <= n)
        if length == 32 and lanes < MANY_LANES // 8 and self._line_vector(VECTOR_BYTES // self.itemsize) == 1:
            length = 64  # one variant fewer
        return area // min(length, longest), min(length, longest)

    @functools.cached_property
    def tile(self) -> Tile:
        threads, (width, length) = self.block_config.warps * WARP, self.shape
        vector = min(self.block_config.thread_elements, VECTOR_BYTES // self.itemsize)
        run = self._line_vector(min(vector, length)) if length > 4 else 1
        gapless = (
            len(self.line) == 1 and all(step == 1 for step in self.line[0].strides) and not self.reads_states
        )
        peels = run == 1 and gapless and not self.column_major and length > max(64, 8 * vector)
        run = vector if peels else run
        # In the shortest tiles a thread has its lanes to itself, since joining them would cost most.
        lane_vector = min(vector, width // threads if length <= 16 and width > threads else width)
        if not self.column_major or any(self._lane_vector(i, lane_vector) == 1 for i in self.inputs):
            lane_vector = 1

        segments = max(1, threads * lane_vector // width)
        if not self.column_major and (run > 1 or length > 16):
            # Neighbouring threads read a cache line at once. Narrow types cannot afford as many shuffles.
            least_steps = 1 if self.itemsize >= 4 else 2
            segments = max(segments, min(LINE_BYTES // VECTOR_BYTES, length // run // least_steps))
        segments = min(segments, length // run)
        vectors = tuple(
            max(run, lane_vector)
            if i in self.inputs
            else self._lane_vector(i, min(lane_vector, VECTOR_BYTES // spec.dtype.itemsize))
            for i, spec in enumerate(self.specs)
        )
        chunk_length = (width if self.column_major else segments) * run * self.itemsize
        repeats = not all(dim.strides[0] for dim in self.line) or not all(
            dim.strides[-1] for dim in self.lanes
        )
        reads_once = (
            vectors[-1] > 1
            and chunk_length >= 2 * SECTOR_BYTES
            and not (peels or repeats or self.reads_states)
        )
        small = count(self.lanes + self.line) * self.itemsize < SPARE_CACHE_BELOW
        eviction = "evict_first" if reads_once and small else ""
        steps = length // (segments * run)
        return Tile(width, segments, steps, run, self.column_major, int(peels), eviction, vectors)
