"""DTensor, without importing it: that takes longer than our whole import."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

from triton_ops._compat import _C, _torch


def is_dtensor_type(kind: type) -> bool:
    return issubclass(kind, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


class _RulesByType(dict[type, Any]):
    for_dtensor: Callable[..., Any]

    def get(self, kind: type, default: Any = None) -> Any:
        return self.for_dtensor if is_dtensor_type(kind) else super().get(kind, default)


def register_dtensor_rule(op: Any, rule: Callable[..., Any]) -> None:
    """`torch.library.register_torch_dispatch`, for a class that may not exist yet."""
    holder: Any = _torch._library.simple_registry.singleton.find(op.name()).torch_dispatch_rules
    holder._data = _RulesByType(holder._data)
    holder._data.for_dtensor = rule


def replicates_implicitly() -> bool:
    """Whether a plain tensor beside a DTensor counts as replicated."""
    return _C._get_dtensor_allow_implicit_replication()


@contextlib.contextmanager
def implicit_replication() -> Iterator[None]:
    """torch's own does not nest in 2.11."""
    before = replicates_implicitly()
    _C._set_dtensor_allow_implicit_replication(True)
    try:
        yield
    finally:
        _C._set_dtensor_allow_implicit_replication(before)
