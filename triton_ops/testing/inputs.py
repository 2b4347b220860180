"""Seeded values for the tensors of a recorded call, within what its op defines."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from triton_ops import dtypes
from triton_ops.testing.calls import TensorSpec, map_specs
from triton_ops.testing.compare import Rule
from triton_ops.testing.layouts import Guarded, distinct_shape, random_values

_DOMAINS: dict[str, Callable[[Tensor], Tensor]] = {
    **dict.fromkeys(("log", "log2", "log10", "log1p", "sqrt", "rsqrt", "pow"), Tensor.abs),
    **dict.fromkeys(("asin", "acos", "atanh"), lambda x: 0.99 * x.tanh()),
    "acosh": lambda x: 1 + x.abs(),
}
_DIVISIONS = ("div", "floor_divide", "remainder", "fmod")
_SUMS = ("scatter_add", "index_add", "fold")
_FACTORS_IN_A_PRODUCT = 8  # other than 1 and -1: more would leave the range of a half


@dataclass
class Inputs:
    op: str
    rule: Rule
    result: torch.dtype
    device: str
    seed: int

    def make(self, named: Mapping[str, Any], special: bool) -> dict[str, Any]:
        """With tensors for the specs. With `special`, zeros, infinities, NaN and extremes are mixed in."""
        made = {}
        for position, (name, value) in enumerate(named.items()):
            generator = torch.Generator(self.device).manual_seed(self.seed + 1000 * position)

            def tensor(spec: TensorSpec, name: str = name, generator: Any = generator) -> Tensor:
                shape = distinct_shape(*spec.view[:2])
                values = self._plain(
                    random_values(shape, spec.dtype, self.device, generator), name, named, generator
                )
                if special and values.numel() and (specials := self._specials(spec.dtype, name)):
                    values = self._mixed(values, values.new_tensor(specials), generator)
                return Guarded(values.cpu() if spec.device == "cpu" else values, spec.view).tensor

            made[name] = map_specs(tensor, value)
        return made

    def _plain(self, x: Tensor, name: str, named: Mapping[str, Any], generator: torch.Generator) -> Tensor:
        def chance(probability: float) -> Tensor:
            return torch.rand(x.shape, device=x.device, generator=generator) < probability

        if name == "index":
            size = _line_length(named["self"], named["dim"])
            return torch.randint(max(size, 1), x.shape, device=x.device, generator=generator).to(x.dtype)
        if self.op in ("any", "all"):  # about half of the results are true
            rare = chance(0.7 / max(_line_length(named["self"], named.get("dim")), 1))
            return torch.where(rare == (self.op == "any"), torch.ones_like(x), torch.zeros_like(x))
        if self.op == "nonzero":
            return x * chance(0.5)
        if self.op in ("prod", "cumprod") and name == "self" and not self._is_cast_to_integers(x.dtype):
            length = _line_length(named[name], named.get("dim"))
            return x.where(chance(_FACTORS_IN_A_PRODUCT / max(length, 1)), x.sign())
        if not x.is_floating_point():
            small = name == "exponent" or (name == "other" and self.op.endswith("_shift"))
            return x.abs() % 7 if small and x.dtype != torch.bool else x
        if self._is_cast_to_integers(x.dtype):
            return (20 * (x if self.result.is_signed else x.abs())).clamp(-120, 120)
        if self.op.endswith("recurrence") and name == "a":
            return x.tanh()
        return _DOMAINS[self.op](x) if self.op in _DOMAINS and name == "self" else x

    def _is_cast_to_integers(self, dtype: torch.dtype) -> bool:
        """Outside their range the result is unspecified."""
        positions = self.op in ("argmax", "argmin", "nonzero")
        return dtype.is_floating_point and self.result in dtypes.INTEGERS and not positions

    @property
    def _accumulates(self) -> bool:
        return self.rule.kind != "element" or self.op in _SUMS

    def _specials(self, dtype: torch.dtype, name: str) -> list[float]:
        if dtype == torch.bool or name == "index" or self._is_cast_to_integers(dtype):
            return []
        if not dtype.is_floating_point:
            limits = torch.iinfo(dtype)
            if self.op in _DIVISIONS and name == "other":  # by 0 is unspecified, and the least by -1 traps
                return [1, limits.max]
            if name == "exponent" or (name == "other" and self.op.endswith("_shift")):
                return [0, 1]
            exact = dtypes.is_integral(self.result) or not (self._accumulates or self.rule.noisy)
            return [0, 1, *[-1] * dtype.is_signed, *[limits.min, limits.max] * exact]
        info = torch.finfo(dtype)
        magnitudes = [0.0, 1.0]
        # With several steps, their order decides what overflows. The CPU's fmod gives up on huge quotients.
        gives_up = self.op in ("fmod", "remainder") and self.device == "cpu"
        if not (self._accumulates or self.rule.noisy or gives_up):
            magnitudes += [info.tiny * info.eps, info.tiny, 20.0, 100.0, info.max]
        finite = [*magnitudes, *(-each for each in magnitudes)]
        # In a recurrence, the grouping of the steps decides where an infinity meets a 0.
        return finite if self.op.endswith("recurrence") else [*finite, -math.inf, math.inf, math.nan]

    def _mixed(self, x: Tensor, specials: Tensor, generator: torch.Generator) -> Tensor:
        def below(bound: int, shape: Any, dtype: torch.dtype = torch.int64) -> Tensor:
            return torch.randint(bound, shape, device=x.device, dtype=dtype, generator=generator)

        if not self._accumulates:  # often enough for those of two operands to meet
            picks = below(3 * len(specials), x.shape, torch.int32)
            return x.where(picks >= len(specials), specials[picks % len(specials)])
        # Few, since each decides all the results that it enters. One comes last, where a tail could be lost.
        x = x.contiguous()
        for position, pick in zip(below(x.numel(), [3]).tolist(), below(len(specials), [3]).tolist()):
            x.view(-1)[position] = specials[pick]
        x.view(-1)[-1] = specials[-1 - int(below(min(3, len(specials)), []))]
        return x


def _line_length(spec: TensorSpec, dim: Any) -> int:
    shape = spec.view.shape
    if dim in (None, []) or not shape:
        return spec.numel
    return math.prod(shape[each] for each in (dim if isinstance(dim, list) else [dim]))
