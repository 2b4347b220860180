"""The ops behind `triton_ops.rowwise`: a user's function, and its gradients. Both run a graph."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from triton_ops import dtypes
from triton_ops.iterator import with_size
from triton_ops.library import Aten, Gate, Op, Output, Outs, Values
from triton_ops.library.checks import common_device, wrap_dim
from triton_ops.library.derivatives import Derivatives, Saved, Tensors
from triton_ops.library.dtensor.rule import Labels, ShardingRule
from triton_ops.library.gate import CONDITIONED
from triton_ops.library.op import NOTHING, Schedule, common_shape, contiguous_layout
from triton_ops.library.overloads import as_result, as_tensors
from triton_ops.library.register import REGISTERED
from triton_ops.ops.custom import rowwise_plan
from triton_ops.ops.custom.define import Defined
from triton_ops.ops.custom.graph import ONLY_MASKS, REDUCTIONS, Graph, gradient_graph, graph_of
from triton_ops.ops.custom.pointwise_op import rule
from triton_ops.ops.pointwise.gradient.fused import convert, run_step

_types = rule(to_floats=True)


def _length_of(shape: Sequence[int], dim: int) -> int:
    """`dim` counts from the end."""
    return shape[dim] if len(shape) >= -dim else 1


def _op_by_op(
    graph: Graph, inputs: Sequence[Tensor], shape: Sequence[int], dim: int, wide: torch.dtype
) -> Any:
    device = common_device(tuple(inputs), ())
    values: dict[int, Any] = {k: convert(x.to(device), wide) for k, x in enumerate(inputs)}
    for k in graph.needed_for(graph.results):
        node, args = graph.nodes[k], [values[each] for each in graph.nodes[k].args]
        if node.op in REDUCTIONS:
            values[k] = REGISTERED[node.op](convert(args[0], wide), dim=[dim], keepdim=True)
        elif node.op == "constant":
            values[k] = float.fromhex(node.detail)
        elif not args:
            length = torch.full((), shape[dim], dtype=wide, device=device)
            values[k] = length if node.op == "length" else length.reciprocal()
        else:
            op = REGISTERED[node.op]
            named = zip(op.op.operands, args)
            args = [
                convert(x, wide) if isinstance(x, Tensor) and name != "condition" else x for name, x in named
            ]
            values[k] = run_step(op, args, wide, device)
    return [
        x if isinstance(x := values[k], Tensor) else torch.full((), x, dtype=wide, device=device)
        for k in graph.results
    ]


@dataclass(eq=False, kw_only=True)
class RowwiseOp(Op):
    """Its operands start with the function's inputs. Its outputs are contiguous."""

    terms: Callable[..., Sequence[Any]]
    """Of the function's outputs, from its constants by name."""
    inputs: int
    constants: tuple[str, ...]
    output_types: tuple[torch.dtype | None, ...] = ()
    aten: Sequence[Aten | str] = ()
    autocast: None = None
    gate: Gate = Gate(CONDITIONED, accumulates=True, non_finite=())  # noqa: RUF009, it is frozen
    composite: bool = True

    def __post_init__(self) -> None:
        self.formula = lambda *operands, **params: self.decompose(
            (*operands, *(params[x.name] for x in self.params))
        )
        self._graph = functools.lru_cache(maxsize=256)(self._make_graph)
        super().__post_init__()

    def frame(self, values: Values) -> tuple[tuple[int, ...], int, torch.dtype]:
        """The shape of all the inputs together, the dim counted from its end, and the promoted type."""
        inputs, params = values[: self.inputs], self.split(values)[1]
        if not (shape := common_shape(inputs)):
            raise RuntimeError("the inputs must have a dim to reduce")
        return shape, wrap_dim(params["dim"], len(shape)) - len(shape), _types(*inputs, **params).result

    def _make_graph(self, constants: Values, varying: tuple[bool, ...], *_: Any) -> Graph:
        return graph_of(self.terms(**dict(zip(self.constants, constants))), varying)

    def _key(self, values: Values) -> Values:
        """What else decides the graph."""
        return ()

    def graph(self, values: Values) -> Graph:
        (shape, dim, _), params = self.frame(values), self.split(values)[1]
        varying = tuple(
            bool(x.ndim and _length_of(x.shape, dim) == shape[dim]) for x in values[: self.inputs]
        )
        return self._graph(tuple(params[name] for name in self.constants), varying, *self._key(values))

    def written_outputs(self, values: Values) -> Sequence[int]:
        """Those for which the graph has results."""
        return range(len(self.outputs))

    def summed(self, values: Values) -> Sequence[bool]:
        """For each output, whether it is a sum over the rows."""
        return [False] * len(self.outputs)

    def meta(self, values: Values, outs: Outs) -> tuple[Output, ...]:
        (shape, dim, result), graph = self.frame(values), self.graph(values)
        if shape[dim] == 0 and any(node.op == "amax" for node in graph.nodes):
            raise IndexError("an empty row has no maximum or minimum")
        masks = {k for node in graph.nodes if node.op.startswith("logical_") for k in node.args}
        if any(values[k].dtype != torch.bool for k in masks if k < self.inputs):
            raise RuntimeError(ONLY_MASKS)
        device = common_device(values[: self.inputs], ())
        return tuple(
            Output(
                contiguous_layout(shape if graph.nodes[k].varies else with_size(shape, len(shape) + dim, 1)),
                dtype or result,
                device,
            )
            for k, dtype in zip(graph.results, self.output_types)
        )

    def decompose(self, values: Values) -> Any:
        (shape, dim, result), outputs = self.frame(values), self.meta(values, ())
        given = [x for x in self.split(values)[0] if x is not None]
        found = _op_by_op(self.graph(values), given, shape, dim, dtypes.compute_type(result))
        results = [torch.empty(0, dtype=each.dtype, device=each.device) for each in outputs]
        for k, x in zip(self.written_outputs(values), found):
            (own, _), dtype = outputs[k].layout, outputs[k].dtype
            x = x.expand(shape).sum_to_size(own) if self.summed(values)[k] else x.expand(own)
            results[k] = REGISTERED["_to_copy"](x, dtype=dtype, memory_format=torch.contiguous_format)
        return as_result(results)

    def plan(self, values: Values, targets: Sequence[Output]) -> Schedule:
        (shape, dim, result), summed = self.frame(values), self.summed(values)
        operands = {at: x for at, x in enumerate(self.split(values)[0]) if x is not None}
        outputs = [(k, summed[k]) for k in self.written_outputs(values)]
        wide = dtypes.compute_type(result)
        return rowwise_plan.plan(
            self.graph(values), operands, targets, outputs, shape, len(shape) + dim, wide
        )

    def sharding_rule(self, values: Values) -> ShardingRule:
        shape, dim, _ = self.frame(values)
        labels: list[Labels] = [
            [None] * values[k].ndim if is_sum else range(len(shape))
            for k, is_sum in enumerate(self.summed(values))
        ]
        return ShardingRule(shape, [len(shape) + dim], labels)


class GradientOp(RowwiseOp):
    """The outputs' gradients follow the inputs. The params say which of its own are `wanted` and `summed`."""

    def _make_graph(self, constants: Values, varying: tuple[bool, ...], *key: Any) -> Graph:
        return gradient_graph(self.terms(**dict(zip(self.constants, constants))), varying, *key)

    def _key(self, values: Values) -> Values:
        return tuple(g is not None for g in self.split(values)[0][self.inputs :]), tuple(
            self.written_outputs(values)
        )

    def written_outputs(self, values: Values) -> Sequence[int]:
        return [k for k, flag in enumerate(self.split(values)[1]["wanted"]) if flag]

    def summed(self, values: Values) -> Sequence[bool]:
        return self.split(values)[1]["summed"]

    def meta(self, values: Values, outs: Outs) -> tuple[Output, ...]:
        (shape, dim, result), (operands, params) = self.frame(values), self.split(values)
        given = [x for x in operands if x is not None]
        device, wide = common_device(tuple(given), ()), dtypes.compute_type(result)
        for g, node in zip(given[self.inputs :], self.graph(values).nodes[self.inputs :]):
            if tuple(g.shape) != with_size(shape, len(shape) + dim, shape[dim] if node.varies else 1):
                raise RuntimeError(f"a gradient of shape {list(g.shape)} does not fit its output")

        def output(x: Tensor, is_wanted: bool, is_sum: bool) -> Output:
            own = x.shape if is_sum else with_size(shape, len(shape) + dim, _length_of(x.shape, dim))
            is_final = tuple(own) == tuple(x.shape) and x.is_floating_point()  # others are yet to be summed
            return Output(
                contiguous_layout(own) if is_wanted else NOTHING, x.dtype if is_final else wide, device
            )

        return tuple(map(output, operands[: self.inputs], params["wanted"], params["summed"]))


def _summed(dim: int, *shapes: torch.Size) -> list[bool]:
    """The kernel sums the gradient of a weight, which is one row that all share."""
    rank = max(map(len, shapes))
    is_one_row = [bool(math.prod(each) == _length_of(each, dim % rank - rank)) for each in shapes]
    return [flag and not all(is_one_row) and bool(math.prod(x) != 1) for x, flag in zip(shapes, is_one_row)]


_summed_for_sizes = functools.lru_cache(maxsize=1024)(_summed)


@dataclass
class Automatic(Derivatives):
    defined: Defined
    params: tuple[str, ...]

    def needs(self, operand: int, forward: bool) -> Sequence[str]:
        return "operands", *self.params

    def backward(self, gradients: Tensors, saved: Saved, wanted: Sequence[bool]) -> Tensors:
        self.defined.check_is_latest()
        inputs, params = saved["operands"], {name: saved[name] for name in self.params}
        # Traced sizes cannot be hashed.
        rule = _summed_for_sizes if type(gradients[0]) is Tensor else _summed
        summed = rule(saved["dim"], *[x.shape for x in inputs])
        return as_tensors(
            self.defined.backward(*inputs, *gradients, **params, wanted=list(wanted), summed=summed)
        )
