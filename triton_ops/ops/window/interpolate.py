"""interpolate."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from triton_ops._compat.compiler import known_true
from triton_ops.kernels.window import resizing
from triton_ops.kernels.window.maps import Map
from triton_ops.library import Aten, Gate, Values, register
from triton_ops.library.aten import Named
from triton_ops.library.autocast import to_float32
from triton_ops.library.checks import is_on_host
from triton_ops.library.gate import EXACT, NOISY, Tolerance
from triton_ops.library.register import register_composite
from triton_ops.ops.window import base, pool
from triton_ops.ops.window.base import Geometry, Gradient, Windows

__all__ = ["interpolate"]

aten = torch.ops.aten

# By the filter, the number of dims, and whether it antialiases.
_IN_ATEN = {
    **{("nearest", dims, False): f"upsample_nearest{dims}d" for dims in (1, 2, 3)},
    **{("nearest-exact", dims, False): f"_upsample_nearest_exact{dims}d" for dims in (1, 2, 3)},
    ("linear", 1, False): "upsample_linear1d",
    ("linear", 2, False): "upsample_bilinear2d",
    ("linear", 3, False): "upsample_trilinear3d",
    ("cubic", 2, False): "upsample_bicubic2d",
    ("linear", 2, True): "_upsample_bilinear2d_aa",
    ("cubic", 2, True): "_upsample_bicubic2d_aa",
}
_FILTERS = {
    "linear": ("linear", 1),
    "bilinear": ("linear", 2),
    "trilinear": ("linear", 3),
    "bicubic": ("cubic", 2),
}
"""By the mode, with the number of dims that it takes."""
MODES = ("nearest", "nearest-exact", *_FILTERS)
"""Those that resize. "area" pools."""


@dataclass
class _Resizing(Geometry):
    params = "SymInt[] output_size, float[] scale_factors, str mode, bool align_corners, bool antialias"
    output_size: Sequence[int]
    scale_factors: Sequence[float]
    """0 stands for the ratio of the sizes."""
    mode: str
    align_corners: bool
    antialias: bool

    @property
    def dims(self) -> int:
        return len(self.output_size)

    @property
    def only_moves(self) -> bool:
        return self.mode.startswith("nearest")

    def ignores_a_factor_on_the_cpu(self, sizes: Sequence[int]) -> bool:
        """Some of eager's kernels there do, where it leaves a size as it is, or doubles it."""
        return any(
            factor not in (0, ratio) and known_true(resized == ratio * size) and size > 1
            for size, resized, factor in zip(sizes, self.output_size, self.scale_factors)
            for ratio in ((1, 2) if self.only_moves else (1,))
        )

    def check_shape(self, shape: Sequence[int]) -> None:
        if len(shape) != self.dims + 2 or any(known_true(size < 1) for size in shape[1:]):
            raise RuntimeError(
                f"Expected a {self.dims + 2}D tensor with at most an empty batch, but got {list(shape)}"
            )

    def output_sizes(self, sizes: Sequence[int]) -> Sequence[int]:
        if (self.mode, self.dims, self.antialias) not in _IN_ATEN or (self.only_moves and self.align_corners):
            raise RuntimeError(f"there is no such filter: {self}")
        if len(self.scale_factors) != self.dims or not all(0 <= x < math.inf for x in self.scale_factors):
            raise RuntimeError(
                f"expected {self.dims} finite factors, none negative, but got {self.scale_factors}"
            )
        if any(known_true(size < 1) for size in self.output_size):
            raise RuntimeError(f"output sizes should be greater than 0, but got {self.output_size}")
        return self.output_size

    def map(self, sizes: Sequence[int], dtype: torch.dtype, transposed: bool) -> Map:
        options: Named = {"mode": self.mode, "align_corners": self.align_corners, "antialias": self.antialias}
        return resizing.resize(
            sizes, self.output_size, self.scale_factors, transposed, dtype=dtype, **options
        )

    def _call(self, suffix: str, x: Tensor, *sizes: Sequence[int]) -> Tensor:
        op = getattr(aten, _IN_ATEN[self.mode, self.dims, self.antialias] + suffix).default
        options = () if self.only_moves else (self.align_corners,)
        return op(x, *sizes, *options, *(factor or None for factor in self.scale_factors))

    def _sources(self, x: Tensor, dim: int) -> Tensor:
        """The nearest elements that eager's forward pass picks. Its backward pass may pick others."""
        shape, resized = (
            [sizes[dim] if k == dim else 1 for k in range(-self.dims, 0)]
            for sizes in (x.shape, self.output_size)
        )
        dtype = torch.float32 if known_true(x.shape[dim] <= 2**24) else torch.float64
        positions = torch.arange(x.shape[dim], dtype=dtype, device=x.device).view(1, 1, *shape)
        return self._call("", positions, resized).flatten().long()

    def in_aten(self, x: Tensor) -> Tensor:
        if self.antialias and x.is_cpu and known_true(self.output_size[1] == 1 < self.output_size[0]):
            # There eager would repeat the first row.
            turned = replace(self, output_size=self.output_size[::-1], scale_factors=self.scale_factors[::-1])
            return turned.in_aten(x.mT).mT.contiguous(memory_format=base.format_of(x, 2))
        if not (self.only_moves and x.is_floating_point()):
            return self._call("", x, self.output_size)
        memory_format = base.format_of(x, self.dims)
        for dim in range(-self.dims, 0):
            x = x.index_select(dim, self._sources(x, dim))
        return x.contiguous(memory_format=memory_format)

    def gradient_in_aten(self, g: Tensor, x: Tensor, *indices: Tensor) -> Tensor:
        if not self.only_moves:
            return self._call("_backward", g, self.output_size, x.shape)
        return base.scattered(g, x, [self._sources(x, dim) for dim in range(-self.dims, 0)])


class _AsOnItsDevice(Windows):
    def prefers_aten(self, values: Values) -> str | None:
        """Our kernel has the coordinates of CUDA, also in the interpreter."""
        x, geometry = values[0], self.geometry(values)
        assert isinstance(geometry, _Resizing)
        sizes = self.split(values)[1].get("input_size", x.shape[2:])
        differs = is_on_host(x) and geometry.ignores_a_factor_on_the_cpu(sizes)
        return "a factor that eager ignores on the CPU" if differs else None


class _Gradient(_AsOnItsDevice, Gradient):
    pass


def _scaled(sizes: Sequence[int], factors: Sequence[float]) -> list[int]:
    return [torch.sym_int(size * factor) for size, factor in zip(sizes, factors)]


def _factors(named: Mapping[str, Any]) -> list[float]:
    """Of a call of ours or of aten's."""
    if "scale_factors" in named:
        return named["scale_factors"] or [0.0] * len(named["output_size"])
    names = ("scales",) if len(named["output_size"]) == 1 else ("scales_d", "scales_h", "scales_w")
    return [max(named.get(name) or 0.0, 0.0) for name in names[-len(named["output_size"]) :]]


def _from_aten(mode: str, dims: int, antialias: bool, named: Named) -> Named | str:
    """Any overload, forward or backward."""
    x = next(named[name] for name in ("self", "input", "grad_output") if name in named)
    if "scale_factors" in named and (named["output_size"] is None) == (named["scale_factors"] is None):
        return "not either a size or factors"
    if named["output_size"] is None:
        named = named | {"output_size": _scaled(x.shape[2:], named["scale_factors"])}
    if len(named["output_size"]) != dims or not x.numel():
        return "no elements, or another number of sizes"
    options = {"mode": mode, "antialias": antialias, "align_corners": named.get("align_corners", False)}
    found = named | options | {"self": x, "scale_factors": _factors(named)}
    if "grad_output" not in named:
        return found
    if tuple(named["input_size"][:2]) != tuple(x.shape[:2]):
        return "a gradient that is not the result's"
    keeps_channels_last = mode == "linear" or (mode != "cubic" and dims == 2)
    return found | {
        "input_size": named["input_size"][2:],
        "memory_format": None if keeps_channels_last else torch.contiguous_format,
    }


def _in_aten(suffix: str = "") -> list[Aten]:
    return [Aten(name + suffix, functools.partial(_from_aten, *key)) for key, name in _IN_ATEN.items()]


def _shrunk(before: Mapping[str, Any], after: Mapping[str, Any]) -> Mapping[str, Any] | None:
    """A size that came from a factor does so again. Eager would otherwise read past its input."""
    if after["output_size"] is None:
        return {}
    dims = len(after["output_size"])
    sizes = (after.get("self") or after.get("input") or after["input_size"])[-dims:]
    resized = [
        int(size * factor) if factor else new
        for size, factor, new in zip(sizes, _factors(after), after["output_size"])
    ]
    if _Resizing(resized, _factors(after), "nearest", False, False).ignores_a_factor_on_the_cpu(sizes):
        return None
    gradient = {"grad_output": (*after["grad_output"][:2], *resized)} if "grad_output" in after else {}
    return {"output_size": resized, **gradient}


def _tolerance(named: Mapping[str, Any]) -> Tolerance:
    return EXACT if str(named.get("mode")).startswith("nearest") else NOISY


# Eager's kernels disagree on whether a weight of 0 passes on a NaN.
_GATE = Gate(
    NOISY,
    non_finite=(),
    accumulates=True,
    aten_has_gaps=True,
    sizes=("output_size", "input_size"),
    reshape=_shrunk,
)
_reference, _gradient = (
    functools.partial(base.in_aten, _Resizing),
    functools.partial(base.gradient_in_aten, _Resizing),
)
_of_op, _of_gradient = base.derivatives(
    _Resizing,
    base.forward_of("_interpolate", _Resizing),
    base.backward_of("_interpolate_backward", _Resizing),
)


def _gradient_in_eager(g: Tensor, input_size: Sequence[int], *params: Any, out: None) -> Tensor:
    geometry = _Resizing(*params[:-1])
    return geometry._call("_backward", g, geometry.output_size, (*g.shape[:2], *input_size))


register(
    _Gradient(
        schema=base.gradient_schema("_interpolate_backward", _Resizing),
        kind=_Resizing,
        aten=_in_aten("_backward"),
        autocast=None,
        gate=replace(_GATE, eager=_gradient_in_eager),
        reference=_gradient,
        formula=base.widely(_gradient),
        derivatives=_of_gradient,
        size_params=("output_size", "input_size"),
    )
)
_resize = register(
    _AsOnItsDevice(
        schema=f"_interpolate(Tensor self, *, {_Resizing.params}) -> Tensor",
        kind=_Resizing,
        public_name="interpolate",
        aten=_in_aten(),
        autocast=to_float32,
        autocast_as="upsample_bilinear2d",
        gate=replace(_GATE, tolerance=_tolerance),
        differences="A gradient is always that of the elements that the forward pass has read.",
        reference=_reference,
        formula=base.widely(_reference),
        derivatives=_of_op,
        size_params=("output_size",),
    )
)


def _sizes_and_factors(
    x: Tensor, size: Sequence[int] | None, factors: Sequence[float] | None, recompute: bool | None
) -> tuple[list[int], list[float]]:
    given = factors if size is None else size
    if given is None or not (size is None or factors is None):
        raise ValueError("triton_ops.interpolate: exactly one of size and scale_factor should be defined")
    if len(given) != x.ndim - 2:
        raise ValueError(
            f"triton_ops.interpolate: the input has the spatial dims {list(x.shape[2:])}, "
            f"but {'scale_factor' if size is None else 'size'} is {list(given)}"
        )
    if size is not None and recompute:
        raise ValueError(
            "triton_ops.interpolate: recompute_scale_factor is not meaningful with an explicit size"
        )
    if factors is not None and not all(map(math.isfinite, factors)):
        raise RuntimeError(f"triton_ops.interpolate: scale_factor should be finite, but is {list(factors)}")
    sizes = _scaled(x.shape[2:], factors or ()) if size is None else list(size)
    return sizes, [0.0] * len(sizes) if recompute or factors is None else [max(each, 0.0) for each in factors]


def _apply(
    resize: Callable[..., Tensor],
    pools: Any,
    x: Tensor,
    size: Sequence[int] | None = None,
    scale_factor: Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    dims, has_filter = x.ndim - 2, mode not in ("nearest", "nearest-exact", "area")
    if align_corners is not None and not has_filter:
        raise ValueError(f"triton_ops.interpolate: align_corners cannot be set with the mode {mode!r}")
    sizes, factors = _sizes_and_factors(x, size, scale_factor, recompute_scale_factor)
    if antialias and not (mode in ("bilinear", "bicubic") and dims == 2):
        raise ValueError(
            "triton_ops.interpolate: antialias takes a 4D input, and the mode bilinear or bicubic"
        )
    name, its_dims = _FILTERS.get(mode, (mode, 0)) if has_filter else (mode, dims)
    if dims != its_dims or dims not in (1, 2, 3):
        raise NotImplementedError(f"triton_ops.interpolate: there is no mode {mode!r} for a {x.ndim}D input")
    if mode == "area":
        return getattr(pools, f"adaptive_avg_pool{dims}d")(x, sizes)
    return resize(
        x,
        output_size=sizes,
        scale_factors=factors,
        mode=name,
        align_corners=bool(align_corners),
        antialias=antialias,
    )


_whole = register_composite(
    "interpolate(Tensor input, SymInt[]? size=None, float[]? scale_factor=None, str mode='nearest', "
    "bool? align_corners=None, bool? recompute_scale_factor=None, bool antialias=False) -> Tensor",
    functools.partial(_apply, _resize, pool),
    autocast=None,
    eager=functools.partial(_apply, _reference, torch.nn.functional),
)


def for_each_dim(x: Tensor, given: Any) -> list[Any] | None:
    if given is None:
        return None
    return list(given) if isinstance(given, (list, tuple)) else [given] * (x.ndim - 2)


def interpolate(
    input: Tensor,
    size: int | Sequence[int] | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    """`input` resized along all dims after the first two, as `torch.nn.functional.interpolate`."""
    sizes, factors = for_each_dim(input, size), for_each_dim(input, scale_factor)
    sizes, factors = sizes and list(map(base.as_size, sizes)), factors and list(map(float, factors))
    return _whole((input,), input, sizes, factors, mode, align_corners, recompute_scale_factor, antialias)
