"""Makes the interpreter check what our kernels promise the compiler. It would ignore a false promise, on which a GPU
computes wrong addresses."""

import numpy as np
from triton.runtime.interpreter import TensorHandle


def _groups(handle, length):
    return handle.data.reshape(-1, min(length, handle.data.size))


def _holds(handle, hint, length):
    if hint == "tt.constancy":
        groups = _groups(handle, length)
        return (groups == groups[:, :1]).all()
    if hint == "tt.contiguity":  # of pointers, which `in_vectors` has just marked as aligned
        groups, vector_bytes = _groups(handle, length).astype(np.int64), handle.attr["tt.divisibility"][-1]
        return not (groups[:, 0] % vector_bytes).any() and (np.diff(groups) == vector_bytes // length).all()
    return True


def check_in_interpreter():
    note = TensorHandle.set_attr

    def set_attr(handle, hint, values):
        assert not hint.startswith("tt.") or _holds(handle, hint, values[-1]), (
            f"{hint} {values} does not hold"
        )
        note(handle, hint, values)

    TensorHandle.set_attr = set_attr
