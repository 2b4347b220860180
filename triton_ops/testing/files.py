"""Files of lines: read within limits, and written whole or not at all."""

import contextlib
import json
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

from triton_ops.testing.calls import printable

PathLike = str | os.PathLike[str]

MOST_BYTES = 32 << 20
MOST_CALLS = 50_000


class CallFileError(ValueError):
    """A file of recorded calls cannot be read. The message gives the lines and the causes."""


def numbered_lines(path: PathLike) -> list[tuple[int, str]]:
    """Those that are not blank."""
    name = printable(os.fspath(path))
    try:
        with open(path, "rb") as file:
            data = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise CallFileError(f"cannot read {name}: {error.strerror}") from None
    if len(data) > MOST_BYTES:
        raise CallFileError(f"{name} is larger than the limit of {MOST_BYTES >> 20} MB: split it")
    text = data.decode(json.detect_encoding(data), errors="replace")
    # Not splitlines(): JSON's strings may hold its other separators. Joined files have a BOM in the middle.
    stripped = (line.lstrip("\ufeff").rstrip() for line in re.split(r"\r\n|\r|\n", text))
    lines = []
    for number, line in enumerate(stripped, 1):
        if line:
            lines.append((number, line))
        if len(lines) > MOST_CALLS:
            raise CallFileError(f"{name} has more than the limit of {MOST_CALLS:,} calls: split it")
    return lines


@contextlib.contextmanager
def _draft_for(target: Path) -> Iterator[Path]:
    draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        yield draft
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(target)) from None
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def check_writable(path: PathLike) -> None:
    """Before the work whose results it is to hold."""
    target = Path(path).resolve()
    if target.is_dir():
        raise IsADirectoryError(f"{target} is a directory")
    if not _is_stream(path):
        with _draft_for(target) as draft:
            draft.touch()


def _is_stream(path: PathLike) -> bool:
    return os.path.exists(path) and not os.path.isfile(path)


def write_whole(path: PathLike, text: str) -> None:
    """An earlier file stays as it is until the new one is complete."""
    if _is_stream(path):
        Path(path).write_text(text, encoding="utf-8")
        return
    target = Path(path).resolve()
    with _draft_for(target) as draft:
        with open(draft, "w", encoding="utf-8", newline="\n") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
