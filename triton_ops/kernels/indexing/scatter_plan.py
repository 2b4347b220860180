"""The launches of a scatter. The operands are the target, its start, the index, the source and any scale.

Narrow types add up in scratch memory of a wider one. That holds the whole table or, if the terms are few,
a place for each term. The terms that meet in a slot then agree on one of their places: each writes its
position along the dim into the slot, and reads back whichever came last.
"""

import math
from dataclasses import dataclass, field

import torch

from triton_ops import dtypes, iterator
from triton_ops.iterator import Ints, Layout
from triton_ops.kernels.common.axis import index_bits, index_type, make_axis
from triton_ops.kernels.common.states import accumulator
from triton_ops.kernels.indexing import gather_scatter
from triton_ops.kernels.indexing.scatter_rescaled import rescaled_kernel
from triton_ops.kernels.pointwise import plan as pointwise_plan
from triton_ops.kernels.pointwise.expression import copying
from triton_ops.runtime.launch import Launch, OperandSpec, Path, Stages, integer

# Widening the table is quicker, up to so many slots for each term and so many more.
SLOTS_PER_TERM = 4
SPARE_SLOTS = 1 << 21
RESCALED_BLOCK = 512
RESCALED_PER_SM = 4


def _rescaled(
    plain: OperandSpec, table: OperandSpec, index: OperandSpec, dim: int, scaled: bool, num_sms: int
) -> Launch:
    numbers = Layout(table.layout.shape, iterator.contiguous_strides(table.layout.shape))
    dims = gather_scatter.dims_of(plain.layout, index.layout, dim, table.layout, numbers)
    walk = iterator.coalesce(sorted(dims, key=lambda each: each.strides[0]))
    programs = min(-(-iterator.count(walk) // RESCALED_BLOCK), RESCALED_PER_SM * num_sms)
    bits = 64 if table.layout.span > iterator.INT32_MAX else index_bits(walk, programs * RESCALED_BLOCK)
    args = (
        gather_scatter.pointers(plain, table, index, scaled, guarded=True),
        index_type(bits),
        make_axis(walk, bits, [1] * 4),
        integer(table.layout.shape[dim], bits),
        tuple(integer(each.strides[dim], bits) for each in (table.layout, numbers)),
        integer(programs, 32),
        RESCALED_BLOCK,
    )
    return Launch(rescaled_kernel, programs, gather_scatter.WARPS, args, Path("rescaled", bits), pdl=True)


@dataclass(frozen=True)
class _Operand:
    spec: OperandSpec
    position: int

    @property
    def shape(self) -> Ints:
        return self.spec.layout.shape

    def viewed(self, shape: Ints, strides: Ints | None = None) -> "_Operand":
        layout = Layout(shape, strides or self.spec.layout.strides)
        return _Operand(self.spec._replace(layout=layout), self.position)


@dataclass
class _Steps:
    dim: int
    scaled: bool
    num_sms: int
    launches: list[tuple[Launch, tuple[int, ...]]] = field(default_factory=list)
    temporaries: list[tuple[int, torch.dtype]] = field(default_factory=list)

    def scratch(self, shape: Ints, dtype: torch.dtype) -> _Operand:
        spec = OperandSpec(Layout(shape, iterator.contiguous_strides(shape)), dtype, dtype, aligned=True)
        self.temporaries.append((math.prod(shape), dtype))
        return _Operand(spec, 3 + int(self.scaled) + len(self.temporaries))

    def copy(self, to: _Operand, of: _Operand) -> None:
        launch = pointwise_plan.plan(copying(to.spec.dtype), [to.spec, of.spec])
        self.launches.append((launch, (to.position, of.position)))

    def indexed(
        self, action: gather_scatter.Action, plain: _Operand, table: _Operand, index: _Operand
    ) -> None:
        scaled = self.scaled and action == "add"
        guarded = action == "add" and dtypes.fills_range(plain.spec.dtype, accumulator(table.spec.dtype))
        specs = plain.spec, table.spec, index.spec
        picks = [plain.position, table.position, index.position]
        if scaled:
            picks.append(4)
        if guarded:
            picks.append(self.scratch((4 + -(-math.prod(table.shape) // 64),), torch.int64).position)
        self.launches.append((gather_scatter.plan(action, *specs, self.dim, scaled, guarded), tuple(picks)))
        if guarded:
            self.launches.append((_rescaled(*specs, self.dim, scaled, self.num_sms), tuple(picks)))

    def add_in_touched_slots(self, source: _Operand, target: _Operand, index: _Operand) -> None:
        dim, dtype = self.dim, target.spec.dtype
        sums = self.scratch(source.shape, accumulator(dtype))
        self.indexed("gather", sums, target, index)

        # Along a dim in which the index repeats, the first lane chooses for all.
        lanes = [size if step else 1 for size, step in zip(*index.spec.layout)]
        places = self.scratch((*lanes[:dim], source.shape[dim], *lanes[dim + 1 :]), torch.int32)
        positions = places.viewed(places.shape, tuple(int(each == dim) for each in range(len(lanes))))
        claims = target  # whose values are safe in `sums`
        if dtype == torch.bool or source.shape[dim] > 256**dtype.itemsize:
            claims = self.scratch((*lanes[:dim], target.shape[dim], *lanes[dim + 1 :]), torch.int32)
        self.indexed("claim", positions, claims, index.viewed(places.shape))
        self.indexed("read_claim", places, claims, index.viewed(places.shape))

        self.indexed("add", source, sums, places)
        results = self.scratch(source.shape, dtype)
        self.indexed("gather", results, sums, places)
        self.indexed("store", results, target, index)


def plan(
    action: gather_scatter.Action,
    specs: tuple[OperandSpec, ...],
    dim: int,
    in_place: bool,
    scaled: bool,
    num_sms: int,
) -> Stages:
    """`specs` are the first four operands, of one rank. The index broadcasts to the source."""
    target, start, index, source = (_Operand(spec, position) for position, spec in enumerate(specs))
    terms, slots, wide = math.prod(source.shape), math.prod(target.shape), accumulator(target.spec.dtype)
    widens = action == "add" and terms > 0 and wide != target.spec.dtype
    few = slots > SLOTS_PER_TERM * terms + SPARE_SLOTS and source.shape[dim] <= iterator.INT32_MAX
    steps = _Steps(dim, scaled, num_sms)
    if widens and not few:
        sums = steps.scratch(target.shape, wide)
        steps.copy(sums, start)
        steps.indexed(action, source, sums, index)
        steps.copy(target, sums)
    else:
        if not in_place:
            steps.copy(target, start)
        if widens:
            steps.add_in_touched_slots(source, target, index)
        elif terms:
            steps.indexed(action, source, target, index)

    paths = [launch.path for launch, _ in steps.launches]
    named = [launch.path for launch, _ in steps.launches if launch.kernel is gather_scatter.indexing_kernel]
    first = next((path.strategy for path in named or paths), "empty")
    kind, bits = (
        "touched slots" if widens and few else first,
        max((path.index_bits for path in paths), default=32),
    )
    return Stages(tuple(steps.launches), tuple(steps.temporaries), Path(kind, bits))
