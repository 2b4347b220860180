"""torch's own samples and error inputs."""

import pytest
import torch
from helpers import DEVICE, assert_matches

import registry
import triton_ops
from triton_ops import dtypes

SAMPLED = (torch.bool, torch.int32, torch.bfloat16, torch.float32)


def opinfo_of(entry):
    from torch.testing._internal.common_methods_invocations import op_db  # slow, and freezes torch.backends

    return next(info for info in op_db if (info.name, info.variant_test_name) == entry.opinfo)


def call_of(entry, sample):
    args = [sample.input, *sample.args]
    if entry.takes_condition and len(args) > 1:  # the OpInfo follows Tensor.where
        args[:2] = args[1], args[0]
    return args, {**entry.kwargs, **sample.kwargs} if entry.family == "pointwise" else sample.kwargs


def unfused_error(args, kwargs):
    """The interpreter has no fused multiply-add, so it rounds alpha * other."""
    if DEVICE == "cuda" or "alpha" not in kwargs or not args[1].is_floating_point() or not args[1].numel():
        return 0
    return torch.finfo(torch.float32).eps * abs(kwargs["alpha"]) * args[1].abs().max().item()


@pytest.mark.parametrize(
    ("entry", "dtype"),
    [
        pytest.param(entry, dtype, id=f"{entry.id}-{dtypes.short_name(dtype)}")
        for entry in registry.OPS
        for dtype in SAMPLED
        if entry.opinfo and dtype in entry.dtypes
    ],
)
def test_samples(entry, dtype):
    samples = list(opinfo_of(entry).sample_inputs(DEVICE, dtype))
    assert samples
    for sample in samples:
        args, kwargs = call_of(entry, sample)
        if kwargs.get("dtype") == torch.bool and entry.family == "scan":  # a sample that eager refuses too
            for function in (entry.eager, entry.ours):
                with pytest.raises(NotImplementedError):
                    function(*args, **kwargs)
            continue
        assert_matches(entry.ours, entry.eager, *args, atol=unfused_error(args, kwargs), **kwargs)


def test_error_inputs():
    infos = [(entry, opinfo_of(entry)) for entry in registry.OPS if entry.opinfo]
    errors = [
        (entry, error)
        for entry, info in infos
        if info.error_inputs_func
        for error in info.error_inputs(DEVICE)
        if "up to 64 dims" not in error.error_regex  # a limit that we do not have
    ]
    assert errors
    for entry, error in errors:
        args, kwargs = call_of(entry, error.sample_input)
        with pytest.raises(error.error_type) as raised:
            entry.ours(*args, **kwargs)
        assert not isinstance(raised.value, triton_ops.FallbackError)
