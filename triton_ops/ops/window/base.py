"""The family of ops that map the last dims of a tensor through windows: pooling, resizing and padding.

A `Geometry` says what one kind does. Its op and the op of its gradient follow from that.
"""

import math
import numbers
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from triton_ops import dtypes, flags, iterator
from triton_ops._compat.compiler import known_true
from triton_ops.iterator import Ints, Layout
from triton_ops.kernels.window import plan as window_plan
from triton_ops.kernels.window.maps import Map
from triton_ops.library import Op, Output, Outs, Values
from triton_ops.library.aten import MIXED_TYPES, Named
from triton_ops.library.checks import one_device
from triton_ops.library.derivatives import Derivatives, Saved, Tensors
from triton_ops.library.dtensor.rule import ShardingRule
from triton_ops.library.op import Schedule, contiguous_layout, inputs, layout_of, spec_of
from triton_ops.library.register import REGISTERED
from triton_ops.library.vmap import batch_first_in_all
from triton_ops.runtime.launch import sm_count

_OWN_PARAMS = ("input_size", "memory_format")  # of a gradient's op, beside those of the geometry


class Geometry(ABC):
    """A dataclass of the op's params."""

    params: ClassVar[str]
    """As the schema has them."""

    @property
    @abstractmethod
    def dims(self) -> int:
        """How many of the last ones it maps."""

    @abstractmethod
    def output_sizes(self, sizes: Sequence[int]) -> Sequence[int]:
        """Of those dims. It checks the params."""

    @abstractmethod
    def map(self, sizes: Sequence[int], dtype: torch.dtype, transposed: bool) -> Map: ...

    @abstractmethod
    def in_aten(self, x: Tensor) -> Any: ...

    @abstractmethod
    def gradient_in_aten(self, g: Tensor, x: Tensor, *indices: Tensor) -> Tensor:
        """Of `x`, only the metadata counts."""

    def keeps_channels_last(self, x: Tensor) -> bool:
        """As eager does."""
        return True

    def check_shape(self, shape: Sequence[int]) -> None:
        if len(shape) - self.dims not in (1, 2) or any(known_true(n == 0) for n in shape[-self.dims - 1 :]):
            raise RuntimeError(
                f"Expected a {self.dims + 1}D or {self.dims + 2}D (batch mode) tensor with at most an empty "
                f"batch, but got {list(shape)}"
            )


def as_size(size: Any) -> Any:
    """A symbolic one stays so."""
    if isinstance(size, (int, torch.SymInt)):
        return size
    if isinstance(size, numbers.Integral) or (isinstance(size, Tensor) and not size.is_floating_point()):
        return int(size)
    raise TypeError(f"triton_ops: expected a size to be an int, but got a {type(size).__name__}")


def format_of(x: Tensor, dims: int) -> torch.memory_format:
    """Only a batch can be channels last."""
    if x.ndim != dims + 2 or iterator.suggested_order(layout_of(x)) == iterator.row_major(x.ndim):
        return torch.contiguous_format
    return torch.channels_last if dims == 2 else torch.channels_last_3d


def _layout(shape: Ints, memory_format: torch.memory_format) -> Layout:
    if memory_format == torch.contiguous_format or not flags.use_stride_compute_kernel:
        return contiguous_layout(shape)
    if len(shape) != {torch.channels_last: 4, torch.channels_last_3d: 5}.get(memory_format):
        raise RuntimeError(f"a tensor of {len(shape)} dims cannot be {memory_format}")
    return Layout(shape, iterator.dense_strides(shape, iterator.channels_last(len(shape)), skip_empty=True))


def result_of(geometry: Geometry, x: Tensor) -> Output:
    geometry.check_shape(x.shape)
    shape = (*x.shape[: -geometry.dims], *geometry.output_sizes(x.shape[-geometry.dims :]))
    keeps = geometry.keeps_channels_last(x)
    return Output(
        _layout(shape, format_of(x, geometry.dims) if keeps else torch.contiguous_format), x.dtype, x.device
    )


def by_batch(x: Tensor, dims: int) -> ShardingRule:
    """A rank's shard can be empty, which only a batch may be."""
    return ShardingRule(x.shape, range(1 if x.ndim == dims + 2 else 0, x.ndim))


def schedule(map: Map, sources: Sequence[Tensor], targets: Sequence[Output]) -> Schedule:
    specs = [spec_of(x) for x in targets], [spec_of(x) for x in sources]
    return Schedule(window_plan.plan(map, *specs, sm_count(targets[0].device)), inputs(len(sources)))


@dataclass(eq=False, kw_only=True)
class Windows(Op):
    """Its params are those of its `kind`. Any second output has the places of maxima."""

    kind: type[Geometry]
    follows_strides: bool = True

    def geometry(self, values: Values) -> Geometry:
        return self.kind(**{k: x for k, x in self.split(values)[1].items() if k not in _OWN_PARAMS})

    def unsupported(self, values: Values, outs: Outs) -> str | None:
        why, dtype = super().unsupported(values, outs), values[0].dtype
        return why or (None if dtype.is_floating_point else f"dtype {dtypes.short_name(dtype)}")

    def meta(self, values: Values, outs: Outs) -> tuple[Output, ...]:
        result = result_of(self.geometry(values), values[0])
        return (result, result._replace(dtype=torch.int64))[: len(self.outputs)]

    def plan(self, values: Values, targets: Sequence[Output]) -> Schedule:
        x, geometry = values[0], self.geometry(values)
        return schedule(geometry.map(x.shape[-geometry.dims :], x.dtype, False), [x], targets)

    def sharding_rule(self, values: Values) -> ShardingRule:
        return by_batch(values[0], self.geometry(values).dims)

    def vmap_rule(self, values: Values, samples: Values, batch_dims: Sequence[int | None]) -> Values:
        count, dims = len(self.operands), self.geometry(samples).dims
        return *(x.flatten(0, -dims - 2) for x in batch_first_in_all(values[:count], batch_dims)), *values[
            count:
        ]


class Gradient(Windows):
    """Its operands are the result's gradient, and any places of maxima."""

    def meta(self, values: Values, outs: Outs) -> tuple[Output, ...]:
        (g, *indices), params = self.split(values)
        geometry, sizes = self.geometry(values), params["input_size"]
        if len(sizes) != geometry.dims:
            raise RuntimeError(
                f"expected input_size to have {geometry.dims} element(s), but got {list(sizes)}"
            )
        geometry.check_shape(shape := (*g.shape[: -geometry.dims], *sizes))
        expected = (*g.shape[: -geometry.dims], *geometry.output_sizes(sizes))
        for name, x in zip(self.operands, (g, *indices)):
            if x.ndim != len(expected) or any(known_true(a != b) for a, b in zip(x.shape, expected)):
                raise RuntimeError(
                    f"expected {name} to be of shape {list(expected)}, but it is {list(x.shape)}"
                )
        if any(x.dtype != torch.int64 for x in indices):
            raise RuntimeError(f"expected indices to be {torch.int64}, but they are {indices[0].dtype}")
        layout = _layout(shape, params["memory_format"] or format_of(g, geometry.dims))
        return (Output(layout, g.dtype, one_device({x.device for x in (g, *indices)})),)

    def plan(self, values: Values, targets: Sequence[Output]) -> Schedule:
        operands, params = self.split(values)
        return schedule(
            self.geometry(values).map(params["input_size"], operands[0].dtype, True), operands, targets
        )


def gradient_schema(name: str, kind: type[Geometry], operands: str = "Tensor grad_output") -> str:
    params = f"SymInt[] input_size, *, {kind.params}, MemoryFormat? memory_format=None"
    return f"{name}({operands}, {params}) -> Tensor"


def _for_aten(x: Tensor) -> Tensor:
    """On the CPU, it lacks some of these ops for halves."""
    return x.float() if x.is_cpu and x.dtype in dtypes.HALVES else x


def in_aten(kind: type[Geometry], x: Tensor, **params: Any) -> Any:
    found = kind(**params).in_aten(_for_aten(x))
    return found.to(x.dtype) if isinstance(found, Tensor) else (found[0].to(x.dtype), found[1])


def gradient_in_aten(
    kind: type[Geometry],
    g: Tensor,
    *indices: Tensor,
    input_size: Sequence[int],
    memory_format: torch.memory_format | None = None,
    **params: Any,
) -> Tensor:
    geometry, wide = kind(**params), _for_aten(g)
    x = wide.new_empty((*g.shape[: -geometry.dims], *input_size))
    found = geometry.gradient_in_aten(wide, x, *indices) if g.numel() else x.zero_()
    return found.to(g.dtype).contiguous(memory_format=memory_format or format_of(g, geometry.dims))


def scattered(g: Tensor, x: Tensor, sources: Sequence[Tensor]) -> Tensor:
    """The gradient of `x`, whose forward pass has picked these positions along each of the last dims."""
    for dim, positions in enumerate(sources, x.ndim - len(sources)):
        g = g.new_zeros((*g.shape[:dim], x.shape[dim], *g.shape[dim + 1 :])).index_add(dim, positions, g)
    return g


def widely(linear: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """The formula of an op that is linear in its first operand. Scaled up, no term underflows."""

    def formula(x: Tensor, *others: Tensor, **params: Any) -> Tensor:
        wide = x.to(dtypes.compute_type(x.dtype))
        large, small = (linear(wide * scale, *others, **params) for scale in (2.0**64, 2.0**-64))
        return torch.where(large.isfinite(), large * 2.0**-64, small * 2.0**64).to(x.dtype)

    return formula


@dataclass
class Linear(Derivatives):
    """Of an op that is linear in its first operand. With `indices`, a maximum counts as one."""

    itself: Callable[..., Tensor]
    transposed: Callable[..., Tensor]
    """Both take a tensor, and what they need by name."""
    names: Sequence[str]

    def needs(self, operand: int, forward: bool) -> Sequence[str]:
        return () if operand else self.names

    def backward(self, gradients: Tensors, saved: Saved, wanted: Sequence[bool]) -> Tensors:
        return [None if gradients[0] is None else self.transposed(gradients[0], saved)]

    def jvp(self, tangents: Tensors, saved: Saved) -> Tensors:
        return [None if tangents[0] is None else self.itself(tangents[0], saved)]


def params_of(kind: type[Geometry], saved: Saved) -> dict[str, Any]:
    return {name: saved[name] for name in kind.__dataclass_fields__}  # type: ignore[attr-defined]


def forward_of(name: str, kind: type[Geometry]) -> Callable[..., Tensor]:
    return lambda x, saved: REGISTERED[name](x, **params_of(kind, saved))


def backward_of(name: str, kind: type[Geometry], *operands: str) -> Callable[..., Tensor]:
    def backward(g: Tensor, saved: Saved) -> Tensor:
        params = params_of(kind, saved)
        sizes = saved["input_size"] if "input_size" in saved else saved["shape"][-kind(**params).dims :]
        return REGISTERED[name](g, *map(saved.__getitem__, operands), input_size=list(sizes), **params)

    return backward


def derivatives(
    kind: type[Geometry], forward: Callable[..., Tensor], backward: Callable[..., Tensor], *needs: str
) -> tuple[Linear, Linear]:
    """Of the op and of its gradient, each of which is the other's."""
    names = (*kind.__dataclass_fields__, *needs)  # type: ignore[attr-defined]
    return Linear(forward, backward, (*names, "shape")), Linear(backward, forward, (*names, "input_size"))


def as_gradient(named: Named, dims: int, keeps_channels_last: bool = True) -> Named | str:
    """The arguments of aten's forward op as they are, or those of a backward op that is given the input."""
    x, g = named["self"], named.get("grad_output")
    if not x.numel():
        return "no elements"
    if g is None:
        return named
    if g.dtype != x.dtype:
        return MIXED_TYPES
    if g.device != x.device or tuple(g.shape[:-dims]) != tuple(x.shape[:-dims]):
        return "a gradient that is not the result's"
    memory_format = format_of(x, dims) if keeps_channels_last else torch.contiguous_format
    return named | {"input_size": list(x.shape[-dims:]), "memory_format": memory_format}


def shrunk(
    geometry_of: Callable[[Mapping[str, Any]], Geometry],
) -> Callable[[Mapping[str, Any], Mapping[str, Any]], Mapping[str, Any] | None]:
    """For the gate: the result's gradient follows the input's new shape."""

    def reshape(before: Mapping[str, Any], after: Mapping[str, Any]) -> Mapping[str, Any] | None:
        if "grad_output" not in after:
            return {}
        geometry = geometry_of(after)
        try:
            sizes = geometry.output_sizes((after.get("self") or after["input_size"])[-geometry.dims :])
        except RuntimeError:
            return None
        shape = (*after["grad_output"][: -geometry.dims], *sizes)
        return (
            {name: shape for name in ("grad_output", "indices") if name in after}
            if math.prod(sizes)
            else None
        )

    return reshape
