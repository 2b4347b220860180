"""Whether a call of aten's is ours to run. That depends on the call and the settings, not on the past."""

import copy
import functools
import re

from torch import Tensor

from triton_ops import flags, reporting
from triton_ops.library import planning
from triton_ops.library.aten import Named
from triton_ops.library.op import Values, layout_of
from triton_ops.library.overloads import Bound, Overload
from triton_ops.library.writes import overlapping_input
from triton_ops.routing.aten import AtenMapping
from triton_ops.runtime.native.launcher import Mode
from triton_ops.runtime.variant import BuildError

LAZY = "a lazy or named tensor"
EAGER_WINS = "aten is faster on such calls"
OVERLAP = "an input overlaps the output"


def label(mapping: AtenMapping) -> str:
    """In the report, as "aten.mul_"."""
    return str(mapping.aten).rpartition(".")[0]


@functools.lru_cache(maxsize=1024)
def below_aten(overload: Overload, name: str, counts_versions: bool = False) -> Overload:
    """It takes what aten takes on CUDA, and is counted under aten's name."""
    routed = copy.copy(overload)
    routed.name, routed.counts_versions, routed.registered = name, counts_versions, None
    routed.op = copy.copy(overload.op)
    routed.op.strict = False
    return routed


def our_call(mapping: AtenMapping, mode: int, args: Values, kwargs: dict[str, object]) -> Bound | str:
    """Or why aten keeps it. It may raise for a call that is bad."""
    if not flags.use_stride_compute_kernel:
        return planning.STRIDES_ARE_OFF
    if isinstance(bound := mapping.translate(args, kwargs), str):
        return bound
    overload, values, outs = bound
    op, left_to_aten = overload.op, mapping.declared.left_to_aten
    why = op.unsupported(values, outs) or (left_to_aten and left_to_aten(*values)) or op.prefers_aten(values)
    if why or (mode == Mode.AUTO and op.loses_to_eager(values)):
        return why or EAGER_WINS
    return below_aten(overload, label(mapping), mapping.declared.from_above), values, outs


def record(mapping: AtenMapping, named: Named) -> Tensor | None:
    """A call of ours that has passed our checks, by `Aten.recorded`. Errors of saved tensors' hooks go on."""
    ours, recorded = mapping.declared.adapt(named), mapping.declared.recorded
    assert recorded and not isinstance(ours, str)
    operands = list(map(ours.pop, mapping.op.operands))
    try:
        result = recorded(*operands, **ours)
    except BuildError as error:
        reporting.counter(label(mapping), "aten", reason_for(error)).add(operands)
        return None
    _recorded_calls(mapping).calls += result is not None
    return result


@functools.cache
def _recorded_calls(mapping: AtenMapping) -> reporting.Counter:
    return reporting.counter(label(mapping), "triton", "by our op and its derivative, which are counted too")


def input_to_copy(error: Exception, bound: Bound | str | None) -> Tensor | None:
    """aten refuses an overlap of two dense tensors. Any other it cannot see, and would race."""
    if (shared := overlapping_input(error)) is None or not isinstance(bound, tuple):
        return None
    return None if all(layout_of(x).is_dense for x in (shared, *bound[2])) else shared


def reason_for(error: Exception) -> str:
    """aten gets a call at which we failed before we wrote anything. It raises its own error, or allows it."""
    if isinstance(error, BuildError):
        reporting.warn_once("kernel", f"{error}\nRouted calls that need such a kernel stay with aten.")
        return "our kernel could not be built"
    if isinstance(error, (RuntimeError, IndexError, ValueError, TypeError)):
        gist = re.sub(r"\d+", "N", re.sub(r"^triton_ops\S*: ", "", str(error)).partition("\n")[0])[:100]
        return f"our checks refuse it: {gist}"
    reporting.warn_once(
        "bug", f"triton_ops failed with {error!r}, and leaves such calls to aten. Please report it."
    )
    return "our planner failed"
