"""Compiles, loads and launches a Triton kernel."""

import contextlib
import json
import os
import re
import struct
from collections.abc import Callable, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import triton
from triton._C import libtriton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

_VERSION = tuple(map(int, triton.__version__.split(".")[:2]))
_REBUILDS = 8


class _Source(ASTSource):
    """With a name of our choice. Each `attempt` has an entry of its own in Triton's cache."""

    attempt = 0

    def hash(self) -> str:
        return f"{super().hash()}-{self.name}-{self.attempt}"


def _renamed(kernel: Any, name: str) -> Any:
    kernel.cache_key  # noqa: B018  # the copy then need not work it out again
    renamed = object.__new__(triton.JITFunction)
    renamed.__dict__.update(kernel.__dict__, __name__=name, _repr=lambda _: name)
    return renamed


def compile_kernel(
    kernel: Any,
    name: str,
    signature: tuple[Any, ...],
    constants: dict[Any, Any],
    multiples: dict[Any, int],
    target: Any,
    options: dict[str, Any],
) -> Any:
    """Compile one specialisation. The dicts are keyed by an argument's path through nested tuples."""
    hints = {path: [["tt.divisibility", multiple]] for path, multiple in multiples.items()}
    source = _Source(_renamed(kernel, name), dict(zip(kernel.arg_names, signature)), constants, hints)
    options = options | {  # as `kernel[grid]` applies them
        "debug": options["debug"] or triton.knobs.runtime.debug,
        "instrumentation_mode": triton.knobs.compilation.instrumentation_mode,
    }
    with contextlib.ExitStack() as settings:
        if target.backend == "hip" and _VERSION < (3, 8):  # its buffer stores lose our hints on pointers
            settings.enter_context(triton.knobs.amd.scope())
            triton.knobs.amd.use_buffer_ops = False
        compiled = _undamaged(source, target, options)
    if SHUFFLES_BYTES_WRONGLY and _shuffles_bytes(compiled):
        raise RuntimeError(
            f"Triton {triton.__version__} may miscompile our kernel for this layout of 1-byte elements. "
            "Make the tensors contiguous, or upgrade to Triton 3.9."
        )
    return compiled


def _undamaged(source: _Source, target: Any, options: dict[str, Any]) -> Any:
    """Triton trusts its cache, and the driver hangs on a binary that was cut short."""
    for source.attempt in range(_REBUILDS):
        with contextlib.suppress(json.JSONDecodeError, UnicodeDecodeError, KeyError):
            compiled = triton.compile(source, target, options)
            if _is_whole_elf(compiled.kernel):
                return compiled
    raise OSError(f"the entries in {triton.knobs.cache.dir} keep being damaged")


def _is_whole_elf(image: bytes) -> bool:
    """Its tables of segments and sections come last."""
    if len(image) < 64 or not image.startswith(b"\x7fELF"):
        return False
    segments, sections, _, _, *sizes = struct.unpack_from("<QQIH4H", image, 32)
    ends = segments + sizes[0] * sizes[1], sections + sizes[2] * sizes[3]
    return max(ends) <= len(image) and any(image[sections : ends[1]])


SHUFFLES_BYTES_WRONGLY = _VERSION < (3, 9)
"""3.6 picks wrong bytes in some changes of layout within a warp. No plan is known to need one."""


def _shuffles_bytes(compiled: Any) -> bool:
    moves_bytes = re.search(r"convert_layout \S+ : tensor<[\dx]+i[18],", compiled.asm.get("ttgir", ""))
    return bool(moves_bytes) and "nvvm.prmt" in compiled.asm["llir"]


def cache_folder() -> Path:
    return Path(triton.knobs.cache.dir).absolute()


def compiler_identity() -> tuple[Any, ...]:
    """All that changes what Triton makes of a kernel, without reading its files."""
    library, knobs = os.stat(libtriton.__file__), triton.knobs
    settings = knobs.runtime.debug, knobs.runtime.override_arch, knobs.compilation.instrumentation_mode
    variables = sorted(libtriton.get_cache_invalidating_env_vars().items())
    tools = sorted(item for item in os.environ.items() if re.match("TRITON_(PTXAS|LIBDEVICE)|PTXAS", item[0]))
    return triton.__version__, library.st_size, int(library.st_mtime), settings, variables, tools


def warm_compiler() -> None:
    """Triton hashes its own files before its first compile."""
    triton.runtime.cache.triton_key()


def current_target() -> Any:
    """The first call builds Triton's driver, with a C compiler."""
    return triton.runtime.driver.active.get_current_target()


def nvidia_target(device: torch.device) -> Any:
    major, minor = torch.cuda.get_device_capability(device)
    return GPUTarget("cuda", major * 10 + minor, 32)


def launch_facts(compiled: Any) -> tuple[bytes, str, int, int, bool, int]:
    """The fields of a `Binary`. It refuses a kernel that needs more than a plain launch."""
    about = compiled.metadata
    needs = ("global_scratch_size", "profile_scratch_size", "launch_cooperative_grid")
    if about.num_ctas != 1 or any(getattr(about, need, 0) for need in needs):
        raise RuntimeError("it needs scratch memory or a special launch, as instrumented kernels do")
    entry = re.search(r"\.entry \w+\((.*?)\)", compiled.asm["ptx"], re.DOTALL)
    assert entry, "the PTX has no entry"
    threads, pdl = about.num_warps * about.warp_size, bool(getattr(about, "launch_pdl", False))
    return compiled.kernel, about.name, threads, about.shared, pdl, entry[1].count(".param")


def launch_listeners() -> list[Any]:
    """The very list to which a profiler adds its hook."""
    return getattr(triton.knobs.runtime.launch_enter_hook, "calls", [])


def load_kernel(compiled: Any, types: Sequence[str]) -> Callable[[int, int, int, Sequence[int]], None]:
    """On the current device. The function takes a stream, the programs, the rows and the arguments.

    A launcher for the nested signature would unpack every tuple and constant on each call.
    """
    compiled.src = SimpleNamespace(signature=dict(enumerate(types)), constants={})
    compiled._init_handles()
    return lambda stream, programs, rows, arguments: compiled[programs, rows, 1](*arguments, stream=stream)
