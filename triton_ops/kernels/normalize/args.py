"""What the planner tells the kernel.

`operands` holds the pointers in the order of `Roles`, and then any workspace.
"""

from typing import Any, NamedTuple

from triton_ops.kernels.common.axis import Axis


class Roles(NamedTuple):
    """How many operands there are of each kind, in their order. All of it is known at compile time."""

    result: Any  # outputs with an element for each of the tile's
    stats: Any  # outputs with an element for each lane
    weight_sum: Any  # sums over the elements that share a weight
    bias_sum: Any
    streamed: Any  # inputs with an element for each of the tile's
    given: Any  # inputs with an element for each lane
    weight: Any  # with any strides
    bias: Any


class Config(NamedTuple):
    """All of it is known at compile time."""

    wide: Any  # the type of the arithmetic
    reads_as: Any  # for each streamed input, a type that applies to it first
    half_result: Any  # the result is a half
    options: Any  # the normalizer's own
    prepare: Any  # its function of that name, or None
    padding: Any  # what the first streamed input reads as outside the tensor. The others read as 0
    may_overflow: Any  # an input may reach so far that its sums or squares leave the range of `wide`


class Rules(NamedTuple):
    """A normalizer's functions. Those that it lacks are None."""

    summarize: Any
    merge: Any
    emit: Any
    weigh: Any
    fits: Any
    second_tile: Any  # None in the first try


class Tile(NamedTuple):
    """All of it is known at compile time."""

    width: Any
    length: Any
    span: Any  # a lane's threads together take this many neighbours at once
    run: Any  # the line's size is a multiple of it
    column_major: Any  # for each operand: neighbouring threads take neighbouring lanes
    vectors: Any  # for each operand: this many neighbours in an access are an aligned vector
    plane: Any  # aligned runs of this many positions share a weight. 0 where all lanes share theirs instead
    walked: Any
    slots: Any  # for chunks on the workspace, so that each thread has one. 0 for a line that is not split
    late: Any  # so many of the last streamed inputs are read only once the state is known
    spin_limit: Any  # how often to look at the workspace before helping out


class Args(NamedTuple):
    lanes: Axis
    line: Axis
    tile: Tile
    roles: Roles
    config: Config
    chains: Any  # with sums over the lanes, each takes every so-many-th group of lanes
    chunks: Any
    chunk_length: Any  # the length of a chunk
    ahead: Any  # a program of a split line prefetches its chunk of the lanes so much further on
    number_bits: Any  # of the normalizer's number
    index_type: Any  # last: without a constant here, Triton 3.6 loses the nested ones in a loop
