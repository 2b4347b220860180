"""`triton_ops.pointwise`, which makes an op of a user's scalar function."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import torch
from torch import Tensor

from triton_ops._compat import language
from triton_ops.library.derivatives import Derivatives, Tensors
from triton_ops.library.overloads import as_tensors
from triton_ops.ops.custom.define import Defined, numbered, output_types, schema
from triton_ops.ops.custom.pointwise_op import CustomOp, Given, Missing, rule
from triton_ops.ops.custom.signature import (
    Definition,
    check_scalar_body,
    fingerprint,
    mistake,
    read,
    speaking_for,
)


@speaking_for("pointwise")
def pointwise(
    name: str,
    *,
    derivative: Callable[..., Any] | None = None,
    outputs: int | Sequence[torch.dtype | None] | None = None,
    promotion: Literal["default", "float"] = "default",
    reference: Callable[..., Any] | None = None,
) -> Callable[[Any], Callable[..., Any]]:
    """Register the decorated scalar `@triton.jit` function as an op, and give a function that calls it.

    name: "namespace::name", or just a name under `torch.ops.triton_ops_custom`.
    derivative: from a gradient for each output and then the inputs to a gradient for each input. A
        `@triton.jit` function runs as one kernel. Any other gets tensors, and can itself be differentiated.
    outputs: their number, if the source does not show it, or a dtype for each. None is the promoted type.
    promotion: with "float", integers become the default float type, as in `torch.sin`.
    reference: the same function in torch, for the calls that no kernel covers, such as those on the CPU.
    """
    named = Defined.named(name, "pointwise")
    if promotion not in ("default", "float"):
        raise mistake(f"promotion must be 'default' or 'float', not {promotion!r}", ValueError)
    for role, given in (("derivative", derivative), ("reference", reference)):
        if given is not None and not callable(given):
            raise mistake(f"the {role} must be a function, not {given!r}")

    @speaking_for("pointwise")
    def decorate(function: Any) -> Callable[..., Any]:
        definition, defined = read(function), replace(named)
        types = output_types(definition.name, check_scalar_body(definition), outputs)
        params = definition.as_params()
        derivatives, *backward = _derivatives(defined, definition, len(types), derivative)
        op = CustomOp(
            schema=_schema(defined.name, definition.inputs, params, len(types)),
            output_types=types,
            has_out=True,
            function=function,
            types=rule(to_floats=promotion == "float"),
            in_torch=reference,
            fingerprint=lambda: fingerprint(function, derivative, reference, types, promotion),
            derivatives=derivatives,
        )
        return defined.install(definition, [op, *backward], ["out"])

    return decorate


def _schema(name: str, operands: Sequence[str], *rest: Any) -> str:
    return schema(name, [f"Tensor {each}" for each in operands], *rest)


def _derivatives(
    defined: Defined, primal: Definition, outputs: int, derivative: Any
) -> tuple[Derivatives] | tuple[Derivatives, CustomOp]:
    """And the op that they call, if any."""
    name = defined.name
    if derivative is None:
        return (Missing(f"triton_ops.pointwise: {name} was defined without a `derivative`"),)
    count = len(primal.inputs)
    if not language.is_jit(derivative):

        @speaking_for("pointwise")
        def on_tensors(gradients: Tensors, inputs: Tensors, constants: Mapping[str, Any], _: Any) -> Tensors:
            defined.check_is_latest()
            results = derivative(*gradients, *inputs, **constants)
            results = results if isinstance(results, (tuple, list)) else (results,)
            if len(results) != count or not all(x is None or isinstance(x, Tensor) for x in results):
                raise mistake(f"the derivative of {name} must return {count} tensor(s), one for each input")
            return results

        return (Given(on_tensors, primal.constants, outputs),)

    returns = check_scalar_body(definition := read(derivative))
    moved = any(
        each in primal.inputs and place != outputs + primal.inputs.index(each)
        for place, each in enumerate(definition.inputs)
    )
    if (
        moved
        or len(definition.inputs) != outputs + count
        or not set(definition.constants) <= set(primal.constants)
    ):
        expected = ", ".join((*numbered("grad", outputs), *primal.inputs))
        raise mistake(
            f"the derivative {definition.name} must take a gradient for each output and then the inputs, "
            f"as in ({expected}), and no constexpr that {primal.name} lacks"
        )
    if returns not in (None, count):
        raise mistake(f"the derivative {definition.name} must return {count} value(s), one for each input")

    operands = (*numbered("grad_out", outputs), *primal.inputs)
    op = CustomOp(
        schema=_schema(f"{name}_backward", operands, primal.as_params(), count, "bool[] wanted"),
        output_types=(None,) * count,
        function=derivative,
        types=rule(to_floats=True, skipped=outputs),
        derivatives=Missing(
            f"triton_ops.pointwise: the derivative of {name} is a @triton.jit function, which has none. "
            "For higher orders, give a function of tensors, such as another op made by `pointwise`."
        ),
    )

    def in_one_kernel(
        gradients: Tensors, inputs: Tensors, constants: Mapping[str, Any], wanted: Any
    ) -> Tensors:
        defined.check_is_latest()
        return as_tensors(defined.backward(*gradients, *inputs, **constants, wanted=list(wanted)))

    return Given(in_one_kernel, (*primal.constants, "numbers"), outputs), op
