"""Steps of composite ops' formulas that torch has no op for, or none that keeps to the range."""

import triton.language as tl
from torch import Tensor

from triton_ops._compat.language import jit
from triton_ops.kernels.math import exponents as in_kernels
from triton_ops.library.decomposition import formula_step
from triton_ops.library.register import REGISTERED
from triton_ops.ops import exponents
from triton_ops.ops.pointwise import powers
from triton_ops.ops.pointwise.base import formulas
from triton_ops.ops.pointwise.base.declare import FED_BY_AN_OP, entry
from triton_ops.ops.pointwise.base.promotion import floats_only


def _inverse_unit_in_aten(self: Tensor) -> Tensor:
    return exponents.power_of_two(-exponents.exponent_of(self), self.dtype)


@entry(
    "_inverse_unit(Tensor self) -> Tensor",
    reference=_inverse_unit_in_aten,
    types=floats_only,
    gate=FED_BY_AN_OP,
)
@jit
def _inverse_unit(x: tl.tensor) -> tl.tensor:
    exponent = tl.minimum(in_kernels.exponent_of(x), x.dtype.exponent_bias - 1)
    return in_kernels.power_of_two(-exponent, x.dtype)


inverse_unit = formula_step(_inverse_unit_in_aten, _inverse_unit)
"""The power of two that takes an fp32 or fp64 number near 1."""

exp = formula_step(formulas.exp, powers.exp)
quotient = formula_step(formulas.quotient, REGISTERED["_quotient"])
