"""Adds the terms that a scatter left out: *huge* ones, which could overflow a partial sum, and *tiny* ones,
which NVIDIA's fp32 atomics would flush to 0. Without any, the kernel ends at once.

Each kind takes four passes over the terms, which programs share by tickets, so that none can deadlock:
1. Clear the slots' bits.
2. Whoever sets a slot's bit scales the slot by 2**±64.
3. Add the terms, scaled alike.
4. Whoever clears a slot's bit scales it back.

The *workspace* is uninitialised memory: a mark for each kind, two counters, and then a bit for each slot.
"""

import triton.language as tl

from triton_ops._compat import language
from triton_ops._compat.language import jit
from triton_ops.kernels.common.axis import Axis, offsets
from triton_ops.kernels.common.conversion import convert, from_bits
from triton_ops.kernels.math import in_range
from triton_ops.runtime.grid import program_id


@jit
def _mark() -> tl.tensor:
    """Left over in the memory by chance, it would cost only time."""
    return tl.full((), 0x5CA77E12ED5CA1ED, tl.int64)


@jit
def kinds(x: tl.tensor, alpha: tl.tensor) -> tl.tuple:
    """Where x * alpha is tiny, and where huge.

    A block's sum of the others is below half a unit of the largest float, so adding it cannot overflow.
    """
    size = tl.abs(x * alpha)
    limit: tl.constexpr = 2.0 ** (x.dtype.exponent_bias - x.dtype.fp_mantissa_width - 12)
    tiny = (size < 2.0**-102) & (x != 0) & (alpha != 0) & (x.dtype == tl.float32)
    return tiny, (size >= limit) & in_range.is_finite(x)


@jit
def announce(workspace: tl.tensor, tiny: tl.tensor, huge: tl.tensor) -> None:
    """For the scatter to call."""
    if program_id() == 0:
        tl.store(workspace + 2 + tl.arange(0, 2), 0)
    marks = tl.max(tl.where(huge, 2, tiny.to(tl.int32)))  # a huge term marks both, which spares a reduction
    tl.store(workspace + tl.arange(0, 2), _mark(), tl.arange(0, 2) < marks)


@jit
def _rescale(slots: tl.tensor, factor: tl.tensor, mask: tl.tensor) -> None:
    """In atomics, which see what other programs wrote."""
    bits: tl.constexpr = tl.int32 if factor.dtype == tl.float32 else tl.int64
    words = slots.to(tl.pointer_type(bits), bitcast=True)
    value = tl.atomic_or(words, 0, mask, sem="relaxed").to(factor.dtype, bitcast=True)
    tl.atomic_xchg(words, (value * factor).to(bits, bitcast=True), mask, sem="relaxed")


@jit
def _visit(
    operands: tl.tuple, place: tl.tensor, phase: tl.tensor, axis: Axis, size: tl.tensor, strides: tl.tuple
) -> None:
    element: tl.constexpr = operands[1].dtype.element_ty
    at, exists = offsets(place, axis), place < axis.size
    index = tl.load(operands[2] + at[3], exists, -1)
    x = convert(tl.load(operands[0] + at[0], exists, 0), element)
    alpha = tl.full((), 1, element) if len(operands) == 4 else from_bits(operands[3], tl.float64).to(element)
    tiny, huge = kinds(x, alpha)
    wanted = tl.where(phase < 4, tiny, huge) & (index >= 0) & (index < size)
    slots = operands[1] + at[1] + index.to(place.dtype) * strides[0]
    number = at[2] + index.to(place.dtype) * strides[1]
    word, bit = (
        operands[len(operands) - 1] + 4 + (number >> 6),
        tl.full((), 1, tl.int64) << (number & 63).to(tl.int64),
    )
    scale = tl.where(phase < 4, 2.0**64, 2.0**-64).to(element)
    if phase % 4 == 0:
        tl.atomic_and(word, ~bit, wanted, sem="relaxed")
    elif phase % 4 == 1:
        # Beside a larger sum, tiny terms have no effect.
        wanted &= (phase >= 4) | (tl.abs(tl.load(slots, wanted, 0)) < 2.0**-40)
        _rescale(slots, scale, wanted & (tl.atomic_or(word, bit, wanted, sem="relaxed") & bit == 0))
    elif phase % 4 == 2:
        wanted &= tl.atomic_or(word, 0, wanted, sem="relaxed") & bit != 0
        tl.atomic_add(slots, x * scale * alpha, wanted, sem="relaxed")
    else:
        _rescale(
            slots,
            tl.where(phase < 4, 2.0**-64, 2.0**64).to(element),
            wanted & (tl.atomic_and(word, ~bit, wanted, sem="relaxed") & bit != 0),
        )


@jit
def rescaled_kernel(
    operands: tl.tuple,
    index_type: tl.constexpr,
    axis: Axis,
    size: tl.tensor,
    strides: tl.tuple,
    shares: tl.tensor,
    block: tl.constexpr,
) -> None:
    """`operands` are the source, the table, the index, any scale, and the workspace."""
    language.wait_for_previous_launch()
    workspace = operands[len(operands) - 1]
    if tl.load(workspace) == _mark():
        ticket = tl.atomic_add(workspace + 2, 1).to(tl.int32)
        while ticket < 8 * shares:
            phase = ticket // shares
            while tl.atomic_add(workspace + 3, 0) < phase * shares:
                pass
            if tl.load(workspace + phase // 4) == _mark():
                start = (ticket % shares).to(index_type) * block
                while start < axis.size:
                    _visit(operands, start + tl.arange(0, block), phase, axis, size, strides)
                    start += shares.to(index_type) * block
            tl.debug_barrier()
            if tl.atomic_add(workspace + 3, 1) == 8 * shares - 1:
                tl.store(workspace + tl.arange(0, 2), 0)
            ticket = tl.atomic_add(workspace + 2, 1).to(tl.int32)
