"""The family of ops that rewrite each row from a reduction of it."""

import functools
import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from triton_ops.iterator import Ints
from triton_ops.kernels.normalize.args import Roles
from triton_ops.kernels.normalize.normalizer import Normalizer
from triton_ops.kernels.normalize.plan import plan
from triton_ops.kernels.normalize.problem import Problem
from triton_ops.library import Gate, Op, Output, Values
from triton_ops.library.checks import one_device
from triton_ops.library.dtensor.rule import ShardingRule
from triton_ops.library.gate import NOISY
from triton_ops.library.op import Schedule, spec_of
from triton_ops.ops.pointwise.base.promotion import floats_only
from triton_ops.runtime.launch import Stages, sm_count
from triton_ops.runtime.plan import Input

NAN_OR_INFINITE = Gate(NOISY, accumulates=True, non_finite=(math.nan,), aten_has_gaps=True)
"""Eager's kernels disagree among themselves on which of the two an infinite input gives."""
ANY_TYPES = "The weights may have any float type."


class Work(NamedTuple):
    dims: Ints
    outputs: Mapping[str, Sequence[int]]
    """For each role, the positions of the outputs that have it."""
    inputs: Mapping[str, Sequence[int]]
    """And of the operands. None among these is left out."""
    reads_as: torch.dtype | None = None
    number: float = 0


@dataclass(eq=False, kw_only=True)
class NormalizingOp(Op):
    """Its outputs are contiguous."""

    normalizer: Normalizer
    composite: bool = True
    decompose_when_compiled: bool = True

    @abstractmethod
    def work(self, *operands: Any, **params: Any) -> Work: ...

    def normalizer_for(self, values: Values) -> Normalizer:
        return self.normalizer

    def sharding_rule(self, values: Values) -> ShardingRule:
        operands, params = self.split(values)
        return ShardingRule(operands[0].shape, self.work(*operands, **params).dims)

    def plan(self, values: Values, targets: Sequence[Output]) -> Schedule:
        operands, params = self.split(values)
        work = self.work(*operands, **params)
        present = {
            role: [k for k in places if operands[k] is not None] for role, places in work.inputs.items()
        }
        roles = Roles(*(len({**work.outputs, **present}.get(role, ())) for role in Roles._fields))
        outputs = [k for role in Roles._fields for k in work.outputs.get(role, ())]
        inputs = [k for role in Roles._fields for k in present.get(role, ())]
        rank = max(operands[0].ndim, 1)
        specs = [spec_of(x, rank) for x in (*(targets[k] for k in outputs), *(operands[k] for k in inputs))]
        if work.reads_as:
            specs[len(outputs)] = specs[len(outputs)]._replace(computed_as=work.reads_as)
        wide = torch.float64 if any(x.computed_as == torch.float64 for x in specs) else torch.float32
        num_sms = sm_count(targets[0].device)
        stages = plan(
            Problem(self.normalizer_for(values), roles, tuple(specs), work.dims, wide, work.number, num_sms)
        )
        places = *outputs, *range(len(targets), len(targets) + len(inputs))
        return Schedule(Stages(((stages, places),), (), stages.path), list(map(Input, inputs)))


def check_floats(*tensors: Tensor | None) -> None:
    for x in tensors:
        if x is not None:
            floats_only(x)


def device_of(tensors: Sequence[Tensor | None]) -> torch.device:
    check_floats(*tensors)
    return one_device({x.device for x in tensors if x is not None})


def gradient_types(x: Tensor, weight: Tensor | None, bias: torch.dtype | None) -> tuple[torch.dtype, ...]:
    return x.dtype, (x if weight is None else weight).dtype, bias or x.dtype


def check_shape(name: str, x: Tensor | None, shape: Sequence[int]) -> None:
    if x is not None and tuple(x.shape) != tuple(shape):
        raise RuntimeError(f"Expected {name} to be of shape {list(shape)}, but it is {list(x.shape)}")


def widest(*tensors: Tensor | None) -> torch.dtype:
    """The type to compute in."""
    return functools.reduce(torch.promote_types, (x.dtype for x in tensors if x is not None), torch.float32)
