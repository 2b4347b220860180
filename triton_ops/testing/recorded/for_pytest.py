"""Recorded calls as pytest parameters."""

import os
from typing import Any

import torch

from triton_ops.testing.gate import in_plain_eager
from triton_ops.testing.layouts import DEVICE
from triton_ops.testing.recorded import files
from triton_ops.testing.recorded.calls import printable
from triton_ops.testing.recorded.replay import Refused, Replay, load


class RecordedCall:
    """One line of a file of recorded calls. `pytest_params` makes these."""

    def __init__(self, replay: Replay) -> None:
        self._replay = replay

    def __repr__(self) -> str:
        return str(self._replay.call)

    def check(self, *, seed: int = 0, max_elements: int | None = None) -> None:
        """Raise unless the call passes, as in ``python -m triton_ops check``."""
        __tracebackhide__ = True
        if max_elements is not None and max_elements < 1:
            raise ValueError(f"max_elements must be at least 1, not {max_elements}")
        if DEVICE == "cuda" and not torch.cuda.is_available():
            raise RuntimeError("there is no GPU: set TRITON_INTERPRET=1 before Triton is imported")
        if why := self._replay.not_covered:
            raise AssertionError(f"{self} is not covered: {why}")
        with in_plain_eager():
            try:
                named = self._replay.fitted(max_elements)
            except Refused as error:
                raise Refused(f"line {self._replay.call.line}: {error}") from None
            self._replay.check(named, seed, thorough=True)


def pytest_params(path: files.PathLike) -> list[Any]:
    """A `RecordedCall` for each line but views, for `pytest.mark.parametrize`.

    Those that we do not cover are skipped. Raises `CallFileError` if the file is broken, or if that would
    skip them all.
    """
    import pytest

    replays = [replay for replay in load(path) if not replay.is_view]
    if all(replay.not_covered for replay in replays):
        raise files.CallFileError(f"{printable(os.fspath(path))} has no call that triton_ops covers")
    return [
        pytest.param(
            RecordedCall(replay),
            id=f"line{replay.call.line}-{printable(replay.call.op, 80)}",
            marks=[pytest.mark.skip(f"not covered: {replay.not_covered}")] if replay.not_covered else [],
        )
        for replay in replays
    ]
