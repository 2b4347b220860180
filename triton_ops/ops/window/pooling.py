"""The private ops that pool two or three dims, and aten's ops that they stand in for."""

import functools
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from triton_ops._compat.compiler import known_true
from triton_ops.kernels.window import pooling
from triton_ops.kernels.window.maps import Map
from triton_ops.kernels.window.pooling import Side
from triton_ops.library import Aten, Gate, register
from triton_ops.library.aten import Named
from triton_ops.library.derivatives import Saved
from triton_ops.library.function import OpFunction
from triton_ops.library.gate import EXACT, NOISY, WITH_TIES, Domain, Sampler
from triton_ops.ops.indexing.gather_scatter import gather
from triton_ops.ops.window import base
from triton_ops.ops.window.base import Geometry, Gradient, Windows

aten = torch.ops.aten
_SLIDING = "int[] kernel_size, int[] stride, int[] padding"


class _Pooling(Geometry):
    """Its fields are the arguments of aten's op, in order."""

    aten_name: ClassVar[str]

    @classmethod
    @abstractmethod
    def of(cls, named: Mapping[str, Any], dims: int) -> "_Pooling":
        """From arguments that may be as short as aten allows."""

    def keeps_channels_last(self, x: Tensor) -> bool:
        return self.dims == 2 or isinstance(self, Max)

    def in_aten(self, x: Tensor) -> Any:
        return getattr(aten, self.aten_name.format(self.dims))(x, *vars(self).values())

    def gradient_in_aten(self, g: Tensor, x: Tensor, *indices: Tensor) -> Tensor:
        params = () if isinstance(self, _Adaptive) else vars(self).values()
        return getattr(aten, self.aten_name.format(self.dims) + "_backward")(
            g, x, *params, *map(Tensor.contiguous, indices)
        )


@dataclass
class _Sliding(_Pooling):
    kernel_size: Sequence[int]
    stride: Sequence[int]
    padding: Sequence[int]

    @classmethod
    def of(cls, named: Mapping[str, Any], dims: int) -> _Pooling:
        given = {**named, "stride": named["stride"] or named["kernel_size"]}
        fields = {name: given.get(name) for name in cls.__dataclass_fields__}
        for name in fields.keys() & {"kernel_size", "stride", "padding", "dilation"}:
            numbers = [given[name]] if isinstance(given[name], int) else list(given[name])
            if len(numbers) not in (1, dims):
                raise RuntimeError(f"triton_ops: {name} must be 1 or {dims} ints, but is {numbers}")
            fields[name] = numbers * (dims // len(numbers))
        return cls(**fields)  # type: ignore[arg-type]

    @property
    def dims(self) -> int:
        return len(self.kernel_size)

    def sides(self, sizes: Sequence[int]) -> list[Side]:
        params = vars(self)
        lists = {
            name: params.get(name, [1] * self.dims)
            for name in ("kernel_size", "dilation", "padding", "stride")
        }
        for name, numbers in lists.items():
            if len(numbers) != self.dims or self.dims not in (2, 3):
                raise RuntimeError(f"expected 2 or 3 ints in kernel_size and as many in {name}")
            if min(numbers) < (least := int(name != "padding")) or max(numbers) >= 2**31:
                raise RuntimeError(f"{name} should be at least {least} and below 2**31, but got {numbers}")
        if any(padding > taps // 2 for padding, taps in zip(self.padding, self.kernel_size)):
            raise RuntimeError(
                f"padding {self.padding} should be at most half of kernel_size {self.kernel_size}"
            )
        return list(map(functools.partial(Side.of, ceil_mode=params["ceil_mode"]), sizes, *lists.values()))

    def output_sizes(self, sizes: Sequence[int]) -> Sequence[int]:
        found = [side.windows for side in self.sides(sizes)]
        if any(known_true(size < 1) for size in found):
            raise RuntimeError(f"Given input size {list(sizes)}, the output size {found} is too small")
        return found


@dataclass
class Max(_Sliding):
    params, aten_name = f"{_SLIDING}, int[] dilation, bool ceil_mode", "max_pool{}d_with_indices"
    dilation: Sequence[int]
    ceil_mode: bool

    def values_in_aten(self, x: Tensor) -> Tensor:
        """Only this op takes quantized tensors."""
        return getattr(aten, f"max_pool{self.dims}d")(x, *vars(self).values())

    def map(self, sizes: Sequence[int], dtype: torch.dtype, transposed: bool) -> Map:
        return pooling.sliding_max(self.sides(sizes), transposed)


@dataclass
class Average(_Sliding):
    params = f"{_SLIDING}, bool ceil_mode, bool count_include_pad, int? divisor_override=None"
    aten_name = "avg_pool{}d"
    ceil_mode: bool
    count_include_pad: bool
    divisor_override: int | None = None

    def output_sizes(self, sizes: Sequence[int]) -> Sequence[int]:
        if self.divisor_override == 0:
            raise RuntimeError("divisor must be not zero")
        if self.dims == 3 and any(known_true(size < taps) for size, taps in zip(sizes, self.kernel_size)):
            raise RuntimeError(f"input image {list(sizes)} smaller than kernel size {self.kernel_size}")
        return super().output_sizes(sizes)

    def map(self, sizes: Sequence[int], dtype: torch.dtype, transposed: bool) -> Map:
        return pooling.sliding_mean(
            self.sides(sizes), transposed, self.count_include_pad, self.divisor_override
        )


@dataclass
class _Adaptive(_Pooling):
    params = "SymInt[] output_size"
    output_size: Sequence[int]

    @classmethod
    def of(cls, named: Mapping[str, Any], dims: int) -> _Pooling:
        sizes = named["output_size"] if "output_size" in named else _shape(named["grad_output"])[-dims:]
        if len(sizes) != dims:
            raise RuntimeError(f"triton_ops: output_size must have {dims} element(s), but is {list(sizes)}")
        return cls(list(sizes))

    @property
    def dims(self) -> int:
        return len(self.output_size)

    def output_sizes(self, sizes: Sequence[int]) -> Sequence[int]:
        if self.dims not in (2, 3) or any(known_true(size < 0) for size in self.output_size):
            raise RuntimeError(f"expected output_size to be 2 or 3 sizes, but got {list(self.output_size)}")
        return self.output_size

    def map(self, sizes: Sequence[int], dtype: torch.dtype, transposed: bool) -> Map:
        return pooling.adaptive(sizes, self.output_size, transposed, is_max=isinstance(self, AdaptiveMax))


class AdaptiveMax(_Adaptive):
    aten_name = "adaptive_max_pool{}d"

    def check_shape(self, shape: Sequence[int]) -> None:
        super().check_shape((1, *shape[1:]) if shape else shape)


class AdaptiveAverage(_Adaptive):
    aten_name = "_adaptive_avg_pool{}d"

    def check_shape(self, shape: Sequence[int]) -> None:
        free = len(shape) - 2 if self.dims == 2 else 1  # these may be empty
        super().check_shape([1 if dim < free else size for dim, size in enumerate(shape)])


def _shape(x: Any) -> Sequence[int]:
    """The gate has shapes in the places of tensors."""
    return x.shape if isinstance(x, Tensor) else x


def _from_aten(kind: type[_Pooling], dims: int, named: Named) -> Named | str:
    x, geometry = named["self"], kind.of(named, dims)
    if x.ndim == dims + 1 == 4 and kind is Max and x.stride(0) == 1 and x.shape[0] > 1:
        return "a single volume with its channels last"  # whose strides eager keeps
    return base.as_gradient(named | vars(geometry), dims, geometry.keeps_channels_last(x))


def _in_aten(kind: type[_Pooling], name: str, suffix: str = "", **fields: Any) -> list[Aten]:
    """Each goes by the public functions' names too. Those for one dim call the op for two."""
    return [
        Aten(
            kind.aten_name.format(dims) + suffix,
            functools.partial(_from_aten, kind, dims),
            aliases=(name, f"{name}{dims}d", *([f"{name}1d"] if dims == 2 else [])),
            **fields,
        )
        for dims in (2, 3)
    ]


def _geometry_in_gate(kind: type[_Pooling], named: Mapping[str, Any]) -> _Pooling:
    """aten's arguments may not tell how many dims are pooled. A wrong guess makes an invalid call."""
    lists = (named.get(name) for name in ("input_size", "kernel_size", "stride", "padding", "dilation"))
    longest = max((len(each) for each in lists if isinstance(each, list)), default=1)
    return kind.of(named, longest if longest > 1 else len(_shape(named["grad_output"])) - 2)


def _facts(kind: type[_Pooling], gate: Gate) -> dict[str, Any]:
    reshape = None if issubclass(kind, _Adaptive) else base.shrunk(functools.partial(_geometry_in_gate, kind))
    sizes = ("output_size", "input_size")
    return {
        "kind": kind,
        "autocast": None,
        "size_params": sizes,
        "gate": replace(gate, sizes=sizes, reshape=reshape),
    }


def _on_contiguous(function: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    """Eager's values from contiguous tensors, in the layout that it gives these.

    Some of its kernels take indices to be contiguous. And on CUDA in torch 2.11, the gradient of a padded
    average of channels-last images is wrong.
    """

    def call(keeps: Callable[[Tensor], bool]) -> Tensor:
        return function(
            *(x.contiguous() if isinstance(x, Tensor) and not keeps(x) else x for x in args), **kwargs
        )

    return torch.empty_like(call(Tensor.is_floating_point)).copy_(call(lambda _: False))


_MAXIMA = Gate(EXACT, WITH_TIES, gives_positions=True)
_SUMS = Gate(NOISY, accumulates=True, aten_has_gaps=True, around_eager=_on_contiguous)


def _register_average(name: str, kind: type[_Pooling]) -> OpFunction:
    forward, backward = f"_{name}", f"_{name}_backward"
    of_op, of_gradient = base.derivatives(
        kind, base.forward_of(forward, kind), base.backward_of(backward, kind)
    )
    shared = _facts(kind, _SUMS)
    reference, gradient = (
        functools.partial(base.in_aten, kind),
        functools.partial(base.gradient_in_aten, kind),
    )
    register(
        Gradient(
            schema=base.gradient_schema(backward, kind),
            aten=_in_aten(kind, name, "_backward"),
            reference=gradient,
            formula=base.widely(gradient),
            derivatives=of_gradient,
            **shared,
        )
    )
    return register(
        Windows(
            schema=f"{forward}(Tensor self, *, {kind.params}) -> Tensor",
            public_name=name,
            aten=_in_aten(kind, name),
            reference=reference,
            formula=base.widely(reference),
            derivatives=of_op,
            **shared,
        )
    )


def _at_maxima(kind: type[_Pooling], x: Tensor, saved: Saved) -> Tensor:
    indices, dims = saved["indices"], kind(**base.params_of(kind, saved)).dims
    return gather(x.flatten(-dims), -1, indices.flatten(-dims)).view(indices.shape)


def _true_indices(kind: type[_Pooling], like: Tensor, sampler: Sampler) -> Tensor:
    """For the gate: random ones would not lie in their windows."""
    geometry = kind(**base.params_of(kind, sampler.params))
    x = like.new_empty(()).expand(*like.shape[: -geometry.dims], *sampler.params["input_size"])
    return geometry.in_aten(sampler.uniform(x))[1]


def _register_max(name: str, kind: type[_Pooling]) -> OpFunction:
    backward = f"_{name}_backward"
    of_op, of_gradient = base.derivatives(
        kind, functools.partial(_at_maxima, kind), base.backward_of(backward, kind, "indices"), "indices"
    )
    reference, gradient = (
        functools.partial(base.in_aten, kind),
        functools.partial(base.gradient_in_aten, kind),
    )
    indices = Domain(functools.partial(_true_indices, kind), special_integers=lambda _: [])
    register(
        Gradient(
            schema=base.gradient_schema(backward, kind, "Tensor grad_output, Tensor indices"),
            aten=_in_aten(kind, name, "_backward"),
            reference=gradient,
            formula=base.widely(gradient),
            derivatives=of_gradient,
            **_facts(kind, replace(_SUMS, inputs={"indices": indices})),
        )
    )
    return register(
        Windows(
            schema=f"_{name}_with_indices(Tensor self, *, {kind.params}) -> (Tensor out, Tensor indices)",
            public_name=name,
            aten=_in_aten(kind, name),
            reference=reference,
            derivatives=of_op,
            **_facts(kind, _MAXIMA),
        )
    )


average = _register_average("avg_pool", Average)
adaptive_average = _register_average("adaptive_avg_pool", AdaptiveAverage)
maximum_with_indices = _register_max("max_pool", Max)
adaptive_maximum = _register_max("adaptive_max_pool", AdaptiveMax)
maximum = register(
    Windows(
        schema=f"_max_pool(Tensor self, *, {Max.params}) -> Tensor",
        public_name="max_pool",
        # The op below would also write indices, of up to four times the result's size.
        aten=[
            replace(each, name=each.name.removesuffix("_with_indices"), from_above=True)
            for each in _in_aten(Max, "max_pool")
        ],
        reference=lambda x, **params: Max(**params).values_in_aten(x),
        recorded_as=lambda x, *params: maximum_with_indices(x, **vars(Max(*params)))[0],
        **_facts(Max, _MAXIMA),
    )
)
