"""Seeded calls of every family, in the gate's format, on shapes and layouts that nobody chose."""

import itertools
import math
import random
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from perf.cases import random_layers
from perf.cases.drawing import ANY, USUAL, Draw, Made, dense
from triton_ops import dtypes
from triton_ops.iterator import Layout, with_size
from triton_ops.testing.layouts import distinct_shape
from triton_ops.testing.recorded.calls import Call, specs_in
from triton_ops.testing.recorded.replay import Replay

# Eager takes seconds for a scan that is longer than this, down columns or with indices.
_LONGEST_SLOW_SCAN = 1 << 17
_WIDEST_ROW = 1 << 18
# Their gradients are views, or they have none.
_FORWARD_ONLY = frozenset(
    "add add_ mul_ lt copy_ bitwise_xor sum mean argmax any cat stack constant_pad_nd nonzero".split()
)


class Case(NamedTuple):
    family: str
    call: Call
    backward: bool
    larger: Call
    """The same, with one dim ten times as long."""


def _pointwise(draw: Draw) -> Made:
    kind = draw.pick(("unary", "unary", "binary", "binary", "binary", "in place", "ternary", "copy"))
    dtype = draw.pick(USUAL if kind == "unary" else ANY)
    shape = draw.shape(dtype, 2.5)
    x, other = (
        draw.tensor(shape, dtype),
        draw.beside(shape, draw.pick(USUAL) if draw.happens(0.1) else dtype),
    )
    if kind == "unary":
        return f"aten.{draw.pick('exp silu gelu relu tanh sigmoid rsqrt log abs sin'.split())}.default", x
    if kind == "binary":
        floats = ["div.Tensor", "maximum.default"] if dtype.is_floating_point else ["bitwise_xor.Tensor"]
        return f"aten.{draw.pick(['add.Tensor', 'mul.Tensor', 'mul.Tensor', 'lt.Tensor', *floats])}", x, other
    if kind == "in place":
        return f"aten.{draw.pick(('add_.Tensor', 'mul_.Tensor'))}", x, other
    if kind == "copy":
        return "aten.copy_.default", draw.tensor(shape, draw.pick(USUAL) if draw.happens(0.3) else dtype), x
    mask = draw.beside(shape, torch.bool)
    return draw.pick(
        [
            ("aten.where.self", mask, x, other),
            ("aten.masked_fill.Scalar", x, mask, 1),
            ("aten.addcmul.default", x, other, draw.beside(shape, dtype)),
        ]
    )


def _layout(draw: Draw) -> Made:
    shape = draw.shape(dtype := draw.pick(ANY), 3)
    x, dim, dims = draw.tensor(shape, dtype), draw.dim(shape), draw.dims(shape)[:2]
    part = draw.tensor(with_size(shape, dim, math.ceil(shape[dim] * draw.rng.random())), dtype)
    return draw.pick(
        [
            ("aten.cat.default", (x, part), dim),
            ("aten.stack.default", (x, draw.tensor(shape, dtype)), dim + draw.happens(0.2)),
            ("aten.flip.default", x, dims),
            ("aten.roll.default", x, tuple(draw.rng.randint(1, 9) for _ in dims), dims),
            ("aten.constant_pad_nd.default", x, tuple(draw.rng.randint(0, 3) for _ in range(2 * len(dims)))),
        ]
    )


def _scan(draw: Draw) -> Made:
    name = draw.pick(("cumsum", "cumsum", "cumsum", "cumprod", "logcumsumexp", "cummax", "linear_recurrence"))
    shape = draw.shape(dtype := draw.pick(ANY if name in ("cumsum", "cummax") else USUAL), 2.5)
    x, dim = draw.tensor(shape, dtype), draw.dim(shape)
    if name == "linear_recurrence":
        return "triton_ops.linear_recurrence.default", draw.beside(shape, dtype), x, dim
    return f"aten.{name}.default", x, dim


def _reduction(draw: Draw) -> Made:
    name = draw.pick("sum sum sum mean amax argmax max any prod logsumexp norm norm norm".split())
    shape = draw.shape(
        dtype := draw.pick(ANY if name in ("sum", "amax", "argmax", "max", "any") else USUAL), 1
    )
    x, dims = draw.tensor(shape, dtype), draw.dims(shape)
    if name == "norm":
        return "aten.linalg_vector_norm.default", x, draw.pick((2, 2, 1, 3, 2.3, "inf")), dims
    overload = {"sum": "dim_IntList", "mean": "dim", "max": "dim", "any": "dims", "prod": "dim_int"}
    return (
        f"aten.{name}.{overload.get(name, 'default')}",
        x,
        dims[0] if name in ("argmax", "max", "prod") else dims,
    )


def _normalization(draw: Draw) -> Made:
    shape = draw.shape(dtype := draw.pick(USUAL), 2, ranks=(2, 2, 3, 3, 4, 5))
    x, weight, dim = draw.tensor(shape, dtype), dense(dtype, shape[-1]), draw.dim(shape)
    return draw.pick(
        [
            ("aten._softmax.default", x, dim, False),
            ("aten._log_softmax.default", x, dim, False),
            ("aten.native_layer_norm.default", x, shape[-1:], weight, weight, 1e-5),
            ("aten._fused_rms_norm.default", x, shape[-1:], weight, 1e-5),
        ]
    )


def _windows(draw: Draw, dtype: torch.dtype) -> Made:
    taps, dilation, step = draw.pick((2, 3, 3, 5)), draw.pick((1, 1, 1, 2)), draw.pick((1, 1, 2))
    batch, side = draw.rng.randint(1, 32), draw.rng.randint(14, 230)
    (count,) = draw.shape(dtype, batch * side**2 * (1 + (taps / step) ** 2), ranks=[1])
    padding = taps // 2
    windows = (side + 2 * padding - dilation * (taps - 1) - 1) // step + 1
    geometry = ((each, each) for each in (taps, dilation, padding, step))
    if draw.happens(0.5):
        return "aten.im2col.default", draw.tensor((batch, count, side, side), dtype), *geometry
    return (
        "aten.col2im.default",
        draw.tensor((batch, count * taps**2, windows**2), dtype),
        (side, side),
        *geometry,
    )


def _selection(draw: Draw) -> Made:
    name = draw.pick(
        "topk topk masked_select nonzero gather index_select scatter_add index_add windows".split()
    )
    dtype = draw.pick(USUAL if name == "windows" else ANY)
    if name == "windows":
        return _windows(draw, dtype)
    shape = draw.shape(dtype, 1 if name == "topk" else 4)
    x, dim, source = draw.tensor(shape, dtype), draw.dim(shape), draw.tensor(shape, dtype)
    index = draw.tensor(shape if name in ("gather", "scatter_add") else shape[dim : dim + 1], torch.int64)
    arguments = {
        "topk": (min(draw.pick((1, 2, 8, 50, 300)), max(1, shape[dim] // 2)), dim),
        "masked_select": (draw.beside(shape, torch.bool),),
        "nonzero": (),
        **dict.fromkeys(("gather", "index_select"), (dim, index)),
    }
    return f"aten.{name}.default", x, *arguments.get(name, (dim, index, source))


FAMILIES: dict[str, tuple[int, Callable[[Draw], Made]]] = {
    "pointwise": (6, _pointwise),
    "layout": (2, _layout),
    "scan": (3, _scan),
    "reduction": (4, _reduction),
    "normalization": (2, _normalization),
    "selection": (3, _selection),
    "channel norm": (1, random_layers.channel_norm),
    "window": (2, random_layers.window),
    "scatter": (1, random_layers.scatter),
    "loss": (1, random_layers.loss),
}
"""With their weights."""


def name_of(call: Call) -> str:
    return call.op.split(".")[1]


def layout_bytes(layout: Layout, dtype: torch.dtype) -> int:
    return math.prod(distinct_shape(*layout)) * dtype.itemsize


def _moved_bytes(replay: Replay) -> int:
    """At most, where the result's size depends on the data."""
    inputs = (layout_bytes(Layout(*x.view[:2]), x.dtype) for x in specs_in(replay.named))
    return sum(inputs) + sum(layout_bytes(x.layout, x.dtype) for x in replay.outputs(replay.named))


def _eager_finishes(family: str, replay: Replay) -> bool:
    shape, name = max(specs_in(replay.named), key=lambda x: x.numel).view.shape, name_of(replay.call)
    dim = replay.named.get("dim", -1)
    if family == "scan" and name != "linear_recurrence":
        is_serial = dim < len(shape) - 1 or name == "cummax"
        return not is_serial or shape[dim] <= _LONGEST_SLOW_SCAN * (64 if len(shape) == 1 else 1)
    return family != "normalization" or shape[dim] <= _WIDEST_ROW


def _is_usable(family: str, call: Call, least: int, most: int) -> bool:
    try:
        replay = Replay(call)
        return (
            not replay.not_covered
            and least <= _moved_bytes(replay) <= most
            and _eager_finishes(family, replay)
        )
    except (RuntimeError, TypeError):  # a type that the op refuses
        return False


def cases(seed: int, least: int = 32 << 20, most: int = 2 << 30) -> Iterator[Case]:
    """Without end. Each moves between `least` and `most` bytes forward."""
    rng = random.Random(seed)
    families = [name for name, (weight, _) in FAMILIES.items() for _ in range(weight)]
    for number, family in enumerate(itertools.cycle(families), 1):
        while True:
            own, size = rng.getrandbits(64), least * (most / least) ** rng.random()
            made = (FAMILIES[family][1](Draw(own, size, scale)) for scale in (1, 10))
            call, larger = (
                Call(op, tuple(args), source=f"{family}/{seed}", line=number) for op, *args in made
            )
            if _is_usable(family, call, least, most):
                break
        floats = all(x.dtype in (torch.int64, torch.bool, *dtypes.FLOATS) for x in specs_in(call.args))
        has_gradient = floats and any(x.dtype.is_floating_point for x in specs_in(call.args))
        yield Case(
            family, call, has_gradient and name_of(call) not in _FORWARD_ONLY and rng.random() < 0.3, larger
        )
