"""Where our kernels beat eager's, and Inductor's. The rules follow the figures in docs/."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from triton_ops import dtypes
from triton_ops._compat.compiler import size_hint
from triton_ops.iterator import Layout
from triton_ops.library.checks import wrap_dim
from triton_ops.library.op import Op, Values, layout_of
from triton_ops.library.overloads import Bound
from triton_ops.ops.normalize.base import NormalizingOp
from triton_ops.ops.pointwise.base.op import PointwiseOp
from triton_ops.ops.scan.base import ScanOp

TOO_SMALL = "too small to gain"
NO_GAIN = "aten is as fast on this layout"

# Below these, the GPU saves less than a routed call costs the host, which is at least 25 µs.
_LEAST_ELEMENTS = 3 << 22
_LEAST_SCANNED = 1 << 20
_LEAST_FOR_TOPK = 1 << 18
_LEAST_FOR = {
    **dict.fromkeys(("roll", "unfold", "fold", "masked_select", "nonzero", "masked_fill"), 1 << 22),
    **dict.fromkeys(("_layer_norm", "_layer_norm_backward"), 1 << 22),
    "topk": _LEAST_FOR_TOPK,
}
_GREATEST_BROADCAST = 64  # a result this much larger than all operands is not noticed

_NARROW, _WIDE = 1024, 16384
_VECTOR = 8  # of halves
_NEVER_GAIN = frozenset("_fill heaviside prod index_select scatter_add index_add".split())
_GAIN_WHEN_DENSE = ("masked_fill", "isinf")  # eager takes several kernels

# Inductor fuses shorter scans with their neighbours, at about our speed.
_LEAST_COMPILED_ROW, _LEAST_COMPILED_COLUMN = 1 << 14, 1 << 10


def _is_pointwise(op: Op) -> bool:
    return isinstance(op, PointwiseOp) or op.name == "_derivative"


def _least_elements(op: Op) -> int:
    return _LEAST_SCANNED if isinstance(op, ScanOp) else _LEAST_FOR.get(op.name, _LEAST_ELEMENTS)


def can_gain(op: Op) -> bool:
    return op.name not in _NEVER_GAIN


def least_operand(op: Op) -> int:
    """A call whose tensors all have fewer elements is too small. That is quick to see."""
    enlarges = (_is_pointwise(op) and len(op.operands) > 1) or op.name in ("unfold", "cat", "_derivative")
    return _least_elements(op) // (_GREATEST_BROADCAST if enlarges else 1)


def _eager_reads_vectors(op: Op, tensors: Sequence[Tensor], result: torch.dtype) -> bool:
    """Otherwise it goes element by element, at half the speed of memory or less."""
    first, layouts = tensors[0], list(map(layout_of, tensors))
    steps = {tuple(stride for size, stride in zip(*layout) if size > 1) for layout in layouts}
    if len(steps) > 1 or any(x.shape != first.shape for x in tensors) or not layouts[0].is_dense:
        return False
    if op.name == "_copy":  # of its casts, only those from a half were measured to be slow
        return not (tensors[-1].dtype in dtypes.HALVES and result == torch.float32)
    return len({x.dtype for x in tensors} - {torch.bool}) <= 1


def _eager_keeps_up(op: NormalizingOp, values: Values) -> bool:
    """Its softmax and log_softmax run at the speed of memory on some widths, and beat our single loads."""
    if op.name not in ("softmax", "log_softmax", "_log_softmax_backward"):
        return False
    x, dim = values[0], op.split(values)[1]["dim"]
    is_half, width = x.dtype in dtypes.HALVES, x.shape[dim] if x.ndim else 1
    if op.name != "_log_softmax_backward":
        lanes = math.prod(x.shape[wrap_dim(dim, x.ndim) + 1 :])
        return 1 < lanes < _VECTOR or (width <= _NARROW and (not is_half or width % _VECTOR != 0))
    return _NARROW < width <= _WIDE if is_half else width <= _WIDE


def why_not_faster_than_eager(bound: Bound) -> str | None:
    overload, values, outs = bound
    op, outputs = overload.op, overload.meta(values, outs)
    tensors = [x for x in values if isinstance(x, Tensor) and x.device == outputs[0].device]
    elements = max(math.prod(outputs[0].layout.shape), *(x.numel() for x in tensors))
    if op.name == "gather":
        elements = values[1].numel()
    if elements < _least_elements(op):
        return TOO_SMALL
    if _is_pointwise(op) and op.name not in _GAIN_WHEN_DENSE:
        return NO_GAIN if _eager_reads_vectors(op, tensors, outputs[0].dtype) else None
    if isinstance(op, NormalizingOp):
        return NO_GAIN if _eager_keeps_up(op, values) else None
    copies_whole = op.name == "cat" or (op.name == "pad" and not any(values[1]))
    if copies_whole and all(x.is_contiguous() for x in tensors):
        return NO_GAIN
    return None


def may_beat_inductor(op: Op) -> bool:
    return isinstance(op, ScanOp) or op.name == "topk"


def beats_inductor(bound: Bound) -> bool:
    """On fake tensors, by the sizes that are being traced."""
    overload, values, _ = bound
    op, (x, *_), params = overload.op, *overload.op.split(values)
    hints = [size_hint(each) for each in (*x.shape, *x.stride())]
    if None in hints or not x.ndim:
        return False
    shape, strides = Layout(tuple(hints[: x.ndim]), tuple(hints[x.ndim :]))  # type: ignore[arg-type]
    if op.name == "topk":  # Inductor leaves it to eager
        return math.prod(shape) >= _LEAST_FOR_TOPK
    dim = wrap_dim(params["dim"], x.ndim)
    least = _LEAST_COMPILED_ROW if strides[dim] <= 1 else _LEAST_COMPILED_COLUMN
    return math.prod(shape) >= _LEAST_SCANNED and shape[dim] >= least
