"""The launches of a scatter by sorting: number the terms' slots, sort by those, and reduce each segment."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from triton_ops import flags, iterator
from triton_ops.iterator import Dim, Dims, Ints
from triton_ops.kernels.common.axis import index_dtype, index_type, make_axis
from triton_ops.kernels.indexing import radix_sort, segments
from triton_ops.kernels.indexing.addressing import Bundle, bundle_of, widest_vector
from triton_ops.kernels.indexing.scatter_problem import Scatter
from triton_ops.kernels.indexing.steps import Operand, Steps
from triton_ops.runtime.launch import TRITON_TYPES, WARP, Launch, Path, integer
from triton_ops.sizes import cdiv

CHUNK, PLANES_CHUNK = 32, 16  # where a thread's neighbours have other slots, they all wait for a long one
WARPS, CHUNK_WARPS = 4, 8
WIDEST_BUNDLE = 8
TILE_SLOTS = 16
UNROLL, PARTIAL_VALUES = 4, 16  # what a thread loads at once: terms, and values of partial states
FEW_THREADS_PER_SM, DEEPER = 512, 2  # so few have the registers to load so many times more
KEY_WARPS, KEY_BLOCK = 4, 1024
SEARCH_WARPS, SEARCH_BLOCK = 4, 256
TERMS_PER_SLOT = 4  # from which the walk follows the source's rows, and not the table's
SLOTS_PER_TERM = 4  # up to which a walk over all slots beats a copy and a walk over the terms

_SOURCE, _PARTIAL, _TARGET, _START, _NUMBER = range(5)
"""The strides of a walk. The last counts slots, terms or chunks."""


class _Planner:
    def __init__(self, steps: Steps, scatter: Scatter) -> None:
        self.steps, self.scatter = steps, scatter
        addressing, target = scatter.addressing, scatter.target
        lanes, source = addressing.lanes, addressing.plain_strides(scatter.source)
        self.term_dims = [d for d in range(len(addressing.shape)) if d not in lanes]
        self.count = math.prod(addressing.shape[d] for d in self.term_dims)
        self.term_strides = tuple(source[d] for d in self.term_dims if addressing.shape[d] > 1)

        # By the table's dims: how far terms reach, the source's strides along lanes, and the slots' numbers.
        reach = {dim: addressing.shape[d] for d, dim in enumerate(addressing.follows) if dim is not None}
        self.shape = tuple(reach.get(dim, size) for dim, size in enumerate(target.shape))
        self.lanes = {addressing.follows[d]: source[d] for d in lanes}
        order = sorted(range(len(self.shape)), key=lambda dim: (target.strides[dim], -dim))
        self.order = [dim for dim in order if self.shape[dim] > 1]
        self.numbering, self.slots = [0] * len(self.shape), 1
        for dim in (dim for dim in self.order if dim not in self.lanes):
            self.numbering[dim], self.slots = self.slots, self.slots * self.shape[dim]
        rows = [dim for dim in self.order if self.lanes.get(dim) == 1 and self.shape[dim] >= WARP]
        if rows and rows[0] != self.order[0] and self.count >= TERMS_PER_SLOT * self.slots:
            self.order.sort(key=lambda dim: dim != rows[0])

        has_planes = (
            bool(self.order) and self.order[0] not in self.lanes and any(d in self.lanes for d in self.order)
        )
        self.chunk = min(CHUNK, PLANES_CHUNK) if has_planes else CHUNK
        spans = [x.spec.layout.span for x in (target, scatter.start, scatter.source, *addressing.indices)]
        most = max(*spans, scatter.terms, 4 * self.count, 2 * self.slots)
        self.bits = 64 if flags.force_int64_index or most > iterator.INT32_MAX - (1 << 16) else 32

    def _run(
        self,
        kernel: Any,
        size: int,
        block: int,
        warps: int,
        operands: Sequence[tuple[Operand, int]],
        *args: Any,
    ) -> None:
        """Each operand comes with its alignment."""
        pointers, is_first = tuple(x.argument(unit) for x, unit in operands), kernel is segments.keys_kernel
        args = pointers, index_type(self.bits), *args, block
        launch = Launch(
            kernel,
            cdiv(size, block),
            warps,
            args,
            Path("sorted", self.bits),
            pdl=not is_first,
        )
        asserts = is_first and self.scatter.checks
        self.steps.run(replace(launch, asserts=asserts), *(x for x, _ in operands))

    def _sorted(self, unit: int) -> Operand:
        """The terms' pairs, with their offsets in that unit."""
        scatter, addressing, bits = self.scatter, self.scatter.addressing, self.bits
        source = tuple(stride // unit for stride in addressing.plain_strides(scatter.source))
        dims = addressing.dims(source, addressing.table_strides(tuple(self.numbering)))
        pairs = self.steps.scratch((self.count, 2), index_dtype(bits))
        walk = iterator.coalesce([dims[d] for d in reversed(self.term_dims)])
        terms = make_axis(walk, bits, [1] * (2 + len(addressing.indices)))
        bounds = addressing.bounds(scatter.target.shape, self.numbering, bits)
        # No kernel runs after a refusal, so a bad index needs no key of its own, which might cost a pass.
        greatest = self.slots - (scatter.checks and scatter.skipped < 0)
        dropped = integer(greatest, bits), integer(scatter.skipped, bits)
        args = terms, bounds, addressing.wraps, scatter.checks, dropped
        operands = [(pairs, 2), *((x, 1) for x in addressing.indices)]
        self._run(segments.keys_kernel, self.count, KEY_BLOCK, KEY_WARPS, operands, *args)
        return radix_sort.sort(self.steps, pairs, greatest, bits)

    def _starts(self, pairs: Operand, by_terms: bool) -> Operand:
        queries = self.count if by_terms else self.slots + 1
        found = self.steps.scratch((queries,), pairs.dtype)
        args = integer(self.count, self.bits), integer(queries, self.bits), by_terms
        self._run(
            segments.starts_kernel, queries, SEARCH_BLOCK, SEARCH_WARPS, [(found, 1), (pairs, 1)], *args
        )
        return found

    def _with_lanes_joined(self, strides: Mapping[int, Ints]) -> dict[int, int]:
        """The sizes of the dims, in order. Lanes that continue the ones before count as more of those."""
        sizes: dict[int, int] = {}
        for d in self.order:
            last = next(reversed(sizes), -1)
            if (
                last in self.lanes
                and d in self.lanes
                and strides[d] == tuple(n * sizes[last] for n in strides[last])
            ):
                sizes[last] *= self.shape[d]
            else:
                sizes[d] = self.shape[d]
        return sizes

    def _bundled(self, start: Operand) -> tuple[Bundle, dict[int, Dim]]:
        """The table's dims in the bundle's units, as yet without the strides of the partial states.

        A bundle lies along the nearest lanes. If slots are nearer still, neighbouring threads take those.
        """
        source, target = self.scatter.source, self.scatter.target
        starts = start.spec.layout.broadcast_to(target.shape)
        strides = {
            d: (self.lanes.get(d, 0), 0, target.strides[d], starts[d], self.numbering[d]) for d in self.order
        }
        sizes = self._with_lanes_joined(strides)
        along, bundle = next((d for d in sizes if d in self.lanes), None), Bundle.of_one(4)
        if along is not None:
            others: list[Ints] = [tuple(strides[d][k] for d in sizes if d != along) for k in range(4)]
            others[_SOURCE] += self.term_strides
            is_nearest = along == self.order[0]
            most = min(WIDEST_BUNDLE, widest_vector(source)) if is_nearest else WIDEST_BUNDLE
            lane = Dim(sizes[along], strides[along])
            found = bundle_of((source, target, target, start), lane, others, most, self.bits)
            bundle = found if not is_nearest or max(found.units) > 1 else bundle

        def in_units(d: int, width: int) -> Dim:
            scaled = (stride * width // unit for stride, unit in zip(strides[d], (*bundle.units, 1)))
            return Dim(sizes[d] // width, tuple(scaled))

        return bundle, {d: in_units(d, bundle.width if d == along else 1) for d in sizes}

    def _with_partials(self, dims: dict[int, Dim], chunks: int) -> tuple[dict[int, Dim], int, int]:
        """Also the strides between chunks and between a bundle's elements. They follow the walk's order."""
        found, between, step = dict(dims), None, 1
        for d, (size, strides) in dims.items():
            if d in self.lanes:
                found[d], step = Dim(size, (strides[_SOURCE], step, *strides[_TARGET:])), step * size
            elif between is None:
                between, step = step, step * chunks
        return (found, step, step * chunks) if between is None else (found, between, step)

    def _over(self, count: int, dims: dict[int, Dim]) -> Dims:
        """A walk with so many terms or chunks in the place of the slots."""
        lanes = [x for d, x in dims.items() if d in self.lanes]
        first = next((k for k, d in enumerate(dims) if d not in self.lanes), len(lanes))
        return iterator.coalesce([*lanes[:first], Dim(count, (0, 0, 0, 0, 1)), *lanes[first:]])

    def _in_tiles(self, dims: dict[int, Dim]) -> Dims:
        """A walk over the table. If the source is transposed, a warp takes a few slots of several lines."""
        addressing, found = self.scatter.addressing, dict(dims)
        source = addressing.plain_strides(self.scatter.source)
        across = (dim for d, dim in enumerate(addressing.follows) if source[d] == 1 and dim not in self.lanes)
        lines = next((dim for dim in across if dim in self.order[1:]), None)
        if lines is None or self.order[0] in self.lanes or found[self.order[0]].size % TILE_SLOTS:
            return iterator.coalesce(list(found.values()))
        inner, outer = found.pop(self.order[0]).split(TILE_SLOTS)
        return iterator.coalesce([inner, found.pop(lines), outer, *found.values()])

    def _reduction(self, bundle: Bundle, walk: Dims, is_long: bool = True) -> segments.Reduction:
        """`is_long` says that a thread is likely to read many terms."""
        if (monoid := self.scatter.monoid) is None:
            return segments.Reduction(*[None] * 8)
        types, is_sum = tuple(TRITON_TYPES[x] for x in monoid.state), self.scatter.reduce in ("sum", "mean")
        depth = DEEPER if is_long and iterator.count(walk) <= FEW_THREADS_PER_SM * self.steps.num_sms else 1
        terms = UNROLL if bundle.units[_SOURCE] == bundle.width else 1
        unroll = depth * terms, depth * max(1, min(UNROLL, PARTIAL_VALUES // (bundle.width * len(types))))
        functions = monoid.lift, monoid.combine, monoid.finish
        return segments.Reduction(*functions, types, monoid.identity, is_sum, self.chunk, unroll)

    def plan(self) -> None:
        steps, scatter, bits, block = self.steps, self.scatter, self.bits, WARPS * WARP
        target, start, monoid = scatter.target, scatter.start, scatter.monoid
        most = self.count * (1 if start.position == target.position else SLOTS_PER_TERM)
        by_terms = self.slots > most and not scatter.starts
        if by_terms or self.shape != target.shape:
            steps.copy(target, start)
            start = target

        lengths: list[int] = []  # of the chunks on each level, in terms
        while monoid and self.count // self.chunk ** (len(lengths) + 1) > 2:
            lengths.append(self.chunk ** (len(lengths) + 1))
        bundle, dims = self._bundled(start)
        dims, between, plane = self._with_partials(dims, sum(self.count // length for length in lengths) or 1)
        bundle = bundle._replace(steps=(bundle.steps[_SOURCE], integer(plane, bits), *bundle.steps[_TARGET:]))
        size = bundle.width * plane if lengths else 1
        partials = [(steps.scratch((size,), dtype), 1) for dtype in (monoid.state if monoid else ())]

        if starts := scatter.starts:
            order = steps.constant(sum(self.term_strides) // bundle.units[_SOURCE], torch.int64)
        else:
            order = self._sorted(bundle.units[_SOURCE])
            starts = self._starts(order, by_terms)
        terms = [(scatter.source, bundle.units[_SOURCE]), (order, 1), (starts, 1)]
        stride, below, own = integer(between, bits), 0, 0
        for length in lengths:
            walk = self._over(self.count // length, dims)
            level = *(integer(n, bits) for n in (self.slots, length, below, own)), stride
            args = (
                make_axis(walk, bits, [1] * 5),
                bundle,
                self._reduction(bundle, walk),
                level,
                length > self.chunk,
            )
            self._run(
                segments.chunks_kernel,
                iterator.count(walk),
                CHUNK_WARPS * WARP,
                CHUNK_WARPS,
                [*terms, *partials],
                *args,
            )
            below, own = own, own + self.count // length

        walk, slots = self._in_tiles(dims), None
        if by_terms:
            numbered = [Dim(x.size, (x.strides[_TARGET],)) for d, x in dims.items() if d not in self.lanes]
            walk, slots = self._over(self.count, dims), make_axis(iterator.coalesce(numbered), bits, [1])
        in_place = start.position == target.position
        ending = segments.Ending(scatter.include_self, bool(scatter.alpha), scatter.divisor, in_place)
        levels = integer(self.count, bits), integer(len(lengths), 32), stride
        tables = (target, bundle.units[_TARGET]), (start, bundle.units[_START])
        operands = [
            *terms,
            *tables,
            (scatter.alpha or steps.constant(1, target.dtype), 1),
            *partials,
        ]
        last = (
            make_axis(walk, bits, [1] * 5),
            slots,
            bundle,
            self._reduction(bundle, walk, self.count >= self.chunk * self.slots),
            ending,
            levels,
        )
        self._run(segments.segments_kernel, iterator.count(walk), block, WARPS, operands, *last)


def plan(steps: Steps, scatter: Scatter) -> None:
    _Planner(steps, scatter).plan()
