"""Files that outlast the process, in a folder of Triton's cache. A damaged one counts as missing."""

import functools
import hashlib
import os
import tempfile
from pathlib import Path

from triton_ops._compat.launching import cache_folder

FOLDER = cache_folder() / "triton_ops"
"""As of the import: Inductor later points Triton to a temporary folder."""

_DIGEST_BYTES = 32


@functools.cache
def source_digest() -> str:
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()


def read(name: str) -> bytes | None:
    try:
        stored = (FOLDER / name).read_bytes()
    except OSError:
        return None
    content = stored[:-_DIGEST_BYTES]
    return content if hashlib.sha256(content).digest() == stored[-_DIGEST_BYTES:] else None


def write(name: str, content: bytes) -> None:
    """Whole or not at all. The digest follows the content, where a loader of libraries ignores it."""
    FOLDER.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=FOLDER) as folder:
        (draft := Path(folder, name)).write_bytes(content + hashlib.sha256(content).digest())
        os.replace(draft, FOLDER / name)
