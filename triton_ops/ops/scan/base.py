"""The scan family: an op is a monoid, a dtype rule and its derivatives."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from triton_ops import dtypes, iterator
from triton_ops.iterator import Layout
from triton_ops.kernels.scan import plan as scan_plan
from triton_ops.kernels.scan.monoids import Monoid
from triton_ops.library import Gate, Op, Output, Outs, Values, register
from triton_ops.library.checks import check_dtype, one_device, wrap_dim
from triton_ops.library.derivatives import PerOperand
from triton_ops.library.dtensor.rule import ShardingRule
from triton_ops.library.function import OpFunction
from triton_ops.library.gate import CONTRACTING, NOISY_SCAN
from triton_ops.library.op import Schedule, common_shape, contiguous_layout, inputs, is_aligned, layout_of
from triton_ops.library.vmap import batch_first
from triton_ops.ops.pointwise.base.promotion import floats_only
from triton_ops.runtime.launch import OperandSpec, sm_count

OPTIONS = "bool reverse=False, bool exclusive=False"

SCAN_STEP: dict[str, Any] = {"aten": (), "autocast": None, "gate": Gate(NOISY_SCAN)}
"""The fields of a private scan, of which derivatives are made."""
RECURRENCE_GATE = Gate(NOISY_SCAN, {"a": CONTRACTING}, non_finite=())
"""The grouping of the steps decides where an infinity meets a 0."""


def flattened(x: Tensor, dim: int | None) -> Tensor:
    """An operand in the shape of the result."""
    return x.flatten() if dim is None else x


def float_result(*operands: Tensor) -> torch.dtype:
    return floats_only(*operands).result


@dataclass(eq=False, kw_only=True)
class ScanOp(Op):
    """Its params are `dim`, and any of `dtype`, `reverse` and `exclusive`.

    A param such as `out_dtype` names the type to which that output is rounded. Without such params, a second
    output holds indices.
    """

    monoid: Callable[[torch.dtype], Monoid]
    result_type: Callable[..., torch.dtype]
    """From the operands, and from `dtype` if that is a param. It also raises the op's own errors."""
    reverse: bool = False
    exclusive: bool = False
    """Where these are no params."""
    exchange: Callable[..., Tensor] | None = None
    """As in `ShardingRule`."""

    @property
    def output_types(self) -> list[str]:
        return [param.name for param in self.params if param.name.endswith("_dtype")]

    def values_for(self, values: Values, outs: Outs) -> Values:
        operands, params = self.split(values)
        if outs and params.get("dtype", True) is None:
            params["dtype"] = outs[0].dtype
        return (*operands, *params.values())

    def _result(self, values: Values) -> torch.dtype:
        operands, params = self.split(values)
        return self.result_type(*operands, **{name: params[name] for name in params.keys() & {"dtype"}})

    def meta(self, values: Values, outs: Outs) -> tuple[Output, ...]:
        operands, params = self.split(values)
        device = one_device({x.device for x in operands + outs})
        shape = common_shape(operands)
        _scanned_dims(params["dim"], len(shape))
        result = self._result(self.values_for(values, outs))
        named = [params[name] or result for name in self.output_types]
        types = named or [result, torch.int64][: len(self.outputs)]
        for name, out, dtype in zip(self.outputs, outs, types):
            check_dtype(name, out, dtype)
        layout = contiguous_layout([math.prod(shape)] if params["dim"] is None else shape)
        return tuple(Output(layout, dtype, device) for dtype in types)

    def scanned_dims(self, values: Values) -> iterator.Ints:
        operands, params = self.split(values)
        return _scanned_dims(params["dim"], len(common_shape(operands)))

    def specs(self, values: Values, targets: Sequence[Output]) -> list[OperandSpec]:
        operands, params = self.split(values)
        shape, specs = common_shape(operands), []
        for layout, target_type, _, aligned, _ in targets:
            if params["dim"] is None:
                layout = Layout(
                    shape, tuple(n * layout.strides[0] for n in iterator.contiguous_strides(shape))
                )
            specs.append(OperandSpec(layout, target_type, target_type, aligned))
        # As in eager, `dtype` applies to the input before the scan.
        return specs + [
            OperandSpec(
                layout_of(x), x.dtype, targets[0].dtype if "dtype" in params else x.dtype, is_aligned(x)
            )
            for x in operands
        ]

    def state_type(self, values: Values, result: torch.dtype) -> torch.dtype:
        """A 0-dim operand has no say in the result's type, but fp32 must not cut off its range."""
        operands = self.split(values)[0]
        return torch.float64 if operands[1:] and any(map(dtypes.needs_float64, operands)) else result

    def plan(self, values: Values, targets: Sequence[Output]) -> Schedule:
        operands, params = self.split(values)
        result = self._result(values) if self.output_types else targets[0].dtype
        scan = scan_plan.Scan(
            self.monoid(self.state_type(values, result)),
            self.scanned_dims(values),
            reverse=params.get("reverse", self.reverse),
            exclusive=params.get("exclusive", self.exclusive),
            outputs=len(targets),
        )
        launch = scan_plan.plan(scan, self.specs(values, targets), sm_count(targets[0].device))
        return Schedule(launch, inputs(len(operands)))

    def sharding_rule(self, values: Values) -> ShardingRule:
        operands, params = self.split(values)
        shape = common_shape(operands)
        if params["dim"] is None and len(shape) != 1:
            return ShardingRule()
        return ShardingRule(
            shape, _scanned_dims(params["dim"], len(shape)), exchange=self.exchange, needs_order=True
        )

    def vmap_rule(self, values: Values, samples: Values, batch_dims: Sequence[int | None]) -> Values:
        operands, params = self.split(values)
        batched: Sequence[Tensor] = torch.broadcast_tensors(*batch_first(operands, samples, batch_dims))
        if params["dim"] is None or batched[0].ndim == 1:
            batched, dim = [x.unsqueeze(1).flatten(1) for x in batched], 1
        else:
            dim = params["dim"] % (batched[0].ndim - 1) + 1
        return (*batched, *(params | {"dim": dim}).values())


def _scanned_dims(dim: int | None, rank: int) -> iterator.Ints:
    if dim is None:
        return tuple(range(rank))
    return (wrap_dim(dim, rank),)[:rank]


def scan(
    schema: str,
    monoid: Callable[[torch.dtype], Monoid],
    *,
    grads: Sequence[Callable[..., Tensor] | None],
    tangents: Sequence[Callable[..., Tensor] | None],
    **fields: Any,
) -> OpFunction:
    """Register a scan. `fields` are those of `ScanOp`."""
    return register(ScanOp(schema=schema, monoid=monoid, derivatives=PerOperand(grads, tangents), **fields))
