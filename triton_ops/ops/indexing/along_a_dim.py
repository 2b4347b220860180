"""The ops whose one index names positions along a dim: of single elements, or of whole slices."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from triton_ops import dtypes
from triton_ops._compat.compiler import known_true
from triton_ops._compat.dispatcher import deterministic
from triton_ops.iterator import with_size
from triton_ops.kernels.indexing.addressing import Addressing
from triton_ops.kernels.indexing.scatter_problem import Reduce
from triton_ops.library import Output, Outs, Values, register
from triton_ops.library.checks import check_dtype, one_device, wrap_dim
from triton_ops.library.derivatives import Derivatives
from triton_ops.library.dtensor.rule import ShardingRule
from triton_ops.library.function import OpFunction
from triton_ops.library.op import Checks, Schedule, contiguous_layout
from triton_ops.library.schema import parse
from triton_ops.library.vmap import batch_first_in_all
from triton_ops.ops.indexing import formulas
from triton_ops.ops.indexing.base import INDEX_TYPES, IndexedOp, Planning
from triton_ops.ops.layout.pad import pad
from triton_ops.ops.pointwise.base.checks import number_check
from triton_ops.ops.pointwise.base.promotion import range_of

_LEAST_ADDED = 1 << 16


def sizes_of(x: Tensor) -> tuple[int, ...]:
    """As in eager, a 0-dim tensor counts as one of size 1."""
    return tuple(x.shape) or (1,)


def _check_within(index: Tensor, name: str, other: Tensor, but: int | None) -> None:
    if len(sizes_of(index)) != len(sizes_of(other)):
        raise RuntimeError(f"Index tensor must have the same number of dimensions as {name} tensor")
    for each, (size, limit) in enumerate(zip(sizes_of(index), sizes_of(other))):
        if each != but and known_true(size > limit):
            raise RuntimeError(
                f"Size does not match at dimension {each}: expected index {list(index.shape)} "
                f"to be no larger than {name} {list(other.shape)}"
            )


class _OutOfBounds(IndexError, RuntimeError):
    """For the slices of a matrix, eager raises either, by the path that it takes."""


@dataclass(eq=False, kw_only=True)
class AlongADim(IndexedOp):
    """The operands are the table, the index and, for a scatter, the source. `dim` is the first param."""

    by_slices: bool = False
    """Whether the index is a vector that names whole slices."""
    reduce: Reduce | None
    """None for a gather."""
    is_distinct: bool = False
    """Whether the caller knows that no index repeats."""
    has_out: bool = True

    def _dim(self, values: Values) -> int:
        return wrap_dim(values[len(self.operands)], values[0].ndim)

    def prefers_aten(self, values: Values) -> str | None:
        alpha = self.split(values)[1].get("alpha")
        is_beyond = dtypes.kind_of_number(alpha) == torch.float64 and values[0].dtype != torch.float64
        return "an alpha outside the normal range of fp32" if is_beyond else None

    def loses_to_eager(self, values: Values) -> bool:
        """A few floats do not repay our second launch. Either sum is in an order by chance."""
        terms = values[2 if self.by_slices else 1]
        return (
            self.reduction(values) == "sum"
            and terms.numel() < _LEAST_ADDED
            and self.eager_is_as_good(values[0])
        )

    @staticmethod
    def eager_is_as_good(table: Tensor) -> bool:
        """aten rounds halves at each term. A fixed order, where it is asked for, is left to our sort."""
        return table.dtype in (torch.float32, torch.float64) and not deterministic()

    def reduction(self, values: Values) -> Any:
        return self.reduce

    def meta(self, values: Values, outs: Outs) -> tuple[Output, ...]:
        table, index, *source = (x for x in self.split(values)[0] if isinstance(x, Tensor))
        device = one_device({x.device for x in (table, index, *source, *outs)})
        dim, used = self._dim(values), not known_true(index.numel() == 0)
        if index.dtype not in INDEX_TYPES and (used or self.by_slices):
            raise RuntimeError(f"Expected dtype int32 or int64 for index, but got {index.dtype}")
        for name, x in (*zip(["the source"], source), *zip(["out"], outs)):
            check_dtype(name, x, table.dtype)

        shape = tuple(index.shape)
        if self.by_slices:
            if index.ndim > 1:
                raise IndexError(f"Index is supposed to be a vector, but has shape {list(index.shape)}")
            shape = with_size(table.shape, dim, index.numel())
            if not table.ndim and index.numel() != 1:
                raise RuntimeError(f"Index to scalar can have only 1 value, got {index.numel()} value(s)")
            if source and (source[0].ndim != table.ndim or known_true(source[0].shape != shape)):
                raise RuntimeError(
                    f"expected the source to have shape {list(shape)}, not {list(source[0].shape)}"
                )
        elif used:
            _check_within(index, "input", table, but=dim)
            for x in source:
                _check_within(index, "source", x, but=None)
        if used and known_true(sizes_of(table)[dim] == 0):
            raise self.error_for(values)(f"every index is out of bounds for dimension {dim} with size 0")
        return (Output(contiguous_layout(table.shape if self.reduce else shape), table.dtype, device),)

    def bounds(self, values: Values) -> Sequence[tuple[int, int, int]]:
        return [(1, dim := self._dim(values), sizes_of(values[0])[dim])]

    def error_for(self, values: Values) -> type[Exception]:
        table = values[0]
        if not self.by_slices or (table.ndim > 1 and known_true(table.numel() == 0)):
            return RuntimeError
        return _OutOfBounds if table.ndim > 1 else IndexError

    def checks_elements(self, values: Values) -> bool:
        return self.by_slices and super().checks_elements(values)

    def checks(self, values: Values) -> Checks:
        dtype, names = values[0].dtype, self.argument_names
        numbers = [at for at, name in enumerate(names) if name in ("src", "alpha")]
        return [
            *super().checks(values),
            *(
                (at, number_check(f"{self.public_name or 'index_add'}: {names[at]}", dtype, range_of(dtype)))
                for at in numbers
                if not isinstance(values[at], Tensor)
            ),
        ]

    def plan(self, values: Values, targets: Sequence[Output]) -> Schedule:
        planning, dim = Planning(values, targets[0], least_rank=1), self._dim(values)
        table, index = planning.operand(0), planning.operand(1)
        shape, rank = index.shape, len(table.shape)
        if self.by_slices:
            shape = with_size(table.shape, dim, shape[0])
            index = index.viewed(
                with_size([1] * rank, dim, shape[dim]), with_size([0] * rank, dim, index.strides[0])
            )
        addressing = Addressing(shape, tuple(None if d == dim else d for d in range(rank)), (dim,), (index,))
        if not self.reduce:
            return planning.gather(addressing, table)
        source = planning.operand(2)
        source = source if source.spec.is_number else source.viewed(shape, source.strides)
        options: dict[str, Any] = {"repeatable": False} if self.is_distinct else {}
        params = self.split(values)[1]
        if "alpha" in params:
            options["alpha"] = planning.operand(self.argument_names.index("alpha"))
        include_self = params.get("include_self", True)
        return planning.scatter(
            self.reduction(values), addressing, table, source, include_self=include_self, **options
        )

    def sharding_rule(self, values: Values) -> ShardingRule:
        table, *others = (x for x in self.split(values)[0] if isinstance(x, Tensor))
        aligned = others[1:] if self.by_slices else others
        if any(x.ndim != table.ndim for x in aligned):
            return ShardingRule()
        unequal = [k for k, size in enumerate(table.shape) if any(x.shape[k] != size for x in aligned)]
        return ShardingRule(table.shape, [self._dim(values), *unequal], apart=[1] if self.by_slices else [])

    def vmap_rule(self, values: Values, samples: Values, batch_dims: Sequence[int | None]) -> Values:
        """An op that is `by_slices` gets them in the form of `gather` or `scatter_add`."""
        operands = self.split(values)[0]
        table, index, *source = (
            x[:, None] if isinstance(x, Tensor) and x.ndim == 1 else x
            for x in batch_first_in_all(operands, batch_dims)
        )
        dim = self._dim(samples) + 1
        if self.by_slices:
            along = with_size([len(index), *[1] * (table.ndim - 1)], dim, index.shape[1])
            index = index.reshape(along).expand(with_size(table.shape, dim, index.shape[1]))
        return (table, index, *source, dim, *values[len(operands) + 1 :])


def in_atens_order(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @functools.wraps(function)
    def call(self: Tensor, *operands: Tensor, dim: int, **rest: Any) -> Tensor:
        return function(self, dim, *operands, **rest)

    return call


def declare(
    schema: str,
    reduce: Reduce | None,
    derivatives: Derivatives,
    kind: type[AlongADim] = AlongADim,
    **fields: Any,
) -> OpFunction:
    """Without a `reference`, it is torch's op of that name."""
    name, defaults = parse(schema).name, dict[str, Any](autocast=None)
    if "reference" not in fields:
        defaults["reference"] = in_atens_order(getattr(torch, name.strip("_")))
    if reduce and name[0] != "_":
        defaults["in_place"] = in_atens_order(getattr(Tensor, f"{name}_"))
    if in_place := fields.get("formula_in_place"):
        defaults["formula"] = formulas.on_a_copy(in_place)
    writable = int(bool(reduce))
    return register(
        kind(
            schema=schema,
            reduce=reduce,
            derivatives=derivatives,
            writable_operands=writable,
            **defaults | fields,
        )
    )


def padded_to(part: Tensor, shape: torch.Size) -> Tensor:
    """For a source's gradient. It may be larger than the index, and the rest of it has no effect."""
    if part.ndim == len(shape) and all(known_true(a == b) for a, b in zip(part.shape, shape)):
        return part
    if known_true(part.numel() == 0):
        return part.new_zeros(shape)
    if not (part.ndim and shape):
        part = part.reshape([1] * len(shape))
    return pad(part, [width for a, b in zip(part.shape[::-1], shape[::-1]) for width in (0, b - a)])
