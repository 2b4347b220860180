"""Inductor, as the compile backend drives it."""

import operator
import sys
from typing import Any

from torch import Tensor, fx

from triton_ops._compat import _torch

aten = _torch.ops.aten
_NEVER_FUSED = (aten.mm, aten.bmm, aten.addmm, aten.baddbmm, aten.convolution, aten.convolution_backward)


def compile(graph: Any, inputs: Any, settings: dict[str, Any], table: Any, rewrite: Any, key: str) -> Any:
    """`rewrite` gets each graph after the `table` of decompositions. `key` stands for both in the caches."""
    from torch._inductor import config
    from torch._inductor.compile_fx import compile_fx
    from torch._inductor.custom_graph_pass import CustomGraphPass

    earlier = settings.get("post_grad_custom_post_pass", config.post_grad_custom_post_pass)

    def run(_: Any, graph: Any) -> None:
        for each in earlier if isinstance(earlier, (list, tuple)) else filter(None, [earlier]):
            each(graph)
        rewrite(graph)

    def uuid(_: Any) -> Any:
        theirs = getattr(earlier, "uuid", lambda: None)() if earlier else ""
        return None if theirs is None else (key, theirs)  # None turns the caches off

    both = type("TritonOpsPass", (CustomGraphPass,), {"__call__": run, "uuid": uuid})()
    return compile_fx(
        graph, inputs, config_patches=settings | {"post_grad_custom_post_pass": both}, decompositions=table
    )


def settings_for(mode: str | None, options: dict[str, Any] | None) -> dict[str, Any]:
    """As torch.compile reads them for its own backend."""
    return dict(_torch._TorchCompileInductorWrapper(mode, options, None).config)


def reset_cuda_graphs() -> None:
    if "torch._inductor.cudagraph_trees" in sys.modules:
        sys.modules["torch._inductor.cudagraph_trees"].reset_cudagraph_trees()


def decompositions(settings: dict[str, Any]) -> dict[Any, Any]:
    from torch._inductor import config
    from torch._inductor.decomposition import select_decomp_table

    with config.patch(settings):
        return dict(select_decomp_table())


def enters_dual_level(module: fx.GraphModule) -> bool:
    return any(getattr(node.target, "__name__", "") == "_enter_dual_level" for node in module.graph.nodes)


def turn_autocast_off(node: fx.Node, device_type: str) -> None:
    """For this node of Dynamo's graph."""
    with node.graph.inserting_before(node):
        state = node.graph.call_function(_torch.amp._enter_autocast, (device_type, None, False, None))
    with node.graph.inserting_after(node):
        node.graph.call_function(_torch.amp._exit_autocast, (state,))


def is_wrapper(x: Tensor) -> bool:
    """Whether it is of a subclass that runs each op in its own way."""
    return bool(_torch.utils._python_dispatch.is_traceable_wrapper_subclass(x))


def accept_any_strides(node: fx.Node) -> None:
    """Inductor then passes this call's operands as it has them, and asks the op for the result's strides."""
    node.meta.pop("eager_input_vals", None)


def _producer(x: Tensor) -> fx.Node | None:
    """Within a decomposition: the node that computes the elements of `x`."""
    from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot

    slot: Any = get_proxy_slot(x, get_proxy_mode().tracer, None)  # type: ignore[union-attr]
    node = slot and slot.proxy.node
    while node and (node.target is operator.getitem or getattr(node.target, "is_view", False)):
        node = node.args[0]
    return node


def is_zeros(x: Tensor) -> bool:
    """-0.0 does not count."""
    node = _producer(x)
    return node is not None and node.target is aten.full.default and repr(node.args[1]) in ("0", "0.0")


def is_in_memory(x: Tensor) -> bool:
    """Whether Inductor writes it out in any case."""
    node = _producer(x)
    is_ours = getattr(node and node.target, "namespace", None) == "triton_ops"
    return node is not None and (
        node.op == "placeholder" or is_ours or getattr(node.target, "overloadpacket", None) in _NEVER_FUSED
    )
