"""sample."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from triton_ops._compat.compiler import known_true
from triton_ops._compat.distributed import is_dtensor_type
from triton_ops.library import Gate, Output, Outs, Values, register
from triton_ops.library.checks import check_dtype
from triton_ops.library.gate import EXACT, Domain
from triton_ops.library.op import Checks, contiguous_layout
from triton_ops.library.register import DRAWS, register_composite
from triton_ops.ops.indexing.base import can_read
from triton_ops.ops.sampling.base import (
    DOMAINS,
    RANGES,
    ROUNDING,
    Option,
    SamplingOp,
    arranged,
    by_sorting,
    kept_by_sorting,
    named_options,
    schema_of,
)

__all__ = ["sample"]

_OPTIONS = tuple(RANGES)
_SEEDS = 1 << 62


def _check_rows(logits: Tensor) -> None:
    if logits.numel() and not logits.amax(-1).isfinite().all():
        raise RuntimeError("triton_ops.sample: a row of logits has NaN or +inf, or none that is finite")


class _Sample(SamplingOp):
    """A row's token is a function of its seed."""

    def meta(self, values: Values, outs: Outs) -> tuple[Output, ...]:
        device, (x, seeds, *_) = self.check(values), values
        check_dtype("the seeds", seeds, torch.int64)
        if known_true(x.shape[-1] == 0) or seeds.device != device:
            raise RuntimeError("there must be a token to draw, and a seed on the logits' device")
        return (Output(contiguous_layout(x.shape[:-1]), torch.int64, device),)

    def checks(self, values: Values) -> Checks:
        return [*super().checks(values), *([(0, _check_rows)] if can_read(values[0]) else [])]


def _formula(x: Tensor, seeds: Tensor, *tensors: Option, **numbers: Any) -> Tensor:
    order, _, masses = by_sorting(x, named_options(_OPTIONS, tensors, numbers))
    sums = masses.cumsum(-1)
    goal = (seeds % _SEEDS >> 10).double().unsqueeze(-1) * 2.0**-52 * sums[..., -1:]
    return order.gather(-1, (sums <= goal).sum(-1, keepdim=True)).squeeze(-1)


def _is_allowed(function: Callable[..., Tensor], /, x: Tensor, *args: Any, **named: Any) -> Tensor:
    """For the gate.

    The kernel and the sort draw other tokens from one seed, so it only asks that they be kept.
    """
    is_private = bool(args) and args[0] is not None and args[0].dtype == torch.int64
    kept = kept_by_sorting(x, named_options(_OPTIONS, args[is_private:], named), ROUNDING) & (x > -math.inf)
    return kept.gather(-1, function(x, *args, **named).unsqueeze(-1))


_with_seeds = register(
    _Sample(
        schema=f"_sample(Tensor self, Tensor seeds, {schema_of(_OPTIONS)}) -> Tensor",
        public_name="sample",
        aten=(),
        autocast=None,
        gate=Gate(
            EXACT,
            DOMAINS | {"self": Domain(has_special_values=False)},
            gives_positions=True,
            around_both=_is_allowed,
        ),
        differences="Not in torch.",
        formula=_formula,
    )
)


def _seeds_for(x: Tensor, generator: torch.Generator | None) -> Tensor:
    """From torch's generator, so that seeding, CUDA graphs, vmap and the compiler treat them as any draw."""
    drawn_by: dict[str, Any] = {} if generator is None else {"generator": generator}
    seeds = torch.randint(_SEEDS, x.shape[:-1], device=x.device, **drawn_by)
    if not is_dtensor_type(type(x)):
        return seeds
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(seeds, x.device_mesh)  # type: ignore[attr-defined]  # the first rank's, for all


def _apply(
    x: Tensor, *tensors: Tensor | None, generator: torch.Generator | None = None, **numbers: Any
) -> Tensor:
    tensors += (None,) * (len(_OPTIONS) - len(tensors))
    return _with_seeds(x.detach() if x.requires_grad else x, _seeds_for(x, generator), *tensors, **numbers)


def _in_eager(
    x: Tensor, *tensors: Tensor | None, generator: torch.Generator | None = None, **numbers: Any
) -> Tensor:
    return _formula(x, _seeds_for(x, generator), *tensors, **numbers)


_sample = register_composite(
    f"sample(Tensor self, {schema_of(_OPTIONS)}, Generator? generator=None) -> Tensor",
    _apply,
    autocast=None,
    eager=_in_eager,
    also_at=DRAWS,
)


def sample(
    logits: Tensor,
    *,
    temperature: float | Tensor = 1.0,
    top_k: int | Tensor | None = None,
    top_p: Option = None,
    min_p: Option = None,
    generator: torch.Generator | None = None,
) -> Tensor:
    """A token for each row, drawn from the softmax of ``filter_logits(logits / temperature, ...)``.

    Each option is a number, or a tensor with a value for each row. A temperature of 0 gives the argmax.
    """
    tensors, numbers = arranged("sample", temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p)
    return _sample((logits, *tensors), logits, *tensors, **numbers, generator=generator)
