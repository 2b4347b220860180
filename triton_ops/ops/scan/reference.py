"""The scans with their options, in aten's ops: the references, and what other dtypes fall back to."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from triton_ops import dtypes
from triton_ops.library.checks import check_dtype
from triton_ops.library.writes import written


def _with_options(
    scan: Callable[..., Tensor],
    identity: float,
    operands: Any,
    dim: int | None,
    reverse: bool,
    exclusive: bool,
) -> Tensor:
    operands = torch.broadcast_tensors(*operands)
    if dim is None:
        operands, dim = [x.flatten() for x in operands], 0
    result = scan(*(x.flip(dim) if reverse else x for x in operands), dim)
    if exclusive and result.numel():
        result = result.roll(1, dim) if result.ndim else result.clone()
        (result.select(dim, 0) if result.ndim else result).fill_(identity)
    return (result.flip(dim) if reverse else result).contiguous()


def cumulative(function: Callable[..., Tensor], identity: float) -> Callable[..., Tensor]:
    def reference(
        self: Tensor,
        dim: int | None = None,
        reverse: bool = False,
        exclusive: bool = False,
        out: Tensor | None = None,
        **dtype: torch.dtype,
    ) -> Tensor:
        if out is not None and function is not torch.logcumsumexp:
            dtype.setdefault("dtype", out.dtype)
        result = _with_options(
            lambda x, d: function(x, d, **dtype), identity, [self], dim, reverse, exclusive
        )
        if out is not None:
            check_dtype("out", out, result.dtype)
        return written(result, out)

    return reference


def in_place(reference: Callable[..., Tensor], name: str) -> Callable[..., Tensor]:
    def write(self: Tensor, **params: Any) -> Tensor:
        result = reference(self.clone(), **{"dtype": self.dtype, **params})
        check_dtype("the input", self, result.dtype)
        return self.copy_(result)

    write.__name__ = name
    return write


def extremum(function: Callable[..., Any]) -> Callable[..., tuple[Tensor, ...]]:
    def reference(self: Tensor, dim: int | None = None, **out: Any) -> tuple[Tensor, ...]:
        return tuple(function(self.flatten(), 0, **out) if dim is None else function(self, dim, **out))

    return reference


def _doubling(
    combine: Callable[..., tuple[Tensor, ...]], state: tuple[Tensor, ...], dim: int
) -> tuple[Tensor, ...]:
    state = tuple(part.to(dtypes.compute_type(part.dtype)) for part in state)
    length, reach = state[0].shape[dim] if state[0].ndim else 1, 1
    while reach < length:
        joined = combine(*(part.narrow(dim, start, length - reach) for start in (0, reach) for part in state))
        state = tuple(torch.cat([part.narrow(dim, 0, reach), rest], dim) for part, rest in zip(state, joined))
        reach *= 2
    return state


def _times(a: Tensor, b: Tensor) -> Tensor:
    """A run's gain may overflow where the state is 0, and that must not make NaN."""
    return torch.where(((a == 0) & b.isinf()) | (a.isinf() & (b == 0)), 0, a * b)


def recurrence(
    a: Tensor,
    b: Tensor,
    dim: int | None = None,
    reverse: bool = False,
    exclusive: bool = False,
    zero_absorbs: bool = False,
) -> Tensor:
    dtype = dtypes.result_type((a, b))
    wide = torch.promote_types(
        dtype, torch.float64 if b.is_cpu else torch.float32
    )  # not all devices have fp64

    def combine(h: Tensor, gain: Tensor, next_h: Tensor, next_gain: Tensor) -> tuple[Tensor, ...]:
        if zero_absorbs:
            h = torch.where((next_gain == 0) & h.isnan(), 0, h)
        return _times(next_gain, h) + next_h, _times(gain, next_gain)

    def scan(a: Tensor, b: Tensor, dim: int) -> Tensor:
        return _doubling(combine, (b.to(wide), a.to(wide)), dim)[0].to(dtype)

    return _with_options(scan, 0, [a, b], dim, reverse, exclusive)


def times_absorbing(self: Tensor, other: Tensor) -> Tensor:
    return torch.where((self == 0) | (other == 0), 0, self * other)


def adjoint(
    a: Tensor,
    factor: Tensor,
    g: Tensor,
    dim: int | None = None,
    reverse: bool = False,
    *,
    both: bool,
    **types: Any,
) -> Any:
    result = dtypes.result_type((a, factor, g))
    a, factor, g = torch.broadcast_tensors(*(x.to(dtypes.compute_type(result)) for x in (a, factor, g)))
    plain = recurrence(a, times_absorbing(a, g), dim, reverse, exclusive=True, zero_absorbs=True)
    plain, factor = plain + g.reshape(plain.shape), factor.reshape(plain.shape)
    scaled = plain * factor if both else times_absorbing(plain, factor)
    scaled = scaled.to(types.get("scaled_dtype") or result).contiguous()
    return (scaled, plain.to(types.get("plain_dtype") or result).contiguous()) if both else scaled


def spread_runs(x: Tensor, indices: Tensor, dim: int | None = None) -> Tensor:
    return x.gather(dim or 0, indices)


def collect_runs(x: Tensor, indices: Tensor, dim: int | None = None) -> Tensor:
    return x.new_zeros(x.shape).scatter_add_(dim or 0, indices, x)
