"""batch_norm, group_norm and instance_norm."""

import pytest
import torch
from channel_norms import (
    call_of,
    channels_last,
    check,
    each_layer,
    in_plain_eager,
    shrink_programs,
    with_leaves,
)
from helpers import DEVICE, QUICKLY, assert_same, opinfo_of, paths_taken, rand, tensor
from hypothesis import given, settings, strategies as st
from layouts import views
from torch.nn import functional
from torch.testing import assert_close

import registry
import triton_ops
from triton_ops import dtypes
from triton_ops._compat.dispatcher import REFUSES_EMPTY_GROUPS
from triton_ops.testing import assert_matches_eager

f16, bf16, f32, f64 = dtypes.FLOATS
each_activation = pytest.mark.parametrize("activation", ["relu", "silu", "gelu"])


@pytest.mark.parametrize("entry", registry.CHANNEL_NORMS, ids=lambda entry: entry.name)
def test_torchs_samples_and_errors(entry):
    info, compared = opinfo_of(entry), 0
    for sample in info.sample_inputs(DEVICE, f32):
        args, kwargs = (sample.input, *sample.args), sample.kwargs
        try:
            entry.eager(*(x.clone() if torch.is_tensor(x) else x for x in args), **kwargs)
        except ValueError:
            with pytest.raises(ValueError):
                entry.ours(*args, **kwargs)
            continue
        if sample.input.numel():
            check(entry.name, args, **kwargs)
            compared += 1
    assert compared
    for error in info.error_inputs(DEVICE) if info.error_inputs_func else ():
        with pytest.raises(error.error_type):
            entry.ours(error.sample_input.input, *error.sample_input.args, **error.sample_input.kwargs)


def test_a_large_mean_with_a_small_spread():
    found = triton_ops.batch_norm(tensor([[4096.0], [4097], [4098], [4099]]), None, None, training=True)
    assert found.flatten().tolist() == pytest.approx([-1.341635, -0.447212, 0.447212, 1.341635], abs=1e-6)


def test_running_statistics_of_instances():
    mean, variance = tensor([0.0]), tensor([1.0])
    triton_ops.instance_norm(tensor([[[1.0, 2, 3, 4]]]), mean, variance, eps=1.0)
    assert (mean.item(), variance.item()) == pytest.approx((0.25, 1.066667), abs=1e-6)


@each_layer
@settings(max_examples=10 if DEVICE == "cpu" else 12)
@given(data=st.data(), dtype=st.sampled_from([f16, bf16, f32]), wide=st.booleans())
def test_any_layout(layer, data, dtype, wide):
    spatial = data.draw(st.lists(st.sampled_from([1, 2, 5, 8]), max_size=2))
    shape = (data.draw(st.integers(1, 4)), data.draw(st.sampled_from([2, 6, 16])), *spatial, 3)
    name, args = call_of(layer, data.draw(views(shape)).random(dtype).expand(shape))
    strided = [
        data.draw(views(x.shape, False)).random(dtype).copy_(x) for x in args[1:] if torch.is_tensor(x)
    ]
    args = (args[0], *(strided.pop(0) if torch.is_tensor(x) else x for x in args[1:]))
    # With cuDNN, eager updates a copy of strided running statistics, and drops it.
    with triton_ops.flags.override(force_int64_index=wide), torch.backends.cudnn.flags(enabled=False):
        check(name, args, eps=0.01)


LAYOUTS = {
    "planes": lambda: rand(3, 4, 8, 16, dtype=bf16),
    "odd planes": lambda: rand(17, 4, 3, 7),
    "channels last": lambda: channels_last(rand(2, 32, 7, 9, dtype=f16)),
    "few channels last": lambda: channels_last(rand(2, 6, 8, 17, dtype=bf16)),
    "volumes, channels last": lambda: channels_last(rand(2, 10, 3, 5, 7)),
    "transposed planes": lambda: rand(2, 4, 20, 18, dtype=f64).mT,
    "sequences, channels last": lambda: rand(2, 70, 8).mT,
}


@each_layer
@pytest.mark.parametrize("staged", [False, True], ids=["held", "staged"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_lines_of_several_chunks(layer, layout, staged, fresh_plans, monkeypatch):
    shrink_programs(monkeypatch, staged=staged)
    x = LAYOUTS[layout]()
    result = check(*call_of(layer, x))
    assert not staged or any(path.startswith("staged") for path in paths_taken())
    assert (
        result.movedim(1, -1).is_contiguous()
        if "channels last" in layout and x.ndim > 3
        else result.is_contiguous()
    )


PATHS = {
    "rows": ("instance", lambda: rand(9, 8, 49, dtype=bf16)),
    "rows, weights by planes": ("group", lambda: rand(3, 8, 48)),
    "split rows": ("batch", lambda: rand(5, 2, 4096, dtype=bf16)),
    "split rows, weights by planes": ("group", lambda: rand(1, 6, 7168)),
    "columns": ("batch", lambda: rand(30, 40)),
    "staged columns": ("batch", lambda: channels_last(rand(5, 16, 20, 20, dtype=bf16))),
    "staged columns, of tiny planes": ("batch", lambda: rand(40, 4, 7, 7, dtype=bf16)),
    "staged rows": ("batch", lambda: rand(2, 2, 3001, dtype=f16)),
}


@pytest.mark.parametrize("path", PATHS)
def test_each_path(path):
    layer, make = PATHS[path]
    check(*call_of(layer, make()))
    assert paths_taken() == {f"{path.split(',')[0]}, 32-bit"}


@each_layer
@each_activation
@pytest.mark.parametrize("layout", ["planes", "channels last"])
def test_activations(layer, activation, layout):
    check(*call_of(layer, 3 * LAYOUTS[layout]().float()), activation=activation)
    assert {row.op for row in triton_ops.report().rows} <= {
        f"_{layer}_norm",
        "_batch_norm",
        "_channel_norm_backward",
    }


@each_layer
@pytest.mark.parametrize("layout", ["planes", "channels last"])
@pytest.mark.parametrize("wanted", [(1, 0, 0), (0, 1, 0), (0, 0, 1), (0, 1, 1)])
def test_some_gradients_with_fp32_weights_beside_halves(layer, layout, wanted):
    x = LAYOUTS[layout]()
    function, (wide, *weights) = with_leaves(layer, x.float())
    leaves = [each.detach().requires_grad_(bool(flag)) for each, flag in zip((x, *weights), wanted)]
    asked, g = [each for each in leaves if each.requires_grad], rand(*x.shape, dtype=x.dtype)
    given = leaves[0].to(wide.dtype).contiguous()  # or the group_norm of torch 2.11 crashes on the CPU
    eager = function(given, *leaves[1:], ns=functional).to(x.dtype)
    found, expected = ((y, *torch.autograd.grad(y, asked, g)) for y in (function(*leaves), eager))
    assert_close(found[0], expected[0])
    for ours, theirs in zip(found[1:], expected[1:]):
        assert_close(ours, theirs, **({"atol": 1e-4, "rtol": 1e-5} if ours.dtype == f32 else {}))


@pytest.mark.parametrize("layout", ["planes", "channels last"])
@pytest.mark.parametrize("present", ["", "weight", "bias"])
def test_without_some_weights(layout, present):
    x = LAYOUTS[layout]().float()
    kwargs = {present: rand(x.shape[1])} if present else {}
    mean, variance = rand(x.shape[1]), rand(x.shape[1]).abs()
    check("instance_norm", (x,), activation="silu", by=in_plain_eager, **kwargs)
    check("batch_norm", (x, mean, variance), activation="relu", by=in_plain_eager, **kwargs)
    check("group_norm", (x, 2), by=in_plain_eager, **kwargs)


@each_layer
def test_the_public_gate(layer):
    name, args = call_of(layer, channels_last(rand(2, 4, 3, 3)))
    assert_matches_eager(getattr(triton_ops, name), *args)
    assert_matches_eager(getattr(torch.ops.triton_ops, name), *args, activation="gelu")


@each_layer
@pytest.mark.parametrize("activation", [None, "silu"])
def test_higher_orders_and_forward_mode(layer, activation):
    function, leaves = with_leaves(layer, rand(3, 4, 2, dtype=f64), activation=activation)
    assert torch.autograd.gradcheck(function, leaves, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, leaves, **QUICKLY)


@each_layer
def test_vmap(layer):
    x = rand(2, 3, 4, 5)
    name, (_, *args) = call_of(layer, x[0])
    found = []
    for ns in (triton_ops, functional):
        stacked = [torch.stack([each, 2 * each]) if torch.is_tensor(each) else each for each in args]
        dims = [0 if torch.is_tensor(each) else None for each in args]
        found.append((torch.vmap(getattr(ns, name), (0, *dims))(x, *stacked), stacked))
    assert_close(*found)


def test_gradients_for_each_sample():
    x, weight = rand(3, 1, 4, 5), rand(4)
    of = lambda ns: torch.func.grad(lambda w, x: ns.group_norm(x, 2, w).sin().sum())  # noqa: E731
    assert_close(*(torch.vmap(of(ns), (None, 0))(weight, x) for ns in (triton_ops, functional)))


class Model(torch.nn.Module):
    def __init__(self, layer):
        super().__init__()
        torch.manual_seed(0)
        self.name, (_, *self.args) = call_of(layer, rand(1, 4))
        for k, x in enumerate(self.args):
            if torch.is_tensor(x):
                setattr(
                    self,
                    f"at{k}",
                    torch.nn.Buffer(x) if k < 2 and layer != "group" else torch.nn.Parameter(x),
                )

    def forward(self, x):
        args = (getattr(self, f"at{k}", each) for k, each in enumerate(self.args))
        return getattr(triton_ops, self.name)(x, *args, activation="relu") * 2


@each_layer
def test_compiled_and_exported(layer, fresh_compiler):
    x, g = channels_last(rand(3, 4, 5, 2)).requires_grad_(), rand(3, 4, 5, 2)
    plain, traced, program = Model(layer), Model(layer), torch.export.export(Model(layer), (x,))
    assert f"triton_ops.{plain.name}" in str(program.graph)
    compiled = torch.compile(
        traced, backend="aot_eager" if DEVICE == "cpu" else "inductor", fullgraph=True, dynamic=True
    )
    results = [
        (y := model(x), *torch.autograd.grad(y, [x, *model.parameters()], g), *model.buffers())
        for model in (plain, compiled, program.module())
    ]
    assert_close(results[1:], results[:1] * 2, check_stride=True)
    functional_form = torch.export.export(Model(layer), (x,)).run_decompositions().module()
    assert_close((functional_form(x), *functional_form.buffers()), (results[0][0], *plain.buffers()))


def test_opcheck(fresh_compiler):
    ops, x = torch.ops.triton_ops, channels_last(rand(2, 4, 3, 2))
    w, b, mean, variance = (rand(4).abs() for _ in range(4))
    calls = [
        (ops._batch_norm, (x, w, b, mean, variance), {"momentum": 0.1}),
        (ops._batch_norm, (x, w, None, None, None, mean, variance), {}),
        (ops._instance_norm, (x, None, b, mean, variance), {"momentum": 0.1}),
        (ops._group_norm, (x, w, b), {"groups": 2}),
        (
            ops._channel_norm_backward,
            (x, x, mean, variance, w),
            {"over_batch": True, "wanted": [True, False, True]},
        ),
    ]
    for op, args, kwargs in calls:
        assert set(torch.library.opcheck(op.default, args, kwargs | {"eps": 0.1}).values()) == {"SUCCESS"}


@each_layer
def test_offsets_past_32_bits(layer):
    buffer = torch.empty(2**31 + 100, dtype=f16, device=DEVICE)
    for strides in ((2**30 + 8, 4, 1), (4, 2**31 // 3 + 4, 1), (4, 1, 2**31 // 3 + 4)):
        x = buffer.as_strided((3, 4, 4), strides).copy_(rand(3, 4, 4, dtype=f16))
        check(*call_of(layer, x), by=in_plain_eager)
    assert any(path.endswith("64-bit") for path in paths_taken())


@pytest.mark.big
@pytest.mark.xdist_group("memory")
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("layer", ["batch", "group"])
def test_more_than_2_to_the_31_elements(layer, layout):
    """Copies of one batch have its statistics."""
    part, copies = rand(2, 64, 256, 256, dtype=bf16).contiguous(memory_format=layout), 2**8 + 2
    function, (x, *weights) = with_leaves(layer, part)
    g = torch.empty_like(part).normal_()
    whole, g_whole = (torch.cat([each.detach()] * copies) for each in (x, g))
    expected = (y := function(x, *weights), *torch.autograd.grad(y, (x, *weights), g))
    found = (
        y := function(whole.requires_grad_(), *weights),
        *torch.autograd.grad(y, (whole, *weights), g_whole),
    )
    for ours, small in zip(found[:2], expected):
        assert_close((ours[:2], ours[-2:]), (small, small))
    assert_close(
        [each.float() / copies for each in found[2:]],
        [each.float() for each in expected[2:]],
        rtol=2e-2,
        atol=0,
    )


@pytest.mark.gpu
@pytest.mark.parametrize("layer", ["group", "instance"])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("shape", [(64, 7, 7), (96, 32, 32), (2, 1024, 1024)], ids=str)
def test_a_sample_does_not_depend_on_its_batch(layer, layout, shape):
    x = rand(33, *shape, dtype=bf16).contiguous(memory_format=layout)
    function, (_, *weights) = with_leaves(layer, x)
    g = torch.empty_like(x).normal_()

    def both(count):
        y = function(part := x[:count], *weights)
        return y, torch.autograd.grad(y, part, g[:count])[0]

    whole = both(33)
    for count in (1, 3, 33):
        assert_same(both(count), [each[:count] for each in whole])


@each_layer
@pytest.mark.parametrize("shape", [(0, 4, 3), (2, 4, 0), (2, 0, 3)])
def test_an_empty_input_leaves_the_running_statistics_be(layer, shape):
    name, args = call_of(layer, rand(*shape).requires_grad_())
    before = [x.clone() for x in args[1:] if torch.is_tensor(x)]
    weights = [x.requires_grad_() for x in (args[2:4] if layer == "group" else args[3:5])]
    if layer == "group" and REFUSES_EMPTY_GROUPS and shape[0]:
        for ns in (functional, triton_ops):
            with pytest.raises(RuntimeError):
                ns.group_norm(*args)
        return
    y = getattr(triton_ops, name)(*args)
    assert y.shape == shape
    assert_same([x for x in args[1:] if torch.is_tensor(x)], before)
    assert not any(each.any() for each in torch.autograd.grad(y.sum(), weights))


def test_a_gradient_that_only_eps_leaves():
    x, g = 5 * rand(2, 50), rand(2, 50)

    def gradient(ns, dtype):
        leaf = x.to(dtype).requires_grad_()
        return torch.autograd.grad(ns.batch_norm(leaf, None, None, training=True), leaf, g.to(dtype))[
            0
        ].float()

    assert_close(gradient(triton_ops, f32), gradient(functional, f64), rtol=1e-6, atol=0)


def test_training_between_an_evaluation_and_its_backward_pass():
    x, mean, variance = rand(5, 3).requires_grad_(), rand(3), rand(3).abs()
    expected = (variance + 1e-5).rsqrt().expand(5, 3)
    y = triton_ops.batch_norm(x, mean, variance)
    triton_ops.batch_norm(rand(5, 3), mean, variance, training=True)
    assert_close(torch.autograd.grad(y.sum(), x)[0], expected)


BAD = {
    "one value": lambda ns, x, m, v: ns.batch_norm(x[:1, :, :1], m, v, training=True),
    "one position": lambda ns, x, m, v: ns.instance_norm(x[..., :1], m, v),
    "one value in a group": lambda ns, x, m, v: ns.group_norm(x[:1, :, :1], 4),
    "no channels": lambda ns, x, m, v: ns.batch_norm(m.clone(), m, v, training=True),
    "no dim of groups": lambda ns, x, m, v: ns.group_norm(m, 1),
    "groups that do not divide": lambda ns, x, m, v: ns.group_norm(x, 3),
    "negative groups": lambda ns, x, m, v: ns.group_norm(x, -2),
    "a short weight": lambda ns, x, m, v: ns.batch_norm(x, m, v, rand(3), training=True),
    "a short bias": lambda ns, x, m, v: ns.instance_norm(x, m, v, None, rand(3)),
    "a short variance": lambda ns, x, m, v: ns.batch_norm(x, m, v[:3], training=True),
    "a mean alone": lambda ns, x, m, v: ns.batch_norm(x, m, None, training=True),
    "evaluation without statistics": lambda ns, x, m, v: ns.batch_norm(x, None, None),
    "no eps": lambda ns, x, m, v: ns.batch_norm(x, m, v, training=True, eps=0.0),
    "no momentum": lambda ns, x, m, v: ns.batch_norm(x, m, v, training=True, momentum=None),
    "integers": lambda ns, x, m, v: ns.batch_norm(x.long(), None, None, training=True),
    "a mean that requires a gradient": lambda ns, x, m, v: ns.batch_norm(x, rand(4).requires_grad_(), v),
}


@pytest.mark.parametrize("case", BAD)
def test_bad_input_gets_eagers_error_and_writes_nothing(case):
    x, mean, variance = rand(2, 4, 3), rand(4), rand(4).abs()
    with pytest.raises(Exception) as eager:
        BAD[case](functional, x, mean.clone(), variance.clone())
    before = mean.clone(), variance.clone()
    with pytest.raises(eager.type, match="triton_ops") as ours:
        BAD[case](triton_ops, x, mean, variance)
    assert not isinstance(ours.value, triton_ops.FallbackError)
    assert_same((mean, variance), before)


def test_an_unknown_activation_and_statistics_that_overlap():
    x, mean = rand(2, 4, 3), rand(4)
    with pytest.raises(ValueError, match="'tanh'"):
        triton_ops.group_norm(x, 2, activation="tanh")
    with pytest.raises(RuntimeError, match="single memory location"):
        triton_ops.batch_norm(x, mean, mean, training=True)
