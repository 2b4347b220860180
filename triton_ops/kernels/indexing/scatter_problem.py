"""What a scatter is to compute, and the arithmetic of each way to reduce its terms."""

import math
from typing import Literal, NamedTuple

import torch
import triton.language as tl

from triton_ops import dtypes
from triton_ops._compat.language import jit
from triton_ops.kernels.common import states
from triton_ops.kernels.common.conversion import convert
from triton_ops.kernels.indexing.addressing import Addressing
from triton_ops.kernels.indexing.steps import Operand
from triton_ops.kernels.math import in_range
from triton_ops.kernels.scan import monoids
from triton_ops.kernels.scan.monoids import Monoid

Reduce = Literal["store", "sum", "mean", "prod", "amax", "amin"]


@jit
def _at_both_scales(x: tl.tensor, position: tl.tensor, types: tl.tuple) -> tl.tuple:
    x = convert(x, types[0])
    return x, in_range.shrunk(x)


@jit
def _either_scale(plain: tl.tensor, small: tl.tensor, inputs: tl.tuple, position: tl.tensor) -> tl.tuple:
    return (in_range.either_sum(plain, small),)


def identity_of(reduce: str, dtype: torch.dtype) -> float:
    if reduce in ("amax", "amin"):
        return states.worst_value(dtype, reduce == "amax")
    return int(reduce == "prod")


class Scatter(NamedTuple):
    """target = start, with the source's elements, the *terms*, reduced into the *slots* that they address."""

    reduce: Reduce
    addressing: Addressing
    target: Operand
    start: Operand  # the target itself, a tensor that broadcasts to it, or a number
    source: Operand  # a tensor or a number
    include_self: bool = True  # whether a slot that gets terms counts its start among them
    alpha: Operand | None = None  # scales the terms of a sum
    repeatable: bool = False
    # Only for a scatter that is repeatable:
    counts_start: bool = True  # whether a mean that includes the start also counts it
    skipped: int = -1  # a slot that takes no terms
    checks: bool = True  # off to drop the terms whose index is out of bounds
    starts: Operand | None = None
    """In the place of indices, for one line of terms in order: where each slot's begin, and the last end."""

    @property
    def terms(self) -> int:
        return math.prod(self.addressing.shape)

    @property
    def divisor(self) -> int | None:
        """Of a mean: what is added to the number of terms."""
        return int(self.include_self and self.counts_start) if self.reduce == "mean" else None

    @property
    def monoid(self) -> Monoid | None:
        dtype, wide = self.target.dtype, states.accumulator(self.target.dtype)
        if self.reduce == "store":
            return None
        if self.reduce == "prod":
            return monoids.product(dtype)
        if self.reduce in ("amax", "amin"):
            combine = states.greater if self.reduce == "amax" else states.lesser
            return monoids.total(dtype)._replace(combine=combine, identity=(identity_of(self.reduce, wide),))
        if dtypes.fills_range(dtype, wide) or (self.alpha and dtype.is_floating_point):
            return Monoid(_at_both_scales, states.add_pairs, _either_scale, (wide, wide), (0, 0))
        return monoids.total(dtypes.of_sum(dtype) if self.reduce == "mean" else dtype)
