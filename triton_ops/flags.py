"""Process-wide switches: read or assign them as attributes, or use `override`.

Each starts from the environment variable ``FLAGS_<name>``. They are not thread-local, because
autograd runs backward passes on threads of its own.
"""

import contextlib as _contextlib
import difflib as _difflib
import os as _os
import sys as _sys
from collections.abc import Callable as _Callable, Iterator as _Iterator
from types import ModuleType as _ModuleType

__all__ = ["allow_fallback", "force_int64_index", "override", "use_stride_compute_kernel"]

use_stride_compute_kernel: bool = True
"""Read strided inputs in place. Off: inputs are made contiguous first, and so are new outputs."""

force_int64_index: bool = False
"""Index with 64 bits even where 32 are enough."""

allow_fallback: bool = True
"""Hand calls that no kernel covers to aten. Off: they raise `triton_ops.FallbackError`."""

LISTENERS: list[_Callable[[], None]] = []
"""Called after each change."""

_NAMES = tuple(name for name in __all__ if name != "override")
_WORDS = {"1": True, "true": True, "on": True, "0": False, "false": False, "off": False}


@_contextlib.contextmanager
def override(**values: bool) -> _Iterator[None]:
    """Set flags for the length of a ``with`` block."""
    for name, value in values.items():
        _check(name, value)
    before = {name: globals()[name] for name in values}
    globals().update(values)
    try:
        notify()
        yield
    finally:
        globals().update(before)
        notify()


def notify() -> None:
    for listener in LISTENERS:
        listener()


def _unknown(name: str) -> AttributeError:
    return AttributeError(f"triton_ops has no flag {name!r}; the flags are {', '.join(_NAMES)}")


def _check(name: str, value: object) -> None:
    if name not in _NAMES:
        raise _unknown(name)
    if not isinstance(value, bool):
        raise TypeError(f"triton_ops flag {name} must be True or False, not {value!r}")


def _read_environment() -> None:
    for variable, text in _os.environ.items():
        prefix, _, name = variable.partition("_")
        if prefix != "FLAGS":
            continue
        if name in _NAMES:
            if (word := text.strip().lower()) not in _WORDS:
                raise ValueError(f"{variable} must be one of {', '.join(_WORDS)}, not {text!r}")
            globals()[name] = _WORDS[word]
        # Other libraries share the prefix, so only a near miss counts as a misspelling of ours.
        elif meant := _difflib.get_close_matches(name.lower(), _NAMES, n=1, cutoff=0.85):
            raise ValueError(f"{variable} is not a triton_ops flag; did you mean FLAGS_{meant[0]}?")


def __getattr__(name: str) -> bool:
    raise _unknown(name)


class _CheckedModule(_ModuleType):
    def __setattr__(self, name: str, value: object) -> None:
        if not name.startswith("__"):
            _check(name, value)
        super().__setattr__(name, value)
        notify()


_read_environment()
_sys.modules[__name__].__class__ = _CheckedModule
