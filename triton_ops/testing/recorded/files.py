"""Files of lines, read within limits."""

import json
import os
import re

from triton_ops.testing.recorded.calls import printable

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
