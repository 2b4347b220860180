"""Calls with a number or an element that must be refused."""

import math

import torch

u8, i8, i32, f16, f32 = torch.uint8, torch.int8, torch.int32, torch.float16, torch.float32


def zeros_in(x, *shape):
    return x.new_zeros(shape, dtype=torch.int64)


# Each gets a namespace, and four ones of the dtype.
BAD_NUMBERS = {
    "floor_divide": (i32, lambda ns, x: ns.floor_divide_(x, 0)),
    "div": (i32, lambda ns, x: ns.div_(x, False, rounding_mode="trunc")),
    "fmod": (u8, lambda ns, x: ns.fmod_(x, 256)),
    "remainder": (i8, lambda ns, x: ns.remainder_(x, 0)),
    "negative_power": (i32, lambda ns, x: ns.pow_(x, -1)),
    "negative_power_of_nothing": (i32, lambda ns, x: ns.pow(x[:0], -1)),
    "huge_power": (f16, lambda ns, x: ns.pow_(x, 1e5)),
    "fill": (i8, lambda ns, x: ns.fill_(x, 300)),
    "fill_of_nothing": (i8, lambda ns, x: ns.masked_fill(x[:0], x[:0] > 0, 300)),
    "negative_float_as_unsigned": (u8, lambda ns, x: ns.fill_(x, -1.0)),
    "pad": (u8, lambda ns, x: ns.pad(x, (1, 1), value=-1)),
    "clamp": (f16, lambda ns, x: ns.clamp_(x, 1e5)),
    "hardtanh": (f16, lambda ns, x: ns.hardtanh(x, -1e5, 1)),
    "alpha": (f16, lambda ns, x: ns.add_(x, x, alpha=10**5)),
    "weight": (f32, lambda ns, x: ns.lerp_(x, x, 1e39)),
    "index_add": (f32, lambda ns, x: ns.index_add_(x, 0, zeros_in(x, 4), x * 2, alpha=1e39)),
    "uint64_beside_bool": (torch.bool, lambda ns, x: ns.lt(x, 2**63)),
    "unfold": (f32, lambda ns, x: ns.unfold(x.view(1, 1, 2, 2), 2, padding=10**12)),
    "fold": (f32, lambda ns, x: ns.fold(x.view(1, 4, 1), 2**40, 1, stride=2**40)),
    "padding": (f32, lambda ns, x: ns.pad(x.view(1, 2, 2), [10**12] * 4)),
    "broadcast": (f32, lambda ns, x: ns.add(x[0].expand(2**40, 1), x[0].expand(2**40))),
    "cat": (f32, lambda ns, x: ns.cat([x[0].expand(2**62)] * 3)),
}
BAD_ELEMENTS = {
    "divisor": (i32, lambda ns, x: ns.floor_divide_(x, x.cumsum(0, dtype=i32) - 3)),
    "wrapped_divisor": (i8, lambda ns, x: ns.remainder_(x, x.new_full((), 256, dtype=i32))),
    "masked_fill": (i8, lambda ns, x: ns.masked_fill_(x, x > 0, x.new_full((), 300, dtype=i32))),
    "nan": (i32, lambda ns, x: ns.masked_fill(x, x > 0, x.new_full((), math.nan, dtype=f16))),
    "empty_slices": (f32, lambda ns, x: ns.index_select(x.new_zeros(3, 0), 0, zeros_in(x, 1) + 7)),
}
ONLY_WE_REFUSE = {
    "fill": (f16, lambda ns, x: ns.fill_(x, x.new_full((), 1e5, dtype=f32))),
    "index_add": (f32, lambda ns, x: ns.index_add(x[:0].view(3, 0), 0, zeros_in(x, 1) - 1, x[:0].view(1, 0))),
}
"""Eager refuses the same value in `masked_fill`, and the same index in `index_select`."""
