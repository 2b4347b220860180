"""The only module of the tests that knows where plans are cached."""

import contextlib

import pytest

from triton_ops.library import execute
from triton_ops.routing import kernel as routed_kernel


class Plans:
    def __init__(self):
        self.misses = 0
        """The calls of our kernels, direct or routed, that had to be planned."""

    def clear(self):
        """Needed after each change to a planner's constants or functions, which are no part of a plan's key."""
        execute._routines.clear()
        for of_one_op in routed_kernel._ways.values():  # installed kernels hold on to these
            of_one_op.clear()


@contextlib.contextmanager
def fresh():
    """No earlier plan is used inside, and no plan made inside is used afterwards."""
    plans, prepare = Plans(), execute.prepare

    def counted(*args):
        plans.misses += 1
        return prepare(*args)

    plans.clear()
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(execute, "prepare", counted)
            patch.setattr(routed_kernel, "prepare", counted)
            yield plans
    finally:
        plans.clear()
