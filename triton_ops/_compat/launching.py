"""Compiles, loads and launches a Triton kernel."""

import contextlib
import re
import threading
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import triton
from triton.compiler import ASTSource

from triton_ops._compat.device import current_stream

_launch_hooks = triton.knobs.runtime
_VERSION = tuple(map(int, triton.__version__.split(".")[:2]))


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
    options = options | {  # as `kernel[grid]` applies them
        "debug": options["debug"] or triton.knobs.runtime.debug,
        "instrumentation_mode": triton.knobs.compilation.instrumentation_mode,
    }
    with contextlib.ExitStack() as settings:
        if target.backend == "hip" and _VERSION < (3, 8):  # its buffer stores lose our hints on pointers
            settings.enter_context(triton.knobs.amd.scope())
            triton.knobs.amd.use_buffer_ops = False
        compiled = triton.compile(source, target, options)
    if SHUFFLES_BYTES_WRONGLY and _shuffles_bytes(compiled):
        raise RuntimeError(
            f"Triton {triton.__version__} may miscompile our kernel for this layout of 1-byte elements. "
            "Make the tensors contiguous, or upgrade to Triton 3.9."
        )
    return compiled


SHUFFLES_BYTES_WRONGLY = _VERSION < (3, 9)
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


def launcher(
    compiled: Any, device: int, programs: int, rows: int, fixed: tuple[int, ...]
) -> Callable[..., None]:
    """A function of the leading arguments, which launches a loaded kernel on the current stream."""
    run = compiled.run
    settings: tuple[Any, ...] = (compiled.function, compiled.packed_metadata, None, None, None)
    if triton.__version__.startswith("3.6.") and compiled.metadata.target.backend == "cuda":
        if not (run.global_scratch_size or run.profile_scratch_size):  # skips a layer of Python
            run, settings = run.launch, (settings[0], False, run.launch_pdl, None, None, *settings[1:])

    def launch(*operands: int) -> None:
        if getattr(_launch_hooks.launch_enter_hook, "calls", True):  # a profiler is listening
            compiled[programs, rows, 1](*operands, *fixed)
        else:
            run(programs, rows, 1, current_stream(device), *settings, *operands, *fixed)

    return launch
