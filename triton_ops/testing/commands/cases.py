"""The built-in cases of `python -m triton_ops check`: hundreds of megabytes each, unless they are shrunk."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from triton_ops.testing.recorded.calls import Call, describe

_N, _PLANES = 8192, (64, 108, 12288)


def _r(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def _swapped(first: int, second: int) -> Tensor:
    return _r(*_r(*_PLANES).transpose(first, second).shape).transpose(first, second)


def _cases() -> Iterator[tuple[Any, ...]]:
    """aten's op, what is special about the inputs, the arguments, and any keyword arguments."""
    r, n, (batch, rows, columns) = _r, _N, _PLANES
    f16, bf16, f64, i32, i64 = torch.float16, torch.bfloat16, torch.float64, torch.int32, torch.int64
    matrix, half, wide = r(n, n), r(n, n, dtype=bf16), r(n, 2 * n, dtype=bf16)
    mask, contiguous = r(n, dtype=torch.bool), {"memory_format": torch.contiguous_format}

    yield "add.Tensor", "dense fp32", (r(*_PLANES), r(*_PLANES))
    yield "add.Tensor", "outer dims swapped, fp32", (_swapped(0, 1), r(*_PLANES))
    yield "add.Tensor", "inner dims swapped, fp32", (_swapped(1, 2), r(*_PLANES))
    yield "add.Tensor", "every other row, fp32", (r(batch, 2 * rows, columns)[:, ::2], r(*_PLANES))
    yield "add.Tensor", "matrix + transpose, bf16", (half, half.t())
    yield "add.Tensor", "bias, bf16", (half, half[0])
    yield (
        "add_.Tensor",
        "unaligned slice, in place, fp16",
        (r(n, n + 1, dtype=f16)[:, 1:], r(n, n, dtype=f16)),
    )
    yield "sub.Tensor", "bf16 - 2 * fp32", (half, matrix), {"alpha": 2}
    yield "mul.Tensor", "two halves of a matrix, bf16", wide.chunk(2, -1)
    yield "mul.Tensor", "7x7 channel scale, fp16", (r(128, n, 7, 7, dtype=f16), r(n, 1, 1, dtype=f16))
    yield "mul.Tensor", "fp64 * 0.1", (r(n, n, dtype=f64), 0.1)
    yield "div.Tensor", "by a column, fp32", (matrix, r(n, 1))
    integers = r(n, n, dtype=i32)
    yield "div.Tensor_mode", "floor, transposed, int32", (integers, integers.t()), {"rounding_mode": "floor"}
    yield "neg.default", "half of each row, bf16", (wide[:, n:],)
    yield "where.self", "broadcast mask, bf16", (mask[None], half, half.t())
    yield "silu.default", "dense bf16", (half,)
    yield "gelu.default", "half of each row, bf16", (wide[:, :n],)
    yield "pow.Tensor_Tensor", "matrix ** transpose, fp32", (matrix, matrix.t())
    yield "lt.Tensor", "than a row, fp16", (r(n, n, dtype=f16), r(n, dtype=f16))
    yield "cat.default", "matrix and transpose, bf16", ([half, half.t()], 1)
    yield "constant_pad_nd.default", "small images, fp32", (r(16384, 56, 56), [1, 1, 1, 1])
    yield "clone.default", "transpose, bf16", (half.t(),), contiguous
    yield (
        "clone.default",
        "HWC to CHW, uint8",
        (r(64, 896, 896, 3, dtype=torch.uint8).movedim(3, 1),),
        contiguous,
    )
    yield "copy_.default", "transposed fp32 into bf16", (half, matrix.t())
    yield "_to_copy.default", "sliced bf16 to fp32", (wide[:, :n],), {"dtype": torch.float32}

    yield "cumsum.default", "one long row, fp32", (r(10**8), 0)
    yield "cumsum.default", "rows of 16, fp32", (r(4 << 20, 16), 1)
    yield "cumsum.default", "down columns, bf16", (half, 0)
    yield "cumprod.default", "transposed, int32", (integers.t(), 1)
    yield "logcumsumexp.default", "rows, fp32", (matrix, 1)
    yield "cummax.default", "one row, fp32", (r(4 << 20), 0)

    images = r(64, 64, 56, 56)
    yield "topk.default", "50 of each long row, fp64", (r(64, 128256, dtype=f64), 50)
    yield "masked_select.default", "by a broadcast mask, bf16", (half, mask)
    yield "nonzero.default", "a mask", (r(n, n, dtype=torch.bool),)
    yield "gather.default", "along rows, fp32", (matrix, 1, r(n, dtype=i64).expand(n, n))
    yield "index_select.default", "rows, bf16", (half, 0, r(n, dtype=i64))
    yield "im2col.default", "3x3, fp32", (images, [3, 3], [1, 1], [1, 1], [1, 1])
    yield "_prelu_kernel.default", "channels last, fp32", (images.movedim(3, 1), r(1, 56, 1, 1))

    yield "sum.dim_IntList", "down columns, bf16", (half, [0])
    yield "mean.dim", "over all but channels, fp16", (r(64, 256, 56, 56, dtype=f16), [0, 2, 3])
    yield "argmax.default", "unaligned rows, bf16", (r(n, n + 1, dtype=bf16), 1)
    yield "logsumexp.default", "transposed, fp32", (matrix.t(), [1])
    yield "linalg_vector_norm.default", "rows of 3, fp32", (r(16 << 20, 3), 2, [1])
    yield "linalg_vector_norm.default", "one long row, p = 2.3, fp32", (r(3 * 10**8), 2.3)


def built_in_calls() -> Iterator[Call]:
    for line, (op, about, args, *kwargs) in enumerate(_cases(), 1):
        yield replace(describe(f"aten.{op}", args, dict(*kwargs)), source=about, line=line)
