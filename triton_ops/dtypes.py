"""The dtypes that kernels cover, and eager's rules for mixing them."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

Number = bool | int | float | complex
Operand = Tensor | Number

HALVES = (torch.float16, torch.bfloat16)
FLOATS = (*HALVES, torch.float32, torch.float64)
INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
SUPPORTED = (torch.bool, *INTEGERS, *FLOATS)
_FLOAT32_MAX = torch.finfo(torch.float32).max


def short_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def dtype_of(operand: Operand) -> torch.dtype:
    """A tensor's dtype, or the one that a Python number promotes as."""
    if isinstance(operand, Tensor):
        return operand.dtype
    if isinstance(operand, bool | torch.SymBool):
        return torch.bool
    if isinstance(operand, int | torch.SymInt):
        return torch.int64
    return torch.result_type(operand, operand) if isinstance(operand, complex) else torch.get_default_dtype()


def result_type(operands: Iterable[Operand]) -> torch.dtype:
    """`torch.result_type` for any number of operands.

    Tensors with dims outrank 0-dim tensors, which outrank numbers. A lower rank has a say only
    if it brings a higher kind: bool < integer < float < complex.
    """
    by_rank: dict[int, torch.dtype] = {}
    for operand in operands:
        rank = 2 if not isinstance(operand, Tensor) else 1 if operand.ndim == 0 else 0
        dtype = dtype_of(operand)
        by_rank[rank] = torch.promote_types(by_rank.get(rank, dtype), dtype)
    ranked = [by_rank[rank] for rank in sorted(by_rank)]
    result, real = max(ranked, key=_kind), next((each for each in ranked if not is_integral(each)), None)
    return real.to_complex() if real and result.is_complex else result


def _kind(dtype: torch.dtype) -> int:
    return 3 if dtype.is_complex else 2 if dtype.is_floating_point else 0 if dtype == torch.bool else 1


def is_integral(dtype: torch.dtype) -> bool:
    return _kind(dtype) < 2


def of_sum(dtype: torch.dtype) -> torch.dtype:
    return torch.int64 if is_integral(dtype) else dtype


def of_partial_sum(dtype: torch.dtype) -> torch.dtype:
    """In which shards hand over their parts of a sum, so that it is rounded once."""
    return compute_type(of_sum(dtype))


def floating(dtype: torch.dtype) -> torch.dtype:
    return torch.get_default_dtype() if is_integral(dtype) else dtype


def compute_type(dtype: torch.dtype) -> torch.dtype:
    """The type that arithmetic on `dtype` runs in. Triton's one-bit arithmetic wraps at 2."""
    return torch.float32 if dtype in HALVES else torch.uint8 if dtype == torch.bool else dtype


def number_range(dtype: torch.dtype) -> tuple[float, float]:
    """The finite numbers that eager converts to `dtype` without an overflow error."""
    if dtype == torch.bool:
        return -math.inf, math.inf
    if not is_integral(dtype):
        return torch.finfo(dtype).min, torch.finfo(dtype).max
    info = torch.iinfo(dtype)
    return info.min or -info.max, info.max  # negative numbers wrap around in unsigned types


def fills_range(dtype: torch.dtype, wide: torch.dtype) -> bool:
    """Whether values of `dtype` reach so far that their sums or squares can leave the range of `wide`."""
    return dtype.is_floating_point and torch.finfo(dtype).max > torch.finfo(wide).max ** 0.25


def needs_float64(value: object) -> bool:
    """Whether an argument may lie outside the normal range of fp32, though the result can still be fp32."""
    if type(value) is float:
        return 0 < abs(value) < 2.0**-126 or _FLOAT32_MAX < abs(value) < math.inf
    return isinstance(value, Tensor) and value.dtype == torch.float64


def kind_of_number(number: object) -> object:
    """What a plan may depend on, of a number that is only a kernel's argument."""
    return torch.float64 if type(number) is float and needs_float64(number) else type(number)
