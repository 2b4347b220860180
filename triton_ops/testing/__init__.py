"""The correctness gate: record a model's calls, and check our ops against eager PyTorch.

The public surface is `__all__`. The submodules are private.
"""

from triton_ops.testing.gate import assert_matches_eager
from triton_ops.testing.layouts import View, random_shape, random_view
from triton_ops.testing.recorded.files import CallFileError
from triton_ops.testing.recorded.for_pytest import RecordedCall, pytest_params
from triton_ops.testing.recorded.recording import record
from triton_ops.testing.recorded.warming import finish_compiling, warm_up

__all__ = [
    "CallFileError",
    "RecordedCall",
    "View",
    "assert_matches_eager",
    "finish_compiling",
    "pytest_params",
    "random_shape",
    "random_view",
    "record",
    "warm_up",
]
