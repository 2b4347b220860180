"""The ops behind `triton_ops.pointwise`: a user's function, and the one of its derivative."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from triton_ops import dtypes, flags
from triton_ops._compat import language
from triton_ops._compat.autograd import transforms_active
from triton_ops.kernels.pointwise.expression import Expression, triton_types
from triton_ops.library import Aten, Gate, Output, Outs, Values
from triton_ops.library.derivatives import Derivatives, Saved, Tensors, total
from triton_ops.library.op import NOTHING, ON_THE_CPU, Schedule, common_shape, contiguous_layout, layout_of
from triton_ops.library.overloads import as_result, as_tensors
from triton_ops.library.writes import written
from triton_ops.ops.pointwise.base.declare import STEP
from triton_ops.ops.pointwise.base.op import PointwiseOp
from triton_ops.ops.pointwise.base.promotion import Rule, Types
from triton_ops.runtime.launch import Stages

_A_NUMBER = {torch.bool: True, torch.int64: 1, torch.float64: 1.0, torch.complex128: 1j}


def rule(to_floats: bool, skipped: int = 0) -> Rule:
    """The param `numbers` lists the inputs that stand for Python numbers. They follow `skipped` gradients."""

    def types(*operands: Tensor, numbers: Sequence[int], **_: Any) -> Types:
        ranked: list[Any] = list(operands)
        for position in numbers:
            ranked[skipped + position] = _A_NUMBER.get(operands[skipped + position].dtype, 0)
        result = dtypes.result_type(ranked)
        result = dtypes.floating(result) if to_floats else result
        compute = dtypes.compute_type(result)
        return Types(result, tuple(torch.bool if x.dtype == torch.bool else compute for x in operands))

    return types


def as_operand(number: Any) -> Tensor:
    """A 0-dim tensor on the CPU reaches the kernels as a number does."""
    dtype = torch.complex128 if isinstance(number, complex) else dtypes.dtype_of(number)
    dtype = torch.float64 if dtype.is_floating_point else dtype
    return torch.scalar_tensor(number, dtype=dtype, device="cpu")


@dataclass(eq=False, kw_only=True)
class CustomOp(PointwiseOp):
    """With a param `wanted`, the other outputs are left empty."""

    output_types: tuple[torch.dtype | None, ...]
    """None for the promoted type."""
    in_torch: Callable[..., Any] | None = None
    """The user's reference."""
    aten: Sequence[Aten | str] = ()
    autocast: None = None
    gate: Gate = STEP
    casts_to_out: bool = True
    decompose_when_compiled: bool = False

    def __post_init__(self) -> None:
        self.reference = self._by_reference
        super().__post_init__()
        self.formula = None

    def _by_reference(
        self, *inputs: Tensor, numbers: Sequence[int], out: Any = None, **constants: Any
    ) -> Any:
        if self.in_torch is None:
            found = ", ".join(f"{x.dtype} on {x.device}" for x in inputs)
            raise NotImplementedError(
                f"triton_ops.pointwise: {self.name} has no kernel for ({found}) and no `reference`. "
                "The kernels take strided tensors on a GPU, or on the CPU under TRITON_INTERPRET=1."
            )
        results = as_tensors(self.in_torch(*inputs, **constants))
        if len(results) != len(self.outputs):
            raise TypeError(
                f"triton_ops.pointwise: the reference of {self.name} must return a tensor for each output"
            )
        shape, types = common_shape(inputs), self.result_types(self.types(*inputs, numbers=numbers))
        copies = [x.expand(shape).to(dtype, copy=True) for x, dtype in zip(results, types)]
        return as_result(copies if out is None else list(map(written, copies, as_tensors(out))))

    def unsupported(self, values: Values, outs: Outs) -> str | None:
        """On the CPU, too, the reference then gives the derivatives."""
        if not language.INTERPRETING and all(x.is_cpu for x in values[: len(self.operands)] + outs):
            return ON_THE_CPU
        return super().unsupported(values, outs)

    def computes_in(self, *operands: Any, **params: Any) -> Types:
        """Users write their function for the compute type."""
        return self.types(*operands, **params)

    def result_types(self, types: Types) -> Sequence[torch.dtype]:
        return [dtype or types.result for dtype in self.output_types]

    def _wanted(self, params: Mapping[str, Any]) -> list[int]:
        return [k for k, wanted in enumerate(params.get("wanted", [True] * len(self.outputs))) if wanted]

    def _only_wanted(self, outputs: Iterable[Output], values: Values) -> tuple[Output, ...]:
        wanted = self._wanted(self.split(values)[1])
        return tuple(each if k in wanted else each._replace(layout=NOTHING) for k, each in enumerate(outputs))

    def meta_unbacked(self, values: Values) -> tuple[Output, ...]:
        operands, params = self.split(values)
        like = functools.reduce(torch.logical_or, operands, operands[0])
        layout = layout_of(like) if flags.use_stride_compute_kernel else contiguous_layout(like.shape)
        types = self.result_types(self.types(*operands, **params))
        return self._only_wanted((Output(layout, dtype, like.device) for dtype in types), values)

    def meta(self, values: Values, outs: Outs) -> tuple[Output, ...]:
        return self._only_wanted(super().meta(values, outs), values)

    def expression(self, types: Types, params: Mapping[str, Any]) -> Expression:
        count, results, wanted = (
            len(types.inputs),
            triton_types(self.result_types(types)),
            self._wanted(params),
        )
        step = self.step(range(count), types, params, half_result=False)._replace(returns=results)
        return Expression((step,), tuple(count + k for k in wanted), tuple(results[k] for k in wanted))

    def plan(self, values: Values, targets: Sequence[Output]) -> Schedule:
        wanted = self._wanted(self.split(values)[1])
        launch, slots = super().plan(values, [targets[k] for k in wanted])
        picks = (*wanted, *range(len(targets), len(targets) + len(slots)))
        return Schedule(Stages(((launch, picks),), (), launch.path), slots)


@dataclass
class Missing(Derivatives):
    """Without it, a gradient would silently leave the op out."""

    message: str

    def needs(self, operand: int, forward: bool) -> Sequence[str]:
        return ()

    def backward(self, gradients: Tensors, saved: Saved, wanted: Sequence[bool]) -> Tensors:
        raise NotImplementedError(self.message)

    def jvp(self, tangents: Tensors, saved: Saved) -> Tensors:
        raise NotImplementedError(self.message)


@dataclass
class Given(Derivatives):
    """From one function for all gradients. The Jacobians are diagonal, so it serves forward mode too."""

    function: Callable[[Sequence[Tensor], Sequence[Tensor], Mapping[str, Any], Sequence[bool]], Tensors]
    """Of the outputs' gradients, the inputs, the constants, and which gradients are wanted."""
    constants: tuple[str, ...]
    outputs: int

    def needs(self, operand: int, forward: bool) -> Sequence[str]:
        return "operands", *self.constants

    def backward(self, gradients: Tensors, saved: Saved, wanted: Sequence[bool]) -> Tensors:
        like = next(g for g in gradients if g is not None)
        given = [like.new_zeros(()).expand(like.shape) if g is None else g for g in gradients]
        if transforms_active():  # vmap takes all outputs to have one shape
            wanted = [True] * len(wanted)
        return self.function(given, saved["operands"], {name: saved[name] for name in self.constants}, wanted)

    def jvp(self, tangents: Tensors, saved: Saved) -> Tensors:
        def share(output: int, operand: int, tangent: Tensor) -> Tensor | None:
            gradients = [tangent if k == output else None for k in range(self.outputs)]
            return self.backward(gradients, saved, [i == operand for i in range(len(tangents))])[operand]

        results = []
        for output in range(self.outputs):
            shares = [share(output, operand, t) for operand, t in enumerate(tangents) if t is not None]
            results.append(total([each for each in shares if each is not None]))
        return results
