"""``torch.compile(model, backend="triton_ops")``: Inductor, with our kernels where they win.

They enter as decompositions of aten's ops, so the partitioner knows that it cannot fuse them.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import functional

from triton_ops import flags, reporting
from triton_ops._compat import inductor, language
from triton_ops._compat.compiler import has_data_dependent_size, size_hint
from triton_ops.library.op import Values
from triton_ops.library.overloads import Bound
from triton_ops.library.register import OVERLOADS
from triton_ops.ops.indexing.base import IndexedOp, zeros_of
from triton_ops.ops.window import base as windows, interpolate
from triton_ops.routing import group_norm, heuristics
from triton_ops.routing.aten import AtenMapping, aten_mappings
from triton_ops.routing.policy import label
from triton_ops.runtime.store import source_digest

_INTERPOLATE = inspect.signature(functional.interpolate)


def _runs_here(x: Any) -> bool:
    return isinstance(x, Tensor) and (x.is_cpu if language.INTERPRETING else x.is_cuda)


def _count(name: str, how: str = "replaced by our kernel") -> None:
    reporting.counter(name, "compiler", how).calls += 1


def _is_known(argument: Any) -> bool:
    """Our ops would tie the graph to the value of a symbolic float, and cannot branch on data."""
    if isinstance(argument, (list, tuple)):
        return all(map(_is_known, argument))
    if isinstance(argument, Tensor):
        return not has_data_dependent_size(argument)
    if isinstance(argument, torch.SymInt):
        return size_hint(argument) is not None
    return not isinstance(argument, torch.SymFloat)


def _is_ours(bound: Bound, wins: heuristics.Rule) -> bool:
    overload, values, _ = bound
    op = overload.op
    hinted = tuple(size_hint(each) if isinstance(each, torch.SymInt) else each for each in values)
    if not _runs_here(values[0]) or op.unsupported(values, ()) or not wins(op, values):
        return False
    return not (op.prefers_aten(hinted) or op.in_steps(values))


def _without_waste(bound: Bound) -> Values:
    """A table of zeros is never written out, and an image's layout is left to follow that of the input."""
    op, (x, *others) = bound[0].op, bound[1]
    if isinstance(op, IndexedOp) and op.operands[0] == "self" and x.is_contiguous() and inductor.is_zeros(x):
        x = zeros_of(x, x.shape)
    follows = isinstance(op, windows.Windows) and windows.format_of(x, op.geometry(bound[1]).dims)
    return x, *(
        None if isinstance(each, torch.memory_format) and each == follows else each for each in others
    )


def _decompose(
    mapping: AtenMapping, wins: heuristics.Rule, inductors: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    bound = mapping.translate(args, kwargs) if _is_known((*args, *kwargs.values())) else "unknown numbers"
    if isinstance(bound, str) or not _is_ours(bound, wins):
        return inductors(*args, **kwargs)
    if mapping.op.name == "_group_norm":  # our kernel would lose more by standing between fused steps
        _count(label(mapping), "traced channel by channel")
        return group_norm.by_channels(*args, **kwargs)
    _count(label(mapping))
    return mapping.as_atens(bound, bound[0].call(_without_waste(bound)))


def _add_ours(table: dict[Any, Callable[..., Any]]) -> None:
    for mapping in aten_mappings().values():
        wins = heuristics.rule_for(mapping.op)
        if wins and mapping.form == "new" and not mapping.declared.from_above:
            inductors = table.get(mapping.aten, lambda *_, **__: NotImplemented)
            table[mapping.aten] = functools.partial(_decompose, mapping, wins, inductors)


def _example(argument: Any) -> Any:
    return argument.meta.get("example_value") if isinstance(argument, fx.Node) else argument


def _replace_resizing(node: fx.Node) -> None:
    """torch turns it into indexing before autograd sees it, and the gradient into atomics."""
    named = _INTERPOLATE.bind(*node.args, **node.kwargs).arguments
    traced = fx.node.map_aggregate(named, _example)
    x, size, factors = traced["input"], traced.get("size"), traced.get("scale_factor")
    if not (_runs_here(x) and x.is_floating_point() and _example(node).requires_grad):
        return
    if not _is_known((x, _example(node))) or inductor.is_wrapper(x):  # which may know only aten's ops
        return
    has_sizes = all(isinstance(n, (int, torch.SymInt)) for n in interpolate.for_each_dim(x, size) or ())
    has_factors = all(type(n) in (int, float) for n in interpolate.for_each_dim(x, factors) or ())
    has_mode = traced.get("mode", "nearest") in interpolate.MODES
    if has_sizes and has_factors and has_mode and heuristics.is_large(x, _example(node)):
        named["scale_factor"] = interpolate.for_each_dim(x, factors)
        if not isinstance(size, Sequence):  # one node may stand for all sizes
            named["size"] = interpolate.for_each_dim(x, named.get("size"))
        node.target, node.args, node.kwargs = torch.ops.triton_ops.interpolate.default, (), named
        if _example(node).dtype == x.dtype != torch.float32:  # when traced, torch's mostly skips autocast
            inductor.turn_autocast_off(node, x.device.type)
        _count("interpolate")


def _free_layouts(graph: fx.Graph) -> None:
    """Inductor may keep the images between its convolutions channels last, which these ops then follow."""
    for node in graph.nodes:
        overload = OVERLOADS.get(str(node.target)) if node.op == "call_function" else None
        if overload and isinstance(overload.op, windows.Windows):
            inductor.accept_any_strides(node)


def backend(
    graph: fx.GraphModule,
    inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Callable[..., Any]:
    """Takes Inductor's modes and options."""
    is_on, settings = flags.use_stride_compute_kernel, inductor.settings_for(mode, options)
    modules = [each for each in graph.modules() if isinstance(each, fx.GraphModule)]
    # Our ops notice tangents only in a graph in which Dynamo has traced them.
    for module in modules if is_on and not any(map(inductor.enters_dual_level, modules)) else ():
        for node in module.graph.find_nodes(op="call_function", target=functional.interpolate):
            _replace_resizing(node)
        module.recompile()
    table = inductor.decompositions(settings)
    if is_on:
        _add_ours(table)
    key = f"{source_digest()} {is_on} {language.INTERPRETING}"
    return inductor.compile(graph, inputs, settings, table, _free_layouts, key)


backend.reset = inductor.reset_cuda_graphs  # type: ignore[attr-defined]  # torch.compiler.reset calls it
