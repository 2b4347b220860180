"""PyTorch's memory-bound ops as Triton kernels: any layout, any size, no hidden copy.

The public surface is `__all__` and the ops of the same names under `torch.ops.triton_ops`.
"""

from triton_ops import flags
from triton_ops.ledger import FallbackError, report
from triton_ops.ops.activation import silu, silu_
from triton_ops.ops.arithmetic import add, add_, div, div_, mul, mul_, neg, neg_, sub, sub_
from triton_ops.ops.copies import clone, copy_, to
from triton_ops.ops.cumulative import cumprod, cumprod_, cumsum, cumsum_, logcumsumexp
from triton_ops.ops.extrema import amax, amin, argmax, argmin, max, min
from triton_ops.ops.logical import all, any
from triton_ops.ops.norms import vector_norm
from triton_ops.ops.recurrence import linear_recurrence
from triton_ops.ops.running_extrema import cummax, cummin
from triton_ops.ops.total_norm import total_norm
from triton_ops.ops.totals import logsumexp, mean, prod, sum
from triton_ops.ops.where import where

__all__ = [
    "FallbackError",
    "add",
    "add_",
    "all",
    "amax",
    "amin",
    "any",
    "argmax",
    "argmin",
    "clone",
    "copy_",
    "cummax",
    "cummin",
    "cumprod",
    "cumprod_",
    "cumsum",
    "cumsum_",
    "div",
    "div_",
    "flags",
    "linear_recurrence",
    "logcumsumexp",
    "logsumexp",
    "max",
    "mean",
    "min",
    "mul",
    "mul_",
    "neg",
    "neg_",
    "prod",
    "report",
    "silu",
    "silu_",
    "sub",
    "sub_",
    "sum",
    "to",
    "total_norm",
    "vector_norm",
    "where",
]
