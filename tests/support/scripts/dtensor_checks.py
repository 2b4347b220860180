"""The checks behind test_dtensor.py. As a script: DEVICE RANKS FOLDER CHECK...."""

import functools
import itertools
import math

import custom_ops
import dtensor_harness as harness
import pytest
import torch
import torch.distributed as dist
from dtensor_harness import SHAPE, compare, indices, on_ranks, rand, spread
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.experimental import implicit_replication
from torch.distributed.tensor.placement_types import _StridedShard
from torch.nn import functional

import triton_ops as ours


def indexed(ns, a, at, b):
    ns = ns if ns is ours else torch.ops.aten
    return ns.index(ns.index_put(a, [None, at], b, True), [None, at])


def in_segments(ns, a, lengths):
    return ns.segment_reduce(a, "mean", lengths=lengths, axis=1), ns.bincount(lengths[:, 1])


def calls():
    """For each: the dims of SHAPE along which it works, the call, and its tensors."""
    x, everything = rand, (0, 1, 2)
    yield (), lambda ns, a, b: ns.add(a, b, alpha=2), x(), x()
    yield (), lambda ns, a, b: ns.where(ns.lt(a, 0), ns.silu(a), b), x(3, 5, 4).permute(2, 1, 0), x()
    yield (), lambda ns, a, b: ns.stack([a, b], 1), x(), x()
    yield (1,), lambda ns, a, b: ns.cat([a, b], 1), x(), x(4, 2, 3)
    yield (1,), lambda ns, a, b: ns.linear_recurrence(a, b, 1), x(), x()
    names = "cumsum cumprod logcumsumexp cummax sum mean prod logsumexp amax argmin max any softmax"
    for name in names.split():
        yield (1,), lambda ns, a, name=name: getattr(ns, name)(a, 1), x()
    yield (0, 2), lambda ns, a: ns.vector_norm(a, 2.3, (0, 2), True), x()
    yield everything, lambda ns, a: (ns.prod(a), ns.min(a), ns.argmax(a), ns.roll(a, 7)), x()
    yield everything, lambda ns, a: ns.cumprod(a) if ns is ours else a.flatten().cumprod(0), x()
    yield (2,), lambda ns, a: ns.topk(a, 2), x()
    yield (0,), lambda ns, a: ns.roll(ns.flip(a, [0]), 1, 0), x()
    yield (2,), lambda ns, a: ns.pad(a, [2, -1]), x()
    yield (1,), lambda ns, a, at: ns.gather(a, 1, at), x(), indices(5, 4, 2, 3)
    yield (1,), lambda ns, a, at, b: ns.scatter_add(a, 1, at, b), x(), indices(5, *SHAPE), x()
    yield everything, lambda ns, a, at: ns.index_select(a, 1, at), x(), indices(5, 3)
    yield everything, lambda ns, a, at, b: ns.index_add(a, 0, at, b), x(), indices(4, 4), x()
    yield (1,), lambda ns, a, at, b: ns.scatter_reduce(a, 1, at, b, "amax"), x(), indices(5, *SHAPE), x()
    yield everything, indexed, x(), indices(5, 4), x(4, 3)
    yield everything, lambda ns, at, w: ns.embedding(at, w, padding_idx=1), indices(5, 4, 2), x(5, 3)
    yield everything, in_segments, x(), x().new_tensor([[2, 3]] * 4, dtype=torch.int64)
    yield everything, lambda ns, a, b: (ns.masked_select(a, b), ns.nonzero(b)), x(), x() > 0
    yield (1, 2), lambda ns, a: (ns.pad(a, [2, 1], "reflect"), ns.interpolate(a, 7, mode="linear")), x()
    yield (1, 2), lambda ns, a: (ns.max_pool2d(a, 2, 1), ns.adaptive_avg_pool2d(a, 2)), x(*SHAPE, 2)
    yield (1, 2), lambda ns, a: ns.fold(ns.unfold(a, 2), (3, 2), 2), x(*SHAPE, 2)
    yield everything, lambda ns, a, w, b: ns.layer_norm(a, [3], w, b), x(), x(3), x(3)
    yield everything, lambda ns, a, w, b: ns.batch_norm(a, None, None, w, b, True), x(), x(5), x(5)
    yield everything, lambda ns, a, w, b: ns.group_norm(a, 3, w, b), x(4, 6, 3), x(6), x(6)
    yield (2,), lambda ns, a: ns.instance_norm(a), x()
    yield (1, 2), lambda ns, a: ns.group_norm(a, 2), x(4, 6, 3)
    yield everything, lambda ns, a, w: ns.prelu(a, w), x(), x(5)
    yield everything, lambda ns, a, b, c: ns.addcmul(a, b, c), x(), x(5, 1), x(1)[0]
    yield everything, lambda ns, a, b: ns.sum(ns.cumsum(ns.mul(a, b), 1), 0), x(1, 1, 3), x(3)
    yield (
        everything,
        lambda ns, a: (ns.prod(a, 1), ns.topk(a, 1, 0), ns.stack([a, a]), ns.amax(a, 2)),
        x(1, 2, 3),
    )


@on_ranks(1, 3)
def check_families():
    for dim in range(harness.MESH.size()):
        for number, (along, call, *inputs) in enumerate(calls()):
            try:
                traffic = compare(call, inputs, [spread(x, Shard(dim)) for x in inputs])
                assert dim in along or traffic == ([], []), traffic
            except Exception as error:
                raise AssertionError(f"call {number}, sharded along {dim}") from error


@on_ranks(1, 3)
def check_losses():
    target, weight = indices(5, 4, 3), rand(5).abs()
    target[0, 0] = -100
    for dim in range(min(harness.MESH.size(), 2)):
        for call, labels in (
            (lambda ns, x, t: ns.cross_entropy(x, t), target),
            (
                lambda ns, x, t: ns.cross_entropy(
                    x, t, placed(weight, x), reduction="none", label_smoothing=0.2
                ),
                target,
            ),
            (lambda ns, x, p: ns.cross_entropy(x, p, reduction="sum"), rand()),
            (lambda ns, x, t: ns.nll_loss(x, t, placed(weight, x)), target),
        ):
            x = rand()
            traffic = compare(call, [x, labels], [spread(x, Shard(dim)), spread(labels, Replicate())])
            assert (
                labels is not target
                or max((size for _, size in itertools.chain(*traffic)), default=0) <= 6 * target.numel()
            )

    def fused(ns, hidden, weight, target):
        if ns is ours:
            return ns.linear_cross_entropy(hidden, weight, target)
        return ns.cross_entropy((hidden @ weight.t()).mT, target)

    inputs = rand(4, 3, 2), rand(5, 2), target
    compare(fused, inputs, [spread(x, Shard(0)) for x in inputs])


def placed(whole, like):
    return spread(whole, Replicate()) if isinstance(like, DTensor) else whole


@on_ranks(4)
def check_a_loss_sharded_by_samples_and_by_classes():
    mesh, x, target = init_device_mesh(harness.DEVICE, (2, 2)), rand(3, 51), indices(51, 3)
    for placements in ((Shard(0), Shard(1)), (Shard(1), Shard(1))):
        sharded = [spread(each, *placements, mesh=mesh) for each in (x, target)]
        traffic = compare(lambda ns, x, t: ns.cross_entropy(x, t), [x, target], sharded)
        assert max(size for _, size in itertools.chain(*traffic)) <= 12 * len(x)


@on_ranks(1, 3)
def check_sampling():
    x, ks = rand(4, 50), indices(9, 4) + 1
    for placement in (Shard(0), Shard(1)):
        sharded = spread(x, placement), spread(ks, Replicate())
        found = ours.filter_logits(sharded[0], top_k=sharded[1], top_p=0.9)
        assert torch.equal(found.full_tensor(), ours.filter_logits(x, top_k=ks, top_p=0.9))
        torch.manual_seed(dist.get_rank())
        tokens = ours.sample(sharded[0]).full_tensor()
        torch.manual_seed(0)
        assert torch.equal(tokens, ours.sample(x))


@on_ranks(3)
def check_replicated_weights():
    inputs = rand(), rand(3), rand(3)
    for call in (lambda ns, x, w, b: ns.layer_norm(x, [3], w, b), lambda ns, x, w, b: ns.addcmul(b, x, w)):
        sharded = [spread(x, Shard(0) if x.ndim > 1 else Replicate()) for x in inputs]
        forward, backward = compare(call, inputs, sharded)
        assert not forward and all(size == 3 for _, size in backward)


@on_ranks(1, 3)
def check_running_statistics():
    x, start = rand(), rand(2, 5).abs()
    for name, training in itertools.product(("batch_norm", "instance_norm"), (True, False)):
        for of_input, of_stats in itertools.product((Shard(0), Shard(1)), (Shard(0), Replicate())):
            whole, sharded = list(start.clone()), [spread(each, of_stats) for each in start]
            expected = getattr(functional, name)(x, *whole, None, None, training)
            found = getattr(ours, name)(spread(x, of_input), *sharded, None, None, training)
            torch.testing.assert_close([each.full_tensor() for each in (found, *sharded)], [expected, *whole])


@on_ranks(3)
def check_mixed_placements():
    def in_parts(x):
        return DTensor.from_local(x / harness.MESH.size(), harness.MESH, [Partial()])

    a, b = rand(), rand()
    for sharded in ([spread(a, Shard(0)), spread(b, Shard(1))], [in_parts(a), spread(b, Shard(2))]):
        compare(lambda ns, a, b: ns.sum(ns.mul(ns.exp(a), b), 0), [a, b], sharded)


@on_ranks(1, 3)
def check_your_own_ops():
    def call(ns, gate, up):
        return (custom_ops.swiglu if ns is ours else custom_ops.swiglu_in_torch)(gate, up)

    for up in (rand(), rand() > 0):
        inputs = [rand(), up]
        assert compare(call, inputs, [spread(x, Shard(0)) for x in inputs]) == ([], [])


@on_ranks(1, 3)
def check_fused_ops():
    def either(fused, plain):
        return lambda ns, *operands: (fused if ns is ours else plain)(*operands)

    def recurrence(ns, a, b, initial):
        if ns is ours:
            return ns.linear_recurrence(a, b, 2, reverse=True, initial=initial)
        return ns.linear_recurrence(*(torch.cat([initial[..., None], x.flip(2)], 2) for x in (a, b)), 2)[
            ..., 1:
        ].flip(2)

    x, even = rand, (4, 5, 2)
    for call, inputs in (
        (lambda ns, *operands: ns.add_rms_norm(*operands), [x(), x(), x(3)]),
        (lambda ns, *operands: ns.add_layer_norm(*operands), [x(), x(), x(3), x(3)]),
        (lambda ns, a, b: (ns.swiglu(a, b), ns.geglu(a, b)), [x(), x()]),
        (lambda ns, *operands: ns.rope(*operands), [x(*even), x(5, 2), x(5, 2)]),
        (either(custom_ops.gated_rms_norm, custom_ops.gated_rms_norm_in_torch), [x(), x(), x(3)]),
        (recurrence, [x(), x(), x(4, 5)]),
    ):
        for dim in (0, 2):
            sharded = [spread(each, Shard(dim) if len(each) == 4 else Replicate()) for each in inputs]
            forward, _ = compare(call, inputs, sharded)
            assert dim or not forward, forward


@on_ranks(2, 3)
def check_sums_exchange_partial_results():
    x = rand(4, 50)
    for name in ("sum", "mean"):
        traffic = compare(lambda ns, x, name=name: getattr(ns, name)(x, 1), [x], [spread(x, Shard(1))])
        assert traffic == ([("all_reduce", 4)], [])
    halves = torch.tensor([60000.0, 60000, -60000, -60000, 1, 2], dtype=torch.half, device=harness.DEVICE)
    assert ours.sum(spread(halves, Shard(0))).full_tensor() == 3
    counts = torch.full((4, 2), 100, dtype=torch.int8, device=harness.DEVICE)
    for dtype in (None, torch.int8, torch.bool):
        compare(lambda ns, x, dtype=dtype: ns.sum(x, 0, dtype=dtype), [counts], [spread(counts, Shard(0))])


@on_ranks(2, 3)
def check_norms_exchange_partial_results():
    x = rand(4, 6)
    x[0, 0] = x[1, 0] = x[3, 0] = 9  # ties, unevenly spread
    for p in (2.3, 3, 2, 1, 0.5, -1.5, math.inf, -math.inf):
        forward, backward = compare(lambda ns, x, p=p: ns.vector_norm(x, p, 0), [x], [spread(x, Shard(0))])
        assert forward == [("all_gather", 6)]
        assert backward == ([("all_reduce", 6)] if math.isinf(p) else [])
    assert ours.vector_norm(spread(x, Shard(0)), 0).full_tensor() == 24


@on_ranks(2, 3)
def check_moments_exchange_partial_results():
    x = rand(4, 6)
    for name in ("var", "std_mean"):
        forward, _ = compare(lambda ns, x, name=name: getattr(ns, name)(x, 0), [x], [spread(x, Shard(0))])
        assert forward == [("all_gather", 4 * 6)]
    huge = torch.tensor([1e300, 2e300, 3e300], dtype=torch.float64, device=harness.DEVICE)
    assert ours.std(spread(huge, Shard(0))).full_tensor().item() == pytest.approx(1e300)


@on_ranks(2, 3)
def check_gradients_of_norms_that_overflow():
    for dtype in (torch.float16, torch.float32, torch.float64):
        for p in (2, 3):
            x = spread(
                torch.full((2**p,), torch.finfo(dtype).max, dtype=dtype, device=harness.DEVICE), Shard(0)
            )
            (found,) = torch.autograd.grad(ours.vector_norm(x.requires_grad_(), p), x)
            torch.testing.assert_close(found.full_tensor().tolist(), [2.0 ** (1 - p)] * 2**p)


@on_ranks(1, 2, 3)
def check_norms_keep_precision_and_range():
    x = rand(7)
    for p in (math.pi, 3.0):  # in fp32, p would cost 8 digits
        found = ours.vector_norm(spread(x, Shard(0)), p).full_tensor()
        torch.testing.assert_close(found, torch.linalg.vector_norm(x, p), rtol=1e-14, atol=0)
    for p, (dtype, scale) in itertools.product(
        (2, 7.5), [(torch.float32, 1e30), (torch.float32, 1e-30), (torch.half, 1e4)]
    ):
        y = (x * scale).to(dtype)
        found = ours.vector_norm(spread(y, Shard(0)), p).full_tensor()
        torch.testing.assert_close(
            found, torch.linalg.vector_norm(y.double(), p).to(dtype), atol=0, rtol=2 * torch.finfo(dtype).eps
        )


@on_ranks(2, 3)
def check_total_norm():
    inputs = [rand(4, 3), rand(5), rand(1, 7), rand(2)]
    for p in (2, 2.3, -1, math.inf):

        def call(ns, *tensors, p=p):
            return (
                ours.total_norm(tensors, p)
                if ns is ours
                else ns.vector_norm(torch.cat([x.flatten() for x in tensors]), p)
            )

        sharded = list(map(spread, inputs, [Shard(0), Replicate(), Shard(0), Shard(0)]))
        assert compare(call, inputs, sharded)[0] == [("all_gather", 1)]


@on_ranks(2, 3)
def check_cumsum_exchanges_totals():
    for size, reverse, exclusive in ((4, False, False), (50, True, False), (7, False, True)):

        def call(_, x, reverse=reverse, exclusive=exclusive):
            return ours.cumsum(x, 1, reverse=reverse, exclusive=exclusive)

        x = rand(3, size)
        assert compare(call, [x], [spread(x, Shard(1))]) == ([("all_gather", 3)],) * 2
    for x in (rand(600) > 0, torch.ones(600, dtype=torch.bfloat16, device=harness.DEVICE)):
        found = ours.cumsum(spread(x, Shard(0)))
        assert found.placements == (Shard(0),) and torch.equal(
            found.full_tensor(), x.double().cumsum(0).to(found.dtype)
        )


@on_ranks(1, 3)
def check_writes():
    a, b = rand(), rand()
    parts = DTensor.from_local(a / harness.MESH.size(), harness.MESH, [Partial()])
    for target in (spread(a, Shard(0)), spread(a, Shard(1)), spread(a, Replicate()), parts):
        placements = target.placements
        assert ours.cumsum_(ours.mul_(target, spread(b, Shard(0))), 1) is target
        torch.testing.assert_close(target.full_tensor(), (a * b).cumsum(1))
        torch.testing.assert_close(ours.exp(spread(b, Shard(0)), out=target).full_tensor(), b.exp())
        assert target.placements == placements
    compare(
        lambda ns, a, b: (ours.mul_ if ns is ours else torch.mul)(ns.sin(a), b),
        [a, b],
        [spread(x, Shard(0)) for x in (a, b)],
    )
    saved = ours.sqrt(spread(a, Shard(0)).requires_grad_())
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        ours.sum(ours.add_(saved, 1)).backward()


@on_ranks(3)
def check_errors_on_all_ranks():
    x = spread(rand(), Shard(0))
    for call, words in (
        (lambda: ours.add(x, rand()), "mixed torch.Tensor and DTensor"),
        (lambda: ours.add(x, spread(rand(2, 5, 3), Shard(0))), "do not broadcast"),
        (lambda: ours.sum(x, 0, out=x), "cannot be resized"),
        (lambda: ours.topk(x, 5, 0), "out of range"),
    ):
        with pytest.raises(RuntimeError, match=words):
            call()


@on_ranks(3)
def check_inference_mode_and_a_smaller_mesh():
    x, mesh = rand(), DeviceMesh(harness.DEVICE, [0])
    with torch.inference_mode():
        found = ours.layer_norm(ours.cumsum(spread(x, Shard(0)), 0), 3)
        torch.testing.assert_close(found.full_tensor(), functional.layer_norm(x.cumsum(0), [3]))
    found = ours.sum(spread(x, Shard(0), mesh=mesh), 0)
    assert found.shape == SHAPE[1:]
    torch.testing.assert_close(found.to_local(), x.new_empty(0) if dist.get_rank() else x.sum(0))


@on_ranks(3)
def check_empty_tensors_and_plain_operands():
    x = rand(0, 4)
    compare(lambda ns, x: ours.cumsum(x) if ns is ours else x.flatten().cumsum(0), [x], [spread(x, Shard(0))])
    x, w = rand(), rand(3).requires_grad_()
    with implicit_replication():
        (gradient,) = torch.autograd.grad(ours.sum(ours.mul(spread(x, Shard(0)), w)), w)
    torch.testing.assert_close(gradient, x.sum((0, 1)))
    assert all(
        map(torch.equal, (y.full_tensor() for y in ours.where(spread(x > 0, Shard(0)))), torch.where(x > 0))
    )


@on_ranks(3)
def check_fallbacks_with_gradients():
    def call(ns, x, w):
        return ns.abs(ns.cumsum(ns.mul(ns.mul(ns.mul(x, w), 1j), w), 0))  # a kernel, then complex numbers

    inputs = [rand(), rand(3)]
    with ours.flags.override(allow_fallback=True):
        compare(call, inputs, [spread(inputs[0], Shard(0)), spread(inputs[1], Replicate())])


@on_ranks(3)
def check_a_new_global_size_with_the_same_shard():
    torch.compiler.reset()
    compiled = torch.compile(lambda x: ours.mean(ours.cumsum(x, 0), 0), backend="aot_eager", dynamic=False)
    for x in (rand(6, 3), rand(5, 3)):
        torch.testing.assert_close(compiled(spread(x, Shard(0))).full_tensor(), x.cumsum(0).mean(0))


@on_ranks(3)
def check_second_order():
    def call(ns, x):
        return torch.autograd.grad(ns.vector_norm(ns.cumsum(ns.silu(x), 0), 3), x, create_graph=True)

    x = rand()
    compare(call, [x], [spread(x, Shard(0))])


@on_ranks(4)
def check_two_mesh_dims():
    mesh, x = init_device_mesh(harness.DEVICE, (2, dist.get_world_size() // 2)), rand(8, 5)
    for placements in (
        [Shard(0), Shard(1)],
        [Shard(1)] * 2,
        [Replicate(), Shard(0)],
        [_StridedShard(0, split_factor=2), Shard(0)],
    ):
        for dim in (0, 1):

            def call(ns, x, dim=dim):
                return (
                    ns.cumsum(ns.sin(x), dim),
                    ns.vector_norm(x, 3, dim),
                    ns.sum(x, dim),
                    ns.softmax(x, dim),
                )

            compare(call, [x], [spread(x, *placements, mesh=mesh)])
        found = ours.total_norm(
            [spread(x, *placements, mesh=mesh), spread(x, Shard(0), Replicate(), mesh=mesh)]
        )
        torch.testing.assert_close(found.full_tensor(), x.norm() * 2**0.5)


def _compiled(backend, call, inputs):
    torch.compiler.reset()
    sharded = [spread(x, Shard(0) if x.ndim > 1 else Replicate()) for x in inputs]
    compare(call, inputs, sharded, functools.partial(torch.compile, backend=backend, fullgraph=True))


@on_ranks(3)
def check_compiled():
    def call(ns, x, w):
        y = ns.cumsum(ns.mul(ns.silu(x), w), 0)
        return y, ns.vector_norm(y, 2.3, 0), ns.vector_norm(y, 3, 0), ns.topk(y, 2)[0], ns.sum(y)

    _compiled("aot_eager", call, [rand(4, 3), rand(3)])


@on_ranks(1, 2)
def check_inductor():
    """The second time from the cache on disk, which ranks with equal shards must not share."""
    for _ in range(2):
        _compiled("inductor", lambda ns, x: ns.cumsum(x, 0), [rand(6, 3)])


if __name__ == "__main__":
    harness.main()
