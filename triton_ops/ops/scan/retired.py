"""Private ops that nothing calls any more, but that exported programs may name."""

import math

import torch
import triton.language as tl

from triton_ops import dtypes
from triton_ops._compat.language import jit
from triton_ops.kernels.scan import monoids
from triton_ops.library import register
from triton_ops.ops.pointwise.base.declare import FED_BY_AN_OP, diagonal, entry
from triton_ops.ops.scan import reference as references
from triton_ops.ops.scan.base import OPTIONS, SCAN_STEP, ScanOp, float_result
from triton_ops.ops.scan.recurrence import adjoint_op

adjoint_op(
    "_adjoint_recurrence(Tensor a, Tensor factor, Tensor g, int? dim=None, *, bool reverse=False, "
    "ScalarType? scaled_dtype=None, ScalarType? plain_dtype=None) -> (Tensor scaled, Tensor plain)",
    both=True,
)

register(
    ScanOp(
        schema=f"_log_weights(Tensor self, int? dim=None, *, {OPTIONS}) -> Tensor",
        **SCAN_STEP,
        monoid=monoids.log_weights,
        reference=references.cumulative(
            lambda x, dim: -x.to(dtypes.compute_type(x.dtype)).logcumsumexp(dim), math.inf
        ),
        result_type=lambda self: dtypes.compute_type(float_result(self)),
    )
)


@entry(
    "_quotient_if_normal(Tensor self, Tensor product, Tensor scanned) -> Tensor",
    reference=lambda self, product, scanned: torch.where(
        product.isfinite() & (product.abs() >= 2.0**-1022), product / self, scanned
    ),
    derivatives=diagonal(None, None, lambda g: g),  # both are the same function
    gate=FED_BY_AN_OP,
)
@jit
def _quotient_if_normal(x: tl.tensor, product: tl.tensor, scanned: tl.tensor) -> tl.tensor:
    normal = (tl.abs(product) >= tl.full((), 2.0**-1022, tl.float64)) & (tl.abs(product) < float("inf"))
    return tl.where(normal, product / x, scanned)
