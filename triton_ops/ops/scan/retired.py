"""Private ops that nothing calls any more, but that exported programs may name."""

import math

import torch
import triton.language as tl

from triton_ops import dtypes
from triton_ops._compat.language import jit
from triton_ops.kernels.scan import monoids
from triton_ops.library import register
from triton_ops.ops.pointwise.base.declare import diagonal, entry
from triton_ops.ops.scan import reference as references
from triton_ops.ops.scan.base import DIM, OPTIONS, ScanOp, float_result
from triton_ops.ops.scan.linear_recurrence import adjoint_op

adjoint_op("_adjoint_recurrence", "scaled", "plain")

register(
    ScanOp(
        name="_log_weights",
        monoid=monoids.log_weights,
        reference=references.cumulative(
            lambda x, dim: -x.to(dtypes.compute_type(x.dtype)).logcumsumexp(dim), math.inf
        ),
        operands=("self",),
        params=(DIM, *OPTIONS),
        result_type=lambda self: dtypes.compute_type(float_result(self)),
    )
)


@entry(
    reference=lambda self, product, scanned: torch.where(
        product.isfinite() & (product.abs() >= 2.0**-1022), product / self, scanned
    ),
    name="_quotient_if_normal",
    operands=("self", "product", "scanned"),
    derivatives=diagonal(None, None, lambda g: g),  # both are the same function
)
@jit
def _quotient_if_normal(x: tl.tensor, product: tl.tensor, scanned: tl.tensor) -> tl.tensor:
    normal = (tl.abs(product) >= tl.full((), 2.0**-1022, tl.float64)) & (tl.abs(product) < float("inf"))
    return tl.where(normal, product / x, scanned)
