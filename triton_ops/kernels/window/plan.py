"""Plans a map: its passes, and for each the planes, vectors and shares of a thread."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from triton_ops import dtypes, iterator
from triton_ops.iterator import Dim, Dims, Layout, count
from triton_ops.kernels.common.axis import index_bits, index_type, make_axis, moves_in_vectors
from triton_ops.kernels.window.kernel import Config, Gather, Taps, gather_kernel
from triton_ops.kernels.window.maps import Constant, Extent, Map
from triton_ops.runtime.launch import (
    TRITON_TYPES,
    VECTOR_BYTES,
    WARP,
    Launch,
    OperandSpec,
    Path,
    Stages,
    integer,
    pointer,
)
from triton_ops.sizes import Size, cdiv, double_bits, map_leaves, next_power_of_2

WARPS = 4
PLANES = (8, 4, 3, 2)  # for a thread: the first that divides a dim
ROWS = (2,)
THREAD_ELEMENTS, THREAD_LOADS = 32, 64  # the most, in all of its planes
LOOP_LOADS = 8  # and in each turn of a loop over taps
THREAD_BUNDLES, LARGEST_BUNDLE = 4, 8
TURN_TAPS = 2  # in the innermost loop
MOST_UNROLLED = 16  # taps
GATHERED_BYTES = 16  # between the single elements that neighbouring threads load, at most
FULL_THREADS = 2048  # for each SM. With less work, each thread takes little of it
# The least number of taps for a thread that shares them: where that makes loads contiguous, and elsewhere.
SHARED_TAPS, SHARED_SLOW_TAPS, MOST_SHARES = 4, 32, 32
# From so many taps on, sums are taken one dim at a time: if the windows overlap, and in any case.
SEPARATE_TAPS, SEPARATE_APART_TAPS = 64, 4096


def _floor_power_of_2(size: int) -> int:
    return next_power_of_2(size // 2 + 1)


@dataclass
class _Pass:
    map: Map
    results: Sequence[OperandSpec]
    sources: Sequence[OperandSpec]
    wide: torch.dtype
    num_sms: int

    @functools.cached_property
    def extents(self) -> dict[int, Extent]:
        """By dim."""
        first = len(self.shape) - len(self.map.extents)
        return {dim: extent for dim, extent in enumerate(self.map.extents, first) if extent}

    @property
    def shape(self) -> iterator.Ints:
        return self.results[0].layout.shape

    @functools.cached_property
    def place_strides(self) -> iterator.Ints:
        plane = (self.sources if self.map.combine == "max" else self.results)[0].layout.shape
        counted = plane[-len(self.map.extents) :] if self.map.combine in ("max", "select") else ()
        return (0,) * (len(plane) - len(counted)) + iterator.contiguous_strides(counted)

    def tap_strides(self, dim: int) -> list[int]:
        own_place = self.map.combine == "select"
        strides = (0 if x.layout.shape[dim] == 1 else x.layout.strides[dim] for x in self.sources)
        return [*strides, 0 if own_place else self.place_strides[dim]]

    @functools.cached_property
    def order(self) -> list[int]:
        """The result's dims in memory, fastest first."""
        real = (dim for dim, size in enumerate(self.shape) if size != 1)
        return sorted(real, key=self.results[0].layout.strides.__getitem__)

    def walk(self, lead: "_Pass | None") -> Dims:
        """With the operands of `Gather.axis`, in the bundles, rows and planes of `lead`."""
        steps = (
            dict([(self.order[0], lead.bundle), lead.planes[::-1], lead.rows[::-1]])
            if lead and self.order
            else {}
        )

        def of(dim: int, size: int, step: int) -> Dim:
            strides = [*(x.layout.strides[dim] for x in self.operands), self.place_strides[dim]]
            if dim in self.extents:  # the taps bring these
                own_place = strides[-1] if self.map.combine == "select" else 0
                strides[len(self.results) :] = *[0] * len(self.sources), own_place
            return Dim(
                size, tuple(step * x for x in (*strides, *(int(dim == each) for each in self.extents)))
            )

        nothing = Dim(1, (0,) * (len(self.operands) + 1 + len(self.extents)))
        dims = [of(dim, self.shape[dim] // steps.get(dim, 1), steps.get(dim, 1)) for dim in self.order]
        if lead and lead.rows[1] is not None:
            dims.insert(1, of(lead.rows[1], lead.rows[0], 1))
        return iterator.coalesce(dims) or (nothing,)

    @property
    def operands(self) -> list[OperandSpec]:
        return [*self.results, *self.sources]

    def shrinkage(self, dim: int) -> int:
        return self.sources[0].layout.shape[dim] // self.shape[dim]

    @functools.cached_property
    def is_small(self) -> bool:
        return math.prod(self.shape) * self.all_shares < FULL_THREADS * self.num_sms

    @functools.cached_property
    def shares_first(self) -> bool:
        """Whether the taps along some dim are neighbours in memory, while the elements' are far apart."""
        strides = self.sources[0].layout.strides
        return any(strides[dim] == 1 and self.shrinkage(dim) >= SHARED_TAPS for dim in self.extents)

    @functools.cached_property
    def shares(self) -> dict[int, int]:
        """By the windows and the layout alone, since they decide the order of a sum."""
        found, strides = dict.fromkeys(self.extents, 1), self.sources[0].layout.strides
        spare = math.prod(max(1, min(x.taps, self.shrinkage(dim))) for dim, x in self.extents.items())
        taps = math.prod(x.taps for x in self.extents.values())
        if self.shares_first:
            total = max(min(WARP, spare, taps // SHARED_TAPS), min(WARPS * WARP, spare // SHARED_SLOW_TAPS))
        else:
            total = min(MOST_SHARES, spare // SHARED_SLOW_TAPS)
        total = 1 if taps <= MOST_UNROLLED and self._are_bound else _floor_power_of_2(total)
        for dim in sorted(self.extents, key=strides.__getitem__):
            found[dim] = min(total, next_power_of_2(self.extents[dim].taps))
            total //= found[dim]
        return found

    @property
    def _are_bound(self) -> bool:
        return all(x.is_bound for x in self.extents.values())

    @property
    def all_shares(self) -> int:
        return math.prod(self.shares.values())

    @functools.cached_property
    def unrolled(self) -> dict[int, int]:
        """The last dims' numbers of taps."""
        found, total = {}, 1
        for dim, extent in reversed(self.extents.items()):
            if not extent.is_bound or self.shares[dim] > 1 or total * extent.taps > MOST_UNROLLED:
                break
            found[dim], total = int(extent.taps), total * int(extent.taps)
        return found

    def has_bundles(self, spec: OperandSpec, bundle: int) -> bool:
        """Whether they are aligned vectors there."""
        others = (x for dim, (size, x) in enumerate(zip(*spec.layout)) if dim != self.order[0] and size != 1)
        return (
            spec.aligned and spec.layout.strides[self.order[0]] == 1 and all(x % bundle == 0 for x in others)
        )

    @functools.cached_property
    def bundle(self) -> int:
        """Along the result's fastest dim, if neither the taps nor the places change along it."""
        if not self.order or self.order[0] in self.extents or self.place_strides[self.order[0]]:
            return 1
        widest = max(x.dtype.itemsize for x in self.operands)
        bundle = (
            1 if self.shares_first and self.all_shares > 1 else min(LARGEST_BUNDLE, VECTOR_BYTES // widest)
        )
        while bundle > 1 and not (
            self.shape[self.order[0]] % bundle == 0
            and all(self.has_bundles(x, bundle) for x in self.operands)
        ):
            bundle //= 2
        return bundle

    @property
    def loads(self) -> int:
        """That a thread makes at once for each bundle."""
        return math.prod(self.unrolled.values()) * len(self.sources)

    @functools.cached_property
    def planes(self) -> tuple[int, int | None]:
        """Their number and their dim. The sources' fastest is best, whose sectors they then use up."""
        most = 1 if self.is_small else min(THREAD_ELEMENTS // self.bundle, THREAD_LOADS // self.loads)
        others = self.order if self.shares_first and self.all_shares > 1 else self.order[1:]
        free = [dim for dim in others if dim < len(self.shape) - len(self.map.extents)]
        free.sort(key=self.sources[0].layout.strides.__getitem__)
        return next(
            ((n, dim) for n in PLANES if n <= most for dim in free if self.shape[dim] % n == 0), (1, None)
        )

    @functools.cached_property
    def rows(self) -> tuple[int, int | None]:
        """Their number and their dim. A program takes several, whose common taps stay in its L1 cache."""
        mapped = [dim for dim in self.order if dim in self.extents]
        if self.bundle == 1 or self.is_small or len(mapped) < 2:
            return 1, None
        return next(((n, mapped[1]) for n in ROWS if self.shape[mapped[1]] % n == 0), (1, None))

    @property
    def thread_bundles(self) -> int:
        """In each plane. Each has its own positions and weights, which a loop keeps in registers."""
        planes, has_loops = self.planes[0], len(self.unrolled) < len(self.extents)
        room = min(THREAD_ELEMENTS // self.bundle, LOOP_LOADS if has_loops else THREAD_LOADS // self.loads)
        return 1 if self.is_small else _floor_power_of_2(min(THREAD_BUNDLES, room // planes))

    @functools.cached_property
    def vector(self) -> int:
        """Of the result. A thread's loads are for the same elements, so in a long one they lie far apart."""
        if self.bundle > 1 or self.all_shares > 1 or len(self.unrolled) < len(self.extents) or not self.order:
            return 1
        dim, source, walk = self.order[0], self.sources[0], self.walk(self)
        row_bytes = source.layout.strides[dim] * source.dtype.itemsize * source.layout.shape[dim]

        def is_whole(i: int, spec: OperandSpec, vector: int) -> bool:
            between_planes = 0 if self.planes[1] is None else spec.layout.strides[self.planes[1]]
            return spec.aligned and moves_in_vectors(walk, i, vector) and between_planes % vector == 0

        vector = min(self.thread_bundles, *(VECTOR_BYTES // x.dtype.itemsize for x in self.results))
        while vector > 1 and not (
            vector * row_bytes <= GATHERED_BYTES * self.shape[dim]
            and count(walk) % vector == 0
            and all(is_whole(i, spec, vector) for i, spec in enumerate(self.results))
        ):
            vector //= 2
        return vector

    @property
    def width(self) -> int:
        return WARPS * WARP * self.thread_bundles // self.all_shares

    @functools.cached_property
    def bits(self) -> int:
        reaches = [x.layout.span for x in self.operands]
        reaches += [x.reach + WARPS * WARP for x in self.extents.values()]
        reaches.append(math.prod(self.sources[0].layout.shape[-len(self.map.extents) :]))
        bits = index_bits(self.walk(None), WARPS * WARP * THREAD_ELEMENTS)
        return 64 if any(reach > iterator.INT32_MAX for reach in reaches) else bits

    def gather(self, lead: "_Pass", sources: Sequence[int], bits: int, is_second_try: bool = False) -> Gather:
        """In the blocks of `lead`, which has the same results."""

        def argument(leaf: Any, _: Any = None) -> Any:
            return (
                integer(leaf, bits)
                if type(leaf) in (int, Size)
                else int(leaf)
                if type(leaf) is Constant
                else leaf
            )

        plane_dim, dims = lead.planes[1], {}
        apart = 1 if lead.shares_first else lead.width
        for dim in sorted(self.extents, key=self.sources[0].layout.strides.__getitem__):
            strides = tuple(int(x) if x in (0, 1) else argument(x) for x in self.tap_strides(dim))
            shares, unrolled = lead.shares.get(dim, 1), 0 if is_second_try else self.unrolled.get(dim, 0)
            is_innermost = dim == max(self.extents) and not is_second_try
            turn = min(TURN_TAPS, _floor_power_of_2(self.extents[dim].taps // shares)) if is_innermost else 1
            dims[dim] = Taps(
                map_leaves(argument, self.extents[dim].side), strides, unrolled, turn, shares, apart
            )
            apart *= shares

        def bundle_stride(spec: OperandSpec) -> Any:
            is_vector = lead.bundle == 1 or self.has_bundles(spec, lead.bundle)
            return None if is_vector else argument(spec.layout.strides[self.order[0]])

        walk = self.walk(lead)
        return Gather(
            make_axis(walk, bits, [1] * len(walk[0].strides), lead.vector, lead.vector),
            tuple(map(dims.__getitem__, self.extents)),
            tuple(sources),
            tuple(0 if plane_dim is None else argument(x.layout.strides[plane_dim]) for x in self.operands),
            tuple(map(bundle_stride, self.operands)),
            None if self.map.divisor == 1 else integer(double_bits(self.map.divisor), 64),
            not is_second_try and all(x.is_full and dim in self.unrolled for dim, x in self.extents.items()),
        )

    def launch(self, whole: "_Pass | None", name: str) -> Launch:
        """The operands are the results, the sources, and those of `whole` if it is another pass."""
        operands, bits = self.operands, max(self.bits, whole.bits if whole else 0)
        sources, second_try = range(len(self.results), len(operands)), None
        if whole:
            operands += () if whole is self else whole.sources
            second_try = whole.gather(self, range(len(operands))[-len(whole.sources) :], bits, True)
        config = Config(
            self.map.rule,
            self.map.combine,
            self.map.transposed,
            len(self.results),
            self.planes[0],
            self.bundle,
            self.vector,
            self.width,
            self.all_shares,
            self.shares_first and self.all_shares > 1,
            self.divides,
            whole is not None,
            TRITON_TYPES[self.wide],
            index_type(bits),
        )
        args = tuple(pointer(x.dtype) for x in operands), self.gather(self, sources, bits), second_try, config
        programs = cdiv(count(self.walk(self)), self.width)
        return Launch(gather_kernel, programs, WARPS, args, Path(name, bits))

    @property
    def divides(self) -> bool:
        return self.map.divisor != 1 or (self.map.rule.divisor is not None and not self.map.transposed)

    @property
    def is_separable(self) -> bool:
        taps = math.prod(x.taps * x.cost for x in self.extents.values())
        overlap = taps >= 2 * math.prod(max(1, self.shrinkage(dim)) for dim in self.extents)
        is_long = taps >= (SEPARATE_TAPS if overlap else SEPARATE_APART_TAPS)
        return self.map.combine == "sum" and is_long and sum(x.taps > 1 for x in self.extents.values()) > 1


def _separately(whole: _Pass) -> Stages:
    """The dims that shrink go first. The most data is moved along the slowest ones, in bundles."""
    (source,), (result,), extents = whole.sources, whole.results, whole.map.extents
    first_dim, source_order = len(whole.shape) - len(extents), source.layout.strides
    *early, last = sorted(
        whole.extents, key=lambda dim: source_order[dim] * (-1 if whole.shrinkage(dim) else 1)
    )
    order = sorted(iterator.row_major(len(whole.shape)), key=source_order.__getitem__)

    def along(dim: int, target: OperandSpec, origin: OperandSpec, divisor: int) -> _Pass:
        only = tuple(x if k == dim else None for k, x in enumerate(extents, first_dim))
        return _Pass(
            whole.map._replace(extents=only, divisor=divisor), [target], [origin], whole.wide, whole.num_sms
        )

    steps, temporaries, at = [], [], 1
    for dim in early:
        shape = tuple(whole.shape[dim] if k == dim else size for k, size in enumerate(source.layout.shape))
        between = OperandSpec(
            Layout(shape, iterator.dense_strides(shape, order)), whole.wide, whole.wide, True
        )
        steps.append((along(dim, between, source, 1).launch(None, "separable windows"), (at + 1, at)))
        temporaries.append((math.prod(shape), whole.wide))
        source, at = between, at + 1
    final = along(last, result, source, whole.map.divisor).launch(whole, "separable windows")
    return Stages((*steps, (final, (0, at, 1))), tuple(temporaries), final.path)


def _has_even_planes(layout: Layout) -> bool:
    return layout.strides[0] == layout.shape[1] * layout.strides[1]


def _as_planes(layout: Layout) -> Layout:
    """With the batch and the channels as one dim, which more numbers of planes divide."""
    batch, channels, *sizes = layout.shape
    return Layout((batch * channels, *sizes), layout.strides[1:])


def plan(
    map: Map, results: Sequence[OperandSpec], sources: Sequence[OperandSpec], num_sms: int
) -> Launch | Stages:
    """Places are the second result of a maximum, and the second source of "select"."""
    dtype, operands = sources[0].dtype, [*results, *sources]
    if len(results[0].layout.shape) == len(map.extents) + 2 and all(
        _has_even_planes(x.layout) for x in operands
    ):
        results, sources = (
            [x._replace(layout=_as_planes(x.layout)) for x in each] for each in (results, sources)
        )
    whole = _Pass(map, results, sources, dtypes.compute_type(dtypes.floating(dtype)), num_sms)
    if whole.is_separable:
        return _separately(whole)
    adds = map.combine in ("sum", "select") and not all(
        x.is_bound and x.taps == 1 for x in whole.extents.values()
    )
    needs_second_try = dtype != torch.float16 and (adds or (whole.divides and dtype.itemsize > 2))
    return whole.launch(
        whole if needs_second_try else None, "shared windows" if whole.all_shares > 1 else "windows"
    )
