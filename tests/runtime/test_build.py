"""Building the launcher and kernels: once, in spite of other processes, and on machines that are not in order."""

import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from helpers import DEVICE, ROOT, compiler_output, run_python

from triton_ops.runtime import store
from triton_ops.runtime.native import build

IMPORT = "from triton_ops.runtime.native import build; assert build.import_library().size() == 0"


@pytest.mark.long
def test_it_builds_without_a_warning():
    assert build.compile_library(["-Wall", "-Wextra", "-Werror"]).startswith(b"\x7fELF")


@pytest.fixture
def compiler(tmp_path):
    """The settings for an empty cache, and a stand-in for c++ that notes each link and copies the real library."""
    build.import_library()
    (real := tmp_path / "real.so").write_bytes(store.read(build._file_name()))
    (script := tmp_path / "cxx").write_text(
        f'#!/bin/sh\nfor last; do :; done\ncp {real} "$last"\n'
        f'case $1 in -shared) echo >> {tmp_path}/links; sleep "${{PAUSE:-0}}";; esac\n'
    )
    script.chmod(0o755)
    return {"CXX": str(script), "TRITON_CACHE_DIR": str(tmp_path / "cache")}


@pytest.mark.long
def test_ranks_that_start_at_once_build_once(compiler, tmp_path):
    code = """
import os
from triton_ops.runtime.native import build
children = [pid for _ in range(8) if (pid := os.fork()) or os._exit(build.import_library().size())]
assert [os.waitpid(pid, 0)[1] for pid in children] == [0] * 8
"""
    done = run_python("-c", code, PAUSE="1", **compiler)
    assert done.returncode == 0, done.stderr
    assert (tmp_path / "links").read_text() == "\n"


@pytest.mark.long
def test_a_killed_build_blocks_nobody_and_a_damaged_library_is_built_again(compiler, tmp_path):
    environment = os.environ | compiler | {"PAUSE": "600"}
    with subprocess.Popen(
        [sys.executable, "-c", IMPORT], env=environment, cwd=ROOT, start_new_session=True
    ) as first:
        while not (tmp_path / "links").exists() and first.poll() is None:
            time.sleep(0.05)
        first.kill()  # its compiler lives on
        try:
            assert run_python("-c", IMPORT, **compiler).returncode == 0
        finally:
            os.killpg(first.pid, signal.SIGKILL)
    (library,) = (tmp_path / "cache/triton_ops").glob("*.so")
    library.write_bytes(library.read_bytes()[:5000])
    assert run_python("-c", IMPORT, **compiler).returncode == 0
    assert (tmp_path / "links").read_text() == "\n" * 3


WITHOUT_THE_LAUNCHER = f"""
import torch, triton_ops
from triton_ops.runtime.native import launcher, shared
if "{DEVICE}" == "cpu":
    launcher.device_type, launcher.is_possible, shared.cuda_driver = "cpu", lambda: launcher.device_type, shared.Driver
x = torch.arange(4.0, device="{DEVICE}")
for include in (None, None, "mul"):
    with triton_ops.enabled(include=include):
        y = x * 2
    print(y.tolist(), triton_ops.report(reset=True).kernel_calls)
"""


@pytest.mark.long
@pytest.mark.parametrize("fault", ["no compiler", "a compiler that fails", "no folder"])
def test_without_the_launcher_a_model_still_runs(fault, tmp_path):
    (tmp_path / "file").touch()
    settings, cause = {
        "no compiler": ({"CXX": "/no/c++", "TRITON_CACHE_DIR": str(tmp_path)}, "No such file or directory"),
        "a compiler that fails": (
            {"CXX": "false", "TRITON_CACHE_DIR": str(tmp_path)},
            "false ended with status 1",
        ),
        "no folder": ({"TRITON_CACHE_DIR": str(tmp_path / "file/cache")}, "NotADirectoryError"),
    }[fault]
    done = run_python("-W", "always", "-c", WITHOUT_THE_LAUNCHER, **settings)
    ours = 0 if (fault, DEVICE) == ("no folder", "cuda") else 1  # there Triton needs the folder too
    assert done.stdout.splitlines() == [f"[0.0, 2.0, 4.0, 6.0] {calls}" for calls in (0, 0, ours)], (
        done.stderr
    )
    assert done.stderr.count("could not build its launcher") == 1
    assert cause in done.stderr and "set CXX" in done.stderr and "Traceback" not in done.stderr


DAMAGE = """
import json, os, pathlib, triton_ops
from launches import launch_of, meta, variant_of
from triton.backends.compiler import GPUTarget
from triton_ops.runtime import background, binaries

variant, target = variant_of(launch_of("neg", meta(9))), GPUTarget("cuda", 90, 32)
build, binaries.build = binaries.build, None  # only the other process can
first, binaries.build = background.submit(variant, target).result(), build
found = [binaries.stored(variant, target) == first, first.name, first.parameters, triton_ops.report().compiles]
for pattern in ("*.cubin", "triton_ops*.json"):
    for path in pathlib.Path(os.environ["TRITON_CACHE_DIR"]).rglob("*"):
        if path.match(pattern) or path.suffix == ".kernel":
            path.write_bytes(path.read_bytes()[:200])
    found += [binaries.stored(variant, target) is None, binaries.build(variant, target) == first]
print(json.dumps(found))
"""


@pytest.mark.long
def test_kernels_compile_in_the_background_and_damaged_ones_again(tmp_path):
    found = compiler_output("-c", DAMAGE, TRITON_CACHE_DIR=str(tmp_path))
    assert found == [True, "triton_ops_test_flat", 5, 1, True, True, True, True]


def test_writers_of_one_file_do_not_meet(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "FOLDER", tmp_path)
    contents = [bytes([k]) * 100_000 for k in range(8)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(store.write, ["file"] * 8, contents))
    assert store.read("file") in contents and os.listdir(tmp_path) == ["file"]
