"""Judges a result: eager decides its metadata, and float64 its values."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from triton_ops import dtypes
from triton_ops._compat.dispatcher import tree_leaves, tree_map_only
from triton_ops.testing.conditioning import Nudge, explained_errors

MARGIN_ULPS = 2
"""By how many units in the last place our error may exceed eager's, element by element."""

NOISE_ULPS = 16
"""The error allowed to a result of several roundings, in the last place of the type that they happen in."""

FLOAT64_NOISE = 1e-11
"""For a noisy result in float64, where eager is the reference itself and its own error is unknown."""

LUCK = 1024
"""By how much eager's worst error may be smaller than ours by chance, where conditioning explains ours."""

_PIECE = 1 << 24

Piece = tuple[slice, ...]


class Rule(NamedTuple):
    kind: Literal["element", "scan", "reduction"] = "element"
    noisy: bool = False
    """Whether terms may cancel, so that eager's error at one element says little about ours there."""
    atol: float | Tensor = 0
    precision: torch.dtype = torch.float64
    """For a noisy result: a type that limits it, if that is coarser than its own."""
    rounds: bool = True
    """Off where values are only moved, which leaves no margin, or summed exactly, which leaves no noise."""
    conditioned: bool = False
    """For a noisy result: whether it may rest on rounded statistics, whose error it can magnify."""


ELEMENT, SCAN, REDUCTION = Rule(), Rule("scan"), Rule("reduction")


def tensors_in(value: Any) -> list[Tensor]:
    return [x for x in tree_leaves(value) if isinstance(x, Tensor)]


def on_floats(change: Callable[[Tensor], Tensor], arguments: Any) -> Any:
    return tree_map_only(Tensor, lambda x: change(x) if x.is_floating_point() else x, arguments)


def _widened(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype.is_floating_point else dtype


def in_float64(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    kwargs = dict(kwargs)
    if isinstance(dtype := kwargs.get("dtype"), torch.dtype) and dtype.is_floating_point and args:
        args = (args[0].to(dtype), *args[1:])  # it applies to the first
    args, kwargs = tree_map_only(torch.dtype, _widened, (tuple(args), kwargs))
    args, kwargs = on_floats(Tensor.double, (tuple(args), kwargs))
    default = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)  # for integers that become floats
    try:
        return function(*args, **kwargs)
    finally:
        torch.set_default_dtype(default)


def real_strides(tensor: Tensor) -> tuple[int, ...]:
    """The strides that say where an element is."""
    return tuple(stride for size, stride in zip(tensor.shape, tensor.stride()) if size > 1 and tensor.numel())


def metadata_mismatch(ours: Tensor, eager: Tensor, *, strides: bool = True) -> str | None:
    for name in ("shape", "dtype", "device"):
        if getattr(ours, name) != getattr(eager, name):
            return f"{name} is {getattr(ours, name)}, and eager's is {getattr(eager, name)}"
    if strides and real_strides(ours) != real_strides(eager):
        return f"strides are {ours.stride()}, and eager's are {eager.stride()}"
    return None


def _pieces(shape: Sequence[int]) -> Iterator[Piece]:
    """They bound the memory of a comparison."""
    if math.prod(shape) <= _PIECE:
        yield tuple(slice(0, size) for size in shape)
        return
    dim = shape.index(max(shape))
    step = max(1, shape[dim] * _PIECE // math.prod(shape))
    for start in range(0, shape[dim], step):
        yield tuple(slice(start, start + step) if k == dim else slice(0, n) for k, n in enumerate(shape))


def _agree(a: Tensor, b: Tensor) -> Tensor:
    return (a == b) | (a.isnan() & b.isnan())


def are_same(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and all(_agree(a[piece], b[piece]).all() for piece in _pieces(a.shape))


def typical_magnitude(x: Tensor) -> float:
    """The median of those that are finite and not 0."""

    def sample(piece: Piece) -> Tensor:
        magnitudes = x[piece].abs()
        magnitudes = magnitudes[magnitudes.isfinite() & (magnitudes > 0)]
        return magnitudes[:: (magnitudes.numel() >> 16) | 1].clone()

    found = torch.cat(list(map(sample, _pieces(x.shape))))
    return found.median().item() if found.numel() else 0.0


def noise_of(dtype: torch.dtype) -> float:
    return NOISE_ULPS * torch.finfo(dtypes.compute_type(dtype)).eps


def _error(result: Tensor, exact: Tensor) -> Tensor:
    """0 where it is not finite."""
    return (result - exact).abs().nan_to_num(0, 0)


def _worst_relative_error(eager: Tensor, exact: Tensor, typical: float) -> float:
    relative = (_error(eager[at], exact[at]) / (exact[at].abs() + typical) for at in _pieces(exact.shape))
    return max(each.nan_to_num(0, 0).max().item() for each in relative)


def _relative_allowance(worst: float, dtype: torch.dtype) -> float:
    """Twice eager's worst error, unless that has lost half the digits, and the margins."""
    if dtype == torch.float64:
        return FLOAT64_NOISE
    eps = torch.finfo(dtype).eps
    return min(2 * worst, math.sqrt(eps)) + MARGIN_ULPS * eps + noise_of(dtype)


def _within_reach_of_eager(allowance: Tensor, scale: Tensor, worst: float, dtype: torch.dtype) -> Tensor:
    """Where eager keeps its digits in spite of the conditioning, as under a mask of -1e9, so must we."""
    if dtype == torch.float64:  # eager's error is unknown
        return allowance
    before_rounding = max(worst - torch.finfo(dtype).eps, torch.finfo(dtypes.compute_type(dtype)).eps)
    return allowance.minimum(LUCK * before_rounding * scale)


def value_mismatch(
    ours: Tensor,
    eager: Tensor,
    exact: Callable[[], Tensor],
    rule: Rule = ELEMENT,
    typical: Callable[[Tensor], float] = typical_magnitude,
    nudged: Callable[[Nudge], Tensor] | None = None,
) -> str | None:
    """`exact` gives the float64 result, and `nudged` the same from nudged inputs, if conditioning counts.

    A scan is held to float64 alone: eager's errors pile up.
    """
    by_eager = rule.kind != "scan" or rule.noisy or not ours.is_floating_point()
    if not ours.numel() or (by_eager and are_same(ours, eager)):
        return None
    truth = exact() if ours.is_floating_point() else eager
    if ours.is_floating_point() and rule.kind == "scan" and rule.rounds:
        largest = max(truth[piece].abs().nan_to_num(0, 0).max().item() for piece in _pieces(truth.shape))
        rule = rule._replace(atol=rule.atol + noise_of(ours.dtype) * largest)
    judge = functools.partial(_differences, ours, eager, truth, rule, by_eager)
    if not (ours.is_floating_point() and rule.noisy):
        return judge(lambda _: 0.0)

    coarsest = max(ours.dtype, rule.precision, key=lambda dtype: torch.finfo(dtype).eps)
    floor = typical(truth)
    worst = _worst_relative_error(eager, truth, floor)

    def scale(piece: Piece) -> Tensor:
        return truth[piece].double().abs() + floor

    def usual(piece: Piece) -> Tensor:
        """Where eager is not finite it has lost all digits, and says nothing of how many can be kept."""
        kept, lost = (_relative_allowance(error, coarsest) * scale(piece) for error in (worst, math.inf))
        return kept.where(eager[piece].isfinite(), lost)

    def conditioned(explained: Tensor, piece: Piece) -> Tensor:
        return usual(piece).maximum(_within_reach_of_eager(explained[piece], scale(piece), worst, coarsest))

    problem = judge(usual)
    if problem and nudged:  # only now, as it takes many runs of the reference
        try:
            for explained in explained_errors(nudged, coarsest):
                if not (problem := judge(functools.partial(conditioned, explained))):
                    break
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, ValueError):  # the reference refuses nudged inputs, so they explain nothing
            pass
    return problem


def _differences(
    ours: Tensor,
    eager: Tensor,
    truth: Tensor,
    rule: Rule,
    by_eager: bool,
    noise: Callable[[Piece], Tensor | float],
) -> str | None:
    count, atol = 0, rule.atol
    margin = MARGIN_ULPS if rule.rounds or rule.kind != "element" else 0
    worst: tuple[float, tuple[int, ...]] = (-1.0, ())
    for piece in _pieces(ours.shape):
        mine, theirs, true = ours[piece], eager[piece], truth[piece]
        excess = (mine.double() - true.double()).abs()
        right = _agree(mine, true.to(mine.dtype)) | (_agree(mine, theirs) & by_eager)
        if mine.is_floating_point():
            info, true = torch.finfo(mine.dtype), true.double()
            allowed = margin * info.eps * (true.abs() + info.tiny) + noise(piece)
            allowed += atol.expand(ours.shape)[piece] if isinstance(atol, Tensor) else atol
            excess /= (allowed + _error(theirs, true)) if by_eager else allowed
            right |= true.isfinite() & (excess <= 1)
        if wrong := int((~right).sum()):
            count, excess = count + wrong, excess.nan_to_num(math.inf).masked_fill(right, -1)
            inside = torch.unravel_index(excess.argmax(), excess.shape) if excess.ndim else ()
            found = excess.max().item(), tuple(part.start + int(k) for part, k in zip(piece, inside))
            worst = max(worst, found, key=lambda each: each[0])
    if not count:
        return None
    at = worst[1]
    values = f"ours is {ours[at].item()}, eager's is {eager[at].item()}"
    if ours.is_floating_point():
        values += f", and float64 gives {truth[at].item()}"
    return f"{count} of {ours.numel()} elements differ; the worst is at {list(at)}: {values}"


def _with_gaps(x: Tensor) -> Tensor:
    """On the CPU, eager's vector code gives other special values than its scalar code and CUDA."""
    return torch.stack([x.double()] * 2, -1)[..., 0] if x.is_cpu and x.ndim else x


class Expected:
    """What a call should give. The reference runs in float64 only if that is needed, and then once."""

    def __init__(
        self,
        reference: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        rule: Rule,
        is_pointwise: bool = False,
    ) -> None:
        self._is_pointwise = is_pointwise
        self._reference, self._arguments, self._rule = reference, (tuple(args), dict(kwargs)), rule
        self.eager = tensors_in(reference(*args, **kwargs))

    @functools.cached_property
    def _exact(self) -> list[Tensor]:
        arguments = on_floats(_with_gaps, self._arguments) if self._is_pointwise else self._arguments
        return tensors_in(in_float64(self._reference, *arguments))

    @functools.cached_property
    def _for_magnitudes(self) -> list[Tensor]:
        return tensors_in(in_float64(self._reference, *on_floats(Tensor.abs, self._arguments)))

    def _nudged(self, position: int, nudge: Nudge) -> Tensor:
        return tensors_in(in_float64(self._reference, *on_floats(nudge, self._arguments)))[position]

    def values_mismatch(self, position: int, ours: Tensor) -> str | None:
        rule, eager = self._rule, self.eager[position]
        if (
            rule.kind == "reduction"
            and rule.rounds
            and ours.is_floating_point()
            and not are_same(ours, eager)
        ):
            scale = self._for_magnitudes[position].abs().nan_to_num(0, 0)  # its terms may cancel
            rule = rule._replace(atol=rule.atol + noise_of(ours.dtype) * scale)
        nudged = functools.partial(self._nudged, position) if rule.conditioned else None
        return value_mismatch(ours, eager, lambda: self._exact[position], rule, nudged=nudged)


def mismatch(
    ours: Any,
    reference: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    rule: Rule = ELEMENT,
    *,
    strides: bool = True,
) -> str | None:
    """What is wrong with `ours` as the result of `reference(*args, **kwargs)`, if anything."""
    expected = Expected(reference, args, kwargs, rule)
    for position, (mine, eager) in enumerate(zip(tensors_in(ours), expected.eager, strict=True)):
        if problem := metadata_mismatch(mine, eager, strides=strides):
            return problem
        if problem := expected.values_mismatch(position, mine):
            return problem
    return None
