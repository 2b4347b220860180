"""Fills a tensor from regions of others, each a strided copy by the pointwise kernels."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from triton_ops import iterator
from triton_ops.iterator import Ints, Layout, with_size
from triton_ops.kernels.common.axis import has_vector_strides, index_bits, index_type, make_axis
from triton_ops.kernels.common.blocks import share
from triton_ops.kernels.common.tiling import SHORT_SIDE, choose_tiling
from triton_ops.kernels.layout.kernel import Box, interleaved_kernel
from triton_ops.kernels.pointwise import plan as pointwise_plan
from triton_ops.kernels.pointwise.expression import copying
from triton_ops.runtime.launch import (
    SECTOR_BYTES,
    TRITON_TYPES,
    VECTOR_BYTES,
    KernelArg,
    Launch,
    OperandSpec,
    Path,
    Stages,
    integer,
    pointer,
)

REGIONS_PER_LAUNCH = 8
MOST_INTERLEAVED, INTERLEAVED_WARPS = 4, 8
SHORT_RUN_BYTES, LONG_RUN_BYTES = 512, 1 << 16
SMALL_BYTES = 8 << 20  # for so few, a second launch costs more than reading single elements


class Region(NamedTuple):
    """A box of the target, and where it comes from. A number fills all places that no tensor does."""

    corner: Ints
    shape: Ints
    source: int
    strides: Ints  # in the source
    start: int = 0  # in the source
    shift: int = 0  # in the target, by which the box may wrap around its rows


def offset(corner: Sequence[int], strides: Ints) -> int:
    return sum(index * stride for index, stride in zip(corner, strides))


def with_borders(inner: Region, target: Layout, filler: int) -> list[Region]:
    """All of the target: boxes of the number `filler`, and then `inner`."""
    (box, onto), zeros, borders = target, (0,) * len(target.shape), []
    corner = zeros
    for dim in sorted(range(len(box)), key=lambda dim: -onto[dim]):  # the slowest have the longest runs
        first, size = inner.corner[dim], inner.shape[dim]
        for start, length in ((0, first), (first + size, box[dim] - first - size)):
            borders.append(Region(with_size(corner, dim, start), with_size(box, dim, length), filler, zeros))
        corner, box = with_size(corner, dim, first), with_size(box, dim, size)
    return [*borders, inner]


def plan(target: OperandSpec, sources: Sequence[OperandSpec], regions: Sequence[Region]) -> Stages:
    """The operands are the target and the sources."""
    regions = [region for region in regions if 0 not in region.shape]
    groups = _groups(sources, regions)
    steps = _interleaved(target, sources, regions, len(groups)) or _one_by_one(target, sources, groups)
    paths = [launch.path for launch, _ in steps]
    strategies = " + ".join(sorted({path.strategy for path in paths}))
    return Stages(tuple(steps), (), Path(strategies, max((path.index_bits for path in paths), default=32)))


def _ends(
    target: OperandSpec, sources: Sequence[OperandSpec], region: Region
) -> tuple[OperandSpec, OperandSpec]:
    onto = target.layout.strides
    return (
        target._replace(layout=Layout(region.shape, onto), start=offset(region.corner, onto) + region.shift),
        sources[region.source]._replace(layout=Layout(region.shape, region.strides), start=region.start),
    )


def _groups(sources: Sequence[OperandSpec], regions: Sequence[Region]) -> list[list[Region]]:
    """Like regions share a launch."""
    groups: list[tuple[object, list[Region]]] = []  # no dict: a hash would tie the plan to these very sizes
    for region in regions:
        kind = region.shape, region.strides, sources[region.source].dtype
        if (alike := next((group for other, group in groups if other == kind), None)) is None:
            groups.append((kind, alike := []))
        alike.append(region)
    return [group for _, group in groups]


def _one_by_one(
    target: OperandSpec, sources: Sequence[OperandSpec], groups: Sequence[Sequence[Region]]
) -> list[tuple[Launch, Ints]]:
    steps = []
    for group in groups:
        for first in range(0, len(group), REGIONS_PER_LAUNCH):
            batch = group[first : first + REGIONS_PER_LAUNCH]
            targets, inputs = zip(*(_ends(target, sources, region) for region in batch))
            launch = pointwise_plan.plan(copying(target.dtype, len(batch)), targets + inputs)
            steps.append((launch, (0,) * len(batch) + tuple(1 + region.source for region in batch)))
    return steps


def _split_runs(place: OperandSpec) -> int:
    """How many of the box's runs end inside a sector, which must then be read from memory first."""
    dims = iterator.iterate(place.layout.shape, (place.layout,))
    if not dims or dims[0].strides != (1,):
        return iterator.count(dims)
    splits = any(count * place.dtype.itemsize % SECTOR_BYTES for count in (dims[0].size, place.start or 0))
    return iterator.count(dims[1:]) if splits else 0


def _is_transposed(place: OperandSpec, source: OperandSpec) -> bool:
    """In more rows than the L1 cache serves side by side."""
    dims = iterator.iterate(place.layout.shape, (place.layout, source.layout))
    tiling = choose_tiling(dims, (place.dtype.itemsize, source.dtype.itemsize))
    return tiling is not None and bool(tiling.transposed) and iterator.count(tiling.columns) > SHORT_SIDE


def _interleaving_pays(
    target: OperandSpec, ends: Sequence[tuple[OperandSpec, OperandSpec]], launches: int
) -> bool:
    size = math.prod(target.layout.shape) * target.dtype.itemsize
    # With more regions than an element has bytes, the walk is bound by instructions.
    longest = LONG_RUN_BYTES if len(ends) <= target.dtype.itemsize else SHORT_RUN_BYTES
    is_small = launches > 1 and size <= SMALL_BYTES
    pays = is_small or sum(_split_runs(place) for place, _ in ends) * longest >= size
    return pays and not any(_is_transposed(*pair) for pair in ends)


def _interleaved(
    target: OperandSpec, sources: Sequence[OperandSpec], regions: Sequence[Region], launches: int
) -> list[tuple[Launch, Ints]]:
    """One walk that writes whole sectors but reads single elements. Nothing if that does not pay."""
    copied = [region for region in regions if not sources[region.source].is_number]
    if len(regions) < 2 or not 0 < len(copied) <= MOST_INTERLEAVED or any(region.shift for region in regions):
        return []
    ends = [_ends(target, sources, region) for region in copied]
    if not _interleaving_pays(target, ends, launches):
        return []

    shape = target.layout.shape
    cuts = [dim for dim, size in enumerate(shape) if any(region.shape[dim] != size for region in copied)]
    reads = [
        tuple(stride if size > 1 else 0 for size, stride in zip(region.shape, region.strides))
        for region in copied
    ]
    units = [tuple(int(dim == cut) for dim in range(len(shape))) for cut in cuts]
    dims = iterator.iterate(shape, (target.layout, *(Layout(shape, strides) for strides in reads + units)))
    vector = VECTOR_BYTES // max(spec.dtype.itemsize for pair in ends for spec in pair)
    programs, blocks = share(iterator.count(dims), INTERLEAVED_WARPS, vector)
    reaches = (source.start + source.layout.span for _, source in ends if source.start is not None)
    bits = index_bits(dims, blocks.whole) if all(reach <= iterator.INT32_MAX for reach in reaches) else 64
    width = vector if target.aligned and has_vector_strides(dims, 0, vector) else 1
    boxes = tuple(
        Box(
            integer(region.start - offset(region.corner, strides), bits),
            *(tuple(integer(each[cut], bits) for cut in cuts) for each in (region.corner, region.shape)),
        )
        for region, strides in zip(copied, reads)
    )
    numbers = list({region.source for region in regions if sources[region.source].is_number})
    operands = (
        pointer(target.dtype, width),
        *(pointer(sources[region.source].dtype) for region in copied),
        *(KernelArg("i64") for _ in numbers),
    )
    word = TRITON_TYPES[sources[numbers[0]].dtype] if numbers else None
    axis = make_axis(dims, bits, [width] + [1] * len(reads + units), run=width)
    args = (operands, word, index_type(bits), boxes, axis, blocks)
    launch = Launch(interleaved_kernel, programs, INTERLEAVED_WARPS, args, Path("interleaved", bits))
    return [(launch, (0, *(1 + source for source in [region.source for region in copied] + numbers)))]
