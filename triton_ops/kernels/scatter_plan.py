"""The launches of a scatter. The operands are the target, its start, the index, the source and any scale.

Narrow types add up in scratch memory of a wider one. That holds the whole table or, if the terms are few,
a place for each term. The terms that meet in a slot then agree on one of their places: each writes its
position along the dim into the slot, and reads back whichever came last.
"""

import math
from dataclasses import dataclass, field

import torch

from triton_ops import iterator
from triton_ops.iterator import Ints, Layout
from triton_ops.kernels import indexing, pointwise_plan
from triton_ops.kernels.launch import Launch, Stages, Stream
from triton_ops.kernels.program import copying
from triton_ops.kernels.states import accumulator

# Widening the table is quicker, up to so many slots for each term and so many more.
SLOTS_PER_TERM = 4
SPARE_SLOTS = 1 << 21


def sum_type(dtype: torch.dtype) -> torch.dtype:
    """fp32 has no more range than bf16, and NVIDIA's atomics flush its subnormals."""
    return torch.float64 if dtype == torch.bfloat16 else accumulator(dtype)


@dataclass(frozen=True)
class _Operand:
    stream: Stream
    position: int

    @property
    def shape(self) -> Ints:
        return self.stream.layout.shape

    def viewed(self, shape: Ints, strides: Ints | None = None) -> "_Operand":
        layout = Layout(shape, strides or self.stream.layout.strides)
        return _Operand(self.stream._replace(layout=layout), self.position)


@dataclass
class _Steps:
    dim: int
    scaled: bool
    launches: list[tuple[Launch, tuple[int, ...]]] = field(default_factory=list)
    temporaries: list[tuple[int, torch.dtype]] = field(default_factory=list)

    def scratch(self, shape: Ints, dtype: torch.dtype) -> _Operand:
        stream = Stream(Layout(shape, iterator.contiguous_strides(shape)), dtype, dtype, aligned=True)
        self.temporaries.append((math.prod(shape), dtype))
        return _Operand(stream, 3 + int(self.scaled) + len(self.temporaries))

    def copy(self, to: _Operand, of: _Operand) -> None:
        launch = pointwise_plan.plan(copying(to.stream.dtype), [to.stream, of.stream])
        self.launches.append((launch, (to.position, of.position)))

    def indexed(self, action: indexing.Action, plain: _Operand, table: _Operand, index: _Operand) -> None:
        scaled = self.scaled and action == "add"
        launch = indexing.plan(action, plain.stream, table.stream, index.stream, self.dim, scaled)
        picks = (plain.position, table.position, index.position)
        self.launches.append((launch, (*picks, 4) if scaled else picks))

    def add_in_touched_slots(self, source: _Operand, target: _Operand, index: _Operand) -> None:
        dim, dtype = self.dim, target.stream.dtype
        sums = self.scratch(source.shape, sum_type(dtype))
        self.indexed("gather", sums, target, index)

        # Along a dim in which the index repeats, the first lane chooses for all.
        lanes = [size if step else 1 for size, step in zip(*index.stream.layout)]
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
    action: indexing.Action, streams: tuple[Stream, ...], dim: int, in_place: bool, scaled: bool
) -> Stages:
    """`streams` are the first four operands, of one rank. The index broadcasts to the source."""
    target, start, index, source = (_Operand(stream, position) for position, stream in enumerate(streams))
    terms, slots, wide = math.prod(source.shape), math.prod(target.shape), sum_type(target.stream.dtype)
    widens = action == "add" and terms > 0 and wide != target.stream.dtype
    few = slots > SLOTS_PER_TERM * terms + SPARE_SLOTS and source.shape[dim] <= iterator.INT32_MAX
    steps = _Steps(dim, scaled)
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
    named = [launch.path for launch, _ in steps.launches if launch.kernel is indexing.indexing_kernel]
    kind = "touched slots" if widens and few else (named or paths or ["empty"])[0].partition(",")[0]
    bits = 64 if any("64" in path for path in paths) else 32
    return Stages(tuple(steps.launches), tuple(steps.temporaries), f"{kind}, {bits}-bit")
