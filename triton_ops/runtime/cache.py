"""The cache of plans. Each executor looks its own calls up, under the same bound and the same `clear`."""

import threading
from collections.abc import Callable
from typing import Any

from triton_ops.runtime import executor
from triton_ops.runtime.native import kernels, launcher

_entries: dict[Any, Any] = {}
_inserting = threading.Lock()

find: Callable[[Any], Any] = _entries.get


def keep(key: Any, entry: Any) -> None:
    with _inserting:
        if len(_entries) >= launcher.CAPACITY:
            del _entries[next(iter(_entries))]
        _entries[key] = entry


def clear() -> None:
    with _inserting:
        _entries.clear()
    if launcher.module:
        launcher.module.clear()


def variants() -> int:
    """How many this process has compiled or loaded."""
    return len(executor.LOADED) + len(kernels.KERNELS)
