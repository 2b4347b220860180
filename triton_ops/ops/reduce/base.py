"""The reduction family: an op is a reducer, a dtype rule and its derivatives."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from triton_ops import dtypes
from triton_ops._compat.compiler import known_true
from triton_ops.iterator import Ints, Layout
from triton_ops.kernels.reduce import plan as reduce_plan
from triton_ops.kernels.reduce.reducers import Reducer
from triton_ops.library import Gate, Op, Output, Outs, Values, register
from triton_ops.library.checks import check_dtype, one_device, wrap_dim
from triton_ops.library.derivatives import PerOperand
from triton_ops.library.dtensor.rule import ShardingRule
from triton_ops.library.gate import AWAY_FROM_ZERO, NOISY_REDUCTION
from triton_ops.library.op import Schedule, contiguous_layout, inputs, spec_of
from triton_ops.runtime.launch import OperandSpec, sm_count

Dims = int | Sequence[int] | None

DIMS = "int[1]? dim=None, bool keepdim=False"
DIMS_AND_DTYPE = f"{DIMS}, *, ScalarType? dtype=None"
"""The usual params."""


def reduced_dims(dim: Dims, rank: int) -> Ints:
    """In order. None and the empty list stand for all."""
    listed = [wrap_dim(each, rank) for each in ([dim] if isinstance(dim, int) else dim or range(rank))]
    for each in listed:
        if listed.count(each) > 1:
            raise RuntimeError(f"dim {each} appears multiple times in the list of dims")
    return tuple(sorted(listed)) if rank else ()


def reduced_count(shape: Sequence[int], dim: Dims) -> int:
    return math.prod(shape[each] for each in reduced_dims(dim, len(shape)))


def with_dims_kept(result: Tensor, rank: int, dim: Dims, keepdim: bool) -> Tensor:
    """A result, or its gradient, lined up to broadcast against the input."""
    for each in () if keepdim else reduced_dims(dim, rank):
        result = result.unsqueeze(each)
    return result


def as_rows(x: Tensor, dim: Dims) -> Tensor:
    """The reduced dims, merged into the last one. That may copy."""
    dims = reduced_dims(dim, x.ndim)
    first = x.ndim - len(dims)
    return x.movedim(dims, tuple(range(first, x.ndim))).unsqueeze(-1).flatten(first)


def empty_dims(self: Tensor, dim: Dims) -> list[int]:
    """Those among the reduced dims."""
    sizes = {each: self.shape[each] for each in reduced_dims(dim, self.ndim)}
    return [each for each, size in sizes.items() if known_true(size == 0)]


@dataclass(eq=False, kw_only=True)
class ReductionOp(Op):
    """It has one operand. Without a `dim` param it reduces all dims."""

    reducer: Callable[..., Reducer]
    """From the operand, the result's dtype and the params."""
    result_type: Callable[..., torch.dtype]
    """From the operand and the params. It also raises the op's own errors."""
    later_types: Callable[[Tensor, torch.dtype], tuple[torch.dtype, ...]] = lambda *_: (torch.int64,)
    """Of any further outputs, from the operand and the result's dtype."""
    dtypes_from_out: tuple[torch.dtype, ...] = ()
    """With one of these, `out` stands in for a missing `dtype`."""
    accepts_out: Callable[[torch.dtype, torch.dtype], bool] = operator.eq
    """From the result's dtype and that of `out`."""
    no_dims_are_all: bool = True
    """Otherwise an empty list reduces nothing."""
    exchange: Callable[..., Any] | None = None
    """As in `ShardingRule`. It also gets the `count` of the reduced elements in all shards."""

    @property
    def takes_several_dims(self) -> bool:
        return any(param.name == "dim" and "[" in param.type for param in self.params)

    def values_for(self, values: Values, outs: Outs) -> Values:
        operands, params = self.split(values)
        if outs and outs[0].dtype in self.dtypes_from_out and params["dtype"] is None:
            params["dtype"] = outs[0].dtype
        return (*operands, *params.values())

    def _dims(self, params: dict[str, Any], rank: int) -> Ints:
        dim = params.get("dim")
        return () if dim in ([], ()) and not self.no_dims_are_all else reduced_dims(dim, rank)

    def meta(self, values: Values, outs: Outs) -> tuple[Output, ...]:
        (x,), params = self.split(self.values_for(values, outs))
        device = one_device({each.device for each in (x, *outs)})
        dims = self._dims(params, x.ndim)
        result = self.result_type(x, **params)
        types = (result, *self.later_types(x, result))[: len(self.outputs)]
        for name, out, dtype in zip(self.outputs, outs, types):
            if not self.accepts_out(dtype, out.dtype):
                check_dtype(name, out, dtype)
        kept = [
            (each, size) for each, size in enumerate(x.shape) if params.get("keepdim") or each not in dims
        ]
        layout = contiguous_layout([1 if each in dims else size for each, size in kept])
        return tuple(Output(layout, dtype, device) for dtype in types)

    def plan(self, values: Values, targets: Sequence[Output]) -> Schedule:
        (x,), params = self.split(values)
        dims = self._dims(params, x.ndim)
        shape = tuple(1 if each in dims else size for each, size in enumerate(x.shape))
        specs = []
        for layout, dtype, _, aligned, _ in targets:
            given = iter(layout.strides)
            strides = (
                next(given) if params.get("keepdim") or each not in dims else 0 for each in range(x.ndim)
            )
            specs.append(OperandSpec(Layout(shape, tuple(strides)), dtype, dtype, aligned))
        specs.append(spec_of(x))
        reducer = self.reducer(x, targets[0].dtype, **params)
        return Schedule(reduce_plan.plan(reducer, dims, specs, sm_count(x.device)), inputs(1))

    def sharding_rule(self, values: Values) -> ShardingRule:
        (x,), params = self.split(values)
        dims = self._dims(params, x.ndim)
        kept = [each for each in range(x.ndim) if params.get("keepdim") or each not in dims]
        exchange = self.exchange and functools.partial(self.exchange, count=reduced_count(x.shape, dims))
        return ShardingRule(x.shape, dims, [kept] * len(self.outputs), exchange=exchange)

    def vmap_rule(self, values: Values, samples: Values, batch_dims: Sequence[int | None]) -> Values:
        (x,), params = self.split(values)
        # The added dim keeps the list from being empty.
        x = x.movedim(batch_dims[0], 0).unsqueeze(-1)
        dims: Any = [each + 1 for each in self._dims(params, x.ndim - 2)] + [x.ndim - 1]
        if "dim" in params and not self.takes_several_dims:  # it takes a single dim
            x, dims = (x.flatten(1) if params["dim"] is None else x), dims[0]
        return (x, *(params | {"dim": dims}).values())


def _stats_types(x: Tensor, result: torch.dtype) -> tuple[torch.dtype, ...]:
    return x.dtype, dtypes.compute_type(torch.promote_types(x.dtype, result))


STATS = "(Tensor out, Tensor scale, Tensor factor)"
WITH_STATS: dict[str, Any] = {
    "aten": (),
    "autocast": None,
    "gate": Gate(NOISY_REDUCTION, AWAY_FROM_ZERO, gives_statistics=True),
    "later_types": _stats_types,
    "has_out": False,
}
"""The fields of the form that `recorded_as` calls. A gradient would lose its digits on the rounded result."""


def reduction(
    schema: str,
    reducer: Callable[..., Reducer],
    *,
    grad: Callable[..., Tensor] | None = None,
    tangent: Callable[..., Tensor] | None = None,
    **fields: Any,
) -> Callable[..., Any]:
    """Register a reduction. `fields` are those of `ReductionOp`."""
    defaults: dict[str, Any] = {"decompose_when_compiled": True, "has_out": True}
    defaults["derivatives"] = PerOperand([grad], [tangent]) if grad else None
    op = ReductionOp(schema=schema, reducer=reducer, **defaults | fields)
    call = register(op)

    def with_dims_listed(input: Tensor, dim: Dims, **rest: Any) -> Any:
        if isinstance(dim, bool):
            raise TypeError(f"triton_ops.{op.name}: argument 'dim' cannot be a bool")
        # The schema accepts a bare int, but neither NumPy's nor the symbol that Dynamo may make of one.
        return call(input, dim=dim if dim is None or isinstance(dim, (list, tuple)) else [dim], **rest)

    return with_dims_listed if op.takes_several_dims else call
