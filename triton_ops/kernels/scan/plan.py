"""Chooses a scan's tile, and whether to split its line over programs, from the operands' layouts."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from triton_ops import iterator
from triton_ops.iterator import Dims, count
from triton_ops.kernels.common.axis import (
    index_bits,
    index_dtype,
    index_type,
    make_axis,
    moves_in_vectors,
    operand_strides,
)
from triton_ops.kernels.common.lookback import words_per_state, workspace_entries
from triton_ops.kernels.common.states import POSITION
from triton_ops.kernels.common.tiling import first_stride, in_blocks, is_column_major, neighbours
from triton_ops.kernels.scan.kernel import Config, Rules, Tile, scan_kernel
from triton_ops.kernels.scan.monoids import Monoid
from triton_ops.runtime.launch import (
    SECTOR_BYTES,
    TRITON_TYPES,
    VECTOR_BYTES,
    WARP,
    Launch,
    OperandSpec,
    Path,
    integer,
    pointer,
)
from triton_ops.sizes import cdiv, next_power_of_2

WARPS = 4
THREAD_ELEMENTS = 32  # few enough registers for several programs on an SM
THREAD_BYTES = 256  # a split program idles while it looks back, so it must have more to read at once
SEGMENT_STEPS = 16
SEGMENT_BYTES = 64  # along the line
LANE_BYTES = 128  # a cache line
MOST_REGISTERS = 168  # leaves room for three split programs on an SM; two cannot cover their waits
LEAN_REGISTERS = 128  # for four
LEAST_FAN = 8
CHAINS_PER_SM = 8  # with this many, one program for each chain keeps the GPU full
OWNED_LANES_PER_SM = 3 * WARPS * WARP  # with this many, a thread for each lane keeps it full
VECTORS_PER_SM = 4 * WARPS * WARP  # of lanes: wider ones would leave too few threads
FEW_ELEMENTS = 16  # where each step, element or short row needs an address of its own
MANY_LANES = 1 << 18
SCRATCH_PERCENT = 2  # of the input
# Few lengths keep the variants few. A tile walks on along a line up to twice as long.
TILE_LENGTHS = (4, 16, 64, 256, 1024, 4096)
SHORTEST_LENGTHS = (2, 4, 8)  # for many lanes, which pay for more variants


class Scan(NamedTuple):
    monoid: Monoid
    dims: tuple[int, ...]  # along which the line runs, slowest first
    reverse: bool
    exclusive: bool
    outputs: int


def plan(scan: Scan, specs: Sequence[OperandSpec], num_sms: int) -> Launch:
    """`specs` are the outputs, which are not empty, then the inputs, and then any initial value."""
    layouts = tuple(spec.layout for spec in specs)
    specs, initial = (specs[:-1], specs[-1:]) if scan.monoid.start else (specs, ())
    lead, other = 0, len(specs) - 1
    line, lanes = iterator.split(layouts[0].shape, layouts, scan.dims, lead)
    if not _is_column_major(line, lanes, 0) and count(line) * specs[0].dtype.itemsize >= SECTOR_BYTES:
        lead, other = other, lead  # the order of the lanes then matters less to the output
        line, lanes = iterator.split(layouts[0].shape, layouts, scan.dims, lead)
    if not _is_long_run(line, other, specs[other]):
        lanes = in_blocks(lanes, other)
    overhang = WARPS * WARP * THREAD_BYTES  # no tile is larger
    return _Problem(scan, specs, initial, line, lanes, index_bits(line + lanes, overhang), num_sms).launch()


def _is_near(line: Dims, operand: int, spec: OperandSpec) -> bool:
    """Whether neighbours along the line share a sector."""
    return bool(line) and 0 < line[0].strides[operand] * spec.dtype.itemsize < SECTOR_BYTES


def _is_column_major(line: Dims, lanes: Dims, operand: int) -> bool:
    return is_column_major(first_stride(lanes, operand), first_stride(line, operand), also_if_broadcast=True)


def _is_long_run(line: Dims, operand: int, spec: OperandSpec) -> bool:
    return _is_near(line, operand, spec) and line[0].size * spec.dtype.itemsize >= LANE_BYTES


@dataclass(frozen=True)
class _Problem:
    scan: Scan
    specs: Sequence[OperandSpec]
    initial: Sequence[OperandSpec]  # too small to have a say in the tile
    line: Dims
    lanes: Dims
    bits: int
    num_sms: int

    @property
    def state(self) -> list[torch.dtype]:
        return [index_dtype(self.bits) if part is POSITION else part for part in self.scan.monoid.state]

    @property
    def words(self) -> int:
        """Of a state on the workspace."""
        return words_per_state(self.scan.monoid.workspace.parts or self.state)

    @property
    def input_size(self) -> int:
        return max(spec.dtype.itemsize for spec in self.specs[self.scan.outputs :])

    @property
    def column_major(self) -> bool:
        return any(_is_column_major(self.line, self.lanes, i) for i in range(len(self.specs)))

    @property
    def near(self) -> int:
        lead = 0 if _is_column_major(self.line, self.lanes, 0) else len(self.specs) - 1
        return neighbours(self.lanes, lead, self.line[0].strides[lead] if self.line else 0)

    @functools.cached_property
    def owned(self) -> bool:
        """Whether each lane gets one thread, which then need not talk to any other."""
        if count(self.lanes) < OWNED_LANES_PER_SM * self.num_sms or not self.column_major:
            return False
        return self.near >= WARP and not any(_is_near(self.line, *each) for each in enumerate(self.specs))

    def is_lengthwise(self, operand: int) -> bool:
        moves = any(operand_strides(self.line, operand)) and not self.owned
        return moves and not _is_column_major(self.line, self.lanes, operand)

    def vector(self, operand: int, wanted: int) -> int:
        """`wanted` if the operand can be accessed in such vectors along its faster axis, else 1."""
        along, others = (self.line, self.lanes) if self.is_lengthwise(operand) else (self.lanes, self.line)
        aligned = self.specs[operand].aligned and all(dim.strides[operand] % wanted == 0 for dim in others)
        return wanted if aligned and moves_in_vectors(along, operand, wanted) else 1

    @property
    def most_steps(self) -> int:
        """A long segment of costly steps, each with loads of its own, takes Triton up to a minute."""
        monoid = self.scan.monoid
        is_long = (
            monoid.costly and monoid.segmentwise.total and (self.column_major or not monoid.long_segments)
        )
        if is_long:
            return SEGMENT_STEPS // 2
        return (
            2 * SEGMENT_STEPS if monoid.segmentwise.quick_total and not self.column_major else SEGMENT_STEPS
        )

    def thread_elements(self, large: bool) -> int:
        monoid = self.scan.monoid
        if large and self.words == 1:
            return THREAD_BYTES // max(4 if self.column_major else 2, self.input_size)
        if monoid.costly:
            return THREAD_ELEMENTS // 2
        if self.column_major and monoid.long_segments and self.input_size <= 4:  # it holds inputs, not states
            return 2 * THREAD_ELEMENTS
        most_words = 4 if monoid.segmentwise.quick_total else 3
        return THREAD_ELEMENTS // 2 if self.words > most_words else THREAD_ELEMENTS

    def shape(self, elements: int, split: bool) -> tuple[int, int]:
        """The tile's width and length."""
        area = WARPS * WARP * elements
        width = 1
        if self.column_major:
            widths = (4, 16, max(16, LANE_BYTES // self.input_size))
            width = next((w for w in widths if self.near <= w), widths[-1])
            width = min(width, area // TILE_LENGTHS[0])
        if split:
            lanes = count(self.lanes)
            width = next_power_of_2(min(width, lanes))
            entry_bytes = 8 * self.words * LEAST_FAN  # for each LEAST_FAN - 1 tiles
            element_bytes = sum(spec.dtype.itemsize for spec in self.specs[self.scan.outputs :])
            budget = SCRATCH_PERCENT * element_bytes * lanes * (LEAST_FAN - 1)
            while width > 1 and 100 * entry_bytes * cdiv(lanes, width) * width > budget * (area // width):
                width //= 2
        length = min(area // width, self.length or area)
        return area // length, length

    @property
    def has_no_vectors(self) -> bool:
        if self.length == TILE_LENGTHS[0] and not self.column_major:
            return True
        wanted = (VECTOR_BYTES // spec.dtype.itemsize for spec in self.specs)
        return all(self.vector(i, vector) == 1 for i, vector in enumerate(wanted))

    @property
    def is_short(self) -> bool:
        return count(self.lanes) >= MANY_LANES and count(self.line) <= SHORTEST_LENGTHS[-1]

    @property
    def length(self) -> int | None:
        """The most that a tile needs."""
        if self.is_short:
            return next(n for n in SHORTEST_LENGTHS if count(self.line) <= n)
        return next((n for n in TILE_LENGTHS if count(self.line) <= 2 * n), None)

    def lane_vector(self, wanted: int) -> int:
        wanted = min(wanted, VECTOR_BYTES // max(spec.dtype.itemsize for spec in self.specs))
        lengthwise = any(map(self.is_lengthwise, range(len(self.specs))))
        return 1 if lengthwise or count(self.lanes) % wanted else self.vector(0, wanted)

    def owned_shape(self) -> tuple[int, int]:
        """A thread takes a vector of lanes as far as that leaves enough threads."""
        elements = min(FEW_ELEMENTS, self.thread_elements(large=False))
        spare = max(1, count(self.lanes) // max(1, VECTORS_PER_SM * self.num_sms))
        lanes = self.lane_vector(next_power_of_2(min(spare, elements // 2) + 1) // 2)
        length = min(elements // lanes, self.length or elements, self.most_steps)
        return WARPS * WARP * max(lanes, elements // length), length

    @functools.cached_property
    def lean(self) -> bool:
        """Whether to walk columns in small tiles, which pays if their programs fill whole waves."""
        if not (self.scan.monoid.segmentwise.quick_total and self.column_major) or self.owned:
            return False
        chains, wave = cdiv(count(self.lanes), WARP), 4 * self.num_sms
        fills = 100 * chains >= 85 * cdiv(chains, wave) * wave
        return (
            fills and self.near >= WARP and self.input_size in (2, 4) and count(self.line) > TILE_LENGTHS[3]
        )

    def choose(self) -> tuple[int, int, bool]:
        """The tile's width and length, and whether each tile gets a program of its own."""
        if self.owned:
            return *self.owned_shape(), False
        if self.lean:
            return WARP, WARPS * SEGMENT_BYTES // self.input_size, False
        elements = self.thread_elements(large=self.column_major)
        if self.is_short:
            elements = min(elements // 2, FEW_ELEMENTS)
        elif self.has_no_vectors:
            elements = min(elements, FEW_ELEMENTS)
        width, length = self.shape(elements, split=False)
        enough = cdiv(count(self.lanes), width) >= CHAINS_PER_SM * self.num_sms
        if enough or count(self.line) <= 2 * length:
            return width, length, False
        # Large tiles would leave a small input with too few programs.
        large = self.column_major or count(self.line + self.lanes) >= 64 * self.num_sms * width * length
        return *self.shape(self.thread_elements(large), split=True), True

    def tile(self, width: int, length: int, split: bool) -> tuple[Tile, int, int]:
        """Also what the kernel may take the number of lanes and the length of the line to be multiples of."""
        monoid, threads, operands = self.scan.monoid, WARPS * WARP, range(len(self.specs))
        elements = width * length // threads
        itemsizes = [spec.dtype.itemsize for spec in self.specs]
        lengthwise = [i for i in operands if self.is_lengthwise(i)]

        # Where a step costs much less than a combine, long segments come before wide vectors.
        longest = self.most_steps * (2 if elements > 2 * THREAD_ELEMENTS else 1)
        least_steps = min(elements, self.most_steps) if monoid.long_segments else 2
        # A warp's stores would leave gaps where neighbouring lanes fill less than a sector.
        narrow = (
            self.column_major
            and not (lengthwise or self.owned)
            and width <= 16
            and self.lanes[0].size * itemsizes[0] < SECTOR_BYTES
        )
        most_lanes = width // threads if self.owned else min(width, elements // least_steps)
        lane_vector = 1 if narrow else self.lane_vector(most_lanes)
        steps = min(SEGMENT_BYTES // self.input_size if lengthwise else longest, longest)
        steps = (
            length
            if self.owned
            else min(
                4 if narrow and not monoid.segmentwise.quick_total else steps, length, elements // lane_vector
            )
        )

        def line_vector(i: int) -> int:
            has_variant = length > TILE_LENGTHS[0] or self.is_short
            return self.vector(i, min(VECTOR_BYTES // itemsizes[i], steps)) if has_variant else 1

        for i in lengthwise:
            if i >= self.scan.outputs and line_vector(i) == 1 and not self.column_major:
                # A warp's scalar loads are a segment apart, and must stay within a few cache lines.
                steps = min(steps, max(4, VECTOR_BYTES // itemsizes[i]))
        vectors = tuple(line_vector(i) if i in lengthwise else self.vector(i, lane_vector) for i in operands)
        packed = tuple(narrow and i < self.scan.outputs for i in operands)

        def run(i: int) -> int:
            if not (packed[i] or i in lengthwise):
                return 1
            # Loads that leave gaps meet in the L1 cache. Stores do not, so they cover whole segments.
            return steps if i < self.scan.outputs else vectors[i]

        runs = tuple(map(run, operands))
        multiple = max((vectors[i] for i in lengthwise), default=1)
        ragged = count(self.line) % multiple != 0
        # A ragged line's mask would split vectors, and a split tile's many masks would take its registers.
        apart = ragged or (split and min(vectors) == 1)
        if torch.version.hip:  # there Triton 3.6 never finishes merging branches whose accesses are alike
            apart = ragged and all(i in lengthwise and vectors[i] > 1 for i in operands)
        fan = max(LEAST_FAN, threads // width) if split else 0
        # A plain sum's second pass costs little, and rounds less.
        one_pass = len(self.state) > 1 and length == steps and not split
        tile = Tile(
            width, length // steps, steps, self.column_major, one_pass, fan, apart, runs, packed, vectors
        )
        return tile, lane_vector, 1 if ragged else multiple

    def registers(self, tile: Tile) -> int | None:
        """Only for the tiles that would just miss a program more: given a limit, the compiler uses it up."""
        monoid, length = self.scan.monoid, tile.segments * tile.steps
        if tile.width * length > 2 * THREAD_ELEMENTS * WARPS * WARP:
            return MOST_REGISTERS
        if self.column_major:
            is_tight = self.lean or bool(tile.fan and monoid.workspace.parts and tile.steps >= SEGMENT_STEPS)
        else:
            is_tight = monoid.crowded and not tile.fan and length > TILE_LENGTHS[3]
        has_vectors = self.lean or min(tile.vectors) > 1  # others would spill
        return LEAN_REGISTERS if is_tight and has_vectors and self.input_size <= 4 else None

    def launch(self) -> Launch:
        width, length, split = self.choose()
        tile, lane_multiple, line_multiple = self.tile(width, length, split)
        chains, tiles = cdiv(count(self.lanes), width), cdiv(count(self.line), length)
        workspace_words = workspace_entries(tiles, tile.fan) * self.words * width if split else 0
        config = Config(
            reverse=self.scan.reverse,
            exclusive=int(self.scan.exclusive),
            outputs=self.scan.outputs,
            casts=tuple(TRITON_TYPES[spec.computed_as] for spec in self.specs),
            state=tuple(TRITON_TYPES[part] for part in self.state),
            identity=self.scan.monoid.identity,
            padding=((0,) * self.scan.outputs + self.scan.monoid.padding + (0,) * len(self.specs))[
                : len(self.specs)
            ],
        )
        monoid = self.scan.monoid
        pointers = tuple(pointer(spec.dtype) for spec in (*self.specs, *self.initial))
        no_hints = [1] * len(pointers)  # the kernel marks whole vectors itself
        args = (
            (*pointers, pointer(torch.int64)) if split else pointers,
            Rules(
                monoid.lift,
                monoid.combine,
                monoid.advance,
                monoid.finish,
                *monoid.workspace[1:],
                *monoid.segmentwise,
                monoid.start,
            ),
            config,
            index_type(self.bits),
            make_axis(self.lanes, self.bits, no_hints, size_multiple=lane_multiple),
            make_axis(self.line, self.bits, no_hints, size_multiple=line_multiple),
            tile,
            integer(chains, 32),
            integer(tiles, 32),
            integer(workspace_words, 64),
        )
        strategy = "columns" if self.column_major else "rows"
        path = Path(f"split {strategy}" if split else strategy, self.bits)
        programs, scratch_words = (chains * tiles, 1 + chains * workspace_words) if split else (chains, 0)
        return Launch(scan_kernel, programs, WARPS, args, path, scratch_words, self.registers(tile))
