"""The monoid of cumsum. A run's sum may overflow where no prefix does, as in [-max, max, max].

So a float sum is kept twice: as it is, and scaled by 2**-64. The scaled one lacks the digits of tiny terms,
and counts only where the plain one is not finite. Nothing branches, so infinities and NaN cost no time.
"""

import torch
import triton.language as tl

from triton_ops._compat.language import jit
from triton_ops.kernels.common import lookback
from triton_ops.kernels.common.conversion import convert
from triton_ops.kernels.common.states import POSITION, accumulator
from triton_ops.kernels.scan import monoids
from triton_ops.kernels.scan.monoids import Monoid, Segmentwise


@jit
def _is_finite(x: tl.tensor) -> tl.tensor:
    return tl.abs(x) < float("inf")


@jit
def _either(plain: tl.tensor, scaled: tl.tensor) -> tl.tensor:
    return tl.where(_is_finite(plain), plain, scaled * 2.0**64)


@jit
def _add_both(a: tl.tensor, a_scaled: tl.tensor, b: tl.tensor, b_scaled: tl.tensor) -> tl.tuple:
    return a + b, a_scaled + b_scaled


@jit
def _total(steps: tl.tuple, options: tl.constexpr, types: tl.tuple) -> tl.tuple:
    """Backwards: the compiler would otherwise keep the partial sums for `_results`, beside the inputs."""
    plain = convert(steps[len(steps) - 1][0], types[0])
    scaled = plain * 2.0**-64
    for k in tl.static_range(2, len(steps) + 1):
        x = convert(steps[len(steps) - k][0], types[0])
        plain, scaled = plain + x, scaled + x * 2.0**-64
    return plain, scaled


@jit
def _results(before: tl.tuple, steps: tl.tuple, options: tl.constexpr, exclusive: tl.constexpr) -> tl.tuple:
    plain, scaled = before
    results: tl.tuple = ()
    running: tl.tensor = None
    for k in tl.static_range(len(steps)):
        x = convert(steps[k][0], plain.dtype)
        running = x if k == 0 else running + x
        earlier = _either(plain, scaled)
        plain, scaled = before[0] + running, scaled + x * 2.0**-64
        results += ((earlier if exclusive else _either(plain, scaled),),)
    return results, (plain, scaled)


# fp32 holds any bf16 times 2**-16 exactly, and in that unit no segment overflows.


@jit
def _running_bf16(steps: tl.tuple) -> tl.tuple:
    sums = (convert(steps[0][0], tl.float32) * 2.0**-16,)  # type: tl.tuple
    for k in tl.static_range(1, len(steps)):
        sums += (sums[k - 1] + convert(steps[k][0], tl.float32) * 2.0**-16,)
    return sums


@jit
def _total_bf16(steps: tl.tuple, options: tl.constexpr, types: tl.tuple) -> tl.tuple:
    total = _running_bf16(steps)[len(steps) - 1]
    return total, total * 2.0**-64


@jit
def _results_bf16(
    before: tl.tuple, steps: tl.tuple, options: tl.constexpr, exclusive: tl.constexpr
) -> tl.tuple:
    start, sums = _either(*before), _running_bf16(steps)
    results: tl.tuple = ((start * 2.0**16,),) if exclusive else ()
    for k in tl.static_range(len(steps) - exclusive):
        results += (((start + sums[k]) * 2.0**16,),)
    return results, _add_both(*before, *_total_bf16(steps, options, ()))


@jit
def _to_words(state: tl.tuple) -> tl.tuple:
    """Only the sum that counts goes on the workspace. A spare bit says which it is."""
    words = lookback.to_words((tl.where(_is_finite(state[0]), state[0], state[1]),))
    return [word | (~_is_finite(state[0])).to(tl.int64) << 33 for word in words]


@jit
def _from_words(words: tl.tuple, like: tl.tuple) -> tl.tuple:
    (x,) = lookback.from_words(words, (like[0],))
    is_scaled = (words[0] & 1 << 33) != 0
    return tl.where(is_scaled, float("inf"), x), tl.where(is_scaled, x, x * 2.0**-64)


def _can_overflow(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype != torch.float16


def total(dtype: torch.dtype) -> Monoid:
    if not _can_overflow(dtype):
        return monoids.total(dtype)
    wide = accumulator(dtype)
    rules = (_total_bf16, _results_bf16) if dtype == torch.bfloat16 else (_total, _results)
    workspace = monoids.Workspace((wide,), _to_words, _from_words)
    return Monoid(
        None, _add_both, None, (wide, wide), (0, 0), segmentwise=Segmentwise(*rules), workspace=workspace
    )


@jit
def _keyed(x: tl.tensor, key: tl.tensor, position: tl.tensor, types: tl.tuple) -> tl.tuple:
    x = convert(x, types[0])
    return x, x * 2.0**-64, key.to(types[2])


@jit
def _add_within_run(
    a: tl.tensor, a_scaled: tl.tensor, a_key: tl.tensor, b: tl.tensor, b_scaled: tl.tensor, b_key: tl.tensor
) -> tl.tuple:
    plain, key = monoids.add_within_run(a, a_key, b, b_key)
    return plain, monoids.add_within_run(a_scaled, a_key, b_scaled, b_key)[0], key


@jit
def _if_first(
    plain: tl.tensor, scaled: tl.tensor, key: tl.tensor, inputs: tl.tuple, position: tl.tensor
) -> tl.tuple:
    return (tl.where(key == position, _either(plain, scaled), 0),)


def run_totals(dtype: torch.dtype) -> Monoid:
    """Of (x, indices), scanning backwards: sums each run of equal indices into its first element."""
    wide = accumulator(dtype)
    state = (wide, wide, POSITION)
    return Monoid(_keyed, _add_within_run, _if_first, state, (0, 0, -1), costly=True, padding=(0, -1))
