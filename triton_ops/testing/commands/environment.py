"""Versions, device and flags: what a bug report needs."""

import os
import platform
from typing import Any

import numpy as np
import torch
import triton

import triton_ops
from triton_ops import flags
from triton_ops._compat import language


def _gpus() -> str:
    found = map(
        torch.cuda.get_device_properties, range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
    )
    described = (
        f"{gpu.name} (capability {gpu.major}.{gpu.minor}, {gpu.multi_processor_count} SMs, "
        f"{gpu.total_memory / 2**30:.0f} GiB)"
        for gpu in found
    )
    return "; ".join(described) or "no GPU"


def environment() -> dict[str, Any]:
    on_gpu = "compiled for the GPU" if torch.cuda.is_available() else "none: calls fall back to aten"
    return {
        "triton_ops": triton_ops.__version__,
        "torch": torch.__version__,
        "triton": triton.__version__,
        "numpy": np.__version__,
        "python": platform.python_version(),
        "platform": platform.platform(),
        "toolkit": f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}",
        "device": _gpus(),
        "kernels": "interpreted" if language.INTERPRETING else on_gpu,
        **{name: getattr(flags, name) for name in flags.__all__ if name != "override"},
        "TRITON_INTERPRET": os.environ.get("TRITON_INTERPRET", "unset"),
    }
