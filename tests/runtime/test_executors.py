"""The launcher in C++, with its plans for ranges of sizes, against fresh plans in the Python executor."""

import contextlib
import math
import random

import pytest
import torch
from fake_driver import Launched
from sample_calls import COVERED, sample_call

import triton_ops
from triton_ops._compat import language
from triton_ops.library import native
from triton_ops.library.execute import execute
from triton_ops.library.op import DynamicShapeOp
from triton_ops.ops.indexing import base as indexing
from triton_ops.routing import api as routing, policy
from triton_ops.routing.aten import aten_mappings
from triton_ops.runtime import executor
from triton_ops.runtime.launch import wrap
from triton_ops.testing.compare import tensors_in
from triton_ops.testing.recorded import shrinking
from triton_ops.testing.recorded.calls import map_specs, specs_in
from triton_ops.testing.recorded.replay import Replay

pytestmark = pytest.mark.skipif(not language.INTERPRETING, reason="on a GPU, all tests run the launcher")

MOST_INSTRUCTIONS = 500
ROUTED = {str(mapping.aten) for mapping in routing.policy(route="all").mappings}
OPS = [
    name
    for name in COVERED
    if name.startswith("triton_ops.")
    or (name in ROUTED and routing._has_own_kernel(aten_mappings()[name], "CPU"))
    if "bincount" not in name and "segment_reduce_backward" not in name  # which only call other ops
]


def without_values(spec):
    """Its pages are never touched, so it can be large."""
    shape, strides, offset = spec.view
    span = offset + 1 + sum((size - 1) * stride for size, stride in zip(shape, strides) if size)
    return torch.empty(span, dtype=spec.dtype).as_strided(shape, strides, offset)


def at_other_sizes(replay, rng):
    """The call, and more with the same pattern of layouts: neighbours, multiples of vectors, and far larger."""
    yield replay.named
    gate, sizes = replay.our_call(*arguments(replay, replay.named))[0].op.gate, {}
    for turn in range(8):
        for size in range(70):
            choices = [size + 1, size + 2, size * 2, size * 8, size * 16 + 1, size * rng.randrange(2, 40)]
            sizes[size] = size if size < 2 else sizes[size] + 8 if turn % 2 else rng.choice(choices)
        if (named := shrinking.resized(gate, replay.named, sizes)) is None:
            continue
        with contextlib.suppress(RuntimeError, IndexError, ValueError, TypeError):
            for out, output in zip(replay._outs, replay.outputs(named)):
                named[out] = shrinking.reshaped(named[out], output.layout.shape)
            if sum(math.prod(each.view.shape) for each in specs_in(named)) < 2**27:
                yield named


def arguments(replay, named):
    return replay.arranged(map_specs(without_values, named), "cpu")


def comparable(launches, inputs, results):
    """Addresses become their tensor's place among the inputs, the results, or the scratch in order of use."""
    names = {x.data_ptr(): f"result{k}" for k, x in enumerate(results)}
    names |= {x.data_ptr(): f"input{k}" for k, x in enumerate(inputs)} | {0: "null"}

    def plain(parameter, word):
        word = word.data_ptr() if isinstance(word, torch.Tensor) else word
        if parameter.type[0] == "*":
            return names.setdefault(word, f"scratch{len(names)}")
        return wrap(word, int(parameter.type[1:]))

    layouts = [(x.shape, x.stride(), x.dtype) for x in results if x.numel()]
    return layouts, [
        (x.variant, x.programs, list(map(plain, x.variant.parameters, x.arguments))) for x in launches
    ]


@pytest.mark.parametrize("op", OPS)
def test_both_make_the_same_launches(op, driver, fresh_plans, guard_lengths, monkeypatch):
    rng, in_python, interpret = random.Random(op), [], executor.interpret
    replay = Replay(sample_call(op, rng))
    counts = isinstance(replay.our_call(*arguments(replay, replay.named))[0].op, DynamicShapeOp)
    driver.interprets = counts  # those read a count back, so their kernels must run
    monkeypatch.setattr(indexing, "is_on_host", lambda _: False)

    def noted(variant, programs, rows, words):
        in_python.append(Launched(variant, programs, words))
        if counts:
            interpret(variant, programs, rows, words)

    for named in at_other_sizes(replay, rng) if not counts else [replay.named]:
        args, kwargs = replay.made(named, 0, "plain") if counts else arguments(replay, named)
        overload, values, outs = replay.our_call(args, kwargs)
        if overload.op.prefers_aten(values) or overload.op.checks_elements(values):
            continue
        driver.launches.clear(), in_python.clear()
        with triton_ops.enabled(include=[op], route="all") if replay.mapping else contextlib.nullcontext():
            found = tensors_in(replay._handle(*args, **kwargs))
        overload = policy.below_aten(overload, policy.label(replay.mapping)) if replay.mapping else overload
        if not driver.launches and replay.mapping and triton_ops.report(reset=True).fallbacks:
            assert isinstance(policy.our_call(replay.mapping, policy.Mode.ALWAYS, args, kwargs), str)
            continue
        with monkeypatch.context() as patch:
            patch.setattr(native, "run", lambda *_: None)
            patch.setattr(executor, "interpret", noted)
            result = execute(overload, values, outs)
        result = replay.mapping.as_atens((overload, values, outs), result) if replay.mapping else result
        expected = [x for x in tensors_in(result) if x.numel()]
        inputs = tensors_in((args, kwargs))
        found = [x for x in found if x.numel()]
        assert driver.launches or not found
        assert comparable(driver.launches, inputs, found) == comparable(in_python, inputs, expected)
    # Each call runs them all. `size in range(...)` in a planner would add one for each element.
    assert max(guard_lengths, default=0) <= MOST_INSTRUCTIONS
