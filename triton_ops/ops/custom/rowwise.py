"""`triton_ops.rowwise`, which makes an op of a user's function of whole rows."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from triton_ops.ops.custom import tracing
from triton_ops.ops.custom.define import Defined, numbered, output_types, schema
from triton_ops.ops.custom.graph import graph_of
from triton_ops.ops.custom.rowwise_op import Automatic, GradientOp, RowwiseOp
from triton_ops.ops.custom.signature import fingerprint, mistake, read, speaking_for


def rowwise(
    name: str, *, dim: int = -1, outputs: Sequence[torch.dtype | None] | None = None
) -> Callable[[Any], Callable[..., Any]]:
    """Register the decorated `@triton.jit` function of rows as an op, and give a function that calls it.

    It may reduce by `tl.sum`, `tl.max`, `tl.min` and `triton_ops.mean`. Its gradients follow from it.

    name: "namespace::name", or just a name under `torch.ops.triton_ops_custom`.
    dim: along which the rows run, unless a call gives another.
    outputs: a dtype for each. None is the promoted type.
    """
    with speaking_for("rowwise"):
        named = Defined.named(name, "rowwise")
        if type(dim) is not int:
            raise mistake(f"dim must be an int, not {dim!r}")

    @speaking_for("rowwise")
    def decorate(function: Any) -> Callable[..., Any]:
        definition, defined = read(function), replace(named)
        params = (f"int dim={dim}", *definition.as_params(reserved=("dim", "summed")))
        count = len(by_default := tracing.trace(definition, {}))
        types, graph = (
            output_types(definition.name, count, outputs),
            graph_of(by_default, [True] * len(definition.inputs)),
        )
        if not (graph.stages() or definition.constants):
            raise mistake(f"{definition.name} reduces nothing: use triton_ops.pointwise")

        @speaking_for("rowwise")
        def terms(**constants: Any) -> Sequence[Any]:
            if all(definition.defaults[name] == x for name, x in constants.items()):
                return by_default  # a global may have changed since
            if len(found := tracing.trace(definition, constants)) != count:
                raise mistake(f"{definition.name} must return {count} value(s) whatever its constants are")
            return found

        operands = [f"Tensor {each}" for each in definition.inputs]
        shared: dict[str, Any] = {
            "terms": functools.cache(terms),
            "inputs": len(operands),
            "constants": definition.constants,
            "fingerprint": lambda: fingerprint(function, types),
        }
        derivatives = Automatic(defined, ("dim", *definition.constants, "numbers"))
        forward = schema(defined.name, operands, params, count)
        given = [*operands, *(f"Tensor? {each}" for each in numbered("grad_out", count))]
        backward = schema(
            f"{defined.name}_backward", given, params, len(operands), "bool[] wanted", "bool[] summed"
        )
        ops = (
            RowwiseOp(schema=forward, output_types=types, derivatives=derivatives, **shared),
            GradientOp(schema=backward, **shared),
        )
        return defined.install(definition, ops, ["dim"])

    return decorate
