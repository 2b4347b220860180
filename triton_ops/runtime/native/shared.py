"""The structures that launcher.h declares, and the CUDA driver's functions for one of them."""

import ctypes
from pathlib import Path
from typing import Any, ClassVar

import torch

_DRIVER_FUNCTIONS = (
    "cuStreamIsCapturing",
    "cuCtxGetCurrent",
    "cuCtxSetCurrent",
    "cuDevicePrimaryCtxRetain",
    "cuModuleLoadData",
    "cuModuleGetFunction",
    "cuFuncSetAttribute",
    "cuMemsetD8Async",
    "cuLaunchKernelEx",
    "cuGetErrorString",
)


class Kernel(ctypes.Structure):
    _fields_: ClassVar[Any] = [
        ("ready", ctypes.c_int64),
        ("image", ctypes.c_char_p),
        ("name", ctypes.c_char_p),
        *((name, ctypes.c_int64) for name in ("threads", "shared_bytes", "pdl", "parameters")),
        ("function", ctypes.c_void_p),
        ("load_error", ctypes.c_int64),
    ]


class Driver(ctypes.Structure):
    _fields_: ClassVar[Any] = [(name, ctypes.c_void_p) for name in ("current_stream", *_DRIVER_FUNCTIONS)]


def cuda_driver() -> Driver:
    cuda, ours = (
        ctypes.CDLL("libcuda.so.1"),
        ctypes.CDLL(str(Path(torch.__file__).parent / "lib/libtorch_cuda.so")),
    )
    functions = [ours.aoti_torch_get_current_cuda_stream, *(cuda[name] for name in _DRIVER_FUNCTIONS)]
    return Driver(*(ctypes.cast(function, ctypes.c_void_p) for function in functions))
