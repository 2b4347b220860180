"""What the name in a recorded call stands for in this torch: an op, a view, a user's op, or a mistake."""

import difflib
import functools
from typing import Any

import torch

from triton_ops._compat.dispatcher import dispatched_names, is_composite
from triton_ops.testing.recorded.calls import Call, printable, typed_arguments

# Importing torch and us defines all of these. Other namespaces grow as a program imports its modules.
_COMPLETE = ("aten", "prims", "c10d", "profiler", "quantized", "triton_ops")
_UNDECLARED_VIEWS = (
    "aten._unsafe_view.default",
    "aten.unsafe_split.Tensor",
    "aten.unsafe_split_with_sizes.default",
)
_LONGEST_NAME = 200


@functools.cache
def _overloads() -> dict[str, list[str]]:
    """Their full names, by "namespace.name"."""
    found: dict[str, list[str]] = {}
    for qualified in sorted(dispatched_names()):
        packet, _, overload = qualified.partition(".")
        if packet.partition("::")[0] in _COMPLETE:
            packet = packet.replace("::", ".")
            found.setdefault(packet, []).append(f"{packet}.{overload or 'default'}")
    return found


def _find(name: str) -> Any:
    if name not in _overloads().get(name.rpartition(".")[0], ()):
        return None
    return functools.reduce(getattr, name.split("."), torch.ops)


def is_view(name: str) -> bool:
    """Whether it never moves data. Those such as `reshape`, which may, are composite."""
    if (op := _find(name)) is None or is_composite(op):
        return False
    in_place = torch.Tag.inplace_view in op.tags and "resize" not in name
    return op.is_view or in_place or name in _UNDECLARED_VIEWS


def _likeness(a: str, b: str) -> float:
    return difflib.SequenceMatcher(None, a.lower(), b.lower()).ratio()


def _takes(name: str, call: Call) -> bool:
    try:
        typed_arguments(call, _find(name))
    except ValueError:
        return False
    return True


@functools.cache
def _nearest_packets(namespace: str, name: str) -> list[str]:
    names = [packet.partition(".")[2] for packet in _overloads() if packet.startswith(f"{namespace}.")]
    close = difflib.get_close_matches(name.lower(), names, n=5, cutoff=0)
    best = max(_likeness(name, each) for each in close)
    return [f"{namespace}.{each}" for each in close if _likeness(name, each) == best]


def _mistyped_namespace(first: str, rest: list[str]) -> str | None:
    """One that differs by about a letter, and has this very overload."""
    alike = (x for x in _COMPLETE if abs(len(x) - len(first)) <= 1 and _likeness(first, x) >= 0.75)
    return next((x for x in alike if _find(".".join([x, *rest])) is not None), None)


def _meant(name: str) -> tuple[str, str, str] | None:
    """The namespace, name and overload that it was meant to have. None if it may be a user's op."""
    first, *rest = name[:_LONGEST_NAME].split(".")
    if first.lower() in _COMPLETE:
        namespace = first.lower()
    elif first == "torch" or _likeness(first, "aten") > 0.85:
        namespace = "aten"
    elif mistyped := _mistyped_namespace(first, rest):
        namespace = mistyped
    elif len(rest) != 2 or (rest[1] == "default" and _find(f"aten.{first}.{rest[0]}")):
        namespace, rest = "aten", [first, *rest]  # it has no namespace
    else:
        return None
    if not any(packet.startswith(f"{namespace}.") for packet in _overloads()):
        return None  # such as c10d, in a build without it
    op, overload, *_ = *rest, "", ""
    return namespace, op, overload


def mistake_in(call: Call) -> str | None:
    """Why its op cannot exist here, whatever is imported, and which is the nearest that does."""
    if _find(call.op) is not None or not (meant := _meant(call.op)):
        return None
    namespace, name, overload = meant

    def nearness(candidate: str) -> tuple[bool, bool, float]:
        likeness = _likeness(overload, candidate.rpartition(".")[2])
        return likeness == 1, _takes(candidate, call), likeness

    nearest = max((x for each in _nearest_packets(namespace, name) for x in _overloads()[each]), key=nearness)
    owner = "triton_ops" if namespace == "triton_ops" else f"torch {torch.__version__}"
    return f"{owner} has no op {printable(call.op, _LONGEST_NAME)}; the nearest is {nearest}"
