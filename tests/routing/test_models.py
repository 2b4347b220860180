"""Unmodified transformers models give eager's losses and gradients with our kernels routed in."""

import contextlib
import functools

import pytest
import torch
from helpers import DEVICE, assert_same, rand

import triton_ops
from perf.cases import architectures

each_model = pytest.mark.parametrize("name", architectures.ARCHITECTURES)
everything = functools.partial(triton_ops.enabled, route="all")


def outcome(model, batch, setting=contextlib.nullcontext):
    """The loss, and all gradients in one vector."""
    torch.manual_seed(1)
    with setting():
        loss = architectures.training_step(model, batch)
    return loss.double(), torch.cat(
        [x.grad.flatten().float() for x in model.parameters() if x.grad is not None]
    )


def errors(found, exact):
    return [((a - b).norm() / b.norm()).item() for a, b in zip(found, exact)]


def routed_outcome(model, batch, setting=everything):
    triton_ops.report(reset=True)
    found = outcome(model, batch, setting)
    report = triton_ops.report()
    assert report.kernel_calls > 10 and not [row for row in report.rows if "raised" in row.why]
    return found


def assert_as_accurate(ours, eager, exact):
    """In a half type, against the model in fp32."""
    (loss, gradients), (eagers_loss, eagers_gradients) = errors(ours, exact), errors(eager, exact)
    assert loss <= max(2 * eagers_loss, 2**-7) and gradients <= 1.5 * eagers_gradients


@each_model
@pytest.mark.parametrize("checkpointing", [False, True], ids=["plain", "checkpointing"])
def test_training(name, checkpointing):
    model, batch = architectures.build(name, DEVICE, tiny=True)
    expected = outcome(model, batch)
    if checkpointing and model.supports_gradient_checkpointing:
        model.gradient_checkpointing_enable()
    elif checkpointing:
        model.forward = functools.partial(
            torch.utils.checkpoint.checkpoint, model.forward, use_reentrant=False
        )
    assert max(errors(routed_outcome(model, batch), expected)) < 1e-5


@each_model
def test_autocast(name):
    model, batch = architectures.build(name, DEVICE, tiny=True)
    exact = outcome(model, batch)
    model.forward = torch.autocast(DEVICE, torch.bfloat16)(model.forward)
    assert_as_accurate(routed_outcome(model, batch), outcome(model, batch), exact)


@each_model
def test_inference_mode(name):
    model, batch = architectures.build(name, DEVICE, tiny=True)
    with torch.inference_mode():
        expected = model.eval()(**batch).logits
        with everything():
            found = model(**batch).logits
    assert triton_ops.report().kernel_calls > 10
    torch.testing.assert_close(found, expected, check_stride=True)


@pytest.mark.big
@pytest.mark.xdist_group("memory")
@each_model
def test_full_size(name):
    model, batch = architectures.build(name, DEVICE, tiny=False, dtype=torch.bfloat16)
    for module in model.modules():  # bf16 and fp32 would draw other random numbers
        if hasattr(module, "drop_prob"):
            module.drop_prob = 0.0
    ours, eager = routed_outcome(model, batch, triton_ops.enabled), outcome(model, batch)
    wide = {key: x.float() if x.is_floating_point() else x for key, x in batch.items()}
    assert_as_accurate(ours, eager, outcome(model.float(), wide))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["ConvNeXt", "Llama"])
def test_cuda_graphs(name):
    model, batch = architectures.build(name, DEVICE, tiny=True)
    batch.pop("labels")
    x, graph = next(iter(batch.values())), torch.cuda.CUDAGraph()

    def step():
        loss = model(**batch).logits.square().mean()
        return loss.detach(), *torch.autograd.grad(loss, list(model.parameters()))

    with everything():
        with torch.cuda.stream(torch.cuda.Stream()):
            step()
        torch.cuda.synchronize()
        triton_ops.report(reset=True)
        with torch.cuda.graph(graph):
            found = step()
    assert triton_ops.report().kernel_calls > 10
    x.copy_(x.flip(-1))
    graph.replay()
    torch.testing.assert_close(found, step())


@pytest.mark.parametrize("rows", [3, pytest.param(256, marks=pytest.mark.gpu)])
def test_sampling(rows):
    logits, found = rand(rows, 300 if rows == 3 else 128256), []
    for setting in (contextlib.nullcontext, everything if rows == 3 else triton_ops.enabled):
        torch.manual_seed(1)
        with setting():
            found.append(architectures.sampling_step(logits))
    assert {"aten.topk", "aten.cumsum", "aten._softmax"} <= {
        row.op for row in triton_ops.report().rows if row.where != "aten"
    }
    torch.testing.assert_close(found[1][0], found[0][0])
    assert_same(found[1][1], found[0][1])
