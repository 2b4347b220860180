"""The derivatives of the norm layers, from one op that gives all of a layer's gradients."""

from abc import abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from triton_ops import dtypes
from triton_ops.library.derivatives import Derivatives, Saved, Tensors, total
from triton_ops.ops.pointwise.arithmetic import mul
from triton_ops.ops.pointwise.copy import to
from triton_ops.ops.pointwise.gradient.fused import Fused
from triton_ops.ops.pointwise.gradient.trace import where

_lift = Fused(lambda rstd: where(rstd.isinf(), 2.0**64, 1))


class LayerDerivatives(Derivatives):
    """The statistics count as constants: the public ops do not return them."""

    stats: tuple[str, ...]

    @abstractmethod
    def standardized(self, x: Tensor, saved: Saved) -> Sequence[Tensor]:
        """The layer's result without weights, and its statistics in fp64."""

    @abstractmethod
    def gradients(self, g: Tensor, saved: Saved, wanted: Sequence[bool], lift: Tensor | None) -> Tensors:
        """Where the saved input has been multiplied by a `lift`, which has the shape of the statistics."""

    def is_frozen(self, saved: Saved) -> bool:
        """Whether the statistics were given."""
        return False

    def lined_up(self, x: Tensor, saved: Saved, *, is_weight: bool) -> Tensor:
        """A weight or a statistic, so that it broadcasts to the input."""
        return x

    def needs_new_stats(self, saved: Saved) -> bool:
        """With no eps, the inverse deviation of a subnormal row overflows."""
        info = torch.finfo(saved["rstd"].dtype)
        has_no_eps = abs(saved["eps"]) < info.tiny * info.eps and not self.is_frozen(saved)
        return has_no_eps and dtypes.fills_range(saved["input"].dtype, saved["rstd"].dtype)

    def backward(self, gradients: Tensors, saved: Saved, wanted: Sequence[bool]) -> Tensors:
        if gradients[0] is None:
            return [None] * len(wanted)
        x, rstd, lift = saved["input"], saved["rstd"], None
        if self.needs_new_stats(saved):
            if x.dtype == torch.float64:
                lift = _lift(rstd.detach())
                x = mul(x, self.lined_up(lift, saved, is_weight=False))
            saved = {**saved, "input": x, **dict(zip(self.stats, self.standardized(x.detach(), saved)[1:]))}
        return self.gradients(gradients[0], saved, wanted, lift)

    def jvp(self, tangents: Tensors, saved: Saved) -> Tensors:
        """Without weights, the Jacobian is symmetric. The shares are rounded once they are added."""
        x, weight = to(saved["input"], torch.float64), saved["weight"]
        of_input, *of_weights = (t if t is None else to(t, torch.float64) for t in tangents[:3])
        of_weight, *of_bias = (
            t if t is None else self.lined_up(t, saved, is_weight=True) for t in of_weights
        )
        normal, *stats = self.standardized(x, saved)
        shares = [t for t in of_bias if t is not None]
        if of_weight is not None:
            shares.append(mul(normal, of_weight))
        if of_input is not None:
            plain = {**saved, **dict(zip(self.stats, stats)), "input": x, "weight": None, "activation": None}
            share = self.backward([of_input], plain, [True, *[False] * len(stats)])[0]
            assert share is not None
            shares.append(
                share if weight is None else mul(share, self.lined_up(weight, saved, is_weight=True))
            )
        return [self.through_the_end(total(shares), normal, saved)]

    def through_the_end(self, tangent: Tensor | None, normal: Tensor, saved: Saved) -> Tensor | None:
        """Through any activation."""
        return tangent
