"""What the library needs of a pointwise op, from its scalar function and its dtype rule."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from triton_ops import dtypes, flags, iterator
from triton_ops.iterator import Ints, Layout
from triton_ops.kernels.pointwise import plan as pointwise_plan
from triton_ops.kernels.pointwise.expression import Expression, Step, triton_types
from triton_ops.library import Op, Output, Outs, Values
from triton_ops.library.checks import check_cast, check_dtype, common_device, is_on_host
from triton_ops.library.dtensor.rule import ShardingRule
from triton_ops.library.op import Checks, Schedule, broadcast, layout_of, spec_of
from triton_ops.library.vmap import batch_first
from triton_ops.ops.pointwise.base import checks
from triton_ops.ops.pointwise.base.arguments import slot_for
from triton_ops.ops.pointwise.base.formulas import as_tensor
from triton_ops.ops.pointwise.base.promotion import Rule, Types, common_type, keeping_range, range_of


def follow_operands(shape: Ints, /, *operands: Any, **_: Any) -> Ints:
    if not flags.use_stride_compute_kernel:
        return iterator.contiguous_strides(shape)
    return iterator.pointwise_strides(shape, [layout_of(operand) for operand in operands])


def _promoted(operands: Sequence[Any]) -> torch.dtype | None:
    """None for a mix that torch refuses to promote, as float8 with bool, which `where` and `copy_` take."""
    try:
        return dtypes.result_type(x for x in operands if x is not None)
    except RuntimeError:
        return None


@dataclass(eq=False, kw_only=True)
class PointwiseOp(Op):
    function: Any
    """Takes the operands, the "Scalar" params, and then constants by name.

    Those are the other params, `name` for the op's, and `half_result` for whether the result is a half.
    """
    types: Rule = common_type
    strides: Callable[..., Ints] = follow_operands
    """From the output's shape and the op's arguments."""
    casts_to_out: bool = False
    """Whether `out` may have another dtype than the result."""
    takes_scalars: bool = False
    """Whether the function gets numbers as scalars, to branch on, and not as blocks."""
    single: str = ""
    """An operand that must be a number or 0-dim."""
    divides: bool = False
    """Whether the second operand is a divisor, which for an integer result must not be 0."""
    is_plain: Callable[..., bool] | None = None
    """From the op's arguments: whether `reference` will do after all."""
    opaque: Callable[..., bool] | None = None
    """From the op's arguments: whether a float result needs our kernel even under torch.compile."""
    decompose_when_compiled: bool = True
    follows_strides: bool = True

    def __post_init__(self) -> None:
        """The declared formula only computes, between the conversion of the operands and the rounding."""
        super().__post_init__()
        self._computes, self.formula = self.formula, self._rounding_once

    def computes_in(self, *operands: Any, **params: Any) -> Types:
        return keeping_range(self.types(*operands, **params), (*operands, *params.values()))

    def _rounding_once(self, *operands: Any, **given: Any) -> Tensor:
        types = self.computes_in(*operands, **dict.fromkeys(param.name for param in self.params) | given)

        def converted(x: Any, dtype: torch.dtype) -> Any:
            if types.rounded_to and x is not None:
                x = as_tensor(x, dtype, common_device(operands, ())).to(types.rounded_to)
            return x.to(dtype) if isinstance(x, Tensor) else x

        compute = self._computes or self.reference
        assert compute
        return compute(*map(converted, operands, types.inputs), **given).to(types.result)

    def _float_types(self, values: Values) -> Types | None:
        operands, params = self.split(values)
        types = self.computes_in(*operands, **params)
        return types if types.result.is_floating_point else None

    def needs_formula(self, values: Values) -> bool:
        """Without a declared one, only where aten would round an operand that we take as it is."""
        (operands, params), types = self.split(values), self._float_types(values)
        if not types or (self._computes and not (self.is_plain and self.is_plain(*operands, **params))):
            return bool(types)
        if types.result != torch.float64 and torch.float64 in types.inputs:
            return types != self.types(*operands, **params)
        return types.result in dtypes.HALVES and any(
            isinstance(x, Tensor) and x.dtype not in (types.result, torch.bool) and dtype == torch.float32
            for x, dtype in zip(values, types.inputs)
        )

    def decomposes(self, values: Values) -> bool:
        if not self.opaque or self.unsupported(values, ()):
            return self.decompose_when_compiled
        operands, params = self.split(values)
        return not (self._float_types(values) and self.opaque(*operands, **params))

    def result_types(self, types: Types) -> Sequence[torch.dtype]:
        return (types.result,)

    def meta(self, values: Values, outs: Outs) -> tuple[Output, ...]:
        operands, params = self.split(values)
        results = self.result_types(self.types(*operands, **params))
        if self.single and (rank := len(layout_of(operands[self.operands.index(self.single)]).shape)):
            raise RuntimeError(f"only supports a 0-dimensional {self.single}, but got {rank} dimension(s)")
        device, shape = common_device(operands, outs), broadcast(operands)
        for name, out, dtype in zip(self.outputs, outs, results):
            check_cast(dtype, out) if self.casts_to_out else check_dtype(name, out, dtype)
        layout = Layout(shape, self.strides(shape, *operands, **params))
        return tuple(Output(layout, dtype, device) for dtype in results)

    def step(self, picks: Sequence[int], types: Types, params: Mapping[str, Any], half_result: bool) -> Step:
        constants = {"name": self.name, "half_result": half_result, **params}
        names = list(inspect.signature(getattr(self.function, "fn", self.function)).parameters)[len(picks) :]
        rounded = [types.rounded_to or dtype for dtype in types.inputs]
        options = tuple(constants[name] for name in names)
        typed = triton_types(rounded), triton_types(types.inputs)
        return Step(self.function, tuple(picks), *typed, options, self.takes_scalars)

    def expression(self, types: Types, params: Mapping[str, Any]) -> Expression:
        count = len(types.inputs)
        step = self.step(
            range(count), types, params, types.result in dtypes.HALVES and torch.float64 not in types.inputs
        )
        return Expression((step,), (count,), triton_types([types.result]))

    def _checked_tensor(self, values: Values, types: Types) -> int | None:
        """The position of one whose elements may be bad."""
        if not self.strict:
            return None
        if self.divides and types.result in dtypes.INTEGERS:
            return 1 if isinstance(values[1], Tensor) else None
        for at, name in enumerate(self.operands):
            if name == self.single and at in types.ranges and isinstance(values[at], Tensor):
                return at if checks.may_exceed(values[at].dtype, types.inputs[at]) else None
        return None

    def checks_elements(self, values: Values) -> bool:
        if not (self.divides or self.single) or self.unsupported(values, ()):
            return False
        operands, params = self.split(values)
        return self._checked_tensor(values, self.types(*operands, **params)) is not None

    def checks(self, values: Values) -> Checks:
        operands, params = self.split(values)
        types, name = self.types(*operands, **params), self.name.strip("_")
        ranges, checked = dict(types.ranges), self._checked_tensor(values, types)
        if all(x.dtype == torch.bool for x in operands if isinstance(x, Tensor)):
            # A larger integer counts as a uint64, which does not promote with bool.
            ranges = {k: range_of(torch.int64) for k, x in enumerate(operands) if type(x) is int} | ranges
        found: list[tuple[int, Callable[[Any], None]]] = []
        for position, bounds in ranges.items():
            label, dtype = f"{name}: {self.argument_names[position]}", types.inputs[position]
            if not isinstance(values[position], Tensor):
                found.append((position, checks.number_check(label, dtype, bounds)))
            elif position == checked:
                found.append((position, checks.single_check(label, dtype, bounds)))
        on_host = checked is not None and is_on_host(values[checked])
        if (
            self.divides
            and types.result in dtypes.INTEGERS
            and (on_host or not isinstance(values[1], Tensor))
        ):
            found.append((1, checks.divisor_check(name, types.result, math.prod(broadcast(operands)))))
        return found

    def plan(self, values: Values, targets: Sequence[Output]) -> Schedule:
        operands, params = self.split(values)
        types = self.computes_in(*operands, **params)
        specs, slots = list(map(spec_of, targets)), []
        for position, (value, dtype) in enumerate(zip(values, types.inputs)):
            spec, slot = slot_for(value, position, dtype, targets[0].device, types.defaults.get(position))
            specs.append(spec)
            slots.append(slot)
        expression = self.expression(types, params)
        if self.divides and self.checks_elements(values) and not is_on_host(values[1]):
            expression = expression._replace(divides=True)
        return Schedule(pointwise_plan.plan(expression, specs), slots)

    def sharding_rule(self, values: Values) -> ShardingRule:
        return ShardingRule(broadcast(self.split(values)[0]))

    def vmap_rule(self, values: Values, samples: Values, batch_dims: Sequence[int | None]) -> Values:
        operands, params = self.split(values)
        batched = batch_first(operands, samples, batch_dims)
        # Promotion goes by the rank that the mapped function sees.
        seen = samples[: len(operands)]
        if (common := _promoted(seen)) and _promoted(batched) != common:
            common = self.types(*seen, **params).rounded_to or dtypes.compute_type(common)
            batched = [
                x.to(common) if isinstance(x, Tensor) and x.dtype != torch.bool else x for x in batched
            ]
        return (*batched, *params.values())
