"""How the programs that share a long scan learn what came before them, in one pass and repeatably.

Each program publishes its tile's total on a workspace. The totals form a fixed tree: the last tile of
each `fan` publishes the total of that group on the next level, and so on. A tile's prefix is what
precedes it in its group on every level, so no result depends on the order of arrival.

Tiles are numbered by an atomic counter and wait only for lower numbers. Those belong to programs that
are already running, so no scheduling of blocks can deadlock.

A word of the workspace holds 32 bits of a state and a ready bit. One store writes both: no fence is needed.
"""

from collections.abc import Sequence

import torch
import triton.language as tl

from triton_ops._compat import language
from triton_ops._compat.language import jit
from triton_ops.kernels.common import states
from triton_ops.sizes import cdiv


def words_per_state(dtypes: Sequence[torch.dtype]) -> int:
    return sum(dtype.itemsize // 4 for dtype in dtypes)


def workspace_entries(tiles: int, fan: int) -> int:
    """The entries for one chain of tiles. Nobody reads the last node of a level."""
    return 0 if tiles == 1 else tiles - 1 + workspace_entries(cdiv(tiles, fan), fan)


@jit
def _ready(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.int64) | (1 << 32)


@jit
def to_words(state: tl.tuple) -> tl.tuple:
    words: tl.tuple = ()
    for p in tl.static_range(len(state)):
        if state[p].dtype.primitive_bitwidth == 32:
            words += (_ready(state[p].to(tl.uint32, bitcast=True)),)
        else:
            bits = state[p].to(tl.int64, bitcast=True)
            words += (_ready(bits.to(tl.uint32)), _ready((bits >> 32).to(tl.uint32)))
    return words


@jit
def from_words(words: tl.tuple, like: tl.tuple) -> tl.tuple:
    state: tl.tuple = ()
    used: tl.tuple = ()
    for p in tl.static_range(len(like)):
        low = words[len(used)].to(tl.uint32)
        if like[p].dtype.primitive_bitwidth == 32:
            state += (low.to(like[p].dtype, bitcast=True),)
            used += (low,)
        else:
            state += (((words[len(used) + 1] << 32) | low.to(tl.int64)).to(like[p].dtype, bitcast=True),)
            used += (low, low)
    return state


@jit
def load_word(at: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """From past the caches that only some programs share. A word that is not wanted reads as ready."""
    if language.INTERPRETING or language.compiling_ptx():
        return tl.load(at, wanted, other=1 << 32, volatile=True)
    else:  # for AMD, Triton drops `volatile`
        return tl.load(at, wanted, other=1 << 32, cache_modifier=".cv")


@jit
def store_word(at: tl.tensor, word: tl.tensor, wanted: tl.tensor) -> None:
    """To where `load_word` sees it. On AMD, each die has an L2 cache of its own."""
    if language.INTERPRETING or language.compiling_ptx():
        tl.store(at, word, wanted, cache_modifier=".cg")
    else:
        tl.store(at, word, wanted, cache_modifier=".wt")


@jit
def _poll(at: tl.tensor, wanted: tl.tensor, count: tl.constexpr, width: tl.constexpr) -> tl.tuple:
    words: tl.tuple = ()
    ready = tl.full(at.shape, 1, tl.int32)
    for w in tl.static_range(count):
        words += (load_word(at + w * width, wanted),)
        ready &= (words[w] >> 32).to(tl.int32)
    return words, tl.min(ready)


@jit
def look_back(
    workspace: tl.tensor,
    tile: tl.tensor,
    tiles: tl.tensor,
    total: tl.tuple,
    nothing: tl.tuple,
    combine: tl.constexpr,
    encode: tl.constexpr,
    decode: tl.constexpr,
    fan: tl.constexpr,
) -> tl.tuple:
    """Publish `total`, and return the combined totals of the tiles before `tile`.

    `encode` and `decode` are `to_words` and `from_words`, or a state's own.
    ``fan * width`` must be at least the number of threads. Otherwise several threads would poll
    one word, and only one of them would be asked whether it was ready.
    """
    width: tl.constexpr = total[0].shape[0]
    count: tl.constexpr = len(encode(total))
    lane = tl.arange(0, width)
    index = tl.arange(0, fan * width)
    prefix = nothing
    node, nodes = tile, tiles
    closes = tile >= 0  # whether this tile is the last one under its node
    while nodes > 1:
        mine = encode(total)
        for w in tl.static_range(count):
            at = workspace + (node.to(tl.int64) * count + w) * width + lane
            tl.atomic_add(at, mine[w], mask=closes & (node < nodes - 1), sem="relaxed")
        place = node % fan
        if place > 0:
            group = workspace + (node - place).to(tl.int64) * (count * width)
            theirs = group + (index // width * (count * width) + index % width)
            words, ready = _poll(theirs, index // width < place, count, width)
            while ready == 0:
                words, ready = _poll(theirs, index // width < place, count, width)
            running = states.scan(decode(words, total), combine, fan, width)
            before = states.take(running, (place - 1) * width + lane)
            prefix = combine(*before, *prefix)
            total = combine(*before, *total)
        closes &= place == fan - 1
        workspace += (nodes - 1).to(tl.int64) * (count * width)
        node, nodes = node // fan, (nodes + fan - 1) // fan
    return prefix
