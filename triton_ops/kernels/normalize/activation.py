"""The activations that a norm layer can end in, and their derivatives."""

import triton.language as tl

from triton_ops._compat.language import jit
from triton_ops.kernels.math import erf, in_range, intrinsics
from triton_ops.kernels.normalize.args import Config

NAMES = ("relu", "silu", "gelu")


@jit
def apply(z: tl.tensor, config: Config) -> tl.tensor:
    if config.options.activation == "relu":
        z = intrinsics.larger(z, tl.zeros_like(z))
    elif config.options.activation is not None:
        z = intrinsics.larger(z, tl.zeros_like(z) - 1e4)  # or one that has overflowed would give NaN
        if config.options.activation == "silu":
            z = in_range.times_sigmoid(z, z, config.half_result)
        else:
            z = erf.times_normal_cdf(z, config.half_result)
    return z


@jit
def backwards(inputs: tl.tuple, z: tl.tensor, config: Config) -> tl.tuple:
    """The inputs, with the first one, a gradient, taken back through the activation of `z`."""
    g = inputs[0]
    if config.options.activation == "relu":
        g = tl.where(z <= 0, 0, g)
    else:
        a = intrinsics.smaller(tl.abs(z), tl.zeros_like(z) + 1e4)
        if config.options.activation == "silu":
            passed = in_range.times_gated_slope(g, z, tl.where(z < 0, -a, a), config.half_result)
        else:  # the slopes at z and -z add up to 1
            e, rest = in_range.split_exp(a * a * -0.5, config.half_result)
            density = tl.full((), 0.3989422804014327, a.dtype)
            tail = e * (erf.scaled_tail(a, config.half_result) - a * density)
            passed = tl.where(z < 0, g * rest * tail, g * (1 - rest * tail))
        g = tl.where(g == 0, g, passed)  # padding stays 0
    changed: tl.tuple = ()
    for k in tl.static_range(len(inputs)):
        changed += (g if k == 0 else inputs[k],)
    return changed
