"""The op catalogue that the tests and the table in docs/ops.md iterate over. Run it to print the table."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional

import triton_ops
from triton_ops import dtypes
from triton_ops.library.register import REGISTERED
from triton_ops.ops.pointwise.base.op import PointwiseOp

NOT_BOOL = (*dtypes.INTEGERS, *dtypes.FLOATS)
FLOATS_AND_BOOL = (torch.bool, *dtypes.FLOATS)


@dataclass(frozen=True)
class Entry:
    name: str  # in triton_ops and torch.ops.triton_ops
    eager: Callable[..., Any]
    operands: int
    opinfo: tuple[str, str] | None  # name and variant in torch's OpInfo database
    dtypes: tuple[torch.dtype, ...] = dtypes.SUPPORTED
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    numbers: tuple[tuple[int, ...], ...] = ()  # for each overload, the operands that it takes as numbers
    has_in_place: bool = True
    has_out: bool = True
    mask: int | None = None  # the operand that is bool
    single: int | None = None  # the operand that is 0-dim
    family: Literal["pointwise", "scan", "reduction", "selection", "layout", "normalization"] = "pointwise"
    differentiable: bool = True
    mirrors: bool = False  # the entry before it, whose derivatives and tracing it shares
    form: str = ""  # tells entries of one name apart
    deviations: str = ""
    precise: Callable[..., Any] | None = None  # in place of an `eager` that is off even in float64

    @property
    def id(self) -> str:
        return "-".join(filter(None, [self.name, self.form]))

    @property
    def ours(self) -> Callable[..., Any]:
        return getattr(triton_ops, self.name)

    @property
    def ours_in_place(self) -> Callable[..., Any]:
        return getattr(triton_ops, self.name + "_")

    def make_operands(self, make: Callable[[int, torch.dtype], Tensor], dtype: torch.dtype) -> list[Tensor]:
        """`make(position, dtype)` gives each."""
        made = [make(i, torch.bool if i == self.mask else dtype) for i in range(self.operands)]
        return [x[(0,) * x.ndim] if i == self.single else x for i, x in enumerate(made)]


_DEVIATIONS = {
    "div": "Divides by a number, where eager multiplies by its inverse.",
    "div-trunc": "Halves round the fp32 quotient.",
    "div-floor": "Halves round the fp32 quotient.",
    **dict.fromkeys(
        ("bitwise_left_shift", "bitwise_right_shift"),
        "Shifts in the promoted type, as on the CPU. On CUDA, eager takes the type of `out`.",
    ),
    "floor_divide": 'As `div` with `rounding_mode="floor"`. Has a derivative, of 0.',
    "clamp": "A single bound of NaN gives NaN, also on torch 2.11.",
    "gelu": "Keeps its digits for negative inputs.",
    "gelu-tanh": "Halves keep their digits for negative inputs.",
    **dict.fromkeys(("hardsigmoid", "hardswish"), "In fp64, eager's 1/6 has the precision of fp32."),
    "heaviside": "Has a derivative.",
    "round-2": "Halves are scaled in fp32.",
    "pow": "A number is not first rounded to a half.",
}
_FORMS: dict[str, tuple[dict[str, Any], ...]] = {
    "div": ({}, {"rounding_mode": "trunc"}, {"rounding_mode": "floor"}),
    "gelu": ({}, {"approximate": "tanh"}),
    "round": ({}, {"decimals": 2}),
}
_OPINFO_VARIANTS = {
    "div": "no_rounding_mode",
    "div-trunc": "trunc_rounding",
    "div-floor": "floor_rounding",
    "round-2": "decimals_3",
}


def _precise_gelu(x: Tensor, approximate: str = "none") -> Tensor:
    if approximate == "none":
        return 0.5 * torch.erfc(x * -(0.5**0.5)) * x
    return x * torch.sigmoid((8 / torch.pi) ** 0.5 * (x + 0.044715 * x**3))


def _precise_lerp(start: Tensor, end: Tensor, weight: Tensor) -> Tensor:
    halved = torch.lerp(start / 2, end / 2, weight) * 2
    return torch.where((end - start).isinf(), halved, torch.lerp(start, end, weight))


def _precise_addcdiv(x: Tensor, a: Tensor, b: Tensor) -> Tensor:
    overflows = (a / b).isinf() & a.isfinite() & (b != 0)
    return torch.where(overflows, torch.where(x.isinf(), x, (x / 2 + a / 2 / b) * 2), x + a / b)


_PRECISE: dict[str, Callable[..., Tensor]] = {
    "gelu": _precise_gelu,
    "hardsigmoid": lambda x: (x + 3).clamp(0, 6) / 6,
    "hardswish": lambda x: x * ((x + 3).clamp(0, 6) / 6),
    "addcdiv": _precise_addcdiv,
    "lerp": _precise_lerp,
    "round": lambda x, decimals=0: torch.where(x.abs() > 2.0**53, x, x.round(decimals=decimals)),
}


def _activation(name: str) -> Callable[..., Tensor]:
    """Only aten has `out=`."""
    return lambda *args, **kwargs: getattr(torch.ops.aten if "out" in kwargs else functional, name)(
        *args, **kwargs
    )


def _pointwise(op: PointwiseOp, kwargs: dict[str, Any]) -> Entry:
    """All but the differences from eager follows from the op's own entry."""
    name, label = op.name, "-".join(map(str, (op.name, *kwargs.values())))
    is_activation = hasattr(functional, name) and name not in ("sigmoid", "tanh")
    entry = Entry(
        name,
        _activation(name) if is_activation else getattr(torch, name),
        len(op.operands),
        ("nn.functional." * is_activation + name, _OPINFO_VARIANTS.get(label, "")),
        kwargs=kwargs,
        form="-".join(map(str, kwargs.values())),
        numbers=tuple(tuple(map(op.operands.index, names)) for names in op.overloads.values() if names),
        has_in_place=bool(op.in_place),
        has_out=op.has_out,
        mask=next((op.operands.index(each) for each in ("condition", "mask") if each in op.operands), None),
        single=op.operands.index(op.single) if op.single else None,
        differentiable=bool(op.derivatives),
        deviations=_DEVIATIONS.get(label, ""),
        precise=_PRECISE.get(name),
    )

    def accepts(dtype: torch.dtype) -> bool:
        operands = entry.make_operands(lambda _, dtype: torch.empty(1, dtype=dtype, device="meta"), dtype)
        try:
            op.types(*operands, **{param.name: param.default for param in op.params} | kwargs)
        except RuntimeError:
            return False
        return True

    return replace(entry, dtypes=tuple(filter(accepts, dtypes.SUPPORTED)))


POINTWISE = (
    *(
        _pointwise(caller.op, kwargs)
        for name, caller in sorted(REGISTERED.items())
        if isinstance(caller.op, PointwiseOp) and not name.startswith("_")
        for kwargs in _FORMS.get(name, ({},))
    ),
    Entry(
        "to",
        Tensor.to,
        1,
        None,  # its OpInfo is mostly about devices
        kwargs={"dtype": torch.float32, "copy": True},
        has_in_place=False,
        has_out=False,
        deviations="Takes a dtype, not a device. A `memory_format` is always honoured.",
    ),
)

ENGINE_SAMPLE = tuple(
    entry
    for entry in POINTWISE
    if entry.id in ("add", "mul", "div", "div-floor", "neg", "lt", "where", "silu", "clone", "to")
)
"""One pointwise op of each shape, for the tests of what all of them share: layouts, sizes and tracing."""

WRITES = tuple(
    Entry(name, getattr(Tensor, name), 2, None, has_in_place=False, has_out=False, deviations=deviations)
    for name, deviations in (("copy_", "Transfers fall back."), ("fill_", ""))
)
"""Apart from the others, because they have no form that returns a new tensor."""


def _layout(name: str, **fields: Any) -> Entry:
    defaults: dict[str, Any] = {"eager": getattr(torch, name, None), "opinfo": (name, ""), "has_out": False}
    return Entry(name, operands=0, family="layout", has_in_place=False, **defaults | fields)


LAYOUTS = (
    _layout("cat", has_out=True),
    _layout("stack", has_out=True),
    _layout("flip"),
    _layout("roll"),
    _layout(
        "pad",
        eager=functional.pad,
        opinfo=("nn.functional.pad", "constant"),
        deviations='Modes other than `"constant"` fall back.',
    ),
)


def _recurrence_by_steps(a: Tensor, b: Tensor, dim: int) -> Tensor:
    a, b = torch.broadcast_tensors(a, b)
    if not a.ndim or not a.numel():
        return a * 0 + b
    states = [torch.zeros_like(b.select(dim, 0))]
    for gain, term in zip(a.unbind(dim), b.unbind(dim)):
        states.append(gain * states[-1] + term)
    return torch.stack(states[1:], dim)


def _scan(name: str, **fields: Any) -> Entry:
    return Entry(name, getattr(torch, name), 1, (name, ""), kwargs={"dim": -1}, family="scan", **fields)


SCANS = (
    _scan(
        "cumsum",
        deviations="Halves accumulate in fp32. Right wherever the result fits. "
        "Has `reverse`, `exclusive` and `dim=None`.",
    ),
    _scan("cumprod", deviations="As `cumsum`."),
    _scan("logcumsumexp", dtypes=dtypes.FLOATS, has_in_place=False, deviations="As `cumsum`."),
    _scan("cummax", has_in_place=False, deviations="Has `dim=None`."),
    _scan("cummin", mirrors=True, has_in_place=False, deviations="Has `dim=None`."),
    Entry(
        "linear_recurrence",
        _recurrence_by_steps,
        2,
        None,
        dtypes.FLOATS,
        {"dim": -1},
        family="scan",
        has_in_place=False,
        has_out=False,
        deviations="Not in torch.",
    ),
)


def _reduction(name: str, variant: str = "", **fields: Any) -> Entry:
    defaults: dict[str, Any] = {
        "eager": getattr(torch, name, None),
        "opinfo": (name, variant),
        "kwargs": {"dim": -1},
    }
    return Entry(name, operands=1, family="reduction", has_in_place=False, **(defaults | fields))


def _both_ways(name: str, variant: str = "", **fields: Any) -> tuple[Entry, Entry]:
    mirrored = _reduction(name.replace("max", "min"), variant, mirrors=True, **fields)
    return _reduction(name, variant, **fields), mirrored


REDUCTIONS = (
    _reduction("sum"),
    _reduction("mean", dtypes=dtypes.FLOATS, deviations="Refuses an integer `out`."),
    _reduction("prod", deviations="Takes several dims. Right whenever the product fits."),
    _reduction("logsumexp", deviations="Has `dtype` and `dim=None`."),
    *_both_ways("amax"),
    *_both_ways("argmax", dtypes=NOT_BOOL, differentiable=False),
    *_both_ways(
        "max", "reduction_no_dim", kwargs={}, deviations="With two tensors they run `maximum` and `minimum`."
    ),
    *_both_ways("max", "reduction_with_dim", form="dim"),
    _reduction("any", differentiable=False),
    _reduction("all", differentiable=False, mirrors=True),
    _reduction(
        "vector_norm",
        eager=torch.linalg.vector_norm,
        opinfo=("linalg.vector_norm", ""),
        dtypes=dtypes.FLOATS,
        kwargs={"ord": 2.3, "dim": -1},
        deviations="Right whenever the norm fits.",
    ),
)

TOTAL_NORM = Entry(
    "total_norm",
    torch.nn.utils.get_total_norm,
    1,
    None,
    dtypes.FLOATS,
    family="reduction",
    has_in_place=False,
    has_out=False,
    deviations="As `vector_norm`. Differentiable. With `p=0` it counts elements, not tensors.",
)
"""Apart from the others, because it takes a list."""

OPS = (*ENGINE_SAMPLE, *SCANS, *REDUCTIONS)
"""For the tests across families. Their operands may all have one shape."""


def _selection(name: str, *, writes: int, **fields: Any) -> Entry:
    """`writes` counts the forms that write: none, `out=`, or also in place."""
    in_functional = name in ("unfold", "fold", "prelu")
    return Entry(
        name,
        getattr(functional if in_functional else torch, name),
        0,
        None if name == "fold" else ("nn.functional." * in_functional + name, ""),
        family="selection",
        has_out=writes > 0,
        has_in_place=writes > 1,
        **fields,
    )


_NOT_DETERMINISTIC = "Floats fall back under `torch.use_deterministic_algorithms`."
SELECTIONS = (
    _selection(
        "topk", writes=1, dtypes=NOT_BOOL, deviations="Ties go to the lowest index. k over 1,024 falls back."
    ),
    _selection("masked_select", writes=1, deviations="`out=` costs a copy of the result."),
    _selection("nonzero", writes=1, differentiable=False, deviations="As `masked_select`."),
    _selection("gather", writes=1, deviations="`sparse_grad` falls back."),
    _selection("index_select", writes=1),
    _selection("scatter_add", writes=2, deviations=_NOT_DETERMINISTIC),
    _selection("index_add", writes=2, deviations=_NOT_DETERMINISTIC),
    _selection("unfold", writes=0, dtypes=FLOATS_AND_BOOL),
    _selection("fold", writes=0, dtypes=FLOATS_AND_BOOL),
    _selection("prelu", writes=0, dtypes=dtypes.FLOATS),
)
"""Each takes its own kind of arguments, which tests/selection_calls.py makes."""


def _normalization(name: str, opinfo: str, deviations: str = "") -> Entry:
    fields: dict[str, Any] = {"has_in_place": False, "has_out": False, "deviations": deviations}
    return Entry(
        name, getattr(functional, name), 0, (opinfo, ""), dtypes.FLOATS, family="normalization", **fields
    )


_ANY_TYPES = "The weights may have any float type."
NORMALIZATIONS = (
    _normalization("softmax", "softmax"),
    _normalization("log_softmax", "log_softmax"),
    _normalization("layer_norm", "nn.functional.layer_norm", _ANY_TYPES),
    _normalization("rms_norm", "nn.functional.rms_norm", _ANY_TYPES),
)

CATALOGUE = (*POINTWISE, *WRITES, *LAYOUTS, *SCANS, *REDUCTIONS, TOTAL_NORM, *NORMALIZATIONS, *SELECTIONS)


def table() -> str:
    """Ops of one family that agree in every column share a row."""
    kinds = {
        dtypes.SUPPORTED: "all",
        NOT_BOOL: "all but bool",
        dtypes.FLOATS: "floats",
        dtypes.INTEGERS: "integers",
    }
    kinds |= {FLOATS_AND_BOOL: "floats and bool", (torch.bool, *dtypes.INTEGERS): "integers and bool"}
    rows: dict[tuple[str, ...], list[str]] = {}
    for entry in CATALOGUE:
        title = f"`{entry.name}`"
        if entry.form:
            given = ", ".join(f"{key}={value!r}" for key, value in entry.kwargs.items()).replace("'", '"')
            title += f" with `{given if entry.family == 'pointwise' else entry.form}`"
        forms = ", ".join(["in place"] * entry.has_in_place + ["`out=`"] * entry.has_out)
        rows.setdefault((entry.family, forms, kinds[entry.dtypes], entry.deviations), []).append(title)
    lines = ["| ops | family | other forms | dtypes | differences from eager |", "|---|---|---|---|---|"]
    return "\n".join(lines + [f"| {', '.join(titles)} | {' | '.join(row)} |" for row, titles in rows.items()])


if __name__ == "__main__":
    print(table())
