"""First derivatives of scans as ops of two passes, between which nothing is rounded to the range of a float.

These ops have no derivatives. Where higher ones may be asked for, a composition of ops that do stands in.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from triton_ops import dtypes
from triton_ops._compat.language import jit
from triton_ops.kernels.scan import plan as scan_plan
from triton_ops.kernels.scan.monoids import Monoid
from triton_ops.library import Output, Values, register
from triton_ops.library.derivatives import is_last_derivative
from triton_ops.library.function import OpFunction
from triton_ops.library.op import Schedule, common_shape, contiguous_layout, inputs
from triton_ops.ops.pointwise.base.declare import FED_BY_AN_OP, diagonal, entry
from triton_ops.ops.scan.base import OPTIONS, SCAN_STEP, ScanOp, float_result
from triton_ops.runtime.launch import OperandSpec, Stages, sm_count

DERIVATIVE_PARAMS = f"int? dim=None, *, {OPTIONS}, ScalarType? out_dtype=None"


@entry(
    "_with_derivatives_of(Tensor self, Tensor stand_in) -> Tensor",
    reference=lambda self, stand_in: torch.where(stand_in.new_ones((), dtype=torch.bool), self, stand_in),
    derivatives=diagonal(None, lambda g: g),
    decompose_when_compiled=False,
    gate=FED_BY_AN_OP,
)
@jit
def with_derivatives_of(x: tl.tensor, stand_in: tl.tensor) -> tl.tensor:
    """x, for which `stand_in` is the same function, but one that can be differentiated."""
    return x


def differentiable(
    exact: OpFunction, stand_in: Callable[[], Tensor], *operands: Tensor, **params: Any
) -> Tensor:
    """Calls an op that has no derivatives."""
    if is_last_derivative(*operands):
        return exact(*operands, **params)
    return with_derivatives_of(exact(*(x.detach() for x in operands), **params), stand_in())


@dataclass(eq=False, kw_only=True)
class TwoPassOp(ScanOp):
    """The first pass scans the `primals`, which are the leading operands, into two temporaries.

    The second, `monoid`, reads the first operand, one temporary, the incoming derivative, the other
    temporary, and any further operands. It also gets the param `packs`, if there is one.
    """

    primals: int = 1
    first_monoid: Callable[[torch.dtype], Monoid]
    extended: bool = True
    """Whether the first pass is exclusive, and stores extended numbers. If not, peaks and totals."""
    transposed: bool = False
    """Whether the second pass goes against the first."""
    exclusive_monoid: Callable[[torch.dtype], Monoid] | None = None
    """For an exclusive scan's derivative, where an inclusive one's second pass is exclusive already."""

    def plan(self, values: Values, targets: Sequence[Output]) -> Schedule:
        operands, params = self.split(values)
        shape, dtype = common_shape(operands), self.state_type(values, self.result_type(*operands))
        wide, reverse, exclusive = (
            dtypes.compute_type(dtype),
            params["reverse"],
            params.get("exclusive", False),
        )
        types = (wide, torch.int32) if self.extended else (operands[0].dtype, wide)
        specs = self.specs(values, targets)
        given, held = range(len(targets), len(specs)), (len(specs), len(specs) + 1)
        specs += [OperandSpec(contiguous_layout(shape), each, each, True) for each in types]

        def stage(scan: scan_plan.Scan, *picks: int) -> Any:
            return scan_plan.plan(scan, [specs[i] for i in picks], sm_count(targets[0].device)), picks

        dims = self.scanned_dims(values)
        first = scan_plan.Scan(self.first_monoid(dtype), dims, reverse, exclusive or self.extended, 2)
        monoid = (self.exclusive_monoid if exclusive else None) or self.monoid
        options = {"packs": tuple(params["packs"])} if "packs" in params else {}
        second = scan_plan.Scan(
            monoid(dtype, **options),
            dims,
            reverse != self.transposed,
            exclusive or self.exclusive,
            len(targets),
        )
        incoming, *further = given[self.primals :]
        steps = (
            stage(first, *held, *given[: self.primals]),
            stage(second, *range(len(targets)), given[0], held[0], incoming, held[1], *further),
        )
        stages = Stages(steps, tuple((math.prod(shape), each) for each in types), steps[1][0].path)
        return Schedule(stages, inputs(len(operands)))


def two_passes(schema: str, formula: Callable[..., Any], **fields: Any) -> OpFunction:
    return register(TwoPassOp(schema=schema, formula=formula, result_type=float_result, **SCAN_STEP | fields))
