"""The modes of `pad` that repeat the input's elements: their geometry, and their gradient's op."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from triton_ops._compat.compiler import known_true
from triton_ops._compat.dispatcher import deterministic
from triton_ops.kernels.window import padding
from triton_ops.kernels.window.maps import Map
from triton_ops.library import Aten, Gate, Values, register
from triton_ops.library.aten import Named
from triton_ops.library.gate import NOISY
from triton_ops.ops.window import base
from triton_ops.ops.window.base import Geometry, Gradient

ATEN_NAMES = {"reflect": "reflection", "replicate": "replication"}
_WIDEST_REPLICATED = 256


@dataclass
class Borders(Geometry):
    params = "SymInt[] pad, str mode"
    pad: Sequence[int]
    mode: str

    @property
    def dims(self) -> int:
        return len(self.pad) // 2

    @property
    def margins(self) -> list[tuple[int, int]]:
        return list(zip(self.pad[::2], self.pad[1::2]))[::-1]

    def check_shape(self, shape: Sequence[int]) -> None:
        if len(self.pad) % 2:
            raise RuntimeError(f"Padding length must be even, but is {len(self.pad)}")
        if self.mode not in (*ATEN_NAMES, "circular"):
            raise NotImplementedError(f"Unrecognised padding mode {self.mode!r}")
        if len(shape) - self.dims not in (1, 2) or self.dims not in (1, 2, 3):
            raise NotImplementedError(
                f"the mode {self.mode!r} pads 1 to 3 dims after 1 or 2, not {self.dims} of {len(shape)}"
            )
        if self.mode != "circular":
            super().check_shape(shape)

    def output_sizes(self, sizes: Sequence[int]) -> Sequence[int]:
        padded = [size + before + after for size, (before, after) in zip(sizes, self.margins)]
        is_nothing = self.mode != "circular" and all(known_true(size == 0) for size in padded)
        if is_nothing or any(known_true(size < 0) for size in padded):
            raise RuntimeError(f"the padding {list(self.pad)} leaves too little of the sizes {list(sizes)}")
        for size, (before, after) in zip(sizes, self.margins):
            for width, other in ((before, after), (after, before)):
                if self.mode == "reflect" and known_true(width >= size):
                    raise RuntimeError(f"Padding size {width} should be less than the input's size {size}")
                if self.mode == "circular" and (known_true(width > size) or known_true(width > size + other)):
                    raise RuntimeError(f"Padding value {width} causes wrapping around more than once")
        return padded

    def map(self, sizes: Sequence[int], dtype: torch.dtype, transposed: bool) -> Map:
        return padding.pad(sizes, self.margins, transposed, self.mode)

    def keeps_channels_last(self, x: Tensor) -> bool:
        return x.is_cpu and self.mode != "circular"

    def in_aten(self, x: Tensor) -> Tensor:
        return torch.nn.functional.pad(x, self.pad, self.mode)

    def gradient_in_aten(self, g: Tensor, x: Tensor, *indices: Tensor) -> Tensor:
        def sources(size: int, margins: Sequence[int]) -> Tensor:
            return Borders(margins, self.mode).in_aten(torch.arange(size, device=g.device)[None])[0]

        return base.scattered(g, x, list(map(sources, x.shape[-self.dims :], self.margins)))


def _from_aten(mode: str, dims: int, named: Named) -> Named | str:
    if len(named["padding"]) != 2 * dims:
        return "another number of margins"
    geometry = Borders(named["padding"], mode)
    return base.as_gradient(named | vars(geometry), dims, geometry.keeps_channels_last(named["self"]))


def in_aten(suffix: str = "") -> list[Aten]:
    return [
        Aten(f"{name}_pad{dims}d{suffix}", functools.partial(_from_aten, mode, dims))
        for mode, name in ATEN_NAMES.items()
        for dims in (1, 2, 3)
    ]


def _geometry_in_gate(named: Mapping[str, Any]) -> Borders:
    return Borders(named.get("pad") or named["padding"], "replicate")  # whose sizes are those of any mode


class _Gradient(Gradient):
    def loses_to_eager(self, values: Values) -> bool:
        """One thread sums all the copies of an element."""
        _, _, pad, mode, _ = values
        return mode == "replicate" and max(pad) > _WIDEST_REPLICATED and not deterministic()


_reference = functools.partial(base.gradient_in_aten, Borders)
gradient = base.backward_of("_pad_backward", Borders)

register(
    _Gradient(
        schema=base.gradient_schema("_pad_backward", Borders),
        kind=Borders,
        aten=in_aten("_backward"),
        autocast=None,
        gate=Gate(
            NOISY, accumulates=True, sizes=("pad", "input_size"), reshape=base.shrunk(_geometry_in_gate)
        ),
        reference=_reference,
        formula=base.widely(_reference),
        derivatives=base.derivatives(Borders, base.forward_of("pad", Borders), gradient)[1],
    )
)
