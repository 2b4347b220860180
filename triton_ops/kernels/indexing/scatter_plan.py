"""Chooses how a scatter runs: by plain stores, by atomics, or by sorting its terms.

Sorting costs as much for each index as atomics do for a row of some dozens. After it, each element is
written once, in a fixed order, whatever the dtype and however the indices are spread.
"""

import math

import torch

from triton_ops import dtypes, iterator
from triton_ops.kernels.common.axis import index_bits, index_type, make_axis
from triton_ops.kernels.common.states import accumulator
from triton_ops.kernels.indexing import gather_scatter, segments_plan
from triton_ops.kernels.indexing.scatter_problem import Scatter, identity_of
from triton_ops.kernels.indexing.scatter_rescaled import rescaled_kernel
from triton_ops.kernels.indexing.steps import Operand, Steps
from triton_ops.kernels.reduce import plan as reduce_plan, reducers
from triton_ops.runtime.launch import Launch, Path, Stages, integer
from triton_ops.sizes import cdiv

WIDE_ROW = 32  # elements. Atomics join the terms of a hot slot only in shorter rows
LEAST_SORTED_TERMS = 1 << 24  # below it, the sort's launches take longer than atomics
# Sums into a small table queue up in a few lines of the cache, unless programs spread over copies of it.
SPREAD_ELEMENTS, MOST_COPIES, TERMS_PER_COPY = 1 << 18, 512, 1 << 12
# Narrow types add up in a wider copy of the table, up to so many slots for each term and so many more.
SLOTS_PER_TERM, SPARE_SLOTS = 4, 1 << 21
RESCALED_BLOCK = 512
RESCALED_PER_SM = 4


def _sorts(scatter: Scatter) -> bool:
    addressing, dtype = scatter.addressing, scatter.target.dtype
    if scatter.repeatable or scatter.reduce in ("mean", "prod"):
        return True
    if scatter.reduce == "store":
        return False
    row, slots = math.prod(addressing.shape[d] for d in addressing.lanes), math.prod(scatter.target.shape)
    if accumulator(dtype) != dtype and slots > SLOTS_PER_TERM * scatter.terms + SPARE_SLOTS:
        return True
    return row >= WIDE_ROW and scatter.terms >= LEAST_SORTED_TERMS


def _rescaled(scatter: Scatter, table: Operand, operands: list[Operand], num_sms: int) -> Launch:
    addressing, numbers = scatter.addressing, iterator.contiguous_strides(table.shape)
    tables = map(addressing.table_strides, (table.strides, numbers))
    dims = addressing.dims(addressing.plain_strides(scatter.source), *tables)
    walk = iterator.coalesce(sorted(dims, key=lambda each: each.strides[0]))
    programs = min(cdiv(iterator.count(walk), RESCALED_BLOCK), RESCALED_PER_SM * num_sms)
    bits = 64 if table.spec.layout.span > iterator.INT32_MAX else index_bits(walk, programs * RESCALED_BLOCK)
    (dim,) = addressing.indexed
    args = (
        tuple(x.argument() for x in operands),
        index_type(bits),
        make_axis(walk, bits, [1] * 4),
        integer(table.shape[dim], bits),
        tuple(integer(each[dim], bits) for each in (table.strides, numbers)),
        integer(programs, 32),
        RESCALED_BLOCK,
    )
    return Launch(rescaled_kernel, programs, gather_scatter.WARPS, args, Path("rescaled", bits), pdl=True)


def _store(steps: Steps, scatter: Scatter, table: Operand, source: Operand, *original: Operand) -> Launch:
    launch = gather_scatter.plan("store", scatter.addressing, source, table, compares=bool(original))
    steps.run(launch, source, table, *scatter.addressing.indices, *original)
    return launch


def _may_shuffle_a_mask(scatter: Scatter) -> bool:
    """Onto a copy of itself, as top-p sampling does. The kernel sees whether the two are one."""
    target, start, source = scatter.target, scatter.start, scatter.source
    if not target.dtype == start.spec.dtype == source.spec.dtype == torch.bool:
        return False
    are_alike = start.position != target.position and start.spec.layout == target.spec.layout
    return are_alike and gather_scatter.stores_into_long_rows(scatter.addressing, target)


def _copies(scatter: Scatter) -> int:
    """Of the table. They pay from eight on."""
    slots, dtype, copies = math.prod(scatter.target.shape), scatter.target.dtype, 1
    if scatter.reduce != "sum" or (accumulator(dtype) != dtype and not dtype.is_floating_point):
        return 1
    most = min(SPREAD_ELEMENTS // slots, MOST_COPIES, scatter.terms // max(TERMS_PER_COPY, 16 * slots))
    while 2 * copies <= most:
        copies *= 2
    return copies if copies >= 8 else 1


def _by_atomics(steps: Steps, scatter: Scatter) -> Launch:
    target, source, wide = scatter.target, scatter.source, accumulator(scatter.target.dtype)
    table, copies = target, _copies(scatter)
    if copies > 1:
        stack = steps.scratch((copies, *target.shape), wide)
        steps.copy(stack, steps.constant(0, wide))
        table = stack.viewed(stack.shape[1:], stack.strides[1:])
    elif wide != target.dtype:
        table = steps.scratch(target.shape, wide)
    steps.copy(table, scatter.start)
    if not scatter.include_self:
        _store(steps, scatter, table, steps.constant(identity_of(scatter.reduce, wide), wide))
    operands = [source, table, *scatter.addressing.indices, *filter(None, [scatter.alpha])]
    if guarded := scatter.reduce == "sum" and dtypes.fills_range(source.dtype, wide):
        operands.append(steps.scratch((4 + cdiv(math.prod(table.shape), 64),), torch.int64))
    action: gather_scatter.Action = scatter.reduce  # type: ignore[assignment]
    launch = gather_scatter.plan(
        action, scatter.addressing, source, table, bool(scatter.alpha), guarded, copies
    )
    steps.run(launch, *operands)
    if guarded:
        steps.run(_rescaled(scatter, table, operands, steps.num_sms), *operands)
    if copies > 1:
        specs = target.viewed((1, *target.shape), (0, *target.strides)).spec, stack.spec
        steps.run(
            reduce_plan.plan(reducers.total(wide, target.dtype), [0], specs, steps.num_sms), target, stack
        )
    else:
        steps.copy(target, table)
    return launch


def plan(steps: Steps, scatter: Scatter) -> Stages:
    """The target is not empty. A sum of floats with several indices must be repeatable."""
    if not scatter.terms:
        steps.copy(scatter.target, scatter.start)
        return steps.stages("empty")
    if scatter.source.spec.is_number:
        if scatter.reduce == "store":
            scatter = scatter._replace(repeatable=False)  # it is, whichever store wins
        else:
            steps.copy(single := steps.scratch((), scatter.target.dtype), scatter.source)
            scatter = scatter._replace(source=single)
    if _sorts(scatter):
        segments_plan.plan(steps, scatter)
        return steps.stages("sorted")
    if scatter.reduce == "store":
        steps.copy(scatter.target, scatter.start)
        original = [scatter.start] * _may_shuffle_a_mask(scatter)
        return steps.stages(_store(steps, scatter, scatter.target, scatter.source, *original).path.strategy)
    return steps.stages(_by_atomics(steps, scatter).path.strategy)
