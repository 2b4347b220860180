"""The pointwise kernels. `pointwise_plan` chooses among them and makes their arguments.

`operands` holds the output's pointer, then a pointer or a number's word for each input.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from triton_ops.kernels.axis import Axis, offsets
from triton_ops.kernels.interleave import regroup
from triton_ops.kernels.numerics import convert, from_word


class Recipe(NamedTuple):
    """What surrounds the scalar function. All of it is known at compile time."""

    words: Any  # for each operand: None for a pointer, or the type that a number's word holds
    types: Any  # the result's type, then the type in which the function takes each input
    options: Any  # passed after the inputs


@triton.jit
def _read(operand: tl.tensor, word: tl.constexpr, at: tl.tensor, mask: tl.tensor) -> tl.tensor:
    if word is None:
        return tl.load(operand + at, mask)
    else:
        return tl.broadcast_to(from_word(operand, word), at.shape)


@triton.jit
def _compute(operands: tl.tuple, inputs: tl.tuple, function: tl.constexpr, recipe: Recipe) -> tl.tensor:
    arguments: tl.tuple = ()
    for i in tl.static_range(len(inputs)):
        arguments += (convert(inputs[i], recipe.types[i + 1]),)
    result = convert(function(*arguments, *recipe.options), recipe.types[0])
    return convert(result, operands[0].dtype.element_ty)


@triton.jit
def _flat_block(
    operands: tl.tuple, index: tl.tensor, mask: tl.tensor, axis: Axis, function: tl.constexpr, recipe: Recipe
) -> None:
    at = offsets(index, axis)
    inputs: tl.tuple = ()
    for i in tl.static_range(1, len(operands)):
        inputs += (_read(operands[i], recipe.words[i], at[i], mask),)
    tl.store(operands[0] + at[0], _compute(operands, inputs, function, recipe), mask)


@triton.jit
def flat_kernel(
    operands: tl.tuple,
    function: tl.constexpr,
    recipe: Recipe,
    index_type: tl.constexpr,
    axis: Axis,
    block: tl.constexpr,
) -> None:
    """Walks the output in memory order. With unit strides throughout, this is the dense path."""
    start = tl.program_id(0).to(index_type) * block
    index = start + tl.arange(0, block)
    # A mask would split vectors unless the size were known to be a multiple of their width.
    if start + block <= axis.size:
        _flat_block(operands, index, None, axis, function, recipe)
    else:
        _flat_block(operands, index, index < axis.size, axis, function, recipe)


@triton.jit
def _ravel(tile: tl.tensor, vectorised: tl.constexpr) -> tl.tensor:
    """Makes neighbouring threads run along the last dim, where Triton cannot tell that they should."""
    if vectorised:
        return tile
    else:
        return tl.reshape(tile, (tile.numel,))


@triton.jit
def _load_tile(base: tl.tensor, at: tl.tensor, mask: tl.tensor, vectorised: tl.constexpr) -> tl.tensor:
    return tl.reshape(tl.load(base + _ravel(at, vectorised), _ravel(mask, vectorised)), at.shape)


@triton.jit
def tiled_kernel(
    operands: tl.tuple,
    function: tl.constexpr,
    recipe: Recipe,
    index_type: tl.constexpr,
    columns: Axis,
    rows: Axis,
    batch: Axis,
    reads: tl.tuple,
    vectorised: tl.tuple,
    height: tl.constexpr,
    width: tl.constexpr,
    downwards: tl.constexpr,
) -> None:
    """The output is fastest along `columns`. `reads` says how each input is read.

    As a "tile", as a "transposed" tile, or as one "row" or "column" that is the same throughout.
    """
    across = ((columns.size.to(index_type) + width - 1) // width).to(tl.int32)
    down = ((rows.size.to(index_type) + height - 1) // height).to(tl.int32)
    program = tl.program_id(0)
    if downwards:
        tile_row, tile_column = program % down, program // down % across
    else:
        tile_row, tile_column = program // across % down, program % across
    column = tile_column.to(index_type) * width + tl.arange(0, width)
    row = tile_row.to(index_type) * height + tl.arange(0, height)
    at_column, at_row = offsets(column, columns), offsets(row, rows)
    at_batch = offsets((program // (across * down)).to(index_type), batch)
    in_columns, in_rows = column < columns.size, row < rows.size
    mask = in_rows[:, None] & in_columns[None, :]

    inputs: tl.tuple = ()
    for i in tl.static_range(1, len(operands)):
        if reads[i] == "row":
            tile = _read(operands[i], recipe.words[i], at_batch[i] + at_column[i], in_columns)[None, :]
        elif reads[i] == "column":
            tile = tl.load(operands[i] + (at_batch[i] + at_row[i]), in_rows)[:, None]
        elif reads[i] == "transposed":
            at = at_batch[i] + at_column[i][:, None] + at_row[i][None, :]
            tile = tl.trans(
                _load_tile(operands[i], at, in_columns[:, None] & in_rows[None, :], vectorised[i])
            )
        else:
            at = at_batch[i] + at_row[i][:, None] + at_column[i][None, :]
            tile = _load_tile(operands[i], at, mask, vectorised[i])
        inputs += (tl.broadcast_to(tile, mask.shape),)
    at = _ravel(at_batch[0] + at_row[0][:, None] + at_column[0][None, :], vectorised[0])
    result = _ravel(_compute(operands, inputs, function, recipe), vectorised[0])
    tl.store(operands[0] + at, result, _ravel(mask, vectorised[0]))


@triton.jit
def narrow_kernel(
    operands: tl.tuple,
    function: tl.constexpr,
    recipe: Recipe,
    index_type: tl.constexpr,
    pixels: Axis,
    steps: tl.tuple,
    packed: tl.tuple,
    channels: tl.constexpr,
    vector: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """For a few channels that are `packed` pixel by pixel in some operands and not in others.

    A thread takes `channels` vectors of each operand, `steps` apart.
    """
    index = tl.program_id(0).to(index_type) * block + tl.arange(0, block)
    mask = index < pixels.size
    at = offsets(index, pixels)
    loaded: tl.tuple = ()
    for i in tl.static_range(1, len(operands)):
        blocks = ()  # type: tl.tuple
        for k in tl.static_range(channels):
            blocks += (_read(operands[i], recipe.words[i], at[i] + k * steps[i].to(index_type), mask),)
        if packed[i] != packed[0]:
            blocks = regroup(blocks, vector, packed[0])
        loaded += (blocks,)
    for k in tl.static_range(channels):
        inputs = ()  # type: tl.tuple
        for i in tl.static_range(len(loaded)):
            inputs += (loaded[i][k],)
        result = _compute(operands, inputs, function, recipe)
        tl.store(operands[0] + (at[0] + k * steps[0].to(index_type)), result, mask)
