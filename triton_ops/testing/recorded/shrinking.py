"""Makes a call smaller, and keeps the pattern of its layouts.

Equal sizes stay equal, and if the op allows, in order. Dims keep their order in memory, their gaps, overlaps
and broadcasts, and as far as their new sizes allow, their alignment.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from triton_ops.iterator import Ints
from triton_ops.library import Gate
from triton_ops.testing.layouts import View
from triton_ops.testing.recorded.calls import TensorSpec, map_specs, specs_in

Named = dict[str, Any]

_ALIGNMENT = 16
_SMALLEST = 4
_MOST_TRIES = 1000


def _about_half(size: int) -> int:
    """With the same powers of two in it, while they fit."""
    unit = math.gcd(size, _ALIGNMENT)
    unit //= 2 if unit == size else 1
    half = size // 2 // unit
    return max((half if unit == _ALIGNMENT else half | 1) * unit, _SMALLEST + size % 2)


def with_shape(view: View, shape: Ints) -> View:
    steps = {0: 0, 1: 1}  # old strides, and old extents of dims, with their new values
    extent = new_extent = span = new_span = 1
    moving = [dim for dim, size in enumerate(view.shape) if size > 1 and view.strides[dim]]
    for dim in sorted(moving, key=view.strides.__getitem__):
        stride = view.strides[dim]
        if stride % extent == 0:
            ratio = stride // extent
            new = new_extent * (ratio if ratio <= _SMALLEST else _SMALLEST - ratio % 2)
        elif stride > extent:
            new = new_extent + 1 + (stride - new_extent - 1) % _ALIGNMENT
        elif stride >= span:  # it interleaves with the dims inside it
            new = max(new_span, new_extent - (extent - stride))
        else:  # it overlaps them
            new = min(stride, max(1, new_span - 1))
        new = steps.setdefault(stride, new)
        span, new_span = span + (view.shape[dim] - 1) * stride, new_span + (shape[dim] - 1) * new
        extent, new_extent = stride * view.shape[dim], new * max(shape[dim], 1)
        steps[extent] = new_extent
    strides = (steps[max(old for old in steps if old <= stride)] for stride in view.strides)
    return View(shape, tuple(strides), view.offset and (view.offset - 1) % _ALIGNMENT + 1)


def reshaped(spec: TensorSpec, shape: Ints) -> TensorSpec:
    return replace(spec, view=with_shape(spec.view, shape)) if len(shape) == len(spec.view.shape) else spec


def _listed(value: Any) -> list[int]:
    return value if isinstance(value, list) else [] if value is None else [value]


def resized(gate: Gate, named: Named, sizes: Mapping[int, int]) -> Named | None:
    def signed(size: int) -> int:
        return sizes[size] if size >= 0 else -sizes[-size]

    smaller = map_specs(lambda x: reshaped(x, tuple(sizes[size] for size in x.view.shape)), named)
    for name in (name for name in gate.sizes if named.get(name) is not None):
        smaller[name] = (
            list(map(signed, named[name])) if isinstance(named[name], list) else signed(named[name])
        )
    if not gate.reshape:
        return smaller
    shapes = gate.reshape(*(map_specs(lambda x: x.view.shape, each) for each in (named, smaller)))
    if shapes is None:
        return None
    for name, x in shapes.items():
        is_shape = isinstance(named[name], TensorSpec) and not isinstance(x, int)
        smaller[name] = reshaped(named[name], tuple(x)) if is_shape else x  # type: ignore[arg-type]
    return smaller


def _steps(sizes: Mapping[int, int]) -> Iterator[dict[int, int]]:
    """Ways to halve one size, the best first. The old sizes are in falling order."""
    for chosen in sorted(sizes, key=lambda old: -sizes[old]):
        if sizes[chosen] > _SMALLEST + 1:
            alone = {**sizes, chosen: _about_half(sizes[chosen])}
            ordered, ceiling = dict(alone), math.inf
            for old in ordered:  # distinct sizes stay distinct, so that two swapped dims still show
                while ordered[old] >= ceiling and ordered[old] > _SMALLEST + 1:
                    ordered[old] = _about_half(ordered[old])
                ordered[old] = ceiling = int(min(ordered[old], ceiling))
            yield from (ordered, alone)


def shrink(gate: Gate, named: Named, most: int, measure: Callable[[Named], int | None]) -> Named:
    """Arguments whose `measure` is at `most` that, or as close as we get. It is None for invalid ones."""
    found = {size for spec in specs_in(named) for size in spec.view.shape}
    found |= {abs(size) for name in named.keys() & gate.sizes for size in _listed(named[name])}
    best, steps = dict(named), iter([{size: size for size in sorted(found, reverse=True)}])
    for _ in range(_MOST_TRIES):
        if (sizes := next(steps, None)) is None:
            break
        candidate = resized(gate, named, sizes)
        if candidate is not None and (elements := measure(candidate)) is not None:
            best, steps = candidate, _steps(sizes)
            if elements <= most:
                break
    return best
