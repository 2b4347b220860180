"""The dtype rules of pointwise ops. A rule takes an op's arguments, and raises its errors about types."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch

from triton_ops import dtypes
from triton_ops.dtypes import Number


class Range(NamedTuple):
    """Outside it, eager refuses a finite number instead of wrapping it."""

    low: float
    high: float
    complaint: str


class Types(NamedTuple):
    result: torch.dtype
    inputs: tuple[torch.dtype, ...]
    """In which the scalar function takes each operand, and then each "Scalar" param."""
    ranges: Mapping[int, Range] = {}
    """By position."""
    defaults: Mapping[int, Number] = {}
    """By position: what the function gets in place of None."""
    rounded_to: torch.dtype | None = None
    """The type through which the inputs pass, where a result jumps on their last bits."""


Rule = Callable[..., Types]


def range_of(dtype: torch.dtype) -> Range:
    complaint = f"cannot be converted to type {dtypes.short_name(dtype)} without overflow"
    return Range(*dtypes.number_range(dtype), complaint)


def promoted(result: torch.dtype, count: int) -> Types:
    return Types(result, (dtypes.compute_type(result),) * count)


def exactly(dtype: torch.dtype, count: int = 1) -> Types:
    """With no detour through fp32, every bit is kept."""
    return Types(dtype, (dtype,) * count)


def refuse(dtype: torch.dtype) -> NotImplementedError:
    return NotImplementedError(f"not implemented for {dtypes.short_name(dtype)}")


def common_type(*operands: Any, **_: Any) -> Types:
    return promoted(dtypes.result_type(operands), len(operands))


def to_floats(*operands: Any, **_: Any) -> Types:
    return promoted(dtypes.floating(dtypes.result_type(operands)), len(operands))


def only(accepted: Callable[[torch.dtype], bool], rule: Rule = common_type) -> Rule:
    def types(*operands: Any, **params: Any) -> Types:
        found = rule(*operands, **params)
        if not accepted(found.result):
            raise refuse(found.result)
        return found

    return types


floats_only = only(lambda dtype: not dtypes.is_integral(dtype))
not_bool = only(lambda dtype: dtype != torch.bool)


def rounding_first(rule: Rule) -> Rule:
    def types(*operands: Any, **params: Any) -> Types:
        found = rule(*operands, **params)
        return found._replace(rounded_to=found.result)

    return types


def predicate(*operands: Any, **_: Any) -> Types:
    """As in eager, the half nearest to 0.1 equals the number 0.1."""
    return rounding_first(common_type)(*operands)._replace(result=torch.bool)


def with_scalars(rule: Rule) -> Rule:
    """For an op whose params are all numbers, which take no part in the promotion."""

    def types(*operands: Any, **params: Any) -> Types:
        found, count = rule(*operands), len(operands)
        compute = found.inputs[0]
        ranges = dict.fromkeys(range(count, count + len(params)), range_of(compute))
        return found._replace(inputs=found.inputs + (compute,) * len(params), ranges=ranges)

    return types


def keeping_range(types: Types, arguments: Iterable[Any]) -> Types:
    """A number or a 0-dim tensor has no say in the result's type, but fp32 must not cut off its range."""
    if (
        types.rounded_to
        or not types.result.is_floating_point
        or not any(map(dtypes.needs_float64, arguments))
    ):
        return types
    return types._replace(inputs=tuple(torch.float64 if x == torch.float32 else x for x in types.inputs))
