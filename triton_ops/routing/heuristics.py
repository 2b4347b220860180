"""Where our kernels beat Inductor's. The rules follow the figures in docs/."""

import math

from triton_ops._compat.compiler import size_hint
from triton_ops.iterator import Layout
from triton_ops.library.checks import wrap_dim
from triton_ops.library.op import Op
from triton_ops.library.overloads import Bound
from triton_ops.ops.scan.base import ScanOp
from triton_ops.runtime.launch import sm_count

# Below these, a call out of the compiled code costs more than it saves.
_LEAST_SCANNED = 1 << 20
_LEAST_FOR_TOPK = 1 << 18
# Inductor fuses shorter scans with their neighbours, at about our speed.
_LEAST_COMPILED_ROW, _LEAST_COMPILED_COLUMN = 1 << 14, 1 << 10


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
    if math.prod(shape) >= _LEAST_SCANNED and shape[dim] >= least:
        return True
    return _inductor_may_split(math.prod(shape), shape[dim], strides[dim] <= 1, sm_count(x.device))


def _inductor_may_split(elements: int, length: int, is_row: bool, sms: int) -> bool:
    """In torch 2.11 it fails to compile a split scan if a broadcast operand is fused into that."""
    shortest, lanes_per_sm = (8193, 2) if is_row else (33, 64)
    return length >= shortest and elements < length * lanes_per_sm * sms
