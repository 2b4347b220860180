"""Plans the stages: which dims are lanes, the tiles, and the chunks.

The normalized dims along which a weight changes are *kept* among the lanes. So are those that make the lanes
long enough for vectors. A *team* is the lanes that differ only in kept dims, and share their statistics.
"""

import functools
import math
from collections.abc import Sequence

from triton_ops.iterator import Dim, Dims, Ints, coalesce, count
from triton_ops.kernels.common.axis import index_bits, index_type, make_axis
from triton_ops.kernels.common.tiling import BURST_BYTES, neighbours, rows_to_fill
from triton_ops.kernels.normalize.args import Roles, Tile
from triton_ops.kernels.normalize.normalizer import STAGED_PARTS
from triton_ops.kernels.normalize.problem import LEAST_SEGMENTS, OVERHANG, Problem, crosses_lanes
from triton_ops.kernels.normalize.staged import kernel
from triton_ops.runtime.launch import VECTOR_BYTES, WARP, KernelArg, Launch, Path, Stages, integer, pointer
from triton_ops.sizes import cdiv, double_bits, next_power_of_2

WARPS, REGISTERS, PROGRAMS_PER_SM = 8, 128, 2
LOADS = 8  # of vectors that a thread has in flight in the first stage
EMIT_WARPS, EMIT_LOADS, EMIT_TILES = 4, 8, 2
WIDEST_BYTES = 256
CROSSED_WIDTH = 32  # of a tile whose operands differ in their order
LEAST_ROUNDS = 4  # of loads for a chunk of one sample, so that its state weighs little in a large batch
MOST_SLABS = 512  # for a chunk, since rounding errors add up along it
SHORT_RUN, LEAST_LINE = 512, 16  # a run shorter than the first is kept, if that leaves a line of the second
MERGED_LENGTHS, MERGED_ENTRIES = (8, 64, 512), 512


def _extended(dims: Sequence[Dim], *columns: Sequence[int]) -> Dims:
    """With the strides of further operands."""
    return tuple(Dim(dim.size, (*dim.strides, *more)) for dim, *more in zip(dims, *columns))


def _dense(dims: Sequence[Dim], step: int) -> list[int]:
    return [step * count(dims[:k]) for k in range(len(dims))]


def _picked(dims: Sequence[Dim], operands: Sequence[int]) -> Dims:
    """As an axis takes them: at least one, and no other beside an empty one."""
    if count(dims) <= 1:
        return (Dim(count(dims), (0,) * len(operands)),)
    return coalesce([Dim(dim.size, tuple(dim.strides[i] for i in operands)) for dim in dims])


class _Staged(Problem):
    """Two more operands follow the problem's: the partial states, and the merged ones."""

    @property
    def lead(self) -> int:
        return self.streamed[-1]

    @property
    def has_state(self) -> bool:
        return bool(self.roles.result) and self.normalizer.summarize is not None

    @property
    def itemsize(self) -> int:
        return max(self.specs[i].dtype.itemsize for i in self.moved)

    @property
    def vector(self) -> int:
        return VECTOR_BYTES // max(self.itemsize, self.wide.itemsize // 2)

    def _ordered(self, dims: Sequence[Dim]) -> list[Dim]:
        return sorted(dims, key=lambda dim: dim.strides[self.lead] or dim.strides[self.moved[-1]])

    @functools.cached_property
    def parts(self) -> tuple[Dims, Dims, Dims]:
        """The line, the kept dims, and those of the teams."""
        shape = self.specs[self.lead].layout.shape
        dims = list(map(Dim, shape, zip(*(x.layout.broadcast_to(shape) for x in self.specs))))
        teams = coalesce(self._ordered([dim for k, dim in enumerate(dims) if k not in self.dims]))
        kept: list[Dim] = []
        line: list[Dim] = []
        for dim in coalesce(self._ordered([dims[k] for k in self.dims])):
            (kept if any(dim.strides[i] for i in (*self.sums, *self.weights)) else line).append(dim)
        if line and count(dims):
            step = line[0].strides[self.lead]
            across = [dim for dim in self._ordered([*kept, *teams]) if dim.strides[self.lead] < step]
            if fold := self._fold(across, line[0]):
                folded, line[0] = line[0].split(fold)
                kept.append(folded)
            elif not across and count(line[1:]) >= LEAST_LINE and not self._reads_well(line):
                kept.append(line.pop(0))
        return tuple(line), tuple(kept), teams

    def _fold(self, across: Sequence[Dim], first: Dim) -> int:
        """So many positions make whole bursts of lanes that are few or odd in number. 0 if one will do."""
        row = count(across)
        if not across or any(first.strides[i] != row for i in self.moved):
            return 0
        fold = rows_to_fill(BURST_BYTES, row * self.itemsize, first.size, most=BURST_BYTES)
        return fold if fold > 1 else 0

    def _reads_well(self, line: Sequence[Dim]) -> bool:
        """Along the first dim."""
        size, strides = line[0]
        in_step = not any(0 < dim.strides[i] < strides[i] for dim in line[1:] for i in self.moved)
        return in_step and (
            size >= SHORT_RUN or (size % self.vector == 0 and size * self.itemsize >= 2 * BURST_BYTES)
        )

    @functools.cached_property
    def axes(self) -> tuple[Dims, Dims]:
        """The line and the lanes, for the problem's operands."""
        (line, kept, teams), operands = self.parts, range(len(self.specs))
        return _picked(line, operands), _picked(self._ordered([*kept, *teams]), operands)

    @functools.cached_property
    def column_major(self) -> tuple[bool, ...]:
        (line, lanes), is_a_row = self.axes, count(self.axes[0]) == 1
        return tuple(
            i in self.moved and (is_a_row or crosses_lanes(line, lanes, i)) for i in range(len(self.specs))
        )

    @functools.cached_property
    def side_by_side(self) -> int:
        """How many lanes are, in memory. A batch of samples does not count."""
        (line, lanes), crossing = self.axes, [i for i in self.moved if self.column_major[i]]
        return neighbours(lanes, crossing[0], line[0].strides[crossing[0]]) if crossing else 1

    def tile(self, elements: int, warps: int) -> Tile:
        """Of about so many, for the problem's operands."""
        (line, lanes), vector = self.axes, self.vector
        longest = next_power_of_2(max(count(line), 1))
        if not any(self.column_major):
            width = max(1, elements // longest)
        else:
            is_crossed = not all(self.column_major[i] for i in self.moved)
            most = CROSSED_WIDTH if is_crossed else WIDEST_BYTES // self.itemsize
            width = min(most, next_power_of_2(min(self.side_by_side, BURST_BYTES // self.itemsize)))
            while width < most and self.side_by_side % (2 * width) == 0:
                width *= 2
            width = min(elements, max(width, elements // longest))
        length = elements // width
        by_rows = not all(self.column_major[i] for i in self.moved)
        run = vector if by_rows and length >= vector and count(line) % vector == 0 else 1

        def vector_of(i: int) -> int:
            fast = (lanes, line, min(vector, width)) if self.column_major[i] else (line, lanes, run)
            return self.vector_of(i, *fast) if i in self.moved else 1

        vectors = tuple(map(vector_of, range(len(self.specs))))
        span = length
        if width > 1 and not any(self.column_major):  # a thread keeps to one row, whose constants are costly
            span = min(length, max(LEAST_SEGMENTS, warps * WARP // width) * run)
        return Tile(width, length, span, run, self.column_major, vectors, 1, False, 0, 0, 0)

    @functools.cached_property
    def slab(self) -> Tile:
        return self.tile(WARPS * WARP * self.vector, WARPS)

    def _loads(self, wanted: int, tile: Tile) -> int:
        """For each streamed input. Single elements take a register each."""
        has_vectors = all(tile.vectors[i] > 1 for i in self.streamed)
        return max(1, wanted // len(self.streamed) // (1 if has_vectors else self.vector // 2))

    @property
    def slabs(self) -> int:
        return 1 if count(self.axes[0]) <= 2 * self.slab.length else self._loads(LOADS, self.slab)

    @functools.cached_property
    def chunks(self) -> int:
        """Enough for one sample to fill the GPU, so that no bit depends on the others."""
        rounds = cdiv(count(self.axes[0]), self.slabs * self.slab.length)
        running = max(1, PROGRAMS_PER_SM * self.num_sms // cdiv(self.side_by_side, self.slab.width))
        is_whole = any(self.column_major) and count(self.axes[1]) == self.side_by_side and 0 in self.dims
        wanted = min(running, rounds if is_whole else rounds // LEAST_ROUNDS)
        waves = cdiv(rounds * self.slabs, MOST_SLABS * running)
        return max(1, min(rounds, wanted * waves))

    @functools.cached_property
    def with_states(self) -> tuple[Dims, Dims, Dims]:
        """`parts`, with the strides of the partial and the merged states."""
        (line, kept, teams), entry = self.parts, self.chunks * STAGED_PARTS
        return (
            _extended(line, [0] * len(line), [0] * len(line)),
            _extended(kept, _dense(kept, entry), [0] * len(kept)),
            _extended(teams, _dense(teams, entry * count(kept)), _dense(teams, STAGED_PARTS)),
        )

    @functools.cached_property
    def path(self) -> Path:
        line, kept, teams = self.with_states
        name = "staged" if self.has_state or self.sums else "given"
        order = "columns" if any(self.column_major) else "rows"
        bits = max(
            index_bits((*line, *kept, *teams), OVERHANG), index_bits((Dim(self.states, (1,)),), OVERHANG)
        )
        return Path(f"{name} {order}", bits)

    @property
    def states(self) -> int:
        """The size of the partial ones."""
        return count(self.parts[1]) * count(self.parts[2]) * self.chunks * STAGED_PARTS

    def pointers(self, operands: Sequence[int]) -> tuple[KernelArg, ...]:
        own = len(self.specs)
        return tuple(
            pointer(self.specs[i].dtype) if i < own else pointer(self.wide, STAGED_PARTS) for i in operands
        )

    def multiples(self, operands: Sequence[int]) -> list[int]:
        return [1 if i < len(self.specs) else STAGED_PARTS for i in operands]

    def sweep(
        self, operands: Sequence[int], roles: Roles, tile: Tile, chunks: int
    ) -> tuple[kernel.Sweep, int]:
        """And the number of programs."""
        (line, kept, teams), bits = self.with_states, self.path.index_bits
        lanes = _picked(self._ordered([*kept, *teams]), operands)
        column_major, vectors = (
            tuple(each[i] if i < len(each) else default for i in operands)
            for each, default in ((tile.column_major, False), (tile.vectors, 1))
        )
        abreast = max(1, cdiv(self.side_by_side, tile.width))
        args = kernel.Sweep(
            make_axis(lanes, bits, self.multiples(operands)),
            make_axis(_picked(line, operands), bits, [1] * len(operands), tile.run),
            tile._replace(column_major=column_major, vectors=vectors),
            roles,
            self.config,
            integer(abreast, bits),
            integer(chunks, bits),
            integer(double_bits(self.number), 64),
            index_type(bits),
        )
        return args, max(1, cdiv(count(lanes), abreast * tile.width)) * abreast * chunks

    def summarize(self) -> tuple[Launch, Ints]:
        operands = (len(self.specs), *range(self.streamed.start, len(self.specs)))
        roles = self.roles._replace(result=0, stats=1, weight_sum=0, bias_sum=0)
        sweep, programs = self.sweep(operands, roles, self.slab, self.chunks)
        args = self.pointers(operands), self.normalizer.staging, self.slabs, sweep
        return Launch(
            kernel.summarize_kernel, programs, WARPS, args, self.path, registers=REGISTERS
        ), operands

    def merge(self, *, state: bool, sums: bool) -> tuple[Launch, Ints]:
        """Into the teams' states, or else into the weights' gradients, or into both where those are alike."""
        (_, kept, teams), partial, bits = self.with_states, len(self.specs), self.path.index_bits
        weight = self.weights[: self.roles.weight] if state and self.normalizer.staging.weighted else ()  # type: ignore[union-attr]
        operands = (*([partial + 1] if state else ()), *(self.sums if sums else ()), partial, *weight)
        chunks = Dim(self.chunks, (*[0] * partial, STAGED_PARTS, 0))
        lanes, entries = (
            _picked(
                [dim for dim in (chunks, *kept, *teams) if bool(dim.strides[operands[0]]) == moves], operands
            )
            for moves in (True, False)
        )
        length = next((n for n in MERGED_LENGTHS if count(entries) <= n), MERGED_LENGTHS[-1])
        width = max(1, MERGED_ENTRIES // length)
        weight_sum, bias_sum = (self.roles.weight_sum, self.roles.bias_sum) if sums else (0, 0)
        roles = Roles(int(state), 0, weight_sum, bias_sum, 0, 0, len(weight), 0)
        merging = kernel.Merging(
            make_axis(lanes, bits, self.multiples(operands)),
            make_axis(entries, bits, self.multiples(operands)),
            width,
            length,
            roles,
            bool(weight) and any(dim.strides[-1] for dim in entries),
            index_type(bits),
        )
        args = self.pointers(operands), self.normalizer.staging, merging
        return Launch(
            kernel.merge_kernel, max(1, cdiv(count(lanes), width)), 4, args, self.path, pdl=True
        ), operands

    def emit(self) -> tuple[Launch, Ints]:
        own, bits, size = len(self.specs), self.path.index_bits, count(self.axes[0])
        operands = (*(i for i in range(own) if i not in self.sums), *([own + 1] if self.has_state else ()))
        tile = self.tile(EMIT_WARPS * WARP * self.vector * self._loads(EMIT_LOADS, self.slab), EMIT_WARPS)
        chunk_length = EMIT_TILES * tile.length
        roles = self.roles._replace(weight_sum=0, bias_sum=0)
        sweep, programs = self.sweep(operands, roles, tile, max(1, cdiv(size, chunk_length)))
        shape = self.specs[self.lead].layout.shape
        sizes = (
            integer(programs, bits),
            integer(chunk_length, bits),
            integer(math.prod(shape[k] for k in self.dims), 64),
        )
        args = self.pointers(operands), self.normalizer.staging, sizes, self.has_state, sweep
        return Launch(kernel.emit_kernel, programs, EMIT_WARPS, args, self.path, pdl=self.has_state), operands


def plan(problem: Problem) -> Stages:
    """On the problem's operands."""
    staged = _Staged(**vars(problem))
    _, kept, teams = staged.parts
    has_state, sums = staged.has_state, problem.sums
    in_one = has_state and all(
        not any(dim.strides[i] for dim in kept) and all(dim.strides[i] for dim in teams) for i in sums
    )
    steps = [staged.summarize()] if has_state or sums else []
    if sums and not in_one:
        steps.append(staged.merge(state=False, sums=True))
    if has_state:
        steps.append(staged.merge(state=True, sums=in_one and bool(sums)))
    temporaries = [(staged.states, problem.wide), (count(teams) * STAGED_PARTS, problem.wide)][
        : bool(steps) + has_state
    ]
    if problem.roles.result:
        steps.append(staged.emit())
    return Stages(tuple(steps), tuple(temporaries), staged.path)
