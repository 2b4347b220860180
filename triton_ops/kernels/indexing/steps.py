"""Collects the launches of a plan, with the tensors, numbers and scratch memory that they work on."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from triton_ops import iterator
from triton_ops.iterator import Ints, Layout
from triton_ops.kernels.pointwise import plan as pointwise_plan
from triton_ops.kernels.pointwise.expression import copying
from triton_ops.runtime.executor import bits_of
from triton_ops.runtime.launch import KernelArg, Launch, OperandSpec, Path, Stages, pointer
from triton_ops.runtime.plan import Number, Slot, Word


class Operand(NamedTuple):
    spec: OperandSpec
    position: int  # among the output and the slots. Scratch memory counts down from -1

    @property
    def shape(self) -> Ints:
        return self.spec.layout.shape

    @property
    def strides(self) -> Ints:
        return self.spec.layout.strides

    @property
    def dtype(self) -> torch.dtype:
        return self.spec.computed_as

    def viewed(self, shape: Ints, strides: Ints) -> "Operand":
        return Operand(self.spec._replace(layout=Layout(shape, strides)), self.position)

    def argument(self, aligned_elements: int = 1) -> KernelArg:
        return KernelArg("i64") if self.spec.is_number else pointer(self.dtype, aligned_elements)


def _word_for(dtype: torch.dtype) -> Word:
    """As eager converts a number."""
    return "float" if dtype.is_floating_point else "bool" if dtype == torch.bool else "int"


@dataclass
class Steps:
    num_sms: int
    slots: list[Slot] = field(default_factory=list)
    _launches: list[tuple[Launch | Stages, tuple[int, ...]]] = field(default_factory=list)
    _temporaries: list[tuple[int, torch.dtype]] = field(default_factory=list)

    def given(self, spec: OperandSpec, slot: Slot) -> Operand:
        self.slots.append(slot)
        return Operand(spec, len(self.slots))

    def number(self, at: int, dtype: torch.dtype) -> Operand:
        """The call's value at that position."""
        return self._word(Number(at, _word_for(dtype)), dtype)

    def constant(self, value: Any, dtype: torch.dtype) -> Operand:
        is_word = dtype == torch.int64  # and may be a traced size
        return self._word(value if is_word else bits_of(value, _word_for(dtype)), dtype)

    def _word(self, slot: Slot, dtype: torch.dtype) -> Operand:
        word = torch.float64 if dtype.is_floating_point else torch.int64
        return self.given(OperandSpec(iterator.SCALAR, word, dtype, is_number=True), slot)

    def scratch(self, shape: Ints, dtype: torch.dtype) -> Operand:
        layout = Layout(shape, iterator.contiguous_strides(shape))
        self._temporaries.append((math.prod(shape), dtype))
        return Operand(OperandSpec(layout, dtype, dtype, aligned=True), -len(self._temporaries))

    def run(self, launch: Launch | Stages, *operands: Operand) -> None:
        self._launches.append((launch, tuple(each.position for each in operands)))

    def copy(self, to: Operand, of: Operand) -> None:
        if to.position != of.position:
            self.run(pointwise_plan.plan(copying(to.dtype), [to.spec, of.spec]), to, of)

    def stages(self, strategy: str) -> Stages:
        steps = tuple(
            (launch, tuple(pick if pick >= 0 else len(self.slots) - pick for pick in picks))
            for launch, picks in self._launches
        )
        bits = max((launch.path.index_bits for launch, _ in steps), default=32)
        return Stages(steps, tuple(self._temporaries), Path(strategy, bits))
