"""How one pass of a map is spread over threads: its shares, bundles, planes and rows."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from triton_ops import iterator
from triton_ops.iterator import Dim, Dims, Ints, count
from triton_ops.kernels.common.axis import index_bits, moves_in_vectors
from triton_ops.kernels.window.maps import Extent, Map
from triton_ops.runtime.launch import VECTOR_BYTES, WARP, OperandSpec
from triton_ops.sizes import next_power_of_2

WARPS = 4
THREADS = WARPS * WARP
FULL_THREADS = 2048  # for each SM. With less work, each thread takes little of it
PLANES = (8, 4, 3, 2)  # for a thread: the first that divides a dim
THREAD_ELEMENTS, THREAD_LOADS = 32, 64  # the most, in all of its planes
SPREAD_LOADS = 8  # and for each tap, in a loop or where the result is smaller than the source
THREAD_BUNDLES, LARGEST_BUNDLE = 4, 8
MOST_UNROLLED = 16  # taps
# With more taps, Triton passes their addresses through shared memory to keep a store in vectors.
MOST_TAPS_FOR_VECTORS = 4
GATHERED_BYTES = 16  # between the single elements that neighbouring threads load, at most
LINE_BUNDLES = 8  # a cache line
# The least number of taps for a thread that shares them: where that makes loads contiguous, and elsewhere.
SHARED_TAPS, SHARED_SLOW_TAPS, MOST_SHARES = 4, 32, 32


def floor_power_of_2(size: int) -> int:
    """At least 1."""
    return next_power_of_2(size // 2 + 1)


@dataclass
class Pass:
    map: Map
    results: Sequence[OperandSpec]
    sources: Sequence[OperandSpec]
    num_sms: int

    @property
    def operands(self) -> list[OperandSpec]:
        return [*self.results, *self.sources]

    @property
    def shape(self) -> Ints:
        return self.results[0].layout.shape

    @functools.cached_property
    def extents(self) -> dict[int, Extent]:
        """By dim."""
        first = len(self.shape) - len(self.map.extents)
        return {dim: extent for dim, extent in enumerate(self.map.extents, first) if extent}

    @functools.cached_property
    def order(self) -> list[int]:
        """The result's dims in memory, fastest first."""
        real = (dim for dim, size in enumerate(self.shape) if size != 1)
        return sorted(real, key=self.results[0].layout.strides.__getitem__)

    @functools.cached_property
    def place_strides(self) -> Ints:
        plane = (self.sources if self.map.combine == "max" else self.results)[0].layout.shape
        counted = plane[-len(self.map.extents) :] if self.map.combine in ("max", "select") else ()
        return (0,) * (len(plane) - len(counted)) + iterator.contiguous_strides(counted)

    def source_stride(self, dim: int) -> int:
        return self.sources[0].layout.strides[dim]

    def tap_strides(self, dim: int) -> list[int]:
        """In each source, and in the place. "select" compares with the element's own place."""
        strides = (0 if x.layout.shape[dim] == 1 else x.layout.strides[dim] for x in self.sources)
        return [*strides, 0 if self.map.combine == "select" else self.place_strides[dim]]

    def shrinkage(self, dim: int) -> int:
        return self.sources[0].layout.shape[dim] // self.shape[dim]

    # What decides the order of a sum rests on the windows and the layout alone, never on the batch.

    @functools.cached_property
    def _has_far_windows(self) -> bool:
        """Whether the taps along some dim are neighbours in memory, while the elements' are far apart."""
        return any(
            self.source_stride(dim) == 1 and self.shrinkage(dim) >= SHARED_TAPS for dim in self.extents
        )

    @functools.cached_property
    def shares(self) -> dict[int, int]:
        """By dim."""
        spare = math.prod(max(1, min(x.taps, self.shrinkage(dim))) for dim, x in self.extents.items())
        taps = math.prod(x.taps for x in self.extents.values())
        if taps <= MOST_UNROLLED and all(x.is_bound for x in self.extents.values()):
            total = 1
        elif self._has_far_windows:
            total = max(min(WARP, spare, taps // SHARED_TAPS), min(THREADS, spare // SHARED_SLOW_TAPS))
        else:
            total = min(MOST_SHARES, spare // SHARED_SLOW_TAPS)
        found, total = {}, floor_power_of_2(total)
        for dim in sorted(self.extents, key=self.source_stride):
            found[dim] = min(total, next_power_of_2(self.extents[dim].taps))
            total //= found[dim]
        return found

    @property
    def all_shares(self) -> int:
        return math.prod(self.shares.values())

    @property
    def shares_first(self) -> bool:
        return self._has_far_windows and self.all_shares > 1

    @functools.cached_property
    def unrolled(self) -> dict[int, int]:
        """The last dims' numbers of taps."""
        found, total = {}, 1
        for dim, extent in reversed(self.extents.items()):
            if not extent.is_bound or self.shares[dim] > 1 or total * extent.taps > MOST_UNROLLED:
                break
            found[dim], total = int(extent.taps), total * int(extent.taps)
        return found

    def rotates(self, dim: int) -> bool:
        """Whether neighbouring elements read the taps that they have in common at the same time."""
        extent, is_loop = self.extents[dim], dim not in self.unrolled and self.shares[dim] == 1
        overlaps = extent.is_regular and extent.taps >= 2 * max(1, self.shrinkage(dim))
        return self.map.combine == "sum" and is_loop and overlaps and self.source_stride(dim) > 1

    # The rest only decides the speed.

    @functools.cached_property
    def _is_small(self) -> bool:
        return math.prod(self.shape) * self.all_shares < FULL_THREADS * self.num_sms

    @property
    def _loads(self) -> int:
        """That a thread makes at once for each bundle."""
        return math.prod(self.unrolled.values()) * len(self.sources)

    @property
    def _has_loops(self) -> bool:
        return len(self.unrolled) < len(self.extents)

    def _has_bundles(self, spec: OperandSpec, bundle: int) -> bool:
        """Whether they are aligned vectors there."""
        others = (x for dim, (size, x) in enumerate(zip(*spec.layout)) if dim != self.order[0] and size != 1)
        is_dense = spec.layout.strides[self.order[0]] == 1 and self.shape[self.order[0]] % bundle == 0
        return spec.aligned and is_dense and all(x % bundle == 0 for x in others)

    @functools.cached_property
    def bundle(self) -> int:
        """Along the result's fastest dim, if neither the taps nor the places change along it."""
        if not self.order or self.order[0] in self.extents or self.place_strides[self.order[0]]:
            return 1
        widest = max(x.dtype.itemsize for x in self.operands)
        bundle = 1 if self.shares_first else min(LARGEST_BUNDLE, VECTOR_BYTES // widest)
        while bundle > 1 and not all(self._has_bundles(x, bundle) for x in self.operands):
            bundle //= 2
        return bundle

    @property
    def _may_store_vectors(self) -> bool:
        is_simple = not self._has_loops and self._loads <= MOST_TAPS_FOR_VECTORS
        return bool(self.order) and self.bundle == 1 and is_simple

    @functools.cached_property
    def planes(self) -> tuple[int, int | None]:
        """Their number and their dim. The sources' fastest is best, whose sectors they then use up."""
        most = 1 if self._is_small else min(THREAD_ELEMENTS // self.bundle, THREAD_LOADS // self._loads)
        if self._may_store_vectors and not self.shrinkage(self.order[0]):  # neighbours have the same taps
            most //= THREAD_BUNDLES
        first_mapped = len(self.shape) - len(self.map.extents)
        free = [dim for dim in (self.order if self.shares_first else self.order[1:]) if dim < first_mapped]
        free.sort(key=self.source_stride)
        fitting = ((n, dim) for n in PLANES if n <= most for dim in free if self.shape[dim] % n == 0)
        return next(fitting, (1, None))

    @functools.cached_property
    def _rows(self) -> tuple[int, int | None]:
        """Their number and their dim. A program takes several, whose common taps stay in its L1 cache."""
        mapped = [dim for dim in self.order if dim in self.extents]
        if self.bundle == 1 or self._is_small or not (mapped[1:] or any(map(self.rotates, mapped))):
            return 1, None
        dim, most = (mapped[1], 2) if mapped[1:] else (mapped[0], THREADS // LINE_BUNDLES)
        return next(((n, dim) for n in (16, 8, 4, 2) if n <= most and self.shape[dim] % n == 0), (1, None))

    @property
    def _thread_bundles(self) -> int:
        """In each plane. Each has its own positions and weights, which a loop keeps in registers."""
        is_spread = self._has_loops or any(self.shrinkage(dim) > 1 for dim in self.extents)
        room = min(
            THREAD_ELEMENTS // self.bundle,
            THREAD_LOADS // self._loads,
            SPREAD_LOADS if is_spread else THREAD_LOADS,
        )
        if self._is_small or self.all_shares > 1:  # the block decides the order in which shares are summed
            return 1
        return floor_power_of_2(min(THREAD_BUNDLES, room // self.planes[0]))

    @property
    def width(self) -> int:
        return THREADS * self._thread_bundles // self.all_shares

    @functools.cached_property
    def vector(self) -> int:
        """Of the result. A thread's loads are for the same elements, so in a long one they lie far apart."""
        if not self._may_store_vectors:
            return 1
        dim, source, walk = self.order[0], self.sources[0], self.walk(self)
        row_bytes = self.source_stride(dim) * source.dtype.itemsize * source.layout.shape[dim]

        def is_whole(i: int, spec: OperandSpec, vector: int) -> bool:
            between_planes = 0 if self.planes[1] is None else spec.layout.strides[self.planes[1]]
            return spec.aligned and moves_in_vectors(walk, i, vector) and between_planes % vector == 0

        vector = min(self._thread_bundles, *(VECTOR_BYTES // x.dtype.itemsize for x in self.results))
        while vector > 1 and not (
            vector * row_bytes <= GATHERED_BYTES * self.shape[dim]
            and count(walk) % vector == 0
            and all(is_whole(i, spec, vector) for i, spec in enumerate(self.results))
        ):
            vector //= 2
        return vector

    def along(self, dim: int, size: int, step: int) -> Dim:
        """With the operands of `Gather.axis`."""
        strides = [*(x.layout.strides[dim] for x in self.operands), self.place_strides[dim]]
        if dim in self.extents:  # the taps bring these
            own_place = strides[-1] if self.map.combine == "select" else 0
            strides[len(self.results) :] = *[0] * len(self.sources), own_place
        return Dim(size, tuple(step * x for x in (*strides, *(int(dim == each) for each in self.extents))))

    def walk(self, lead: "Pass") -> Dims:
        """In the bundles, rows and planes of `lead`, which has the same results."""
        if not self.order:
            return (Dim(1, (0,) * (len(self.operands) + 1 + len(self.extents))),)
        (planes, plane_dim), (rows, row_dim), fastest = lead.planes, lead._rows, self.order[0]
        line = LINE_BUNDLES if rows > 2 and self.shape[fastest] % (LINE_BUNDLES * lead.bundle) == 0 else 1
        steps = {fastest: lead.bundle * line, plane_dim: planes, row_dim: rows}
        dims = [
            self.along(dim, self.shape[dim] // steps.get(dim, 1), steps.get(dim, 1)) for dim in self.order
        ]
        if line > 1:
            dims.insert(0, self.along(fastest, line, lead.bundle))
        if row_dim is not None:
            dims.insert(1, self.along(row_dim, rows, 1))
        return iterator.coalesce(dims) or (dims[0],)

    @functools.cached_property
    def bits(self) -> int:
        reaches = [x.layout.span for x in self.operands] + [x.reach + THREADS for x in self.extents.values()]
        reaches.append(math.prod(self.sources[0].layout.shape[-len(self.map.extents) :]))
        bits = index_bits((Dim(math.prod(self.shape), (1,)),), THREADS * THREAD_BUNDLES)
        return 64 if any(reach > iterator.INT32_MAX for reach in reaches) else bits
