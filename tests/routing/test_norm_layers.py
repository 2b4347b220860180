"""torch's batch, group and instance norm under enable()."""

import contextlib
import copy
import itertools

import pytest
import torch
from channel_norms import channels_last
from helpers import DEVICE, rand
from torch import nn
from torch.testing import assert_close

import triton_ops
from triton_ops._compat.dispatcher import TorchDispatchMode
from triton_ops.runtime.native import launcher

pytestmark = pytest.mark.usefixtures("router")
f16, bf16, f32 = torch.float16, torch.bfloat16, torch.float32

MODULES = {
    "batch": lambda: nn.BatchNorm2d(8),
    "batch, plain": lambda: nn.BatchNorm2d(8, affine=False, track_running_stats=False),
    "batch, frozen": lambda: nn.BatchNorm2d(8).eval(),
    "synchronized, alone": lambda: nn.SyncBatchNorm(8),
    "group": lambda: nn.GroupNorm(2, 8),
    "instance": lambda: nn.InstanceNorm2d(8, affine=True, track_running_stats=True),
}
LAYOUTS = {
    "contiguous": lambda x: x,
    "channels last": channels_last,
    "transposed": lambda x: x.mT.contiguous().mT,
    "sliced": lambda x: channels_last(torch.cat([x, x], 1))[:, :8],
}


def enabled(**kwargs):
    """Without the launcher, "auto" routes nothing."""
    return triton_ops.enabled(route="auto" if launcher.device_type else "all", **kwargs)


def made(name):
    module = MODULES[name]().to(DEVICE)
    with torch.no_grad():
        for each in module.parameters():
            each.normal_()
    return module


def step(module, x, g):
    y = module(x := x.detach().requires_grad_(g is not None))
    return [
        y,
        *(() if g is None else torch.autograd.grad(y, [x, *module.parameters()], g)),
        *module.buffers(),
    ]


def routed():
    rows = triton_ops.report(reset=True).rows
    assert not [row for row in rows if "norm" in row.op and row.where == "aten"]
    return {row.op.removeprefix("aten.") for row in rows if row.where != "aten"}


@pytest.mark.parametrize("dtype", [f32] if DEVICE == "cpu" else [f32, f16, bf16], ids=str)
@pytest.mark.parametrize("name", MODULES)
def test_values_statistics_and_strides_are_eagers(name, dtype):
    cases = itertools.product(LAYOUTS, ["contiguous", "channels last", None])
    for layout, of_gradient in itertools.islice(cases, 0, None, 2 if DEVICE == "cpu" else 1):
        module = made(name).to(dtype if name == "group" else f32)
        x, g = LAYOUTS[layout](rand(3, 8, 5, 4, dtype=dtype)), rand(3, 8, 5, 4, dtype=dtype)
        g = of_gradient and LAYOUTS[of_gradient](g)
        with torch.set_grad_enabled(g is not None):
            expected = step(copy.deepcopy(module), x, g)
            with enabled():
                found = step(module, x, g)
        assert sum("norm" in op for op in routed()) == 1 + (g is not None)
        assert [x.stride() for x in found] == [x.stride() for x in expected], (layout, of_gradient)
        slack = 32 * torch.finfo(dtype).eps
        assert_close(found, expected, atol=4 * slack, rtol=slack)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", ["group", "instance"])
def test_without_a_gradient_the_input_is_not_copied(name, mode):
    module, x = made(name), LAYOUTS["sliced"](rand(3, 8, 5, 4))
    with enabled(), mode():
        module(x)
    assert routed() == {f"{name}_norm"}


@pytest.mark.parametrize("name", ["group", "instance"])
def test_an_input_that_eager_copies_may_be_overwritten(name):
    module, x = made(name), LAYOUTS["sliced"](rand(3, 8, 5, 4))

    def gradients():
        """None where the composite saves the input itself, as newer ones of group_norm do."""
        y = module(given := x.repeat(1, 1, 1, 2)[..., ::2])
        given.zero_()
        with contextlib.suppress(RuntimeError):
            return torch.autograd.grad(y.sin().sum(), list(module.parameters()))

    expected = gradients()
    assert expected or name == "group"
    with enabled():
        assert_close(gradients(), expected, atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("dtype", [f32] if DEVICE == "cpu" else [f32, f16], ids=str)
@pytest.mark.parametrize("name", ["batch", "batch, frozen", "group"])
@pytest.mark.parametrize("forward_is_ours", [False, True])
def test_either_pass_may_be_atens(name, dtype, forward_is_ours):
    module, x = (
        made(name).to(dtype if name == "group" else f32),
        channels_last(rand(16, 8, 9, 9, dtype=dtype)),
    )
    leaves, g = [x.requires_grad_(), *module.parameters()], torch.randn_like(x)
    expected = torch.autograd.grad(module(x), leaves, g)
    with enabled(include=None if forward_is_ours else ()):
        y = module(x)
    with enabled(include=() if forward_is_ours else None):
        slack = 32 * torch.finfo(dtype).eps
        assert_close(torch.autograd.grad(y, leaves, g), expected, atol=16 * slack, rtol=slack)
    assert any("norm" in op for op in routed())


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["contiguous", "channels last"])
@pytest.mark.parametrize("has_weights", [False, True])
def test_a_backward_pass_in_evaluation_reads_the_statistics_that_eager_reads(layout, has_weights):
    x = LAYOUTS[layout](rand(3, 8, 5, 4, dtype=bf16)).requires_grad_()

    def gradient():
        module = nn.BatchNorm2d(8, momentum=1).to(DEVICE).requires_grad_(has_weights).eval()
        y = module(x)
        module.train()(x * 8)
        return torch.autograd.grad(y.sum(), x)

    expected = gradient()
    with enabled(include="batch_norm"):
        assert_close(gradient(), expected)
    assert "native_batch_norm_backward" in routed()


@pytest.mark.parametrize("name", ["batch_norm", "instance_norm"])
def test_running_statistics_are_written_as_eager_writes_them(name):
    def twin_and_version():
        mean, variance = torch.zeros(4, device=DEVICE), torch.ones(4, device=DEVICE)
        twin = torch._lazy_clone(mean)
        getattr(nn.functional, name)(rand(2, 4, 3), mean, variance, None, None, True)
        assert mean.all()
        return twin.tolist(), mean._version

    expected = twin_and_version()
    with enabled(include=name):
        assert twin_and_version() == twin_and_version() == expected
    assert routed()


def test_a_cumulative_average_needs_no_plan_for_each_step(router, fresh_plans):
    ours, eager = (nn.BatchNorm1d(8, momentum=None).to(DEVICE) for _ in range(2))
    for x in rand(6, 5, 8):
        eager(x)
        with enabled(include="batch_norm"):
            ours(x)
    assert_close(ours.state_dict(), eager.state_dict())
    assert fresh_plans.misses == 1


def test_second_derivatives_and_forward_mode():
    x = rand(2, 8, 2, 2, dtype=torch.float64).requires_grad_()
    for name in ("batch, plain", "group"):
        with enabled(include=["batch_norm", "group_norm"]):
            module = made(name).double()
            assert torch.autograd.gradcheck(module, x, check_forward_ad=True, fast_mode=True)
            assert torch.autograd.gradgradcheck(module, x, fast_mode=True)
        assert routed()


def test_errors_are_eagers_and_write_nothing():
    x, mean, variance = rand(2, 4, 3), rand(4), rand(4).abs()
    calls = [
        lambda: torch.batch_norm(x, rand(3), None, mean, variance, True, 0.1, 1e-5, True),
        lambda: torch.instance_norm(x, None, rand(3), mean, variance, True, 0.1, 1e-5, True),
        lambda: torch.instance_norm(x, None, None, mean, None, True, 0.1, 1e-5, True),
        lambda: torch.group_norm(x, 3),
        lambda: torch.group_norm(x, 2, rand(4).double()),
    ]
    before = mean.clone(), variance.clone()
    for call in calls:
        with pytest.raises(Exception) as eager:
            call()
        with enabled(), pytest.raises(eager.type) as ours:
            call()
        assert str(ours.value) == str(eager.value)
    assert_close((mean, variance), before, atol=0, rtol=0)


def test_a_mode_still_sees_the_steps_of_a_composite():
    class Seen(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.add(str(op))
            return op(*args, **kwargs or {})

    seen, x = set(), rand(2, 4, 3)
    with enabled(), torch.no_grad(), Seen():
        torch.group_norm(x, 2)
    assert "aten.native_group_norm.default" in seen and "native_group_norm" in routed()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_attentions_softmax_gives_zeros_for_a_masked_row(dtype):
    x = rand(4, 24, dtype=dtype)
    x[:3, 1:], x[:2, 0] = -torch.inf, torch.tensor([-torch.inf, torch.nan])

    def results():
        y = torch.ops.aten._safe_softmax(x.requires_grad_(), -1)
        return y, torch.autograd.grad(y, x, torch.eye(4, 24).to(y))

    expected = results()
    with triton_ops.enabled(include="softmax"):
        torch.testing.assert_close(results(), expected, equal_nan=True)
    assert "aten._safe_softmax" in {row.op for row in triton_ops.report().rows if row.where != "aten"}
