"""Runs kernels, compiled or interpreted, specialised exactly as their planner says.

`kernel[grid](...)` would specialise on whether each integer is 1 or a multiple of 16, on every
call. Planners know which facts pay for a compiled variant, and state them once.
"""

import contextlib
import functools
import operator
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl

from triton_ops._compat import language
from triton_ops._compat.device import empty_on_current_device
from triton_ops._compat.launching import compile_kernel, current_target, launcher, load_kernel
from triton_ops.iterator import Layout
from triton_ops.runtime import grid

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

# As in eager: libdevice keeps subnormals, a * b + c rounds once, and integers wrap around.
_OPTIONS = {"enable_reflect_ftz": False, "enable_fp_fusion": True, "sanitize_overflow": False}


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
    value: int | None = None  # None: given anew with each call
    multiple_of: int = 1


def integer(value: int, bits: int, multiple_of: int = 1) -> KernelArg:
    assert value % multiple_of == 0
    return KernelArg(f"i{bits}", wrap(value, bits), multiple_of)


def pointer(dtype: torch.dtype, aligned_elements: int = 1) -> KernelArg:
    name = TRITON_TYPES[dtype].name.replace("uint", "u").replace("int", "i")
    return KernelArg("*" + name, None, aligned_elements * dtype.itemsize)


def wrap(value: int, bits: int) -> int:
    """The signed integer with the same low bits."""
    return (value + (1 << bits - 1)) % (1 << bits) - (1 << bits - 1)


def _map_leaves(
    function: Callable[[Any, tuple[int, ...]], Any], tree: Any, path: tuple[int, ...] = ()
) -> Any:
    if not isinstance(tree, tuple):
        return function(tree, path)
    items = [_map_leaves(function, item, (*path, position)) for position, item in enumerate(tree)]
    return type(tree)(*items) if hasattr(tree, "_fields") else tuple(items)


def _leaves(tree: Any) -> list[Any]:
    return [leaf for item in tree for leaf in _leaves(item)] if isinstance(tree, tuple) else [tree]


pass_tensor: Callable[[torch.Tensor], Any] = (lambda t: t) if language.INTERPRETING else torch.Tensor.data_ptr
"""A tensor as a kernel operand. Given an address, the launcher skips asking the driver about it."""

Runner = Callable[..., None]

_loaded: dict[tuple[Any, ...], Any] = {}
_loading = threading.Lock()


def sm_count(device: torch.device) -> int:
    """Without a GPU, plans are those of an H100."""
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 132


POISON = 77
poisoned = False


@contextlib.contextmanager
def poisoning() -> Iterator[None]:
    """Fills new outputs and scratch first. Recycled memory may hold the very values that a kernel omits."""
    global poisoned
    before, poisoned = poisoned, True
    try:
        yield
    finally:
        poisoned = before


def allocator(layout: Layout, dtype: torch.dtype, device: torch.device) -> Callable[[], torch.Tensor]:
    """Makes new tensors, when called with `device` current."""
    if poisoned:
        return lambda: torch.empty_strided(*layout, dtype=dtype, device=device).fill_(POISON)
    if device.type == "cuda":
        return functools.partial(empty_on_current_device, *layout, dtype)
    return functools.partial(torch.empty_strided, *layout, dtype=dtype, device=device)


def compiled_variants() -> int:
    """How many specialisations this process has loaded."""
    return len(_loaded)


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
    rows: int = 1  # of the grid, each of `programs`

    def in_rows(self) -> "Launch":
        """The same work in a grid that HIP can launch. There a program has at least 64 threads."""
        rows = triton.cdiv(self.programs * max(self.warps * WARP, 64), grid.ROW_THREADS)
        if rows <= 1:
            return self
        args = (self.args[0], self.args[1:], self.kernel, integer(self.programs, 32))
        programs = triton.cdiv(self.programs, rows)
        return replace(self, kernel=grid.kernel_in_rows, args=args, programs=programs, rows=rows)

    @property
    def variant(self) -> tuple[Any, ...]:
        """Equal for launches that share a compiled kernel."""

        def facts(leaf: Any, _: Any) -> Any:
            return (leaf.type, leaf.multiple_of) if isinstance(leaf, KernelArg) else leaf

        return self.kernel, self.warps, self.registers, self.pdl, _map_leaves(facts, self.args)

    def compile(self, target: Any = None) -> Any:
        """For `target`, or for the current device."""
        constants, multiples = {}, {}

        def declare(leaf: Any, path: tuple[int, ...]) -> str:
            if not isinstance(leaf, KernelArg):
                constants[path] = leaf
                return "constexpr"
            if leaf.multiple_of > 1:
                multiples[path] = leaf.multiple_of
            return leaf.type

        signature = _map_leaves(declare, self.args)
        target = target or current_target()
        # Plans count on their number of threads, also where a warp has 64.
        warps = max(1, self.warps * WARP // target.warp_size)
        options = {**_OPTIONS, "num_warps": warps, "maxnreg": self.registers, "debug": self.asserts}
        if self.pdl and language.overlaps_launches(target):
            options["launch_pdl"] = True
        return compile_kernel(self.kernel, signature, constants, multiples, target, options)

    def runner(self, device: torch.device) -> Runner:
        """A function of the operands, to be called with `device` current."""
        launch = self.in_rows() if torch.version.hip else self
        run = launch._interpreted() if language.INTERPRETING else launch._compiled(device.index)

        def with_scratch(*operands: Any) -> None:
            # New for each call, so that streams and graph replays cannot meet in it.
            scratch = torch.zeros(self.scratch_words, dtype=torch.int64, device=device)
            run(*operands, pass_tensor(scratch))

        return with_scratch if self.scratch_words else run

    def _compiled(self, device: int) -> Runner:
        arguments = [leaf for leaf in _leaves(self.args) if isinstance(leaf, KernelArg)]
        key = (device, self.variant)
        if key not in _loaded:
            with _loading, torch.cuda.device(device):
                if key not in _loaded:
                    load_kernel(compiled := self.compile(), [each.type for each in arguments])
                    _loaded[key] = compiled
        fixed = tuple(each.value for each in arguments if each.value is not None)
        return launcher(_loaded[key], device, self.programs, self.rows, fixed)

    def _interpreted(self) -> Runner:
        def value(leaf: Any, path: tuple[int, ...]) -> Any:
            if isinstance(leaf, KernelArg):
                return leaf.value
            # Inside a tuple there is no annotation to keep an int from becoming a tensor.
            return tl.constexpr(leaf) if isinstance(leaf, int) and len(path) > 1 else leaf

        fixed = _map_leaves(value, self.args[1:])

        def run(*operands: Any) -> None:
            with language.interpreting(), np.errstate(all="ignore"):  # NumPy computes masked lanes too
                self.kernel[self.programs, self.rows](operands, *fixed)

        return run


@dataclass(frozen=True)
class Stages:
    """Launches that run one after another, each on some of the call's operands and temporaries."""

    steps: tuple[
        tuple["Launch | Stages", tuple[int, ...]], ...
    ]  # temporaries are numbered after the operands
    temporaries: tuple[tuple[int, torch.dtype], ...]  # the number and type of elements; not initialised
    path: Path

    def runner(self, device: torch.device) -> Runner:
        steps = [(launch.runner(device), operator.itemgetter(*picks)) for launch, picks in self.steps]
        allocators = [allocator(Layout((size,), (1,)), dtype, device) for size, dtype in self.temporaries]

        def run(*operands: Any) -> None:
            temporaries = [allocate() for allocate in allocators]
            operands += tuple(map(pass_tensor, temporaries))
            for launch, pick in steps:
                launch(*pick(operands))

        return run
