"""The linear recurrence from a state of 0, and the form from which other scans' derivatives are built."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import triton.language as tl
from torch import Tensor

from triton_ops import dtypes
from triton_ops._compat.language import jit
from triton_ops.kernels.scan.linear_recurrence import Recurrence, recurrence
from triton_ops.library import register
from triton_ops.library.derivatives import (
    Derivatives,
    Gradients,
    Packed,
    Saved,
    Tensors,
    broadcast_dims,
    is_last_derivative,
)
from triton_ops.library.function import OpFunction
from triton_ops.ops.normalize.base import widest
from triton_ops.ops.pointwise.arithmetic import add, mul
from triton_ops.ops.pointwise.base.declare import STEP, diagonal, entry
from triton_ops.ops.pointwise.copy import to
from triton_ops.ops.scan import formulas, reference as references
from triton_ops.ops.scan.base import OPTIONS, RECURRENCE_GATE, SCAN_STEP, ScanOp, float_result
from triton_ops.ops.scan.derivatives import (
    differentiable,
    two_passes,
    with_derivatives_of,
)


@jit
def times_absorbing(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """0 where either factor is 0, even if the other has overflowed."""
    return tl.where((a == 0) | (b == 0), 0, a * b)


mul_absorbing = entry(
    "_mul_absorbing(Tensor self, Tensor other) -> Tensor",
    reference=references.times_absorbing,
    derivatives=diagonal(lambda g, other: mul(g, other), lambda g, self: mul(g, self)),
    gate=STEP,
)(times_absorbing)


def recur(a: Tensor, b: Tensor, dim: int | None, reverse: bool, exclusive: bool) -> Tensor:
    return _recurrence(a, b, dim=dim, reverse=reverse, exclusive=exclusive)


def adjoint(g: Tensor, a: Tensor, dim: int | None, reverse: bool, exclusive: bool) -> Tensor:
    """The gradient of b. Each element of g reaches back through the factors from its own position on."""
    g = to(g, dtypes.compute_type(g.dtype))  # a half would lose precision and range between the steps
    if exclusive:
        return recur(a, g, dim, not reverse, True)
    return add(g, recur(a, mul_absorbing(a, g), dim, not reverse, True))


_RECURRENCE_STEP: dict[str, Any] = SCAN_STEP | {"gate": RECURRENCE_GATE}


def adjoint_op(schema: str, *, both: bool) -> OpFunction:
    """`adjoint` of an inclusive scan, in one pass. `reverse` is the direction of that pass."""
    op = ScanOp(
        schema=schema,
        monoid=partial(recurrence, options=Recurrence(adjoint=True, both=both)),
        reference=partial(references.adjoint, both=both),
        formula=None if both else formulas.scaled_adjoint,
        exclusive=True,
        result_type=float_result,
        **_RECURRENCE_STEP,
    )
    return register(op)


scaled_adjoint = adjoint_op(
    "_scaled_adjoint_recurrence(Tensor a, Tensor factor, Tensor g, int? dim=None, *, bool reverse=False, "
    "ScalarType? scaled_dtype=None) -> Tensor",
    both=False,
)

_gradients = two_passes(
    "_recurrence_gradients(Tensor a, Tensor b, Tensor g, int? dim=None, *, bool reverse=False, "
    "bool[2] packs=[False, False], ScalarType? of_a_dtype=None, ScalarType? of_b_dtype=None)"
    " -> (Tensor of_a, Tensor of_b)",
    formulas.recurrence_gradients,
    gate=replace(RECURRENCE_GATE, replayable=lambda named: not any(named.get("packs", ()))),
    primals=2,
    first_monoid=partial(recurrence, options=Recurrence(stored=True)),
    monoid=lambda dtype, packs: recurrence(dtype, Recurrence(adjoint=True, both=True, packs=packs)),
    transposed=True,
    exclusive=True,
)

_tangent = two_passes(
    "_recurrence_tangent(Tensor a, Tensor b, Tensor of_a, Tensor of_b, int? dim=None, *, bool reverse=False, "
    "ScalarType? out_dtype=None) -> Tensor",
    formulas.recurrence_tangent,
    gate=RECURRENCE_GATE,
    primals=2,
    first_monoid=partial(recurrence, options=Recurrence(stored=True)),
    monoid=partial(recurrence, options=Recurrence(tangent=True), quick=False),
)


def to_be_summed(g: Tensor, shapes: Sequence[Sequence[int]], wanted: Sequence[bool]) -> list[bool]:
    return [flag and bool(broadcast_dims(shape, g)) for shape, flag in zip(shapes, wanted)]


def both_gradients(
    op: OpFunction, *operands: Tensor, packs: Sequence[bool], **params: Any
) -> tuple[Tensor, Tensor]:
    """Of a and b. The last operand is the incoming one, whose type they have unless they are packed."""
    of_a, of_b = (widest(*operands) if is_summed else operands[-1].dtype for is_summed in packs)
    return op(*operands, packs=packs, of_a_dtype=of_a, of_b_dtype=of_b, **params)


@dataclass
class RecurrenceDerivatives(Derivatives):
    """Both gradients share the adjoint."""

    options: tuple[str, ...]

    def needs(self, operand: int, forward: bool) -> Sequence[str]:
        return *(("a", "b") if operand == 0 else ("a",)), "shapes", "dim", *self.options

    def _settings(self, saved: Saved) -> tuple[int | None, bool, bool]:
        return saved["dim"], saved.get("reverse", False), saved.get("exclusive", False)

    def _states_before(self, saved: Saved) -> Tensor:
        return recur(saved["a"], saved["b"], *self._settings(saved)[:2], True)

    def _composed(self, g: Tensor, saved: Saved, wanted: Sequence[bool]) -> Tensors:
        of_b = adjoint(g, saved["a"], *self._settings(saved))
        return mul(of_b, self._states_before(saved)) if wanted[0] else None, of_b

    def _fused(self, g: Tensor, saved: Saved, wanted: Sequence[bool], packs: Sequence[bool]) -> Tensors:
        g, a, (dim, reverse, _) = g.detach(), saved["a"].detach(), self._settings(saved)
        if not (wanted[0] or packs[1]):
            return None, scaled_adjoint(
                a, g.new_ones(()), g, dim=dim, reverse=not reverse, scaled_dtype=g.dtype
            )
        b = saved["b"].detach() if wanted[0] else g.new_zeros(())
        of_a, of_b = both_gradients(_gradients, a, b, g, dim=dim, reverse=reverse, packs=packs)
        return of_a if wanted[0] else None, of_b

    def backward(self, gradients: Tensors, saved: Saved, wanted: Sequence[bool]) -> Gradients:
        (g,) = gradients
        assert g is not None
        if saved.get("exclusive"):  # only within higher derivatives
            return self._composed(g, saved, wanted)
        packs = to_be_summed(g, saved["shapes"], wanted)
        found = self._fused(g, saved, wanted, packs)
        if not is_last_derivative(g, *(saved[name] for name in ("a", "b") if name in saved)):
            pairs = zip(found, self._composed(g, saved, wanted))
            found = [None if exact is None else with_derivatives_of(exact, other) for exact, other in pairs]
        return [Packed(x) if x is not None and is_summed else x for x, is_summed in zip(found, packs)]

    def jvp(self, tangents: Tensors, saved: Saved) -> Tensors:
        (of_a, of_b), a, (dim, reverse, exclusive) = tangents, saved["a"], self._settings(saved)
        if of_a is None:
            return [None if of_b is None else recur(a, of_b, dim, reverse, exclusive)]

        def composed() -> Tensor:
            share = recur(a, mul(of_a, self._states_before(saved)), dim, reverse, exclusive)
            return share if of_b is None else add(share, recur(a, of_b, dim, reverse, exclusive))

        if exclusive:
            return [composed()]
        operands = a, saved["b"], of_a, of_a.new_zeros(()) if of_b is None else of_b
        return [differentiable(_tangent, composed, *operands, dim=dim, reverse=reverse)]


_recurrence = register(
    ScanOp(
        schema=f"_recurrence(Tensor a, Tensor b, int? dim=None, *, {OPTIONS}) -> Tensor",
        **_RECURRENCE_STEP,
        monoid=partial(recurrence, options=Recurrence()),
        formula=formulas.recurrence,
        reference=partial(references.recurrence, zero_absorbs=True),
        result_type=float_result,
        derivatives=RecurrenceDerivatives(("reverse", "exclusive")),
    )
)

_PUBLIC: dict[str, Any] = {
    **_RECURRENCE_STEP,
    "monoid": partial(recurrence, options=Recurrence(absorbs=False)),
    "formula": formulas.linear_recurrence,
    "reference": references.recurrence,
    "result_type": float_result,
}

forwards = register(
    ScanOp(
        schema="linear_recurrence(Tensor a, Tensor b, int dim) -> Tensor",
        differences="Not in torch.",
        derivatives=RecurrenceDerivatives(()),
        **_PUBLIC,
    )
)

either_way = register(
    ScanOp(
        schema="_linear_recurrence(Tensor a, Tensor b, int dim, *, bool reverse=False) -> Tensor",
        public_name="linear_recurrence",
        derivatives=RecurrenceDerivatives(("reverse",)),
        **_PUBLIC,
    )
)
