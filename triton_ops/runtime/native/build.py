"""Builds the launcher from its source, once for each torch and Python. It needs no CUDA toolkit."""

import fcntl
import hashlib
import importlib.util
import os
import shlex
import subprocess
import sysconfig
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import ModuleType

import torch

from triton_ops import reporting
from triton_ops.runtime import store

SOURCES = Path(__file__).parent
_TORCH = Path(torch.__file__).parent
_TIME_LIMIT_SECONDS = 600


def _file_name() -> str:
    sources = [path.read_bytes() for path in sorted(SOURCES.iterdir()) if path.suffix in (".cpp", ".h")]
    key = repr((sources, torch.__version__, torch.version.git_version, sysconfig.get_config_var("SOABI")))
    return f"launcher-{hashlib.sha256(key.encode()).hexdigest()[:24]}.so"


def _run_compiler(*arguments: object) -> None:
    command = [*shlex.split(os.environ.get("CXX") or "c++"), *map(str, arguments)]
    done = subprocess.run(
        command, capture_output=True, text=True, errors="replace", timeout=_TIME_LIMIT_SECONDS
    )
    if done.returncode:
        errors = [line for line in done.stderr.splitlines() if "error" in line] or [done.stderr[-300:]]
        raise RuntimeError(f"{command[0]} ended with status {done.returncode}: {errors[0]}")


def compile_library(more_options: Sequence[str] = ()) -> bytes:
    options = [
        "-std=c++17" if torch.__version__ < "2.12" else "-std=c++20",
        *("-O2", "-DNDEBUG", "-fPIC", f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"),
        *("-isystem", _TORCH / "include", "-isystem", sysconfig.get_path("include"), *more_options),
    ]
    sources = sorted(SOURCES.glob("*.cpp"))
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(len(sources)) as pool:
        objects, library = (
            [Path(folder, f"{source.stem}.o") for source in sources],
            Path(folder, "launcher.so"),
        )
        list(pool.map(lambda source, to: _run_compiler(*options, "-c", source, "-o", to), sources, objects))
        needed = f"-L{_TORCH / 'lib'}", "-lc10", "-ltorch_cpu", "-ltorch_python"
        _run_compiler("-shared", "-Wl,-Bsymbolic", *objects, *needed, "-o", library)
        return library.read_bytes()


def import_library() -> ModuleType:
    """Of processes that start at once, one builds. The lock ends with its holder, however that ends."""
    if store.read(name := _file_name()) is None:
        store.FOLDER.mkdir(parents=True, exist_ok=True)
        with reporting.waiting("its launcher"), open(store.FOLDER / "launcher.lock", "a") as lock:
            fcntl.lockf(lock, fcntl.LOCK_EX)
            if store.read(name) is None:
                store.write(name, compile_library())
    spec = importlib.util.spec_from_file_location("launcher", store.FOLDER / name)
    assert spec
    return importlib.util.module_from_spec(spec)
