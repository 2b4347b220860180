"""What planners make: launches of kernels, specialised exactly as they say.

`kernel[grid](...)` would specialise on whether each integer is 1 or a multiple of 16, on every
call. Planners know which facts pay for a compiled variant, and state them once.
"""

import functools
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import triton.language as tl

from triton_ops.iterator import Layout
from triton_ops.runtime import grid
from triton_ops.sizes import cdiv

VECTOR_BYTES = 16
SECTOR_BYTES = 32  # the least that the caches read or write
WARP = 32

TRITON_TYPES = {
    torch.bool: tl.int1,
    torch.uint8: tl.uint8,
    torch.int8: tl.int8,
    torch.int16: tl.int16,
    torch.int32: tl.int32,
    torch.int64: tl.int64,
    torch.float16: tl.float16,
    torch.bfloat16: tl.bfloat16,
    torch.float32: tl.float32,
    torch.float64: tl.float64,
}


class OperandSpec(NamedTuple):
    """An output or an input, as the kernel meets it."""

    layout: Layout
    dtype: torch.dtype  # of a number: that of its word
    computed_as: torch.dtype
    aligned: bool = False  # to VECTOR_BYTES
    is_number: bool = False
    start: int | None = None  # of a part of a tensor: its first element, from which strides may lead back


@dataclass(frozen=True, slots=True)
class KernelArg:
    """An argument that is not compiled into the kernel, and what the compiler may assume of it."""

    type: str
    value: int | None = None  # of which the kernel gets the low bits. None: an operand
    multiple_of: int = 1


def integer(value: int, bits: int, multiple_of: int = 1) -> KernelArg:
    assert value % multiple_of == 0
    return KernelArg(f"i{bits}", value, int(multiple_of))


def pointer(dtype: torch.dtype, aligned_elements: int = 1) -> KernelArg:
    name = TRITON_TYPES[dtype].name.replace("uint", "u").replace("int", "i")
    return KernelArg("*" + name, None, int(aligned_elements) * dtype.itemsize)


def wrap(value: int, bits: int) -> int:
    """The signed integer with the same low bits."""
    return (value + (1 << bits - 1)) % (1 << bits) - (1 << bits - 1)


@functools.cache
def sm_count(device: torch.device) -> int:
    """Without a GPU, plans are those of an H100."""
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 132


class Path(NamedTuple):
    """How `triton_ops.report` names a plan."""

    strategy: str
    index_bits: int

    def __str__(self) -> str:
        return f"{self.strategy}, {self.index_bits}-bit"


@dataclass(frozen=True)
class Launch:
    """A kernel with all of its arguments but the first, the tuple of operands that each call brings.

    `args` are nested tuples, and start with a description of that first one. A leaf that is not
    `KernelArg` is a compile-time constant.
    """

    kernel: Any
    programs: int
    warps: int
    args: tuple[Any, ...]
    path: Path
    scratch_words: int = 0  # if any, the last operand is this many int64 zeros
    registers: int | None = None  # the most for a thread, on NVIDIA
    pdl: bool = False  # the kernel itself waits for the launch before it, where the GPU can
    asserts: bool = False  # keep its device-side assertions
    contracts: bool = True  # the compiler may fuse a product into a sum
    rows: int = 1  # of the grid, each of `programs`

    def in_rows(self) -> "Launch":
        """The same work in a grid that HIP can launch. There a program has at least 64 threads."""
        rows = cdiv(self.programs * max(self.warps * WARP, 64), grid.ROW_THREADS)
        if rows <= 1:
            return self
        args = (self.args[0], self.args[1:], self.kernel, integer(self.programs, 32))
        return replace(
            self, kernel=grid.kernel_in_rows, args=args, programs=cdiv(self.programs, rows), rows=rows
        )


@dataclass(frozen=True)
class Stages:
    """Launches that run one after another, each on some of the call's operands and temporaries."""

    steps: tuple[tuple["Launch | Stages", tuple[int, ...]], ...]
    """With the positions of their operands. The temporaries are numbered after the call's."""
    temporaries: tuple[tuple[int, torch.dtype], ...]  # the number and type of elements; not initialised
    path: Path
