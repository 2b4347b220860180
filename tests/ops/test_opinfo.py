"""torch's own samples and error inputs."""

import math

import pytest
import torch
from helpers import DEVICE, assert_matches, opinfo_of

import registry
import triton_ops
from triton_ops import dtypes

ENTRIES = [
    entry
    for entry in (*registry.POINTWISE, *registry.LAYOUTS, *registry.SCANS, *registry.REDUCTIONS)
    if entry.opinfo
]


def sampled(entry):
    """In the interpreter, most pointwise ops get one dtype here, and all in test_pointwise_values.py."""
    chosen = [
        dtype for dtype in (torch.bool, torch.int32, torch.bfloat16, torch.float32) if dtype in entry.dtypes
    ]
    return chosen if DEVICE == "cuda" or entry in registry.OPS else chosen[-1:]


def call_of(entry, sample):
    args = [sample.input, *sample.args]
    if entry.mask == 0 and len(args) > 1:  # the OpInfo follows Tensor.where
        args[:2] = args[1], args[0]
    return args, {**entry.kwargs, **sample.kwargs} if entry.family == "pointwise" else sample.kwargs


def unfused_error(entry, args, kwargs):
    """The interpreter rounds alpha * other, and eager on the CPU takes addcmul's factors in another order."""
    if DEVICE == "cuda" or not (("alpha" in kwargs and entry.operands == 2) or entry.name == "addcmul"):
        return 0
    term = math.prod(args[1:], start=kwargs.get("alpha", kwargs.get("value", 1)))
    return (
        torch.finfo(torch.float32).eps * term.abs().max().item()
        if term.is_floating_point() and term.numel()
        else 0
    )


@pytest.mark.parametrize(
    ("entry", "dtype"),
    [
        pytest.param(entry, dtype, id=f"{entry.id}-{dtypes.short_name(dtype)}")
        for entry in ENTRIES
        for dtype in sampled(entry)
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
        assert_matches(entry.ours, entry.eager, *args, atol=unfused_error(entry, args, kwargs), **kwargs)


def test_error_inputs():
    infos = [(entry, opinfo_of(entry)) for entry in ENTRIES]
    errors = [
        (entry, error)
        for entry, info in infos
        if info.error_inputs_func
        for error in info.error_inputs(DEVICE)
        if "up to 64 dims" not in error.error_regex  # a limit that we do not have
        and not any(
            isinstance(x, complex) or (torch.is_tensor(x) and x.is_complex()) for x in error.sample_input.args
        )
    ]
    assert errors
    for entry, error in errors:
        args, kwargs = call_of(entry, error.sample_input)
        with pytest.raises(error.error_type) as raised:
            entry.ours(*args, **kwargs)
        assert not isinstance(raised.value, triton_ops.FallbackError)
