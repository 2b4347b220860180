"""Plans a normalisation: its tile, its pieces, and the reductions that finish its sums over the lanes."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton

from triton_ops import _compat, dtypes, iterator
from triton_ops.iterator import Dim, Dims, Ints, Layout, count
from triton_ops.kernels import reduce_plan, reducers
from triton_ops.kernels.axis import index_bits, index_type, make_axis, moves_in_vectors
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
from triton_ops.kernels.normalise import Form, Roles, Rules, Task, Tile, normalise_kernel
from triton_ops.kernels.normalisers import Normaliser
from triton_ops.kernels.numerics import double_bits
from triton_ops.kernels.tiling import neighbours, sooner


class Crew(NamedTuple):
    """The size of a program."""

    thread_elements: int  # of 32 bits
    warps: int  # the least, where a program takes whole lines
    registers: int | None = None  # with sums, the limit tells how many programs run at once


# By the number of streamed inputs, with 0 for a kernel with sums.
WHOLE = {1: Crew(32, 4), 2: Crew(16, 4), 0: Crew(16, 4, 128)}
SUMMING_ACROSS = Crew(16, 4, 168)
# A split line waits for its slowest piece, so more of it must be in flight.
SPLIT = {1: Crew(64, 4, 128), 2: Crew(32, 8), 0: Crew(16, 8, 128)}
PREFETCHED_BYTES = 4 << 20  # what the memory delivers in the time of a load or two
MOST_WARPS = 16
REGISTERS_PER_PROCESSOR = 1 << 16
LEAST_SEGMENTS = 8  # neighbouring threads then read a cache line at once
LEAST_STEPS = 4  # of single elements for a thread in a short row, which share its shuffles and its logarithm
LARGEST_HALVED = 2048  # up to this tile, threads take half as many single elements, which each need a mask
SHORT_ELEMENTS = 8  # of unaligned rows that a warp could hold
SHORT_ROW_BYTES = 128  # shorter rows share cache lines with their neighbours in the result
WALKED_BYTES = 64 << 10  # so much for each running program stays in the L2 cache between two walks
LEAST_LANES_ACROSS = 16  # of 32 bits
MOST_PIECES = 64
WALKERS_PER_PROCESSOR = 2
LEAST_SUMMED_LANES = 4  # for each chain, so that its sums weigh little beside its inputs
PATIENCE = 0 if _compat.INTERPRETING else 256  # the interpreter runs one program after another
_OVERHANG = 1 << 24


@dataclass(frozen=True)
class Job:
    normaliser: Normaliser
    roles: Roles
    streams: tuple[Stream, ...]
    """In the order of the roles. They broadcast to the first streamed input."""
    dims: Ints
    wide: torch.dtype
    number: float
    processors: int

    @property
    def sums(self) -> range:
        first = self.roles.result + self.roles.stats
        return range(first, first + self.roles.weight_sum + self.roles.bias_sum)

    @property
    def moved(self) -> list[int]:
        """The operands that make the traffic."""
        return [*range(self.sums.stop, self.sums.stop + self.roles.streamed), *range(self.roles.result)]

    @property
    def tiled(self) -> list[int]:
        return [
            *self.moved,
            *range(len(self.streams) - self.roles.weight - self.roles.bias, len(self.streams)),
        ]

    @functools.cached_property
    def axes(self) -> tuple[Dims, Dims]:
        """The line, and the lanes in the order of an operand that is fastest along them."""
        shape, layouts = self.streams[self.moved[0]].layout.shape, tuple(x.layout for x in self.streams)
        nothing = (0,) * len(layouts)
        splits = {lead: iterator.split(shape, layouts, self.dims, lead) for lead in self.moved}
        # The result comes first: scattered stores cost more than scattered loads.
        crossing = [i for i in sorted(splits) if _is_across(*splits[i], i)]
        line, lanes = splits[crossing[0] if crossing else self.moved[0]]
        if len(crossing) > 1:
            lanes = sooner(lanes, crossing[-1])
        elif self.roles.result and count(line) * self.streams[0].dtype.itemsize < SHORT_ROW_BYTES:
            lanes = sooner(lanes, 0)
        return tuple(  # type: ignore[return-value]
            dims if count(dims) > 1 else (Dim(count(dims), nothing),) for dims in (line, lanes)
        )

    @functools.cached_property
    def across(self) -> tuple[bool, ...]:
        return tuple(i in self.moved and _is_across(*self.axes, i) for i in range(len(self.streams)))

    @property
    def has_vectors(self) -> bool:
        line, lanes = self.axes
        size = lanes[0].size if any(self.across) else count(line)
        return size % min(triton.next_power_of_2(max(count(line), 2)), VECTOR_BYTES // 2) == 0

    @property
    def least_width(self) -> int:
        """Enough lanes for a burst of memory, as far as they are neighbours."""
        (line, lanes), widths = self.axes, [1]
        for i in (i for i in self.moved if self.across[i]):
            wanted = LEAST_LANES_ACROSS * (2 if self.streams[i].dtype.itemsize <= 2 else 1)
            widths.append(min(wanted, triton.next_power_of_2(neighbours(lanes, i, line[0].strides[i]))))
        return max(widths)

    @functools.cached_property
    def shape(self) -> tuple[Crew, int, int]:
        """The program, and the tile's width and length."""
        line, kind, across = self.axes[0], 0 if self.sums else self.roles.streamed, any(self.across)
        length, width = triton.next_power_of_2(max(count(line), 2)), self.least_width

        def sized(crew: Crew, warps: int) -> Crew:
            most = crew.registers and min(crew.registers, REGISTERS_PER_PROCESSOR // (warps * WARP))
            return Crew(crew.thread_elements * 4 // self.wide.itemsize, warps, most)

        crew = SUMMING_ACROSS if across and self.sums else WHOLE[kind]
        if not (self.has_vectors or self.sums) and width * length <= LARGEST_HALVED:
            crew = crew._replace(
                thread_elements=SHORT_ELEMENTS if length <= WARP else crew.thread_elements // 2
            )
        limits = self.normaliser.registers
        if (limit := limits.columns if across else limits.rows) and self.has_vectors:
            crew = crew._replace(registers=limit)
        crew = sized(crew, max(crew.warps, width * length // (WARP * sized(crew, 1).thread_elements)))
        if crew.warps <= MOST_WARPS:
            return crew, crew.warps * WARP * crew.thread_elements // length, length
        stepped = not across and any(line[0].strides[i] > 1 for i in self.moved)
        is_plain = self.has_vectors and self.wide.itemsize == 4 and not stepped
        crew = SPLIT[kind] if is_plain or self.sums else Crew(WHOLE[kind].thread_elements, 8)
        if self.roles.weight and kind == 1 and self.streams[0].dtype.itemsize == 4:
            crew = crew._replace(registers=None)  # with 32-bit weights beside the piece, it would spill
        if limits.split and is_plain:
            crew = crew._replace(registers=limits.split)
        crew = sized(crew, crew.warps)
        return crew, width, crew.warps * WARP * crew.thread_elements // width

    @property
    def groups(self) -> int:
        """Of lanes that share a tile."""
        return max(1, -(-count(self.axes[1]) // self.shape[1]))

    @functools.cached_property
    def pieces(self) -> tuple[int, int]:
        """Their number and length. All those of a line must be able to run at once."""
        ((_, warps, _), width, length), size = self.shape, count(self.axes[0])
        most, tiles = (
            max(1, min(MOST_PIECES, warps * WARP // width, self.processors)),
            max(1, -(-size // length)),
        )
        read = width * size * sum(self.streams[i].dtype.itemsize for i in self.moved[: self.roles.streamed])
        fills = self.groups >= WALKERS_PER_PROCESSOR * self.processors
        if fills and read <= WALKED_BYTES and not (self.has_vectors or self.sums):
            return 1, tiles * length  # pieces of single elements are too few at a time to cover their waits
        if tiles <= most:
            return tiles, length
        wanted = most if self.sums else min(most, -(-WALKERS_PER_PROCESSOR * self.processors // self.groups))
        each = -(-tiles // wanted)
        return -(-tiles // each), each * length

    @property
    def chains(self) -> int:
        if not self.sums:
            return self.groups
        (_, warps, registers), width, _ = self.shape
        running = self.processors * (REGISTERS_PER_PROCESSOR // ((registers or 255) * warps * WARP))
        least_rounds = -(-LEAST_SUMMED_LANES // width)
        rounds = max(-(-self.groups // max(1, running // self.pieces[0])), min(least_rounds, self.groups))
        return -(-self.groups // rounds)

    @functools.cached_property
    def tile(self) -> Tile:
        (line, lanes), ((elements, warps, _), width, length) = self.axes, self.shape
        widest = max(self.streams[i].dtype.itemsize for i in self.tiled)
        vector = min(VECTOR_BYTES // widest, elements)
        run = min(vector, length) if count(line) % min(vector, length) == 0 else 1

        def vector_of(i: int) -> int:
            fast, slow, wanted = (lanes, line, min(vector, width)) if self.across[i] else (line, lanes, run)
            starts = (count(fast), *(dim.strides[i] for dim in slow))
            whole = self.streams[i].aligned and all(n % wanted == 0 for n in starts)
            return wanted if i in self.tiled and whole and moves_in_vectors(fast, i, wanted) else 1

        least = min(LEAST_SEGMENTS, length // run) if run > 1 else min(WARP, length // LEAST_STEPS)
        segments = max(1, length // elements, least)
        vectors, (pieces, stretch) = tuple(map(vector_of, range(len(self.streams)))), self.pieces
        seats = warps * WARP // width if pieces > 1 else 0
        return Tile(
            width, length, segments * run, run, self.across, vectors, stretch > length, seats, PATIENCE
        )


def _is_across(line: Dims, lanes: Dims, operand: int) -> bool:
    along = line[0].strides[operand] if line else 0
    return bool(lanes) and 0 < lanes[0].strides[operand] < along


def _tries(first: Normaliser, tile: Tile, may_overflow: bool) -> tuple[Rules, Rules]:
    """Without need of a second try, the first has no check."""
    second = first.second_try if may_overflow else None
    rules = Rules(first.summarise, first.merge, first.emit, first.weigh, second and first.fits, None)
    if second is None:
        return rules, rules
    length = max(tile.span, tile.length // 8)
    small = tile._replace(length=length, walked=tile.walked or length < tile.length)
    return rules, Rules(second.summarise, second.merge, second.emit, second.weigh, second.fits, small)


def _launch(job: Job) -> Launch:
    (line, lanes), tile, (pieces, stretch) = job.axes, job.tile, job.pieces
    bits, roles, normaliser = index_bits((*line, *lanes), _OVERHANG), job.roles, job.normaliser
    inputs = job.streams[job.sums.stop :][: roles.streamed + roles.given]
    weights = job.streams[job.sums.stop + len(inputs) :][: roles.weight]
    coarse = bool(roles.result) and job.streams[0].dtype in dtypes.HALVES
    form = Form(
        TRITON_TYPES[job.wide],
        tuple(TRITON_TYPES[x.computed_as] for x in inputs),
        coarse,
        normaliser.variant,
        normaliser.padding,
        any(dtypes.fills_range(x.computed_as, job.wide) for x in (*inputs[: roles.streamed], *weights)),
    )
    types = [job.wide if i in job.sums else stream.dtype for i, stream in enumerate(job.streams)]
    line_bytes = count(line) * sum(x.dtype.itemsize for x in inputs[: roles.streamed])
    args = (
        tuple(map(pointer, types + [torch.int64] * (pieces > 1))),
        *_tries(normaliser, tile, form.may_overflow),
        Task(
            # No hints on strides: the kernel marks whole vectors itself.
            make_axis(lanes, bits, [1] * len(types)),
            make_axis(line, bits, [1] * len(types), tile.run),
            tile,
            roles,
            form,
            integer(job.chains, bits),
            integer(pieces, bits),
            integer(stretch, bits),
            integer(-(-PREFETCHED_BYTES // max(1, line_bytes)), bits),
            integer(double_bits(job.number), 64),
            index_type(bits),
        ),
    )
    words = job.groups * tile.width * pieces * normaliser.parts * job.wide.itemsize // 4 if pieces > 1 else 0
    path = "split " * (pieces > 1) + "walked " * tile.walked + ("columns" if any(job.across) else "rows")
    _, warps, registers = job.shape[0]
    return Launch(normalise_kernel, job.chains * pieces, warps, args, f"{path}, {bits}-bit", words, registers)


def plan(job: Job, outputs: Sequence[int], inputs: Sequence[int], operands: int) -> Stages:
    """`outputs` and `inputs` are the places of the job's streams among the call's `operands`."""
    first, size = _launch(job), count(job.axes[0])
    partial = Stream(Layout((job.chains, size), (size, 1)), job.wide, job.wide, aligned=True)
    picks = [operands + job.sums.index(i) if i in job.sums else place for i, place in enumerate(outputs)]
    steps: list[tuple[Launch | Stages, Ints]] = [(first, (*picks, *inputs))]
    for i in job.sums if size else ():
        total = job.streams[i]._replace(layout=Layout((1, size), (size, 1)))
        reducer = reducers.packed_total(job.wide)
        steps.append(
            (reduce_plan.plan(reducer, [0], [total, partial], job.processors), (outputs[i], picks[i]))
        )
    return Stages(tuple(steps), ((job.chains * size, job.wide),) * len(job.sums), first.path)
