"""The pooling functions of `torch.nn.functional`. As in eager, one dim is pooled as an image of one row."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from triton_ops._compat.compiler import known_true
from triton_ops.library.autocast import to_float32
from triton_ops.library.function import listed
from triton_ops.library.register import register_composite
from triton_ops.ops.reduce.sum import mean
from triton_ops.ops.window import pooling
from triton_ops.ops.window.base import as_size, format_of

__all__ = [
    "adaptive_avg_pool1d", "adaptive_avg_pool2d", "adaptive_avg_pool3d", "adaptive_max_pool1d",
    "adaptive_max_pool2d", "adaptive_max_pool3d", "avg_pool1d", "avg_pool2d", "avg_pool3d", "max_pool1d",
    "max_pool2d", "max_pool3d",
]  # fmt: skip

Sizes = int | Sequence[int]
OutputSizes = int | Sequence[int | None]

_NEUTRAL = {"kernel_size": 1, "stride": 1, "padding": 0, "dilation": 1, "output_size": 1}


def _pool(op: Callable[..., Any], kind: Any, dims: int, x: Tensor, *arguments: Any) -> Any:
    params = vars(kind.of(dict(zip(kind.__dataclass_fields__, arguments)), dims))
    if dims > 1:
        return op(x, **params)
    if x.ndim not in (2, 3):
        raise RuntimeError(
            f"triton_ops: Expected a 2D or 3D (batch mode) tensor to pool, but got {list(x.shape)}"
        )
    params = {name: [_NEUTRAL[name], *each] if name in _NEUTRAL else each for name, each in params.items()}
    found = op(x.unsqueeze(-2), **params)
    return found.squeeze(-2) if isinstance(found, Tensor) else tuple(each.squeeze(-2) for each in found)


def _adaptive_average(x: Tensor, output_size: Sequence[int]) -> Tensor:
    dims = len(output_size)
    if not all(known_true(size == 1) for size in output_size):
        return pooling.adaptive_average(x, output_size=output_size)
    if format_of(x, dims) == torch.contiguous_format:
        return mean(x, list(range(-dims, 0)), True)
    # The strides of its dims of size 1 pass channels last on to the next op.
    return mean(x.movedim(1, -1), list(range(1, dims + 1)), True).movedim(-1, 1)


def _register(
    name: str,
    op: Callable[..., Any],
    kind: Any,
    params: str,
    defaults: Sequence[Any] = (),
    returns: str = "Tensor",
) -> dict[int, Callable[..., Any]]:
    """By the number of dims. The dispatcher leaves out the last arguments if they have their `defaults`."""
    count = len(kind.__dataclass_fields__)

    def run(dims: int, x: Tensor, *given: Any) -> Any:
        return _pool(op, kind, dims, x, *given, *defaults[len(defaults) - (count - len(given)) :])

    return {
        dims: register_composite(
            f"{name}(Tensor self, {params}) -> {returns}".format(
                dims=dims, divisor=_DIVISOR if dims > 1 else ""
            ),
            functools.partial(run, dims),
            autocast=to_float32,
        )
        for dims in (1, 2, 3)
    }


_WINDOW = "int[{dims}] kernel_size, int[{dims}] stride=[], int[{dims}] padding=0"
_MAX, _DIVISOR = f"{_WINDOW}, int[{{dims}}] dilation=1, bool ceil_mode=False", ", int? divisor_override=None"
_SIZE, _PAIR = "SymInt[{dims}] output_size", "(Tensor, Tensor)"

_max = _register("max_pool{dims}d", pooling.maximum, pooling.Max, _MAX, ((), 0, 1, False))
_max_with_indices = _register(
    "max_pool{dims}d_with_indices", pooling.maximum_with_indices, pooling.Max, _MAX, ((), 0, 1, False), _PAIR
)
_avg = _register(
    "avg_pool{dims}d",
    pooling.average,
    pooling.Average,
    f"{_WINDOW}, bool ceil_mode=False, bool count_include_pad=True{{divisor}}",
    ((), 0, False, True, None),
)
_adaptive_max = _register(
    "adaptive_max_pool{dims}d", pooling.adaptive_maximum, pooling.AdaptiveMax, _SIZE, (), _PAIR
)
_adaptive_avg = _register("adaptive_avg_pool{dims}d", _adaptive_average, pooling.AdaptiveAverage, _SIZE)


def _plain(given: Any) -> Any:
    return given.tolist() if isinstance(given, (Tensor, np.ndarray)) else given


def _lists(kernel_size: Any, stride: Any, *others: Any) -> list[list[int]]:
    window = kernel_size, () if stride is None else stride, *others
    return [[operator.index(number) for number in listed(_plain(each))] for each in window]


def _max_pool(dims: int, x: Tensor, window: Sequence[Any], ceil_mode: bool, return_indices: bool) -> Any:
    return (_max_with_indices if return_indices else _max)[dims]((x,), x, *_lists(*window), ceil_mode)


def _avg_pool(dims: int, x: Tensor, window: Sequence[Any], *options: Any) -> Tensor:
    return _avg[dims]((x,), x, *_lists(*window), *options)


def _output_size(dims: int, x: Tensor, given: Any) -> list[int]:
    """None keeps a size."""
    if not isinstance(given := _plain(given), (list, tuple)):
        return [as_size(given)] * dims
    if dims > 1 and x.ndim <= len(given):
        raise ValueError(f"triton_ops: Input dimension should be at least {len(given) + 1}")
    return [x.shape[dim] if size is None else as_size(size) for dim, size in enumerate(given, -len(given))]


def _adaptive_max_pool(dims: int, x: Tensor, output_size: OutputSizes, return_indices: bool) -> Any:
    found = _adaptive_max[dims]((x,), x, _output_size(dims, x, output_size))
    return found if return_indices else found[0]


def max_pool1d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """The maxima of windows along the last dim, as `torch.nn.functional.max_pool1d`."""
    return _max_pool(1, input, (kernel_size, stride, padding, dilation), ceil_mode, return_indices)


def max_pool2d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """The maxima of windows over the last two dims, as `torch.nn.functional.max_pool2d`."""
    return _max_pool(2, input, (kernel_size, stride, padding, dilation), ceil_mode, return_indices)


def max_pool3d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """The maxima of windows over the last three dims, as `torch.nn.functional.max_pool3d`."""
    return _max_pool(3, input, (kernel_size, stride, padding, dilation), ceil_mode, return_indices)


def avg_pool1d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Tensor:
    """The means of windows along the last dim, as `torch.nn.functional.avg_pool1d`."""
    return _avg_pool(1, input, (kernel_size, stride, padding), ceil_mode, count_include_pad)


def avg_pool2d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """The means of windows over the last two dims, as `torch.nn.functional.avg_pool2d`."""
    return _avg_pool(2, input, (kernel_size, stride, padding), ceil_mode, count_include_pad, divisor_override)


def avg_pool3d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """The means of windows over the last three dims, as `torch.nn.functional.avg_pool3d`."""
    return _avg_pool(3, input, (kernel_size, stride, padding), ceil_mode, count_include_pad, divisor_override)


def adaptive_max_pool1d(input: Tensor, output_size: OutputSizes, return_indices: bool = False) -> Any:
    """The maxima of `output_size` windows, as `torch.nn.functional.adaptive_max_pool1d`."""
    return _adaptive_max_pool(1, input, output_size, return_indices)


def adaptive_max_pool2d(input: Tensor, output_size: OutputSizes, return_indices: bool = False) -> Any:
    """The maxima of `output_size` windows, as `torch.nn.functional.adaptive_max_pool2d`."""
    return _adaptive_max_pool(2, input, output_size, return_indices)


def adaptive_max_pool3d(input: Tensor, output_size: OutputSizes, return_indices: bool = False) -> Any:
    """The maxima of `output_size` windows, as `torch.nn.functional.adaptive_max_pool3d`."""
    return _adaptive_max_pool(3, input, output_size, return_indices)


def adaptive_avg_pool1d(input: Tensor, output_size: OutputSizes) -> Tensor:
    """The means of `output_size` windows, as `torch.nn.functional.adaptive_avg_pool1d`."""
    return _adaptive_avg[1]((input,), input, _output_size(1, input, output_size))


def adaptive_avg_pool2d(input: Tensor, output_size: OutputSizes) -> Tensor:
    """The means of `output_size` windows, as `torch.nn.functional.adaptive_avg_pool2d`."""
    return _adaptive_avg[2]((input,), input, _output_size(2, input, output_size))


def adaptive_avg_pool3d(input: Tensor, output_size: OutputSizes) -> Tensor:
    """The means of `output_size` windows, as `torch.nn.functional.adaptive_avg_pool3d`."""
    return _adaptive_avg[3]((input,), input, _output_size(3, input, output_size))
