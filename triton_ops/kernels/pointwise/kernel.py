"""The pointwise kernels. `plan.py` chooses among them and makes their arguments.

`operands` holds a pointer for each output, then a pointer or a number's word for each input.
"""

from typing import Any, NamedTuple

import triton.language as tl

from triton_ops._compat.language import jit
from triton_ops.kernels.common.axis import Axis, offsets
from triton_ops.kernels.common.blocks import Blocks, masked_indices
from triton_ops.kernels.common.conversion import convert, from_bits
from triton_ops.kernels.common.interleave import regroup
from triton_ops.kernels.pointwise.expression import Expression, check, run
from triton_ops.runtime.grid import program_id


class Access(NamedTuple):
    """How to get at each operand."""

    words: Any  # None for a pointer, or the type that a number's word holds
    starts: Any  # None, or how many elements after its pointer the first element is


@jit
def _opened(operands: tl.tuple, access: Access) -> tl.tuple:
    """A number for each word, and a pointer to the first element for each tensor."""
    opened: tl.tuple = ()
    for i in tl.static_range(len(operands)):
        if access.words[i] is not None:
            opened += (from_bits(operands[i], access.words[i]),)
        elif access.starts[i] is not None:
            opened += (operands[i] + access.starts[i],)
        else:
            opened += (operands[i],)
    return opened


@jit
def _read(operand: tl.tensor, at: tl.tensor, mask: tl.tensor) -> tl.tensor:
    if operand.dtype.is_ptr():
        return tl.load(operand + at, mask)
    else:
        return operand


@jit
def _write(base: tl.tensor, at: tl.tensor, result: tl.tensor, mask: tl.tensor) -> None:
    tl.store(base + at, convert(result, base.dtype.element_ty), mask)


@jit
def _flat_block(
    operands: tl.tuple, expression: Expression, index: tl.tensor, mask: tl.tensor, axis: Axis
) -> None:
    at = offsets(index, axis)
    inputs: tl.tuple = ()
    for i in tl.static_range(len(expression.results), len(operands)):
        inputs += (_read(operands[i], at[i], mask),)
    results = run(expression, inputs, index.shape)
    for k in tl.static_range(len(results)):
        _write(operands[k], at[k], results[k], mask)
    check(expression, inputs, mask)


@jit
def flat_kernel(
    given: tl.tuple,
    expression: Expression,
    access: Access,
    index_type: tl.constexpr,
    axis: Axis,
    blocks: Blocks,
) -> None:
    """Walks the first output in memory order. With unit strides throughout, this is the dense path."""
    operands = _opened(given, access)
    if program_id() < axis.size // blocks.whole:
        start = program_id().to(index_type) * blocks.whole
        _flat_block(operands, expression, start + tl.arange(0, blocks.whole), None, axis)
    else:
        index = masked_indices(axis.size, blocks, index_type)
        _flat_block(operands, expression, index, index < axis.size, axis)


@jit
def _ravel(tile: tl.tensor, vectorised: tl.constexpr) -> tl.tensor:
    """Makes neighbouring threads run along the last dim, where Triton cannot tell that they should."""
    if vectorised:
        return tile
    else:
        return tl.reshape(tile, (tile.numel,))


@jit
def _load_tile(base: tl.tensor, at: tl.tensor, mask: tl.tensor, vectorised: tl.constexpr) -> tl.tensor:
    padding: tl.constexpr = 1 if base.dtype.element_ty == tl.float64 else None  # a 0 is slow to divide
    return tl.reshape(tl.load(base + _ravel(at, vectorised), _ravel(mask, vectorised), padding), at.shape)


@jit
def tiled_kernel(
    given: tl.tuple,
    expression: Expression,
    access: Access,
    index_type: tl.constexpr,
    columns: Axis,
    rows: Axis,
    batch: Axis,
    reads: tl.tuple,
    anchor: tl.constexpr,
    vectorised: tl.tuple,
    height: tl.constexpr,
    width: tl.constexpr,
    downwards: tl.constexpr,
) -> None:
    """The first output is fastest along `columns`. `reads` says how each input is read.

    As a "tile", as a "transposed" tile, or as one "row" or "column" that is the same throughout.
    Outputs and numbers are "not". `anchor` is an input that is read as a tile, or None.
    """
    operands = _opened(given, access)
    column_major = ((columns.size.to(index_type) + width - 1) // width).to(tl.int32)
    down = ((rows.size.to(index_type) + height - 1) // height).to(tl.int32)
    turn = program_id()
    if downwards:
        tile_row, tile_column = turn % down, turn // down % column_major
    else:
        tile_row, tile_column = turn // column_major % down, turn % column_major
    column = tile_column.to(index_type) * width + tl.arange(0, width)
    row = tile_row.to(index_type) * height + tl.arange(0, height)
    at_column, at_row = offsets(column, columns), offsets(row, rows)
    at_batch = offsets((turn // (column_major * down)).to(index_type), batch)
    in_columns, in_rows = column < columns.size, row < rows.size
    mask = in_rows[:, None] & in_columns[None, :]

    # Where two layouts meet, Triton keeps that of the later load, and converts each value that arrives in
    # the other. So the transposed inputs come first, and meet a plain tile before anything else uses them.
    turned: tl.tuple = ()
    for i in tl.static_range(len(operands)):
        if reads[i] == "transposed":
            at = at_batch[i] + at_column[i][:, None] + at_row[i][None, :]
            inside = in_columns[:, None] & in_rows[None, :]
            turned += (tl.trans(_load_tile(operands[i], at, inside, vectorised[i])),)
        else:
            turned += (operands[i],)
    loaded: tl.tuple = ()
    for i in tl.static_range(len(operands)):
        if reads[i] == "row":
            tile = tl.broadcast_to(
                tl.load(operands[i] + (at_batch[i] + at_column[i]), in_columns)[None, :], mask.shape
            )
        elif reads[i] == "column":
            tile = tl.broadcast_to(
                tl.load(operands[i] + (at_batch[i] + at_row[i]), in_rows)[:, None], mask.shape
            )
        elif reads[i] == "tile":
            tile = _load_tile(
                operands[i], at_batch[i] + at_row[i][:, None] + at_column[i][None, :], mask, vectorised[i]
            )
        else:
            tile = turned[i]
        loaded += (tile,)
    inputs: tl.tuple = ()
    for i in tl.static_range(len(expression.results), len(operands)):
        tile = loaded[i]
        if reads[i] == "transposed" and anchor is not None:
            tile = tl.where(columns.size > 0, tile, convert(loaded[anchor], tile.dtype))
        inputs += (tile,)
    results = run(expression, inputs, mask.shape)
    for k in tl.static_range(len(results)):
        at = _ravel(at_batch[k] + at_row[k][:, None] + at_column[k][None, :], vectorised[k])
        _write(operands[k], at, _ravel(results[k], vectorised[k]), _ravel(mask, vectorised[k]))
    check(expression, inputs, mask)


@jit
def narrow_kernel(
    given: tl.tuple,
    expression: Expression,
    access: Access,
    index_type: tl.constexpr,
    pixels: Axis,
    steps: tl.tuple,
    packed: tl.tuple,
    channels: tl.constexpr,
    vector: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """For a few channels that are `packed` pixel by pixel in some operands and not in others.

    A thread takes `channels` vectors of each operand, `steps` apart. The outputs are all alike in that.
    """
    operands = _opened(given, access)
    index = program_id().to(index_type) * block + tl.arange(0, block)
    mask = index < pixels.size
    at = offsets(index, pixels)
    loaded: tl.tuple = ()
    for i in tl.static_range(len(expression.results), len(operands)):
        blocks = ()  # type: tl.tuple
        for c in tl.static_range(channels):
            blocks += (_read(operands[i], at[i] + c * steps[i].to(index_type), mask),)
        if packed[i] != packed[0] and access.words[i] is None:
            blocks = regroup(blocks, vector, packed[0])
        loaded += (blocks,)
    for c in tl.static_range(channels):
        inputs = ()  # type: tl.tuple
        for i in tl.static_range(len(loaded)):
            inputs += (loaded[i][c],)
        results = run(expression, inputs, index.shape)
        for k in tl.static_range(len(results)):
            _write(operands[k], at[k] + c * steps[k].to(index_type), results[k], mask)
        check(expression, inputs, mask)
