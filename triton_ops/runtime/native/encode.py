"""A plan as the 64-bit words that `Entry` in plan.cpp reads.

A header comes first, and then five lists, each after its length: constants, limits, instructions, kernels and
steps. Each integer that a step needs is in a register. The call's inputs come first, and then the constants.
"""

import array
import ctypes
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from triton_ops import reporting
from triton_ops.runtime.executor import bits_of
from triton_ops.runtime.launch import wrap
from triton_ops.runtime.native import launcher
from triton_ops.runtime.native.kernels import Kernel
from triton_ops.runtime.native.tracing import TracedCall, TracedTensor
from triton_ops.runtime.plan import Allocate, Buffer, Count, Input, Number, Plan, Read, Slot
from triton_ops.sizes import INT64, OPERATIONS, Register

_REPLAY, _PASS, _COPY_FIRST, _IN_PYTHON = range(4)
_NUMBER, _ALLOCATE, _RUN, _READ, _RETURN_BUFFER, _RETURN_INPUT, _RETURN_NOTHING = range(7)
_WORDS = ("float", "int", "bool")
_DEVICE_TYPES = ("cpu", "cuda")


class _Place:
    """A word that will be the number of a register: of a value, or of a slot that a step fills."""

    def __init__(self, holds: Any) -> None:
        self.holds = holds


def _address(structure: Any) -> int:
    return 0 if structure is None else ctypes.addressof(structure)


def _limits(call: TracedCall) -> list[int]:
    words = []
    for leaf, low, high in call.limits:
        word: Any = "float" if isinstance(low, float) else "int"
        bounds = (low, high) if word == "float" else (max(low, INT64[0]), min(high, INT64[-1]))
        words += [leaf, *(bits_of(bound, word) for bound in bounds)]
    return words


def _entry(call: TracedCall, header: Sequence[int], kernels: Sequence[int], steps: Sequence[Any]) -> bytes:
    wanted = [x.holds for x in steps if isinstance(x, _Place)]
    program = call.trace.program([x for x in wanted if isinstance(x, Register)])
    operands = [*wanted, *(x for each in program for x in each[1:])]
    constants = list(dict.fromkeys(x for x in operands if isinstance(x, int)))
    registers = [*map(Register, range(call.trace.inputs)), *constants, *operands]
    number = {x: k for k, x in enumerate(dict.fromkeys(registers))}
    codes = {operation: code for code, operation in enumerate(OPERATIONS)}
    lists = (
        [wrap(x, 64) for x in constants],
        _limits(call),
        [word for each in program for word in (codes[each.operation], *(number[x] for x in each[1:]))],
        kernels,
        [number[x.holds] if isinstance(x, _Place) else x for x in steps],
    )
    words = [*header[:3], len(number), *header[3:], *(word for each in lists for word in (len(each), *each))]
    return array.array("q", words).tobytes()


def passing(call: TracedCall, counter: reporting.Counter | None) -> bytes:
    """For calls that the kernel before ours is to run."""
    return _entry(call, (_PASS, _address(counter), 0, 0, 0), (), ())


def copying_first(call: TracedCall, argument: str, counter: reporting.Counter) -> bytes:
    """For calls that are made again with a copy of one argument."""
    return _entry(call, (_COPY_FIRST, _address(counter), 0, 0, 0), (), [list(call.named).index(argument)])


def in_python(call: TracedCall, function: Callable[[list[Any]], torch.Tensor | None]) -> bytes:
    """For calls that a function of their leaves runs, or else leaves to aten. It must live for good."""
    return _entry(call, (_IN_PYTHON, 0, 0, 0, 0), (), [id(function)])


def replaying(
    call: TracedCall,
    plan: Plan,
    arguments: Sequence[Any],
    leaves: Mapping[int, int],
    kernels: Sequence[Kernel],
    counters: tuple[reporting.Counter, reporting.Counter | None],
    results: Sequence[int | torch.dtype | None] | None = None,
) -> bytes:
    """`arguments` are those that the plan's slots name. `leaves` has the positions of the numbers that vary.

    The second counter is for calls that come before the kernels are ready. Each of the `results` is one of
    the plan's, an empty tensor of some dtype, or None.
    """
    steps: list[Any] = []

    def add(kind: int, *words: Any) -> None:
        steps.extend((kind, len(words), *words))

    def place(slot: Slot) -> _Place:
        if isinstance(slot, Number):
            x = arguments[slot.at]
            if not isinstance(x, TracedTensor) and slot.at not in leaves:
                return _Place(bits_of(x if slot.element is None else x[slot.element], slot.word))
            leaf = x.leaf if isinstance(x, TracedTensor) else leaves[slot.at] + (slot.element or 0)
            add(_NUMBER, _Place(slot), leaf, _WORDS.index(slot.word))
        if isinstance(slot, (Number, Buffer, Count)):
            return _Place(slot)
        return _Place(call.trace.name(arguments[slot.at].address if isinstance(slot, Input) else slot))

    def allocate(step: Allocate) -> Buffer:
        dtype, layout = launcher.module.dtype_code(step.dtype), map(place, (*step.shape, *step.strides))
        add(_ALLOCATE, _Place(made := next(buffers)), dtype, step.zeroed, *layout)
        return made

    buffers, addresses = map(Buffer, itertools.count()), [_address(kernel.shared) for kernel in kernels]
    next_kernel = iter(addresses)
    for step in plan.steps:
        if isinstance(step, Allocate):
            allocate(step)
        elif isinstance(step, Read):
            add(_READ, _Place(Count()), step.buffer.at)
        else:
            add(_RUN, next(next_kernel), place(step.programs), *map(place, step.slots))
    for pick in results or range(len(plan.results)):
        if pick is None:
            add(_RETURN_NOTHING)
        elif isinstance(pick, torch.dtype):
            add(_RETURN_BUFFER, allocate(Allocate((0,), (1,), pick)).at)
        elif isinstance(result := plan.results[pick], Buffer):
            add(_RETURN_BUFFER, result.at)
        else:
            add(_RETURN_INPUT, arguments[result.at].leaf)
    device = _DEVICE_TYPES.index(plan.device.type), -1 if plan.device.index is None else plan.device.index
    return _entry(call, (_REPLAY, *map(_address, counters), *device), addresses, steps)
