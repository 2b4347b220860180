"""torch's losses under enable()."""

import pytest
import torch
import transformers
from helpers import DEVICE, assert_same, rand, tensor
from loss_calls import OPTIONS, labels_for, with_gradients
from torch.nn import functional
from torch.testing import assert_close

import triton_ops
from triton_ops.ops.loss import cross_entropy
from triton_ops.routing import api as routing
from triton_ops.runtime.variant import BuildError
from triton_ops.testing.recorded.replay import load

bf16, f32 = torch.bfloat16, torch.float32

pytestmark = pytest.mark.usefixtures("router")


def ours():
    return {row.op for row in triton_ops.report(reset=True).rows if row.where != "aten"}


@pytest.mark.parametrize("shape", [(5, 9), (2, 4, 3, 3)], ids=["rows", "pixels"])
@pytest.mark.parametrize("options", ["plain", "smoothed_weighted", "soft_weighted"])
def test_cross_entropy_is_ours_in_both_passes(shape, options):
    x, (target, weight, options) = rand(*shape), labels_for(shape, f32, **OPTIONS[options])

    def call(x):
        return functional.cross_entropy(x, target, weight, **options)

    with triton_ops.enabled(include="cross_entropy"):
        found = with_gradients(call, x)
        assert ours() == {"aten.cross_entropy_loss", "_cross_entropy", "_cross_entropy_backward"}
        for mode in (torch.no_grad, torch.inference_mode):
            with mode():
                assert_same(call(x), found[0])
            assert ours() == {"aten.cross_entropy_loss"}
    assert_close(found, with_gradients(call, x))


@pytest.mark.parametrize("shape", [(9,), (5, 9), (2, 4, 3), (2, 4, 3, 3)], ids=str)
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_nll_loss_is_ours_in_both_passes(shape, reduction):
    x, (target, weight, _) = rand(*shape), labels_for(shape, f32, weight=True)

    def call(x):
        return functional.nll_loss(x, target, weight, reduction=reduction)

    with triton_ops.enabled(include="nll_loss"):
        found = with_gradients(call, x)
    assert len(ours()) == 2
    assert_close(found, with_gradients(call, x), check_stride=True)


@pytest.mark.parametrize("records", [False, True])
def test_autocast_gives_eagers_type_and_takes_fp32_weights(records):
    x, target, weight = rand(4, 9, dtype=bf16).requires_grad_(records), tensor([0, 1, 2, 3]), rand(9).abs()
    with triton_ops.enabled(include="cross_entropy"):
        for _ in range(2):  # a plan from outside must not serve inside, nor the reverse
            assert functional.cross_entropy(x, target).dtype == bf16
            with pytest.raises(RuntimeError):
                functional.cross_entropy(x, target, weight)
            ours()
            with torch.autocast(DEVICE, bf16):
                found = [functional.cross_entropy(x, target, each) for each in (None, weight)]
            assert "aten.cross_entropy_loss" in ours()
    assert_close(found, [functional.cross_entropy(x.float(), target, each) for each in (None, weight)])


def test_what_only_aten_differentiates_stays_with_it():
    x, shares, target = rand(3, 4), rand(3, 4).softmax(1), tensor([0, 1, 2])
    expected = with_gradients(functional.cross_entropy, x, shares)
    with triton_ops.enabled(include="cross_entropy"):
        assert_same(with_gradients(functional.cross_entropy, x, shares), expected)
        torch.func.jvp(lambda x: functional.cross_entropy(x, target), (x,), (x,))
        torch.func.grad(functional.cross_entropy)(x, target)
        with pytest.raises(RuntimeError, match="not differentiable"):
            functional.cross_entropy(x, target, rand(4).requires_grad_())
        with pytest.raises(ValueError, match="Expected input batch_size"):
            functional.cross_entropy(x.requires_grad_(), target[:2])
    assert not ours()


def test_second_derivatives():
    x, target = rand(3, 4).requires_grad_(), tensor([0, 1, 2])

    def penalty():
        (gradient,) = torch.autograd.grad(functional.cross_entropy(x, target), x, create_graph=True)
        return torch.autograd.grad(gradient.square().sum(), x)

    with triton_ops.enabled(include="cross_entropy"):
        found = penalty()
    assert_close(found, penalty())


def test_a_checkpoint_may_recompute_unrouted_and_a_teacher_may_run_in_inference_mode():
    x, target = rand(3, 4).requires_grad_(), tensor([0, 1, 2])
    with torch.inference_mode():
        shares = rand(3, 4).softmax(1)

    def loss():
        first = torch.utils.checkpoint.checkpoint(functional.cross_entropy, x, target, use_reentrant=False)
        return first + functional.cross_entropy(x, shares, label_smoothing=0.1)

    with triton_ops.enabled(include="cross_entropy"):
        routed = loss()
    assert_same(*(torch.autograd.grad(each, x) for each in (routed, loss())))


def test_overwritten_logits_get_an_error_that_names_the_cure():
    logits = rand(3, 4).requires_grad_() * 1
    with triton_ops.enabled(include="cross_entropy"):
        loss = functional.cross_entropy(logits, tensor([0, 1, 2]))
    logits.div_(2)
    with pytest.raises(RuntimeError, match='exclude="cross_entropy"'):
        loss.backward()


def test_an_error_in_python_reaches_the_caller_with_its_type(monkeypatch):
    def fails(*args, **kwargs):
        raise torch.OutOfMemoryError("full")

    monkeypatch.setattr(cross_entropy, "forward", fails)
    with triton_ops.enabled(include="cross_entropy"), pytest.raises(torch.OutOfMemoryError, match="full"):
        functional.cross_entropy(rand(3, 4).requires_grad_(), tensor([0, 1, 2]))


@pytest.mark.usefixtures("fresh_compiler")
def test_compiled_autograd():
    x, target = rand(3, 4).requires_grad_(), tensor([0, 1, 2])
    with triton_ops.enabled(include="cross_entropy"), torch._dynamo.config.patch(compiled_autograd=True):
        for scale in (1, 2):
            loss, x.grad = functional.cross_entropy(x * scale, target, label_smoothing=scale / 10), None
            torch.compile(lambda loss: loss.backward(), backend="aot_eager")(loss)
    assert_close(
        x.grad, torch.autograd.grad(functional.cross_entropy(x * 2, target, label_smoothing=0.2), x)[0]
    )


def test_a_recording_has_the_whole_loss(tmp_path):
    with triton_ops.testing.record(path := tmp_path / "calls.jsonl"):
        functional.cross_entropy(rand(4, 3).t(), tensor([0, 1, 2]))
    (replay,) = (each for each in load(path) if "cross_entropy" in each.call.op)
    assert replay.named["self"].view.strides == (1, 3) and replay.check(replay.named, 0, thorough=True)


def test_the_backward_pass_runs_even_if_its_kernel_cannot_be_built(monkeypatch):
    def fails(*args, **kwargs):
        raise BuildError("no room")

    monkeypatch.setattr(cross_entropy, "backward", fails)
    x, target = rand(3, 4), tensor([0, 1, 2])
    with triton_ops.enabled(include="cross_entropy"), triton_ops.flags.override(allow_fallback=True):
        found = with_gradients(lambda x: functional.cross_entropy(x, target), x)
    assert triton_ops.report().fallbacks == 1
    assert_close(found, with_gradients(lambda x: functional.cross_entropy(x, target), x))


def test_an_unmodified_language_model():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "num_hidden_layers": 1}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=50, **sizes)).to(DEVICE)
    ids = torch.randint(50, (2, 5), device=DEVICE)

    def step():
        return (loss := model(ids, labels=ids).loss), torch.autograd.grad(loss, model.lm_head.weight)

    with triton_ops.enabled(include="cross_entropy"):
        found = step()
    assert "_cross_entropy_backward" in ours()
    assert_close(found, step())


def test_small_sums_stay_with_atens_steps_unless_fp16_would_miscount():
    def loses(rows, classes, dtype=f32, reduction="mean"):
        x, op = torch.empty(rows, classes, dtype=dtype, device="meta"), cross_entropy.forward.op
        return op.loses_to_eager((x, None, None, reduction))

    assert loses(256, 1000) and not (loses(256, 2**16) or loses(256, 10, reduction="none"))
    assert not loses(70_000, 2, torch.float16)


def test_no_random_op_is_routed():
    assert not [
        x for x in routing.policy(route="all").mappings if torch.Tag.nondeterministic_seeded in x.aten.tags
    ]
