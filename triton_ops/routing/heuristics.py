"""Where our kernels beat Inductor's, and break no fusion that is worth more. Figures are in docs/."""

import math
from collections.abc import Callable

from torch import Tensor

from triton_ops import dtypes
from triton_ops._compat import inductor
from triton_ops._compat.compiler import size_hint
from triton_ops.library.checks import wrap_dim
from triton_ops.library.op import Op, Values
from triton_ops.ops.scan.base import ScanOp
from triton_ops.ops.window.base import Gradient
from triton_ops.runtime.launch import SECTOR_BYTES, sm_count

Rule = Callable[[Op, Values], bool]

# Below these, a call out of the compiled code costs more than it saves.
_LEAST_ELEMENTS = 1 << 20
_LEAST_FOR_TOPK = 1 << 18
_LEAST_EMBEDDED = 1 << 24
# Inductor fuses shorter scans with their neighbours, at about our speed.
_LEAST_COMPILED_ROW, _LEAST_COMPILED_COLUMN = 1 << 14, 1 << 10
_MOST_IN_A_GROUP = SECTOR_BYTES // 2  # channels, which in halves fill a sector


def _traced(size: int) -> int:
    """The size that is being traced. The backend asks about none that depends on data."""
    hint = size_hint(size)
    assert hint is not None
    return hint


def _elements(x: Tensor) -> int:
    return _traced(x.numel())


def is_large(*tensors: Tensor) -> bool:
    return max(map(_elements, tensors)) >= _LEAST_ELEMENTS


def _scan(op: Op, values: Values) -> bool:
    x = values[0]
    if not (x.ndim and (elements := _elements(x))):
        return False
    dim = wrap_dim(op.split(values)[1]["dim"], x.ndim)
    length, is_row = _traced(x.shape[dim]), _traced(x.stride(dim)) in (0, 1)
    if is_large(x) and length >= (_LEAST_COMPILED_ROW if is_row else _LEAST_COMPILED_COLUMN):
        return True
    # Inductor may split these. In torch 2.11 that fails to compile if a broadcast operand is fused into it.
    shortest, lanes_per_sm = (8193, 2) if is_row else (33, 64)
    return length >= shortest and elements < length * lanes_per_sm * sm_count(x.device)


def _topk(op: Op, values: Values) -> bool:
    """Inductor leaves it to eager."""
    return _elements(values[0]) >= _LEAST_FOR_TOPK


def _window_gradient(op: Op, values: Values) -> bool:
    g, sizes = values[0], op.split(values)[1]["input_size"]
    return is_large(g) or _traced(math.prod((*g.shape[: -len(sizes)], *sizes))) >= _LEAST_ELEMENTS


def _scatter(op: Op, values: Values) -> bool:
    """Inductor adds by atomics, which are slow on halves and round at each term.

    On wider types it gains more by fusing the terms' producer, if it can. It updates a table in place.
    """
    (table, *_, terms), params = op.split(values)
    if not (table.is_floating_point() and params.get("accumulate", True) and is_large(terms)):
        return False
    if _elements(table) > 2 * _elements(terms) and not inductor.is_zeros(table):
        return False
    is_sum = params.get("reduce", "sum") in ("sum", "mean")
    return (is_sum and table.dtype in dtypes.HALVES) or inductor.is_in_memory(terms)


def _embedding_gradient(op: Op, values: Values) -> bool:
    """Inductor fills a table in fp32, and then converts it."""
    g, _, rows = values[:3]
    return g.dtype in dtypes.HALVES and _traced(rows * g.shape[-1]) >= _LEAST_EMBEDDED


def _group_norm(op: Op, values: Values) -> bool:
    """Where Inductor keeps an image channels last, it reads each group's few channels apart."""
    x, groups = values[0], op.split(values)[1]["groups"]
    return x.ndim >= 4 and is_large(x) and _traced(x.shape[1]) <= _MOST_IN_A_GROUP * groups


_BY_NAME: dict[str, Rule] = {
    "topk": _topk,
    "_embedding_backward": _embedding_gradient,
    "_group_norm": _group_norm,
    **dict.fromkeys(("scatter_add", "scatter_reduce", "index_add", "index_put"), _scatter),
}


def rule_for(op: Op) -> Rule | None:
    """It says, of a call on fake tensors, whether ours wins."""
    if isinstance(op, ScanOp):
        return _scan
    return _window_gradient if isinstance(op, Gradient) else _BY_NAME.get(op.name)
