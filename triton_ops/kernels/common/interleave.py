"""Interleaves blocks, or separates them, without leaving a thread's registers."""

import triton.language as tl

from triton_ops._compat.language import jit


@jit
def regroup(blocks: tl.tuple, vector: tl.constexpr, to_packed: tl.constexpr) -> tl.tuple:
    """Turn C planar blocks into C packed ones, or back.

    Planar block k holds channel k of `vector` neighbouring pixels in each of its vectors. The
    matching vectors of the packed blocks, end to end, hold the same values pixel by pixel.
    """
    channels: tl.constexpr = len(blocks)
    lanes: tl.tuple = ()
    for k in tl.static_range(channels):
        lanes += deal(blocks[k], vector)
    result: tl.tuple = ()
    for k in tl.static_range(channels):
        result += (merge(_pick(lanes, k * vector, vector, channels, to_packed)),)
    return result


@jit
def deal(block: tl.tensor, count: tl.constexpr) -> tl.tuple:
    """``(block[0::count], block[1::count], ...)``, for a power of two up to 32."""
    parts = (block,)
    for level in tl.static_range(5):
        if (1 << level) < count:
            parts = _unzip(parts)
    return parts


@jit
def merge(parts: tl.tuple) -> tl.tensor:
    """The inverse of `deal`."""
    for _ in tl.static_range(5):
        if len(parts) > 1:
            parts = _zip(parts)
    return parts[0]


@jit
def _pick(
    lanes: tl.tuple,
    first: tl.constexpr,
    vector: tl.constexpr,
    channels: tl.constexpr,
    to_packed: tl.constexpr,
) -> tl.tuple:
    picked: tl.tuple = ()
    for lane in tl.static_range(first, first + vector):
        if to_packed:
            picked += (lanes[lane % channels * vector + lane // channels],)
        else:
            picked += (lanes[lane % vector * channels + lane // vector],)
    return picked


@jit
def _unzip(parts: tl.tuple) -> tl.tuple:
    evens: tl.tuple = ()
    odds: tl.tuple = ()
    for p in tl.static_range(len(parts)):
        even, odd = tl.split(tl.reshape(parts[p], (parts[p].shape[0] // 2, 2)))
        evens += (even,)
        odds += (odd,)
    return evens + odds


@jit
def _zip(parts: tl.tuple) -> tl.tuple:
    joined: tl.tuple = ()
    for p in tl.static_range(len(parts) // 2):
        joined += (tl.reshape(tl.join(parts[p], parts[p + len(parts) // 2]), (2 * parts[p].shape[0],)),)
    return joined
