"""The built-in cases of `python -m triton_ops check`."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from triton_ops.testing.compare import reduction_mismatch, scan_mismatch


@dataclass(frozen=True)
class Case:
    op: str  # under torch.ops.triton_ops
    inputs: str
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    judge: Callable[..., str | None] | None = None  # in place of `mismatch`
    aten: str = ""  # its name under torch.ops.aten, if that differs


def built_in_cases(device: str) -> Iterator[Case]:
    """Hundreds of megabytes each on a GPU, and a few tiles each in the interpreter."""
    real = device == "cuda"
    n, batch, image = (8192, 64, 896) if real else (80, 2, 16)
    planes = (batch, 108, 12288) if real else (batch, 36, 72)
    f16, bf16, f64 = torch.float16, torch.bfloat16, torch.float64
    generator = torch.Generator(device).manual_seed(0)

    def r(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        if dtype.is_floating_point:
            return torch.randn(shape, dtype=dtype, device=device, generator=generator)
        return torch.randint(1, 100, shape, dtype=dtype, device=device, generator=generator)

    def swapped(first: int, second: int) -> Tensor:
        shape = list(planes)
        shape[first], shape[second] = shape[second], shape[first]
        return r(*shape).transpose(first, second)

    contiguous = {"memory_format": torch.contiguous_format}
    yield Case("add", "dense fp32", (r(*planes), r(*planes)))
    yield Case("add", "outer dims swapped, fp32", (swapped(0, 1), r(*planes)))
    yield Case("add", "inner dims swapped, fp32", (swapped(1, 2), r(*planes)))
    yield Case("add", "every other row, fp32", (r(batch, 2 * planes[1], planes[2])[:, ::2], r(*planes)))
    yield Case("add", "matrix + transpose, bf16", (r(n, n, dtype=bf16), r(n, n, dtype=bf16).t()))
    yield Case("add", "bias, bf16", (r(n, n, dtype=bf16), r(n, dtype=bf16)))
    yield Case("add_", "unaligned slice, in place, fp16", (r(n, n + 1, dtype=f16)[:, 1:], r(n, n, dtype=f16)))
    yield Case("sub", "bf16 - 2 * fp32", (r(n, n, dtype=bf16), r(n, n)), {"alpha": 2})
    yield Case("mul", "two halves of a matrix, bf16", r(n, 2 * n, dtype=bf16).chunk(2, -1))
    yield Case("mul", "7x7 channel scale, fp16", (r(batch * 2, n, 7, 7, dtype=f16), r(n, 1, 1, dtype=f16)))
    yield Case("mul", "fp64 * 0.1", (r(n, n, dtype=f64), 0.1))
    yield Case("div", "by a column, fp32", (r(n, n), r(n, 1)))
    floor = {"rounding_mode": "floor"}
    yield Case(
        "div",
        "floor, transposed, int32",
        (-r(n, n, dtype=torch.int32), r(n, n, dtype=torch.int32).t()),
        floor,
    )
    yield Case("neg", "half of each row, bf16", (r(n, 2 * n, dtype=bf16)[:, n:],))
    yield Case("where", "broadcast mask, bf16", (r(1, n) > 0, r(n, n, dtype=bf16), r(n, n, dtype=bf16).t()))
    yield Case("silu", "dense bf16", (r(n, n, dtype=bf16),))
    yield Case("gelu", "half of each row, bf16", (r(n, 2 * n, dtype=bf16)[:, :n],))
    yield Case("pow", "matrix ** transpose, fp32", (r(n, n).abs(), r(n, n).t()))
    yield Case("lt", "than a row, fp16", (r(n, n, dtype=f16), r(n, dtype=f16)))
    yield Case("cat", "matrix and transpose, bf16", ([r(n, n, dtype=bf16), r(n, n, dtype=bf16).t()], 1))
    yield Case("pad", "small images, fp32", (r(batch * 256, 56, 56), [1, 1, 1, 1]))
    yield Case("clone", "transpose, bf16", (r(n, n, dtype=bf16).t(),), contiguous)
    hwc = r(batch, image, image, 3, dtype=torch.uint8)
    yield Case("clone", "HWC to CHW, uint8", (hwc.permute(0, 3, 1, 2),), contiguous)
    yield Case("copy_", "transposed fp32 into bf16", (r(n, n, dtype=bf16), r(n, n).t()))
    yield Case("to", "sliced bf16 to fp32", (r(n, 2 * n, dtype=bf16)[:, :n], torch.float32))

    long, many = (100_000_000, 4 << 20) if real else (13_000, 300)
    for op, inputs, args in (
        ("cumsum", "one long row, fp32", lambda: (r(long), 0)),
        ("cumsum", "rows of 16, fp32", lambda: (r(many, 16), 1)),
        ("cumsum", "down columns, bf16", lambda: (r(n, n, dtype=bf16), 0)),
        ("cumprod", "transposed, int32", lambda: (r(n, n, dtype=torch.int32).t() | 1, 1)),
        ("logcumsumexp", "rows, fp32", lambda: (r(n, n), 1)),
        ("cummax", "one row, fp32", lambda: (r(many), 0)),
    ):
        yield Case(op, inputs, args(), judge=scan_mismatch)

    vocabulary, side = (128256, 56) if real else (4000, 8)
    index = r(n, dtype=torch.int64) % n
    yield Case(
        "topk", "50 of each long row, fp64", (r(batch, vocabulary, dtype=f64), 50), judge=scan_mismatch
    )
    yield Case("masked_select", "by a broadcast mask, bf16", (r(n, n, dtype=bf16), r(n) > 0))
    yield Case("nonzero", "a sparse mask", (r(n, n) > 1,))
    yield Case("gather", "along rows, fp32", (r(n, n), 1, index.expand(n, n)))
    yield Case("index_select", "rows, bf16", (r(n, n, dtype=bf16), 0, index))
    images = r(batch, batch, side, side)
    yield Case("unfold", "3x3, fp32", (images, [3, 3], [1, 1], [1, 1], [1, 1]), aten="im2col")
    yield Case("prelu", "channels last, fp32", (images.permute(0, 3, 1, 2), r(side)))

    reductions: tuple[tuple[str, str, Callable[[], tuple[Any, ...]]], ...] = (
        ("sum", "down columns, bf16", lambda: (r(n, n, dtype=bf16), [0])),
        (
            "mean",
            "over all but channels, fp16",
            lambda: (r(batch, 256, image // 16, 56, dtype=f16), [0, 2, 3]),
        ),
        ("argmax", "unaligned rows, bf16", lambda: (r(n, n + 1, dtype=bf16), 1)),
        ("logsumexp", "transposed, fp32", lambda: (r(n, n).t(), [1])),
        ("vector_norm", "rows of 3, fp32", lambda: (r(4 * many, 3), 2, [1])),
        ("vector_norm", "one long row, p = 2.3, fp32", lambda: (r(3 * long), 2.3)),
    )
    for op, inputs, make in reductions:
        aten = "linalg_vector_norm" if op == "vector_norm" else op
        yield Case(op, inputs, make(), judge=reduction_mismatch, aten=aten)
