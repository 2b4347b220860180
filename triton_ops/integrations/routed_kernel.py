"""The kernel that stands in for one of aten's, and picks ours or aten's for each call."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from triton_ops import _compat, flags, ledger
from triton_ops.integrations import gains
from triton_ops.integrations.twins import Twin
from triton_ops.integrations.wrapped_numbers import call_with_numbers
from triton_ops.iterator import CACHED_PLANS
from triton_ops.library.execute import execute
from triton_ops.library.op import Values
from triton_ops.library.overload import Overload

Kernel = Callable[..., Any]

_NUMBERS = (bool, int, float, complex)
_TAKE_VALUES_AS_THEY_ARE = ("_copy", "_fill", "masked_fill")


def label(twin: Twin) -> str:
    """In the report, as "aten.mul_"."""
    return str(twin.aten).rpartition(".")[0]


def aten_kernel(twin: Twin, key: str) -> Kernel:
    """aten's own, to be taken before ours is registered. It takes numbers where tensors are declared."""
    kernel = _compat.kernel_of(twin.aten, key)
    places = [place for place, each in enumerate(_compat.arguments_of(twin.aten)) if each.type == "Tensor"]
    if len(places) < 2:
        return kernel
    promotes = twin.op.name not in _TAKE_VALUES_AS_THEY_ARE

    def call(*args: Any, **kwargs: Any) -> Any:
        for place in places:
            if type(args[place]) in _NUMBERS:
                return call_with_numbers(kernel, places, promotes, args, kwargs)
        return kernel(*args, **kwargs)

    call.plain = kernel  # type: ignore[attr-defined]
    return call


@functools.lru_cache(maxsize=CACHED_PLANS)
def _under_label(overload: Overload, name: str) -> Overload:
    relabelled = copy.copy(overload)
    relabelled.name, relabelled.counts_versions = name, False
    return relabelled


def why_not_ours(twin: Twin, everything: bool, args: Values, kwargs: dict[str, Any]) -> str | None:
    """It depends only on what `_signature` holds."""
    try:
        if isinstance(bound := twin.translate(args, kwargs), str):
            return bound
        overload, values, outs = bound
        if why := overload.op.unsupported(values, outs):
            return why
        overload.describe(values, outs)
        return overload.op.declines(values) or (
            None if everything else gains.why_not_faster_than_eager(bound)
        )
    except (RuntimeError, IndexError, ValueError, TypeError):
        return "our checks refuse it"


def _signature(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype, value.get_device(), _compat.has_hidden_meaning(value)
    if type(value) in (list, tuple):
        return tuple(map(_signature, value))
    return type(value) if type(value) in (float, complex) else (value, type(value))


def _deciding(twin: Twin, everything: bool, in_aten: Kernel) -> Kernel:
    name = label(twin)
    verdicts: dict[Any, ledger.Tally | None] = {}
    switched_off = ledger.tally(name, "aten", "use_stride_compute_kernel is off")

    def verdict(args: Values, kwargs: dict[str, Any]) -> ledger.Tally | None:
        """The count of the reason for aten, if there is one."""
        key = _signature(args), _signature(tuple(kwargs.items())) if kwargs else (), _compat.deterministic()
        if (found := verdicts.get(key, switched_off)) is switched_off:
            tensors = [x for x in _compat.tree_leaves(args) if isinstance(x, Tensor)]
            hidden = any(map(_compat.has_hidden_meaning, tensors))
            why = "a lazy or named tensor" if hidden else why_not_ours(twin, everything, args, kwargs)
            if len(verdicts) >= CACHED_PLANS:
                verdicts.clear()
            found = verdicts[key] = ledger.tally(name, "aten", why) if why else None
        return found

    def kernel(*args: Any, **kwargs: Any) -> Any:
        if _compat.INTERPRETING and getattr(_compat.in_interpreter, "now", False):
            return in_aten(*args, **kwargs)
        reason = verdict(args, kwargs) if flags.use_stride_compute_kernel else switched_off
        if reason is None:
            try:
                bound = twin.translate(args, kwargs)
                if not isinstance(bound, str):
                    return twin.as_atens(bound, execute(_under_label(bound[0], name), *bound[1:]))
            except torch.OutOfMemoryError:
                raise
            except (RuntimeError, IndexError, ValueError) as error:
                # Nothing is written yet. aten raises its own error, or allows it, as with some overlaps.
                bound = "ours raised: " + str(error).partition("\n")[0].partition("=")[0][:100]
            reason = ledger.tally(name, "aten", bound)
        reason.calls += 1
        return in_aten(*args, **kwargs)

    return _compat.hide_from_dynamo(kernel)


def routed_kernel(twin: Twin, key: str, everything: bool) -> Kernel:
    """Most calls of a launch-bound model are small, so those take the shortest way back."""
    in_aten = aten_kernel(twin, key)
    decide = _deciding(twin, everything, in_aten)
    if everything:
        return decide
    plain, least = getattr(in_aten, "plain", in_aten), gains.least_operand(twin.op)
    small = ledger.tally(label(twin), "aten", gains.TOO_SMALL)
    kinds = [each.type for each in _compat.arguments_of(twin.aten)]

    def of_one(x: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        if x.numel() < least:
            small.calls += 1
            return plain(x, *args, **kwargs)
        return decide(x, *args, **kwargs)

    def of_two(x: Any, y: Any, /, *args: Any, **kwargs: Any) -> Any:
        try:
            if x.numel() >= least or y.numel() >= least:
                way = decide
            else:
                way, small.calls = plain, small.calls + 1
        except AttributeError:  # a number
            way = of_any
        return way(x, y, *args, **kwargs)

    def of_any(*args: Any, **kwargs: Any) -> Any:
        for x in args[0] if type(args[0]) is list else args:
            if isinstance(x, Tensor) and x.numel() >= least:
                return decide(*args, **kwargs)
        small.calls += 1
        return in_aten(*args, **kwargs)

    count = sum("Tensor" in kind for kind in kinds)
    chosen = of_one if count == 1 and kinds[0] == "Tensor" else of_any
    for each in (of_one, of_two, of_any):
        _compat.hide_from_dynamo(each)
    return of_two if count == 2 and kinds[:2] == ["Tensor"] * 2 else chosen
