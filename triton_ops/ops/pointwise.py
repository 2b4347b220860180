"""The pointwise family: an op is a scalar Triton function, a dtype rule and its derivatives."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from triton_ops import dtypes, flags, iterator
from triton_ops.iterator import Ints, Layout
from triton_ops.kernels import pointwise_plan
from triton_ops.kernels.launch import Stream, pass_tensor, wrap
from triton_ops.kernels.numerics import double_bits
from triton_ops.library import Op, Output, Outs, Values, register
from triton_ops.library.op import (
    Plan,
    batch_first,
    check_dtype,
    common_device,
    derivatives_from,
    is_aligned,
    layout_of,
)
from triton_ops.library.overload import Caller


class Types(NamedTuple):
    result: torch.dtype
    inputs: tuple[torch.dtype, ...]
    """In which the scalar function takes each operand, and then each "Scalar" param."""
    ranges: Mapping[int, tuple[float, float]] = {}
    """By position: the bounds outside which eager refuses a number instead of wrapping it."""


def promoted(result: torch.dtype, count: int) -> Types:
    return Types(result, (dtypes.compute_type(result),) * count)


def common_type(*operands: Any) -> Types:
    return promoted(dtypes.result_type(operands), len(operands))


def floats_only(*operands: Any) -> Types:
    types = common_type(*operands)
    if dtypes.is_integral(types.result):
        raise NotImplementedError(f"not implemented for {dtypes.short_name(types.result)}")
    return types


def follow_operands(shape: Ints, *operands: Any, **_: Any) -> Ints:
    if not flags.use_stride_compute_kernel:
        return iterator.contiguous_strides(shape)
    return iterator.pointwise_strides(shape, [layout_of(operand) for operand in operands])


@dataclass(eq=False, kw_only=True)
class PointwiseOp(Op):
    function: Any
    """Takes the operands, the "Scalar" params, and then those other params that it names."""
    types: Callable[..., Types] = common_type
    """From the op's arguments. It also raises the op's own errors."""
    strides: Callable[..., Ints] = follow_operands
    """From the output's shape and the op's arguments."""
    casts_to_out: bool = False
    """Whether `out` may have another dtype than the result."""
    fuses: bool = True
    follows_strides: bool = True

    def describe(self, values: Values, outs: Outs) -> tuple[Output, ...]:
        operands, params = self.split(values)
        dtype = self.types(*operands, **params).result
        device = common_device(operands, outs)
        shape = _broadcast(operands)
        for out in outs:
            if not self.casts_to_out:
                check_dtype("out", out, dtype)
            elif not torch.can_cast(dtype, out.dtype):
                raise RuntimeError(
                    f"result type {dtype} can't be cast to the desired output type {out.dtype}"
                )
        return (Output(Layout(shape, self.strides(shape, *operands, **params)), dtype, device),)

    def plan(self, values: Values, targets: Sequence[Output]) -> Plan:
        (target,), (operands, params) = targets, self.split(values)
        types = self.types(*operands, **params)
        streams = [Stream(target.layout, target.dtype, types.result, target.aligned)]
        feeds = []
        for position, (value, dtype) in enumerate(zip(values, types.inputs)):
            if isinstance(value, Tensor) and value.device == target.device:
                streams.append(Stream(layout_of(value), value.dtype, dtype, is_aligned(value)))
                feeds.append((position, pass_tensor))
                continue
            as_double = dtype.is_floating_point or dtypes.dtype_of(value).is_floating_point
            streams.append(
                Stream(iterator.SCALAR, torch.float64 if as_double else torch.int64, dtype, is_number=True)
            )
            feeds.append((position, self._number_encoder(position, value, as_double, types)))
        options = tuple(
            value for name, value in params.items() if name in self.function.arg_names[len(feeds) :]
        )
        return Plan(pointwise_plan.plan(self.function, options, streams), feeds)

    def _number_encoder(
        self, position: int, example: Any, as_double: bool, types: Types
    ) -> Callable[[Any], int]:
        encode = double_bits if as_double else functools.partial(wrap, bits=64)
        if isinstance(example, Tensor):  # 0-dim, on the CPU
            return lambda tensor: encode(tensor.item())
        if position not in types.ranges:
            return encode
        low, high = types.ranges[position]

        def encode_in_range(number: Any) -> int:
            if not low <= number <= high and math.isfinite(number):
                raise RuntimeError(
                    f"triton_ops.{self.name}: {self.argument_names[position]}={number} cannot be converted "
                    f"to type {dtypes.short_name(types.inputs[position])} without overflow"
                )
            return encode(number)

        # Not floats: a cache would take -0.0 for 0.0.
        return encode_in_range if isinstance(example, float) else functools.lru_cache(1)(encode_in_range)

    def batch(self, values: Values, samples: Values, batch_dims: Sequence[int | None]) -> Values:
        operands, params = self.split(values)
        batched = batch_first(operands, samples, batch_dims)
        # Promotion goes by the rank that the mapped function sees.
        result = self.types(*samples[: len(operands)], **params).result
        if self.types(*batched, **params).result != result:
            batched = [
                x.to(result) if isinstance(x, Tensor) and x.dtype != torch.bool else x for x in batched
            ]
        return (*batched, *params.values())


def _broadcast(operands: Values) -> Ints:
    try:
        return iterator.broadcast_shapes([layout_of(operand).shape for operand in operands])
    except ValueError as error:
        raise RuntimeError(str(error)) from None


def pointwise(
    reference: Callable[..., Tensor],
    *,
    grads: Sequence[Callable[..., Tensor] | None],
    operands: tuple[str, ...] = ("self",),
    name: str | None = None,
    family: type[PointwiseOp] = PointwiseOp,
    **fields: Any,
) -> Callable[[Any], Caller]:
    """Register the decorated scalar function as an op. `fields` are those of `PointwiseOp`."""

    def decorate(function: Any) -> Caller:
        op = family(
            name=name or function.__name__.lstrip("_"),
            operands=operands,
            reference=reference,
            function=function,
            derivatives=derivatives_from(grads),
            tangents=derivatives_from(grads),  # the Jacobians are diagonal
            **fields,
        )
        return register(op)

    return decorate
