"""Training under enable(): many steps, and on several ranks."""

import contextlib
import functools

import pytest
import torch
from helpers import DEVICE, assert_same, rand, run_python

import triton_ops

everything = functools.partial(triton_ops.enabled, route="all")


@pytest.mark.long
def test_200_steps_of_training_follow_the_same_curve():
    def curve(setting):
        torch.manual_seed(0)
        layers = torch.nn.Linear(8, 16), torch.nn.LayerNorm(16), torch.nn.GELU(), torch.nn.Linear(16, 4)
        model, x = torch.nn.Sequential(*layers).to(DEVICE), rand(64, 8)
        labels, losses = x[:, :4].argmax(1), []
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, foreach=True)
        with setting():
            for _ in range(200):
                optimizer.zero_grad()
                loss = torch.nn.functional.cross_entropy(model(x), labels)
                loss.backward()
                optimizer.step()
                losses.append(loss.item())
        return torch.tensor(losses)

    ours, eager = curve(everything), curve(contextlib.nullcontext)
    assert triton_ops.report().kernel_calls >= 6 * 200 and ours[-1] < ours[0] / 5
    torch.testing.assert_close(ours, eager, rtol=1e-4, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize(("autocast", "tolerance"), [(False, 1e-3), (True, 1e-2)], ids=["fp32", "bf16"])
def test_a_small_llama_follows_eagers_loss_and_repeats_its_bits(autocast, tolerance):
    import transformers

    vocabulary, sizes = 4096, {"hidden_size": 128, "intermediate_size": 384, "num_attention_heads": 4}

    def trained(setting):
        torch.manual_seed(0)
        # The gradients of torch's fused attention do not repeat.
        config = transformers.LlamaConfig(
            vocab_size=vocabulary, num_hidden_layers=2, attn_implementation="eager", **sizes
        )
        model, losses = transformers.LlamaForCausalLM(config).to(DEVICE), []
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, fused=True)
        with setting():
            for _ in range(200):
                ids = torch.randint(1, 4, (32, 160), device=DEVICE).cumsum(1)
                ids = (ids + torch.randint(vocabulary, (32, 1), device=DEVICE)) % vocabulary
                with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast):
                    loss = model(ids, labels=ids, use_cache=False).loss
                loss.backward()
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()
                losses.append(loss.detach())
        return torch.stack(losses), [x.detach() for x in model.parameters()]

    ours, again, eager = map(trained, (triton_ops.enabled, triton_ops.enabled, contextlib.nullcontext))
    assert triton_ops.report().kernel_calls > 100 * 400 and ours[0][-1] < ours[0][0] / 2
    assert_same([ours[0], *ours[1]], [again[0], *again[1]])
    torch.testing.assert_close(ours[0], eager[0], rtol=tolerance, atol=0)


@pytest.mark.long
@pytest.mark.parametrize("ranks", [pytest.param(1, marks=pytest.mark.gpu), 2])
def test_ddp_and_fsdp(ranks, tmp_path):
    """NCCL wants a GPU for each rank, so several run interpreted."""
    where = (
        {"TRITON_INTERPRET": None} if ranks == 1 else {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    )
    arguments = "cuda" if ranks == 1 else "cpu", str(ranks), str(tmp_path)
    script, loopback = (
        "tests/support/scripts/parallel_training.py",
        ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"),
    )
    done = run_python(script, *arguments, **where, **dict.fromkeys(loopback, "lo"))
    assert done.returncode == 0, done.stderr
