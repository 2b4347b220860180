"""Loads the launcher on first use, and tells it of the overloads that it is to serve."""

import atexit
import ctypes
import enum
import sys
import threading
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from triton_ops import flags, reporting
from triton_ops._compat import language
from triton_ops._compat.compiler import hide_from_dynamo
from triton_ops._compat.dispatcher import address_of_impl, arguments_of
from triton_ops._compat.launching import launch_listeners, warm_compiler
from triton_ops.runtime import executor, store
from triton_ops.runtime.native import build, shared
from triton_ops.runtime.native.tracing import TracedCall

CAPACITY = 4096
"""The most plans that an executor keeps."""

device_type: str | None = "cuda" if torch.version.cuda and not language.INTERPRETING else None
"""Whose calls it serves. None where it cannot run at all."""
module: Any = None


class Mode(enum.IntEnum):
    OFF = 0  # every call goes to the kernel that was there before
    AUTO = 1
    ALWAYS = 2


MODE_BITS, RECORDING = 3, 4
"""In the number that a planner gets."""


routes: list["Route"] = []
_loading = threading.RLock()
_errors = torch.library.Library("triton_ops_launcher", "FRAGMENT")  # see `throw_through_torch`


def is_possible() -> bool:
    """`is_available` would start CUDA, which forked children then could not use."""
    return bool(device_type) and (module is not None or torch.cuda.device_count() > 0)


def load() -> Any:
    """None if it cannot run here, which a warning then explains once."""
    global device_type
    with _loading:
        if module is None and device_type:
            try:
                start(shared.cuda_driver())
            except Exception as error:
                device_type = None
                reporting.warn_once(
                    "launcher",
                    f"triton_ops could not build its launcher: {type(error).__name__}: {error}\n"
                    "So enable() routes only what `include` names, and each call costs more CPU time. It "
                    "takes a C++ compiler (set CXX to choose one), Python's headers, and room in a folder "
                    f"that can be written: {store.FOLDER} (set TRITON_CACHE_DIR to move it).",
                )
        return module if device_type else None


def start(driver: shared.Driver) -> None:
    global module
    with ThreadPoolExecutor(1) as meanwhile:
        if not store.FOLDER.exists():  # a compile will follow the build
            meanwhile.submit(warm_compiler)
        loaded, probe = module or build.import_library(), torch.empty(0, device="meta")
    facts = launch_listeners(), torch.OutOfMemoryError, torch.memory_format, probe, address_of_impl(probe)
    loaded.configure(ctypes.addressof(driver), CAPACITY, *facts)
    if module is None:
        module = loaded
        _errors.define("rethrow() -> ()")
        _errors.impl("rethrow", module.rethrow, "CompositeExplicitAutograd")
        flags.LISTENERS.append(_send_settings)
        atexit.register(_switch_off)
    _send_settings()


def _send_settings() -> None:
    module.set_settings(
        flags.use_stride_compute_kernel | flags.force_int64_index << 1 | executor.poisoned << 2
    )


def _switch_off() -> None:
    """Its plans point into Python's memory, which is about to go."""
    for route in routes:
        route.set_mode(Mode.OFF)


class Route:
    """An overload whose calls the launcher sees first. For a new key it asks `plan`."""

    def __init__(
        self,
        handle: Any,
        plan: Callable[[TracedCall, int], bytes],
        varying: Collection[str],
        unkeyed: reporting.Counter | None = None,
        unplanned: reporting.Counter | None = None,
        order: Sequence[str] = (),
        has_autocast: bool = False,
        records_itself: bool = False,
        from_above: bool = False,
        differentiates: bool = False,
        written: Collection[str] = (),
        sizes: Collection[str] = (),
    ) -> None:
        """`varying` names the arguments whose numbers are only passed on to a kernel, and `written` those
        that may be written although the schema does not say so. The integers in `sizes` are traced.

        The counters are for calls that go to aten without a key, and without a plan because too many have
        been made. None rules the latter out. Only our own ops have an `order`, in which Python hands over
        their arguments. Their calls are seen above autograd too, as are those of a route `from_above`.
        One that `differentiates` is asked for plans of the calls that record a gradient, too.
        """
        arguments = arguments_of(handle)

        @hide_from_dynamo
        def planner(mode: int, leaves: list[Any]) -> bytes:
            return plan(TracedCall(arguments, leaves, varying, sizes), mode)

        described = [
            (
                *(each.name in varying, each.name in sizes, each.is_written or each.name in written),
                *("Tensor" in each.type, "float" in each.type),
                *(order.index(each.name) if order else 0, sys.intern(each.name)),
                *(() if each.is_required else (each.default,)),
            )
            for each in arguments
        ]
        name, _, overload = handle.name().partition(".")
        first, second = (ctypes.addressof(each) if each else 0 for each in (unkeyed, unplanned))
        facts = first, bool(order), has_autocast, described, second, records_itself, from_above or bool(order)
        self.address = module.add_route(name, overload, planner, *facts, differentiates)
        routes.append(self)

    def set_mode(self, mode: int) -> None:
        module.set_mode(self.address, mode, device_type == "cpu")

    def remove(self) -> None:
        """From the dispatcher, which is not safe while another thread may call the op."""
        module.remove_route(self.address)
