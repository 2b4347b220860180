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
from triton_ops.ops.indexing import gather, index_add, index_add_, index_select, scatter_add, scatter_add_
from triton_ops.ops.logical import all, any
from triton_ops.ops.masked import masked_select, nonzero
from triton_ops.ops.norms import vector_norm
from triton_ops.ops.prelu import prelu
from triton_ops.ops.recurrence import linear_recurrence
from triton_ops.ops.running_extrema import cummax, cummin
from triton_ops.ops.topk import topk
from triton_ops.ops.total_norm import total_norm
from triton_ops.ops.totals import logsumexp, mean, prod, sum
from triton_ops.ops.where import where
from triton_ops.ops.windows import fold, unfold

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
    "fold",
    "gather",
    "index_add",
    "index_add_",
    "index_select",
    "linear_recurrence",
    "logcumsumexp",
    "logsumexp",
    "masked_select",
    "max",
    "mean",
    "min",
    "mul",
    "mul_",
    "neg",
    "neg_",
    "nonzero",
    "prelu",
    "prod",
    "report",
    "scatter_add",
    "scatter_add_",
    "silu",
    "silu_",
    "sub",
    "sub_",
    "sum",
    "to",
    "topk",
    "total_norm",
    "unfold",
    "vector_norm",
    "where",
]
