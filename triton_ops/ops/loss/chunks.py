"""A linear layer and its loss, a chunk of the logits at a time.

The forward pass takes chunks of *rows*, since a softmax needs all classes. While it has a chunk, it can also
work out gradients *ahead*, for an incoming gradient of 1. Whatever it leaves takes the product a second time,
in the backward pass. That goes by chunks of *classes*, so each row of the weight's gradient is one sum in one
matmul.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from triton_ops import dtypes
from triton_ops.ops.indexing.base import zeros_of
from triton_ops.ops.loss import cross_entropy, nll_loss
from triton_ops.ops.pointwise.copy import to
from triton_ops.ops.reduce.sum import sum as sum_of
from triton_ops.sizes import cdiv

LEAST_ROWS, MOST_ROWS = 512, 2048  # below the first, a matmul waits for the weight to be read
LEAST_CLASSES, MOST_CLASSES = 1024, 2048  # so many rows of the weight's gradient fill the GPU
LEAST_LOGITS = 1 << 23  # with fewer, the GPU would wait for the host
LONGEST_SUM = 1 << 15  # tensor cores truncate, so a longer sum in one matmul drifts
MULTIPLE = 64  # cuBLAS's fast kernels need aligned rows


def _chunks(size: int, most: int) -> Iterator[slice]:
    """Of about one length. Two at least, unless there is too little to share."""
    length = cdiv(cdiv(size, max(2, cdiv(size, most))), MULTIPLE) * MULTIPLE
    return (slice(start, min(start + length, size)) for start in range(0, max(size, 1), max(length, 1)))


def _pieces(classes: int) -> Iterator[slice]:
    """For the matmuls. An odd size would slow a whole one down, so the last few classes go apart."""
    even = classes - classes % MULTIPLE
    count = cdiv(even, LONGEST_SUM)
    edges = sorted({0, *(even // MULTIPLE * (k + 1) // count * MULTIPLE for k in range(count)), classes})
    return map(slice, edges, edges[1:] or edges)


def _product(a: Tensor, b: Tensor, out: Tensor, adds: bool = False) -> None:
    """`out` may be wider than the factors."""
    widening: dict[str, Any] = {"out_dtype": out.dtype} if out.dtype != a.dtype else {}
    if widening and (out.is_cpu or not a.numel()):  # which only CUDA has
        a, b, widening = a.to(out.dtype), b.to(out.dtype), {}
    torch.addmm(out, a, b, **widening, out=out) if adds else torch.mm(a, b, **widening, out=out)


def _logits(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if bias is not None:  # into a part of a tensor, cuBLAS may round the product before it adds the bias
        return torch.addmm(bias, hidden, weight.t())
    logits = hidden.new_empty(len(hidden), cdiv(len(weight), MULTIPLE) * MULTIPLE)[:, : len(weight)]
    for piece in _pieces(len(weight)):
        torch.mm(hidden, weight[piece].t(), out=logits[:, piece])
    return logits


def _as_matrices(
    hidden: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Any:
    rows = hidden.shape[:-1].numel()
    target = target.reshape(rows, len(weight)) if target.is_floating_point() else target.reshape(rows)
    hidden = hidden.reshape(rows, hidden.shape[-1])
    return to(hidden, dtype), to(weight, dtype), target, bias if bias is None else to(bias, dtype)


def _new(likes: Sequence[Any], types: Sequence[torch.dtype], wanted: Sequence[bool]) -> list[Tensor]:
    return [
        likes[0].new_empty(like.shape if flag else 0, dtype=dtype)
        for like, dtype, flag in zip(likes, types, wanted)
    ]


def gradient_types(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> list[torch.dtype]:
    return [x.dtype for x in (hidden, weight, weight if bias is None else bias)]


def ahead_types(hidden: Tensor, product: torch.dtype) -> list[torch.dtype]:
    """The weight's and the bias's are sums over the chunks."""
    return [
        product if hidden.dtype == product else dtypes.compute_type(product),
        *[dtypes.compute_type(product)] * 2,
    ]


def forward(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None,
    class_weight: Tensor | None,
    *,
    product: torch.dtype,
    dtype: torch.dtype,
    wanted: Sequence[bool],
    reduction: str,
    **options: Any,
) -> tuple[Tensor, ...]:
    """The loss, the total weight, the stats, and the gradients ahead."""
    samples, ahead = hidden.shape[:-1], _new((hidden, weight, bias), ahead_types(hidden, product), wanted[3:])
    hidden, weight, target, bias = _as_matrices(hidden, weight, target, bias, product)
    if target.is_floating_point():
        total = hidden.new_full((), len(hidden), dtype=torch.float64)
    else:
        nothing, ignored = zeros_of(hidden, (len(hidden), len(weight))), options["ignore_index"]
        total = nll_loss.forward(nothing, target, class_weight, reduction="sum", ignore_index=ignored)[1]
    one, losses, stats = hidden.new_ones((), dtype=dtypes.compute_type(product)), [], []
    # A chunk is no larger than the weight, whose gradient comes later.
    for rows in _chunks(len(hidden), min(max(weight.shape[1], LEAST_ROWS), MOST_ROWS)):
        logits, labels = _logits(hidden[rows], weight, bias), (target[rows], class_weight)
        loss, _, state = cross_entropy.forward(
            logits, *labels, reduction="none", dtype=torch.float64, **options
        )
        losses.append(loss)
        stats.append(state)
        if any(wanted[3:]):
            cross_entropy.backward(
                logits, *labels, one, total, state, reduction=reduction, **options, out=logits
            )
        if wanted[3]:
            summed = torch.empty(logits.shape[0], hidden.shape[1], dtype=one.dtype, device=one.device)
            for piece in _pieces(len(weight)):
                _product(logits[:, piece], weight[piece], summed, adds=piece.start > 0)
            ahead[0].view(hidden.shape)[rows] = summed
            del summed
        for piece in _pieces(len(weight)) if wanted[4] else ():
            _product(logits[:, piece].t(), hidden[rows], ahead[1][piece], adds=rows.start > 0)
        if wanted[5]:
            part = sum_of(logits, 0, dtype=ahead[2].dtype)
            ahead[2] = ahead[2] + part if rows.start else part
        del logits
    out = torch.cat(losses)
    out = out.view(samples) if reduction == "none" else out.sum() / (total if reduction == "mean" else 1)
    return out.to(dtype), total, torch.cat(stats, 1).view(len(stats[0]), *samples), *ahead


def backward(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None,
    class_weight: Tensor | None,
    g: Tensor,
    total: Tensor,
    stats: Tensor,
    *,
    product: torch.dtype,
    wanted: Sequence[bool],
    **options: Any,
) -> tuple[Tensor, ...]:
    """The gradients of the hidden states, the weight and the bias."""
    types, wide = gradient_types(hidden, weight, bias), dtypes.compute_type(product)
    of_weight = types[1] if types[1] == product else wide
    found = _new((hidden, weight, bias), (wide, of_weight, types[2]), wanted)
    hidden, weight, target, bias = _as_matrices(hidden, weight, target, bias, product)
    given = (
        g.reshape(len(hidden)) if options["reduction"] == "none" else g,
        total,
        stats.reshape(len(stats), len(hidden)),
    )
    # A chunk is about as large as the hidden states.
    most = max(min(max(weight.shape[1], LEAST_CLASSES), MOST_CLASSES), LEAST_LOGITS // max(len(hidden), 1))
    for classes in _chunks(len(weight), most):
        logits = _logits(hidden, weight[classes], bias if bias is None else bias[classes])
        labels = (
            target[:, classes] if target.is_floating_point() else target,
            class_weight if class_weight is None else class_weight[classes],
        )
        part = {"classes": len(weight), "first": classes.start}
        cross_entropy.backward(logits, *labels, *given, **options, **part, out=logits)
        if wanted[0]:
            _product(logits, weight[classes], found[0].view(hidden.shape), adds=classes.start > 0)
        if wanted[1]:
            _product(logits.t(), hidden, found[1][classes])
        if wanted[2]:
            found[2][classes] = sum_of(logits, 0, dtype=wide)
        del logits
    return tuple(map(to, found, types))
