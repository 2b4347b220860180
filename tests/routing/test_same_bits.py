"""What a result's bits must not depend on: the batch, and whether aten stood in for our kernel."""

import functools
import itertools

import pytest
import torch
from helpers import DEVICE, rand
from launches import launch_of, launches_of, meta
from special_values import special_values
from torch.nn import functional

import triton_ops
from triton_ops import dtypes
from triton_ops.kernels.normalize.args import Args
from triton_ops.library.op import Op
from triton_ops.routing.aten import aten_mappings
from triton_ops.runtime import cache
from triton_ops.testing.compare import tensors_in

bf16, f32 = torch.bfloat16, torch.float32
BATCHES = (1, 2, 3, 16, 17, 512, 8192, 2**17, 2**21)
LENGTHS = (2, 3, 8, 20, 32, 96, 500, 768, 1001, 4096, 9001, 11008, 32768, 50257, 128256, 2**20 + 8)


def order_of_terms(launch):
    """All that decides in which order a program joins a row's elements."""
    if isinstance(args := launch.args[-1], Args):
        return launch.warps, args.tile, args.chunks.value
    *_, tile, _, chunks = launch.args
    return launch.warps, tile._replace(eviction="", vectors=tile.vectors[-1]), chunks.value


@pytest.mark.parametrize("dtype", [f32, bf16], ids=str)
@pytest.mark.parametrize(
    "op", ["sum", "mean", "var", "vector_norm", "logsumexp", "prod", "softmax", "_layer_norm"]
)
def test_a_rows_plan_does_not_depend_on_its_batch(op, dtype):
    params = {"softmax": {"dim": 1}, "_layer_norm": {"rank": 1, "eps": 1e-5}}.get(op, {"dim": [1]})
    others = (None, None) if op == "_layer_norm" else ()
    for length in LENGTHS:
        plans = [launch_of(op, meta(rows, length, dtype=dtype), *others, **params) for rows in BATCHES]
        orders = {tuple(map(order_of_terms, launches_of(plan))) for plan in plans}
        assert len(orders) == 1, length


def with_gradient(function, x):
    y = function(x := x.detach().requires_grad_())
    return y, *torch.autograd.grad(y, x, y.detach().flip(-1))


ROW_OPS = {
    "layer_norm": lambda x: with_gradient(lambda x: functional.layer_norm(x, x.shape[1:]), x),
    "rms_norm": lambda x: functional.rms_norm(x, x.shape[1:]),
    "softmax": lambda x: with_gradient(lambda x: x.softmax(-1), x),
    "topk": lambda x: x.round().topk(min(8, x.shape[1])),
    "mean": lambda x: x.mean(-1),
    "var": lambda x: x.var(-1),
    "norm": lambda x: x.norm(dim=-1),
}


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [f32, bf16], ids=str)
@pytest.mark.parametrize("op", ROW_OPS)
def test_a_routed_row_does_not_depend_on_its_batch(op, dtype):
    for length in (3, 96, 4096, 9001, 128256):
        x = rand(min(2**25 // length, 2**21), length, dtype=dtype)
        with triton_ops.enabled():
            whole = tensors_in(ROW_OPS[op](x))
            for rows in (1, 3, 64):
                for part, of_whole in zip(tensors_in(ROW_OPS[op](x[:rows])), whole):
                    assert torch.equal(part, of_whole[:rows]), (length, rows)


def bits(x):
    return x.contiguous().view(-1).view(torch.uint8)


def values(dtype):
    return torch.cat([special_values(dtype), rand(95, dtype=dtype), rand(64, dtype=dtype)])[:128]


def binary(op, a, b):
    yield functools.partial(op, a[:, None], b)
    yield functools.partial(op, a, b.flip(0))
    if a.dtype == b.dtype:
        yield from (functools.partial(op, a, number) for number in (1, 3, 0.1, -0.0, 1e-30, 70000.0))


def calls_of(name, a, b):
    """Of each op for which aten may stand in."""
    mask, index = rand(128, dtype=torch.bool), torch.randperm(128, device=DEVICE)
    alone = {
        "_fill": [lambda: a.clone().fill_(0.1), lambda: a.clone().fill_(1)],
        "masked_fill": [lambda: a.masked_fill(mask, 0.1), lambda: a.masked_fill(mask, 1)],
        "flip": [lambda: a.flip(0)],
        "roll": [lambda: a.roll(3)],
        "pad": [lambda: functional.pad(a, (1, 2), value=0.1), lambda: functional.pad(a, (1, 2))],
        "gather": [lambda: a.gather(0, index)],
        "index_select": [lambda: a.index_select(0, index)],
        "index": [lambda: a[index - 128]],
        "index_put": [
            lambda: a.index_put((index,), a.flip(0)),
            lambda: a.index_put((index[:9],), a[3].cpu()),
        ],
        "scatter": [lambda: a.scatter(0, index, a), lambda: a.scatter(0, index[:9], 0.1)],
        "embedding": [lambda: functional.embedding(index, a[:, None])],
        "masked_select": [lambda: a[mask.nonzero()[:, 0]], lambda: a.masked_select(mask)],
        "unfold": [lambda: functional.unfold(a.view(1, 2, 8, 8), 3, padding=1)],
        **{each: [functools.partial(getattr(torch, each), a)] for each in UNARY},
    }
    if name in alone:
        return alone[name] if a.dtype == b.dtype else []
    mixed = {
        "_copy": [lambda: torch.empty_like(a).copy_(b), lambda: a.new_empty(128, 128).copy_(b[:, None])],
        "where": [lambda: torch.where(mask, a, b), lambda: torch.where(mask, a, 0.1)],
        "cat": [lambda: torch.cat([a, b])],
    }
    return mixed[name] if name in mixed else list(binary(getattr(torch, name), a, b))


UNARY = ("logical_not", "bitwise_not", "isnan", "isinf", "isfinite", "any", "all", "nonzero")
STAND_INS = sorted(
    {mapping.op.name for mapping in aten_mappings().values() if mapping.op.same_bits} - {"stack"}
)
PAIRS = [(dtype, dtype) for dtype in (*dtypes.FLOATS, torch.int64, torch.bool)]
PAIRS += [(bf16, f32), (f32, torch.int64)]


@pytest.mark.gpu
@pytest.mark.parametrize("name", STAND_INS)
def test_where_aten_may_stand_in_it_gives_our_very_bits(name):
    compared, differing = 0, []
    for pair in itertools.product(dtypes.SUPPORTED, repeat=2) if name == "_copy" else PAIRS:
        for position, call in enumerate(
            calls_of(name, *map(values, pair))[: 1 if pair not in PAIRS else None]
        ):
            try:
                expected = call()
            except (RuntimeError, TypeError):
                continue
            with pytest.MonkeyPatch.context() as patch, triton_ops.enabled(route="all"):
                claims = claimed(patch)
                found = call()
            if claims and all(claims):
                compared += 1
                if not torch.equal(bits(found), bits(expected)):
                    at = (bits(found) != bits(expected)).nonzero()[0].item() // found.itemsize
                    differing.append(
                        (pair, position, at, found.flatten()[at].item(), expected.flatten()[at].item())
                    )
    assert compared and not differing


def claimed(patch):
    """Notes for each call whether aten could have stood in, and has it wait for our kernel instead."""
    claims, gives = [], Op.gives_eagers_bits
    patch.setattr(Op, "gives_eagers_bits", lambda op, values: claims.append(gives(op, values)))
    cache.clear()
    return claims
