"""PyTorch's memory-bound ops as Triton kernels: any layout, any size, no hidden copy.

The public surface is `__all__` and the ops of the same names under `torch.ops.triton_ops`.
"""

from triton_ops import flags
from triton_ops.ledger import FallbackError, report
from triton_ops.ops.activation import silu, silu_
from triton_ops.ops.arithmetic import add, add_, div, div_, mul, mul_, neg, neg_, sub, sub_
from triton_ops.ops.copies import clone, copy_, to
from triton_ops.ops.cumulative import cumprod, cumprod_, cumsum, cumsum_, logcumsumexp
from triton_ops.ops.extrema import cummax, cummin
from triton_ops.ops.recurrence import linear_recurrence
from triton_ops.ops.where import where

__all__ = [
    "FallbackError",
    "add",
    "add_",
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
    "mul",
    "mul_",
    "neg",
    "neg_",
    "report",
    "silu",
    "silu_",
    "sub",
    "sub_",
    "to",
    "where",
]
