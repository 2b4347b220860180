"""Triton's decorator, interpreter and builtins: what a kernel's source needs."""

import contextlib
import dataclasses
import linecache
import threading
from collections.abc import Callable, Iterator
from typing import Any

import triton
from triton.language.extra import cuda

INTERPRETING: bool = not isinstance(triton.language.zeros, triton.JITFunction)
"""Whether Triton was imported under TRITON_INTERPRET=1."""


OUR_FUNCTIONS: dict[str, Any] = {}
"""By `lasting_name`."""


def _our_name(function: Any) -> str | None:
    is_ours = function.__module__.startswith("triton_ops.") and not function.__closure__
    return f"{function.__module__}:{function.__code__.co_firstlineno}" if is_ours else None


def lasting_name(function: Any) -> str:
    """Of a jitted function, in every process. Triton's own would take a parse of all that it calls."""
    return _our_name(function.fn) or function.cache_key


class _LazyJit(triton.JITFunction):
    """Triton parses a function's source as it decorates it, which would be half of our import time."""

    def __init__(self, function: Any) -> None:
        self.fn, self.__name__, self.__module__ = function, function.__name__, function.__module__
        self._lines = linecache.getlines(function.__code__.co_filename)
        if name := _our_name(function):
            OUR_FUNCTIONS[name] = self

    __hash__ = object.__hash__  # Triton's parses too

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
    return isinstance(function, triton.JITFunction) or type(function).__name__ == "InterpretedFunction"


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

        def splat(kind: Any, x: Any) -> Any:
            """Its own gives a comparison the type of what was compared, which 3.9 refuses as a mask."""
            is_truth = x.data.dtype == bool
            x = interpreter.TensorHandle(x.data, triton.language.int1) if is_truth else x
            return type(builder).create_splat(builder, kind, x)

        builder = interpreter.interpreter_builder
        options, builder.create_splat = builder.options, splat
        interpreter._patch_lang = patch_once
        builder.options = dataclasses.replace(options, sanitize_overflow=False)
        in_interpreter.now = True
        try:
            yield
        finally:
            in_interpreter.now = False
            del builder.create_splat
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


def _is_at_least(capability: int, backend: str, arch: Any) -> bool:
    return backend == "cuda" and int(str(arch).removeprefix("sm")) >= capability


@triton.language.core.builtin
def compiling_ptx(capability: Any = 0, _semantic: Any = None) -> Any:
    """For this capability or later. `tl.target_info` describes the current device, and not the target."""
    options, least = _semantic.builder.options, getattr(capability, "value", capability)
    return triton.language.constexpr(_is_at_least(least, options.backend_name, options.arch))


def overlaps_launches(target: Any) -> bool:
    """Whether what is built for it has programmatic dependent launch."""
    return _is_at_least(90, target.backend, triton.knobs.runtime.override_arch or target.arch)


def _if_launches_overlap(*instructions: Any) -> Any:
    @triton.language.core.builtin
    def emit(_semantic: Any = None) -> None:
        for instruction in instructions if compiling_ptx(90, _semantic=_semantic) else ():
            instruction(_semantic=_semantic)

    return (lambda: None) if INTERPRETING else emit


let_next_launch_start = _if_launches_overlap(cuda.gdc_launch_dependents)
wait_for_previous_launch = _if_launches_overlap(cuda.gdc_wait)
follow_previous_launch = _if_launches_overlap(cuda.gdc_wait, cuda.gdc_launch_dependents)
