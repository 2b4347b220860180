"""Under autocast each op gives eager's types. Fake tensors stand in for a GPU."""

import contextlib

import pytest
import torch
from helpers import DEVICE, assert_same, rand, tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._pytree import tree_leaves, tree_map_only

import registry
import triton_ops
from triton_ops import dtypes, flags

f16, bf16, f32, f64 = dtypes.FLOATS


@contextlib.contextmanager
def autocasting(device, dtype):
    """`torch.autocast` turns itself off where there is no GPU."""
    with torch.autocast(device, enabled=False):
        torch.set_autocast_dtype(device, dtype)
        torch.set_autocast_enabled(device, True)
        yield


def calls_of(entry, a, b, c):
    """Arguments, from three matrices of 4 by 4. Each operand that may be 0-dim is so in some call."""
    index, mask = torch.zeros_like(a, dtype=torch.int64), torch.zeros_like(a, dtype=torch.bool)
    if entry in registry.POINTWISE:
        operands = [mask if k == entry.mask else (a, b, c)[k] for k in range(entry.operands)]
        singles = [entry.single] if entry.single or entry.operands == 1 else [None, *range(entry.operands)]
        return [[x.new_empty(()) if k == single else x for k, x in enumerate(operands)] for single in singles]
    if entry.name == "interpolate":
        modes = {1: "linear", 2: "bicubic", 3: "trilinear"}
        return [
            [a.new_empty(1, 1, *[4] * dims), 3, None, mode]
            for dims in modes
            for mode in ("nearest", "area", modes[dims])
        ]
    if entry in registry.WINDOWS:
        return [[a.new_empty(1, *[4] * int(entry.name[-2])), 2]]
    row, image = b.new_empty(4), a.new_empty(1, 4, 4)
    return {
        **dict.fromkeys(("cat", "stack", "total_norm"), ([[a, b, c]],)),
        **dict.fromkeys(("softmax", "log_softmax"), ([a, 1],)),
        **dict.fromkeys(("layer_norm", "rms_norm"), ([a, [4]], [a, [4], row])),
        "batch_norm": [[a, None, None, None, None, True], [a, row, row, row, row]],
        "group_norm": [[a, 2], [a, 2, row]],
        "instance_norm": [[image], [image, None, None, row]],
        "copy_": [[a, b]],
        "fill_": [[a, b.new_empty(())]],
        "flip": [[a, [0]]],
        "roll": [[a, 1]],
        "pad": [[a, [1, 1]], [a, [1, 1], "reflect"], [a, [1, 1], "replicate"], [a, [1, 1], "circular"]],
        "topk": [[a, 2]],
        "masked_select": [[a, mask]],
        "gather": [[a, 0, index]],
        "index_select": [[a, 0, index.new_zeros(4)]],
        "scatter_add": [[a, 0, index, b]],
        "index_add": [[a, 0, index.new_zeros(4), b]],
        "scatter": [[a, 0, index, b]],
        "scatter_reduce": [[a, 0, index, b, "sum"]],
        "index": [[a, [index]]],
        "index_put": [[a, [index.new_zeros(4)], b]],
        "embedding": [[index, a]],
        "segment_reduce": [[a, "sum"]],
        "bincount": [[a.new_empty(4)], [index.new_zeros(4), a.new_empty(4)]],
        "unfold": [[image, 2]],
        "fold": [[image, 3, 2]],
        "prelu": [[a, row]],
        **dict.fromkeys(("linear_recurrence", "swiglu", "geglu"), ([a, b],)),
        **dict.fromkeys(("add_rms_norm", "add_layer_norm"), ([a, b], [a, b, c.new_empty(4)])),
        "rope": [[a, b, c]],
        "cross_entropy": [[a, index.new_zeros(4)], [a, index.new_zeros(4), row], [a, b]],
        "nll_loss": [[a, index.new_zeros(4)], [a, index.new_zeros(4), row]],
        "linear_cross_entropy": [[a, b, index.new_zeros(4), c.new_empty(4)]],
    }.get(entry.name, [[a]])


def types_from(function, args, kwargs):
    try:
        return [x.dtype for x in tree_leaves(function(*args, **kwargs))]
    except RuntimeError:
        return None


@pytest.mark.parametrize("entry", registry.CATALOG, ids=lambda entry: entry.id)
@pytest.mark.parametrize(("device", "half"), [("cuda", f16), ("cpu", bf16)])
@pytest.mark.filterwarnings("ignore:Mismatch dtype between input and weight")
def test_types_are_eagers(entry, device, half):
    mixes = [(each,) * 3 for each in (half, f32, f64, torch.int64) if each in entry.dtypes]
    if half in entry.dtypes:
        mixes += [(half, f32, half), (f32, half, half), (half, half, f32), (half, f64, f32)]
    seen, compared = set(), 0
    with FakeTensorMode(shape_env=ShapeEnv()), flags.override(allow_fallback=True):
        for mix in mixes:
            for args in calls_of(entry, *(torch.empty(4, 4, dtype=each, device=device) for each in mix)):
                signature = str(tree_map_only(torch.Tensor, lambda x: (x.dtype, x.ndim), args))
                if signature in seen:
                    continue
                seen.add(signature)
                kwargs = (
                    {"offsets": args[0].new_zeros(2, dtype=int)} if "segment" in entry.name else entry.kwargs
                )
                plain = [types_from(f, args, kwargs) for f in (entry.ours, entry.eager)]
                with autocasting(device, half):
                    ours, eager = (types_from(f, args, kwargs) for f in (entry.ours, entry.eager))
                # Where autocast changes nothing we may differ, as fake tensors miss some of eager's checks.
                # CUDA's widens index_put's values to its table's type, which the result's does not show.
                is_cast = eager != plain[1] or (entry.name, device, mix[0]) == ("index_put", "cuda", f32)
                assert eager is None or ours == (eager if is_cast else plain[0]), signature
                compared += ours is not None and ours == eager
    assert compared


@pytest.mark.gpu
def test_promoted_operands_keep_their_values_and_get_gradients():
    x, source = tensor([2.0**-10, 0]).requires_grad_(), tensor([1, 2], bf16).requires_grad_()
    with torch.autocast("cuda", bf16):
        found = triton_ops.scatter_add(x, 0, tensor([0, 0]), source)
    assert found.tolist() == [3 + 2.0**-10, 0]
    assert_same(torch.autograd.grad(found[0], (x, source)), (tensor([1.0, 0]), tensor([1, 1], bf16)))


def test_the_result_of_vmap_keeps_autocasts_type():
    x = rand(3, 4, dtype=bf16)
    with torch.autocast(DEVICE, bf16):
        found = torch.vmap(triton_ops.prod)(x)
    assert_same(found, triton_ops.prod(x, 1, dtype=f32))
