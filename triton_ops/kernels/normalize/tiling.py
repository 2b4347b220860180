"""The tile and the chunks that suit a normalization's layout."""

import functools
import itertools
from typing import NamedTuple

from triton_ops import iterator
from triton_ops._compat import language
from triton_ops.iterator import Dim, Dims, count
from triton_ops.kernels.common.axis import operand_strides
from triton_ops.kernels.common.tiling import BURST_BYTES, in_blocks, move_inward, neighbours
from triton_ops.kernels.normalize.args import Tile
from triton_ops.kernels.normalize.problem import LEAST_SEGMENTS, Problem, crosses_lanes
from triton_ops.runtime.launch import VECTOR_BYTES, WARP
from triton_ops.sizes import next_power_of_2


class BlockConfig(NamedTuple):
    """The size of a program."""

    thread_elements: int  # of 32 bits
    warps: int  # the least, where a program takes whole lines
    registers: int | None = None  # with sums, the limit tells how many programs run at once


# By the number of streamed inputs, with 0 for a kernel with sums.
WHOLE = {1: BlockConfig(32, 4), 2: BlockConfig(16, 4), 0: BlockConfig(16, 4, 128)}
SUMMING_COLUMNS = BlockConfig(16, 4, 168)
# A split line waits for its slowest chunk, so more of it must be in flight.
SPLIT = {1: BlockConfig(64, 4, 128), 2: BlockConfig(32, 8), 0: BlockConfig(16, 4, 128)}
UNALIGNED = {1: BlockConfig(32, 8, 128), 2: BlockConfig(16, 8, 128)}  # two programs then fit on an SM
WALKERS = {2: BlockConfig(16, 16), 4: BlockConfig(16, 16, 64)}  # of a gradient, by the size of an element
REREAD_BYTES = 104 << 10  # of a row. Up to this, the caches give it again sooner than chunks would meet
SMALL_WALKER = BlockConfig(16, 8)
SPARSE_TILES = {1: (16384, 32768), 2: (8192,)}  # of halves: too large to leave three eighths empty
MOST_WARPS = 16
REGISTERS_PER_SM = 1 << 16
LEAST_STEPS = 4  # of single elements for a thread in a short row, which share its shuffles and its logarithm
LARGEST_HALVED = 2048  # up to this tile, threads take half as many single elements, which each need a mask
SHORT_ELEMENTS = 8  # of unaligned rows that a warp could hold
SHORT_ROW_BYTES = 128  # shorter rows share cache lines with their neighbours in the result
WALKED_BYTES = 64 << 10  # so much for each running program stays in the L2 cache between two walks
LEAST_COLUMN_LANES = 16  # of 32 bits
MOST_CHUNKS = 64
WALKERS_PER_SM = 2
LEAST_SUMMED_LANES = 4  # for each chain, so that its sums weigh little beside its inputs
SPIN_LIMIT = 0 if language.INTERPRETING else 256  # the interpreter runs one program after another
PLANES = (256, 64, 16)  # the runs of one weight that have variants of their own
LONGEST_HELD_BYTES = 8 << 20  # of a row with channels' weights. Beyond it, few rows would run at a time


class Held(Problem):
    """For the kernel whose programs hold a line between them."""

    @property
    def by_planes(self) -> bool:
        """Whether the weights are those of channels, and not the same for all lanes."""
        return self.normalizer.staging is not None

    @property
    def chained(self) -> bool:
        """Whether a program takes several groups of lanes, and sums over them."""
        return bool(self.sums) and not self.by_planes

    @property
    def is_heavy(self) -> bool:
        """Whether a chain's two tiles would spill beside its sums."""
        streamed = sum(self.specs[i].dtype.itemsize for i in self.streamed)
        return self.chained and (self.normalizer.costly or streamed > 2 * self.wide.itemsize)

    @property
    def tiled(self) -> list[int]:
        return [*self.moved, *(() if self.by_planes else self.weights)]

    @functools.cached_property
    def axes(self) -> tuple[Dims, Dims]:
        """The line, and the lanes in the order of an operand that is fastest along them."""
        shape, layouts = self.specs[self.moved[0]].layout.shape, tuple(x.layout for x in self.specs)
        nothing = (0,) * len(layouts)
        splits = {lead: iterator.split(shape, layouts, self.dims, lead) for lead in self.moved}
        # The result comes first: scattered stores cost more than scattered loads.
        crossing = [i for i in sorted(splits) if crosses_lanes(*splits[i], i)]
        line, lanes = splits[crossing[0] if crossing else self.moved[0]]
        row_bytes = count(line) * self.specs[0].dtype.itemsize
        if len(crossing) > 1:
            lanes = functools.reduce(in_blocks, crossing[1:], lanes)
        elif self.roles.result and row_bytes < SHORT_ROW_BYTES:
            lanes = (in_blocks if row_bytes < BURST_BYTES else move_inward)(lanes, 0)
        if count(lanes) == 1 and count(line) > 1:
            return line, (self._lone_lane(line),)
        return tuple(  # type: ignore[return-value]
            dims if count(dims) > 1 else (Dim(count(dims), nothing),) for dims in (line, lanes)
        )

    def _lone_lane(self, line: Dims) -> Dim:
        """With the strides that a batch would have, so that it runs the same variant."""
        shared = {*self.sums, *self.tiled} - set(self.moved)
        spans = (line[-1].size * stride for stride in line[-1].strides)
        return Dim(
            1, tuple(0 if i in shared else span if i in self.moved else 1 for i, span in enumerate(spans))
        )

    @functools.cached_property
    def column_major(self) -> tuple[bool, ...]:
        return tuple(i in self.moved and crosses_lanes(*self.axes, i) for i in range(len(self.specs)))

    @property
    def has_vectors(self) -> bool:
        line, lanes = self.axes
        size = lanes[0].size if any(self.column_major) else count(line)
        vector = VECTOR_BYTES // min(4, *(self.specs[i].dtype.itemsize for i in self.moved))
        return size % next_power_of_2(min(max(count(line), 2), vector, VECTOR_BYTES // 2)) == 0

    @property
    def is_plain(self) -> bool:
        stepped = not any(self.column_major) and any(self.axes[0][0].strides[i] > 1 for i in self.moved)
        return self.has_vectors and self.wide.itemsize == 4 and not stepped

    @property
    def kind(self) -> int:
        """The key of the tables of programs."""
        return 0 if self.chained else min(self.normalizer.held or self.roles.streamed, 2)

    @functools.cached_property
    def walker(self) -> BlockConfig | None:
        """For a row that one program had better read twice: held, it would idle threads or wait."""
        if not self.normalizer.rereads or self.by_planes or any(self.column_major) or not self.is_plain:
            return None
        itemsize, size = self.specs[self.streamed[0]].dtype.itemsize, count(self.axes[0])
        if itemsize == 2 and any(n // 2 < size <= n * 5 // 8 for n in SPARSE_TILES[self.kind]):
            return SMALL_WALKER
        held = MOST_WARPS * WARP * WHOLE[self.kind].thread_elements
        is_cached = size * itemsize * self.normalizer.rereads <= REREAD_BYTES
        return WALKERS[itemsize] if self.kind == 2 and size > held and is_cached else None

    @property
    def least_width(self) -> int:
        """Enough lanes for a burst of memory, as far as they are neighbours."""
        (line, lanes), widths = self.axes, [1]
        for i in (i for i in self.moved if self.column_major[i]):
            wanted = LEAST_COLUMN_LANES * (2 if self.specs[i].dtype.itemsize <= 2 else 1)
            widths.append(next_power_of_2(min(wanted, neighbours(lanes, i, line[0].strides[i]))))
        return max(widths)

    @functools.cached_property
    def shape(self) -> tuple[BlockConfig, int, int]:
        """The program, and the tile's width and length."""
        if walker := self.walker:
            return walker, 1, walker.warps * WARP * walker.thread_elements
        line, kind, column_major, is_plain = self.axes[0], self.kind, any(self.column_major), self.is_plain
        length, width = next_power_of_2(max(count(line), 2)), self.least_width

        def sized(block_config: BlockConfig, warps: int) -> BlockConfig:
            most = block_config.registers and min(block_config.registers, REGISTERS_PER_SM // (warps * WARP))
            elements = block_config.thread_elements * 4 // self.wide.itemsize
            return BlockConfig(elements // 2 if self.is_heavy else elements, warps, most)

        block_config = SUMMING_COLUMNS if column_major and self.chained else WHOLE[kind]
        if not (self.has_vectors or self.chained) and width * length <= LARGEST_HALVED:
            block_config = block_config._replace(
                thread_elements=SHORT_ELEMENTS if length <= WARP else block_config.thread_elements // 2
            )
        limits = self.normalizer.registers
        if (limit := limits.columns if column_major else limits.rows) and self.has_vectors:
            block_config = block_config._replace(registers=limit)
        block_config = sized(
            block_config,
            max(block_config.warps, width * length // (WARP * sized(block_config, 1).thread_elements)),
        )
        if block_config.warps <= MOST_WARPS:
            return block_config, block_config.warps * WARP * block_config.thread_elements // length, length
        block_config = SPLIT[kind] if is_plain or self.chained else UNALIGNED[kind]
        has_wide_weights = self.roles.weight and not self.by_planes and self.specs[0].dtype.itemsize == 4
        if kind == 1 and (has_wide_weights or (column_major and not is_plain)):  # they would spill
            block_config = block_config._replace(registers=None)
        if self.by_planes and is_plain:  # so that two programs take turns
            block_config = block_config._replace(registers=block_config.registers or SPLIT[1].registers)
        if limits.split and is_plain:
            block_config = block_config._replace(registers=limits.split)
        block_config = sized(block_config, block_config.warps)
        return block_config, width, block_config.warps * WARP * block_config.thread_elements // width

    @property
    def groups(self) -> int:
        """Of lanes that share a tile."""
        return max(1, -(-count(self.axes[1]) // self.shape[1]))

    @functools.cached_property
    def chunks(self) -> tuple[int, int]:
        """Their number and length. All those of a line must be able to run at once."""
        ((_, warps, _), width, length), size = self.shape, count(self.axes[0])
        most, tiles = (
            max(1, min(MOST_CHUNKS, warps * WARP // width, self.num_sms)),
            max(1, -(-size // length)),
        )
        read = width * size * sum(self.specs[i].dtype.itemsize for i in self.moved[: self.roles.streamed])
        by_rows = not any(self.column_major)  # whose bits must not depend on how many there are
        fills = by_rows or self.groups >= WALKERS_PER_SM * self.num_sms
        # Chunks of single elements are too few at a time to cover their waits.
        is_walked = fills and read <= WALKED_BYTES and not (self.has_vectors or self.chained)
        if is_walked or self.walker:
            return 1, tiles * length
        if tiles <= most:
            return tiles, length
        wanted = (
            most if self.chained or by_rows else min(most, -(-WALKERS_PER_SM * self.num_sms // self.groups))
        )
        each = -(-tiles // wanted)
        return -(-tiles // each), each * length

    @property
    def chains(self) -> int:
        if not self.chained:
            return self.groups
        (_, warps, registers), width, _ = self.shape
        running = self.num_sms * (REGISTERS_PER_SM // ((registers or 255) * warps * WARP))
        least_rounds = -(-LEAST_SUMMED_LANES // width)
        rounds = max(-(-self.groups // max(1, running // self.chunks[0])), min(least_rounds, self.groups))
        return -(-self.groups // rounds)

    @functools.cached_property
    def tile(self) -> Tile:
        (line, lanes), ((elements, warps, _), width, length) = self.axes, self.shape
        widest = max(self.specs[i].dtype.itemsize for i in self.tiled)
        vector = min(VECTOR_BYTES // widest, elements)
        run = min(vector, length) if count(line) % min(vector, length) == 0 else 1

        # Short columns give up wide loads, so that a thread holds each of its lanes whole.
        across = min(vector, width, elements // length or vector)

        def vector_of(i: int) -> int:
            fast, slow, wanted = (lanes, line, across) if self.column_major[i] else (line, lanes, run)
            return self.vector_of(i, fast, slow, wanted) if i in self.tiled else 1

        least = min(LEAST_SEGMENTS, length // run) if run > 1 else min(WARP, length // LEAST_STEPS)
        segments = max(1, length // elements, least)
        vectors, (chunks, chunk_length) = tuple(map(vector_of, range(len(self.specs)))), self.chunks
        slots = warps * WARP // width if chunks > 1 else 0
        return Tile(
            width,
            length,
            segments * run,
            run,
            self.column_major,
            vectors,
            self._plane(length) if self.by_planes else 0,
            chunk_length > length,
            slots,
            self.normalizer.late if self.chained and not self.is_heavy else 0,
            SPIN_LIMIT,
        )

    @property
    def plane_dims(self) -> Dims:
        """Those at the start of the line that share a weight."""
        weights = (*self.sums, *self.weights)
        return tuple(itertools.takewhile(lambda dim: not any(dim.strides[i] for i in weights), self.axes[0]))

    def _plane(self, length: int) -> int:
        if len(self.plane_dims) == len(self.axes[0]):
            return length
        return next(n for n in (length, *PLANES, 1) if n <= length and count(self.plane_dims) % n == 0)

    @property
    def is_quick(self) -> bool:
        """Against stages, which read twice. For rows, the batch has no say."""
        line, tile = self.axes[0], self.tile
        if self.sums and tile.plane < min(PLANES[-1], tile.length):  # the sums would be as large as the input
            return False
        if any(self.column_major):
            return all(self.column_major[i] for i in self.moved) and not (tile.walked or tile.slots)
        bytes_read = count(line) * sum(self.specs[i].dtype.itemsize for i in self.streamed)
        return bytes_read <= LONGEST_HELD_BYTES and all(
            operand_strides(line, i) == (1,)
            or (tile.vectors[i] > 1 and line[0].size >= WARP)
            or count(line) == 1
            for i in self.moved
        )
