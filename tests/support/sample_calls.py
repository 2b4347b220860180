"""A random valid call of any overload that the gate covers."""

import re

import torch

from triton_ops import dtypes, iterator
from triton_ops._compat.dispatcher import arguments_of
from triton_ops.library.register import OVERLOADS
from triton_ops.library.schema import REQUIRED
from triton_ops.routing.aten import aten_mappings
from triton_ops.testing import View, random_view
from triton_ops.testing.recorded.calls import Call, TensorSpec
from triton_ops.testing.recorded.replay import Replay

HANDLES = {name: mapping.aten for name, mapping in aten_mappings().items()}
HANDLES |= {
    name: each.handle
    for name, each in OVERLOADS.items()
    if name.startswith("triton_ops.") and not each.name.startswith("_") and "Scalars" not in name
}
# torch's Python functions, which are our references, have no `out=` beside such numbers.
COVERED = sorted(
    name for name in HANDLES if not re.search(r"_ops\.(bitwise|remainder|where).*\.Scalar\w*_out", name)
)

SHAPES = ((5, 6, 33), (3, 16, 40), (2, 67, 8), (4, 4, 4))
BY_NAME = {
    "rounding_mode": ["floor", "trunc", None],
    "approximate": ["none", "tanh"],
    "mode": ["constant", "reflect", "replicate", "circular"],
    "k": [1, 3],
    "decimals": [0, 1],
    "pad": [[1, 2], [0, -1, 3, 0]],
    "shifts": [[2]],
    "dims": [[1]],
    "kernel_size": [[2, 2]],
    **dict.fromkeys(("dilation", "stride"), ([1, 1],)),
    "padding": [[0, 0], [1, 1]],
    "output_size": [[4, 12]],
    "ord": [2.0, 1.0, 2.3, "inf"],
    "p": [2.0, 3.0],
    "min_val": [-1, 0],
    "max_val": [1, 6],
    "sparse_grad": [False],
    "reduce": ["sum", "prod", "mean", "amax", "amin"],
    "eps": [1e-5],
    "output_mask": [
        [True, True, True],
        [True, False, True],
        [False, True, False],
        [True, True],
        [True, False],
    ],
    "memory_format": [None, "contiguous_format"],
    **dict.fromkeys(("layout", "device", "pin_memory"), (None,)),
}
BY_TYPE = {
    "number": [2, 0.1, 3, 1.5],
    "float": [0.5],
    "bool": [False, True],
    "int": [0, 1, -1],
    "List[int]": [[0], [-1], [0, 2]],
    "ScalarType": ["float32", "float64", "bfloat16"],
}


def _of_a_channel_norm(name, rng):
    """Its arguments must fit together too closely for chance."""
    (batch, _, length), groups, dtype = rng.choice(SHAPES), 2, rng.choice(dtypes.FLOATS)
    shape, is_cudnn, is_group = (batch, 6, length), "cudnn" in name, "group" in name
    wide = dtype if is_group else dtypes.compute_type(dtype)
    sizes = {"N": batch, "C": 6, "HxW": length, "group": groups, "num_groups": groups}
    fixed = sizes | {"eps": 1e-5, "epsilon": 1e-5, "output_mask": rng.choice(BY_NAME["output_mask"][:3])}

    def value(argument):
        if argument.name in ("input", "grad_out", "grad_output"):
            view = View(shape, (6 * length, length, 1))
            return TensorSpec(
                view if is_cudnn or "native_group" in name else random_view(rng, shape, False), dtype
            )
        if argument.name in ("mean", "rstd"):
            return TensorSpec(View((batch, groups), (groups, 1)), wide)
        if argument.name == "reserveSpace":
            return TensorSpec(View((0,), (1,)), torch.uint8)
        if "Tensor" in argument.type:
            return TensorSpec(View((6,), (1,)), wide)
        found = fixed[argument.name] if argument.name in fixed else rng.choice(BY_TYPE[argument.type])
        return tuple(found) if isinstance(found, list) else found

    replay = Replay(Call(name, tuple(map(value, arguments_of(HANDLES[name]))), {}))
    return None if replay.not_covered else replay.call


def _of_windows(name, rng):
    """Its sizes and lists must all have one number of dims."""
    dims = int(found[1]) if (found := re.search(r"(\d)d", name)) else 2
    dtype, lead, sizes = rng.choice(dtypes.FLOATS), (2, rng.choice([3, 4])), (6, 5, 8)[:dims]
    window = {"kernel_size": 3, "stride": 2, "padding": 1, "dilation": 1}
    resized = [(size + 1) // 2 for size in sizes]
    fixed = {name: [n] * dims for name, n in window.items()}
    if "pad" in name:
        fixed["padding"] = fixed["pad"] = [1, 2] * dims
        resized = [size + 3 for size in sizes]
    fixed |= {"output_size": resized, "input_size": [*lead, *sizes], "ceil_mode": False}
    fixed["divisor_override"] = rng.choice([None, 2])

    def value(argument):
        if argument.type == "Tensor":
            shape = (*lead, *(sizes if argument.name in ("self", "input") else resized))
            return TensorSpec(
                random_view(rng, shape, False), torch.int64 if argument.name == "indices" else dtype
            )
        found = fixed.get(argument.name, rng.random() < 0.5 if "bool" in argument.type else None)
        return tuple(found) if isinstance(found, list) else found

    replay = Replay(Call(name, tuple(map(value, arguments_of(HANDLES[name]))), {}))
    return None if replay.not_covered else replay.call


def _with_indices(name, rng):
    """Of advanced indexing, embeddings and segments, whose shapes follow from each other."""
    dtype, kind, count = rng.choice(dtypes.FLOATS), rng.choice([torch.int32, torch.int64]), rng.choice([3, 7])
    rows, width, is_flat = 9, rng.choice([5, 8]), "bincount" in name

    def spec(*shape, dtype=dtype):
        return TensorSpec(random_view(rng, shape, False), dtype)

    index, bounds = spec(count, dtype=kind), rng.choice(["lengths", "offsets"])
    given = {
        "self": index if is_flat else spec(rows, rows, width),
        "indices": None
        if "segment" in name
        else index
        if "embedding" in name
        else (index, spec(1, dtype=kind)),
        **{each: spec(rows, width) for each in ("weight", "data")},
        **{each: spec(count, width) for each in ("values", "grad_output", "grad", "output")},
        bounds: spec(count + (bounds == "offsets"), dtype=kind),
        "weights": rng.choice([None, spec(count)]),
        "reduce": rng.choice(["sum", "mean", "max", "prod"]),
        **{"num_weights": rows, "padding_idx": rng.choice([-1, 2]), "minlength": 4, "axis": 0},
        **{"sparse": False, "unsafe": True},
    }
    arguments = [each for each in arguments_of(HANDLES[name]) if not each.is_out]
    named = {x.name: given.get(x.name, rng.random() < 0.5 if x.type == "bool" else None) for x in arguments}
    args = tuple(named.pop(each.name) for each in arguments if not each.keyword_only)
    return None if Replay(call := Call(name, args, named)).not_covered else call


def _of_logits(name, rng):
    """Of the losses and of sampling."""
    dtype, reduction = rng.choice(dtypes.FLOATS), rng.choice([0, 1, 2])
    shape = (2, 5, 4, 3) if "2d" in name else (3, rng.choice([33, 64]))
    samples = (shape[0], *shape[2:])

    def spec(*shape, dtype=dtype):
        if "2d" in name:
            return TensorSpec(View(shape, iterator.contiguous_strides(shape)), dtype)
        return TensorSpec(random_view(rng, shape, False), dtype)

    given = {
        "self": spec(*shape),
        "target": spec(*samples, dtype=torch.int64),
        "weight": rng.choice([None, spec(shape[1])]),
        "grad_output": spec(*samples * (reduction == 0)),
        "total_weight": spec(),
        "top_ps": rng.choice([None, spec(*samples)]),
        **{
            "reduction": reduction,
            "ignore_index": rng.choice([-100, 1]),
            "label_smoothing": rng.choice([0.0, 0.2]),
        },
        **{"top_k": 7, "min_p": rng.choice([None, 0.01])},
    }
    arguments = [each for each in arguments_of(HANDLES[name]) if not each.is_out]
    named = {each.name: given.get(each.name) for each in arguments}
    args = tuple(named.pop(each.name) for each in arguments if not each.keyword_only)
    return None if Replay(call := Call(name, args, named)).not_covered else call


def _of_a_slice(name, rng):
    shape, dim, step = (4, 6, 18), rng.choice([0, 1, -1]), rng.choice([1, 2])
    where = (rng.choice([0, 1, -3]), rng.choice([3, 2**63 - 1]), step)[: 1 if "select" in name else 3]
    part = (torch.select if "select" in name else torch.ops.aten.slice)(torch.empty(shape), dim, *where)
    g = TensorSpec(random_view(rng, tuple(part.shape), False), rng.choice(dtypes.FLOATS))
    return Call(name, (g, shape, dim, *where), {})


def _attempt(name, rng):
    if re.search("(slice|select)_backward", name):
        return _of_a_slice(name, rng)
    if re.search("_loss|logits", name):
        return _of_logits(name, rng)
    if re.search(r"\.index\.|index_put|embedding|segment|bincount", name):
        return _with_indices(name, rng)
    if re.search(r"pool|upsample|_pad\d|_pad_circular", name):
        return _of_windows(name, rng)
    if re.search("(batch|group|instance)_norm", name):
        return _of_a_channel_norm(name, rng)
    shape, dtype = rng.choice(SHAPES), rng.choice(dtypes.SUPPORTED + dtypes.FLOATS * 2)
    in_place = name.split(".")[1].endswith("_") and not name.split(".")[1].endswith("__")
    if "fold" in name.replace("unfold", "") or "col2im" in name:
        shape = (2, 8, 33)

    def tensor(argument, shape=shape, dtype=dtype):
        if argument in ("mask", "condition"):
            dtype = torch.bool
        elif argument == "index":
            shape, dtype = rng.choice([shape, shape[:1], shape[1:2], shape[2:]]), torch.int64
        elif argument in ("mean", "rstd"):
            return TensorSpec(
                View((*shape[:-1], 1), (shape[1], 1, 1)), torch.promote_types(dtype, torch.float32)
            )
        elif argument in ("value", "weight", "bias") and rng.random() < 0.7:
            shape = rng.choice([(), shape[-1:]])
        elif argument in ("other", "src") and rng.random() < 0.2:
            dtype = rng.choice(dtypes.FLOATS)
        broadcast = rng.random() < 0.3 and not (in_place and argument == "self")
        return TensorSpec(random_view(rng, shape, broadcast), dtype)

    def value(argument):
        kind = re.sub(r"^Optional\[(.*)\]$", r"\1", argument.type)
        if argument.name == "normalized_shape":
            chosen = shape[-1:]
        elif argument.name in BY_NAME and "Tensor" not in kind:
            chosen = rng.choice(BY_NAME[argument.name])
        elif kind == "Tensor":
            chosen = tensor(argument.name)
        elif kind == "List[Tensor]":
            chosen = [tensor("") for _ in range(3)]
        elif "Optional" in argument.type and rng.random() < 0.5:
            chosen = None
        else:
            chosen = rng.choice(BY_TYPE[kind])
        return tuple(chosen) if isinstance(chosen, list) else chosen

    arguments = arguments_of(HANDLES[name])
    args = tuple(value(each) for each in arguments if not each.keyword_only)
    keywords = [each for each in arguments if each.keyword_only and not each.is_out]
    kwargs = {each.name: value(each) for each in keywords if each.default is REQUIRED or rng.random() < 0.5}
    outs = [each.name for each in arguments if each.is_out]
    for out, kind in zip(outs, (rng.choice([dtype, dtype, torch.bool, torch.int64]), torch.int64)):
        kwargs[out] = TensorSpec(View((0,), (1,)), kind)
    replay = Replay(Call(name, args, kwargs))
    if replay.not_covered:
        return None
    for out, output in zip(outs, replay.outputs(replay.named)):
        kwargs[out] = TensorSpec(random_view(rng, output.layout.shape, False), kwargs[out].dtype)
    replay = Replay(Call(name, args, kwargs))
    args, kwargs = replay.made(replay.named, 0, "plain")
    replay.subject(replay.named).eager(*args, **kwargs)  # raises if eager refuses it
    return replay.call


def sample_call(name, rng):
    for _ in range(200):
        try:
            if call := _attempt(name, rng):
                return call
        except (RuntimeError, IndexError, ValueError, TypeError):
            pass
    return None
