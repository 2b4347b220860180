"""Runs one call both ways, and raises AssertionError where ours is worse than eager's."""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from triton_ops import dtypes, flags, reporting
from triton_ops._compat.autograd import shares_storage, version_of
from triton_ops._compat.dispatcher import tree_map_only
from triton_ops.library.gate import EXACT
from triton_ops.ops.loss.base import LossOp
from triton_ops.ops.normalize.base import NormalizingOp
from triton_ops.ops.normalize.channels import ChannelOp
from triton_ops.ops.pointwise.base.op import PointwiseOp
from triton_ops.ops.pointwise.gradient.fused import FusedOp
from triton_ops.routing import api as routing
from triton_ops.runtime.executor import poisoning
from triton_ops.testing import compare
from triton_ops.testing.compare import Expected, Rule, tensors_in
from triton_ops.testing.conditioning import Nudge
from triton_ops.testing.layouts import Guarded, View, distinct_part, random_values
from triton_ops.testing.subjects import Subject, subject_of

Setting = Mapping[str, bool]

SETTINGS: Sequence[Setting] = (
    {"use_stride_compute_kernel": True, "force_int64_index": False},
    {"use_stride_compute_kernel": False, "force_int64_index": False},
    {"use_stride_compute_kernel": True, "force_int64_index": True},
)
_ENOUGH_SAMPLES = 16


class EagerError(RuntimeError):
    """The reference refuses the call, so there is nothing to compare with."""


class Trial:
    """A call with its inputs, which it leaves as they are: whatever is to be written is copied first."""

    def __init__(
        self, subject: Subject, args: Sequence[Any], kwargs: Mapping[str, Any], seed: int = 0
    ) -> None:
        self._subject, self._seed = subject, seed
        self._arguments = (tuple(args), dict(kwargs))
        self._inputs = tensors_in(self._arguments)
        self._written: set[int] = set()  # positions among the inputs
        self._returned: set[int] = set()  # of those that are written
        self._constants: set[int] = set()  # of those by which eager refuses to differentiate
        plain = type(subject.op) in (PointwiseOp, FusedOp)
        with _blaming_eager():
            self._find_writes()
            self._expected = Expected(
                self._safely(subject.eager), *self._for_reference(), subject.rule, plain
            )

    def _for_reference(self) -> tuple[Sequence[Any], Mapping[str, Any]]:
        """The float64 run must know of a `dtype` that `out` implies."""
        (args, kwargs), op = self._arguments, self._subject.op
        out = kwargs.get("out")
        implied = self._subject.rule.kind != "element" and op and "dtype" in op.argument_names
        if implied and isinstance(out, Tensor) and not kwargs.get("dtype") and out.dtype != args[0].dtype:
            return args, kwargs | {"dtype": out.dtype}
        return args, kwargs

    def _find_writes(self) -> None:
        copies = [Guarded.copy_of(x).tensor for x in self._inputs]
        before = list(map(version_of, copies))
        results = tensors_in(_call(self._subject.eager, self._arguments, copies))
        self._written = {  # aten's batch norm leaves the versions of its running statistics be
            k
            for k, (x, given) in enumerate(zip(copies, self._inputs))
            if version_of(x) != before[k] or not compare.are_same(distinct_part(x), distinct_part(given))
        }
        self._returned = {k for k in self._written if any(shares_storage(x, copies[k]) for x in results)}

    def _safely(
        self, function: Callable[..., Any], guards: list[Guarded] | None = None
    ) -> Callable[..., Any]:
        """`function` on copies of what it writes. Those that it does not return follow its result."""

        def call(*args: Any, **kwargs: Any) -> Any:
            tensors = tensors_in((args, kwargs))
            targets: list[Tensor] = []
            for position in sorted(self._written):
                original = tensors[position]
                if any(original is target for target in targets):
                    continue
                guarded = Guarded.copy_of(original)
                target = guarded.tensor.copy_(original) if original.requires_grad else guarded.tensor
                tensors = [target if x is original else x for x in tensors]
                targets.append(target)
                if guards is not None and target.numel():
                    guards.append(guarded)
            result = _call(function, (args, kwargs), tensors)
            unreturned = [x for x in targets if not any(x is each for each in tensors_in(result))]
            return (result, unreturned) if unreturned else result

        return call

    def check_values(self, setting: Setting, *, strides: bool = True, needs_kernel: bool = True) -> Any:
        """Returns our result."""
        guards: list[Guarded] = []
        before = [distinct_part(x).clone() for x in self._inputs]
        with _as_set(setting):
            calls = reporting.report().kernel_calls
            with torch.no_grad():
                result = _call(self._safely(self._subject.ours, guards), self._arguments, self._inputs)
            if needs_kernel and reporting.report().kernel_calls == calls:
                raise AssertionError("no kernel of triton_ops ran")
            ours, eager = tensors_in(result), self._expected.eager
            if len(ours) != len(eager) or not ours:
                raise AssertionError(f"it gives {len(ours)} tensor(s), and eager gives {len(eager)}")
            for position, mine in enumerate(ours):
                _require(
                    compare.metadata_mismatch(mine, eager[position], strides=False)
                    or self._values_mismatch(position, mine)
                    or (self._strides_mismatch(position, mine) if strides else None),
                    f"output {position}: " if len(ours) > 1 else "",
                )
            if any(map(operator.gt, map(self._is_an_input, ours), map(self._is_an_input, eager))):
                raise AssertionError("its result shares memory with an input, and eager's does not")
            if not all(map(Guarded.is_intact_around, guards)):
                raise AssertionError("it wrote outside the tensor that it was to write")
            if not all(map(compare.are_same, before, map(distinct_part, self._inputs))):
                raise AssertionError("it changed an input")
        return result

    def _values_mismatch(self, position: int, ours: Tensor) -> str | None:
        op = self._subject.op
        if position and op and op.gate.gives_statistics and not op.aten:
            return None  # eager has no such statistics: the gradient shows whether they are right
        return self._expected.values_mismatch(position, ours)

    def _is_an_input(self, result: Tensor) -> bool:
        return any(shares_storage(result, x) for x in self._inputs)

    def _strides_mismatch(self, position: int, ours: Tensor) -> str | None:
        op = self._subject.op
        given = any(self._inputs[k].numel() for k in self._returned)  # an empty `out` becomes a new output
        if flags.use_stride_compute_kernel or given or (op and not op.follows_strides):
            return compare.metadata_mismatch(ours, self._as_on_cuda[position])
        asked = self._arguments[1].get("memory_format")
        asked = torch.contiguous_format if asked in (None, torch.preserve_format) else asked
        if op and not (position and self._written) and not ours.is_contiguous(memory_format=asked):
            return f"strides are {ours.stride()}, which is not {asked}"
        return None

    @functools.cached_property
    def _as_on_cuda(self) -> list[Tensor]:
        """Results with the strides that eager gives them on CUDA, which we follow everywhere."""
        eager, op = self._expected.eager, self._subject.op
        if self._written or not eager[0].is_cpu or isinstance(op, ChannelOp):
            return eager
        if self._subject.rule.kind != "element" or isinstance(op, NormalizingOp):
            return [x.contiguous() for x in eager]
        if not isinstance(op, PointwiseOp) or op.gate.tolerance == EXACT:
            return eager
        # On the CPU eager casts mixed operands first, and follows the strides of those copies.
        common = dtypes.result_type(self._inputs) if eager[0].dtype == torch.bool else eager[0].dtype
        if all(x.dtype == common for x in self._inputs):
            return eager
        alike = [_ones_like(x, common) for x in self._inputs]
        results = tensors_in(_call(self._subject.eager, self._arguments, alike))
        return [x.to(like.dtype) for x, like in zip(results, eager)]

    @property
    def _gives_statistics(self) -> bool:
        return self._subject.op is not None and self._subject.op.gate.gives_statistics

    def _gradients(
        self, function: Callable[..., Any], cast: Callable[[Tensor], Tensor] = Tensor.detach, draw: int = 0
    ) -> list[Tensor]:
        """Of the float inputs, for a seeded gradient of the outputs. Empty if there is no derivative."""
        leaves = {
            id(x): cast(x.detach()).requires_grad_(x.is_floating_point() and k not in self._constants)
            for k, x in enumerate(self._inputs)
        }
        with torch.enable_grad():
            outputs = tensors_in(_call(function, self._arguments, [leaves[id(x)] for x in self._inputs]))
        pairs = [pair for pair in zip(outputs, self._expected.eager) if pair[0].requires_grad]
        if self._gives_statistics:
            pairs = pairs[:1]  # the statistics count as constants
        if not pairs:
            return []
        generator = torch.Generator(outputs[0].device).manual_seed(self._seed + 1 + draw)
        seeds = [random_values(x.shape, like.dtype, x.device, generator).to(x.dtype) for x, like in pairs]
        wanted = [x for x in leaves.values() if x.requires_grad]
        found = torch.autograd.grad([x for x, _ in pairs], wanted, seeds, allow_unused=True)
        return [torch.zeros_like(x) if each is None else each for each, x in zip(found, wanted)]

    def _is_constant(self, position: int) -> bool:
        """As running statistics are, and the weights of classes."""
        leaves = [
            x.detach().requires_grad_(k == position and x.is_floating_point())
            for k, x in enumerate(self._inputs)
        ]
        try:
            with torch.enable_grad():
                _call(self._safely(self._subject.eager), self._arguments, leaves)
        except RuntimeError as error:
            return "not differentiable with respect to" in str(error)
        return False

    @functools.cached_property
    def _eager_gradients(self) -> list[Tensor]:
        op, positional = self._subject.op, len(tensors_in(self._arguments[0]))
        has_out = any(k >= positional for k in self._returned)
        if op and (not (op.derivatives or op.composite) or has_out):
            return []  # eager has no derivative either, nor any for `out=`
        try:
            if not op or op.written or isinstance(op, LossOp):
                self._constants = set(filter(self._is_constant, range(len(self._inputs))))
            return self._gradients(self._safely(self._subject.eager))
        except RuntimeError as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
            if not op and not any(x in str(error) for x in ("not implemented", "automatic differentiation")):
                raise EagerError(f"eager's backward pass fails: {error}") from error
            return []

    def _exact_gradients(self, draw: int = 0) -> list[Tensor]:
        def widen(x: Tensor) -> Tensor:
            """Eager's formulas can overflow an integer operand."""
            is_operand = x.dtype in dtypes.INTEGERS and isinstance(self._subject.op, PointwiseOp)
            return x.double() if x.is_floating_point() or is_operand else x

        eager = self._safely(self._subject.eager)
        return self._gradients(lambda *args, **kwargs: compare.in_float64(eager, args, kwargs), widen, draw)

    @functools.cached_property
    def _first_exact_gradients(self) -> list[Tensor]:
        return self._exact_gradients()

    def _nudged_gradient(self, position: int, nudge: Nudge) -> Tensor:
        """What the backward pass reads is nudged: inputs and statistics, each by itself."""
        stored = {x.shape: x.dtype for x in self._expected.eager[1:]} if self._gives_statistics else {}
        with torch.autograd.graph.saved_tensors_hooks(
            lambda x: nudge(x, stored.get(x.shape, torch.float64)).to(x.dtype), lambda x: x
        ):
            return self._exact_gradients()[position]

    def _typical_gradient(self, position: int, exact: Tensor) -> float:
        """A sum of random terms may come out small. Other gradients of the outputs show its usual size."""
        more = [self._exact_gradients(draw)[position] for draw in range(1, _ENOUGH_SAMPLES // exact.numel())]
        return compare.typical_magnitude(torch.stack([exact, *more]) if more else exact)

    def check_gradients(self, setting: Setting) -> bool:
        """Whether eager has any to compare with."""
        if not (eager := self._eager_gradients):
            return False
        floats = [x.dtype for x in self._expected.eager if x.is_floating_point()]
        coarsest = max(self._subject.rule.precision, *floats, key=lambda dtype: torch.finfo(dtype).eps)
        rule = Rule(noisy=True, precision=coarsest)
        with _as_set(setting):
            ours = self._gradients(self._safely(self._subject.ours))
            if not ours:
                raise AssertionError("it records no gradient, and eager does")
            for k, (mine, theirs) in enumerate(zip(ours, eager)):
                exact = functools.partial(lambda k: self._first_exact_gradients[k], k)
                if theirs.isnan().any():  # if in float64 too, the derivative is not defined there
                    mine = mine.where(~(theirs.isnan() & exact().isnan()), theirs)
                typical = functools.partial(self._typical_gradient, k)
                nudged = (
                    functools.partial(self._nudged_gradient, k) if self._subject.rule.conditioned else None
                )
                problem = compare.value_mismatch(mine, theirs, exact, rule, typical, nudged)
                _require(problem, f"gradient of float tensor {k}: ")
        return True


def _ones_like(x: Tensor, dtype: torch.dtype) -> Tensor:
    ones = torch.ones_like(distinct_part(x), dtype=dtype)
    return Guarded(ones, View(tuple(x.shape), x.stride())).tensor


def _call(function: Callable[..., Any], arguments: Any, tensors: Sequence[Tensor]) -> Any:
    """With `tensors` in the places of those among the arguments."""
    given = iter(tensors)
    args, kwargs = tree_map_only(Tensor, lambda _: next(given), arguments)
    return function(*args, **kwargs)


def _require(problem: str | None, where: str) -> None:
    if problem:
        raise AssertionError(where + problem)


@contextlib.contextmanager
def _blaming_eager() -> Iterator[None]:
    try:
        with torch.no_grad():
            yield
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        raise EagerError(f"eager refuses the call: {type(error).__name__}: {error}") from error


@contextlib.contextmanager
def _as_set(setting: Setting) -> Iterator[None]:
    with flags.override(**setting, allow_fallback=False), poisoning():
        try:
            yield
        except (AssertionError, reporting.FallbackError) as error:
            state = ", ".join(f"{name}={getattr(flags, name)}" for name in SETTINGS[0])
            raise AssertionError(f"{error} (with {state})") from None


@contextlib.contextmanager
def in_plain_eager() -> Iterator[None]:
    """With routing on, we would compare our kernels with themselves."""
    with torch.inference_mode(False), routing.enabled(include=()):
        yield


def assert_matches_eager(
    op: Callable[..., Any],
    /,
    *args: Any,
    reference: Callable[..., Any] | None = None,
    check_strides: bool = True,
    check_gradients: bool = True,
    atol: float | Tensor | None = None,
    **kwargs: Any,
) -> None:
    """Raise AssertionError unless ``op(*args, **kwargs)`` is at least as right as eager.

    It checks shape, dtype, strides, values and gradients, with `use_stride_compute_kernel` on and off, and
    with 64-bit indexing. A fallback to aten fails. The arguments are left as they are.

    Args:
        op: One of our functions or registered ops, an aten op that we cover, or any function that calls ours.
        reference: The same in eager PyTorch. By default, `op` with aten's ops in the place of ours.
        atol: An absolute error to allow, in place of the allowance for several roundings.
    """
    __tracebackhide__ = True
    with in_plain_eager():
        subject = subject_of(op, args, kwargs, reference)
        if atol is not None:
            subject = replace(subject, rule=subject.rule._replace(noisy=False, atol=atol))
        args, kwargs = tree_map_only(Tensor, _as_normal, (args, kwargs))
        trial = Trial(subject, args, kwargs)
        for setting in SETTINGS:
            trial.check_values(setting, strides=check_strides, needs_kernel=not reference or bool(subject.op))
            if check_gradients:
                trial.check_gradients(setting)


def _as_normal(x: Tensor) -> Tensor:
    """Autograd takes no inference tensors."""
    if x.layout is not torch.strided or x.is_nested:
        raise AssertionError("no kernel covers a tensor that is not strided")
    return Guarded.copy_of(x).tensor if x.is_inference() else x
