"""Triton code and its launch. Nothing here knows of torch.library.

No kernel reads a global `tl.constexpr`: Triton's disk cache would then key it by what the process
had compiled before, and miss.
"""
