"""linear_recurrence, and its form with an initial state.

The kernel starts from that state. Everything else takes it as the term of one more step, before the first.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from triton_ops import dtypes
from triton_ops.dtypes import Operand
from triton_ops.iterator import with_size
from triton_ops.kernels.scan.linear_recurrence import Recurrence, recurrence
from triton_ops.library import Output, Outs, Values, register
from triton_ops.library.checks import wrap_dim
from triton_ops.library.decomposition import on_our_ops
from triton_ops.library.derivatives import (
    Derivatives,
    Gradients,
    Packed,
    Saved,
    Tensors,
    broadcast_dims,
    is_last_derivative,
)
from triton_ops.library.function import as_number
from triton_ops.library.op import common_shape
from triton_ops.library.register import register_composite
from triton_ops.ops.normalize.base import widest
from triton_ops.ops.scan import formulas, reference as references
from triton_ops.ops.scan.base import RECURRENCE_GATE, ScanOp, float_result
from triton_ops.ops.scan.derivatives import two_passes
from triton_ops.ops.scan.recurrence import (
    RecurrenceDerivatives,
    both_gradients,
    either_way,
    forwards,
    scaled_adjoint,
    to_be_summed,
)

__all__ = ["linear_recurrence"]


def _with_a_step_before(
    a: Tensor, b: Tensor, initial: Tensor, *g: Tensor, dim: int, reverse: bool
) -> list[Tensor]:
    shape, wide = list(common_shape((a, b, initial))), widest(a, b, initial, *g)
    step = with_size(shape, dim % len(shape), 1)
    zero = torch.zeros_like(initial)
    pairs = [
        [first.to(wide).expand(step), x.to(wide).expand(shape)]
        for first, x in zip((zero, initial, zero), (a, b, *g))
    ]
    return [torch.cat(pair[::-1] if reverse else pair, dim) for pair in pairs]


def _without_that_step(x: Tensor, dim: int, reverse: bool) -> Tensor:
    return x.narrow(dim, int(not reverse), x.shape[dim] - 1)


def _first_step(x: Tensor, dim: int, reverse: bool) -> Tensor:
    return x.narrow(dim, -1 if reverse else 0, 1)


def _from_zero(scan: Callable[..., Tensor], a: Tensor, b: Tensor, initial: Tensor, **options: Any) -> Tensor:
    states = _without_that_step(scan(*_with_a_step_before(a, b, initial, **options), **options), **options)
    return states.to(dtypes.result_type((a, b, initial)), memory_format=torch.contiguous_format, copy=True)


def _gradients_from_zero(*operands: Tensor, dim: int, reverse: bool, **params: Any) -> tuple[Tensor, ...]:
    longer = _with_a_step_before(*operands, dim=dim, reverse=reverse)
    found = formulas.recurrence_gradients(*longer, dim=dim, reverse=reverse, **params)
    return tuple(_without_that_step(x, dim, reverse).contiguous() for x in found)


_gradients = two_passes(
    "_recurrence_gradients_from(Tensor a, Tensor b, Tensor initial, Tensor g, int dim, *, bool reverse, "
    "bool[2] packs, ScalarType of_a_dtype, ScalarType of_b_dtype) -> (Tensor of_a, Tensor of_b)",
    _gradients_from_zero,
    gate=replace(RECURRENCE_GATE, replayable=lambda named: not any(named["packs"])),
    primals=3,
    first_monoid=partial(recurrence, options=Recurrence(stored=True), initial=True),
    monoid=lambda dtype, packs: recurrence(dtype, Recurrence(adjoint=True, both=True, packs=packs)),
    transposed=True,
    exclusive=True,
)

_packed_adjoint = register(
    ScanOp(
        schema="_packed_adjoint_recurrence(Tensor a, Tensor factor, Tensor g, int dim, *, bool reverse, "
        "ScalarType scaled_dtype) -> Tensor",
        aten=(),
        autocast=None,
        gate=replace(RECURRENCE_GATE, replayable=False),
        monoid=partial(recurrence, options=Recurrence(adjoint=True, packs=(True, False))),
        formula=formulas.packed_adjoint,
        exclusive=True,
        result_type=float_result,
    )
)

_FROM_ZERO = RecurrenceDerivatives(("reverse",))


class _Derivatives(Derivatives):
    def needs(self, operand: int, forward: bool) -> Sequence[str]:
        return *(("a", "b", "initial") if operand == 0 else ("a",)), "shapes", "dtypes", "dim", "reverse"

    def _differentiable(self, g: Tensor, saved: Saved, wanted: Sequence[bool]) -> Tensors:
        options, zero = {name: saved[name] for name in ("dim", "reverse")}, g.new_zeros(())
        b, initial = saved.get("b", zero.expand(g.shape)), saved.get("initial", zero)
        a, b, g = on_our_ops(_with_a_step_before)(saved["a"], b, initial, g, **options)
        longer = {"a": a, "b": b, "shapes": [g.shape] * 2, **options}
        found: Any = _FROM_ZERO.backward([g], longer, [wanted[0], True])
        return *(x if x is None else _without_that_step(x, **options) for x in found), _first_step(
            found[1], **options
        )

    def backward(self, gradients: Tensors, saved: Saved, wanted: Sequence[bool]) -> Gradients:
        (g,), a, dim, reverse = gradients, saved["a"], saved["dim"], saved["reverse"]
        assert g is not None
        primals = [saved[name] for name in ("a", "b", "initial") if name in saved]
        if not (g.shape[dim] and is_last_derivative(g, *primals)):
            return self._differentiable(g, saved, wanted)
        found: list[Any] = [None] * 3
        if wanted[0]:
            packs = to_be_summed(g, saved["shapes"], wanted[:2])
            pair = both_gradients(_gradients, *primals, g, dim=dim, reverse=reverse, packs=packs)
            found[:2] = (Packed(x) if flag else x for x, flag in zip(pair, packs))
        elif wanted[1]:
            found[:2] = _FROM_ZERO.backward([g], saved, [False, True])
        if wanted[2]:
            is_summed = bool(broadcast_dims(saved["shapes"][2], _first_step(g, dim, reverse)))
            op, dtype = (
                (_packed_adjoint, widest(g, *primals)) if is_summed else (scaled_adjoint, saved["dtypes"][2])
            )
            first = _first_step(op(a, a, g, dim=dim, reverse=not reverse, scaled_dtype=dtype), dim, reverse)
            found[2] = Packed(first) if is_summed else first.clone()  # which lets the other steps go
        return found


class _FromInitial(ScanOp):
    def meta(self, values: Values, outs: Outs) -> tuple[Output, ...]:
        a, b, initial, dim, _ = values
        if not (rank := max(a.ndim, b.ndim)):
            raise RuntimeError("with an initial state, a or b must have a dim")
        if initial.ndim and (initial.ndim != rank or initial.shape[wrap_dim(dim, rank)] != 1):
            raise RuntimeError(f"initial must broadcast to one step, but has shape {list(initial.shape)}")
        return super().meta(values, outs)

    def decompose(self, values: Values) -> Tensor:
        self.meta(values, ())
        operands, params = self.split(values)
        return on_our_ops(_from_zero)(either_way, *operands, **params)


_from_initial = register(
    _FromInitial(
        schema="_linear_recurrence_from(Tensor a, Tensor b, Tensor initial, int dim, *, bool reverse=False)"
        " -> Tensor",
        public_name="linear_recurrence",
        aten=(),
        autocast=None,
        gate=RECURRENCE_GATE,
        monoid=partial(recurrence, options=Recurrence(absorbs=False), initial=True),
        formula=partial(_from_zero, formulas.linear_recurrence),
        reference=partial(_from_zero, references.recurrence),
        result_type=float_result,
        composite=True,
        derivatives=_Derivatives(),
    )
)


def _as_a_step(initial: Tensor, a: Tensor, b: Tensor, dim: int) -> Tensor:
    if 0 < initial.ndim < (rank := max(a.ndim, b.ndim)):
        return initial[(None,) * (rank - 1 - initial.ndim)].unsqueeze(dim)
    return initial


def _any_form(
    a: Tensor, b: Tensor, dim: int, *, reverse: bool = False, initial: Tensor | None = None
) -> Tensor:
    if initial is None:
        return either_way(a, b, dim=dim, reverse=True) if reverse else forwards(a, b, dim=dim)
    return _from_initial(a, b, _as_a_step(initial, a, b, dim), dim=dim, reverse=reverse)


def _in_torch(
    a: Tensor, b: Tensor, dim: int, *, reverse: bool = False, initial: Tensor | None = None
) -> Tensor:
    if initial is None:
        return references.recurrence(a, b, dim, reverse)
    return _from_zero(references.recurrence, a, b, _as_a_step(initial, a, b, dim), dim=dim, reverse=reverse)


register_composite(
    "linear_recurrence.options(Tensor a, Tensor b, int dim, *, bool reverse=False, Tensor? initial=None)"
    " -> Tensor",
    _any_form,
    autocast=None,
    eager=_in_torch,
)


def _beside(name: str, operand: Operand, other: Tensor) -> Tensor:
    """A number, or a 0-dim tensor on the CPU, as a tensor on the other operand's device."""
    if isinstance(operand, Tensor):
        return operand.to(other.device) if operand.is_cpu and not operand.ndim else operand
    number = as_number("linear_recurrence", name, operand)
    dtype = dtypes.result_type((other, number))
    if other.ndim:  # the new tensor then has no say in the result's type
        dtype = torch.float64 if dtypes.needs_float64(number) else dtypes.compute_type(dtype)
    return other.new_full((), number, dtype=dtype)


def linear_recurrence(
    a: Operand, b: Operand, dim: int, *, reverse: bool = False, initial: Operand | None = None
) -> Tensor:
    """``h[t] = a[t] * h[t - 1] + b[t]`` along `dim`. Operands may broadcast or be numbers.

    reverse: runs from the last step to the first, with ``h[t + 1]``.
    initial: the state before the first step, or else 0. It broadcasts to one step, with or without `dim`.
    """
    if isinstance(b, Tensor):
        a = _beside("a", a, b)
    if not isinstance(a, Tensor):
        raise TypeError("triton_ops.linear_recurrence: expected a Tensor for a or b")
    b = _beside("b", b, a)
    state = None if initial is None else _beside("initial", initial, b if b.ndim else a)
    return _any_form(a, b, dim, reverse=reverse, initial=state)
