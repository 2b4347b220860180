import json
import math
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import DEVICE, rand, run_python

import triton_ops
from triton_ops.testing import record
from triton_ops.testing.recorded.replay import load


@pytest.fixture
def path(tmp_path):
    return tmp_path / "calls.jsonl"


def lines_of(path):
    def refuse(name):
        raise AssertionError(f"{name} is not JSON")

    return [json.loads(line, parse_constant=refuse) for line in path.read_text().splitlines()]


def ops_of(path):
    return [line["op"] for line in lines_of(path)]


def test_the_format(path):
    x = rand(4, 6, dtype=torch.bfloat16)[1:, ::2]
    with record(path, source="model"):
        for _ in range(3):
            torch.add(x, 2.5, alpha=2)
    tensor = {"shape": [3, 3], "stride": [6, 2], "offset": 6, "dtype": "bfloat16"}
    assert lines_of(path) == [
        {
            "version": 1,
            "source": "model/fwd",
            "op": "aten.add.Tensor",
            "args": [tensor, 2.5],
            "kwargs": {"alpha": 2},
            "count": 3,
        }
    ]


def test_numbers_survive_and_stay_apart(path):
    numbers = [
        math.inf,
        -math.inf,
        math.nan,
        0.0,
        -0.0,
        1,
        1.0,
        True,
        0.1,
        2**62 + 1,
        5e-324,
        complex(1, math.inf),
    ]
    x = rand(3, dtype=torch.float64)
    with record(path):
        for number in numbers * 2:
            x * number
    assert [line["count"] for line in lines_of(path)] == [2] * len(numbers)
    assert [repr(replay.named["other"]) for replay in load(path)] == list(map(repr, numbers))


def test_a_model_forward_and_backward_then_replayed(path):
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.GELU(), torch.nn.Dropout()).to(DEVICE)
    optimizer, x = torch.optim.AdamW(model.parameters(), foreach=False), rand(4, 8)
    with record(path):
        triton_ops.sum(triton_ops.mish(model(x)).half() * torch.tensor(2.0)).backward()
        optimizer.step()
    sources = {line["op"]: line["source"] for line in lines_of(path)}
    assert sources["aten.addmm.default"] == sources["triton_ops.mish.default"] == "calls/fwd"
    assert sources["aten.gelu_backward.default"] == sources["triton_ops._derivative.default"] == "calls/bwd"
    covered = [replay for replay in load(path) if not replay.not_covered]
    assert {"aten.addcdiv_.default", "aten._to_copy.default", "triton_ops._derivative.default"} <= {
        replay.call.op for replay in covered
    }
    for replay in covered:
        replay.check(replay.fitted(None), 0, thorough=True)


WITH_PRIVATE_OPS = {
    "softmax": (1,),
    "log_softmax": (0,),
    "logsumexp": (1,),
    "vector_norm": (2.3, 1),
    "std": (0,),
    "layer_norm": ([40],),
    "rms_norm": ([40],),
    "prod": (1,),
    "cumprod": (1,),
    "logcumsumexp": (1,),
}


@pytest.mark.parametrize("name", WITH_PRIVATE_OPS)
def test_the_private_ops_of_a_backward_pass_replayed(path, name):
    with record(path):
        result = getattr(triton_ops, name)(rand(6, 40).requires_grad_(), *WITH_PRIVATE_OPS[name])
        result.backward(torch.ones_like(result))
    replays = [each for each in load(path) if "triton_ops._" in each.call.op and not each.not_covered]
    assert replays
    for replay in replays:
        replay.check(replay.fitted(None), 0, thorough=True)


def test_inference_mode_gives_the_same_calls(path):
    x, found = rand(4, 6), []
    for mode in (torch.no_grad, torch.inference_mode):
        with mode(), record(path):
            x.t().contiguous().half().square()
        found.append(ops_of(path))
    assert found[0] == found[1] and "aten._to_copy.default" in found[0]


def test_a_compiled_function(path, fresh_compiler):
    compiled, x = torch.compile(lambda x: x.sin() + 1, backend="aot_eager"), rand(3)
    with record(path):
        compiled(x)
    assert ops_of(path) == ["aten.sin.default", "aten.add.Tensor"]


def test_what_has_no_form_is_not_covered(path):
    x, sparse = rand(3), rand(3).to_sparse()
    with record(path):
        sparse * 2
        x.cpu().to("meta") + 1
        x.normal_(generator=torch.Generator(DEVICE))
    reasons = {replay.call.op: replay.not_covered for replay in load(path)}
    assert reasons["aten.mul.Tensor"] == "it takes a tensor that is not strided"
    assert reasons.get("aten._to_copy.default") == (None if DEVICE == "cpu" else "a transfer between devices")
    assert "aten.add.Tensor" not in reasons
    assert reasons["aten.normal_.default"]


@pytest.mark.gpu
def test_calls_on_the_cpu_beside_a_gpu(path):
    x, step = rand(3), torch.zeros(())
    with record(path):
        x * step.add_(1)
    counter, scaled = load(path)
    assert counter.not_covered == "it ran on the CPU beside a GPU" and not scaled.not_covered
    scaled.check(scaled.fitted(None), 0, thorough=True)


def test_a_call_that_raises_is_left_out(path):
    x, y = rand(2), rand(3)
    with record(path), pytest.raises(RuntimeError):
        x.neg() + y
    assert ops_of(path) == ["aten.neg.default"]


def in_another_thread(x):
    with ThreadPoolExecutor() as pool:
        pool.submit(x.neg).result()


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        (in_another_thread, "another thread"),
        (lambda x: in_another_thread(x[:1]), "another thread"),
        (lambda x: in_another_thread(torch.randn(3, device=DEVICE)), "another thread"),
        (lambda x: in_another_thread(torch.ones_like(x)), "another thread"),
        (lambda x: x.to("meta") + 1, "meta tensors"),
    ],
)
def test_a_block_without_a_call_keeps_the_earlier_file(path, step, cause):
    x = rand(3)
    path.write_text("earlier")
    with pytest.raises(RuntimeError, match=f"saw no call.*calls.jsonl.*{cause}"), record(path):
        step(x)
    assert path.read_text() == "earlier" and os.listdir(path.parent) == [path.name]


@pytest.mark.parametrize("interruption", [KeyboardInterrupt, ValueError])
def test_an_interruption_keeps_the_earlier_file(path, interruption):
    path.write_text("earlier")
    with pytest.raises(interruption), record(path):
        rand(3)
        raise interruption
    assert path.read_text() == "earlier" and os.listdir(path.parent) == [path.name]


def test_a_full_disk_keeps_the_earlier_file(path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    path.write_text("earlier")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"No space.*calls\.jsonl"), record(path):
        rand(3)
    assert path.read_text() == "earlier" and os.listdir(path.parent) == [path.name]


KILLED = """
import os, signal, sys, torch, triton_ops
with triton_ops.testing.record(sys.argv[1]):
    torch.ones(3) + 1
    os.kill(os.getpid(), signal.SIGKILL)
"""


def test_a_kill_keeps_the_earlier_file(path):
    path.write_text("earlier")
    assert run_python("-c", KILLED, str(path)).returncode == -signal.SIGKILL
    assert path.read_text() == "earlier" and os.listdir(path.parent) == [path.name]


def test_a_bad_path_fails_before_the_model_runs(tmp_path):
    for bad in (tmp_path, tmp_path / "missing" / "calls.jsonl"):
        with pytest.raises(OSError), record(bad):
            pytest.fail("it ran")


def test_a_link_stays_a_link(path):
    (link := path.with_name("link")).symlink_to(path)
    with record(link):
        rand(3)
    assert link.is_symlink() and lines_of(path)
