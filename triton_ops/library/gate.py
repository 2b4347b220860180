"""What an op tells the gate: which inputs it is defined on, and how close to eager it must come."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

import torch
from torch import Tensor

Named = Mapping[str, Any]


class Tolerance(NamedTuple):
    kind: Literal["element", "scan", "reduction"] = "element"
    noisy: bool = False
    """Whether terms may cancel, so that eager's error at one element says little about ours there."""
    precision: torch.dtype = torch.float64
    """For a noisy result: a type that limits it, if that is coarser than its own."""
    rounds: bool = True
    """Off where values are only moved, which leaves no margin."""
    conditioned: bool = False
    """For a noisy result: whether it may rest on rounded statistics, whose error it can magnify."""


EXACT, ROUNDED_ONCE, NOISY = Tolerance(rounds=False), Tolerance(), Tolerance(noisy=True)
REDUCTION, NOISY_REDUCTION = Tolerance("reduction"), Tolerance("reduction", noisy=True)
SCAN, NOISY_SCAN = Tolerance("scan"), Tolerance("scan", noisy=True)
CONDITIONED = Tolerance(noisy=True, conditioned=True)


class Sampler(Protocol):
    params: Named
    """Of our op."""

    @property
    def line_length(self) -> int:
        """Of the dims that the call works along."""

    def without_data(self, name: str) -> Any:
        """An argument of the call, with meta tensors. None if it has no such."""

    def uniform(self, like: Tensor) -> Tensor: ...

    def below(self, bound: int, shape: Sequence[int]) -> Tensor: ...


@dataclass(frozen=True)
class Domain:
    """The values of one operand."""

    draw: Callable[[Tensor, Sampler], Tensor] = lambda x, _: x
    """From random values of the operand's dtype."""
    near_zero: bool = True
    """Whether those floats include some orders of magnitude below 1."""
    sharpen: Callable[[Tensor], Tensor] = lambda x: x
    """Applies to floats before special values are mixed in."""
    special_integers: Callable[[torch.iinfo], list[int]] | None = None
    """In the place of 0, 1, -1 and the type's limits."""
    has_special_values: bool = True
    """Off where the op refuses them."""


def _of_floats(change: Callable[[Tensor], Tensor], near_zero: bool = True) -> Domain:
    return Domain(lambda x, _: change(x) if x.is_floating_point() else x, near_zero)


def _with_zeros(x: Tensor, sampler: Sampler) -> Tensor:
    return x * (sampler.uniform(x) < 0.9) if x.is_floating_point() else x


def _small_counts(x: Tensor, _: Sampler) -> Tensor:
    return x if x.is_floating_point() or x.dtype == torch.bool else x.abs() % 7


def _few_factors(x: Tensor, sampler: Sampler) -> Tensor:
    """Over eight other than 1 and -1 would leave the range of fp16."""
    return x.where(sampler.uniform(x) < 8 / sampler.line_length, x.sign())


REAL = Domain()
AWAY_FROM_ZERO = Domain(near_zero=False)
POSITIVE = _of_floats(Tensor.abs)
POSITIVE_AWAY_FROM_ZERO = _of_floats(Tensor.abs, near_zero=False)
ABOVE_ONE = _of_floats(lambda x: 1 + x.abs())
WITHIN_ONE = _of_floats(lambda x: 0.99 * x.tanh())
CONTRACTING = _of_floats(Tensor.tanh, near_zero=False)
WITH_ZEROS = Domain(_with_zeros)
WITH_TIES = Domain(sharpen=lambda x: x.round().clamp(-2, 2))
EXPONENTS = Domain(sharpen=lambda x: 40 * x)
FACTORS = Domain(_few_factors, near_zero=False)
# A divisor of 0 is refused, and the least integer by -1 traps.
DIVISORS = Domain(near_zero=False, special_integers=lambda limits: [1, limits.max])
COUNTS = Domain(_small_counts, near_zero=False, special_integers=lambda _: [0, 1])
INDICES = Domain(
    lambda x, sampler: sampler.below(sampler.line_length, x.shape).to(x.dtype), special_integers=lambda _: []
)

Wrapper = Callable[..., Any]
"""Called with a function and then its arguments."""


@dataclass(frozen=True)
class Gate:
    tolerance: Tolerance | Callable[[Named], Tolerance]
    """It may depend on the call's arguments."""
    inputs: Domain | Mapping[str, Domain] = REAL
    """For all operands, or by name for those that are not `REAL`."""

    non_finite: tuple[float, ...] = (-math.inf, math.inf, math.nan)
    """Those that are mixed in. Leave out any on which the order of the steps decides the result."""
    accumulates: bool = False
    """Whether an input enters many results, though the tolerance is that of an element."""
    operands_cancel: bool = True
    """Off where large values of several operands cannot."""
    extremes_on_the_cpu: bool = True
    """Off where eager gives up on them there."""
    thresholds: bool = False
    """Whether the result jumps or bends at the call's own numbers, which are then mixed in."""
    exact_on_whole_numbers: bool = False
    gives_positions: bool = False
    """Whether an integer result is no cast of the input."""
    gives_statistics: bool = False
    """Whether any outputs after the first serve only the op's own gradient."""
    replayable: bool | Callable[[Named], bool] = True
    """Off where another op must make the operands or read the result. That op's gradient checks it."""

    aten_has_gaps: bool = False
    """Whether aten has the op only on some devices or for some dtypes. `reference` judges the others."""
    around_eager: Wrapper | None = None
    """Mends what eager does otherwise than we promise."""
    around_both: Wrapper | None = None
    """Brings results whose order is left open into one order."""
    eager: Callable[..., Any] | None = None
    """Where `reference` promises more than aten's op and so is the judge: aten's, which is what is timed."""
    stands_for: Callable[[Sequence[Any], Named], str | None] | None = None
    """The other op that the public function runs for these arguments, if any."""

    sizes: tuple[str, ...] = ()
    """The arguments that shrink with the tensors' sizes."""
    reshape: Callable[[Named, Named], Mapping[str, Sequence[int] | int] | None] | None = None
    """From the arguments before and after shrinking, with shapes for tensors: those that must follow.

    None rejects that step.
    """

    def domain_of(self, operand: str) -> Domain:
        return self.inputs if isinstance(self.inputs, Domain) else self.inputs.get(operand, REAL)

    def tolerance_of(self, named: Named) -> Tolerance:
        return self.tolerance if isinstance(self.tolerance, Tolerance) else self.tolerance(named)

    def can_replay(self, named: Named) -> bool:
        return self.replayable if isinstance(self.replayable, bool) else self.replayable(named)
