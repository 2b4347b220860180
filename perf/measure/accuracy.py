"""Each pointwise op's worst error against float64, in units in the last place, beside eager's."""

from typing import Any

import torch
from torch import Tensor

import registry
from triton_ops import dtypes
from triton_ops.testing.compare import in_float64

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_SAMPLES = 1 << 22


def _samples(dtype: torch.dtype) -> Tensor:
    """Half are random bit patterns, which for a half type include every value. The rest are normal."""
    if dtype == torch.bool:
        return torch.rand(2 * _SAMPLES, device="cuda") < 0.5
    info = torch.finfo(dtype)
    special = [0.0, info.tiny * info.eps, info.tiny, 0.5, 1.0, 2.0, 3.0, info.max, torch.inf, torch.nan]
    pool = torch.tensor(special, dtype=dtype, device="cuda")
    picked = torch.cat([pool, -pool])[torch.randint(2 * len(pool), (1 << 16,), device="cuda")]
    count = _SAMPLES - len(picked)
    bits = torch.randint(256, (count * dtype.itemsize,), dtype=torch.uint8, device="cuda").view(dtype)
    samples = torch.cat([picked, bits, (3 * torch.randn(_SAMPLES, device="cuda")).to(dtype)])
    return samples.masked_fill(samples.isnan(), torch.nan)  # widening to float64 can lose a NaN's sign


def ulps(result: Tensor, exact: Tensor) -> Tensor:
    """Infinite where a NaN or an infinity is wrong or missing."""
    info, rounded = torch.finfo(result.dtype), exact.to(result.dtype)
    unit = exact.abs().clamp(info.tiny, info.max).log2().floor().exp2() * info.eps
    errors = ((result.double() - exact).abs() / unit).nan_to_num(torch.inf, torch.inf)
    agree = (result == rounded) | (result.isnan() & exact.isnan())
    return errors.masked_fill(agree & ~result.isfinite(), 0)


def worst_errors() -> list[dict[str, Any]]:
    rows = []
    for entry in registry.POINTWISE:
        if torch.float32 not in entry.dtypes or not entry.differentiable or entry.name == "to":
            continue
        row: dict[str, Any] = {"name": entry.id}
        for dtype in DTYPES:
            torch.manual_seed(0)
            operands = entry.make_operands(lambda _, dtype: _samples(dtype), dtype)
            kwargs = dict(entry.kwargs)
            if entry.name == "nan_to_num":  # float64 has other limits
                kwargs = {"posinf": torch.finfo(dtype).max, "neginf": torch.finfo(dtype).min}
            exact = in_float64(entry.precise or entry.eager, operands, kwargs)
            cell = row[dtypes.short_name(dtype)] = {}
            for label, function in (("ours", entry.ours), ("eager", entry.eager)):
                errors = ulps(function(*operands, **kwargs), exact)
                cell[label] = {
                    "ulps": errors.nan_to_num(posinf=0).max().item(),
                    "lost": int(errors.isinf().sum()),
                }
        rows.append(row)
    return rows
