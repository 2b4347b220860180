"""Plans a normalization: its tile, its chunks, and the reductions that finish its sums."""

import functools
import itertools
import math
from typing import NamedTuple

import torch

from triton_ops import iterator
from triton_ops._compat import language
from triton_ops.iterator import Dim, Dims, Ints, Layout, contiguous_strides, count
from triton_ops.kernels.common.axis import index_bits, index_type, make_axis, operand_strides
from triton_ops.kernels.common.tiling import move_inward, neighbours
from triton_ops.kernels.normalize.args import Args, Rules, Tile
from triton_ops.kernels.normalize.kernel import normalize_kernel
from triton_ops.kernels.normalize.normalizer import Normalizer
from triton_ops.kernels.normalize.problem import LEAST_SEGMENTS, OVERHANG, Problem, crosses_lanes
from triton_ops.kernels.normalize.staged import plan as staged_plan
from triton_ops.kernels.reduce import plan as reduce_plan, reducers
from triton_ops.runtime.launch import (
    VECTOR_BYTES,
    WARP,
    KernelArg,
    Launch,
    OperandSpec,
    Path,
    Stages,
    integer,
    pointer,
)
from triton_ops.sizes import cdiv, double_bits, next_power_of_2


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
PREFETCHED_BYTES = 4 << 20  # what the memory delivers in the time of a load or two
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


class _Held(Problem):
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
        if len(crossing) > 1:
            lanes = move_inward(lanes, crossing[-1])
        elif self.roles.result and count(line) * self.specs[0].dtype.itemsize < SHORT_ROW_BYTES:
            lanes = move_inward(lanes, 0)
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
        line, kind, column_major = (
            self.axes[0],
            0 if self.chained else min(self.normalizer.held or self.roles.streamed, 2),
            any(self.column_major),
        )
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
        stepped = not column_major and any(line[0].strides[i] > 1 for i in self.moved)
        is_plain = self.has_vectors and self.wide.itemsize == 4 and not stepped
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
        if fills and read <= WALKED_BYTES and not (self.has_vectors or self.chained):
            return 1, tiles * length  # chunks of single elements are too few at a time to cover their waits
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


def _tries(first: Normalizer, tile: Tile, may_overflow: bool) -> tuple[Rules, Rules]:
    """Without need of a second try, the first has no check."""
    second = first.second_try if may_overflow else None
    rules = Rules(first.summarize, first.merge, first.emit, first.weigh, second and first.fits, None)
    if second is None:
        return rules, rules
    length = max(tile.span, tile.length // 8)
    small = tile._replace(length=length, walked=tile.walked or length < tile.length)
    return rules, Rules(second.summarize, second.merge, second.emit, second.weigh, second.fits, small)


def _launch(problem: _Held) -> Launch:
    (line, lanes), tile, (chunks, chunk_length) = problem.axes, problem.tile, problem.chunks
    bits, roles, normalizer = index_bits((*line, *lanes), OVERHANG), problem.roles, problem.normalizer
    config = problem.config
    types = [problem.wide if i in problem.sums else spec.dtype for i, spec in enumerate(problem.specs)]
    operands = tuple(
        KernelArg("i64") if x.is_number else pointer(dtype) for x, dtype in zip(problem.specs, types)
    )
    line_bytes = count(line) * sum(problem.specs[i].dtype.itemsize for i in problem.streamed)
    args = (
        (*operands, pointer(torch.int64)) if chunks > 1 else operands,
        *_tries(normalizer, tile, config.may_overflow),
        Args(
            # No hints on strides: the kernel marks whole vectors itself.
            make_axis(lanes, bits, [1] * len(types)),
            make_axis(line, bits, [1] * len(types), tile.run),
            tile,
            roles,
            config,
            integer(problem.chains, bits),
            integer(chunks, bits),
            integer(chunk_length, bits),
            integer(-(-PREFETCHED_BYTES // max(1, line_bytes)), bits),
            integer(double_bits(problem.number), 64),
            index_type(bits),
        ),
    )
    words = (
        problem.groups * tile.width * chunks * normalizer.parts * problem.wide.itemsize // 4
        if chunks > 1
        else 0
    )
    strategy = "columns" if any(problem.column_major) else "rows"
    strategy = f"walked {strategy}" if tile.walked else strategy
    path = Path(f"split {strategy}" if chunks > 1 else strategy, bits)
    _, warps, registers = problem.shape[0]
    return Launch(
        normalize_kernel,
        problem.chains * chunks,
        warps,
        args,
        path,
        words,
        registers,
        contracts=normalizer.contracts,
    )


def _partial_sums(problem: _Held, i: int) -> tuple[Ints, Ints]:
    """Their shape, and the strides of the sum `i` that they go into."""
    (line, lanes), plane = problem.axes, problem.tile.plane
    if not plane:
        return (problem.chains, count(line)), (0, 1)
    outer = (*line[len(problem.plane_dims) :], *lanes)[::-1]
    planes = cdiv(count(problem.plane_dims), plane)
    return (*(dim.size for dim in outer), planes), (*(dim.strides[i] for dim in outer), 0)


def _held(problem: _Held) -> Stages:
    first, places = _launch(problem), list(range(len(problem.specs)))
    reductions, temporaries = [], []
    for k, i in enumerate(problem.sums):
        (shape, strides), places[i] = _partial_sums(problem, i), len(places) + k
        partial = OperandSpec(
            Layout(shape, contiguous_strides(shape)), problem.wide, problem.wide, aligned=True
        )
        kept = tuple(size if stride else 1 for size, stride in zip(shape, strides))
        specs = [problem.specs[i]._replace(layout=Layout(kept, strides)), partial]
        dims = [dim for dim, stride in enumerate(strides) if not stride]
        temporaries.append((math.prod(shape), problem.wide))
        if 0 not in kept:
            is_packed = problem.normalizer.weigh is not None
            total = (
                reducers.packed_total(problem.wide)
                if is_packed
                else reducers.total(problem.wide, problem.wide)
            )
            work = reduce_plan.plan(total, dims, specs, problem.num_sms)
            reductions.append((work, (i, places[i])))
    return Stages(((first, tuple(places)), *reductions), tuple(temporaries), first.path)


def holds_whole_lines(problem: Problem) -> bool:
    """Whether a tile has all of a line, so that `summarize` may reduce it again and again."""
    tile = _Held(**vars(problem)).tile
    return not (tile.walked or tile.slots)


def plan(problem: Problem) -> Stages:
    """On the problem's operands."""
    held, normalizer = _Held(**vars(problem)), problem.normalizer
    if normalizer.staging is None:
        return _held(held)
    can_hold = normalizer.summarize is not None and 0 not in problem.specs[problem.streamed[0]].layout.shape
    return _held(held) if can_hold and held.is_quick else staged_plan.plan(problem)
