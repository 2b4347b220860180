"""Runs a formula: as one kernel, or op by op where it must itself be differentiated or compiled.

Either way it computes in fp32 or fp64, and rounds once.
"""

import functools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from triton_ops import dtypes
from triton_ops.iterator import Ints, Layout
from triton_ops.kernels.pointwise import plan as pointwise_plan
from triton_ops.kernels.pointwise.expression import Expression
from triton_ops.library import Gate, Op, Output, Outs, Values, register
from triton_ops.library.checks import common_device
from triton_ops.library.derivatives import Packed
from triton_ops.library.dtensor.rule import ShardingRule
from triton_ops.library.function import OpFunction
from triton_ops.library.gate import AWAY_FROM_ZERO, NOISY
from triton_ops.library.op import Schedule, spec_of
from triton_ops.library.register import REGISTERED
from triton_ops.ops.pointwise.base.arguments import slot_for
from triton_ops.ops.pointwise.base.formulas import as_tensor
from triton_ops.ops.pointwise.base.op import PointwiseOp, broadcast, follow_operands
from triton_ops.ops.pointwise.base.promotion import predicate
from triton_ops.ops.pointwise.gradient import trace
from triton_ops.runtime.launch import TRITON_TYPES
from triton_ops.runtime.plan import Number

_SYMBOLIC = (torch.SymBool, torch.SymInt, torch.SymFloat)
_ONLY_PICKS = re.compile(r"((neg|where)\(\S+\) ?)+")


def _steps(
    text: str, tensors: int, numbers: int
) -> Iterator[tuple[OpFunction, PointwiseOp, tuple[int, ...]]]:
    for name, picks in trace.parse(text, tensors, numbers):
        op_function = REGISTERED.get(name)
        if (
            not op_function
            or not isinstance(op_function.op, PointwiseOp)
            or len(op_function.op.operands) != len(picks)
        ):
            raise ValueError(f"there is no pointwise op {name!r} of {len(picks)} operand(s)")
        yield op_function, op_function.op, picks


def convert(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x if x.dtype == dtype else REGISTERED["_to_copy"](x, dtype=dtype)


def _compute_type(result: torch.dtype, arguments: Sequence[Any]) -> torch.dtype:
    return torch.float64 if any(map(dtypes.needs_float64, arguments)) else dtypes.compute_type(result)


def run_step(
    op_function: OpFunction, operands: Sequence[Any], wide: torch.dtype, device: torch.device
) -> Tensor:
    """On tensors and numbers."""
    if not op_function.pick("new", operands) or not any(isinstance(x, Tensor) for x in operands):
        operands = [as_tensor(x, wide, device) for x in operands]
    return op_function(*operands)


def _op_by_op(tensors: Sequence[Tensor], numbers: Sequence[Any], text: str) -> Tensor:
    result, device = dtypes.result_type(tensors), common_device(tuple(tensors), ())
    values = [*tensors, *numbers]
    wide = _compute_type(result, values)

    @functools.cache
    def widened(pick: int) -> Any:
        x = values[pick]
        return convert(x.to(device), wide) if isinstance(x, Tensor) and x.dtype != torch.bool else x

    for op_function, op, picks in _steps(text, len(tensors), len(numbers)):
        operands = [values[pick] if op.types is predicate else widened(pick) for pick in picks]
        values.append(run_step(op_function, operands, wide, device))
    return convert(values[-1], result)


class FusedOp(Op):
    def meta(self, values: Values, outs: Outs) -> tuple[Output, ...]:
        tensors = values[:-2]
        if not tensors or dtypes.is_integral(result := dtypes.result_type(tensors)):
            raise RuntimeError("expected a floating point tensor")
        shape = broadcast(tensors)
        return (Output(Layout(shape, follow_operands(shape, *tensors)), result, common_device(tensors, ())),)

    def decompose(self, values: Values) -> Tensor:
        """Its steps are our ops already."""
        return _op_by_op(values[:-2], *values[-2:])

    def sharding_rule(self, values: Values) -> ShardingRule:
        return ShardingRule(broadcast(values[:-2]))

    def plan(self, values: Values, targets: Sequence[Output]) -> Schedule:
        (*tensors, numbers, text), (target,) = values, targets
        wide = _compute_type(target.dtype, (*tensors, *numbers))
        half_result = target.dtype in dtypes.HALVES and wide == torch.float32
        real, truth = (torch.empty(1, dtype=dtype, device="meta") for dtype in (wide, torch.bool))
        parsed = list(_steps(text, len(tensors), len(numbers)))
        # The program's inputs are the defaults of the steps' "Scalar" params, the tensors, and the numbers.
        defaults = sorted({default for _, op, _ in parsed for default in scalar_defaults(op)})
        samples = [*defaults, *tensors, *map(float, numbers)]
        found = [slot_for(None, 0, wide, target.device, default) for default in defaults]
        found += [slot_for(x, at, wide, target.device) for at, x in enumerate(tensors)]
        as_number = slot_for(0.0, 0, wide, target.device)[0]
        found += [(as_number, Number(len(tensors), "float", k)) for k in range(len(numbers))]
        specs, slots = zip(*found)

        steps = []
        for _, op, picks in parsed:
            places = [len(defaults) + pick for pick in picks]
            operands = [samples[place] for place in places]
            if op.types is not predicate:
                operands = [truth if dtypes.dtype_of(x) == torch.bool else real for x in operands]
            params = {param.name: param.default for param in op.params}
            types = op.types(*operands, **params)
            places += map(defaults.index, scalar_defaults(op))
            steps.append(op.step(places, types, params, half_result))
            samples.append(truth if types.result == torch.bool else real)
        expression = Expression(tuple(steps), (len(samples) - 1,), (TRITON_TYPES[target.dtype],))

        return Schedule(pointwise_plan.plan(expression, [spec_of(target), *specs]), slots)


def scalar_defaults(op: Op) -> list[Any]:
    return [param.default for param in op.params if param.type == "Scalar"]


_derivative = (
    register(
        FusedOp(
            schema="_derivative(Tensor[] tensors, Scalar[] numbers, str steps) -> Tensor",
            reference=lambda tensors, numbers, steps: _op_by_op(tensors, numbers, steps),
            composite=True,
            decompose_when_compiled=True,
            follows_strides=True,
            aten=(),
            autocast=None,
            gate=Gate(NOISY, AWAY_FROM_ZERO, replayable=lambda named: "_pack(" not in named.get("steps", "")),
        )
    )
    .overloads[0]
    .handle
)


@functools.lru_cache(maxsize=1024)
def cached_trace(formula: Callable[..., Any], arguments: Values, _: str, first: Ints = ()) -> trace.Trace:
    """The third argument, their repr, tells -0.0 from 0.0."""
    return trace.trace(formula, arguments, first)


def _trace(formula: Callable[..., Any], arguments: Values) -> trace.Trace:
    kinds = tuple(trace.TENSOR if isinstance(x, Tensor) else x for x in arguments)
    if any(isinstance(x, _SYMBOLIC) for x in kinds):
        return trace.trace(formula, kinds)
    return cached_trace(formula, kinds, repr(kinds))


def _run(tensors: Sequence[Tensor], numbers: Sequence[Any], text: str) -> Tensor:
    if any(isinstance(x, _SYMBOLIC) for x in numbers):
        return _op_by_op(tensors, numbers, text)
    return _derivative(tensors, list(map(float, numbers)), text)  # export cannot save a mixed list


class Fused:
    """A formula as a function of tensors and numbers. The first argument is a tensor."""

    def __init__(self, formula: Callable[..., Any]) -> None:
        self.__wrapped__ = formula  # its parameters say what to save
        self._packing = functools.partial(_packed_terms, formula)

    def __call__(self, *arguments: Any) -> Tensor:
        text, positions, numbers, result = _trace(self.__wrapped__, arguments)
        if not text:
            return torch.zeros_like(arguments[0]) if result is None else arguments[result]
        tensors = [arguments[position] for position in positions]
        if " " not in text:  # one op rounds once anyway
            ((name, picks),) = trace.parse(text, len(tensors), len(numbers))
            operands = [(*tensors, *numbers)[pick] for pick in picks]
            if REGISTERED[name].pick("new", operands):
                return REGISTERED[name](*operands)
        return _run(tensors, numbers, text)

    def terms(self, *arguments: Any, total_type: torch.dtype) -> Tensor | Packed:
        """Of a gradient that is yet to be summed, and may fit `total_type` although they do not."""
        text = _trace(self.__wrapped__, arguments).text
        if not text or _ONLY_PICKS.fullmatch(text):
            return self(*arguments)
        text, positions, numbers, _ = _trace(self._packing, arguments)
        tensors, g = [arguments[position] for position in positions], arguments[0]
        wide = _compute_type(torch.promote_types(g.dtype, total_type), (*tensors, *numbers))
        stays_narrow = g.dtype == total_type == torch.bfloat16 and wide == torch.float32  # it has the range
        if g.dtype != wide and not stays_narrow:
            tensors.append(g.new_empty(1, dtype=wide))  # no step reads this one, but it counts in promotion
        return Packed(_run(tensors, numbers, text))


def _packed_terms(formula: Callable[..., Any], g: trace.Term, *rest: Any) -> trace.Term:
    """A formula is linear in `g`, so a term that overflows is found from a smaller one."""
    return trace.Term("_pack", formula(g, *rest), formula(g * 2.0**-64, *rest))
