"""Plans a loss and its gradient: which way the threads run, and how much a program takes."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from triton_ops import dtypes, iterator
from triton_ops.iterator import Dim, Dims, Ints, count
from triton_ops.kernels.common.axis import has_whole_vectors, index_bits, index_type, make_axis
from triton_ops.kernels.common.tiling import SHORT_LINE, first_stride, in_blocks, is_column_major, neighbours
from triton_ops.kernels.loss.gradient import gradient_kernel
from triton_ops.kernels.loss.kernel import SUM_PARTS, loss_kernel, total_kernel
from triton_ops.kernels.loss.tiles import Args, Config, Places
from triton_ops.kernels.reduce.kernel import Tile
from triton_ops.runtime.launch import (
    TRITON_TYPES,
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

WARPS, MOST_WARPS = 4, 8
LONG_ROW, LONG_ROW_WARPS = 1 << 18, 16  # such rows are often too few to fill the GPU
THREAD_ELEMENTS = 16  # of up to 32 bits, in one tile
SLOT_ELEMENTS = 128  # of a whole row. Joining slots and finishing a lane cost as much as some tens
SHORT_ROW = 64  # of which a thread takes parts of several
MOST_SHORT_ROWS = 256
LEAST_PEELED = 512
FEW_CLASSES = 256  # a thread walks so many by itself
LINE_BYTES = 128
GATHERED_LANES, GATHERING_WARPS = 4096, 16  # for one program that reads only the targets' elements
TOTAL_BLOCK, TOTAL_WARPS = 2048, 16
LONGEST_IN_FLOAT32 = 1 << 24  # beyond it, a thread's running sum would collect too much error
OVERHANG = 1 << 16


class Options(NamedTuple):
    normalizes: bool
    reduction: str
    ignore_index: int
    smoothing: float
    cap: float  # 0 for none
    classes: int  # of which the line may be a part
    parts: int  # of the stats
    part_stride: int


@dataclass(frozen=True)
class Problem:
    specs: Mapping[str, OperandSpec]
    """By the names in `Places`, and in the order of the operands. Their layouts broadcast to `shape`."""
    shape: Ints
    dim: int
    options: Options

    def position(self, name: str) -> int:
        return list(self.specs).index(name)

    @property
    def is_gradient(self) -> bool:
        return "incoming" in self.specs

    @property
    def lead(self) -> int:
        """Scattered stores cost more than scattered loads."""
        return self.position("result" if self.is_gradient else "logits")

    @property
    def soft(self) -> bool:
        return self.specs["target"].dtype.is_floating_point

    @property
    def dense(self) -> bool:
        return self.soft or self.options.smoothing > 0

    @property
    def tiled(self) -> list[str]:
        """The operands that are read or written a tile at a time."""
        wanted = {"result": self.is_gradient, "logits": True, "target": self.soft, "weight": self.dense}
        return [name for name in self.specs if wanted.get(name)]

    @property
    def wide(self) -> torch.dtype:
        factors = (x for name, x in self.specs.items() if name in (*self.tiled, "weight"))
        has_doubles = any(x.dtype == torch.float64 for x in factors)
        is_long = self.options.normalizes and self.shape[self.dim] > LONGEST_IN_FLOAT32
        return torch.float64 if has_doubles or is_long else torch.float32

    @functools.cached_property
    def axes(self) -> tuple[Dims, Dims]:
        """The line and the lanes."""
        layouts, nothing = tuple(x.layout for x in self.specs.values()), (0,) * len(self.specs)
        line, lanes = iterator.split(self.shape, layouts, (self.dim,), self.lead)
        if count(line) <= SHORT_LINE:
            lanes = in_blocks(lanes, self.position("target"))
        return line or (Dim(1, nothing),), lanes if count(lanes) > 1 else (Dim(count(lanes), nothing),)

    @property
    def column_major(self) -> bool:
        along, between = (first_stride(dims, self.lead) for dims in self.axes)
        return is_column_major(between, along, also_if_broadcast=True)

    def _has_vectors(self, name: str, fast: Dims, slow: Dims, vector: int) -> bool:
        return self.specs[name].aligned and has_whole_vectors(fast, slow, self.position(name), vector)

    def _is_in_step(self, name: str, vector: int) -> bool:
        """Whether its rows start at the same place in a vector as those of the lead."""
        (line, lanes), i, lead = self.axes, self.position(name), list(self.specs.values())[self.lead]
        are_alike = all((dim.strides[i] - dim.strides[self.lead]) % vector == 0 for dim in lanes)
        is_aligned = self.specs[name].aligned and lead.aligned
        return i == self.lead or (line[0].strides[i] == 1 and is_aligned and are_alike)

    def _tile(self, width: int, segments: int, steps: int, run: int, vectors: Mapping[str, int]) -> Tile:
        by_operand = tuple(vectors.get(name, 1) for name in self.specs)
        return Tile(width, segments, steps, run, self.column_major, 0, "", by_operand)

    def _columns(self, vector: int) -> tuple[Tile, int]:
        (line, lanes), lead = self.axes, list(self.specs)[self.lead]
        vector = min(vector, 4)  # each lane of a thread has a state of its own
        while vector > 1 and not self._has_vectors(lead, lanes, line, vector):
            vector //= 2
        warps, width, itemsize = WARPS, WARPS * WARP * vector, self.specs[lead].dtype.itemsize
        if count(line) > FEW_CLASSES:  # there may be few lanes, so their threads share the line
            near = next_power_of_2(min(neighbours(lanes, self.lead, line[0].strides[self.lead]), LINE_BYTES))
            warps, width = (
                MOST_WARPS * (1 if self.is_gradient else 2),
                max(vector, min(near, LINE_BYTES // itemsize)),
            )
        vectors = {name: vector for name in self.tiled if self._has_vectors(name, lanes, line, vector)}
        steps = 4 if self.dense or (self.is_gradient and vector * itemsize == VECTOR_BYTES) else 8
        return self._tile(width, warps * WARP * vector // width, steps, 1, vectors), warps

    def _rows(self, vector: int) -> tuple[Tile, int]:
        (line, lanes), lead = self.axes, list(self.specs)[self.lead]
        elements = vector * 4 if self.is_gradient else min(vector * 4, THREAD_ELEMENTS)
        share = elements if self.is_gradient else SLOT_ELEMENTS  # the gradient joins no slots
        warps = LONG_ROW_WARPS if count(line) > LONG_ROW else MOST_WARPS
        most = (WARPS if self.is_gradient else warps) * WARP
        length = next_power_of_2(max(min(count(line), most * share), 2))
        run = min(vector, length)
        if not self._has_vectors(lead, line, lanes, run):
            if length > LEAST_PEELED and line[0].strides[self.lead] == 1:
                threads = max(WARP, length // share)
                vectors = {name: run for name in self.tiled if self._is_in_step(name, run)}
                return self._tile(1, threads, elements // run, run, vectors)._replace(
                    peels=1
                ), threads // WARP
            run, elements = 1, min(elements, THREAD_ELEMENTS)  # each has a mask
        # Neighbouring threads read at least a burst of memory at once, unless the rows are shorter.
        least = 4 if run > 1 or length <= SHORT_ROW else 16
        segments = min(most, max(length // share, min(least, length // run)))
        threads, steps = max(segments, WARPS * WARP), min(elements, length // segments) // run
        is_light = length <= SHORT_ROW and not (self.dense or self.is_gradient)
        area = threads * (2 * THREAD_ELEMENTS if is_light else elements)
        width = min(area // (segments * steps * run), MOST_SHORT_ROWS)
        vectors = {name: run for name in self.tiled if self._has_vectors(name, line, lanes, run)}
        return self._tile(width, segments, steps, run, vectors), threads // WARP

    @functools.cached_property
    def program(self) -> tuple[Tile, int]:
        """Its tile and its warps."""
        if not (self.options.normalizes or self.is_gradient):
            return self._tile(GATHERED_LANES, 1, 1, 1, {}), GATHERING_WARPS
        vector = VECTOR_BYTES // max(self.specs[name].dtype.itemsize for name in self.tiled)
        return self._columns(vector) if self.column_major else self._rows(vector)

    @property
    def groups(self) -> int:
        """Of lanes that share a tile. Without lanes, one program still writes the sums."""
        return max(1, cdiv(count(self.axes[1]), self.program[0].width))

    @functools.cached_property
    def bits(self) -> int:
        return index_bits((*self.axes[0], *self.axes[1]), OVERHANG)

    def launch(self, kernel: Any, programs: int, *more: Any, result: torch.dtype | None = None) -> Launch:
        (line, lanes), (tile, warps), options, bits = self.axes, self.program, self.options, self.bits
        types = {name: spec.dtype for name, spec in self.specs.items()} | (
            {"result": result} if result else {}
        )
        config = Config(
            TRITON_TYPES[self.wide],
            options.normalizes,
            self.soft,
            self.dense,
            options.cap > 0,
            "first" in self.specs,
            options.reduction != "none",
            options.reduction == "mean",
            options.parts,
            self.specs["result"].dtype in dtypes.HALVES,
            self.lead,
        )
        args = Args(
            # No hints on strides: the kernels mark whole vectors themselves.
            make_axis(lanes, bits, [1] * len(types), 1, max(tile.vectors) if tile.column_major else 1),
            make_axis(line, bits, [1] * len(types)),
            Places(**{name: k for k, name in enumerate(self.specs)}),
            tile,
            config,
            integer(options.ignore_index, 64),
            integer(options.classes, 64),
            integer(double_bits(options.smoothing), 64),
            integer(double_bits(options.cap), 64),
            integer(options.part_stride, 64),
            index_type(bits),
        )
        operands = tuple(KernelArg("i64") if name == "first" else pointer(x) for name, x in types.items())
        is_gathered = not (options.normalizes or self.is_gradient)
        path = Path("gathered" if is_gathered else "columns" if tile.column_major else "rows", bits)
        asserts = not (self.soft or (self.is_gradient and options.normalizes))
        return Launch(kernel, programs, warps, (operands, args, *more), path, asserts=asserts)


def plan_loss(problem: Problem) -> Launch | Stages:
    """The result and the total are the first two operands."""
    groups, averages = problem.groups, problem.options.reduction == "mean"
    # A variant for one program would save a launch only on batches that are seldom so small.
    is_alone = not problem.options.normalizes and groups == 1
    if is_alone or problem.options.reduction == "none":
        return problem.launch(loss_kernel, groups, problem.options.reduction != "none")
    first, sums = problem.launch(loss_kernel, groups, False, result=torch.float64), len(problem.specs)
    operands = tuple(
        map(pointer, (problem.specs["result"].dtype, problem.specs["total"].dtype, torch.float64))
    )
    args = operands, integer(groups, 32), TOTAL_BLOCK, averages
    last = Launch(total_kernel, 1, TOTAL_WARPS, args, first.path, pdl=True)
    steps = (first, (sums, *range(1, sums))), (last, (0, 1, sums))
    return Stages(steps, ((groups * SUM_PARTS, torch.float64),), first.path)


def plan_gradient(problem: Problem) -> Launch:
    tile, size = problem.program[0], count(problem.axes[0])
    length = tile.steps * tile.segments * tile.run
    # A lane's factors cost as much as a few of its elements, so a program with many takes more of each.
    chunk_length = length if tile.width == 1 else max(2 * length, FEW_CLASSES)
    chunks = cdiv(size, chunk_length)
    more = integer(chunks, 32), integer(chunk_length, problem.bits)
    return problem.launch(gradient_kernel, problem.groups * chunks, *more)
