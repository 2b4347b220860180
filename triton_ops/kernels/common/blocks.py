"""Shares a flat walk among programs: whole blocks, which need no mask, and then the masked rest.

A mask splits vectors, so each element takes registers of its own, and a kernel's costliest branch limits
how many of its programs run at once. The rest therefore goes in shorter blocks.
"""

from typing import Any, NamedTuple

import triton.language as tl

from triton_ops._compat.language import jit
from triton_ops.runtime.grid import program_id
from triton_ops.runtime.launch import WARP
from triton_ops.sizes import cdiv

MOST_MASKED = 8  # elements for a thread


class Blocks(NamedTuple):
    """Their lengths, which are known at compile time."""

    whole: Any
    masked: Any


def share(size: int, warps: int, thread_elements: int) -> tuple[int, Blocks]:
    """The number of programs, and the kernel's argument."""
    threads = warps * WARP
    block, masked = threads * thread_elements, threads * min(thread_elements, MOST_MASKED)
    return size // block + cdiv(size % block, masked), Blocks(block, masked)


@jit
def masked_indices(size: tl.tensor, blocks: Blocks, index_type: tl.constexpr) -> tl.tensor:
    """For a program that comes after those of the whole blocks."""
    wholes = size.to(index_type) // blocks.whole
    return wholes * blocks.whole + (program_id() - wholes) * blocks.masked + tl.arange(0, blocks.masked)
