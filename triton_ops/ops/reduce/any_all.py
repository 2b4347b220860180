"""any and all."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from triton_ops.kernels.reduce import reducers
from triton_ops.library import Gate
from triton_ops.library.gate import REDUCTION, Domain, Sampler
from triton_ops.ops.reduce.base import DIMS, Dims, reduction

__all__ = ["all", "any"]


def _logical(name: str, *, any_suffices: bool) -> Callable[..., Tensor]:
    def reference(self: Tensor, dim: Dims = None, **rest: Any) -> Tensor:
        if dim is None and rest == {"keepdim": False}:  # all that sparse tensors have
            return getattr(torch, name)(self)
        return getattr(torch, name)(self, dim, **rest)

    def mostly_undecided(x: Tensor, sampler: Sampler) -> Tensor:
        """About half of the results are true."""
        return ((sampler.uniform(x) < 0.7 / sampler.line_length) == any_suffices).to(x.dtype)

    return reduction(
        f"{name}(Tensor self, {DIMS}) -> Tensor",
        lambda *_, **__: reducers.logical(any_suffices=any_suffices),
        aten=[name],
        autocast=None,
        gate=Gate(REDUCTION, Domain(mostly_undecided, near_zero=False)),
        reference=reference,
        result_type=lambda self, **_: torch.uint8 if self.dtype == torch.uint8 else torch.bool,
        accepts_out=lambda _, out: out in (torch.bool, torch.uint8),
        same_bits=True,
        no_dims_are_all=False,
    )


_any = _logical("any", any_suffices=True)
_all = _logical("all", any_suffices=False)


def any(input: Tensor, dim: Dims = None, keepdim: bool = False, *, out: Tensor | None = None) -> Tensor:
    """Whether some element is not 0, as `torch.any`."""
    return _any(input, dim=dim, keepdim=keepdim, out=out)


def all(input: Tensor, dim: Dims = None, keepdim: bool = False, *, out: Tensor | None = None) -> Tensor:
    """Whether no element is 0, as `torch.all`."""
    return _all(input, dim=dim, keepdim=keepdim, out=out)
