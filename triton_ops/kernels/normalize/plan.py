"""Plans a normalization: its launch, and the reductions that finish its sums."""

import math

import torch

from triton_ops.iterator import Ints, Layout, contiguous_strides, count
from triton_ops.kernels.common.axis import index_bits, index_type, make_axis
from triton_ops.kernels.normalize.args import Args, Rules, Tile
from triton_ops.kernels.normalize.kernel import normalize_kernel
from triton_ops.kernels.normalize.normalizer import Normalizer
from triton_ops.kernels.normalize.problem import OVERHANG, Problem
from triton_ops.kernels.normalize.staged import plan as staged_plan
from triton_ops.kernels.normalize.tiling import Held
from triton_ops.kernels.reduce import plan as reduce_plan, reducers
from triton_ops.runtime.launch import (
    KernelArg,
    Launch,
    OperandSpec,
    Path,
    Stages,
    integer,
    pointer,
)
from triton_ops.sizes import cdiv, double_bits

PREFETCHED_BYTES = 4 << 20  # what the memory delivers in the time of a load or two


def _tries(first: Normalizer, tile: Tile, may_overflow: bool) -> tuple[Rules, Rules]:
    """Without need of a second try, the first has no check."""
    second = first.second_try if may_overflow else None
    rules = Rules(first.summarize, first.merge, first.emit, first.weigh, second and first.fits, None)
    if second is None:
        return rules, rules
    length = max(tile.span, tile.length // 8)
    small = tile._replace(length=length, walked=tile.walked or length < tile.length)
    return rules, Rules(second.summarize, second.merge, second.emit, second.weigh, second.fits, small)


def _launch(problem: Held) -> Launch:
    (line, lanes), tile, (chunks, chunk_length) = problem.axes, problem.tile, problem.chunks
    bits, roles, normalizer = index_bits((*line, *lanes), OVERHANG), problem.roles, problem.normalizer
    config = problem.config
    types = [problem.wide if i in problem.sums else spec.dtype for i, spec in enumerate(problem.specs)]
    operands = tuple(
        KernelArg("i64") if x.is_number else pointer(dtype) for x, dtype in zip(problem.specs, types)
    )
    line_bytes = count(line) * sum(problem.specs[i].dtype.itemsize for i in problem.streamed)
    args = (
        (*operands, pointer(torch.int64)) if chunks > 1 else operands,
        *_tries(normalizer, tile, config.may_overflow),
        Args(
            # No hints on strides: the kernel marks whole vectors itself.
            make_axis(lanes, bits, [1] * len(types)),
            make_axis(line, bits, [1] * len(types), tile.run),
            tile,
            roles,
            config,
            integer(problem.chains, bits),
            integer(chunks, bits),
            integer(chunk_length, bits),
            integer(-(-PREFETCHED_BYTES // max(1, line_bytes)), bits),
            integer(double_bits(problem.number), 64),
            index_type(bits),
        ),
    )
    words = (
        problem.groups * tile.width * chunks * normalizer.parts * problem.wide.itemsize // 4
        if chunks > 1
        else 0
    )
    strategy = "columns" if any(problem.column_major) else "rows"
    strategy = f"walked {strategy}" if tile.walked else strategy
    path = Path(f"split {strategy}" if chunks > 1 else strategy, bits)
    _, warps, registers = problem.shape[0]
    return Launch(
        normalize_kernel,
        problem.chains * chunks,
        warps,
        args,
        path,
        words,
        registers,
        contracts=normalizer.contracts,
    )


def _partial_sums(problem: Held, i: int) -> tuple[Ints, Ints]:
    """Their shape, and the strides of the sum `i` that they go into."""
    (line, lanes), plane = problem.axes, problem.tile.plane
    if not plane:
        return (problem.chains, count(line)), (0, 1)
    outer = (*line[len(problem.plane_dims) :], *lanes)[::-1]
    planes = cdiv(count(problem.plane_dims), plane)
    return (*(dim.size for dim in outer), planes), (*(dim.strides[i] for dim in outer), 0)


def _held(problem: Held) -> Stages:
    first, places = _launch(problem), list(range(len(problem.specs)))
    reductions, temporaries = [], []
    for k, i in enumerate(problem.sums):
        (shape, strides), places[i] = _partial_sums(problem, i), len(places) + k
        partial = OperandSpec(
            Layout(shape, contiguous_strides(shape)), problem.wide, problem.wide, aligned=True
        )
        kept = tuple(size if stride else 1 for size, stride in zip(shape, strides))
        specs = [problem.specs[i]._replace(layout=Layout(kept, strides)), partial]
        dims = [dim for dim, stride in enumerate(strides) if not stride]
        temporaries.append((math.prod(shape), problem.wide))
        if 0 not in kept:
            is_packed = problem.normalizer.weigh is not None
            total = (
                reducers.packed_total(problem.wide)
                if is_packed
                else reducers.total(problem.wide, problem.wide)
            )
            work = reduce_plan.plan(total, dims, specs, problem.num_sms)
            reductions.append((work, (i, places[i])))
    return Stages(((first, tuple(places)), *reductions), tuple(temporaries), first.path)


def holds_whole_lines(problem: Problem) -> bool:
    """Whether a tile has all of a line, so that `summarize` may reduce it again and again."""
    tile = Held(**vars(problem)).tile
    return not (tile.walked or tile.slots)


def plan(problem: Problem) -> Stages:
    """On the problem's operands."""
    held, normalizer = Held(**vars(problem)), problem.normalizer
    if normalizer.staging is None:
        return _held(held)
    can_hold = normalizer.summarize is not None and 0 not in problem.specs[problem.streamed[0]].layout.shape
    return _held(held) if can_hold and held.is_quick else staged_plan.plan(problem)
