"""Records the calls that reach the dispatcher."""

import contextlib
import threading
import warnings
import weakref
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from triton_ops._compat.autograd import in_backward
from triton_ops._compat.dispatcher import TorchDispatchMode, call_composite, is_composite, is_op
from triton_ops.library.op import layout_of
from triton_ops.testing import destinations
from triton_ops.testing.recorded import files, op_names
from triton_ops.testing.recorded.calls import Call, describe, devices_in, map_specs, opaque_in, specs_in

aten = torch.ops.aten
_NLL_LOSSES = aten.nll_loss_forward.default, aten.nll_loss2d_forward.default


def _on_the_cpu(call: Call) -> Call:
    args, kwargs = map_specs(lambda spec: replace(spec, device="cpu"), (call.args, call.kwargs))
    return replace(call, args=args, kwargs=kwargs)


class Recorder(TorchDispatchMode):
    """Counts distinct calls, in the order of their first appearance."""

    supports_higher_order_operators = True

    def __init__(self, source: str) -> None:
        super().__init__()
        self._source = source
        self._first: dict[tuple[str, bool], Call] = {}  # also by whether it ran on the CPU
        self._counts: dict[tuple[str, bool], int] = {}
        self.saw_meta = False
        self._log_probabilities: tuple[Any, Tensor] | None = (
            None  # the latest, and the layout of their logits
        )
        self._counting = threading.Lock()  # autograd has a thread for each device

    @property
    def calls(self) -> list[Call]:
        has_gpu = not all(on_cpu for _, on_cpu in self._first)
        marked = {key: _on_the_cpu(call) if has_gpu and key[1] else call for key, call in self._first.items()}
        return [replace(call, count=self._counts[key]) for key, call in marked.items()]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not is_op(func):
            return func(*args, **kwargs)
        if any(kind is not Tensor for kind in types):  # its calls on plain tensors come back here
            return NotImplemented
        if is_composite(func):  # under inference_mode these arrive whole
            with self:
                return call_composite(func, args, kwargs)
        call = describe(func, args, kwargs)  # first: the op may resize an argument
        result = func(*args, **kwargs)
        if "meta" in (devices := devices_in((args, kwargs))):
            self.saw_meta = True
            return result
        self._count(call, on_cpu := devices <= {"cpu"})
        if func is aten._log_softmax.default and args[1] in (1, 1 - args[0].ndim):
            self._log_probabilities = (
                weakref.ref(result),
                torch.empty_strided(*layout_of(args[0]), dtype=args[0].dtype, device="meta"),
            )
        elif func in _NLL_LOSSES and self._log_probabilities and self._log_probabilities[0]() is args[0]:
            # A mode sees only the steps of the composite, which routing takes whole.
            whole = describe(aten.cross_entropy_loss.default, (self._log_probabilities[1], *args[1:]), {})
            self._count(whole, on_cpu)
        return result

    def _count(self, call: Call, on_cpu: bool) -> None:
        key = repr(call), on_cpu  # equality would take 1 for 1.0, and no NaN for another
        with self._counting:
            if key not in self._first:
                phase = "bwd" if in_backward() else "fwd"
                self._first[key] = replace(call, source=f"{self._source}/{phase}")
            self._counts[key] = self._counts.get(key, 0) + 1


def _reads_data(call: Call) -> bool:
    """A block that only makes the inputs, or takes views of them, has not seen the model."""
    arguments = call.args, call.kwargs
    takes_tensors = bool(specs_in(arguments) or opaque_in(arguments))
    return takes_tensors and not op_names.is_view(call.op) and not call.op.endswith("_like.default")


def _why_empty(recorder: Recorder) -> str:
    if recorder.saw_meta:
        return "Its calls were on meta tensors, which are left out: give the model real ones."
    return (
        "Most likely the model ran in another thread or process: enter the block where the model runs. "
        "A replay of a CUDA graph makes no calls either."
    )


@contextlib.contextmanager
def record(path: files.PathLike, *, source: str | None = None) -> Iterator[None]:
    """Write each distinct call in the block, to aten or to us, as a line of JSON with its count.

    Backward passes are included, and no tensor data. The file is replaced when the block ends without an
    exception. If no call in the block read a tensor, the file stays, and that is a RuntimeError. `source`
    names the model in each line; the default is the file's name.
    """
    destinations.check_writable(path)
    path = Path(path).absolute()  # the block may change directory
    with Recorder(path.stem if source is None else str(source)) as recorder:
        yield
    if not any(map(_reads_data, recorder.calls)):
        raise RuntimeError(
            f"record saw no call that reads a tensor, and left {path} as it was. {_why_empty(recorder)}"
        )
    lines = [call.to_json() + "\n" for call in recorder.calls]
    destinations.write(path, text := "".join(lines))
    if len(lines) > files.MOST_CALLS or len(text) > files.MOST_BYTES:
        warnings.warn(
            f"{path} has {len(lines):,} calls in {len(text) >> 20} MB, more than `check` reads at once. "
            "Split it, or record fewer steps.",
            stacklevel=3,
        )
