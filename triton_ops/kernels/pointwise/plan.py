"""Chooses a pointwise kernel and its launch shape from the operands' layouts.

Every fact that a launch compiles in multiplies the variants that a changing size can meet. Sizes
therefore fall into a few classes, and are either multiples of a whole vector or unaligned.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from triton_ops import iterator
from triton_ops.iterator import Dim, Dims, count
from triton_ops.kernels.common.axis import (
    has_vector_strides,
    index_bits,
    index_type,
    make_axis,
    operand_strides,
)
from triton_ops.kernels.common.blocks import share
from triton_ops.kernels.common.tiling import SHORT_SIDE, Tiling, choose_tiling
from triton_ops.kernels.pointwise.expression import Expression
from triton_ops.kernels.pointwise.kernel import Access, flat_kernel, narrow_kernel, tiled_kernel
from triton_ops.runtime.launch import (
    TRITON_TYPES,
    VECTOR_BYTES,
    WARP,
    KernelArg,
    Launch,
    OperandSpec,
    Path,
    integer,
    pointer,
)
from triton_ops.sizes import cdiv

FLAT_WARPS = 4
VECTORS_PER_THREAD = 2
TILE_WARPS = 8
TILE_SIDE = 64
SMALL_MATRIX_BYTES = 4096
NARROW_WARPS = 4
NARROW_CHANNELS = 4
# A warp's stores to packed channels leave gaps that the next ones fill; wider ones halve the speed.
NARROW_VECTOR_BYTES = 8


def _problem(expression: Expression, specs: Sequence[OperandSpec]) -> "_Problem":
    return _Problem(
        expression, specs, iterator.iterate(specs[0].layout.shape, tuple(x.layout for x in specs))
    )


def flat(expression: Expression, specs: Sequence[OperandSpec]) -> Launch:
    """As `plan`, for a step that needs each block to be a run of the first output's elements."""
    return _problem(expression, specs).flat()


def plan(expression: Expression, specs: Sequence[OperandSpec]) -> Launch:
    """The launch that computes the leading streams, which have one shape and elements, from the others."""
    problem = _problem(expression, specs)
    tiling = choose_tiling(problem.dims, problem.itemsizes)
    if tiling is None:
        return problem.flat()
    if tiling.transposed and (narrow := problem.narrow(tiling)):
        return narrow
    # The L1 cache serves a flat walk over a few rows side by side, or over matrices smaller than a tile.
    columns, rows = count(tiling.columns), count(tiling.rows)
    small = max(columns, rows) <= TILE_SIDE and columns * rows * max(problem.itemsizes) <= SMALL_MATRIX_BYTES
    return problem.flat() if columns <= SHORT_SIDE or small else problem.tiled(tiling)


@dataclass(frozen=True)
class _Problem:
    expression: Expression
    specs: Sequence[OperandSpec]
    dims: Dims

    @property
    def outputs(self) -> range:
        return range(len(self.expression.results))

    @property
    def itemsizes(self) -> list[int]:
        """0 for an input that is a single value."""
        return [
            spec.dtype.itemsize if i in self.outputs or any(dim.strides[i] for dim in self.dims) else 0
            for i, spec in enumerate(self.specs)
        ]

    def vector(self, vector_bytes: int = VECTOR_BYTES) -> int:
        """One width for all, set by the widest type, keeps an element in one thread from load to store."""
        return vector_bytes // max(self.itemsizes)

    def width(self, operand: int, vector: int, along: Dims, other_strides: Sequence[int] = ()) -> int:
        """`vector` if the operand can be read in whole aligned vectors along these dims, else 1."""
        spec = self.specs[operand]
        aligned = spec.aligned and all(step % vector == 0 for step in (spec.start or 0, *other_strides))
        return vector if aligned and has_vector_strides(along, operand, vector) else 1

    def launch(
        self, kernel: Any, path: str, programs: int, warps: int, bits: int, widths: Sequence[int], *args: Any
    ) -> Launch:
        operands = tuple(
            KernelArg("i64") if spec.is_number else pointer(spec.dtype, width)
            for spec, width in zip(self.specs, widths)
        )
        access = Access(
            words=tuple(TRITON_TYPES[spec.dtype] if spec.is_number else None for spec in self.specs),
            starts=tuple(
                None if spec.start is None or spec.is_number else integer(spec.start, 64, width)
                for spec, width in zip(self.specs, widths)
            ),
        )
        shared = (operands, self.expression, access, index_type(bits))
        return Launch(
            kernel, programs, warps, (*shared, *args), Path(path, bits), asserts=self.expression.divides
        )

    def flat(self) -> Launch:
        operands = range(len(self.specs))
        vector = self.vector()
        programs, blocks = share(count(self.dims), FLAT_WARPS, VECTORS_PER_THREAD * vector)
        bits = index_bits(self.dims, blocks.masked)
        widths = [self.width(i, vector, self.dims) for i in operands]
        path = "dense" if all(operand_strides(self.dims, i) in ((0,), (1,)) for i in operands) else "flat"
        axis = make_axis(self.dims, bits, widths, run=vector)
        return self.launch(flat_kernel, path, programs, FLAT_WARPS, bits, widths, axis, blocks)

    def narrow(self, tiling: Tiling) -> Launch | None:
        """None unless the two fastest dims are a few channels and whole vectors of pixels."""
        channel, pixel = sorted(self.dims[:2], key=lambda dim: dim.size)
        vector = self.vector(NARROW_VECTOR_BYTES)
        packed = tuple(pair == (1, channel.size) for pair in zip(channel.strides, pixel.strides))
        if channel.size > NARROW_CHANNELS or pixel.size % vector:
            return None
        if any(packed[i] == packed[0] for i in tiling.transposed):
            return None
        if any(packed[i] != packed[0] for i in self.outputs):
            return None
        if packed[0] and max(self.itemsizes) > 1:  # the flat walk keeps up with all but bytes
            return None

        lanes = Dim(vector, tuple(1 if p else stride for p, stride in zip(packed, pixel.strides)))
        walk = iterator.coalesce((lanes, pixel.split(vector)[1], *self.dims[2:]))
        block = WARP * NARROW_WARPS * vector
        bits = index_bits(self.dims, block * channel.size)
        steps = [vector if p else stride for p, stride in zip(packed, channel.strides)]
        widths = [self.width(i, vector, walk, [step]) for i, step in enumerate(steps)]
        pixels = make_axis(walk, bits, widths, run=vector, size_multiple=vector)
        step_args = tuple(integer(step, bits, width) for step, width in zip(steps, widths))
        programs = cdiv(count(walk), block)
        args = (pixels, step_args, packed, channel.size, vector, block)
        return self.launch(narrow_kernel, "narrow", programs, NARROW_WARPS, bits, widths, *args)

    def tiled(self, tiling: Tiling) -> Launch:
        columns, rows, batch, transposed, downwards = tiling
        vector = self.vector()
        short = count(rows) <= SHORT_SIDE
        if short and transposed:  # one tile covers the rows; the batch keeps a wide tile full
            columns, batch = columns + batch, ()
        # Short rows come in several heights already, so they get no aligned variant.
        row_multiple = 1 if short or count(rows) % vector else vector
        column_multiple = 1 if count(columns) % vector else vector

        reads, widths = [], []
        for i in range(len(self.specs)):
            unread = i in self.outputs or self.specs[i].is_number
            reads.append("not" if unread else _read_as(columns, rows, i, i in transposed))
            down = reads[i] in ("transposed", "column")
            along, others = (rows, columns + batch) if down else (columns, rows + batch)
            multiple = row_multiple if down else column_multiple
            widths.append(self.width(i, multiple, along, [dim.strides[i] for dim in others]))

        height, width = _tile_shape(count(columns), count(rows), downwards, aligned_output=widths[0] > 1)
        if self.expression.steps and max(self.itemsizes) == 8:  # a wider tile would take all registers
            width = min(width, TILE_SIDE**2 // height)
        bits = index_bits(self.dims, max(height, width))
        axes = (
            make_axis(columns, bits, widths, column_multiple, column_multiple),
            make_axis(rows, bits, widths, row_multiple, row_multiple),
            make_axis(batch, bits, widths),
        )
        programs = cdiv(count(columns), width) * cdiv(count(rows), height) * count(batch)
        # Triton converts narrower types before it widens them anyway, and a copy has one value only.
        needs_anchor = self.expression.steps and any(self.itemsizes[i] >= 4 for i in transposed)
        anchor = reads.index("tile") if needs_anchor and "tile" in reads else None
        args = (*axes, tuple(reads), anchor, tuple(w > 1 for w in widths), height, width, downwards)
        return self.launch(tiled_kernel, "tiled", programs, TILE_WARPS, bits, widths, *args)


def _read_as(columns: Dims, rows: Dims, operand: int, transposed: bool) -> str:
    if operand_strides(rows, operand) == (0,):
        return "row"
    if operand_strides(columns, operand) == (0,):
        return "column"
    return "transposed" if transposed else "tile"


def _tile_shape(columns: int, rows: int, downwards: bool, aligned_output: bool) -> tuple[int, int]:
    height = 4 if downwards else next((h for h in (4, 16, SHORT_SIDE) if rows <= h), TILE_SIDE)
    width = TILE_SIDE**2 // height
    # An unaligned row of a tile ends in two partly written sectors; longer rows have fewer ends.
    if not aligned_output and height == TILE_SIDE and columns > width:
        width *= 2
    return height, width
