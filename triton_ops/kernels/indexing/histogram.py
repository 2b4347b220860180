"""Counts a vector's values in few bins: in registers, with one atomic for each program and bin."""

import triton.language as tl

from triton_ops._compat.language import jit
from triton_ops.iterator import Dim
from triton_ops.kernels.common.axis import index_bits, index_type
from triton_ops.kernels.indexing.steps import Operand, Steps
from triton_ops.runtime.grid import program_id
from triton_ops.runtime.launch import Launch, Path, Stages, integer
from triton_ops.sizes import cdiv

BINS = (64, 256)  # each element costs in proportion. With more, atomics are quicker
WARPS, BLOCK = 8, 4096
PROGRAMS_PER_SM = 4


@jit
def histogram_kernel(
    operands: tl.tuple, index_type: tl.constexpr, line: tl.tuple, bins: tl.constexpr, block: tl.constexpr
) -> None:
    """`line` has the number of values, their stride, and the step from a program's block to its next."""
    size, stride, step = line
    start, counts = program_id().to(index_type) * block, tl.zeros((bins,), tl.int64)
    while start < size:
        place = start + tl.arange(0, block)
        counts += tl.histogram(tl.load(operands[1] + place * stride, place < size, 0).to(tl.int32), bins)
        counts -= tl.where(tl.arange(0, bins) == 0, tl.maximum(start + block - size, 0), 0)  # the padding
        start += step
    tl.atomic_add(operands[0] + tl.arange(0, bins), counts, counts > 0, sem="relaxed")


def plan(steps: Steps, counts: Operand, values: Operand) -> Stages:
    """The values are known to name one of the `counts`, which are at most `BINS[-1]`."""
    (size,), (stride,) = values.spec.layout
    programs = min(cdiv(size, BLOCK), PROGRAMS_PER_SM * steps.num_sms)
    bits = index_bits((Dim(size, (stride,)),), programs * BLOCK)
    line = tuple(integer(n, bits) for n in (size, stride, programs * BLOCK))
    bins = next(each for each in BINS if counts.shape[0] <= each)
    args = (counts.argument(), values.argument()), index_type(bits), line, bins, BLOCK
    steps.copy(counts, steps.constant(0, counts.dtype))
    steps.run(Launch(histogram_kernel, programs, WARPS, args, Path("histogram", bits)), counts, values)
    return steps.stages("histogram")
