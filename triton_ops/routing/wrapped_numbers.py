"""Hands Python numbers back to aten's kernels.

`x + 2.5` reaches a Python kernel as a float, but aten's kernel takes only tensors. A 0-dim tensor on the CPU
promotes and computes as the number does, as long as it is of the right type and the other operand has dims.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from triton_ops import dtypes
from triton_ops._compat.dispatcher import arguments_of, kernel_of
from triton_ops.routing.aten import AtenMapping

_NUMBERS = (bool, int, float, complex)
_TAKE_VALUES_AS_THEY_ARE = ("_copy", "_fill", "masked_fill")


@functools.lru_cache(maxsize=256, typed=True)
def _as_tensor(number: Any, dtype: torch.dtype, _: str) -> Tensor:
    """The last argument tells -0.0 from 0.0."""
    with torch.inference_mode(False):
        return torch.tensor(number, dtype=dtype, device="cpu")  # scalar_tensor would refuse an overflow


def _beside(number: Any, is_inexact: bool) -> Tensor:
    """`is_inexact` says that another operand is a float or complex, and so decides the precision."""
    if isinstance(number, int):
        dtype = torch.bool if type(number) is bool else torch.int64 if number < 1 << 63 else torch.uint64
    elif type(number) is complex:  # promotion does not follow `to_complex` for bfloat16 in every torch
        dtype = torch.complex128 if is_inexact else torch.result_type(number, number)
    else:
        dtype = torch.float64 if is_inexact else torch.get_default_dtype()
    return _as_tensor(number, dtype, "" if number else repr(number))


def _with_integers_promoted(
    mapping: AtenMapping, places: Sequence[int], args: Sequence[Any]
) -> Sequence[Any]:
    """Beside integers, a float becomes a tensor of the default dtype, which may round it more than aten does.

    aten keeps it in fp32 beside a half type, and takes a divisor's inverse in fp64.
    """
    default = torch.get_default_dtype()
    rounds_more = default in dtypes.HALVES or mapping.op.name == "div"
    if not rounds_more or len(places) != 2 or float not in (type(args[k]) for k in places):
        return args
    # What aten refuses must reach it unchanged.
    if mapping.form == "in_place":
        return args
    kinds = dtypes.INTEGERS if mapping.op.name == "sub" else (*dtypes.INTEGERS, torch.bool)
    return [x.to(default) if isinstance(x, Tensor) and x.dtype in kinds else x for x in args]


def _call_with_numbers(
    kernel: Callable[..., Any],
    mapping: AtenMapping,
    places: Sequence[int],
    args: Sequence[Any],
    kwargs: dict[str, Any],
) -> Any:
    """`places` are those of the tensor arguments, of which some are numbers."""
    if promotes := len(places) > 1 and mapping.op.name not in _TAKE_VALUES_AS_THEY_ARE:
        args = _with_integers_promoted(mapping, places, args)
    tensors = [args[place] for place in places if type(args[place]) not in _NUMBERS]
    is_inexact = not promotes or any(x.is_floating_point() or x.is_complex() for x in tensors)
    lifted = promotes and bool(tensors) and not any(x.ndim for x in tensors)
    given = list(args)
    for place in places:
        if type(args[place]) in _NUMBERS:
            given[place] = _beside(args[place], is_inexact)
        elif lifted:
            given[place] = args[place].unsqueeze(0)
    result = kernel(*given, **kwargs)
    if not lifted:
        return result
    if result is given[0]:  # in place
        return args[0]
    return result.new_empty(()).set_(result.untyped_storage(), 0, (), ())


def aten_kernel(mapping: AtenMapping, key: str) -> Callable[..., Any]:
    """aten's own, to be taken before ours is registered. It takes numbers where tensors are declared."""
    kernel = kernel_of(mapping.aten, key)
    places = [place for place, each in enumerate(arguments_of(mapping.aten)) if each.type == "Tensor"]
    if len(places) < 2 and key != "CPU":  # a number alone counts as a CPU tensor
        return kernel

    def call(*args: Any, **kwargs: Any) -> Any:
        for place in places:
            if type(args[place]) in _NUMBERS:
                return _call_with_numbers(kernel, mapping, places, args, kwargs)
        return kernel(*args, **kwargs)

    return call
