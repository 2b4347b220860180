"""Fills a tensor piece by piece, each a strided copy by the pointwise kernels."""

from collections.abc import Sequence
from typing import NamedTuple

from triton_ops.iterator import Ints, Layout
from triton_ops.kernels import pointwise_plan
from triton_ops.kernels.launch import Stages, Stream
from triton_ops.kernels.program import copying

PIECES_PER_LAUNCH = 8


class Piece(NamedTuple):
    """A box of the target, and where it comes from. Starts are in elements."""

    shape: Ints
    target_start: int
    source: int
    strides: Ints  # in the source
    source_start: int = 0


def plan(target: Stream, sources: Sequence[Stream], pieces: Sequence[Piece]) -> Stages:
    """The operands are the target and the sources.

    Like pieces share a launch. Where they interleave, they then fill each line while it is in the cache.
    """
    alike: dict[tuple[object, ...], list[Piece]] = {}
    for piece in pieces:
        if 0 not in piece.shape:
            alike.setdefault((piece.shape, piece.strides, sources[piece.source].dtype), []).append(piece)
    steps = []
    for group in alike.values():
        for first in range(0, len(group), PIECES_PER_LAUNCH):
            batch = group[first : first + PIECES_PER_LAUNCH]
            streams = [
                target._replace(layout=Layout(piece.shape, target.layout.strides), start=piece.target_start)
                for piece in batch
            ]
            streams += [
                sources[piece.source]._replace(
                    layout=Layout(piece.shape, piece.strides), start=piece.source_start
                )
                for piece in batch
            ]
            launch = pointwise_plan.plan(copying(target.dtype, len(batch)), streams)
            steps.append((launch, (0,) * len(batch) + tuple(1 + piece.source for piece in batch)))
    return Stages(tuple(steps), (), " + ".join(sorted({launch.path for launch, _ in steps})))
