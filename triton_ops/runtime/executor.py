"""Runs a plan in Python: in the interpreter, on AMD, under Triton's profiler, and without a C++ compiler."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from triton_ops import flags, reporting
from triton_ops._compat import language
from triton_ops._compat.device import address_of, current_device, current_stream, empty_on_current_device
from triton_ops._compat.launching import current_target, load_kernel
from triton_ops.runtime.launch import KernelArg, wrap
from triton_ops.runtime.plan import Allocate, Buffer, Count, Input, Number, Plan, Read, Slot, Word
from triton_ops.runtime.variant import BuildError, Variant
from triton_ops.sizes import double_bits, map_leaves

POISON = 77
poisoned = False

Launcher = Callable[[int, int, Sequence[Any]], None]
"""Of the programs, the rows and the arguments."""

LOADED: dict[tuple[torch.device, Variant], Launcher | str] = {}
"""The text says why a kernel could not be built."""
_loading = threading.Lock()


@contextlib.contextmanager
def poisoning() -> Iterator[None]:
    """Fills new outputs and scratch first. Recycled memory may hold the very values that a kernel omits."""
    global poisoned
    before, poisoned = poisoned, True
    flags.notify()
    try:
        yield
    finally:
        poisoned = before
        flags.notify()


def bits_of(number: Any, word: Word) -> int:
    if word == "float":
        return double_bits(number)
    return wrap(int(bool(number) if word == "bool" else number), 64)


def interpret(variant: Variant, programs: int, rows: int, arguments: Sequence[Any]) -> None:
    given = iter(arguments)

    def value(leaf: Any, path: tuple[int, ...]) -> Any:
        if isinstance(leaf, KernelArg):
            return next(given)
        # Inside a tuple there is no annotation to keep an int from becoming a tensor.
        return tl.constexpr(leaf) if isinstance(leaf, int) and len(path) > 1 else leaf

    try:
        with language.interpreting(), np.errstate(all="ignore"):  # NumPy computes masked lanes too
            variant.kernel[programs, rows](*map_leaves(value, variant.args))
    except triton.TritonError as error:
        raise variant.failure(error) from error


def _load(variant: Variant, device: torch.device) -> Launcher:
    if language.INTERPRETING:
        return lambda *arguments: interpret(variant, *arguments)
    with _loading, torch.cuda.device(device):
        if (device, variant) not in LOADED:
            start = time.perf_counter()
            try:
                launch = load_kernel(variant.compile(current_target()), [x.type for x in variant.parameters])
                LOADED[device, variant] = lambda *arguments: launch(current_stream(device.index), *arguments)
                reporting.count_compile(time.perf_counter() - start)
            except Exception as error:
                LOADED[device, variant] = str(variant.failure(error))
    if isinstance(found := LOADED[device, variant], str):
        raise BuildError(found)
    return found


class Executor:
    def __init__(self, plan: Plan) -> None:
        """Compiles and loads its kernels."""
        self.plan, self._poisons = plan, poisoned
        self._launchers = [_load(variant, plan.device) for variant in plan.variants]
        self._widths = [[x.type for x in variant.parameters] for variant in plan.variants]

    def __call__(self, arguments: Sequence[Any], written: Sequence[Tensor]) -> list[Tensor]:
        if self.plan.device.type == "cuda" and current_device() != self.plan.device.index:
            with torch.cuda.device(self.plan.device):
                return self(arguments, written)
        for x in written:
            x.data_ptr()  # it gets memory of its own, if it shared that until its first write
        buffers: list[Tensor] = []
        count, runs = 0, zip(self._launchers, self._widths)

        def value(slot: Slot, kind: str) -> Any:
            if isinstance(slot, (Input, Buffer)):
                x = (arguments if isinstance(slot, Input) else buffers)[slot.at]
                return x if language.INTERPRETING else address_of(x)
            if isinstance(slot, Number):
                x = arguments[slot.at] if slot.element is None else arguments[slot.at][slot.element]
                return bits_of(x.item() if isinstance(x, Tensor) else x, slot.word)
            return count if isinstance(slot, Count) else wrap(slot, int(kind[1:]))

        for step in self.plan.steps:
            if isinstance(step, Allocate):
                buffers.append(self._allocate(step, count))
            elif isinstance(step, Read):
                count = int(buffers[step.buffer.at][-1].item())
            else:
                launch, kinds = next(runs)
                launch(step.programs, step.rows, list(map(value, step.slots, kinds)))
        return [(arguments if isinstance(x, Input) else buffers)[x.at] for x in self.plan.results]

    def _allocate(self, step: Allocate, count: int) -> Tensor:
        shape, strides = (tuple(count if isinstance(n, Count) else n for n in each) for each in step[:2])
        if self.plan.device.type == "cuda":
            made = empty_on_current_device(shape, strides, step.dtype)
        else:
            made = torch.empty_strided(shape, strides, dtype=step.dtype, device=self.plan.device)
        return made.zero_() if step.zeroed else made.fill_(POISON) if self._poisons else made
