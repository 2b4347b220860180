"""Every private torch or Triton API that we use. tests/test_compat.py notices when one changes."""

import contextlib
import dataclasses
import functools
import inspect
import linecache
import re
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor
from torch._subclasses.functional_tensor import FunctionalTensorMode
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from triton.compiler import ASTSource
from triton.language.extra import cuda

__all__ = ["FunctionalTensorMode", "TorchDispatchMode", "tree_leaves", "tree_map_only"]

_C: Any = torch._C

# --- The dispatcher

KeySet = torch._C.DispatchKeySet
OpOverload = torch._ops.OpOverload


class Argument(NamedTuple):
    name: str
    type: str  # as "Optional[List[int]]"
    default: Any  # `inspect.Parameter.empty` if there is none
    keyword_only: bool
    is_out: bool


@functools.cache
def arguments_of(op: Any) -> tuple[Argument, ...]:
    return tuple(
        Argument(
            each.name,
            str(each.real_type),
            each.default_value if each.has_default_value() else inspect.Parameter.empty,
            each.kwarg_only,
            each.is_out,
        )
        for each in op._schema.arguments
    )


def dispatched_overloads(packet: Any) -> list[Any]:
    """Without those that only TorchScript has, such as `aten.add.int`."""
    overloads = (getattr(packet, name) for name in packet.overloads())
    return [op for op in overloads if _C._dispatch_has_kernel(op.name())]


def is_op(value: Any) -> bool:
    """Whether it is from `torch.ops`."""
    return isinstance(value, (OpOverload, torch._ops.OpOverloadPacket))


def pick_overload(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The overload that a call of `torch.ops.NAMESPACE.NAME` runs. Anything else is returned as it is."""
    if not isinstance(op, torch._ops.OpOverloadPacket):
        return op
    return getattr(op, _C._jit_resolve_packet(op._qualified_op_name, *args, **kwargs))


def has_kernel(name: str, key: str) -> bool:
    return _C._dispatch_has_kernel(name) and _C._dispatch_has_kernel_for_dispatch_key(name, key)


@functools.cache
def is_composite(op: Any) -> bool:
    """Whether the op only calls other ops, which autograd then sees instead."""
    has = functools.partial(has_kernel, op.name())
    return has("CompositeImplicitAutograd") and not (has("CPU") or has("CUDA"))


def call_composite(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    return op._op_dk(_C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def _plain_keysets() -> Iterator[int]:
    def keys(*names: str) -> Any:
        singles = [KeySet(getattr(_C.DispatchKey, name)) for name in names]
        return singles[0] | keys(*names[1:]) if names[1:] else singles[0]

    yield keys("CPU", "AutogradCPU").raw_repr()
    yield keys("CUDA", "AutogradCUDA").raw_repr()
    yield keys("CPU", "CUDA", "AutogradCUDA").raw_repr()


PLAIN_KEYSETS = frozenset(_plain_keysets())
"""`raw_repr()` of the key sets in which nothing stands between autograd and the device."""


def call_below_autograd(op: Any, keyset: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    with _C._AutoDispatchBelowAutograd():
        return op.redispatch(keyset & _C._after_autograd_keyset, *args, **kwargs)


def register_fake(op: Any, kernel: Callable[..., Any], library: torch.library.Library) -> None:
    """`torch.library.register_fake` looks up its caller's source, at a fifth of our import time."""
    entry = torch._library.simple_registry.singleton.find(op.name())
    library._registration_handles.append(entry.fake_impl.register(kernel, "triton_ops", lib=library))


class AtenOverrides:
    """Python kernels in the place of aten's, until `remove`. `torch.library.Library` is much slower."""

    def __init__(self) -> None:
        self._library = _C._dispatch_library("IMPL", "aten", "")

    def add(self, op: Any, key: str, kernel: Callable[..., Any]) -> None:
        self._library.impl(op.name().removeprefix("aten::"), getattr(_C.DispatchKey, key), kernel, False)

    def remove(self) -> None:
        self._library.reset()


def kernel_of(op: Any, key: str) -> Callable[..., Any]:
    """The one that is registered now. It stays callable while another is in its place."""
    return functools.partial(
        torch.library.get_kernel(op, key).call_boxed, KeySet(getattr(_C.DispatchKey, key))
    )


def keys_of(x: Tensor) -> int:
    """Its dispatch keys, which tell all that `has_hidden_meaning` asks for."""
    return _C._dispatch_keys(x).raw_repr()


def has_hidden_meaning(x: Tensor) -> bool:
    """Whether its memory alone does not tell its values, or it has more to pass on than those."""
    return x.is_neg() or x._is_zerotensor() or (hasattr(x, "has_names") and x.has_names())


def _refusal(method: Callable[[Tensor], Tensor]) -> type[RuntimeError]:
    try:
        method(torch.empty(0, dtype=torch.bool, device="cpu"))
    except NotImplementedError:
        return NotImplementedError
    except RuntimeError:
        pass
    return RuntimeError


# What eager raises differs between versions.
BOOL_ARITHMETIC_ERROR = _refusal(Tensor.neg)
REDUCTION_DTYPE_ERROR = _refusal(Tensor.mean)

deterministic: Callable[[], bool] = _C._get_deterministic_algorithms

# --- Autograd

any_requires_grad: Callable[..., bool] = _C._any_requires_grad
increment_version: Callable[[Sequence[Tensor]], None] = _C._increment_version
shares_storage: Callable[[Tensor, Tensor], bool] = _C._is_alias_of
transforms_active: Callable[[], bool] = _C._are_functorch_transforms_active

SingleLevelFunction: Any = torch.autograd.function._SingleLevelFunction
"""An autograd.Function that acts on one torch.func level, as the derivative of an aten op does."""


def in_backward() -> bool:
    return _C._current_graph_task_id() != -1


def version_of(tensor: Tensor) -> int:
    """It rises with each write."""
    return tensor._version


_traced_forward_ad = False


def forward_ad_possible() -> bool:
    """Dynamo's graphs enter a dual level without telling `forward_ad`. Only their tracing shows it."""
    global _traced_forward_ad
    if forward_ad._current_level < 0:
        return _traced_forward_ad or transforms_active()
    _traced_forward_ad |= torch._guards.TracingContext.try_get() is not None
    return True


def _may_be_dual(value: Any) -> bool:
    if not isinstance(value, Tensor):
        return False
    return value.layout is torch.strided and not value.is_nested and not value.is_inference()


def has_tangent(value: Any) -> bool:
    return _may_be_dual(value) and torch._unpack_dual(value, 0)[1] is not None


def primal(value: Any) -> Any:
    return torch._unpack_dual(value, 0)[0] if _may_be_dual(value) else value


def apply_single_level(function: Any, *args: Any) -> Any:
    if not transforms_active():
        return function.apply(*args)
    before = _C._functorch.get_single_level_autograd_function_allowed()
    _C._functorch.set_single_level_autograd_function_allowed(True)
    try:
        return function.apply(*args)
    finally:
        _C._functorch.set_single_level_autograd_function_allowed(before)


def autograd_modes() -> tuple[bool, bool]:
    """Whether reverse and forward mode record."""
    return torch.is_grad_enabled(), _C._is_fwd_grad_enabled()


@contextlib.contextmanager
def set_autograd_modes(reverse: bool, forward: bool) -> Iterator[None]:
    with torch.set_grad_enabled(reverse), forward_ad._set_fwd_grad_enabled(forward):
        yield


def _slope_at_zero(function: Callable[[Tensor], Tensor]) -> float:
    """Calls the node itself: the engine would start its threads, which a later fork could not use."""
    with torch.inference_mode(False), torch.enable_grad():
        x = torch.zeros((), dtype=torch.float32, device="cpu", requires_grad=True)
        node: Any = function(x).grad_fn
        slopes = node(torch.ones_like(x))
    return float((slopes[0] if isinstance(slopes, tuple) else slopes).detach())


# Eager's derivatives at a tie differ between versions.
FMAX_SPLITS_TIES = _slope_at_zero(lambda x: x.fmax(x.detach())) != 1
CLAMP_SPLITS_TIES = _slope_at_zero(lambda x: x.clamp(x.detach())) != 1
CLAMP_IS_FLAT_AT_A_NUMBER = _slope_at_zero(lambda x: x.clamp(0)) != 1


def why_autograd_forbids_writing(tensor: Tensor) -> str | None:
    """aten makes these checks before it writes; autograd.Function makes them only afterwards."""
    if tensor._base is not None:
        if _C._autograd._get_creation_meta(tensor) != _C._autograd.CreationMeta.DEFAULT:
            return "a view that was made without grad mode, or by a function that returns several views,"
        if tensor.requires_grad and tensor._base.is_leaf:
            return "a view of a leaf Variable that requires grad"
    return "a leaf Variable that requires grad" if tensor.requires_grad and tensor.is_leaf else None


# --- torch.compile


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
    return size if isinstance(size, int) else size.node.hint


def compile_with_inductor(graph: Any, inputs: Any, settings: dict[str, Any], rewrite: Any, key: str) -> Any:
    """`rewrite` gets each graph of aten's ops, forward and backward. `key` stands for it in the caches."""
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
    return compile_fx(graph, inputs, config_patches=settings | {"post_grad_custom_post_pass": both})


def inductor_settings(mode: str | None, options: dict[str, Any] | None) -> dict[str, Any]:
    """As torch.compile reads them for its own backend."""
    return dict(torch._TorchCompileInductorWrapper(mode, options, None).config)


def reset_cuda_graphs() -> None:
    if "torch._inductor.cudagraph_trees" in sys.modules:
        sys.modules["torch._inductor.cudagraph_trees"].reset_cudagraph_trees()


def has_data_dependent_size(tensor: Tensor) -> bool:
    from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

    return bool(free_unbacked_symbols((*tensor.shape, *tensor.stride())))


def known_true(condition: Any) -> bool:
    """For checks on sizes. One on a symbolic size adds no guard, and is made again when the op runs."""
    if isinstance(condition, bool):
        return condition
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return bool(statically_known_true(condition))


def key_trace_on(name: str, value: Callable[[], str]) -> None:
    """Add to the keys of the graph caches on disk, if a graph is being traced."""
    if torch._guards.TracingContext.try_get() is not None:
        from torch._inductor import config

        # Assigned, not changed in place: newer versions keep a snapshot of the config until it is written.
        config.unsafe_marked_cacheable_functions = config.unsafe_marked_cacheable_functions | {name: value()}


def specialise_trace_on(module: Any, attribute: str) -> None:
    """Tie the graph being traced, if any, to the value that `module.attribute` has now."""
    if torch._guards.TracingContext.try_get() is None:
        return
    from torch._dynamo.guards import GuardBuilder, install_guard
    from torch._dynamo.source import AttrSource
    from torch._dynamo.symbolic_convert import InstructionTranslator

    key_trace_on(f"{module.__name__}.{attribute}", lambda: repr(getattr(module, attribute)))
    try:
        translator = InstructionTranslator.current_tx()
    except AttributeError:  # traced without Dynamo, so nothing would check a guard
        return
    if translator is not None:
        source = AttrSource(translator.import_source(module.__name__), attribute)
        install_guard(source.make_guard(GuardBuilder.CONSTANT_MATCH))


# --- CUDA. Builds for the CPU lack these, and never call them.

current_device: Callable[[], int] = getattr(_C, "_cuda_getDevice", torch.cuda.current_device)
current_stream: Any = getattr(_C, "_cuda_getCurrentRawStream", None)
empty_on_current_device: Callable[..., Tensor] = _C._dynamo.guards._empty_strided_cuda
"""(shape, strides, dtype) -> tensor, at a third of the host time of `torch.empty_strided`."""

stall_device: Callable[[int], None] = torch.cuda._sleep

# --- Triton

INTERPRETING: bool = not isinstance(triton.language.zeros, triton.JITFunction)
"""Whether Triton was imported under TRITON_INTERPRET=1."""


class _LazyJit(triton.JITFunction):
    """Triton parses a function's source as it decorates it, which would be half of our import time."""

    def __init__(self, function: Any) -> None:
        self.fn, self.__name__, self.__module__ = function, function.__name__, function.__module__
        self._lines = linecache.getlines(function.__code__.co_filename)

    def __getattr__(self, name: str) -> Any:
        with _parsing:
            if lines := self.__dict__.pop("_lines", None):
                # The file may have changed since the import. An entry without a time is never read again.
                path = self.fn.__code__.co_filename
                linecache.cache[path] = (0, None, lines, path)
                self.__dict__.update(triton.JITFunction(self.fn).__dict__)
        return object.__getattribute__(self, name)


_parsing = threading.RLock()
jit: Callable[[Any], Any] = triton.jit if INTERPRETING else _LazyJit


def is_jit(function: Any) -> bool:
    return type(function).__name__ in ("JITFunction", "InterpretedFunction")


_launch_hooks = triton.knobs.runtime
_interpreter_lock = threading.RLock()
in_interpreter = threading.local()
"""Its attribute `now` is true during an interpreted launch, which copies tensors by aten's ops."""


@contextlib.contextmanager
def interpreting() -> Iterator[None]:
    """Around an interpreted launch: the interpreter keeps its state in globals.

    Most of its time would go into overflow checks that nothing reads, and into patching
    `triton.language` anew for every call of a device function. Once for a launch is enough.
    """
    from triton.runtime import interpreter

    with _interpreter_lock:
        patch, patched = interpreter._patch_lang, {}

        def patch_once(function: Any) -> Any:
            names = function.__globals__
            key = names.get("tl"), names.get("core")  # the languages that it can reach
            if key not in patched:
                patched[key] = patch(function)
            return patched[key]

        builder = interpreter.interpreter_builder
        options = builder.options
        interpreter._patch_lang = patch_once
        builder.options = dataclasses.replace(options, sanitize_overflow=False)
        in_interpreter.now = True
        try:
            yield
        finally:
            in_interpreter.now = False
            interpreter._patch_lang, builder.options = patch, options


def apply_in_float64(function: Callable[..., Any], *operands: Any) -> Any:
    """In the interpreter: a NumPy function of numbers, and of blocks that have one type and shape."""
    from triton.runtime.interpreter import TensorHandle

    block = next(each for each in operands if isinstance(each, triton.language.tensor))
    kind = block.handle.data.dtype.type
    arrays = [x.handle.data if isinstance(x, triton.language.tensor) else kind(x) for x in operands]
    data = function(*(array.astype(float) for array in arrays)).astype(kind)
    return triton.language.tensor(TensorHandle(data, block.handle.dtype), block.type)


@triton.language.core.builtin
def associative_scan(
    parts: Any, axis: Any, combine: Any, _semantic: Any = None, _generator: Any = None
) -> Any:
    """`tl.associative_scan`, which fails on a function that arrived as a constexpr argument."""
    function = getattr(combine, "value", combine)
    return triton.language.associative_scan(parts, axis, function, _semantic=_semantic, _generator=_generator)


@triton.language.core.builtin
def reduce(parts: Any, axis: Any, combine: Any, _semantic: Any = None, _generator: Any = None) -> Any:
    """`tl.reduce`, for the same reason."""
    function = getattr(combine, "value", combine)
    return triton.language.reduce(parts, axis, function, _semantic=_semantic, _generator=_generator)


@triton.language.core.builtin
def compiling_ptx(_semantic: Any = None) -> Any:
    """`tl.target_info` describes the current device, and not the target of a build."""
    return triton.language.constexpr(_semantic.builder.options.backend_name == "cuda")


def overlaps_launches(backend: str, arch: Any) -> bool:
    """Whether the target has programmatic dependent launch."""
    return backend == "cuda" and int(str(arch).removeprefix("sm")) >= 90


def _if_launches_overlap(instruction: Any) -> Any:
    @triton.language.core.builtin
    def emit(_semantic: Any = None) -> None:
        if overlaps_launches(_semantic.builder.options.backend_name, _semantic.builder.options.arch):
            instruction(_semantic=_semantic)

    return (lambda: None) if INTERPRETING else emit


let_next_launch_start = _if_launches_overlap(cuda.gdc_launch_dependents)
wait_for_previous_launch = _if_launches_overlap(cuda.gdc_wait)


def compile_kernel(
    kernel: Any,
    signature: tuple[Any, ...],
    constants: dict[Any, Any],
    multiples: dict[Any, int],
    target: Any,
    options: dict[str, Any],
) -> Any:
    """Compile one specialisation. The dicts are keyed by an argument's path through nested tuples."""
    hints = {path: [["tt.divisibility", multiple]] for path, multiple in multiples.items()}
    source = ASTSource(kernel, dict(zip(kernel.arg_names, signature)), constants, hints)
    compiled = triton.compile(source, target, options)
    if SHUFFLES_BYTES_WRONGLY and _shuffles_bytes(compiled):
        raise RuntimeError(
            f"Triton {triton.__version__} may miscompile our kernel for this layout of 1-byte elements. "
            "Make the tensors contiguous, or upgrade to Triton 3.9."
        )
    return compiled


SHUFFLES_BYTES_WRONGLY = tuple(map(int, triton.__version__.split(".")[:2])) < (3, 9)
"""3.6 picks wrong bytes in some changes of layout within a warp. No plan is known to need one."""


def _shuffles_bytes(compiled: Any) -> bool:
    moves_bytes = re.search(r"convert_layout \S+ : tensor<[\dx]+i[18],", compiled.asm.get("ttgir", ""))
    return bool(moves_bytes) and "nvvm.prmt" in compiled.asm["llir"]


def current_target() -> Any:
    """The first call builds Triton's driver. A thread meanwhile hashes Triton's files for its cache."""
    hashing = threading.Thread(target=triton.runtime.cache.triton_key)
    hashing.start()
    target = triton.runtime.driver.active.get_current_target()
    hashing.join()
    return target


def load_kernel(compiled: Any, types: Sequence[str]) -> None:
    """Load it on the current device, to be called with just its run-time arguments, of these types.

    A launcher for the nested signature would unpack every tuple and constant on each call.
    """
    compiled.src = SimpleNamespace(signature=dict(enumerate(types)), constants={})
    compiled._init_handles()


def launcher(compiled: Any, device: int, programs: int, fixed: tuple[int, ...]) -> Callable[..., None]:
    """A function of the leading arguments, which launches a loaded kernel on the current stream."""
    run = compiled.run
    settings: tuple[Any, ...] = (compiled.function, compiled.packed_metadata, None, None, None)
    if triton.__version__.startswith("3.6.") and compiled.metadata.target.backend == "cuda":
        if not (run.global_scratch_size or run.profile_scratch_size):  # skips a layer of Python
            run, settings = run.launch, (settings[0], False, run.launch_pdl, None, None, *settings[1:])

    def launch(*operands: int) -> None:
        if getattr(_launch_hooks.launch_enter_hook, "calls", True):  # a profiler is listening
            compiled[programs, 1, 1](*operands, *fixed)
        else:
            run(programs, 1, 1, current_stream(device), *settings, *operands, *fixed)

    return launch
