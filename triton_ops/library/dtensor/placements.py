"""Where the DTensors of a call must be for each rank to run it on its shards. Imported on first use."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from triton_ops._compat.compiler import known_true
from triton_ops._compat.distributed import implicit_replication, replicates_implicitly
from triton_ops.library.derivatives import Saved, Tensors
from triton_ops.library.dtensor.rule import Labels, ShardingRule
from triton_ops.library.op import Outs, Values
from triton_ops.library.overloads import Overload

Placements = tuple[Placement, ...]


def sharded_dim(placement: Placement) -> int | None:
    return getattr(placement, "dim", None)  # FSDP's strided shards are no `Shard` in every version


def _at(placement: Any, dim: int) -> Placement:
    return (
        Shard(dim) if type(placement) is Shard else type(placement)(dim, split_factor=placement.split_factor)
    )


def moved(x: DTensor, placements: Sequence[Placement]) -> DTensor:
    if x.placements == tuple(placements):
        return x
    source: Any = x if torch.is_grad_enabled() else x.detach()  # 2.11 would fail to detach the result
    return source.redistribute(placements=placements)


def _common_mesh(name: str, values: Values, outs: Outs) -> DeviceMesh:
    mesh, *others = (x.device_mesh for x in values + outs if isinstance(x, DTensor))
    if any(other != mesh for other in others):
        raise RuntimeError(f"triton_ops.{name}: expected all DTensors to be on one device mesh")
    plain = [x for x in values if isinstance(x, Tensor) and not isinstance(x, DTensor) and x.ndim]
    if (plain and not replicates_implicitly()) or not all(isinstance(x, DTensor) for x in outs):
        raise RuntimeError(
            f"triton_ops.{name}: got mixed torch.Tensor and DTensor. Convert all tensors to DTensor first."
        )
    return mesh


class Sharding:
    """On each dim of the mesh, a call is split along one dim of its rule, or exchanges, or is replicated."""

    def __init__(self, overload: Overload, values: Values, outs: Outs, rule: ShardingRule) -> None:
        self.rule, self.mesh = rule, _common_mesh(overload.name, values, outs)
        self._names = overload.op.operands
        tensors = {k: x for k, x in enumerate(values) if isinstance(x, Tensor)}
        self._labels = {k: rule.operand_labels(k, x.shape) for k, x in tensors.items()}
        self._dims = {k: rule.operand_dims(k, x.shape) for k, x in tensors.items()}
        self.given: dict[int, Placements] = {
            k: x.placements for k, x in tensors.items() if isinstance(x, DTensor)
        }
        is_empty = list(tensors) == [0] and any(known_true(size == 0) for size in tensors[0].shape)
        self._empty_shape, self._arguments = tensors[0].shape if is_empty else None, len(values)
        self._splits = list(map(self._split_on, range(self.mesh.ndim)))
        self.exchanging = [m for m, split in enumerate(self._splits) if not split and self._exchanges_on(m)]

    def _shards_on(self, m: int) -> list[tuple[int, Placement, int]]:
        found = ((k, given[m], sharded_dim(given[m])) for k, given in self.given.items())
        return [(k, placement, dim) for k, placement, dim in found if dim is not None]

    def _split_on(self, m: int) -> tuple[int, Placement] | None:
        """The operand that is broadcast least stays where it is."""
        for k, placement, dim in sorted(self._shards_on(m), key=lambda x: -self._spanned(x[0])):
            if (label := self._labels[k][dim]) is not None:
                return label, placement
        return None

    def _spanned(self, operand: int) -> int:
        return sum(label is not None for label in self._labels[operand])

    def _exchanges_on(self, m: int) -> bool:
        in_order = all(
            type(each) is Shard for n in range(self.mesh.ndim) for _, each, _ in self._shards_on(n)
        )
        sharded = [k for k, *_ in self._shards_on(m)]
        return bool(self.rule.exchange and sharded) and (
            not self.rule.needs_order or (in_order and 0 in sharded)
        )

    def _as_the_first(self, m: int, dims: Labels) -> Placement:
        """For a rule that `needs_order`."""
        along = self._dims[0][sharded_dim(self.given[0][m]) or 0]
        return Shard(dims.index(along)) if along in dims else Replicate()

    def _following(self, labels: Labels, otherwise: Placement) -> list[Placement]:
        return [
            Replicate()
            if not split
            else _at(split[1], labels.index(split[0]))
            if split[0] in labels
            else otherwise
            for split in self._splits
        ]

    def of_operand(self, position: int) -> Placements:
        placements = self._following(self._labels[position], Replicate())
        for m in self.exchanging:
            if self.rule.needs_order:
                placements[m] = self._as_the_first(m, self._dims[position])
            elif position in self.given and sharded_dim(self.given[position][m]) is not None:
                placements[m] = self.given[position][m]
        return tuple(placements)

    def of_gradient(self, position: int) -> Placements:
        return tuple(self._following(self._labels[position], Partial()))

    def of_output(self, position: int, rank: int) -> Placements:
        placements = self._following(self.rule.output_labels(position, rank), Partial())
        for m in self.exchanging if self.rule.needs_order else ():
            placements[m] = self._as_the_first(m, self.rule.output_dims(position, rank))
        return tuple(placements)

    def global_shape(self, position: int, local: Tensor) -> Sequence[int]:
        labels = self.rule.output_labels(position, local.ndim)
        return [size if dim is None else self.rule.shape[dim] for size, dim in zip(local.shape, labels)]

    def backward(
        self, formulas: Callable[[Tensors, Saved], Tensors], gradients: Tensors, saved: Saved
    ) -> Tensors:
        """The formulas reshape the dims that an op works along, which they must find as the op did."""
        if self._empty_shape is not None:  # a view of an empty DTensor may never return
            zeros = next(g for g in gradients if g is not None).new_zeros(self._empty_shape)
            return [self._outgoing(0, zeros), *[None] * (self._arguments - 1)]
        operands = {
            name: torch.ops.triton_ops.clone.default(moved(x, placements))  # a gathered shard may have gaps
            for k, name in enumerate(self._names)
            if isinstance(x := saved.get(name), DTensor)
            and x.placements != (placements := self.of_operand(k))
        }
        with implicit_replication():  # for the constants that they make
            results = formulas([self._incoming(k, g) for k, g in enumerate(gradients)], {**saved, **operands})
        return [self._outgoing(k, g) for k, g in enumerate(results)]

    def _incoming(self, position: int, g: Tensor | None) -> Tensor | None:
        if not isinstance(g, DTensor):
            return g
        labels = self.rule.output_labels(position, g.ndim)

        def placed(own: Placement, outputs: Placement) -> Placement:
            dim = sharded_dim(own)
            may_stay = own.is_partial() if dim is None else labels[dim] is not None
            return outputs if sharded_dim(outputs) is not None else own if may_stay else Replicate()

        return moved(g, list(map(placed, g.placements, self.of_output(position, g.ndim))))

    def _outgoing(self, position: int, g: Tensor | None) -> Tensor | None:
        """Each rank keeps no more of a replicated gradient than it had of the operand."""
        if not isinstance(g, DTensor):
            return g
        if position not in self.given:
            return g.full_tensor()
        pairs = zip(g.placements, self.given[position])
        return moved(g, [its if own.is_replicate() and not its.is_partial() else own for own, its in pairs])
