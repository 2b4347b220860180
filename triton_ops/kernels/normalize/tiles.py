"""Where a tile lies in each operand, and how it is read into a row for each lane."""

import triton.language as tl

from triton_ops._compat import language
from triton_ops._compat.language import jit
from triton_ops.kernels.common.axis import in_vectors, offsets
from triton_ops.kernels.common.conversion import convert, from_bits
from triton_ops.kernels.normalize.args import Args, Config, Tile


@jit
def number_of(args: Args) -> tl.tensor:
    return from_bits(args.number_bits, tl.float64).to(args.config.wide)


@jit
def access(base: tl.tensor, i: tl.constexpr, first_lane: tl.tensor, start: tl.tensor, args: Args) -> tl.tuple:
    """Pointers and a mask in operand i's own order. As in `reduce.kernel.place`, masks keep vectors whole."""
    width: tl.constexpr = args.tile.width
    index = tl.arange(0, width * args.tile.length)
    if args.tile.column_major[i]:
        vector: tl.constexpr = args.tile.vectors[i]
        lane, position = index % width, index // width
        mask = index // vector % (width // vector) < (args.lanes.size - first_lane) // vector
        mask &= position < args.line.size - start
    else:
        run: tl.constexpr = args.tile.run
        span: tl.constexpr = args.tile.span
        lane = index // span % width
        nth = index // (span * width) * (span // run) + index // run % (span // run)
        position = nth * run + index % run
        mask = (lane < args.lanes.size - first_lane) & (nth < (args.line.size - start) // run)
    base += offsets(first_lane + lane, args.lanes)[i]
    # Added apart, constant offsets go into the instructions. Others would take two registers each in a loop.
    if len(args.line.strides[i]) == 1 and not isinstance(args.line.strides[i][0], tl.tensor):
        base += offsets(start, args.line)[i]
        at = offsets(position.to(start.dtype), args.line)[i]
    else:
        at = offsets(start + position, args.line)[i]
    return in_vectors(base, at, args.tile.vectors[i]), mask


@jit
def _to_rows(flat: tl.tensor, column_major: tl.constexpr, tile: Tile) -> tl.tensor:
    if column_major:
        return tl.trans(tl.reshape(flat, (tile.length, tile.width)))
    else:
        steps = tl.reshape(flat, (tile.length // tile.span, tile.width, tile.span))
        return tl.reshape(tl.permute(steps, (1, 0, 2)), (tile.width, tile.length))


@jit
def from_rows(rows: tl.tensor, column_major: tl.constexpr, tile: Tile) -> tl.tensor:
    if column_major:
        ordered = tl.trans(rows)
    else:
        ordered = tl.permute(tl.reshape(rows, (tile.width, tile.length // tile.span, tile.span)), (1, 0, 2))
    return tl.reshape(ordered, (tile.width * tile.length,))


@jit
def load_tile(
    operands: tl.tuple, i: tl.constexpr, first_lane: tl.tensor, start: tl.tensor, args: Args
) -> tl.tensor:
    """A row for each lane."""
    pointers, mask = access(operands[i], i, first_lane, start, args)
    padding: tl.constexpr = args.config.padding if i == args.roles.result + args.roles.stats else 0
    if operands[i].dtype.element_ty.is_floating():
        flat = tl.load(pointers, mask, other=padding)
    else:
        flat = tl.where(mask, convert(tl.load(pointers, mask), args.config.reads_as[0]), padding)
    return _to_rows(flat, args.tile.column_major[i], args.tile)


@jit
def load_lanes(operands: tl.tuple, i: tl.constexpr, first_lane: tl.tensor, args: Args) -> tl.tensor:
    """An operand with one element for each lane, or a number."""
    lane = first_lane + tl.arange(0, args.tile.width)
    if operands[i].dtype.is_ptr():
        return tl.load(operands[i] + offsets(lane, args.lanes)[i], lane < args.lanes.size, other=0)
    else:
        return tl.broadcast_to(from_bits(operands[i], tl.float64), lane.shape)


@jit
def _load_planes(
    operands: tl.tuple, i: tl.constexpr, first_lane: tl.tensor, start: tl.tensor, args: Args
) -> tl.tensor:
    """A weight that is read once for each plane."""
    plane: tl.constexpr = min(args.tile.plane, args.tile.length)
    planes: tl.constexpr = args.tile.length // plane
    lane, position = first_lane + tl.arange(0, args.tile.width), start + tl.arange(0, planes) * plane
    at = offsets(lane, args.lanes)[i][:, None] + offsets(position, args.line, in_runs=False)[i][None, :]
    exists = (lane < args.lanes.size)[:, None] & (position < args.line.size)[None, :]
    weights = convert(tl.load(operands[i] + at, exists, 0), args.config.wide)
    if planes == 1:
        return weights
    else:
        spread = tl.broadcast_to(weights[:, :, None], (args.tile.width, planes, plane))
        return tl.reshape(spread, (args.tile.width, args.tile.length))


@jit
def _load_weight(
    operands: tl.tuple, i: tl.constexpr, first_lane: tl.tensor, start: tl.tensor, args: Args
) -> tl.tensor:
    """Or a bias. Only in vectors is it cheaper to read again for each lane than to hand round."""
    if args.tile.plane > 1:
        return _load_planes(operands, i, first_lane, start, args)
    elif args.tile.plane or args.tile.vectors[i] > 1 or args.tile.width == 1:
        return load_tile(operands, i, first_lane, start, args)
    else:
        position = start + tl.arange(0, args.tile.length)
        return tl.load(operands[i] + offsets(position, args.line)[i], position < args.line.size, 0)[None, :]


@jit
def load_block(operands: tl.tuple, first_lane: tl.tensor, start: tl.tensor, args: Args) -> tl.tuple:
    """The streamed and the given inputs. Several stay as they are stored, which takes fewer registers."""
    first: tl.constexpr = args.roles.result + args.roles.stats + args.roles.weight_sum + args.roles.bias_sum
    block: tl.tuple = ()
    for i in tl.static_range(first, first + args.roles.streamed):
        if i < first + args.roles.streamed - args.tile.late:
            block += (load_tile(operands, i, first_lane, start, args),)
        else:
            block += (tl.zeros((1, 1), operands[i].dtype.element_ty),)
    for i in tl.static_range(first + args.roles.streamed, first + args.roles.streamed + args.roles.given):
        block += (load_lanes(operands, i, first_lane, args),)
    return widened(block, args.config) if args.roles.streamed == 1 else block


@jit
def widened(block: tl.tuple, config: Config) -> tl.tuple:
    wide: tl.tuple = ()
    for k in tl.static_range(len(block)):
        wide += (convert(convert(block[k], config.reads_as[k]), config.wide),)
    return wide


@jit
def prefetch(
    operands: tl.tuple,
    skipped: tl.constexpr,
    first_lane: tl.tensor,
    ahead: tl.tensor,
    start: tl.tensor,
    args: Args,
) -> None:
    """The streamed inputs after the `skipped` ones, so many lanes `ahead`, into the L2 cache.

    It keeps the memory busy while programs wait, and shortens what they wait for.
    """
    first: tl.constexpr = args.roles.result + args.roles.stats + args.roles.weight_sum + args.roles.bias_sum
    if not language.INTERPRETING and language.compiling_ptx():
        for i in tl.static_range(first + skipped, first + args.roles.streamed):
            if not args.tile.column_major[i]:
                _prefetch_rows(operands[i], i, first_lane, ahead, start, args)


@jit
def _prefetch_rows(
    base: tl.tensor, i: tl.constexpr, first_lane: tl.tensor, ahead: tl.tensor, start: tl.tensor, args: Args
) -> None:
    burst: tl.constexpr = min(args.tile.length, 512 // max(8, base.dtype.element_ty.primitive_bitwidth))
    bursts: tl.constexpr = args.tile.length // burst
    index = tl.arange(0, args.tile.width * bursts)
    position = tl.minimum(start + index % bursts * burst, args.line.size - 1)
    lane = tl.minimum(ahead + index // bursts, args.lanes.size - 1 - first_lane) + first_lane
    at = offsets(position, args.line, in_runs=False)[i]
    address = (base + offsets(lane, args.lanes, in_runs=False)[i] + at).to(tl.int64)
    tl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [address], tl.int32, False, 1)


@jit
def load_inputs(
    operands: tl.tuple, block: tl.tuple, first_lane: tl.tensor, start: tl.tensor, args: Args
) -> tl.tuple:
    """All of them, widened. The compiler drops the loads of those that go unused."""
    inputs: tl.tuple = ()
    wide = block if args.roles.streamed == 1 else widened(block, args.config)
    first: tl.constexpr = args.roles.result + args.roles.stats + args.roles.weight_sum + args.roles.bias_sum
    for k in tl.static_range(len(wide)):
        if k >= args.roles.streamed:
            inputs += (wide[k][:, None],)
        elif k >= args.roles.streamed - args.tile.late:
            inputs += (convert(load_tile(operands, first + k, first_lane, start, args), args.config.wide),)
        else:
            inputs += (wide[k],)
    stop: tl.constexpr = len(args.tile.vectors)
    for i in tl.static_range(stop - args.roles.weight - args.roles.bias, stop):
        inputs += (convert(_load_weight(operands, i, first_lane, start, args), args.config.wide),)
    return prepared(inputs, args)


@jit
def prepared(inputs: tl.tuple, args: Args) -> tl.tuple:
    if args.config.prepare is not None:
        inputs = args.config.prepare(inputs, number_of(args), args.roles, args.config)
    return inputs
