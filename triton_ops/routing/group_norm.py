"""Group norm for Inductor, with statistics that read whole lines of memory in any layout."""

import torch
from torch import Tensor

from triton_ops import dtypes


def by_channels(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    batch: int,
    channels: int,
    _: int,
    groups: int,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """As `aten.native_group_norm`. Each channel's moments come first, and are then joined by groups."""
    wide, pixels = x.to(dtypes.compute_type(x.dtype)), list(range(2, x.ndim))
    moments = torch.var_mean(wide, pixels, correction=0)
    variances, means = (each.reshape(batch, groups, channels // groups) for each in moments)
    mean = means.mean(2, True)
    rstd = ((variances + (means - mean).square()).mean(2, True) + eps).rsqrt()

    def for_pixels(by_channel: Tensor) -> Tensor:
        return by_channel.reshape(-1, channels, *[1] * len(pixels))

    y = (wide - for_pixels(mean.expand_as(means))) * for_pixels(rstd.expand_as(means))
    y = y if weight is None else y * for_pixels(weight)
    y = y if bias is None else y + for_pixels(bias)
    return y.to(x.dtype), mean.squeeze(2).to(x.dtype), rstd.squeeze(2).to(x.dtype)
