"""gather and index_select, and scatter_add and index_add, which are their gradients."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from triton_ops import _compat, dtypes, ledger
from triton_ops.iterator import Layout
from triton_ops.kernels import indexing, pointwise_plan
from triton_ops.kernels.launch import Launch, Stages, Stream, has_half_atomics, pass_tensor, wrap
from triton_ops.kernels.numerics import double_bits
from triton_ops.kernels.program import copying
from triton_ops.kernels.states import accumulator
from triton_ops.library import Op, Output, Outs, Param, Values, register
from triton_ops.library.batching import batch_first_in_all
from triton_ops.library.caller import Caller, as_number
from triton_ops.library.checks import check_dtype, one_device, wrap_dim
from triton_ops.library.derivatives import PerOperand
from triton_ops.library.frame import Frame
from triton_ops.library.op import Plan, contiguous_layout, stream_of
from triton_ops.ops.autocast import promote
from triton_ops.ops.pointwise.arithmetic import mul

_DIM = Param("dim", "int", keyword_only=False)


def _sizes(x: Tensor) -> tuple[int, ...]:
    """As in eager, a 0-dim tensor counts as one of size 1."""
    return tuple(x.shape) or (1,)


def _with(sizes: Sequence[int], dim: int, size: int) -> tuple[int, ...]:
    return tuple(size if each == dim else own for each, own in enumerate(sizes))


def _check_within(index: Tensor, name: str, other: Tensor, but: int | None) -> None:
    if len(_sizes(index)) != len(_sizes(other)):
        raise RuntimeError(f"Index tensor must have the same number of dimensions as {name} tensor")
    for each, (size, limit) in enumerate(zip(_sizes(index), _sizes(other))):
        if each != but and _compat.known_true(size > limit):
            raise RuntimeError(
                f"Size does not match at dimension {each}: expected index {list(index.shape)} "
                f"to be no larger than {name} {list(other.shape)}"
            )


def _alpha_as(dtype: torch.dtype, alpha: Any) -> Any:
    """As eager converts it."""
    if not dtypes.is_integral(dtype):
        return alpha
    low, high = dtypes.number_range(dtype)
    if not low <= alpha <= high:
        raise RuntimeError(
            f"triton_ops.index_add: alpha={alpha} cannot be converted to {dtype} without overflow"
        )
    return int(bool(alpha) if dtype == torch.bool else alpha)


def _alpha_word(dtype: torch.dtype, alpha: Any) -> int:
    return double_bits(alpha) if dtype.is_floating_point else wrap(_alpha_as(dtype, alpha), 64)


@dataclass(eq=False, kw_only=True)
class _Indexing(Op):
    """The operands are the table, the index and, for a scatter, the source."""

    by_slices: bool
    """Whether the index is a vector that names whole slices."""
    action: indexing.Action
    dim_second: bool = True
    has_out: bool = True

    def declines(self, values: Values) -> str | None:
        varies = self.action == "add" and values[0].is_floating_point()
        return "deterministic algorithms" if varies and torch.are_deterministic_algorithms_enabled() else None

    def describe(self, values: Values, outs: Outs) -> tuple[Output, ...]:
        (table, index, *source), params = self.split(values)
        device = one_device({x.device for x in (table, index, *source, *outs)})
        dim, used = wrap_dim(params["dim"], table.ndim), not _compat.known_true(index.numel() == 0)
        if index.dtype not in (torch.int32, torch.int64) and (used or self.by_slices):
            raise RuntimeError(f"Expected dtype int32 or int64 for index, but got {index.dtype}")
        for name, x in (*zip(["the source"], source), *zip(["out"], outs)):
            check_dtype(name, x, table.dtype)

        shape = tuple(index.shape)
        if self.by_slices:
            if index.ndim > 1:
                raise IndexError(f"Index is supposed to be a vector, but has shape {list(index.shape)}")
            shape = _with(table.shape, dim, index.numel())
            if not table.ndim and index.numel() != 1:
                raise RuntimeError(f"Index to scalar can have only 1 value, got {index.numel()} value(s)")
            if source and (source[0].ndim != table.ndim or _compat.known_true(source[0].shape != shape)):
                raise RuntimeError(
                    f"expected the source to have shape {list(shape)}, not {list(source[0].shape)}"
                )
        elif used:
            _check_within(index, "input", table, but=dim)
            for x in source:
                _check_within(index, "source", x, but=None)
        if used and _compat.known_true(_sizes(table)[dim] == 0):
            raise RuntimeError(f"every index is out of bounds for dimension {dim} with size 0")
        return (Output(contiguous_layout(table.shape if source else shape), table.dtype, device),)

    def _index_encoder(self, dim: int, size: int) -> Callable[[Tensor], Any]:
        def checked(index: Tensor) -> Any:
            if (outside := index[(index < 0) | (index >= size)]).numel():
                error = IndexError if self.by_slices else RuntimeError
                raise error(
                    f"triton_ops.{self.name}: index {outside[0].item()} is out of bounds "
                    f"for dimension {dim} with size {size}"
                )
            return pass_tensor(index)

        return checked if _compat.INTERPRETING else pass_tensor

    def plan(self, values: Values, targets: Sequence[Output]) -> Plan:
        (first, index, *source), params = self.split(values)
        dim, target = wrap_dim(params["dim"], first.ndim), stream_of(targets[0], least_rank=1)
        table, places = stream_of(first, least_rank=1), stream_of(index, least_rank=1)
        if self.by_slices:
            rank = len(table.layout.shape)
            places = places._replace(
                layout=Layout(_with([1] * rank, dim, index.numel()), places.layout.strides * rank)
            )
        feeds: list[tuple[int, Callable[[Any], Any]]] = [(0, pass_tensor)]
        feeds += [(1, self._index_encoder(dim, table.layout.shape[dim]))]
        if not source:
            return Plan(indexing.plan("gather", target, table, places, dim), feeds)

        plain = stream_of(source[0], least_rank=1)
        if not self.by_slices:
            plain = plain._replace(layout=Layout(places.layout.shape, plain.layout.strides))
        feeds.append((2, pass_tensor))
        scale = None
        if "alpha" in params:
            scale = accumulator(target.dtype)
            feeds.append((4, functools.partial(_alpha_word, target.dtype)))
        return Plan(self._scatter(targets[0], table, places, plain, dim, scale), feeds)

    def _scatter(
        self,
        output: Output,
        start: Stream,
        index: Stream,
        source: Stream,
        dim: int,
        scale: torch.dtype | None,
    ) -> Stages:
        """The operands are the target, the start, the index, the source and any scale."""

        def copy(to: Stream, of: Stream) -> Launch:
            return pointwise_plan.plan(copying(to.dtype), [to, of])

        target = stream_of(output, least_rank=1)
        terms, size = math.prod(source.layout.shape), math.prod(target.layout.shape)
        # Narrow integers have no atomics. Halves have, but fp32 is worth its cost for more terms than places.
        native = terms <= size and has_half_atomics(target.dtype, output.device)
        widens = self.action == "add" and terms > 0 and target.dtype.itemsize < 4 and not native
        wide = accumulator(target.dtype)
        table = Stream(contiguous_layout(target.layout.shape), wide, wide, aligned=True) if widens else target
        place = 4 + bool(scale) if widens else 0
        steps: list[tuple[Launch, tuple[int, ...]]] = []
        if widens or not output.holds_first:
            steps.append((copy(table, start), (place, 1)))
        if terms:
            launch = indexing.plan(self.action, source, table, index, dim, scale)
            steps.append((launch, (3, place, 2, *[4] * bool(scale))))
        kind = steps[-1][0].path.partition(",")[0] if steps else "empty"
        if widens:
            steps.append((copy(target, table), (0, place)))
        bits = 64 if any("64" in launch.path for launch, _ in steps) else 32
        return Stages(tuple(steps), ((size, wide),) * widens, f"{kind}, {bits}-bit")

    def frame(self, values: Values) -> Frame:
        (table, *others), params = self.split(values)
        aligned = others[self.by_slices :]
        if any(x.ndim != table.ndim for x in aligned):
            return Frame()
        unequal = [k for k, size in enumerate(table.shape) if any(x.shape[k] != size for x in aligned)]
        return Frame(table.shape, [wrap_dim(params["dim"], table.ndim), *unequal], apart=[1] * self.by_slices)

    def batch(self, values: Values, samples: Values, batch_dims: Sequence[int | None]) -> Values:
        """In the form of `gather` or `scatter_add`."""
        operands, params = self.split(values)
        table, index, *source = (
            x if x.ndim > 1 else x[:, None] for x in batch_first_in_all(operands, batch_dims)
        )
        dim = wrap_dim(params["dim"], samples[0].ndim) + 1
        if self.by_slices:
            along = _with([len(index), *[1] * (table.ndim - 1)], dim, index.shape[1])
            index = index.reshape(along).expand(_with(table.shape, dim, index.shape[1]))
        if "alpha" in params:
            source = [mul(source[0], _alpha_as(table.dtype, params["alpha"])).to(table.dtype)]
        return (table, index, *source, dim)


def _register(name: str, action: indexing.Action, grads: Any, tangents: Any, **fields: Any) -> Caller:
    aten = getattr(torch, name.strip("_"))

    def in_atens_order(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        @functools.wraps(function)
        def call(self: Tensor, *operands: Tensor, dim: int, **rest: Any) -> Tensor:
            return function(self, dim, *operands, **rest)

        return call

    op = _Indexing(
        name=name,
        action=action,
        reference=in_atens_order(aten),
        in_place=in_atens_order(getattr(Tensor, f"{name}_")) if action == "add" else None,
        derivatives=PerOperand(grads, tangents),
        writable_operands=0 if action == "gather" else 1,
        **{"params": (_DIM,), "operands": ("self", "index"), **fields},
    )
    return register(op)


def zeros_of(like: Tensor, shape: Sequence[int]) -> Tensor:
    """They take no memory: a scatter starts by copying them."""
    return torch.zeros((), dtype=like.dtype, device=like.device).expand(shape)


def _gather_grad(g: Tensor, index: Tensor, shape: torch.Size, dim: int) -> Tensor:
    return scatter_add(zeros_of(g, shape), dim, index, g)


def _gathered(x: Tensor, index: Tensor, dim: int) -> Tensor:
    return gather(x, dim, index)


def _index_select_grad(g: Tensor, index: Tensor, shape: torch.Size, dim: int) -> Tensor:
    return index_add(zeros_of(g, shape), dim, index, g)


def _selected(x: Tensor, index: Tensor, dim: int) -> Tensor:
    return index_select(x, dim, index)


def _source_grad(g: Tensor, index: Tensor, dim: int, alpha: Any) -> Tensor:
    selected = index_select(g, dim, index)
    return selected if isinstance(alpha, int) and alpha == 1 else mul(selected, alpha)


def _source_tangent(t: Tensor, index: Tensor, shape: torch.Size, dim: int, alpha: Any) -> Tensor:
    return index_add(zeros_of(t, shape), dim, index, t, alpha=alpha)


def _cleared(g: Tensor, index: Tensor, dim: int) -> Tensor:
    return scatter_distinct(g, dim, index, zeros_of(g, index.shape))


def _placed(t: Tensor, index: Tensor, shape: torch.Size, dim: int) -> Tensor:
    return scatter_distinct(zeros_of(t, shape), dim, index, t)


_gather = _register("gather", "gather", (_gather_grad, None), (_gathered, None), by_slices=False)
_index_select = _register(
    "index_select",
    "gather",
    (_index_select_grad, None),
    (_selected, None),
    by_slices=True,
    batched_as=_gathered,
)
_scatter_add = _register(
    "scatter_add",
    "add",
    (lambda g: g, None, _gathered),
    (lambda t: t, None, _gather_grad),
    operands=("self", "index", "src"),
    by_slices=False,
    autocast=promote,
)
_index_add = _register(
    "index_add",
    "add",
    (lambda g: g, None, _source_grad),
    (lambda t: t, None, _source_tangent),
    operands=("self", "index", "source"),
    params=(_DIM, Param("alpha", "Scalar", 1)),
    by_slices=True,
    batched_as=lambda self, index, source, dim: scatter_add(self, dim, index, source),
)
_scatter = _register(
    "_scatter",
    "store",
    (_cleared, None, _gathered),
    (_cleared, None, _placed),
    operands=("self", "index", "src"),
    by_slices=False,
    has_out=False,
)


def scatter_distinct(input: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    """`torch.scatter` for indices that do not repeat, which needs no atomics."""
    return _scatter(input, index, src, dim=dim)


def gather(
    input: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False, out: Tensor | None = None
) -> Tensor:
    """The elements that `index` names along `dim`, as `torch.gather`."""
    if sparse_grad:
        ledger.count_fallback("gather", "a sparse gradient")
        return torch.gather(input, dim, index, sparse_grad=True, out=out)
    return _gather(input, index, dim=dim, out=out)


def index_select(input: Tensor, dim: int, index: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The slices that `index` names along `dim`, as `torch.index_select`."""
    return _index_select(input, index, dim=dim, out=out)


def scatter_add(input: Tensor, dim: int, index: Tensor, src: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`input` plus `src` at the elements that `index` names along `dim`, as `torch.scatter_add`."""
    return _scatter_add(input, index, src, dim=dim, out=out)


def scatter_add_(input: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    """`scatter_add`, written into `input`."""
    return _scatter_add.in_place(input, index, src, dim=dim)


def index_add(
    input: Tensor,
    dim: int,
    index: Tensor,
    source: Tensor,
    *,
    alpha: dtypes.Number = 1,
    out: Tensor | None = None,
) -> Tensor:
    """`input` plus ``alpha * source`` at the slices that `index` names along `dim`, as `torch.index_add`."""
    return _index_add(input, index, source, dim=dim, alpha=as_number("index_add", "alpha", alpha), out=out)


def index_add_(input: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: dtypes.Number = 1) -> Tensor:
    """`index_add`, written into `input`."""
    return _index_add.in_place(input, index, source, dim=dim, alpha=as_number("index_add_", "alpha", alpha))
