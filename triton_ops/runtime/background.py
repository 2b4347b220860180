"""Compiles in other processes, which leave their binaries in the store.

A thread would not do: Triton's front end is Python, and each of the program's ops would queue for the GIL.
Nor would `multiprocessing`, which runs the user's script again.
"""

import contextlib
import io
import os
import pickle
import queue
import subprocess
import sys
import threading
import time
from concurrent.futures import Future
from typing import IO, Any

from triton_ops import reporting
from triton_ops._compat import language
from triton_ops.runtime import binaries, store
from triton_ops.runtime.variant import BuildError, Variant

_MOST_WORKERS = 8  # each takes half a gigabyte
_IDLE_SECONDS = 10
_SERVE = "from triton_ops.runtime.background import serve; serve()"

_jobs: "queue.SimpleQueue[tuple[Future[binaries.Binary], Variant, Any]]" = queue.SimpleQueue()
_workers = 0
_counting = threading.Lock()


class _Pickler(pickle.Pickler):
    def persistent_id(self, value: Any) -> str | None:
        return language.lasting_name(value) if language.is_jit(value) else None


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, name: str) -> Any:
        return language.OUR_FUNCTIONS[name]


def _most_workers() -> int:
    """Half the cores, shared among the ranks that torchrun starts on this machine."""
    ranks = os.environ.get("LOCAL_WORLD_SIZE", "")
    share = len(os.sched_getaffinity(0)) // 2 // (int(ranks) or 1 if ranks.isdecimal() else 1)
    return max(1, min(_MOST_WORKERS, share))


def submit(variant: Variant, target: Any) -> "Future[binaries.Binary]":
    """Whoever needs the result at once can cancel a job that still waits, and compile by itself."""
    global _workers
    future: Future[binaries.Binary] = Future()
    with _counting:
        _jobs.put((future, variant, target))
        if _workers < _most_workers():
            _workers += 1
            threading.Thread(target=_work, name="triton_ops compiler", daemon=True).start()
    return future


def _next_job() -> tuple["Future[binaries.Binary]", Variant, Any] | None:
    global _workers
    while True:
        with contextlib.suppress(queue.Empty):
            return _jobs.get(timeout=_IDLE_SECONDS)
        with _counting:
            if _jobs.empty():
                _workers -= 1
                return None


def _start() -> "subprocess.Popen[bytes] | None":
    """It has imported what it needs when this returns. Until then, no job is tied to it."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "CUDA_VISIBLE_DEVICES": ""}
    environment["TRITON_CACHE_DIR"] = str(store.FOLDER.parent)
    try:
        process = subprocess.Popen(
            [sys.executable, "-c", _SERVE],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=environment,
            start_new_session=True,  # Ctrl-C is not for it. It ends when its input does
        )
    except OSError:
        return None
    assert process.stdout
    process.stdout.readline()
    return process


def _ask(process: "subprocess.Popen[bytes]", variant: Variant, target: Any) -> None:
    assert process.stdin and process.stdout
    with contextlib.suppress(OSError, pickle.PicklingError, AttributeError):
        _Pickler(message := io.BytesIO()).dump((variant, target))
        pickle.dump(message.getvalue(), process.stdin)
        process.stdin.flush()
        process.stdout.readline()


def _work() -> None:
    process = _start()
    while job := _next_job():
        future, variant, target = job
        if future.set_running_or_notify_cancel():
            start = time.perf_counter()
            try:  # if the process could not, this either can or finds out why
                if process:
                    _ask(process, variant, target)
                if binary := binaries.stored(variant, target):
                    reporting.count_compile(time.perf_counter() - start)
                future.set_result(binary or binaries.build(variant, target))
            except Exception as error:
                future.set_exception(error)
    if process:
        process.communicate()


def serve() -> None:
    """The other process. It answers each job with an empty line."""
    answers: IO[bytes] = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)
    jobs = open(0, "rb")
    while answers.write(b"\n") and jobs.peek(1):
        with contextlib.suppress(BuildError, KeyError):  # the latter: a function of the user's
            binaries.build(*_Unpickler(io.BytesIO(pickle.load(jobs))).load())
