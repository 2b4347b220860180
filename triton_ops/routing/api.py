"""enable(), disable() and enabled(): which of aten's kernels are replaced, and by what."""

import collections
import contextlib
import difflib
import functools
import re
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Literal, NamedTuple

from triton_ops._compat import language
from triton_ops._compat.dispatcher import AtenOverrides, has_kernel, is_composite
from triton_ops.routing import heuristics
from triton_ops.routing.aten import AtenMapping, aten_mappings
from triton_ops.routing.kernel import Kernel, routed_kernel

Route = Literal["auto", "all"]
Names = str | Iterable[Any] | None


class Policy(NamedTuple):
    mappings: frozenset[AtenMapping]
    everything: bool = False
    wrap: Callable[[AtenMapping, Kernel], Kernel] | None = None


_stack: list[Policy] = []
_installed: tuple[Policy, AtenOverrides] | None = None
_changing = threading.RLock()


def _short(name: str) -> str:
    """The name mul, from torch.ops.aten.mul_.Tensor and the like."""
    return re.sub(r"^((torch|ops|aten|triton_ops)(\.|::))*", "", name).split(".")[0].strip("_")


def _is_wrapper(mapping: AtenMapping) -> bool:
    """Whether aten's kernel only calls another that we route. Routing both would double the cost."""
    declared, overload_name = mapping.declared, str(mapping.aten).rpartition(".")[2]
    is_listed = overload_name in declared.wrappers or (declared.wraps_numbers and "Scalar" in overload_name)
    return bool(declared.calls) or (is_listed and not has_kernel(mapping.aten.name(), "CUDA"))


@functools.cache
def _routable() -> Mapping[AtenMapping, frozenset[str]]:
    """With the names that choose each. A backward op also goes by the name of its forward op."""
    others: dict[str, set[str]] = collections.defaultdict(set)
    for declared in (mapping.declared for mapping in aten_mappings().values()):
        others[declared.calls] |= {_short(declared.name), *declared.aliases}
    found = {}
    for mapping in aten_mappings().values():
        if mapping.form != "out" and not is_composite(mapping.aten) and not _is_wrapper(mapping):
            names = {_short(str(mapping.aten)), _short(mapping.owner.name)}
            names |= {re.sub("_backward.*", "", name) for name in names}
            found[mapping] = frozenset(names.union(*(others[name] for name in names)))
    return found


def _chosen(names: Names, argument: str) -> set[AtenMapping]:
    chosen: set[AtenMapping] = set()
    for given in [names] if isinstance(names, str) or callable(names) else names or ():
        name = _short(given if isinstance(given, str) else getattr(given, "__name__", repr(given)))
        matches = {mapping for mapping, its in _routable().items() if name in its}
        if not matches:
            known = {each for its in _routable().values() for each in its}
            hint = "".join(
                f"; did you mean {each!r}?" for each in difflib.get_close_matches(name, known, n=1)
            )
            raise ValueError(f"triton_ops: {argument} names {given!r}, which is no op that we route{hint}")
        chosen |= matches
    return chosen


def policy(include: Names = None, exclude: Names = None, route: Route = "auto") -> Policy:
    if route not in ("auto", "all"):
        raise ValueError(f'triton_ops: route must be "auto" or "all", not {route!r}')
    chosen = (set(_routable()) if include is None else _chosen(include, "include")) - _chosen(
        exclude, "exclude"
    )
    return Policy(
        frozenset(mapping for mapping in chosen if route == "all" or heuristics.can_gain(mapping.op)),
        route == "all",
    )


def _install() -> None:
    """Makes the dispatcher follow the top of the stack."""
    global _installed
    wanted = in_force()
    if _installed and _installed[0] == wanted:
        return
    if _installed:
        _installed[1].remove()
        _installed = None
    if not wanted.mappings:
        return
    _installed = wanted, AtenOverrides()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for mapping in wanted.mappings:
            for key in (key for key in _devices(wanted.everything) if _has_own_kernel(mapping, key)):
                kernel = routed_kernel(mapping, key, wanted.everything)
                _installed[1].add(mapping.aten, key, wanted.wrap(mapping, kernel) if wanted.wrap else kernel)


def _devices(everything: bool) -> list[str]:
    """The interpreter is never faster."""
    if language.INTERPRETING:
        return ["CPU"] if everything else []
    return ["CUDA"]


def _has_own_kernel(mapping: AtenMapping, key: str) -> bool:
    return any(has_kernel(mapping.aten.name(), each) for each in (key, "CompositeExplicitAutograd"))


def in_force() -> Policy:
    return _stack[-1] if _stack else Policy(frozenset())


def push(chosen: Policy) -> None:
    with _changing:
        _stack.append(chosen)
        _install()


@contextlib.contextmanager
def applied(chosen: Policy) -> Iterator[None]:
    with _changing:
        before = list(_stack)
        push(chosen)
    try:
        yield
    finally:
        with _changing:
            _stack[:] = before
            _install()


def enable(*, include: Names = None, exclude: Names = None, route: Route = "auto") -> None:
    """Send aten's ops to our kernels, forward and backward, in all threads, until `disable`.

    The latest `enable` is the one in force, and `disable` goes back to the one before.

    Args:
        include: Only these ops, such as ``["mul", "layer_norm"]``. In-place and backward forms count.
        exclude: Not these.
        route: With "auto", a call goes to our kernel only where that was measured to be faster. With "all",
            whenever we can run it: for testing.
    """
    push(policy(include, exclude, route))


def disable() -> None:
    """Undo the latest `enable` or `enable_for`, if there is one."""
    with _changing:
        del _stack[-1:]
        _install()


def enabled(
    *, include: Names = None, exclude: Names = None, route: Route = "auto"
) -> contextlib.AbstractContextManager[None]:
    """`enable` for the length of a ``with`` block. Its end restores what was in force before."""
    return applied(policy(include, exclude, route))
