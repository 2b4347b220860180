"""`triton_ops.pointwise`, which makes an op of a user's scalar function."""

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from triton_ops import dtypes
from triton_ops._compat import language
from triton_ops.library import register
from triton_ops.library.derivatives import Derivatives, Tensors
from triton_ops.library.function import OpFunction, as_number
from triton_ops.ops.pointwise.base.declare import published
from triton_ops.ops.pointwise.custom.op import CustomOp, Given, Missing, as_operand, rule
from triton_ops.ops.pointwise.custom.signature import Definition, fingerprint, mistake, read

DEFAULT_NAMESPACE = "triton_ops_custom"
_NAME = re.compile(r"(?:([A-Za-z]\w*)::)?([A-Za-z]\w*)", re.ASCII)
_TAKEN_NAMESPACES = ("aten", "prim", "prims", "triton_ops")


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
    namespace, short = _split(name)
    if promotion not in ("default", "float"):
        raise mistake(f"promotion must be 'default' or 'float', not {promotion!r}", ValueError)
    for role, given in (("derivative", derivative), ("reference", reference)):
        if given is not None and not callable(given):
            raise mistake(f"the {role} must be a function, not {given!r}")

    def decorate(function: Any) -> Callable[..., Any]:
        definition = read(function)
        output_types, params = _output_types(definition, outputs), definition.as_params()
        for each in (short, f"{short}_backward") if language.is_jit(derivative) else (short,):
            if hasattr(getattr(torch.ops, namespace), each):
                raise mistake(f"the op {namespace}::{each} exists already: choose another name", ValueError)
        op = CustomOp(
            schema=_schema(short, definition.inputs, params, len(output_types)),
            output_types=output_types,
            has_out=True,
            function=function,
            types=rule(to_floats=promotion == "float"),
            in_torch=reference,
            fingerprint=lambda: fingerprint(function, derivative, reference, output_types, promotion),
            derivatives=_derivatives(namespace, short, definition, len(output_types), derivative),
        )
        return _function(register(op, namespace), definition)

    return decorate


def _split(name: Any) -> tuple[str, str]:
    if not isinstance(name, str):
        raise mistake('the op needs a name: write @triton_ops.pointwise("my_op")')
    match = _NAME.fullmatch(name)
    if not match:
        raise mistake(f"{name!r} is neither an identifier nor namespace::identifier", ValueError)
    if match[1] in _TAKEN_NAMESPACES:
        raise mistake(f"the namespace {match[1]!r} is taken: choose one of your own", ValueError)
    return match[1] or DEFAULT_NAMESPACE, match[2]


def _numbered(name: str, count: int) -> tuple[str, ...]:
    return (name,) if count == 1 else tuple(f"{name}{k}" for k in range(count))


def _schema(name: str, operands: Sequence[str], params: Sequence[str], outputs: int, *more: str) -> str:
    arguments = [*(f"Tensor {each}" for each in operands), "*", *params, "int[] numbers=[]", *more]
    returns = "Tensor" if outputs == 1 else f"({', '.join(f'Tensor {x}' for x in _numbered('out', outputs))})"
    return f"{name}({', '.join(arguments)}) -> {returns}"


def _output_types(definition: Definition, outputs: Any) -> tuple[torch.dtype | None, ...]:
    outputs = definition.returns or 1 if outputs is None else outputs
    types = [None] * outputs if type(outputs) is int else outputs
    if (
        not isinstance(types, (list, tuple))
        or not types
        or any(t and t not in dtypes.SUPPORTED for t in types)
    ):
        raise mistake(f"outputs must be a count, or a list of supported dtypes and None, not {outputs!r}")
    if definition.returns not in (None, len(types)):
        raise mistake(
            f"{definition.name} returns {definition.returns} value(s), but outputs says {len(types)}"
        )
    return tuple(types)


def _derivatives(namespace: str, name: str, primal: Definition, outputs: int, derivative: Any) -> Derivatives:
    if derivative is None:
        return Missing(f"triton_ops.pointwise: {name} was defined without a `derivative`")
    count = len(primal.inputs)
    if not language.is_jit(derivative):

        def on_tensors(gradients: Tensors, inputs: Tensors, constants: Mapping[str, Any], _: Any) -> Tensors:
            results = derivative(*gradients, *inputs, **constants)
            results = results if isinstance(results, (tuple, list)) else (results,)
            if len(results) != count or not all(x is None or isinstance(x, Tensor) for x in results):
                raise mistake(f"the derivative of {name} must return {count} tensor(s), one for each input")
            return results

        return Given(on_tensors, primal.constants, outputs)

    definition = read(derivative)
    moved = any(
        each in primal.inputs and place != outputs + primal.inputs.index(each)
        for place, each in enumerate(definition.inputs)
    )
    if (
        moved
        or len(definition.inputs) != outputs + count
        or not set(definition.constants) <= set(primal.constants)
    ):
        expected = ", ".join((*_numbered("grad", outputs), *primal.inputs))
        raise mistake(
            f"the derivative {definition.name} must take a gradient for each output and then the inputs, "
            f"as in ({expected}), and no constexpr that {primal.name} lacks"
        )
    if definition.returns not in (None, count):
        raise mistake(f"the derivative {definition.name} must return {count} value(s), one for each input")

    operands = (*_numbered("grad_out", outputs), *primal.inputs)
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
    backward = register(op, namespace)

    def in_one_kernel(
        gradients: Tensors, inputs: Tensors, constants: Mapping[str, Any], wanted: Any
    ) -> Tensors:
        results = backward(*gradients, *inputs, **constants, wanted=list(wanted))
        return results if count > 1 else (results,)

    return Given(in_one_kernel, (*primal.constants, "numbers"), outputs)


def _function(op: OpFunction, definition: Definition) -> Callable[..., Any]:
    name, inputs, defaults = op.op.name, definition.inputs, definition.defaults

    def call(*args: Any, out: Any = None, **kwargs: Any) -> Any:
        for each in inputs[len(args) :]:
            if each not in kwargs and each not in defaults:
                raise TypeError(f"{name}: the input {each!r} is missing")
            args += (kwargs.pop(each, defaults.get(each)),)
        if len(args) > len(inputs) or not all(each in definition.constants for each in kwargs):
            raise TypeError(
                f"{name} takes the inputs {inputs}, and by keyword {(*definition.constants, 'out')}"
            )
        numbers = [position for position, x in enumerate(args) if not isinstance(x, Tensor)]
        if len(numbers) == len(args):
            raise TypeError(f"{name}: at least one input must be a Tensor")
        if numbers:
            kwargs["numbers"] = numbers
            args = tuple(
                x if isinstance(x, Tensor) else as_operand(as_number(name, each, x))
                for each, x in zip(inputs, args)
            )
        return op(*args, out=out, **kwargs)

    published(call, name, "")
    return functools.update_wrapper(call, definition.function.fn)
