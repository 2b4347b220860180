"""Dynamo, the graph caches and symbolic sizes."""

import sys
from collections.abc import Callable
from typing import Any

from torch import Tensor

from triton_ops._compat import _C, _torch
from triton_ops._compat.distributed import is_dtensor_type


def hide_from_dynamo(function: Any) -> Any:
    """Keep Dynamo out of a function and all that it calls, at no cost for each call.

    After a graph break Dynamo would otherwise try to compile our kernels' host code.
    """
    frames = _C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def size_hint(size: Any) -> int | None:
    """The size that is being traced, without a guard. None if it depends on data."""
    return size.node.hint if isinstance(size, _torch.SymInt) else size


def forget_compiled_code() -> None:
    _torch.fx.operator_schemas._SCHEMA_TO_SIGNATURE_CACHE.clear()  # by name, for Inductor
    if "torch._dynamo" in sys.modules:
        _torch.compiler.reset()


def has_data_dependent_size(tensor: Tensor) -> bool:
    from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

    return bool(free_unbacked_symbols((*tensor.shape, *tensor.stride())))


def known_true(condition: Any) -> bool:
    """For checks on sizes. One on a symbolic size adds no guard, and is made again when the op runs."""
    if isinstance(condition, bool):
        return condition
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return bool(statically_known_true(condition))


def is_single(x: Tensor) -> bool:
    """Whether it is known to have one element. Dynamo can trace this, also for sizes that depend on data."""
    if not _torch.compiler.is_compiling():
        return known_true(x.numel() == 1)
    return _torch.fx.experimental.symbolic_shapes.statically_known_true(x.numel() == 1)


def key_trace_on(name: str, value: Callable[[], str]) -> None:
    """Add to the keys of the graph caches on disk, if a graph is being traced."""
    if _torch._guards.TracingContext.try_get() is not None:
        from torch._inductor import config

        # Assigned, not changed in place: newer versions keep a snapshot of the config until it is written.
        config.unsafe_marked_cacheable_functions = config.unsafe_marked_cacheable_functions | {name: value()}


def _dynamos_translator() -> Any:
    """None unless Dynamo is tracing. Without it, nothing would check a guard."""
    if _torch._guards.TracingContext.try_get() is None:
        return None
    current = _torch._dynamo.symbolic_convert.InstructionTranslator.current_tx
    try:
        return current()
    except AttributeError:
        return None


def _guard_constant(source: Any) -> None:
    guards = _torch._dynamo.guards
    guards.install_guard(source.make_guard(guards.GuardBuilder.CONSTANT_MATCH))


def guard_global_shapes() -> None:
    """Dynamo checks only a DTensor's shard, so some ranks would keep the graph of another global shape."""
    if translator := _dynamos_translator():
        sources = _torch._dynamo.source
        for each in translator.output.tracked_fakes:
            for dim, size in enumerate(each.fake.shape) if is_dtensor_type(type(each.fake)) else ():
                if isinstance(size, int):
                    _guard_constant(
                        sources.TensorPropertySource(each.source, sources.TensorProperty.SIZE, dim)
                    )


def specialise_trace_on(module: Any, attribute: str) -> None:
    """Tie the graph being traced, if any, to the value that `module.attribute` has now."""
    key_trace_on(f"{module.__name__}.{attribute}", lambda: repr(getattr(module, attribute)))
    if translator := _dynamos_translator():
        _guard_constant(
            _torch._dynamo.source.AttrSource(translator.import_source(module.__name__), attribute)
        )


def require(condition: Any, message: str) -> None:
    """Raises RuntimeError. A condition on symbols becomes a guard, or an assertion in the graph."""
    _torch._check(condition, lambda: message)
