"""Counts the calls that have to be planned."""

import contextlib

import pytest

from triton_ops.library import planning
from triton_ops.runtime import cache


class Plans:
    def __init__(self):
        self.made = []

    @property
    def misses(self):
        """The calls of our kernels, direct or routed, that had to be planned."""
        return len(self.made)

    def clear(self):
        """Needed after each change to a planner's constants or functions, which are no part of a plan's key."""
        cache.clear()


@contextlib.contextmanager
def fresh():
    """No earlier plan is used inside, and no plan made inside is used afterwards."""
    plans, make_plan = Plans(), planning.make_plan

    def counted(*args):
        plans.made.append(plan := make_plan(*args))
        return plan

    plans.clear()
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(planning, "make_plan", counted)
            yield plans
    finally:
        plans.clear()
