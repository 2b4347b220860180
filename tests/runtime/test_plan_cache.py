"""The launcher's cache: its key, its guards, its bound, and which calls may have a plan."""

import itertools
import math
import random

import pytest
import torch
from fake_driver import on_the_fake_driver
from helpers import DEVICE, assert_same, rand, report_rows, tensor

import triton_ops
from triton_ops._compat import language
from triton_ops.runtime import cache
from triton_ops.runtime.native import launcher

pytestmark = pytest.mark.usefixtures("driver", "fresh_plans")
bf16, f64, i8 = torch.bfloat16, torch.float64, torch.int8


def random_call(rng):
    """Calls that are alike but for one thing that the key, a guard or a limit must tell apart."""
    dtype, size = rng.choice([torch.float32, bf16, i8]), rng.choice([1, 2, 8, 9])
    memory = torch.arange(64, device=DEVICE).to(dtype)
    start, step = rng.choice([0, 1, 4, 16, 32]), rng.choice([1, 1, 2])
    x, y = memory[16 : 16 + size], memory[start : start + size * step : step]
    numbers = [True, 0, 1, 2, -3, 200, 1000, 2**40, 0.0, -0.0, 2.5, 1e-42, 1e39, math.inf, math.nan]
    number, other = rng.choice(numbers), rng.choice([torch.tensor(2.5, dtype=f64), torch.tensor(3), y])
    ns = rng.choice([torch, triton_ops])
    method = torch.Tensor if ns is torch else ns
    return memory, rng.choice(
        [
            lambda: ns.mul(x, number),
            lambda: ns.mul(x, other),
            lambda: ns.add(x, y, alpha=number),
            lambda: method.add_(x, y),
            lambda: method.copy_(x, other),
            lambda: ns.masked_fill(x, y > 17, number),
            lambda: ns.remainder(x, number or 1),
            lambda: ns.mean(x.view(1, -1), 1),
        ]
    )


def outcome(seed):
    rng = random.Random(seed)
    memory, call = random_call(rng)
    flags = {name: rng.random() < 0.8 for name in ("use_stride_compute_kernel", "allow_fallback")}
    torch.set_default_dtype(rng.choice([torch.float32, f64]))
    try:
        with triton_ops.flags.override(**flags, force_int64_index=DEVICE == "cpu" and rng.random() < 0.2):
            with torch.inference_mode(rng.random() < 0.2):
                result = call()
        return result.dtype, result.stride(), repr(result.tolist()), repr(memory.tolist())
    except RuntimeError as error:
        return type(error), str(error), repr(memory.tolist())
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.long
def test_a_cached_call_equals_a_fresh_one(fresh_plans):
    seeds = range(600 if language.INTERPRETING else 150)
    with triton_ops.enabled(include=["mul", "add", "copy", "masked_fill", "remainder", "mean"]):
        cached, planned = list(map(outcome, seeds)), fresh_plans.misses
        for seed, found in zip(seeds, cached):
            cache.clear()
            assert outcome(seed) == found, seed
    assert fresh_plans.misses - planned > 1.2 * planned, "the first pass must have used its cache"


SITES = {
    "rope": lambda n: rand(2, n, 4, 16).transpose(1, 2) * rand(n, 16),
    "a cache of keys": lambda n: torch.cat([rand(1, 2, n, 64), rand(1, 2, 1, 64)], 2),
    "a mask": lambda n: rand(2, n, n) + rand(200, 200)[:n, :n],
    "in place": lambda n: rand(2, n, 64)[..., :32].add_(rand(32)),
    "two halves": lambda n: torch.Tensor.mul_(*rand(n, 64).chunk(2, -1)),
    "a mean": lambda n: rand(n, 64).mean(),
    "a variance": lambda n: rand(2, n, 64).var(1),
    "a bias gradient": lambda n: rand(2, n, 64).sum((0, 1)),
    "a norm": lambda n: torch.layer_norm(rand(2, n, 64), [64]),
    "a scan": lambda n: rand(2, n).cumsum(1),
    "a router": lambda n: rand(n, 64).topk(2),
}


@on_the_fake_driver
@pytest.mark.parametrize("site", SITES)
def test_a_plan_serves_a_range_of_sizes(site, driver, fresh_plans):
    driver.interprets = False
    with triton_ops.enabled(
        include=["mul", "add", "cat", "mean", "var", "sum", "layer_norm", "cumsum", "topk"]
    ):
        for length in range(70, 200):
            SITES[site](length)
    assert len(driver.launches) >= 130 and fresh_plans.misses <= 8


@on_the_fake_driver
def test_blocks_of_two_changing_sizes_take_few_plans(driver, fresh_plans):
    driver.interprets = False
    for a, b in itertools.product(range(100, 124), repeat=2):
        triton_ops.sum(rand(3, b, a).permute(2, 1, 0), 2)
    assert fresh_plans.misses <= 16


def test_a_new_number_is_no_new_plan(fresh_plans):
    x = rand(5)
    with triton_ops.enabled(include="addcdiv"):
        found = [torch.addcdiv(x, x, x, value=0.1 * step) for step in range(1, 9)]
    torch.testing.assert_close(found, [x + 0.1 * step for step in range(1, 9)])
    assert fresh_plans.misses == 1


def test_a_plan_can_be_printed(fresh_plans):
    triton_ops.nonzero(tensor([0, 1, 1]))
    lines = [line.strip() for line in str(fresh_plans.made[0]).splitlines()]
    assert lines[0].startswith("compaction, 32-bit, on ") and lines[-1] == "return buffer3"
    assert lines[-4:-2] == ["count = buffer0[-1]", "buffer3 = empty([count, 1], [1, count], int64)"]


def test_the_cache_is_bounded(monkeypatch, driver):
    x = rand(3)
    with monkeypatch.context() as patch:
        patch.setattr(launcher, "CAPACITY", 5)
        launcher.start(driver.table if driver else launcher.shared.cuda_driver())
        for shift in range(20):
            assert_same(triton_ops.roll(x, shift, 0), x.roll(shift, 0))
        size = launcher.module.size()
    launcher.start(driver.table if driver else launcher.shared.cuda_driver())
    assert size == 5


def test_calls_that_never_recur_stop_being_planned(fresh_plans):
    x = rand(4)
    expected = [x.roll(shift, 0) for shift in range(200)]
    with triton_ops.enabled():
        found = [x.roll(shift, 0) for shift in range(200)]
    assert_same(found, expected)
    assert (
        fresh_plans.misses <= 70
        and report_rows()["aten.roll", "aten", "too many kinds of call to repay their plans"]
    )


@on_the_fake_driver
def test_a_gather_takes_few_guards(guard_lengths):
    x, index = rand(3, 40), tensor([[0, 1]] * 3)
    with triton_ops.enabled():
        x.gather(1, index)
    assert report_rows() == {("aten.gather", "triton", "elements, 32-bit"): 1} and max(guard_lengths) < 100


def test_a_cleared_cache_starts_with_fresh_credit(fresh_plans):
    x = rand(4)
    with triton_ops.enabled():
        for shift in range(100):
            x.roll(shift, 0)
        fresh_plans.clear(), report_rows()
        for shift in range(50):
            x.roll(shift, 0)
    assert {where for _, where, _ in report_rows()} == {"triton"}


def test_large_calls_repay_their_plans(driver):
    small, large = rand(4), torch.empty(1 << 26, device=DEVICE)
    if driver:
        driver.interprets = False
    with triton_ops.enabled():
        for shift in range(100):
            small.roll(shift, 0)
        report_rows()
        for shift in range(1, 6):
            large.roll(shift, 0)
    assert {where for _, where, _ in report_rows()} == {"triton"}
