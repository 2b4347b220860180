"""CUDA's driver for the launcher in C++, on CPU memory: a launch is noted, and then interpreted."""

import contextlib
import ctypes
import traceback
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_ubyte, c_uint, c_void_p
from types import SimpleNamespace
from typing import NamedTuple

import pytest
import torch
from triton.runtime.interpreter import GridExecutor

from triton_ops._compat import language
from triton_ops._compat.compiler import hide_from_dynamo
from triton_ops.ops.indexing import base as indexing
from triton_ops.routing import api
from triton_ops.runtime import binaries, cache, executor
from triton_ops.runtime.launch import TRITON_TYPES, pointer
from triton_ops.runtime.native import kernels, launcher, shared

DTYPES = {pointer(dtype).type: dtype for dtype in TRITON_TYPES}
on_the_fake_driver = pytest.mark.skipif(not language.INTERPRETING, reason="it plants a fault in the driver")


class Launched(NamedTuple):
    variant: object
    programs: int
    arguments: tuple


class Config(ctypes.Structure):
    _fields_ = (("grid", c_uint * 3), ("block", c_uint * 3), ("shared", c_uint), ("stream", c_void_p))


def _set(out, value):
    out[0] = value
    return 0


class Driver:
    def __init__(self):
        self.launches, self.variants, self.is_capturing, self.load_error = [], [], False, 0
        self.interprets = True
        out = POINTER(c_void_p)
        functions = {
            "current_stream": (lambda _, stream: _set(stream, 0), c_int, out),
            "cuStreamIsCapturing": (
                lambda _, status: _set(status, self.is_capturing),
                c_void_p,
                POINTER(c_int),
            ),
            "cuCtxGetCurrent": (lambda context: _set(context, 1), out),
            "cuModuleLoadData": (
                lambda module, image: self.load_error or _set(module, int(image)),
                out,
                c_char_p,
            ),
            "cuModuleGetFunction": (
                lambda function, module, _: _set(function, module),
                out,
                c_void_p,
                c_char_p,
            ),
            "cuMemsetD8Async": (
                lambda *args: ctypes.memset(*args[:3]) and 0,
                c_void_p,
                c_ubyte,
                c_size_t,
                c_void_p,
            ),
            "cuLaunchKernelEx": (self._launch, POINTER(Config), c_void_p, out, c_void_p),
            "cuGetErrorString": (lambda *_: 0, c_int, c_void_p),
        }
        self._callbacks = {
            name: ctypes.CFUNCTYPE(c_int, *types)(f) for name, (f, *types) in functions.items()
        }
        self.table = shared.Driver(**{name: ctypes.cast(f, c_void_p) for name, f in self._callbacks.items()})

    def build(self, variant, target):
        """The image is the variant's number."""
        self.variants.append(variant)
        image = str(len(self.variants)).encode()
        return binaries.Binary(image, variant.name, 32 * variant.warps, 0, False, len(variant.parameters) + 2)

    @hide_from_dynamo
    def _launch(self, config, function, parameters, _):
        variant, programs = self.variants[function - 1], config[0].grid[0]
        types = [each.type for each in variant.parameters]
        words = [
            (ctypes.c_int32 if kind == "i32" else ctypes.c_int64).from_address(parameters[k]).value
            for k, kind in enumerate([*types, "i64", "i64"])
        ]
        arguments = [
            SimpleNamespace(data_ptr=lambda word=word: word, dtype=DTYPES[kind]) if kind in DTYPES else word
            for kind, word in zip(types, words)
        ]
        self.launches.append(Launched(variant, programs, tuple(words[:-2])))
        try:
            assert words[-2:] == [0, 0] and config[0].block[0] == 32 * variant.warps
            if self.interprets:
                executor.interpret(variant, programs, 1, arguments)
        except Exception:
            traceback.print_exc()
            return 1
        return 0


DRIVER = Driver()
_direct_routes, _aten_routes, _kernels = [], {}, {}


@contextlib.contextmanager
def in_use():
    """The launcher takes the CPU for its device. Kernels are compiled at once, by nothing."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            GridExecutor, "_init_args_hst", lambda _, args, kwargs: (args, kwargs)
        )  # bare addresses
        patch.setattr(GridExecutor, "_restore_args_dev", lambda *_: None)
        patch.setattr(indexing, "is_on_host", lambda x: type(x) is torch.Tensor)
        patch.setattr(launcher, "device_type", "cpu")
        patch.setattr(launcher, "routes", _direct_routes)
        patch.setattr(api, "_routes", _aten_routes)
        patch.setattr(kernels, "KERNELS", _kernels)
        patch.setattr(kernels, "target_of", lambda device: None)
        patch.setattr(binaries, "stored", DRIVER.build)
        launcher.start(DRIVER.table)
        DRIVER.launches.clear()
        DRIVER.interprets, DRIVER.is_capturing, DRIVER.load_error = True, False, 0
        for route in set(_direct_routes) - set(_aten_routes.values()):
            route.set_mode(launcher.Mode.ALWAYS)
        try:
            yield DRIVER
        finally:
            for route in _direct_routes:
                route.set_mode(launcher.Mode.OFF)
                route.remove()
            cache.clear()
