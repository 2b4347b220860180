"""amax, amin, argmax, argmin, max and min."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from triton_ops import dtypes
from triton_ops._compat.dispatcher import REDUCTION_DTYPE_ERROR
from triton_ops._compat.language import jit
from triton_ops.kernels.reduce import reducers
from triton_ops.library import Gate
from triton_ops.library.gate import REDUCTION, WITH_TIES
from triton_ops.library.writes import written
from triton_ops.ops.indexing.base import zeros_of
from triton_ops.ops.indexing.gather_scatter import gather, scatter_distinct
from triton_ops.ops.pointwise.arithmetic import mul
from triton_ops.ops.pointwise.base.declare import STEP, entry
from triton_ops.ops.pointwise.base.promotion import common_type
from triton_ops.ops.pointwise.clamp import maximum, minimum
from triton_ops.ops.pointwise.copy import to
from triton_ops.ops.pointwise.division import div
from triton_ops.ops.pointwise.where import where
from triton_ops.ops.reduce import sum as sums
from triton_ops.ops.reduce.base import DIMS, Dims, empty_dims, reduction, with_dims_kept
from triton_ops.ops.reduce.sum import sum_shares

__all__ = ["amax", "amin", "argmax", "argmin", "max", "min"]


def _aten_matches(self: Tensor, other: Tensor, nan_matches: bool, by_magnitude: bool) -> Tensor:
    equal = (self.abs() if by_magnitude else self) == other
    return equal | self.isnan() if nan_matches else equal


@entry(
    "_matches(Tensor self, Tensor other, *, bool nan_matches=False, bool by_magnitude=False) -> Tensor",
    reference=_aten_matches,
    types=lambda self, other, **_: common_type(self, other)._replace(result=torch.bool),
    gate=STEP,
)
@jit
def matches(
    x: tl.tensor, other: tl.tensor, nan_matches: tl.constexpr, by_magnitude: tl.constexpr
) -> tl.tensor:
    equal = (tl.abs(x) if by_magnitude else x) == other
    if nan_matches:
        equal |= x != x
    return equal


def split_among(weight: Tensor, count: Tensor) -> Tensor:
    """Divided in fp32: a half could not hold the count."""
    return to(div(to(weight, dtypes.compute_type(weight.dtype)), count), weight.dtype)


def _by_ties(weight: Tensor, self: Tensor, best: Tensor, dim: Dims) -> Tensor:
    ties = matches(self, best)
    return mul(ties, split_among(weight, sums.sum(ties, dim, True)))


def _amax_grad(g: Tensor, self: Tensor, out: Tensor, dim: Dims, keepdim: bool) -> Tensor:
    g, out = (with_dims_kept(x, self.ndim, dim, keepdim) for x in (g, out))
    return _by_ties(g, self, out, dim)


def _amax_tangent(t: Tensor, self: Tensor, out: Tensor, dim: Dims, keepdim: bool) -> Tensor:
    wide = to(t, dtypes.compute_type(t.dtype))
    return sum_shares(_by_ties(wide, self, with_dims_kept(out, self.ndim, dim, keepdim), dim), dim, keepdim)


def _max_grad(g: Tensor, self: Tensor, out: Tensor) -> Tensor:
    """Unlike `amax`, eager's `max` counts NaN as a tie, and keeps an infinite gradient from the others."""
    ties = matches(self, out, nan_matches=True)
    return where(ties, split_among(g, sums.sum(ties)), 0)


def _max_tangent(t: Tensor, self: Tensor, out: Tensor) -> Tensor:
    return sum_shares(_max_grad(to(t, dtypes.compute_type(t.dtype)), self, out), None, False)


def _chosen_grad(g: Tensor, indices: Tensor, shape: torch.Size, dim: int, keepdim: bool) -> Tensor:
    g, indices = (with_dims_kept(x, len(shape), dim, keepdim) for x in (g, indices))
    return scatter_distinct(zeros_of(g, shape), dim, indices, g)


def _chosen_tangent(t: Tensor, indices: Tensor, dim: int, keepdim: bool) -> Tensor:
    return gather(t, dim, with_dims_kept(indices, t.ndim, dim, keepdim)).view(indices.shape)


def _same_type(
    self: Tensor, dim: Dims = None, error: type[Exception] = RuntimeError, **_: Any
) -> torch.dtype:
    if empty := empty_dims(self, dim):
        if dim in (None, [], ()):
            raise error("Expected reduction dim to be specified for input.numel() == 0.")
        raise IndexError(f"Expected reduction dim {empty[0]} to have non-zero size.")
    return self.dtype


def _index_type(self: Tensor, dim: int | None, **_: Any) -> torch.dtype:
    if _same_type(self, dim, IndexError) == torch.bool:
        raise REDUCTION_DTYPE_ERROR("does not support bool input")
    return torch.int64


def _aten_index(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def reference(self: Tensor, dim: int | None = None, keepdim: bool = False, **out: Tensor) -> Tensor:
        if dim is not None or out:
            return function(self, dim, keepdim, **out)
        # Over several dims, Inductor 2.11 counts in the order of the memory.
        return with_dims_kept(function(self.flatten(), 0), self.ndim, None, not keepdim)

    return reference


class _Extremum:
    """The four ops of one direction."""

    def __init__(self, name: str, *, largest: bool) -> None:
        def value(self: Tensor, result: torch.dtype, **_: Any) -> reducers.Reducer:
            return reducers.extremum(self.dtype, largest=largest)

        def first(with_value: bool) -> Callable[..., reducers.Reducer]:
            return lambda self, *_, **__: reducers.first_extremum(
                self.dtype, largest=largest, with_value=with_value
            )

        self.name, self._of_two = name, maximum if largest else minimum

        def of_two(args: Sequence[Any], kwargs: Mapping[str, Any]) -> str | None:
            return f"{name}imum" if isinstance(args[1] if args[1:] else kwargs.get("other"), Tensor) else None

        self.over_dims = reduction(
            f"a{name}(Tensor self, {DIMS}) -> Tensor",
            value,
            aten=[f"a{name}"],
            autocast=None,
            gate=Gate(REDUCTION),
            reference=getattr(torch, f"a{name}"),
            result_type=_same_type,
            grad=_amax_grad,
            tangent=_amax_tangent,
        )
        self.index = reduction(
            f"arg{name}(Tensor self, int? dim=None, bool keepdim=False) -> Tensor",
            first(with_value=False),
            aten=[f"arg{name}"],
            autocast=None,
            gate=Gate(REDUCTION, WITH_TIES, gives_positions=True),
            reference=_aten_index(getattr(torch, f"arg{name}")),
            result_type=_index_type,
        )
        self._whole = reduction(
            f"{name}(Tensor self) -> Tensor",
            value,
            aten=[name],
            autocast=None,
            gate=Gate(REDUCTION, WITH_TIES, stands_for=of_two),
            differences="With two tensors they run `maximum` and `minimum`.",
            reference=lambda self, out=None: written(getattr(torch, name)(self), out),
            result_type=_same_type,
            accepts_out=torch.can_cast,
            batched_as=lambda x, dim: self.over_dims(x, dim=dim),
            grad=_max_grad,
            tangent=_max_tangent,
        )
        self._along = reduction(
            f"{name}.dim(Tensor self, int dim, bool keepdim=False) -> (Tensor values, Tensor indices)",
            first(with_value=True),
            aten=[name],
            autocast=None,
            gate=Gate(REDUCTION, WITH_TIES),
            reference=getattr(torch, name),
            out_overload=f"dim_{name}",
            result_type=_same_type,
            grad=_chosen_grad,
            tangent=_chosen_tangent,
        )

    def __call__(
        self, input: Tensor, second: Any, keepdim: bool | None, dim: Any, other: Any, out: Any
    ) -> Any:
        """As in torch, a tensor in second place is `other`, unless `keepdim` shows that it is a dim."""
        if [second is None, dim is None, other is None].count(False) > 1:
            raise TypeError(f"triton_ops.{self.name}: takes either one dim or one other tensor")
        if isinstance(second, Tensor) and keepdim is None:
            other = second
        elif second is not None:
            dim = second
        if dim is not None:
            result = self._along(input, dim=dim, keepdim=bool(keepdim), out=out)
            return getattr(torch.return_types, self.name)(result)
        if keepdim is not None:
            raise TypeError(f"triton_ops.{self.name}: keepdim needs a dim")
        if other is not None:
            return self._of_two(input, other, out=out)
        return self._whole(input, out=out)


_max = _Extremum("max", largest=True)
_min = _Extremum("min", largest=False)


def amax(input: Tensor, dim: Dims = None, keepdim: bool = False, *, out: Tensor | None = None) -> Tensor:
    """The largest element over `dim`, or over all dims, as `torch.amax`."""
    return _max.over_dims(input, dim=dim, keepdim=keepdim, out=out)


def amin(input: Tensor, dim: Dims = None, keepdim: bool = False, *, out: Tensor | None = None) -> Tensor:
    """The smallest element over `dim`, or over all dims, as `torch.amin`."""
    return _min.over_dims(input, dim=dim, keepdim=keepdim, out=out)


def argmax(
    input: Tensor, dim: int | None = None, keepdim: bool = False, *, out: Tensor | None = None
) -> Tensor:
    """The index of the first largest element along `dim`, or in the flattened tensor, as `torch.argmax`."""
    return _max.index(input, dim=dim, keepdim=keepdim, out=out)


def argmin(
    input: Tensor, dim: int | None = None, keepdim: bool = False, *, out: Tensor | None = None
) -> Tensor:
    """The index of the first smallest element along `dim`, or in the flattened tensor, as `torch.argmin`."""
    return _min.index(input, dim=dim, keepdim=keepdim, out=out)


def max(
    input: Tensor,
    dim_or_other: int | Tensor | None = None,
    keepdim: bool | None = None,
    *,
    dim: int | None = None,
    other: Tensor | None = None,
    out: Any = None,
) -> Any:
    """As `torch.max`: the largest element, or with `dim` the largest along it and their indices."""
    return _max(input, dim_or_other, keepdim, dim, other, out)


def min(
    input: Tensor,
    dim_or_other: int | Tensor | None = None,
    keepdim: bool | None = None,
    *,
    dim: int | None = None,
    other: Tensor | None = None,
    out: Any = None,
) -> Any:
    """As `torch.min`: the smallest element, or with `dim` the smallest along it and their indices."""
    return _min(input, dim_or_other, keepdim, dim, other, out)
