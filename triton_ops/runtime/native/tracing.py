"""A call from the launcher as planners see it: with tensors whose sizes, strides and addresses are traced."""

import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from triton_ops._compat.device import address_of
from triton_ops._compat.dispatcher import Argument, as_subclass, has_hidden_meaning, tree_map_only
from triton_ops.iterator import Ints, Layout
from triton_ops.sizes import Trace

_TEMPLATE = torch.empty(0, device="meta")
_MEMORY_FORMATS = torch.contiguous_format, torch.preserve_format, torch.channels_last, torch.channels_last_3d


class TracedTensor(Tensor):
    """It has no memory. What it does not answer by itself, a meta tensor does, which pins its sizes."""

    # They hide Tensor's properties, so that each instance can have its own.
    shape: Any = None
    dtype: Any = None
    device: Any = None
    ndim: Any = None
    itemsize: Any = None
    is_cpu: Any = None
    layout, is_nested = torch.strided, False

    strides: Ints
    address: int
    leaf: int
    """Its place among the call's flattened arguments."""
    is_lazy: bool
    was_made_for_inference: bool

    @staticmethod
    def of(layout: Layout, dtype: torch.dtype, device: torch.device, address: int) -> "TracedTensor":
        x: TracedTensor = as_subclass(_TEMPLATE, TracedTensor)
        (x.shape, x.strides), x.dtype, x.device, x.address = layout, dtype, device, address
        x.ndim, x.itemsize, x.is_cpu = len(x.shape), dtype.itemsize, device.type == "cpu"
        x.is_lazy = x.was_made_for_inference = False
        return x

    def stride(self, dim: int | None = None) -> Any:
        return self.strides if dim is None else self.strides[dim]

    def numel(self) -> int:
        return math.prod(self.shape)

    def data_ptr(self) -> int:
        return self.address

    def is_floating_point(self) -> bool:
        return bool(self.dtype.is_floating_point)

    def is_inference(self) -> bool:
        return self.was_made_for_inference

    def is_contiguous(self, memory_format: torch.memory_format = torch.contiguous_format) -> bool:
        if memory_format != torch.contiguous_format:
            return super().is_contiguous(memory_format=memory_format)
        return Layout(self.shape, self.strides).is_contiguous

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def pinned(x: TracedTensor) -> Tensor:
            return torch.empty_strided(
                [*map(int, x.shape)], [*map(int, x.strides)], dtype=x.dtype, device="meta"
            )

        args, kwargs = tree_map_only(TracedTensor, pinned, (args, kwargs or {}))
        return func(*args, **kwargs)


def _dtype_numbered(number: int) -> torch.dtype:
    from triton_ops.runtime.native.launcher import module

    known = (each for each in vars(torch).values() if isinstance(each, torch.dtype))
    return next(each for each in known if module.dtype_code(each) == number)


class TracedCall:
    def __init__(
        self,
        arguments: Sequence[Argument],
        leaves: Sequence[Any],
        varying: Collection[str],
        sizes: Collection[str],
    ) -> None:
        """A list among the `leaves` holds only its length, and its elements follow it."""
        self.trace = Trace()
        self.named: dict[str, Any] = {}
        self.leaves: dict[str, int] = {}
        """Of the arguments whose numbers vary. For a list, of its first element."""
        self.limits: list[tuple[int, Any, Any]] = []
        """Leaves, each with the least and the greatest number that the plan serves."""
        rest = enumerate(leaves)
        for argument in arguments:
            leaf, self.named[argument.name] = self._next(
                rest, "size" if argument.name in sizes else argument.type
            )
            if argument.name in varying:
                self.leaves[argument.name] = leaf + isinstance(self.named[argument.name], list)

    def _next(self, rest: Iterator[tuple[int, Any]], kind: str) -> tuple[int, Any]:
        leaf, x = next(rest)
        if isinstance(x, list):
            return leaf, [self._next(rest, kind)[1] for _ in range(x[0])]
        if isinstance(x, Tensor):
            return leaf, self._traced(x, leaf)
        if kind == "size" and type(x) is int:
            return leaf, self.trace.input(x, least=2)
        if x is not None and "ScalarType" in kind:
            return leaf, _dtype_numbered(x)
        return leaf, _MEMORY_FORMATS[x] if x is not None and "MemoryFormat" in kind else x

    def _traced(self, x: Tensor, leaf: int) -> TracedTensor:
        """The inputs are in the order of `add_tensor` in cache.cpp."""
        address = self.trace.input(address_of(x), least=0)
        shape, strides = (tuple(self.trace.input(n, least=2) for n in each) for each in (x.shape, x.stride()))
        traced = TracedTensor.of(Layout(shape, strides), x.dtype, x.device, address)
        traced.leaf, traced.is_lazy, traced.was_made_for_inference = (
            leaf,
            has_hidden_meaning(x),
            x.is_inference(),
        )
        return traced


class RealCall(TracedCall):
    """With its tensors as they are."""

    def _traced(self, x: Tensor, leaf: int) -> Any:
        return x
