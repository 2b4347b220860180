"""The functions of the vendor's math library, and the steps that our own are built of.

NumPy stands in when interpreted. With `half_result`, a result is bound for a 16-bit type, and the GPU's quick
approximations are good enough.
"""

import functools
import math
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.language.extra import libdevice

from triton_ops._compat import language
from triton_ops._compat.language import jit

_IN_NUMPY: dict[str, Any] = {
    "erf": np.vectorize(math.erf, otypes=[float]),
    "erfc": np.vectorize(math.erfc, otypes=[float]),
    "erfcx": lambda x: torch.special.erfcx(torch.from_numpy(x)).numpy(),
    "fma": lambda a, b, c: a.astype(np.longdouble) * b + c,
    "nearbyint": np.rint,
    "pow": np.power,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    **{name: getattr(np, "arc" + name[1:]) for name in "asin acos atan atan2 asinh acosh atanh".split()},
}


def _in_numpy(name: Any, *arguments: tl.tensor) -> tl.tensor:
    name = getattr(name, "value", name)
    return language.apply_in_float64(_IN_NUMPY.get(name) or getattr(np, name), *arguments)


@jit
def _unary(x: tl.tensor, name: tl.constexpr) -> tl.tensor:
    return getattr(libdevice, name)(x)


@jit
def _binary(a: tl.tensor, b: tl.tensor, name: tl.constexpr) -> tl.tensor:
    return getattr(libdevice, name)(a, b)


unary = (lambda x, name: _in_numpy(name, x)) if language.INTERPRETING else _unary
binary = (lambda a, b, name: _in_numpy(name, a, b)) if language.INTERPRETING else _binary


@jit
def exp(x: tl.tensor, half_result: tl.constexpr = False) -> tl.tensor:
    return tl.exp(x) if half_result else unary(x, "exp")


@jit
def divide(a: tl.tensor, b: tl.tensor, half_result: tl.constexpr = False) -> tl.tensor:
    """Correctly rounded, which `/` is not for fp32."""
    if b.dtype == tl.float32 and not half_result:
        return tl.div_rn(a, b)
    else:
        return a / b


@jit
def _fma(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    return tl.fma(a, b, c)


fma = functools.partial(_in_numpy, "fma") if language.INTERPRETING else _fma


@jit
def product(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Rounded, where the compiler could fuse ``a * b`` into a sum."""
    return fma(a, b, 0.0)


@jit
def polynomial(x: tl.tensor, coefficients: tl.tuple) -> tl.tensor:
    """In fp32, with the lowest power first."""
    degree: tl.constexpr = len(coefficients) - 1
    total = fma(x, coefficients[degree], coefficients[degree - 1])
    for k in tl.static_range(2, degree + 1):
        total = fma(total, x, coefficients[degree - k])
    return total


@jit
def copysign(magnitude: tl.tensor, sign: tl.tensor) -> tl.tensor:
    """By bits, so also for halves: widening a NaN loses its sign."""
    width: tl.constexpr = sign.dtype.primitive_bitwidth
    bits: tl.constexpr = tl.int16 if width == 16 else tl.int32 if width == 32 else tl.int64
    low: tl.constexpr = (1 << width - 1) - 1
    joined = magnitude.to(bits, bitcast=True) & low | sign.to(bits, bitcast=True) & (-low - 1)
    return joined.to(sign.dtype, bitcast=True)


@jit
def larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, tl.PropagateNan.ALL)


@jit
def smaller(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.minimum(a, b, tl.PropagateNan.ALL)


@jit
def reciprocal(x: tl.tensor, half_result: tl.constexpr = False) -> tl.tensor:
    return divide(tl.full(x.shape, 1, x.dtype), x, half_result)


@jit
def sqrt(x: tl.tensor) -> tl.tensor:
    """Correctly rounded, which `tl.sqrt` is not for fp32."""
    if x.dtype != tl.float32:
        return tl.sqrt(x)
    elif language.INTERPRETING or language.compiling_ptx():
        return tl.sqrt_rn(x)
    else:  # for AMD, Triton 3.6 makes NaN of a subnormal
        small = tl.abs(x) < 2.0**-96
        return tl.sqrt_rn(x * tl.where(small, 2.0**32, 1.0)) * tl.where(small, 2.0**-16, 1.0)


@jit
def quick_log2(x: tl.tensor, subnormals: tl.constexpr = False) -> tl.tensor:
    """In fp32 on NVIDIA, off by up to 2**-22 between 0.5 and 2. Without `subnormals`, they count as 0."""
    if not language.INTERPRETING and x.dtype == tl.float32 and language.compiling_ptx():
        code: tl.constexpr = "lg2.approx.f32 $0, $1;" if subnormals else "lg2.approx.ftz.f32 $0, $1;"
        return tl.inline_asm_elementwise(code, "=r,r", [x], tl.float32, True, 1)
    else:
        return tl.log2(x)


@jit
def quick_exp2(x: tl.tensor) -> tl.tensor:
    """In fp32 on NVIDIA, off by up to 2 units in the last place, and 0 in place of a subnormal."""
    if not language.INTERPRETING and x.dtype == tl.float32 and language.compiling_ptx():
        return tl.inline_asm_elementwise("ex2.approx.ftz.f32 $0, $1;", "=r,r", [x], tl.float32, True, 1)
    else:
        return tl.exp2(x)


@jit
def quick_reciprocal(x: tl.tensor) -> tl.tensor:
    """To about a unit in the last place, for a normal number with a normal inverse."""
    if not language.INTERPRETING and x.dtype == tl.float64 and language.compiling_ptx():
        guess = tl.inline_asm_elementwise("rcp.approx.ftz.f64 $0, $1;", "=d,d", [x], tl.float64, True, 1)
        error = 1 - x * guess
        return guess + guess * (error + error * error)
    elif not language.INTERPRETING and language.compiling_ptx():
        return tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=r,r", [x], tl.float32, True, 1)
    else:
        return 1 / x


@jit
def quick_rsqrt(x: tl.tensor) -> tl.tensor:
    """Of a normal fp32, to about 2 units in the last place."""
    if not language.INTERPRETING and language.compiling_ptx():
        return tl.inline_asm_elementwise("rsqrt.approx.ftz.f32 $0, $1;", "=r,r", [x], tl.float32, True, 1)
    else:
        return unary(x, "rsqrt")
