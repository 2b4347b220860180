"""What the sweep over the ends of each dtype's range shares: its inputs, its error bound, and its ways to run.

References are in NumPy's long double, which has 11 more bits than fp64 and reaches 1e±4932.
The interpreter runs a quick form, and the GPU the whole.
"""

import contextlib
from typing import NamedTuple

import numpy as np
import plans
import pytest
import torch
from helpers import DEVICE

import triton_ops
from triton_ops import dtypes
from triton_ops._compat import language

WHOLE = DEVICE == "cuda"
WAYS = ("kernel", "fallback", "compiled")
ULPS = 16
"""Of the type of the computation. docs/reference/numerics.md states the bound."""

each_float = pytest.mark.parametrize("dtype", dtypes.FLOATS, ids=dtypes.short_name)


class Exact(NamedTuple):
    value: np.ndarray
    """NaN where any result will do."""
    size: np.ndarray | float = 0
    """The sum of the magnitudes of the terms that make up the value, where those may cancel."""


def wide(x):
    return x.detach().cpu().double().numpy().astype(np.longdouble)


def rounded(values, dtype):
    """A tensor on the CPU. Finite values stay finite."""
    values, most = np.asarray(values, np.longdouble), torch.finfo(dtype).max
    values = np.where(np.isinf(values), values, np.clip(values, -most, most))
    return torch.from_numpy(values.astype(np.float64)).to(dtype)


def scales(dtype):
    """Subnormal, the least normal, 1 and the largest, and where squares begin to underflow and overflow."""
    info = torch.finfo(dtype)
    scales = (info.tiny * info.eps * 64, info.tiny, info.tiny**0.5 / 16, 1, info.max**0.5 * 4, info.max)
    return [np.longdouble(scale) for scale in scales]


def rows(dtype, length, seed=0):
    """Finite rows: at each scale random, of one sign, and constant; then mixed scales, and large masks."""
    rng, info, found = np.random.default_rng(seed), torch.finfo(dtype), []
    for scale in scales(dtype):
        draw = rng.uniform(-1, 1, (2, length))
        found += [draw[0] * scale, (0.5 + abs(draw[1]) / 2) * scale, np.full(length, -scale)]
    found += [rng.uniform(-1, 1, length) * rng.choice(scales(dtype), length) for _ in range(2)]
    found.append(np.where(np.arange(length) < (length + 1) // 2, info.max, info.min))
    for mask in (-1e9, info.min):
        for masked in (np.arange(length) < length - 2, rng.random(length) < 0.5):
            found.append(np.where(masked, mask, rng.normal(size=length)))
    found += [rng.normal(size=length) * spread for spread in (10, 100)]
    return rounded(np.stack(found), dtype)


def pairs(*tables):
    """Each row of each table beside each row of the others."""
    picks = torch.meshgrid(*(torch.arange(len(table)) for table in tables), indexing="ij")
    return [table[pick.flatten()] for table, pick in zip(tables, picks)]


@contextlib.contextmanager
def on_the_cpu():
    with pytest.MonkeyPatch.context() as patch, triton_ops.flags.override(allow_fallback=True):
        patch.setattr(language, "INTERPRETING", False)
        with plans.fresh():
            yield


def run(way, function, inputs, incoming=None):
    """The result, and with an `incoming` gradient also those of the inputs."""
    device = "cpu" if way == "fallback" else DEVICE
    if way == "compiled":
        torch.compiler.reset()
        function = torch.compile(function, fullgraph=True, backend="inductor" if WHOLE else "aot_eager")
    triton_ops.report(reset=True)
    with on_the_cpu() if way == "fallback" else contextlib.nullcontext():
        inputs = [x.detach().to(device).requires_grad_(incoming is not None) for x in inputs]
        found = [function(*inputs)]
        if incoming is not None:
            found += torch.autograd.grad(found[0], inputs, incoming.to(device))
    assert way != "fallback" or not triton_ops.report().kernel_calls
    return found


def assert_within_bound(label, found, exact, *inputs):
    """A result too large for its type must be infinite. `inputs` are shown beside the worst element."""
    info, noise = torch.finfo(found.dtype), ULPS * torch.finfo(dtypes.compute_type(found.dtype)).eps
    ours, (true, size) = wide(found), np.broadcast_arrays(*exact)
    assert ours.shape == true.shape, label
    with np.errstate(all="ignore"):
        allowed = (info.eps + noise) * (abs(true) + np.longdouble(info.tiny)) + noise * size
        allowed = np.where(np.isinf(true), 0, allowed)
        reached = np.where(np.isinf(ours) & (np.sign(ours) * true + allowed >= info.max), true, ours)
        excess = np.nan_to_num(abs(reached - true) / allowed, nan=np.inf)
    excess[np.isnan(true) | np.isnan(allowed) | (reached == true)] = 0
    if wrong := int((excess > 1).sum()):
        at = tuple(map(int, np.unravel_index(excess.argmax(), excess.shape)))
        shown = [x[at[:1]].flatten()[:8].tolist() for x in inputs]
        pytest.fail(
            f"{label}: {wrong} of {true.size} are wrong. At {at} it is {ours[at]!s}, not {true[at]!s}, "
            f"which is {excess[at]:.3g} times the bound. Inputs: {shown}",
            pytrace=False,
        )
