"""torch's pooling, resizing and padding under enable()."""

import random

import pytest
import torch
from helpers import assert_same, rand
from torch.nn import functional
from torch.testing import assert_close
from window_calls import CALLS, KINDS, both, channels_last, random_call

import triton_ops
from triton_ops.testing.compare import real_strides, tensors_in

pytestmark = pytest.mark.usefixtures("router")


def routed():
    rows = triton_ops.report(reset=True).rows
    assert not [row for row in rows if row.where == "aten" and "channels last" not in row.why]
    return {row.op.removeprefix("aten.") for row in rows}


def step(function, x):
    results = tensors_in(function(x := x.detach().requires_grad_()))
    return [*results, *torch.autograd.grad(results[0], x, results[0].detach())]


@pytest.mark.parametrize("layout", [torch.Tensor.contiguous, channels_last], ids=["planes", "pixels"])
@pytest.mark.parametrize("name", CALLS)
def test_both_passes_are_ours_with_eagers_values_and_strides(name, layout):
    (_, eager), x = both(name), layout(rand(2, 4, 5, 6))
    with triton_ops.enabled(include=KINDS):
        found = step(eager, x)
    assert [each.stride() for each in found] == [each.stride() for each in step(eager, x)]
    assert_close(
        found, step(eager, x.contiguous())
    )  # with channels last, some of eager's gradients are wrong
    assert name == "circular" or sum(op.endswith("_backward") for op in routed()) == 1


@pytest.mark.parametrize("kind", KINDS)
def test_strides_are_eagers_in_any_number_of_dims(kind):
    rng, ran = random.Random(kind), 0
    while ran < 6:
        name, x, kwargs = random_call(rng, kind, [torch.float32])

        def call(x, name=name, kwargs=kwargs):
            return getattr(functional, name)(x, **kwargs)

        try:
            expected = step(call, x)
        except RuntimeError:
            continue
        with triton_ops.enabled(include=KINDS):
            found = step(call, x)
        assert list(map(real_strides, found)) == list(map(real_strides, expected)), (name, x.stride(), kwargs)
        ran += bool(routed())


def test_without_a_gradient_no_indices_are_made_and_a_circular_pad_is_one_kernel():
    x = rand(2, 4, 5, 6)
    for name, op in (("max_pool", "max_pool2d"), ("circular", "_pad_circular")):
        expected = both(name)[1](x)
        with triton_ops.enabled(include=KINDS):
            assert_same(both(name)[1](x), expected)
        assert routed() == {op}


@pytest.mark.parametrize(
    "name", ["adaptive_max_pool", "adaptive_avg_pool", "bicubic", "antialias", "reflect"]
)
def test_gradients_that_eager_refuses_as_not_deterministic(name):
    (ours, eager), x = both(name), rand(2, 4, 5, 6)
    expected = step(ours, x)
    torch.use_deterministic_algorithms(True)
    try:
        with triton_ops.enabled(include=KINDS):
            assert_same([step(eager, x), step(ours, x)], [expected] * 2)
    finally:
        torch.use_deterministic_algorithms(False)


def test_images_of_bytes_go_to_aten_and_are_counted():
    x = rand(1, 3, 4, 4, dtype=torch.uint8)
    expected = functional.interpolate(x, scale_factor=2)
    with triton_ops.enabled(include=KINDS):
        assert_same(functional.interpolate(x, scale_factor=2), expected)
    assert ("aten.upsample_nearest2d", "aten", "dtype uint8") in {
        (row.op, row.where, row.why) for row in triton_ops.report().rows
    }


@pytest.mark.parametrize(
    "name", ["max_pool2d", "max_pool", "avg_pool1d", "adaptive_avg_pool2d", "interpolate", "pad"]
)
def test_the_public_names_choose_both_passes(name):
    chosen = {str(mapping.aten) for mapping in triton_ops.routing.api.policy(include=name).mappings}
    assert any("backward" in each for each in chosen) and not all("backward" in each for each in chosen)


def test_changing_sizes_share_their_plans(driver, guard_lengths):
    with triton_ops.enabled(include="interpolate"):
        for length in range(101, 141, 2):
            found = step(
                lambda x: functional.interpolate(x, scale_factor=2, mode="linear"), x := rand(1, 2, length)
            )
            assert found[0].shape[-1] == 2 * length
    assert_close(found, step(lambda x: functional.interpolate(x, scale_factor=2, mode="linear"), x))
    assert len(guard_lengths) <= 4
