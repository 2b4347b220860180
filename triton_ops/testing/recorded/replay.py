"""A recorded call, made again: on tensors that fit, both ways."""

import contextlib
import functools
import math
import os
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from triton_ops import dtypes, overlap
from triton_ops._compat.dispatcher import arguments_of
from triton_ops.iterator import Layout
from triton_ops.library.op import TRANSFER, Op, Output, Values, layout_of
from triton_ops.library.overloads import Bound
from triton_ops.library.register import OVERLOADS
from triton_ops.ops.custom.pointwise_op import CustomOp
from triton_ops.reporting import FallbackError
from triton_ops.routing.aten import aten_mappings
from triton_ops.testing.gate import SETTINGS, Trial
from triton_ops.testing.layouts import DEVICE
from triton_ops.testing.recorded import files, op_names, shrinking
from triton_ops.testing.recorded.calls import (
    Call,
    TensorSpec,
    map_specs,
    opaque_in,
    parse,
    printable,
    specs_in,
    typed_arguments,
)
from triton_ops.testing.recorded.inputs import Inputs, Round
from triton_ops.testing.recorded.shrinking import Named
from triton_ops.testing.subjects import Subject, bind_call, subject_of

NO_SUCH_OP = "no such op in triton_ops"
_A_VIEW = "a view, which moves no data"
INTERPRETED_ELEMENTS = 1 << 14
_MOST_INTERPRETED = 1 << 18
# For each element: copies and gradients in float64, and the temporaries of eager's backward pass.
_BYTES_TO_CHECK, _BYTES_FOR_AN_OPERAND = 70, 40
_SHOWN_ERRORS = 10
_ROUNDS: Sequence[tuple[Round, str]] = (
    ("plain", ""),
    ("special", "among special values, "),
    ("whole", "on whole numbers, "),
)


class Refused(RuntimeError):
    """The call cannot be made here."""


def _free_bytes() -> int:
    if DEVICE == "cpu":
        total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        with contextlib.suppress(OSError, ValueError):  # a container's limit
            total = min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
        return total // 2
    return torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() - torch.cuda.memory_allocated()


def _without_data(spec: TensorSpec) -> Tensor:
    on_host = spec.device == "cpu" and not spec.view.shape
    return torch.empty_strided(*spec.view[:2], dtype=spec.dtype, device="cpu" if on_host else "meta")


def _refused_number(op: Op, values: Values) -> str | None:
    """We refuse some that eager refuses only on the CPU. Routing leaves those to aten."""
    op.meta(values, ())
    try:
        op.check_numbers(values)
    except RuntimeError as error:
        return str(error)
    return None


class Replay:
    """One line of a file of recorded calls."""

    def __init__(self, call: Call) -> None:
        """Raises ValueError if the arguments do not fit the op's schema."""
        self.call, self.mapping, self._overload = call, aten_mappings().get(call.op), OVERLOADS.get(call.op)
        self._handle = self.mapping.aten if self.mapping else self._overload and self._overload.handle
        opaque = opaque_in((call.args, call.kwargs))
        self.named = typed_arguments(call, self._handle) if self._handle and not opaque else {}
        self._opaque = opaque or opaque_in(self.named)

    @functools.cached_property
    def _mistake(self) -> str | None:
        return None if self._handle else op_names.mistake_in(self.call)

    @property
    def is_view(self) -> bool:
        return self.not_covered == _A_VIEW

    @property
    def our_name(self) -> str:
        return self._on_meta(self.named)[0].name.lstrip("_")

    @property
    def _outs(self) -> list[str]:
        return [each.name for each in arguments_of(self._handle) if each.is_out]

    def shown(self, named: Named) -> str:
        """The call with these arguments."""
        return str(Call(self.call.op, *self.arranged(named, DEVICE)))

    def arranged(self, named: Mapping[str, Any], device: str) -> tuple[tuple[Any, ...], dict[str, Any]]:
        rest = dict(named) | ({"device": torch.device(device)} if named.get("device") else {})
        args = []
        for argument in arguments_of(self._handle):
            if argument.keyword_only or argument.name not in rest:
                break
            args.append(rest.pop(argument.name))
        return tuple(args), rest

    def our_call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Bound:
        bound = (
            self.mapping.translate(args, kwargs)
            if self.mapping
            else bind_call(OVERLOADS[self.call.op], args, kwargs)
        )
        if isinstance(bound, str):
            raise FallbackError(bound)
        return bound

    def _on_meta(self, named: Named) -> Bound:
        return self.our_call(*self.arranged(map_specs(_without_data, named), "meta"))

    def outputs(self, named: Named) -> Sequence[Output]:
        overload, values, outs = self._on_meta(named)
        return overload.meta(values, outs)

    def _elements(self, named: Named) -> int | None:
        """Of the largest argument or result. None if the call is invalid."""
        try:
            sizes = [math.prod(output.layout.shape) for output in self.outputs(named)]
        except Exception:
            return None
        inputs = named.keys() - self._outs
        return max(*sizes, *(sum(x.numel for x in specs_in(named[name])) for name in inputs))

    @functools.cached_property
    def not_covered(self) -> str | None:
        if self._mistake:  # it is refused when its turn comes
            return None
        if not self._handle:
            return _A_VIEW if op_names.is_view(self.call.op) else NO_SUCH_OP
        if self._opaque:
            return printable(f"it takes {self._opaque.what}", 120)
        specs = specs_in(self.named)
        devices = {x.device for x in specs}
        if devices == {"cpu"} and self.named.get("device") in (None, "cpu"):
            return "it ran on the CPU beside a GPU"
        if any(x.device == "cpu" and x.view.shape for x in specs) or (
            self.named.get("device") and any(devices)
        ):
            return TRANSFER
        try:
            overload, values, outs = self._on_meta(self.named)
            op = overload.op
            if not op.gate.can_replay(self.named) or (isinstance(op, CustomOp) and not op.in_torch):
                return (
                    "it has no reference"
                    if isinstance(op, CustomOp)
                    else "it is checked in its op's gradient"
                )
            if not any(isinstance(x, Tensor) and x.is_meta for x in values):
                return "it has no tensor on the device"
            if any(overlap.may_overlap_itself(layout_of(out)) for out in outs):
                return "it writes a tensor that overlaps itself"
            return op.unsupported(values, outs) or op.prefers_aten(values) or _refused_number(op, values)
        except FallbackError as error:
            return str(error)
        except Exception:  # an invalid call is refused when its turn comes, unless its dtype is the cause
            foreign = [x.dtype for x in specs if x.dtype not in dtypes.SUPPORTED]
            return f"dtype {dtypes.short_name(foreign[0])}" if foreign else None

    @property
    def not_timed(self) -> str | None:
        if not self.not_covered and self._overload and not self._overload.op.public_name:
            return "a step of our derivatives, which eager has no op for"
        return self.not_covered

    def _own_bytes(self, named: Named) -> int:
        inputs = sum(Layout(*x.view[:2]).span * x.dtype.itemsize for x in specs_in(named))
        return inputs + sum(math.prod(x.layout.shape) * x.dtype.itemsize for x in self.outputs(named))

    def _refuse_unless_it_fits(self, named: Named) -> None:
        if (needed := self._own_bytes(named)) > (free := _free_bytes()):
            raise Refused(
                f"too large: its tensors take {needed / 1e9:,.1f} GB, and {free / 1e9:,.1f} GB are at hand"
            )

    def _refuse_if_invalid(self) -> None:
        if self._mistake:
            raise Refused(self._mistake)
        try:
            self.outputs(self.named)
        except Exception as error:
            raise Refused(f"invalid call: {error}") from None

    def at_full_size(self) -> Named:
        self._refuse_if_invalid()
        self._refuse_unless_it_fits(self.named)
        return self.named

    def _room(self) -> int:
        """For how many elements a check of this call has memory."""
        operands = sum(isinstance(x, TensorSpec) and x.numel > 1 for x in self.named.values())
        return _free_bytes() // (_BYTES_TO_CHECK + _BYTES_FOR_AN_OPERAND * max(operands, 1))

    def beyond_memory(self, most: int | None) -> str | None:
        """Why the call cannot be checked at the size that was asked for."""
        if most is None or (asked := min(most, self._elements(self.named) or 0)) <= (room := self._room()):
            return None
        memory = "the host's memory" if DEVICE == "cpu" else "the GPU's free memory"
        return f"it would be checked on {asked:,} elements, and {room:,} fit in {memory}"

    def fitted(self, most: int | None) -> Named:
        """The arguments, shrunk to about `most` elements, or else to what leaves room for the check."""
        self._refuse_if_invalid()
        if why := self.beyond_memory(most):
            raise Refused(f"too large: {why}")
        named = self.at_full_size() if most is None and DEVICE == "cuda" else self.named
        limit, room = most or (INTERPRETED_ELEMENTS if DEVICE == "cpu" else 1 << 62), self._room()
        if (self._elements(named) or 0) > min(limit, room) or 3 * self._own_bytes(named) > _free_bytes():
            named = shrinking.shrink(self._on_meta(named)[0].op.gate, named, min(limit, room), self._elements)
            for out, output in zip(self._outs, self.outputs(named)):
                if self.named[out].numel:  # an empty one is there to be resized
                    named[out] = shrinking.reshaped(self.named[out], output.layout.shape)
        ceiling = min(room, max(limit, _MOST_INTERPRETED))
        if (elements := self._elements(named) or 0) > ceiling:
            raise Refused(
                f"too large: it shrinks to no fewer than {elements:,} elements, and {ceiling:,} fit"
            )
        self._refuse_unless_it_fits(named)
        return named

    def subject(self, named: Named) -> Subject:
        return subject_of(self._handle, *self.arranged(map_specs(_without_data, named), "meta"))

    def made(self, named: Named, seed: int, kind: Round) -> tuple[tuple[Any, ...], dict[str, Any]]:
        (overload, values, _), rule = self._on_meta(named), self.subject(named).rule
        params, result = overload.op.split(values)[1], self.outputs(named)[0].dtype
        inputs = Inputs(overload.op.gate, rule, named, params, result, seed)
        return self.arranged(inputs.make(kind), DEVICE)

    @property
    def functions(self) -> tuple[Callable[..., Any], Callable[..., Any]]:
        """Ours and eager's, for any arguments of this op."""
        subject = self.subject(self.named)
        return subject.ours, self.mapping.aten if self.mapping else subject.eager

    def for_timing(self, named: Named) -> tuple[Callable[[], Any], Callable[[], Any]]:
        """Our call and eager's, with nothing added for a comparison."""
        args, kwargs = self.made(named, 0, "plain")
        overload, values, outs = self.our_call(args, kwargs)
        operands, params = overload.unbind(values, outs)
        ours = functools.partial(overload.handle, *operands, **params)
        if self.mapping:
            return ours, functools.partial(self.mapping.aten, *args, **kwargs)
        if eager := overload.op.gate.eager:
            return ours, functools.partial(eager, *values, out=outs or None)
        return ours, functools.partial(overload.call_aten, values, outs)

    def check(self, named: Named, seed: int, thorough: bool) -> bool:
        """Whether there were gradients to check."""
        # By the call and not by its line, so that a file's order does not matter.
        seed = zlib.crc32(f"{seed} {self.call.op} {sorted(named.items())}".encode())
        subject, gradients = self.subject(named), False
        is_exact = subject.op and subject.op.gate.exact_on_whole_numbers
        rounds = [each for each in _ROUNDS if each[0] != "whole" or is_exact]
        for kind, about in rounds if thorough else rounds[:1]:
            judged = (
                replace(subject, rule=subject.rule._replace(noisy=False, rounds=False))
                if kind == "whole"
                else subject
            )
            trial = Trial(judged, *self.made(named, seed, kind), seed)
            for setting in SETTINGS if thorough else ({},):
                try:
                    trial.check_values(setting)
                    gradients |= thorough and kind == "plain" and trial.check_gradients(setting)
                except AssertionError as error:
                    raise AssertionError(about + str(error)) from None
            del trial
        return gradients


def load(path: files.PathLike) -> list[Replay]:
    replays, errors = [], []
    for number, text in files.numbered_lines(path):
        try:
            replays.append(Replay(parse(text, number)))
        except ValueError as error:
            errors.append(printable(f"{os.fspath(path)}, line {number}: {error}"))
        if len(errors) == _SHOWN_ERRORS:
            errors.append("stopped reading there")
            break
    if errors:
        raise files.CallFileError("\n".join(errors))
    return replays
