"""Every private torch or Triton API that we use. tests/project/test_compat.py notices when one changes."""

from typing import Any

import torch
import triton
from torch.torch_version import TorchVersion

# pip does not see to this after an install with --no-deps.
for _module, _least in ((torch, "2.11"), (triton, "3.6")):
    if TorchVersion(".".join(_module.__version__.split(".")[:2])) < _least:
        raise ImportError(f"triton_ops needs {_module.__name__} {_least} or later, not {_module.__version__}")

# Their type stubs lack the private names.
_torch: Any = torch
_C: Any = torch._C
