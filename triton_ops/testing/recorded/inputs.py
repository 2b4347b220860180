"""Seeded values for the tensors of a recorded call, within what its op defines."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor

from triton_ops import dtypes
from triton_ops.library import Gate
from triton_ops.library.gate import Domain
from triton_ops.testing.compare import Rule
from triton_ops.testing.layouts import DEVICE, Guarded, distinct_shape, random_values
from triton_ops.testing.recorded.calls import TensorSpec, map_specs, specs_in

Round = Literal["plain", "special", "whole"]


@dataclass
class Inputs:
    """Also the `Sampler` of the op's domains."""

    gate: Gate
    rule: Rule
    named: Mapping[str, Any]
    params: Mapping[str, Any]
    result: torch.dtype
    seed: int
    _generator: torch.Generator = field(default_factory=lambda: torch.Generator(DEVICE))

    def make(self, kind: Round) -> dict[str, Any]:
        """The arguments, with tensors for the specs."""
        self._generator.manual_seed(self.seed)
        return {
            name: map_specs(lambda spec, name=name: self._tensor(spec, name, kind), value)  # type: ignore[misc]
            for name, value in sorted(self.named.items())
        }

    def _tensor(self, spec: TensorSpec, name: str, kind: Round) -> Tensor:
        x = random_values(distinct_shape(*spec.view[:2]), spec.dtype, DEVICE, self._generator)
        domain = self.gate.domain_of(name)
        x = self._plain(x, domain)
        if kind == "whole" and x.is_floating_point():
            x = x.sign()
        elif kind == "special" and x.numel() and (specials := self._specials(spec.dtype, domain)):
            x = self._mixed(domain.sharpen(x) if x.is_floating_point() else x, x.new_tensor(specials))
        return Guarded(x.cpu() if spec.device == "cpu" else x, spec.view).tensor

    def without_data(self, name: str) -> Any:
        return map_specs(
            lambda x: torch.empty(x.view.shape, dtype=x.dtype, device="meta"), self.named.get(name)
        )

    def uniform(self, like: Tensor) -> Tensor:
        return torch.rand(like.shape, device=DEVICE, generator=self._generator)

    def below(self, bound: int, shape: Any, dtype: torch.dtype = torch.int64) -> Tensor:
        return torch.randint(bound, shape, device=DEVICE, dtype=dtype, generator=self._generator)

    @property
    def line_length(self) -> int:
        """At least 1."""
        shape, dim = self.named["self"].view.shape, self.named.get("dim")
        dims = (
            range(len(shape)) if dim in (None, []) or not shape else dim if isinstance(dim, list) else [dim]
        )
        return max(1, math.prod(shape[each] for each in dims))

    def _plain(self, x: Tensor, domain: Domain) -> Tensor:
        if self._is_cast_to_integers(x.dtype):
            return (20 * (x if self.result.is_signed else x.abs())).clamp(-120, 120)
        if x.is_floating_point() and x.ndim and domain.near_zero:
            # A quarter of them spread evenly over the three orders of magnitude below.
            x = x * self.uniform(x).mul_(-12).add_(9).clamp_(max=0).mul_(math.log(10)).exp_().to(x.dtype)
        return domain.draw(x, self)

    def _is_cast_to_integers(self, dtype: torch.dtype) -> bool:
        """Outside their range the result is unspecified."""
        is_cast = not self.gate.gives_positions
        return is_cast and dtype.is_floating_point and self.result in dtypes.INTEGERS

    @property
    def _accumulates(self) -> bool:
        return self.rule.kind != "element" or self.gate.accumulates

    def _thresholds(self, dtype: torch.dtype) -> list[float]:
        """The call's own numbers, and their neighbours."""
        numbers = [x for x in self.named.values() if type(x) in (int, float) and self.gate.thresholds]
        near = [x + step for x in numbers if math.isfinite(x) for step in (-1, 0, 1)]
        limits = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
        return [x if dtype.is_floating_point else int(x) for x in near if limits.min <= x <= limits.max]

    def _specials(self, dtype: torch.dtype, domain: Domain) -> list[float]:
        """Those that are not finite come last."""
        if dtype == torch.bool or self._is_cast_to_integers(dtype) or not domain.has_special_values:
            return []
        several_steps = self._accumulates or self.rule.noisy  # whose order decides what overflows
        if not dtype.is_floating_point:
            limits = torch.iinfo(dtype)
            if domain.special_integers:
                return [*domain.special_integers(limits)]
            small = [0, 1, -1] if dtype.is_signed else [0, 1]
            extremes = (
                [limits.min, limits.max] if dtypes.is_integral(self.result) or not several_steps else []
            )
            return [*self._thresholds(dtype), *small, *extremes]
        info, magnitudes = torch.finfo(dtype), [0.0, 1.0]
        can_cancel = self._accumulates or (len(specs_in(self.named)) > 1 and self.gate.operands_cancel)
        if not (several_steps and can_cancel):
            magnitudes += [7.0, 20.0, 100.0]
        gives_up = DEVICE == "cpu" and not self.gate.extremes_on_the_cpu
        if not (several_steps or gives_up):
            magnitudes += [info.tiny * info.eps, info.tiny, info.max]
        return [*self._thresholds(dtype), *magnitudes, *(-each for each in magnitudes), *self.gate.non_finite]

    def _mixed(self, x: Tensor, specials: Tensor) -> Tensor:
        if not self._accumulates:  # often enough for those of two operands to meet
            picks = self.below(3 * len(specials), x.shape, torch.int32)
            return x.where(picks >= len(specials), specials[picks % len(specials)])
        # Few, since each decides all the results that it enters. One comes last, where a tail could be lost.
        x = x.contiguous()
        for position, pick in zip(
            self.below(x.numel(), [3]).tolist(), self.below(len(specials), [3]).tolist()
        ):
            x.view(-1)[position] = specials[pick]
        x.view(-1)[-1] = specials[-1 - int(self.below(min(3, len(specials)), []))]
        return x
