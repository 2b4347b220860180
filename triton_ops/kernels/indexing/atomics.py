"""Adds a block of terms to their slots by atomics, or takes their maximum or minimum.

The cache serves the atomics on one address one after another. So a block first joins the terms of the slots
that it keeps meeting. A maximum of floats is one of their bits.
"""

import triton.language as tl

from triton_ops._compat.language import jit
from triton_ops.kernels.indexing import scatter_rescaled
from triton_ops.kernels.indexing.addressing import Bundle, across, vectors_at


@jit
def scaled(x: tl.tensor, alpha: tl.tensor, operands: tl.tuple, guarded: tl.constexpr) -> tl.tensor:
    """With 0 for the terms that are left to `scatter_rescaled`."""
    if guarded:
        tiny, huge = scatter_rescaled.kinds(x, alpha)
        scatter_rescaled.announce(operands[len(operands) - 1], tiny, huge)
        return tl.where(tiny | huge, 0, x * alpha)
    else:
        return x * alpha


@jit
def _mirrored(bits: tl.tensor) -> tl.tensor:
    """From a float's bits to an integer that sorts as it does, and back."""
    return tl.where(bits < 0, bits ^ bits.dtype.get_int_max_value(), bits)


@jit
def _key(x: tl.tensor, largest: tl.constexpr) -> tl.tensor:
    """An integer that is the greater, the better `x` is. NaN is best."""
    if x.dtype.is_floating():
        bits: tl.constexpr = tl.int32 if x.dtype == tl.float32 else tl.int64
        key = _mirrored(x.to(bits, bitcast=True))
        return tl.where(x != x, bits.get_int_max_value(), key if largest else -1 - key)
    else:
        return x if largest else -1 - x


@jit
def _apply(table: tl.tensor, slot: tl.tensor, x: tl.tensor, bundle: Bundle, action: tl.constexpr) -> None:
    slots, mask = vectors_at(table, slot, bundle.width), slot >= 0
    if action == "sum":  # adding 0 would flush a subnormal in the table
        matters = x != 0
        if bundle.width > 1:  # the interpreter's atomics misread a mask that is only broadcast
            matters = (tl.max(matters.to(tl.int32), -1, keep_dims=True) != 0) & tl.full(
                x.shape, True, tl.int1
            )
        tl.atomic_add(slots, x, across(mask, bundle) & matters, sem="relaxed")
    else:
        largest: tl.constexpr = action == "amax"
        # A slot only improves, so most terms need no atomic. Nor is a NaN of either sign ever replaced.
        mask &= x > _key(tl.load(slots, mask, 0, cache_modifier=".cg"), largest)
        bits = x if largest else -1 - x
        words = slots.to(tl.pointer_type(x.dtype), bitcast=True)
        if slots.dtype.element_ty.is_floating():  # the bits of negative floats sort in reverse
            unsigned: tl.constexpr = tl.uint32 if x.dtype == tl.int32 else tl.uint64
            bits = _mirrored(bits)
            reversed_words = slots.to(tl.pointer_type(unsigned), bitcast=True)
            if largest:
                tl.atomic_min(
                    reversed_words, bits.to(unsigned, bitcast=True), mask & (bits < 0), sem="relaxed"
                )
            else:
                tl.atomic_max(
                    reversed_words, bits.to(unsigned, bitcast=True), mask & (bits < 0), sem="relaxed"
                )
            mask &= bits >= 0
        if largest:
            tl.atomic_max(words, bits, mask, sem="relaxed")
        else:
            tl.atomic_min(words, bits, mask, sem="relaxed")


@jit
def update(
    table: tl.tensor,
    slot: tl.tensor,
    x: tl.tensor,
    bundle: Bundle,
    apart: tl.tensor,
    action: tl.constexpr,
    most_joined: tl.constexpr,
) -> None:
    """A slot of -1 takes no term. Bundles that are `apart` may share their slot. Only sums have wide ones."""
    if action != "sum":
        x = _key(x, action == "amax")
    place = tl.arange(0, slot.shape[0])
    has_twin = place + apart < slot.shape[0]
    repeats = has_twin & (slot == tl.gather(slot, tl.where(has_twin, place + apart, 0).to(tl.int32), 0))
    hot, turn = tl.max(tl.where(repeats, slot, -1)), 0
    while (hot >= 0) & (turn < most_joined):
        meets = slot == hot
        if action == "sum":
            joined = tl.sum(tl.where(across(meets, bundle), x, 0), 0, keep_dims=True)
        else:
            joined = tl.max(tl.where(meets, x, x.dtype.get_int_min_value()), 0, keep_dims=True)
        _apply(table, hot + tl.zeros((1,), slot.dtype), joined, bundle, action)
        slot = tl.where(meets, -1, slot)
        hot, turn = tl.max(tl.where(repeats, slot, -1)), turn + 1
    _apply(table, slot, x, bundle, action)
