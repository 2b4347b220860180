"""A small call of each indexing op, and of unfold, fold and prelu, on strided operands."""

import contextlib
from types import SimpleNamespace

import torch
from helpers import DEVICE, opinfo_of, rand

from triton_ops.kernels.indexing import radix_sort, scatter_plan, segments_plan


@contextlib.contextmanager
def deterministic():
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def sort_every_scatter(monkeypatch):
    """With tiles and chunks so small that a few hundred terms take several passes and levels."""
    monkeypatch.setattr(scatter_plan, "_sorts", lambda scatter: not scatter.source.spec.is_number)
    for name, value in {"TILE_BITS": 7, "DIGIT_BITS": 3, "SCANNED_TILES": 2, "SCANNED_DIGITS": 4}.items():
        monkeypatch.setattr(radix_sort, name, value)
    monkeypatch.setattr(segments_plan, "CHUNK", 4)


def skewed(size, *shape):
    """Half of them name one slot."""
    return indices(size, *shape).where(indices(2, *shape) == 0, size // 3)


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
        "scatter": lambda: (
            (x, 1, indices(2, n, 1) + torch.arange(0, 4, 2, device=DEVICE), rand(2, n, dtype=dtype).t()),
            {},
        ),
        "scatter_reduce": lambda: (
            (x, 1, indices(4, n, 3), rand(3, n, dtype=dtype).t(), "sum" if dtype == torch.bool else "amax"),
            {},
        ),
        "index": lambda: ((x, [None, indices(8, 2, 3) - 4]), {}),
        "index_put": lambda: ((x, [indices(n, 5), indices(4, 5)], rand(5, dtype=dtype), True), {}),
        "embedding": lambda: ((indices(n, 2, 3), x), {}),
        "segment_reduce": lambda: ((x.t(), "mean"), {"offsets": torch.tensor([0, 1, 4], device=DEVICE)}),
        "bincount": lambda: (
            (indices(5, 2 * n).to(torch.int64 if dtype == torch.float32 else dtype)[::2],),
            {},
        ),
        "unfold": lambda: ((rand(n, 3, 2, dtype=dtype).mT,), geometry),
        "fold": lambda: ((rand(n, 6, 2, dtype=dtype).mT, (2, 3)), geometry),
        "prelu": lambda: ((x, rand(4, dtype=dtype)), {}),
    }
    return calls[entry.name]()


def opinfo_samples(name, variant="", every=1):
    """In the interpreter, only one of `every` so many."""
    info = opinfo_of(SimpleNamespace(opinfo=(name, variant)))
    samples = list(info.sample_inputs(DEVICE, torch.float32))
    assert samples
    return samples[:: every if DEVICE == "cpu" else 1]
