"""Seeded values for the tensors of a recorded call, within what its op defines."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor

from triton_ops import dtypes
from triton_ops.testing.compare import Rule
from triton_ops.testing.layouts import DEVICE, Guarded, distinct_shape, random_values
from triton_ops.testing.recorded.calls import TensorSpec, map_specs, specs_in

Round = Literal["plain", "special", "whole"]

SUMMED_EXACTLY = ("sum", "mean", "cumsum")
"""These also get small whole numbers, whose sums leave no excuse for an error."""

_DOMAINS: dict[str, Callable[[Tensor], Tensor]] = {
    **dict.fromkeys(("log", "log2", "log10", "log1p", "sqrt", "rsqrt", "pow"), Tensor.abs),
    **dict.fromkeys(("asin", "acos", "atanh"), lambda x: 0.99 * x.tanh()),
    "acosh": lambda x: 1 + x.abs(),
}
_DIVISIONS = ("div", "floor_divide", "remainder", "fmod")
_WITH_POLES = ("reciprocal", "rsqrt", "pow", "vector_norm", "total_norm", "_derivative")
_WITH_KINKS = ("abs", "relu", "leaky_relu", "elu", "_prelu")
_WITH_THRESHOLDS = ("eq", "ne", "lt", "le", "gt", "ge", "clamp", "hardtanh")
_WITH_TIES = ("argmax", "argmin", "max", "min", "topk", "cummax", "cummin")
_EXPONENTIAL = ("logsumexp", "logcumsumexp", "softmax", "log_softmax")
_SUMS = ("scatter_add", "index_add", "fold", "_rms_norm", "_log_softmax_backward", *_EXPONENTIAL)
# Eager's kernels for these disagree among themselves on which of the two an infinite input gives.
_NAN_OR_INFINITE = ("_layer_norm", "_layer_norm_backward", "_rms_norm_backward", "_softmax_backward")
_FACTORS_IN_A_PRODUCT = 8  # other than 1 and -1: more would leave the range of a half


@dataclass
class Inputs:
    op: str
    rule: Rule
    named: Mapping[str, Any]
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
        x = self._plain(x, name)
        if kind == "whole" and x.is_floating_point():
            x = x.sign()
        elif kind == "special" and x.numel() and (specials := self._specials(spec.dtype, name)):
            if x.is_floating_point() and self.op in _WITH_TIES + _EXPONENTIAL:
                x = x.round().clamp(-2, 2) if self.op in _WITH_TIES else 40 * x
            x = self._mixed(x, x.new_tensor(specials))
        return Guarded(x.cpu() if spec.device == "cpu" else x, spec.view).tensor

    def _uniform(self, like: Tensor) -> Tensor:
        return torch.rand(like.shape, device=DEVICE, generator=self._generator)

    def _below(self, bound: int, shape: Any, dtype: torch.dtype = torch.int64) -> Tensor:
        return torch.randint(bound, shape, device=DEVICE, dtype=dtype, generator=self._generator)

    @property
    def _line_length(self) -> int:
        """At least 1."""
        shape, dim = self.named["self"].view.shape, self.named.get("dim")
        dims = (
            range(len(shape)) if dim in (None, []) or not shape else dim if isinstance(dim, list) else [dim]
        )
        return max(1, math.prod(shape[each] for each in dims))

    def _plain(self, x: Tensor, name: str) -> Tensor:
        if name == "index":
            return self._below(self._line_length, x.shape).to(x.dtype)
        if self.op in ("any", "all"):  # about half of the results are true
            return ((self._uniform(x) < 0.7 / self._line_length) == (self.op == "any")).to(x.dtype)
        if self.op == "nonzero":
            return x * (self._uniform(x) < 0.5)
        if self._is_cast_to_integers(x.dtype):
            return (20 * (x if self.result.is_signed else x.abs())).clamp(-120, 120)
        if self.op in ("prod", "cumprod"):
            return x.where(self._uniform(x) < _FACTORS_IN_A_PRODUCT / self._line_length, x.sign())
        if not x.is_floating_point():
            return x.abs() % 7 if self._is_a_count(name) and x.dtype != torch.bool else x
        if self.op.endswith("recurrence") and name == "a":
            return x.tanh()
        if x.ndim and not (self.op in _WITH_POLES or self._is_a_divisor(name)):
            # A quarter of them spread evenly over the three orders of magnitude below.
            x = x * self._uniform(x).mul_(-12).add_(9).clamp_(max=0).mul_(math.log(10)).exp_().to(x.dtype)
        if self.op in _WITH_KINKS:
            x = x * (self._uniform(x) < 0.9)
        return _DOMAINS[self.op](x) if self.op in _DOMAINS and name == "self" else x

    def _is_a_divisor(self, name: str) -> bool:
        return name == "tensor2" or (name == "other" and self.op in _DIVISIONS)

    def _is_a_count(self, name: str) -> bool:
        return name == "exponent" or (name == "other" and self.op.endswith("_shift"))

    def _is_cast_to_integers(self, dtype: torch.dtype) -> bool:
        """Outside their range the result is unspecified."""
        positions = self.op in ("argmax", "argmin", "nonzero")
        return dtype.is_floating_point and self.result in dtypes.INTEGERS and not positions

    @property
    def _accumulates(self) -> bool:
        return self.rule.kind != "element" or self.op in _SUMS + _NAN_OR_INFINITE

    def _thresholds(self, dtype: torch.dtype) -> list[float]:
        """The call's own numbers, and their neighbours."""
        numbers = [x for x in self.named.values() if type(x) in (int, float) and self.op in _WITH_THRESHOLDS]
        near = [x + step for x in numbers if math.isfinite(x) for step in (-1, 0, 1)]
        limits = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
        return [x if dtype.is_floating_point else int(x) for x in near if limits.min <= x <= limits.max]

    def _specials(self, dtype: torch.dtype, name: str) -> list[float]:
        """Those that are not finite come last."""
        if dtype == torch.bool or name == "index" or self._is_cast_to_integers(dtype):
            return []
        several_steps = self._accumulates or self.rule.noisy  # whose order decides what overflows
        if not dtype.is_floating_point:
            limits = torch.iinfo(dtype)
            if self._is_a_divisor(name):  # by 0 is unspecified, and the least integer by -1 traps
                return [1, limits.max]
            if self._is_a_count(name):
                return [0, 1]
            extremes = [limits.min, limits.max] * (dtypes.is_integral(self.result) or not several_steps)
            return [*self._thresholds(dtype), 0, 1, *[-1] * dtype.is_signed, *extremes]
        info, magnitudes = torch.finfo(dtype), [0.0, 1.0]
        can_cancel = self._accumulates or (len(specs_in(self.named)) > 1 and self.op != "logaddexp")
        if not (several_steps and can_cancel):
            magnitudes += [7.0, 20.0, 100.0]
        gives_up = self.op in ("fmod", "remainder") and DEVICE == "cpu"  # eager does, on huge quotients
        if not (several_steps or gives_up):
            magnitudes += [info.tiny * info.eps, info.tiny, info.max]
        finite = [*self._thresholds(dtype), *magnitudes, *(-each for each in magnitudes)]
        if self.op.endswith("recurrence"):  # the grouping of its steps decides where an infinity meets a 0
            return finite
        return [*finite, *[-math.inf, math.inf] * (self.op not in _NAN_OR_INFINITE), math.nan]

    def _mixed(self, x: Tensor, specials: Tensor) -> Tensor:
        if not self._accumulates:  # often enough for those of two operands to meet
            picks = self._below(3 * len(specials), x.shape, torch.int32)
            return x.where(picks >= len(specials), specials[picks % len(specials)])
        # Few, since each decides all the results that it enters. One comes last, where a tail could be lost.
        x = x.contiguous()
        for position, pick in zip(
            self._below(x.numel(), [3]).tolist(), self._below(len(specials), [3]).tolist()
        ):
            x.view(-1)[position] = specials[pick]
        x.view(-1)[-1] = specials[-1 - int(self._below(min(3, len(specials)), []))]
        return x
