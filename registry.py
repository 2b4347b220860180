"""The op catalogue that the tests and the table in docs/ops.md iterate over. Run it to print the table."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor

import triton_ops
from triton_ops import dtypes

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
    takes_numbers: bool = False
    has_in_place: bool = True
    has_out: bool = True
    takes_condition: bool = False  # as its first operand
    family: Literal["pointwise", "scan", "reduction", "selection"] = "pointwise"
    differentiable: bool = True
    mirrors: bool = False  # the entry before it, whose derivatives and tracing it shares
    form: str = ""  # tells entries of one name apart
    deviations: str = ""

    @property
    def id(self) -> str:
        return "-".join(filter(None, [self.name, self.kwargs.get("rounding_mode"), self.form]))

    @property
    def ours(self) -> Callable[..., Any]:
        return getattr(triton_ops, self.name)

    @property
    def ours_in_place(self) -> Callable[..., Any]:
        return getattr(triton_ops, self.name + "_")

    @property
    def eager_in_place(self) -> Callable[..., Any]:
        return getattr(torch.ops.aten, self.name + "_")


def _binary(name: str, variant: str = "", **fields: Any) -> Entry:
    return Entry(name, getattr(torch, name), 2, (name, variant), takes_numbers=True, **fields)


def _rounding(mode: str) -> Entry:
    return _binary(
        "div",
        f"{mode}_rounding",
        dtypes=NOT_BOOL,
        kwargs={"rounding_mode": mode},
        deviations="Halves round the fp32 quotient. An integer divided by 0 is unspecified, as on CUDA.",
    )


def _silu(input: Tensor, inplace: bool = False, **out: Tensor) -> Tensor:
    return torch.ops.aten.silu(input, **out) if out else torch.nn.functional.silu(input, inplace)


POINTWISE = (
    _binary("add"),
    _binary("sub", dtypes=NOT_BOOL),
    _binary("mul"),
    _binary(
        "div", "no_rounding_mode", deviations="Divides by a number, where eager multiplies by its inverse."
    ),
    _rounding("trunc"),
    _rounding("floor"),
    Entry("neg", torch.neg, 1, ("neg", ""), NOT_BOOL),
    Entry(
        "where",
        torch.where,
        3,
        ("where", ""),
        takes_numbers=True,
        has_in_place=False,
        takes_condition=True,
        deviations="The form with one argument falls back.",
    ),
    Entry("silu", _silu, 1, ("nn.functional.silu", ""), dtypes.FLOATS),
    Entry("clone", torch.clone, 1, ("clone", ""), has_in_place=False, has_out=False),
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

COPY = Entry(
    "copy_", Tensor.copy_, 2, None, has_in_place=False, has_out=False, deviations="Transfers fall back."
)
"""Apart from the others, because it has no form that returns a new tensor."""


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
    _scan("cumsum", deviations="Halves accumulate in fp32. Has `reverse`, `exclusive` and `dim=None`."),
    _scan(
        "cumprod", deviations="As `cumsum`. An overflow or underflow does not spoil later products that fit."
    ),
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
    _reduction(
        "prod", deviations="Takes several dims. Outside torch.compile, right whenever the product fits."
    ),
    _reduction("logsumexp", deviations="Has `dtype` and `dim=None`."),
    *_both_ways("amax"),
    *_both_ways("argmax", dtypes=NOT_BOOL, differentiable=False),
    *_both_ways("max", "reduction_no_dim", kwargs={}, deviations="The form with two tensors falls back."),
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
    has_in_place=False,
    has_out=False,
    deviations="As `vector_norm`. Differentiable. With `p=0` it counts elements, not tensors.",
)
"""Apart from the others, because it takes a list."""

OPS = (*POINTWISE, *SCANS, *REDUCTIONS)
"""Those whose operands may all have one shape."""


def _selection(name: str, *, writes: int, **fields: Any) -> Entry:
    """`writes` counts the forms that write: none, `out=`, or also in place."""
    functional = name in ("unfold", "fold", "prelu")
    return Entry(
        name,
        getattr(torch.nn.functional if functional else torch, name),
        0,
        None if name == "fold" else ("nn.functional." * functional + name, ""),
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


def table() -> str:
    kinds = {dtypes.SUPPORTED: "all", NOT_BOOL: "all but bool", dtypes.FLOATS: "floats"}
    kinds[FLOATS_AND_BOOL] = "floats and bool"
    lines = ["| op | other forms | dtypes | differences from eager |", "|---|---|---|---|"]
    for entry in (*POINTWISE, COPY, *SCANS, *REDUCTIONS, TOTAL_NORM, *SELECTIONS):
        mode = entry.kwargs.get("rounding_mode")
        title = f"`{entry.name}`" + (f' with `rounding_mode="{mode}"`' if mode else "")
        title += f" with `{entry.form}`" if entry.form else ""
        forms = [f"`{entry.name}_`"] * entry.has_in_place + ["`out=`"] * entry.has_out
        lines.append(f"| {title} | {', '.join(forms)} | {kinds[entry.dtypes]} | {entry.deviations} |")
    return "\n".join(lines)


if __name__ == "__main__":
    print(table())
