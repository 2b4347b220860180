"""The ops that give bool: comparisons, logic, and tests for special values."""

from typing import Any

import triton.language as tl
from torch import Tensor

from triton_ops._compat.language import jit
from triton_ops.library import Gate
from triton_ops.library.gate import ROUNDED_ONCE
from triton_ops.ops.pointwise.base.declare import NUMBER_SECOND, binary, entry, unary
from triton_ops.ops.pointwise.base.promotion import predicate

__all__ = [
    "eq", "eq_", "ge", "ge_", "gt", "gt_", "isfinite", "isinf", "isnan", "le", "le_", "logical_and",
    "logical_and_", "logical_not", "logical_not_", "logical_or", "logical_or_", "logical_xor", "logical_xor_",
    "lt", "lt_", "ne", "ne_",
]  # fmt: skip


@jit
def _relate(a: tl.tensor, b: tl.tensor, name: tl.constexpr) -> tl.tensor:
    if name == "eq":
        return a == b
    elif name == "ne":
        return a != b
    elif name == "lt":
        return a < b
    elif name == "le":
        return a <= b
    elif name == "gt":
        return a > b
    else:
        return a >= b


_COMPARISON: dict[str, Any] = {
    "numbers": NUMBER_SECOND,
    "takes_symbolic_floats": True,
    "same_bits": True,
    "gate": Gate(ROUNDED_ONCE, thresholds=True),
}

eq, eq_ = binary("eq", _relate, predicate, **_COMPARISON)
ne, ne_ = binary("ne", _relate, predicate, **_COMPARISON)
lt, lt_ = binary("lt", _relate, predicate, **_COMPARISON)
le, le_ = binary("le", _relate, predicate, **_COMPARISON)
gt, gt_ = binary("gt", _relate, predicate, **_COMPARISON)
ge, ge_ = binary("ge", _relate, predicate, **_COMPARISON)


@jit
def _connect(a: tl.tensor, b: tl.tensor, name: tl.constexpr) -> tl.tensor:
    if name == "logical_and":
        return (a != 0) & (b != 0)
    elif name == "logical_or":
        return (a != 0) | (b != 0)
    else:
        return (a != 0) ^ (b != 0)


logical_and, logical_and_ = binary("logical_and", _connect, predicate, same_bits=True)
logical_or, logical_or_ = binary("logical_or", _connect, predicate, same_bits=True)
logical_xor, logical_xor_ = binary("logical_xor", _connect, predicate, same_bits=True)


@jit
def _logical_not(x: tl.tensor) -> tl.tensor:
    return x == 0


logical_not, logical_not_ = unary("logical_not", _logical_not, predicate, casts_to_out=True, same_bits=True)


@jit
def _classify(x: tl.tensor, name: tl.constexpr) -> tl.tensor:
    if not x.dtype.is_floating():
        return tl.full(x.shape, name == "isfinite", tl.int1)
    elif name == "isnan":
        return x != x
    elif name == "isinf":
        return tl.abs(x) == float("inf")
    else:
        return tl.abs(x) < float("inf")


_isnan = entry(
    "isnan(Tensor self) -> Tensor",
    types=predicate,
    has_out=False,
    same_bits=True,
    gate=Gate(ROUNDED_ONCE),
)(_classify)
_isinf = entry(
    "isinf(Tensor self) -> Tensor",
    types=predicate,
    has_out=False,
    same_bits=True,
    gate=Gate(ROUNDED_ONCE),
)(_classify)
_isfinite = entry(
    "isfinite(Tensor self) -> Tensor",
    types=predicate,
    has_out=False,
    same_bits=True,
    gate=Gate(ROUNDED_ONCE),
)(_classify)


def isnan(input: Tensor) -> Tensor:
    """As `torch.isnan`."""
    return _isnan(input)


def isinf(input: Tensor) -> Tensor:
    """As `torch.isinf`."""
    return _isinf(input)


def isfinite(input: Tensor) -> Tensor:
    """As `torch.isfinite`."""
    return _isfinite(input)
