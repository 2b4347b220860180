"""Runs a call on DTensors, below autograd: each rank calls the op on its shards. Imported on first use."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from triton_ops import iterator
from triton_ops._compat.compiler import guard_global_shapes, key_trace_on
from triton_ops.iterator import Layout
from triton_ops.library.dtensor.placements import Placements, Sharding, moved
from triton_ops.library.op import DynamicShapeOp, Output, Outs, Values, contiguous_layout, layout_of
from triton_ops.library.overloads import Overload, as_result, as_tensors


def _on_meta(values: Values) -> Values:
    return tuple(
        torch.empty_strided(*layout_of(x), dtype=x.dtype, device="meta") if isinstance(x, Tensor) else x
        for x in values
    )


def plan(overload: Overload, values: Values, outs: Outs) -> tuple[Sharding, Sequence[Output]]:
    """It checks the whole call, so that all ranks raise alike. The outputs, if they are known beforehand."""
    op, whole, targets = overload.op, _on_meta(values), _on_meta(outs)
    outputs = () if op.unsupported(whole, targets) else overload.meta(whole, targets)
    rule = op.sharding_rule(whole)._replace(
        unwanted=[k for k, flag in enumerate(op.output_mask(whole) or ()) if not flag]
    )
    sharding = Sharding(overload, values, outs, rule if outputs else rule._replace(exchange=None))
    return sharding, () if isinstance(op, DynamicShapeOp) else outputs


@dataclass
class _ShardGroup:
    sharding: Sharding

    def _across(self, placement: Placement) -> list[Placement]:
        """Nothing moves on the other dims of the mesh, so they may pass for replicated."""
        dims = range(self.sharding.mesh.ndim)
        return [placement if m in self.sharding.exchanging else Replicate() for m in dims]

    def _whole(self, part: Tensor, placement: Placement) -> Tensor:
        return DTensor.from_local(part, self.sharding.mesh, self._across(placement)).full_tensor()

    def total(self, part: Tensor) -> Tensor:
        return self._whole(part, Partial())

    def stacked(self, part: Tensor) -> Tensor:
        return self._whole(part[None], Shard(0))

    def own(self, stack: Tensor) -> Tensor:
        mesh, index = self.sharding.mesh, 0
        for m in self.sharding.exchanging:
            index = index * mesh.size(m) + mesh.get_local_rank(m)
        return stack[index]

    def start(self, size: int) -> int:
        """Each dim of the mesh cuts the shard of the one before, as `torch.chunk` does."""
        mesh, start = self.sharding.mesh, 0
        for m in self.sharding.exchanging:
            length = -(-size // mesh.size(m))
            skipped = min(size, length * mesh.get_local_rank(m))
            start, size = start + skipped, min(length, size - skipped)
        return start

    def speaks_for(self, operand: int) -> bool:
        mesh, placements = self.sharding.mesh, self.sharding.of_operand(operand)
        return not any(
            placements[m].is_replicate() and mesh.get_local_rank(m) for m in self.sharding.exchanging
        )


def _shard_of(x: Any, position: int, sharding: Sharding) -> Any:
    if not isinstance(x, Tensor):
        return x
    if not isinstance(x, DTensor):
        recorded = x.requires_grad and torch.is_grad_enabled()
        if not (x.ndim or recorded):
            return x
        x = DTensor.from_local(x if recorded else x.detach(), sharding.mesh)
    return moved(x, sharding.of_operand(position)).to_local(grad_placements=sharding.of_gradient(position))


def _wrapped(local: Tensor, layout: Layout, placements: Placements, sharding: Sharding) -> DTensor:
    """A view of a DTensor is one of its shard, so both must have their dims in one order."""
    order = iterator.order_dims(layout.shape, [layout.strides])[::-1]
    if not local.permute(order).is_contiguous():
        local = local.permute(order).contiguous().movedim(tuple(range(local.ndim)), order)
    return DTensor.from_local(
        local, sharding.mesh, placements, shape=torch.Size(layout.shape), stride=layout.strides
    )


def _as_dtensors(result: Any, outputs: Sequence[Output], sharding: Sharding) -> list[DTensor]:
    def one(position: int, local: Tensor) -> DTensor:
        placements = sharding.of_output(position, local.ndim)
        if all(each.is_replicate() for each in placements):  # its size may depend on the data
            return DTensor.from_local(local, sharding.mesh, shape=local.shape, stride=local.stride())
        layout = (
            outputs[position].layout if outputs else contiguous_layout(sharding.global_shape(position, local))
        )
        return _wrapped(local, layout, placements, sharding)

    return [one(*each) for each in enumerate(as_tensors(result))]


def _write(name: str, out: DTensor, result: DTensor) -> None:
    """A target keeps its placements. Of partial sums, the first rank's takes the whole value."""
    partial = {m: each for m, each in enumerate(out.placements) if each.is_partial()}
    if set(partial.values()) - set(map(Partial, ("sum", "avg", "max", "min"))):
        raise NotImplementedError(f"triton_ops.{name}: cannot write into placements {out.placements}")
    local = moved(result, [Replicate() if each.is_partial() else each for each in out.placements]).to_local()
    is_rest = any(each == Partial() and out.device_mesh.get_local_rank(m) for m, each in partial.items())
    out.to_local().zero_() if is_rest else out.to_local().copy_(local)


def _write_back(overload: Overload, values: Values, shards: Values, sharding: Sharding) -> None:
    """The operands that are written on the side, where the call had to move them."""
    for at in (at for at in overload.op.written if isinstance(values[at], Tensor)):
        x, placements = values[at], sharding.of_operand(at)
        if placements != sharding.given.get(at, (Replicate(),) * sharding.mesh.ndim):
            written = _wrapped(shards[at], contiguous_layout(x.shape), placements, sharding)
            _write(overload.name, x, written) if isinstance(x, DTensor) else x.copy_(written.full_tensor())


def _check_shapes(name: str, outs: Outs, shapes: Sequence[Sequence[int]]) -> None:
    for out, shape in zip(outs, shapes):
        if tuple(out.shape) != tuple(shape):
            raise RuntimeError(
                f"triton_ops.{name}: the result has shape {list(shape)}, "
                f"and a DTensor of shape {list(out.shape)} cannot be resized"
            )


@torch.no_grad()
def run(overload: Overload, values: Values, outs: tuple[Any, ...]) -> Any:
    sharding, outputs = plan(overload, values, outs)
    _check_shapes(overload.name, outs, [output.layout.shape for output in outputs])
    place = sharding.mesh.get_coordinate()
    # A graph holds its rank's place and shard sizes, and ranks share the caches on disk.
    key_trace_on("triton_ops.rank", lambda: str(torch.distributed.get_rank()))
    guard_global_shapes()
    if place is None:
        if not outputs:
            raise NotImplementedError(
                f"triton_ops.{overload.name}: this rank is outside the mesh, and cannot know the result"
            )
        return as_result(outs or [_absent(output, k, sharding) for k, output in enumerate(outputs)])

    shards = tuple(_shard_of(x, k, sharding) for k, x in enumerate(values))
    in_step = all(out.placements == sharding.of_output(k, out.ndim) for k, out in enumerate(outs))
    if outs and outputs and in_step and not sharding.exchanging:
        overload.call(shards, tuple(out.to_local() for out in outs))
        return as_result(outs)

    shards = overload.op.values_for(shards, outs)
    if sharding.exchanging and (exchange := sharding.rule.exchange):
        operands, params = overload.op.split(shards)
        found = exchange(_ShardGroup(sharding), *operands, **params)
    else:
        found = overload.functional.call(shards)
    _write_back(overload, values, shards, sharding)
    results = _as_dtensors(found, outputs, sharding)
    _check_shapes(overload.name, outs, [result.shape for result in results])
    for out, result in zip(outs, results):
        _write(overload.name, out, result)
    return as_result(outs or results)


def record_on_shards(overload: Overload, values: Values) -> Any:
    """For a call that falls back: aten's derivatives may not work on DTensors, so they get the shards."""
    sharding, _ = plan(overload, values, ())
    shards = tuple(_shard_of(x, k, sharding) for k, x in enumerate(values))
    return as_result(_as_dtensors(overload.call(shards), (), sharding))


def _absent(output: Output, position: int, sharding: Sharding) -> DTensor:
    """What a rank outside the mesh holds."""
    (shape, strides), nothing = (
        output.layout,
        torch.empty(0, dtype=output.dtype, device=sharding.mesh.device_type),
    )
    placements = sharding.of_output(position, len(shape))
    return DTensor.from_local(nothing, sharding.mesh, placements, shape=torch.Size(shape), stride=strides)
