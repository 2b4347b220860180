"""What a family of ops says about running on shards."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple, Protocol

from torch import Tensor

Labels = Sequence[int | None]
"""For each dim of a tensor, the dim of the rule that it may be split with, if any."""


class ShardGroup(Protocol):
    """The ranks that hold the other shards of the dims that an op works along."""

    def total(self, part: Tensor) -> Tensor:
        """The sum of everyone's."""

    def stacked(self, part: Tensor) -> Tensor:
        """Everyone's, in the order of the shards."""

    def own(self, stack: Tensor) -> Tensor:
        """This rank's entry."""

    def start(self, size: int) -> int:
        """Of this rank's shard, in a dim of that size. For a rule that `needs_order`."""

    def speaks_for(self, operand: int) -> bool:
        """False if an earlier peer holds the same elements of it."""


class ShardingRule(NamedTuple):
    """A call's dims. Its operands line up with them from the right. With the default, nothing is split."""

    shape: Sequence[int] = ()
    along: Collection[int] = ()
    """Those that the op works along. It treats each position in the others on its own."""
    outputs: Sequence[Labels] = ()
    """Unless they line up too. One that lacks a dim is a sum over it."""
    apart: Collection[int] = ()
    """The operands that do not line up."""
    exchange: Callable[..., Any] | None = None
    """The result from `ShardGroup` and the arguments, where those are shards of the dims `along`."""
    needs_order: bool = False
    """Whether `exchange` takes each shard for one run of neighbours.

    All operands and outputs that have the dims `along` are then split on them as the first operand is.
    """
    unwanted: Collection[int] = ()
    """The outputs that are left empty. The library fills this in."""
    operands: Sequence[Labels] = ()
    """Unless they line up from the right."""

    def operand_dims(self, position: int, shape: Sequence[int]) -> Labels:
        """With those `along` too."""
        dims = (
            self.operands[position] if self.operands else range(len(self.shape) - len(shape), len(self.shape))
        )
        return [
            None if position in self.apart or dim is None or dim < 0 or size != self.shape[dim] else dim
            for dim, size in zip(dims, shape)
        ]

    def output_dims(self, position: int, rank: int) -> Labels:
        if position in self.unwanted:
            return [None]
        return self.outputs[position] if self.outputs else range(len(self.shape) - rank, len(self.shape))

    def operand_labels(self, position: int, shape: Sequence[int]) -> Labels:
        return self._labels(self.operand_dims(position, shape))

    def output_labels(self, position: int, rank: int) -> Labels:
        return self._labels(self.output_dims(position, rank))

    def _labels(self, dims: Labels) -> Labels:
        return [None if dim is None or dim < 0 or dim in self.along else dim for dim in dims]
