"""examples/llama.py."""

import torch
from helpers import DEVICE
from torch.testing import assert_close

import registry
import triton_ops
from examples import llama


def test_it_agrees_with_the_plain_formulas(monkeypatch):
    model = llama.Llama(llama.Config(50, 16, 24, 2, 2, 1)).to(DEVICE)
    ids = torch.randint(50, (2, 5), device=DEVICE)

    def step():
        return (loss := model(ids)), torch.autograd.grad(loss, list(model.parameters()))

    fused = step()
    assert {"add_rms_norm", "rope", "swiglu"} <= {row.op.strip("_") for row in triton_ops.report().rows}
    for entry in registry.CATALOG:
        monkeypatch.setattr(triton_ops, entry.name, entry.eager)
    assert_close(fused, step())
