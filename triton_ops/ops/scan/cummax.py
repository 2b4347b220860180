"""cummax and cummin."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from triton_ops.kernels.scan import cumsum as cumsum_monoids, monoids
from triton_ops.library import Gate
from triton_ops.library.function import OpFunction
from triton_ops.library.gate import NOISY_SCAN, SCAN, WITH_TIES
from triton_ops.ops.scan import formulas, reference as references
from triton_ops.ops.scan.base import SCAN_STEP, flattened, scan

__all__ = ["cummax", "cummin"]

# Equal indices are neighbours, so the derivatives are scans too: no gather, and no atomic scatter.


def _spread(x: Tensor, indices: Tensor, dim: int | None) -> Tensor:
    return _spread_runs(flattened(x, dim), indices, dim=dim)


def _collect(x: Tensor, indices: Tensor, dim: int | None) -> Tensor:
    return _collect_runs(x, indices, dim=dim)


def _runs(name: str, *, collect: bool) -> OpFunction:
    itself, transposed = (_collect, _spread) if collect else (_spread, _collect)
    return scan(
        f"{name}(Tensor x, Tensor indices, int? dim=None) -> Tensor",
        cumsum_monoids.run_totals if collect else monoids.run_starts,
        **SCAN_STEP | {"gate": Gate(NOISY_SCAN, replayable=False)},
        reference=references.collect_runs if collect else references.spread_runs,
        formula=formulas.collect_runs if collect else None,
        reverse=collect,
        result_type=lambda x, indices: x.dtype,
        grads=(transposed, None),
        tangents=(itself, None),
    )


def _extremum(name: str, *, largest: bool) -> OpFunction:
    return scan(
        f"{name}(Tensor self, int? dim=None) -> (Tensor values, Tensor indices)",
        partial(monoids.extremum, largest=largest),
        aten=[name],
        autocast=None,
        gate=Gate(SCAN, WITH_TIES),
        differences="Has `dim=None`.",
        reference=references.extremum(getattr(torch, name)),
        has_out=True,
        result_type=lambda self: self.dtype,
        grads=(lambda g, indices, shape, dim: _collect(g, indices, dim).view(shape),),
        tangents=(_spread,),
    )


_spread_runs = _runs("_spread_runs", collect=False)
_collect_runs = _runs("_collect_runs", collect=True)
_cummax = _extremum("cummax", largest=True)
_cummin = _extremum("cummin", largest=False)


def cummax(
    input: Tensor, dim: int | None = None, *, out: Sequence[Tensor] | None = None
) -> torch.return_types.cummax:
    """Running maxima and their indices, as `torch.cummax`. `dim=None` scans the flattened tensor."""
    return torch.return_types.cummax(_cummax(input, dim=dim, out=out))


def cummin(
    input: Tensor, dim: int | None = None, *, out: Sequence[Tensor] | None = None
) -> torch.return_types.cummin:
    """Running minima and their indices, as `torch.cummin`. `dim=None` scans the flattened tensor."""
    return torch.return_types.cummin(_cummin(input, dim=dim, out=out))
