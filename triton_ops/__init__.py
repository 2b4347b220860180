"""PyTorch's memory-bound ops as Triton kernels: any layout, any size, no hidden copy.

The public surface is `__all__` and the ops of the same names under `torch.ops.triton_ops`.
"""

from importlib import import_module as _import_module
from types import ModuleType as _ModuleType

from triton_ops import flags
from triton_ops.ops.custom.pointwise import pointwise
from triton_ops.ops.custom.rowwise import rowwise
from triton_ops.ops.fused.add_norm import *
from triton_ops.ops.fused.gated import *
from triton_ops.ops.fused.rope import *
from triton_ops.ops.indexing.bincount import *
from triton_ops.ops.indexing.embedding import *
from triton_ops.ops.indexing.gather_scatter import *
from triton_ops.ops.indexing.index import *
from triton_ops.ops.indexing.masked_select import *
from triton_ops.ops.indexing.scatter_reduce import *
from triton_ops.ops.indexing.segment_reduce import *
from triton_ops.ops.indexing.topk import *
from triton_ops.ops.layout.cat import *
from triton_ops.ops.layout.flip import *
from triton_ops.ops.layout.pad import *
from triton_ops.ops.layout.roll import *
from triton_ops.ops.layout.slice_backward import *
from triton_ops.ops.loss.cross_entropy import *
from triton_ops.ops.loss.linear_cross_entropy import *
from triton_ops.ops.loss.nll_loss import *
from triton_ops.ops.normalize.batch_norm import *
from triton_ops.ops.normalize.group_norm import *
from triton_ops.ops.normalize.layer_norm import *
from triton_ops.ops.normalize.softmax import *
from triton_ops.ops.pointwise.activation import *
from triton_ops.ops.pointwise.arithmetic import *
from triton_ops.ops.pointwise.bitwise import *
from triton_ops.ops.pointwise.clamp import *
from triton_ops.ops.pointwise.comparison import *
from triton_ops.ops.pointwise.copy import *
from triton_ops.ops.pointwise.division import *
from triton_ops.ops.pointwise.powers import *
from triton_ops.ops.pointwise.prelu import *
from triton_ops.ops.pointwise.rounding import *
from triton_ops.ops.pointwise.trigonometry import *
from triton_ops.ops.pointwise.where import *
from triton_ops.ops.reduce.any_all import *
from triton_ops.ops.reduce.logsumexp import *
from triton_ops.ops.reduce.minmax import *
from triton_ops.ops.reduce.prod import *
from triton_ops.ops.reduce.sum import *
from triton_ops.ops.reduce.total_norm import *
from triton_ops.ops.reduce.var import *
from triton_ops.ops.reduce.vector_norm import *
from triton_ops.ops.sampling.filter_logits import *
from triton_ops.ops.sampling.sample import *
from triton_ops.ops.scan import retired as _retired
from triton_ops.ops.scan.cummax import *
from triton_ops.ops.scan.cumprod import *
from triton_ops.ops.scan.cumsum import *
from triton_ops.ops.scan.linear_recurrence import *
from triton_ops.ops.scan.logcumsumexp import *
from triton_ops.ops.window.interpolate import *
from triton_ops.ops.window.pool import *
from triton_ops.ops.window.unfold import *
from triton_ops.reporting import FallbackError, report
from triton_ops.routing.api import disable, enable, enabled

__version__ = "0.2.0"


def __getattr__(name: str) -> object:
    if name != "testing":  # most programs never need it
        raise AttributeError(f"module 'triton_ops' has no attribute {name!r}")
    return _import_module("triton_ops.testing")


_functions = [name for name, x in globals().items() if name[0] != "_" and not isinstance(x, _ModuleType)]
__all__ = sorted(["flags", "testing", *_functions])
