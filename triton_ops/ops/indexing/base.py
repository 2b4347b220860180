"""What the ops that take indices share: the check of those, their operands in a plan, and their gate."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from triton_ops._compat.compiler import known_true
from triton_ops._compat.device import assert_on_device
from triton_ops._compat.dispatcher import deterministic
from triton_ops.kernels.indexing import gather_scatter, scatter_plan
from triton_ops.kernels.indexing.addressing import Addressing
from triton_ops.kernels.indexing.scatter_problem import Reduce, Scatter
from triton_ops.kernels.indexing.steps import Operand, Steps
from triton_ops.library import Op, Output, Values
from triton_ops.library.checks import is_on_host
from triton_ops.library.gate import Domain, Sampler, Wrapper
from triton_ops.library.op import Checks, Schedule, spec_of
from triton_ops.runtime.launch import sm_count
from triton_ops.runtime.plan import Input

INDEX_TYPES = (torch.int32, torch.int64)


def zeros_of(like: Tensor, shape: Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
    """They take no memory: a scatter starts by copying them."""
    return torch.zeros((), dtype=dtype or like.dtype, device=like.device).expand(shape)


def can_read(x: Tensor) -> bool:
    """Whether a check looks at the elements before the call. Otherwise its kernel does."""
    return is_on_host(x)


def require(holds: Tensor, error: Callable[[], Exception], message: str) -> None:
    """Of all elements."""
    if not can_read(holds):
        assert_on_device(holds.all(), f"triton_ops: {message}")
    elif not holds.all():
        raise error()


class IndexedOp(Op):
    def bounds(self, values: Values) -> Sequence[tuple[int, int, int]]:
        """For each index among the values: its position, the dim of the table and that dim's size."""
        raise NotImplementedError

    def error_for(self, values: Values) -> type[Exception]:
        return IndexError

    def wraps(self) -> bool:
        return False

    def checks_elements(self, values: Values) -> bool:
        """No kernel runs on slices that are empty."""
        return self.strict and known_true(values[0].numel() == 0)

    def checks(self, values: Values) -> Checks:
        name, error, wraps = self.public_name or self.name, self.error_for(values), self.wraps()

        def check_for(dim: int, size: int) -> Callable[[Tensor], None]:
            def check(index: Tensor) -> None:
                most = min(size - 1, torch.iinfo(index.dtype).max)
                inside = (index >= (-1 - most if wraps else 0)) & (index <= most)
                about = f"is out of bounds for dimension {dim} with size {size}"
                require(
                    inside,
                    lambda: error(f"triton_ops.{name}: index {index[~inside][0].item()} {about}"),
                    "index out of bounds",
                )

            return check

        return [
            (at, check_for(dim, size))
            for at, dim, size in self.bounds(values)
            if not known_true(values[at].numel() == 0)
            and (can_read(values[at]) or self.checks_elements(values))
        ]


class Planning:
    """A call's values as the operands of its launches."""

    def __init__(self, values: Values, target: Output, least_rank: int = 0) -> None:
        self.values, self.steps, self._output = values, Steps(sm_count(target.device)), target
        self.target, self._least_rank = Operand(spec_of(target, least_rank), 0), least_rank

    def operand(self, at: int) -> Operand:
        """A number, or a 0-dim tensor on the host, is converted to the target's dtype."""
        x = self.values[at]
        if at == 0 and self._output.holds_first:
            return self.target
        if isinstance(x, Tensor) and x.device == self._output.device:
            return self.steps.given(spec_of(x, self._least_rank), Input(at))
        return self.steps.number(at, self.target.dtype)

    def gather(self, addressing: Addressing, table: Operand) -> Schedule:
        launch = gather_scatter.plan("gather", addressing, self.target, table)
        self.steps.run(launch, self.target, table, *addressing.indices)
        return Schedule(self.steps.stages(launch.path.strategy), self.steps.slots)

    def scatter(
        self, reduce: Reduce, addressing: Addressing, start: Operand, source: Operand, **options: Any
    ) -> Schedule:
        """Unless `repeatable` is among the options, it is so where deterministic algorithms are on."""
        varies = reduce == "store" or (reduce == "sum" and self.target.dtype.is_floating_point)
        options.setdefault("repeatable", varies and deterministic())
        scatter = Scatter(reduce, addressing, self.target, start, source, **options)
        return Schedule(scatter_plan.plan(self.steps, scatter), self.steps.slots)


def distinct_below(size: int, like: Tensor, dim: int, sampler: Sampler) -> Tensor:
    """Random indices that repeat along `dim` only if they must."""
    lines = torch.atleast_1d(like).movedim(dim, -1)
    turns = sampler.below(size, (*lines.shape[:-1], 1))
    places = (turns + torch.arange(lines.shape[-1], device=turns.device)) % size
    shuffled = sampler.uniform(turns.new_empty(size)).argsort()
    return shuffled[places].movedim(-1, dim).reshape(like.shape).to(like.dtype)


def indices_from(draw: Callable[[Tensor, Sampler], Tensor]) -> Domain:
    return Domain(draw, special_integers=lambda _: [])


@contextlib.contextmanager
def _deterministic() -> Iterator[None]:
    before = (
        deterministic(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
    )
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(before[0], warn_only=before[1])


def last_store_wins(repeats: Callable[..., bool]) -> Wrapper:
    """For the gate. Of two stores into one slot, only deterministic algorithms say which one wins."""

    def around(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with _deterministic() if repeats(*args, **kwargs) else contextlib.nullcontext():
            return function(*args, **kwargs)

    return around
