"""The inputs that the gate makes up reach the places where kernels go wrong."""

import json

import pytest
import torch
from torch.nn import functional

from triton_ops import reporting
from triton_ops.testing import subjects
from triton_ops.testing.recorded.calls import parse
from triton_ops.testing.recorded.replay import Replay


def dense(*shape, dtype="float32"):
    return {"shape": shape, "dtype": dtype}


X = dense(64, 64)
FAULTS = {
    "small inputs": ("expm1", [X], lambda x: x.where(x.abs() < 0.2, x.expm1())),
    "no shift": ("logsumexp", [X, [1]], lambda x, dim: x.exp().sum(dim).log()),
    "no threshold": ("softplus", [X], lambda x: x.exp().log1p()),
    "large inputs": ("gelu", [X], lambda x: functional.gelu(x).where(~x.isfinite() | (x < 6), 0)),
    "never equal": ("eq.Scalar", [dense(64, 64, dtype="int64"), -100], lambda x, _: x != x),
    "not strict": ("lt.Scalar", [X, 512.5], torch.le),
    "last tie": ("argmax", [X, 1], lambda x, dim: 63 - x.flip(dim).argmax(dim)),
    "derivative at 0": ("relu", [X], lambda x: x.where(~(x < 0), 0)),
    "last bit": ("clone", [X], lambda x: x * (1 + 2**-23)),
    "no copy": ("clone", [X], lambda x: x),
    "lost term": ("sum", [dense(2**22)], lambda x: x.sum() - x[0].detach()),
    "no stride": (
        "im2col",
        [dense(8, 3, 224, 224), [16, 16], [1, 1], [0, 0], [16, 16]],
        lambda x, *window: functional.unfold(x, *window[:3])[
            ..., : functional.unfold(x, *window).shape[-1]
        ].clone(),
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_plausible_fault_fails(fault, monkeypatch):
    name, args, wrong = FAULTS[fault]

    def planted(mapping, *args):
        reporting.counter(name, "triton", "planted").calls += 1
        return wrong(*args)

    monkeypatch.setattr(subjects, "_through", planted)
    replay = Replay(parse(json.dumps({"op": f"aten.{name}", "args": args}), 1))
    with pytest.raises(AssertionError, match=r"elements differ|shares memory"):
        replay.check(replay.fitted(2**22 if name == "sum" else 2**14), 2**70, thorough=True)
