"""What CUDA autocast does to the ops that accumulate."""

from collections.abc import Callable

import torch

from triton_ops.library import Values


def in_float32(dtype_position: int) -> Callable[[Values], Values]:
    """Fills in the `dtype` argument, so that no copy of the input is made."""

    def rule(values: Values) -> Values:
        self, dtype = values[0], values[dtype_position]
        if dtype is None and self.is_cuda and self.is_floating_point() and self.dtype != torch.float64:
            dtype = torch.float32
        return (*values[:dtype_position], dtype, *values[dtype_position + 1 :])

    return rule
