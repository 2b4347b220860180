"""How an op states which of aten's ops it can stand in for, under routing and in the gate."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

Named = dict[str, Any]
Adapter = Callable[[Named], Named | str]
"""From aten's arguments to ours, or to the reason why we have no such call."""

Results = Sequence[int | torch.dtype | None]
"""aten's results: each is one of our op's outputs, an empty tensor of some dtype, or None."""

MIXED_TYPES = "types that eager mixes in its own way"


def unchanged(named: Named) -> Named:
    return named


@dataclass(frozen=True)
class Aten:
    """One name in aten, with all of its overloads and in-place forms that fit."""

    name: str
    adapt: Adapter = unchanged
    """Unchanged, an overload fits if its arguments have our names."""
    runs: str = ""
    """Another op of ours that does the work, as for aten's backward ops."""
    results: Results = ()
    """Where they are not just our op's outputs."""
    passes: Mapping[str, str] = field(default_factory=dict)
    """Our name -> aten's, for the numbers that `adapt` hands on unread. One plan serves all their values."""
    from_above: bool = False
    """For a composite whose own steps waste time: calls that record no gradient are routed before them."""
    recorded: Callable[..., torch.Tensor | None] | None = None
    """With `from_above`, it takes the others too, by our op and its derivative. None leaves a call to aten.

    It gets the operands by position, and the params by keyword. `adapt` may then ask whether autocast is on.
    """
    calls: str = ""
    """The aten op to which it hands the work. Routing both would double the cost, unless `from_above`."""
    wrappers: tuple[str, ...] = ()
    """The overloads that only call another overload, where they have no kernel of their own for CUDA."""
    wraps_numbers: bool = True
    """Whether the overloads that take a number are among those."""
    without: str = ""
    """An argument that our op lacks. The overloads that have it are left alone."""
    aliases: tuple[str, ...] = ()
    """Further names by which `enable` takes it."""
    left_to_aten: Callable[..., str | None] | None = None
    """From our op's arguments: why a call is not routed, as aten may raise or warn where we would not."""
