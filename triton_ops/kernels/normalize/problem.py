"""What an op asks of the family's planners."""

from dataclasses import dataclass

import torch

from triton_ops import dtypes
from triton_ops.iterator import Dims, Ints
from triton_ops.kernels.common.axis import has_whole_vectors
from triton_ops.kernels.common.tiling import first_stride, is_column_major
from triton_ops.kernels.normalize.args import Config, Roles
from triton_ops.kernels.normalize.normalizer import Normalizer
from triton_ops.runtime.launch import TRITON_TYPES, OperandSpec

LEAST_SEGMENTS = 8  # neighbouring threads then read a cache line at once
OVERHANG = 1 << 24


@dataclass(frozen=True)
class Problem:
    normalizer: Normalizer
    roles: Roles
    specs: tuple[OperandSpec, ...]
    """In the order of the roles. They broadcast to the first streamed input."""
    dims: Ints
    wide: torch.dtype
    number: float
    num_sms: int

    @property
    def sums(self) -> range:
        first = self.roles.result + self.roles.stats
        return range(first, first + self.roles.weight_sum + self.roles.bias_sum)

    @property
    def streamed(self) -> range:
        return range(self.sums.stop, self.sums.stop + self.roles.streamed)

    @property
    def weights(self) -> range:
        """And biases."""
        return range(len(self.specs) - self.roles.weight - self.roles.bias, len(self.specs))

    @property
    def moved(self) -> list[int]:
        """The operands that make the traffic."""
        return [*self.streamed, *range(self.roles.result)]

    @property
    def config(self) -> Config:
        inputs, roles = self.specs[self.streamed.start : self.weights.start], self.roles
        factors = (*self.streamed, *self.weights[: roles.weight])
        return Config(
            TRITON_TYPES[self.wide],
            tuple(TRITON_TYPES[x.computed_as] for x in inputs),
            bool(roles.result) and self.specs[0].dtype in dtypes.HALVES,
            self.normalizer.options,
            self.normalizer.prepare,
            self.normalizer.padding,
            bool(self.normalizer.second_try or self.normalizer.staging)
            and any(dtypes.fills_range(self.specs[i].computed_as, self.wide) for i in factors),
        )

    def vector_of(self, operand: int, fast: Dims, slow: Dims, wanted: int) -> int:
        """`wanted`, if it has aligned vectors of that size along `fast`. Otherwise 1."""
        return wanted if self.specs[operand].aligned and has_whole_vectors(fast, slow, operand, wanted) else 1


def crosses_lanes(line: Dims, lanes: Dims, operand: int) -> bool:
    """Whether it is column-major."""
    return is_column_major(first_stride(lanes, operand), first_stride(line, operand), also_if_broadcast=False)
