"""linear_recurrence, and the form with options from which other scans' derivatives are built."""

import torch
from torch import Tensor

from triton_ops import dtypes
from triton_ops.kernels import monoids
from triton_ops.library import Param
from triton_ops.ops import scans_in_aten
from triton_ops.ops.arithmetic import add, mul
from triton_ops.ops.copies import to
from triton_ops.ops.pointwise import floats_only
from triton_ops.ops.scan import scan

DIM = Param("dim", "int?", None, keyword_only=False)
OPTIONS = (Param("reverse", "bool", False), Param("exclusive", "bool", False))


def float_result(*operands: Tensor) -> torch.dtype:
    return floats_only(*operands).result


def widened(x: Tensor) -> Tensor:
    """Between the steps of a derivative, a half would lose precision and range."""
    return to(x, dtypes.compute_type(x.dtype))


def recur(a: Tensor, b: Tensor, dim: int | None, reverse: bool, exclusive: bool) -> Tensor:
    return _recurrence(a, b, dim=dim, reverse=reverse, exclusive=exclusive)


def adjoint(g: Tensor, a: Tensor, dim: int | None, reverse: bool, exclusive: bool) -> Tensor:
    """The gradient of b. Each element of g reaches back through the gains from its own position on."""
    g = widened(g)
    if exclusive:
        return recur(a, g, dim, not reverse, True)
    return add(g, recur(a, mul(a, g), dim, not reverse, True))


def _grad_a(g: Tensor, a: Tensor, b: Tensor, dim: int | None, reverse: bool, exclusive: bool) -> Tensor:
    return mul(adjoint(g, a, dim, reverse, exclusive), recur(a, b, dim, reverse, True))


def _tangent_a(t: Tensor, a: Tensor, b: Tensor, dim: int | None, reverse: bool, exclusive: bool) -> Tensor:
    return recur(a, mul(t, recur(a, b, dim, reverse, True)), dim, reverse, exclusive)


def _tangent_b(t: Tensor, a: Tensor, dim: int | None, reverse: bool, exclusive: bool) -> Tensor:
    return recur(a, t, dim, reverse, exclusive)


_recurrence = scan(
    "_recurrence",
    monoids.recurrence,
    scans_in_aten.recurrence,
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


def linear_recurrence(a: Tensor, b: Tensor, dim: int) -> Tensor:
    """``h[t] = a[t] * h[t - 1] + b[t]`` along `dim`, from h = 0. `a` and `b` broadcast."""
    return _linear_recurrence(a, b, dim=dim)
