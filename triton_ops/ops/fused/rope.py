"""rope: rotary position embeddings, as a pointwise kernel on views of each pair's elements."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from triton_ops import dtypes
from triton_ops.iterator import Layout
from triton_ops.kernels.math import rotation
from triton_ops.kernels.pointwise import plan as pointwise_plan
from triton_ops.kernels.pointwise.expression import Expression, Step, triton_types
from triton_ops.library import Gate, Op, Output, Outs, Values, register
from triton_ops.library.decomposition import by_formula
from triton_ops.library.derivatives import Derivatives, Saved, Tensors
from triton_ops.library.dtensor.rule import ShardingRule
from triton_ops.library.function import OpFunction
from triton_ops.library.gate import NOISY, WITHIN_ONE
from triton_ops.library.op import Schedule, common_shape, inputs, spec_of
from triton_ops.ops.normalize.base import device_of, widest
from triton_ops.ops.pointwise.base.formulas import without_overflow
from triton_ops.ops.pointwise.base.op import follow_operands
from triton_ops.runtime.launch import OperandSpec, Stages

__all__ = ["rope"]


def _rotated(x: Tensor, interleaved: bool) -> Tensor:
    """By a quarter turn."""
    if interleaved:
        return torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2)
    half = x.shape[-1] // 2
    return torch.cat((-x[..., half:], x[..., :half]), -1)


def _in_eager(transposed: bool, x: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool = False) -> Tensor:
    return (
        x * cos - _rotated(x * sin, interleaved) if transposed else x * cos + _rotated(x, interleaved) * sin
    )


def _formula(transposed: bool, *operands: Tensor, interleaved: bool = False) -> Tensor:
    x, cos, sin = (each.to(widest(*operands)) for each in operands)
    rotated = without_overflow(
        lambda scale: _in_eager(transposed, x * scale, cos, sin, interleaved=interleaved), 2.0**-64
    )
    return rotated.to(dtypes.result_type(operands))


def _part(spec: OperandSpec, which: int, interleaved: bool) -> OperandSpec:
    """The first or the second elements of all pairs."""
    (*sizes, width), (*strides, step) = spec.layout
    layout = Layout((*sizes, width // 2), (*strides, 2 * step if interleaved else step))
    return spec._replace(layout=layout, start=step * (1 if interleaved else width // 2) if which else None)


@dataclass(eq=False, kw_only=True)
class _Rotation(Op):
    transposed: bool

    def meta(self, values: Values, outs: Outs) -> tuple[Output, ...]:
        x, *tables, _ = values
        device = device_of([x, *tables])
        if not x.ndim or x.shape[-1] % 2:
            raise RuntimeError(f"the last dim must hold whole pairs, but the input has shape {list(x.shape)}")
        for name, table in zip(("cos", "sin"), tables):
            if table.shape[-1:] != x.shape[-1:] or common_shape((x, table)) != tuple(x.shape):
                raise RuntimeError(
                    f"{name} of shape {list(table.shape)} must broadcast to the input's {list(x.shape)}, "
                    "with a value for each element of the last dim"
                )
        layout = Layout(tuple(x.shape), follow_operands(tuple(x.shape), x))
        return (Output(layout, dtypes.result_type([x, *tables]), device),)

    def plan(self, values: Values, targets: Sequence[Output]) -> Schedule:
        (*operands, interleaved), (target,) = values, targets
        specs = list(map(spec_of, (target, *operands)))

        def expression(function: Any, parts: int) -> Expression:
            count = parts * len(operands)
            types = triton_types([widest(*operands)] * count)
            step = Step(function, tuple(range(count)), types, types, (self.transposed,), False)
            return Expression(
                (step,), tuple(range(count, count + parts)), triton_types([target.dtype] * parts)
            )

        if interleaved and target.layout.strides[-1] == 1:
            return Schedule(pointwise_plan.flat(expression(rotation.side_by_side, 1), specs), inputs(3))
        parts = [_part(spec, which, interleaved) for spec in specs for which in (0, 1)]
        launch = pointwise_plan.plan(expression(rotation.apart, 2), parts)
        return Schedule(
            Stages(((launch, tuple(k // 2 for k in range(len(parts)))),), (), launch.path), inputs(3)
        )

    def sharding_rule(self, values: Values) -> ShardingRule:
        return ShardingRule(values[0].shape, [values[0].ndim - 1])


@dataclass
class _Derivatives(Derivatives):
    transposed: bool

    def needs(self, operand: int, forward: bool) -> Sequence[str]:
        return "operands" if operand else "cos", "sin", "interleaved"

    def backward(self, gradients: Tensors, saved: Saved, wanted: Sequence[bool]) -> Tensors:
        (g,), own, opposite = gradients, _OPS[self.transposed], _OPS[not self.transposed]
        assert g is not None
        found = by_formula(own.op, saved, g, [False, *wanted[1:]])
        if wanted[0]:
            found[0] = opposite(g, saved["cos"], saved["sin"], interleaved=saved["interleaved"])
        return found


def _register(name: str, transposed: bool) -> OpFunction:
    op = _Rotation(
        schema=f"{name}(Tensor input, Tensor cos, Tensor sin, *, bool interleaved=False) -> Tensor",
        transposed=transposed,
        aten=(),
        autocast=None,
        gate=Gate(NOISY, {"cos": WITHIN_ONE, "sin": WITHIN_ONE}),
        differences="Not in torch.",
        formula=partial(_formula, transposed),
        reference=partial(_in_eager, transposed),
        composite=True,
        follows_strides=True,
        derivatives=_Derivatives(transposed),
    )
    return register(op)


_OPS = _register("rope", False), _register("_transposed_rope", True)
_rope = _OPS[0]


def rope(input: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool = False) -> Tensor:
    """``input * cos + rotate_half(input) * sin``, as in `transformers`. `cos` and `sin` broadcast.

    interleaved: pairs each element of the last dim with its neighbour, and not with that of the other half.
    """
    return _rope(input, cos, sin, interleaved=interleaved)
