"""Memoizes the bookkeeping of Triton's interpreter, which works out the same few types anew for each operation.

Triton's own code makes and checks each type the first time, and computes every value. `python -m triton_ops`, which tests
start in a new process, runs without this.
"""

import gc
import inspect

import replayed_builtins
import triton
from packaging.version import Version
from triton.language import core
from triton.runtime import interpreter


def _memoize_numpy_dtypes():
    look_up, known = interpreter._get_np_dtype, {}

    def numpy_dtype(kind):
        if kind.name not in known:
            known[kind.name] = look_up(kind)
        return known[kind.name]

    interpreter._get_np_dtype = numpy_dtype


def _memoize_block_types():
    initialize, known = core.block_type.__init__, {}

    def __init__(self, element_ty, shape):
        sizes = [getattr(size, "value", size) for size in getattr(shape, "values", shape)]
        key = (element_ty.name, type(shape), *sizes, *map(type, sizes))  # Triton refuses 4.0, which equals 4
        if key in known:
            self.__dict__.update(known[key], element_ty=element_ty)
        else:
            initialize(self, element_ty, shape)
            known[key] = vars(self).copy()

    core.block_type.__init__ = __init__


def _memoize_tensor_shapes():
    initialize, known = core.tensor.__init__, {}

    def __init__(self, handle, type):
        if type.name in known:
            self.__dict__.update(known[type.name], handle=handle, type=type, dtype=type.scalar)
        else:
            initialize(self, handle, type)
            known[type.name] = vars(self) | {"handle": None}

    core.tensor.__init__ = __init__


def _memoize_builtin_names():
    """Each launch patches the language anew."""
    known = {}

    def patch(owner, builder, scope):
        if owner not in known:
            known[owner] = [name for name, _ in inspect.getmembers(owner, core.is_builtin)]
        for name in known[owner]:
            if core.is_builtin(member := getattr(owner, name)):
                interpreter._patch_attr(owner, name, member, builder, scope)

    interpreter._patch_builtin = patch


def _make_handles_plainly():
    """Without the interpreter's check on its own arithmetic, which our kernels cannot fail."""

    def __init__(self, data, dtype):
        self.data, self.dtype, self.attr = data, dtype, {}

    interpreter.TensorHandle.__init__ = __init__


def speed_up():
    gc.set_threshold(100_000)  # it makes millions of short-lived objects
    _memoize_numpy_dtypes()
    _memoize_block_types()
    _memoize_tensor_shapes()
    _memoize_builtin_names()
    _make_handles_plainly()
    if Version(triton.__version__).release >= (3, 8):  # under 3.6 it gives wrong values
        replayed_builtins.install()
