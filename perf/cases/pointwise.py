"""Workloads for each pointwise and layout op, and for a user's own op."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

import registry
import triton_ops
from perf.workloads import Workload, nn, r
from triton_ops import dtypes
from triton_ops.testing.timing import device_microseconds

_BYTES = 256 << 20
_COLUMNS = 8192
_INTEGERS = {torch.float32: torch.int32, torch.bfloat16: torch.int16}
_DOMAINS: tuple[Callable[[Tensor], Tensor], ...] = (
    lambda x: x,
    Tensor.abs,
    Tensor.tanh,
    lambda x: 1 + x.abs(),
)


def domain_of(entry: registry.Entry) -> Callable[[Tensor], Tensor]:
    """The first way to change normal samples that gives no NaN."""

    def fits(domain: Callable[[Tensor], Tensor]) -> bool:
        samples = domain(torch.linspace(-3.1, 3.2, 8))
        operands = entry.make_operands(lambda _, dtype: samples.to(dtype), torch.float32)
        return not entry.eager(*operands, **entry.kwargs).isnan().any()

    return next(filter(fits, _DOMAINS))


def _matrix(dtype: torch.dtype, transposed: bool, itemsize: int = 0) -> Tensor:
    shape = (_BYTES // (itemsize or dtype.itemsize) // _COLUMNS, _COLUMNS)
    x = r(*shape[::-1]).t() if transposed else r(*shape)
    return x > 0 if dtype == torch.bool else x.to(dtype) if dtype.is_floating_point else (4 * x).to(dtype)


def _operands(entry: registry.Entry, dtype: torch.dtype, transposed: bool) -> tuple[Tensor, ...]:
    def make(position: int, kind: torch.dtype) -> Tensor:
        x = _matrix(kind, transposed and position == 1, dtype.itemsize)
        return domain_of(entry)(x) if kind.is_floating_point else x

    return tuple(x if x.ndim else x.clone() for x in entry.make_operands(make, dtype))


def _call(entry: registry.Entry, ns: Any, *operands: Tensor) -> Tensor:
    function = entry.eager if ns is torch else entry.ours
    return function(*operands, **entry.kwargs)


def _method(name: str, ns: Any) -> Any:
    return getattr(Tensor if ns is torch else ns, name)


_OF_ONE: dict[str, Callable[..., Tensor]] = {
    "clamp to numbers": lambda ns, x: ns.clamp(x, -1, 1),
    "pow of 2": lambda ns, x: ns.pow(x, 2),
    "pow of 1.7": lambda ns, x: ns.pow(x, 1.7),
    "flip rows": lambda ns, x: ns.flip(x, [0]),
    "flip columns": lambda ns, x: ns.flip(x, [1]),
    "roll by 3, 3": lambda ns, x: ns.roll(x, (3, 3), (0, 1)),
    "roll by 3 columns": lambda ns, x: ns.roll(x, 3, 1),
    "pad by 1": lambda ns, x: nn(ns).pad(x, (1, 1, 1, 1)),
    "pad 64 by 64 images by 1": lambda ns, x: nn(ns).pad(x.view(-1, 64, 64), (1, 1, 1, 1)),
}
_OF_TWO: dict[str, Callable[..., Tensor]] = {
    "cat rows": lambda ns, a, b: ns.cat([a, b]),
    "cat columns": lambda ns, a, b: ns.cat([a, b], 1),
    "stack first": lambda ns, a, b: ns.stack([a, b]),
    "stack last": lambda ns, a, b: ns.stack([a, b], -1),
}


def _matrices(dtype: torch.dtype, *transposed: bool) -> tuple[Tensor, ...]:
    return tuple(_matrix(dtype, each).abs_() for each in transposed)


def every_op() -> Iterator[Workload]:
    """Named layout/dtype/op."""
    for dtype in _INTEGERS:
        dense, mixed = (f"{layout}/{dtypes.short_name(dtype)}" for layout in ("dense", "transposed"))
        for entry in registry.POINTWISE:
            own, call = dtype if dtype in entry.dtypes else _INTEGERS[dtype], functools.partial(_call, entry)
            yield Workload(f"{dense}/{entry.id}", functools.partial(_operands, entry, own, False), call)
            if entry.operands > 1:
                yield Workload(f"{mixed}/{entry.id}", functools.partial(_operands, entry, own, True), call)
        one = functools.partial(_matrices, dtype, False)
        yield Workload(f"{dense}/fill_", one, lambda ns, x: _method("fill_", ns)(x, 2), read_bytes=1)
        for name, function in _OF_ONE.items():
            yield Workload(f"{dense}/{name}", one, function)
        for name, function in _OF_TWO.items():
            yield Workload(f"{dense}/{name}", functools.partial(one, False), function)
            yield Workload(f"{mixed}/{name}", functools.partial(one, True), function)


@triton_ops.pointwise("perf::swiglu", promotion="float")
@triton.jit
def _swiglu(gate: tl.tensor, up: tl.tensor) -> tl.tensor:
    return gate * tl.sigmoid(gate) * up


def _gated(ns: Any, projection: Tensor) -> Tensor:
    gate, up = projection.chunk(2, -1)
    return torch.nn.functional.silu(gate) * up if ns is torch else _swiglu(gate, up)


def own_op() -> Iterator[Workload]:
    for dtype in _INTEGERS:
        make = functools.partial(lambda dtype: (r(8192, 2 * 14336, dtype=dtype),), dtype)
        yield Workload(f"custom/SwiGLU of {dtypes.short_name(dtype)} [8192, 2 * 14336]", make, _gated)


def backward_times(bandwidth: float) -> list[dict[str, Any]]:
    """Of the activations, and of the ops of a norm layer. The floor reads two tensors and writes one."""
    names = ("sigmoid", "tanh", "rsqrt", "square")
    rows = []
    for entry in registry.POINTWISE:
        if entry.name in names or (entry.opinfo and entry.opinfo[0].startswith("nn.")):
            for dtype in _INTEGERS:
                x, g = _operands(entry, dtype, False)[0].requires_grad_(), _matrix(dtype, False)
                row: dict[str, Any] = {"name": f"backward/{dtypes.short_name(dtype)}/{entry.id}"}
                row["floor_us"] = 3 * x.nbytes / bandwidth
                for label, ns in (("ours", triton_ops), ("eager", torch)):
                    call = functools.partial(
                        torch.autograd.grad, _call(entry, ns, x), x, g, retain_graph=True
                    )
                    row[label] = {"us": device_microseconds(call), "wrong": None}
                rows.append(row)
    return rows
