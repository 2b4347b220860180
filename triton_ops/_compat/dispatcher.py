"""torch's dispatcher, schemas and tensor flags."""

import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from triton_ops._compat import _C, _torch

KeySet: Any = _C.DispatchKeySet
OpOverload: Any = _torch._ops.OpOverload
FunctionalTensorMode: Any = _torch._subclasses.functional_tensor.FunctionalTensorMode
TorchDispatchMode: Any = _torch.utils._python_dispatch.TorchDispatchMode
without_dispatch_modes: Any = _torch.utils._python_dispatch._disable_current_modes
tree_leaves: Callable[[Any], list[Any]] = _torch.utils._pytree.tree_leaves
tree_map_only: Callable[..., Any] = _torch.utils._pytree.tree_map_only


class Argument(NamedTuple):
    name: str
    type: str  # as "Optional[List[int]]"
    default: Any  # `inspect.Parameter.empty` if there is none
    keyword_only: bool
    is_out: bool
    is_written: bool

    @property
    def is_required(self) -> bool:
        return self.default is inspect.Parameter.empty


@functools.cache
def arguments_of(op: Any) -> tuple[Argument, ...]:
    return tuple(
        Argument(
            each.name,
            str(each.real_type),
            each.default_value if each.has_default_value() else inspect.Parameter.empty,
            each.kwarg_only,
            each.is_out,
            bool(each.alias_info and each.alias_info.is_write),
        )
        for each in op._schema.arguments
    )


def dispatched_overloads(packet: Any) -> list[Any]:
    """Without those that only TorchScript has, such as `aten.add.int`."""
    overloads = (getattr(packet, name) for name in packet.overloads())
    return [op for op in overloads if _C._dispatch_has_kernel(op.name())]


def dispatched_names() -> list[str]:
    """Of every overload that the dispatcher has now, such as "aten::add.Tensor" and "aten::neg"."""
    return _C._dispatch_get_all_op_names()


def is_op(value: Any) -> bool:
    """Whether it is from `torch.ops`."""
    return isinstance(value, (OpOverload, _torch._ops.OpOverloadPacket))


def pick_overload(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The overload that a call of `torch.ops.NAMESPACE.NAME` runs. Anything else is returned as it is."""
    if not isinstance(op, _torch._ops.OpOverloadPacket):
        return op
    return getattr(op, _C._jit_resolve_packet(op._qualified_op_name, *args, **kwargs))


def has_kernel(name: str, key: str) -> bool:
    return _C._dispatch_has_kernel(name) and _C._dispatch_has_kernel_for_dispatch_key(name, key)


@functools.cache
def autocast_devices(name: str) -> tuple[str, ...]:
    """The types of device on which autocast has a rule for some overload of aten's op."""
    names = [
        f"{each.name}.{each.overload_name}".rstrip(".")
        for each in _C._jit_get_schemas_for_operator(f"aten::{name}")
    ]
    return tuple(
        device
        for device in ("cuda", "cpu")
        if any(has_kernel(each, f"Autocast{device.upper()}") for each in names)
    )


@functools.cache
def is_composite(op: Any) -> bool:
    """Whether the op only calls other ops, which autograd then sees instead."""
    has = functools.partial(has_kernel, op.name())
    return has("CompositeImplicitAutograd") and not (has("CPU") or has("CUDA"))


def call_composite(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    return op._op_dk(_C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def _plain_keysets() -> Iterator[int]:
    def keys(*names: str) -> Any:
        singles = [KeySet(getattr(_C.DispatchKey, name)) for name in names]
        return singles[0] | keys(*names[1:]) if names[1:] else singles[0]

    yield keys("CPU", "AutogradCPU").raw_repr()
    yield keys("CUDA", "AutogradCUDA").raw_repr()
    yield keys("CPU", "CUDA", "AutogradCUDA").raw_repr()


PLAIN_KEYSETS = frozenset(_plain_keysets())
"""`raw_repr()` of the key sets in which nothing stands between autograd and the device."""


def call_below_autograd(op: Any, keyset: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    with _C._AutoDispatchBelowAutograd():
        return op.redispatch(keyset & _C._after_autograd_keyset, *args, **kwargs)


class AtenOverrides:
    """Python kernels in the place of aten's, until `remove`. `torch.library.Library` is much slower."""

    def __init__(self) -> None:
        self._library = _C._dispatch_library("IMPL", "aten", "")

    def add(self, op: Any, key: str, kernel: Callable[..., Any], with_keyset: bool = False) -> None:
        self._library.impl(
            op.name().removeprefix("aten::"), getattr(_C.DispatchKey, key), kernel, with_keyset
        )

    def remove(self) -> None:
        self._library.reset()


def destroy(library: Any) -> None:
    """Undoes all its registrations."""
    library._destroy()


_first_handles: dict[tuple[str, str, str], Any] = {}


def handle_of(namespace: str, name: str, overload: str) -> Any:
    """The same object after each definition, since the dispatcher keeps giving that one to modes."""
    packet = getattr(getattr(torch.ops, namespace), name)
    latest = getattr(packet, overload)
    if (first := _first_handles.setdefault((namespace, name, overload), latest)) is not latest:
        first.__dict__ = latest.__dict__
        setattr(packet, overload, first)
    return first


def kernel_of(op: Any, key: str) -> Callable[..., Any]:
    """The one that is registered now. It stays callable while another is in its place."""
    return functools.partial(
        torch.library.get_kernel(op, key).call_boxed, KeySet(getattr(_C.DispatchKey, key))
    )


def address_of_impl(x: Tensor) -> int:
    return x._cdata


def as_subclass(x: Tensor, subclass: type) -> Any:
    """`Tensor.as_subclass` is an op, which modes would see."""
    return _torch.Tensor._make_subclass(subclass, x)


def has_hidden_meaning(x: Tensor) -> bool:
    """Whether its memory alone does not tell its values, or it has more to pass on than those."""
    return x.is_neg() or x._is_zerotensor() or (hasattr(x, "has_names") and x.has_names())


def _refusal(method: Callable[[Tensor], Tensor]) -> type[RuntimeError]:
    try:
        method(torch.empty(0, dtype=torch.bool, device="cpu"))
    except NotImplementedError:
        return NotImplementedError
    except RuntimeError:
        pass
    return RuntimeError


def _refuses_empty_groups() -> bool:
    try:
        torch.group_norm(torch.empty(1, 0, 1, device="cpu"), 1)
    except RuntimeError:
        return True
    return False


# What eager raises differs between versions.
REFUSES_EMPTY_GROUPS = _refuses_empty_groups()
BOOL_ARITHMETIC_ERROR = _refusal(Tensor.neg)
REDUCTION_DTYPE_ERROR = _refusal(Tensor.mean)

deterministic: Callable[[], bool] = _C._get_deterministic_algorithms
