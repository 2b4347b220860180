"""Which segment each position lies in, from the segments' offsets or lengths along the last dim."""

import torch
import triton.language as tl

from triton_ops import iterator
from triton_ops._compat import language
from triton_ops._compat.language import jit
from triton_ops.iterator import Dim
from triton_ops.kernels.common.axis import Axis, index_bits, index_type, make_axis, offsets
from triton_ops.kernels.indexing.segments import count_below
from triton_ops.kernels.indexing.steps import Operand, Steps
from triton_ops.kernels.scan import monoids, plan as scan_plan
from triton_ops.runtime.grid import program_id
from triton_ops.runtime.launch import Launch, Path, integer
from triton_ops.sizes import cdiv

WARPS, BLOCK = 4, 256


@jit
def owners_kernel(
    operands: tl.tuple,
    index_type: tl.constexpr,
    positions: Axis,
    bounds: Axis,
    line: tl.tuple,
    block: tl.constexpr,
) -> None:
    """Both axes have the offset of a line of bounds, and a place along the line.

    `line` has the number of its bounds and their stride, that of its positions, and the bounds that end no segment.
    """
    count, step, size, leading = line
    place = program_id().to(index_type) * block + tl.arange(0, block)
    at = offsets(tl.minimum(place, positions.size - 1), positions)
    found = count_below(operands[1] + at[0], step, count, at[1] + 1)
    tl.store(operands[0] + place, found - leading, place < positions.size)
    if not language.INTERPRETING:  # there the host has looked
        at, exists = offsets(place, bounds), place < bounds.size
        own = operands[1] + (at[0] + at[1] * step)
        bound, before = tl.load(own, exists, 0), tl.load(own - step, exists & (at[1] > 0), 0)
        tl.device_assert(
            (before <= bound) & (bound <= size), "triton_ops: segments out of order or out of bounds"
        )


def plan(steps: Steps, owners: Operand, bounds: Operand, are_lengths: bool) -> None:
    """`owners` is contiguous and not empty."""
    if are_lengths and bounds.shape[-1]:
        lengths, bounds = bounds, steps.scratch(bounds.shape, torch.int64)
        scan = scan_plan.Scan(monoids.total(torch.int64), (len(bounds.shape) - 1,), False, False, 1)
        specs = [x.spec._replace(computed_as=torch.int64) for x in (bounds, lengths)]
        steps.run(scan_plan.plan(scan, specs, steps.num_sms), bounds, lengths)
    *lead, (count, step) = zip(bounds.shape, bounds.strides)
    lines = [Dim(size, (stride, 0)) for size, stride in reversed(lead)]
    walks = [iterator.coalesce([Dim(size, (0, 1)), *lines]) for size in (owners.shape[-1], max(count, 1))]
    is_far = bounds.spec.layout.span > iterator.INT32_MAX // 2
    bits = 64 if is_far else max(index_bits(walk, BLOCK) for walk in walks)
    positions, each_bound = (make_axis(walk, bits, [1, 1]) for walk in walks)
    each_bound = each_bound if count else each_bound._replace(size=integer(0, bits))
    line = tuple(integer(n, bits) for n in (count, step, owners.shape[-1], int(not are_lengths)))
    args = (owners.argument(), bounds.argument()), index_type(bits), positions, each_bound, line, BLOCK
    programs = cdiv(max(map(iterator.count, walks)), BLOCK)
    steps.run(
        Launch(owners_kernel, programs, WARPS, args, Path("search", bits), asserts=True), owners, bounds
    )
