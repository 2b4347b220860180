"""Judges a result: eager decides its metadata, and float64 its values."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from triton_ops import dtypes

MARGIN_ULPS = 2
"""By how many units in the last place our error may exceed eager's, element by element."""

NOISE_ULPS = 16
"""The error allowed to a running result: in the last place of its accumulator, at its largest."""

_CHUNK = 1 << 26


def in_float64(function: Callable[..., Tensor], args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
    def widen(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(widen, value))
        return value.double() if isinstance(value, Tensor) and value.is_floating_point() else value

    if (dtype := kwargs.get("dtype")) and dtype.is_floating_point:  # it applies to the first argument
        args, kwargs = (args[0].to(dtype), *args[1:]), {**kwargs, "dtype": torch.float64}
    return function(*map(widen, args), **kwargs)


def real_strides(tensor: Tensor) -> tuple[int, ...]:
    """The strides that say where an element is."""
    return tuple(stride for size, stride in zip(tensor.shape, tensor.stride()) if size > 1 and tensor.numel())


def metadata_mismatch(ours: Tensor, eager: Tensor, *, strides: bool = True) -> str | None:
    for name in ("shape", "dtype", "device"):
        if getattr(ours, name) != getattr(eager, name):
            return f"{name} is {getattr(ours, name)}, and eager's is {getattr(eager, name)}"
    if strides and real_strides(ours) != real_strides(eager):
        return f"strides are {ours.stride()}, and eager's are {eager.stride()}"
    return None


def value_mismatch(
    ours: Tensor, eager: Tensor, exact: Callable[[], Tensor], atol: float | Tensor = 0
) -> str | None:
    """`exact` gives the float64 result. It is called only if some element is not eager's."""
    if ours.numel() > _CHUNK and torch.equal(ours, eager):  # spares the temporaries below
        return None
    wrong = ours != eager
    if ours.is_floating_point():
        wrong &= ~(ours.isnan() & eager.isnan())
        if wrong.any():
            wrong &= ~_is_accurate(ours, eager, exact(), atol)
    if not wrong.any():
        return None
    first = tuple(wrong.nonzero()[0].tolist())
    return (
        f"{int(wrong.sum())} of {wrong.numel()} elements differ; at {list(first)} "
        f"ours is {ours[first].item()} and eager's is {eager[first].item()}"
    )


def _is_accurate(ours: Tensor, eager: Tensor, exact: Tensor, atol: float | Tensor) -> Tensor:
    info = torch.finfo(ours.dtype)
    rounded = exact.to(ours.dtype)
    exact = exact.double()
    allowed = (
        (eager - exact).abs().nan_to_num(0, 0) + MARGIN_ULPS * info.eps * (exact.abs() + info.tiny) + atol
    )
    close = exact.isfinite() & ((ours - exact).abs() <= allowed)
    return close | (ours == rounded) | (ours.isnan() & exact.isnan())


def running_mismatch(ours: Tensor, exact: Tensor) -> str | None:
    """For scans. Their errors carry over between elements, and eager's are too large to go by."""
    if not ours.is_floating_point() or not ours.numel():
        return value_mismatch(ours, exact.to(ours.dtype), lambda: exact)
    largest = exact.abs().nan_to_num(0, 0).max().item()
    noise = NOISE_ULPS * torch.finfo(dtypes.compute_type(ours.dtype)).eps * largest
    return value_mismatch(ours, exact.to(ours.dtype), lambda: exact, noise)


def scan_mismatch(
    ours: Any, reference: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
) -> str | None:
    """`mismatch` for a scan, which may also return indices."""
    results = ours, reference(*args, **kwargs), in_float64(reference, args, kwargs)
    for mine, eager, exact in zip(*(each if isinstance(each, tuple) else (each,) for each in results)):
        if problem := metadata_mismatch(mine, eager.contiguous()) or running_mismatch(mine, exact):
            return problem
    return None


def reduction_mismatch(
    ours: Any, reference: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
) -> str | None:
    """`mismatch` for a reduction. Terms may cancel, so its noise goes by the result for their magnitudes."""
    x, *rest = args
    magnitudes = (x.abs() if x.is_floating_point() else x, *rest)
    exact, scale = (in_float64(reference, each, kwargs) for each in (args, magnitudes))
    results = ours, reference(*args, **kwargs), exact, scale
    for mine, eager, exact, scale in zip(*(each if isinstance(each, tuple) else (each,) for each in results)):
        noise: float | Tensor = 0
        if mine.is_floating_point():
            noise = (
                NOISE_ULPS * torch.finfo(dtypes.compute_type(mine.dtype)).eps * scale.abs().nan_to_num(0, 0)
            )
        problem = metadata_mismatch(mine, eager.contiguous()) or value_mismatch(
            mine, eager, exact.clone, noise
        )
        if problem:
            return problem
    return None


def mismatch(
    ours: Tensor,
    reference: Callable[..., Tensor],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    *,
    strides: bool = True,
    atol: float | Tensor = 0,
) -> str | None:
    """What is wrong with `ours` as the result of `reference(*args, **kwargs)`, if anything."""
    eager = reference(*args, **kwargs)
    return metadata_mismatch(ours, eager, strides=strides) or value_mismatch(
        ours, eager, lambda: in_float64(reference, args, kwargs), atol
    )
