"""Where a report or a recording goes: a file is replaced whole or not at all, and a stream is added to."""

import contextlib
import errno
import os
import re
import shutil
import stat
import sys
import uuid
from collections.abc import Iterator
from pathlib import Path

from triton_ops.testing.recorded.files import PathLike

_OPEN_FILE = re.compile(r"(?:/dev|/proc/(?P<process>\d+)(?:/task/\d+)?)/fd/(?P<number>\d+)")
_MOST_LINKS = 40  # as Linux follows
_STANDARD_STREAMS = (1, 2)


def _open_file(path: PathLike) -> re.Match[str] | None:
    """Whether it leads to a process's descriptor, as /dev/stdout does. Resolving it would hide that."""
    step = Path(path)
    for _ in range(_MOST_LINKS):
        step = Path(os.path.realpath(step.parent), step.name)
        if (found := _OPEN_FILE.fullmatch(str(step))) or not step.is_symlink():
            return found
        step = step.parent / step.readlink()
    raise OSError(errno.ELOOP, os.strerror(errno.ELOOP))


def _descriptor(path: PathLike) -> int | None:
    """Ours, if the path names one, or the file that stdout or stderr is redirected to."""
    if (found := _open_file(path)) and found["process"] in (None, Path("/proc/self").resolve().name):
        return int(found["number"])
    for number in _STANDARD_STREAMS:
        with contextlib.suppress(OSError):
            if os.path.samestat(os.stat(path), os.fstat(number)):
                return number
    return None


def _is_replaced(path: PathLike) -> bool:
    is_special = os.path.exists(path) and not os.path.isfile(path)
    return not (is_special or _open_file(path) or _descriptor(path) is not None)


def takes_several(path: PathLike) -> bool:
    """Whether one text can follow another. The reader of a named pipe leaves after the first."""
    return _descriptor(path) is not None or Path(path).is_char_device()


@contextlib.contextmanager
def _naming(path: PathLike) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None


@contextlib.contextmanager
def _draft_for(target: Path) -> Iterator[Path]:
    draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        yield draft
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def _obstacle(path: PathLike) -> int | None:
    """The error that opening it would give, were it not for what opening does to a pipe or a file."""
    if not os.path.basename(path) or os.path.isdir(path):
        return errno.EISDIR if os.fspath(path) else errno.ENOENT
    if not os.path.exists(path):
        return errno.ENOENT if _open_file(path) else None
    if stat.S_ISSOCK(os.stat(path).st_mode):
        return errno.ENXIO
    return None if os.access(path, os.W_OK) else errno.EACCES


def check_writable(path: PathLike) -> None:
    """Before the work whose results it is to hold."""
    with _naming(path):
        if (number := _descriptor(path)) is not None:
            os.write(number, b"")  # fails unless it is open for writing
        elif code := _obstacle(path):
            raise OSError(code, os.strerror(code))
        elif _is_replaced(path):
            with _draft_for(Path(path).resolve()) as draft:
                draft.touch()


def _replace(target: Path, text: str) -> None:
    with _draft_for(target) as draft:
        with open(draft, "w", encoding="utf-8", newline="\n") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)


def write(path: PathLike, text: str) -> None:
    """An earlier file stays as it is until the new one is complete. A stream keeps what it has."""
    with _naming(path):
        if _is_replaced(path):
            _replace(Path(path).resolve(), text)
            return
        for printed in filter(None, (sys.stdout, sys.stderr)):
            printed.flush()
        # Opened anew, a redirected stream would have a position of its own, and later output would land on
        # the text.
        number = _descriptor(path)
        with open(path if number is None else os.dup(number), "a", encoding="utf-8", newline="\n") as stream:
            stream.write(text)
