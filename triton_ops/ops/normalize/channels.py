"""Batch, group and instance norm as one norm layer, on the view (batch, groups, channels, ...)."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from triton_ops import flags, iterator
from triton_ops._compat.compiler import known_true
from triton_ops.iterator import Ints, Layout
from triton_ops.kernels.normalize import activation as activations, channel_norm, running_stats
from triton_ops.kernels.normalize.args import Roles
from triton_ops.kernels.normalize.normalizer import Normalizer
from triton_ops.kernels.normalize.plan import plan
from triton_ops.kernels.normalize.problem import Problem
from triton_ops.library import Op, Output, Outs, Values
from triton_ops.library.dtensor.rule import Labels, ShardingRule
from triton_ops.library.execute import restride
from triton_ops.library.gate import CONDITIONED, POSITIVE_AWAY_FROM_ZERO, Named
from triton_ops.library.op import NOTHING, Schedule, contiguous_layout, layout_of, spec_of
from triton_ops.ops.normalize.base import NAN_OR_INFINITE, check_shape, device_of, gradient_types, widest
from triton_ops.runtime.launch import OperandSpec, Stages, sm_count
from triton_ops.runtime.plan import Input, Number

PARAMS = "float eps, str? activation=None, ScalarType? stats_dtype=None, MemoryFormat? memory_format=None"
RESULTS = "(Tensor out, Tensor mean, Tensor rstd)"
FEW_VALUES = "no elements, or too few for statistics"


def _shrunk(before: Named, after: Named) -> Mapping[str, Any]:
    """The groups must still divide the channels, and aten's ops are told the sizes again."""
    batch, channels, *rest = after["input"]
    name = next((x for x in ("group", "groups", "num_groups") if before.get(x)), None)
    if name is None:
        return {}
    groups = math.gcd(before[name], channels)
    found = {name: groups, "N": batch, "C": channels, "HxW": math.prod(rest)}
    return {
        k: x for k, x in (found | dict.fromkeys(("mean", "rstd"), (batch, groups))).items() if k in before
    }


GATE = replace(
    NAN_OR_INFINITE,
    tolerance=CONDITIONED,
    inputs=dict.fromkeys(
        ("running_var", "fixed_var", "rstd", "save_var", "save_invstd"), POSITIVE_AWAY_FROM_ZERO
    ),
    gives_statistics=True,
    reshape=_shrunk,
)


class View(NamedTuple):
    """How an input of `shape` is normalized."""

    shape: Ints
    groups: int
    over_batch: bool

    @staticmethod
    def of(x: Tensor, groups: int | None, over_batch: bool) -> "View":
        """Without `groups`, each channel is one."""
        if x.ndim < 2:
            raise RuntimeError(f"Expected at least 2 dimensions for input tensor but received {x.ndim}")
        if groups is not None and groups <= 0:
            raise RuntimeError(f"Expected num groups to be greater than 0, got {groups}")
        if groups is not None and x.shape[1] % groups:
            raise RuntimeError(
                "Expected number of channels in input to be divisible by num_groups, but got input of shape "
                f"{list(x.shape)} and num_groups={groups}"
            )
        members = 1 if groups is None else x.shape[1] // groups
        return View((x.shape[0], groups or x.shape[1], members, *x.shape[2:]), groups or 0, over_batch)

    @property
    def dims(self) -> Ints:
        return (*([0] if self.over_batch else []), *range(2, len(self.shape)))

    @property
    def shared(self) -> Ints:
        """The dims over which a weight is broadcast."""
        return (0, *range(3, len(self.shape)))

    @property
    def length(self) -> int:
        """How many elements share statistics."""
        return math.prod(self.shape[dim] for dim in self.dims)

    @property
    def stats_shape(self) -> Ints:
        return self.shape[1:2] if self.over_batch else self.shape[:2]

    def of_input(self, x: Tensor) -> Tensor:
        return x.unflatten(1, self.shape[1:3]) if self.groups else x.unsqueeze(2)

    def to_input(self, x: Tensor) -> Tensor:
        return x.flatten(1, 2) if self.groups else x.squeeze(2)

    def of_weight(self, x: Any) -> Any:
        return x if x is None else self.of_input(x[None])[(..., *[None] * (len(self.shape) - 3))]

    def of_stats(self, x: Tensor) -> Tensor:
        return (x[None] if self.over_batch else x)[(..., *[None] * (len(self.shape) - 2))]

    def to_weight(self, x: Tensor) -> Tensor:
        """From (groups, channels)."""
        return self.to_input(x[None])[0]

    def to_stats(self, x: Tensor) -> Tensor:
        return x.squeeze(self.dims)

    def spec(self, x: Tensor | Output, role: str) -> OperandSpec:
        spec, rank = spec_of(x), len(self.shape)
        strides = spec.layout.strides
        if role in ("stats", "given"):
            shape, strides = self.stats_shape, (0, *strides) if self.over_batch else strides
            shape = (1, *shape) if self.over_batch else shape
        else:
            is_whole = role in ("result", "streamed")
            batch, channel, *rest = strides if is_whole else (0, *strides)
            shape = self.shape if is_whole else (1, *self.shape[1:3])
            strides = (batch, channel * self.shape[2], channel, *rest)
        added = rank - len(shape)
        return spec._replace(layout=Layout((*shape, *[1] * added), (*strides, *[0] * added)))


def format_of(x: Tensor) -> torch.memory_format:
    if iterator.suggested_order(layout_of(x)) == iterator.row_major(x.ndim):
        return torch.contiguous_format
    return torch.channels_last if x.ndim == 4 else torch.channels_last_3d


def result_layout(x: Tensor, memory_format: torch.memory_format | None) -> Layout:
    """Without a format, it is channels last if `x` is."""
    source = layout_of(x)
    if memory_format == torch.contiguous_format or not flags.use_stride_compute_kernel:
        return contiguous_layout(source.shape)
    if memory_format == torch.preserve_format:
        return Layout(source.shape, iterator.preserved_strides(source))
    if memory_format is None:
        order = iterator.suggested_order(source)
    elif x.ndim == (4 if memory_format == torch.channels_last else 5):
        order = iterator.channels_last(x.ndim)
    else:
        raise RuntimeError(f"a tensor of {x.ndim} dims cannot be {memory_format}")
    return Layout(source.shape, iterator.dense_strides(source.shape, order, skip_empty=True))


def check_activation(activation: str | None) -> None:
    if activation is not None and activation not in activations.NAMES:
        raise ValueError(f"activation must be None or one of {list(activations.NAMES)}, not {activation!r}")


def stats_dtype_for(x: Tensor, count: int) -> torch.dtype | None:
    """Among two elements, the gradient's terms cancel but for what eps leaves."""
    return torch.float64 if x.is_floating_point() and known_true(count <= 2) else None


def as_in_eager(
    layer: Callable[..., Tensor], x: Tensor, *args: Any, activation: str | None = None, **kwargs: Any
) -> Tensor:
    """For the gate: torch's layer and activation, in the layout that we promise."""
    y = layer(x, *args, **kwargs)
    y = y if activation is None else getattr(functional, activation)(y)
    return restride(y, [Output(result_layout(x, None), y.dtype, y.device)])


@dataclass(eq=False, kw_only=True)
class ChannelOp(Op):
    """Its params may include `groups` and `over_batch`, for the `View`."""

    over_batch: bool = False
    composite: bool = True
    follows_strides: bool = True

    def named(self, values: Values) -> dict[str, Any]:
        return dict(zip(self.argument_names, values))

    def view(self, named: dict[str, Any]) -> View:
        return View.of(named["input"], named.get("groups"), named.get("over_batch", self.over_batch))

    def _schedule(
        self,
        normalizer: Normalizer,
        named: dict[str, Any],
        outputs: Mapping[str, Sequence[Output]],
        inputs: Mapping[str, Sequence[str]],
    ) -> tuple[Stages, list[Input]]:
        """Both are by role. The stages take them in the order of the roles."""
        view, present = (
            self.view(named),
            {role: [x for x in names if named[x] is not None] for role, names in inputs.items()},
        )
        tensors: dict[str, Sequence[Any]] = {
            **outputs,
            **{role: [named[x] for x in names] for role, names in present.items()},
        }
        specs = tuple(view.spec(x, role) for role in Roles._fields for x in tensors.get(role, ()))
        problem = Problem(
            normalizer,
            Roles(*(len(tensors.get(role, ())) for role in Roles._fields)),
            specs,
            view.dims,
            torch.float64 if any(x.dtype == torch.float64 for x in specs) else torch.float32,
            named["eps"] or 0,
            sm_count(named["input"].device),
        )
        names = [name for role in Roles._fields for name in present.get(role, ())]
        return plan(problem), [Input(self.operands.index(name)) for name in names]

    def _rule(self, named: dict[str, Any], *, is_frozen: bool, outputs: Sequence[str]) -> ShardingRule:
        """A group's channels stay together. `outputs` names the operand that each lines up like."""
        view, x = self.view(named), named["input"]
        joined = [*([0] if view.over_batch else []), *range(2, x.ndim), *([1] if view.groups else [])]
        moves_running_stats = named.get("running_mean") is not None

        def labels(name: str) -> Labels:
            is_per_sample = name in ("mean", "rstd") and not view.over_batch
            return range(x.ndim) if name in ("input", "grad_out") else (0, 1) if is_per_sample else (1,)

        along = () if is_frozen else [*joined, *([0] if moves_running_stats else [])]
        return ShardingRule(
            x.shape, along, list(map(labels, outputs)), operands=list(map(labels, self.operands))
        )


class Forward(ChannelOp):
    """The operands are the input, the weight, the bias, and any running or fixed mean and variance."""

    def meta(self, values: Values, outs: Outs) -> tuple[Output, ...]:
        named, (operands, _) = self.named(values), self.split(values)
        x, view, device = named["input"], self.view(named), device_of(operands)
        check_activation(named["activation"])
        for name in self.operands[1:]:
            check_shape(name, named[name], x.shape[1:2])
        for kind in ("running", "fixed"):
            if (named.get(f"{kind}_mean") is None) != (named.get(f"{kind}_var") is None):
                raise ValueError(f"{kind}_mean and {kind}_var must either both be None or neither be None")
        if named.get("running_mean") is not None and named.get("fixed_mean") is not None:
            raise ValueError("statistics are either running or fixed")
        stats = contiguous_layout(view.stats_shape) if self._gives_stats(named) else NOTHING
        statistic = Output(stats, named["stats_dtype"] or widest(*operands), device)
        return Output(result_layout(x, named["memory_format"]), x.dtype, device), statistic, statistic

    def _gives_stats(self, named: dict[str, Any]) -> bool:
        return named.get("fixed_mean") is None or named["copies_fixed"]

    def plan(self, values: Values, targets: Sequence[Output]) -> Schedule:
        named = self.named(values)
        view, is_frozen = self.view(named), named.get("fixed_mean") is not None
        inputs = {"streamed": ["input"], "weight": ["weight"], "bias": ["bias"]}
        if is_frozen:
            inputs["given"] = ["fixed_mean", "fixed_var"]
            normalizer = channel_norm.frozen(named["activation"], backward=False, given_variance=True)
        else:
            normalizer = channel_norm.forward(named["activation"])
        stats = list(targets[1:]) if self._gives_stats(named) else []
        is_running = named.get("running_mean") is not None and 0 not in view.shape
        wide = torch.promote_types(widest(*values[:3]), targets[1].dtype)
        spreads = [targets[1]._replace(dtype=wide)] * 2 if is_running else []
        work, slots = self._schedule(
            normalizer, named, {"result": targets[:1], "stats": stats + spreads}, inputs
        )
        places = range(len(targets), len(targets) + len(slots))
        if not is_running:
            return Schedule(Stages(((work, (*range(1 + len(stats)), *places)),), (), work.path), slots)

        running = [self.operands.index(name) for name in ("running_mean", "running_var")]
        samples, end = 1 if view.over_batch else view.shape[0], places.stop + 3
        update = running_stats.launch(
            [spec_of(values[at]) for at in running],
            [stats[0].dtype, wide, wide],
            samples,
            view.length,
            work.path,
        )
        steps = (
            (work, (0, 1, 2, end, end + 1, *places)),
            (update, (*range(places.stop, end), 1, end, end + 1)),
        )
        temporaries = ((math.prod(view.stats_shape), wide),) * 2
        momentum = Number(len(self.operands), "float")
        return Schedule(Stages(steps, temporaries, work.path), [*slots, *map(Input, running), momentum])

    def sharding_rule(self, values: Values) -> ShardingRule:
        named = self.named(values)
        return self._rule(
            named, is_frozen=named.get("fixed_mean") is not None, outputs=["input", "mean", "rstd"]
        )


class Backward(ChannelOp):
    """The bias serves only an activation. With `eps`, the statistics are fixed and `rstd` is a variance."""

    def meta(self, values: Values, outs: Outs) -> tuple[Output, ...]:
        named, (operands, _) = self.named(values), self.split(values)
        x, view, device, wanted = named["input"], self.view(named), device_of(operands), named["wanted"]
        check_activation(named["activation"])
        shapes = x.shape, x.shape, view.stats_shape, view.stats_shape, x.shape[1:2], x.shape[1:2]
        for name, shape in zip(self.operands, shapes):
            check_shape(name, named[name], shape)
        if len(wanted) != 3:
            raise RuntimeError(f"expected 3 flags for the gradients, not {len(wanted)}")
        layouts = result_layout(x, named["memory_format"]), *[contiguous_layout(x.shape[1:2])] * 2
        types = gradient_types(x, named["weight"], named["bias_dtype"])
        return tuple(
            Output(*each, device)
            for each in zip((a if b else NOTHING for a, b in zip(layouts, wanted)), types)
        )

    def plan(self, values: Values, targets: Sequence[Output]) -> Schedule:
        named = self.named(values)
        wanted, activation = named["wanted"], named["activation"]
        if named["frozen"] or named["eps"] is not None:
            normalizer = channel_norm.frozen(
                activation, backward=True, given_variance=named["eps"] is not None
            )
        else:
            normalizer = channel_norm.gradient(activation)
        outputs = {
            role: [x] for role, x, flag in zip(("result", "weight_sum", "bias_sum"), targets, wanted) if flag
        }
        inputs = {"streamed": ["grad_out", "input"], "given": ["mean", "rstd"], "weight": ["weight"]}
        work, slots = self._schedule(
            normalizer, named, outputs, inputs | {"bias": ["bias"] if activation else []}
        )
        places = (*(k for k, flag in enumerate(wanted) if flag), *range(3, 3 + len(slots)))
        return Schedule(Stages(((work, places),), (), work.path), slots)

    def sharding_rule(self, values: Values) -> ShardingRule:
        named = self.named(values)
        is_frozen = named["frozen"] or named["eps"] is not None
        return self._rule(named, is_frozen=is_frozen, outputs=["input", "weight", "bias"])
