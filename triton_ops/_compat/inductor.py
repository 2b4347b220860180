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


def decompositions() -> dict[Any, Any]:
    from torch._inductor.decomposition import select_decomp_table

    return dict(select_decomp_table())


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
    node = _producer(x)
    return node is not None and node.target is aten.full.default and bool(node.args[1] == 0)


def is_in_memory(x: Tensor) -> bool:
    """Whether Inductor writes it out in any case."""
    node = _producer(x)
    is_ours = getattr(node and node.target, "namespace", None) == "triton_ops"
    return node is not None and (
        node.op == "placeholder" or is_ours or getattr(node.target, "overloadpacket", None) in _NEVER_FUSED
    )
