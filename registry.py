"""The op catalog that the tests and the manual's table iterate over. Run it to print that table."""

import re
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, get_args

import torch
from torch import Tensor
from torch.nn import functional

import triton_ops
from triton_ops import dtypes
from triton_ops.library.register import COMPOSITES, REGISTERED
from triton_ops.ops.fused.gated import GatedOp
from triton_ops.ops.pointwise.base.op import PointwiseOp

Family = Literal[
    "pointwise", "layout", "scan", "reduce", "normalize", "indexing", "window", "fused", "loss", "sampling"
]
FAMILIES = get_args(Family)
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
    family: Family = "pointwise"
    differentiable: bool = True
    mirrors: bool = False  # the entry before it, whose derivatives and tracing it shares
    form: str = ""  # tells entries of one name apart
    precise: Callable[..., Any] | None = None  # in place of an `eager` that is off even in float64

    @property
    def id(self) -> str:
        return "-".join(filter(None, [self.name, self.form]))

    @property
    def differences(self) -> str:
        """From eager, as the op declares them."""
        ops = (
            each.op for each in REGISTERED.values() if each.op.public_name == re.sub(r"\dd$", "", self.name)
        )
        return next((op.differences for op in ops if op.differences), "")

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


def _precise_round(x: Tensor, decimals: int = 0) -> Tensor:
    return torch.where(x.abs() > 2.0**53, x, x.round(decimals=decimals))


def _activation(name: str) -> Callable[..., Tensor]:
    """Only aten has `out=`."""
    return lambda *args, **kwargs: getattr(torch.ops.aten if "out" in kwargs else functional, name)(
        *args, **kwargs
    )


def _pointwise(
    name: str, opinfo: str = "", precise: Callable[..., Tensor] | None = None, **kwargs: Any
) -> Entry:
    """The rest follows from the op's declaration. `opinfo` is the variant in torch's database."""
    op = REGISTERED[name].op
    assert isinstance(op, PointwiseOp)
    is_activation = hasattr(functional, name) and name not in ("sigmoid", "tanh")
    entry = Entry(
        name,
        _activation(name) if is_activation else getattr(torch, name),
        len(op.operands),
        (f"nn.functional.{name}" if is_activation else name, opinfo),
        kwargs=kwargs,
        form="-".join(map(str, kwargs.values())),
        numbers=tuple(tuple(map(op.operands.index, names)) for names in op.overloads.values() if names),
        has_in_place=bool(op.in_place),
        has_out=op.has_out,
        mask=next((op.operands.index(each) for each in ("condition", "mask") if each in op.operands), None),
        single=op.operands.index(op.single) if op.single else None,
        differentiable=bool(op.derivatives),
        precise=precise,
    )

    def accepts(dtype: torch.dtype) -> bool:
        operands = entry.make_operands(lambda _, dtype: torch.empty(1, dtype=dtype, device="meta"), dtype)
        try:
            op.types(*operands, **{param.name: param.default for param in op.params} | kwargs)
        except RuntimeError:
            return False
        return True

    return replace(entry, dtypes=tuple(filter(accepts, dtypes.SUPPORTED)))


_WITH_ROWS = (
    _pointwise("addcdiv", precise=_precise_addcdiv),
    _pointwise("div", "no_rounding_mode"),
    _pointwise("div", "trunc_rounding", rounding_mode="trunc"),
    _pointwise("div", "floor_rounding", rounding_mode="floor"),
    _pointwise("gelu", precise=_precise_gelu),
    _pointwise("gelu", precise=_precise_gelu, approximate="tanh"),
    _pointwise("hardsigmoid", precise=lambda x: (x + 3).clamp(0, 6) / 6),
    _pointwise("hardswish", precise=lambda x: x * ((x + 3).clamp(0, 6) / 6)),
    _pointwise("lerp", precise=_precise_lerp),
    _pointwise("round", precise=_precise_round),
    _pointwise("round", "decimals_3", _precise_round, decimals=2),
)
_WITHOUT_ROWS = tuple(
    _pointwise(name)
    for name, each in REGISTERED.items()
    if isinstance(each.op, PointwiseOp)
    and not isinstance(each.op, GatedOp)
    and name[0] != "_"
    and all(row.name != name for row in _WITH_ROWS)
)

POINTWISE = (
    *sorted(_WITH_ROWS + _WITHOUT_ROWS, key=lambda entry: entry.name),
    Entry(
        "to",
        Tensor.to,
        1,
        None,  # its OpInfo is mostly about devices
        kwargs={"dtype": torch.float32, "copy": True},
        has_in_place=False,
        has_out=False,
    ),
)

ENGINE_SAMPLE = tuple(
    entry
    for entry in POINTWISE
    if entry.id in ("add", "mul", "div", "div-floor", "neg", "lt", "where", "silu", "clone", "to")
)
"""One pointwise op of each shape, for the tests of what all of them share: layouts, sizes and tracing."""

WRITES = tuple(
    Entry(name, getattr(Tensor, name), 2, None, has_in_place=False, has_out=False)
    for name in ("copy_", "fill_")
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
    _layout("pad", eager=functional.pad, opinfo=("nn.functional.pad", "constant")),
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
    _scan("cumsum"),
    _scan("cumprod"),
    _scan("logcumsumexp", dtypes=dtypes.FLOATS, has_in_place=False),
    _scan("cummax", has_in_place=False),
    _scan("cummin", mirrors=True, has_in_place=False),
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
    ),
)


def _reduction(name: str, variant: str = "", **fields: Any) -> Entry:
    defaults: dict[str, Any] = {
        "eager": getattr(torch, name, None),
        "opinfo": (name, variant),
        "kwargs": {"dim": -1},
    }
    return Entry(name, operands=1, family="reduce", has_in_place=False, **(defaults | fields))


def _both_ways(name: str, variant: str = "", **fields: Any) -> tuple[Entry, Entry]:
    mirrored = _reduction(name.replace("max", "min"), variant, mirrors=True, **fields)
    return _reduction(name, variant, **fields), mirrored


def _two_pass_moments(name: str, x: Tensor, dim: Any, keepdim: bool = False) -> Any:
    """Eager's running mean collects error, and turns an infinite mean into NaN."""
    mean = x.double().mean(dim, True)
    variance = (x - mean).square().sum(dim, keepdim) / (x.numel() // max(1, mean.numel()) - 1)
    result = (variance.sqrt() if "std" in name else variance).to(x.dtype)
    return (result, mean.view_as(result).to(x.dtype)) if "mean" in name else result


REDUCTIONS = (
    _reduction("sum"),
    _reduction("mean", dtypes=dtypes.FLOATS),
    _reduction("prod"),
    _reduction("logsumexp"),
    *(
        _reduction(
            name,
            dtypes=dtypes.FLOATS,
            has_out="mean" not in name,
            mirrors=name in ("std", "var_mean"),
            precise=partial(_two_pass_moments, name),
        )
        for name in ("var", "std", "std_mean", "var_mean")
    ),
    *_both_ways("amax"),
    *_both_ways("argmax", dtypes=NOT_BOOL, differentiable=False),
    *_both_ways("max", "reduction_no_dim", kwargs={}),
    *_both_ways("max", "reduction_with_dim", form="dim"),
    _reduction("any", differentiable=False),
    _reduction("all", differentiable=False, mirrors=True),
    _reduction(
        "vector_norm",
        eager=torch.linalg.vector_norm,
        opinfo=("linalg.vector_norm", ""),
        dtypes=dtypes.FLOATS,
        kwargs={"ord": 2.3, "dim": -1},
    ),
)

TOTAL_NORM = Entry(
    "total_norm",
    torch.nn.utils.get_total_norm,
    1,
    None,
    dtypes.FLOATS,
    family="reduce",
    has_in_place=False,
    has_out=False,
)
"""Apart from the others, because it takes a list."""

OPS = (*ENGINE_SAMPLE, *SCANS, *REDUCTIONS)
"""For the tests across families. Their operands may all have one shape."""


def _selection(name: str, *, writes: int, family: Family = "indexing", **fields: Any) -> Entry:
    """`writes` counts the forms that write: none, `out=`, or also in place."""
    in_functional = family != "indexing"
    defaults: dict[str, Any] = {
        "eager": getattr(functional if in_functional else torch, name, None),
        "opinfo": (f"nn.functional.{name}" if in_functional else name, ""),
        "has_in_place": writes > 1,
    }
    return Entry(name, operands=0, family=family, has_out=writes > 0, **defaults | fields)


SELECTIONS = (
    _selection("topk", writes=1, dtypes=NOT_BOOL),
    _selection("masked_select", writes=1),
    _selection("nonzero", writes=1, differentiable=False),
    _selection("gather", writes=1),
    _selection("index_select", writes=1),
    _selection("scatter_add", writes=2),
    _selection("index_add", writes=2),
    _selection("scatter", writes=2),
    _selection("scatter_reduce", writes=2, opinfo=None),  # it has one for each reduction
    _selection("index", writes=0, eager=torch.ops.aten.index.Tensor, opinfo=None),
    _selection("index_put", writes=0, has_in_place=True),
    _selection("embedding", writes=0, eager=functional.embedding, opinfo=("nn.functional.embedding", "")),
    _selection("segment_reduce", writes=0, dtypes=dtypes.FLOATS, opinfo=None),
    _selection("bincount", writes=0, dtypes=dtypes.INTEGERS, differentiable=False),
    _selection("unfold", writes=0, family="window", dtypes=FLOATS_AND_BOOL),
    _selection("fold", writes=0, family="window", opinfo=None, dtypes=FLOATS_AND_BOOL),
    _selection("prelu", writes=0, family="pointwise", dtypes=dtypes.FLOATS),
)
"""Each takes its own kind of arguments, which tests/support/indexing_calls.py makes."""


def _normalization(name: str, opinfo: str) -> Entry:
    fields: dict[str, Any] = {"has_in_place": False, "has_out": False}
    return Entry(
        name, getattr(functional, name), 0, (opinfo, ""), dtypes.FLOATS, family="normalize", **fields
    )


NORMALIZATIONS = (
    _normalization("softmax", "softmax"),
    _normalization("log_softmax", "log_softmax"),
    _normalization("layer_norm", "nn.functional.layer_norm"),
    _normalization("rms_norm", "nn.functional.rms_norm"),
)
CHANNEL_NORMS = tuple(
    _normalization(name, f"nn.functional.{name}") for name in ("batch_norm", "group_norm", "instance_norm")
)

WINDOWS = (
    *(
        _selection(f"{kind}_pool{dims}d", writes=0, family="window", dtypes=dtypes.FLOATS)
        for kind in ("max", "avg", "adaptive_max", "adaptive_avg")
        for dims in (1, 2, 3)
    ),
    _selection("interpolate", writes=0, family="window", dtypes=dtypes.FLOATS, opinfo=None),
)
"""tests/ops/window/ finds their samples, and those of each mode of `interpolate` and `pad`."""


def _of_floats(name: str, family: Family, eager: Callable[..., Any] | None = None) -> Entry:
    opinfo = None if eager else (f"nn.functional.{name}", "")
    fields: dict[str, Any] = {"has_in_place": False, "has_out": False}
    return Entry(name, eager or getattr(functional, name), 0, opinfo, dtypes.FLOATS, family=family, **fields)


FUSED = (
    *(
        _of_floats(name, "fused", COMPOSITES[f"triton_ops.{name}.default"])
        for name in ("add_rms_norm", "add_layer_norm")
    ),
    *(_of_floats(name, "fused", REGISTERED[name].op.reference) for name in ("swiglu", "geglu", "rope")),
)
LOSSES = (
    _of_floats("cross_entropy", "loss"),
    _of_floats("nll_loss", "loss"),
    _of_floats("linear_cross_entropy", "loss", COMPOSITES["triton_ops.linear_cross_entropy.default"]),
)
SAMPLING = (
    _of_floats("filter_logits", "sampling", REGISTERED["filter_logits"].op.formula),
    _of_floats("sample", "sampling", COMPOSITES["triton_ops.sample.default"]),
)

CATALOG = (
    *POINTWISE,
    *WRITES,
    *LAYOUTS,
    *SCANS,
    *REDUCTIONS,
    TOTAL_NORM,
    *NORMALIZATIONS,
    *CHANNEL_NORMS,
    *SELECTIONS,
    *WINDOWS,
    *FUSED,
    *LOSSES,
    *SAMPLING,
)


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
    for entry in sorted(CATALOG, key=lambda entry: FAMILIES.index(entry.family)):
        forms = ", ".join(
            form for form, has in (("in place", entry.has_in_place), ("`out=`", entry.has_out)) if has
        )
        row = rows.setdefault((entry.family, forms, kinds[entry.dtypes], entry.differences), [])
        title = f"`{entry.name}`"
        if entry.form and title not in row:  # it takes other dtypes
            title += f" with {', '.join(f'`{key}`' for key in entry.kwargs)}"
        if title not in row:
            row.append(title)
    lines = ["| ops | family | other forms | dtypes | differences from eager |", "|---|---|---|---|---|"]
    return "\n".join(lines + [f"| {', '.join(titles)} | {' | '.join(row)} |" for row, titles in rows.items()])


if __name__ == "__main__":
    if sys.argv[1:] == ["--write"]:
        page = Path(__file__).with_name("docs") / "reference/ops.md"
        before, start, rest = page.read_text().partition("<!-- table: python registry.py -->\n")
        page.write_text(f"{before}{start}{table()}\n{rest[rest.index('<!-- end of table -->') :]}")
    else:
        print(table())
