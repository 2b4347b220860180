"""topk on inputs that are not random."""

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from perf.workloads import WORKLOADS, Workload


def ordered_topk() -> Iterator[Workload]:
    """The topk workloads on sorted and on equal elements, which slow some algorithms down."""
    orders: dict[str, Callable[[Tensor], Tensor]] = {
        "sorted": lambda x: x.sort().values,
        "equal": torch.ones_like,
    }
    for workload, (name, order) in itertools.product(
        (w for w in WORKLOADS if "topk" in w.name), orders.items()
    ):
        yield replace(
            workload, name=f"{workload.name}, {name}", make=functools.partial(_reordered, workload, order)
        )


def _reordered(workload: Workload, order: Callable[[Tensor], Tensor]) -> tuple[Tensor]:
    return (order(*workload.make()),)
