"""What the losses share: their checks, their plans, their derivatives and their gate."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from triton_ops import iterator
from triton_ops._compat.compiler import known_true
from triton_ops._compat.distributed import is_dtensor_type
from triton_ops.iterator import Layout
from triton_ops.kernels.loss import plan as loss_plan
from triton_ops.library import Gate, Op, Output, Outs, Values
from triton_ops.library.autocast import is_autocast
from triton_ops.library.checks import one_device
from triton_ops.library.dtensor.rule import Labels, ShardGroup, ShardingRule
from triton_ops.library.function import OpFunction
from triton_ops.library.gate import NOISY, POSITIVE_AWAY_FROM_ZERO, Domain, Sampler
from triton_ops.library.op import Checks, Schedule, spec_of
from triton_ops.library.register import REGISTERED
from triton_ops.ops.indexing.base import can_read, require
from triton_ops.ops.loss.formulas import class_dim, result_type, sample_shape
from triton_ops.ops.normalize.base import check_floats, check_shape
from triton_ops.ops.pointwise.copy import to
from triton_ops.ops.pointwise.division import div
from triton_ops.runtime.launch import OperandSpec
from triton_ops.runtime.plan import Input, Number, Slot

REDUCTIONS = ("none", "mean", "sum")
"""As aten numbers them."""
OPERANDS = "Tensor self, Tensor target, Tensor? weight"
OPTIONS = "str reduction='mean', int ignore_index=-100"
OF_A_PART = "SymInt? classes=None, Scalar first=0"
"""With `classes`, the input holds only some of so many, from the `first` on."""


def reduction_of(size_average: bool | None, reduce: bool | None, reduction: str) -> str:
    """torch's older arguments take precedence."""
    if size_average is None and reduce is None:
        return reduction
    return "none" if reduce is False else "sum" if size_average is False else "mean"


def loss_type(x: Tensor, target: Tensor, weight: Tensor | None) -> torch.dtype:
    """Under autocast eager's result has fp32. Ours takes no copy of the logits for that."""
    dtype = result_type(x, target, weight)
    return torch.promote_types(dtype, torch.float32) if is_autocast(x) else dtype


def as_in_eager(
    function: Callable[..., Tensor], *operands: Any, dtype: torch.dtype | None = None, **options: Any
) -> Tensor:
    """torch's function, with our `dtype` and weights of any type."""
    x, target, weight = operands
    common = torch.promote_types(result_type(*operands), dtype or x.dtype)
    target, weight = (
        target if target.is_floating_point() else target.long(),
        weight if weight is None else weight.to(common),
    )
    return function(x.to(common), target, weight, **options).to(dtype or loss_type(*operands))


def check_options(params: Mapping[str, Any]) -> None:
    if params["reduction"] not in REDUCTIONS:
        raise ValueError(f"{params['reduction']} is not a valid value for reduction")
    if not 0 <= (smoothing := params.get("label_smoothing", 0)) <= 1:
        raise RuntimeError(f"label_smoothing must be between 0.0 and 1.0. Got: {smoothing}")
    if not 0 <= (cap := params.get("softcap", 0)) < math.inf:
        raise ValueError(f"softcap must be positive and finite, but it is {cap}")


def check_labels(
    shape: Sequence[int], dim: int, target: Tensor, weight: Tensor | None, ignore_index: int, takes_soft: bool
) -> None:
    """For logits of this shape, with their classes along `dim`."""
    samples = (*shape[:dim], *shape[dim + 1 :])
    if takes_soft and target.is_floating_point() and target.ndim == len(shape):
        check_shape("class probabilities", target, shape)
        if ignore_index >= 0:
            raise RuntimeError("ignore_index is not supported for floating point target")
    elif target.dtype not in (torch.int64, torch.uint8):
        raise RuntimeError(
            f"expected class indices of int64 or uint8 as the target, but found {target.dtype}"
        )
    elif samples and target.ndim and target.shape[0] != samples[0]:
        raise ValueError(
            f"Expected input batch_size ({samples[0]}) to match target batch_size ({target.shape[0]})."
        )
    elif samples or tuple(target.shape) != (1,):
        check_shape("the target", target, samples)
    check_floats(weight)
    check_shape("the weight of the classes", weight, shape[dim : dim + 1])


def check_of_targets(name: str, classes: int, ignore_index: int) -> Callable[[Tensor], None]:
    def check(target: Tensor) -> None:
        target = target.long()
        valid = (target == ignore_index) | (target >= 0) & (target < classes)
        require(
            valid,
            lambda: IndexError(f"triton_ops.{name}: Target {target[~valid][0].item()} is out of bounds."),
            "a target is outside the classes",
        )

    return check


def _by_sample(x: Tensor | Output, dim: int, rank: int, leading: int = 0) -> OperandSpec:
    """With the class dim put back. One element for all samples is broadcast."""
    spec = spec_of(x)
    shape, strides = (each[leading:] for each in spec.layout)
    if len(shape) != rank - 1:
        return spec._replace(layout=iterator.SCALAR)
    return spec._replace(layout=Layout((*shape[:dim], 1, *shape[dim:]), (*strides[:dim], 0, *strides[dim:])))


@dataclass(eq=False, kw_only=True)
class LossOp(Op):
    """Its operands start with `OPERANDS`.

    A gradient's go on with the incoming one, the total and any stats.
    """

    normalizes: bool
    composite: bool = True

    def check(self, values: Values, outs: Outs) -> torch.device:
        (x, target, weight, *more), params = self.split(values)
        check_options(params)
        if not x.ndim:
            raise (RuntimeError if self.normalizes else ValueError)("Expected 1 or more dimensions (got 0)")
        check_floats(x, *more)
        check_labels(x.shape, class_dim(x), target, weight, params["ignore_index"], self.normalizes)
        if more:
            check_shape("the gradient", more[0], sample_shape(x) if params["reduction"] == "none" else ())
            check_shape("the total weight", more[1], ())
        return one_device({each.device for each in (x, target, weight, *more, *outs) if each is not None})

    def checks(self, values: Values) -> Checks:
        (x, target, *_), params = self.split(values)
        if target.is_floating_point() or not can_read(target) or known_true(target.numel() == 0):
            return ()
        classes = x.shape[class_dim(x)] if params["classes"] is None else params["classes"]
        return [(1, check_of_targets(self.name.strip("_"), classes, params["ignore_index"]))]

    def plan(self, values: Values, targets: Sequence[Output]) -> Schedule:
        (x, target, weight, *more), params = self.split(values)
        dim, rank, slots = class_dim(x), x.ndim, list[Slot]()
        specs, stats = {"result": spec_of(targets[0])}, more[2:] or targets[2:]
        if not more:
            specs = {"result": _by_sample(targets[0], dim, rank), "total": spec_of(targets[1])}
            specs |= {"stats": _by_sample(stats[0], dim, rank, leading=1)} if stats else {}

        def add(name: str, spec: OperandSpec, slot: Slot) -> None:
            specs[name] = spec
            slots.append(slot)

        if self.normalizes or not more:
            add("logits", spec_of(x), Input(0))
        add(
            "target",
            spec_of(target) if target.is_floating_point() else _by_sample(target, dim, rank),
            Input(1),
        )
        if weight is not None:
            trailing = rank - dim - 1
            layout = Layout((*weight.shape, *[1] * trailing), (*weight.stride(), *[0] * trailing))
            add("weight", spec_of(weight)._replace(layout=layout), Input(2))
        for at, (name, each) in enumerate(zip(("incoming", "total", "stats"), more), 3):
            add(name, _by_sample(each, dim, rank, leading=name == "stats"), Input(at))
        if params["classes"] is not None:
            word = OperandSpec(iterator.SCALAR, torch.int64, torch.int64, is_number=True)
            add("first", word, Number(self.argument_names.index("first"), "int"))
        parts, part_stride = (each[0] for each in spec_of(stats[0]).layout) if stats else (0, 0)
        options = loss_plan.Options(
            self.normalizes,
            params["reduction"],
            params["ignore_index"],
            params.get("label_smoothing", 0),
            params.get("softcap", 0),
            x.shape[dim] if params["classes"] is None else params["classes"],
            int(parts),
            part_stride,
        )
        problem = loss_plan.Problem(specs, tuple(x.shape), dim, options)
        return Schedule((loss_plan.plan_gradient if more else loss_plan.plan_loss)(problem), slots)

    def over_shards(self, group: ShardGroup, *shards: Tensor, **params: Any) -> Any:
        """Of the classes. The params say which part this rank has, and a gradient needs no more."""
        return REGISTERED[self.name](*shards, **params)

    def _exchange(self, classes: int, /, group: ShardGroup, *shards: Tensor, **params: Any) -> Any:
        return self.over_shards(
            group, *shards, **params | {"classes": classes, "first": group.start(classes)}
        )

    def sharding_rule(self, values: Values) -> ShardingRule:
        """Each rank's sum is a part of the loss. A mean would need the others' weights first."""
        (x, target, _, *more), params = self.split(values)
        if params["reduction"] == "mean" and not more:
            return ShardingRule()
        dim, every = class_dim(x), range(x.ndim)
        samples = [each for each in every if each != dim]
        loss, stats = samples if params["reduction"] == "none" else [], [None, *samples]
        of_target: Labels = every if target.is_floating_point() else samples or [None] * target.ndim
        return ShardingRule(
            x.shape,
            [dim],
            outputs=[every] if more else [loss, [], stats],
            operands=[every, of_target, [dim], loss, [], stats],
            exchange=functools.partial(self._exchange, x.shape[dim]) if params["classes"] is None else None,
            needs_order=True,
        )


def loss_from(op: OpFunction, *operands: Any, reduction: str, dtype: torch.dtype, **params: Any) -> Tensor:
    """Of an op whose first outputs are the loss and the total weight. The weights come last."""
    target, weight = (operands[op.op.operands.index("target")], operands[-1])
    if (
        weight is not None
        and weight.requires_grad
        and torch.is_grad_enabled()
        and not target.is_floating_point()
    ):
        raise RuntimeError(
            f"triton_ops.{op.op.public_name} of class indices is not differentiable "
            "with respect to the classes' weights"
        )
    if reduction == "none" or not is_dtensor_type(type(operands[0])):
        return op(*operands, reduction=reduction, dtype=dtype, **params)[0]
    # The ranks' parts meet in fp64, so that the result is rounded once.
    parts, total, *_ = op(*operands, reduction="sum", dtype=torch.float64, **params)
    return to(div(parts, total.detach() if reduction == "mean" else 1), dtype)


def only_the_loss(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Tensor:
    """For the gate. The gradients show whether the other outputs are right."""
    found = function(*args, **kwargs)
    return found if isinstance(found, Tensor) else found[0]


def targets_among(classes: Callable[[Sampler], tuple[int, int]]) -> Domain:
    """`classes` gives their number, and their dim among probabilities."""

    def draw(x: Tensor, sampler: Sampler) -> Tensor:
        count, dim = classes(sampler)
        if x.is_floating_point():
            return x.double().softmax(dim).to(x.dtype)
        drawn = sampler.below(max(1, min(count, torch.iinfo(x.dtype).max)), x.shape)
        ignored = sampler.params["ignore_index"]
        if x.numel() > 1 and (x.dtype.is_signed or 0 <= ignored <= 255):
            drawn = drawn.where(sampler.uniform(x) > 0.1, ignored)
        return drawn.to(x.dtype)

    return Domain(draw, special_integers=lambda _: [])


def _classes(sampler: Sampler) -> tuple[int, int]:
    x = sampler.without_data("self")
    return x.shape[class_dim(x)], class_dim(x)


def gate_of(**fields: Any) -> Gate:
    weights = dict.fromkeys(("weight", "total", "total_weight"), POSITIVE_AWAY_FROM_ZERO)
    inputs = {"target": targets_among(_classes), **weights}
    return Gate(NOISY, inputs, accumulates=True, non_finite=(math.nan,), aten_has_gaps=True, **fields)
