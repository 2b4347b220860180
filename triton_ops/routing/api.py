"""enable(), disable() and enabled(): which of aten's kernels are replaced, and by what."""

import collections
import contextlib
import difflib
import functools
import re
import threading
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from triton_ops._compat import language
from triton_ops._compat.autograd import in_backward
from triton_ops._compat.dispatcher import has_kernel, is_composite
from triton_ops.routing import in_cpp, in_python
from triton_ops.routing.aten import AtenMapping, aten_mappings
from triton_ops.runtime.native import launcher
from triton_ops.runtime.native.launcher import Mode

Route = Literal["auto", "all"]
Names = str | Iterable[Any] | None


class Policy(NamedTuple):
    mappings: frozenset[AtenMapping] = frozenset()
    mode: Mode = Mode.AUTO


@dataclass(eq=False)
class _Enabled:
    policy: Policy
    thread: int = field(default_factory=threading.get_ident)


_stack: list[_Enabled] = []
_routes: dict[AtenMapping, launcher.Route | in_python.Route] = {}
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
        others[declared.calls or _short(declared.name)] |= {_short(declared.name), *declared.aliases}
    found = {}
    for mapping in aten_mappings().values():
        only_calls_others = is_composite(mapping.aten) or _is_wrapper(mapping)
        if mapping.form != "out" and (mapping.declared.from_above or not only_calls_others):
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
    if include is None:
        chosen = {mapping for mapping in _routable() if route == "all" or mapping.op.routed_by_default}
    else:
        chosen = _chosen(include, "include")
    mode = Mode.AUTO if route == "auto" and include is None else Mode.ALWAYS
    return Policy(frozenset(chosen - _chosen(exclude, "exclude")), mode)


def _is_alone() -> bool:
    """Whether no other thread can be inside the dispatcher, whose table has no lock."""
    others = (each for each in threading.enumerate() if each is not threading.current_thread())
    return not in_backward() and all(each.name.startswith("triton_ops") for each in others)


def _install() -> None:
    """Makes the dispatcher follow the top of the stack."""
    wanted, mode = in_force()
    has_launcher = bool(wanted and launcher.is_possible() and launcher.load())
    if mode == Mode.AUTO and not has_launcher:  # through Python, most calls would lose
        wanted = frozenset()
    key = "CPU" if language.INTERPRETING else "CUDA"
    for mapping in (each for each in wanted if _has_own_kernel(each, key)):
        if mapping not in _routes:
            _routes[mapping] = in_cpp.route_for(mapping) if has_launcher else in_python.Route(mapping, key)
        _routes[mapping].set_mode(mode)
    is_alone = _is_alone()
    for route in (route for mapping, route in _routes.items() if mapping not in wanted):
        route.set_mode(Mode.OFF)
        if is_alone:
            route.remove()


@functools.cache
def _has_own_kernel(mapping: AtenMapping, key: str) -> bool:
    keys = key, "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional"
    return mapping.declared.from_above or any(has_kernel(mapping.aten.name(), each) for each in keys)


def in_force() -> Policy:
    return _stack[-1].policy if _stack else Policy()


def push(chosen: Policy) -> None:
    with _changing:
        _stack.append(_Enabled(chosen))
        try:
            _install()
        except BaseException:  # as Ctrl-C during the build
            _stack.pop()
            raise


@contextlib.contextmanager
def applied(chosen: Policy) -> Iterator[None]:
    with _changing:
        before = list(_stack)
        push(chosen)
    try:
        yield
    finally:
        with _changing:
            here = threading.get_ident()  # the blocks of other threads begin and end as they like
            kept = [each for each in before if each.thread == here or each in _stack]
            _stack[:] = kept + [each for each in _stack if each.thread != here and each not in before]
            _install()


def enable(*, include: Names = None, exclude: Names = None, route: Route = "auto") -> None:
    """Send aten's ops to our kernels, forward and backward, in all threads, until `disable`.

    The latest `enable` is the one in force, and `disable` goes back to the one before.

    Args:
        include: Exactly these ops, such as ``["mul", "layer_norm"]``. In-place and backward forms count.
        exclude: Not these.
        route: With "auto", aten keeps the few calls on which it is faster. With "all", or for the ops in
            `include`, every call that we can run is ours.
    """
    push(policy(include, exclude, route))


def disable() -> None:
    """Undo the latest `enable`, if there is one."""
    with _changing:
        del _stack[-1:]
        _install()


def enabled(
    *, include: Names = None, exclude: Names = None, route: Route = "auto"
) -> contextlib.AbstractContextManager[None]:
    """`enable` for the length of a ``with`` block. Its end restores what was in force before."""
    return applied(policy(include, exclude, route))
