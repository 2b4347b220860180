"""Plans a map: in one pass, or in one for each dim."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from triton_ops import dtypes, iterator
from triton_ops.iterator import Layout, count
from triton_ops.kernels.common.axis import index_type, make_axis
from triton_ops.kernels.window.kernel import Config, Gather, SecondTry, Taps, gather_kernel
from triton_ops.kernels.window.maps import Constant, Map
from triton_ops.kernels.window.tiling import WARPS, Pass, floor_power_of_2
from triton_ops.runtime.launch import TRITON_TYPES, Launch, OperandSpec, Path, Stages, integer, pointer
from triton_ops.sizes import Size, cdiv, double_bits, map_leaves

TURN_TAPS = 2  # in each turn of the innermost loop
# From so many taps on, sums are taken one dim at a time. Where windows overlap: along the result's fastest
# dim, which takes a load for each element, and along others. And in any case.
SEPARATE_GATHERED_TAPS, SEPARATE_TAPS, SEPARATE_APART_TAPS = 16, 64, 4096


def _gather(own: Pass, lead: Pass, sources: Sequence[int], bits: int, is_second_try: bool = False) -> Gather:
    """In the blocks of `lead`, which has the same results. `sources` are positions among its operands."""

    def argument(leaf: Any, _: Any = None) -> Any:
        if type(leaf) in (int, Size):
            return integer(leaf, bits)
        return int(leaf) if type(leaf) is Constant else leaf

    dims, apart = {}, 1 if lead.shares_first else lead.width
    for dim in sorted(own.extents, key=own.source_stride):
        extent, shares = own.extents[dim], lead.shares.get(dim, 1)
        strides = tuple(int(x) if x in (0, 1) else argument(x) for x in own.tap_strides(dim))
        dims[dim] = Taps(map_leaves(argument, extent.side), strides, shares, apart, 0, 1, None)
        if not is_second_try:
            dims[dim] = dims[dim]._replace(
                unrolled=own.unrolled.get(dim, 0),
                turn=min(TURN_TAPS, floor_power_of_2(extent.taps // shares))
                if dim == max(own.extents)
                else 1,
                period=integer(extent.taps, bits) if own.rotates(dim) else None,
            )
        apart *= shares
    walk, plane_dim = own.walk(lead), lead.planes[1]
    return Gather(
        make_axis(walk, bits, [1] * len(walk[0].strides), lead.vector, lead.vector),
        tuple(map(dims.__getitem__, own.extents)),
        tuple(sources),
        tuple(0 if plane_dim is None else argument(x.layout.strides[plane_dim]) for x in own.operands),
        None if own.map.divisor == 1 else integer(double_bits(own.map.divisor), 64),
        not is_second_try and all(x.is_full and dim in own.unrolled for dim, x in own.extents.items()),
    )


def _wide(own: Pass) -> torch.dtype:
    return dtypes.compute_type(dtypes.floating(own.sources[0].dtype))


def _divides(map: Map) -> bool:
    return map.divisor != 1 or (map.rule.divisor is not None and not map.transposed)


def _launch(own: Pass, whole: Pass | None, name: str) -> Launch:
    """`whole` is for a second try. If it is another pass, its sources follow the operands of this one."""
    operands, bits = own.operands, max(own.bits, whole.bits if whole else 0)
    gather, second_try = _gather(own, own, range(len(own.results), len(operands)), bits), None
    config = Config(
        rule=own.map.rule,
        combine=own.map.combine,
        transposed=own.map.transposed,
        results=len(own.results),
        planes=own.planes[0],
        bundle=own.bundle,
        vector=own.vector,
        width=own.width,
        shares=own.all_shares,
        shares_first=own.shares_first,
        divides=_divides(own.map),
        may_overflow=whole is not None,
        wide=TRITON_TYPES[_wide(own)],
        index_type=index_type(bits),
    )
    if whole:
        operands += () if whole is own else whole.sources
        again = _gather(whole, own, range(len(operands))[-len(whole.sources) :], bits, True)
        apart = whole.along(own.order[0], 1, 1).strides if own.bundle > 1 else (0,) * len(again.axis.strides)
        strides = tuple(int(x) if x in (0, 1) else integer(x, bits) for x in apart)
        second_try = SecondTry(again, config._replace(bundle=1), own.bundle, strides)
    args = tuple(pointer(x.dtype) for x in operands), gather, second_try, config
    return Launch(gather_kernel, cdiv(count(own.walk(own)), own.width), WARPS, args, Path(name, bits))


def _is_separable(whole: Pass) -> bool:
    extents = whole.extents.values()
    if whole.map.combine != "sum" or sum(x.taps > 1 for x in extents) < 2:
        return False
    taps = math.prod(x.taps * x.cost for x in extents)
    if taps < 2 * math.prod(max(1, whole.shrinkage(dim)) for dim in whole.extents):
        return taps >= SEPARATE_APART_TAPS
    is_gathered = any(whole.source_stride(dim) == 1 and x.is_regular for dim, x in whole.extents.items())
    return taps >= (SEPARATE_GATHERED_TAPS if is_gathered else SEPARATE_TAPS)


def _separately(whole: Pass) -> Stages:
    """The dims that shrink go first. The most data is moved along the slowest ones, in bundles."""
    (source,), wide, name = whole.sources, _wide(whole), "separable windows"
    *early, last = sorted(
        whole.extents, key=lambda dim: whole.source_stride(dim) * (-1 if whole.shrinkage(dim) else 1)
    )
    order = sorted(iterator.row_major(len(whole.shape)), key=whole.source_stride)

    def along(dim: int, target: OperandSpec, origin: OperandSpec, divisor: int) -> Pass:
        first = len(whole.shape) - len(whole.map.extents)
        only = tuple(x if k == dim else None for k, x in enumerate(whole.map.extents, first))
        return Pass(whole.map._replace(extents=only, divisor=divisor), [target], [origin], whole.num_sms)

    steps, temporaries = [], []
    for at, dim in enumerate(early, 1):
        shape = iterator.with_size(source.layout.shape, dim, whole.shape[dim])
        between = OperandSpec(Layout(shape, iterator.dense_strides(shape, order)), wide, wide, aligned=True)
        steps.append((_launch(along(dim, between, source, 1), None, name), (at + 1, at)))
        temporaries.append((math.prod(shape), wide))
        source = between
    final = _launch(along(last, whole.results[0], source, whole.map.divisor), whole, name)
    return Stages((*steps, (final, (0, len(early) + 1, 1))), tuple(temporaries), final.path)


def _as_planes(operands: Sequence[OperandSpec], dims: int) -> Sequence[OperandSpec]:
    """With the batch and the channels as one dim where they can be, which more numbers of planes divide."""
    layouts = [x.layout for x in operands]
    if any(len(shape) != dims + 2 or strides[0] != shape[1] * strides[1] for shape, strides in layouts):
        return operands
    return [
        x._replace(layout=Layout((shape[0] * shape[1], *shape[2:]), strides[1:]))
        for x, (shape, strides) in zip(operands, layouts)
    ]


def plan(
    map: Map, results: Sequence[OperandSpec], sources: Sequence[OperandSpec], num_sms: int
) -> Launch | Stages:
    """Places are the second result of a maximum, and the second source of "select"."""
    operands, dtype = _as_planes([*results, *sources], len(map.extents)), sources[0].dtype
    whole = Pass(map, operands[: len(results)], operands[len(results) :], num_sms)
    if _is_separable(whole):
        return _separately(whole)
    adds = map.combine in ("sum", "select") and any(
        x.taps > 1 or not x.is_bound for x in whole.extents.values()
    )
    # The quick division makes a NaN of an infinity, which the second try mends too.
    may_overflow = dtype != torch.float16 and (adds or (_divides(map) and dtype.itemsize > 2))
    return _launch(
        whole, whole if may_overflow else None, "shared windows" if whole.all_shares > 1 else "windows"
    )
