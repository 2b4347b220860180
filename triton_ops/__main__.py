"""The command line."""

import argparse
import io
import json
import os
import shlex
import sys
from collections.abc import Callable, Sequence

import torch

from triton_ops import reporting
from triton_ops._compat import language
from triton_ops.tables import table
from triton_ops.testing import destinations
from triton_ops.testing.commands import bench, check, outcomes
from triton_ops.testing.commands.cases import built_in_calls
from triton_ops.testing.commands.environment import environment
from triton_ops.testing.recorded import files
from triton_ops.testing.recorded.calls import first_line, printable
from triton_ops.testing.recorded.replay import Replay, load
from triton_ops.testing.recorded.warming import warm_up

_PROGRAM = "python -m triton_ops"
_UNUSABLE = 2
_INTERRUPTED = 130


class _Unusable(Exception):
    """The command cannot start."""


def _check_reports(source: str | None, reports: Sequence[str]) -> None:
    for position, path in enumerate(reports):
        destinations.check_writable(path)
        rivals = [x for x in reports[:position] if not all(map(destinations.takes_several, (x, path)))]
        if source and os.path.isfile(source):
            rivals.append(source)
        if os.path.realpath(path) in map(os.path.realpath, rivals):
            raise _Unusable(f"{path} is named twice: a report would overwrite it")


def _replays(options: argparse.Namespace, reports: Sequence[str | None]) -> list[Replay]:
    _check_reports(options.file, [path for path in reports if path is not None])
    replays = load(options.file) if options.file is not None else list(map(Replay, built_in_calls()))
    if missing := set(options.line) - {replay.call.line for replay in replays}:
        raise _Unusable(f"there is no call on line {min(missing)}")
    return [replay for replay in replays if replay.call.line in options.line or not options.line]


def _without_views(replays: Sequence[Replay]) -> tuple[list[Replay], int]:
    """And how many those were. They need no kernel, and would hide the calls that lack one."""
    others = [replay for replay in replays if not replay.is_view]
    return others, len(replays) - len(others)


def _check_size(replays: Sequence[Replay], most: int | None) -> None:
    for replay in replays:
        if not replay.not_covered and (why := replay.beyond_memory(most)):
            raise _Unusable(f"--max-elements {most} is too large for line {replay.call.line}: {why}")


def _check(options: argparse.Namespace) -> int:
    if not language.INTERPRETING and not torch.cuda.is_available():
        print("No GPU found.", flush=True)
        # Triton reads this variable when it is imported, which has already happened here.
        command = [sys.executable, "-m", "triton_ops", *options.given]
        os.execve(sys.executable, command, os.environ | {"TRITON_INTERPRET": "1"})
    replays, views = _without_views(_replays(options, (options.json, options.junit)))
    _check_size(replays, options.max_elements)
    if language.INTERPRETING:
        print("Running the kernels in Triton's interpreter, on shrunk shapes with the same layout patterns.")
        print("That checks their logic, but not what a GPU computes, nor speed.\n")
    else:
        print(f"Running on {torch.cuda.get_device_name()}.\n")
    words = [
        _PROGRAM,
        "check",
        *([shlex.quote(options.file)] if options.file else []),
        f"--seed {options.seed}",
    ]
    if options.max_elements:
        words.append(f"--max-elements {options.max_elements}")
    run = check.Run(printable(" ".join(words)), options.seed, options.max_elements, bool(options.file))
    results = check.run_checks(replays, run)
    print(check.list_not_covered(((x.call, x.not_covered) for x in replays), views) + check.summary(results))
    setting = {"file": options.file, "seed": options.seed, "views": views, **environment()}
    for path, render in ((options.json, outcomes.as_json), (options.junit, outcomes.as_junit)):
        if path:
            destinations.write(path, render(results, setting))
    return 0 if outcomes.is_success(results) else 1


def _bench(options: argparse.Namespace) -> int:
    replays, views = _without_views(_replays(options, (options.json,)))
    if language.INTERPRETING or not torch.cuda.is_available():
        raise _Unusable("bench needs a GPU, and TRITON_INTERPRET unset. `check` runs without one.")
    print(f"Wall time of each call on {torch.cuda.get_device_name()}, host time included.\n")
    rows = bench.run_bench(replays)
    print(check.list_not_covered(((x.call, x.not_timed) for x in replays), views) + bench.summary(rows))
    if options.json:
        report = {"version": outcomes.REPORT_VERSION, "summary": bench.weighted(rows), "file": options.file}
        destinations.write(
            options.json, json.dumps(report | environment() | {"calls": rows}, indent=1) + "\n"
        )
    return 0 if rows and not any("refused" in row for row in rows) else 1


def _warm(options: argparse.Namespace) -> int:
    try:
        count = warm_up(options.file)
    except RuntimeError as error:
        raise _Unusable(first_line(error)) from error
    report = reporting.report()
    print(f"{count} kernels are ready. Compiled {report.compiles} in {report.waited_seconds:.1f} s.")
    return 0


def _info(options: argparse.Namespace) -> int:
    print(*table("<<", [(f"{name}:", value) for name, value in environment().items()]), sep="\n")
    return 0


def _at_least(least: int) -> Callable[[str], int]:
    def number(text: str) -> int:
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"must be at least {least}")
        return int(text)

    return number


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=_PROGRAM)
    commands = parser.add_subparsers(required=True, metavar="command")

    def command(name: str, run: Callable[[argparse.Namespace], int], about: str) -> argparse.ArgumentParser:
        made = commands.add_parser(name, help=about, description=about, allow_abbrev=False)
        made.set_defaults(run=run)
        return made

    checking = command("check", _check, "compare recorded calls, or built-in cases, with eager PyTorch")
    checking.add_argument("file", nargs="?", help="from triton_ops.testing.record")
    checking.add_argument("--seed", type=int, default=0, help="for the inputs (default: 0)")
    checking.add_argument("--max-elements", type=_at_least(1), metavar="N", help="shrink calls to this size")
    checking.add_argument("--junit", metavar="PATH", help="write a report in JUnit's XML")
    timing = command(
        "bench", _bench, "time recorded calls against eager on the GPU, weighted by their counts"
    )
    timing.add_argument("file", help="from triton_ops.testing.record")
    for each in (checking, timing):
        each.add_argument("--json", metavar="PATH", help="write a report in JSON")
        each.add_argument(
            "--line",
            type=_at_least(1),
            action="append",
            default=[],
            metavar="N",
            help="only this line; may repeat",
        )
    warming = command("warm", _warm, "compile the kernels of recorded calls for this GPU, side by side")
    warming.add_argument("file", help="from triton_ops.testing.record")
    command("info", _info, "print versions, device and flags for a bug report")
    return parser


def _main(given: Sequence[str]) -> int:
    options = _parser().parse_args(given, argparse.Namespace(given=given))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status: int = options.run(options)
    except files.CallFileError as error:
        print(error, file=sys.stderr)
        return _UNUSABLE
    except (_Unusable, OSError) as error:
        print(printable(str(error)), file=sys.stderr)
        return _UNUSABLE
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return _INTERRUPTED
    return status


if __name__ == "__main__":
    sys.exit(_main(sys.argv[1:]))
