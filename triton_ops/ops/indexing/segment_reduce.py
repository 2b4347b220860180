"""segment_reduce: a scatter whose terms come in the order of their slots."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from triton_ops import dtypes
from triton_ops._compat.compiler import known_true
from triton_ops.iterator import with_size
from triton_ops.kernels.indexing import segment_offsets as offsets_plan
from triton_ops.kernels.indexing.addressing import Addressing
from triton_ops.kernels.indexing.scatter_problem import identity_of
from triton_ops.kernels.indexing.steps import Operand
from triton_ops.library import Aten, Gate, Op, Output, Outs, Values, register
from triton_ops.library.aten import Named
from triton_ops.library.checks import one_device, wrap_dim
from triton_ops.library.derivatives import Derivatives, Saved, Tensors
from triton_ops.library.dtensor.rule import ShardingRule
from triton_ops.library.function import as_number
from triton_ops.library.gate import NOISY, Sampler
from triton_ops.library.op import Checks, Schedule, contiguous_layout
from triton_ops.library.vmap import batch_first_in_all
from triton_ops.ops.indexing import base, formulas
from triton_ops.ops.indexing.base import INDEX_TYPES, Planning, indices_from, zeros_of
from triton_ops.ops.indexing.gather_scatter import scatter_add
from triton_ops.ops.indexing.scatter_reduce import TERMS, tolerance_of
from triton_ops.ops.indexing.shares import Shares
from triton_ops.ops.layout.pad import pad
from triton_ops.ops.pointwise.arithmetic import add
from triton_ops.ops.pointwise.base.checks import number_check
from triton_ops.ops.pointwise.base.declare import FED_BY_AN_OP
from triton_ops.ops.pointwise.base.promotion import range_of
from triton_ops.ops.reduce.minmax import amin
from triton_ops.ops.reduce.sum import sum as total

__all__ = ["segment_reduce"]

_REDUCTIONS: dict[str, Any] = {"max": "amax", "min": "amin"} | {
    x: x for x in ("sum", "mean", "prod", "amax", "amin")
}
_MANY = 128
_LEAST_IN_STEPS = 1 << 24  # elements, below which the steps cost more than they save
_BAD_BOUNDS = (
    "offsets must not decrease or leave the data, and lengths must not be negative or add up to more"
)


def _ends(lengths: Tensor | None, offsets: Any) -> Tensor:
    """In aten's ops. Offsets win, as in eager."""
    return (
        offsets
        if offsets is not None or lengths is None
        else torch.nn.functional.pad(lengths.cumsum(-1), (1, 0))
    )


def _checks_of_bounds(values: Values, first: int, size: int) -> Checks:
    """`first` is the position of the lengths, which the offsets follow."""
    at = first + (values[first + 1] is not None)

    def check(bounds: Tensor) -> None:
        ends = _ends(bounds, None if at == first else bounds).long()
        holds = (ends >= 0) & (ends <= size) & (ends.diff(prepend=ends[..., :1]) >= 0)
        base.require(holds, lambda: RuntimeError(f"triton_ops.segment_reduce: {_BAD_BOUNDS}"), _BAD_BOUNDS)

    return [(at, check)] if base.can_read(values[at]) else []


def _checked_offsets(planning: Planning, first: int, size: int) -> Operand:
    are_lengths = planning.values[first + 1] is None
    return offsets_plan.checked(
        planning.steps, planning.operand(first + (not are_lengths)), are_lengths, size
    )


class _Owners(Op):
    """The segment of each position. It is -1 before the first, and their number after the last."""

    def meta(self, values: Values, outs: Outs) -> tuple[Output, ...]:
        bounds = values[values[1] is not None]
        return (Output(contiguous_layout((*bounds.shape[:-1], values[2])), torch.int64, bounds.device),)

    def plan(self, values: Values, targets: Sequence[Output]) -> Schedule:
        planning = Planning(values, targets[0])
        offsets_plan.find_owners(planning.steps, planning.target, _checked_offsets(planning, 0, values[2]))
        return Schedule(planning.steps.stages("search"), planning.steps.slots)

    def sharding_rule(self, values: Values) -> ShardingRule:
        shape = values[values[1] is not None].shape
        return ShardingRule(shape, [len(shape) - 1])

    def vmap_rule(self, values: Values, samples: Values, batch_dims: Sequence[int | None]) -> Values:
        return *batch_first_in_all(values[:2], batch_dims), values[2]


class _SegmentReduce(Op):
    """The values are the data, the lengths, the offsets, `reduce`, `axis`, `unsafe` and `initial`."""

    def meta(self, values: Values, outs: Outs) -> tuple[Output, ...]:
        data, lengths, offsets, reduce, axis = values[:5]
        if (bounds := lengths if offsets is None else offsets) is None:
            raise RuntimeError("Either lengths or offsets must be defined.")
        axis, device = wrap_dim(axis, data.ndim), one_device({data.device, bounds.device})
        if reduce not in _REDUCTIONS:
            raise RuntimeError(f"reduce argument must be either sum, prod, mean, amax or amin, got {reduce}")
        if not data.is_floating_point() or bounds.dtype not in INDEX_TYPES:
            raise NotImplementedError(
                f"not implemented for data of {data.dtype} and segments of {bounds.dtype}"
            )
        if not data.ndim or axis != bounds.ndim - 1:
            raise RuntimeError(
                f"Expected axis to be the last dimension of lengths or offsets but got {axis}."
            )
        count = bounds.shape[-1] - int(offsets is not None)
        if known_true(count < 0) or any(known_true(a != b) for a, b in zip(bounds.shape[:-1], data.shape)):
            raise RuntimeError(
                f"segments of shape {list(bounds.shape)} do not fit data of {list(data.shape)}"
            )
        return (Output(contiguous_layout(with_size(data.shape, axis, count)), data.dtype, device),)

    def checks(self, values: Values) -> Checks:
        data, found = values[0], [*_checks_of_bounds(values, 1, values[0].shape[values[4]])]
        if values[6] is not None:
            found.append((6, number_check("segment_reduce: initial", data.dtype, range_of(data.dtype))))
        return found

    def in_steps(self, values: Values) -> bool:
        """As in eager, lengths are checked on the host unless the call is `unsafe`."""
        return values[2] is None and not values[5]

    def run_steps(self, values: Values, outs: Outs) -> Tensor:
        data, lengths, _, reduce, axis, _, initial = values
        least, sums = amin(lengths) if lengths.numel() else None, total(lengths, -1)
        if least is not None and least.item() < 0:
            raise RuntimeError("triton_ops.segment_reduce: lengths contains negative value!")
        if set(sums.view(-1).tolist()) - {data.shape[axis]}:
            raise RuntimeError(
                "triton_ops.segment_reduce: Expected all rows of lengths along axis to sum to "
                "data.size(lengths.dim()-1) when !unsafe."
            )
        return _segment_reduce(data, lengths, None, reduce=reduce, axis=axis, unsafe=True, initial=initial)

    def plan(self, values: Values, targets: Sequence[Output]) -> Schedule:
        data, reduce, initial = values[0], _REDUCTIONS[values[3]], values[6]
        planning, axis = Planning(values, targets[0]), wrap_dim(values[4], data.ndim)
        shape, steps = tuple(data.shape), planning.steps
        addressing = Addressing(shape, tuple(None if d == axis else d for d in range(data.ndim)), (axis,), ())
        starts: Operand | None = _checked_offsets(planning, 1, shape[axis])
        if starts and math.prod(shape[:axis]) > 1 and data.numel():  # several lines go by their terms' owners
            owners, after = steps.scratch(shape[: axis + 1], torch.int64), len(shape) - 1 - axis
            offsets_plan.find_owners(steps, owners, starts)
            index = owners.viewed(owners.shape + (1,) * after, owners.strides + (0,) * after)
            addressing, starts = addressing._replace(indices=(index,)), None
        start = steps.constant(_of_nothing(reduce), data.dtype) if initial is None else planning.operand(6)
        options = {
            "include_self": initial is not None,
            "counts_start": False,
            "checks": False,
            "starts": starts,
        }
        return planning.scatter(reduce, addressing, start, planning.operand(0), repeatable=True, **options)

    def loses_to_eager(self, values: Values) -> bool:
        """aten gives each segment of a vector a whole block, and checks lengths in less host time."""
        data, bounds = values[0], values[1 + (values[2] is not None)]
        are_long = data.ndim == 1 and bounds.numel() >= _MANY and data.numel() >= _MANY * bounds.numel()
        is_small = self.in_steps(values) and data.numel() < _LEAST_IN_STEPS
        return data.dtype not in dtypes.HALVES and (are_long or is_small)

    def sharding_rule(self, values: Values) -> ShardingRule:
        shape, axis = values[0].shape, wrap_dim(values[4], values[0].ndim)
        return ShardingRule(shape, [axis], operands=[range(len(shape)), *[range(axis + 1)] * 2])

    def vmap_rule(self, values: Values, samples: Values, batch_dims: Sequence[int | None]) -> Values:
        axis = wrap_dim(values[4], samples[0].ndim) + 1
        return *batch_first_in_all(values[:3], batch_dims), values[3], axis, *values[5:]


def _of_nothing(reduce: str) -> float:
    return math.nan if reduce == "mean" else identity_of(reduce, torch.float32)


def _along(x: Tensor, like: Tensor) -> Tensor:
    return x[(..., *[None] * (like.ndim - x.ndim))].expand(like.shape)


def _with_margins(x: Tensor, axis: int) -> Tensor:
    """One slot for the terms before the first segment, and one for those after the last."""
    return pad(x, [0, 0] * (x.ndim - 1 - axis) + [1, 1])


class _Derivatives(Derivatives):
    def needs(self, operand: int, forward: bool) -> Sequence[str]:
        return "data", "lengths", "offsets", "out", "reduce", "axis", "initial"

    def _shares(self, saved: Saved) -> Shares:
        data, lengths, offsets, out, reduce, axis, initial = (saved[name] for name in self.needs(0, False))
        axis, reduce = wrap_dim(axis, data.ndim), _REDUCTIONS[reduce]
        index = _along(add(_owners(lengths, offsets, size=data.shape[axis]), 1), data)
        shape = with_size(out.shape, axis, out.shape[axis] + 2)
        out = _with_margins(out, axis) if reduce in ("amax", "amin") else zeros_of(out, shape)
        starts = reduce == "prod" and initial is not None
        table = add(zeros_of(out, ()), initial).expand(shape) if starts else out
        return Shares(table, index, data, out, axis, reduce, starts)

    def backward(self, gradients: Tensors, saved: Saved, wanted: Sequence[bool]) -> Tensors:
        (g,), shares = gradients, self._shares(saved)
        assert g is not None
        return [shares.of_terms(_with_margins(g, shares.dim))]

    def jvp(self, tangents: Tensors, saved: Saved) -> Tensors:
        shares = self._shares(saved)
        start, terms = zeros_of(shares.result, shares.result.shape), shares.of_terms(tangent=tangents[0])
        return [
            scatter_add(start, shares.dim, shares.index, terms)
            .narrow(shares.dim, 1, saved["out"].shape[shares.dim])
            .contiguous()
        ]


class _Backward(Op):
    """For aten's autograd. The values are the gradient, and then the op's output and arguments."""

    def meta(self, values: Values, outs: Outs) -> tuple[Output, ...]:
        (output,) = _segment_reduce.op.meta((*values[2:7], True, values[7]), ())
        if any(x.dtype != output.dtype or known_true(x.shape != output.layout.shape) for x in values[:2]):
            raise RuntimeError("expected the gradient and the output to be like the result")
        return (output._replace(layout=contiguous_layout(values[2].shape)),)

    def in_steps(self, values: Values) -> bool:
        return True

    def loses_to_eager(self, values: Values) -> bool:
        """aten's gradients of the other reductions can be wrong."""
        return values[5] in ("sum", "mean") and values[2].numel() < _LEAST_IN_STEPS

    def run_steps(self, values: Values, outs: Outs) -> Tensor:
        saved = dict(zip(("out", "data", "lengths", "offsets", "reduce", "axis", "initial"), values[1:]))
        with torch.no_grad():
            (found,) = _Derivatives().backward(values[:1], saved, [True])
        assert found is not None
        return found.contiguous()

    def sharding_rule(self, values: Values) -> ShardingRule:
        return ShardingRule()


def _owners_in_aten(lengths: Tensor | None, offsets: Tensor | None, size: int) -> Tensor:
    ends = _ends(lengths, offsets).long().contiguous()
    places = torch.arange(size, device=ends.device).expand(*ends.shape[:-1], size).contiguous()
    return torch.searchsorted(ends, places, right=True) - 1


def _in_aten(
    scatter: Callable[..., Tensor],
    data: Tensor,
    lengths: Any,
    offsets: Any,
    reduce: str,
    axis: int = 0,
    unsafe: bool = False,
    initial: Any = None,
) -> Tensor:
    """aten's own op shares a tie only if the gradient is positive, and sums halves in their own type."""
    axis, reduce, count = (
        wrap_dim(axis, data.ndim),
        _REDUCTIONS[reduce],
        _ends(lengths, offsets).shape[-1] - 1,
    )
    index = _along(_owners_in_aten(lengths, offsets, data.shape[axis]) + 1, data)
    start = data.new_full(
        with_size(data.shape, axis, count + 2), _of_nothing(reduce) if initial is None else initial
    )
    function = partial(formulas.scatter_reduce, counts_self=False) if reduce == "mean" else scatter
    return function(start, index, data, axis, reduce, initial is not None).narrow(axis, 1, count).contiguous()


def _drawn(are_lengths: bool, x: Tensor, sampler: Sampler) -> Tensor:
    size = sampler.without_data("data").shape[sampler.params["axis"]]
    ends = sampler.below(size + 1, x.shape).sort().values
    ends[..., -1:] = size
    return (ends.diff(prepend=ends[..., :1] * 0) if are_lengths else ends).to(x.dtype)


def _from_aten(named: Named) -> Named | str:
    return "`indices`, which aten refuses" if named.pop("indices") is not None else named


def _eager(data: Tensor, lengths: Any, offsets: Any, reduce: str, *params: Any, out: None) -> Tensor:
    named = dict(zip(("axis", "unsafe", "initial"), params))
    return torch.segment_reduce(data, reduce, lengths=lengths, offsets=offsets, **named)


_DOMAINS = {
    "data": TERMS,
    "lengths": indices_from(partial(_drawn, True)),
    "offsets": indices_from(partial(_drawn, False)),
}

_owners = register(
    _Owners(
        schema="_segment_owners(Tensor? lengths, Tensor? offsets, SymInt size) -> Tensor",
        aten=(),
        autocast=None,
        gate=FED_BY_AN_OP,
        reference=_owners_in_aten,
        size_params=("size",),
    )
)
_segment_reduce = register(
    _SegmentReduce(
        schema="segment_reduce(Tensor data, str reduce, Tensor? lengths=None, Tensor? offsets=None, "
        "int axis=0, bool unsafe=False, Scalar? initial=None) -> Tensor",
        aten=[Aten("segment_reduce", _from_aten, passes={"initial": "initial"})],
        autocast=None,
        gate=Gate(tolerance_of, _DOMAINS, accumulates=True, eager=_eager),
        reference=partial(_in_aten, formulas.plain_scatter_reduce),
        formula=partial(_in_aten, formulas.scatter_reduce),
        derivatives=_Derivatives(),
        differences="Ties share a negative gradient too. Bad offsets are refused.",
    )
)
register(
    _Backward(
        schema="_segment_reduce_backward(Tensor grad, Tensor output, Tensor data, str reduce, "
        "Tensor? lengths=None, Tensor? offsets=None, int axis=0, Scalar? initial=None) -> Tensor",
        aten=["_segment_reduce_backward"],
        autocast=None,
        gate=Gate(NOISY, _DOMAINS, replayable=lambda named: named["reduce"] in ("sum", "mean")),
        formula=lambda grad, output, data, lengths, offsets, reduce, **params: (
            torch.ops.aten._segment_reduce_backward(
                grad, output, data, reduce, lengths=lengths, offsets=offsets, **params
            )
        ),
        composite=True,
    )
)


def segment_reduce(
    data: Tensor,
    reduce: str,
    *,
    lengths: Tensor | None = None,
    indices: Tensor | None = None,
    offsets: Tensor | None = None,
    axis: int = 0,
    unsafe: bool = False,
    initial: dtypes.Number | None = None,
) -> Tensor:
    """Reduces runs along `axis`, given by their `lengths` or `offsets`, as `torch.segment_reduce`."""
    if indices is not None:
        raise RuntimeError(
            "triton_ops.segment_reduce: indices based reduction is not supported; use scatter_reduce"
        )
    initial = None if initial is None else as_number("segment_reduce", "initial", initial)
    return _segment_reduce(data, lengths, offsets, reduce=reduce, axis=axis, unsafe=unsafe, initial=initial)
