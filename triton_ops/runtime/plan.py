"""What a call does, as flat data: buffers to allocate, kernels to launch, and where each argument comes from.

A plan holds no tensor and no function of the host. Print one to read it. Where it was made from traced sizes,
any integer in it may be a `Size`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch

from triton_ops import dtypes
from triton_ops.iterator import Layout
from triton_ops.runtime.launch import KernelArg, Launch, Stages
from triton_ops.runtime.variant import Variant
from triton_ops.sizes import leaves

Word = Literal["float", "int", "bool"]
"""How a number becomes 64 bits. Triton would cut a float argument to fp32."""


@dataclass(frozen=True, slots=True)
class Input:
    """A tensor of the call. Its outs are numbered after its values."""

    at: int

    def __str__(self) -> str:
        return f"input{self.at}"


@dataclass(frozen=True, slots=True)
class Number:
    """A number of the call, or a 0-dim tensor on the host."""

    at: int
    word: Word
    element: int | None = None  # of a list

    def __str__(self) -> str:
        return f"{self.word}(input{self.at}{'' if self.element is None else [self.element]})"


@dataclass(frozen=True, slots=True)
class Buffer:
    """The plan's allocations are numbered in order."""

    at: int

    def __str__(self) -> str:
        return f"buffer{self.at}"


@dataclass(frozen=True, slots=True)
class Count:
    """What the plan's `Read` has found."""

    def __str__(self) -> str:
        return "count"


Slot = Input | Number | Buffer | Count | int


class Allocate(NamedTuple):
    shape: tuple[int | Count, ...]
    strides: tuple[int | Count, ...]
    dtype: torch.dtype
    zeroed: bool = False

    def __str__(self) -> str:
        kind = "zeros" if self.zeroed else "empty"
        return f"{kind}([{_listed(self.shape)}], [{_listed(self.strides)}], {dtypes.short_name(self.dtype)})"


class Run(NamedTuple):
    variant: Variant
    programs: int
    slots: tuple[Slot, ...]
    rows: int = 1

    def __str__(self) -> str:
        return f"{self.variant.name}[{self.programs}, {self.rows}]({_listed(self.slots)})"


class Read(NamedTuple):
    """Waits for the device, and takes the last element of an int64 buffer as the `Count`."""

    buffer: Buffer

    def __str__(self) -> str:
        return f"count = {self.buffer}[-1]"


Step = Allocate | Run | Read


def _listed(items: Sequence[Any]) -> str:
    return ", ".join(map(str, items))


@dataclass(frozen=True)
class Plan:
    device: torch.device
    steps: tuple[Step, ...]
    results: tuple[Input | Buffer, ...]
    path: str

    @property
    def variants(self) -> list[Variant]:
        return [step.variant for step in self.steps if isinstance(step, Run)]

    def __str__(self) -> str:
        buffers = map(Buffer, range(len(self.steps)))
        lines = [f"{next(buffers)} = {x}" if isinstance(x, Allocate) else str(x) for x in self.steps]
        return "\n    ".join([f"{self.path}, on {self.device}:", *lines, f"return {_listed(self.results)}"])


@dataclass
class Builder:
    op: str
    device: torch.device
    _steps: list[Step] = field(default_factory=list)

    def buffer(self, layout: Layout, dtype: torch.dtype, zeroed: bool = False) -> Buffer:
        """New for each call, so that streams and graph replays cannot meet in it."""
        made = Buffer(sum(isinstance(step, Allocate) for step in self._steps))
        self._steps.append(Allocate(*layout, dtype, zeroed))
        return made

    def launch(self, work: Launch | Stages, *operands: Slot) -> None:
        if isinstance(work, Stages):
            operands += tuple(self.buffer(Layout((size,), (1,)), dtype) for size, dtype in work.temporaries)
            for step, picks in work.steps:
                self.launch(step, *(operands[pick] for pick in picks))
            return
        work = work.in_rows() if torch.version.hip else work
        if work.scratch_words:
            operands += (self.buffer(Layout((work.scratch_words,), (1,)), torch.int64, zeroed=True),)
        fixed = [x.value for x in leaves(work.args) if isinstance(x, KernelArg) and x.value is not None]
        self._steps.append(Run(Variant.of(work, self.op), work.programs, (*operands, *fixed), work.rows))

    def read(self, buffer: Buffer) -> Count:
        self._steps.append(Read(buffer))
        return Count()

    def plan(self, results: Sequence[Input | Buffer], path: object) -> Plan:
        """Allocations go first, up to a `Read`, so that nothing is written if memory runs out."""
        end = next((k for k, step in enumerate(self._steps) if isinstance(step, Read)), len(self._steps))
        first = sorted(self._steps[:end], key=lambda step: not isinstance(step, Allocate))
        return Plan(self.device, (*first, *self._steps[end:]), tuple(results), str(path))
