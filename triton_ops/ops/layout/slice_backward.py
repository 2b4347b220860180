"""The gradients of `slice` and `select`, with each element written once. aten fills and then copies."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from triton_ops.iterator import Ints, Layout
from triton_ops.kernels.layout import plan as layout_plan
from triton_ops.kernels.layout.plan import Region
from triton_ops.library import Aten, Gate, Op, Output, Outs, Values, register
from triton_ops.library.aten import Named
from triton_ops.library.checks import wrap_dim
from triton_ops.library.derivatives import PerOperand
from triton_ops.library.dtensor.rule import ShardingRule
from triton_ops.library.gate import EXACT
from triton_ops.library.op import Schedule, contiguous_layout, spec_of
from triton_ops.ops.pointwise.base.arguments import slot_for
from triton_ops.runtime.plan import Input

__all__: list[str] = []

aten = torch.ops.aten


def _spliced(values: Sequence[int], dim: int, *new: int) -> Ints:
    """With any number of `new` ones in the place of one of them."""
    return (*values[:dim], *new, *values[dim + 1 :])


def _first(start: int, size: int) -> int:
    return min(max(start + size if start < 0 else start, 0), size)


def _length(size: int, start: int, end: int, step: int) -> int:
    return max(0, _first(end, size) - _first(start, size) + step - 1) // step


class _SliceBackward(Op):
    """Without an `end`, it is the gradient of `select`, which lacks the dim."""

    def meta(self, values: Values, outs: Outs) -> tuple[Output, ...]:
        g, shape, dim, start, end, step = values
        if not shape or step < 1:
            raise RuntimeError("a slice needs a dim, and a positive step")
        size = shape[dim := wrap_dim(dim, len(shape))]
        if end is None and not -size <= start < size:
            raise IndexError(f"index {start} is out of range for a dim of size {size}")
        taken = () if end is None else (_length(size, start, end, step),)
        if tuple(g.shape) != _spliced(shape, dim, *taken):
            raise RuntimeError(f"a gradient of shape {list(g.shape)} does not fit that part of {list(shape)}")
        return (Output(contiguous_layout(shape), g.dtype, g.device),)

    def prefers_aten(self, values: Values) -> str | None:
        _, shape, dim, _, _, step = values
        return "a dim that is not a whole number of steps" if shape[dim] % step else None

    def plan(self, values: Values, targets: Sequence[Output]) -> Schedule:
        """With the dim split into steps and the places within one, the slice is a box."""
        (g, shape, dim, start, end, step), (target,) = values, targets
        dim, onto, own = wrap_dim(dim, len(shape)), target.layout.strides, g.stride()
        split = Layout(
            _spliced(shape, dim, shape[dim] // step, step), _spliced(onto, dim, onto[dim] * step, onto[dim])
        )
        first = _first(start, shape[dim])
        box = Region(
            _spliced((0,) * len(shape), dim, first // step, first % step),
            _spliced(shape, dim, 1 if end is None else g.shape[dim], 1),
            0,
            (*own[:dim], 0, 0, *own[dim:]) if end is None else _spliced(own, dim, own[dim], 0),
        )
        zero, slot = slot_for(None, 0, g.dtype, g.device, default=0)
        regions = layout_plan.with_borders(box, split, 1)
        launches = layout_plan.plan(spec_of(target)._replace(layout=split), [spec_of(g), zero], regions)
        return Schedule(launches, [Input(0), slot])

    def sharding_rule(self, values: Values) -> ShardingRule:
        return ShardingRule()

    def vmap_rule(self, values: Values, samples: Values, batch_dims: Sequence[int | None]) -> Values:
        g, shape, dim = values[0].movedim(batch_dims[0], 0), *values[1:3]
        return g, [len(g), *shape], wrap_dim(dim, len(shape)) + 1, *values[3:]


def _in_aten(
    g: Tensor, input_sizes: Sequence[int], dim: int, start: int, end: int | None, step: int
) -> Tensor:
    if end is None:
        return aten.select_backward(g, input_sizes, dim, start)
    return aten.slice_backward(g, input_sizes, dim, start, end, step)


def _from_select(named: Named) -> Named:
    return named | {"start": named["index"], "end": None, "step": 1}


def _sliced(g: Tensor, dim: int, start: int, end: int | None, step: int) -> Tensor:
    return g.select(dim, start) if end is None else aten.slice(g, dim, start, end, step)


def _placed(
    t: Tensor, input_sizes: Sequence[int], dim: int, start: int, end: int | None, step: int
) -> Tensor:
    return _slice_backward(t, input_sizes=input_sizes, dim=dim, start=start, end=end, step=step)


def _shrunk(before: Mapping[str, Any], after: Mapping[str, Any]) -> dict[str, Any]:
    """The part keeps its place within the dim, and within a step."""
    shape, dim, step = after["input_sizes"], after["dim"] % len(after["input_sizes"]), after.get("step", 1)
    old, size = before["input_sizes"][dim], max(1, shape[dim] // step) * step
    if "index" in after:
        return {"index": _first(before["index"], old) * size // old}
    first, last = (_first(before[name], old) for name in ("start", "end"))
    start, end = first * size // old // step * step + first % step, -(-last * size // old)
    taken = _spliced(shape, dim, _length(size, start, end, step))
    return {"grad_output": taken, "input_sizes": list(_spliced(shape, dim, size)), "start": start, "end": end}


_slice_backward = register(
    _SliceBackward(
        schema="_slice_backward(Tensor grad_output, SymInt[] input_sizes, int dim, SymInt start, "
        "SymInt? end, SymInt step) -> Tensor",
        aten=["slice_backward", Aten("select_backward", _from_select)],
        autocast=None,
        gate=Gate(EXACT, sizes=("input_sizes",), reshape=_shrunk),
        reference=_in_aten,
        derivatives=PerOperand([_sliced], [_placed]),
        same_bits=True,
        size_params=("input_sizes",),
    )
)
