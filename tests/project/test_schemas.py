"""The registered overloads: their schemas, and what torch.library checks of them."""

import re

import pytest
import schema_list
import torch
from helpers import rand
from torch.utils._pytree import tree_leaves

import registry
import triton_ops
from triton_ops.library.register import REGISTERED
from triton_ops.ops.normalize.base import NormalizingOp
from triton_ops.ops.normalize.channels import ChannelOp
from triton_ops.ops.scan.derivatives import TwoPassOp
from triton_ops.ops.window.base import Windows

pytestmark = pytest.mark.usefixtures("fresh_compiler")


# The files of these families check them.
OWN_ARGUMENTS = {entry.name for entry in (*registry.SELECTIONS, *registry.LAYOUTS, registry.TOTAL_NORM)}
OWN_ARGUMENTS |= {"_scatter", "_scaled_scatter_add", "_unpack", "_derivative"}
OWN_ARGUMENTS |= {
    "_embedding_backward",
    "_slice_backward",
    "_histogram",
    "_last_bin",
    "_segment_owners",
    "_segment_reduce_backward",
}
OWN_ARGUMENTS |= {
    name for name, caller in REGISTERED.items() if isinstance(caller.op, (NormalizingOp, ChannelOp, Windows))
}
OWN_ARGUMENTS |= {
    name
    for name in REGISTERED
    if re.search("cross_entropy|nll_loss|sample|logits|rope|_from$|_packed_adjoint", name)
}
# These register just as the sample of their family does. test_pointwise_tracing.py traces each.
ALIKE = {entry.name for entry in registry.POINTWISE} - {entry.name for entry in registry.ENGINE_SAMPLE}
ALIKE -= {"clamp", "masked_fill"}
ALIKE |= {"_product", "_quotient", "_inverse_unit"}
OWN_ARGUMENTS |= {"_logsumexp", "_vector_norm"}  # opcheck would give their statistics a gradient
NO_GRADIENT = {"_scaled_adjoint_recurrence", "_adjoint_recurrence", "_log_weights"}
NO_GRADIENT |= {"_logsumexp_gradient", "_norm_gradient"}
NO_GRADIENT |= {"_gated_gradients", "_without_factor", "_nonzero_product"}
NO_GRADIENT |= {name for name, caller in REGISTERED.items() if isinstance(caller.op, TwoPassOp)}


def test_schemas():
    """Stored graphs name these: add to the list, but change nothing in it."""
    assert schema_list.text() == schema_list.PATH.read_text(), "run `make generate`"


@pytest.mark.parametrize(
    "overload",
    [
        each
        for each in schema_list.OVERLOADS
        if each.numbers != each.op.operands and each.op.name not in OWN_ARGUMENTS | ALIKE
    ],
    ids=lambda each: each.full_name,
)
def test_opcheck(overload):
    def operand(position, name):
        if name in overload.numbers:
            return 1.5
        x = rand(4, 3).t() if position % 2 == 0 else rand(3, 4)
        x = x.double() if overload.name == "_quotient_if_normal" else x
        x = x.abs() if overload.name == "_scaled_normal_tail" else x
        x = x[0, 0].clone() if name == "value" else x
        if name == "indices":
            return x.cummax(1).indices
        if (name, overload.name) == ("self", "_leaky") or overload.name in NO_GRADIENT:
            return x
        return x > 0 if name in ("condition", "mask") else x.requires_grad_(overload.form == "new")

    args = [operand(*pair) for pair in enumerate(overload.op.operands)]
    kwargs = {"dtype": torch.float64} if overload.name == "_to_copy" else {}
    examples = {"dim": 1, "power": 1.3, "odd": True, "linear": False, "passes": True, "scale": 0.5}
    kwargs |= {
        name: value for name, value in examples.items() if name in {x.name for x in overload.op.params}
    }
    if overload.form == "out":
        results = tree_leaves(overload.functional.handle(*args, **kwargs))
        kwargs |= dict(zip(overload.op.outputs, map(torch.ones_like, results)))
    assert set(torch.library.opcheck(overload.handle, args, kwargs).values()) == {"SUCCESS"}


def test_meta_tensors():
    result = triton_ops.add(torch.empty(3, 2**40, device="meta").t(), 1)
    assert result.is_meta and result.stride() == (1, 2**40)
