"""PyTorch's memory-bound ops as Triton kernels: any layout, any size, no hidden copy.

The public surface is `__all__` and the ops of the same names under `torch.ops.triton_ops`.
"""

import gc as _gc
from importlib import import_module as _import_module

from triton_ops import flags as flags

# Registering makes no garbage, but enough objects for a collection over all of torch's: a fifth of our time.
_was_collecting = _gc.isenabled()
_gc.disable()
try:
    from triton_ops import _public
    from triton_ops._public import *  # noqa: F403
    from triton_ops.ops.scan import retired as _retired  # noqa: F401
finally:
    if _was_collecting:
        _gc.enable()


def __getattr__(name: str) -> object:
    if name != "testing":  # most programs never need it
        raise AttributeError(f"module 'triton_ops' has no attribute {name!r}")
    return _import_module("triton_ops.testing")


__all__ = sorted(["flags", "testing", *(name for name in vars(_public) if not name.startswith("_"))])
