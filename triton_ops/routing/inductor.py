"""``torch.compile(model, backend="triton_ops")``: Inductor, with our kernels where they win."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from triton_ops import flags, reporting
from triton_ops._compat import language
from triton_ops._compat.compiler import compile_with_inductor, inductor_settings, reset_cuda_graphs, size_hint
from triton_ops.routing import heuristics
from triton_ops.routing.aten import aten_mappings
from triton_ops.routing.policy import label
from triton_ops.runtime.store import source_digest


def _traced_value(node: fx.Node) -> Any:
    return node.meta.get("val")


def _replace(graph: fx.Graph, node: fx.Node) -> None:
    mapping = aten_mappings().get(str(node.target)) if node.op == "call_function" else None
    if not mapping or mapping.form != "new" or not heuristics.may_beat_inductor(mapping.op):
        return
    args, kwargs = fx.node.map_arg((node.args, node.kwargs), _traced_value)
    bound = mapping.translate(args, kwargs)
    if isinstance(bound, str) or not isinstance(x := args[0], Tensor):
        return
    overload, values, _ = bound
    runs_here = x.is_cpu if language.INTERPRETING else x.is_cuda
    hinted = tuple(size_hint(each) if isinstance(each, torch.SymInt) else each for each in values)
    if not runs_here or overload.op.unsupported(values, ()) or not heuristics.beats_inductor(bound):
        return
    if any(old is not new and new is None for old, new in zip(values, hinted)) or overload.op.prefers_aten(
        hinted
    ):
        return

    nodes = {id(_traced_value(each)): each for each in node.all_input_nodes}
    operands, params = overload.unbind(tuple(nodes.get(id(each), each) for each in values), ())
    with graph.inserting_before(node):
        ours = graph.call_function(overload.handle, operands, params)
    with x.fake_mode:  # type: ignore[attr-defined]
        ours.meta = node.meta | {
            "val": overload.call(values),
            "eager_input_vals": overload.unbind(values, ()),
        }
    node.replace_all_uses_with(ours)
    graph.erase_node(node)
    reporting.counter(label(mapping), "compiler", "replaced by our kernel").calls += 1


def _rewrite(graph: fx.Graph) -> None:
    for node in list(graph.nodes) if flags.use_stride_compute_kernel else ():
        _replace(graph, node)


def backend(
    graph: fx.GraphModule,
    inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Callable[..., Any]:
    """Takes Inductor's modes and options."""
    key = f"{source_digest()} {flags.use_stride_compute_kernel} {language.INTERPRETING}"
    return compile_with_inductor(graph, inputs, inductor_settings(mode, options), _rewrite, key)


backend.reset = reset_cuda_graphs  # type: ignore[attr-defined]  # torch.compiler.reset calls it
