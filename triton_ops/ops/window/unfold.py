"""unfold and fold, each the other's gradient."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from triton_ops import dtypes
from triton_ops._compat.compiler import known_true
from triton_ops.kernels.window import unfold as unfold_kernels
from triton_ops.kernels.window.pooling import Side
from triton_ops.library import Gate, Op, Output, Outs, Values, register
from triton_ops.library.derivatives import PerOperand
from triton_ops.library.dtensor.rule import ShardingRule
from triton_ops.library.gate import EXACT, NOISY
from triton_ops.library.op import Schedule, contiguous_layout, inputs, spec_of
from triton_ops.ops.indexing import formulas

__all__ = ["fold", "unfold"]

Pair = int | Sequence[int]

_GEOMETRY = ("kernel_size", "dilation", "padding", "stride")
_PARAMS = "int[2] kernel_size, int[2] dilation=1, int[2] padding=0, int[2] stride=1"


def _pair(name: str, value: Any) -> Sequence[int]:
    value = value.tolist() if isinstance(value, (Tensor, np.ndarray)) else value
    pair = value if isinstance(value, (list, tuple)) else (value, value)
    if len(pair) != 2:
        raise RuntimeError(f"It is expected {name} equals to 2, but got size {len(pair)}")
    return pair


def _sides(sizes: Sequence[int], params: dict[str, Any]) -> tuple[Side, Side]:
    geometry = [_pair(name, params[name]) for name in _GEOMETRY]
    for name, pair in zip(_GEOMETRY, geometry):
        if min(pair) < (least := int(name != "padding")):
            raise RuntimeError(f"{name} should be at least {least}, but got {list(pair)}")
    height, width = map(Side.of, sizes, *geometry)
    if any(known_true(side.windows < 1) or known_true(side.size < 1) for side in (height, width)):
        described = ", ".join(f"{name}={list(pair)}" for name, pair in zip(_GEOMETRY, geometry))
        raise RuntimeError(f"no sliding block fits an image of size {list(sizes)} with {described}")
    return height, width


@dataclass(eq=False, kw_only=True)
class _Windows(Op):
    folds: bool

    def _geometry(self, values: Values) -> tuple[Side, Side]:
        (x,), params = self.split(values)
        return _sides(_pair("output_size", params["output_size"]) if self.folds else x.shape[-2:], params)

    def meta(self, values: Values, outs: Outs) -> tuple[Output, ...]:
        x, rank = values[0], 2 if self.folds else 3
        if x.ndim not in (rank, rank + 1) or any(known_true(size == 0) for size in x.shape[-rank:]):
            raise RuntimeError(
                f"Expected a {rank}D or {rank + 1}D (batch mode) tensor with at most an empty batch, "
                f"but got {list(x.shape)}"
            )
        if x.dtype in dtypes.INTEGERS:
            raise NotImplementedError(f"not implemented for {dtypes.short_name(x.dtype)}")
        height, width = self._geometry(values)
        taps, count, channels = height.taps * width.taps, height.windows * width.windows, x.shape[-rank]
        if not self.folds:
            return (Output(contiguous_layout((*x.shape[:-3], channels * taps, count)), x.dtype, x.device),)
        if known_true(channels % taps != 0):
            raise RuntimeError(
                f"Expected the input's {channels} rows to be divisible by the kernel's {taps} elements"
            )
        if known_true(x.shape[-1] != count):
            raise RuntimeError(
                f"Expected {count} sliding blocks for this geometry, but the input has {x.shape[-1]}"
            )
        shape = (*x.shape[:-2], channels // taps, height.size, width.size)
        return (Output(contiguous_layout(shape), x.dtype, x.device),)

    def plan(self, values: Values, targets: Sequence[Output]) -> Schedule:
        image, columns = (targets[0], values[0]) if self.folds else (values[0], targets[0])
        specs = spec_of(image, least_rank=4), spec_of(columns, least_rank=3)
        return Schedule(unfold_kernels.plan(*specs, self._geometry(values), folds=self.folds), inputs(1))

    def sharding_rule(self, values: Values) -> ShardingRule:
        x, rank = values[0], 3 if self.folds else 4
        if x.ndim != rank:  # there is no batch
            return ShardingRule()
        return ShardingRule(x.shape, range(1, rank), [[0, *[None] * (3 if self.folds else 2)]])

    def vmap_rule(self, values: Values, samples: Values, batch_dims: Sequence[int | None]) -> Values:
        x = values[0].movedim(batch_dims[0], 0)
        return (x.flatten(0, -3 if self.folds else -4), *values[1:])


def _unfolded(x: Tensor, kernel_size: Pair, dilation: Pair, padding: Pair, stride: Pair) -> Tensor:
    return unfold(x, kernel_size, dilation, padding, stride)


def _folded(
    x: Tensor, output_size: Pair, kernel_size: Pair, dilation: Pair, padding: Pair, stride: Pair
) -> Tensor:
    return fold(x, output_size, kernel_size, dilation, padding, stride)


def _unfold_grad(
    g: Tensor, shape: torch.Size, kernel_size: Pair, dilation: Pair, padding: Pair, stride: Pair
) -> Tensor:
    return fold(g, shape[-2:], kernel_size, dilation, padding, stride)


def _windows(image: Sequence[int], named: Mapping[str, Any]) -> list[int]:
    """Along each side, or none if no window fits."""
    geometry = {"dilation": 1, "padding": 0, "stride": 1} | dict(named)
    try:
        return [side.windows for side in _sides(_pair("output_size", image), geometry)]
    except RuntimeError:
        return [0, 0]


def _keeps_windows(old: Sequence[int], new: Sequence[int]) -> bool:
    """With only one, the stride would not matter."""
    return all(after >= min(before, 2) for before, after in zip(old, new))


def _shrunk_image(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, Any] | None:
    return {} if _keeps_windows(*(_windows(each["self"][-2:], each) for each in (old, new))) else None


def _shrunk_columns(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, Any] | None:
    """Their last two sizes follow from the other arguments."""
    before, after = (_windows(each["output_size"], each) for each in (old, new))
    taps = math.prod(_pair("kernel_size", old["kernel_size"]))
    shape = (*new["self"][:-2], min(old["self"][-2] // taps, new["self"][-2]) * taps, math.prod(after))
    return {"self": shape} if _keeps_windows(before, after) else None


_unfold = register(
    _Windows(
        schema=f"unfold(Tensor self, {_PARAMS}) -> Tensor",
        aten=["im2col"],
        autocast=None,
        gate=Gate(EXACT, reshape=_shrunk_image),
        same_bits=True,
        folds=False,
        reference=torch.nn.functional.unfold,
        derivatives=PerOperand([_unfold_grad], [_unfolded]),
    )
)
_fold = register(
    _Windows(
        schema=f"fold(Tensor self, SymInt[2] output_size, {_PARAMS}) -> Tensor",
        aten=["col2im"],
        autocast=None,
        gate=Gate(NOISY, accumulates=True, sizes=("output_size",), reshape=_shrunk_columns),
        folds=True,
        reference=torch.nn.functional.fold,
        formula=formulas.fold,
        derivatives=PerOperand([_unfolded], [_folded]),
    )
)


def _pairs(**given: Pair) -> dict[str, Sequence[int]]:
    return {name: _pair(name, value) for name, value in given.items()}


def unfold(
    input: Tensor, kernel_size: Pair, dilation: Pair = 1, padding: Pair = 0, stride: Pair = 1
) -> Tensor:
    """The sliding blocks of images as columns, as `torch.nn.functional.unfold`."""
    return _unfold(
        input, **_pairs(kernel_size=kernel_size, dilation=dilation, padding=padding, stride=stride)
    )


def fold(
    input: Tensor,
    output_size: Pair,
    kernel_size: Pair,
    dilation: Pair = 1,
    padding: Pair = 0,
    stride: Pair = 1,
) -> Tensor:
    """Sums sliding blocks into images, as `torch.nn.functional.fold`."""
    geometry = _pairs(kernel_size=kernel_size, dilation=dilation, padding=padding, stride=stride)
    return _fold(input, **_pairs(output_size=output_size), **geometry)
