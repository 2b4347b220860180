"""PyTorch's memory-bound ops as Triton kernels: any layout, any size, no hidden copy.

The public surface is `__all__` and the ops of the same names under `torch.ops.triton_ops`.
"""

import gc as _gc

from triton_ops import flags as flags

# Registering makes no garbage, but enough objects for a collection over all of torch's: a fifth of our time.
_was_collecting = _gc.isenabled()
_gc.disable()
try:
    from triton_ops import _public
    from triton_ops._public import *  # noqa: F403
finally:
    if _was_collecting:
        _gc.enable()

__all__ = sorted(["flags", *(name for name in vars(_public) if not name.startswith("_"))])
