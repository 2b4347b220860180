"""A Python kernel in the place of one of aten's, where the launcher cannot run. It is slower than aten's."""

import threading
import warnings
from typing import Any

import torch
from torch import Tensor

from triton_ops import reporting
from triton_ops._compat import language
from triton_ops._compat.autograd import any_requires_grad, has_tangent
from triton_ops._compat.compiler import hide_from_dynamo
from triton_ops._compat.dispatcher import PLAIN_KEYSETS, AtenOverrides, has_hidden_meaning, tree_leaves
from triton_ops.library.execute import execute
from triton_ops.library.op import Values
from triton_ops.library.overloads import Bound
from triton_ops.routing import policy
from triton_ops.routing.aten import AtenMapping, by_name
from triton_ops.routing.wrapped_numbers import aten_kernel

_deciding = threading.local()
"""An adapter's own calls go to aten, as they do under the launcher."""


class Route:
    """As `launcher.Route`."""

    def __init__(self, mapping: AtenMapping, key: str) -> None:
        self._mapping, self._key, self._mode = mapping, key, 0
        self._override: AtenOverrides | None = None

    def set_mode(self, mode: int) -> None:
        self._mode = mode
        if mode and not self._override:
            self._in_aten, self._override = aten_kernel(self._mapping, self._key), AtenOverrides()
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
                if self._mapping.declared.from_above:
                    self._override.add(
                        self._mapping.aten, f"Autograd{self._key}", self._above, with_keyset=True
                    )
                self._override.add(self._mapping.aten, self._key, self._kernel)

    def remove(self) -> None:
        if self._override:
            self._override.remove()
            self._override = None

    @hide_from_dynamo
    def _above(self, keyset: Any, /, *args: Any, **kwargs: Any) -> Any:
        if keyset.raw_repr() not in PLAIN_KEYSETS or any(map(has_tangent, args)):
            return self._in_aten(*args, **kwargs)
        if not (torch.is_grad_enabled() and any_requires_grad(*args)):
            return self._kernel(*args, **kwargs)
        result = self._recorded(args, kwargs) if self._mode and self._mapping.declared.recorded else None
        return self._in_aten(*args, **kwargs) if result is None else result

    def _recorded(self, args: Values, kwargs: dict[str, Any]) -> Tensor | None:
        try:
            if isinstance(bound := self._decide(self._mode, args, kwargs), str):
                return None
            bound[0].meta(*bound[1:])
        except Exception:  # aten raises its own error, or allows the call
            return None
        return policy.record(self._mapping, by_name(self._mapping.aten, args, kwargs)[0])

    @hide_from_dynamo
    def _kernel(self, /, *args: Any, **kwargs: Any) -> Any:
        if not (mode := self._mode) or any(
            getattr(x, "now", False) for x in (language.in_interpreter, _deciding)
        ):
            return self._in_aten(*args, **kwargs)
        if not isinstance(found := self._in_ours(mode, args, kwargs), str):
            return found
        if self._mapping.declared.from_above:  # its steps are counted in its place
            return self._in_aten(*args, **kwargs)
        (counter := reporting.counter(policy.label(self._mapping), "aten", found)).add(args)
        return reporting.count_results(counter, self._in_aten(*args, **kwargs))

    def _decide(self, mode: int, args: Values, kwargs: dict[str, Any]) -> Bound | str:
        _deciding.now = True
        try:
            return policy.our_call(self._mapping, mode, args, kwargs)
        finally:
            _deciding.now = False

    def _in_ours(self, mode: int, args: Values, kwargs: dict[str, Any]) -> Any:
        """The result, or why aten is to run the call."""
        if any(isinstance(x, Tensor) and has_hidden_meaning(x) for x in tree_leaves((args, kwargs))):
            return policy.LAZY
        bound = None
        try:
            if isinstance(bound := self._decide(mode, args, kwargs), str):
                return bound
            result = execute(*bound)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            shared = policy.input_to_copy(error, bound)
            if shared is None or all(x is not shared for x in args[1:]):
                return policy.reason_for(error)
            reporting.counter(policy.label(self._mapping), "copy", policy.OVERLAP).add((shared, shared))
            others = (x.clone() if x is shared else x for x in args[1:])
            return self._in_ours(mode, (args[0], *others), kwargs)
        return self._mapping.as_atens(bound, result)
