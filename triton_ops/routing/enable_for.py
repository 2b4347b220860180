"""enable_for(): works out from one step of a model which ops pay for their routing."""

import collections
import functools
import operator
import statistics
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from triton_ops._compat.compiler import hide_from_dynamo
from triton_ops.routing import api as routing
from triton_ops.routing.aten import AtenMapping
from triton_ops.routing.kernel import Kernel, label, why_not_ours
from triton_ops.tables import table

# What routing adds to the host's time for a call, in units of an eager call's, with both in a tight loop.
_LEFT_TO_ATEN, _SENT_TO_US = 0.8, 2.5


class Estimate(NamedTuple):
    """For one op, over a step."""

    op: str
    calls: int
    ours: int
    """How many of the calls go to our kernel."""
    saved_us: float
    """On the GPU."""
    cost_us: float
    """On the host."""


@dataclass(frozen=True)
class Choice:
    """What `enable_for` found. Print it for a table."""

    ops: tuple[str, ...]
    """Those that are now routed."""
    expected_gain_us: float
    estimates: tuple[Estimate, ...]
    """For the ops that have calls to send to us, whether chosen or not."""
    step_us: tuple[float, float] | None = None
    """The step's wall time without routing and with the best set of ops, if it was timed."""

    def __str__(self) -> str:
        rows = [
            (op, calls, ours, f"{saved:.0f}", f"{cost:.0f}", "routed" if op in self.ops else "")
            for op, calls, ours, saved, cost in self.estimates
        ]
        lines = table("<>>>><", [("op", "calls", "to us", "saved µs", "cost µs", ""), *rows]) if rows else []
        if self.step_us:
            lines.append(
                "A step took {:.0f} µs without routing, and {:.0f} µs with it.".format(*self.step_us)
            )
        if not self.ops:
            return "\n".join([*lines, "triton_ops routes nothing: no op of this step would pay for it."])
        gain = f"expects to save {self.expected_gain_us:.0f} µs in each step"
        return "\n".join([*lines, f"triton_ops routes {len(self.ops)} op(s), and {gain}."])


def _observe(
    step: Callable[[], object],
) -> tuple[collections.Counter[AtenMapping], dict[AtenMapping, collections.Counter[str]]]:
    """The calls of each routed op, and as lines of JSON those that the rules give to us."""
    from triton_ops.testing.recorded.calls import describe

    calls: collections.Counter[AtenMapping] = collections.Counter()
    ours: dict[AtenMapping, collections.Counter[str]] = collections.defaultdict(collections.Counter)

    def observed(mapping: AtenMapping, kernel: Kernel, /, *args: Any, **kwargs: Any) -> Any:
        calls[mapping] += 1
        if why_not_ours(mapping, False, args, kwargs) is None:
            ours[mapping][describe(mapping.aten, args, kwargs).to_json()] += 1
        return kernel(*args, **kwargs)

    watching = routing.policy()._replace(
        wrap=functools.partial(functools.partial, hide_from_dynamo(observed))
    )
    with routing.applied(watching):
        step()
    return calls, ours


def _saved_microseconds(line: str) -> float:
    from triton_ops.testing.recorded.calls import parse
    from triton_ops.testing.recorded.replay import Refused, Replay
    from triton_ops.testing.timing import device_microseconds

    try:
        replay = Replay(parse(line, 0))
        if replay.not_covered:
            return 0
        ours, eager = (device_microseconds(call, 5) for call in replay.for_timing(replay.at_full_size()))
    except (Refused, torch.OutOfMemoryError):  # beside the model there is no room for its tensors again
        return 0
    return eager - ours


def _eager_call_microseconds() -> float:
    from triton_ops.testing.timing import wall_microseconds

    x = torch.ones(8, device="cuda")
    return wall_microseconds([lambda: x + x])[0]


def _step_microseconds(step: Callable[[], object], chosen: routing.Policy) -> float:
    """Of two in a row, as the host may start the second while the GPU ends the first."""
    from triton_ops.testing.timing import run_microseconds

    with routing.applied(chosen):
        return run_microseconds(step, 2)


def _policy_of(ops: Collection[str]) -> routing.Policy:
    return routing.Policy(
        frozenset(mapping for mapping in routing.policy().mappings if label(mapping) in ops)
    )


def _estimate(step: Callable[[], object]) -> tuple[Estimate, ...]:
    """Those that save most for their cost come first."""
    calls, ours = _observe(step)
    if not ours:
        return ()
    with routing.applied(_policy_of(())):
        unit, estimates = _eager_call_microseconds(), []
        for op in sorted({label(mapping) for mapping in ours}):
            lines = [item for mapping in ours if label(mapping) == op for item in ours[mapping].items()]
            total, sent = (
                sum(n for mapping, n in calls.items() if label(mapping) == op),
                sum(n for _, n in lines),
            )
            saved = sum(n * _saved_microseconds(line) for line, n in lines)
            estimates.append(
                Estimate(op, total, sent, saved, unit * (_LEFT_TO_ATEN * (total - sent) + _SENT_TO_US * sent))
            )
    return tuple(sorted(estimates, key=lambda each: -each.saved_us / each.cost_us))


def _choose(step: Callable[[], object], repeats: int) -> Choice:
    estimates = _estimate(step)
    ops = tuple(each.op for each in estimates if each.saved_us > 0)
    if not (ops and repeats):
        paying = {each.op: each.saved_us - each.cost_us for each in estimates if each.saved_us > each.cost_us}
        return Choice(tuple(paying), sum(paying.values()), estimates)
    # In a model, with the CPU's caches cold, a call costs several times the estimate. That is free only while
    # the GPU limits the step, so the best few ops may gain where all of them lose.
    sets = [(), *(ops[: 1 << k] for k in range((len(ops) - 1).bit_length() + 1))]
    policies = list(map(_policy_of, sets))
    without, *tried = zip(*([_step_microseconds(step, each) for each in policies] for _ in range(repeats)))
    # Medians alone would follow the noise.
    ranked = [(not all(map(operator.lt, times, without)), statistics.median(times)) for times in tried]
    (is_unsure, best), ops = min(zip(ranked, sets[1:]))
    measured = statistics.median(without), best
    if is_unsure:
        return Choice((), 0, estimates, measured)
    return Choice(ops, measured[0] - best, estimates, measured)


def enable_for(step: Callable[[], object], *, repeats: int = 3, verbose: bool = True) -> Choice:
    """`enable` only the ops that pay for their routing in `step`, and print the choice. `disable` undoes it.

    It runs ``step()`` once to see its calls, and times those both ways on tensors of their own. Then it times
    pairs of steps, `repeats` times each: without routing, and with the best 1, 2, 4 and so on of the ops. It
    keeps the fastest set that gained each time. With `repeats=0` it goes by its estimates. It restores
    torch's random state afterwards, but nothing else that the step changes.
    """
    if not callable(step):
        raise TypeError(
            f"triton_ops.enable_for: step must be a function of no arguments, not {type(step).__name__}"
        )
    if type(repeats) is not int or repeats < 0:
        raise ValueError(f"triton_ops.enable_for: repeats must be a whole number, not {repeats!r}")
    with torch.random.fork_rng(range(torch.cuda.device_count())):
        choice = _choose(step, repeats)
    routing.push(_policy_of(choice.ops))
    if verbose:
        print(choice)
    return choice
