"""Times whole steps. Each model has a process: they compile side by side, and then time in turn."""

import contextlib
import functools
import multiprocessing
import os
import shutil
import statistics
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch

import triton_ops
from perf.cases import models, other_models
from triton_ops.routing.inductor import backend
from triton_ops.runtime import cache, store
from triton_ops.testing.timing import run_microseconds

Row = dict[str, Any]
Way = tuple[models.Step, Callable[[], Any]]
"""A step, and the context that it runs in."""

MODELS = models.MODELS | other_models.MODELS
BACKENDS: dict[str, Any] = {"backend": backend, "compile": "inductor"}
_ROUNDS, _ROUND_SECONDS = 5, 0.15
_UNTIMED, _TIMED = 15, 15  # steps of a model whose shapes keep changing
_GIGABYTES_FOR_A_MODEL = 28
_COMPILE_THREADS = 4


class Turns(NamedTuple):
    room: Any
    """For the activations of eager steps."""
    compilers: Any
    warmed: Any
    quiet: Any


def _seconds(step: models.Step) -> float:
    return run_microseconds(step, 1) / 1e6


def _compiled(step: models.Step, way: str, row: Row) -> models.Step | None:
    """From empty caches. The backward pass is compiled ahead, so that no activations wait for that."""
    import torch._functorch.config
    import torch._inductor.config
    from torch._inductor.utils import fresh_cache

    torch._inductor.config.compile_threads = _COMPILE_THREADS
    torch._functorch.config.force_non_lazy_backward_lowering = True
    torch._dynamo.config.recompile_limit = 64  # the two backends share each function's count
    # Or the first backend alone would pay for Inductor's own start.
    torch.compile(lambda x: x.sin().sum())(torch.ones(9, device="cuda", requires_grad=True)).backward()
    compiled = torch.compile(step, backend=BACKENDS[way])
    try:
        with fresh_cache(dir=os.environ["TRITON_CACHE_DIR"], delete=False):
            row["first"][way] = _seconds(compiled)
            compiled()
    except Exception as error:
        row["failed"][way] = f"{type(error).__name__}: {error}"[:300]
    torch.cuda.empty_cache()
    return None if way in row["failed"] else compiled


def _warmed(name: str, is_compiled: bool, turns: Turns, row: Row) -> dict[str, Way]:
    with turns.room:
        step = MODELS[name]()
        ways: dict[str, Way] = {"eager": (step, contextlib.nullcontext), "enable": (step, triton_ops.enabled)}
        for way, (_, setting) in ways.items():
            with setting():
                row["first"][way] = _seconds(step)
                for _ in range(_UNTIMED + _TIMED if row["changing"] and way == "enable" else 0):
                    step()
        torch.cuda.empty_cache()
    triton_ops.testing.finish_compiling()
    for way in BACKENDS if is_compiled else ():
        with turns.compilers:
            if compiled := _compiled(step, way, row):
                ways[way] = compiled, contextlib.nullcontext
    return {} if row["changing"] else ways


def _fixed(ways: dict[str, Way]) -> Row:
    """The median wall time of a step, and its peak memory. The ways take turns."""
    peaks = {}

    def run(way: str, repeats: int) -> float:
        step, setting = ways[way]
        with setting():
            torch.cuda.reset_peak_memory_stats()
            step()
            triton_ops.testing.finish_compiling()
            peaks[way] = torch.cuda.max_memory_allocated()
            return run_microseconds(step, repeats) / 1000

    repeats = {way: max(2, int(1000 * _ROUND_SECONDS / run(way, 1))) for way in ways}
    rounds = [[run(*each) for each in repeats.items()] for _ in range(_ROUNDS)]
    return {"ms": dict(zip(ways, map(statistics.median, zip(*rounds)))), "peak_bytes": peaks}


def _changing(name: str) -> Row:
    """The mean, so that planning counts. Each step meets its shapes for the first time."""
    first = MODELS[name]()
    for _ in range(_UNTIMED + _TIMED):  # eager's attention is slow on a shape that it has not seen
        first()
    del first
    cache.clear()
    eager, ours, times = MODELS[name](), MODELS[name](), []
    for _ in range(_UNTIMED + _TIMED):
        times.append([run_microseconds(eager, 1) / 1000])
        with triton_ops.enabled():
            times[-1].append(run_microseconds(ours, 1) / 1000)
        triton_ops.testing.finish_compiling()
    return {"ms": dict(zip(("eager", "enable"), map(statistics.mean, zip(*times[_UNTIMED:]))))}


def _measure(name: str, is_compiled: bool, turns: Turns, results: Connection) -> None:
    row: Row = {"name": name, "changing": MODELS[name] in models.CHANGING, "first": {}, "failed": {}}
    try:
        try:
            ways = _warmed(name, is_compiled, turns, row)
            torch.cuda.empty_cache()
        finally:
            turns.warmed.wait()
        with turns.quiet:
            row |= _changing(name) if row["changing"] else _fixed(ways)
            torch.cuda.empty_cache()
    except torch.OutOfMemoryError:
        print(f"{name} does not fit in this GPU's memory.", file=sys.stderr)
        return
    print(name, *(f"{way} {ms:.1f} ms" for way, ms in row["ms"].items()), sep=", ", flush=True)
    results.send(row | {"report": str(triton_ops.report())})


@contextlib.contextmanager
def _own_cache(folder: Path) -> Iterator[None]:
    """For a process that starts inside. It finds the launcher, but no kernel."""
    shutil.copytree(store.FOLDER, folder / store.FOLDER.name, ignore=shutil.ignore_patterns("*.kernel"))
    with mock.patch.dict(os.environ, TRITON_CACHE_DIR=str(folder)):
        yield


def measure(names: Sequence[str], compiled: Sequence[str]) -> list[Row]:
    """A model that fails is left out. Those in `compiled` also run under both backends of torch.compile."""
    with triton_ops.enabled():  # which builds the launcher
        pass
    context, rows = multiprocessing.get_context("spawn"), []
    room = max(1, torch.cuda.get_device_properties(0).total_memory // (_GIGABYTES_FOR_A_MODEL << 30))
    turns = Turns(
        context.Semaphore(room), context.Semaphore(3 * room), context.Barrier(len(names)), context.Lock()
    )
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        started = []
        for name in names:
            ours, theirs = context.Pipe()
            work = functools.partial(_measure, name, name in compiled, turns, theirs)
            with _own_cache(Path(folder, name)), theirs:
                (process := context.Process(target=work)).start()
            started.append((process, ours))
        for _, results in started:
            with contextlib.suppress(EOFError):  # it has printed why
                rows.append(results.recv())
        for process, _ in started:
            process.join()
    return rows
