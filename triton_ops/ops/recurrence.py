"""linear_recurrence, and the form with options from which other scans' derivatives are built."""

from functools import partial

import torch
import triton.language as tl
from torch import Tensor

from triton_ops import dtypes
from triton_ops._compat import jit
from triton_ops.dtypes import Operand
from triton_ops.kernels import monoids
from triton_ops.library import Param
from triton_ops.library.caller import as_number
from triton_ops.ops import scans_in_aten
from triton_ops.ops.pointwise.arithmetic import add, mul
from triton_ops.ops.pointwise.copies import to
from triton_ops.ops.pointwise.entries import diagonal, entry
from triton_ops.ops.pointwise.promotion import floats_only
from triton_ops.ops.scan import scan

DIM = Param("dim", "int?", None, keyword_only=False)
OPTIONS = (Param("reverse", "bool", False), Param("exclusive", "bool", False))


def float_result(*operands: Tensor) -> torch.dtype:
    return floats_only(*operands).result


@entry(
    reference=lambda self, other: torch.where((self == 0) | (other == 0), 0, self * other),
    name="_mul_absorbing",
    operands=("self", "other"),
    derivatives=diagonal(lambda g, other: mul(g, other), lambda g, self: mul(g, self)),
)
@jit
def mul_absorbing(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """0 where either factor is 0, even if the other has overflowed."""
    return tl.where((a == 0) | (b == 0), 0, a * b)


def recur(a: Tensor, b: Tensor, dim: int | None, reverse: bool, exclusive: bool) -> Tensor:
    return _recurrence(a, b, dim=dim, reverse=reverse, exclusive=exclusive)


def adjoint(g: Tensor, a: Tensor, dim: int | None, reverse: bool, exclusive: bool) -> Tensor:
    """The gradient of b. Each element of g reaches back through the gains from its own position on."""
    g = to(g, dtypes.compute_type(g.dtype))  # a half would lose precision and range between the steps
    if exclusive:
        return recur(a, g, dim, not reverse, True)
    return add(g, recur(a, mul_absorbing(a, g), dim, not reverse, True))


def _grad_a(g: Tensor, a: Tensor, b: Tensor, dim: int | None, reverse: bool, exclusive: bool) -> Tensor:
    return mul(adjoint(g, a, dim, reverse, exclusive), recur(a, b, dim, reverse, True))


def _tangent_a(t: Tensor, a: Tensor, b: Tensor, dim: int | None, reverse: bool, exclusive: bool) -> Tensor:
    return recur(a, mul(t, recur(a, b, dim, reverse, True)), dim, reverse, exclusive)


def _tangent_b(t: Tensor, a: Tensor, dim: int | None, reverse: bool, exclusive: bool) -> Tensor:
    return recur(a, t, dim, reverse, exclusive)


_recurrence = scan(
    "_recurrence",
    partial(monoids.recurrence, zero_absorbs=True),
    partial(scans_in_aten.recurrence, zero_absorbs=True),
    operands=("a", "b"),
    params=(DIM, *OPTIONS),
    result_type=float_result,
    grads=(_grad_a, adjoint),
    tangents=(_tangent_a, _tangent_b),
)

_linear_recurrence = scan(
    "linear_recurrence",
    monoids.recurrence,
    scans_in_aten.recurrence,
    operands=("a", "b"),
    params=(Param("dim", "int", keyword_only=False),),
    result_type=float_result,
    grads=(
        lambda g, a, b, dim: _grad_a(g, a, b, dim, False, False),
        lambda g, a, dim: adjoint(g, a, dim, False, False),
    ),
    tangents=(
        lambda t, a, b, dim: _tangent_a(t, a, b, dim, False, False),
        lambda t, a, dim: _tangent_b(t, a, dim, False, False),
    ),
)


def _beside(name: str, operand: Operand, other: Tensor) -> Tensor:
    """A number, or a 0-dim tensor on the CPU, as a tensor on the other operand's device."""
    if isinstance(operand, Tensor):
        return operand.to(other.device) if operand.is_cpu and not operand.ndim else operand
    number = as_number("linear_recurrence", name, operand)
    dtype = dtypes.result_type((other, number))
    return other.new_full((), number, dtype=dtypes.compute_type(dtype) if other.ndim else dtype)


def linear_recurrence(a: Operand, b: Operand, dim: int) -> Tensor:
    """``h[t] = a[t] * h[t - 1] + b[t]`` along `dim`, from h = 0. Operands may broadcast or be numbers."""
    if isinstance(b, Tensor):
        a = _beside("a", a, b)
    if isinstance(a, Tensor):
        b = _beside("b", b, a)
    return _linear_recurrence(a, b, dim=dim)
