"""A small call of each indexing op, and of unfold, fold and prelu, on strided operands."""

import contextlib

import torch
from helpers import DEVICE, rand

from triton_ops import flags


@contextlib.contextmanager
def deterministic():
    torch.use_deterministic_algorithms(True)
    try:
        with flags.override(allow_fallback=True):
            yield
    finally:
        torch.use_deterministic_algorithms(False)


def indices(size, *shape, dtype=torch.int64):
    return torch.randint(size, shape, dtype=dtype, device=DEVICE)


def example(entry, dtype=torch.float32, n=3):
    """`n` is the length of the first operand."""
    x = rand(4, n, dtype=dtype).t()
    geometry = {"kernel_size": (2, 1), "padding": (1, 0), "stride": (1, 2)}
    calls = {
        "topk": lambda: ((x, 2), {}),
        "masked_select": lambda: ((x, torch.arange(4, device=DEVICE) != 1), {}),
        "nonzero": lambda: ((x * (rand(n, 4) > 0),), {}),
        "gather": lambda: ((x, 1, indices(4, 5, n).t()), {}),
        "index_select": lambda: ((x, 1, indices(4, 5, dtype=torch.int32)), {}),
        "scatter_add": lambda: ((x, 1, indices(4, n, 2), rand(2, n, dtype=dtype).t()), {}),
        "index_add": lambda: ((x, 1, indices(4, 2), rand(n, 2, dtype=dtype)), {"alpha": 2}),
        "unfold": lambda: ((rand(n, 3, 2, dtype=dtype).mT,), geometry),
        "fold": lambda: ((rand(n, 6, 2, dtype=dtype).mT, (2, 3)), geometry),
        "prelu": lambda: ((x, rand(4, dtype=dtype)), {}),
    }
    return calls[entry.name]()
