"""Runs a formula: as one kernel, or op by op where it must itself be differentiated or compiled.

Either way it computes in fp32 or fp64, and rounds once.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from triton_ops import dtypes
from triton_ops.iterator import Layout
from triton_ops.kernels import pointwise_plan
from triton_ops.kernels.launch import TRITON_TYPES
from triton_ops.kernels.program import Program
from triton_ops.library import Op, Output, Outs, Param, Values, register
from triton_ops.library.caller import Caller
from triton_ops.library.op import Plan, common_device, stream_of
from triton_ops.library.register import REGISTERED
from triton_ops.ops.pointwise import formulas
from triton_ops.ops.pointwise.family import PointwiseOp, broadcast, follow_operands
from triton_ops.ops.pointwise.feeds import feed
from triton_ops.ops.pointwise.promotion import predicate

_SYMBOLIC = (torch.SymBool, torch.SymInt, torch.SymFloat)


def _steps(text: str, tensors: int, numbers: int) -> Iterator[tuple[Caller, PointwiseOp, tuple[int, ...]]]:
    for name, picks in formulas.parse(text, tensors, numbers):
        caller = REGISTERED.get(name)
        if not caller or not isinstance(caller.op, PointwiseOp) or len(caller.op.operands) != len(picks):
            raise ValueError(f"there is no pointwise op {name!r} of {len(picks)} operand(s)")
        yield caller, caller.op, picks


def _op_by_op(tensors: Sequence[Tensor], numbers: Sequence[Any], text: str) -> Tensor:
    result, device = dtypes.result_type(tensors), common_device(tuple(tensors), ())
    wide, convert = dtypes.compute_type(result), torch.ops.triton_ops.to.dtype
    values = [*tensors, *numbers]

    @functools.cache
    def widened(pick: int) -> Any:
        x = values[pick]
        return convert(x.to(device), wide) if isinstance(x, Tensor) and x.dtype != torch.bool else x

    for caller, op, picks in _steps(text, len(tensors), len(numbers)):
        operands = [values[pick] if op.types is predicate else widened(pick) for pick in picks]
        if not caller.takes(*operands) or not any(isinstance(x, Tensor) for x in operands):
            operands = [
                x if isinstance(x, Tensor) else torch.full((), x, dtype=wide, device=device) for x in operands
            ]
        values.append(caller(*operands))
    last: Tensor = convert(values[-1], result)
    return last


class _Fused(Op):
    def describe(self, values: Values, outs: Outs) -> tuple[Output, ...]:
        tensors = values[:-2]
        if not tensors or dtypes.is_integral(result := dtypes.result_type(tensors)):
            raise RuntimeError("expected a floating point tensor")
        shape = broadcast(tensors)
        return (Output(Layout(shape, follow_operands(shape, *tensors)), result, common_device(tensors, ())),)

    def plan(self, values: Values, targets: Sequence[Output]) -> Plan:
        (*tensors, numbers, text), (target,) = values, targets
        wide = dtypes.compute_type(target.dtype)
        real, truth = (torch.empty(1, dtype=dtype, device="meta") for dtype in (wide, torch.bool))
        constants = [float(number) for number in numbers]
        parsed = list(_steps(text, len(tensors), len(numbers)))
        # A step's "Scalar" params keep their defaults, which are further numbers.
        defaults = sorted(
            {param.default for _, op, _ in parsed for param in op.params if param.type == "Scalar"}
        )
        samples, given = [*tensors, *constants], len(tensors) + len(numbers)

        steps = []
        for _, op, picks in parsed:
            operands = [samples[pick] for pick in picks]
            if op.types is not predicate:
                operands = [truth if dtypes.dtype_of(x) == torch.bool else real for x in operands]
            params = {param.name: param.default for param in op.params}
            types = op.types(*operands, **params)
            places = [pick + len(defaults) * (pick >= given) for pick in picks]
            places += [given + defaults.index(param.default) for param in op.params if param.type == "Scalar"]
            steps.append(op.step(places, types, params, target.dtype in dtypes.HALVES))
            samples.append(truth if types.result == torch.bool else real)
        program = Program(tuple(steps), (len(samples) + len(defaults) - 1,), (TRITON_TYPES[target.dtype],))

        streams, encoders = zip(*(feed(x, wide, target.device) for x in (*tensors, *constants, *defaults)))
        feeds = list(enumerate(encoders[: len(tensors)]))
        for position, encode in enumerate(encoders[len(tensors) :]):
            feeds.append((len(tensors), lambda numbers, k=position, f=encode: f((*numbers, *defaults)[k])))
        return Plan(pointwise_plan.plan(program, [stream_of(target), *streams]), feeds)


_derivative = (
    register(
        _Fused(
            name="_derivative",
            operands=("tensors",),
            takes_list=True,
            params=(
                Param("numbers", "Scalar[]", keyword_only=False),
                Param("steps", "str", keyword_only=False),
            ),
            reference=lambda *tensors, numbers, steps: _op_by_op(tensors, numbers, steps),
            composed=lambda *values: _op_by_op(values[:-2], *values[-2:]),
            fuses=True,
            follows_strides=True,
        )
    )
    .overloads[0]
    .handle
)


@functools.lru_cache(maxsize=1024)
def _cached_trace(formula: Callable[..., Any], arguments: Values, _: str) -> formulas.Trace:
    """The last argument tells -0.0 from 0.0."""
    return formulas.trace(formula, arguments)


def fused(formula: Callable[..., Any]) -> Callable[..., Tensor]:
    """A formula as a function of tensors and numbers. The first argument is a tensor."""

    @functools.wraps(formula)
    def run(*arguments: Any) -> Tensor:
        kinds = tuple(formulas.TENSOR if isinstance(x, Tensor) else x for x in arguments)
        symbolic = any(isinstance(x, _SYMBOLIC) for x in kinds)
        text, positions, numbers, result = (
            formulas.trace(formula, kinds) if symbolic else _cached_trace(formula, kinds, repr(kinds))
        )
        if not text:
            return torch.zeros_like(arguments[0]) if result is None else arguments[result]
        tensors = [arguments[position] for position in positions]
        if " " not in text:  # one op rounds once anyway
            ((name, picks),) = formulas.parse(text, len(tensors), len(numbers))
            operands = [(*tensors, *numbers)[pick] for pick in picks]
            return REGISTERED[name](*operands)
        return (_op_by_op if symbolic else _derivative)(tensors, numbers, text)

    return run
