"""Where our kernels beat Inductor's, and break no fusion that is worth more. Figures are in docs/."""

import math
from collections.abc import Callable

from torch import Tensor

from triton_ops import dtypes
from triton_ops._compat import inductor
from triton_ops._compat.compiler import size_hint
from triton_ops.library.checks import wrap_dim
from triton_ops.library.op import Op, Values
from triton_ops.library.overloads import Bound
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


def _elements(x: Tensor) -> int:
    """0 where that depends on data."""
    return size_hint(x.numel()) or 0


def is_large(*tensors: Tensor) -> bool:
    return max(map(_elements, tensors)) >= _LEAST_ELEMENTS


def _scan(op: Op, values: Values) -> bool:
    x = values[0]
    if not (x.ndim and (elements := _elements(x))):
        return False
    dim = wrap_dim(op.split(values)[1]["dim"], x.ndim)
    length, is_row = size_hint(x.shape[dim]) or 0, size_hint(x.stride(dim)) in (0, 1)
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
    return is_large(g) or (size_hint(math.prod((*g.shape[: -len(sizes)], *sizes))) or 0) >= _LEAST_ELEMENTS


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
    return g.dtype in dtypes.HALVES and (size_hint(rows * g.shape[-1]) or 0) >= _LEAST_EMBEDDED


def _group_norm(op: Op, values: Values) -> bool:
    """Where Inductor keeps an image channels last, it reads each group's few channels apart."""
    x, groups = values[0], op.split(values)[1]["groups"]
    return x.ndim >= 4 and is_large(x) and (size_hint(x.shape[1]) or 0) * 2 <= SECTOR_BYTES * groups


_BY_NAME: dict[str, Rule] = {
    "topk": _topk,
    "_embedding_backward": _embedding_gradient,
    "_group_norm": _group_norm,
    **dict.fromkeys(("scatter_add", "scatter_reduce", "index_add", "index_put"), _scatter),
}


def _rule_for(op: Op) -> Rule | None:
    return (
        _scan
        if isinstance(op, ScanOp)
        else _window_gradient
        if isinstance(op, Gradient)
        else _BY_NAME.get(op.name)
    )


def has_a_rule(op: Op) -> bool:
    return _rule_for(op) is not None


def beats_inductor(bound: Bound) -> bool:
    """On fake tensors, by the sizes that are being traced."""
    rule = _rule_for(op := bound[0].op)
    return rule is not None and rule(op, bound[1])
