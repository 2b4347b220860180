"""The op that gives the gradients of batch, group and instance norm, and their derivatives by it."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from triton_ops.library import register
from triton_ops.library.decomposition import on_our_ops
from triton_ops.library.derivatives import Saved, Tensors, total
from triton_ops.library.register import REGISTERED
from triton_ops.ops.normalize import channel_formulas, formulas
from triton_ops.ops.normalize.channels import GATE, Backward, View
from triton_ops.ops.normalize.derivatives import LayerDerivatives
from triton_ops.ops.pointwise.copy import to

_backward = register(
    Backward(
        schema="_channel_norm_backward(Tensor grad_out, Tensor input, Tensor mean, Tensor rstd, "
        "Tensor? weight=None, Tensor? bias=None, *, bool over_batch, bool[] wanted, int? groups=None, "
        "bool frozen=False, float? eps=None, str? activation=None, ScalarType? bias_dtype=None, "
        "MemoryFormat? memory_format=None) -> (Tensor grad_input, Tensor grad_weight, Tensor grad_bias)",
        aten=(),
        autocast=None,
        gate=replace(GATE, gives_statistics=False),
        formula=channel_formulas.backward,
    )
)


@dataclass
class ChannelDerivatives(LayerDerivatives):
    op: str
    over_batch: bool
    params: tuple[str, ...] = ()
    """Those of the op that decide its view."""
    stats: tuple[str, ...] = ("mean", "rstd")

    def needs(self, operand: int, forward: bool) -> Sequence[str]:
        return "input", "weight", "bias", "eps", "activation", "shapes", *self.params, *self.stats

    def _view(self, saved: Saved) -> View:
        return View.of(saved["input"], saved.get("groups"), self.over_batch)

    def is_frozen(self, saved: Saved) -> bool:
        return any(shape is not None for shape in saved["shapes"][5:])

    def standardized(self, x: Tensor, saved: Saved) -> Sequence[Tensor]:
        op_function = REGISTERED[self.op]
        nothing, params = [None] * len(op_function.op.operands[1:]), {x: saved[x] for x in self.params}
        return op_function(x, *nothing, eps=saved["eps"], stats_dtype=torch.float64, **params)

    def lined_up(self, x: Tensor, saved: Saved, *, is_weight: bool) -> Tensor:
        view = self._view(saved)
        if is_weight:
            return view.to_input(view.of_weight(x))
        return view.to_input(view.of_stats(x).expand(-1, -1, *view.shape[2:3], *[1] * len(view.shape[3:])))

    def gradients(self, g: Tensor, saved: Saved, wanted: Sequence[bool], lift: Tensor | None) -> Tensors:
        run: Callable[..., Any] = _backward
        if lift is not None:
            run = on_our_ops(functools.partial(channel_formulas.backward, lift=lift))
        bias = saved["bias"]
        return run(
            g,
            *(saved[name] for name in ("input", "mean", "rstd", "weight")),
            bias if saved["activation"] else None,
            over_batch=self.over_batch,
            wanted=list(wanted[:3]),
            groups=saved.get("groups"),
            frozen=self.is_frozen(saved),
            activation=saved["activation"],
            bias_dtype=bias if bias is None else bias.dtype,
        )

    def jvp(self, tangents: Tensors, saved: Saved) -> Tensors:
        if not self.is_frozen(saved):
            return super().jvp(tangents, saved)
        view, frozen = self._view(saved), on_our_ops(formulas.frozen)
        x, mean, rstd = (to(saved[name], torch.float64) for name in ("input", "mean", "rstd"))
        x, mean, rstd = view.of_input(x), view.of_stats(mean.detach()), view.of_stats(rstd.detach())
        weight, bias = view.of_weight(saved["weight"]), view.of_weight(saved["bias"])
        of_input, of_weight, of_bias = (t if t is None else to(t, torch.float64) for t in tangents[:3])
        shares = [] if of_bias is None else [view.of_weight(of_bias).expand_as(x)]
        if of_weight is not None:
            shares.append(frozen(x, mean, rstd, view.of_weight(of_weight), None))
        if of_input is not None:
            shares.append(frozen(view.of_input(of_input), torch.zeros_like(mean), rstd, weight, None))
        tangent = self._activated(total(shares), lambda: frozen(x, mean, rstd, weight, bias), saved)
        return [tangent if tangent is None else view.to_input(tangent)]

    def through_the_end(self, tangent: Tensor | None, normal: Tensor, saved: Saved) -> Tensor | None:
        weight, bias = (
            x if x is None else self.lined_up(x, saved, is_weight=True)
            for x in (saved["weight"], saved["bias"])
        )
        return self._activated(tangent, lambda: on_our_ops(formulas.affine)(normal, weight, bias), saved)

    def _activated(self, tangent: Tensor | None, before: Callable[[], Tensor], saved: Saved) -> Tensor | None:
        if tangent is None or not saved["activation"]:
            return tangent
        z = before()
        return on_our_ops(channel_formulas.times_slope)(tangent.expand_as(z), z, saved["activation"])
