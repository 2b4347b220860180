"""The offsets of segments along the last dim: made from lengths, checked, and searched."""

import math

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
def offsets_kernel(
    operands: tl.tuple, index_type: tl.constexpr, axis: Axis, line: tl.tuple, block: tl.constexpr
) -> None:
    """`line` has the stride of the given ones, how many leading zeros they lack, and the greatest allowed."""
    language.let_next_launch_start()
    step, missing, most = line
    place = program_id().to(index_type) * block + tl.arange(0, block)
    start, nth = offsets(place, axis)
    exists = place < axis.size
    own = operands[1] + (start + (nth - missing) * step)
    offset, before = (
        tl.load(own, exists & (nth >= missing), 0),
        tl.load(own - step, exists & (nth > missing), 0),
    )
    tl.store(operands[0] + place, offset, exists)
    if not language.INTERPRETING:  # there the host has looked
        tl.device_assert((before <= offset) & (offset <= most), "triton_ops: segments out of order or bounds")


@jit
def owners_kernel(
    operands: tl.tuple, index_type: tl.constexpr, axis: Axis, count: tl.tensor, block: tl.constexpr
) -> None:
    place = program_id().to(index_type) * block + tl.arange(0, block)
    start, nth = offsets(tl.minimum(place, axis.size - 1), axis)
    tl.store(operands[0] + place, count_below(operands[1] + start, 1, count, nth + 1) - 1, place < axis.size)


def _run(steps: Steps, kernel: object, result: Operand, lines: Operand, *args: int) -> None:
    """Over a contiguous result, with the offset of each element's line in `lines` and its place in that."""
    lead = [Dim(size, (stride, 0)) for size, stride in zip(lines.shape[-2::-1], lines.strides[-2::-1])]
    walk = iterator.coalesce([Dim(result.shape[-1], (0, 1)), *lead])
    bits = 64 if max(2 * lines.spec.layout.span, *args) > iterator.INT32_MAX else index_bits(walk, BLOCK)
    checks, numbers = kernel is offsets_kernel, tuple(integer(n, bits) for n in args)
    pointers, axis = (result.argument(), lines.argument()), make_axis(walk, bits, [1, 1])
    arguments = pointers, index_type(bits), axis, numbers if checks else numbers[0], BLOCK
    programs = cdiv(math.prod(result.shape), BLOCK)
    steps.run(Launch(kernel, programs, WARPS, arguments, Path("search", bits), asserts=checks), result, lines)


def checked(steps: Steps, given: Operand, are_lengths: bool, size: int) -> Operand:
    """Contiguous offsets that rise from at least 0 to at most `size`."""
    if are_lengths and given.shape[-1]:
        lengths, given = given, steps.scratch(given.shape, torch.int64)
        scan = scan_plan.Scan(monoids.total(torch.int64), (len(given.shape) - 1,), False, False, 1)
        specs = [x.spec._replace(computed_as=torch.int64) for x in (given, lengths)]
        steps.run(scan_plan.plan(scan, specs, steps.num_sms), given, lengths)
    found = steps.scratch((*given.shape[:-1], given.shape[-1] + int(are_lengths)), torch.int64)
    _run(steps, offsets_kernel, found, given, given.strides[-1], int(are_lengths), size)
    return found


def find_owners(steps: Steps, owners: Operand, checked_offsets: Operand) -> None:
    """The segment of each position, which is -1 before the first."""
    _run(steps, owners_kernel, owners, checked_offsets, checked_offsets.shape[-1])
