"""The ops behind `triton_ops.pointwise`: a user's function, and the one of its derivative."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import triton
from torch import Tensor

from triton_ops import _compat, dtypes
from triton_ops.iterator import Layout
from triton_ops.kernels.launch import Runner, Stages
from triton_ops.kernels.program import Program, triton_types
from triton_ops.library import Output, Outs, Values
from triton_ops.library.derivatives import Derivatives, Saved, Tensors, total
from triton_ops.library.op import Plan
from triton_ops.ops.pointwise.family import PointwiseOp
from triton_ops.ops.pointwise.promotion import Types

_NOTHING = Layout((0,), (1,))


@dataclass(eq=False, kw_only=True)
class CustomOp(PointwiseOp):
    """With a param `wanted`, the other outputs are left empty."""

    output_types: tuple[torch.dtype | None, ...]
    """None for the promoted type."""
    casts_to_out: bool = True
    fuses: bool = False

    def result_types(self, types: Types) -> Sequence[torch.dtype]:
        return [dtype or types.result for dtype in self.output_types]

    def _wanted(self, params: Mapping[str, Any]) -> list[int]:
        return [k for k, wanted in enumerate(params.get("wanted", [True] * len(self.outputs))) if wanted]

    def describe(self, values: Values, outs: Outs) -> tuple[Output, ...]:
        wanted = self._wanted(self.split(values)[1])
        outputs = enumerate(super().describe(values, outs))
        return tuple(output if k in wanted else output._replace(layout=_NOTHING) for k, output in outputs)

    def program(self, types: Types, params: Mapping[str, Any]) -> Program:
        count, results, wanted = (
            len(types.inputs),
            triton_types(self.result_types(types)),
            self._wanted(params),
        )
        step = self.step(range(count), types, params, coarse=False)._replace(returns=results)
        return Program((step,), tuple(count + k for k in wanted), tuple(results[k] for k in wanted))

    def plan(self, values: Values, targets: Sequence[Output]) -> Plan:
        wanted = self._wanted(self.split(values)[1])
        launch, feeds = super().plan(values, [targets[k] for k in wanted])
        picks = (*wanted, *range(len(targets), len(targets) + len(feeds)))
        return Plan(_Explained(((launch, picks),), (), launch.path, self.name), feeds)


@dataclass(frozen=True)
class _Explained(Stages):
    """Triton buries a mistake in the user's function under an error for each of our functions around it."""

    op: str

    def runner(self, device: torch.device) -> Runner:
        build = functools.partial(super().runner, device)
        return functools.partial(self._explaining, self._explaining(build))

    def _explaining(self, call: Callable[..., Any], *operands: Any) -> Any:
        try:
            return call(*operands)
        except triton.TritonError as error:
            causes: list[BaseException] = [error]
            while causes[-1].__cause__:
                causes.append(causes[-1].__cause__)
            located = [each for each in causes if isinstance(each, triton.CompilationError)]
            innermost = (located or causes)[-1]
            raise RuntimeError(f"triton_ops.pointwise: in {self.op}: {innermost}") from causes[-1]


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
        if _compat.transforms_active():  # vmap takes all outputs to have one shape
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


def as_tensors(operands: Values, to_floats: bool) -> Values:
    """Numbers become 0-dim tensors on the CPU, which promote as they did and reach kernels as numbers."""
    result = dtypes.result_type(operands)
    result = dtypes.floating(result) if to_floats else result
    for dtype in (dtypes.compute_type(result), result):
        stand_in = torch.empty((), dtype=dtype, device="meta")
        if dtypes.result_type([x if isinstance(x, Tensor) else stand_in for x in operands]) == result:
            break
    return tuple(
        x if isinstance(x, Tensor) else torch.scalar_tensor(x, dtype=dtype, device="cpu") for x in operands
    )
