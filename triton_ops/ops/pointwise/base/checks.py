"""Checks for the values that eager refuses: numbers beyond a type's range, and integer divisors of 0."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from triton_ops import dtypes
from triton_ops._compat.compiler import require
from triton_ops._compat.device import assert_on_device
from triton_ops.library.checks import is_on_host
from triton_ops.library.op import NumberCheck
from triton_ops.ops.pointwise.base.promotion import Range


def number_check(label: str, dtype: torch.dtype, bounds: Range) -> NumberCheck:
    """`label` names the op and its argument. A symbolic number passes, so that it stays variable."""
    low, high, complaint = bounds
    is_integer = dtype in dtypes.INTEGERS
    least_float = max(low, 0) if dtype == torch.uint8 else low  # only integers wrap around

    def check(number: Any) -> None:
        if type(number) is int:
            fits = low <= number <= high
        elif type(number) is float:
            fits = least_float <= number <= high or not (is_integer or math.isfinite(number))
        else:
            return
        if not fits:
            raise RuntimeError(f"triton_ops.{label}={number} {complaint}")

    return NumberCheck(check, lambda number: (least_float if type(number) is float else low, high))


def may_exceed(given: torch.dtype, dtype: torch.dtype) -> bool:
    if given.is_floating_point and dtype in dtypes.INTEGERS:
        return True
    (least, most), (low, high) = dtypes.number_range(given), dtypes.number_range(dtype)
    return given != torch.bool and (least < low or most > high)


def single_check(label: str, dtype: torch.dtype, bounds: Range) -> Callable[[Tensor], None]:
    """For a 0-dim tensor that eager reads as a number."""
    check_number = number_check(label, dtype, bounds)

    def check(single: Tensor) -> None:
        if is_on_host(single):
            return check_number(single.item())
        low = max(bounds.low, 0) if dtype == torch.uint8 and single.is_floating_point() else bounds.low
        wide = single.double()
        fits = wide.clamp(float(low), float(bounds.high)) == wide
        if dtype.is_floating_point:
            fits |= ~wide.isfinite()
        assert_on_device(fits, f"triton_ops.{label} {bounds.complaint}")

    return check


def divisor_check(name: str, dtype: torch.dtype, quotients: int) -> NumberCheck:
    """For a number, or a tensor on the host. It counts as what it wraps around to in `dtype`."""
    message, modulus = f"triton_ops.{name}: ZeroDivisionError", 256**dtype.itemsize

    def check(divisor: Any) -> None:
        if isinstance(divisor, Tensor):
            usable = bool(divisor.to(dtype).all())
        else:
            usable = (divisor % modulus if isinstance(divisor, int) else divisor) != 0
        if usable is not True:
            require(usable | (quotients == 0), message)

    return NumberCheck(check, lambda divisor: (1, modulus - 1) if divisor > 0 else (1 - modulus, -1))


def of_another_type(self: Tensor, *others: Any) -> str | None:
    """For routing an op whose last operand is a fill value."""
    is_other = isinstance(others[-1], Tensor) and others[-1].dtype != self.dtype
    return "a value of another type, which may overflow" if is_other else None
