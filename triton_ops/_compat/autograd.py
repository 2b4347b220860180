"""Autograd's state, forward mode and torch.func."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from triton_ops._compat import _C, _torch

any_requires_grad: Callable[..., bool] = _C._any_requires_grad
increment_version: Callable[[Sequence[Tensor]], None] = _C._increment_version
shares_storage: Callable[[Tensor, Tensor], bool] = _C._is_alias_of
transforms_active: Callable[[], bool] = _C._are_functorch_transforms_active


class SingleLevelFunction(_torch.autograd.function._SingleLevelFunction):
    """An autograd.Function that acts on one torch.func level, as the derivative of an aten op does."""

    _compiled_autograd_key = staticmethod(_torch.autograd.Function._compiled_autograd_key)


def in_backward() -> bool:
    return _C._current_graph_task_id() != -1


def has_saved_tensors_hooks() -> bool:
    return _C._autograd._top_saved_tensors_default_hooks(True) is not None


def keeps_graph() -> bool:
    """Whether the saved tensors outlive this backward pass."""
    return _C._autograd._get_current_graph_task_keep_graph()


def is_ordinary(x: Tensor) -> bool:
    """Neither a subclass, nor batched for `is_grads_batched`."""
    return type(x) is Tensor and not _C._functorch.is_legacy_batchedtensor(x)


def version_of(tensor: Tensor) -> int:
    """It rises with each write."""
    return tensor._version


_traced_forward_ad = False


def forward_ad_possible() -> bool:
    """Dynamo's graphs enter a dual level without telling `forward_ad`. Only their tracing shows it."""
    global _traced_forward_ad
    if forward_ad._current_level < 0:
        return _traced_forward_ad or transforms_active()
    _traced_forward_ad |= _torch._guards.TracingContext.try_get() is not None
    return True


def _may_be_dual(value: Any) -> bool:
    if not isinstance(value, Tensor):
        return False
    return value.layout is torch.strided and not value.is_nested and not value.is_inference()


def has_tangent(value: Any) -> bool:
    return _may_be_dual(value) and _torch._unpack_dual(value, 0)[1] is not None


def primal(value: Any) -> Any:
    return _torch._unpack_dual(value, 0)[0] if _may_be_dual(value) else value


def apply_single_level(function: Any, *args: Any) -> Any:
    if not transforms_active():
        return function.apply(*args)
    before = _C._functorch.get_single_level_autograd_function_allowed()
    _C._functorch.set_single_level_autograd_function_allowed(True)
    try:
        return function.apply(*args)
    finally:
        _C._functorch.set_single_level_autograd_function_allowed(before)


def autograd_modes() -> tuple[bool, bool]:
    """Whether reverse and forward mode record."""
    return torch.is_grad_enabled(), _C._is_fwd_grad_enabled()


@contextlib.contextmanager
def set_autograd_modes(reverse: bool, forward: bool) -> Iterator[None]:
    with torch.set_grad_enabled(reverse), _torch.autograd.forward_ad._set_fwd_grad_enabled(forward):
        yield


def _slope_at_zero(function: Callable[[Tensor], Tensor]) -> float:
    """Calls the node itself: the engine would start its threads, which a later fork could not use."""
    with torch.inference_mode(False), torch.enable_grad():
        x = torch.zeros((), dtype=torch.float32, device="cpu", requires_grad=True)
        node: Any = function(x).grad_fn
        slopes = node(torch.ones_like(x))
    return float((slopes[0] if isinstance(slopes, tuple) else slopes).detach())


# Eager's derivatives at a tie differ between versions.
FMAX_SPLITS_TIES = _slope_at_zero(lambda x: x.fmax(x.detach())) != 1
CLAMP_SPLITS_TIES = _slope_at_zero(lambda x: x.clamp(x.detach())) != 1
CLAMP_IS_FLAT_AT_A_NUMBER = _slope_at_zero(lambda x: x.clamp(0)) != 1


def why_autograd_forbids_writing(tensor: Tensor) -> str | None:
    """aten makes these checks before it writes; autograd.Function makes them only afterwards."""
    if tensor._base is not None:
        if _C._autograd._get_creation_meta(tensor) != _C._autograd.CreationMeta.DEFAULT:
            return "a view that was made without grad mode, or by a function that returns several views,"
        if tensor.requires_grad and tensor._base.is_leaf:
            return "a view of a leaf Variable that requires grad"
    return "a leaf Variable that requires grad" if tensor.requires_grad and tensor.is_leaf else None
