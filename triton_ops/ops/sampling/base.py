"""What `filter_logits` and `sample` share: their options, their plan, and the same by a sort."""

import math
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from triton_ops import dtypes, iterator
from triton_ops.iterator import Layout
from triton_ops.kernels.sampling import plan as sampling_plan
from triton_ops.library import Op, Output, Values
from triton_ops.library.checks import common_device
from triton_ops.library.dtensor.rule import ShardingRule
from triton_ops.library.function import as_number
from triton_ops.library.gate import Domain
from triton_ops.library.op import Checks, NumberCheck, Schedule, spec_of
from triton_ops.library.vmap import batch_first_in_all
from triton_ops.ops.indexing.base import can_read
from triton_ops.ops.normalize.base import check_floats
from triton_ops.runtime.launch import OperandSpec
from triton_ops.runtime.plan import Input, Number, Slot

Option = float | Tensor | None


class Range(NamedTuple):
    low: float
    high: float
    said: str


RANGES = {
    "temperature": Range(0, sys.float_info.max, "finite and at least 0"),
    "top_k": Range(1, math.inf, "at least 1"),
    "top_p": Range(0, 1, "between 0 and 1"),
    "min_p": Range(0, 1, "between 0 and 1"),
}
FILTERS = ("top_k", "top_p", "min_p")
ROUNDING = 2.0**-20
"""Of a row's mass: tokens so near to the end of top-p may fall on either side."""


def schema_of(names: Sequence[str]) -> str:
    """Each option is there twice: as a tensor of a value for each row, under its plural, and as a number."""
    tensors, numbers = (f"Tensor? {name}s=None" for name in names), (f"Scalar? {name}=None" for name in names)
    return ", ".join([*tensors, "*", *numbers])


def arranged(op: str, **options: Option) -> tuple[list[Tensor | None], dict[str, Any]]:
    """The operands and the params of `schema_of`."""
    numbers = {k: as_number(op, k, x) for k, x in options.items() if not (x is None or isinstance(x, Tensor))}
    return [x.detach() if isinstance(x, Tensor) else None for x in options.values()], numbers


def _check_for(op: str, name: str) -> Callable[[Any], None]:
    low, high, said = RANGES[name]

    def check(option: Any) -> None:
        if isinstance(option, Tensor):
            bad = option[~((option.double() >= low) & (option.double() <= high))]
            option = bad[0].item() if len(bad) else low
        if type(option) in (bool, int, float) and not low <= option <= high:
            raise ValueError(f"triton_ops.{op}: {name} must be {said}, but it is {option}")

    return check


class SamplingOp(Op):
    """Its operands after the logits have a value for each row, or broadcast to that."""

    def options(self, values: Values) -> dict[str, int]:
        """The position of each that is given."""
        given = (each for each in enumerate(self.argument_names) if each[0] and values[each[0]] is not None)
        return {name.removesuffix("s"): at for at, name in given}

    def check(self, values: Values) -> torch.device:
        (x, *others), params = self.split(values)
        check_floats(x)
        if not x.ndim:
            raise RuntimeError("the logits must have at least one dim")
        for name, each in zip(self.operands[1:], others):
            if each is None:
                continue
            if params.get(name := name.removesuffix("s")) is not None:
                raise ValueError(f"{name} is given both as a number and as a tensor")
            if each.ndim >= x.ndim or any(
                n != 1 and n != m for n, m in zip(each.shape[::-1], x.shape[-2::-1])
            ):
                shapes = f"{list(each.shape)}, and the rows have {list(x.shape[:-1])}"
                raise RuntimeError(f"{name} must have a value for each row, but it has shape {shapes}")
        top_k = values[at] if (at := self.options(values).get("top_k")) else 1
        if dtypes.dtype_of(top_k) not in dtypes.INTEGERS:
            raise ValueError(f"top_k must be an integer, but it is of {dtypes.dtype_of(top_k)}")
        if common_device((x, *others), ()) != x.device:
            raise RuntimeError("Expected all tensors to be on the same device")
        return x.device

    def checks(self, values: Values) -> Checks:
        found: list[tuple[int, Callable[[Any], None]]] = []
        for name, at in self.options(values).items():
            if name in RANGES and not isinstance(values[at], Tensor):
                passes = RANGES[name][:2]
                found.append((at, NumberCheck(_check_for(self.public_name, name), lambda _, x=passes: x)))  # type: ignore[misc]
            elif name in RANGES and can_read(values[at]):
                found.append((at, _check_for(self.public_name, name)))
        return found

    def plan(self, values: Values, targets: Sequence[Output]) -> Schedule:
        def by_row(x: Tensor | Output) -> OperandSpec:
            shape, strides = (spec := spec_of(x)).layout
            return spec._replace(layout=Layout((*shape, 1), (*strides, 0)))

        x, others, slots = values[0], dict[str, OperandSpec](), list[Slot]([Input(0)])
        for name, at in self.options(values).items():
            is_number = not isinstance(values[at], Tensor) or values[at].device != x.device
            word = OperandSpec(iterator.SCALAR, torch.float64, torch.float64, is_number=True)
            others[name] = word if is_number else by_row(values[at])
            slots.append(Number(at, "float") if is_number else Input(at))
        result = by_row(targets[0]) if "seed" in others else spec_of(targets[0])
        return Schedule(sampling_plan.plan(result, spec_of(x), others), slots)

    def sharding_rule(self, values: Values) -> ShardingRule:
        (x, *others), last = self.split(values)[0], values[0].ndim - 1
        by_row = [range(last - (0 if each is None else each.ndim), last) for each in others]
        outputs = [range(last if "seeds" in self.operands else x.ndim)]
        return ShardingRule(x.shape, [last], outputs, operands=[range(x.ndim), *by_row])

    def vmap_rule(self, values: Values, samples: Values, batch_dims: Sequence[int | None]) -> Values:
        count, rank = len(self.operands), samples[0].ndim
        x, *others = batch_first_in_all(values[:count], batch_dims)
        lined_up = (
            own if dim is None else each.reshape(len(x), *[1] * (rank - each.ndim), *each.shape[1:])
            for own, each, dim in zip(values[1:], others, batch_dims[1:])
        )
        return x, *lined_up, *values[count:]


def named_options(
    names: Sequence[str], tensors: Sequence[Option], numbers: Mapping[str, Any]
) -> dict[str, Option]:
    given = {name: numbers.get(f"{name}s") for name in names} | dict(zip(names, tensors))
    return {name: numbers.get(name) if given.get(name) is None else given[name] for name in names}


def by_sorting(x: Tensor, options: Mapping[str, Option], slack: float = 0) -> tuple[Tensor, Tensor, Tensor]:
    """The tokens in order of rank, which of those are kept, and their masses in fp64.

    `slack` adds to top-p.
    """

    def option(name: str, default: float) -> Tensor:
        given = default if options.get(name) is None else options[name]
        return torch.as_tensor(given, dtype=torch.float64, device=x.device).unsqueeze(-1)

    ranked, order = (x.detach().clamp(max=torch.finfo(x.dtype).max).double() + 0).sort(
        dim=-1, descending=True, stable=True
    )
    rank, peak = torch.arange(x.shape[-1], device=x.device), ranked[..., :1]
    temperature, top_p, min_p = option("temperature", 1), option("top_p", 1), option("min_p", 0)
    exponents = ((ranked * 0.5 - peak * 0.5) / temperature * 2).where(ranked != peak, 0)
    kept = rank < option("top_k", x.shape[-1]).where(temperature > 0, 1)
    tails = (exponents.exp() * kept).flip(-1).cumsum(-1).flip(-1)
    kept = kept & ((tails > tails[..., :1] - (top_p + slack) * tails[..., :1]) | (top_p == 1))
    kept = kept & (exponents >= min_p.log()) | (rank == 0)
    return order, kept, exponents.exp() * kept


def kept_by_sorting(x: Tensor, options: Mapping[str, Option], slack: float = 0) -> Tensor:
    order, kept, _ = by_sorting(x, options, slack)
    return torch.empty_like(order, dtype=torch.bool).scatter(-1, order, kept.expand(order.shape))


def _shares(x: Tensor, _: Any) -> Tensor:
    return x.double().abs().tanh().to(x.dtype)


DOMAINS = {
    "temperatures": Domain(_shares, has_special_values=False),
    "top_ks": Domain(
        lambda x, sampler: (1 + sampler.below(100, x.shape)).to(x.dtype), has_special_values=False
    ),
    "top_ps": Domain(_shares, near_zero=False, has_special_values=False),
    "min_ps": Domain(_shares, has_special_values=False),
}
